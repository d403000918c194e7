"""One host of a job, with faults built in. Its argument is JSON: the overrides, and a list of runs to make.

A run may have more `overrides`, and a `fault`: on which host, in which activity, at which step, and what happens.
Each step's rows are saved as the devices hold them, and each run's result is printed.

As on a TPU pod, `jax.process_index()` is never the process id that was given to `jax.distributed`.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import jax
import numpy as np
from jax._src.distributed import global_state
from jax._src.lib import xla_client

import blankverse
from blankverse.checkpoint import manager
from blankverse.cli.output import report_errors, show_logs
from blankverse.data_pipeline.loader import Loader
from blankverse.trainer import train, validation

ACTIVITIES = {
    "compilation": (train, "tune_steps", lambda *_: 0),
    "reading": (Loader, "_batch", lambda self, reader, step, rows: step),
    "a step": (train, "train_step", lambda steps, state, batch, step, *_: step),
    "validation": (validation, "validate", lambda *_: None),
    "a save": (manager.CheckpointManager, "save", lambda self, step, *_: step),
}
EFFECTS = {
    "SIGTERM": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "SIGSTOP": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "hang": lambda: time.sleep(1000),
    "delay": lambda: time.sleep(1),
    "exception": lambda: 1 / 0,
}
fault, config = {}, None


def renumber_devices():
    make = xla_client.make_cpu_client

    def renumbered(*args, node_id, num_nodes, **options):
        return make(*args, node_id=(node_id + 1) % num_nodes, num_nodes=num_nodes, **options)

    xla_client.make_cpu_client = renumbered


def arm(activity, owner, name, step_of):
    original = getattr(owner, name)

    def armed(*args, **options):
        is_here = fault.get("activity") == activity and fault["host"] == global_state.process_id
        if is_here and (fault["effect"] == "delay" or step_of(*args, **options) in (None, fault.get("step", 0))):
            EFFECTS[fault["effect"]]()
        if activity == "a step":
            record(*args)
        return original(*args, **options)

    setattr(owner, name, armed)


def record(steps, state, batch, step, *_):
    folder = Path(f"{config.run.dir}-batches")
    folder.mkdir(exist_ok=True)
    for shard in batch["inputs"].addressable_shards:
        np.save(folder / f"{step}-{shard.index[0].start or 0}-of-{jax.process_count()}", shard.data)


@report_errors
def main(job):
    global fault, config
    renumber_devices()
    for activity, target in ACTIVITIES.items():
        arm(activity, *target)
    for run in job["runs"]:
        fault = run.get("fault", {})
        with show_logs(as_json=True):
            config = blankverse.load_config("gpt-tiny", job["overrides"] + run.get("overrides", []))
            result = blankverse.train(config)
        assert jax.process_count() == 1 or jax.process_index() != global_state.process_id
        print(json.dumps([result.step, result.stopped_by]), flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
