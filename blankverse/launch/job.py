"""The description of a job, its record in the run folder, and the interface of a scheduler backend."""

import hashlib
import json
import os
import re
import shlex
import subprocess
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple

from blankverse.configs.schema import Config
from blankverse.errors import RunError, UserError
from blankverse.launch.targets import Target
from blankverse.storage.files import check_version, is_remote, json_bytes, read_json, resolve_path, to_path, write_file

FORMAT_VERSION = 1

ACTIVE_STATES = ("pending", "running")


class JobFolder:
    """The paths in `RUN/job`.

    Attributes:
        on_disk: The folder for what a local or a Slurm job must have on a disk: its script, code, lock and logs. It is
            `path`, unless that is in a bucket.
    """

    def __init__(self, run_dir: str | Path) -> None:
        self.run = resolve_path(to_path(run_dir))
        self.path = self.run / "job"
        state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
        self.on_disk = state / "blankverse/jobs" / self.name if is_remote(self.path) else self.path
        self.config, self.logs = self.path / "config.yaml", self.path / "logs"
        self.logs_on_disk = self.on_disk / "logs"
        self.record, self.outcome = self.path / "job.json", self.path / "outcome.json"

    @property
    def name(self) -> str:
        """The job's name, which is the same for every submission of a run and valid for any scheduler."""
        stem = re.sub(r"[^a-z0-9]+", "-", self.run.name.lower())[:16].strip("-")
        return f"bv-{stem}-{hashlib.sha256(str(self.run).encode()).hexdigest()[:6]}".replace("--", "-")


@dataclass(frozen=True)
class Job:
    """A job to submit. `config` is fully resolved, as the hosts will read it."""

    config: Config
    folder: JobFolder
    hosts: int
    target: Target | None

    def environment(self) -> dict[str, str]:
        """Return the hosts' environment variables. `train` later adds its own compiler flags to any that are set."""
        return {"PYTHONUNBUFFERED": "1", **self.config.launch.env}

    def exports(self) -> str:
        return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in self.environment().items())

    def train_arguments(self) -> list[str]:
        """Return the Python interpreter's arguments that start training."""
        return ["-m", "blankverse", "train", str(self.folder.config)]


class Submission(NamedTuple):
    """The files to write and the commands to run afterwards, which together submit a job."""

    files: dict[Path, str | bytes]
    commands: list[list[str]]


@dataclass(frozen=True)
class JobRecord:
    """The contents of `job.json`, which identify a submitted job."""

    backend: str
    id: str
    hosts: int
    place: list[str] = field(default_factory=list)
    """The options that the scheduler's commands need to find the job, such as a namespace or a zone."""

    def write(self, folder: JobFolder) -> None:
        write_file(folder.record, json_bytes({"format_version": FORMAT_VERSION, **asdict(self)}))

    @classmethod
    def read(cls, folder: JobFolder) -> "JobRecord":
        if not folder.record.exists():
            raise UserError(f"{folder.run} has no job. `blankverse submit` starts one.")
        stored = read_json(folder.record)
        try:
            check_version(stored, FORMAT_VERSION, folder.record)
            return cls(**{name: value for name, value in stored.items() if name != "format_version"})
        except (KeyError, TypeError):
            raise UserError(f"{folder.record} is corrupt. Delete it, and use the scheduler's own commands.") from None


class JobState(NamedTuple):
    name: str
    """One of pending, running, finished, failed, cancelled and preempted."""
    detail: str = ""


class SchedulerBackend(ABC):
    """Submits, monitors and cancels jobs on one kind of scheduler."""

    shares_disk: ClassVar[bool] = False
    """Whether the hosts see this machine's disk, and so write their logs in `JobFolder.on_disk`."""

    @abstractmethod
    def describe(self, job: Job) -> Submission:
        """Build the job's submission, without side effects and without contacting the scheduler."""

    def fit_to_cluster(self, job: Job) -> list[str]:
        """Query the cluster's hardware, and return overrides for the defaults that do not fit it."""
        return []

    def locate(self, job: Job) -> list[str]:
        """Return `JobRecord.place` for a job that is named after its folder, with current defaults made explicit."""
        return []

    def identify(self, output: str) -> tuple[str, list[str]] | None:
        """Parse the job's id and place from the last command's output, if the scheduler assigns them."""
        return None

    def clear(self, record: JobRecord, folder: JobFolder) -> None:  # noqa: B027
        """Remove any resources that the run's previous job left under its name."""

    @abstractmethod
    def get_state(self, record: JobRecord, folder: JobFolder) -> JobState | None:
        """Return the job's state, or None if the scheduler no longer knows the job."""

    @abstractmethod
    def cancel(self, record: JobRecord, folder: JobFolder) -> None: ...

    def read_logs(self, record: JobRecord, folder: JobFolder, host: int | None) -> str:
        """Read one host's log. The default is the longest log, which is the primary host's."""
        logs = folder.logs_on_disk if self.shares_disk else folder.logs
        files = list(logs.iterdir()) if logs.is_dir() else []
        files.sort(key=lambda path: (len(path.name), path.name))
        if host is not None and host >= record.hosts:
            raise UserError(f"--host counts from 0, and the job has {record.hosts} host(s). Use a lower number.")
        chosen = files[host : host + 1] if host is not None else sorted(files, key=lambda log: -log.stat().st_size)[:1]
        return "".join(path.read_bytes().decode(errors="replace") for path in chosen)


def run_command(*command: str, unless: str | None = None) -> str:
    """Run a command and return its standard output, which is empty if it fails with a message that matches `unless`."""
    try:
        result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    except FileNotFoundError:
        raise UserError(f"{command[0]} is not on the PATH. Install it, or use --dry-run to see the job.") from None
    if not result.returncode:
        return result.stdout
    if unless is not None and re.search(unless, result.stderr):
        return ""
    raise RunError(f"`{shlex.join(command)}` failed: {result.stderr.strip()[-2000:]}")


def run_for_json(*command: str, unless: str) -> dict | None:
    return json.loads(run_command(*command, unless=unless) or "null")
