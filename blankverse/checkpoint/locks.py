"""One writer for each run folder. A lock must not outlive its holder, however that ends."""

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

from blankverse.errors import UserError
from blankverse.storage.files import is_remote, read_file, write_file

logger = logging.getLogger(__name__)

_RENEWAL_SECONDS = 10.0
_MISSED_RENEWALS = 3


class LockHeldError(UserError):
    """Another process holds the lock."""


def hold_lock(path: Path, holder: str | None) -> contextlib.AbstractContextManager[None]:
    """Hold the lock and write `holder` in it. With None, only see that it is free."""
    return _leased(path, holder) if is_remote(path) else _flocked(path, holder)


def is_lock(path: Path) -> bool:
    """Whether a file is empty or names a holder, so that taking it as a lock loses nothing."""
    return (is_remote(path) or path.is_file()) and re.match(r"$|process \d+ on ", _content(path) or "") is not None


def _taken(path: Path, holder: str) -> LockHeldError:
    name = holder.partition("\n")[0] or "just starting"
    return LockHeldError(f"another trainer is writing {path.parent} ({name}). Stop it, or choose another run.dir.")


@contextlib.contextmanager
def _flocked(path: Path, holder: str | None) -> Iterator[None]:
    is_a_look = holder is None and path.exists()  # Which needs no leave to write.
    try:
        descriptor = os.open(path, os.O_RDONLY if is_a_look else os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise UserError(f"cannot write to run.dir={path.parent}: {error.strerror}. Choose another.") from None
    try:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if is_a_look else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _taken(path, os.read(descriptor, 256).decode(errors="replace")) from None
        except OSError as error:
            raise UserError(
                f"cannot lock run.dir={path.parent}: {error.strerror}. Use a file system that has flock."
            ) from None
        if holder is None:
            yield
            return
        os.ftruncate(descriptor, 0)
        os.write(descriptor, holder.encode())
        os.fsync(descriptor)
        try:
            yield
        finally:
            os.ftruncate(descriptor, 0)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _leased(path: Path, holder: str | None) -> Iterator[None]:
    """A bucket has no locks. The holder keeps changing the file, so one that stays the same has been abandoned."""
    if holder is None:
        yield
        return
    if (found := _content(path)) is not None:
        logger.info("Waiting to see whether the trainer that last held %s is still alive", path.parent)
        for _ in range(10 * _MISSED_RENEWALS):
            time.sleep(_RENEWAL_SECONDS / 10)
            if (now := _content(path)) is None:
                break
            if now != found:
                raise _taken(path, now)
    write_file(path, holder)
    time.sleep(_RENEWAL_SECONDS / 5)  # Of two that write at once, the later stays.
    if (now := _content(path)) != holder:
        raise _taken(path, now or "")
    released = threading.Event()

    def renew() -> None:
        for count in itertools.takewhile(lambda _: not released.wait(_RENEWAL_SECONDS), itertools.count()):
            with contextlib.suppress(Exception):  # The client has many types of error, and the next try may work.
                if (now := _content(path)) and not now.startswith(holder):
                    # This process was out of touch for so long that another took over. It must not even save.
                    print(f"error: {_taken(path, now)}", file=sys.stderr, flush=True)
                    os._exit(2)
                path.write_text(f"{holder}\n{count}")
        with contextlib.suppress(Exception):  # A lease that cannot be given up lapses.
            if (_content(path) or "").startswith(holder):
                path.unlink(missing_ok=True)

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join(_RENEWAL_SECONDS * _MISSED_RENEWALS)


def _content(path: Path) -> str | None:
    try:
        return read_file(path).decode(errors="replace")
    except FileNotFoundError:
        return None
