"""How long rows must be, for any of some kinds of noise to fit in one shape."""

import functools
import math
from dataclasses import dataclass

from blankverse.data_pipeline.rows import RowShape
from blankverse.errors import UserError
from blankverse.objectives.seq2seq.span.noise import Noise

# What a document adds to each side beyond its share: EOS, and half a token for rounding.
_OVERHEAD = 1.5


@dataclass(frozen=True)
class Sizes:
    noises: tuple[Noise, ...]
    seq_len: int
    extra_input: int
    extra_target: int
    """The most tokens that a text's side has beyond T5's."""
    is_joined: bool
    """Both sides share one row."""

    @functools.cached_property
    def raw_length(self) -> int:
        if not self.is_joined:
            return min(noise.raw_length(self.seq_len - self.extra_input) for noise in self.noises)
        return next((raw for raw in range(self.seq_len, 2, -1) if self._joined_length(raw) <= self.seq_len), 2)

    @functools.cached_property
    def target_length(self) -> int:
        return max(noise.lengths(self.raw_length)[1] for noise in self.noises) + self.extra_target

    @property
    def row_shape(self) -> RowShape:
        """A gap costs what a document adds to the side on which that is dearest."""
        rates = [max(side) for side in zip(*(noise.rates for noise in self.noises), strict=True)]
        overheads = [_OVERHEAD + self.extra_input, _OVERHEAD + self.extra_target]
        gap = sum(overheads) if self.is_joined else max(one / rate for one, rate in zip(overheads, rates, strict=True))
        return RowShape(self.raw_length, math.ceil(gap))

    def check(self, sentinels: int) -> None:
        shortest = self._joined_length(2) if self.is_joined else 3 + self.extra_input
        if self.seq_len < shortest:
            raise UserError(f"data.seq_len={self.seq_len} has no room for a span. Set at least {shortest}.")
        for noise in self.noises:
            if any(spans > raw - count for raw, (count, spans) in enumerate(noise.tables(self.raw_length).T)):
                raise UserError(
                    f"the objective's density={noise.density} with mean_span={noise.mean_span} "
                    "leaves too few tokens to keep the spans apart. Lower the first or raise the second."
                )
        spans = max(noise.counts(self.raw_length)[1] for noise in self.noises) + self.extra_target
        if spans > sentinels:
            raise UserError(
                f"a row of data.seq_len={self.seq_len} has up to {spans} spans, but there are {sentinels} "
                f"sentinels. Set objective.sentinels={spans}, or raise the objective's mean_span."
            )

    def _joined_length(self, raw: int) -> int:
        spans = max(noise.counts(raw)[1] for noise in self.noises)
        return raw + 2 * (spans + 1) + self.extra_input + self.extra_target
