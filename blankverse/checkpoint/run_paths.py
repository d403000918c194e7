"""The paths at which checkpoints cannot be kept. They are refused before any work is done."""

import re
from pathlib import Path

from blankverse.errors import UserError
from blankverse.storage.files import is_remote, resolve_path

# tensorstore takes a backslash for a separator, reserves `.__lock`, and accepts only UTF-8.
_UNREADABLE = re.compile(r"\\|\.__lock(?=/|$)|[\ud800-\udfff]")
# Orbax finds each host's files with a glob that does not escape the path, and rewrites `gs:/` anywhere in it.
_UNWRITABLE = re.compile(r"\[[^/]+\]|gs:(?=/|$)")
# A bucket's client expands wildcards when it moves or deletes a folder, and Orbax parses the path as a URL.
_UNWRITABLE_IN_A_BUCKET = re.compile(r"[][*?#]")


def check_readable_path(path: Path) -> None:
    _refuse(_UNREADABLE, path, "Move the run to another path.")


def check_run_path(path: Path, setting: str) -> None:
    """Refuse a folder in which Orbax could not write a checkpoint, or restore one."""
    for pattern in (_UNREADABLE, _UNWRITABLE_IN_A_BUCKET if is_remote(path) else _UNWRITABLE):
        _refuse(pattern, path, f"Use another path for {setting}; a run folder can be moved.")


def _refuse(pattern: re.Pattern[str], path: Path, hint: str) -> None:
    if found := pattern.search(str(resolve_path(path))):
        shown = str(resolve_path(path)).encode(errors="backslashreplace").decode()
        cause = "bytes that are not UTF-8" if "\ud800" <= found[0] <= "\udfff" else found[0]
        raise UserError(f"checkpoints cannot be kept at {shown}, since the path contains {cause}. {hint}")
