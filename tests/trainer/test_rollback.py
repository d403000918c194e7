"""Rolling a run back, passing over batches, and what `status`, `preview` and `report` then show."""

import json
import random

import pytest

import blankverse
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.data_pipeline.sampling.mixture import BranchPoint, Skip
from blankverse.objectives.registry import Objective
from blankverse.trainer import rollback, train
from blankverse.trainer.inputs import open_inputs
from tests.support import TINY, assert_trees_close, cli, read_events, read_metrics, repeatable, short_run, snapshot


def batches(run, *steps):
    return [json.loads(cli("preview", run / "config.yaml", "--step", step, "--json").stdout) for step in steps]


def test_a_rollback_sets_the_later_work_aside_and_the_run_repeats_it(job, run):
    lines, params = read_metrics(run), blankverse.load(run).params
    result = json.loads(cli("rollback", run, "--step", 4, "--json").stdout)
    aside = run / "rolled_back/1"
    assert (result["set_aside"], result["checkpoints"], RunFolder(run).saved_steps()) == (str(aside), [8, 12], [4])
    assert (read_metrics(run), read_metrics(aside)) == (lines[:4], lines[4:])
    assert_trees_close(blankverse.load(aside / "checkpoints/12").params, params, 0)
    status = json.loads(cli("status", run, "--json").stdout)
    assert (status["state"], status["step"], status["checkpoint"]) == ("stopped", 4, 4)
    blankverse.train(job())
    assert repeatable(read_metrics(run)) == repeatable(lines)


def test_the_skipped_batches_are_recorded_so_that_any_mesh_reads_on_after_them(job, run, use_devices, tmp_path):
    before = batches(run, 3, 4, 8, 9, 15)
    for _ in range(2):  # A command that is repeated skips no more.
        assert cli("rollback", run, "--step", 4, "--skip-batches", 3).exit_code == 0
    assert batches(run, 3, 4, 5, 6, 12) == before
    losses = [line["loss"] for line in read_metrics(blankverse.train(job()).run_dir)]

    assert cli("rollback", run, "--step", 8).exit_code == 0
    use_devices(2)
    blankverse.train(job("mesh.fsdp=2"))
    assert [line["loss"] for line in read_metrics(run)] == pytest.approx(losses, abs=1e-4)
    use_devices(1)
    branch = blankverse.train(job(f"run.branch_from={run}/checkpoints/8", name="branch")).run_dir
    assert [line["loss"] for line in read_metrics(branch)] == losses[8:]

    assert cli("report", run, "--out", tmp_path / "report.html").exit_code == 0
    assert "rollback from step 12, passing over 3 batch" in (tmp_path / "report.html").read_text()
    assert "step 4 will be read again" in cli("rollback", run, "--step", 4).stdout
    assert batches(run, 8) == before[2:3]


def test_a_skip_in_a_capped_mixture_and_a_ramp_carries_into_the_next_phase(corpus, prose, tmp_path):
    mixture = [f"data.sources.a.files={corpus}", f"data.sources.b.files={prose}", "data.sources.b.max_epochs=0.3"]
    settings = [*TINY, *short_run(corpus, run := tmp_path / "run"), "data.files=null", *mixture]
    settings += ["train.ramp_from=4", "train.ramp_steps=5", "phases=[{steps: 8}, {steps: 4, optimizer: {warmup: 2}}]"]
    blankverse.train(config := blankverse.load_config("gpt-tiny", settings))
    before = batches(run, 4, 7)
    rollback.roll_back(RunFolder(run), 4, 2)
    after = batches(run, 4, 5)
    assert after[0] == before[0] and all(row in before[1]["inputs"] for row in after[1]["inputs"])
    blankverse.train(config)
    position = json.loads((run / "checkpoints/12/record/data.json").read_text())["position"]
    assert position["rows"] == sum(position["cursors"].values()) == 5 * 4 + 7 * 8 + (4 + 8)


