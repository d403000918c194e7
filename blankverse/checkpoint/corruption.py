"""Telling a damaged checkpoint from a read that failed for another reason.

A damaged checkpoint is moved aside, and a run that has no other ends for good. So the verdict needs positive evidence
that stored data is missing or corrupt. The type of an exception is not evidence: Orbax raises the same ones for a
truncated file, a wrong argument and a device that is out of memory.
"""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from blankverse.errors import RunError, UserError, first_cause
from blankverse.storage.files import list_folder, read_file

# tensorstore's statuses for a failed checksum, a missing file and a short file, when it names what it was reading.
_BAD_DATA = re.compile(r'(DATA_LOSS|NOT_FOUND|OUT_OF_RANGE): .*(OCDBT database|local file "|gs://)', re.DOTALL)
# A failed connection can get those statuses too, as can errno values other than ENOENT, ENOTDIR and EISDIR.
_BAD_TRANSPORT = re.compile(r"os_error_code='(?!2'|20'|21')|CURL error")


class CorruptCheckpointError(Exception):
    """Part of a checkpoint is missing or corrupt."""


def read_stored_json(path: Path, keys: Iterable[str]) -> dict[str, Any]:
    """Read a JSON object that was written with `keys`. Raise `CorruptCheckpointError` if the file is anything else."""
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
def diagnosing(checkpoint: Path, trees: Iterable[str] = ()) -> Iterator[None]:
    """Turn a failed read of a checkpoint into `CorruptCheckpointError` if there is evidence for that, or else into `RunError`.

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
            "Nothing shows that it is damaged, so it is kept. Fix the cause, or try again."
        ) from error


def _reports_bad_data(error: BaseException) -> bool:
    while error.__cause__ is not None:
        error = error.__cause__
    return type(error) is ValueError and bool(_BAD_DATA.match(str(error))) and not _BAD_TRANSPORT.search(str(error))


def _check_metadata(tree: Path) -> None:
    read_stored_json(tree / "_METADATA", ["tree_metadata"])
    for name in list_folder(tree / "array_metadatas"):
        if re.fullmatch(r"process_\d+", name):
            read_stored_json(tree / "array_metadatas" / name, ["array_metadatas"])
