"""Masks as ranges of keys, and the blocks of the attention matrix that those ranges reach."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from blankverse.kernels.attention.masks import Mask

BlockSchedule = Int[Array, "batch ranges blocks 4"]
"""For each block of one side, four bounds on the other side's blocks: `start`, `full_start`, `full_stop`, `stop`.

Nothing is visible outside [start, stop), and everything is inside [full_start, full_stop).
"""

_NO_SEGMENT = jnp.iinfo(jnp.int32).max


class KeyRanges(NamedTuple):
    """A query sees the keys of its own segment that lie in one of its ranges [start, stop), which must not overlap."""

    query_segments: Int[Array, "batch queries"]
    key_segments: Int[Array, "batch keys"]
    starts: Int[Array, "batch ranges queries"]
    stops: Int[Array, "batch ranges queries"]

    @classmethod
    def from_mask(cls, mask: Mask) -> Self:
        """Describe a mask by ranges of keys."""
        (batch, queries), keys = mask.query_segments.shape, mask.key_segments.shape[1]
        positions = jnp.broadcast_to(mask.query_columns, (batch, queries))
        if mask.block_size is not None:
            starts, stops = _block_ranges(positions, keys // 2, mask.block_size, mask.window)
        else:
            starts = jnp.zeros_like(positions)
            stops = jnp.full_like(positions, keys) if mask.kind == "full" else positions + 1
            if mask.kind == "prefix":
                prefix_stops = _prefix_stops(mask)
                stops = jnp.maximum(stops, prefix_stops if mask.shard is None else mask.shard.select(prefix_stops, 1))
            starts, stops = _within_window(starts[:, None], stops[:, None], positions[:, None], mask.window)
        # Padding gets an empty range. Were the starts constant, XLA would also spend seconds folding their schedule.
        is_real = mask.query_segments[:, None] > 0
        starts, stops = jnp.where(is_real, starts, keys), jnp.where(is_real, jnp.minimum(stops, keys), 0)
        return cls(*(x.astype(jnp.int32) for x in (mask.query_segments, mask.key_segments, starts, stops)))

    def schedule(self, block_q: int, block_k: int, *, by_keys: bool = False) -> BlockSchedule:
        """Find the key blocks that each query block must visit, or the reverse. The sizes must divide the lengths."""
        query_segments = self.query_segments.reshape(len(self.starts), 1, -1, 1, block_q)
        key_segments = self.key_segments.reshape(len(self.starts), 1, 1, -1, block_k)
        starts, stops = (x.reshape(*x.shape[:2], -1, 1, block_q) for x in (self.starts, self.stops))
        key_starts = jnp.arange(0, self.key_segments.shape[1], block_k)

        def lowest(x: Array, where: Array) -> Array:
            return jnp.where(where, x, _NO_SEGMENT).min(-1)

        has_keys, last_query, last_key = starts < stops, query_segments.max(-1), key_segments.max(-1)
        any_visible = (
            (lowest(query_segments, query_segments > 0) <= last_key)
            & (lowest(key_segments, key_segments > 0) <= last_query)
            & (lowest(starts, has_keys) < key_starts + block_k)
            & (key_starts < jnp.where(has_keys, stops, 0).max(-1))
        )
        all_visible = (
            any_visible
            & (query_segments.min(-1) == last_key)
            & (key_segments.min(-1) == last_query)
            & (starts.max(-1) <= key_starts)
            & (key_starts + block_k <= stops.min(-1))
        )
        return _find_bounds(*(x.swapaxes(2, 3) if by_keys else x for x in (any_visible, all_visible)))


def _within_window(starts: Array, stops: Array, positions: Array, window: int | None) -> tuple[Array, Array]:
    if window is None:
        return starts, stops
    return jnp.maximum(starts, positions - window), jnp.minimum(stops, positions + window + 1)


def _block_ranges(
    positions: Int[Array, "batch queries"], length: int, block_size: int, window: int | None
) -> tuple[Int[Array, "batch 2 queries"], Int[Array, "batch 2 queries"]]:
    """Return the ranges of `allow_blocks`: one in the noisy copy, which is empty for a clean query, and one after."""
    columns, is_clean = positions % length, positions >= length
    first = columns // block_size * block_size
    end = jnp.minimum(first + block_size, length)
    starts = jnp.stack([first, jnp.zeros_like(first)], axis=1)
    stops = jnp.stack([jnp.where(is_clean, first, end), jnp.where(is_clean, end, first)], axis=1)
    starts, stops = _within_window(starts, stops, columns[:, None], window)
    offsets = jnp.array([0, length])[:, None]
    return starts + offsets, stops + offsets


def _prefix_stops(mask: Mask) -> Int[Array, "batch keys"]:
    """For a position in a prefix, return the position after that prefix; for any other, 0."""
    assert mask.in_prefix is not None
    prefixes = jnp.where(mask.in_prefix, mask.key_segments, 0)
    length = prefixes.shape[1]
    is_last = jnp.diff(prefixes, append=0) != 0
    stops = jax.lax.cummin(jnp.where(is_last, jnp.arange(1, length + 1), length), axis=1, reverse=True)
    return jnp.where(mask.in_prefix, stops, 0)


def _find_bounds(
    any_visible: Bool[Array, "*leading blocks"], all_visible: Bool[Array, "*leading blocks"]
) -> BlockSchedule:
    count = any_visible.shape[-1]
    blocks = jnp.arange(count, dtype=jnp.int32)
    stop = jnp.where(any_visible, blocks + 1, 0).max(-1)
    start = jnp.minimum(jnp.where(any_visible, blocks, count).min(-1), stop)
    full_start = jnp.minimum(jnp.where(all_visible, blocks, count).min(-1), stop)
    # Only the first run of unmasked blocks counts as such. Any later one is masked, which is slower but correct.
    full_stop = jnp.where(~all_visible & (blocks >= full_start[..., None]), blocks, count).min(-1)
    return jnp.stack([start, full_start, full_stop, stop], axis=-1)
