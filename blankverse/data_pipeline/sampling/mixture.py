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


class Skip(NamedTuple):
    """The number of batches that a rollback passes over, and the first steps of the phases that they reach."""

    batches: int
    phases: Sequence[int] = ()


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
        skips: What a rollback passes over after each of some steps, by number.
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
    skips: Mapping[str, Skip] = field(default_factory=dict)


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


class _Segment(NamedTuple):
    """The rows from `start` on, which have the same weights. `interleaving` counts rows from `first_row`."""

    start: int
    weights: Sequence[Fraction]
    interleaving: Interleaving
    first_row: int
    shift: Rows

    def cursors(self, rows: int) -> Rows:
        return self.interleaving.counts(rows - self.first_row) + self.shift


class Mixture:
    """The sources of one phase.

    Attributes:
        reweighted_after: The steps after which a skip goes on with a later phase's weights.

    Args:
        keys: Each source's `source_key`, by name, in the order of the names.
        batches: The phase's batch sizes, or its only one.
        shape: The shape of its rows, if they are windows of a token store.
        cursor_at: Returns the cursor at which a source has been read for some number of epochs. A cap needs it.
        later: The first step and the settings of each later phase. A rollback that passes over batches of such a phase
            passes over that part of the mixture's schedule too, and goes on with the weights that follow it.
    """

    def __init__(
        self,
        data: DataConfig,
        keys: Mapping[str, str],
        batches: BatchSchedule | int,
        origin: BranchPoint,
        shape: RowShape | None = None,
        cursor_at: Callable[[str, float], int] | None = None,
        later: Sequence[tuple[int, DataConfig]] = (),
    ) -> None:
        self.names, self.origin, self._shape, self._cursor_at = sorted(keys), origin, shape, cursor_at
        self.batches = BatchSchedule(batches) if isinstance(batches, int) else batches
        self._keys = [cursor_key(keys[name]) for name in self.names]
        skips = sorted((int(after), skip) for after, skip in origin.skips.items())
        self._skips = [(after, skip) for after, skip in skips if after >= origin.step]
        self.reweighted_after = set[int]()

        # A skip in an earlier phase may have passed over the start of later ones.
        reached = max((first for after, skip in skips if after < origin.step for first in skip.phases), default=0)
        data = next((own for first, own in later if first == reached), data)
        cursors = np.array([origin.cursors.get(key, 0) for key in self._keys])
        self._segments = [self._make_segment(data, origin.rows, cursors, origin.step)]
        for after, skip in self._skips:
            if after >= (self.batches.last_step or math.inf):
                break
            passed = [(first, own) for first, own in later if first > reached and first in skip.phases]
            if passed:
                self.reweighted_after.add(after)
                reached, data = passed[-1]
            # The last segment divides what the skip has left under any caps.
            for first, own in [*passed, (after + skip.batches + 1, data)]:
                start = self.rows_after(after) + self.batches.rows(after, first - 1)
                self._segments.append(self._make_segment(own, start, self._segments[-1].cursors(start), after))
        self.weights = [float(weight) for weight in self._segments[0].weights]

    def _make_segment(self, data: DataConfig, start: int, cursors: Rows, after_step: int) -> _Segment:
        sources, is_legacy = data.training_sources(), bool(self.origin.legacy_sources)
        weights = _compute_weights(data, [sources[name].weight for name in self.names], self._keys)
        weights = weights if is_legacy else _as_whole_numbers(weights)
        # Rows are counted from the run's first, so that a phase with unchanged weights changes no row.
        interleaving, first_row = Interleaving(weights, is_chain=is_legacy), 0
        caps = {name: sources[name].max_epochs for name in self.names}
        if self._cursor_at is not None and self.batches.last_step is not None and any(caps.values()):
            # Without any skipped rows, so that a rollback does not change the steps before it.
            rows = self.batches.rows(after_step, self.batches.last_step)
            limits = [_UNLIMITED if cap is None else self._cursor_at(name, cap) for name, cap in caps.items()]
            room = np.clip(limits - cursors, 0, rows)
            if (interleaving.counts(start + rows) - interleaving.counts(start) > room).any():
                weights = _fill_to_caps(weights, room.tolist(), rows)
                interleaving, first_row = Interleaving(weights), start
        return _Segment(start, weights, interleaving, first_row, cursors - interleaving.counts(start - first_row))

    def _segment_at(self, row: int) -> _Segment:
        return next((one for one in reversed(self._segments) if one.start <= row), self._segments[0])

    def weights_at(self, step: int) -> list[float]:
        return [float(weight) for weight in self._segment_at(self.rows_after(step) - 1).weights]

    def rows_after(self, step: int) -> int:
        """Return the number of rows that have been read or passed over."""
        skipped = sum(self.batches.rows(after, after + skip.batches) for after, skip in self._skips if after < step)
        return self.origin.rows + self.batches.rows(self.origin.step, step) + skipped

    def numbers(self, step: int) -> Rows:
        """Return the position in the run of each of a step's rows."""
        return np.arange(-self.batches.rows(step - 1, step), 0) + self.rows_after(step)

    def locate(self, numbers: Rows) -> tuple[Rows, Rows]:
        """Return the source of each of one step's rows, and its cursor: the number of earlier rows from that source."""
        segment = self._segment_at(int(numbers.min(initial=_UNLIMITED)))
        sources, ranks = segment.interleaving.locate(numbers - segment.first_row)
        return sources.astype(np.int32), ranks + segment.shift[sources]

    def cursors_after(self, step: int) -> dict[str, int]:
        """Return each source's cursor after a step, by name."""
        rows = self.rows_after(step)
        return dict(zip(self.names, self._segment_at(rows).cursors(rows).tolist(), strict=True))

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
            f"data.max_epochs leaves {available:,} rows to read, and the steps need {rows:,}. Raise it, add data, "
            "train for fewer steps, or have a rollback pass over fewer batches."
        )
    quotas, total = [Fraction(0)] * len(weights), sum(weights, Fraction(0))
    for index in waiting:
        quotas[index] = Fraction(min(room[index], math.ceil(rows * weights[index] / total)))
        rows, total = rows - int(quotas[index]), total - weights[index]
    return quotas
