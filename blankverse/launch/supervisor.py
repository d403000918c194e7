"""The daemon that runs a local job's processes and restarts them after a fault. It prints its pid and detaches."""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from blankverse.checkpoint.locks import hold_lock
from blankverse.distributed.preemption import StopRequest, catch_stop_signals
from blankverse.launch.job import JobFolder
from blankverse.launch.restarts import FAULT, FINISHED, MAX_UNDECIDED, PREEMPTED, USER_ERROR, decide, record_outcome
from blankverse.storage.files import json_bytes, read_json, write_file

# How long the other hosts have to exit after one fails. A suspended or hung host would otherwise never exit.
_SECONDS_AFTER_FAILURE = 5


def supervise(folder: JobFolder, detach: Callable[[], None]) -> None:
    job = read_json(folder.on_disk / "local.json")
    folder.logs_on_disk.mkdir(exist_ok=True)
    with (
        hold_lock(folder.on_disk / "supervisor.lock", f"{os.getpid()} {os.uname().nodename}"),
        catch_stop_signals() as stop,
    ):
        detach()
        undecided = 0
        for attempt in itertools.count(1):
            status = _attempt(job, folder, attempt, stop)
            if stop.by is not None and status != FINISHED:
                record_outcome(folder, "cancelled", "", PREEMPTED)
                return
            restart = decide(folder, status, job["restarts"])
            undecided = undecided + 1 if restart is None else 0
            if restart is None and undecided <= MAX_UNDECIDED:  # The policy has failed, so the status alone decides.
                restart = status == PREEMPTED or (status not in (FINISHED, USER_ERROR) and job["restarts"] > 0)
            if not restart:
                return
            _log(folder, f"Restarting after status {status}")


def _attempt(job: dict[str, Any], folder: JobFolder, attempt: int, stop: StopRequest) -> int:
    """Run every host once, and return the job's status. Failing to start a host is a fault like any other."""
    processes = []
    try:
        for process in _start(job, folder):
            processes.append(process)
        with contextlib.suppress(OSError):  # Only `status` reads it.
            started = {"attempt": attempt, "hosts": [process.pid for process in processes]}
            write_file(folder.on_disk / "processes.json", json_bytes(started))
        return _wait(processes, stop, job["grace_seconds"])
    except OSError as error:
        _log(folder, f"error: cannot start host {len(processes)}: {error}")
        return FAULT
    finally:
        for process in processes:
            process.kill()
            process.wait()


def _log(folder: JobFolder, line: str) -> None:
    with contextlib.suppress(OSError), (folder.logs_on_disk / "host-0.log").open("a") as log:
        print(line, file=log)


def _start(job: dict[str, Any], folder: JobFolder) -> Iterator[subprocess.Popen[bytes]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        cluster = [f"cluster.coordinator=127.0.0.1:{probe.getsockname()[1]}", f"cluster.hosts={job['hosts']}"]
    for host in range(job["hosts"]):
        gpus = ",".join(map(str, range(host * job["gpus_a_host"], (host + 1) * job["gpus_a_host"])))
        environment = os.environ | job["environment"] | ({"JAX_LOCAL_DEVICE_IDS": gpus} if gpus else {})
        with (folder.logs_on_disk / f"host-{host}.log").open("ab") as log:
            command = [*job["command"], *cluster, f"cluster.host={host}"]
            yield subprocess.Popen(command, env=environment, stdout=log, stderr=log)


def _wait(processes: list[subprocess.Popen[bytes]], stop: StopRequest, grace_seconds: float) -> int:
    """Wait for the hosts to exit, forwarding any stop request, and return the status of the whole job."""
    deadline, is_forwarded = float("inf"), False
    while None in (codes := [process.poll() for process in processes]) and time.monotonic() < deadline:
        if stop.by is not None and not is_forwarded:
            is_forwarded, deadline = True, min(deadline, time.monotonic() + grace_seconds)
            for process in processes:
                process.terminate()
        if ended := {code for code in codes if code is not None}:
            patience = grace_seconds if ended <= {FINISHED, PREEMPTED} else _SECONDS_AFTER_FAILURE
            deadline = min(deadline, time.monotonic() + patience)
        time.sleep(0.05)
    # Convert signals as a shell does, so a host that got SIGTERM before it could handle it also counts as preempted.
    statuses = {128 + signal.SIGKILL if code is None else 128 - code if code < 0 else code for code in codes}
    return next((status for status in (USER_ERROR, PREEMPTED) if status in statuses), max(statuses))


def _main(folder: JobFolder) -> None:
    if os.fork():
        return
    os.setsid()

    def detach() -> None:
        """Close the inherited streams, which tells `submit` that the lock is held."""
        print(os.getpid(), flush=True)
        with (folder.on_disk / "supervisor.log").open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)

    supervise(folder, detach)


if __name__ == "__main__":
    _main(JobFolder(sys.argv[1]))
