"""Sorting the copies of tokens into rows that are grouped by expert, and back, with no scatter in either pass."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from blankverse.kernels.experts.grouped_matmul import Groups

# Backends with large blocks want the rows to divide into them.
_TILES_PER_BLOCK = 4


def count_rows(copies: int, experts: int, tile: int) -> int:
    """Return a number of rows that holds so many copies, however they are routed, with each group in whole tiles."""
    block = _TILES_PER_BLOCK * tile
    return -(-(copies + min(experts, copies) * (tile - 1)) // block) * block


class Permutation(NamedTuple):
    """The row of each of a token's copies, and the copy in each row. An index out of range stands for none."""

    rows: Int[Array, "tokens choices"]
    copies: Int[Array, " rows"]
    """Copy j of token i has the number `i * choices + j`."""
    groups: Groups

    @classmethod
    def sort(cls, choices: Int[Array, "tokens choices"], experts: int, tile: int, rows: int) -> Self:
        """Sort the copies by expert. One outside `range(experts)` is for another device, and has no row."""
        keys = jnp.where((choices >= 0) & (choices < experts), choices, experts).ravel()
        order = jnp.argsort(keys, stable=True)
        counts = (keys[:, None] == jnp.arange(experts)).sum(0, dtype=jnp.int32)
        groups = Groups(-(-counts // tile) * tile, tile)
        # The padding before each group, by which a copy's row is later than its place in the order.
        padding = (groups.ends - groups.sizes) - (jnp.cumsum(counts) - counts)
        own_rows = jnp.where(keys < experts, jnp.argsort(order) + padding.at[keys].get(mode="clip"), -1)
        owners = jnp.minimum(groups.of_rows(rows), experts - 1)
        places = jnp.arange(rows) - padding[owners]
        copies = jnp.where(places < jnp.cumsum(counts)[owners], order.at[places].get(mode="clip"), -1)
        return cls(own_rows.reshape(choices.shape), copies, groups)

    def window(self, start: Int[Array, ""] | int, rows: int) -> Self:
        """Keep only some whole tiles of the rows."""
        sizes = jnp.diff(jnp.clip(self.groups.ends - start, 0, rows), prepend=0)
        copies = jax.lax.dynamic_slice_in_dim(self.copies, start, rows)
        return type(self)(self.rows - start, copies, Groups(sizes, self.groups.tile))

    def dispatch(self, x: Float[Array, "tokens width"]) -> Float[Array, "rows width"]:
        """Copy each token to its rows. The other rows are zeros."""
        return _sum_rows(x, self._tokens, self.rows)

    def dispatch_copies(self, values: Float[Array, "tokens choices"]) -> Float[Array, "rows 1"]:
        return _sum_rows(values.reshape(-1, 1), self.copies[:, None], self.rows.reshape(-1, 1))

    def combine(self, y: Float[Array, "rows width"]) -> Float[Array, "tokens width"]:
        """Add up each token's rows."""
        return _sum_rows(y, self.rows, self._tokens)

    @property
    def _tokens(self) -> Int[Array, "rows 1"]:
        return self.copies[:, None] // self.rows.shape[1]


@jax.custom_vjp
def _sum_rows(x: Float[Array, "m width"], sources: Int[Array, "n a"], inverse: Int[Array, "m b"]) -> Array:
    """Give row i the sum of the rows `sources[i]`. `inverse` lists where each row goes, so the gradient is a gather."""
    parts = [x.at[column].get(mode="fill", fill_value=0, wrap_negative_indices=False) for column in sources.T]
    return sum((part.astype(jnp.float32) for part in parts[1:]), parts[0].astype(jnp.float32)).astype(x.dtype)


_sum_rows.defvjp(
    lambda x, sources, inverse: (_sum_rows(x, sources, inverse), (inverse, sources)),
    lambda indices, d_sums: (_sum_rows(d_sums, *indices), None, None),
)
