"""Runs in several phases. The contract suite checks that each objective resumes exactly across them."""

import json
import re

import filelock
import jax
import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp

import blankverse
from blankverse import UserError
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.trainer import tuning
from blankverse.trainer.feed import pad_ramp_batch
from tests.support import (
    Rig,
    assert_trees_close,
    cli,
    read_metrics,
    repeatable,
    rewind,
    short_run,
    tiny_config,
    truncate,
    uneven_rows,
    write_corpus,
)

FIRST, LAST = "{steps: 5}", "{steps: 4, optimizer: {schedule: cooldown, final_ratio: 0}}"
LONGER = {"data.seq_len": 64, "train.batch_size": 4, "objective.rate": 0.1, "model.rope_theta": 50000}
SECOND = json.dumps({"tokens": 3 * 64 * 4} | LONGER)
BASE = [
    *("model.preset=modernbert", "model.layers=1", "objective.rate=0.4", "optimizer.schedule=constant"),
    *("optimizer.warmup=2", "train.ramp_from=2", "train.ramp_steps=3", "train.ema_decay=0.5", "checkpoint.every=1"),
]


@pytest.fixture(scope="module")
def phased(corpus):
    def config(run, *overrides, phases=(FIRST, SECOND, LAST)):
        settings = [one for one in short_run(corpus, run) if not one.startswith("train.steps")]
        return tiny_config("mlm", *settings, *BASE, f"phases=[{', '.join(phases)}]", *overrides)

    return config


@pytest.fixture
def run(phased, first_runs):
    """Finished, with phases that end at steps 5, 8 and 12, and a checkpoint of every step."""
    with filelock.FileLock(first_runs / "phased.lock"):
        if not (first_runs / "phased").exists():
            blankverse.train(phased(first_runs / "phased"))
    return first_runs / "phased"


def test_the_log_follows_the_phases_and_the_ramp(run):
    lines = read_metrics(run)
    shapes = [(1, 2, 32), (1, 4, 32), (1, 6, 32), *[(1, 8, 32)] * 2, *[(2, 4, 64)] * 3, *[(3, 4, 64)] * 4]
    assert [(line["phase"], line["batch_size"], line["seq_len"]) for line in lines] == shapes
    assert [line["learning_rate"] / 3e-3 for line in lines[4:]] == pytest.approx([1, 1, 1, 1, 0.75, 0.5, 0.25, 0])
    assert [line["step"] for line in lines if "validation_ema_loss" in line] == [5, 6, 8, 12]
    tokens, scored = (np.diff([0, *(line[key] for line in lines)]) for key in ("tokens", "scored_tokens"))
    assert (tokens <= [batch * length for _, batch, length in shapes]).all()
    assert scored[:5].sum() / tokens[:5].sum() > 0.3 and scored[5:].sum() / tokens[5:].sum() < 0.11


def test_the_optimizer_carries_on_across_a_boundary(run):
    counts = ocp.load(run / "checkpoints/6", checkpointable_name="optimizer")
    assert [int(value) for name, value in counts.items() if name.endswith("count")] == [6]


def test_the_ema_is_the_normalized_average_of_every_step_and_exports(run, tmp_path):
    weights = 0.5 ** np.arange(11, -1, -1)
    steps = [blankverse.load(run, step=step).params for step in range(1, 13)]
    expected = {name: np.average([step[name] for step in steps], 0, weights) for name in steps[0]}
    ema = ocp.load(run / "checkpoints/12", checkpointable_name="ema")
    assert ema.pop("count") == 12
    # `load` zeroes the rows that pad the vocabulary.
    assert_trees_close({name: np.where(expected[name] == 0, 0, value) for name, value in ema.items()}, expected, 1e-6)
    exported = blankverse.load(blankverse.export(run, tmp_path / "out", ema=True, verify=False).out).params
    np.testing.assert_allclose(exported["head.dense.kernel"], expected["head.dense.kernel"], atol=1e-6)
    assert read_metrics(run)[-1]["validation_ema_loss"] != read_metrics(run)[-1]["validation_loss"]


