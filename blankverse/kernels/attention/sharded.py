"""Dividing attention among the devices of a mesh. The compiler cannot see inside a kernel to do that itself.

With context parallelism, a device holds a part of each row, and attention needs whole rows. Where the heads divide
among the devices, an all-to-all trades positions for heads, so the kernel and its mask are unchanged, and every device
has the same work. A KV head that several devices need is sent to each of them. With more devices than that, each keeps
a share of the queries, and all-gathers the keys and values.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from blankverse.kernels.attention.backend import Bias, Keys, Queries, split_attention
from blankverse.kernels.attention.masks import Mask, QueryShard
from blankverse.kernels.dropout import Dropout
from blankverse.parallel.sharding import current_mesh_shape, mesh_axes, pad_length, shard_map, with_logical_constraint

Kernel = Callable[[Queries, Keys, Keys, Mask, Bias | None, Dropout | None], Queries]
"""Attention on one device."""


def run_sharded(
    kernel: Callable[..., Queries],
    query: Queries,
    key: Keys,
    value: Keys,
    mask: Mask,
    bias: Bias | None,
    dropout: Dropout | None,
) -> Queries:
    """Run a kernel on each device's share of the rows, the heads and the queries."""
    split, length = split_attention(query.shape[2], current_mesh_shape()), query.shape[1]
    if (copies := math.lcm(key.shape[2], split.head_shards) // key.shape[2]) > 1:
        key, value = (jnp.repeat(x, copies, axis=2) for x in (key, value))
    # Or the compiler would move the exchange before RoPE, and all-gather its angles in every layer.
    query, key, value = map(_by_position, (query, key, value))
    rows, heads = mesh_axes("batch", len(query)) or None, mesh_axes(split.head_axis, query.shape[2]) or None
    positions = mesh_axes("length", 0) if split.query_shards > 1 else None
    if positions is not None:
        kernel = _with_gathered_keys(kernel, positions)
        query, key, value = pad_length(query, 2), pad_length(key), pad_length(value)
    # Where this differs from the activations' sharding, the compiler inserts the all-to-all.
    by_head = PartitionSpec(rows, positions, heads)
    in_specs = (by_head, by_head, by_head, PartitionSpec(rows), PartitionSpec(heads), PartitionSpec(rows, heads))
    return _by_position(shard_map(kernel, in_specs, by_head)(query, key, value, mask, bias, dropout)[:, :length])


def _by_position(x: Queries) -> Queries:
    return with_logical_constraint(x, "batch", "length", "heads", None)


def _with_gathered_keys(kernel: Kernel, axes: tuple[str, ...]) -> Kernel:
    def attend(
        query: Queries, key: Keys, value: Keys, mask: Mask, bias: Bias | None, dropout: Dropout | None
    ) -> Queries:
        keys = mask.key_segments.shape[1]
        key, value = (jax.lax.all_gather(x, axes, axis=1, tiled=True)[:, :keys] for x in (key, value))
        mask = mask.for_shard(jax.lax.axis_index(axes), jax.lax.axis_size(axes))
        shard = cast(QueryShard, mask.shard)
        bias = None if bias is None else shard.select(bias, 1)
        dropout = None if dropout is None else replace(dropout, row_hashes=shard.select(dropout.row_hashes, 2))
        if not shard.is_balanced:
            return kernel(query, key, value, mask, bias, dropout)
        attended = kernel(_exchange(query, shard, axes), key, value, mask, bias, dropout)
        return _exchange(attended, shard, axes, back=True)

    return attend


def _exchange(x: Queries, shard: QueryShard, axes: tuple[str, ...], *, back: bool = False) -> Queries:
    """Trade a device's two consecutive chunks for those that `shard` assigns to it, or the reverse."""
    halves = []
    for half, chunks in zip(jnp.split(x, 2, axis=1), shard.chunks.T.tolist(), strict=True):
        pairs = [(owner, chunk // 2) if back else (chunk // 2, owner) for owner, chunk in enumerate(chunks)]
        halves.append(jax.lax.ppermute(half, axes, pairs))
    return jnp.concatenate(halves, axis=1)
