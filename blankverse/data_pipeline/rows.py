"""Raw rows: the windows of tokens from which an objective builds a batch."""

import dataclasses
import itertools
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Float, Int

NO_TOKEN = -1
"""The value in `RawRows.tokens` of a slot that holds no text: a gap after a document, or padding after the data."""
GOLDEN_RATIO = 0x9E3779B97F4A7C15
"""The golden ratio's fractional part times 2**64. Its multiples modulo 2**64 are spread as evenly as possible."""


@dataclass(frozen=True)
class RowShape:
    """The layout of the raw rows that an objective asks for.

    Attributes:
        width: The number of slots in a row, including gaps.
        gap: The number of empty slots after each document, which leave room for special tokens.
        sentences: Whether to read `RawRows.sentence_starts`.
        slack: With `sentences`, the most tokens that may move to the next row to keep a sentence whole. Rows advance
            by `width - slack` slots on average, which leaves room for the tokens that move in.
        gap_is_end: Whether the objective reads a gap as its document's end. A text that is cut short in the middle of
            a row then has no gap after it. That happens only after a phase has changed the shape of the rows.
    """

    width: int
    gap: int
    sentences: bool = False
    slack: int = 0
    gap_is_end: bool = False

    def has_rows_of(self, other: "RowShape") -> bool:
        """Return whether two shapes divide a source into the same rows."""
        return dataclasses.replace(self, sentences=other.sentences) == other


class TextRuns(NamedTuple):
    """The row, first column and length of each run of one document's tokens, ordered by row and then column."""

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
        """Read windows of text from other documents of the same source.

        Args:
            rows: For each window to read, the index of a row in the batch.
            segments: The segment id, within that row, of the document to avoid.
            draws: A value in [0, 1) that selects the window.
            width: The number of slots in each window.

        Returns:
            The `n` windows, with `tokens` of shape `[n, width]`.
        """


def _no_other_text(rows: np.ndarray, segments: np.ndarray, draws: np.ndarray, width: int) -> "RawRows":
    raise ValueError("these rows were not read from a source")


