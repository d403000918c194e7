"""Sequence packing: several documents in one row, each with its own segment id and positions."""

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


def pack(
    shape: tuple[int, int], rows: Int[np.ndarray, " texts"], lengths: Int[np.ndarray, " texts"]
) -> tuple[Rows, Int[np.ndarray, " texts"]]:
    """Place texts of the given lengths side by side, from the left of their rows. `rows` must be sorted.

    Return the segment ids, and the index of each text's first token in the flattened rows.
    """
    starts = rows * shape[1] + offsets_within(rows, lengths)
    numbers = offsets_within(rows, np.ones_like(rows)).astype(np.int32) + 1
    return fill_runs(shape[0] * shape[1], starts, lengths, numbers).reshape(shape), starts


def list_columns(chosen: Bool[np.ndarray, "rows length"], size: int) -> tuple[Rows, Bool[np.ndarray, "rows size"]]:
    """Return each row's chosen columns in order, padded with zeros to `size`, and which entries are not padding."""
    columns = np.zeros((len(chosen), size), np.int32)
    is_used = np.arange(size) < chosen.sum(axis=1)[:, None]
    columns[is_used] = np.flatnonzero(chosen) % chosen.shape[1]
    return columns, is_used


def lowest(draws: Float[np.ndarray, "rows length"], count: int) -> Int[np.ndarray, "rows count"]:
    """Return `draws.argsort(axis=1)[:, :count]`, several times as fast. This overwrites `draws`."""
    column_bits = 2 ** draws.shape[1].bit_length() - 1
    keys = draws.view(np.int64)  # Positive floats sort as their bits do.
    keys &= ~column_bits
    keys |= np.arange(draws.shape[1])
    keys.partition(count - 1, axis=1)
    return np.sort(keys[:, :count], axis=1) & column_bits


def categorical(draws: Float[np.ndarray, "*shape"], weights: ArrayLike) -> Int[np.ndarray, "*shape"]:
    """Turn uniform draws into indices, with probabilities proportional to `weights`."""
    bounds = np.cumsum(weights)
    return np.searchsorted(bounds / bounds[-1], draws, "right")


def segment_starts(segments: Rows) -> Bool[np.ndarray, "rows length"]:
    return np.diff(segments, axis=1, prepend=0) > 0


def segment_lengths(segments: Rows) -> Int[np.ndarray, " segments"]:
    """Return the length of every segment, in order of row and column."""
    return np.diff(np.flatnonzero(segment_starts(segments)[segments > 0]), append=np.count_nonzero(segments))


def append_end_token(rows: RawRows, last: int, filler: int) -> Rows:
    """Return each document's text followed by the token `last`. The raw rows need a gap of 1."""
    return np.where(rows.segments > 0, np.where(rows.is_text, rows.tokens, last), filler)


def positions_of(segments: Rows) -> Rows:
    """Compute each token's position within its segment.

    Args:
        segments: Segment ids of shape [rows, length], which count from 1 in each row and are 0 in padding.

    Returns:
        Positions of shape [rows, length], which count from 0 in each segment and are 0 in padding.
    """
    starts = np.flatnonzero(segment_starts(segments)).astype(np.int32)
    origins = np.repeat(np.append(np.int32(0), starts), np.diff(starts, prepend=0, append=segments.size))
    return (np.arange(segments.size, dtype=np.int32) - origins).reshape(segments.shape) * (segments > 0)


def token_arrays(ids: Rows, segments: Rows, prefix: str = "") -> dict[str, np.ndarray]:
    """Return the fields of a batch that a backbone reads, which `tokens_of` collects on the device."""
    return {f"{prefix}inputs": ids, f"{prefix}segments": segments, f"{prefix}positions": positions_of(segments)}


def shift_right(ids: Rows, segments: Rows, start: int, filler: int) -> Rows:
    """Return the inputs from which a decoder predicts `ids`: each segment shifted right by one, after `start`."""
    shifted = np.where(segment_starts(segments), start, np.roll(ids, 1, axis=1))
    return np.where(segments > 0, shifted, filler)


