"""Which source each row of a run comes from, and which of that source's rows it is. Both follow by arithmetic.

Of the first n rows, a source with share p has floor(n * p), and the others divide the rest in the same way. So every
stretch of rows holds the sources in proportion, to within a few rows, and a source's cursor is a count that needs no
history. When the weights change, each count goes on from where it stood.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from blankverse.configs.data import DataConfig
from blankverse.data_pipeline.sampling.shuffle import RowOrder
from blankverse.data_pipeline.stores.store import TokenStore

TokenRanges = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class BranchPoint:
    """Where a run begins: at nothing, or at the checkpoint that it branches from."""

    step: int = 0
    rows: int = 0
    cursors: Mapping[str, int] = field(default_factory=dict)
    """The rows read so far from each source. The key is of its tokens, not its name, so it may be renamed."""
    learning_rate: float = 0.0
    orders: Mapping[str, RowOrder] = field(default_factory=dict)
    """By the same keys, the order that each cursor counts in. It is chosen when a run first opens the source."""
    holdouts: Mapping[str, TokenRanges] = field(default_factory=dict)
    """The held-out tokens of each source, chosen likewise. These keys have no count of sentences."""
    legacy_sources: Sequence[str] = ()
    """Those keys of the sources that release 0.1.0 began to read. The run keeps that release's batches: it holds out
    their ends, validates on the first rows of a set, and may rearrange rows that `prepare` has rearranged."""
    versions: Mapping[str, str] = field(default_factory=dict)
    """By fingerprint, the `TokenStore.version` of each source that has one."""
    store_fim: Mapping[str, Any] | None = None
    """The FIM settings of a source that `prepare` rearranged. A prompt for a middle must use a layout of theirs."""


def source_key(store: TokenStore, trained_tokens: int, *, by_sentence: bool) -> str:
    """Two sources have the same key if they have the same rows."""
    return f"{store.fingerprint}:{trained_tokens}" + f":{store.num_sentences}" * by_sentence


def key_fingerprint(key: str) -> str:
    return key.partition(":")[0]


class _Stage(NamedTuple):
    first_row: int
    shares: list[Fraction]
    """Each source's share of the rows that those before it leave."""
    shift: Int[np.ndarray, " sources"]


class Mixture:
    def __init__(self, data: DataConfig, keys: Mapping[str, str], batch_size: int, origin: BranchPoint) -> None:
        """`keys` has, for each source's name, its key among the origin's cursors."""
        self.names = list(data.training_sources())
        self.origin, self.batch_size, self._keys = origin, batch_size, [keys[name] for name in self.names]
        self._stages: list[_Stage] = []
        cursors = np.array([origin.cursors.get(key, 0) for key in self._keys])
        for step in sorted({origin.step + 1, *(first for first in data.stages if first > origin.step)}):
            row, shares = self.rows_after(step - 1), _shares(list(data.weights_at(step).values()))
            cursors = self._counts(np.array([row]))[:, 0] if self._stages else cursors
            # Counted from row 0 and then shifted, so weights that do not change leave every row as it was.
            self._stages.append(_Stage(row, shares, cursors - _divide(np.array([row]), shares)[:, 0]))

    def rows_after(self, step: int) -> int:
        return self.origin.rows + (step - self.origin.step) * self.batch_size

    def locate(self, numbers: Int[np.ndarray, " rows"]) -> tuple[Int[np.ndarray, " rows"], Int[np.ndarray, " rows"]]:
        """Each row's source, and how many rows that source has given before it."""
        before = self._counts(numbers)
        sources = (self._counts(numbers + 1) - before).argmax(axis=0)
        return sources.astype(np.int32), before[sources, np.arange(len(numbers))]

    def locate_step(self, step: int) -> tuple[Int[np.ndarray, " batch"], Int[np.ndarray, " batch"]]:
        """The source and the cursor of all of a step's rows, by source. It is much cheaper than locating each."""
        before, after = self._counts(np.array([self.rows_after(step - 1), self.rows_after(step)])).T
        counts = after - before
        sources = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        return sources, np.arange(self.batch_size) + (after - np.cumsum(counts))[sources]

    def row_numbers(
        self, step: int, sources: Int[np.ndarray, " rows"], cursors: Int[np.ndarray, " rows"]
    ) -> Int[np.ndarray, " rows"]:
        """The inverse of `locate`, for rows of one step."""
        stage = next(stage for stage in reversed(self._stages) if stage.first_row <= self.rows_after(step - 1))
        numbers = (cursors - stage.shift[sources]).astype(object)
        # Undo `_divide` from the last source to the first. Each pass gives places among the rows that reach a source.
        for source, share in reversed(list(enumerate(stage.shares))):
            own, later = sources == source, sources > source
            if own.any():
                numbers[own] = ((numbers[own] + 1) * share.denominator - 1) // share.numerator
            if share and later.any():
                numbers[later] = numbers[later] * share.denominator // (share.denominator - share.numerator)
        return numbers.astype(np.int64)

    def cursors_after(self, step: int) -> dict[str, int]:
        """By name."""
        return dict(zip(self.names, self._counts(np.array([self.rows_after(step)]))[:, 0].tolist(), strict=True))

    def branch_at(self, step: int, learning_rate: float) -> BranchPoint:
        """For a branch from that step. It keeps the cursors of sources that this run dropped."""
        cursors = dict(zip(self._keys, self.cursors_after(step).values(), strict=True))
        cursors = {**self.origin.cursors, **cursors}
        return replace(self.origin, step=step, rows=self.rows_after(step), cursors=cursors, learning_rate=learning_rate)

    def _counts(self, rows: Int[np.ndarray, " n"]) -> Int[np.ndarray, "sources n"]:
        """How many of that many first rows each source has."""
        stages = np.searchsorted([stage.first_row for stage in self._stages], rows, "right") - 1
        counts = np.empty((len(self.names), len(rows)), np.int64)
        for index in np.unique(stages):
            stage, chosen = self._stages[index], stages == index
            counts[:, chosen] = _divide(rows[chosen], stage.shares) + stage.shift[:, None]
        return counts


def _shares(weights: list[float]) -> list[Fraction]:
    exact = [Fraction(str(weight)) for weight in weights]
    return [weight and weight / sum(exact[at:]) for at, weight in enumerate(exact)]


def _divide(rows: Int[np.ndarray, " n"], shares: list[Fraction]) -> Int[np.ndarray, "sources n"]:
    counts, left = [], rows.astype(object)  # Python's integers, since the products can pass 64 bits.
    for share in shares:
        counts.append(left * share.numerator // share.denominator)
        left = left - counts[-1]
    return np.array(counts, np.int64)
