"""Kills, preempts and rolls back a local job at random, and checks that it ends as an unbroken one does.

    python -m tests.soak [--faults 50] [--hosts 2] [--seed 0] [--s3]

The run has three phases and the spike guard. Each fault is a rollback, or SIGKILL or SIGTERM to one host: as it starts,
between steps, or while a checkpoint is being written. With --s3, the run folder is in a bucket on loopback that answers
some requests with 503.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", AWS_EC2_METADATA_DISABLED="true")

import boto3
import pytest

import blankverse
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.launch import client
from blankverse.launch.job import JobFolder
from blankverse.storage.files import list_folder
from blankverse.trainer.rollback import roll_back
from tests.storage.s3_server import serve_s3
from tests.support import ONE_QUICK_DEVICE, TINY, assert_trees_close, repeatable, short_run, write_corpus

STEPS_PER_FAULT = 16
KINDS = [
    (signal.SIGKILL, "a save"),
    (None, "a rollback"),
    (signal.SIGTERM, "a save"),
    *((number, moment) for moment in ("a step", "the start") for number in (signal.SIGKILL, signal.SIGTERM)),
]


def soak(folder, faults, hosts, seed, *, s3=False):
    """Inject the faults, and return how many there were of each kind."""
    with pytest.MonkeyPatch.context() as patched, contextlib.ExitStack() as stack:
        patched.setenv("XDG_STATE_HOME", str(folder / "state"))
        if s3:
            gateway = stack.enter_context(serve_s3(patched))
            boto3.resource("s3").create_bucket(Bucket="soak")
            gateway.failure_rate = 0.01
        return _soak(folder, "s3://soak/run" if s3 else folder / "run", faults, hosts, random.Random(seed))


def _soak(folder, run_dir, faults, hosts, rng):
    run, job, injected = RunFolder(run_dir), JobFolder(run_dir), Counter()
    write_corpus(folder / "corpus.jsonl")
    steps = STEPS_PER_FAULT * (faults + 1)
    later = [{"steps": steps // 4, "objective": {"rate": 0.3}}, {"steps": steps // 2, "data": {"seq_len": 48}}]
    phases = json.dumps([{"steps": steps // 4}, *later])

    def submit(run_dir, *options):
        settings = [*TINY, *short_run(folder / "corpus.jsonl", run_dir), f"train.steps={steps}", f"phases={phases}"]
        settings += ["model.dropout=0.1", f"mesh.fsdp={hosts}", "checkpoint.keep=2", f"launch.restarts={faults}"]
        settings += ["train.spike_guard=true", f"run.cache_dir={folder}/cache"]
        command = [sys.executable, "-m", "blankverse", "submit", "bert-tiny", *settings, "--on", "local", *options]
        environment = os.environ | ONE_QUICK_DEVICE
        subprocess.run([*command, "--hosts", str(hosts)], check=True, env=environment, stdout=subprocess.DEVNULL)

    def wait_until(condition):
        while not (found := condition()):
            assert client.BACKENDS["local"].get_state(None, job), client.read_logs(job, None)[-3000:]
            time.sleep(0.002)
        return found

    def processes_after(earlier):
        with contextlib.suppress(FileNotFoundError):
            started = json.loads((job.on_disk / "processes.json").read_text())["hosts"]
            return started != earlier and started

    def steps_logged():
        return sum(log.read_text().count("\nstep ") for log in job.logs_on_disk.glob("host-0.log"))

    def is_saving():
        return set(list_folder(run.checkpoints)) - set(map(str, run.saved_steps()))

    submit(folder / "unbroken", "--wait")
    submit(run_dir)
    try:
        started = None
        for number, moment in [*KINDS, *rng.choices(KINDS, [2, 1, 2, 2, 2, 1, 1], k=faults)][:faults]:
            started, enough = wait_until(lambda: processes_after(started)), steps_logged() + rng.randint(1, 8)  # noqa: B023
            if moment == "the start":
                time.sleep(rng.uniform(0, 4))
            else:
                wait_until(lambda: steps_logged() >= enough)  # noqa: B023
            if moment == "a save":
                wait_until(is_saving)
            time.sleep(rng.uniform(0, 0.03))
            if number is None:
                client.cancel(job)
                roll_back(run, rng.choice(run.saved_steps()[-3:-1] or run.saved_steps()))
                submit(run_dir)
            else:
                os.kill(rng.choice(started), number)
            injected[number.name if number else "a cancellation", moment] += 1
        assert client.follow(job, None, lambda _: None).state.name == "finished", client.read_logs(job, None)[-3000:]
    finally:
        client.cancel(job)
    unbroken = RunFolder(folder / "unbroken")
    assert repeatable(run.read_metrics(steps)) == repeatable(unbroken.read_metrics(steps))
    assert_trees_close(blankverse.load(run_dir).params, blankverse.load(unbroken.path).params, 0)
    return injected


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for option, default in (("--faults", 50), ("--hosts", 2), ("--seed", 0)):
        parser.add_argument(option, type=int, default=default)
    parser.add_argument("--s3", action="store_true")
    with tempfile.TemporaryDirectory() as scratch:
        for (name, moment), count in sorted(soak(Path(scratch), **vars(parser.parse_args())).items()):
            print(f"{count:3} {name}, for {moment}")
    print("The log and the weights are those of the unbroken run, bit for bit.")
