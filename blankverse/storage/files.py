"""Whole files on a disk or in a bucket: atomic writes of files and folders, checks of output paths, and JSON."""

import contextlib
import fcntl
import hashlib
import io
import json
import logging
import os
import re
import shutil
import signal
import sys
import threading
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, cast

from blankverse.errors import UserError
from blankverse.storage.io_errors import wrap_io_errors

UNSUPPORTED_BY_TENSORSTORE = re.compile(r"\\|\.__lock(?=/|$)|[\ud800-\udfff]")
"""tensorstore treats a backslash in a path as a separator, reserves the suffix `.__lock`, and accepts only UTF-8."""


def to_path(name: str | Path) -> Path:
    """Return a local, gs:// or s3:// path. A bucket's listings are never cached, since other hosts write there too."""
    if not is_remote(name):
        return Path(name).expanduser()
    from upath import UPath

    logging.getLogger("gcsfs").addFilter(_has_no_traceback)
    return cast(Path, UPath(str(name).rstrip("/"), use_listings_cache=False))


def _has_no_traceback(record: logging.LogRecord) -> bool:
    """Filter out the traceback that gcsfs logs before it raises an error, which is reported where it is caught."""
    return not record.exc_info


def is_remote(path: str | Path) -> bool:
    return str(path).startswith(("gs://", "s3://"))


def resolve_path(path: Path) -> Path:
    return path if is_remote(path) else path.resolve()


def read_file(path: Path) -> bytes:
    with _wrap_bucket_errors("read", path):
        return path.read_bytes()


def read_tail(path: Path, size: int) -> bytes:
    """Read at most the last `size` bytes of a file."""
    with _wrap_bucket_errors("read", path), path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - size))
        return file.read()


def list_folder(folder: Path) -> list[str]:
    """Return the names in a folder, or an empty list if the folder does not exist."""
    # A bucket's `is_dir` cannot be used, since it also returns False when the network fails.
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), _wrap_bucket_errors("read", folder):
        paths = _list_bucket(folder) if is_remote(folder) else folder.iterdir()
        return [Path(path).name for path in paths if not str(path).endswith(f"{folder.name}/")]
    return []


def _list_bucket(folder: Path) -> list[str]:
    try:
        return cast(Any, folder).fs.ls(str(folder), detail=False)
    except FileNotFoundError as error:
        if "bucket does not exist" in str(error):
            raise UserError(f"the bucket of {folder} does not exist. Create it, or check its name.") from None
        raise


def modified_at(path: Path) -> float | None:
    """Return the Unix time at which a file was last written, by its server's clock, or None if it is missing."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), _wrap_bucket_errors("read", path):
        return cast(Any, path).fs.modified(str(path)).timestamp() if is_remote(path) else path.stat().st_mtime
    return None


def _wrap_bucket_errors(verb: str, path: Path) -> contextlib.AbstractContextManager[None]:
    """Treat any failure of a run's bucket as transient. Callers handle missing files and local errors themselves."""
    if not is_remote(path):
        return contextlib.nullcontext()
    return wrap_io_errors(verb, path, always_transient=True, propagate=(FileNotFoundError,))


def _temporary_sibling(path: Path, purpose: str) -> Path:
    return path.with_name(f".{path.name}.{purpose}-{uuid.uuid4().hex[:8]}")


