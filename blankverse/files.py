"""Files and folders that appear whole or not at all, whenever the process is killed, and JSON in and out."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from blankverse.errors import UserError


def _sibling(path: Path, purpose: str) -> Path:
    return path.with_name(f".{path.name}.{purpose}-{uuid.uuid4().hex[:8]}")


def write_file(path: Path, content: bytes | str) -> None:
    draft = _sibling(path, "partial")
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def make_folder(path: Path, setting: str) -> None:
    """Create a folder that the user named in `setting`."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot create {path}: {error.strerror}. Choose another {setting}.") from None


@contextlib.contextmanager
def staged_folder(path: Path, setting: str, *, replace: bool = False) -> Iterator[Path]:
    """Yield a draft folder that becomes `path` if the block succeeds; otherwise leave no trace."""
    new_parents = [parent for parent in path.parents if not parent.exists()]
    draft, old = _sibling(path, "partial"), _sibling(path, "old")
    make_folder(draft, setting)
    try:
        yield draft
        if replace and path.exists():
            path.rename(old)
        draft.rename(path)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        for parent in new_parents:
            with contextlib.suppress(OSError):
                parent.rmdir()
        raise
    shutil.rmtree(old, ignore_errors=True)


def read_json(path: Path) -> dict[str, Any]:
    """A user's file that must hold one JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Mend it, or fetch it again.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold one JSON object.")
    return content


def json_bytes(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()
