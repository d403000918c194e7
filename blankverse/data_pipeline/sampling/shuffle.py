"""A shuffle of rows or of blocks: for each epoch, a permutation that is computed and never stored.

It is a Feistel network over the two digits of an index, each about the square root of the size. grain's shuffle is
the same idea, but takes one index a call, which cost a quarter of the time of a batch. Stored runs depend on every
constant here.
"""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int, UInt64

from blankverse.configs.data import DataConfig

_ROUNDS = 8


def shuffle_indices(places: Int[np.ndarray, " rows"], size: int, seed: int) -> Int[np.ndarray, " rows"]:
    """The index at each place of an endless sequence in which each `size` places hold every index once."""
    epochs, indices = np.divmod(places.astype(np.uint64), np.uint64(size))
    keys = _mixed(_mixed(epochs)[None] + np.random.SeedSequence(seed).generate_state(_ROUNDS, np.uint64)[:, None])
    # The digits cover a few more indices than there are. One that lands outside goes round again.
    bases = (math.isqrt(size) + 1, -(-size // (math.isqrt(size) + 1)))
    outside = np.arange(len(places))
    while len(outside):
        digits = list(np.divmod(indices[outside], bases[1]))
        for at, key in enumerate(keys[:, outside]):
            digits[at % 2] = (digits[at % 2] + (_mixed(digits[1 - at % 2] + key) >> 1)) % bases[at % 2]
        indices[outside] = digits[0] * bases[1] + digits[1]
        outside = outside[indices[outside] >= size]
    return indices.astype(np.int64)


def hash_values(values: Int[np.ndarray, " rows"], seed: int) -> UInt64[np.ndarray, " rows"]:
    """64 random bits for each value, independent of `shuffle_indices` with the same seed."""
    return _mixed(_mixed(values.astype(np.uint64)) + np.random.SeedSequence([seed, 1]).generate_state(1, np.uint64))


def _mixed(x: UInt64[np.ndarray, "..."]) -> UInt64[np.ndarray, "..."]:
    """SplitMix64's finaliser."""
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)


Rows = Int[np.ndarray, " rows"]

BLOCK_TOKENS = 2**18
SMALL_SOURCE_TOKENS = 2**26
"""A source of up to this size keeps the full shuffle, since a host can hold all of it."""
NEIGHBOURS = 15

_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


@dataclass(frozen=True)
class RowOrder:
    """A permutation of a source's rows for each epoch. The default, a block of one row, is the full shuffle."""

    block_rows: int = 1
    lanes: int = 1

    @classmethod
    def choose(cls, data: DataConfig, size: int, row_tokens: int) -> "RowOrder":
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
        phases = (hash_values(epochs * self.lanes + lanes, seed) >> 1).astype(np.int64) % lengths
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

    def neighbors(self, cursors: Rows, size: int, which: Rows) -> Rows:
        """The cursor of the same turn in one of the `NEIGHBOURS` lanes whose batch keys are nearest."""
        epochs, places = np.divmod(cursors, size)
        turns, lanes = np.divmod(places, self.lanes)
        others = (lanes + (1 + which % NEIGHBOURS) * (self.lanes // (NEIGHBOURS + 1))) % self.lanes
        places = turns * self.lanes + others
        return epochs * size + np.where(places < size, places, places - self.lanes)
