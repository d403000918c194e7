"""Raw rows: what an objective is given to make a batch from."""

import itertools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

NO_TOKEN = -1


@dataclass(frozen=True)
class RowShape:
    """The raw rows that an objective wants."""

    width: int
    gap: int
    """Empty slots after each document."""


class Texts(NamedTuple):
    """Runs of tokens, in order of row and column."""

    rows: Int[np.ndarray, " texts"]
    columns: Int[np.ndarray, " texts"]
    lengths: Int[np.ndarray, " texts"]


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
    sources: Int[np.ndarray, " rows"]
    """Each row's source, counted in order of name."""
    seed: int

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def is_text(self) -> Bool[np.ndarray, "rows width"]:
        return self.tokens != NO_TOKEN

    def texts(self) -> Texts:
        """The part of each document that lies in each row."""
        # An empty column at each side keeps the edges of one row from running into the next.
        numbered = np.pad(self.segments * self.is_text, ((0, 0), (1, 1)))
        flat = numbered.ravel()
        edges = np.flatnonzero(flat[1:] != flat[:-1]) + 1
        opens = np.flatnonzero(flat[edges])
        rows, columns = np.divmod(edges[opens], numbered.shape[1])
        return Texts(rows, columns - 1, edges[opens + 1] - edges[opens])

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
