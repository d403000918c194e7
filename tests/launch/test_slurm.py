"""A real Slurm on loopback. `make test-slurm` runs this file inside slurm_cluster.py."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from blankverse.checkpoint.run_folder import RunFolder
from tests.support import ONE_QUICK_DEVICE, TINY, cli, read_metrics, short_run

pytestmark = pytest.mark.slurm


def slurm(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def status_when(run, condition):
    deadline = time.monotonic() + 240
    while not condition(status := json.loads(cli("status", run, "--json").stdout)):
        assert status["state"] in ("pending", "running"), (status, cli("logs", run).stdout)
        assert time.monotonic() < deadline, status
        time.sleep(0.2)
    return status


@pytest.fixture
def submit(corpus, tmp_path, monkeypatch):
    for name, value in ONE_QUICK_DEVICE.items():
        monkeypatch.setenv(name, value)
    run = tmp_path / "a run; $(false) 'quoted' %j"

    def send(*settings):
        job = ["gpt-tiny", *TINY, *short_run(corpus, run), "checkpoint.every=null", "mesh.fsdp=2", *settings]
        assert cli("submit", *job, "launch.sbatch=[--time=30]", "--on", "slurm", "--hosts", 2).exit_code == 0
        return run

    yield send
    cli("cancel", run)


def test_two_tasks_are_preempted_requeue_and_finish(submit):
    run = submit("train.steps=80", "eval.every=null")
    job = status_when(run, lambda status: status["step"])["id"]
    slurm("scancel", "--signal=TERM", job)  # As the warning before the time limit is sent.
    stopped_at = status_when(run, lambda status: status["state"] == "pending")["checkpoint"]
    # Slurm holds a requeued job for minutes. At once is too soon: the end of its last run can be taken for this one's.
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now+4")
    status_when(run, lambda status: status["state"] == "finished")

    assert "Restarts=1" in slurm("scontrol", "show", "job", job)
    assert RunFolder(run).saved_steps() == [stopped_at, 80]
    assert [line["step"] for line in read_metrics(run)] == list(range(1, 81))
    log = cli("logs", run).stdout
    assert log.count("Joined 2 hosts") == log.count("from Slurm") == 2 and f"from step {stopped_at}" in log


def test_part_of_a_node_gets_its_share_of_the_cpus_and_the_memory(corpus, tmp_path, monkeypatch):
    for name, value in (ONE_QUICK_DEVICE | {"JAX_NUM_CPU_DEVICES": "2"}).items():
        monkeypatch.setenv(name, value)
    # Records what the step was given, which can be less than the job.
    (tmp_path / "prolog").write_text(f'#!/bin/bash\necho "$SLURM_CPUS_ON_NODE $SLURM_GPUS_ON_NODE" >{tmp_path}/step\n')
    (tmp_path / "prolog").chmod(0o755)
    run, prolog = tmp_path / "run", f"launch.env.SLURM_TASK_PROLOG={tmp_path}/prolog"
    job = ["gpt-tiny", *TINY, *short_run(corpus, run), "train.steps=2", prolog, "--target", "h100-2", "--on", "slurm"]
    assert cli("submit", *job).exit_code == 0
    finished = status_when(run, lambda status: status["state"] == "finished")
    assert {"NumCPUs=12", "MinMemoryNode=128G"} < set(slurm("scontrol", "show", "job", finished["id"]).split())
    assert (tmp_path / "step").read_text() == "12 2\n"


@pytest.mark.parametrize(("settings", "nodes"), [(["h100-8"], 2), (["h100-12", "launch.gpus_per_host=4"], 3)])
def test_a_job_is_accepted_on_nodes_of_four_gpus(settings, nodes, corpus, tmp_path):
    job = ["gpt-tiny", *TINY, *short_run(corpus, tmp_path), "train.batch_size=24", "--target", *settings]
    try:
        status = json.loads(cli("submit", *job, "--on", "slurm", "--json").stdout)
        assert (status["state"], status["hosts"]) == ("pending", nodes)  # Only one node is up.
        assert slurm("squeue", "--noheader", f"--jobs={status['id']}", "--format=%D").strip() == str(nodes)
    finally:
        cli("cancel", tmp_path)


@pytest.mark.wide
def test_neither_a_mistake_nor_a_cancelled_job_is_requeued(submit):
    run = submit("cluster.devices=99")
    failed = status_when(run, lambda status: status["state"] == "failed")
    assert "Restarts=0" in slurm("scontrol", "show", "job", failed["id"])

    status_when(submit("train.steps=1e6"), lambda status: status["step"])
    cancelled = json.loads(cli("cancel", run, "--json").stdout)
    assert (cancelled["state"], cancelled["checkpoint"]) == ("cancelled", cancelled["step"])
    assert "Restarts=0" in slurm("scontrol", "show", "job", cancelled["id"])


@pytest.mark.wide
def test_a_job_that_is_still_busy_at_its_time_limit_is_requeued(submit):
    run = submit("train.steps=1e6", "cluster.silence_seconds=600")
    job = status_when(run, lambda status: status["step"])["id"]
    for line in slurm("scontrol", "listpids", f"{job}.0").splitlines()[1:]:
        if b"blankverse" in Path(f"/proc/{line.split()[0]}/cmdline").read_bytes():
            os.kill(int(line.split()[0]), signal.SIGSTOP)  # So the warning goes unanswered.
    slurm("scontrol", "update", f"JobId={job}", "EndTime=now+1")
    deadline = time.monotonic() + 180
    while "Restarts=1" not in slurm("scontrol", "show", "job", job):
        assert time.monotonic() < deadline
        time.sleep(1)
    assert "the tasks ended" not in (run / "job/slurm.log").read_text()
