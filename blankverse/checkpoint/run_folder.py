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
from blankverse.checkpoint.events import is_event_log, read_lines
from blankverse.checkpoint.locks import hold_lock, is_held, is_lock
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
from blankverse.storage.files import (
    is_remote,
    list_folder,
    make_folder,
    modified_at,
    read_file,
    read_tail,
    resolve_path,
    to_path,
    write_file,
)
from blankverse.storage.io_errors import wrap_io_errors

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_LOCK = ".lock"
_COMMIT_MARKER = "commit_success.txt"
_ORBAX_METADATA = "_CHECKPOINT_METADATA"
_TEMPORARY_SUFFIX = ".orbax-checkpoint-tmp"
_NFS_WAIT_SECONDS = 10
_COPIES = ("config.yaml", "tokenizer.model", "tokenizer.json", "tokenizer_config.json")


class RunFolder:
    """The files of one run, on a disk or in a bucket."""

    def __init__(self, path: str | Path) -> None:
        self.path = to_path(path)
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.jsonl"
        self.events = self.path / "events.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.stores = self.path / "stores"
        self._metadata_file = self.path / "run.json"

    def saved_steps(self) -> list[int]:
        """List the complete checkpoints. An unfinished one has a temporary name, or in a bucket no commit marker."""
        steps = sorted(int(folder.name) for folder in self._checkpoint_folders() if folder.name.isdecimal())
        return [step for step in steps if self._is_complete(step, is_newest=step == steps[-1])]

    def _is_complete(self, step: int, *, is_newest: bool) -> bool:
        folder = self.checkpoints / str(step)
        # Not `exists`, which some clients answer with False when a request fails.
        if not is_remote(folder) or modified_at(folder / _COMMIT_MARKER) is not None:
            return True
        # A copy may have lost its markers. An interrupted save is the newest, and has marked each of its parts.
        return _has_commit_time(folder) and not (is_newest and modified_at(folder / "record" / _COMMIT_MARKER))

    def best_step(self, steps: list[int]) -> int | None:
        """Return the best step according to the newest readable metadata, if it is still among `steps`."""
        for step in reversed(steps):
            with contextlib.suppress(CorruptCheckpointError):
                best = self.checkpoint_metadata(step).best
                return best.step if best and best.step in steps else None
        return None

    def checkpoint_metadata(self, step: int) -> RunMetadata:
        return read_metadata(self.checkpoints / str(step) / METADATA_IN_CHECKPOINT)

    def read_newest(self, steps: list[int], read: Callable[[int], Result]) -> tuple[int, Result]:
        """Call `read` on each step, last first, until one is not corrupt. Return that step and the result."""
        failures: list[str] = []
        for step in reversed(steps):
            try:
                result = read(step)
            except CorruptCheckpointError as error:
                failures.append(f"step {step} is corrupt ({error})")
                continue
            for failure in failures:
                logger.warning("The checkpoint of %s; using step %d", failure, step)
            return step, result
        raise UserError(
            f"cannot read a checkpoint in {self.checkpoints}: {'; '.join(failures)}. "
            "Restore one from a copy, or choose another run.dir to start again."
        )

    def read_metrics(self, step: int, last_bytes: int | None = None) -> list[dict[str, float]]:
        """Return the lines of `metrics.jsonl` up to a step, or only those within the file's `last_bytes`."""
        try:
            content = read_file(self.metrics) if last_bytes is None else read_tail(self.metrics, last_bytes)
            lines = content.decode(errors="replace").splitlines()
        except FileNotFoundError:
            return []
        kept = []
        for line in lines:
            with contextlib.suppress(ValueError, KeyError, TypeError):  # A kill can truncate a line.
                metrics = json.loads(line)
                if metrics["step"] <= step:
                    kept.append(metrics)
        return kept

    def latest_metrics(self, step: int) -> dict[str, float]:
        """Return each metric's latest value up to a step, and the steps of the last log and the last validation."""
        latest: dict[str, float] = {}
        for metrics in self.read_metrics(step):
            latest |= {name: value for name, value in metrics.items() if value is not None}
            latest["logged_step"] = metrics["step"]
            if "validation_loss" in metrics:
                latest["validation_step"] = metrics["step"]
        return latest

    def read_metadata(self) -> RunMetadata:
        try:
            return read_metadata(self._metadata_file)
        except (CorruptCheckpointError, ValueError, KeyError, TypeError) as error:
            # A job is not restarted after a UserError, so that needs evidence of corruption.
            kind = UserError if isinstance(error, CorruptCheckpointError) else RunError
            raise kind(
                f"cannot read {self._metadata_file} ({error}). Restore it from a checkpoint's {METADATA_IN_CHECKPOINT}."
            ) from error

    def write_metadata(self, metadata: RunMetadata) -> None:
        # An earlier start that saved no checkpoint may have had another tokenizer.
        with contextlib.suppress(CorruptCheckpointError):
            earlier = read_metadata(self._metadata_file)
            for stale in earlier.tokenizer.files().keys() - metadata.tokenizer.files().keys():
                (self.path / stale).unlink(missing_ok=True)
        write_file(self._metadata_file, json.dumps(serialize_metadata(metadata), indent=2))
        # These copies are for the user. The run itself reads only run.json.
        write_file(self.path / "config.yaml", to_yaml(metadata.config))
        metadata.tokenizer.write(self.path)

    def check_usable(self, setting: str = "run.dir", outputs: Collection[str] = ()) -> None:
        """Refuse a folder that another trainer is writing, or in which a run would overwrite a file. Write nothing.

        `outputs` are further names that the caller will write in it.
        """
        check_run_path(self.path, setting)
        if not is_remote(self.path) and self.path.exists() and not self.path.is_dir():
            raise UserError(f"{setting}={self.path} is a file. Name a folder.")
        names = set(list_folder(self.path))
        if (foreign := self._find_foreign_file(names, outputs)) is not None:
            raise UserError(
                f"{setting}={self.path} is not a run folder, and training would overwrite its {foreign}. "
                f"Choose another {setting}."
            )
        if _LOCK in names:
            with hold_lock(self.path / _LOCK, None):
                pass

    def _find_foreign_file(self, names: set[str], outputs: Collection[str]) -> str | None:
        """Return the name of a file or folder that a run would replace or delete, and that no run wrote."""
        if _LOCK in names and not is_lock(self.path / _LOCK):
            return _LOCK
        # A run of format 1 has no events of its own, so a file of this name in it is the user's.
        if self.events.name in names and not is_event_log(read_lines(self.events)):
            return self.events.name
        folders = [one for one in self._checkpoint_folders() if one.name.isdecimal()]
        if self.has_metadata() or any(map(parse_checkpoint_path, folders)):
            return None
        own = (self._metadata_file, self.metrics, self.tensorboard)
        conflicts = names & {*(path.name for path in own), *_COPIES, *outputs}
        return min(conflicts | {f"checkpoints/{one.name}" for one in folders}, default=None)

    def has_metadata(self) -> bool:
        with contextlib.suppress(CorruptCheckpointError):
            return bool(read_stored_json(self._metadata_file, ["format_version", *REQUIRED_KEYS]))
        return False

    @contextlib.contextmanager
    def lock(self) -> Iterator[str]:
        """Create and lock the folder. Yield a token with which other hosts can check that they see the same one."""
        make_folder(self.path, "run.dir")
        token = f"process {os.getpid()} on {socket.gethostname()}\n{uuid.uuid4().hex}"
        with hold_lock(self.path / _LOCK, token):
            yield token

    def is_locked(self) -> bool:
        return is_held(self.path / _LOCK)

    def sees_lock(self, token: str) -> bool:
        """Return whether the lock file holds `token`, allowing time for a network file system to show it."""
        for _ in range(_NFS_WAIT_SECONDS):
            with contextlib.suppress(OSError):
                if (self.path / _LOCK).read_text().startswith(token):
                    return True
            time.sleep(1)
        return False

    def quarantine_after(self, readable: int, steps: list[int]) -> None:
        """Move the checkpoints after the last readable one into `damaged/`."""
        for step in (step for step in steps if step > readable):
            self.move_checkpoint(step, self.path / "damaged" / f"{step}-{uuid.uuid4().hex[:8]}")

    def move_checkpoint(self, step: int, target: Path) -> None:
        """Move a checkpoint. In a bucket, it stays whole until it has been copied."""
        folder = self.checkpoints / str(step)
        if is_remote(folder):
            with wrap_io_errors("move", folder, always_transient=True):
                cast(Any, folder).fs.copy(str(folder), str(target), recursive=True)
                self.delete_checkpoint(step)
        else:
            make_folder(target.parent, "run.dir")
            folder.rename(target)

    def delete_checkpoint(self, step: int) -> None:
        """Delete a checkpoint. It is first marked unfinished, so that a kill cannot leave a part that looks whole."""
        folder = self.checkpoints / str(step)
        if is_remote(folder):
            for name in (_ORBAX_METADATA, _COMMIT_MARKER):
                (folder / name).unlink(missing_ok=True)
            cast(Any, folder).rmdir(recursive=True)
        elif folder.is_symlink():
            folder.unlink()
        else:
            shutil.rmtree(folder.rename(folder.with_name(f"{step}{_TEMPORARY_SUFFIX}")))

    def take_over(self, seen_steps: list[int], seen: RunMetadata | None = None) -> None:
        """Clean up after taking the lock, and check that the run is still as it was seen before the lock was taken."""
        self.clear_unfinished()
        if self.saved_steps() != seen_steps or (seen and self.read_metadata().origin.skips != seen.origin.skips):
            raise UserError(f"another trainer or a rollback wrote to {self.path} during startup. Try again.")

    def clear_unfinished(self) -> None:
        """Delete unfinished checkpoints. One that lacks nothing but its marker is moved to `damaged/`."""
        complete = set(map(str, self.saved_steps()))
        for folder in self._checkpoint_folders():
            if not is_remote(folder):
                if _TEMPORARY_SUFFIX in folder.name:
                    shutil.rmtree(folder)
            elif folder.name in complete:
                if modified_at(folder / _COMMIT_MARKER) is None:
                    write_file(folder / _COMMIT_MARKER, "")
            elif folder.name.isdecimal() and _has_commit_time(folder):
                logger.warning("%s has no %s, so it is moved to damaged/", folder, _COMMIT_MARKER)
                self.quarantine_after(-1, [int(folder.name)])
            elif folder.name.isdecimal():
                self.delete_checkpoint(int(folder.name))

    def _checkpoint_folders(self) -> list[Path]:
        return [self.checkpoints / name for name in list_folder(self.checkpoints)]


def _has_commit_time(checkpoint: Path) -> bool:
    """Return whether Orbax has recorded a commit, which it does after every host's write and just before the marker."""
    try:
        return bool(json.loads(read_file(checkpoint / _ORBAX_METADATA)).get("commit_timestamp_nsecs"))
    except (FileNotFoundError, ValueError):
        return False


def parse_checkpoint_path(path: Path) -> tuple[RunFolder, int] | None:
    """Return the run and the step, if the path is the folder of one checkpoint."""
    path = resolve_path(path)
    if path.name.isdecimal() and (path / "record").is_dir():
        return RunFolder(path.parent.parent), int(path.name)
    return None
