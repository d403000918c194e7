"""What identifies a run. The run folder holds a copy, and so does every checkpoint."""

from dataclasses import dataclass, field
from typing import Any

from blankverse.configs.loading import validate
from blankverse.configs.schema import Config
from blankverse.data_pipeline.tokenizers.reading import tokenizer_from_json
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.errors import UserError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Record:
    config: Config
    tokenizer: Tokenizer
    data_fingerprint: str
    counters: dict[str, int] = field(default_factory=dict)
    """Totals so far, such as tokens. The loader needs none of them: its place is the step."""
    base_model: str | None = None
    """The model on the hub that the run descends from."""

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "config": self.config.model_dump(mode="json"),
            "data_fingerprint": self.data_fingerprint,
            "counters": dict(self.counters),
            "base_model": self.base_model,
            "tokenizer": self.tokenizer.to_json(),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Record":
        if stored["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"this run has format {stored['format_version']}, and this blankverse reads up to "
                f"{FORMAT_VERSION}. Upgrade blankverse."
            )
        tokenizer = tokenizer_from_json(stored["tokenizer"])
        return cls(
            validate(Config, stored["config"]),
            tokenizer,
            stored["data_fingerprint"],
            stored["counters"],
            stored.get("base_model"),
        )
