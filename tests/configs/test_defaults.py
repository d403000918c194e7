"""Defaults that depend on other settings, and what a config keeps when its base model is replaced."""

import pytest

import blankverse
from blankverse import UserError, load_config
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.configs.loader import list_recipes, read_config, to_yaml
from blankverse.configs.model import ModelConfig
from blankverse.parallel.axes import resolve_mesh_shape
from blankverse.trainer.schedule import LearningRateSchedule
from tests.support import cli, read_metrics

BASES = {"small": {"width": 576, "heads": 9}, "large": {"width": 4096, "heads": 32, "rope_theta": 5e5}}
LONGER = "model: {rope_scaling: yarn, rope_factor: 4, rope_original_positions: 512, window: 256}\n"


def read(source, *overrides):
    return read_config(
        source, overrides, lambda flat: {"model": ModelConfig(**BASES[flat["model.init_from"]]).architecture()}
    )


def written(path, text):
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    ("recipe", "overrides", "rate"),
    [
        ("llama-tiny", ["model.init_from=small"], 6.9e-5),
        ("llama3-8b", ["model.init_from=large"], 9.8e-6),
        ("llama-tiny", ["model.init_from=small", "optimizer.name=adafactor"], 3e-4),
        ("llama-tiny", ["model.init_from=small", "optimizer.learning_rate=3e-3"], 3e-3),
        ("llama-tiny", ["model.init_from=small", "mup.base_width=200"], 2e-4),
        ("llama-tiny", [], 3e-3),
    ],
)
def test_a_recipes_rate_is_lowered_for_pretrained_weights_and_the_users_is_obeyed(recipe, overrides, rate):
    assert read(recipe, *overrides).optimizer.learning_rate == rate


def test_a_stored_rate_is_lowered_once_and_one_in_the_users_file_never(tmp_path):
    own = written(tmp_path / "own.yaml", "extends: llama-tiny\noptimizer: {learning_rate: 0.002}")
    assert read(own, "model.init_from=small").optimizer.learning_rate == 0.002
    continued = read(written(tmp_path / "scratch.yaml", to_yaml(read(own))), "model.init_from=small")
    assert continued.optimizer.learning_rate == 6.9e-5
    assert read(written(tmp_path / "continued.yaml", to_yaml(continued))) == continued


@pytest.mark.parametrize("base", ["", "model.init_from: small\n"])
def test_a_longer_context_survives_another_base_model(base, tmp_path):
    model = read(written(tmp_path / "long.yaml", f"extends: llama3-8b\n{LONGER}{base}"), "model.init_from=large").model
    assert (model.rope_scaling, model.rope_factor, model.rope_original_positions, model.window) == ("yarn", 4, 512, 256)
    assert (model.width, model.rope_theta, model.layers) == (4096, 5e5, 12)


def test_a_stored_config_whose_context_differs_from_the_new_models_is_ambiguous(tmp_path):
    config = read(written(tmp_path / "long.yaml", f"extends: llama-tiny\n{LONGER}"), "model.init_from=small")
    stored = written(tmp_path / "stored.yaml", to_yaml(config))
    with pytest.raises(UserError, match=r"stored .*model\.window=256"):
        read(stored, "model.init_from=large")
    wanted = ["rope_theta=5e5", "rope_scaling=yarn", "rope_factor=4", "rope_original_positions=512", "window=null"]
    assert read(stored, "model.init_from=large", *(f"model.{one}" for one in wanted)).model.rope_factor == 4


@pytest.mark.parametrize("recipe", [name for name in list_recipes() if not name.startswith("ngram")])
def test_every_recipe_reaches_its_peak_rate_in_a_short_run(recipe):
    config = load_config(recipe, ["train.steps=50"])
    assert max(map(LearningRateSchedule(config), range(1, 11))) == config.optimizer.learning_rate
    assert config.data.built_in_corpus == (recipe.endswith("-tiny") or recipe.startswith("bench-"))


def test_a_warm_up_that_the_user_gives_is_obeyed():
    assert load_config("bert-base", ["train.steps=50", "optimizer.warmup=200"]).optimizer.warmup == 200


@pytest.mark.parametrize(
    "command",
    [
        ["train", "llama3-70b", "mesh.fsdp=1"],
        ["train", "ngram-kneser-ney"],
        ["preview", "bert-base"],
        ["submit", "llama3-8b", "--on", "slurm", "--dry-run"],
        ["submit", "llama3-8b", "--on", "local"],
        ["compare", "bert-base", "--flops", 1e18, "--out", "study", "--dry-run"],
        ["submit", "llama3-8b", "data.files=absent/*.txt", "--on", "slurm", "--dry-run"],
    ],
    ids=lambda command: " ".join(map(str, command[:3])),
)
def test_a_paper_scale_recipe_needs_data(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli(*command)
    assert result.exit_code == 2 and "data.files" in result.stderr
    assert not list(tmp_path.iterdir())


def test_diffusion_is_stratified_over_the_batch():
    strata = [load_config(name, ["train.batch_size=24"]).objective.strata for name in ("mdlm-small", "llada-tiny")]
    assert strata == [24, 1]


def test_a_run_resumes_with_the_derived_defaults_that_it_began_with(job):
    # As a run has them that began when the defaults were others.
    began = ["objective.strata=32", "optimizer.learning_rate=0.01", "optimizer.warmup=6"]
    config = job(*began, "optimizer.schedule=inverse_sqrt", "train.steps=4", objective="mdlm")
    run = blankverse.train(config).run_dir
    blankverse.train(job("optimizer.schedule=inverse_sqrt", "train.steps=6", objective="mdlm"))
    assert RunFolder(run).read_metadata().config.objective.strata == 32
    assert read_metrics(run)[-1]["learning_rate"] == 0.01
    with pytest.raises(UserError, match=r"objective\.strata: 32 -> 8"):
        blankverse.train(job("optimizer.schedule=inverse_sqrt", "objective.strata=8", objective="mdlm"))


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        (["mesh.fsdp=3"], "model.width"),
        (["mesh.tensor=8"], "model.heads"),
        (["mesh.tensor=4", "model.ffn_width=6"], "model.ffn_width"),
        (["mesh.tensor=4"], None),
    ],
)
def test_a_mesh_axis_must_divide_all_but_the_key_and_value_heads(overrides, key):
    config = load_config("llama-tiny", ["train.batch_size=24", *overrides])
    if key is None:
        assert resolve_mesh_shape(config, 24, 1, "").tensor > config.model.kv_heads
    else:
        with pytest.raises(UserError, match=f"divide {key}"):
            resolve_mesh_shape(config, 24, 1, "")


def test_a_mesh_axis_must_divide_an_objectives_own_parameters(job, use_devices, tmp_path):
    use_devices(4)
    with pytest.raises(UserError, match=r"mesh\.fsdp=4 .* 6 .*generator"):
        blankverse.train(job("mesh.fsdp=4", "objective.generator_size=0.1875", objective="rtd"))
    assert not (tmp_path / "run").exists()
