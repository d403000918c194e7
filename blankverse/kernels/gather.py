"""Gathering rows, with a gradient that has the same bits on every run.

That gradient is a scatter-add. On a GPU it uses atomics, whose order varies, and XLA's deterministic rewrite of it
sorts and scans every scalar. Here the rows are sorted by index, and small matmuls add up each run of equal indices.
"""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

_BLOCK = 128


def take_rows(table: Float[Array, "size width"], indices: Int[Array, "*shape"]) -> Float[Array, "*shape width"]:
    """Return `table[indices]`, with JAX's wrapping of negative indices and clamping of others.

    The gradient sees all of `indices` at once. For a weight and a sharded batch, use `lookup_embeddings`.
    """
    size = len(table)
    return _take_rows(size, table, jnp.clip(jnp.where(indices < 0, indices + size, indices), 0, size - 1))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _take_rows(size: int, table: Array, indices: Array) -> Array:
    return jnp.asarray(table).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


_take_rows.defvjp(
    lambda size, table, indices: (_take_rows(size, table, indices), indices),
    lambda size, indices, d_rows: (segment_sum(d_rows, indices, size, d_rows.dtype), None),
)


def segment_sum(
    rows: Float[Array, "*shape width"], indices: Int[Array, "*shape"], size: int, dtype: DTypeLike
) -> Float[Array, "size width"]:
    """Add up the rows that have each index from 0 to `size`, and ignore any other.

    The sums are taken in float32, since bfloat16 would lose most of a frequent token's rows, and returned in `dtype`.
    """
    arguments = rows.reshape(-1, rows.shape[-1]), indices.ravel()
    by_sorting, by_scatter = (functools.partial(add, size=size, dtype=dtype) for add in (sorted_sum, _scatter_sum))
    return jax.lax.platform_dependent(*arguments, cuda=by_sorting, default=by_scatter)


def _scatter_sum(rows: Array, indices: Array, size: int, dtype: DTypeLike) -> Array:
    total = jnp.zeros((size, rows.shape[-1]), jnp.float32)
    return total.at[indices].add(rows.astype(jnp.float32), mode="drop", wrap_negative_indices=False).astype(dtype)


def sorted_sum(
    rows: Float[Array, "count width"], indices: Int[Array, " count"], size: int, dtype: DTypeLike
) -> Float[Array, "size width"]:
    """Compute `segment_sum` with no scatter. The rows are rounded to `dtype`, like any other operand of a matmul."""

    def select_and_add(selected: Array, values: Array) -> Array:
        return jnp.matmul(
            selected.astype(values.dtype), values, precision="highest", preferred_element_type=jnp.float32
        )

    wanted, rows = jnp.arange(size), rows.astype(dtype)
    if size * len(rows) <= _BLOCK * 2**18:  # One matmul then moves fewer bytes than sorting does.
        return select_and_add(wanted[:, None] == indices, rows).astype(dtype)

    indices = jnp.pad(indices, (0, -len(indices) % _BLOCK), constant_values=size)
    indices, order = jax.lax.sort_key_val(indices, jnp.arange(len(indices)))
    blocks, block_rows = indices.reshape(-1, _BLOCK), rows.at[order.reshape(-1, _BLOCK)].get(mode="clip")
    # Each row becomes the sum of its run within its block.
    sums = select_and_add(blocks[:, :, None] == blocks[:, None, :], block_rows)
    # A run that continues past a block's end gets the rest from the first rows of later blocks.
    is_later = jnp.arange(len(blocks))[:, None] < jnp.arange(len(blocks))
    rest = select_and_add(is_later & (blocks[:, -1:] == blocks[:, 0]), sums[:, 0])

    first = jnp.minimum(jnp.searchsorted(indices, wanted, method="scan_unrolled"), len(indices) - 1)
    block, row = jnp.divmod(first, _BLOCK)
    total = sums[block, row] + jnp.where((blocks[block, -1] == wanted)[:, None], rest[block], 0)
    return jnp.where((indices[first] == wanted)[:, None], total, 0).astype(dtype)
