"""`model.init_from` with another stack or another vocabulary. The parent in transformers is the oracle."""

import dataclasses
import json

import numpy as np
import pytest
import torch
import transformers

import blankverse
from blankverse import Tokens, UserError
from blankverse.data_pipeline.tokenizers.extension import extend_tokenizer
from blankverse.data_pipeline.tokenizers.loader import read_tokenizer
from blankverse.kernels.attention.dispatch import Attention
from blankverse.models.context import Context
from blankverse.models.parameters import AbstractModel
from tests.huggingface.support import both_logits, json_tokenizer, publish, short_run_from, stored_tensors
from tests.support import cli, read_metrics

IDS = np.random.default_rng(0).integers(5, 700, (1, 20))
TOKENS = "backbone.embeddings.tokens"


def as_tokens(ids):
    return Tokens(ids, np.ones_like(ids), np.arange(ids.shape[1])[None])


@pytest.fixture
def adapt(corpus, tmp_path):
    def train(recipe, *overrides, source="base", name="run"):
        settings = [*short_run_from(tmp_path / source, corpus, tmp_path / name), "train.steps=0", "model.scan=true"]
        settings += ["data.seq_len=32", "train.batch_size=4", *overrides]
        return blankverse.load(blankverse.train(blankverse.load_config(recipe, settings)).run_dir)

    return train


def causal_logits(model, ids):
    def attend(query, key, value, mask, *others):
        return Attention()(query, key, value, dataclasses.replace(mask, kind="causal"), *others)

    bound = AbstractModel(model.pretrained.model).bind(model.params)
    return np.asarray(bound.logits(as_tokens(ids), context=Context(attention=attend)))


@pytest.mark.parametrize(
    "name", ["qwen3", *(pytest.param(name, marks=pytest.mark.wide) for name in ("gpt2", "gemma2"))]
)
def test_under_a_causal_mask_a_diffusion_model_predicts_as_its_parent(name, adapt, tmp_path):
    parent, model = publish(tmp_path / "base", name), adapt("mdlm-tiny")
    assert model.config.model.stack == "encoder" and model.config.objective.shift
    ours, theirs = (np.append(model.tokenizer[role], IDS)[None] for role in ("cls", "bos"))
    expected = parent(torch.tensor(theirs)).logits.detach().numpy()
    np.testing.assert_allclose(causal_logits(model, ours)[:, 1:, :700], expected[:, :-1, :700], atol=1e-4)
    assert np.abs(model.logits(as_tokens(ours))[:, 1:, :700] - expected[:, :-1, :700]).max() > 0.1

    result = cli("export", tmp_path / "run", "--out", tmp_path / "out")
    assert result.exit_code == 2 and "objective.shift" in result.stderr and not (tmp_path / "out").exists()


