"""The grain loader of token stores. It has no state, so any step's batch can be read at any time."""

import copy
import dataclasses
import functools
import itertools
import logging
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence

import grain
import numpy as np

from blankverse.configs.batch_schedule import BatchSchedule
from blankverse.configs.data import UNNAMED, DataConfig, source_section
from blankverse.data_pipeline.batches import BatchMaker, HostBatch, finish_batch
from blankverse.data_pipeline.origins import DocumentOrigin, DocumentTracer
from blankverse.data_pipeline.row_loader import ALL_ROWS, OTHER_SOURCES, VALIDATION_SEED, RowLoader, RowSelection
from blankverse.data_pipeline.rows import GOLDEN_RATIO, RowShape
from blankverse.data_pipeline.sampling.mixture import BranchPoint, Mixture, source_key
from blankverse.data_pipeline.sampling.read_ahead import ReadAhead, SourceDemand
from blankverse.data_pipeline.sampling.remainder import Pieces, Remainder, join_pieces
from blankverse.data_pipeline.sampling.shuffle import RowOrder, Rows
from blankverse.data_pipeline.sampling.sources import Sources
from blankverse.data_pipeline.sampling.stream import SpanReader
from blankverse.data_pipeline.sampling.windows import Windows, read_rows
from blankverse.data_pipeline.stores.store import TokenStore
from blankverse.errors import UserError

logger = logging.getLogger(__name__)

Readers = Callable[[RowShape], SpanReader]

_SAMPLED_ROWS = 64
_REMOTE_THREADS = 8


class _BatchCache:
    """A cache of validation batches, which are the same at every validation and slow to read from a bucket.

    It keeps the first batches that fit. Eviction would not help, since they are always read in the same order.
    """

    def __init__(self, capacity: int) -> None:
        self._free_bytes = capacity
        self._batches: dict[tuple[Hashable, int], HostBatch] = {}
        self._lock = threading.Lock()

    def wrap(self, key: Hashable, batches: grain.MapDataset) -> grain.MapDataset:
        """Return a cached view of `batches`. Datasets with the same key must be equal."""

        def get(index: int) -> HostBatch:
            if (cached := self._batches.get((key, index))) is not None:
                return cached
            batch: HostBatch = batches[index]
            size = sum(array.nbytes for array in batch.arrays.values())
            with self._lock:
                if size <= self._free_bytes:
                    self._batches[key, index] = batch
                    self._free_bytes -= size
            return batch

        return grain.MapDataset.range(len(batches)).map(get)


