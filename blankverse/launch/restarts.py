"""The restart policy of every backend. Shell scripts run it as `python -m blankverse.launch.restarts`.

The policy reads and writes the run folder, so it can fail. Such a failure never stops the job at once: the job is
restarted without counting a fault, a limited number of times.
"""

import contextlib
import json
import shlex
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from blankverse.checkpoint.events import Event, make_event
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.configs.loader import read_yaml
from blankverse.errors import UserError, first_cause
from blankverse.launch.job import JobFolder
from blankverse.storage.files import json_bytes, read_file, write_file
from blankverse.trainer.alerts import send_alert

FINISHED, FAULT, USER_ERROR, PREEMPTED = 0, 1, 2, 128 + signal.SIGTERM
STOP = 3
"""The exit status of a decision not to restart. It differs from those with which Python itself fails."""

MAX_UNDECIDED = 20
"""The maximum number of consecutive restarts while the policy itself is failing."""

# Consecutive preemptions with no new checkpoint. A time limit shorter than start-up would otherwise requeue forever.
_MAX_PREEMPTIONS = 20
_RETRY_SECONDS = (1, 2, 4, 8)  # These fit in the 30 seconds that Slurm allows after a time limit.

_SHELL_FUNCTION = """\
# Succeeds if the job is to restart after exit status $1. If the policy itself fails, the status alone decides.
should_restart() {{
    timeout 600 {policy} "$1" {allowed} {caller}
    case $? in
        0) undecided=0; return 0 ;;
        {stop}) undecided=0; return 1 ;;
    esac
    echo "$(date -Is): the restart policy failed after status $1"
    (( ++undecided <= {limit} && $1 != {finished} && $1 != {user_error} && ($1 == {preempted} || {allowed} > 0) ))
}}"""


def should_restart(folder: JobFolder, status: int, allowed: int, caller: str = "job") -> bool:
    """Count a fault or a preemption since the last checkpoint, and record the outcome if the job is to stop."""
    if status in (FINISHED, USER_ERROR):
        detail = "" if status == FINISHED else "an error in the config or the data; see the logs"
        record_outcome(folder, "finished" if status == FINISHED else "failed", detail, status)
        return False
    path = folder.path / f"faults-{caller}.json"
    step = max(RunFolder(folder.run).saved_steps(), default=0)
    earlier = read_state(path)
    kind, limit = ("preemption", max(allowed, _MAX_PREEMPTIONS)) if status == PREEMPTED else ("fault", allowed)
    counts = earlier if earlier.get("step") == step else {"step": step}
    counts[kind] = counts.get(kind, 0) + 1
    write_file(path, json_bytes(counts))
    if counts[kind] > limit:
        detail, is_first = f"{counts[kind]} {kind}(s) in a row after step {step}", not read_state(folder.outcome)
        record_outcome(folder, "failed", f"{detail}; see the logs", FAULT)
        if is_first:
            _alert(folder, make_event("failure", step, message=f"the job will not be restarted after {detail}"))
    return counts[kind] <= limit


def _alert(folder: JobFolder, event: Event) -> None:
    """Raise the alert that a trainer which was killed could not."""
    with contextlib.suppress(UserError):
        if command := read_yaml(folder.config).get("log", {}).get("alert_command"):
            send_alert(command, str(folder.run), event).join()


def decide(folder: JobFolder, status: int, allowed: int, caller: str = "job") -> bool | None:
    """Apply `should_restart` with retries. Return None if it keeps failing."""
    for seconds in (0, *_RETRY_SECONDS):
        time.sleep(seconds)
        try:
            return should_restart(folder, status, allowed, caller)
        except Exception as error:  # Bucket clients raise many types of error.
            with contextlib.suppress(OSError):  # The log may be on the disk that is full.
                print(f"warning: the restart policy failed: {first_cause(error)}", file=sys.stderr, flush=True)
    return None


def make_shell_function(python: Sequence[str], folder: JobFolder, allowed: int, caller: str, limit: int) -> str:
    """Define `should_restart STATUS` in bash. `caller` is shell text, and `$undecided` counts up to `limit`."""
    policy = shlex.join([*python, "-m", "blankverse.launch.restarts", str(folder.run)])
    statuses = {"stop": STOP, "finished": FINISHED, "user_error": USER_ERROR, "preempted": PREEMPTED}
    return _SHELL_FUNCTION.format(policy=policy, allowed=allowed, caller=caller, limit=limit, **statuses)


def record_outcome(folder: JobFolder, state: str, detail: str, status: int) -> None:
    outcome = {"state": state, "detail": detail, "status": status}
    # Every host of a pod reports the same outcome, and a bucket allows only one write per second to an object.
    if read_state(folder.outcome) != outcome:
        write_file(folder.outcome, json_bytes(outcome))


def read_state(path: Path) -> dict[str, Any]:
    """Read a JSON file of the job. A missing or corrupt file reads as empty, but a failed read raises."""
    try:
        return dict(json.loads(read_file(path)))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


if __name__ == "__main__":
    run_dir, status, allowed, caller = sys.argv[1:]
    sys.exit({True: 0, False: STOP, None: FAULT}[decide(JobFolder(run_dir), int(status), int(allowed), caller)])
