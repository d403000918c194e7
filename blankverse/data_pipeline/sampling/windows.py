"""Rows as fixed windows over a stream of slots. A document that crosses a window's edge goes on in the next."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from blankverse.data_pipeline.rows import NO_TOKEN, RawRows, RowShape
from blankverse.data_pipeline.sampling.mixture import TokenRanges
from blankverse.data_pipeline.sampling.shuffle import NEIGHBOURS
from blankverse.data_pipeline.sampling.stream import Ranges, SpanReader, Spans, Stream
from blankverse.errors import UserError

Rows = Int[np.ndarray, " rows"]
Nearby = Callable[[Rows, Rows], Rows]
"""For some of a batch's rows, the first slot of the given neighbour's window, or -1 for a row with no neighbours."""


class RowLocations(NamedTuple):
    """Where some rows are, in slots of the stream."""

    starts: Rows
    stops: Rows
    firsts: Rows
    ends: Rows
    """The bounds of the range of slots that the row is in."""
    source_starts: Rows
    source_stops: Rows
    windows: Rows
    epochs: Rows


class Windows:
    """The windows of a source, which is tokens [start, stop) of a stream's store.

    They cover the source, or only `ranges` of it, counted from its start. The last window of each range may be partly
    empty. Nothing outside the ranges is read, unless they are held out: such rows may borrow from the whole source.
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
        self.stream, self.shape, self.name, self.stride = stream, shape, name, shape.width - shape.slack
        self.num_tokens = int(np.diff(tokens[1:]).sum())
        slots = stream.token_slots(tokens.ravel()).reshape(-1, 2)
        self._source, self.slots = slots[0], Ranges(slots[1:])
        self.readable = Ranges(slots[:1]) if is_held_out else self.slots
        self.rows_before = np.append(0, np.cumsum(-((self.slots.starts - self.slots.stops) // self.stride)))
        """For each range, and then for the end."""

    def __len__(self) -> int:
        return int(self.rows_before[-1])

    def locate(self, indices: Rows, epochs: Rows | int = 0) -> RowLocations:
        """An index past the last window gives no slots."""
        at = self.rows_before[:-1].searchsorted(indices, "right") - 1
        firsts, ends = self.slots.bounds[at].T
        starts = firsts + (indices - self.rows_before[at]) * self.stride
        edges = np.minimum([starts, starts + self.stride], ends)
        return RowLocations(*np.broadcast_arrays(*edges, firsts, ends, *self._source, indices, epochs))

    def read(self, indices: Rows, numbers: Rows, seed: int) -> RawRows:
        """Windows `indices` as rows `numbers`."""
        sources = np.zeros(len(indices), np.int32)
        rows = read_rows(self.stream, self.shape, self.locate(indices), numbers, sources, seed, self.readable)
        return dataclasses.replace(rows, source_names=(self.name,))


def read_rows(
    stream: SpanReader,
    shape: RowShape,
    places: RowLocations,
    numbers: Rows,
    sources: Rows,
    seed: int,
    readable: Ranges | None = None,
    nearby: Nearby | None = None,
) -> RawRows:
    """Only `readable` slots reach the objective, whether as text, as the token before a row or as other text."""
    readable = readable or Ranges(np.array([[0, places.source_stops.max()]]))
    if shape.slack:
        rows, documents = _read_sentences(stream, readable, shape, places)
    else:
        rows, documents = _read(stream, readable, shape.width, places.starts, places.stops)
    other_text = functools.partial(_other_text, stream, readable, places, documents, nearby, shape.width - shape.slack)
    identity: dict[str, Any] = {
        "numbers": numbers,
        "sources": sources,
        "windows": places.windows,
        "epochs": places.epochs,
        "is_rearranged": stream.rearranged and stream.rearranged.overlap(places.starts, places.stops),
    }
    return dataclasses.replace(rows, seed=seed, other_text=other_text, **identity)


class _Documents(NamedTuple):
    """The slots of each document that reaches into some rows."""

    firsts: Rows
    """For each row, the entry of its segment 1."""
    starts: Int[np.ndarray, " entries"]
    stops: Int[np.ndarray, " entries"]


def _read_sentences(
    stream: SpanReader, readable: Ranges, shape: RowShape, places: RowLocations
) -> tuple[RawRows, _Documents]:
    """With each edge moved back to the start of its sentence, if that is near. The rows on both sides decide alike."""
    edges, row = np.array(places[:2]), np.arange(len(places.starts))[:, None]
    origins = np.where(edges[0] < edges[1], np.maximum(edges[0] - shape.slack, places.firsts), places.ends)
    wide, documents = _read(stream, readable, shape.width + 1, origins, np.minimum(edges[1] + 1, places.ends))
    is_inner, columns = (places.firsts < edges) & (edges < places.ends), edges - origins
    reach = np.maximum(columns[..., None] - np.arange(shape.slack + 1), 0)
    can_cut = (wide.sentence_starts | ~wide.is_text)[row, reach]
    left, right = (columns - can_cut.argmax(axis=2) * is_inner)[..., None]

    is_kept, taken = np.arange(shape.width) < right - left, np.minimum(left + np.arange(shape.width), shape.width)
    passed, flat = np.maximum(wide.segments[row, left] - 1, 0), taken + row * (shape.width + 1)
    before = np.where(wide.segments[row, left - 1] == wide.segments[row, left], wide.tokens[row, left - 1], NO_TOKEN)
    rows = dataclasses.replace(
        wide,
        tokens=np.where(is_kept, wide.tokens.take(flat), NO_TOKEN),
        segments=(wide.segments.take(flat) - passed) * is_kept,
        sentence_starts=wide.sentence_starts.take(flat) & is_kept,
        is_cut=is_inner[1] & ~can_cut[1].any(axis=1),
        previous=np.where(left[:, 0] > 0, before[:, 0], wide.previous),
    )
    return rows, documents._replace(firsts=documents.firsts + passed[:, 0])


def _other_text(
    stream: SpanReader,
    readable: Ranges,
    places: RowLocations,
    documents: _Documents,
    nearby: Nearby | None,
    stride: int,
    rows: Rows,
    segments: Rows,
    draws: Float[np.ndarray, " rows"],
    width: int,
) -> RawRows:
    # Until the read, slots are numbered among the readable ones.
    entries = documents.firsts[rows] + segments - 1
    low, high = map(readable.count_below, (places.source_starts[rows], places.source_stops[rows]))
    own_start, own_stop = map(readable.count_below, (documents.starts[entries], documents.stops[entries]))
    others = high - low - (own_stop - own_start)
    if not others.all():
        raise UserError(
            "the objective takes text from other documents, and there is only one. Give more files, or say what a "
            "document is: data.split=paragraph, or data.sentences=lines for a sentence a line."
        )
    starts = low + (draws * others).astype(np.int64)
    if nearby is not None:
        # The blocks that this host has open are a uniform sample of the source, and cost no request.
        which, offsets = np.divmod((draws * NEIGHBOURS * stride).astype(np.int64), stride)
        waiting = np.arange(len(rows))
        for attempt in range(NEIGHBOURS):
            firsts = nearby(rows[waiting], which[waiting] + attempt)
            waiting, firsts = waiting[firsts >= 0], readable.count_below(firsts[firsts >= 0])
            slots = np.minimum(firsts + offsets[waiting], high[waiting] - 1)
            is_own = (own_start[waiting] <= slots) & (slots < own_stop[waiting])
            skipped = np.where(slots >= own_stop[waiting], (own_stop - own_start)[waiting], 0)
            starts[waiting[~is_own]], waiting = (slots - skipped)[~is_own], waiting[is_own]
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
    filled, zeros = np.flatnonzero(starts < stops), np.zeros(len(starts), np.int32)
    documents = _Documents(zeros.astype(np.intp), zeros[:0], zeros[:0])
    if len(filled):
        origins, stops = starts[filled] - 1, stops[filled]
        found = stream.read(np.maximum(origins, 0), stops)
        origin, stop = origins[found.stretch], stops[found.stretch]
        edges = np.clip([found.starts, found.stops - stream.gap, found.stops], origin, stop) - origin
        # A document that reaches only column 0 is not in the row.
        segment = _counted_in_row(found, edges[2] > 1)
        documents = documents._replace(starts=found.starts, stops=found.stops)
        documents.firsts[filled] = np.flatnonzero(segment == 1)

        # All rows end to end are runs of: nothing, a document's text, its gap, nothing, and so on.
        edges += filled[found.stretch] * (width + 1)
        lengths = np.diff(edges.T.ravel(), prepend=0, append=tokens.size)
        run_segments = np.append(np.outer(segment, np.array([0, 1, 1], np.int32)), np.int32(0))
        segments = np.repeat(run_segments, lengths).reshape(tokens.shape)
        is_text = np.repeat(np.arange(len(lengths)) % 3 == 1, lengths)
        tokens.ravel()[is_text] = found.tokens
        if found.sentence_starts is not None:
            sentence_starts.ravel()[is_text] = found.sentence_starts
    previous = np.where((segments[:, 0] > 0) & readable.overlap(starts - 1, starts), tokens[:, 0], NO_TOKEN)
    text = tokens[:, 1:], segments[:, 1:], sentence_starts[:, 1:], zeros > 0, previous
    return RawRows(*text, numbers=zeros, sources=zeros, windows=zeros, epochs=zeros, seed=0), documents


def _counted_in_row(found: Spans, is_counted: np.ndarray) -> Int[np.ndarray, " entries"]:
    counted = np.cumsum(is_counted, dtype=np.int32)
    opens_row = np.flatnonzero(np.diff(found.stretch, prepend=-1))
    return counted - (counted - is_counted)[opens_row][found.stretch]
