"""Reading a store in chunks of many rows, which each host keeps in a cache of bounded size.

The chunk size depends on the host's memory and on its fraction of the batch. It affects the number of requests, but
never the tokens that are returned.
"""

import itertools
import math
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt8

from blankverse.data_pipeline.sampling.shuffle import BLOCK_TOKENS, RowOrder
from blankverse.data_pipeline.sampling.stream import Slots, Spans, Stream
from blankverse.data_pipeline.sampling.windows import Windows

Bounds = tuple[int, int, Hashable]
"""The first slot and the end of a chunk, and the layout of its stream."""

# The rest of the cache holds finished chunks until they are evicted, and those of the batches being prefetched.
_PLANNED_FRACTION = 0.75
_MIN_CHUNK_ROWS = 4
_CHUNK_OVERHEAD_BYTES = 2048
_SLOTS_PER_LOAD = 2**24
_MIN_PAGE_DOCUMENTS = 4096


class SourceDemand(NamedTuple):
    """One host's demand for one source."""

    windows: Windows
    order: RowOrder
    weight: float
    row_bytes: float
    open_blocks: float
    """The number of the source's lanes that this host reads."""


def plan_chunks(demands: Sequence[SourceDemand], capacity: int) -> list[int]:
    """Return the number of rows per chunk for each source, or 0 for a source that is read row by row.

    A source's request rate is proportional to its weight over its memory, so the total is lowest when memory is
    proportional to the square root of the weight. Memory that a source cannot use goes to the others.
    """

    def whole_bytes(demand: SourceDemand) -> float:
        return len(demand.windows) * demand.row_bytes

    def useful_bytes(demand: SourceDemand) -> float:
        if not demand.order.has_blocks:
            return whole_bytes(demand)
        return demand.open_blocks * (demand.order.block_rows * demand.row_bytes + _CHUNK_OVERHEAD_BYTES)

    roots = {index: math.sqrt(demand.weight) for index, demand in enumerate(demands) if demand.weight}
    free_bytes = _PLANNED_FRACTION * capacity
    plan = [0] * len(demands)
    waiting = sorted(roots, key=lambda index: useful_bytes(demands[index]) / roots[index])
    remaining_roots = np.cumsum([roots[index] for index in reversed(waiting)])[::-1]
    for index, remaining_root in zip(waiting, remaining_roots, strict=True):
        demand, allowance = demands[index], free_bytes * (roots[index] / remaining_root)
        if whole_bytes(demand) <= allowance:
            plan[index] = max(1, BLOCK_TOKENS // demand.windows.stride)
            free_bytes -= whole_bytes(demand)
        elif demand.order.has_blocks:
            max_rows = int((allowance / demand.open_blocks - _CHUNK_OVERHEAD_BYTES) / demand.row_bytes)
            if max_rows >= min(_MIN_CHUNK_ROWS, demand.order.block_rows):
                plan[index] = math.ceil(demand.order.block_rows / math.ceil(demand.order.block_rows / max_rows))
                free_bytes -= min(allowance, useful_bytes(demand))
    return plan


class _Chunk(NamedTuple):
    """The contents of consecutive slots of the stream."""

    tokens: Int[np.ndarray, " tokens"]
    sentence_bits: UInt8[np.ndarray, " _"] | None
    bounds: Slots
    """The start of each of its documents, and the end of the last."""
    origin: int
    """The slot that `tokens[0]` would have if no gap came before it in the chunk."""

    @classmethod
    def from_span(cls, found: Spans, begin: int, gap: int) -> "_Chunk":
        """Copy one span, so that evicting the chunk frees its memory."""
        bits = None if found.sentence_starts is None else np.packbits(found.sentence_starts)
        bounds = np.append(found.starts, found.stops[-1])
        return cls(found.tokens.copy(), bits, bounds, min(begin, bounds.item(1) - gap))

    @property
    def nbytes(self) -> int:
        arrays = self.tokens, self.sentence_bits, self.bounds
        return _CHUNK_OVERHEAD_BYTES + sum(array.nbytes for array in arrays if array is not None)

    def cut(self, start: int, stop: int, gap: int) -> "_ChunkSlice":
        bounds = self.bounds
        first, last = int(bounds.searchsorted(start, "right")) - 1, int(bounds.searchsorted(stop)) - 1
        left = min(start, bounds.item(first + 1) - gap) - first * gap - self.origin
        right = min(stop, bounds.item(last + 1) - gap) - last * gap - self.origin
        marks = None
        if self.sentence_bits is not None:
            marks = np.unpackbits(self.sentence_bits[left // 8 : -(-right // 8)])[left % 8 :][: right - left]
        return _ChunkSlice(self.tokens[left:right], marks, bounds[first : last + 2])


class _ChunkSlice(NamedTuple):
    tokens: Int[np.ndarray, " tokens"]
    sentence_starts: UInt8[np.ndarray, " tokens"] | None
    bounds: Slots


class ChunkCache:
    """A thread-safe LRU cache. Each chunk is fetched once, by the first thread that asks for it."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.nbytes = capacity, 0
        self._chunks: OrderedDict[Bounds, _Chunk] = OrderedDict()
        self._loading: dict[Bounds, Future[_Chunk]] = {}
        self._lock = threading.Lock()

    def get(self, keys: Sequence[Bounds], stream: Stream) -> dict[Bounds, _Chunk]:
        found: dict[Bounds, _Chunk] = {}
        awaited: dict[Bounds, Future[_Chunk]] = {}
        claimed: list[Bounds] = []
        with self._lock:
            for key in dict.fromkeys(keys):
                if key in self._chunks:
                    self._chunks.move_to_end(key)
                    found[key] = self._chunks[key]
                    continue
                if key not in self._loading:
                    self._loading[key] = Future()
                    claimed.append(key)
                awaited[key] = self._loading[key]
        try:
            for key, chunk in _load(claimed, stream):
                self._add(key, chunk)
        except BaseException as error:
            with self._lock:
                for key in claimed:
                    if not awaited[key].done():
                        self._loading.pop(key).set_exception(error)
            raise
        return found | {key: future.result() for key, future in awaited.items()}

    def _add(self, key: Bounds, chunk: _Chunk) -> None:
        with self._lock:
            self._chunks[key] = chunk
            self.nbytes += chunk.nbytes
            while self.nbytes > self.capacity:
                self.nbytes -= self._chunks.popitem(last=False)[1].nbytes
            self._loading.pop(key).set_result(chunk)


def _load(keys: Sequence[Bounds], stream: Stream) -> Iterator[tuple[Bounds, _Chunk]]:
    """Read the chunks in groups, which bounds the memory of the copies that a read makes."""
    count = max(1, _SLOTS_PER_LOAD // max((end - begin for begin, end, _ in keys), default=1))
    for first in range(0, len(keys), count):
        group = keys[first : first + count]
        for key, found in zip(group, stream.read_each(*np.array([key[:2] for key in group]).T), strict=True):
            yield key, _Chunk.from_span(found, key[0], stream.gap)


class ReadAhead:
    """A `SpanReader` that serves the sources' rows from cached chunks. `demands` must be in stream order."""

    def __init__(self, stream: Stream, demands: Sequence[SourceDemand], cache: ChunkCache) -> None:
        self.gap, self.rearranged = stream.gap, stream.rearranged
        self._stream, self._cache = stream, cache
        shape, stride = demands[0].windows.shape, demands[0].windows.stride
        plan = plan_chunks(demands, cache.capacity)
        self.uncached = [
            demand.windows.name for demand, rows in zip(demands, plan, strict=True) if demand.weight and not rows
        ]
        # The arrays have an entry for each range of each source.
        self._range_starts, self._range_stops = np.concatenate([demand.windows.slots.bounds for demand in demands]).T
        counts = [len(demand.windows.slots.bounds) for demand in demands]
        self._chunk_slots = stride * np.repeat(plan, counts)
        block_slots = stride * np.repeat([demand.order.block_rows for demand in demands], counts)
        self._block_slots = np.maximum(block_slots, self._chunk_slots)
        # Blocks are aligned to the source's first row, so each range aligns its chunks to where that row would be.
        self._origins = self._range_starts - stride * np.concatenate(
            [demand.windows.rows_before[:-1] for demand in demands]
        )
        # A row's read starts before its window, and a read of other text may extend a few rows past it.
        self._lead = shape.slack + 1
        self._tails = 1 + np.minimum(self._chunk_slots // 8, 2 * shape.width + 512)
        documents = self._chunk_slots.max() * stream.store.num_documents / stream.store.num_tokens
        # Index pages that are much longer than a chunk usually locate it in one request.
        self._chunk_stream = stream.with_page_size(max(_MIN_PAGE_DOCUMENTS, 4 * int(documents)))

    def read(self, starts: Slots, stops: Slots) -> Spans:
        begins, ends = self._chunks_at(starts)
        is_cached = (begins <= starts) & (stops <= ends)
        if not is_cached.any():
            return self._stream.read(starts, stops)
        keys = list(zip(begins[is_cached].tolist(), ends[is_cached].tolist(), itertools.repeat(self._stream.layout)))
        chunks = self._cache.get(keys, self._chunk_stream)
        cached = (chunks[key] for key in keys)
        others = iter(() if is_cached.all() else self._stream.read_each(starts[~is_cached], stops[~is_cached]))
        slices = [
            (next(cached) if hit else _Chunk.from_span(next(others), start, self.gap)).cut(start, stop, self.gap)
            for hit, start, stop in zip(is_cached.tolist(), starts.tolist(), stops.tolist(), strict=True)
        ]
        entries = np.array([len(part.bounds) - 1 for part in slices])
        tokens = np.concatenate([part.tokens for part in slices])
        bounds = np.concatenate([part.bounds for part in slices])
        marks = [part.sentence_starts for part in slices if part.sentence_starts is not None]
        sentence_starts = np.concatenate(marks).view(bool) if marks else None
        return Spans.from_bounds(tokens, sentence_starts, bounds, entries, np.arange(len(slices)))

    def _chunks_at(self, starts: Slots) -> tuple[Slots, Slots]:
        """Return the bounds of the chunk in which each read starts. They are empty for a source without chunks."""
        index = np.maximum(np.searchsorted(self._range_starts, starts + 1, "right") - 1, 0)
        end, block, chunk = self._range_stops[index], self._block_slots[index], self._chunk_slots[index]
        blocks, within = np.divmod(np.minimum(starts + self._lead, end - 1) - self._origins[index], block)
        begins = within - within % np.maximum(chunk, 1)
        origins = self._origins[index] + blocks * block
        ends = np.minimum(origins + np.minimum(begins + chunk, block) + self._tails[index], end)
        begins = np.maximum(origins + begins, self._range_starts[index]) - self._lead
        return np.maximum(begins, 0), np.where(chunk > 0, ends, 0)
