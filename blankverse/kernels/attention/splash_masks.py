"""Attention patterns that splash attention lacks. This module imports Pallas, so only a TPU loads it."""

from dataclasses import dataclass

import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from blankverse.kernels.attention.masks import allow_blocks


@dataclass(frozen=True)
class BlockDiffusionMask(splash.Mask):
    """The pattern of `allow_blocks`, padded to `size` positions and computed one tile at a time."""

    size: int
    length: int
    block_size: int
    window: int | None

    @property
    def shape(self) -> tuple[int, int]:
        return self.size, self.size

    def __getitem__(self, tile: tuple[slice, slice]) -> np.ndarray:
        queries, keys = np.ogrid[: self.size, : self.size]
        return allow_blocks(queries[tile[0]], keys[:, tile[1]], self.length, self.block_size, self.window)
