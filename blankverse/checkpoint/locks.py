"""Locks that allow one writer per run folder, and that never outlive their holder, even if it is killed."""

import contextlib
import fcntl
import itertools
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from blankverse.errors import RunError, UserError
from blankverse.storage.files import is_remote, modified_at, read_file

logger = logging.getLogger(__name__)

_RENEWAL_SECONDS = 10.0
_MISSED_RENEWALS = 3
_CHECK_RETRIES = 10


class LockHeldError(UserError):
    """Another process holds the lock."""


def hold_lock(path: Path, holder: str | None) -> contextlib.AbstractContextManager[None]:
    """Hold the lock and write `holder` into it. If `holder` is None, only check that the lock is free."""
    return _hold_lease(path, holder) if is_remote(path) else _hold_flock(path, holder)


def is_held(path: Path) -> bool:
    """Return whether a live process holds a lock. A lease counts until it has missed its renewals."""
    if is_remote(path):
        renewed_at = modified_at(path)
        return renewed_at is not None and time.time() - renewed_at < _RENEWAL_SECONDS * _MISSED_RENEWALS + 1
    if not path.is_file():
        return False
    try:
        with _hold_flock(path, None):
            return False
    except LockHeldError:
        return True


def is_lock(path: Path) -> bool:
    """Return whether a file is empty or names a holder, so that using it as a lock destroys nothing."""
    if not is_remote(path) and not path.is_file():
        return False
    try:
        return re.match(rb"$|process \d+ on ", read_file(path)) is not None
    except FileNotFoundError:
        return True


def _held_error(path: Path, content: bytes | None) -> LockHeldError:
    name = (content or b"").decode(errors="replace").partition("\n")[0] or "just starting"
    return LockHeldError(f"another trainer is writing {path.parent} ({name}). Stop it, or choose another run.dir.")


@contextlib.contextmanager
def _hold_flock(path: Path, holder: str | None) -> Iterator[None]:
    """Lock a local file. A check takes a shared, read-only lock, which `filelock` lacks, so checks never conflict."""
    is_check = holder is None and path.exists()
    try:
        descriptor = os.open(path, os.O_RDONLY if is_check else os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise UserError(f"cannot write to run.dir={path.parent}: {error.strerror}. Choose another.") from None
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(os.close, descriptor)
        try:
            _flock(descriptor, is_shared=is_check)
        except BlockingIOError:
            raise _held_error(path, os.read(descriptor, 256)) from None
        except OSError as error:
            raise UserError(
                f"cannot lock run.dir={path.parent}: {error.strerror}. Use a file system that supports flock."
            ) from None
        if holder is not None:
            os.ftruncate(descriptor, 0)
            os.write(descriptor, holder.encode())
            os.fsync(descriptor)
            cleanup.callback(os.ftruncate, descriptor, 0)
        yield


def _flock(descriptor: int, *, is_shared: bool) -> None:
    """Take a lock without waiting for a holder, but outlast a check, such as that of `blankverse status`."""
    for _ in range(0 if is_shared else _CHECK_RETRIES):
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.02)
    return fcntl.flock(descriptor, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


@contextlib.contextmanager
def _hold_lease(path: Path, holder: str | None) -> Iterator[None]:
    """Hold a lease on a file in a bucket, which has no locks.

    The holder keeps rewriting the file, so one that stays the same has been abandoned. Every write is conditional on
    the generation that was last read, so only one of several contenders can succeed.
    """
    if holder is None:
        yield
        return
    from blankverse.storage.folders import Folder  # tensorstore takes seconds to import.

    folder, name, mark = Folder(str(path.parent)), path.name, holder.encode()
    found = folder.read_versioned(name)
    if found.content is not None:
        logger.info("Waiting to see whether the trainer that last held %s is still alive", path.parent)
        for _ in range(10 * _MISSED_RENEWALS):
            time.sleep(_RENEWAL_SECONDS / 10)
            previous, found = found, folder.read_versioned(name)
            if found.content is None:
                break
            if found.content != previous.content:
                raise _held_error(path, found.content)
    # A write whose response was lost is retried, and then conflicts with itself.
    if not folder.write_if_unchanged(name, mark, found) and (winner := folder.read_versioned(name).content) != mark:
        raise _held_error(path, winner)
    released = threading.Event()

    def renew() -> None:
        for count in itertools.takewhile(lambda _: not released.wait(_RENEWAL_SECONDS), itertools.count()):
            with contextlib.suppress(RunError, UserError):  # The next renewal may succeed.
                current = folder.read_versioned(name)
                if current.content and not current.content.startswith(mark):
                    # This process was unreachable for so long that another took over. It must not even save.
                    print(f"error: {_held_error(path, current.content)}", file=sys.stderr, flush=True)
                    os._exit(2)
                folder.write_if_unchanged(name, f"{holder}\n{count}".encode(), current)
        with contextlib.suppress(RunError, UserError):  # A lease that cannot be released expires.
            current = folder.read_versioned(name)
            if current.content and current.content.startswith(mark):
                folder.write_if_unchanged(name, None, current)

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join(_RENEWAL_SECONDS * _MISSED_RENEWALS)
