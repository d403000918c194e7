"""The grain loader. A batch is a pure function of the seed, the stores and the step, so the loader has no state."""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Sized
from typing import TypeVar

import grain
import numpy as np

from blankverse.configs.data import UNNAMED, DataConfig, source_section
from blankverse.data_pipeline.batches import BatchMaker, HostBatch, finish_batch
from blankverse.data_pipeline.rows import GOLDEN_RATIO
from blankverse.data_pipeline.sampling.holdout import split_sources
from blankverse.data_pipeline.sampling.mixture import BranchPoint, Mixture, source_key
from blankverse.data_pipeline.sampling.read_ahead import ChunkCache, ReadAhead, SourceDemand
from blankverse.data_pipeline.sampling.shuffle import RowOrder
from blankverse.data_pipeline.sampling.stream import Ranges, SpanReader, Stream
from blankverse.data_pipeline.sampling.windows import RowLocations, Windows, read_rows
from blankverse.data_pipeline.stores.store import TokenStore
from blankverse.errors import UserError
from blankverse.storage.files import json_hash

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
RowSelection = slice | np.ndarray
ALL_ROWS = slice(None)

# The same for every run, so that their validation losses can be compared.
VALIDATION_SEED = 0
_SAMPLED_ROWS = 64
_LOCAL_THREADS, _REMOTE_THREADS = 2, 8


