"""A plug-in is exported for what it computes, whatever it declares, and none of its heads is lost."""

import dataclasses

import numpy as np
import pytest

import blankverse
from blankverse import UserError
from blankverse.checkpoint.export import export_model
from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.objectives import kit, registry
from blankverse.objectives.causal.device import CausalDevice
from blankverse.objectives.causal.host import CausalHost
from blankverse.objectives.masked.device import MlmDevice
from blankverse.objectives.masked.host import MlmHost
from tests.inference.support import random_model
from tests.support import Rig

UNTIED = ["model.tied_head=false"]


def with_mask(context, kind):
    def attention(query, key, value, mask, *others):
        return context.attention(query, key, value, dataclasses.replace(mask, kind=kind), *others)

    return dataclasses.replace(context, attention=attention)


class PrefixInLoss(CausalDevice):
    def losses(self, batch, context):
        return super().losses({**batch, "in_prefix": batch["positions"] < 8}, context)


class FullMask(CausalDevice):
    def losses(self, batch, context):
        return super().losses(batch, with_mask(context, "full"))


class CausalEncoder(MlmDevice):
    def losses(self, batch, context):
        return super().losses(batch, with_mask(context, "causal"))


class SecondHead(CausalDevice):
    def __init__(self, settings, model, vocab_size):
        super().__init__(settings, model, vocab_size)
        self.critic = kit.BinaryHead(model)


class SpareHead(SecondHead):
    training_only = ("critic",)


class HeadInLogits(SecondHead):
    def logits(self, tokens, context):
        return super().logits(tokens, context=context) * self.critic(self.backbone(tokens, context))[..., None]


class WrongHead(CausalDevice):
    def __init__(self, settings, model, vocab_size):
        self.backbone, self.head = kit.Decoder(model, vocab_size), kit.BinaryHead(model)

    def losses(self, batch, context):
        return kit.row_losses("causal", self.head(self.backbone(kit.tokens_of(batch), context)).sum(axis=1))


class OwnTask(CausalDevice):
    task = "my-task"


class SecondHeadHost(CausalHost):
    device_half = f"{__name__}:SecondHead"


@pytest.fixture
def plugin(monkeypatch):
    """Returns a random model of a device half, which is registered as the objective `mine`."""
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))

    def make(device, host=CausalHost, overrides=()):
        blankverse.register_objective("mine", type("Host", (host,), {"device_half": f"{__name__}:{device.__name__}"}))
        return random_model("mine", *overrides)

    return make


def export(model, out, as_causal=False):
    options = {"part": None, "dtype": "float32", "shard_bytes": 10**9, "verify": False, "overwrite": False}
    return export_model(model.pretrained, out, as_causal=as_causal, **options)


@pytest.mark.parametrize("objective", ["fim", "mtp", "mdlm", "sop", "sbo", "plm", "prefix", "prefix decoder"])
def test_tracing_finds_a_built_in_objective_standard(objective):
    rig = Rig(objective)
    source = PretrainedModel("the model", rig.config, rig.tokenizer, len(rig.tokenizer), None, step=1)
    source.check_standard()
    assert source.is_prefix_decoder == objective.endswith("decoder")


@pytest.mark.parametrize("device", [PrefixInLoss, FullMask])
def test_a_decoder_with_a_bidirectional_mask_exports_only_as_causal(device, plugin, tmp_path):
    model = plugin(device)
    with pytest.raises(UserError, match="--as-causal"):
        export(model, tmp_path / "out")
    assert "**Warning.**" in (export(model, tmp_path / "out", as_causal=True).out / "README.md").read_text()


@pytest.mark.parametrize(
    ("device", "host", "message"),
    [
        (CausalEncoder, MlmHost, "full attention"),
        (HeadInLogits, CausalHost, "logits.*critic"),
        (WrongHead, CausalHost, "parameters.*GPT2LMHeadModel"),
        (OwnTask, CausalHost, "'my-task'.*causal-lm"),
    ],
)
def test_a_model_that_its_class_would_not_compute_is_refused(device, host, message, plugin, tmp_path):
    with pytest.raises(UserError, match=message):
        export(plugin(device, host), tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_an_undeclared_head_is_exported_beside_the_model_and_read_back(plugin, tmp_path):
    model = plugin(SecondHead)
    result = export(model, tmp_path / "out")
    assert result.extra_heads_file and not result.dropped
    back = blankverse.load(result.out).params
    np.testing.assert_array_equal(back["critic.dense.kernel"], model.params["critic.dense.kernel"])


def test_a_head_that_serves_training_alone_is_listed_as_left_out(plugin, tmp_path):
    assert "critic.dense.kernel" in export(plugin(SpareHead), tmp_path / "out").dropped


def test_the_heads_of_an_import_path_need_a_name_which_may_come_after_training(tmp_path, monkeypatch):
    path = f"{__name__}:SecondHeadHost"
    model = random_model(path)
    with pytest.raises(UserError, match=f"{path}.*entry point"):
        export(model, tmp_path / "out")
    monkeypatch.setitem(registry._registered, "mine", path)
    assert "critic.dense.kernel" in blankverse.load(export(model, tmp_path / "out").out).params


def test_a_model_of_an_unknown_task_shares_its_head_with_one_of_the_same_class(plugin):
    mine, causal = plugin(OwnTask, overrides=UNTIED), random_model("causal", *UNTIED)
    for source, target in ((mine, causal), (causal, mine)):
        assert source.pretrained.select_weights(target.pretrained.model).shapes.keys() == source.params.keys()