def test_phases_added_on_resume_give_the_same_run_and_their_boundaries_are_kept(run, phased, tmp_path):
    few = ["checkpoint.keep=1", "checkpoint.every=null"]
    for phases in ([FIRST], [FIRST, SECOND, LAST]):
        blankverse.train(phased(tmp_path / "run", *few, phases=phases))
    assert repeatable(read_metrics(tmp_path / "run")[5:]) == repeatable(read_metrics(run)[5:])
    assert RunFolder(tmp_path / "run").saved_steps() == [5, 8, 12]


def test_an_anneal_that_is_added_on_resume_starts_from_the_last_rate(job, finished, tmp_path):
    rewind(finished(name="whole"), tmp_path / "run", 4)
    anneal = "phases=[{steps: 4}, {steps: 4, optimizer: {schedule: cooldown, final_ratio: 0}}]"
    blankverse.train(job(anneal, "train.steps=8", "checkpoint.every=2"))
    rewind(tmp_path / "run", tmp_path / "again", 6)
    blankverse.train(job(anneal, "train.steps=8", name="again"))
    for name in ("run", "again"):
        last, *rates = (line["learning_rate"] for line in read_metrics(tmp_path / name)[3:])
        assert rates == pytest.approx(last * np.array([0.75, 0.5, 0.25, 0]))


def test_a_branch_changes_what_a_phase_does(run, phased, tmp_path):
    changes = [f"{key}={value}" for key, value in LONGER.items()]
    branch = [f"run.branch_from={run}/checkpoints/5", "train.steps=8", "train.ramp_from=null", "train.ramp_steps=null"]
    blankverse.train(phased(tmp_path / "branch", *branch, *changes, phases=[]))
    assert_trees_close(blankverse.load(tmp_path / "branch").params, blankverse.load(run, step=8).params, 0)


def test_a_corrupt_checkpoint_falls_back_into_an_earlier_phase(run, phased, tmp_path):
    rewind(run, tmp_path / "run", 5)
    truncate(tmp_path / "run/checkpoints/5")
    blankverse.train(phased(tmp_path / "run"))
    assert repeatable(read_metrics(tmp_path / "run")) == repeatable(read_metrics(run))


def test_an_export_has_the_settings_of_its_step(run, tmp_path):
    for step, theta, length in ((5, 160000, 32), (6, 50000, 64)):
        exported = blankverse.load(blankverse.export(run, tmp_path / str(step), step=step, verify=False).out).config
        assert (exported.model.rope_theta, exported.model.max_positions) == (theta, length)


def test_preview_plan_and_report_show_the_phases(run, tmp_path):
    for step, shape in ((2, (4, 32)), (6, (4, 64))):
        assert (
            np.shape(json.loads(cli("preview", run / "config.yaml", "--step", step, "--json").stdout)["inputs"])
            == shape
        )
    assert re.search(
        "Phase 2 of 3.* 6 to 8.*objective.rate=0.1", cli("preview", run / "config.yaml", "--step", 7).stdout
    )
    assert cli("report", run, "--out", tmp_path / "page.html").exit_code == 0
    assert "optimizer.schedule=cooldown" in (tmp_path / "page.html").read_text()

    plan = json.loads(cli("plan", run / "config.yaml", "--target", "h100-1", "--estimate", "--json").stdout)
    assert [(phase["last_step"], phase["tokens"]) for phase in plan["phases"]] == [(5, 28 * 32), (8, 768), (12, 1024)]
    epochs = [read_metrics(run)[step - 1]["epoch"] for step in (5, 8, 12)]
    assert [phase["sources"][""]["epochs"] for phase in plan["phases"]] == epochs
    assert plan["peak_bytes"] == max(phase["peak_bytes"] for phase in plan["phases"])


