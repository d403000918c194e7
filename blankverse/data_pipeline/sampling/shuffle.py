"""The order in which a source's rows are read: a full shuffle, or an interleaving of shuffled blocks.

A full shuffle costs one request per row in a bucket. Taking a batch from a few large blocks is cheap, but mixes it
badly. So each epoch's blocks are shuffled, concatenated and divided into equal lanes, and rows are taken from the lanes
in turn. Consecutive rows then come from unrelated blocks, while each lane reads its block sequentially, so one request
serves it for many turns.

Permutations are computed, never stored. Existing runs depend on every constant and all of the arithmetic here.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Int, UInt64

from blankverse.configs.data import DataConfig

Rows = Int[np.ndarray, " rows"]

_ROUNDS = 8


def shuffle_indices(positions: Rows, size: Rows | int, seed: int) -> Rows:
    """Return the index at each position of an endless sequence of permutations of `range(size)`, one per epoch.

    This is a Feistel network over the two digits of an index, each with a base near the square root of `size`. grain's
    shuffle uses the same idea, but takes one index per call, which cost a quarter of the time to build a batch.
    """
    sizes = np.broadcast_to(size, positions.shape).astype(np.uint64)
    epochs, indices = np.divmod(positions.astype(np.uint64), sizes)
    keys = _mix(_mix(epochs)[None] + np.random.SeedSequence(seed).generate_state(_ROUNDS, np.uint64)[:, None])
    # The digits cover slightly more than `size` indices, so any result out of range is permuted again (cycle walking).
    high = np.sqrt(sizes).astype(np.uint64) + 1  # Exact for sizes under 2**52.
    all_bases = np.stack([high, (sizes + high - 1) // high])
    outside = np.arange(len(positions))
    while len(outside):
        bases = all_bases[:, outside]
        digits = list(np.divmod(indices[outside], bases[1]))
        for side, key in zip(itertools.cycle((0, 1)), keys[:, outside]):
            digits[side] = (digits[side] + (_mix(digits[1 - side] + key) >> 1)) % bases[side]
        indices[outside] = digits[0] * bases[1] + digits[1]
        outside = outside[indices[outside] >= sizes[outside]]
    return indices.astype(np.int64)


def hash_values(values: Int[np.ndarray, " rows"], seed: int) -> UInt64[np.ndarray, " rows"]:
    """Return 64 random bits for each value, independent of `shuffle_indices` with the same seed."""
    return _mix(_mix(values.astype(np.uint64)) + np.random.SeedSequence([seed, 1]).generate_state(1, np.uint64))


def _mix(x: UInt64[np.ndarray, "..."]) -> UInt64[np.ndarray, "..."]:
    """Apply SplitMix64's finalizer."""
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)


BLOCK_TOKENS = 2**18
SMALL_SOURCE_TOKENS = 2**26
"""A source of up to this size gets the full shuffle, since a host can cache all of it."""
NEIGHBORS = 15

_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


@dataclass(frozen=True)
class RowOrder:
    """A permutation of a source's rows for each epoch. The default, with one row per block, is the full shuffle.

    The attributes and the `size` arguments may also be arrays with an element for each cursor, so that one call serves
    the rows of any number of sources.
    """

    block_rows: Any = 1
    lanes: Any = 1

    @classmethod
    def choose(cls, data: DataConfig, size: int, row_tokens: int) -> "RowOrder":
        """Choose the order for a source of `size` rows that the run has not read before."""
        is_small = size * row_tokens <= SMALL_SOURCE_TOKENS
        requested = data.block_rows or (1 if is_small else BLOCK_TOKENS // row_tokens)
        # With fewer blocks than lanes, consecutive rows would share a block.
        block_rows = min(requested, size // data.open_blocks)
        return cls(block_rows, data.open_blocks) if block_rows > 1 else cls()

    @property
    def has_blocks(self) -> bool:
        return bool(np.any(self.block_rows > 1))

    def indices(self, cursors: Rows, size: Rows | int, seed: int) -> Rows:
        """Return the row at each cursor of an endless sequence, in which each epoch holds all `size` rows once."""
        if not self.has_blocks:
            return shuffle_indices(cursors, size, seed)
        epochs, positions = np.divmod(cursors, size)
        turns, lanes = np.divmod(positions, self.lanes)
        shortest, longer = divmod(size, self.lanes)
        lengths = shortest + (lanes < longer)
        # Each lane starts at a random row and wraps around, so that the lanes do not all need a new block at once.
        draws = (hash_values(epochs * self.lanes + lanes, seed) >> 1).astype(np.int64)
        offsets = np.where(self.block_rows > 1, draws % lengths, 0)
        laid_out = lanes * shortest + np.minimum(lanes, longer) + (turns + offsets) % lengths
        blocks, within = np.divmod(laid_out, self.block_rows)
        full_blocks = np.broadcast_to(size // self.block_rows, blocks.shape)
        is_full = blocks < full_blocks
        blocks[is_full] = shuffle_indices((epochs * full_blocks + blocks)[is_full], full_blocks[is_full], seed)
        return blocks * self.block_rows + within

    def batch_keys(self, cursors: Rows, size: Rows | int) -> Rows:
        """Return sort keys that keep each lane at nearly the same position in every batch, and so on one host.

        The key is the lane's number with its bits reversed. Any run of consecutive lanes is spread evenly over the
        keys' range, so a lane's rank hardly depends on the batch size or on the other sources in the batch.
        """
        lanes = np.where(self.block_rows > 1, cursors % size % self.lanes, cursors)
        return _REVERSED_BYTES[lanes.astype("<u4").view(np.uint8)].view(">u4").astype(np.int64)

    def neighbors(self, cursors: Rows, size: Rows | int, neighbor: Rows) -> Rows:
        """Return the cursor of the same turn in one of the `NEIGHBORS` lanes whose batch keys are nearest."""
        epochs, positions = np.divmod(cursors, size)
        turns, lanes = np.divmod(positions, self.lanes)
        others = (lanes + (1 + neighbor % NEIGHBORS) * (self.lanes // (NEIGHBORS + 1))) % self.lanes
        positions = turns * self.lanes + others
        return epochs * size + np.where(positions < size, positions, positions - self.lanes)
