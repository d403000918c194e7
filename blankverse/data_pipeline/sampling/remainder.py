"""Finishing an epoch in rows of a new shape, so that a change of length neither skips nor repeats a token.

The rows that an epoch has not read are scattered over the source. Picture them laid end to end, in an order that keeps
neighbors together. A new row is a window over that sequence, and so consists of pieces of old rows. Pieces that are
adjacent in the source are joined again, and the others become separate segments. If the shape changes again before the
epoch ends, the same is done to the rows that are then unread. Later epochs are cut afresh in the new shape.

Existing runs depend on every constant and all of the arithmetic here.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from blankverse.data_pipeline.rows import NO_TOKEN, RawRows, RowShape
from blankverse.data_pipeline.sampling.shuffle import RowOrder, Rows
from blankverse.data_pipeline.sampling.windows import Windows

_MAX_SORTED_ROWS = 2**20
_SAMPLED_ROWS = 64

Entries = Int[np.ndarray, " pieces"]


class Pieces(NamedTuple):
    """Columns [start, stop) of some of a source's windows, each with the new row that it belongs to, in order."""

    rows: Entries
    windows: Entries
    starts: Entries
    stops: Entries


class UnreadRows:
    """The rows of one epoch that are left after the first `read` of its order."""

    def __init__(self, rows: "Windows | Remainder", order: RowOrder, seed: int, epoch: int, read: int) -> None:
        self.rows, self.epoch = rows, epoch
        self._order, self._seed, self._read = order, seed, read

    def __len__(self) -> int:
        return len(self.rows) - self._read

    def indices(self, ranks: Rows) -> Rows:
        """Return the unread rows with these ranks: in the source's order if there are few, or else lane by lane."""
        if len(self) <= _MAX_SORTED_ROWS:
            return self._sorted[ranks].astype(np.int64)
        lanes = self._order.lanes
        # Lanes take turns, so those that come next in the order have one more row left than the others.
        shortest, longer = divmod(len(self), lanes)
        in_longer = ranks < longer * (shortest + 1)
        lane, turn = np.divmod(np.where(in_longer, ranks, ranks - longer), shortest + in_longer)
        return self._at(turn * lanes + lane)

    @functools.cached_property
    def _sorted(self) -> Rows:
        return np.sort(self._at(np.arange(len(self)))).astype(np.min_scalar_type(len(self.rows)))

    def _at(self, positions: Rows) -> Rows:
        size = len(self.rows)
        return self._order.indices(self.epoch * size + self._read + positions, size, self._seed)


