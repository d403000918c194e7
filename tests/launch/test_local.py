"""The local back end, with real processes, and the rule by which every back end restarts."""

import json
import time

import pytest

from blankverse.launch.job import JobFolder
from blankverse.launch.restarts import should_restart
from tests.soak import soak
from tests.support import ONE_QUICK_DEVICE, TINY, cli, short_run


def test_only_faults_in_a_row_count_and_a_finished_run_or_a_mistake_is_not_restarted(tmp_path):
    folder = JobFolder(tmp_path)
    folder.path.mkdir()
    assert [should_restart(folder, status, 2) for status in (1, 143, 143, 137)] == [True] * 4
    (tmp_path / "checkpoints/5").mkdir(parents=True)
    assert not folder.outcome.exists()
    assert [should_restart(folder, 1, 2) for _ in range(3)] == [True, True, False]
    assert [should_restart(folder, 143, 2) for _ in range(21)] == [True] * 20 + [False]
    for status, state in ((0, "finished"), (2, "failed")):
        assert not should_restart(folder, status, 99)
        assert json.loads(folder.outcome.read_text())["state"] == state


@pytest.mark.slow
def test_a_short_soak(tmp_path):
    assert sum(soak(tmp_path, faults=3, hosts=2, seed=0).values()) == 3


@pytest.mark.slow
def test_a_job_runs_the_code_that_was_submitted_and_is_followed_and_cancelled(corpus, tmp_path, monkeypatch):
    run, package = tmp_path / "a run; $(false) 'quoted' %j", tmp_path / "code/my_objective.py"
    package.parent.mkdir()
    package.write_text("from blankverse.objectives.causal.host import CausalHost\nclass Mine(CausalHost): ...\n")
    monkeypatch.syspath_prepend(package.parent)
    for name, value in ONE_QUICK_DEVICE.items():
        monkeypatch.setenv(name, value)
    job = ["gpt-tiny", *TINY, *short_run(corpus, run), "objective.name=my_objective:Mine", "--on", "local"]

    def status():
        return json.loads(cli("status", run, "--json").stdout)

    assert cli("submit", *job, "train.steps=1e6", "checkpoint.every=null").exit_code == 0
    try:
        package.unlink()
        assert "has a job that is running" in cli("submit", *job, "objective.name=causal").stderr
        while not status()["step"]:
            assert status()["state"] == "running", cli("logs", run).stdout
            time.sleep(0.1)
    finally:
        cancelled = json.loads(cli("cancel", run, "--json").stdout)
    assert (cancelled["state"], cancelled["checkpoint"]) == ("cancelled", cancelled["step"])
    assert f"Stopped by SIGTERM at step {cancelled['step']}" in cli("logs", run).stdout


@pytest.mark.slow
def test_a_mistake_that_only_a_host_can_find_is_not_restarted(corpus, tmp_path):
    job = ["gpt-tiny", *TINY, *short_run(corpus, tmp_path), "cluster.devices=99", "--on", "local", "--wait"]
    result = cli("submit", *job)
    assert (result.exit_code, result.stdout.count("cluster.devices says 99")) == (2, 1)
