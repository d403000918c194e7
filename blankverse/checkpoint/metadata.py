"""What identifies a run. The run folder holds a copy, and so does every checkpoint."""

import binascii
import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from blankverse.checkpoint.checksums import Checksums
from blankverse.checkpoint.corruption import CorruptCheckpointError, read_stored_json
from blankverse.configs.schema import Config
from blankverse.configs.validation import validate
from blankverse.data_pipeline.sampling.mixture import BranchPoint
from blankverse.data_pipeline.sampling.shuffle import RowOrder
from blankverse.data_pipeline.tokenizers.loader import tokenizer_from_json
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.storage.files import check_version

FORMAT_VERSION = 2

SourceSums = dict[str, list[list[float]]]
"""For each term, each source's total and each source's count over the steps that are not yet logged."""


class BestStep(NamedTuple):
    """The validation so far with the best value of `checkpoint.best`."""

    step: int
    value: float
    held_out: str
    """A hash of the data and of how much of it is read. Values on other data cannot be held against it."""

    def is_beaten_by(self, figure: str, value: float) -> bool:
        is_cost = figure.partition("/")[0].endswith(("loss", "error"))
        return value < self.value if is_cost else value > self.value


class Tuning(NamedTuple):
    """What the run's `auto` settings were resolved to."""

    key: str
    """A hash of the devices and the settings for which these values hold."""
    remat: str
    scan: bool
    loss_chunk: int
    attention: dict[str, str]
    """The kernel for each use of attention that has a fused one."""


@dataclass(frozen=True)
class RunMetadata:
    config: Config
    tokenizer: Tokenizer
    sources: dict[str, str]
    """For each source's name, the fingerprint of its tokens and how many of them are trained on."""
    origin: BranchPoint = field(default_factory=BranchPoint)
    counters: dict[str, int] = field(default_factory=dict)
    """Totals so far, such as tokens. The loader needs none of them: its place follows from the origin and the step."""
    source_sums: SourceSums = field(default_factory=dict)
    base_model: str | None = None
    """The model on the hub that the run descends from."""
    best: BestStep | None = None
    tuning: Tuning | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "config": self.config.model_dump(mode="json"),
            "sources": self.sources,
            "origin": asdict(self.origin),
            "counters": dict(self.counters),
            "source_sums": self.source_sums,
            "base_model": self.base_model,
            "best": self.best and self.best._asdict(),
            "tuning": self.tuning and self.tuning._asdict(),
            "tokenizer": self.tokenizer.to_json(),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any], where: Path) -> "RunMetadata":
        check_version(stored, FORMAT_VERSION, where)
        tokenizer = tokenizer_from_json(stored["tokenizer"])
        return cls(
            validate(Config, stored["config"]),
            tokenizer,
            stored["sources"],
            _origin_of(stored),
            stored["counters"],
            stored["source_sums"],
            stored["base_model"],
            BestStep(**best) if (best := stored["best"]) else None,
            Tuning(**tuning) if (tuning := stored.get("tuning")) else None,
        )


def _origin_of(stored: dict[str, Any]) -> BranchPoint:
    origin = stored["origin"]
    if stored["format_version"] == 1:
        # Version 1 had only the full shuffle. A source that a branch dropped has a cursor in that order too.
        orders = dict.fromkeys([*origin["cursors"], *stored["sources"].values()], RowOrder())
    else:
        orders = {key: RowOrder(**order) for key, order in origin["orders"].items()}
    holdouts = {key: list(map(tuple, ranges)) for key, ranges in origin.get("holdouts", {}).items()}
    # A record with no ranges holds out the end of each source.
    began = [":".join(key.split(":")[:2]) for key in [*origin["cursors"], *stored["sources"].values()]]
    legacy_sources = tuple(origin.get("legacy_sources", dict.fromkeys(began)))
    return BranchPoint(**origin | {"orders": orders, "holdouts": holdouts, "legacy_sources": legacy_sources})


METADATA_IN_CHECKPOINT = "record/data.json"

# Every record has had these. A key that is added later must be optional, so its absence is not damage.
REQUIRED_KEYS = ("config", "tokenizer", "sources", "origin", "counters", "source_sums", "base_model", "best")


def serialize_metadata(record: RunMetadata, checksums: dict[str, Checksums] | None = None) -> dict[str, Any]:
    content = json.loads(json.dumps(record.to_json() | {"checksums": checksums}))
    return content | {"sha256": _sha256(content)}


def read_metadata(path: Path) -> RunMetadata:
    """Read a run's record or a checkpoint's copy of it. Raise `CorruptCheckpointError` if the file is missing or corrupt."""
    return _read(path)[0]


def read_checkpoint_metadata(checkpoint: Path) -> tuple[RunMetadata, dict[str, Checksums] | None]:
    """Return a checkpoint's record, and the checksums of each tree of arrays. Format 1 has none."""
    return _read(checkpoint / METADATA_IN_CHECKPOINT)


def _read(path: Path) -> tuple[RunMetadata, dict[str, Checksums] | None]:
    name = f"{path.parent.name}/{path.name}"
    stored = read_stored_json(path, ["format_version"])
    if not isinstance(stored["format_version"], int):
        raise CorruptCheckpointError(f"{name} has no format_version")
    check_version(stored, FORMAT_VERSION, path)  # First, since a later format may have other keys.
    if missing := [key for key in REQUIRED_KEYS if key not in stored]:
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