class Loader(RowLoader):
    """Reads the batches of one phase, which starts at `origin`.

    `stores` holds both the sources and the validation sets, by name. The phases of a run share them, as `Sources`.
    `later` is as in `Mixture`.
    """

    def __init__(
        self,
        data: DataConfig,
        stores: Mapping[str, TokenStore] | Sources,
        maker: BatchMaker,
        *,
        batch_size: BatchSchedule | int,
        seed: int,
        origin: BranchPoint | None = None,
        later: Sequence[tuple[int, DataConfig]] = (),
    ) -> None:
        if not isinstance(stores, Sources):
            stores = Sources(data, stores, seed, origin or BranchPoint())
            origin = stores.origin
        self.sources, self.stores, origin = stores, stores.stores, origin or stores.origin
        self._maker, self._seed, self._shape = maker, seed, maker.row_shape
        names, shape = self.sources.names, self._shape
        self._table = self.sources.table(shape)
        self.train_rows: dict[str, Windows] = dict(zip(names, self._table.sources, strict=True))
        self.source_keys = {
            name: source_key(self.stores[name], rows.num_tokens, by_sentence=shape.sentences)
            for name, rows in self.train_rows.items()
        }
        self.progress = {name: self.sources.progress(index, shape, origin) for index, name in enumerate(names)}
        self.mixture = Mixture(
            data,
            self.source_keys,
            batch_size,
            origin,
            shape,
            lambda name, epochs: self.progress[name].cursor_at(epochs),
            later,
        )
        self.orders = {name: self.sources.order(name, rows) for name, rows in self.train_rows.items()}
        self._remainders = [one.remainder for one in self.progress.values()]
        self._first_cursors, self._first_epochs = np.array([(one.start, one.epoch) for one in self.progress.values()]).T
        self._orders = np.array([(order.block_rows, order.lanes) for order in self.orders.values()])
        orders = [*self.orders.values(), *(remainder.order for remainder in self._remainders if remainder)]
        self._has_blocks = any(order.has_blocks for order in orders)

        by_size = sorted(names, key=lambda name: -self.train_rows[name].num_tokens)
        self.pooled = sorted(by_size[data.reported_sources :])
        pooled = set(self.pooled)
        self._groups = {name: [name] for name in self.stores if name not in pooled}
        if self.pooled:
            self._groups[OTHER_SOURCES] = list(self.pooled)
        self.validation_rows: dict[str, Windows] = {
            group: rows for group, own in self._groups.items() if (rows := self.sources.held_out(own, shape))
        }
        self._validation_cache = _BatchCache(data.read_ahead_bytes // 4)

    @property
    def fingerprints(self) -> dict[str, str]:
        return {name: store.fingerprint for name, store in self.stores.items()}

    def epochs_after(self, step: int) -> dict[str, float]:
        return {name: self.progress[name].epochs(cursor) for name, cursor in self.mixture.cursors_after(step).items()}

    def check(self) -> None:
        """Let the objective check a sample of each source's training rows, and of each separate validation set."""
        for group, names in self._groups.items():
            is_source = names[0] in self.train_rows
            windows = self.sources.trained(names, self._shape) if is_source else self.validation_rows[group]
            try:
                check_windows(windows, self._maker)
            except UserError as error:
                raise error if group == UNNAMED else UserError(f"in the data named {group}, {error}") from None

    def batch(self, step: int, rows: RowSelection = ALL_ROWS) -> HostBatch:
        """Read one step's batch row by row. `training` returns the same batches with far fewer requests."""
        return self._batch(lambda shape: self.sources.table(shape).stream, step, rows)

    def find_documents(self, step: int) -> list[list[DocumentOrigin]]:
        traced, tracer = copy.copy(self), DocumentTracer(self._table.stream.store, self._shape)
        traced._maker = tracer
        return tracer.origins(
            traced._batch(lambda shape: tracer.reader(self.sources.table(shape).stream), step, ALL_ROWS)
        )

    def training(self, first_step: int, last_step: int, rows: RowSelection = ALL_ROWS) -> grain.MapDataset:
        """Return the batches of a range of steps, which must all have the same batch size."""
        shapes = {self._shape, *(self._old_shape(remainder) for remainder in self._remainders if remainder)}
        readers = {shape: self._read_ahead(shape, first_step, rows) for shape in shapes}
        if names := {name for reader in readers.values() for name in reader.uncached if self._is_remote(name)}:
            logger.warning(
                "%s will be read from the bucket row by row, at up to three requests each. A larger "
                "data.read_ahead_mib would prevent that; a run with a full shuffle needs room for the whole source",
                source_section(min(names)) if len(names) == 1 else f"{len(names):,} sources",
            )
        steps = grain.MapDataset.range(first_step, last_step + 1)
        return steps.map(lambda step: self._batch(readers.__getitem__, step, rows))

    def _batch(self, readers: Readers, step: int, rows: RowSelection) -> HostBatch:
        numbers, sources, cursors = self._locate_rows(step, rows)
        by_shape = defaultdict[RowShape, list[int]](list)
        is_remainder = cursors < 0
        for row in np.flatnonzero(is_remainder).tolist():
            by_shape[self._old_shape(self._get_remainder(sources[row]))].append(row)
        if not by_shape:
            return self._make_whole_rows(readers(self._shape), numbers, sources, cursors)
        parts = [
            (own, self._make_remainder_rows(readers(shape), shape, numbers[own], sources[own], cursors[own]))
            for shape, own in by_shape.items()
        ]
        if whole := np.flatnonzero(~is_remainder).tolist():
            batch = self._make_whole_rows(readers(self._shape), numbers[whole], sources[whole], cursors[whole])
            parts.append((whole, batch))
        return _interleave_batches(parts)

    def _locate_rows(self, step: int, rows: RowSelection) -> tuple[Rows, Rows, Rows]:
        """Return the number, source and position of some of a step's rows. A block shuffle sorts the batch by lane.

        A position counts from the start of the source's whole epochs in this shape, and so is negative in a remainder.
        """
        numbers = self.mixture.numbers(step) if self._has_blocks else self.mixture.numbers(step)[rows]
        sources, cursors = self.mixture.locate(numbers)
        positions = cursors - self._first_cursors[sources]
        if not self._has_blocks:
            return numbers, sources, positions
        keys = self._order(sources).batch_keys(positions, self._table.sizes[sources])
        for source in np.unique(sources[positions < 0]):
            remainder, own = self._get_remainder(source), (sources == source) & (positions < 0)
            keys[own] = remainder.order.batch_keys(positions[own] + len(remainder), len(remainder))
        chosen = np.lexsort((sources, keys))[rows]
        return numbers[chosen], sources[chosen], positions[chosen]

    def _make_whole_rows(self, reader: SpanReader, numbers: Rows, sources: Rows, positions: Rows) -> HostBatch:
        table, sizes = self._table, self._table.sizes[sources]
        cursors = self._first_epochs[sources] * sizes + positions
        locations = table.locate(sources, self._order(sources).indices(cursors, sizes, self._seed), cursors // sizes)
        neighbor_starts = functools.partial(self._neighbor_starts, sources, cursors) if self._has_blocks else None
        raw = read_rows(reader, self._shape, locations, numbers, sources, self._seed, table.slots, neighbor_starts)
        return finish_batch(self._maker, dataclasses.replace(raw, source_names=self.mixture.names))

    def _make_remainder_rows(
        self, reader: SpanReader, old_shape: RowShape, numbers: Rows, sources: Rows, positions: Rows
    ) -> HostBatch:
        indices, epochs, found = np.empty_like(numbers), self._first_epochs[sources] - 1, []
        for source in np.unique(sources):
            remainder, own = self._get_remainder(source), np.flatnonzero(sources == source)
            cursors = positions[own] + (remainder.epoch + 1) * len(remainder)
            indices[own] = remainder.order.indices(cursors, len(remainder), self._seed)
            pieces = remainder.pieces(indices[own])
            found.append(pieces._replace(rows=own[pieces.rows]))
        merged = np.concatenate(found, axis=1)
        pieces = Pieces(*merged[:, merged[0].argsort(kind="stable")])
        table, row = self.sources.table(old_shape), pieces.rows
        locations = table.locate(sources[row], pieces.windows, epochs[row])
        old = read_rows(reader, old_shape, locations, numbers[row], sources[row], self._seed, table.slots)
        template = dataclasses.replace(
            old, numbers=numbers, sources=sources, windows=indices, epochs=epochs, source_names=self.mixture.names
        )
        raw, dropped = join_pieces(old, pieces, self._shape, template)
        batch = finish_batch(self._maker, raw)
        if not dropped:
            return batch
        total = batch.counters.get("dropped_tokens", 0) + dropped
        return HostBatch(batch.arrays, batch.counters | {"dropped_tokens": total})

    def _get_remainder(self, source: int) -> Remainder:
        remainder = self._remainders[source]
        assert remainder is not None
        return remainder

    def _old_shape(self, remainder: Remainder) -> RowShape:
        shape = remainder.windows.shape
        return dataclasses.replace(shape, sentences=bool(shape.slack) or self._shape.sentences)

    def _order(self, sources: Rows) -> RowOrder:
        return RowOrder(*self._orders[sources].T)

    def _neighbor_starts(self, sources: Rows, cursors: Rows, rows: Rows, neighbor: Rows) -> Rows:
        sources, order, sizes = sources[rows], self._order(sources[rows]), self._table.sizes[sources[rows]]
        others = order.neighbors(cursors[rows], sizes, neighbor)
        starts = self._table.locate(sources, order.indices(others, sizes, self._seed), others // sizes).starts
        return np.where(order.block_rows > 1, starts, -1)

    def _read_ahead(self, shape: RowShape, step: int, rows: RowSelection) -> ReadAhead:
        """Plan the chunks of the host that reads `rows`, for the sources that give windows of this shape."""
        size, weights, table = self.mixture.batches.at(step), self.mixture.weights_at(step), self.sources.table(shape)
        positions = np.arange(size)[rows]
        # A lane's position varies by a few rows, and by more in a mixture, so lanes near an edge reach two hosts.
        runs = 1 + np.count_nonzero(np.diff(positions) != 1)
        fraction = min(1.0, (len(positions) + runs * 4 * math.sqrt(np.count_nonzero(weights))) / size)
        demands = []
        for windows, weight, remainder in zip(table.sources, weights, self._remainders, strict=True):
            store, order = self.stores[windows.name], self.sources.order(windows.name, windows)
            is_read = shape == self._shape or (remainder is not None and self._old_shape(remainder) == shape)
            token_bytes = store.pair(0).dtype.itemsize + 8 * store.num_documents / store.num_tokens
            row_bytes = windows.stride * (token_bytes + shape.sentences / 8)
            demands.append(SourceDemand(windows, order, weight * is_read, row_bytes, fraction * order.lanes))
        return ReadAhead(table.stream, demands, self.sources.cache)

    def validation(self, max_rows: int, rows: RowSelection = ALL_ROWS) -> dict[str, grain.MapDataset]:
        sets = {}
        positions = np.arange(self.batch_size)[rows].tobytes()
        for name, windows in self.validation_rows.items():
            spread = name not in self.sources.legacy
            sets[name] = evaluation_batches(windows, self._maker, self.batch_size, max_rows, rows, spread=spread)
            if any(map(self._is_remote, self._groups[name])):
                sets[name] = self._validation_cache.wrap((name, max_rows, positions), sets[name])
        return sets

    def describe(self, name: str) -> str:
        names = self._groups[name]
        held_out = self.validation_rows[name].num_tokens if name in self.validation_rows else 0
        line = f"{sum(self.stores[one].num_documents for one in names):,} document(s), {held_out:,} tokens held out"
        if trained := [self.train_rows[one] for one in names if one in self.train_rows]:
            line += f", {sum(rows.num_tokens for rows in trained):,} in {sum(map(len, trained)):,} rows to train on"
            if name in self.orders and self.orders[name].has_blocks:
                line += f", shuffled in blocks of {self.orders[name].block_rows:,}"
        return line

    def describe_remainders(self) -> str | None:
        weights = zip(self.mixture.weights, self._remainders, self.mixture.names, strict=True)
        unfinished = [(weight, name, remainder) for weight, remainder, name in weights if weight and remainder]
        if not unfinished:
            return None
        _, name, remainder = max(unfinished, key=lambda entry: entry[0])
        if (length := remainder.sample_run_length()) > remainder.stride / 2:
            return None
        return (
            f"the rest of epoch {remainder.epoch + 1} of {name or 'the data'} lies between rows that have been read, "
            f"so its next {len(remainder):,} rows are packed from passages of about {length:,.0f} tokens"
        )

    def _is_remote(self, name: str) -> bool:
        return self.stores[name].pair(0).folder.is_remote

    @property
    def _threads(self) -> int:
        return _REMOTE_THREADS if any(map(self._is_remote, self.stores)) else super()._threads


def _interleave_batches(parts: Sequence[tuple[list[int], HostBatch]]) -> HostBatch:
    """Merge batches, each of which comes with the positions of its rows in the result."""
    order = np.argsort([row for rows, _ in parts for row in rows])
    arrays = {name: np.concatenate([batch.arrays[name] for _, batch in parts])[order] for name in parts[0][1].arrays}
    counters = Counter[str]()
    for _, batch in parts:
        counters.update(batch.counters)
    return HostBatch(arrays, dict(counters))


def check_windows(windows: Windows, maker: BatchMaker) -> None:
    indices = np.unique(np.linspace(0, len(windows) - 1, _SAMPLED_ROWS).astype(np.int64))
    maker.check_sample(windows.read(indices, np.arange(len(indices)), VALIDATION_SEED))


def evaluation_batches(
    windows: Windows,
    maker: BatchMaker,
    batch_size: int,
    max_rows: int,
    rows: RowSelection = ALL_ROWS,
    draw: int = 0,
    *,
    spread: bool = False,
) -> grain.MapDataset:
    """Batch up to `max_rows` windows, each once, and pad the last batch with empty rows.

    The same `draw` gives the same corruption. Windows are taken in order or, with `spread`, in an order whose every
    prefix covers the set evenly.
    """
    size = len(windows)
    count = min(size, max_rows)
    stride = _golden_stride(size) if spread else 1

    def read(first: int) -> HostBatch:
        numbers = first + np.arange(batch_size)[rows]
        indices = np.where(numbers < count, numbers * stride % size, size)
        raw = windows.read(indices, numbers, VALIDATION_SEED + draw)
        return finish_batch(maker, dataclasses.replace(raw, is_evaluation=True))

    return grain.MapDataset.range(0, count, batch_size).map(read)


def _golden_stride(size: int) -> int:
    """Return a stride near `size` over the golden ratio, whose multiples modulo `size` reach every index."""
    return next(step for step in itertools.count(size * GOLDEN_RATIO >> 64) if math.gcd(step, size) == 1)
