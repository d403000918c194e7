"""The first process of a GKE pod. It runs the trainer, and turns the restart policy's decision into an exit status.

A JobSet can only count restarts over its whole life, whereas the policy counts them since the last checkpoint. So the
JobSet restarts without counting on the statuses in `RESTART_STATUSES`, and fails on those in `STOP_STATUSES`.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from blankverse.distributed.preemption import StopRequest, catch_stop_signals
from blankverse.errors import RunError, first_cause
from blankverse.launch.job import JobFolder
from blankverse.launch.restarts import FAULT, FINISHED, PREEMPTED, STOP, USER_ERROR, decide, read_state
from blankverse.storage.files import json_bytes, write_file

RUN_DIR, RESTARTS = "BLANKVERSE_RUN_DIR", "BLANKVERSE_RESTARTS"
# These variables hold the paths of the node's GPUDirect plugin and of the shell script with its NCCL settings.
NCCL_PLUGIN, NCCL_PROFILE = "BLANKVERSE_NCCL_PLUGIN", "BLANKVERSE_NCCL_PROFILE"

_RESTART, _KILLED = os.EX_TEMPFAIL, 128 + signal.SIGKILL
STOP_STATUSES, RESTART_STATUSES = (USER_ERROR, STOP), (_RESTART, _KILLED, PREEMPTED)

_INSTALLER_SECONDS = 600  # On a new node, the pod can start before the DaemonSet has installed the plugin.
_POLL_SECONDS = 0.1


def run_pod(command: Sequence[str], folder: JobFolder, allowed: int, host: str) -> int:
    """Run one attempt of the trainer, and return the container's exit status."""
    # The marker survives if the whole container is killed, as when out of memory. The next attempt counts that fault.
    marker = folder.path / f"faults-{host}-running.json"
    with catch_stop_signals() as stop:
        with _best_effort():
            if read_state(marker):
                decide(folder, _KILLED, allowed, host)
            # Another host may have given up, unnoticed by the JobSet if a pod that asked for a restart exited first.
            if (outcome := read_state(folder.outcome)).get("state") == "failed":
                print(f"error: the job has failed: {outcome['detail']}. Submit it again to resume.", file=sys.stderr)
                return STOP
            write_file(marker, json_bytes({"running": True}))
        try:
            status = _run_trainer(command, stop, marker)
        except RunError as error:
            print(f"error: {error}", file=sys.stderr)
            status = FAULT
        with _best_effort():
            marker.unlink(missing_ok=True)
        if status == PREEMPTED or (stop.by is not None and status != FINISHED):
            return PREEMPTED
        restart = decide(folder, status, allowed, host)
    if status in (FINISHED, USER_ERROR):
        return status
    return {True: _RESTART, False: STOP, None: FAULT}[restart]


def _run_trainer(command: Sequence[str], stop: StopRequest, marker: Path) -> int:
    _wait_for_files([Path(os.environ[name]) for name in (NCCL_PLUGIN, NCCL_PROFILE) if name in os.environ], stop)
    if stop.by is not None:
        return PREEMPTED
    with subprocess.Popen(command, env=_build_environment()) as trainer:
        while trainer.poll() is None and stop.by is None:
            time.sleep(_POLL_SECONDS)
        if stop.by is not None:
            trainer.terminate()
            with _best_effort():  # Do this now, since the node may disappear before the trainer has saved.
                marker.unlink(missing_ok=True)
    return trainer.returncode if trainer.returncode >= 0 else 128 - trainer.returncode


def _wait_for_files(paths: Sequence[Path], stop: StopRequest) -> None:
    deadline = time.monotonic() + _INSTALLER_SECONDS
    while stop.by is None and (missing := [path for path in paths if not path.exists()]):
        if time.monotonic() > deadline:
            raise RunError(
                f"this node has no {missing[0]}. Install GKE's NCCL plugin for GPUDirect, "
                "or submit with launch.gpu_networks=[] to use the ordinary network."
            )
        time.sleep(_POLL_SECONDS)


def _build_environment() -> Mapping[str, str]:
    """Add the plugin's NCCL settings to the environment. Existing variables, as from `launch.env`, take priority."""
    if NCCL_PROFILE not in os.environ:
        return os.environ
    script = ["bash", "-c", 'script=$1; shift; source "$script" >&2; exec env -0', "bash", os.environ[NCCL_PROFILE]]
    result = subprocess.run(script, stdout=subprocess.PIPE, check=False)
    if result.returncode or not result.stdout:
        raise RunError(f"{os.environ[NCCL_PROFILE]} exited early. Check that the NCCL plugin is meant for this node.")
    sourced = dict(entry.split("=", 1) for entry in os.fsdecode(result.stdout).split("\0") if entry)
    # The script may add to the library path, so that one variable is taken from it.
    return sourced | {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}


@contextlib.contextmanager
def _best_effort() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Bucket clients raise many types of error.
        print(f"warning: cannot update the job's restart count: {first_cause(error)}", file=sys.stderr)


if __name__ == "__main__":
    trainer_command = [sys.executable, "-m", "blankverse", *sys.argv[1:]]
    sys.exit(run_pod(trainer_command, JobFolder(os.environ[RUN_DIR]), int(os.environ[RESTARTS]), socket.gethostname()))
