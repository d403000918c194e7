"""Megablox, JAX's grouped matmul for TPUs."""

import importlib
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from blankverse.configs.quantization import Quantization
from blankverse.kernels.experts.grouped_matmul import Groups, Kernels, Rows

_LANES = 128
_ROW_BLOCKS = (512, 256, 128)
# The two operands, twice each, and a float32 sum must fit in the 16 MiB of vector memory that a kernel gets.
_MAX_BLOCK_BYTES = 2048


@dataclass(frozen=True)
class Megablox:
    interpret: bool = False
    """Emulate the kernel, slowly, on any platform."""
    name = label = "megablox"

    def unsupported_reason(self, quantization: Quantization, platform: str) -> str | None:
        if platform != "tpu" and not self.interpret:
            return f"needs a TPU, and this is a {platform.upper()}"
        return None if quantization == "none" else "has no 8-bit kernel (train.quantization)"

    def tile(self, group_size: float) -> int:
        return _LANES

    def matmul(self, rows: Rows, kernels: Kernels, groups: Groups, dtype: DTypeLike, *, transposed: bool) -> Rows:
        tiling = _choose_tiling(rows, kernels.shape[1 if transposed else 2])
        output = _import_kernels().gmm(
            rows, kernels, groups.sizes, jnp.dtype(dtype), tiling, transpose_rhs=transposed, interpret=self.interpret
        )
        # The kernel leaves the rows after the last group unwritten.
        return jnp.where(jnp.arange(len(rows))[:, None] < groups.ends[-1], output, 0)

    def kernel_gradient(self, rows: Rows, d_output: Rows, groups: Groups, dtype: DTypeLike) -> Kernels:
        tiling = _choose_tiling(rows, d_output.shape[1])
        return _import_kernels().tgmm(
            rows.T, d_output, groups.sizes, jnp.dtype(dtype), tiling, interpret=self.interpret
        )


def _import_kernels() -> Any:
    """Pallas is slow to import, and only a TPU needs it. The package has a function with this module's name."""
    return importlib.import_module("jax.experimental.pallas.ops.tpu.megablox.gmm")


def _choose_tiling(rows: Rows, outputs: int) -> tuple[int, int, int]:
    def split_evenly(size: int) -> int:
        lanes, most = -(-size // _LANES), _MAX_BLOCK_BYTES // rows.dtype.itemsize // _LANES
        return _LANES * -(-lanes // -(-lanes // most))

    block = next(block for block in _ROW_BLOCKS if len(rows) % block == 0)
    return block, split_evenly(rows.shape[1]), split_evenly(outputs)
