"""Assigning each row of a phase to a source, and to a cursor within that source.

A phase starts from the `BranchPoint` at which the one before it ended, exactly as a branch starts from its parent's.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from blankverse.configs.batch_schedule import BatchSchedule
from blankverse.configs.data import DataConfig
from blankverse.data_pipeline.rows import RowShape
from blankverse.data_pipeline.sampling.interleaving import MAX_FAST_DENOMINATOR, Interleaving, Rows
from blankverse.data_pipeline.sampling.shuffle import RowOrder
from blankverse.data_pipeline.stores.store import TokenStore
from blankverse.errors import UserError

TokenRanges = Sequence[tuple[int, int]]
Cursors = Mapping[str, int]
"""The number of rows read from each source, by `cursor_key`, so that a source can be renamed."""

_UNLIMITED = 2**62


class ShapeEnd(NamedTuple):
    """The cursors at which a run last read rows of some shape."""

    shape: RowShape
    cursors: Cursors


@dataclass(frozen=True)
class BranchPoint:
    """The state from which a phase starts: empty for a new run, or else that of the step before it.

    Attributes:
        rows: The number of rows in all steps so far.
        learning_rate: The rate of that step.
        rates: The rates of the steps, by number, after which a resumed run began a new schedule. The config may no
            longer give them, if it has moved the end of the schedule before.
        shapes: Each shape in which rows were read, in order. With the cursors, it says which tokens are still unread.
            If it is empty, as in format 1, all rows so far had the shape of the phase that starts here.
        orders: The order that was chosen for each number and length of rows, so that it outlives the defaults.
        holdouts: Each source's held-out tokens, by `cursor_key`. They are chosen when a run first opens the source.
        legacy_sources: The `holdouts` keys of the sources that release 0.1.0 began to read. The run keeps that
            release's batches: it holds out the ends of these sources, shuffles them fully, validates on the first rows
            of a set, and may rearrange rows that `prepare` has already rearranged.
        versions: The `TokenStore.version` of each source that has one, by fingerprint.
        store_fim: The FIM settings of a source that `prepare` rearranged. An infilling prompt must use their layout.
        skips: The number of rows that a rollback passes over after each of some steps, by number.
    """

    step: int = 0
    rows: int = 0
    cursors: Cursors = field(default_factory=dict)
    learning_rate: float = 0.0
    rates: Mapping[str, float] = field(default_factory=dict)
    shapes: Sequence[ShapeEnd] = ()
    orders: Mapping[str, RowOrder] = field(default_factory=dict)
    holdouts: Mapping[str, TokenRanges] = field(default_factory=dict)
    legacy_sources: Sequence[str] = ()
    versions: Mapping[str, str] = field(default_factory=dict)
    store_fim: Mapping[str, Any] | None = None
    skips: Mapping[str, int] = field(default_factory=dict)


def source_key(store: TokenStore, trained_tokens: int, *, by_sentence: bool) -> str:
    """Return a key that two sources share if they have the same rows, whatever their names."""
    key = f"{store.fingerprint}:{trained_tokens}"
    return f"{key}:{store.num_sentences}" if by_sentence else key


def key_fingerprint(key: str) -> str:
    return key.partition(":")[0]


def cursor_key(key: str) -> str:
    """Return a source's key without its sentence count, on which its position does not depend."""
    return ":".join(key.split(":")[:2])


def key_size(key: str) -> int:
    return int(key.split(":")[1])


