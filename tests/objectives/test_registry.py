import sys

import pytest

import blankverse
from blankverse.data_pipeline.batches import HostBatch
from blankverse.errors import UserError
from blankverse.objectives import registry
from blankverse.objectives.causal.host import CausalHost
from tests.support import Rig, read_metrics, tiny_config, word_tokenizer

PLUGIN = """
from blankverse.configs.settings import Settings
from blankverse.objectives.causal.device import CausalDevice
from blankverse.objectives.causal.host import CausalHost

class Louder(Settings):
    factor: float = 2.0

class Host(CausalHost):
    settings_schema = Louder
    device_half = "my_objective:Device"

class Device(CausalDevice):
    def __init__(self, settings, model, vocab_size):
        super().__init__(settings, model, vocab_size)
        self.factor = settings.factor

    def weight(self, term):
        return self.factor
"""


@pytest.fixture
def installed_plugin(tmp_path, monkeypatch):
    info = tmp_path / "site" / "my_objective-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: my-objective\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[blankverse.objectives]\nlouder = my_objective:Host\nfim = my_objective:Host\n"
    )
    (info.parent / "my_objective.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.delitem(sys.modules, "my_objective", raising=False)  # Other tests have a module of that name.
    yield
    sys.modules.pop("my_objective", None)


@pytest.mark.parametrize("name", ["my_objective:Host", "louder"], ids=["import path", "entry point"])
def test_an_objective_from_another_package_trains(installed_plugin, job, name):
    config = job("objective.factor=3", "train.steps=1", objective=name)
    blankverse.train(config)
    (line,) = read_metrics(config.run.dir)
    assert line["loss"] == pytest.approx(3 * line["causal_loss"])


def test_a_package_cannot_take_a_built_in_name_in_silence(installed_plugin, caplog):
    assert "fim_rate" in blankverse.load_config("fim-tiny").objective.model_extra
    assert "objective.name=my_objective:Host" in caplog.text


def test_a_registered_name_works_and_cannot_be_taken_twice(monkeypatch):
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))

    class Mine(CausalHost):
        pass

    blankverse.register_objective("mine", Mine)
    assert isinstance(Rig("mine").host, Mine)
    with pytest.raises(UserError, match=r"mlm .*registered"):
        blankverse.register_objective("mlm", Mine)


def test_a_batch_that_breaks_its_declaration_is_caught_on_the_host(monkeypatch):
    make_batch = CausalHost.make_batch

    def widened(self, rows):
        arrays = make_batch(self, rows).arrays
        return HostBatch(arrays | {"targets": arrays["targets"].astype("int64")})

    monkeypatch.setattr(CausalHost, "make_batch", widened)
    with pytest.raises(TypeError, match=r"'targets'.*int32.*int64"):
        Rig("causal").batch([])


def test_a_decoder_cannot_run_past_a_learned_table():
    config = tiny_config("span", "model.positions=learned", "objective.density=0.8", "objective.mean_span=8")
    with pytest.raises(UserError, match=r"95 positions.*model\.max_positions=32"):
        registry.Objective.of(config).host_half(word_tokenizer(registry.Objective.of(config).special_tokens))
