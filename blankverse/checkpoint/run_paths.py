"""Checks that reject, before any work is done, the paths at which checkpoints cannot be stored."""

import re
from pathlib import Path

from blankverse.errors import UserError
from blankverse.storage.files import UNSUPPORTED_BY_TENSORSTORE, is_remote, resolve_path

# Orbax finds each host's files with a glob that does not escape the path, and rewrites `gs:/` anywhere in it.
_UNWRITABLE = re.compile(r"\[[^/]+\]|gs:(?=/|$)")
# A bucket's client expands wildcards when it moves or deletes a folder, and Orbax parses the path as a URL.
_UNWRITABLE_IN_A_BUCKET = re.compile(r"[][*?#]")


def check_readable_path(path: Path) -> None:
    """Raise `UserError` if tensorstore could not read a checkpoint at this path."""
    _reject_match(UNSUPPORTED_BY_TENSORSTORE, path, "Move the run to another path.")


def check_run_path(path: Path, setting: str) -> None:
    """Raise `UserError` if Orbax could not write or restore a checkpoint in this folder."""
    for pattern in (UNSUPPORTED_BY_TENSORSTORE, _UNWRITABLE_IN_A_BUCKET if is_remote(path) else _UNWRITABLE):
        _reject_match(pattern, path, f"Use another path for {setting}; a run folder can be moved.")


def _reject_match(pattern: re.Pattern[str], path: Path, hint: str) -> None:
    if found := pattern.search(str(resolve_path(path))):
        shown = str(resolve_path(path)).encode(errors="backslashreplace").decode()
        cause = "bytes that are not UTF-8" if "\ud800" <= found[0] <= "\udfff" else found[0]
        raise UserError(f"checkpoints cannot be kept at {shown}, because the path contains {cause}. {hint}")
