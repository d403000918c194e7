import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

import blankverse
from blankverse import UserError
from blankverse.inference.diffusion_samplers import Jump, plan_reveals, uniform_posterior, unmask
from blankverse.inference.text import TextCodec
from blankverse.objectives.diffusion.device import DiffusionLmDevice
from tests.inference.support import random_model
from tests.support import WORDS

MASK = 2


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_a_perfect_network_on_00_and_11_mixes_a_pair_once_in_twice_the_steps(steps):
    rng, count = np.random.default_rng(0), 8000

    def perfect(ids, columns, step):
        known = ids.min(axis=1, keepdims=True)
        return np.where(known == MASK, rng.integers(0, 2, columns.shape), known), np.zeros(columns.shape)

    plans = [plan_reveals(np.arange(2), "ancestral", steps, None, rng) for _ in range(count)]
    *_, ids = unmask(perfect, np.full((count, 2), MASK), np.ones((count, 2), bool), plans)
    assert (ids < MASK).all() and (ids[:, 0] != ids[:, 1]).mean() == pytest.approx(1 / (2 * steps), abs=0.015)


@given(
    st.integers(1, 30),
    st.integers(1, 40),
    st.none() | st.integers(1, 12),
    st.sampled_from(["confidence", "random", "ancestral"]),
)
def test_blocks_go_from_the_left_in_equal_shares_and_nothing_revealed_changes(masks, steps, block, sampler):
    rng, blocks = np.random.default_rng(masks), -(-masks // (block or masks))
    if steps < blocks:
        with pytest.raises(UserError, match=f"--steps {steps} .* {blocks} blocks"):
            plan_reveals(np.arange(masks), sampler, steps, block, rng)
        return
    confidence, turns = rng.permutation(masks + 2), plan_reveals(1 + np.arange(masks), sampler, steps, block, rng)
    is_masked = np.pad(np.ones((1, masks), bool), ((0, 0), (1, 1)))
    # Each token is the number of the step that revealed it.
    *_, (when,) = unmask(
        lambda ids, at, step: (np.full(at.shape, step), confidence[at]), is_masked - 2, is_masked, [turns]
    )
    assert len(turns) == steps and when[0] == when[-1] == -2 and (when[1:-1] >= 0).all()
    first = 0
    for number, start in enumerate(range(1, masks + 1, block or masks)):
        own, shares = (
            slice(start, min(start + (block or masks), masks + 1)),
            steps // blocks + (number < steps % blocks),
        )
        counts, size = np.bincount(when[own] - first, minlength=shares), own.stop - start
        assert len(counts) == shares
        assert sampler == "ancestral" or counts.tolist() == [
            size // shares + (at < size % shares) for at in range(shares)
        ]
        assert sampler != "confidence" or (np.diff(when[own][np.argsort(-confidence[own])]) >= 0).all()
        first += shares


@pytest.mark.parametrize(("level", "next_level"), [(1.0, 0.6), (0.6, 0.1), (0.1, 0.0)])
def test_a_jump_of_uniform_d3pm_is_bayes_rule(level, next_level):
    clean, rate = np.array([0.6, 0.3, 0.1, 0.0]), 1 - (1 - level) / (1 - next_level)
    before, jump = ((1 - noise) * np.eye(4) + noise / 4 for noise in (next_level, rate))
    joint = (clean @ before) * jump[:, 2]
    actual = uniform_posterior(jnp.log(jnp.append(clean, 0)), 2, Jump(level, next_level, rate), 4)
    np.testing.assert_allclose(softmax(np.asarray(actual)), np.append(joint / joint.sum(), 0), atol=1e-6)


def test_diffusion_lms_sampler_gives_the_data_of_a_perfect_network(monkeypatch):
    probabilities = np.array([0.7, 0.2, 0.1])

    def perfect(self, tokens, noisy, is_word, levels, context):
        words, level = self.vectors.tokens[...][:3], levels[:, None, None]
        distances = jnp.square(noisy[:, :, None] - jnp.sqrt(1 - level[..., None]) * words).sum(axis=-1)
        weights = jnp.exp(
            (scores := np.log(probabilities) - distances / (2 * level)) - scores.max(axis=-1, keepdims=True)
        )
        return weights / weights.sum(axis=-1, keepdims=True) @ words

    def far_apart(params, tokenizer):
        params["vectors.tokens"][:] = 50
        params["vectors.tokens"][:3] = 3 * np.eye(3, 16)

    monkeypatch.setattr(DiffusionLmDevice, "denoise", perfect)
    results = blankverse.generate(random_model("diffusion-lm", change=far_apart), [""] * 60, steps=100)
    np.testing.assert_allclose(
        np.bincount(np.concatenate([one.token_ids for one in results])) / 1800, probabilities, atol=0.035
    )


@pytest.mark.parametrize(
    "objective",
    [
        "mdlm",
        *(
            pytest.param(name, marks=pytest.mark.wide)
            for name in ("llada", "sedd", "d3pm", "uniform d3pm", "diffusion-lm")
        ),
    ],
)
def test_it_continues_and_infills_with_words_alone_and_shows_each_step(objective, monkeypatch):
    def fond_of_masks(params, tokenizer):
        params.get("head.bias", np.zeros(128))[tokenizer["mask"]] = 50

    model, seen = random_model(objective, change=fond_of_masks), []
    ids = {"[MASK]": model.tokenizer["mask"]}
    monkeypatch.setattr(
        TextCodec,
        "encode_prompt",
        lambda _, text: np.array([ids.get(word, 7) for word in text.replace("]", "] ").split()], np.int32),
    )
    unmasks = objective not in ("uniform d3pm", "diffusion-lm")
    options = {"steps": 3, "sampler": "confidence" if unmasks else None}
    result = blankverse.generate(model, "w7 w7", suffix="w8", max_new_tokens=8, on_progress=seen.append, **options)
    assert len(result.token_ids) == 8 and max(result.token_ids) < WORDS and result.passes == 3
    assert [one.text.count("░") for one in seen] == ([5, 2, 0] if unmasks else [0] * 3) and seen[-1].text == result.text
    again, other = (
        blankverse.generate(model, "w7 w7", suffix="w8", max_new_tokens=8, seed=seed, **options) for seed in (0, 1)
    )
    assert again == result != other

    filled = blankverse.generate(model, "w7 [MASK] w7 [MASK] [MASK]", **options)
    assert filled.text == "w7 w{} w7 w{} w{}".format(*filled.token_ids)
    for mistake, message in [
        ({"speculative": True}, "--speculative"),
        ({"suffix": "a", "prompt": "[MASK]"}, "--suffix"),
    ]:
        with pytest.raises(UserError, match=message):
            blankverse.generate(model, **mistake)
    with pytest.raises(UserError, match=r"prompt.*long"):
        blankverse.generate(model, " ".join(itertools.repeat("w7", 30)))
