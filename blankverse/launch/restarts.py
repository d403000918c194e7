"""Whether a job that has ended is started again. Scripts ask with `python -m blankverse.launch.restarts`."""

import signal
import sys

from blankverse.files import json_bytes, read_json, write_file
from blankverse.launch.job import JobFolder
from blankverse.trainer.run_folder import RunFolder

FINISHED, MISTAKE, PREEMPTED = 0, 2, 128 + signal.SIGTERM

_MOST_PREEMPTIONS = 20
"""With no progress. A time limit that is shorter than the start would otherwise be tried for ever."""


def should_restart(folder: JobFolder, status: int, allowed: int, asker: str = "job") -> bool:
    """A fault that comes back with no checkpoint in between is not a passing one. If the answer is no, say why."""
    if status in (FINISHED, MISTAKE):
        detail = "" if status == FINISHED else "a mistake in the config or the data; see the logs"
        record_outcome(folder, "finished" if status == FINISHED else "failed", detail, status)
        return False
    path, step = folder.path / f"faults-{asker}.json", max(RunFolder(folder.run).saved_steps(), default=0)
    earlier = read_json(path) if path.exists() else {}
    kind, most = ("preemption", max(allowed, _MOST_PREEMPTIONS)) if status == PREEMPTED else ("fault", allowed)
    counts = earlier if earlier.get("step") == step else {"step": step}
    counts[kind] = counts.get(kind, 0) + 1
    write_file(path, json_bytes(counts))
    if counts[kind] > most:
        record_outcome(folder, "failed", f"{counts[kind]} {kind}(s) in a row after step {step}; see the logs", 1)
    return counts[kind] <= most


def record_outcome(folder: JobFolder, state: str, detail: str, status: int) -> None:
    write_file(folder.outcome, json_bytes({"state": state, "detail": detail, "status": status}))


if __name__ == "__main__":
    run_dir, status, allowed, asker = sys.argv[1:]
    sys.exit(not should_restart(JobFolder(run_dir), int(status), int(allowed), asker))
