"""Files and folders that appear whole or not at all, whenever the process is killed, and JSON in and out."""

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

from blankverse.errors import RunError, UserError, first_cause


def to_path(name: str | Path) -> Path:
    """A folder on a disk or at gs://. Other hosts write to a bucket too, so its listings are never cached."""
    if not str(name).startswith("gs://"):
        return Path(name).expanduser()
    from upath import UPath

    logging.getLogger("gcsfs").addFilter(_has_no_traceback)
    return cast(Path, UPath(str(name).rstrip("/"), use_listings_cache=False))


def _has_no_traceback(record: logging.LogRecord) -> bool:
    """Filter out the traceback that gcsfs logs before it raises an error, which is reported where it is caught."""
    return not record.exc_info


def is_remote(path: Path) -> bool:
    return str(path).startswith("gs://")


def resolve_path(path: Path) -> Path:
    return path if is_remote(path) else path.resolve()


def read_file(path: Path) -> bytes:
    with _reaching(path):
        return path.read_bytes()


def list_folder(folder: Path) -> list[str]:
    """Empty if there is no such folder. A bucket's `is_dir` would also say that when the network fails."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), _reaching(folder):
        paths = cast(Any, folder).fs.ls(str(folder), detail=False) if is_remote(folder) else folder.iterdir()
        return [Path(path).name for path in paths if not str(path).endswith(f"{folder.name}/")]
    return []


@contextlib.contextmanager
def _reaching(path: Path, verb: str = "read") -> Iterator[None]:
    """A bucket's failure may pass, so it is no mistake of the user's, after which a job would not be restarted."""
    try:
        yield
    except Exception as error:  # Its client has many types of error.
        if not is_remote(path) or isinstance(error, FileNotFoundError):
            raise
        raise RunError(
            f"cannot {verb} {path}: {first_cause(error)}. Check the network and your credentials."
        ) from error


def _sibling(path: Path, purpose: str) -> Path:
    return path.with_name(f".{path.name}.{purpose}-{uuid.uuid4().hex[:8]}")


def write_file(path: Path, content: bytes | str | IO[bytes]) -> None:
    content = content.encode() if isinstance(content, str) else content
    source = io.BytesIO(content) if isinstance(content, bytes) else content
    if is_remote(path):
        with _reaching(path, "write"):
            path.write_bytes(source.read())  # An object appears whole.
        return
    draft = _sibling(path, "partial")
    try:
        with draft.open("wb") as file:
            shutil.copyfileobj(source, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def make_folder(path: Path, setting: str) -> None:
    """Create a folder that the user named in `setting`. A bucket has none."""
    if is_remote(path):
        return
    # `Path` makes a relative path of a URL.
    if scheme := next((one.name for one in path.parents if re.fullmatch(r"\w+:", one.name) and not one.exists()), None):
        raise UserError(f"{setting} cannot be at {scheme}// here. Write to a disk, and copy the result.")
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot create {path}: {error.strerror}. Choose another {setting}.") from None


def check_unused(folder: Path, setting: str) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists. Delete it, or choose another {setting}.")


def check_writable(path: Path, setting: str, signature: str, inputs: Iterable[str] = ()) -> None:
    """Check an output file before the work that fills it.

    An existing file is replaced only if it is empty or an earlier output, which the pattern `signature` finds in its
    first bytes.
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
    """Refuse an output that one of the input files, folders or globs covers."""
    around = [resolve_path(path), *resolve_path(path).parents]
    for name in inputs:
        pattern = resolve_path(to_path(name))
        if any(one == pattern or one.match(str(pattern)) for one in around):
            raise UserError(f"{setting} {path} is among the inputs, {name}. Write it somewhere else.")


@contextlib.contextmanager
def staged_folder(path: Path, setting: str, *, replace: bool = False) -> Iterator[Path]:
    """Yield a draft folder that becomes `path` if the block succeeds; otherwise leave no trace."""
    new_parents = [parent for parent in path.parents if not parent.exists()]
    draft, old = _sibling(path, "partial"), _sibling(path, "old")
    _clear_abandoned(path)
    with _unwinding_on_sigterm():
        try:
            make_folder(draft, setting)
            with _held(draft):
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


def _clear_abandoned(path: Path) -> None:
    """Delete the drafts of `path` that a killed process left."""
    is_draft = re.compile(rf"\.{re.escape(path.name)}\.partial-[0-9a-f]{{8}}").fullmatch
    for name in filter(is_draft, list_folder(path.parent)):
        # An empty one may be so new that its writer does not hold it yet.
        with contextlib.suppress(OSError), _held(draft := path.with_name(name)) as is_held:
            if is_held and any(draft.iterdir()):
                shutil.rmtree(draft.rename(_sibling(path, "partial")))


@contextlib.contextmanager
def _held(folder: Path) -> Iterator[bool]:
    """Try to lock a folder until the block or the process ends, and yield whether that worked."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            is_held = False
        else:
            is_held = True
        yield is_held
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Raise `SystemExit` on a SIGTERM, which by default ends the process without any clean-up."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def read_json(path: Path) -> dict[str, Any]:
    """A user's file that must hold one JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Mend it, or fetch it again.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold one JSON object. Mend it, or fetch it again.")
    return content


def check_version(stored: Mapping[str, Any], newest: int, where: object) -> None:
    """Refuse what a later release wrote. A version that is missing or no number raises KeyError or TypeError."""
    if stored["format_version"] > newest:
        raise UserError(f"{where} was written by a newer blankverse. Upgrade to read it.")


def json_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def json_bytes(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()
