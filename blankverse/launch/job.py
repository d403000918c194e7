"""A job: what every scheduler is told, and what the run folder remembers of it."""

import hashlib
import json
import re
import shlex
import subprocess
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from blankverse.configs.schema import Config
from blankverse.errors import RunError, UserError
from blankverse.launch.targets import Target
from blankverse.storage.files import check_version, json_bytes, read_json, resolve_path, to_path, write_file

FORMAT_VERSION = 1

ACTIVE_STATES = ("pending", "running")


class JobFolder:
    """`RUN/job`."""

    def __init__(self, run_dir: str | Path) -> None:
        self.run = resolve_path(to_path(run_dir))
        self.path = self.run / "job"
        self.config, self.logs = self.path / "config.yaml", self.path / "logs"
        self.record, self.outcome = self.path / "job.json", self.path / "outcome.json"

    @property
    def name(self) -> str:
        """The same for each submission of a run, and short and plain enough for any scheduler."""
        stem = re.sub(r"[^a-z0-9]+", "-", self.run.name.lower())[:16].strip("-")
        return f"bv-{stem}-{hashlib.sha256(str(self.run).encode()).hexdigest()[:6]}".replace("--", "-")


@dataclass(frozen=True)
class Job:
    config: Config
    """As the hosts will read it."""
    folder: JobFolder
    hosts: int
    target: Target | None

    def environment(self) -> dict[str, str]:
        """Return the hosts' variables. `train` adds the compiler's flags itself, to any that these or the shell set."""
        return {"PYTHONUNBUFFERED": "1", **self.config.launch.env}

    def exports(self) -> str:
        return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in self.environment().items())

    def train_arguments(self) -> list[str]:
        """For a Python."""
        return ["-m", "blankverse", "train", str(self.folder.config)]


@dataclass(frozen=True)
class Submission:
    """All that is sent: the files are written, and then the commands run."""

    files: dict[Path, str | bytes]
    commands: list[list[str]]


@dataclass(frozen=True)
class JobRecord:
    backend: str
    id: str
    hosts: int
    place: list[str] = field(default_factory=list)
    """The options that lead the scheduler's command to the job: a namespace, a zone."""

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
            raise UserError(f"{folder.record} is damaged. Delete it, and use the scheduler's own commands.") from None


class JobState(NamedTuple):
    name: str
    """pending, running, finished, failed, cancelled or preempted."""
    detail: str = ""


class SchedulerBackend(ABC):
    @abstractmethod
    def describe(self, job: Job) -> Submission:
        """It changes nothing, and asks the scheduler nothing."""

    def cluster_settings(self, job: Job) -> list[str]:
        """Ask the scheduler about its hardware, and return overrides for the defaults that do not suit it."""
        return []

    def place(self, job: Job) -> list[str]:
        """Where the job will be under the folder's name, with the command's present defaults spelt out."""
        return []

    def identify(self, output: str) -> tuple[str, list[str]] | None:
        """Or, if the scheduler names the job: its id and place, from what the last command printed."""
        return None

    def clear(self, record: JobRecord, folder: JobFolder) -> None:  # noqa: B027
        """Remove what an earlier job of the run has left under its name."""

    @abstractmethod
    def state(self, record: JobRecord, folder: JobFolder) -> JobState | None:
        """None if the scheduler no longer knows the job."""

    @abstractmethod
    def cancel(self, record: JobRecord, folder: JobFolder) -> None: ...

    def logs(self, record: JobRecord, folder: JobFolder, host: int | None) -> str:
        """By default the longest, which is that of the host that writes the run's log."""
        files = list(folder.logs.iterdir()) if folder.logs.is_dir() else []
        files.sort(key=lambda path: (len(path.name), path.name))
        if host is not None and host >= record.hosts:
            raise UserError(f"--host counts from 0, and the job has {record.hosts}. Lower it.")
        chosen = files[host : host + 1] if host is not None else sorted(files, key=lambda one: -one.stat().st_size)[:1]
        return "".join(path.read_bytes().decode(errors="replace") for path in chosen)


def run_command(*command: str, unless: str | None = None) -> str | None:
    """Standard output; or None if the command fails with a message that matches `unless`."""
    try:
        result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    except FileNotFoundError:
        raise UserError(f"{command[0]} is not on the PATH. Install it, or use --dry-run to see the job.") from None
    if not result.returncode:
        return result.stdout
    if unless is not None and re.search(unless, result.stderr):
        return None
    raise RunError(f"`{shlex.join(command)}` failed: {result.stderr.strip()[-2000:]}")


def run_for_json(*command: str, unless: str) -> dict | None:
    output = run_command(*command, unless=unless)
    return None if output is None else dict(json.loads(output))
