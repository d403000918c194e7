import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import blankverse
from blankverse import Tokens
from blankverse.inference import decode_loop
from blankverse.inference.speculative import verify_drafts
from blankverse.inference.text import TextCodec
from blankverse.inference.token_sampler import TokenSampler
from blankverse.models.context import Context
from blankverse.models.parameters import AbstractModel
from blankverse.objectives.registry import Objective
from tests.inference.support import random_model

FEW = 3
kinds = pytest.mark.parametrize("heads", ["sequential", pytest.param("parallel", marks=pytest.mark.wide)])


@functools.cache
def model_of_few_words(heads):
    """Its heads are random, and with three words are still often right."""

    def change(params, tokenizer):
        for name in params:  # Or every position would give the same word.
            params[name] *= 0 if name.endswith("bias") else 10 if "embeddings" in name else 1
        params["head.table"][FEW:] = 0
        params["head.table"][:, 0] = np.where(np.arange(128) < FEW, 0, -100)
        for name in (name for name in params if name.endswith("final_norm.scale")):
            params[name][0], params[name.replace("scale", "bias")][0] = 0, 1

    shape = ["model.tied_head=false", "objective.depth=3", "data.seq_len=64", "model.window=20"]
    return random_model("mtp", f"objective.heads={heads}", *shape, change=change)


@pytest.fixture(autouse=True)
def prompts_of_digits(monkeypatch):
    monkeypatch.setattr(TextCodec, "encode_prompt", lambda _, prompt: np.array(list(map(int, prompt)), np.int32))
    monkeypatch.setattr(decode_loop, "_MAX_PREFILL_CHUNK", 4)


def test_the_worked_example_accepts_seven_in_ten_and_follows_p():
    p, q, count = np.log([0.5, 0.3, 0.2]), np.log([0.2, 0.3, 0.5]), 40_000
    drafts = np.random.default_rng(0).choice(3, (count, 1), p=np.exp(q))
    verify = functools.partial(verify_drafts, TokenSampler(1.0), jnp.array([p, q]), jnp.array([q]))
    kept, after = map(np.asarray, jax.jit(jax.vmap(verify))(drafts, jax.random.split(jax.random.key(0), count)))
    assert kept.mean() == pytest.approx(0.7, abs=0.008) and not after[kept == 0].any()
    np.testing.assert_allclose(np.bincount(np.where(kept, drafts[:, 0], after)) / count, np.exp(p), atol=0.008)
    np.testing.assert_allclose(np.bincount(after[kept == 1]) / kept.sum(), np.exp(q), atol=0.01)


def uncached_drafts(model):
    """ids -> what each head drafts after them, from the training pass over the whole row."""
    abstract_model = AbstractModel(Objective.of(model.config).device_half(model.vocab_size))

    @jax.jit
    def drafts(params, ids, length):
        device, context, places = abstract_model.bind(params), Context(), jnp.arange(64)[None]
        tokens, embeddings, stack = (
            Tokens(ids[None], jnp.ones_like(places), places),
            device.backbone.embeddings,
            device.backbone.decoder,
        )
        trunk, state = (
            stack.run(embeddings(tokens, context), tokens, context, slice(-1)),
            device.backbone(tokens, context),
        )
        for depth, extra in enumerate(device.extra_heads, 1):
            x = trunk if extra.join is None else extra.join(state, jnp.roll(ids, -depth)[None], embeddings)
            state = extra.block(x, tokens, context)
            ids = ids.at[length - 1 + depth].set(device.head(state, embeddings).dense()[0, length - 2].argmax())
        return jax.lax.dynamic_slice_in_dim(ids, length, 3)

    return lambda ids: drafts(model.params, np.pad(ids, (0, 64 - len(ids))), len(ids)).tolist()


@kinds
def test_greedy_output_is_the_plain_one_and_the_drafts_are_those_of_no_cache(heads):
    model, prompts = model_of_few_words(heads), ["", "5", "0123456789", "21021", "99", "1111111"]
    plain, drafted = (blankverse.generate(model, prompts, max_new_tokens=40, speculative=one) for one in (False, True))
    assert [one.token_ids for one in drafted] == [one.token_ids for one in plain]
    assert 0.1 < sum(one.accepted for one in drafted) / sum(one.drafted for one in drafted) < 0.9

    drafts = uncached_drafts(model)
    for prompt, result in zip(prompts, drafted, strict=True):
        ids, done, passes = [model.tokenizer["bos"], *map(int, prompt), *result.token_ids], len(prompt) + 2, 1
        while done < len(ids):
            matches = (a == b for a, b in zip(drafts(ids[:done]), ids[done:], strict=False))
            done, passes = done + 1 + len(list(itertools.takewhile(bool, matches))), passes + 1
        assert result.passes == passes


@kinds
@pytest.mark.slow
def test_sampled_output_has_the_models_own_distribution(heads):
    model, length, count = model_of_few_words(heads), 4, 3000
    outcomes = np.array(list(itertools.product(range(FEW), repeat=length)))
    ids = np.concatenate([np.tile([model.tokenizer["bos"], 7], (len(outcomes), 1)), outcomes], axis=1)
    logits = np.asarray(
        model.logits(Tokens(ids, np.ones_like(ids), np.tile(np.arange(length + 2), (len(ids), 1)))), float
    )
    probabilities = np.take_along_axis(special.softmax(logits[:, 1:-1] / 2, axis=-1), outcomes[..., None], 2).prod(
        axis=(1, 2)
    )

    results = blankverse.generate(model, ["7"] * count, max_new_tokens=length, temperature=2, speculative=True)
    found = np.bincount(
        np.array([one.token_ids for one in results]) @ FEW ** np.arange(length)[::-1], minlength=len(ids)
    )
    assert 0.2 < sum(one.accepted for one in results) / sum(one.drafted for one in results) < 0.9
    assert stats.chisquare(found, count * probabilities / probabilities.sum()).pvalue > 0.01
