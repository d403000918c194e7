"""The metadata that identifies a run. The run folder holds a copy, and so does every checkpoint.

It is stored as JSON, with a hash of its own content and, in a checkpoint, the checksums of the arrays.
"""

import binascii
import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from blankverse.checkpoint.checksums import Checksums
from blankverse.checkpoint.corruption import CorruptCheckpointError, read_stored_json
from blankverse.configs.schema import Config
from blankverse.configs.validation import validate
from blankverse.data_pipeline.rows import RowShape
from blankverse.data_pipeline.sampling.mixture import BranchPoint, Cursors, ShapeEnd, Skip, cursor_key
from blankverse.data_pipeline.sampling.shuffle import RowOrder
from blankverse.data_pipeline.tokenizers.loader import tokenizer_from_json
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.storage.files import check_version

FORMAT_VERSION = 2
METADATA_IN_CHECKPOINT = "record/data.json"
# Every format has these keys. Any that is added later must be optional, so that its absence is not corruption.
REQUIRED_KEYS = ("config", "tokenizer", "sources", "origin", "counters", "source_sums", "base_model", "best")

SourceSums = dict[str, list[list[float]]]
"""For each loss term, each source's total and each source's count over the steps that are not yet logged."""


class BestStep(NamedTuple):
    """The validated step with the best value of `checkpoint.best` so far."""

    step: int
    value: float
    held_out: str
    """A hash of the validation data and of how much of it is read. Values on other data are not comparable."""

    def is_beaten_by(self, metric: str, value: float) -> bool:
        lower_is_better = metric.partition("/")[0].endswith(("loss", "error"))
        return value < self.value if lower_is_better else value > self.value


class Tuning(NamedTuple):
    """The values to which the `auto` settings of a phase were resolved."""

    key: str
    """A hash of the devices and the settings for which these values hold."""
    remat: str
    scan: bool
    loss_chunk: int
    attention: dict[str, str]
    """The kernel for each use of attention that has a fused one."""
    grouped_matmul: str | None = None
    """The kernel for the experts, if there are any."""


class DataPosition(NamedTuple):
    """The fields of a `BranchPoint` that advance as a run reads its sources."""

    rows: int
    cursors: Cursors
    shapes: Sequence[ShapeEnd]


class HealthRecord(NamedTuple):
    """The state of the health metrics and of the spike guard.

    Attributes:
        kept_seconds: The time that the updates so far took.
        unlogged_steps: The number of steps since the last log.
        clipped_steps: The number of those whose gradient was clipped.
        guard: The spike guard's history, if it is on.
    """

    kept_seconds: float = 0.0
    unlogged_steps: int = 0
    clipped_steps: int = 0
    guard: dict[str, Any] | None = None


@dataclass(frozen=True)
class RunMetadata:
    """Everything besides the arrays that is needed to resume a run or to use its model.

    Attributes:
        config: The resolved config.
        tokenizer: The tokenizer, with the objective's special tokens.
        sources: For each data source, the fingerprint of its tokens and how many of them are trained on.
        origin: The step and the data cursors at which the run began.
        counters: Running totals, such as tokens seen.
        source_sums: The sums of the loss terms that have not been logged yet.
        base_model: The model on the hub that the run descends from.
        best: The best step so far, if `checkpoint.best` is set.
        tuning: The resolved `auto` settings of each distinct step.
        position: In a checkpoint, the data cursors after its step. Format 1 has none, and they follow from `origin`.
        health: In a checkpoint, the state of the health metrics and of the spike guard.
    """

    config: Config
    tokenizer: Tokenizer
    sources: dict[str, str]
    origin: BranchPoint = field(default_factory=BranchPoint)
    counters: dict[str, int] = field(default_factory=dict)
    source_sums: SourceSums = field(default_factory=dict)
    base_model: str | None = None
    best: BestStep | None = None
    tuning: Sequence[Tuning] = ()
    position: DataPosition | None = None
    health: HealthRecord = field(default_factory=HealthRecord)

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "config": self.config.model_dump(mode="json"),
            "sources": self.sources,
            "origin": asdict(self.origin),
            "position": self.position and self.position._asdict() | {"shapes": _format_shapes(self.position.shapes)},
            "counters": dict(self.counters),
            "source_sums": self.source_sums,
            "base_model": self.base_model,
            "best": self.best and self.best._asdict(),
            "tuning": [tuning._asdict() for tuning in self.tuning],
            "health": self.health._asdict(),
            "tokenizer": self.tokenizer.to_json(),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any], path: Path) -> "RunMetadata":
        check_version(stored, FORMAT_VERSION, path)
        tokenizer = tokenizer_from_json(stored["tokenizer"])
        return cls(
            validate(Config, stored["config"]),
            tokenizer,
            stored["sources"],
            _parse_origin(stored),
            stored["counters"],
            stored["source_sums"],
            stored["base_model"],
            BestStep(**best) if (best := stored["best"]) else None,
            [Tuning(**tuning) for tuning in stored.get("tuning", ())],
            DataPosition(**_parse_cursors(position)) if (position := stored.get("position")) else None,
            HealthRecord(**stored.get("health", {})),
        )


def _parse_origin(stored: dict[str, Any]) -> BranchPoint:
    origin = stored["origin"]
    holdouts = {key: list(map(tuple, ranges)) for key, ranges in origin.get("holdouts", {}).items()}
    # Metadata from before held-out ranges were stored implies that the end of each source is held out.
    source_keys = map(cursor_key, [*origin["cursors"], *stored["sources"].values()])
    legacy_sources = tuple(origin.get("legacy_sources", dict.fromkeys(source_keys)))
    orders = {key: RowOrder(**order) for key, order in origin.get("orders", {}).items()}
    skips = {after: Skip(batches, tuple(phases)) for after, (batches, phases) in origin.get("skips", {}).items()}
    parsed = {"orders": orders, "holdouts": holdouts, "legacy_sources": legacy_sources, "skips": skips}
    return BranchPoint(**_parse_cursors(origin | parsed))


def _format_shapes(shapes: Sequence[ShapeEnd]) -> list[Any]:
    return [[asdict(shape), cursors] for shape, cursors in shapes]


def _parse_cursors(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no shapes, and the keys of its cursors may have a sentence count."""
    return stored | {
        "cursors": {cursor_key(key): rows for key, rows in stored["cursors"].items()},
        "shapes": [ShapeEnd(RowShape(**shape), cursors) for shape, cursors in stored.get("shapes", ())],
    }


def serialize_metadata(metadata: RunMetadata, checksums: dict[str, Checksums] | None = None) -> dict[str, Any]:
    """Return the JSON object to store, with its own hash."""
    content = json.loads(json.dumps(metadata.to_json() | {"checksums": checksums}))
    return content | {"sha256": _sha256(content)}


def read_metadata(path: Path) -> RunMetadata:
    """Read a run's metadata or a checkpoint's copy. Raise `CorruptCheckpointError` if it is missing or corrupt."""
    return _read(path)[0]


def read_checkpoint_metadata(checkpoint: Path) -> tuple[RunMetadata, dict[str, Checksums] | None]:
    """Return a checkpoint's metadata, and the checksums of each tree of arrays. Format 1 has none."""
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
