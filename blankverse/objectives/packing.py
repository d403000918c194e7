"""Laying several documents out in one row, each with its own segment id and positions."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from blankverse.data_pipeline.rows import NO_TOKEN, RawRows
from blankverse.data_pipeline.tokenizers.tokenizer import Ids

Rows = Int[np.ndarray, "rows length"]


class FramedRows(NamedTuple):
    ids: Rows
    segments: Rows
    is_text: Bool[np.ndarray, "rows length"]


class PackedRows(NamedTuple):
    segments: Rows
    starts: Int[np.ndarray, " texts"]
    """Counted through all the rows, end to end."""


def pack(shape: tuple[int, int], rows: Int[np.ndarray, " texts"], lengths: Int[np.ndarray, " texts"]) -> PackedRows:
    """Places for texts of those lengths, from the left of their rows. `rows` is sorted."""
    starts = rows * shape[1] + offsets_within(rows, lengths)
    numbers = offsets_within(rows, np.ones_like(rows)).astype(np.int32) + 1
    return PackedRows(fill_runs(shape[0] * shape[1], starts, lengths, numbers).reshape(shape), starts)


def list_columns(chosen: Bool[np.ndarray, "rows length"], most: int) -> tuple[Rows, Bool[np.ndarray, "rows most"]]:
    """The chosen columns of each row in order, then zeros; and which entries are not those."""
    columns, is_used = np.zeros((len(chosen), most), np.int32), np.arange(most) < chosen.sum(axis=1)[:, None]
    columns[is_used] = np.flatnonzero(chosen) % chosen.shape[1]
    return columns, is_used


def lowest(draws: Float[np.ndarray, "rows length"], count: int) -> Int[np.ndarray, "rows count"]:
    """`argsort(axis=1)[:, :count]`, several times as fast. It overwrites each draw's last bits with its column."""
    column_bits = 2 ** draws.shape[1].bit_length() - 1
    keys = draws.view(np.int64)  # Positive floats sort as their bits do.
    keys &= ~column_bits
    keys |= np.arange(draws.shape[1])
    keys.partition(count - 1, axis=1)
    return np.sort(keys[:, :count], axis=1) & column_bits


def categorical(draws: Float[np.ndarray, "*shape"], weights: ArrayLike) -> Int[np.ndarray, "*shape"]:
    """Indices in proportion to their weights."""
    bounds = np.cumsum(weights)
    return np.searchsorted(bounds / bounds[-1], draws, "right")


def segment_starts(segments: Rows) -> Bool[np.ndarray, "rows length"]:
    return np.diff(segments, axis=1, prepend=0) > 0


def segment_lengths(segments: Rows) -> Int[np.ndarray, " segments"]:
    """In order of row and column."""
    return np.diff(np.flatnonzero(segment_starts(segments)[segments > 0]), append=np.count_nonzero(segments))


def append_end_token(rows: RawRows, last: int, filler: int) -> Rows:
    """Each document's text with a special token after it, in the gap of 1 that the raw rows need."""
    return np.where(rows.segments > 0, np.where(rows.is_text, rows.tokens, last), filler)


def positions_of(segments: Rows) -> Rows:
    """Count from 0 in each segment. Padding has position 0."""
    starts = np.flatnonzero(segment_starts(segments)).astype(np.int32)
    origins = np.repeat(np.append(np.int32(0), starts), np.diff(starts, prepend=0, append=segments.size))
    return (np.arange(segments.size, dtype=np.int32) - origins).reshape(segments.shape) * (segments > 0)


def shift_right(ids: Rows, segments: Rows, start: int, filler: int) -> Rows:
    """The inputs from which a decoder predicts `ids`: each segment moved on by one behind `start`."""
    shifted = np.where(segment_starts(segments), start, np.roll(ids, 1, axis=1))
    return np.where(segments > 0, shifted, filler)


def frame(rows: RawRows, first: int, last: int, filler: int) -> FramedRows:
    """Put each document's text between two special tokens, in rows two longer than the raw ones.

    The raw rows need a gap of 2. It holds one document's closing token and the next one's opening token,
    and the two extra columns hold those at the row's ends.
    """
    is_text = np.pad(rows.is_text, ((0, 0), (1, 1)))
    ids = np.pad(rows.tokens, ((0, 0), (1, 1)))
    # A row that begins inside a gap would begin with padding; move it to the end.
    for row in np.flatnonzero(~is_text[:, 1] & is_text.any(axis=1)):
        lead = is_text[row].argmax() - 1
        ids[row], is_text[row] = np.roll(ids[row], -lead), np.roll(is_text[row], -lead)
    opens = np.roll(is_text, -1, axis=1) & ~is_text
    closes = np.roll(is_text, 1, axis=1) & ~is_text
    is_real = is_text | opens | closes
    ids[opens], ids[closes], ids[~is_real] = first, last, filler
    return FramedRows(ids, opens.cumsum(axis=1, dtype=np.int32) * is_real, is_text)


def ranges(starts: Int[np.ndarray, " n"], lengths: Int[np.ndarray, " n"]) -> Int[np.ndarray, " total"]:
    """`arange(start, start + length)` for each, end to end."""
    ends = np.cumsum(lengths)
    return np.repeat(starts - ends + lengths, lengths) + np.arange(ends[-1] if len(ends) else 0)


def offsets_within(groups: Int[np.ndarray, " n"], lengths: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    """The sum of the lengths before each in its group. `groups` is sorted."""
    before = np.cumsum(lengths) - lengths
    firsts = np.flatnonzero(np.diff(groups, prepend=-1))
    return before - np.repeat(before[firsts], np.diff(firsts, append=len(groups)))


def fill_runs(
    size: int, starts: Int[np.ndarray, " n"], lengths: Int[np.ndarray, " n"], values: np.ndarray, background: int = 0
) -> np.ndarray:
    """A flat array with each value over its run. The runs are in order and do not overlap."""
    edges = np.stack([starts, starts + lengths], axis=1).ravel()
    colours = np.full(len(edges) + 1, background, values.dtype)
    colours[1::2] = values
    return np.repeat(colours, np.diff(edges, prepend=0, append=size))


def sliding_windows(sequence: Ids, length: int, stride: int) -> Iterator[tuple[Ids, Ids]]:
    """Inputs and targets of windows of `length` tokens. Each token but the first is a target once, in its first."""
    scored_to = 1
    for start in range(0, len(sequence), stride):
        if scored_to == len(sequence):
            return
        window = sequence[start : start + length]
        is_new = start + np.arange(1, len(window)) >= scored_to
        yield window[:-1], np.where(is_new, window[1:], NO_TOKEN)
        scored_to = start + len(window)


def pack_windows(pieces: Iterable[tuple[Ids, Ids]], rows: int, length: int) -> Iterator[dict[str, np.ndarray]]:
    """Each piece goes whole into a row, so that it keeps all its context."""
    batch, row, column, segment = np.zeros((3, rows, length), np.int32), 0, 0, 0

    def finished() -> dict[str, np.ndarray]:
        return {"inputs": batch[0], "targets": batch[1], "segments": batch[2], "positions": positions_of(batch[2])}

    for inputs, targets in pieces:
        if column + len(inputs) > length:
            row, column, segment = row + 1, 0, 0
        if row == rows:
            yield finished()
            batch, row = np.zeros_like(batch), 0
        segment += 1
        batch[:, row, column : column + len(inputs)] = inputs, targets, np.full(len(inputs), segment)
        column += len(inputs)
    if segment:
        yield finished()
