"""Rows as fixed windows over a stream of slots. A document that crosses a window's edge goes on in the next."""

import numpy as np
from jaxtyping import Int

from blankverse.data_pipeline.rows import NO_TOKEN, RawRows
from blankverse.data_pipeline.stream import Stream

Rows = Int[np.ndarray, " rows"]


class Windows:
    """Those that cover tokens [start, stop) of a stream's store. The last may be partly empty."""

    def __init__(self, stream: Stream, width: int, start: int, stop: int) -> None:
        self.stream, self.width, self.num_tokens = stream, width, stop - start
        self._first_slot, self._end_slot = stream.slot_of(start), stream.slot_of(stop)

    def __len__(self) -> int:
        return -(-(self._end_slot - self._first_slot) // self.width)

    def slots(self, indices: Rows) -> Int[np.ndarray, "2 rows"]:
        """Where each starts and stops. An index past the last window gives no slots."""
        starts = self._first_slot + indices.astype(np.int64) * self.width
        return np.minimum([starts, starts + self.width], self._end_slot)

    def read(self, indices: Rows, numbers: Rows, seed: int) -> RawRows:
        """Windows `indices` as rows `numbers`."""
        return read_rows(self.stream, self.width, self.slots(indices), numbers, np.zeros(len(indices), np.int32), seed)


def read_rows(
    stream: Stream, width: int, slots: Int[np.ndarray, "2 rows"], numbers: Rows, sources: Rows, seed: int
) -> RawRows:
    # Column 0 is the slot before the window.
    tokens = np.full((len(numbers), width + 1), NO_TOKEN, np.int32)
    segments = np.zeros_like(tokens)
    filled = np.flatnonzero(slots[0] < slots[1])
    if len(filled):
        origins, stops = slots[0, filled] - 1, slots[1, filled]
        found = stream.read(np.maximum(origins, 0), stops)
        origin, stop = origins[found.stretch], stops[found.stretch]
        edges = np.clip([found.starts, found.stops - stream.gap, found.stops], origin, stop) - origin
        # A document that reaches only column 0 is not in the row.
        counted = np.cumsum(edges[2] > 1, dtype=np.int32)
        opens_row = np.flatnonzero(np.diff(found.stretch, prepend=-1))
        segment = counted - (counted - (edges[2] > 1))[opens_row][found.stretch]

        # All rows end to end are runs of: nothing, a document's text, its gap, nothing, and so on.
        edges += filled[found.stretch] * (width + 1)
        lengths = np.diff(edges.T.ravel(), prepend=0, append=tokens.size)
        run_segments = np.append(np.outer(segment, np.array([0, 1, 1], np.int32)), np.int32(0))
        segments = np.repeat(run_segments, lengths).reshape(tokens.shape)
        tokens.ravel()[np.repeat(np.arange(len(lengths)) % 3 == 1, lengths)] = found.tokens
    previous = np.where(segments[:, 0] > 0, tokens[:, 0], NO_TOKEN)
    return RawRows(tokens[:, 1:], segments[:, 1:], previous, numbers, sources, seed)
