"""Attention masks as descriptions, which each backend converts to its kernel's format."""

from dataclasses import dataclass, field
from typing import Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

BLOCKED = -1e30
"""A score that a softmax ignores. It is finite, so that a query with no keys gives a harmless mean instead of NaN."""

MaskKind = Literal["full", "causal", "prefix", "block"]

Indices = TypeVar("Indices", Array, np.ndarray)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mask:
    """An attention mask: each query attends to the keys of its own segment that `kind` and `window` allow.

    Padding is segment 0, so no token attends to it. The output at a padding position is unspecified.

    Attributes:
        window: For sliding-window attention, the maximum distance between a query and a key that it attends to.
        in_prefix: For a `prefix` mask, the leading keys of each segment, which all of its queries attend to. The mask
            is causal elsewhere.
        block_size: For a `block` mask, the size of the blocks. See `allow_blocks`.
        is_packed: False if each row is known to be a single segment followed by padding.
    """

    kind: MaskKind = field(metadata={"static": True})
    query_segments: Int[Array, "batch queries"]
    key_segments: Int[Array, "batch keys"]
    window: int | None = field(default=None, metadata={"static": True})
    in_prefix: Bool[Array, "batch keys"] | None = None
    is_packed: bool = field(default=True, metadata={"static": True})
    block_size: int | None = field(default=None, metadata={"static": True})

    @property
    def needs_segments(self) -> bool:
        return self.is_packed or self.kind != "causal"

    def dense(self) -> Bool[Array, "batch queries keys"]:
        allowed = self.query_segments[:, :, None] == self.key_segments[:, None, :]
        queries, keys = jnp.arange(allowed.shape[1])[:, None], jnp.arange(allowed.shape[2])
        if self.block_size is not None:
            return allowed & allow_blocks(queries, keys, len(keys) // 2, self.block_size, self.window)
        behind = queries - keys
        if self.kind == "causal":
            allowed &= behind >= 0
        if self.kind == "prefix":
            assert self.in_prefix is not None
            allowed &= (behind >= 0) | self.in_prefix[:, None, :]
        if self.window is not None:
            allowed &= jnp.abs(behind) <= self.window
        return allowed


def allow_blocks(queries: Indices, keys: Indices, length: int, block_size: int, window: int | None) -> Indices:
    """Return which keys each query sees in block diffusion, whose row is `length` noisy tokens and then a clean copy.

    A token sees its own block of its own copy, and the earlier blocks of the clean copy. Blocks are counted from the
    start of each copy, which makes the pattern static, so a segment must begin at a multiple of `block_size`.
    """
    query_columns, key_columns = queries % length, keys % length
    blocks_behind = query_columns // block_size - key_columns // block_size
    allowed = ((blocks_behind == 0) & (queries // length == keys // length)) | ((blocks_behind > 0) & (keys >= length))
    return allowed if window is None else allowed & (abs(query_columns - key_columns) <= window)