def frame(rows: RawRows, first: int, last: int, filler: int) -> FramedRows:
    """Put each document's text between two special tokens, such as CLS and SEP.

    Args:
        rows: Raw rows of shape [rows, width], with a gap of 2. The gap holds one document's closing token and the next
            one's opening token, and two extra columns hold those at the ends of the row.
        first: The id of the opening token.
        last: The id of the closing token.
        filler: The id to write in padding.

    Returns:
        The tuple (ids, segments, is_text), each of shape [rows, width + 2]. Segments count from 1 and are 0 in padding,
        and `is_text` is False for padding and for the two special tokens.
    """
    is_text = np.pad(rows.is_text, ((0, 0), (1, 1)))
    ids = np.pad(rows.tokens, ((0, 0), (1, 1)))
    # A row that begins inside a gap would begin with padding; move that to the end.
    for row in np.flatnonzero(~is_text[:, 1] & is_text.any(axis=1)):
        lead = is_text[row].argmax() - 1
        ids[row], is_text[row] = np.roll(ids[row], -lead), np.roll(is_text[row], -lead)
    opens = np.roll(is_text, -1, axis=1) & ~is_text
    closes = np.roll(is_text, 1, axis=1) & ~is_text
    is_real = is_text | opens | closes
    ids[opens], ids[closes], ids[~is_real] = first, last, filler
    return FramedRows(ids, opens.cumsum(axis=1, dtype=np.int32) * is_real, is_text)


def ranges(starts: Int[np.ndarray, " n"], lengths: Int[np.ndarray, " n"]) -> Int[np.ndarray, " total"]:
    """Concatenate `arange(start, start + length)` for each start and length."""
    ends = np.cumsum(lengths)
    return np.repeat(starts - ends + lengths, lengths) + np.arange(ends[-1] if len(ends) else 0)


def offsets_within(groups: Int[np.ndarray, " n"], lengths: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    """Return the sum of the lengths before each item in its group. `groups` must be sorted."""
    before = np.cumsum(lengths) - lengths
    firsts = np.flatnonzero(np.diff(groups, prepend=-1))
    return before - np.repeat(before[firsts], np.diff(firsts, append=len(groups)))


def fill_runs(
    size: int, starts: Int[np.ndarray, " n"], lengths: Int[np.ndarray, " n"], values: np.ndarray, background: int = 0
) -> np.ndarray:
    """Return a flat array in which each run holds its value. The runs must be in order and must not overlap."""
    edges = np.stack([starts, starts + lengths], axis=1).ravel()
    run_values = np.full(len(edges) + 1, background, values.dtype)
    run_values[1::2] = values
    return np.repeat(run_values, np.diff(edges, prepend=0, append=size))


def sliding_windows(sequence: Ids, length: int, stride: int) -> Iterator[tuple[Ids, Ids]]:
    """Yield the inputs and targets of overlapping windows, to score a sequence that is longer than the context.

    Every token but the first is a target exactly once, in the first window that has it.
    """
    scored_to = 1
    for start in range(0, len(sequence), stride):
        if scored_to == len(sequence):
            return
        window = sequence[start : start + length]
        is_new = start + np.arange(1, len(window)) >= scored_to
        yield window[:-1], np.where(is_new, window[1:], NO_TOKEN)
        scored_to = start + len(window)


def pack_windows(windows: Iterable[tuple[Ids, Ids]], rows: int, length: int) -> Iterator[dict[str, np.ndarray]]:
    """Pack windows into batches. No window is split between rows, so each keeps all its context."""
    batch = np.zeros((3, rows, length), np.int32)
    row = column = segment = 0
    for inputs, targets in windows:
        if column + len(inputs) > length:
            row, column, segment = row + 1, 0, 0
        if row == rows:
            yield token_arrays(batch[0], batch[2]) | {"targets": batch[1]}
            batch, row = np.zeros_like(batch), 0
        segment += 1
        batch[:, row, column : column + len(inputs)] = inputs, targets, np.full(len(inputs), segment)
        column += len(inputs)
    if segment:
        yield token_arrays(batch[0], batch[2]) | {"targets": batch[1]}
