"""Raw rows: what an objective is given to make a batch from."""

import dataclasses
import itertools
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Float, Int

NO_TOKEN = -1
GOLDEN_RATIO = 0x9E3779B97F4A7C15
"""Its fractional part, times 2**64. Its multiples are as evenly spread as any sequence can be."""


@dataclass(frozen=True)
class RowShape:
    """The raw rows that an objective wants."""

    width: int
    gap: int
    """Empty slots after each document."""
    sentences: bool = False
    """Whether to read `sentence_starts`."""
    slack: int = 0
    """With sentences: up to this many tokens move to the next row to keep theirs whole. Rows keep room for them."""


class TextRuns(NamedTuple):
    """Runs of tokens, in order of row and column."""

    rows: Int[np.ndarray, " texts"]
    columns: Int[np.ndarray, " texts"]
    lengths: Int[np.ndarray, " texts"]


class OtherText(Protocol):
    def __call__(
        self,
        rows: Int[np.ndarray, " n"],
        segments: Int[np.ndarray, " n"],
        draws: Float[np.ndarray, " n"],
        width: int,
    ) -> "RawRows":
        """For each document named by row and segment, the window of its source's other documents that a draw picks."""


def _no_other_text(rows: np.ndarray, segments: np.ndarray, draws: np.ndarray, width: int) -> "RawRows":
    raise ValueError("these rows were not read from a source")


@dataclass(frozen=True)
class RawRows:
    """Windows of text with no special tokens, and the only randomness that an objective may use."""

    tokens: Int[np.ndarray, "rows width"]
    """`NO_TOKEN` in gaps and past the end of the data."""
    segments: Int[np.ndarray, "rows width"]
    """Counts the row's documents from 1. A gap belongs to the document before it; 0 is past the end."""
    sentence_starts: Bool[np.ndarray, "rows width"]
    """All false unless the row shape asks for them."""
    is_cut: Bool[np.ndarray, " rows"]
    """With slack: the row ends inside a sentence that was too long to move to the next."""
    previous: Int[np.ndarray, " rows"]
    """The slot before the window: a token if the row starts inside a document, else `NO_TOKEN`."""
    numbers: Int[np.ndarray, " rows"]
    """Each row's place in the run. It goes on rising from one epoch to the next."""
    sources: Int[np.ndarray, " rows"]
    """Each row's source, counted in order of name."""
    windows: Int[np.ndarray, " rows"]
    """Which of its source's rows each is, and so the same in every epoch."""
    epochs: Int[np.ndarray, " rows"]
    seed: int
    other_text: OtherText = _no_other_text
    source_names: Sequence[str] = ("",)
    """What `sources` counts. Held-out rows have the name of their source or validation set."""
    is_rearranged: Bool[np.ndarray, " rows"] | None = None
    """Which rows come from a store that `prepare` rearranged for FIM. None if no store is such."""

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def is_text(self) -> Bool[np.ndarray, "rows width"]:
        return self.tokens != NO_TOKEN

    def texts(self) -> TextRuns:
        """The part of each document that lies in each row."""
        # An empty column at each side keeps the edges of one row from running into the next.
        numbered = np.pad(self.segments * self.is_text, ((0, 0), (1, 1)))
        flat = numbered.ravel()
        edges = np.flatnonzero(flat[1:] != flat[:-1]) + 1
        opens = np.flatnonzero(flat[edges])
        rows, columns = np.divmod(edges[opens], numbered.shape[1])
        return TextRuns(rows, columns - 1, edges[opens + 1] - edges[opens])

    def repeating(self, epochs: int) -> "RawRows":
        """The same rows, with draws that come round again after that many epochs."""
        turn = self.epochs % epochs
        return dataclasses.replace(self, numbers=self.windows * epochs + turn, epochs=turn)

    def uniform(self, purpose: str, count: int) -> Float[np.ndarray, "rows count"]:
        """Draws from [0, 1) that depend only on the seed, `purpose`, `count` and each row's number."""
        return row_draws(self.seed, self.numbers, purpose, count)

    def spread(self, purpose: str) -> Float[np.ndarray, " rows"]:
        """One draw from [0, 1) for each row, such that any consecutive rows cover that range evenly."""
        steps = self.numbers.astype(np.uint64) * np.uint64(GOLDEN_RATIO) + _key(self.seed, purpose)[0]
        return (steps >> 11) / 2**53

    def stratified(self, purpose: str, strata: int) -> Float[np.ndarray, " rows"]:
        """One draw from [0, 1) for each row. Each group of `strata` row numbers has one in each such share of it."""
        groups, own = np.unique(self.numbers // strata, return_inverse=True)
        # Shuffled, or a mixture that takes its sources in turn would give each of them a part of the range.
        orders = dataclasses.replace(self, numbers=groups).uniform(f"{purpose} strata", strata).argsort(axis=1)
        return (orders[own, self.numbers % strata] + self.uniform(purpose, 1)[:, 0]) / strata


def row_draws(
    seed: int, numbers: Int[np.ndarray, " rows"], purpose: str, count: int
) -> Float[np.ndarray, "rows count"]:
    """Philox is a counter-based generator, so it can jump straight to a row, and consecutive rows take one call."""
    key, blocks = _key(seed, purpose), -(-count // 4)  # One step of the counter gives four draws.
    draws = np.empty((len(numbers), 4 * blocks))
    bits = np.random.Philox(key=key)
    generator, state = np.random.Generator(bits), bits.state
    counter = state["state"]["counter"]
    for start, stop in _consecutive_runs(numbers):
        # Setting the state is six times as fast as making a generator.
        counter[1], counter[0] = divmod(numbers.item(start) * blocks, 2**64)
        bits.state = state
        generator.random(out=draws[start:stop])
    return draws[:, :count]


def _key(seed: int, purpose: str) -> np.ndarray:
    return np.random.SeedSequence([seed, zlib.crc32(purpose.encode())]).generate_state(2, np.uint64)


def _consecutive_runs(numbers: np.ndarray) -> Iterator[tuple[int, int]]:
    breaks = np.flatnonzero(np.diff(numbers) != 1) + 1
    return itertools.pairwise([0, *breaks.tolist(), len(numbers)])
