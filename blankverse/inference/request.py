"""What `generate` is asked, and what it answers. It imports no JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import pydantic

from blankverse.configs.settings import Count, CountOrZero, NonNegative, Settings
from blankverse.errors import refuse_flags

Sampler = Literal["ancestral", "confidence", "random"]
Precision = Literal["auto", "float32", "bfloat16"]
FinishReason = Literal["end", "stop", "length", "context", "filled"]


class Request(Settings):
    max_new_tokens: Count | None = None
    temperature: NonNegative | None = None
    top_k: Annotated[Count, pydantic.Field(lt=2**31)] | None = None
    top_p: Annotated[float, pydantic.Field(gt=0, le=1)] | None = None
    seed: Annotated[CountOrZero, pydantic.Field(lt=2**32)] = 0
    stop: tuple[Annotated[str, pydantic.Field(min_length=1)], ...] = ()
    speculative: bool = False
    sampler: Sampler | None = None
    steps: Annotated[Count, pydantic.Field(le=100_000)] | None = None
    block_length: Count | None = None
    dtype: Precision = "auto"

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return (stop,) if isinstance(stop, str) else stop

    def refuse(self, *names: str, since: str) -> None:
        refuse_flags(since, **{name: getattr(self, name) for name in names})


@dataclass(frozen=True)
class Generation:
    text: str
    """What was generated; or the prompt with its blanks filled, if it had any."""
    token_ids: list[int]
    """The new tokens, with the one that ended them."""
    finish: FinishReason
    """An end token, a stop string, `max_new_tokens`, the model's context, or no blank left."""
    passes: int
    """Through the model."""
    fills: list[str] | None = None
    """What went into each mask or sentinel of the prompt."""
    drafted: int = 0
    accepted: int = 0

    @property
    def tokens_per_pass(self) -> float:
        return len(self.token_ids) / self.passes

    @property
    def acceptance(self) -> float | None:
        """The share of the drafted tokens that was kept."""
        return self.accepted / self.drafted if self.drafted else None


class GenerationProgress(NamedTuple):
    row: int
    """Which prompt it is of."""
    text: str
    """All of it so far."""
    is_draft: bool
    """Any of it may still change. Otherwise it only grows."""


OnProgress = Callable[[GenerationProgress], None]
