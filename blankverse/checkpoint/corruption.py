"""Distinguishing a corrupt checkpoint from a read that failed for another reason.

A corrupt checkpoint is moved aside, and a run that has no other cannot continue. That diagnosis therefore needs
evidence that stored data is missing or corrupt. The type of an exception is not evidence: Orbax raises the same ones
for a truncated file, a wrong argument and a device that is out of memory.
"""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from blankverse.errors import RunError, UserError, first_cause
from blankverse.storage.files import list_folder, read_file
from blankverse.storage.io_errors import is_transient

# tensorstore's statuses for a failed checksum, a missing file and a short file, when it names what it was reading.
_BAD_DATA = re.compile(r'(DATA_LOSS|NOT_FOUND|OUT_OF_RANGE): .*(OCDBT database|local file "|gs://|s3://)', re.DOTALL)


class CorruptCheckpointError(Exception):
    """Part of a checkpoint is missing or corrupt."""


def read_stored_json(path: Path, keys: Iterable[str]) -> dict[str, Any]:
    """Read a JSON object that was written with `keys`. Raise `CorruptCheckpointError` if it is anything else."""
    name = f"{path.parent.name}/{path.name}"
    try:
        content = read_file(path)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise CorruptCheckpointError(f"{name} is missing") from None
    try:
        stored = json.loads(content)
    except ValueError:
        raise CorruptCheckpointError(f"{name} is not valid JSON") from None
    for key in keys:
        if not isinstance(stored, dict) or key not in stored:
            raise CorruptCheckpointError(f"{name} has no {key}")
    return stored


@contextlib.contextmanager
def diagnose_read_errors(checkpoint: Path, trees: Iterable[str] = ()) -> Iterator[None]:
    """Turn a failed read into `CorruptCheckpointError` if there is evidence of corruption, or else into `RunError`.

    `trees` names the trees of arrays that Orbax is to load, whose metadata files are inspected after a failure.
    """
    try:
        yield
    except (UserError, RunError):
        raise
    except Exception as error:
        if checkpoint.name not in list_folder(checkpoint.parent):  # As when a network disk has been unmounted.
            raise RunError(f"could not read a checkpoint, since {checkpoint} is no longer there. Try again.") from error
        if isinstance(error, CorruptCheckpointError):
            raise
        if _reports_bad_data(error):
            raise CorruptCheckpointError(first_cause(error)) from None
        for tree in trees:
            _check_metadata(checkpoint / tree)
        raise RunError(
            f"could not read a checkpoint, {checkpoint}: {first_cause(error)}. "
            "It does not appear to be corrupt, so it is kept. Fix the cause, or try again."
        ) from error


def _reports_bad_data(error: BaseException) -> bool:
    while error.__cause__ is not None:
        error = error.__cause__
    return type(error) is ValueError and bool(_BAD_DATA.match(str(error))) and not is_transient(error)


def _check_metadata(tree: Path) -> None:
    read_stored_json(tree / "_METADATA", ["tree_metadata"])
    for name in list_folder(tree / "array_metadatas"):
        if re.fullmatch(r"process_\d+", name):
            read_stored_json(tree / "array_metadatas" / name, ["array_metadatas"])