@pytest.mark.parametrize(
    ("objective", "change", "message"),
    [
        ("mtp", "objective.depth: 1", "phase 2: objective.depth .*extra_heads"),
        ("causal", "model.max_positions: 64", "phase 2: .*model.max_positions"),
        ("causal", "data.max_epochs: 1, train.batch_size: 64", "phase 2: data.max_epochs"),
        ("span", "data.seq_len: 4096", "phase 2: .*data.seq_len=4096"),
    ],
)
def test_a_phase_that_cannot_work_is_refused_before_the_run_folder_is_made(objective, change, message, job, tmp_path):
    with pytest.raises(UserError, match=message):
        blankverse.train(job(f"phases=[{{steps: 6}}, {{{change}}}]", objective=objective))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["phases=[{steps: 6}, {train.batch_size: 6}]"], "phase 2: train.batch_size=6"),
        (["train.ramp_from=2", "train.ramp_steps=3"], "train.ramp_from=2.* 4"),
    ],
)
def test_a_batch_that_the_mesh_cannot_split_is_refused(overrides, message, job, use_devices):
    use_devices(4)
    with pytest.raises(UserError, match=message):
        blankverse.train(job(*overrides))


def test_a_later_phase_that_does_not_fit_in_memory_is_refused_before_the_first_step(phased, tmp_path, monkeypatch):
    def fastest_that_fits(layouts, build, *_):
        if build(layouts[0]).config.batch_size == 4:
            raise UserError("the step needs more memory")
        return layouts[0]

    monkeypatch.setattr(tuning, "_fastest_that_fits", fastest_that_fits)
    with pytest.raises(UserError, match=r"phase 2: .*memory"):
        blankverse.train(phased(tmp_path / "run"))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("devices", "layout"),
    [(1, []), pytest.param(2, ["mesh.fsdp=2", "train.microbatches=4"], marks=pytest.mark.slow)],
)
def test_a_ramps_gradient_is_that_of_the_smaller_batch(devices, layout):
    ramp = Rig("mlm", "train.ramp_from=4", "train.ramp_steps=9", "model.dropout=0.1", *layout, devices=devices)
    small = Rig("mlm", "train.batch_size=4", "model.dropout=0.1")
    params, batch = small.random_params(), small.batch(uneven_rows(small)[:4])
    expected, sums = small.gradient_and_sums(params, batch)
    with jax.set_mesh(ramp.steps.mesh):
        found = jax.jit(ramp.steps.gradient)(*ramp.place(params, pad_ramp_batch(batch, 1, 2)), {"mlm": 1.0}, 1)
    assert_trees_close(found[0], expected, 1e-5)
    assert ramp.metrics(found[1]) == pytest.approx(small.metrics(sums))


@pytest.fixture
def many_sources(job, tmp_path):
    (tmp_path / "languages").mkdir()
    for seed in range(5):
        write_corpus(tmp_path / f"languages/s{seed}.jsonl", 3 + 6 * seed, seed)
    mixture = ["data.files=null", f"data.sources.*.files={tmp_path}/languages/*", "data.size_exponent=0.5"]
    return lambda *overrides: job(*mixture, *overrides)


def test_small_sources_are_capped_and_reported_together(many_sources, tmp_path):
    settings = ["data.max_epochs=1", "data.reported_sources=2", "train.steps=9"]
    last = blankverse.train(many_sources(*settings)).metrics
    epochs = {key: value for key, value in last.items() if key.startswith("epoch")}
    assert epochs.keys() == {"epoch/s3", "epoch/s4", "epoch/other.sources"}
    assert epochs["epoch/other.sources"] == 1 > epochs["epoch/s4"]
    losses = [value for key, value in last.items() if key.startswith("validation_loss/")]
    assert len(losses) == 3 and min(losses) < last["validation_loss"] < max(losses)
    with pytest.raises(UserError, match=r"data\.max_epochs.*run\.branch_from"):
        blankverse.train(many_sources(*settings, "train.steps=10"))


@pytest.mark.slow
def test_a_source_and_an_ema_may_join_a_run(many_sources, corpus, tmp_path):
    blankverse.train(many_sources("train.steps=4", "log.every=3"))
    added = f"phases=[{{steps: 4}}, {{data.sources.added: {{files: {corpus}, weight: 5}}}}]"
    last = blankverse.train(many_sources(added, "train.steps=6")).metrics
    assert last["epoch/added"] > 0 and "loss/added" in last
    branch = [f"run.branch_from={tmp_path}/run", f"run.dir={tmp_path}/branch", "train.ema_decay=0.9"]
    last = blankverse.train(many_sources(added, *branch, "train.steps=7")).metrics
    assert last["validation_ema_loss"] == pytest.approx(last["validation_loss"])
