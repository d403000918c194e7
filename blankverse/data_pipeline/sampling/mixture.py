"""Assigning each row of a run to a source, and to a cursor within that source, by arithmetic alone.

Of the first n rows, a source with fraction p gets floor(n * p), and the later sources divide the rest in the same way.
So every run of rows holds the sources in proportion, to within a few rows, and a source's cursor can be computed
without any history. When the weights change, each cursor continues from its current value.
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
    """The state from which a run starts: empty for a new run, or that of the checkpoint that it branches from.

    Attributes:
        cursors: The number of rows read from each source, by `source_key`, so that a source can be renamed.
        orders: The order that each cursor indexes, by the same keys. It is chosen when a run first opens the source.
        holdouts: Each source's held-out tokens, chosen at the same time. These keys have no sentence count.
        legacy_sources: The `holdouts` keys of the sources that release 0.1.0 began to read. The run keeps that
            release's batches: it holds out the ends of these sources, validates on the first rows of a set, and may
            rearrange rows that `prepare` has already rearranged.
        versions: The `TokenStore.version` of each source that has one, by fingerprint.
        store_fim: The FIM settings of a source that `prepare` rearranged. An infilling prompt must use their layout.
    """

    step: int = 0
    rows: int = 0
    cursors: Mapping[str, int] = field(default_factory=dict)
    learning_rate: float = 0.0
    orders: Mapping[str, RowOrder] = field(default_factory=dict)
    holdouts: Mapping[str, TokenRanges] = field(default_factory=dict)
    legacy_sources: Sequence[str] = ()
    versions: Mapping[str, str] = field(default_factory=dict)
    store_fim: Mapping[str, Any] | None = None


def source_key(store: TokenStore, trained_tokens: int, *, by_sentence: bool) -> str:
    """Return a key that two sources share if they have the same rows, whatever their names."""
    key = f"{store.fingerprint}:{trained_tokens}"
    return f"{key}:{store.num_sentences}" if by_sentence else key


def key_fingerprint(key: str) -> str:
    return key.partition(":")[0]


class _Stage(NamedTuple):
    first_row: int
    fractions: list[Fraction]
    """Each source's fraction of the rows that the sources before it leave."""
    shift: Int[np.ndarray, " sources"]


class Mixture:
    """A run's schedule of sources. `keys` maps each source's name to its key in `origin.cursors`."""

    def __init__(self, data: DataConfig, keys: Mapping[str, str], batch_size: int, origin: BranchPoint) -> None:
        self.names = list(data.training_sources())
        self.origin, self.batch_size = origin, batch_size
        self._keys = [keys[name] for name in self.names]
        self._stages: list[_Stage] = []
        cursors = np.array([origin.cursors.get(key, 0) for key in self._keys])
        for step in sorted({origin.step + 1, *(first for first in data.stages if first > origin.step)}):
            row = self.rows_after(step - 1)
            fractions = _remaining_fractions(list(data.weights_at(step).values()))
            if self._stages:
                cursors = self._counts(np.array([row]))[:, 0]
            # Count from row 0 and then shift, so that a stage with unchanged weights changes no row.
            self._stages.append(_Stage(row, fractions, cursors - _divide(np.array([row]), fractions)[:, 0]))

    def rows_after(self, step: int) -> int:
        return self.origin.rows + (step - self.origin.step) * self.batch_size

    def locate(self, numbers: Int[np.ndarray, " rows"]) -> tuple[Int[np.ndarray, " rows"], Int[np.ndarray, " rows"]]:
        """Return each row's source and its cursor, which is the number of earlier rows from that source."""
        before = self._counts(numbers)
        sources = (self._counts(numbers + 1) - before).argmax(axis=0)
        return sources.astype(np.int32), before[sources, np.arange(len(numbers))]

    def locate_step(self, step: int) -> tuple[Int[np.ndarray, " batch"], Int[np.ndarray, " batch"]]:
        """Return the source and cursor of all of a step's rows, sorted by source. This is cheaper than `locate`."""
        before, after = self._counts(np.array([self.rows_after(step - 1), self.rows_after(step)])).T
        counts = after - before
        sources = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        return sources, np.arange(self.batch_size) + (after - np.cumsum(counts))[sources]

    def row_numbers(
        self, step: int, sources: Int[np.ndarray, " rows"], cursors: Int[np.ndarray, " rows"]
    ) -> Int[np.ndarray, " rows"]:
        """Invert `locate` for the rows of one step."""
        stage = next(stage for stage in reversed(self._stages) if stage.first_row <= self.rows_after(step - 1))
        numbers = (cursors - stage.shift[sources]).astype(object)
        # Undo `_divide` from the last source to the first. Each pass gives ranks among the rows left for a source.
        for source, fraction in reversed(list(enumerate(stage.fractions))):
            current, later = sources == source, sources > source
            if current.any():
                numbers[current] = ((numbers[current] + 1) * fraction.denominator - 1) // fraction.numerator
            if fraction and later.any():
                numbers[later] = numbers[later] * fraction.denominator // (fraction.denominator - fraction.numerator)
        return numbers.astype(np.int64)

    def cursors_after(self, step: int) -> dict[str, int]:
        """Return each source's cursor after a step, by name."""
        return dict(zip(self.names, self._counts(np.array([self.rows_after(step)]))[:, 0].tolist(), strict=True))

    def branch_at(self, step: int, learning_rate: float) -> BranchPoint:
        """Return the starting point of a branch from `step`, including the cursors of sources that this run dropped."""
        cursors = dict(zip(self._keys, self.cursors_after(step).values(), strict=True))
        cursors = {**self.origin.cursors, **cursors}
        return replace(self.origin, step=step, rows=self.rows_after(step), cursors=cursors, learning_rate=learning_rate)

    def _counts(self, rows: Int[np.ndarray, " n"]) -> Int[np.ndarray, "sources n"]:
        """Count the rows that each source contributes to the first `rows` rows of the run."""
        stages = np.searchsorted([stage.first_row for stage in self._stages], rows, "right") - 1
        counts = np.empty((len(self.names), len(rows)), np.int64)
        for index in np.unique(stages):
            stage, chosen = self._stages[index], stages == index
            counts[:, chosen] = _divide(rows[chosen], stage.fractions) + stage.shift[:, None]
        return counts


def _remaining_fractions(weights: list[float]) -> list[Fraction]:
    exact = [Fraction(str(weight)) for weight in weights]
    return [weight and weight / sum(exact[index:]) for index, weight in enumerate(exact)]


def _divide(rows: Int[np.ndarray, " n"], fractions: list[Fraction]) -> Int[np.ndarray, "sources n"]:
    counts = []
    remaining = rows.astype(object)  # Python integers, since the products can exceed 64 bits.
    for fraction in fractions:
        counts.append(remaining * fraction.numerator // fraction.denominator)
        remaining = remaining - counts[-1]
    return np.array(counts, np.int64)
