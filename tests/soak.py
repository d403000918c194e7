"""Kills and preempts the hosts of a local job at random, and checks that it ends as an unbroken one does.

    python -m tests.soak [--faults 50] [--hosts 2] [--seed 0]

Each fault is SIGKILL or SIGTERM to one host: as it starts, between steps, or while a checkpoint is being written.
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

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")

import blankverse
from blankverse.launch import client
from blankverse.launch.job import JobFolder
from tests.support import ONE_QUICK_DEVICE, TINY, assert_trees_close, read_metrics, repeatable, short_run, write_corpus

STEPS_PER_FAULT = 16


def soak(folder, faults, hosts, seed):
    """Inject the faults, and return how many there were of each kind."""
    rng, run, injected = random.Random(seed), folder / "run", Counter()
    write_corpus(folder / "corpus.jsonl")

    def submit(run, *options):
        settings = [*TINY, *short_run(folder / "corpus.jsonl", run), f"train.steps={STEPS_PER_FAULT * (faults + 1)}"]
        settings += ["model.dropout=0.1", f"mesh.fsdp={hosts}", "checkpoint.keep=2", f"launch.restarts={faults}"]
        command = [sys.executable, "-m", "blankverse", "submit", "bert-tiny", *settings, "--on", "local", *options]
        environment = os.environ | ONE_QUICK_DEVICE
        subprocess.run([*command, "--hosts", str(hosts)], check=True, env=environment, stdout=subprocess.DEVNULL)

    def wait_until(condition):
        while not (found := condition()):
            assert not (run / "job/outcome.json").exists(), client.read_logs(JobFolder(run), None)[-3000:]
            time.sleep(0.002)
        return found

    def processes_after(attempt):
        with contextlib.suppress(FileNotFoundError):
            started = json.loads((run / "job/processes.json").read_text())
            return started["attempt"] > attempt and started

    def steps_logged():
        return sum(log.read_text().count("\nstep ") for log in (run / "job/logs").glob("host-0.log"))

    submit(folder / "unbroken", "--wait")
    submit(run)
    try:
        attempt = 0
        kinds = [
            (number, moment)
            for moment in ("a save", "a step", "the start")
            for number in (signal.SIGKILL, signal.SIGTERM)
        ]
        for number, moment in [*kinds, *rng.choices(kinds, [2, 2, 2, 2, 1, 1], k=faults)][:faults]:
            started = wait_until(lambda: processes_after(attempt))  # noqa: B023
            attempt, enough = started["attempt"], steps_logged() + rng.randint(1, 8)
            if moment == "the start":
                time.sleep(rng.uniform(0, 4))
            else:
                wait_until(lambda: steps_logged() >= enough)  # noqa: B023
            if moment == "a save":
                wait_until(lambda: any(run.glob("checkpoints/*tmp*")))
            time.sleep(rng.uniform(0, 0.03))
            os.kill(rng.choice(started["hosts"]), number)
            injected[number.name, moment] += 1
        assert client.follow(JobFolder(run), None, lambda _: None).state.name == "finished"
    finally:
        client.cancel(JobFolder(run))
    assert json.loads((run / "job/processes.json").read_text())["attempt"] > faults
    assert repeatable(read_metrics(run)) == repeatable(read_metrics(folder / "unbroken"))
    assert_trees_close(blankverse.load(run).params, blankverse.load(folder / "unbroken").params, 0)
    return injected


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for option, default in (("--faults", 50), ("--hosts", 2), ("--seed", 0)):
        parser.add_argument(option, type=int, default=default)
    with tempfile.TemporaryDirectory() as scratch:
        for (name, moment), count in sorted(soak(Path(scratch), **vars(parser.parse_args())).items()):
            print(f"{count:3} {name} during {moment}")
    print("The log and the weights are those of the unbroken run, bit for bit.")
