"""Dropout from a counter-based hash.

Each row and each column of an array gets an odd 32-bit hash of its index and of the example's seed. An element is kept
if the product of its two hashes, modulo 2**32, reaches a threshold. That is two integer operations, so every kernel
that needs the mask recomputes it and none is stored. The mask depends on no device or micro-batch.
"""

from dataclasses import dataclass, field
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from blankverse.kernels.elementwise import barrier

_WEYL_STEP = np.uint32(0x9E3779B9)


def fold_in(seeds: UInt32[Array, "*#shape"], data: UInt32[Array, "*#shape"] | int) -> UInt32[Array, "*shape"]:
    """Derive new seeds from `seeds` and `data`, with MurmurHash3's finalizer."""
    x = seeds + (jnp.asarray(data, jnp.uint32) + 1) * _WEYL_STEP
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def threshold(rate: float) -> int:
    """Return the 32-bit value below which an element is dropped."""
    return int(rate * 2**32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dropout:
    """One dropout mask, of shape [*leading, rows, columns]. Slicing the hashes slices the mask."""

    rate: float = field(metadata={"static": True})
    row_hashes: UInt32[Array, "*leading rows"]
    column_hashes: UInt32[Array, "*leading columns"]

    @classmethod
    def from_seeds(cls, rate: float, seeds: UInt32[Array, "*leading 2"], rows: int, columns: int) -> Self:
        row_hashes = fold_in(seeds[..., :1], jnp.arange(rows, dtype=jnp.uint32))
        # The complement keeps the two sets of hashes apart even if both words of a seed are equal.
        column_hashes = fold_in(seeds[..., 1:], ~jnp.arange(columns, dtype=jnp.uint32))
        return cls(rate, row_hashes | 1, column_hashes | 1)

    def __call__(self, x: Float[Array, "*leading rows columns"]) -> Float[Array, "*leading rows columns"]:
        return _dropout(self, x)


@jax.custom_vjp
def _dropout(dropout: Dropout, x: Array) -> Array:
    # Without the barrier, XLA merges the masks of the forward and the backward pass, and stores the result.
    rows, columns = barrier((dropout.row_hashes, dropout.column_hashes))
    bits = rows[..., :, None] * columns[..., None, :]
    return jnp.where(bits >= np.uint32(threshold(dropout.rate)), x / (1 - dropout.rate), 0)


_dropout.defvjp(lambda dropout, x: (_dropout(dropout, x), dropout), lambda dropout, d: (None, _dropout(dropout, d)))
