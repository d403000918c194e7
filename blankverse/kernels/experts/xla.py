"""The grouped matmul as a loop over the tiles in use, which runs on every platform.

`jax.lax.ragged_dot` is not used, since on CPUs and GPUs it multiplies every row by every group's matrix.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from blankverse.configs.quantization import Quantization
from blankverse.kernels.experts.grouped_matmul import Groups, Kernels, Rows
from blankverse.kernels.quantization import multiply

_MAX_TILE = 512
_TILES_PER_GROUP = 4


@dataclass(frozen=True)
class XlaGrouped:
    name = label = "xla"

    def unsupported_reason(self, quantization: Quantization, platform: str) -> str | None:
        return None

    def tile(self, group_size: float) -> int:
        # Each tile reads a whole matrix, and each group wastes half a tile.
        return min(_MAX_TILE, 2 ** round(math.log2(max(1, group_size / _TILES_PER_GROUP))))

    def matmul(self, rows: Rows, kernels: Kernels, groups: Groups, dtype: DTypeLike, *, transposed: bool) -> Rows:
        tiles, bounds = rows.reshape(-1, groups.tile, rows.shape[1]), _tile_bounds(groups)
        in_use = jnp.argsort(groups.sizes == 0, stable=True)

        def multiply_group(at: Array, output: Array) -> Array:
            kernel = kernels[in_use[at]].T if transposed else kernels[in_use[at]]

            def multiply_tile(index: Array, output: Array) -> Array:
                product = multiply("ri,io->ro", tiles[index], kernel).astype(dtype)
                return jax.lax.dynamic_update_index_in_dim(output, product, index, 0)

            return jax.lax.fori_loop(bounds[in_use[at], 0], bounds[in_use[at], 1], multiply_tile, output)

        zeros = jnp.zeros((*tiles.shape[:2], kernels.shape[1 if transposed else 2]), dtype)
        return jax.lax.fori_loop(0, jnp.count_nonzero(groups.sizes), multiply_group, zeros).reshape(len(rows), -1)

    def kernel_gradient(self, rows: Rows, d_output: Rows, groups: Groups, dtype: DTypeLike) -> Kernels:
        tiles, d_tiles = (x.reshape(-1, groups.tile, x.shape[1]) for x in (rows, d_output))

        def add_tile(index: Array, total: Array) -> Array:
            return total + multiply("ri,ro->io", tiles[index], d_tiles[index])

        def sum_group(bounds: Array) -> Array:
            zeros = jnp.zeros((rows.shape[1], d_output.shape[1]), jnp.float32)
            return jax.lax.fori_loop(bounds[0], bounds[1], add_tile, zeros).astype(dtype)

        return jax.lax.map(sum_group, _tile_bounds(groups))


def _tile_bounds(groups: Groups) -> Int[Array, "groups 2"]:
    return jnp.stack([groups.ends - groups.sizes, groups.ends], 1) // groups.tile
