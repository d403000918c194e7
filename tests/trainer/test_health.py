"""Health metrics against NumPy, and the naming of slow hosts."""

import json
import time

import jax
import numpy as np
import pytest

import blankverse
from blankverse.checkpoint.reader import CheckpointReader
from blankverse.data_pipeline.batches import batch_fields
from blankverse.distributed.stragglers import HostTiming, StragglerWarnings, find_stragglers
from blankverse.objectives.causal.device import scored_positions
from blankverse.objectives.device_half import tokens_of
from blankverse.objectives.registry import Objective
from blankverse.parallel.mesh import place_batch
from blankverse.trainer import tracker
from blankverse.trainer.compiled_steps import StepFunctions
from blankverse.trainer.inputs import open_inputs
from blankverse.trainer.norms import norms_by_layer
from tests.support import assert_trees_close, read_metrics, rewind, shared_rig, uneven_rows


def norm(arrays):
    return np.sqrt(sum(np.square(array, dtype=float).sum() for array in arrays))


def layer(tree, index):
    return [array[index] for name, array in tree.items() if ".layers." in name]


def test_the_logged_norms_and_the_largest_logit_are_those_of_the_checkpoints(job, run):
    blankverse.train(config := job("train.steps=13"))
    before, after = (CheckpointReader(run / f"checkpoints/{step}").arrays() for step in (12, 13))
    line = read_metrics(run)[-1]
    assert line["param_norm"] == pytest.approx(norm(after.values()), rel=1e-5)
    assert line["param_norm/decoder.1"] == pytest.approx(norm(layer(after, 1)), rel=1e-5)
    change = [after[name] - before[name] for name in after]
    assert line["update_norm"] == pytest.approx(norm(change), rel=1e-3)
    assert norm(value for key, value in line.items() if key.startswith("grad_norm/")) == pytest.approx(
        line["grad_norm"]
    )

    batch = open_inputs(Objective.of(config), None).loader.batch(13).arrays
    logits = np.asarray(blankverse.load(run, step=12).logits(tokens_of(batch)))
    assert line["max_logit"] == pytest.approx(logits[np.asarray(scored_positions(batch))].max(), abs=1e-4)
    assert 10**7 < line["memory_bytes"] <= line["peak_memory_bytes"]


def test_the_gradients_norms_are_by_layer_and_measuring_changes_no_bit():
    class WithoutHealth(StepFunctions):
        def _update(self, *arguments):
            state, output = super()._update(*arguments)
            return state, output.sums.terms

    rig = shared_rig("causal")
    steps, batch = rig.steps, rig.batch(uneven_rows(rig))
    twin = WithoutHealth(steps.config, steps.model, batch_fields(rig.host), steps.mesh, steps.attention)
    gradient, _ = rig.gradient(jax.device_get(rig.initial_state().variables), batch)
    (state, output), (plain, _) = (
        one.update(rig.initial_state(), place_batch(batch, steps.mesh), 0.01, steps.loss_weights(1, 9))
        for one in (steps, twin)
    )
    assert_trees_close(*(jax.device_get(one.params) for one in (state, plain)), 0)
    norms = norms_by_layer(np.asarray(output.grad_squares), steps.abstract_model.trainable)
    assert norms.keys() == {"embeddings", "decoder", "decoder.0", "decoder.1"}
    assert [norms[f"decoder.{at}"] for at in (0, 1)] == pytest.approx(
        [norm(layer(gradient, at)) for at in (0, 1)], 1e-5
    )


def test_the_clipped_share_covers_the_steps_since_the_last_log_across_a_resume(job, run, tmp_path):
    clip = f"optimizer.clip_norm={np.median([line['grad_norm'] for line in read_metrics(run)][6:]):.3f}"
    run = blankverse.train(job(clip, name="dense")).run_dir
    is_clipped = [float(line["grad_norm"] > float(clip.partition("=")[2])) for line in read_metrics(run)]
    assert [line["clipped_share"] for line in read_metrics(run)] == is_clipped and 0 < sum(is_clipped[6:]) < 6
    sparse = blankverse.train(job(clip, "log.every=6", name="sparse")).run_dir
    rewind(sparse, tmp_path / "resumed", 8)
    resumed = blankverse.train(job(clip, "log.every=6", name="resumed")).run_dir
    expected = [is_clipped[0], np.mean(is_clipped[1:6]), np.mean(is_clipped[6:])]
    assert [line["clipped_share"] for line in read_metrics(resumed)] == pytest.approx(expected)
    assert_trees_close(blankverse.load(resumed).params, blankverse.load(run).params, 0)


def test_goodput_leaves_out_downtime_lost_steps_and_validation(job, tmp_path, monkeypatch):
    """On a clock that only steps, validations and the downtime move."""
    now = [1000.0]

    def taking(seconds, function):
        def timed(*arguments):
            now[0] += seconds
            return function(*arguments)

        return timed

    for name in ("time", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: now[0])
    monkeypatch.setattr(tracker.RunTracker, "add", taking(10, tracker.RunTracker.add))
    monkeypatch.setattr(tracker.RunTracker, "validate", taking(7, tracker.RunTracker.validate))
    run = blankverse.train(job()).run_dir
    assert read_metrics(run)[-1]["goodput"] == pytest.approx(120 / (120 + 7))
    rewind(run, tmp_path / "resumed", 8)
    now[0] += 500
    resumed = blankverse.train(job(name="resumed")).run_dir
    assert read_metrics(resumed)[-1]["goodput"] == pytest.approx(120 / (120 + 14 + 500 + 40))
    assert json.loads((resumed / "checkpoints/12/record/data.json").read_text())["health"]["kept_seconds"] == 120


def test_the_host_that_waits_for_its_rows_or_has_a_slow_device_is_named_once(caplog):
    usual = HostTiming("node", 0.01, [100.0, 98.0])
    timings = [usual, HostTiming("reader", 0.5, [99.0, 99.0]), usual, HostTiming("hot", 0.0, [100.0, 60.0]), usual]
    assert [index for index, _ in find_stragglers(timings, 1.0)] == [1, 3]
    assert not list(find_stragglers([HostTiming("node", 0.5)] * 3, 1.0)), "all wait alike"
    warnings = StragglerWarnings()
    for _ in range(2):
        warnings.check(timings, 1.0)
    reader, hot = caplog.messages
    assert "host 1 (reader)" in reader and "host 3 (hot)" in hot and "device 1" in hot
