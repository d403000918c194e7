"""The grouped matmul, which multiplies each run of rows by its own matrix, and the interface of its backends."""

import functools
from dataclasses import dataclass, field
from typing import Protocol

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from blankverse.configs.quantization import Quantization
from blankverse.kernels.quantization import quantize

Rows = Float[Array, "rows width"]
Kernels = Float[Array, "groups inputs outputs"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Groups:
    """Consecutive runs of rows, from row 0. Each is a whole number of tiles, so that a tile has one matrix."""

    sizes: Int[Array, " groups"]
    tile: int = field(metadata={"static": True})

    @property
    def ends(self) -> Int[Array, " groups"]:
        return jnp.cumsum(self.sizes)

    def of_tiles(self, rows: int) -> Int[Array, " tiles"]:
        """Return each tile's group. Those after the last group get the number of groups."""
        return (jnp.arange(0, rows, self.tile)[:, None] >= self.ends).sum(1, dtype=jnp.int32)

    def of_rows(self, rows: int) -> Int[Array, " rows"]:
        return jnp.repeat(self.of_tiles(rows), self.tile)


class GroupedBackend(Protocol):
    """An implementation of the grouped matmul. Its work must grow with the rows in use, and not with the groups."""

    @property
    def name(self) -> str:
        """The value of `model.grouped_matmul` that selects this backend."""

    @property
    def label(self) -> str:
        """The name and any tuning parameters, as they are logged and recorded."""

    def unsupported_reason(self, quantization: Quantization, platform: str) -> str | None:
        """Return the reason why this backend cannot run, or None if it can."""

    def tile(self, group_size: float) -> int:
        """Return the number of rows in a tile, for groups of about this size."""

    def matmul(self, rows: Rows, kernels: Kernels, groups: Groups, dtype: DTypeLike, *, transposed: bool) -> Rows:
        """Multiply each group's rows by its kernel, or by the transpose. The rows after the last group give zeros."""

    def kernel_gradient(self, rows: Rows, d_output: Rows, groups: Groups, dtype: DTypeLike) -> Kernels:
        """Return `rows.T @ d_output` within each group. An empty group gives zeros."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def grouped_matmul(
    backend: GroupedBackend, quantization: Quantization, rows: Rows, kernels: Kernels, groups: Groups
) -> Rows:
    """Multiply each group's rows by its kernel."""
    return _matmul(backend, quantization, rows, kernels, groups, transposed=False)


def _matmul(
    backend: GroupedBackend,
    quantization: Quantization,
    rows: Rows,
    kernels: Kernels,
    groups: Groups,
    *,
    transposed: bool,
) -> Rows:
    if quantization == "none":
        return backend.matmul(rows, kernels, groups, rows.dtype, transposed=transposed)
    left = quantize(rows, quantization, [1], is_gradient=transposed, terms=rows.shape[1])
    right = quantize(kernels, quantization, [0, 2 if transposed else 1], terms=rows.shape[1])
    product = backend.matmul(left.values, right.values, groups, rows.dtype, transposed=transposed)
    return (product * left.scale * right.scale.ravel()).astype(rows.dtype)


def _backward(
    backend: GroupedBackend, quantization: Quantization, inputs: tuple[Rows, Kernels, Groups], d_output: Rows
) -> tuple[Rows, Kernels, None]:
    rows, kernels, groups = inputs
    d_rows = _matmul(backend, quantization, d_output, kernels, groups, transposed=True)
    if quantization == "none":
        return d_rows, backend.kernel_gradient(rows, d_output, groups, kernels.dtype), None
    left, right = quantize(rows, quantization, [0]), quantize(d_output, quantization, [0], is_gradient=True)
    product = backend.kernel_gradient(left.values, right.values, groups, kernels.dtype)
    return d_rows, (product * left.scale.reshape(-1, 1) * right.scale).astype(kernels.dtype), None


grouped_matmul.defvjp(lambda *inputs: (_matmul(*inputs, transposed=False), inputs[2:]), _backward)
