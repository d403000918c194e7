"""The local backend, with real processes, and the rule by which every backend restarts."""

import json
import subprocess
import sys
import time
from unittest import mock

import pytest

from blankverse.checkpoint.run_folder import RunFolder
from blankverse.errors import RunError, UserError
from blankverse.launch import client, restarts, supervisor
from blankverse.launch.job import JobFolder, JobRecord
from blankverse.launch.restarts import should_restart
from tests.soak import soak
from tests.support import ONE_QUICK_DEVICE, TINY, cli, short_run, snapshot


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


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(restarts, "_RETRY_SECONDS", (0, 0))
    folder = JobFolder(tmp_path)
    folder.path.mkdir()
    return folder


def test_the_policy_retries_a_failed_read_and_gives_no_answer_if_it_keeps_failing(folder, monkeypatch):
    monkeypatch.setattr(RunFolder, "saved_steps", mock.Mock(side_effect=[RunError("503"), [], *[OSError()] * 3]))
    assert [restarts.decide(folder, 1, 1) for _ in range(2)] == [True, None]
    assert not folder.outcome.exists()


@pytest.mark.parametrize("content", ["", '{"step": 0, "fa', "[1]"])
def test_a_damaged_count_of_faults_begins_again(content, folder):
    (folder.path / "faults-job.json").write_text(content)
    assert [should_restart(folder, 1, 1) for _ in range(2)] == [True, False]


@pytest.mark.slow
def test_a_script_can_tell_a_decision_to_stop_from_a_crash(folder):
    def ask(*arguments):
        command = [sys.executable, "-m", "blankverse.launch.restarts", folder.run, *arguments]
        return subprocess.run(command, capture_output=True).returncode

    assert [ask("1", "1", "job"), ask("1", "1", "job"), ask("not a status", "1", "job")] == [0, restarts.STOP, 1]


def supervise(folder, command):
    job = {"command": command, "hosts": 1, "gpus_a_host": 0, "restarts": 3, "grace_seconds": 1, "environment": {}}
    (folder.path / "local.json").write_text(json.dumps(job))
    supervisor.supervise(folder, lambda: None)
    return (folder.logs / "host-0.log").read_text()


@pytest.mark.parametrize(("status", "attempts"), [(1, 1 + restarts.MAX_UNDECIDED), (0, 1), (2, 1)])
def test_the_supervisor_survives_a_run_folder_that_it_cannot_write(status, attempts, folder):
    for name in ("processes.json", "faults-job.json", "outcome.json"):
        (folder.path / name).mkdir()
    assert supervise(folder, ["bash", "-c", f"echo attempt; exit {status}"]).count("attempt") == attempts


def test_a_host_that_cannot_be_started_is_a_fault(folder):
    assert supervise(folder, [str(folder.path / "missing")]).count("start host 0") == 4
    assert "4 fault" in json.loads(folder.outcome.read_text())["detail"]


def test_waiting_for_a_job_survives_failed_reads_of_its_folder(folder, monkeypatch):
    JobRecord("local", "1", 1).write(folder)
    running, finished = mock.Mock(exit_status=None), mock.Mock(exit_status=0)
    polls = [running, ConnectionError("reset"), UserError("has no job"), finished]
    monkeypatch.setattr(client, "get_status", mock.Mock(side_effect=polls))
    monkeypatch.setitem(client._SECONDS_BETWEEN_POLLS, "local", 0)
    assert client.follow(folder, None, print) is finished


@pytest.mark.parametrize("mistake", ["data.text_field=body", "data.tokenizer=./absent.model", "data.files=absent.txt"])
def test_a_dry_run_refuses_the_data_that_submit_refuses_and_tokenizes_nothing(mistake, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_text("Call me Ishmael.")
    job, before = ["gpt-tiny", "data.files=book.txt", "run.cache_dir=cache", "--on", "local"], snapshot(tmp_path)
    assert cli("submit", *job, "--dry-run").exit_code == 0
    dry, real = cli("submit", *job, mistake, "--dry-run"), cli("submit", *job, mistake)
    assert (dry.exit_code, real.exit_code, dry.stderr) == (2, 2, real.stderr)
    assert mistake.partition("=")[0] in dry.stderr and snapshot(tmp_path) == before


def test_a_dry_run_lists_the_other_files_if_a_bucket_has_no_credentials(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_PROFILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("fsspec.filesystem", None)
    job = ["gpt-tiny", f"data.files=[s3://bucket/a.jsonl, {tmp_path}/book.txt]", "data.text_field=body"]
    refused = cli("submit", *job, "--on", "local", "--dry-run")
    assert refused.exit_code == 2 and f"data.files: {tmp_path}/book.txt" in refused.stderr
    (tmp_path / "book.txt").write_text("Call me Ishmael.")
    accepted = cli("submit", *job, "--on", "local", "--dry-run")
    assert accepted.exit_code == 0 and "s3://bucket/a.jsonl" in accepted.stderr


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
        assert "blankverse cancel" in cli("submit", *job, "objective.name=causal").stderr
        while not status()["step"]:
            assert status()["state"] == "running", cli("logs", run).stdout
            time.sleep(0.1)
    finally:
        cancelled = json.loads(cli("cancel", run, "--json").stdout)
    assert (cancelled["state"], cancelled["checkpoint"]) == ("cancelled", cancelled["step"])
    assert f"SIGTERM at step {cancelled['step']}" in cli("logs", run).stdout


@pytest.mark.slow
def test_a_mistake_that_only_a_host_can_find_is_not_restarted(corpus, tmp_path):
    job = ["gpt-tiny", *TINY, *short_run(corpus, tmp_path), "cluster.devices=99", "--on", "local", "--wait"]
    result = cli("submit", *job)
    assert (result.exit_code, result.stdout.count("cluster.devices says 99")) == (2, 1)


@pytest.mark.wide
def test_a_short_soak_in_s3(tmp_path):
    assert sum(soak(tmp_path, faults=2, hosts=2, seed=0, s3=True).values()) == 2
