"""The run folder, and the lock that gives it one writer."""

import contextlib
import fcntl
import json
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from blankverse.configs.loading import to_yaml
from blankverse.errors import UserError
from blankverse.files import make_folder, write_file
from blankverse.trainer.record import Record

_LOCK = ".lock"
_OURS = {_LOCK, "run.json", "checkpoints"}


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
        write_file(self.path / "tokenizer.model", record.tokenizer.model)

    def check_usable(self) -> None:
        """Refuse, with no change on disk, a folder that holds something else or that a trainer is writing."""
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise UserError(f"run.dir={self.path} is a file. Name a folder.")
        names = {child.name for child in self.path.iterdir()}
        in_the_way = names & {"config.yaml", "tokenizer.model", self.metrics.name, self.tensorboard.name}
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
