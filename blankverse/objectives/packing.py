"""Laying several documents out in one row, each with its own segment id and positions."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from blankverse.data_pipeline.rows import RawRows

Rows = Int[np.ndarray, "rows length"]


class Framed(NamedTuple):
    ids: Rows
    segments: Rows
    is_text: Bool[np.ndarray, "rows length"]


def segment_starts(segments: Rows) -> Bool[np.ndarray, "rows length"]:
    return np.diff(segments, axis=1, prepend=0) > 0


def positions_of(segments: Rows) -> Rows:
    """Count from 0 in each segment. Padding has position 0."""
    columns = np.arange(segments.shape[1], dtype=np.int32)
    return (columns - np.maximum.accumulate(segment_starts(segments) * columns, axis=1)) * (segments > 0)


def shift_right(ids: Rows, segments: Rows, start: int, filler: int) -> Rows:
    """The inputs from which a decoder predicts `ids`: each segment moved on by one behind `start`."""
    shifted = np.where(segment_starts(segments), start, np.roll(ids, 1, axis=1))
    return np.where(segments > 0, shifted, filler)


def frame(rows: RawRows, first: int, last: int, filler: int) -> Framed:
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
    ids = np.select([is_text, opens, closes], [ids, first, last], filler).astype(np.int32)
    return Framed(ids, opens.cumsum(axis=1, dtype=np.int32) * (is_text | opens | closes), is_text)


def ranges(starts: Int[np.ndarray, " n"], lengths: Int[np.ndarray, " n"]) -> Int[np.ndarray, " total"]:
    """`arange(start, start + length)` for each, end to end."""
    ends = np.cumsum(lengths)
    return np.repeat(starts - ends + lengths, lengths) + np.arange(ends[-1] if len(ends) else 0)


def offsets_within(groups: Int[np.ndarray, " n"], lengths: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    """The sum of the lengths before each in its group. `groups` is sorted."""
    before = np.cumsum(lengths) - lengths
    return before - before[np.searchsorted(groups, groups)]
