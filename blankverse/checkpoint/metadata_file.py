"""A record as it is stored: with a hash of its own content and, in a checkpoint, the checksums of the arrays."""

import binascii
import hashlib
import json
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from blankverse.checkpoint.checksums import Checksums
from blankverse.checkpoint.corruption import CorruptCheckpointError, read_stored_json
from blankverse.checkpoint.metadata import FORMAT_VERSION, RunMetadata
from blankverse.storage.files import check_version

RECORD_IN_CHECKPOINT = "record/data.json"

# Every record has had these. A key that is added later must be optional, so its absence is not damage.
RECORD_KEYS = ("config", "tokenizer", "sources", "origin", "counters", "source_sums", "base_model", "best")


def stored_record(record: RunMetadata, checksums: dict[str, Checksums] | None = None) -> dict[str, Any]:
    content = json.loads(json.dumps(record.to_json() | {"checksums": checksums}))
    return content | {"sha256": _sha256(content)}


def read_record(path: Path) -> RunMetadata:
    """Read a run's record or a checkpoint's copy of it. Raise `CorruptCheckpointError` if the file is missing or corrupt."""
    return _read(path)[0]


def read_checkpoint_record(checkpoint: Path) -> tuple[RunMetadata, dict[str, Checksums] | None]:
    """Return a checkpoint's record, and the checksums of each tree of arrays. Format 1 has none."""
    return _read(checkpoint / RECORD_IN_CHECKPOINT)


def _read(path: Path) -> tuple[RunMetadata, dict[str, Checksums] | None]:
    name = f"{path.parent.name}/{path.name}"
    stored = read_stored_json(path, ["format_version"])
    if not isinstance(stored["format_version"], int):
        raise CorruptCheckpointError(f"{name} has no format_version")
    check_version(stored, FORMAT_VERSION, path)  # First, since a later format may have other keys.
    if missing := [key for key in RECORD_KEYS if key not in stored]:
        raise CorruptCheckpointError(f"{name} has no {missing[0]}")
    expected = stored.pop("sha256", None)
    if (expected is not None or stored["format_version"] != 1) and expected != _sha256(stored):
        raise CorruptCheckpointError(f"{name} does not match its checksum")
    try:
        return RunMetadata.from_json(stored, path), stored.get("checksums")
    except (binascii.Error, DecodeError):  # Only the SentencePiece model is stored as base64 and protobuf.
        raise CorruptCheckpointError(f"the tokenizer in {name} is corrupt") from None


def _sha256(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
