"""What identifies a run. The run folder holds a copy, and so does every checkpoint."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from blankverse.configs.schema import Config
from blankverse.configs.validation import validate
from blankverse.data_pipeline.mixture import BranchPoint
from blankverse.data_pipeline.order import Order
from blankverse.data_pipeline.tokenizers.reading import tokenizer_from_json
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
        orders = dict.fromkeys([*origin["cursors"], *stored["sources"].values()], Order())
    else:
        orders = {key: Order(**order) for key, order in origin["orders"].items()}
    holdouts = {key: list(map(tuple, ranges)) for key, ranges in origin.get("holdouts", {}).items()}
    # A record with no ranges holds out the end of each source.
    began = [":".join(key.split(":")[:2]) for key in [*origin["cursors"], *stored["sources"].values()]]
    legacy_sources = tuple(origin.get("legacy_sources", dict.fromkeys(began)))
    return BranchPoint(**origin | {"orders": orders, "holdouts": holdouts, "legacy_sources": legacy_sources})
