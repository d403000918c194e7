"""The options and the results of `generate`. This module imports no JAX."""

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
    """The validated options of `blankverse.generate`, which documents them."""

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
    def _wrap_single_stop(cls, stop: Any) -> Any:
        return (stop,) if isinstance(stop, str) else stop

    def refuse(self, *names: str, since: str) -> None:
        """Raise `UserError` if any of the named options is set, giving `since` as the reason."""
        refuse_flags(since, **{name: getattr(self, name) for name in names})


@dataclass(frozen=True)
class Generation:
    """The result of `blankverse.generate` for one prompt.

    Attributes:
        text: The generated text, without the prompt or the end token. If the prompt had masks or sentinels, this is the
            prompt with them filled.
        token_ids: The new tokens, including the one that ended generation.
        finish: Why generation ended: "end" (an end token), "stop" (a stop string), "length" (`max_new_tokens`),
            "context" (the model's context is full) or "filled" (no mask is left).
        passes: The number of forward passes through the model.
        fills: The text that replaced each run of masks or each sentinel, or None if nothing was filled.
        drafted: The number of tokens that speculative decoding drafted.
        accepted: The number of those that were accepted.
    """

    text: str
    token_ids: list[int]
    finish: FinishReason
    passes: int
    fills: list[str] | None = None
    drafted: int = 0
    accepted: int = 0

    @property
    def tokens_per_pass(self) -> float:
        """The mean number of new tokens per forward pass."""
        return len(self.token_ids) / self.passes

    @property
    def acceptance(self) -> float | None:
        """The fraction of drafted tokens that was accepted, or None if there were none."""
        return self.accepted / self.drafted if self.drafted else None


class GenerationProgress(NamedTuple):
    """What `on_progress` receives after each forward pass.

    Attributes:
        row: The index of the prompt in the batch.
        text: The whole text so far.
        is_draft: Whether any of the text may still change. Otherwise it only grows.
    """

    row: int
    text: str
    is_draft: bool


OnProgress = Callable[[GenerationProgress], None]
