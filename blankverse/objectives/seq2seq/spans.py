"""The arithmetic of T5's span corruption: how many spans a text has, where they lie, and how long rows must be."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from blankverse.data_pipeline.rows import RowShape
from blankverse.errors import UserError
from blankverse.objectives.packing import fill_runs, offsets_within, ranges

PerText = Int[np.ndarray, " texts"]


@dataclass(frozen=True)
class SpanNoise:
    """One kind of corruption."""

    density: float
    mean_span: float | None
    """If None, there is one span, which reaches the end and covers up to twice `density` of the text."""

    def counts(self, raw: int) -> tuple[int, int]:
        """Return the numbers of noise tokens and spans in a text of `raw` >= 2 tokens, with Python's rounding."""
        if self.mean_span is None:
            return min(max(round(2 * self.density * raw) - 1, 1), raw - 1), 1
        noise = min(max(round(self.density * raw), 1), raw - 1)
        return noise, max(1, round(noise / self.mean_span))

    def lengths(self, raw: int) -> tuple[int, int]:
        """Return the lengths of a text's input and target, each with its EOS. If they vary, return the maximums."""
        noise, spans = self.counts(raw)
        return raw - (1 if self.mean_span is None else noise) + spans + 1, noise + spans + 1

    @property
    def rates(self) -> tuple[float, float]:
        """How much each token of a long text adds to the input and to the target."""
        if self.mean_span is None:
            return 1.0, min(2 * self.density, 1.0)
        sentinels = self.density / self.mean_span
        return 1 - self.density + sentinels, self.density + sentinels

    def raw_length(self, input_length: int) -> int:
        """Return the length of the longest text whose input fits."""
        raw = 2
        while self.lengths(raw + 1)[0] <= input_length:
            raw += 1
        return raw - 1 if self.density == 0.5 and self.lengths(raw)[1] > input_length else raw

    def tables(self, max_length: int) -> Int[np.ndarray, "2 max_length+1"]:
        """Return `counts` for every length. A text of under two tokens cannot be corrupted, and gets zeros."""
        return np.array([self.counts(raw) if raw >= 2 else (0, 0) for raw in range(max_length + 1)]).T


def run_lengths(
    draws: Float[np.ndarray, "rows width"], rows: PerText, lengths: PerText, noise: PerText, spans: PerText
) -> Int[np.ndarray, "spans 2"]:
    """Draw, uniformly, the lengths of the kept run and the noise run of every span of some texts.

    Texts are in order of row, and each uses one of its row's draws per token. Its noise tokens form one group and its
    kept tokens another. Each group is cut into `spans` runs, before its first token and before those with the lowest
    draws. One sort of each row ranks the draws of all its groups.
    """
    width = draws.shape[1]
    sizes = np.stack([noise, lengths - noise], axis=1).ravel()
    columns = offsets_within(np.repeat(rows, 2), sizes)
    starts = np.repeat(rows, 2) * width + columns
    # A sort key is the column of the group's start, the draw, and the draw's own column. Unused draws sort last.
    bits = width.bit_length()
    keys = (draws * 2.0 ** (63 - 2 * bits)).astype(np.int64)
    keys.ravel()[starts] = 0
    keys <<= bits
    keys |= np.arange(width)
    keys |= fill_runs(draws.size, starts, sizes, columns << (63 - bits), width << (63 - bits)).reshape(draws.shape)
    keys.sort(axis=1)

    runs = np.repeat(spans, 2)
    lowest = ranges(starts, runs)
    cuts = np.sort(lowest - lowest % width + (keys.ravel()[lowest] & (2**bits - 1)))
    ends = np.append(cuts[1:], 0)
    ends[np.cumsum(runs) - 1] = starts + sizes
    is_noise = np.repeat(np.arange(len(runs)) % 2 == 0, runs)
    return np.stack([(ends - cuts)[~is_noise], (ends - cuts)[is_noise]], axis=1)


class SpanRuns(NamedTuple):
    """Texts as runs of kept tokens, each followed by a run of noise. A text's last run of noise may be empty."""

    counts: PerText
    """The number of kept runs in each text."""
    kept: Int[np.ndarray, " runs"]
    noise: Int[np.ndarray, " runs"]

    @property
    def texts(self) -> Int[np.ndarray, " runs"]:
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def rotate(self, shifts: PerText) -> "SpanRuns":
        """Shift each text's noise mask to the right, wrapping around. A span that then crosses the end becomes two."""
        texts, ends = self.texts, np.cumsum(self.kept + self.noise)
        text_ends = ends[np.cumsum(self.counts) - 1]
        origins = text_ends - np.diff(text_ends, prepend=0)
        starts = origins[texts] + (ends - self.noise - origins[texts] + shifts[texts]) % (text_ends - origins)[texts]
        over = np.maximum(starts + self.noise - text_ends[texts], 0)
        starts, noise = np.append(starts, origins[texts][over > 0]), np.append(self.noise - over, over[over > 0])
        texts = np.append(texts, texts[over > 0])
        ends_kept = ~np.isin(text_ends, starts + noise)
        starts, texts = np.append(starts, text_ends[ends_kept]), np.append(texts, np.flatnonzero(ends_kept))
        order = np.lexsort((starts, texts))
        starts, noise = starts[order], np.pad(noise, (0, ends_kept.sum()))[order]
        kept = np.diff(starts + noise, prepend=0) - noise
        return SpanRuns(np.bincount(texts, minlength=len(self.counts)), kept, noise)

    def close(self) -> "SpanRuns":
        """Append an empty run to each text that ends in noise, to hold a closing sentinel."""
        ends = np.cumsum(self.counts)
        is_open = self.noise[ends - 1] > 0
        return SpanRuns(self.counts + is_open, *(np.insert(runs, ends[is_open], 0) for runs in (self.kept, self.noise)))


# The fixed cost of a document on each side: EOS, and half a token for rounding.
_OVERHEAD = 1.5


@dataclass(frozen=True)
class SpanSizes:
    """The row lengths at which each of several kinds of noise fits in one shape."""

    noises: tuple[SpanNoise, ...]
    seq_len: int
    extra_input: int
    """The most tokens that a text's input has beyond T5's. `extra_target` is the same for its target."""
    extra_target: int
    shares_row: bool
    """Whether the input and the target share one row, as in a prefix decoder."""

    @functools.cached_property
    def raw_length(self) -> int:
        if not self.shares_row:
            return min(noise.raw_length(self.seq_len - self.extra_input) for noise in self.noises)
        return next((raw for raw in range(self.seq_len, 2, -1) if self._joined_length(raw) <= self.seq_len), 2)

    @functools.cached_property
    def target_length(self) -> int:
        return max(noise.lengths(self.raw_length)[1] for noise in self.noises) + self.extra_target

    @property
    def row_shape(self) -> RowShape:
        """The raw rows' shape. The gap covers a document's overhead on the side where that costs more raw tokens."""
        rates = [max(side) for side in zip(*(noise.rates for noise in self.noises), strict=True)]
        overheads = [_OVERHEAD + self.extra_input, _OVERHEAD + self.extra_target]
        gap = sum(overheads) if self.shares_row else max(np.divide(overheads, rates))
        return RowShape(self.raw_length, math.ceil(gap))

    def check(self, sentinels: int) -> None:
        shortest = self._joined_length(2) if self.shares_row else 3 + self.extra_input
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
