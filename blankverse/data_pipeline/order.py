"""The order in which a source's rows are read: a full shuffle, or an interleaving of shuffled blocks.

A full shuffle costs a bucket a request for every row. Taking a batch from a few large blocks is cheap, but mixes it
badly. So an epoch's blocks are shuffled, laid end to end and cut into equal lanes, and the rows are taken from the
lanes in turn. Consecutive rows then come from unrelated blocks, while each lane reads its block from front to back, so
one request serves it for many turns. Stored runs depend on all of the arithmetic here.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from blankverse.configs.data import DataConfig
from blankverse.data_pipeline.shuffle import hashed, shuffle_indices

Rows = Int[np.ndarray, " rows"]

BLOCK_TOKENS = 2**18
SMALL_SOURCE_TOKENS = 2**26
"""A source of up to this size keeps the full shuffle, since a host can hold all of it."""
NEIGHBOURS = 15

_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


@dataclass(frozen=True)
class Order:
    """A permutation of a source's rows for each epoch. The default, a block of one row, is the full shuffle."""

    block_rows: int = 1
    lanes: int = 1

    @classmethod
    def choose(cls, data: DataConfig, size: int, row_tokens: int) -> "Order":
        """The order for a source of `size` rows that no run has read from yet."""
        is_small = size * row_tokens <= SMALL_SOURCE_TOKENS
        wanted = data.block_rows or (1 if is_small else BLOCK_TOKENS // row_tokens)
        # With fewer blocks than lanes, consecutive rows would share a block.
        block_rows = min(wanted, size // data.open_blocks)
        return cls(block_rows, data.open_blocks) if block_rows > 1 else cls()

    @property
    def has_blocks(self) -> bool:
        return self.block_rows > 1

    def indices(self, cursors: Rows, size: int, seed: int) -> Rows:
        """The row at each cursor of an endless sequence, in which each epoch holds all `size` rows once."""
        if not self.has_blocks:
            return shuffle_indices(cursors, size, seed)
        epochs, places = np.divmod(cursors, size)
        turns, lanes = np.divmod(places, self.lanes)
        shortest, longer = divmod(size, self.lanes)
        lengths = shortest + (lanes < longer)
        # Each lane starts at a random row and wraps around, so that the lanes do not all need a new block at once.
        phases = (hashed(epochs * self.lanes + lanes, seed) >> 1).astype(np.int64) % lengths
        laid_out = lanes * shortest + np.minimum(lanes, longer) + (turns + phases) % lengths
        blocks, within = np.divmod(laid_out, self.block_rows)
        full_blocks = size // self.block_rows
        is_full = blocks < full_blocks
        blocks[is_full] = shuffle_indices((epochs * full_blocks + blocks)[is_full], full_blocks, seed)
        return blocks * self.block_rows + within

    def batch_keys(self, cursors: Rows, size: int) -> Rows:
        """Sort keys that keep each lane at nearly the same position in every batch, and so on one host.

        The key is the lane's number with its bits reversed. Any run of consecutive lanes is spread evenly over the
        keys' range, so a lane's rank hardly depends on the batch size or on the other sources in the batch.
        """
        lanes = cursors % size % self.lanes if self.has_blocks else cursors
        return _REVERSED_BYTES[lanes.astype("<u4").view(np.uint8)].view(">u4").astype(np.int64)

    def neighbours(self, cursors: Rows, size: int, which: Rows) -> Rows:
        """The cursor of the same turn in one of the `NEIGHBOURS` lanes whose batch keys are nearest."""
        epochs, places = np.divmod(cursors, size)
        turns, lanes = np.divmod(places, self.lanes)
        others = (lanes + (1 + which % NEIGHBOURS) * (self.lanes // (NEIGHBOURS + 1))) % self.lanes
        places = turns * self.lanes + others
        return epochs * size + np.where(places < size, places, places - self.lanes)
