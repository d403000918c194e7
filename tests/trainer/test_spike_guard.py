"""The spike guard's rule against closed forms, and in runs that meet garbage."""

import json
import math
import re
import statistics

import numpy as np
import pytest

import blankverse
from blankverse import RunError
from blankverse.checkpoint.reader import CheckpointReader
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.data_pipeline.loader import Loader
from blankverse.trainer.spike_guard import LAG, MAX_STREAK, MIN_HISTORY, WINDOW, Limits, SpikeGuard
from tests.support import assert_trees_close, cli, read_events, read_metrics, repeatable, rewind

GUARDED = ["train.spike_guard=true", "optimizer.schedule=constant", "optimizer.warmup=0", "eval.every=null"]
GUARDED += ["train.steps=200", "checkpoint.every=null"]


def simulate(losses, norms, guard=None, first=1):
    """Play the devices' part, and return the guard and the steps that it has had skipped."""
    guard, skipped = guard or SpikeGuard(6, 0), []
    for step, (loss, norm) in enumerate(zip(losses, norms, strict=True), first):
        limits = guard.limits(step)
        if is_skipped := not limits.allow(loss, norm, 1.0):
            skipped.append(step)
        guard.observe(step, loss, norm, 1.0, is_skipped=is_skipped)
    return guard, skipped


