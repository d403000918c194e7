"""A run folder at s3://, served by moto on loopback."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import boto3
import pytest

import blankverse
from blankverse import UserError
from blankverse.checkpoint import locks
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.storage.folders import Folder
from tests.storage.s3_server import serve_s3
from tests.support import ONE_QUICK_DEVICE, TINY, assert_trees_close, cli, read_metrics, repeatable, short_run

pytestmark = pytest.mark.slow

RUN = "s3://runs/first"


@pytest.fixture
def gateway(monkeypatch):
    monkeypatch.setattr(locks, "_RENEWAL_SECONDS", 1.0)
    with serve_s3(monkeypatch) as gateway:
        boto3.resource("s3").create_bucket(Bucket="runs")
        yield gateway


def status():
    return json.loads(cli("status", RUN, "--json").stdout)


def test_two_hosts_survive_kills_during_saves_and_503s(gateway, corpus, job, tmp_path):
    write = (
        "from blankverse import cli; from blankverse.checkpoint import locks; locks._RENEWAL_SECONDS = 1; cli.main()"
    )
    (questions := tmp_path / "cloze.jsonl").write_text('{"text": "the ship sailed"}')
    settings = [*TINY, *short_run(corpus, RUN), "mesh.fsdp=2", "checkpoint.keep=2", "downstream.prompts=[the]"]
    settings += [f"downstream.cloze.last.files={questions}", f"log.alert_command=cat >> {tmp_path}/alerts"]

    def train(kill_at="^$", victims=()):
        """Run two hosts, and kill some when a file that matches is about to be written."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            cluster = [f"cluster.coordinator=127.0.0.1:{probe.getsockname()[1]}", "cluster.hosts=2"]
        options = {"env": os.environ | ONE_QUICK_DEVICE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command = [sys.executable, "-c", write, "train", "gpt-tiny", *settings, *cluster, "cluster.silence_seconds=10"]
        hosts = [subprocess.Popen([*command, f"cluster.host={host}"], text=True, **options) for host in (0, 1)]

        def kill(method, path):
            if method == "PUT" and re.search(kill_at, path):
                for victim in victims:
                    hosts[victim].kill()
                raise ConnectionError

        gateway.before = kill
        try:
            return "".join(host.communicate(timeout=300)[0] for host in hosts), [host.returncode for host in hosts]
        finally:
            for host in hosts:
                host.kill()

    gateway.failure_rate, folder = 0.02, RunFolder(RUN)
    output, statuses = train(r"checkpoints/8/optimizer/ocdbt.process_1/", [1])
    assert 0 not in statuses and folder.saved_steps() == [4], output
    output, _ = train(r"checkpoints/8/commit_success.txt", [0, 1])
    assert "from step 4" in output and folder.saved_steps() == [4], output
    time.sleep(4)
    assert {"state": "dead", "checkpoint": 4, "hosts": 2}.items() <= status().items()
    output, statuses = train()
    assert statuses == [0, 0] and "from step 4" in output and "Traceback" not in output, output
    assert gateway.failures > 10 and folder.saved_steps() == [8, 12] and status()["state"] == "finished"
    assert [json.loads(line)["event"] for line in (tmp_path / "alerts").read_text().splitlines()][-2:] == [
        "failure",
        "finish",
    ]

    on_disk, lines = blankverse.train(job()).run_dir, folder.read_metrics(12)
    assert lines[-1].pop("downstream_loss/last") > lines[-1].pop("downstream_accuracy/last") >= 0
    assert repr(blankverse.generate(RUN, "the", max_new_tokens=32).text) in output
    for line, expected in zip(repeatable(lines), repeatable(read_metrics(on_disk)), strict=True):
        assert line == pytest.approx(expected, abs=1e-4)
    assert cli("export", RUN, "--out", tmp_path / "exported", "--no-verify").exit_code == 0
    assert_trees_close(blankverse.load(tmp_path / "exported").params, blankverse.load(on_disk).params, 1e-3)


def test_a_run_moves_between_a_disk_and_s3_and_is_rolled_back_and_repaired_there(gateway, job, run, tmp_path):
    files, expected = RunFolder(RUN).path.fs, repeatable(read_metrics(run))
    files.put(str(run), RUN, recursive=True)
    files.rm(files.glob(f"{RUN}/**/commit_success.txt"))
    assert RunFolder(RUN).saved_steps() == [4, 8, 12]
    assert cli("rollback", RUN, "--step", 8).exit_code == 0
    assert_trees_close(blankverse.load(f"{RUN}/rolled_back/1/checkpoints/12").params, blankverse.load(run).params, 0)
    files.rm(files.find(f"{RUN}/checkpoints/8/params/ocdbt.process_0/d")[0])
    blankverse.train(job(f"run.dir={RUN}"))
    assert files.glob(f"{RUN}/damaged/8-*/record/data.json")
    assert repeatable(RunFolder(RUN).read_metrics(12)) == expected
    assert cli("report", RUN, "--out", tmp_path / "report.html").exit_code == 0
    assert cli("preview", f"{RUN}/config.yaml", "--step", 9).exit_code == 0

    files.rm(marker := f"{RUN}/checkpoints/12/commit_success.txt")
    assert RunFolder(RUN).saved_steps() == [4, 8], "as a kill just before the marker leaves it"
    files.pipe(marker, b"")
    files.get(RUN, str(tmp_path / "copy"), recursive=True)
    assert blankverse.train(job("train.steps=13", name="copy")).step == 13
    with pytest.raises(UserError, match="bucket of s3://absent/run"):
        blankverse.train(job("run.dir=s3://absent/run"))


def test_one_of_several_contenders_gets_the_lease_by_a_conditional_write(gateway):
    folder, arrived = Folder(RUN), threading.Barrier(4)
    for _ in ("new", "existing"):
        before = folder.read_versioned("lease")
        gateway.before = lambda method, path: method == "PUT" and arrived.wait(20)  # All have passed any check.
        with ThreadPoolExecutor(4) as pool:
            contents = [os.urandom(8) for _ in range(4)]
            won = list(pool.map(folder.write_if_unchanged, ["lease"] * 4, contents, [before] * 4))
        assert won.count(True) == 1 and folder.read("lease") == contents[won.index(True)]
    gateway.before = lambda method, path: None
    with RunFolder(RUN).lock():
        assert status()["state"] == "running"
        with pytest.raises(locks.LockHeldError), RunFolder(RUN).lock():
            pass
    assert not RunFolder(RUN).is_locked()