def write_file(path: Path, content: bytes | str | IO[bytes]) -> None:
    """Write a file atomically, so that a killed process leaves either the old content or the new."""
    content = content.encode() if isinstance(content, str) else content
    source = io.BytesIO(content) if isinstance(content, bytes) else content
    if is_remote(path):
        with _wrap_bucket_errors("write", path):
            path.write_bytes(source.read())  # Uploads are atomic.
        return
    draft = _temporary_sibling(path, "partial")
    try:
        with draft.open("wb") as file:
            shutil.copyfileobj(source, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def make_folder(path: Path, setting: str) -> None:
    """Create a folder that the user named in `setting`. A bucket has no folders to create."""
    if is_remote(path):
        return
    # `Path` turns a URL into a relative path whose first component is the scheme.
    for parent in path.parents:
        if re.fullmatch(r"\w+:", parent.name) and not parent.exists():
            raise UserError(f"{setting} cannot be at {parent.name}// here. Write to a disk, and copy the result.")
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot create {path}: {error.strerror}. Choose another {setting}.") from None


def check_unused(folder: Path, setting: str) -> None:
    """Raise `UserError` unless the folder is missing or empty."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists. Delete it, or choose another {setting}.")


def check_writable(path: Path, setting: str, signature: str, inputs: Iterable[str] = ()) -> None:
    """Check that an output file can be written, before starting the work that produces it.

    An existing file may be replaced only if it is empty or an earlier output, which is a file whose first bytes match
    the regular expression `signature`.
    """
    check_outside(path, setting, inputs)
    if path.is_dir():
        raise UserError(f"{setting} {path} is a folder. Name a file.")
    if path.exists() and not (path.is_file() and _is_output(path, signature)):
        raise UserError(f"{setting} {path} exists, and blankverse did not write it. Delete it, or name another file.")
    make_folder(path.parent, setting)


def _is_output(path: Path, signature: str) -> bool:
    with path.open("rb") as file:
        head = file.read(2**20)
    return not head or re.match(signature.encode(), head, re.DOTALL) is not None


def check_outside(path: Path, setting: str, inputs: Iterable[str]) -> None:
    """Raise `UserError` if one of the input files, folders or globs includes the output `path`."""
    enclosing = [resolve_path(path), *resolve_path(path).parents]
    for name in inputs:
        pattern = resolve_path(to_path(name))
        if any(candidate == pattern or candidate.match(str(pattern)) for candidate in enclosing):
            raise UserError(f"{setting} {path} is among the inputs, {name}. Write it somewhere else.")


@contextlib.contextmanager
def staged_folder(path: Path, setting: str, *, replace: bool = False) -> Iterator[Path]:
    """Yield a draft folder that is renamed to `path` if the block succeeds, and is deleted otherwise."""
    new_parents = [parent for parent in path.parents if not parent.exists()]
    draft, old = _temporary_sibling(path, "partial"), _temporary_sibling(path, "old")
    _delete_abandoned_drafts(path)
    with _unwind_on_sigterm():
        try:
            make_folder(draft, setting)
            with _try_lock_folder(draft):
                yield draft
                if replace and path.exists():
                    path.rename(old)
                draft.rename(path)
        except BaseException:
            if old.exists() and not path.exists():
                old.rename(path)
            shutil.rmtree(draft, ignore_errors=True)
            for parent in new_parents:
                with contextlib.suppress(OSError):
                    parent.rmdir()
            raise
        finally:
            if path.exists():
                shutil.rmtree(old, ignore_errors=True)


def _delete_abandoned_drafts(path: Path) -> None:
    """Delete the drafts of `path` that a killed process left behind."""
    is_draft = re.compile(rf"\.{re.escape(path.name)}\.partial-[0-9a-f]{{8}}").fullmatch
    for name in filter(is_draft, list_folder(path.parent)):
        # An empty draft may be so new that its writer has not locked it yet.
        with contextlib.suppress(OSError), _try_lock_folder(draft := path.with_name(name)) as is_locked:
            if is_locked and any(draft.iterdir()):
                shutil.rmtree(draft.rename(_temporary_sibling(path, "partial")))


@contextlib.contextmanager
def _try_lock_folder(folder: Path) -> Iterator[bool]:
    """Try to lock a folder until the block or the process ends, and yield whether the lock was acquired."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        is_locked = False
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_locked = True
        yield is_locked
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _unwind_on_sigterm() -> Iterator[None]:
    """Raise `SystemExit` on a SIGTERM, which would otherwise end the process without any cleanup."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def read_json(path: Path) -> dict[str, Any]:
    """Read a user's file that must hold one JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Fix it, or download it again.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold one JSON object. Fix it, or download it again.")
    return content


def check_version(stored: Mapping[str, Any], max_version: int, location: object) -> None:
    """Reject data from a later release. A missing or non-numeric version raises `KeyError` or `TypeError`."""
    if stored["format_version"] > max_version:
        raise UserError(f"{location} was written by a newer blankverse. Upgrade to read it.")


def json_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def json_bytes(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()