def noise(steps, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(3, 0.1, steps), rng.lognormal(0, 0.2, steps)


def test_the_limits_are_six_deviations_above_the_last_128_steps():
    losses, norms = noise(300)
    guard, skipped = simulate(losses, norms)
    window = slice(301 - LAG - WINDOW, 301 - LAG)
    loss, log_norm = (statistics.mean(x[window]) + 6 * statistics.stdev(x[window]) for x in (losses, np.log(norms)))
    assert not skipped and guard.limits(301)[:2] == pytest.approx((loss, math.exp(log_norm)))
    assert simulate(*noise(MIN_HISTORY))[0].limits(MIN_HISTORY + 1) == Limits(math.inf, math.inf)


def test_a_bump_in_a_loss_with_no_noise_is_no_spike():
    assert simulate([3.0] * 99 + [3.1, 3.2, 3.0], [1.0] * 99 + [1.9, 1.0, 2.1])[1] == [101, 102]


@pytest.mark.parametrize("seed", range(5))
def test_a_stored_history_gives_the_same_decisions_from_any_step(seed):
    (losses, norms), rng = noise(400, seed), np.random.default_rng(seed)
    losses[rng.integers(50, 400, 9)], norms[rng.integers(50, 400, 9)], losses[rng.integers(50, 400)] = 9, 40, math.nan
    cut = int(rng.integers(1, 400))
    guard, before = simulate(losses[:cut].tolist(), norms[:cut].tolist())
    restored = SpikeGuard(6, cut, json.loads(json.dumps(guard.to_json(), allow_nan=False)))
    expected = [step + 1 for step in range(400) if not (losses[step] < 9 and norms[step] < 40)]
    assert before + simulate(losses[cut:], norms[cut:], restored, cut + 1)[1] == expected


def test_a_lasting_change_is_let_through_and_only_a_high_loss_counts_as_divergence():
    losses, norms = noise(400)
    norms[200:] *= 50
    guard, skipped = simulate(losses, norms)
    assert skipped == list(range(201, 200 + MAX_STREAK + LAG)) and guard.strikes == 0
    losses[200:] += 3
    guard, _ = simulate(losses, norms)
    assert (guard.strikes, guard.healthy_step) == (200 - LAG, 199)


@pytest.mark.parametrize(("boundary", "rises", "strikes"), [(600, True, 300 - LAG), (505, True, 0), (600, False, 0)])
def test_a_phase_boundary_does_not_forgive_a_divergence(boundary, rises, strikes):
    losses, norms = noise(800)
    losses[500 : None if rises else 570] += 6
    guard, _ = simulate(losses[:boundary], norms[:boundary])
    guard.begin_phase()
    simulate(losses[boundary:], norms[boundary:], guard, boundary + 1)
    assert guard.strikes == strikes and (499 in guard.protected_steps) == rises


def test_a_slow_rise_that_never_spikes_is_divergence():
    losses, norms = noise(2000)
    guard, skipped = simulate(losses + np.maximum(np.arange(2000) - 500, 0) / 500, norms)
    assert not skipped and guard.strikes > 1000 and 600 < guard.healthy_step < 900


@pytest.fixture
def garbage(monkeypatch):
    """The steps in this set get random targets."""
    steps, read = set(), Loader._batch

    def spoiled(self, readers, step, rows):
        batch = read(self, readers, step, rows)
        if step in steps:
            batch.arrays["targets"][:] = np.random.default_rng(step).integers(20, 250, batch.arrays["targets"].shape)
        return batch

    monkeypatch.setattr(Loader, "_batch", spoiled)
    return steps


def optimizer_state(run, step):
    reader = CheckpointReader(run / "checkpoints" / str(step))
    return {name: reader._open("optimizer", name).read().result() for name in reader._list_arrays("optimizer")}


def test_garbage_is_skipped_with_the_moments_untouched_and_a_resume_is_exact(job, garbage, tmp_path):
    garbage |= {181, 182, 183, 184, 191}
    settings = [*GUARDED, "checkpoint.every=4", "checkpoint.keep=7", f"log.alert_command=cat >> {tmp_path}/alerts"]
    run = blankverse.train(job(*settings, "log.every=7")).run_dir
    assert [event["step"] for event in read_events(run, "spike")] == sorted(garbage)
    assert (
        read_metrics(run)[-1]["skipped_steps"] == json.loads(cli("status", run, "--json").stdout)["skipped_steps"] == 5
    )
    assert next(line for line in read_metrics(run) if line["step"] == 182)["update_norm"] == 0
    assert_trees_close(optimizer_state(run, 184), optimizer_state(run, 180), 0)
    assert_trees_close(blankverse.load(run, step=184).params, blankverse.load(run, step=180).params, 0)
    spike, finish = map(json.loads, (tmp_path / "alerts").read_text().splitlines())
    assert (spike["event"], spike["step"], spike["run"], finish["event"]) == ("spike", 181, str(run), "finish")

    rewind(run, tmp_path / "resumed", 184)
    resumed = blankverse.train(job(*settings, "log.every=7", name="resumed")).run_dir
    assert repeatable(read_metrics(resumed)) == repeatable(read_metrics(run))
    assert_trees_close(blankverse.load(resumed).params, blankverse.load(run).params, 0)
    branch = blankverse.train(job(*GUARDED, f"run.branch_from={run}/checkpoints/188", name="branch")).run_dir
    assert_trees_close(blankverse.load(branch).params, blankverse.load(run).params, 0)


def test_a_phase_with_a_far_higher_loss_is_no_spike(job, garbage):
    garbage |= set(range(161, 221))
    phases = "phases=[{steps: 160}, {steps: 60, optimizer: {learning_rate: 1e-3}}]"
    settings = [one for one in GUARDED if "train.steps" not in one]
    run = blankverse.train(
        job(*settings, "train.steps=220", phases, "train.divergence_steps=20", "log.every=80")
    ).run_dir
    losses = {line["step"]: line["loss"] for line in read_metrics(run)}
    assert losses[161] > 2 * losses[160] and not read_events(run, "spike")


@pytest.mark.parametrize(
    "objective",
    ["mdlm", *(pytest.param(name, marks=pytest.mark.wide) for name in ("llada", "sedd", "d3pm", "uniform d3pm"))],
)
def test_the_long_tail_of_a_diffusion_loss_is_no_spike(job, objective):
    run = blankverse.train(job(*GUARDED, "train.steps=500", "log.tensorboard=false", objective=objective)).run_dir
    losses, norms = (np.array([line[key] for line in read_metrics(run)]) for key in ("loss", "grad_norm"))
    windows = np.lib.stride_tricks.sliding_window_view(losses[:-1], WINDOW)
    assert (losses[WINDOW:] > windows.mean(1) + 6 * windows.std(1)).any(), "the plain rule would misfire"
    # A noisy batch raises the loss with the gradient. A gradient that jumps alone is a real spike.
    for event in read_events(run, "spike"):
        assert event["loss"] < np.percentile(losses, 90) and event["grad_norm"] > 5 * np.median(norms)


def test_a_skip_into_a_mixture_with_a_higher_loss_is_no_spike(job, corpus, tmp_path):
    (noise := tmp_path / "noise.txt").write_text(np.random.default_rng(0).bytes(4000).hex())
    sources = [
        "data.files=null",
        f"data.sources.a.files={corpus}",
        f"data.sources.b.files={noise}",
        "data.sources.b.weight=0",
    ]
    config = job(*GUARDED, *sources, "data.stages.181.b=9", "checkpoint.every=160", "log.every=80")
    run = blankverse.train(config).run_dir
    assert cli("rollback", run, "--step", 160, "--skip-batches", 30).exit_code == 0
    blankverse.train(config)
    losses = {line["step"]: line["loss"] for line in read_metrics(run)}
    assert losses[180] > 1.5 * losses[160] and not read_events(run, "spike")


def test_a_run_that_keeps_diverging_stops_and_keeps_its_last_healthy_checkpoint(job, garbage, tmp_path):
    garbage |= set(range(165, 300))
    settings = [*GUARDED, "train.steps=300", "train.divergence_steps=45", "checkpoint.every=20", "checkpoint.keep=1"]
    with pytest.raises(RunError, match=r"diverged.*rollback \S+ --step 160 ") as raised:
        blankverse.train(job(*settings, "log.every=50"))
    assert RunFolder(tmp_path / "run").saved_steps() == [160, 200]
    assert re.search(rf"stopped at step {164 + 45 + LAG - 1}\b", str(raised.value))
    status = json.loads(cli("status", tmp_path / "run", "--json").stdout)
    assert (status["state"], status["detail"]) == ("failed", str(raised.value))


def test_the_paper_scale_transformers_are_guarded():
    names = [recipe["name"] for recipe in json.loads(cli("recipes", "--json").stdout)]
    configs = {name: blankverse.load_config(name) for name in names if not re.search("tiny|bench|gram|cbow", name)}
    assert [name for name, one in configs.items() if one.train.spike_guard != one.model.is_transformer] == []
