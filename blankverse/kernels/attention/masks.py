"""Attention masks as descriptions, which each backend converts to its kernel's format."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self, TypeVar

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
class QueryShard:
    """The queries that one of `count` devices has: two of the `2 * count` equal chunks of a padded row.

    A causal row's later queries have more keys, so a balanced shard i has chunks i and `2 * count - 1 - i`.
    """

    index: Int[Array, ""] | int
    count: int = field(metadata={"static": True})
    chunk_size: int = field(metadata={"static": True})
    is_balanced: bool = field(metadata={"static": True})

    @property
    def chunks(self) -> Int[np.ndarray, "count 2"]:
        """Every shard's even and odd chunk."""
        shards = np.arange(self.count)
        if not self.is_balanced:
            return np.stack([2 * shards, 2 * shards + 1], axis=1)
        pairs = np.stack([shards, 2 * self.count - 1 - shards], axis=1)
        return np.where(shards[:, None] % 2, pairs[:, ::-1], pairs)

    @property
    def all_columns(self) -> Int[np.ndarray, "count queries"]:
        """The column in the row of every shard's queries."""
        return (self.chunks[..., None] * self.chunk_size + np.arange(self.chunk_size)).reshape(self.count, -1)

    def select(self, x: Array, axis: int) -> Array:
        """Take this shard's queries from an axis that has the whole row's. Those past its end are zeros."""
        x = jnp.pad(x, [(0, (2 * self.count * self.chunk_size - x.shape[axis]) * (at == axis)) for at in range(x.ndim)])
        starts = jnp.asarray(self.chunks * self.chunk_size)[self.index]
        return jnp.concatenate([jax.lax.dynamic_slice_in_dim(x, at, self.chunk_size, axis) for at in starts], axis)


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
        shard: With context parallelism, which of the row's queries `query_segments` describes, if not all.
    """

    kind: MaskKind = field(metadata={"static": True})
    query_segments: Int[Array, "batch queries"]
    key_segments: Int[Array, "batch keys"]
    window: int | None = field(default=None, metadata={"static": True})
    in_prefix: Bool[Array, "batch keys"] | None = None
    is_packed: bool = field(default=True, metadata={"static": True})
    block_size: int | None = field(default=None, metadata={"static": True})
    shard: QueryShard | None = None

    @property
    def needs_segments(self) -> bool:
        return self.is_packed or self.kind != "causal"

    @property
    def query_columns(self) -> Int[Array, " queries"]:
        if self.shard is None:
            return jnp.arange(self.query_segments.shape[1])
        return self.shard.select(jnp.arange(self.shard.all_columns.size), 0)

    def for_shard(self, index: Int[Array, ""] | int, count: int) -> Self:
        """Return the mask of one device's queries."""
        chunk_size = -(-self.query_segments.shape[1] // (2 * count))
        shard = QueryShard(index, count, chunk_size, is_balanced=self.kind != "full" and self.window is None)
        return replace(self, query_segments=shard.select(self.query_segments, 1), shard=shard)

    def dense(self) -> Bool[Array, "batch queries keys"]:
        queries, keys = self.query_columns[:, None], jnp.arange(self.key_segments.shape[1])
        if self.block_size is not None:
            allowed = allow_blocks(queries, keys, len(keys) // 2, self.block_size, self.window)
        else:
            allowed = allow_offsets(queries - keys, self.window, is_causal=self.kind != "full")
        if self.kind == "prefix":
            assert self.in_prefix is not None
            allowed |= self.in_prefix[:, None] & allow_offsets(queries - keys, self.window, is_causal=False)
        return allowed & (self.query_segments[:, :, None] == self.key_segments[:, None, :])


def allow_offsets(behind: Indices, window: int | None, *, is_causal: bool) -> Indices:
    """Return whether a query sees a key that is so many positions behind it."""
    allowed = (behind >= 0) | (not is_causal)
    return allowed if window is None else allowed & (abs(behind) <= window)


def allow_blocks(queries: Indices, keys: Indices, length: int, block_size: int, window: int | None) -> Indices:
    """Return which keys each query sees in block diffusion, whose row is `length` noisy tokens and then a clean copy.

    A token sees its own block of its own copy, and the earlier blocks of the clean copy. Blocks are counted from the
    start of each copy, which makes the pattern static, so a segment must begin at a multiple of `block_size`.
    """
    query_columns, key_columns = queries % length, keys % length
    blocks_behind = query_columns // block_size - key_columns // block_size
    allowed = ((blocks_behind == 0) & (queries // length == keys // length)) | ((blocks_behind > 0) & (keys >= length))
    return allowed if window is None else allowed & (abs(query_columns - key_columns) <= window)
