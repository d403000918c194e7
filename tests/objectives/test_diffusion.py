import functools
import itertools
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import blankverse
from blankverse import Tokens, UserError
from blankverse.data_pipeline.batches import finish_batch
from blankverse.models.context import Context
from blankverse.objectives.diffusion.device import _uniform_losses
from blankverse.objectives.diffusion.host import DiffusionLmSettings
from tests.huggingface.support import publish
from tests.support import WORDS, Rig, cli, random_documents, random_params, raw_rows, short_run

TEXT = np.array([3, 14, 15, 9])


def drawn(host, rows=20_000, text=TEXT):
    return finish_batch(host, raw_rows(host.row_shape, [[text]] * rows)).arrays


@pytest.fixture(scope="module")
def network():
    """A random network's losses on TEXT under each set of masks, and its autoregressive loss over all orders."""
    rig, subsets = (
        Rig("mdlm", "data.seq_len=6", "train.batch_size=16"),
        list(itertools.product([False, True], repeat=4)),
    )
    mask, params = rig.tokenizer["mask"], random_params(rig.steps.abstract_model)
    ids = np.array(
        [[rig.tokenizer["cls"], *np.where(one, mask, TEXT), rig.tokenizer["sep"]] for one in subsets], np.int32
    )
    tokens = Tokens(ids, np.ones_like(ids), np.tile(np.arange(6), (16, 1)))
    logits = np.array(
        jax.jit(lambda params: rig.steps.abstract_model.bind(params).logits(tokens, context=Context()))(params)
    )
    logits[..., mask] = -np.inf
    losses = -log_softmax(logits[:, 1:-1].astype(np.float64), axis=-1)[:, np.arange(4), TEXT]
    orders = [
        sum(losses[subsets.index(tuple(place in order[at:] for place in range(4))), order[at]] for at in range(4))
        for order in itertools.permutations(range(4))
    ]
    return rig, params, ids, losses, np.mean(orders) / 4


def test_on_four_tokens_the_sum_over_all_masks_is_the_mean_over_all_orders(network):
    rig, params, ids, _, expected = network
    masked = ids == rig.tokenizer["mask"]
    # The integral over t of the chance of a set of k masks, over t.
    weights = np.array([k and 1 / (k * math.comb(4, k)) for k in masked.sum(axis=1).tolist()], np.float32)
    batch = rig.batch([[TEXT]] * 16) | {"inputs": ids, "weights": masked * weights[:, None]}
    assert 16 * rig.evaluate(params, batch)["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        ["mdlm"],
        ["mdlm", "objective.schedule=cosine"],
        ["mdlm", "objective.schedule=square"],
        ["mdlm", "objective.estimator=count"],
        ["llada", "objective.short_share=0"],
        ["d3pm"],
    ],
    ids=" ".join,
)
def test_every_estimator_draws_that_bound_without_bias(settings, network):
    _, _, _, losses, expected = network
    rig = Rig(*settings, "data.seq_len=6")
    arrays = drawn(rig.host, 100_000)
    masked = arrays["inputs"][:, 1:-1] == rig.tokenizer["mask"]
    estimates = (losses[masked @ [8, 4, 2, 1]] * arrays["weights"][:, 1:-1]).sum(axis=1) / arrays["scored"].sum(axis=1)
    error = estimates.std() / math.sqrt(len(estimates))
    assert error < 0.01 * expected and estimates.mean() == pytest.approx(expected, abs=3.5 * error + 0.002 * expected)
    assert masked.mean() == pytest.approx(arrays["noise_level"].mean() + 0.125 * ("count" in settings[-1]), abs=0.005)


@pytest.mark.parametrize(
    ("objective", "excluded"), [("mdlm", 1), ("llada", 0), pytest.param("sedd", 1, marks=pytest.mark.wide)]
)
def test_in_count_form_uniform_logits_give_ln_v_on_every_draw(objective, excluded):
    rig = Rig(objective, "objective.estimator=count", "data.seq_len=6", "train.batch_size=16")
    zeros = {name: np.zeros_like(one) for name, one in random_params(rig.steps.abstract_model).items()}
    for seed in range(3):
        loss = rig.evaluate(zeros, rig.batch([[TEXT], [TEXT[:1]], [TEXT[:3]]], seed=seed))["loss"]
        assert loss == pytest.approx(math.log(len(rig.tokenizer) - excluded), rel=1e-5)


def test_the_level_of_the_count_form_has_its_law_given_the_count():
    arrays = drawn(Rig("sedd", "data.seq_len=6").host.bounding())
    counts = (arrays["weights"] > 0).sum(axis=1)
    for count in range(1, 5):
        levels = arrays["noise_level"][counts == count]  # Beta(k, L + 1 - k)
        assert (levels.mean(), levels.var()) == pytest.approx((count / 5, count * (5 - count) / 150), rel=0.07)


