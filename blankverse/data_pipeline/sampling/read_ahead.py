"""Reading a store in chunks of many rows, which one host keeps in a cache of bounded size.

The chunks' size depends on the host's memory and on its share of the batch. It changes the number of requests, and
never the tokens that are returned.
"""

import math
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt8

from blankverse.data_pipeline.sampling.shuffle import BLOCK_TOKENS, RowOrder
from blankverse.data_pipeline.sampling.stream import Slots, Spans, Stream
from blankverse.data_pipeline.sampling.windows import Windows

Bounds = tuple[int, int]

# The rest of the cache holds finished chunks until they are evicted, and those of the batches being prefetched.
_PLANNED_SHARE = 0.75
_FEWEST_ROWS = 4
_CHUNK_OVERHEAD_BYTES = 2048
_SLOTS_A_LOAD = 2**24
_FEWEST_PAGE_DOCUMENTS = 4096


class SourceDemand(NamedTuple):
    """What one host reads of one source."""

    windows: Windows
    order: RowOrder
    weight: float
    row_bytes: float
    open_blocks: float
    """How many of the source's lanes reach this host."""


def plan_chunks(demands: Sequence[SourceDemand], capacity: int) -> list[int]:
    """The rows in a chunk of each source, or 0 for a source that is read row by row.

    A source's requests go as its weight over its memory, so their sum is least when the memory goes as the square root
    of the weight. What a source cannot use is passed on to the others.
    """

    def whole_bytes(demand: SourceDemand) -> float:
        return len(demand.windows) * demand.row_bytes

    def useful_bytes(demand: SourceDemand) -> float:
        if not demand.order.has_blocks:
            return whole_bytes(demand)
        return demand.open_blocks * (demand.order.block_rows * demand.row_bytes + _CHUNK_OVERHEAD_BYTES)

    roots = {at: math.sqrt(demand.weight) for at, demand in enumerate(demands) if demand.weight}
    room, plan = _PLANNED_SHARE * capacity, [0] * len(demands)
    waiting = sorted(roots, key=lambda at: useful_bytes(demands[at]) / roots[at])
    claims = np.cumsum([roots[at] for at in reversed(waiting)])[::-1]
    for at, claim in zip(waiting, claims, strict=True):
        demand, allowance = demands[at], room * (roots[at] / claim)
        if whole_bytes(demand) <= allowance:
            plan[at] = max(1, BLOCK_TOKENS // demand.windows.stride)
            room -= whole_bytes(demand)
        elif demand.order.has_blocks:
            most = int((allowance / demand.open_blocks - _CHUNK_OVERHEAD_BYTES) / demand.row_bytes)
            if most >= min(_FEWEST_ROWS, demand.order.block_rows):
                plan[at] = math.ceil(demand.order.block_rows / math.ceil(demand.order.block_rows / most))
                room -= min(allowance, useful_bytes(demand))
    return plan


class _Chunk(NamedTuple):
    """The contents of consecutive slots of the stream."""

    tokens: Int[np.ndarray, " tokens"]
    sentence_bits: UInt8[np.ndarray, " _"] | None
    bounds: Slots
    """Where each of its documents starts, and where the last ends."""
    origin: int
    """The slot that `tokens[0]` would have if no gap came before it in the chunk."""

    @classmethod
    def copied(cls, found: Spans, begin: int, gap: int) -> "_Chunk":
        """Copy one stretch, so that evicting it frees its memory."""
        bits = None if found.sentence_starts is None else np.packbits(found.sentence_starts)
        bounds = np.append(found.starts, found.stops[-1])
        return cls(found.tokens.copy(), bits, bounds, min(begin, bounds.item(1) - gap))

    @property
    def nbytes(self) -> int:
        arrays = self.tokens, self.sentence_bits, self.bounds
        return _CHUNK_OVERHEAD_BYTES + sum(array.nbytes for array in arrays if array is not None)

    def cut(self, start: int, stop: int, gap: int) -> "_Piece":
        bounds = self.bounds
        first, last = int(bounds.searchsorted(start, "right")) - 1, int(bounds.searchsorted(stop)) - 1
        left = min(start, bounds.item(first + 1) - gap) - first * gap - self.origin
        right = min(stop, bounds.item(last + 1) - gap) - last * gap - self.origin
        marks = None
        if self.sentence_bits is not None:
            marks = np.unpackbits(self.sentence_bits[left // 8 : -(-right // 8)])[left % 8 :][: right - left]
        return _Piece(self.tokens[left:right], marks, bounds[first : last + 2])


class _Piece(NamedTuple):
    tokens: Int[np.ndarray, " tokens"]
    sentence_starts: UInt8[np.ndarray, " tokens"] | None
    bounds: Slots


class ChunkCache:
    """A least-recently-used cache for any number of threads. Each chunk is fetched by the first that asks for it."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.nbytes = capacity, 0
        self._chunks: OrderedDict[Bounds, _Chunk] = OrderedDict()
        self._loading: dict[Bounds, Future[_Chunk]] = {}
        self._lock = threading.Lock()

    def get(self, wanted: Sequence[Bounds], stream: Stream) -> dict[Bounds, _Chunk]:
        found: dict[Bounds, _Chunk] = {}
        awaited: dict[Bounds, Future[_Chunk]] = {}
        claimed: list[Bounds] = []
        with self._lock:
            for key in dict.fromkeys(wanted):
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
    count = max(1, _SLOTS_A_LOAD // max((end - begin for begin, end in keys), default=1))
    for first in range(0, len(keys), count):
        group = keys[first : first + count]
        for key, found in zip(group, stream.read_each(*np.array(group).T), strict=True):
            yield key, _Chunk.copied(found, key[0], stream.gap)


class ReadAhead:
    """Reads what a `Stream` reads, but takes the sources' rows from cached chunks."""

    def __init__(self, stream: Stream, demands: Sequence[SourceDemand], cache: ChunkCache) -> None:
        """The demands are in the stream's order."""
        self.gap, self.rearranged, self._stream, self._cache = stream.gap, stream.rearranged, stream, cache
        shape, stride = demands[0].windows.shape, demands[0].windows.stride
        plan = plan_chunks(demands, cache.capacity)
        self.uncached = [one.windows.name for one, rows in zip(demands, plan, strict=True) if one.weight and not rows]
        # The arrays have an entry for each range of each source.
        self._firsts, self._ends = np.concatenate([one.windows.slots.bounds for one in demands]).T
        counts = [len(one.windows.slots.bounds) for one in demands]
        self._chunk_slots = stride * np.repeat(plan, counts)
        block_slots = stride * np.repeat([one.order.block_rows for one in demands], counts)
        self._block_slots = np.maximum(block_slots, self._chunk_slots)
        # Blocks count rows from the source's first, so a range lays out its chunks from where that row would be.
        self._origins = self._firsts - stride * np.concatenate([one.windows.rows_before[:-1] for one in demands])
        # A row's read starts before its window, and one of other text may go on for a few rows after it.
        self._lead = shape.slack + 1
        self._tails = 1 + np.minimum(self._chunk_slots // 8, 2 * shape.width + 512)
        documents = self._chunk_slots.max() * stream.store.num_documents / stream.store.num_tokens
        # Pages of the index that are much longer than a chunk usually locate it in one request.
        self._chunk_stream = stream.with_page_size(max(_FEWEST_PAGE_DOCUMENTS, 4 * int(documents)))

    def read(self, starts: Slots, stops: Slots) -> Spans:
        begins, ends = self._chunks_at(starts)
        is_cached = (begins <= starts) & (stops <= ends)
        if not is_cached.any():
            return self._stream.read(starts, stops)
        keys = list(zip(begins[is_cached].tolist(), ends[is_cached].tolist(), strict=True))
        chunks = self._cache.get(keys, self._chunk_stream)
        cached = (chunks[key] for key in keys)
        others = iter(() if is_cached.all() else self._stream.read_each(starts[~is_cached], stops[~is_cached]))
        pieces = [
            (next(cached) if hit else _Chunk.copied(next(others), start, self.gap)).cut(start, stop, self.gap)
            for hit, start, stop in zip(is_cached.tolist(), starts.tolist(), stops.tolist(), strict=True)
        ]
        entries = np.array([len(piece.bounds) - 1 for piece in pieces])
        bounds, after = np.concatenate([piece.bounds for piece in pieces]), np.cumsum(entries + 1)
        marks = [piece.sentence_starts for piece in pieces if piece.sentence_starts is not None]
        return Spans(
            np.concatenate([piece.tokens for piece in pieces]),
            np.concatenate(marks).view(bool) if marks else None,
            np.repeat(np.arange(len(pieces)), entries),
            np.delete(bounds, after - 1),
            np.delete(bounds, after - entries - 1),
        )

    def _chunks_at(self, starts: Slots) -> tuple[Slots, Slots]:
        """The bounds of the chunk in which each read starts. They are empty where the source has no chunks."""
        at = np.maximum(np.searchsorted(self._firsts, starts + 1, "right") - 1, 0)
        end, block, chunk = self._ends[at], self._block_slots[at], self._chunk_slots[at]
        blocks, within = np.divmod(np.minimum(starts + self._lead, end - 1) - self._origins[at], block)
        begins = within - within % np.maximum(chunk, 1)
        origins = self._origins[at] + blocks * block
        ends = np.minimum(origins + np.minimum(begins + chunk, block) + self._tails[at], end)
        begins = np.maximum(origins + begins, self._firsts[at]) - self._lead
        return np.maximum(begins, 0), np.where(chunk > 0, ends, 0)