@dataclass(frozen=True)
class RawRows:
    """Windows of text without special tokens, and the only source of randomness that a host half may use.

    Attributes:
        tokens: `[rows, width]` token ids, with `NO_TOKEN` in gaps and past the end of the data.
        segments: `[rows, width]` ids that number each row's documents from 1. A gap belongs to the document before it,
            and 0 marks slots past the end of the data.
        sentence_starts: `[rows, width]` flags for the first token of each sentence. They are all False unless
            `RowShape.sentences` is set.
        is_cut: `[rows]` flags for the rows that end inside a sentence too long for `RowShape.slack`.
        previous: `[rows]` the token before each row if the row starts inside a document, and otherwise `NO_TOKEN`.
        numbers: `[rows]` each row's position in the run, which keeps increasing across epochs.
        sources: `[rows]` each row's source, as an index into `source_names`.
        windows: `[rows]` each row's index within its source, which is the same in every epoch.
        epochs: `[rows]` each row's epoch of its source, from 0.
        seed: The seed of all random draws.
        other_text: A function that reads text from other documents. See `OtherText`.
        source_names: The sources' names, sorted. Held-out rows have the name of their source or validation set.
        is_rearranged: `[rows]` flags for the rows of a store that `prepare` rearranged for FIM, or None if there is no
            such store.
        is_evaluation: Whether the rows are being scored, and not trained on.
        resumed: Like `previous`, but `[rows, width]`, for every text that starts inside its document. It is None if
            only a row's first text can.
    """

    tokens: Int[np.ndarray, "rows width"]
    segments: Int[np.ndarray, "rows width"]
    sentence_starts: Bool[np.ndarray, "rows width"]
    is_cut: Bool[np.ndarray, " rows"]
    previous: Int[np.ndarray, " rows"]
    numbers: Int[np.ndarray, " rows"]
    sources: Int[np.ndarray, " rows"]
    windows: Int[np.ndarray, " rows"]
    epochs: Int[np.ndarray, " rows"]
    seed: int
    other_text: OtherText = _no_other_text
    source_names: Sequence[str] = ("",)
    is_rearranged: Bool[np.ndarray, " rows"] | None = None
    is_evaluation: bool = False
    resumed: Int[np.ndarray, "rows width"] | None = None

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def is_text(self) -> Bool[np.ndarray, "rows width"]:
        """The `[rows, width]` mask of the slots that hold a token."""
        return self.tokens != NO_TOKEN

    def texts(self) -> TextRuns:
        """Return the position and length of each document's tokens in each row."""
        # Padding both sides keeps a run from continuing into the next row.
        numbered = np.pad(self.segments * self.is_text, ((0, 0), (1, 1)))
        flat = numbered.ravel()
        edges = np.flatnonzero(flat[1:] != flat[:-1]) + 1
        run_starts = np.flatnonzero(flat[edges])
        rows, columns = np.divmod(edges[run_starts], numbered.shape[1])
        return TextRuns(rows, columns - 1, edges[run_starts + 1] - edges[run_starts])

    def repeating(self, epochs: int) -> "RawRows":
        """Return the same rows, renumbered so that their random draws repeat every `epochs` epochs."""
        phase = self.epochs % epochs
        return dataclasses.replace(self, numbers=self.windows * epochs + phase, epochs=phase)

    def uniform(self, purpose: str, count: int) -> Float[np.ndarray, "rows count"]:
        """Draw independent uniform values that depend only on the seed, the arguments and each row's number.

        Args:
            purpose: The name of a random stream. Different names give independent values.
            count: The number of values for each row.

        Returns:
            `[rows, count]` values in [0, 1).
        """
        return row_draws(self.seed, self.numbers, purpose, count)

    def spread(self, purpose: str) -> Float[np.ndarray, " rows"]:
        """Draw from a low-discrepancy sequence, so that any run of consecutive rows covers the range evenly.

        Args:
            purpose: The name of a random stream.

        Returns:
            `[rows]` values in [0, 1).
        """
        steps = self.numbers.astype(np.uint64) * np.uint64(GOLDEN_RATIO) + _philox_key(self.seed, purpose)[0]
        return (steps >> 11) / 2**53

    def stratified(self, purpose: str, strata: int) -> Float[np.ndarray, " rows"]:
        """Draw a stratified sample: each group of `strata` consecutive row numbers has one value in each stratum.

        Args:
            purpose: The name of a random stream.
            strata: The number of equal intervals into which the range is divided.

        Returns:
            `[rows]` values in [0, 1).
        """
        groups, group_index = np.unique(self.numbers // strata, return_inverse=True)
        # Without a shuffle, a mixture that alternates its sources would confine each of them to some strata.
        orders = dataclasses.replace(self, numbers=groups).uniform(f"{purpose} strata", strata).argsort(axis=1)
        return (orders[group_index, self.numbers % strata] + self.uniform(purpose, 1)[:, 0]) / strata


def row_draws(
    seed: int, numbers: Int[np.ndarray, " rows"], purpose: str, count: int
) -> Float[np.ndarray, "rows count"]:
    """Draw `count` uniform values for each row number.

    Philox is a counter-based generator, so it can jump straight to a row, and consecutive rows take one call.
    """
    key, blocks = _philox_key(seed, purpose), -(-count // 4)  # One step of the counter gives four draws.
    draws = np.empty((len(numbers), 4 * blocks))
    bits = np.random.Philox(key=key)
    generator, state = np.random.Generator(bits), bits.state
    counter = state["state"]["counter"]
    for start, stop in _consecutive_runs(numbers):
        # Setting the state is six times as fast as creating a generator.
        counter[1], counter[0] = divmod(numbers.item(start) * blocks, 2**64)
        bits.state = state
        generator.random(out=draws[start:stop])
    return draws[:, :count]


def _philox_key(seed: int, purpose: str) -> np.ndarray:
    return np.random.SeedSequence([seed, zlib.crc32(purpose.encode())]).generate_state(2, np.uint64)


def _consecutive_runs(numbers: np.ndarray) -> Iterator[tuple[int, int]]:
    breaks = np.flatnonzero(np.diff(numbers) != 1) + 1
    return itertools.pairwise([0, *breaks.tolist(), len(numbers)])