class Remainder:
    """The unread rows of an epoch, as rows of another shape.

    Attributes:
        windows: The windows in which the epoch began, of which the pieces are parts.
        fraction: The fraction of the epoch that these rows hold.
    """

    def __init__(
        self,
        unread: UnreadRows,
        shape: RowShape,
        choose_order: Callable[[int, int], RowOrder],
        tokens_per_document: float,
    ) -> None:
        old = unread.rows
        self.unread, self.shape, self.epoch = unread, shape, unread.epoch
        self.windows: Windows = old.windows if isinstance(old, Remainder) else old
        self.fraction: float = len(unread) / len(old) * (old.fraction if isinstance(old, Remainder) else 1)
        self._old_width: int = old.stride if isinstance(old, Remainder) else old.shape.width
        # Each old row may begin a segment, so the segment before it needs room for its gap.
        self._cell = self._old_width + (0 if shape.gap_is_end else shape.gap)
        self.stride: int = _choose_stride(shape, self.windows.shape.gap, tokens_per_document)
        self.order = choose_order(len(self), self.stride)

    def __len__(self) -> int:
        return -(-((len(self.unread) - 1) * self._cell + self._old_width) // self.stride)

    def pieces(self, indices: Rows) -> Pieces:
        """Return the pieces of some rows. `Pieces.rows` indexes `indices`."""
        count = len(indices)
        return self._divide(Pieces(np.arange(count), indices, np.zeros(count, int), np.full(count, self.stride)))

    def sample_run_length(self) -> float:
        """Estimate the mean length of the consecutive slots in a row."""
        pieces = self.pieces(np.unique(np.linspace(0, len(self) - 1, _SAMPLED_ROWS).astype(np.int64)))
        breaks = (np.diff(pieces.rows) != 0) | ~np.isin(np.diff(pieces.windows), (0, 1))
        return float(np.sum(pieces.stops - pieces.starts) / (1 + np.count_nonzero(breaks)))

    def _divide(self, own: Pieces) -> Pieces:
        """Divide parts of these rows into parts of the old rows, and so on down to the windows."""
        starts, stops = own.windows * self.stride + own.starts, own.windows * self.stride + own.stops
        firsts = starts // self._cell
        counts = np.maximum(np.minimum((stops - 1) // self._cell + 1, len(self.unread)) - firsts, 0)
        part = np.repeat(np.arange(len(counts)), counts)
        ranks = np.arange(len(part)) + (firsts - (np.cumsum(counts) - counts))[part]
        left, right = np.clip([starts[part], stops[part]] - ranks * self._cell, 0, self._old_width)
        kept = left < right
        pieces = Pieces(own.rows[part][kept], self.unread.indices(ranks[kept]), left[kept], right[kept])
        return self.unread.rows._divide(pieces) if isinstance(self.unread.rows, Remainder) else pieces


def _choose_stride(shape: RowShape, old_gap: int, tokens_per_document: float) -> int:
    """Return how many old slots a row takes. If its gaps are wider, it leaves room for twice the usual documents."""
    if shape.gap <= old_gap:
        return shape.width
    documents = 4 + math.ceil(2 * shape.width / (tokens_per_document + old_gap))
    always_fits = shape.width * (1 + old_gap) // (1 + shape.gap)
    return max(1, always_fits, shape.width - documents * (shape.gap - old_gap))


def join_pieces(old: RawRows, pieces: Pieces, shape: RowShape, template: RawRows) -> tuple[RawRows, int]:
    """Lay out pieces as new rows, and count the tokens for which wider gaps left no room.

    Args:
        old: For each piece, the window that it is part of.
        template: Has the new rows' numbers, sources, windows and epochs.
    """
    columns, count = np.arange(old.tokens.shape[1]), len(template)
    is_used = (pieces.starts[:, None] <= columns) & (columns < pieces.stops[:, None]) & (old.segments > 0)
    piece, column = np.nonzero(is_used)
    tokens, old_segments = old.tokens[is_used], old.segments[is_used]
    is_text, in_same_segment = tokens != NO_TOKEN, old.segments[piece, column - 1] == old_segments
    before = np.where(in_same_segment, old.tokens[piece, column - 1], NO_TOKEN)
    before = np.where(column > 0, before, old.previous[piece])

    # A slot joins the one before it if it follows it in the source, in the same document.
    row, window, ends = pieces.rows[piece], pieces.windows[piece], np.count_nonzero(old.segments, axis=1)
    is_next_column = (np.diff(window) == 0) & (np.diff(column) == 1)
    is_next_window = (np.diff(window) == 1) & (column[1:] == 0) & (column[:-1] + 1 == ends[piece[:-1]])
    joins = np.zeros(len(piece), bool)
    joins[1:] = (np.diff(row) == 0) & (before[1:] != NO_TOKEN) & (is_next_column | is_next_window)
    text, firsts = np.cumsum(~joins) - 1, np.flatnonzero(~joins)

    # Old gaps are dropped and new ones added. A gap alone is kept only as the end of the document before it.
    sizes, has_end = (np.bincount(text, flags, len(firsts)).astype(int) for flags in (is_text, ~is_text))
    has_gap = (has_end > 0) & ((sizes > 0) | (before[firsts] != NO_TOKEN)) if shape.gap_is_end else sizes > 0
    lengths, text_rows = sizes + shape.gap * has_gap, row[firsts]
    offsets = _offsets_within(text_rows, lengths)
    numbers = _offsets_within(text_rows, lengths > 0) + 1

    def scatter(rows: Entries, at: Entries, values: np.ndarray, empty: int) -> np.ndarray:
        array, fits = np.full((count, shape.width), empty, values.dtype), at < shape.width
        array[rows[fits], at[fits]] = values[fits]
        return array

    slot_text = np.repeat(np.arange(len(lengths)), lengths)
    slot_columns = offsets[slot_text] + np.arange(len(slot_text)) - (np.cumsum(lengths) - lengths)[slot_text]
    places = (row[is_text], (offsets[text] + np.arange(len(text)) - firsts[text])[is_text])
    kept = np.flatnonzero(lengths)
    resumed = scatter(text_rows[kept], offsets[kept], before[firsts[kept]], NO_TOKEN)

    def other_text(rows: Rows, segments: Rows, draws: Float[np.ndarray, " rows"], width: int) -> RawRows:
        slots = firsts[kept[text_rows[kept].searchsorted(rows) + segments - 1]]
        return old.other_text(piece[slots], old_segments[slots], draws, width)

    is_cut = np.zeros(count, bool)
    if shape.slack:
        last = np.flatnonzero(np.diff(row, append=count))
        is_inner = column[last] + 1 < ends[piece[last]]
        following = piece[last], np.where(is_inner, column[last] + 1, 0)
        is_inside = old.is_text[following] & ~old.sentence_starts[following]
        is_cut[row[last]] = is_text[last] & np.where(is_inner, is_inside, old.is_cut[piece[last]])
    is_rearranged = None
    if old.is_rearranged is not None:
        is_rearranged = np.bincount(pieces.rows, old.is_rearranged, count) > 0
    rows = dataclasses.replace(
        template,
        tokens=scatter(*places, tokens[is_text], NO_TOKEN),
        segments=scatter(text_rows[slot_text], slot_columns, numbers[slot_text].astype(np.int32), 0),
        sentence_starts=scatter(*places, old.sentence_starts[is_used][is_text], False),
        is_cut=is_cut,
        previous=resumed[:, 0],
        resumed=resumed,
        other_text=other_text,
        is_rearranged=is_rearranged,
    )
    return rows, int(np.count_nonzero(places[1] >= shape.width))


def _offsets_within(rows: Entries, lengths: np.ndarray) -> Entries:
    """Add up the lengths that come before each entry in its row. `rows` must be sorted."""
    totals = np.cumsum(lengths) - lengths
    return totals - totals[rows.searchsorted(rows)]