def test_an_encoder_from_llama_exports_as_a_class_that_is_not_causal(adapt, tmp_path):
    parent, model = publish(tmp_path / "base", "llama"), adapt("modernbert-tiny")
    assert not model.config.objective.shift
    np.testing.assert_allclose(
        causal_logits(model, IDS)[..., :700], parent(torch.tensor(IDS))[0].detach()[..., :700], atol=1e-4
    )
    assert blankverse.export(tmp_path / "run", tmp_path / "out", verify=True).architecture == "EuroBertForMaskedLM"
    with pytest.raises(ValueError, match="AutoModelForCausalLM"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")


@pytest.mark.wide
def test_an_encoder_that_no_class_computes_is_refused_at_export(adapt, tmp_path):
    publish(tmp_path / "base", "qwen3")
    adapt("modernbert-tiny")
    with pytest.raises(UserError, match=r"model\.qk_norm"):
        blankverse.export(tmp_path / "run", tmp_path / "out")


def test_gemma_2_becomes_a_t5gemma_whose_layers_are_copies(adapt, tmp_path):
    parent = publish(tmp_path / "base", "gemma2").state_dict()
    model = adapt("t5-tiny")
    result = blankverse.export(tmp_path / "run", tmp_path / "out", verify=True)
    assert result.architecture == "T5GemmaForConditionalGeneration"
    exported = stored_tensors(tmp_path / "out")
    for name in ("encoder.layers.1.self_attn", "decoder.layers.1.self_attn", "decoder.layers.1.cross_attn"):
        assert torch.equal(exported[f"model.{name}.k_proj.weight"], parent["model.layers.1.self_attn.k_proj.weight"])
    gains = 1 + exported["model.decoder.layers.1.post_cross_attn_layernorm.weight"]
    np.testing.assert_allclose(gains, 0.1 * (1 + parent["model.layers.1.post_attention_layernorm.weight"]), atol=1e-6)
    assert json.loads((tmp_path / "out/config.json").read_text())["decoder"]["bos_token_id"] == model.tokenizer["bos"]


def test_a_copied_cross_attention_gets_the_keys_that_self_attention_would(adapt, tmp_path):
    block = publish(tmp_path / "base", "gpt2").transformer.h[1]
    params, states = adapt("t5-tiny", "model.max_positions=45").params, torch.randn(5, 36)
    expected = block.attn.c_attn(block.ln_1(states))[:, 36:72].detach()
    norm = (torch.tensor(params[f"backbone.encoder.final_norm.{name}"]) for name in ("scale", "bias"))
    memory = torch.nn.functional.layer_norm(states, [36], *norm, eps=0.01).numpy()
    kernel, bias = (params[f"backbone.decoder.layers.cross_attention.key.{name}"][1] for name in ("kernel", "bias"))
    np.testing.assert_allclose(memory @ kernel + bias, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("recipe", "overrides", "stack", "shift"),
    [
        ("block-diffusion-tiny", [], "encoder", True),
        ("mdlm-tiny", ["objective.shift=false"], "encoder", False),
        ("bert-tiny", ["objective.shift=true"], "encoder", True),
        ("electra-tiny", [], "encoder", None),
        ("ul2-tiny", [], "decoder", None),
        ("ul2-tiny", ["model.stack=encoder-decoder"], "encoder-decoder", None),
    ],
)
def test_the_objective_chooses_the_stack_and_the_shift(recipe, overrides, stack, shift, tmp_path):
    publish(tmp_path, "llama")
    config = blankverse.load_config(recipe, [f"model.init_from={tmp_path}", *overrides])
    assert (config.model.stack, getattr(config.objective, "shift", None)) == (stack, shift)


@pytest.mark.slow
def test_an_adapted_run_resumes_alone_and_passes_its_shift_on(adapt, corpus, tmp_path):
    publish(tmp_path / "base", "llama")
    adapt("mdlm-tiny", "train.steps=2")
    (tmp_path / "base").rename(tmp_path / "gone")
    model = adapt("mdlm-tiny", "train.steps=3")
    assert model.config.objective.shift and [line["step"] for line in read_metrics(tmp_path / "run")] == [1, 2, 3]
    assert len(blankverse.generate(model, "the", max_new_tokens=4).token_ids) == 4

    blocks = adapt("block-diffusion-tiny", source="run", name="blocks")
    assert blocks.config.objective.shift and np.array_equal(blocks.params[TOKENS], model.params[TOKENS])
    assert "perplexity_bound" in blankverse.evaluate(tmp_path / "blocks", corpus, max_tokens=200, draws=2)

    def score(*overrides):
        return blankverse.evaluate(tmp_path / "run", corpus, ["objective.name=mlm", *overrides], max_tokens=200)["loss"]

    assert score() == score("objective.shift=true") != score("objective.shift=false")

    (tmp_path / "one.txt").write_text("the")
    (word,) = model.tokenizer.encode("the")
    row = np.array([[model.tokenizer[role] for role in ("cls", "mask", "sep")]])
    expected = -torch.tensor(np.asarray(model.logits(as_tokens(row)))).log_softmax(-1)[0, 1, word].item()
    assert blankverse.evaluate(tmp_path / "run", tmp_path / "one.txt", pseudo=True)["loss"] == pytest.approx(
        expected, abs=1e-4
    )


def test_an_extended_vocabulary_keeps_every_row_and_starts_new_ones_from_their_pieces(adapt, corpus, tmp_path):
    parent, old = publish(tmp_path / "base", "llama"), read_tokenizer(tmp_path / "base")
    (tmp_path / "tok").mkdir()
    extend_tokenizer(old, ["the whale sailed north " * 9], 20).write(tmp_path / "tok")
    model = adapt("llama-tiny", f"data.tokenizer={tmp_path / 'tok'}")
    (whale,), pieces = model.tokenizer.encode(" whale"), old.encode(" whale")
    assert whale >= len(old) and len(pieces) > 1
    for name, table in ((TOKENS, parent.model.embed_tokens), ("head.table", parent.lm_head)):
        np.testing.assert_allclose(model.params[name][whale], table.weight.detach().numpy()[pieces].mean(0), atol=1e-7)
    ours, theirs = both_logits(model, parent, IDS)
    np.testing.assert_allclose(ours[:, : len(old)], theirs[:, : len(old)], atol=1e-4)
    assert blankverse.export(tmp_path / "run", tmp_path / "out", verify=True).logit_difference < 1e-4


def test_another_vocabulary_keeps_the_rows_of_the_tokens_that_it_shares(adapt, tmp_path):
    parent, old = publish(tmp_path / "base", "roberta pad 1").state_dict(), read_tokenizer(tmp_path / "base")
    (tmp_path / "tok").mkdir()
    json_tokenizer("unigram").write(tmp_path / "tok")
    model = adapt("roberta-tiny", f"data.tokenizer={tmp_path / 'tok'}")
    assert not model.config.model.position_skips_pad_id  # Id 1 is now EOS.
    pairs = [(model.tokenizer.encode(word).item(), old.encode(word).item()) for word in ("the", "object")]
    for index, origin in [*pairs, (model.tokenizer["mask"], old["mask"])]:
        assert index != origin and model.params["head.bias"][index] == parent["lm_head.bias"][origin]
        np.testing.assert_array_equal(model.params[TOKENS][index], parent["lm_head.decoder.weight"][origin])
    assert blankverse.export(tmp_path / "run", tmp_path / "out", verify=True).logit_difference < 1e-4


def test_the_tokens_of_an_unknown_script_start_apart(adapt, tmp_path):
    publish(tmp_path / "base", "bert")
    old = read_tokenizer(tmp_path / "base")
    (tmp_path / "tok").mkdir()
    extend_tokenizer(old, ["кит плывет на север " * 9], 40).write(tmp_path / "tok")
    model = adapt("bert-tiny", f"data.tokenizer={tmp_path / 'tok'}")
    before, after = np.split(model.params[TOKENS][: len(model.tokenizer)], [len(old)])
    assert len(after) > 20 and 0.3 < after.std(axis=0).mean() / before.std(axis=0).mean() < 0.7


def test_only_a_decoder_is_converted(tmp_path):
    publish(tmp_path, "bert")
    with pytest.raises(UserError, match=r"model\.stack=decoder"):
        blankverse.load_config("gpt-tiny", [f"model.init_from={tmp_path}", "data.seq_len=32"])
