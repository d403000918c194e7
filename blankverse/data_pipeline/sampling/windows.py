"""Rows as fixed windows over a stream of slots. A document that crosses a window's edge continues in the next one."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from blankverse.data_pipeline.rows import NO_TOKEN, RawRows, RowShape
from blankverse.data_pipeline.sampling.mixture import TokenRanges
from blankverse.data_pipeline.sampling.shuffle import NEIGHBORS
from blankverse.data_pipeline.sampling.stream import Ranges, SpanReader, Spans, Stream
from blankverse.errors import UserError

Rows = Int[np.ndarray, " rows"]
NeighborStarts = Callable[[Rows, Rows], Rows]
"""Maps rows of a batch and neighbor numbers to the first slot of each neighbor's window, or -1 if it has none."""


class RowLocations(NamedTuple):
    """The positions of some rows, in slots of the stream.

    Attributes:
        starts, stops: The row's window.
        range_starts, range_stops: The training or held-out range that contains the row.
        source_starts, source_stops: The row's source.
        windows, epochs: As in `RawRows`.
    """

    starts: Rows
    stops: Rows
    range_starts: Rows
    range_stops: Rows
    source_starts: Rows
    source_stops: Rows
    windows: Rows
    epochs: Rows


class Windows:
    """The windows of one source, which is tokens [start, stop) of a stream's store.

    They cover the whole source, or only `ranges`, which are relative to its start. The last window of each range may be
    partly empty. Training rows read nothing outside the ranges. Held-out rows may take context from the whole source.
    """

    def __init__(
        self,
        stream: Stream,
        shape: RowShape,
        start: int,
        stop: int,
        name: str = "",
        ranges: TokenRanges | None = None,
        *,
        is_held_out: bool = False,
    ) -> None:
        tokens = start + np.array([(0, stop - start), *(ranges or [(0, stop - start)])])
        self.stream, self.shape, self.name = stream, shape, name
        self.stride = shape.width - shape.slack
        self.num_tokens = int(np.diff(tokens[1:]).sum())
        slots = stream.token_slots(tokens.ravel()).reshape(-1, 2)
        self.source, self.slots = slots[0], Ranges(slots[1:])
        self.readable = Ranges(slots[:1]) if is_held_out else self.slots
        self.rows_before = np.append(0, np.cumsum(-((self.slots.starts - self.slots.stops) // self.stride)))
        """The number of rows before each range, followed by the total."""

    def __len__(self) -> int:
        return int(self.rows_before[-1])

    def locate(self, indices: Rows, epochs: Rows | int = 0) -> RowLocations:
        """Locate windows in the stream. An index past the last window gives an empty row."""
        range_index = self.rows_before[:-1].searchsorted(indices, "right") - 1
        firsts, ends = self.slots.bounds[range_index].T
        starts = firsts + (indices - self.rows_before[range_index]) * self.stride
        edges = np.minimum([starts, starts + self.stride], ends)
        return RowLocations(*np.broadcast_arrays(*edges, firsts, ends, *self.source, indices, epochs))

    def read(self, indices: Rows, numbers: Rows, seed: int) -> RawRows:
        """Read the windows `indices`, as the rows with the given `numbers`."""
        sources = np.zeros(len(indices), np.int32)
        rows = read_rows(self.stream, self.shape, self.locate(indices), numbers, sources, seed, self.readable)
        return dataclasses.replace(rows, source_names=(self.name,))


class WindowTable:
    """The windows of several sources in one stream, as arrays, so that locating a batch does not loop over sources."""

    def __init__(self, sources: Sequence[Windows]) -> None:
        self.sources, self.stream = sources, sources[0].stream
        self.sizes = np.array(list(map(len, sources)))
        self.slots = Ranges.concatenate(windows.slots for windows in sources)
        self._first_rows = np.cumsum(self.sizes) - self.sizes
        self._rows_before = np.concatenate(
            [first + windows.rows_before[:-1] for first, windows in zip(self._first_rows, sources, strict=True)]
        )
        self._bounds = np.array([windows.source for windows in sources])

    def locate(self, sources: Rows, indices: Rows, epochs: Rows) -> RowLocations:
        rows, stride = self._first_rows[sources] + indices, self.sources[0].stride
        range_index = self._rows_before.searchsorted(rows, "right") - 1
        firsts, ends = self.slots.bounds[range_index].T
        starts = firsts + (rows - self._rows_before[range_index]) * stride
        lows, highs = self._bounds[sources].T
        return RowLocations(starts, np.minimum(starts + stride, ends), firsts, ends, lows, highs, indices, epochs)


def read_rows(
    stream: SpanReader,
    shape: RowShape,
    locations: RowLocations,
    numbers: Rows,
    sources: Rows,
    seed: int,
    readable: Ranges | None = None,
    neighbor_starts: NeighborStarts | None = None,
) -> RawRows:
    """Read rows. Only `readable` slots reach the objective, whether as `tokens`, `previous` or `other_text`."""
    readable = readable or Ranges(np.array([[0, locations.source_stops.max()]]))
    if shape.slack:
        rows, documents = _read_sentences(stream, readable, shape, locations)
    else:
        rows, documents = _read(stream, readable, shape.width, locations.starts, locations.stops)
    other_text = functools.partial(
        _other_text, stream, readable, locations, documents, neighbor_starts, shape.width - shape.slack
    )
    return dataclasses.replace(
        rows,
        numbers=numbers,
        sources=sources,
        windows=locations.windows,
        epochs=locations.epochs,
        seed=seed,
        other_text=other_text,
        is_rearranged=stream.rearranged.overlap(locations.starts, locations.stops) if stream.rearranged else None,
    )


class _Documents(NamedTuple):
    """The slots of each document that overlaps some rows."""

    firsts: Rows
    """For each row, the entry of its first document."""
    starts: Int[np.ndarray, " entries"]
    stops: Int[np.ndarray, " entries"]


def _read_sentences(
    stream: SpanReader, readable: Ranges, shape: RowShape, locations: RowLocations
) -> tuple[RawRows, _Documents]:
    """Read rows with each edge moved back to the start of its sentence, if that is within `shape.slack`.

    The rows on both sides of an edge reach the same decision.
    """
    edges = np.array([locations.starts, locations.stops])
    row = np.arange(len(locations.starts))[:, None]
    origins = np.where(
        edges[0] < edges[1], np.maximum(edges[0] - shape.slack, locations.range_starts), locations.range_stops
    )
    wide, documents = _read(stream, readable, shape.width + 1, origins, np.minimum(edges[1] + 1, locations.range_stops))
    is_inner = (locations.range_starts < edges) & (edges < locations.range_stops)
    columns = edges - origins
    reach = np.maximum(columns[..., None] - np.arange(shape.slack + 1), 0)
    can_cut = (wide.sentence_starts | ~wide.is_text)[row, reach]
    left, right = (columns - can_cut.argmax(axis=2) * is_inner)[..., None]

    is_kept = np.arange(shape.width) < right - left
    flat = np.minimum(left + np.arange(shape.width), shape.width) + row * (shape.width + 1)
    skipped_segments = np.maximum(wide.segments[row, left] - 1, 0)
    before = np.where(wide.segments[row, left - 1] == wide.segments[row, left], wide.tokens[row, left - 1], NO_TOKEN)
    rows = dataclasses.replace(
        wide,
        tokens=np.where(is_kept, wide.tokens.take(flat), NO_TOKEN),
        segments=(wide.segments.take(flat) - skipped_segments) * is_kept,
        sentence_starts=wide.sentence_starts.take(flat) & is_kept,
        is_cut=is_inner[1] & ~can_cut[1].any(axis=1),
        previous=np.where(left[:, 0] > 0, before[:, 0], wide.previous),
    )
    return rows, documents._replace(firsts=documents.firsts + skipped_segments[:, 0])


def _other_text(
    stream: SpanReader,
    readable: Ranges,
    locations: RowLocations,
    documents: _Documents,
    neighbor_starts: NeighborStarts | None,
    stride: int,
    rows: Rows,
    segments: Rows,
    draws: Float[np.ndarray, " rows"],
    width: int,
) -> RawRows:
    """Implement `OtherText`, given the rows that were read."""
    # Until the final read, positions are ranks among the readable slots.
    entries = documents.firsts[rows] + segments - 1
    low, high = map(readable.count_below, (locations.source_starts[rows], locations.source_stops[rows]))
    own_start, own_stop = map(readable.count_below, (documents.starts[entries], documents.stops[entries]))
    others = high - low - (own_stop - own_start)
    if not others.all():
        raise UserError(
            "the objective takes text from other documents, and there is only one. Give more files, or set how text is "
            "split: data.split=paragraph, or data.sentences=lines for one sentence per line."
        )
    starts = low + (draws * others).astype(np.int64)
    if neighbor_starts is not None:
        # The blocks that this host has cached are a uniform sample of the source, and cost no request.
        neighbor, offsets = np.divmod((draws * NEIGHBORS * stride).astype(np.int64), stride)
        waiting = np.arange(len(rows))
        for attempt in range(NEIGHBORS):
            firsts = neighbor_starts(rows[waiting], neighbor[waiting] + attempt)
            waiting, firsts = waiting[firsts >= 0], readable.count_below(firsts[firsts >= 0])
            slots = np.minimum(firsts + offsets[waiting], high[waiting] - 1)
            is_own = (own_start[waiting] <= slots) & (slots < own_stop[waiting])
            skipped = np.where(slots >= own_stop[waiting], (own_stop - own_start)[waiting], 0)
            starts[waiting[~is_own]] = (slots - skipped)[~is_own]
            waiting = waiting[is_own]
            if not len(waiting):
                break
    is_after = starts >= own_start
    starts = starts + is_after * (own_stop - own_start)
    first, end, to_slots = readable.locate(starts)
    low = np.maximum(first, np.where(is_after, own_stop, low))
    high = np.minimum(end, np.where(is_after, high, own_start))
    starts = np.maximum(low, np.minimum(starts, high - width))
    return _read(stream, readable, width, starts + to_slots, np.minimum(starts + width, high) + to_slots)[0]


def _read(stream: SpanReader, readable: Ranges, width: int, starts: Rows, stops: Rows) -> tuple[RawRows, _Documents]:
    # Column 0 is the slot before the window.
    tokens = np.full((len(starts), width + 1), NO_TOKEN, np.int32)
    segments, sentence_starts = np.zeros_like(tokens), np.zeros(tokens.shape, bool)
    filled = np.flatnonzero(starts < stops)
    zeros = np.zeros(len(starts), np.int32)
    documents = _Documents(zeros.astype(np.intp), zeros[:0], zeros[:0])
    if len(filled):
        origins, stops = starts[filled] - 1, stops[filled]
        spans = stream.read(np.maximum(origins, 0), stops)
        origin, stop = origins[spans.span_index], stops[spans.span_index]
        edges = np.clip([spans.starts, spans.stops - stream.gap, spans.stops], origin, stop) - origin
        # A document that overlaps only column 0 is not in the row.
        segment = _number_segments(spans, edges[2] > 1)
        documents = documents._replace(starts=spans.starts, stops=spans.stops)
        documents.firsts[filled] = np.flatnonzero(segment == 1)

        # The flattened rows are a repeating pattern of three runs: padding, a document's text, and its gap.
        edges += filled[spans.span_index] * (width + 1)
        lengths = np.diff(edges.T.ravel(), prepend=0, append=tokens.size)
        run_segments = np.append(np.outer(segment, np.array([0, 1, 1], np.int32)), np.int32(0))
        segments = np.repeat(run_segments, lengths).reshape(tokens.shape)
        is_text = np.repeat(np.arange(len(lengths)) % 3 == 1, lengths)
        tokens.ravel()[is_text] = spans.tokens
        if spans.sentence_starts is not None:
            sentence_starts.ravel()[is_text] = spans.sentence_starts
    previous = np.where((segments[:, 0] > 0) & readable.overlap(starts - 1, starts), tokens[:, 0], NO_TOKEN)
    text = tokens[:, 1:], segments[:, 1:], sentence_starts[:, 1:], zeros > 0, previous
    return RawRows(*text, numbers=zeros, sources=zeros, windows=zeros, epochs=zeros, seed=0), documents


def _number_segments(spans: Spans, is_counted: np.ndarray) -> Int[np.ndarray, " entries"]:
    """Number the counted entries of each span from 1."""
    counted = np.cumsum(is_counted, dtype=np.int32)
    first_entries = np.flatnonzero(np.diff(spans.span_index, prepend=-1))
    return counted - (counted - is_counted)[first_entries][spans.span_index]
