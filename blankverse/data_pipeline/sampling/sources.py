"""A run's stores, which all of its phases share, and how far a phase has come through each source."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from blankverse.configs.data import DataConfig
from blankverse.data_pipeline.rows import RowShape
from blankverse.data_pipeline.sampling.holdout import split_sources
from blankverse.data_pipeline.sampling.mixture import BranchPoint, TokenRanges
from blankverse.data_pipeline.sampling.read_ahead import ChunkCache
from blankverse.data_pipeline.sampling.remainder import Remainder, UnreadRows
from blankverse.data_pipeline.sampling.shuffle import RowOrder
from blankverse.data_pipeline.sampling.stream import Stream
from blankverse.data_pipeline.sampling.windows import Windows, WindowTable
from blankverse.data_pipeline.stores.store import TokenStore


class SourceProgress(NamedTuple):
    """What a source's cursors mean in one phase. The rest of an epoch that began in another shape comes first.

    Attributes:
        size: The number of rows in an epoch of the phase's shape.
        start: The cursor at which whole epochs of that shape begin. The remainder's rows are the ones before it.
        epoch: The number of the first of those epochs.
    """

    size: int
    start: int = 0
    epoch: int = 0
    remainder: Remainder | None = None

    def epochs(self, cursor: int) -> float:
        if self.remainder is not None and cursor < self.start:
            return self.epoch - self.remainder.fraction * (self.start - cursor) / len(self.remainder)
        return (self.epoch * self.size + cursor - self.start) / self.size

    def cursor_at(self, epochs: float) -> int:
        """Return the last cursor at which the source has been read for at most that many epochs."""
        if self.remainder is not None and epochs < self.epoch:
            return self.start - math.ceil((self.epoch - epochs) / self.remainder.fraction * len(self.remainder))
        return self.start + math.floor((epochs - self.epoch) * self.size)


class Sources:
    """Token stores as one stream, so that a batch's reads are concurrent across sources.

    Attributes:
        stores: The sources and the validation sets, by name.
        names: The names of the sources, sorted.
        origin: The run's starting point, with the held-out ranges of any new sources. It gains each order that a
            phase chooses.
        legacy: The names of the sets that keep the batches of format 1.
    """

    def __init__(self, data: DataConfig, stores: Mapping[str, TokenStore], seed: int, origin: BranchPoint) -> None:
        self.stores, self.seed, self._data = stores, seed, data
        self._orders = dict(origin.orders)
        self.splits, self.origin = split_sources(data, stores, dataclasses.replace(origin, orders=self._orders))
        self.names = sorted(self.splits)
        self.legacy = {name for name, split in self.splits.items() if split.key in origin.legacy_sources}
        if origin.legacy_sources:
            self.legacy |= stores.keys() - self.splits.keys()
        order = [*self.names, *(name for name in stores if name not in self.splits)]
        parts = [
            dataclasses.replace(stores[name], rearranged=()) if name in self.legacy else stores[name] for name in order
        ]
        edges = itertools.accumulate((store.num_tokens for store in parts), initial=0)
        self._bounds = dict(zip(order, itertools.pairwise(edges), strict=True))
        stream = Stream(TokenStore.concatenate(parts), 0)
        # All at once, since each round of lookups waits for the bucket.
        held_out = (self._shifted(name, split.held_out) for name, split in self.splits.items())
        stream.token_slots(np.array([*self._bounds.values(), *itertools.chain.from_iterable(held_out)]).ravel())
        self._stream = functools.cache(stream.with_layout)
        self.table = functools.cache(self._build_table)
        self.cache = ChunkCache(data.read_ahead_bytes)

    def held_out(self, names: Sequence[str], shape: RowShape) -> Windows | None:
        """Return the held-out rows of one or more sources, or all the rows of a validation set."""
        ranges = [self._bounds[names[0]]]
        if names[0] in self.splits:
            ranges = [bounds for name in names for bounds in self._shifted(name, self.splits[name].held_out)]
        return self._windows(names, shape, ranges, is_held_out=True) if ranges else None

    def trained(self, names: Sequence[str], shape: RowShape) -> Windows:
        ranges = [bounds for name in names for bounds in self._shifted(name, self.splits[name].trained)]
        return self._windows(names, shape, ranges, is_held_out=False)

    def order(self, name: str, windows: Windows) -> RowOrder:
        return RowOrder() if name in self.legacy else self._choose_order(len(windows), windows.stride)

    def _choose_order(self, rows: int, stride: int) -> RowOrder:
        return self._orders.setdefault(f"{rows}x{stride}", RowOrder.choose(self._data, rows, stride))

    def progress(self, source: int, shape: RowShape, origin: BranchPoint) -> SourceProgress:
        """Replay a source's earlier shapes, to find what is left of its epoch when a phase starts at `origin`."""
        name, store = self.names[source], self.stores[self.names[source]]
        cursor, epoch, tokens_per_document = 0, 0, store.num_tokens / store.num_documents
        unread: UnreadRows | None = None

        def reshape(shape: RowShape) -> Remainder | None:
            return Remainder(unread, shape, self._choose_order, tokens_per_document) if unread else None

        for earlier, end in _earlier_shapes(origin, self.splits[name].key, shape):
            rows, cursor = end - cursor, end
            if (remainder := reshape(earlier)) is not None:
                if rows < len(remainder):
                    unread = UnreadRows(remainder, remainder.order, self.seed, epoch, rows)
                    continue
                rows, epoch = rows - len(remainder), epoch + 1
            windows = self.table(earlier).sources[source]
            epoch, rows = divmod(epoch * len(windows) + rows, len(windows))
            unread = UnreadRows(windows, self.order(name, windows), self.seed, epoch, rows) if rows else None
        size, remainder = len(self.table(shape).sources[source]), reshape(shape)
        if remainder is None:
            return SourceProgress(size, cursor, epoch)
        return SourceProgress(size, cursor + len(remainder), epoch + 1, remainder)

    def _build_table(self, shape: RowShape) -> WindowTable:
        return WindowTable([self.trained([name], shape) for name in self.names])

    def _windows(self, names: Sequence[str], shape: RowShape, ranges: TokenRanges, *, is_held_out: bool) -> Windows:
        start, stop = self._bounds[names[0]][0], self._bounds[names[-1]][1]
        stream, own = self._stream(shape.gap, sentences=shape.sentences), [(a - start, b - start) for a, b in ranges]
        return Windows(stream, shape, start, stop, names[0] if len(names) == 1 else "", own, is_held_out=is_held_out)

    def _shifted(self, name: str, ranges: TokenRanges) -> TokenRanges:
        first = self._bounds[name][0]
        return [(first + start, first + stop) for start, stop in ranges]


def _earlier_shapes(origin: BranchPoint, key: str, current: RowShape) -> list[tuple[RowShape, int]]:
    """List the shapes in which a source was read before it was last read in the current one, each with its end."""
    ends: list[tuple[RowShape, int]] = []
    for shape, cursors in origin.shapes:
        if (end := cursors.get(key, 0)) > (ends[-1][1] if ends else 0):
            if ends and ends[-1][0].has_rows_of(shape):
                ends.pop()
            ends.append((shape, end))
    return ends[:-1] if ends and ends[-1][0].has_rows_of(current) else ends
