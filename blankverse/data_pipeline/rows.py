"""Rows: fixed windows over the token store, found by arithmetic and a binary search.

Picture every document followed by `gap` empty slots, which leave room for the objective's special tokens,
and all of them laid end to end. Window i is slots [i * width, (i + 1) * width) of that stream. The stream is
never built: document d starts at slot offsets[d] + d * gap. So any row costs the same to reach, whatever
came before it and whichever host asks, and a document that crosses a window's edge goes on in the next.
"""

import itertools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from blankverse.data_pipeline.store import TokenStore

NO_TOKEN = -1


@dataclass(frozen=True)
class RowShape:
    """The raw rows that an objective wants."""

    width: int
    gap: int
    """Empty slots after each document."""


@dataclass(frozen=True)
class RawRows:
    """Windows of text with no special tokens, and the only randomness that an objective may use."""

    tokens: Int[np.ndarray, "rows width"]
    """`NO_TOKEN` in gaps and past the end of the data."""
    segments: Int[np.ndarray, "rows width"]
    """Counts the row's documents from 1. A gap belongs to the document before it; 0 is past the end."""
    previous: Int[np.ndarray, " rows"]
    """The slot before the window: a token if the row starts inside a document, else `NO_TOKEN`."""
    numbers: Int[np.ndarray, " rows"]
    """Each row's place in the run. It goes on rising from one epoch to the next."""
    seed: int

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def is_text(self) -> Bool[np.ndarray, "rows width"]:
        return self.tokens != NO_TOKEN

    def documents(self, row: int) -> list[Int[np.ndarray, " _"]]:
        """The part of each document that lies in a row."""
        is_text = self.tokens[row] != NO_TOKEN
        cuts = np.flatnonzero(np.diff(self.segments[row, is_text])) + 1
        return np.split(self.tokens[row, is_text], cuts) if is_text.any() else []

    def uniform(self, purpose: str, count: int) -> Float[np.ndarray, "rows count"]:
        """Draws from [0, 1) that depend only on the seed, `purpose`, `count` and each row's number.

        Philox is a counter-based generator, so it can jump straight to a row, and rows with consecutive
        numbers take one call.
        """
        key = np.random.SeedSequence([self.seed, zlib.crc32(purpose.encode())]).generate_state(2, np.uint64)
        blocks = -(-count // 4)  # One step of the counter gives four draws.
        draws = np.empty((len(self), 4 * blocks))
        for start, stop in _consecutive_runs(self.numbers):
            bits = np.random.Philox(key=key, counter=int(self.numbers[start]) * blocks)
            np.random.Generator(bits).random(out=draws[start:stop])
        return draws[:, :count]


def _consecutive_runs(numbers: np.ndarray) -> Iterator[tuple[int, int]]:
    breaks = np.flatnonzero(np.diff(numbers) != 1) + 1
    return itertools.pairwise([0, *breaks, len(numbers)])


class Windows:
    """The windows that cover tokens [start, stop) of a store. The last may be partly empty."""

    def __init__(self, store: TokenStore, shape: RowShape, start: int, stop: int) -> None:
        self.store, self.shape = store, shape
        self.num_tokens = stop - start
        self._first_slot, self._end_slot = self._slot_of(start), self._slot_of(stop)

    def __len__(self) -> int:
        return -(-(self._end_slot - self._first_slot) // self.shape.width)

    def read(self, indices: Int[np.ndarray, " rows"], numbers: Int[np.ndarray, " rows"], seed: int) -> RawRows:
        """Windows `indices` as rows `numbers`. An index past the last window gives an empty row."""
        width, gap, offsets = self.shape.width, self.shape.gap, self.store.offsets
        starts = self._first_slot + indices.astype(np.int64) * width
        # Column 0 is the slot before the window.
        tokens = np.full((len(indices), width + 1), NO_TOKEN, np.int32)
        segments = np.zeros((len(indices), width + 1), np.int32)
        stops = np.minimum(starts + width, self._end_slot)
        firsts, lasts = self._document_at(np.stack([np.maximum(starts - 1, 0), stops - 1]))
        for row in np.flatnonzero(starts < stops):
            origin, size = int(starts[row]) - 1, int(stops[row] - starts[row]) + 1
            bounds = offsets[firsts[row] : lasts[row] + 2].tolist()
            segment = 0
            for document, (begin, end) in enumerate(itertools.pairwise(bounds), int(firsts[row])):
                shift = document * gap - origin  # From a place in the store to a column.
                left, right = max(begin + shift, 0), min(end + shift, size)
                if left < right:
                    tokens[row, left:right] = self.store.tokens[left - shift : right - shift]
                segment += end + shift + gap > 1  # Not if it only reaches column 0.
                segments[row, left : min(end + shift + gap, size)] = segment
        previous = np.where(segments[:, 0] > 0, tokens[:, 0], NO_TOKEN)
        return RawRows(tokens[:, 1:], segments[:, 1:], previous, numbers, seed)

    def _slot_of(self, token: int) -> int:
        document = int(np.searchsorted(self.store.offsets, token, side="right")) - 1
        return token + document * self.shape.gap

    def _document_at(self, slots: np.ndarray) -> np.ndarray:
        """A binary search that reads only the offsets on its path."""
        low = np.zeros_like(slots)
        high = np.full_like(slots, self.store.num_documents)
        for _ in range(self.store.num_documents.bit_length()):
            middle = (low + high) // 2
            reached = self.store.offsets[middle] + middle * self.shape.gap <= slots
            low, high = np.where(reached, middle, low), np.where(reached, high, middle)
        return low
