"""Embedding lookup in a table whose columns are sharded over the devices.

By default, the compiler has each device read its few columns for every token of the global batch and then exchange
them. On 256 chips, that is a gather and a scatter of two million tiny slices each. Here the table is all-gathered like
any other weight, and each device reads whole rows for its own tokens only.
"""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from blankverse.kernels.elementwise import barrier
from blankverse.kernels.gather import segment_sum
from blankverse.parallel.sharding import (
    all_gather_weight,
    local_size,
    mesh_axes,
    pad_length,
    reduce_scatter_grad,
    shard_map,
    token_axes,
    with_logical_constraint,
)


def lookup_embeddings(
    table: Float[Array, "rows width"], ids: Int[Array, "batch length"], dtype: DTypeLike, axis: str | None = None
) -> Float[Array, "batch length width"]:
    """Return `table[ids]`, rounded to `dtype` and then cast to float32. `axis` is the logical axis of the rows."""
    return _look_up(table, ids, jnp.dtype(dtype), axis, len(table))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def _look_up(table: Array, ids: Array, dtype: jnp.dtype, axis: str | None, size: int) -> Array:
    is_sharded = mesh_axes("embed", table.shape[1]) or mesh_axes(axis, size)
    rows = all_gather_weight(table, dtype, axis, "embed")[ids] if is_sharded else table[ids].astype(dtype)
    # Without the barrier, XLA repeats the gather in every kernel that reads its result.
    return barrier(with_logical_constraint(rows, "batch", "length", None)).astype(jnp.float32)


def _forward(table: Array, ids: Array, dtype: jnp.dtype, axis: str | None, size: int) -> tuple[Array, Array]:
    return _look_up(table, ids, dtype, axis, size), ids


def _backward(dtype: jnp.dtype, axis: str | None, size: int, ids: Array, d_rows: Array) -> tuple[Array, None]:
    (by_token, all_tokens), table_axes = token_axes(len(ids)), mesh_axes(axis, size)
    local_rows = local_size(axis, size)

    def local_gradient(ids: Array, d_rows: Array) -> Array:
        ids -= jax.lax.axis_index(table_axes) * local_rows if table_axes else 0
        return segment_sum(d_rows, ids, local_rows, dtype)[None]

    sharded = shard_map(local_gradient, (by_token, by_token), PartitionSpec(all_tokens, table_axes or None))
    partials = sharded(pad_length(ids), pad_length(d_rows))
    return reduce_scatter_grad(partials, axis, "embed"), None


_look_up.defvjp(_forward, _backward)
