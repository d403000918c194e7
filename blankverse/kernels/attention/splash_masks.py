"""Attention patterns that splash attention lacks. This module imports Pallas, so only a TPU loads it."""

from dataclasses import dataclass

import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from blankverse.kernels.attention.masks import allow_blocks, allow_offsets


@dataclass(frozen=True)
class ColumnMask(splash.Mask):
    """A mask's static pattern, for queries at any columns of a row. It is computed one tile at a time."""

    query_columns: bytes
    """An int32 array, in a form that can be hashed."""
    keys: int
    padded_keys: int
    is_causal: bool
    window: int | None
    block_size: int | None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self._columns), self.padded_keys

    @property
    def _columns(self) -> np.ndarray:
        return np.frombuffer(self.query_columns, np.int32)

    def __getitem__(self, tile: tuple[slice, slice]) -> np.ndarray:
        queries, keys = self._columns[tile[0], None], np.arange(*tile[1].indices(self.padded_keys), dtype=np.int32)
        if self.block_size is not None:
            return allow_blocks(queries, keys, self.keys // 2, self.block_size, self.window)
        return allow_offsets(queries - keys, self.window, is_causal=self.is_causal)