class Mixture:
    """The sources of one phase.

    Args:
        keys: Each source's `source_key`, by name, in the order of the names.
        batches: The phase's batch sizes, or its only one.
        shape: The shape of its rows, if they are windows of a token store.
        cursor_at: Returns the cursor at which a source has been read for some number of epochs. A cap needs it.
    """

    def __init__(
        self,
        data: DataConfig,
        keys: Mapping[str, str],
        batches: BatchSchedule | int,
        origin: BranchPoint,
        shape: RowShape | None = None,
        cursor_at: Callable[[str, float], int] | None = None,
    ) -> None:
        self.names, self.origin, self._shape = sorted(keys), origin, shape
        self.batches = BatchSchedule(batches) if isinstance(batches, int) else batches
        self._keys = [cursor_key(keys[name]) for name in self.names]
        sources = data.training_sources()
        weights = _compute_weights(data, [sources[name].weight for name in self.names], self._keys)
        if not origin.legacy_sources:
            weights = _as_whole_numbers(weights)
        self._interleaving = Interleaving(weights, is_chain=bool(origin.legacy_sources))
        # Rows are counted from the run's first, so that a phase with unchanged weights changes no row.
        self._first_row = 0
        cursors = np.array([origin.cursors.get(key, 0) for key in self._keys])
        caps = {name: sources[name].max_epochs for name in self.names}
        if cursor_at is not None and self.batches.last_step is not None and any(caps.values()):
            # Without any skipped rows, so that a rollback does not change the steps before it.
            rows = self.batches.rows(origin.step, self.batches.last_step)
            limits = [_UNLIMITED if cap is None else cursor_at(name, cap) for name, cap in caps.items()]
            room = np.clip(limits - cursors, 0, rows)
            if (self._interleaving.counts(origin.rows + rows) - self._interleaving.counts(origin.rows) > room).any():
                weights = _fill_to_caps(weights, room.tolist(), rows)
                self._interleaving, self._first_row = Interleaving(weights), origin.rows
        self.weights = [float(weight) for weight in weights]
        self._shift = cursors - self._interleaving.counts(origin.rows - self._first_row)

    def rows_after(self, step: int) -> int:
        skipped = sum(rows for after, rows in self.origin.skips.items() if self.origin.step <= int(after) < step)
        return self.origin.rows + self.batches.rows(self.origin.step, step) + skipped

    def numbers(self, step: int) -> Rows:
        """Return the position in the run of each of a step's rows."""
        return np.arange(-self.batches.rows(step - 1, step), 0) + self.rows_after(step)

    def locate(self, numbers: Rows) -> tuple[Rows, Rows]:
        """Return each row's source and its cursor, which is the number of earlier rows from that source."""
        sources, ranks = self._interleaving.locate(numbers - self._first_row)
        return sources.astype(np.int32), ranks + self._shift[sources]

    def cursors_after(self, step: int) -> dict[str, int]:
        """Return each source's cursor after a step, by name."""
        cursors = self._interleaving.counts(self.rows_after(step) - self._first_row) + self._shift
        return dict(zip(self.names, cursors.tolist(), strict=True))

    def branch_at(self, step: int, learning_rate: float = 0.0) -> BranchPoint:
        """Return the state after `step`, including the cursors of sources that this run dropped."""
        cursors = {**self.origin.cursors, **dict(zip(self._keys, self.cursors_after(step).values(), strict=True))}
        shapes = list(self.origin.shapes)
        if self._shape is not None:
            if shapes and shapes[-1].shape.has_rows_of(self._shape):
                shapes.pop()
            shapes.append(ShapeEnd(self._shape, cursors))
        rows = self.rows_after(step)
        return replace(self.origin, step=step, rows=rows, cursors=cursors, learning_rate=learning_rate, shapes=shapes)


def _compute_weights(data: DataConfig, given: Sequence[float], keys: Sequence[str]) -> list[Fraction]:
    weights = [Fraction(str(weight)) for weight in given]
    if data.top_sources is not None:
        by_size = sorted((index for index, weight in enumerate(given) if weight), key=lambda at: -key_size(keys[at]))
        for index in by_size[data.top_sources :]:
            weights[index] = Fraction(0)
    if data.size_exponent:
        # Relative to the largest source in use, so that no power overflows.
        largest = max(key_size(key) for key, weight in zip(keys, weights, strict=True) if weight)
        factors = (Fraction(min(1.0, key_size(key) / largest) ** data.size_exponent) for key in keys)
        weights = [weight * factor for weight, factor in zip(weights, factors, strict=True)]
    return weights


def _as_whole_numbers(weights: Sequence[Fraction]) -> list[Fraction]:
    """Scale the weights to integers with a total small enough for 64-bit arithmetic, exactly if that is possible."""
    total, scale = sum(weights, Fraction(0)), math.lcm(*(weight.denominator for weight in weights))
    if total * scale <= MAX_FAST_DENOMINATOR:
        return [weight * scale for weight in weights]
    return [Fraction(math.ceil(weight / total * (MAX_FAST_DENOMINATOR // 2))) for weight in weights]


def _fill_to_caps(weights: Sequence[Fraction], room: Sequence[int], rows: int) -> list[Fraction]:
    """Divide `rows` in proportion to the weights, except that no source gets more than its `room` (as in UniMax)."""
    waiting = sorted((index for index, weight in enumerate(weights) if weight), key=lambda at: room[at] / weights[at])
    if (available := sum(room[index] for index in waiting)) < rows:
        raise UserError(
            f"data.max_epochs leaves {available:,} rows to read, and the steps need {rows:,}. Raise it, add data, or "
            "train for fewer steps."
        )
    quotas, total = [Fraction(0)] * len(weights), sum(weights, Fraction(0))
    for index in waiting:
        quotas[index] = Fraction(min(room[index], math.ceil(rows * weights[index] / total)))
        rows, total = rows - int(quotas[index]), total - weights[index]
    return quotas
