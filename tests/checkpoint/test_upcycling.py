"""Starting a mixture of experts from a dense model, and reading and writing its files. transformers is the oracle."""

import logging

import numpy as np
import pytest
import transformers

import blankverse
from blankverse import UserError
from tests.huggingface.support import both_logits, edit_config, publish, short_run_from, stored_tensors
from tests.support import cli

ROWS = [np.arange(5, 25), np.arange(300, 309)]


@pytest.fixture
def start(corpus, tmp_path):
    def train(recipe, *overrides):
        settings = [*short_run_from(tmp_path / "base", corpus, tmp_path / "run"), "train.steps=0", "model.scan=true"]
        config = blankverse.load_config(recipe, [*settings, "data.seq_len=32", "train.batch_size=4", *overrides])
        return blankverse.load(blankverse.train(config).run_dir)

    return train


DEEPSEEK = "model.router=sigmoid model.router_scale=2.5 model.shared_experts=2 model.dense_layers=1"


@pytest.mark.parametrize(
    ("name", "recipe", "settings"),
    [
        ("gpt2", "gpt-tiny", f"model.experts=8 {DEEPSEEK}"),
        pytest.param("bert", "bert-tiny", "model.experts=8 model.experts_per_token=1", marks=pytest.mark.wide),
        pytest.param("albert", "bert-tiny", "model.experts=8 model.dense_layers=2", marks=pytest.mark.wide),
        pytest.param("t5", "t5-tiny", f"model.experts=8 {DEEPSEEK}", marks=pytest.mark.wide),
    ],
)
def test_an_upcycled_model_computes_what_its_parent_does_and_no_class_takes_it(
    name, recipe, settings, start, tmp_path, caplog
):
    parent = publish(tmp_path / "base", name)
    with caplog.at_level(logging.WARNING):
        model = start(recipe, *settings.split())
    assert model.config.model.experts == 8 and "not export" in caplog.text
    ours, theirs = both_logits(model, parent, ROWS)
    np.testing.assert_allclose(ours[:, :700], theirs[:, :700], atol=1e-4)
    result = cli("export", tmp_path / "run", "--out", tmp_path / "out")
    assert result.exit_code == 2 and "model." in result.stderr and not (tmp_path / "out").exists()


def test_a_recipes_experts_upcycle_a_llama_into_a_mixtral(start, tmp_path):
    parent, model = publish(tmp_path / "base", "llama"), start("moe-tiny")
    assert (model.config.model.experts, model.config.model.expert_size) == (8, 50)
    blankverse.export(tmp_path / "run", tmp_path / "out", verify=False)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(exported).__name__ == "MixtralForCausalLM"
    for other in (parent, exported):
        np.testing.assert_allclose(*both_logits(model, other, ROWS), atol=1e-4)


@pytest.mark.wide
def test_a_decoder_becomes_an_encoder_decoder_with_experts_in_one_step(start, tmp_path):
    publish(tmp_path / "base", "llama")
    sparse = start("t5-tiny", "model.experts=4", "model.dense_layers=1")
    dense = start("t5-tiny", f"run.dir={tmp_path}/dense")
    tokens = blankverse.Tokens(ROWS[0][None], np.ones((1, 20), int), np.arange(20)[None])
    np.testing.assert_allclose(sparse.logits(tokens, tokens), dense.logits(tokens, tokens), atol=1e-4)


def test_a_model_that_has_experts_keeps_its_own_and_refuses_others(corpus, start, tmp_path):
    publish(tmp_path / "base", "mixtral")
    model = blankverse.load_config("moe-tiny", short_run_from(tmp_path / "base", corpus, tmp_path / "run")).model
    assert (model.experts, model.experts_per_token, model.expert_size) == (5, 3, 50)
    with pytest.raises(UserError, match=r"model\.experts=5"):
        start("moe-tiny", "model.experts=8")


@pytest.mark.parametrize("setting", ["model.expert_width=25", "model.router_normalize=false"])
def test_experts_that_could_not_reproduce_the_parent_are_refused(setting, start, tmp_path):
    publish(tmp_path / "base", "llama")
    with pytest.raises(UserError, match=setting):
        start("llama-tiny", "model.experts=8", setting)


@pytest.mark.parametrize(
    "name", ["mixtral", *(pytest.param(one, marks=pytest.mark.wide) for one in ("qwen3_moe", "olmoe"))]
)
def test_fused_experts_import_and_export_as_a_tensor_for_each_expert(name, tmp_path):
    theirs = publish(tmp_path / "fused", name, save_original_format=False)
    publish(tmp_path / "apart", name)
    assert any(key.endswith("gate_up_proj") for key in stored_tensors(tmp_path / "fused"))
    np.testing.assert_allclose(*both_logits(blankverse.load(tmp_path / "fused"), theirs, ROWS), atol=1e-4)
    blankverse.export(tmp_path / "fused", tmp_path / "out", verify=False)
    np.testing.assert_equal(
        *({key: x.numpy() for key, x in stored_tensors(tmp_path / one).items()} for one in ("out", "apart"))
    )


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen3_moe", {"mlp_only_layers": [1]}),
        ("qwen3_moe", {"decoder_sparse_step": 2}),
        ("qwen3_moe", {"num_experts": 4, "num_local_experts": 5}),
        ("olmoe", {"clip_qkv": 8.0}),
    ],
)
def test_what_the_block_cannot_compute_is_refused_by_its_key(name, change, tmp_path):
    publish(tmp_path, name)
    edit_config(tmp_path, **change)
    with pytest.raises(UserError, match=next(iter(change))):
        blankverse.load(tmp_path)
