"""The run folder, and the lock that gives it one writer."""

import contextlib
import json
import logging
import os
import shutil
import socket
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

from blankverse.checkpoint.corruption import CorruptCheckpointError, read_stored_json
from blankverse.checkpoint.locks import hold_lock, is_lock
from blankverse.checkpoint.metadata import (
    METADATA_IN_CHECKPOINT,
    REQUIRED_KEYS,
    RunMetadata,
    read_metadata,
    serialize_metadata,
)
from blankverse.checkpoint.run_paths import check_run_path
from blankverse.configs.loader import to_yaml
from blankverse.errors import RunError, UserError
from blankverse.storage.files import is_remote, list_folder, make_folder, read_file, resolve_path, to_path, write_file

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_LOCK = ".lock"
_MARKER, _METADATA, _UNFINISHED = "commit_success.txt", "_CHECKPOINT_METADATA", ".orbax-checkpoint-tmp"
_SECONDS_FOR_NFS = 10
_COPIES = ("config.yaml", "tokenizer.model", "tokenizer.json", "tokenizer_config.json")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = to_path(path)
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.stores = self.path / "stores"
        self._record = self.path / "run.json"

    def saved_steps(self) -> list[int]:
        """Until it is whole, a checkpoint on a disk has a temporary name, and one in a bucket has no marker."""
        return sorted(
            int(folder.name)
            for folder in self._checkpoint_folders()
            if folder.name.isdecimal()
            and (not is_remote(folder) or (folder / _MARKER).exists() or _was_committed(folder))
        )

    def best_step(self, steps: list[int]) -> int | None:
        """By the newest record that can be read, if that step is still among `steps`."""
        for step in reversed(steps):
            with contextlib.suppress(CorruptCheckpointError):
                best = self.checkpoint_metadata(step).best
                return best.step if best and best.step in steps else None
        return None

    def checkpoint_metadata(self, step: int) -> RunMetadata:
        return read_metadata(self.checkpoints / str(step) / METADATA_IN_CHECKPOINT)

    def read_newest(self, steps: list[int], read: Callable[[int], Result]) -> tuple[int, Result]:
        failures: list[str] = []
        for step in reversed(steps):
            try:
                result = read(step)
            except CorruptCheckpointError as damage:
                failures.append(f"step {step} is damaged ({damage})")
                continue
            for failure in failures:
                logger.warning("The checkpoint of %s; using step %d", failure, step)
            return step, result
        raise UserError(
            f"cannot read a checkpoint in {self.checkpoints}: {'; '.join(failures)}. "
            "Restore one from a copy, or choose another run.dir to start again."
        )

    def read_metrics(self, step: int) -> list[dict[str, float]]:
        """The lines of `metrics.jsonl` up to a step."""
        try:
            lines = read_file(self.metrics).decode(errors="replace").splitlines()
        except FileNotFoundError:
            return []
        kept = []
        for line in lines:
            with contextlib.suppress(ValueError, KeyError, TypeError):  # A kill cut the line short.
                figures = json.loads(line)
                if figures["step"] <= step:
                    kept.append(figures)
        return kept

    def latest_metrics(self, step: int) -> dict[str, float]:
        """Of the last log and the last validation up to a step, with the steps that they are from."""
        last: dict[str, float] = {}
        for figures in self.read_metrics(step):
            last |= {name: value for name, value in figures.items() if value is not None} | {
                "logged_step": figures["step"]
            }
            last |= {"validation_step": figures["step"]} if "validation_loss" in figures else {}
        return last

    def read_metadata(self) -> RunMetadata:
        try:
            return read_metadata(self._record)
        except (CorruptCheckpointError, ValueError, KeyError, TypeError) as error:
            # A UserError ends a job for good, so it needs evidence of damage.
            kind = UserError if isinstance(error, CorruptCheckpointError) else RunError
            raise kind(
                f"cannot read {self._record} ({error}). Restore it from any checkpoint's {METADATA_IN_CHECKPOINT}."
            ) from error

    def write_metadata(self, record: RunMetadata) -> None:
        with contextlib.suppress(
            CorruptCheckpointError
        ):  # An earlier start, with no checkpoint, may have had another tokenizer.
            for stale in read_metadata(self._record).tokenizer.files().keys() - record.tokenizer.files().keys():
                (self.path / stale).unlink(missing_ok=True)
        write_file(self._record, json.dumps(serialize_metadata(record), indent=2))
        # Copies that a user can name. The run itself reads only the record.
        write_file(self.path / "config.yaml", to_yaml(record.config))
        record.tokenizer.write(self.path)

    def check_usable(self, setting: str = "run.dir", outputs: Collection[str] = ()) -> None:
        """Refuse, with no change on disk, a folder that a trainer is writing or in which a run would destroy a file.

        `outputs` are further names that the caller will write in it.
        """
        check_run_path(self.path, setting)
        if not is_remote(self.path) and self.path.exists() and not self.path.is_dir():
            raise UserError(f"{setting}={self.path} is a file. Name a folder.")
        names = set(list_folder(self.path))
        if (foreign := self._foreign(names, outputs)) is not None:
            raise UserError(
                f"{setting}={self.path} is not a run folder, and training would overwrite its {foreign}. "
                f"Choose another {setting}."
            )
        if _LOCK in names:
            with hold_lock(self.path / _LOCK, None):
                pass

    def _foreign(self, names: set[str], outputs: Collection[str]) -> str | None:
        """Return the name of a file or folder that a run would replace or delete, and that is not a run's."""
        if _LOCK in names and not is_lock(self.path / _LOCK):
            return _LOCK
        folders = [one for one in self._checkpoint_folders() if one.name.isdecimal()]
        if self._has_record() or any(map(parse_checkpoint_path, folders)):
            return None
        in_the_way = names & {self._record.name, *_COPIES, self.metrics.name, self.tensorboard.name, *outputs}
        return min(in_the_way | {f"checkpoints/{one.name}" for one in folders}, default=None)

    def _has_record(self) -> bool:
        with contextlib.suppress(CorruptCheckpointError):
            return bool(read_stored_json(self._record, ["format_version", *REQUIRED_KEYS]))
        return False

    @contextlib.contextmanager
    def lock(self) -> Iterator[str]:
        """Create the folder and hold it. Yields a mark by which other hosts can tell that they see the same one."""
        make_folder(self.path, "run.dir")
        mark = f"process {os.getpid()} on {socket.gethostname()}\n{uuid.uuid4().hex}"
        with hold_lock(self.path / _LOCK, mark):
            yield mark

    def sees_lock(self, mark: str) -> bool:
        for _ in range(_SECONDS_FOR_NFS):
            with contextlib.suppress(OSError):
                if (self.path / _LOCK).read_text().startswith(mark):
                    return True
            time.sleep(1)
        return False

    def quarantine_after(self, readable: int, steps: list[int]) -> None:
        for step in (step for step in steps if step > readable):
            aside = self.path / "damaged" / f"{step}-{uuid.uuid4().hex[:8]}"
            make_folder(aside.parent, "run.dir")
            options = {"recursive": True} if is_remote(aside) else {}
            (self.checkpoints / str(step)).rename(aside, **options)

    def delete_checkpoint(self, step: int) -> None:
        """Mark it as unfinished first, so that a kill cannot leave part of one that passes for a checkpoint."""
        folder = self.checkpoints / str(step)
        if is_remote(folder):
            for name in (_METADATA, _MARKER):
                (folder / name).unlink(missing_ok=True)
            cast(Any, folder).rmdir(recursive=True)
        elif folder.is_symlink():
            folder.unlink()
        else:
            shutil.rmtree(folder.rename(folder.with_name(f"{step}{_UNFINISHED}")))

    def take_over(self, seen_steps: list[int]) -> None:
        """For the lock's holder, who saw those checkpoints before it had the lock."""
        self.clear_unfinished()
        if self.saved_steps() != seen_steps:
            raise UserError(f"another trainer wrote to {self.path} while this one was starting. Try again.")

    def clear_unfinished(self) -> None:
        """Not by Orbax's own clean-up, which takes a copied checkpoint that lacks its marker for an unfinished one."""
        for folder in self._checkpoint_folders():
            if not is_remote(folder):
                if _UNFINISHED in folder.name:
                    shutil.rmtree(folder)
            elif folder.name.isdecimal() and not (folder / _MARKER).exists():
                if _was_committed(folder):
                    write_file(folder / _MARKER, "")
                else:
                    cast(Any, folder).rmdir(recursive=True)

    def _checkpoint_folders(self) -> list[Path]:
        return [self.checkpoints / name for name in list_folder(self.checkpoints)]


def _was_committed(checkpoint: Path) -> bool:
    try:
        return bool(json.loads(read_file(checkpoint / _METADATA)).get("commit_timestamp_nsecs"))
    except (FileNotFoundError, ValueError):
        return False


def parse_checkpoint_path(path: Path) -> tuple[RunFolder, int] | None:
    """The run and the step, if the path is one checkpoint's folder."""
    path = resolve_path(path)
    return (
        (RunFolder(path.parent.parent), int(path.name))
        if path.name.isdecimal() and (path / "record").is_dir()
        else None
    )