class RowLoader(ABC):
    """The base class of loaders. Every `rows` argument selects the rows of a global batch that one host reads."""

    batch_size: int
    mixture: Mixture
    source_keys: dict[str, str]
    train_rows: Mapping[str, Sized]
    validation_rows: Mapping[str, Sized]
    """The held-out rows of each source and the rows of each separate validation set, by name."""

    @property
    @abstractmethod
    def fingerprints(self) -> dict[str, str]: ...

    def identity(self, max_rows: int) -> str:
        """Return a hash of the data that a validation reads."""
        rows = {name: min(len(held_out), max_rows) for name, held_out in self.validation_rows.items()}
        return json_hash([sorted(self.fingerprints.items()), sorted(rows.items())])[:16]

    @abstractmethod
    def batch(self, step: int, rows: RowSelection = ALL_ROWS) -> HostBatch:
        """Return the batch of one step. Steps count from 1."""

    @abstractmethod
    def validation(self, max_rows: int, rows: RowSelection = ALL_ROWS) -> dict[str, grain.MapDataset]:
        """Return the batches of each validation set, with at most `max_rows` rows from each."""

    @abstractmethod
    def describe(self, name: str) -> str:
        """Summarize a source or a validation set in one line for the log."""

    def check(self) -> None:  # noqa: B027
        """Let the objective reject data that it cannot use."""

    def scores(self, outputs: Mapping[str, Sequence[dict[str, np.ndarray]]]) -> dict[str, float]:
        """Compute the metrics that are not sums, from the model's outputs for each batch of some validation sets."""
        return {}

    def epochs_after(self, step: int) -> dict[str, float]:
        return {name: rows / len(self.train_rows[name]) for name, rows in self.mixture.cursors_after(step).items()}

    def training(self, first_step: int, last_step: int, rows: RowSelection = ALL_ROWS) -> grain.MapDataset:
        return grain.MapDataset.range(first_step, last_step + 1).map(functools.partial(self.batch, rows=rows))

    @contextlib.contextmanager
    def prefetch(self, batches: grain.MapDataset, place: Callable[[HostBatch], Item]) -> Iterator[Iterator[Item]]:
        """Iterate in order, while background threads build the next batches and `place` them on the devices."""
        options = grain.ReadOptions(num_threads=self._threads, prefetch_buffer_size=2 * self._threads)
        with contextlib.closing(iter(batches.map(place).to_iter_dataset(options))) as iterator:
            yield iterator

    @property
    def _threads(self) -> int:
        return _LOCAL_THREADS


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
    """Reads batches from token stores. `stores` holds both the sources and the validation sets, by name."""

    def __init__(
        self,
        data: DataConfig,
        stores: Mapping[str, TokenStore],
        maker: BatchMaker,
        *,
        batch_size: int,
        seed: int,
        origin: BranchPoint | None = None,
    ) -> None:
        self.stores, self.batch_size = stores, batch_size
        self._data, self._maker, self._seed = data, maker, seed
        splits, origin = split_sources(data, stores, origin or BranchPoint())
        self._legacy = {name for name, split in splits.items() if split.key in origin.legacy_sources}
        if origin.legacy_sources:
            self._legacy |= stores.keys() - splits.keys()
        # All stores share one stream, so that a batch's reads are concurrent across sources.
        parts = [
            dataclasses.replace(store, rearranged=()) if name in self._legacy else store
            for name, store in stores.items()
        ]
        self._shape = shape = maker.row_shape
        self._stream = Stream(TokenStore.concatenate(parts), shape.gap, sentences=shape.sentences)
        self.train_rows: dict[str, Windows] = {}
        self.validation_rows: dict[str, Windows] = {}
        bounds = itertools.pairwise(itertools.accumulate((store.num_tokens for store in parts), initial=0))
        for name, (start, stop) in zip(stores, bounds, strict=True):
            windows = functools.partial(Windows, self._stream, shape, start, stop, name)
            if name in splits:
                self.train_rows[name] = windows(splits[name].trained)
            if held_out := splits[name].held_out if name in splits else [(0, stop - start)]:
                self.validation_rows[name] = windows(held_out, is_held_out=True)
        self._trained_slots = Ranges.concatenate(rows.slots for rows in self.train_rows.values())
        self.source_keys = {
            name: source_key(stores[name], rows.num_tokens, by_sentence=shape.sentences)
            for name, rows in self.train_rows.items()
        }
        orders = {
            self.source_keys[name]: RowOrder.choose(data, len(rows), rows.stride)
            for name, rows in self.train_rows.items()
        } | dict(origin.orders)
        self.orders = {name: orders[key] for name, key in self.source_keys.items()}
        self.mixture = Mixture(data, self.source_keys, batch_size, dataclasses.replace(origin, orders=orders))
        self._has_blocks = any(order.has_blocks for order in self.orders.values())
        self._validation_cache = _BatchCache(data.read_ahead_bytes // 4)

    @property
    def fingerprints(self) -> dict[str, str]:
        return {name: store.fingerprint for name, store in self.stores.items()}

    def check(self) -> None:
        """Let the objective check a sample of each source's training rows, and of each separate validation set."""
        for name, windows in (self.validation_rows | self.train_rows).items():
            try:
                check_windows(windows, self._maker)
            except UserError as error:
                raise error if name == UNNAMED else UserError(f"in the data named {name}, {error}") from None

    def batch(self, step: int, rows: RowSelection = ALL_ROWS) -> HostBatch:
        """Read one step's batch row by row. `training` returns the same batches with far fewer requests."""
        return self._batch(self._stream, step, rows)

    def training(self, first_step: int, last_step: int, rows: RowSelection = ALL_ROWS) -> grain.MapDataset:
        cache = ChunkCache(self._data.read_ahead_bytes)
        stages = sorted({first_step, *(step for step in self._data.stages if first_step < step <= last_step)})
        readers = [ReadAhead(self._stream, self._demands(step, rows), cache) for step in stages]
        self._warn_uncached(readers)
        return grain.MapDataset.range(first_step, last_step + 1).map(
            lambda step: self._batch(readers[bisect.bisect_right(stages, step) - 1], step, rows)
        )

    def _warn_uncached(self, readers: Sequence[ReadAhead]) -> None:
        names = {name for reader in readers for name in reader.uncached if self._is_remote(name)}
        if names:
            logger.warning(
                "%s will be read from the bucket row by row, at up to three requests each. A larger "
                "data.read_ahead_mib would prevent that; a run with a full shuffle needs room for the whole source",
                source_section(min(names)) if len(names) == 1 else f"{len(names):,} sources",
            )

    def _batch(self, reader: SpanReader, step: int, rows: RowSelection) -> HostBatch:
        numbers, sources, cursors = self._locate_rows(step, rows)
        locations = np.empty((len(RowLocations._fields), len(numbers)), np.int64)
        for windows, order, mask in self._by_source(sources):
            indices = order.indices(cursors[mask], len(windows), self._seed)
            locations[:, mask] = windows.locate(indices, cursors[mask] // len(windows))
        neighbor_starts = functools.partial(self._neighbor_starts, sources, cursors) if self._has_blocks else None
        raw = read_rows(
            reader,
            self._shape,
            RowLocations(*locations),
            numbers,
            sources,
            self._seed,
            self._trained_slots,
            neighbor_starts,
        )
        return finish_batch(self._maker, dataclasses.replace(raw, source_names=self.mixture.names))

    def _locate_rows(self, step: int, rows: RowSelection) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the number, source and cursor of some of a step's rows. A block shuffle sorts the batch by lane."""
        if not self._has_blocks:
            numbers = self.mixture.rows_after(step - 1) + np.arange(self.batch_size)[rows]
            return numbers, *self.mixture.locate(numbers)
        sources, cursors = self.mixture.locate_step(step)
        keys = np.empty_like(cursors)
        for windows, order, mask in self._by_source(sources):
            keys[mask] = order.batch_keys(cursors[mask], len(windows))
        chosen = np.argsort(keys, kind="stable")[rows]
        return self.mixture.row_numbers(step, sources[chosen], cursors[chosen]), sources[chosen], cursors[chosen]

    def _by_source(self, sources: np.ndarray) -> Iterator[tuple[Windows, RowOrder, np.ndarray]]:
        for source in np.unique(sources):
            name = self.mixture.names[source]
            yield self.train_rows[name], self.orders[name], sources == source

    def _neighbor_starts(
        self, sources: np.ndarray, cursors: np.ndarray, rows: np.ndarray, neighbor: np.ndarray
    ) -> np.ndarray:
        starts = np.full(len(rows), -1)
        for windows, order, mask in self._by_source(sources[rows]):
            if order.has_blocks:
                others = order.neighbors(cursors[rows[mask]], len(windows), neighbor[mask])
                starts[mask] = windows.locate(order.indices(others, len(windows), self._seed)).starts
        return starts

    def _demands(self, step: int, rows: RowSelection) -> list[SourceDemand]:
        """Return what the host that reads `rows` needs from each source, under that step's weights."""
        positions = np.arange(self.batch_size)[rows]
        weights = self._data.weights_at(step)
        # A lane's position varies by a few rows, and by more in a mixture, so lanes near an edge reach two hosts.
        runs = 1 + np.count_nonzero(np.diff(positions) != 1)
        sources = np.count_nonzero(list(weights.values()))
        fraction = min(1.0, (len(positions) + runs * 4 * math.sqrt(sources)) / self.batch_size)
        demands = []
        for name, windows in self.train_rows.items():
            store, order = self.stores[name], self.orders[name]
            token_bytes = store.pair(0).dtype.itemsize + 8 * store.num_documents / store.num_tokens
            row_bytes = windows.stride * (token_bytes + self._shape.sentences / 8)
            demands.append(SourceDemand(windows, order, weights[name], row_bytes, fraction * order.lanes))
        return demands

    def validation(self, max_rows: int, rows: RowSelection = ALL_ROWS) -> dict[str, grain.MapDataset]:
        sets = {}
        positions = np.arange(self.batch_size)[rows].tobytes()
        for name, windows in self.validation_rows.items():
            spread = name not in self._legacy
            sets[name] = evaluation_batches(windows, self._maker, self.batch_size, max_rows, rows, spread=spread)
            if self._is_remote(name):
                sets[name] = self._validation_cache.wrap((name, max_rows, positions), sets[name])
        return sets

    def describe(self, name: str) -> str:
        held_out = self.validation_rows[name].num_tokens if name in self.validation_rows else 0
        line = f"{self.stores[name].num_documents:,} document(s), {held_out:,} tokens held out"
        if windows := self.train_rows.get(name):
            line += f", {windows.num_tokens:,} in {len(windows):,} rows to train on"
            if (order := self.orders[name]).has_blocks:
                line += f", shuffled in blocks of {order.block_rows:,}"
        return line

    def _is_remote(self, name: str) -> bool:
        return self.stores[name].pair(0).folder.is_remote

    @property
    def _threads(self) -> int:
        return _REMOTE_THREADS if any(map(self._is_remote, self.stores)) else _LOCAL_THREADS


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