def test_an_interrupted_rollback_leaves_a_run_that_the_same_command_finishes(run, monkeypatch):
    move = RunFolder.move_checkpoint
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(
            RunFolder, "move_checkpoint", lambda self, step, to: move(self, step, to) if step > 8 else 1 / 0
        )
        rollback.roll_back(RunFolder(run), 4, 3)
    assert RunFolder(run).saved_steps() == [4, 8] and not RunFolder(run).read_metadata().origin.skips
    rollback.roll_back(RunFolder(run), 4, 3)
    assert sorted(path.name for path in run.glob("rolled_back/*/checkpoints/*")) == ["12", "8"]
    assert [event["skip_batches"] for event in read_events(run, "rollback")] == [3]


def test_a_rollback_that_cannot_work_changes_nothing(run, tmp_path):
    (run / "checkpoints/8/record/data.json").write_text("{")
    before = snapshot(run)
    for folder, step, cause in ((run, 5, "4, 8, 12"), (run, 8, "corrupt"), (tmp_path / "none", 4, "not a run")):
        result = cli("rollback", folder, "--step", step)
        assert result.exit_code == 2 and cause in result.stderr
    with RunFolder(run).lock():
        assert "another trainer" in cli("rollback", run, "--step", 4).stderr
    assert snapshot(run) == before and not (tmp_path / "none").exists()


@pytest.mark.parametrize("seed", range(8))
def test_a_skip_passes_over_the_stages_of_a_mixture_that_it_covers(job, corpus, prose, seed):
    rng = random.Random(seed)
    stages = [f"data.stages.{step}.b={weight}" for step, weight in ((5, 99), (8, 0), (10, 2))]
    sources = ["data.files=null", f"data.sources.a.files={corpus}", f"data.sources.b.files={prose}"]
    objective, step, count = (
        Objective.of(job(*sources, *stages, "train.steps=30")),
        rng.randint(0, 7),
        rng.randint(1, 9),
    )
    before, after = (
        open_inputs(objective, None, origin=BranchPoint(skips=skips))
        for skips in ({}, {str(step): rollback.plan_skip(objective.timeline, step, count)})
    )

    def rows(inputs, step):
        return inputs.at(step).loader.batch(step).arrays["inputs"].tolist()

    # A stage that the skip does not reach still begins at its own step.
    next_stage = min(first for first in (5, 8, 10, 22) if first > step + count + 1)
    for now in range(1, next_stage - count):
        assert rows(after, now) == rows(before, now + count * (now > step))
    assert sum(after.at(30).loader.mixture.cursors_after(30).values()) == 8 * (30 + count)


def test_a_skip_keeps_to_the_caps_and_to_the_stages_that_it_was_made_with(job, corpus, prose):
    sources = ["data.files=null", f"data.sources.a.files={corpus}", f"data.sources.b.files={prose}"]

    def loaders(*settings):
        inputs = open_inputs(Objective.of(job(*sources, *settings)), None, origin=BranchPoint(skips={"2": Skip(6)}))
        return [one.loader for one in inputs.phases]

    (capped,) = loaders("data.sources.b.max_epochs=0.5")
    assert 0.45 < capped.epochs_after(12)["b"] <= 0.5
    staged, plain = loaders("data.stages.6.b=99")[0], loaders()[0]
    assert staged.mixture.cursors_after(5) == plain.mixture.cursors_after(5)


def test_a_rollback_while_a_trainer_starts_is_not_undone(job, run, monkeypatch):
    tune = train.tune_steps
    monkeypatch.setattr(train, "tune_steps", lambda *given: rollback.roll_back(RunFolder(run), 12, 5) and tune(*given))
    with pytest.raises(blankverse.UserError, match="rollback"):
        blankverse.train(job("train.steps=13"))
    assert RunFolder(run).read_metadata().origin.skips == {"12": Skip(5)}