def test_times_are_stratified_in_groups_and_no_place_in_a_group_keeps_its_stratum():
    levels = drawn(Rig("llada", "objective.strata=8", "objective.min_time=1e-9").host, 8000)["noise_level"].reshape(
        -1, 8
    )
    np.testing.assert_array_equal(np.sort((levels.astype(float) * 8).astype(int)), np.tile(np.arange(8), (1000, 1)))
    np.testing.assert_allclose(levels.mean(axis=0), 0.5, atol=0.04)


def test_one_row_of_lladas_in_a_hundred_has_a_uniform_length():
    host = Rig("llada").host
    batch = host.make_batch(raw_rows(host.row_shape, [random_documents([30])] * 20_000))
    lengths = batch.arrays["scored"].sum(axis=1)
    assert (lengths < 30).mean() == pytest.approx(0.01, abs=0.003) and lengths.min() == 1
    assert lengths[lengths < 30].mean() == pytest.approx(15, abs=2)
    assert batch.counters["dropped_tokens"] == (30 - lengths).sum()


@pytest.mark.parametrize(
    ("setting", "clean"), [("prompt_length=3", [3, 3]), ("prompt_length=0.25", [2, 3]), ("prompt_end=4 w5", [6, 12])]
)
def test_a_prompt_stays_clean_and_the_divisor_is_the_answer(setting, clean):
    rig = Rig("llada", f"objective.{setting}", "objective.short_share=0")
    arrays = rig.batch([[np.arange(8), np.arange(20, 32)]] * 8)
    is_answer = np.concatenate(
        [[False] * (1 + own) + [True] * (size - own) + [False] for own, size in zip(clean, (8, 12), strict=True)]
    )
    np.testing.assert_array_equal(arrays["scored"], np.tile(np.pad(is_answer, (0, 8)), (8, 1)))
    is_noise = arrays["inputs"] != arrays["targets"]
    assert is_noise.any() and not (is_noise & ~arrays["scored"]).any()
    counters = rig.host.make_batch(raw_rows(rig.host.row_shape, [[np.arange(8), np.arange(20, 32)]])).counters
    assert counters == {"unanswered_texts": clean.count(12)}
    with pytest.raises(UserError, match=r"objective\.prompt_"):
        rig.host.check_sample(raw_rows(rig.host.row_shape, [[np.arange(20, 21)]]))


def test_d3pms_noise_has_its_closed_forms():
    absorbing = Rig("d3pm", "objective.timesteps=4", "data.seq_len=6")
    uniform = Rig("uniform d3pm", "objective.timesteps=4", "objective.schedule=cosine", "data.seq_len=6")
    for rig, survivors in ((absorbing, 1 - np.arange(1, 5) / 4), (uniform, np.cos(np.pi * np.arange(1, 5) / 8))):
        arrays = drawn(rig.host)
        for level, kept in zip(np.unique(arrays["noise_level"]), survivors, strict=True):
            same = (arrays["inputs"][arrays["noise_level"] == level, 1:-1] == TEXT).mean()
            assert same == pytest.approx(kept + (1 - kept) / len(rig.tokenizer) * (rig is uniform), abs=0.012)


@pytest.mark.parametrize("step", [1, 2, 500, 999, 1000])
def test_uniform_d3pms_term_is_the_kl_between_posteriors_of_transition_matrices(step):
    classes, betas = 5, 1 / (1000 - np.arange(1000))
    matrices = [(1 - beta) * np.eye(classes) + beta / classes for beta in betas]
    before = functools.reduce(np.matmul, matrices[: step - 1], np.eye(classes))
    logits = np.append(np.random.default_rng(step).normal(0, 2, classes), -1e30).astype(np.float32)
    for noisy in (1, 2):
        q, p = (
            matrices[step - 1][:, noisy] * (clean @ before)
            for clean in (np.eye(classes)[1], softmax(logits[:-1].astype(float)))
        )
        q, p = q / q.sum(), p / p.sum()
        expected = np.sum(q[q > 0] * np.log(q[q > 0] / p[q > 0]))
        actual = _uniform_losses(jnp.asarray(logits), 1, noisy, (step - 1) / 1000, betas[step - 1], classes)[0]
        assert 1000 * float(actual) == pytest.approx(1000 * expected, rel=1e-3, abs=1e-4)


