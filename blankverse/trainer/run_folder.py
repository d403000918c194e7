"""The run folder, and the lock that gives it one writer."""

import contextlib
import fcntl
import json
import logging
import os
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from blankverse.configs.loading import to_yaml
from blankverse.errors import UserError
from blankverse.files import make_folder, write_file
from blankverse.trainer.record import Record

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_LOCK = ".lock"
_COPIES = ("config.yaml", "tokenizer.model", "tokenizer.json", "tokenizer_config.json")
_OURS = {_LOCK, "run.json", "checkpoints"}


class DamagedError(Exception):
    """A checkpoint cannot be read."""


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self._record = self.path / "run.json"

    def saved_steps(self) -> list[int]:
        """A checkpoint has a temporary name until it is whole."""
        folders = self.checkpoints.iterdir() if self.checkpoints.is_dir() else ()
        return sorted(int(folder.name) for folder in folders if folder.name.isdecimal())

    def newest_readable(self, steps: list[int], read: Callable[[int], Result]) -> tuple[int, Result]:
        failures: list[str] = []
        for step in reversed(steps):
            try:
                result = read(step)
            except DamagedError as damage:
                failures.append(f"step {step} is damaged ({damage})")
                continue
            for failure in failures:
                logger.warning("The checkpoint of %s; using step %d", failure, step)
            return step, result
        raise UserError(
            f"cannot read a checkpoint in {self.checkpoints}: {'; '.join(failures)}. "
            "Restore one from a copy, or choose another run.dir to start again."
        )

    def logged(self, step: int) -> list[dict[str, float]]:
        """The lines of `metrics.jsonl` up to a step."""
        kept = []
        for line in self.metrics.read_text("utf-8", "replace").splitlines() if self.metrics.exists() else []:
            with contextlib.suppress(ValueError, KeyError, TypeError):  # A kill cut the line short.
                figures = json.loads(line)
                kept += [figures] * (figures["step"] <= step)
        return kept

    def last_figures(self, step: int) -> dict[str, float]:
        """Of the last log and the last validation up to a step, with the steps that they are from."""
        last: dict[str, float] = {}
        for figures in self.logged(step):
            last |= figures | {"logged_step": figures["step"]}
            last |= {"validation_step": figures["step"]} if "validation_loss" in figures else {}
        return last

    def read_record(self) -> Record:
        try:
            return Record.from_json(json.loads(self._record.read_text("utf-8")))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"cannot read {self._record} ({error}). Restore it: each checkpoint has a copy, named record/data.json."
            ) from None

    def write_record(self, record: Record) -> None:
        write_file(self._record, json.dumps(record.to_json(), indent=2))
        # Copies for people. Nothing reads them back.
        write_file(self.path / "config.yaml", to_yaml(record.config))
        for name, content in record.tokenizer.files().items():
            write_file(self.path / name, content)

    def check_usable(self) -> None:
        """Refuse, with no change on disk, a folder that holds something else or that a trainer is writing."""
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise UserError(f"run.dir={self.path} is a file. Name a folder.")
        names = {child.name for child in self.path.iterdir()}
        in_the_way = names & {*_COPIES, self.metrics.name, self.tensorboard.name}
        if in_the_way and not names & _OURS:
            raise UserError(
                f"run.dir={self.path} is not a run folder, and training would overwrite its "
                f"{min(in_the_way)}. Choose another run.dir."
            )
        if _LOCK in names:
            with self._lock():
                pass

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Create the folder and hold it. The system frees the lock however the process ends."""
        make_folder(self.path, "run.dir")
        with self._lock() as descriptor:
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
            yield

    @contextlib.contextmanager
    def _lock(self) -> Iterator[int]:
        try:
            descriptor = os.open(self.path / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise UserError(f"cannot write to run.dir={self.path}: {error.strerror}.") from None
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                holder = os.read(descriptor, 256).decode(errors="replace") or "just starting"
                raise UserError(
                    f"another trainer is writing {self.path} ({holder}). Stop it, or choose another run.dir."
                ) from None
            except OSError as error:
                raise UserError(
                    f"cannot lock run.dir={self.path}: {error.strerror}. Use a file system that has flock."
                ) from None
            yield descriptor
        finally:
            os.close(descriptor)


def as_checkpoint(path: Path) -> tuple[RunFolder, int] | None:
    """The run and the step, if the path is one checkpoint's folder."""
    path = path.resolve()
    return (
        (RunFolder(path.parent.parent), int(path.name))
        if path.name.isdecimal() and (path / "record").is_dir()
        else None
    )
