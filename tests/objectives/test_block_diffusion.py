"""Block diffusion against MDLM, a causal LM, a loop over blocks, and a likelihood that is summed exactly."""

import functools
import itertools
import math

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blankverse
from blankverse import Tokens, UserError
from blankverse.inference import block_diffusion
from blankverse.inference.dispatch import generator_for
from blankverse.inference.text import TextCodec
from blankverse.models.context import Context
from blankverse.models.weights import swap_stack
from blankverse.objectives.device_half import tokens_of
from tests.inference.support import random_model
from tests.support import Rig, assert_trees_close, emulated, random_documents, shared_rig, tiny_config, uneven_rows

NAME, SIZE = "block-diffusion", 4
ROTARY = ("model.preset=eurobert", "model.window=6", "model.global_every=2")


@functools.cache
def predictor(rig):
    model = rig.steps.abstract_model
    params = rig.random_params()
    return params, jax.jit(lambda batch: model.bind(params).predict(batch, Context()).dense())


@given(st.lists(st.integers(1, 40), min_size=8, max_size=20), st.sampled_from([1, 2, 4, 8]))
def test_every_text_starts_a_block_and_an_epoch_has_each_token_once(lengths, size):
    rig, documents = shared_rig(NAME, f"objective.block_size={size}"), random_documents([300, *lengths])
    loader, seen = rig.loader(documents), []
    rows = len(loader.train_rows[""])
    for step in range(-(-rows // 8)):
        batch = {name: x[: rows - 8 * step] for name, x in loader.batch(step + 1).arrays.items()}
        is_start = (batch["positions"] == 0) & (batch["segments"] > 0)
        assert not (np.nonzero(is_start)[1] % size).any() and (batch["inputs"][is_start] == rig.tokenizer["cls"]).all()
        assert np.array_equal(batch["inputs"] != batch["targets"], batch["weights"] > 0)
        blocks = (x.reshape(-1, size) for x in (batch["weights"], batch["positions"] > 0, batch["targets"]))
        for weights, is_maskable, ids in zip(*blocks, strict=True):
            assert weights.sum() == pytest.approx(is_maskable.sum()) and not weights[~is_maskable].any()
            assert (ids[-1] == rig.tokenizer["sep"]) == (rig.tokenizer["sep"] in ids)
        seen += batch["targets"][batch["scored"]].tolist()
    assert sorted(seen) == sorted(np.concatenate(documents).tolist())


def test_one_block_is_mdlm():
    block, mdlm = Rig(NAME, *ROTARY, "objective.block_size=32"), Rig("mdlm", *ROTARY)
    params, batch = mdlm.random_params(), mdlm.batch([random_documents([size], size) for size in (30, 12, 21)])
    expected, metrics = mdlm.gradient(params, batch)
    gradient, own = block.gradient(params, {name: batch[name] for name in block.batch([])})
    assert own["loss"] == pytest.approx(metrics["loss"], abs=1e-5)
    assert_trees_close(gradient, expected, 1e-5)


def test_with_the_shift_blocks_of_one_token_are_a_causal_lm():
    block = Rig(NAME, *ROTARY, "objective.block_size=1", "objective.shift=true")
    causal = Rig("causal", *ROTARY, "model.preset=llama", "model.norm_epsilon=1e-5")
    params, batch = block.random_params(), block.batch(uneven_rows(block))
    params["head.bias"] *= 0
    decoder = causal.objective.device_half(len(block.tokenizer))
    decoder = type(block.steps.abstract_model)(decoder).bind({swap_stack(name): x for name, x in params.items()})
    expected = jax.jit(lambda: decoder.logits(tokens_of(batch)._replace(ids=batch["targets"]), context=Context()))()
    logits = jax.jit(lambda: block.steps.abstract_model.bind(params).predict(batch, Context()).dense())()
    is_predicted, words = batch["weights"] > 0, block.tokenizer.ordinary_ids
    assert np.array_equal(is_predicted, batch["positions"] > 0)
    np.testing.assert_allclose(
        logits[is_predicted][:, words], np.roll(expected, 1, 1)[is_predicted][:, words], atol=1e-5
    )


@pytest.mark.parametrize("shift", ["false", "true"])
def test_a_block_is_predicted_from_its_own_noisy_tokens_and_earlier_clean_ones_alone(shift):
    rig = shared_rig(NAME, *ROTARY, f"objective.shift={shift}")
    (_, predict), batch = predictor(rig), rig.batch([random_documents([31])])
    own, columns = slice(2 * SIZE, 3 * SIZE), np.arange(32)

    def effect(field, where):
        changed = batch | {field: np.where(where, (batch[field] + 1) % 90, batch[field])}
        return np.abs(predict(changed) - predict(batch))[0, own].max()

    assert effect("targets", columns >= own.start) == effect("inputs", columns // SIZE != 2) == 0
    assert min(effect("targets", columns == own.start - 1), effect("inputs", columns == own.stop - 1)) > 1e-3


@pytest.mark.parametrize("platform", ["tpu", pytest.param("gpu", marks=pytest.mark.wide)], ids=["splash", "triton"])
def test_a_fused_kernel_gives_the_same_gradient(platform):
    plain, fused = shared_rig(NAME), Rig(NAME, attention=emulated(platform))
    params, batch = plain.random_params(), plain.batch(uneven_rows(plain))
    assert_trees_close(fused.gradient(params, batch)[0], plain.gradient(params, batch)[0], 1e-5)
    assert {choice.backend.name for choice in fused.steps.attention.choices.values()} < {"splash", "triton"}


@pytest.mark.parametrize("estimator", ["count", "time"])
def test_the_loss_estimates_a_bound_on_the_likelihood_of_every_order_of_unmasking(estimator):
    rig, text = shared_rig(NAME, *ROTARY, "objective.shift=false"), random_documents([6])
    (_, predict), clean, mask = predictor(rig), rig.batch([text] * 8), rig.tokenizer["mask"]
    blocks = [(1, 2, 3), (4, 5, 6, 7)]  # After CLS, and up to SEP.

    @functools.cache
    def log_probs(masked):
        inputs = np.where(np.isin(np.arange(32), masked), mask, clean["targets"])
        logits = jax.nn.log_softmax(predict(clean | {"inputs": inputs})[0])
        return np.asarray(logits)[np.arange(32), clean["targets"][0]]

    by_order = [
        [sum(log_probs(tuple(sorted(order[at:])))[order[at]] for at in range(len(order))) for order in orders]
        for orders in map(itertools.permutations, blocks)
    ]
    bound = -sum(map(np.mean, by_order))
    exact = -sum(np.logaddexp.reduce(values) - math.log(len(values)) for values in by_order)

    host = Rig(NAME, f"objective.estimator={estimator}", "train.batch_size=4000")
    weights = host.batch([text] * 4000)["weights"]
    losses = [
        -sum(row[list(block)] @ log_probs(tuple(at for at in block if row[at]))[list(block)] for block in blocks)
        for row in weights
    ]
    assert exact < bound and abs(np.mean(losses) - bound) < 3 * np.std(losses) / math.sqrt(len(losses))


@pytest.mark.parametrize("settings", [(), (*ROTARY, "objective.shift=true")], ids=["bert", "shifted"])
def test_sampling_with_the_kv_cache_is_a_loop_over_full_passes(settings, monkeypatch):
    monkeypatch.setattr(block_diffusion, "_MAX_PREFILL_CHUNK", 4)
    monkeypatch.setattr(TextCodec, "encode_prompt", lambda _, prompt: np.arange(5, 5 + len(prompt)))
    model, prompts = random_model(NAME, *settings), ["", "abc", "abcdefghi"]
    tokenizer = model.tokenizer
    options = {"max_new_tokens": 10, "temperature": 0, "sampler": "confidence"}
    allowed = np.isin(np.arange(len(tokenizer)), [*tokenizer.ordinary_ids, tokenizer["sep"]])
    for prompt, result in zip(prompts, blankverse.generate(model, prompts, **options), strict=True):
        ids = np.array([tokenizer["cls"], *range(5, 5 + len(prompt)), *[tokenizer["mask"]] * (23 - len(prompt))])
        while len(masks := np.flatnonzero(ids == tokenizer["mask"])):
            masks = masks[masks // SIZE == masks[0] // SIZE]
            logits = model.logits(Tokens(ids[None], np.ones((1, 24), int), np.arange(24)[None]))[0, masks]
            log_probs = np.asarray(jax.nn.log_softmax(np.where(allowed, logits, -np.inf)))
            best = log_probs.max(axis=1).argmax()
            ids[masks[best]] = log_probs[best].argmax()
        assert result.token_ids == ids[1 + len(prompt) :][:10].tolist()
    assert isinstance(generator_for(model, "auto"), block_diffusion.BlockDiffusionGenerator)


def test_sampling_ends_at_sep_and_depends_on_the_seed():
    def end_soon(params, tokenizer):
        params["head.bias"][tokenizer["sep"]] = 3

    model = random_model(NAME, change=end_soon)
    results = [blankverse.generate(model, "", max_new_tokens=28, seed=seed) for seed in (0, 1, 0)]
    assert results[0] == results[2] != results[1]
    assert all(
        one.finish == "end" and one.token_ids.index(model.tokenizer["sep"]) == len(one.token_ids) - 1 for one in results
    )


@pytest.mark.parametrize(
    ("setting", "key"), [("objective.block_size=5", "block_size"), ("model.positions=relative", "positions")]
)
def test_settings_that_cannot_work_are_refused(setting, key):
    with pytest.raises(UserError, match=key):
        tiny_config(NAME, setting)