def test_sedds_loss_and_gradient_are_those_of_the_score_entropy():
    rig = Rig("sedd", "data.seq_len=6", "model.layers=1")
    abstract_model, mask = rig.steps.abstract_model, rig.tokenizer["mask"]
    params, batch = random_params(abstract_model), rig.batch([[TEXT]] * 8)

    def by_definition(params):
        model, level = abstract_model.bind(params), batch["noise_level"][:, None]
        tokens = Tokens(batch["inputs"], batch["segments"], batch["positions"])
        logits = model.head(model.hidden(tokens, level[:, 0], Context()), model.backbone.embeddings).dense()
        ratio, rate = 1 / jnp.expm1(-jnp.log1p(-level)), 0.999 / (1 - level)
        scores = ratio[..., None] * jnp.exp(logits) / (len(rig.tokenizer) - 1)
        true = jnp.take_along_axis(scores, batch["targets"][..., None], 2)[..., 0]
        costs = jnp.delete(scores, mask, 2).sum(2) - ratio * jnp.log(true) + ratio * (jnp.log(ratio) - 1)
        return jnp.sum(rate * costs, where=batch["inputs"] == mask) / 32

    (gradient, figures), (loss, expected) = (
        rig.gradient(params, batch),
        jax.jit(jax.value_and_grad(by_definition))(params),
    )
    assert figures["loss"] == pytest.approx(float(loss), rel=1e-4)
    for name, value in expected.items():
        np.testing.assert_allclose(gradient[name], value, atol=1e-4 * max(1, np.abs(value).max()), err_msg=name)


def test_diffusion_lm_has_the_square_root_schedule_and_a_closed_form_when_it_predicts_zero():
    levels, steps = DiffusionLmSettings().levels, np.arange(1, 2000)
    np.testing.assert_allclose(1 - levels[:-1], (1 - np.sqrt(steps / 2000 + 1e-4)) / 0.99, rtol=1e-9)
    rig = Rig("diffusion-lm", "model.layers=1", "objective.vector_width=128")
    params = {name: np.zeros_like(one) for name, one in random_params(rig.steps.abstract_model).items()}
    params["vectors.tokens"] = 8 * np.eye(128, dtype=np.float32)  # So far apart that rounding never errs.
    figures = rig.evaluate(params, rig.batch([random_documents([30], seed) for seed in range(8)]))
    assert figures["loss"] == pytest.approx(64 / 128 + levels[0], abs=0.003) and figures["rounding_error"] < 1e-6


@pytest.mark.slow
def test_eval_calls_it_a_bound_and_its_standard_error_is_the_spread_of_its_draws(corpus, tmp_path, monkeypatch):
    publish(tmp_path / "bert", "bert")
    settings = ["objective.name=mdlm", "train.batch_size=8"]
    runs = []
    for seed in range(0, 48, 4):
        monkeypatch.setattr("blankverse.data_pipeline.loader.VALIDATION_SEED", seed)
        runs.append(blankverse.evaluate(tmp_path / "bert", corpus, settings, draws=4, max_tokens=1200))
    spread, error = np.std([one["loss"] for one in runs], ddof=1), np.mean([one["standard_error"] for one in runs])
    assert 0.55 < spread / error < 1.6
    assert runs[0]["tokens"] == 1200 and "perplexity" not in runs[0]
    assert runs[0]["perplexity_bound"] == pytest.approx(math.exp(runs[0]["loss"]))
    assert "upper bound" in cli("eval", tmp_path / "bert", "--data", corpus, "--max-tokens", 99, *settings).stdout
    refusal = cli("eval", tmp_path / "bert", "--data", corpus, "--draws", 3).stderr
    assert "--draws" in refusal and "diffusion" in refusal


@pytest.mark.parametrize(
    ("recipe", "refusal"),
    [
        ("mdlm-tiny", None),
        *(
            pytest.param(*case, marks=pytest.mark.wide)
            for case in [
                ("sedd-tiny", "objective.time_input=true"),
                ("llada-tiny", None),
                ("diffusion-lm-tiny", "task is None"),
            ]
        ),
    ],
)
def test_it_starts_from_an_imported_encoder_and_a_masked_model_exports(recipe, refusal, corpus, tmp_path):
    publish(tmp_path / "bert", "bert")
    settings = short_run(corpus, tmp_path / "run", trains_tokenizer=False)
    settings += [f"model.init_from={tmp_path / 'bert'}", "data.seq_len=32"]
    run = blankverse.train(blankverse.load_config(recipe, [*settings, "train.steps=0"])).run_dir
    if recipe != "diffusion-lm-tiny":
        tokens = Tokens(np.arange(WORDS, WORDS + 9)[None], np.ones((1, 9), int), np.arange(9)[None])
        np.testing.assert_allclose(
            *(blankverse.load(one).logits(tokens) for one in (run, tmp_path / "bert")), atol=1e-5
        )
    result = cli("export", run, "--out", tmp_path / "out", "--verify", "--json")
    assert refusal in result.stderr if refusal else json.loads(result.stdout)["architecture"] == "BertForMaskedLM"
    assert refusal or blankverse.load(tmp_path / "out").config.objective == blankverse.load(run).config.objective
