"""The Triton backend of the grouped matmul, for NVIDIA GPUs: its tile sizes, and the calls of its kernels."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from blankverse.configs.quantization import FIRST_FP8_GPU, Quantization
from blankverse.kernels.experts.grouped_matmul import Groups, Kernels, Rows
from blankverse.kernels.triton_call import KernelLaunch, find_missing_requirement, triton_call

_AMPERE, _HOPPER = 80, 90
_TILE = 128
_CONTRACTED_BYTES = 128


class Tiling(NamedTuple):
    outputs: int
    warps: int
    stages: int


# The first is the default. The last fits the 99 KiB of shared memory that the smaller Ampere and Ada GPUs have.
_TILINGS = {"large": Tiling(256, 8, 3), "medium": Tiling(128, 8, 4), "small": Tiling(128, 4, 3)}
TILING_NAMES = tuple(_TILINGS)


@dataclass(frozen=True)
class TritonGrouped:
    """FP8 units read only operands whose contracted axis is last, so XLA transposes those as it quantizes them."""

    tiling: str = TILING_NAMES[0]
    compute_capability: int = _HOPPER
    name = "triton"

    @property
    def label(self) -> str:
        return f"triton ({self.tiling} tiles)"

    def unsupported_reason(self, quantization: Quantization, platform: str) -> str | None:
        if self.compute_capability < _AMPERE:
            return "needs an Ampere GPU or later"
        if quantization == "int8" or (quantization == "fp8" and self.compute_capability < FIRST_FP8_GPU):
            return f"has no kernel for train.quantization={quantization} on this GPU"
        return find_missing_requirement(platform)

    def tile(self, group_size: float) -> int:
        return _TILE

    def matmul(self, rows: Rows, kernels: Kernels, groups: Groups, dtype: DTypeLike, *, transposed: bool) -> Rows:
        if rows.dtype.itemsize == 1 and not transposed:
            kernels, transposed = kernels.mT, True
        (count, inputs), outputs, block = rows.shape, kernels.shape[1 if transposed else 2], self._block_out(rows)
        sizes = {"GROUPS": len(kernels), "INPUTS": inputs, "OUTPUTS": outputs, "TRANSPOSED": transposed}
        blocks = {"TILE": _TILE, "BLOCK_IN": _CONTRACTED_BYTES // rows.dtype.itemsize, "BLOCK_OUT": block}
        arrays = {"Rows": rows, "Kernels": kernels, "TileGroups": groups.of_tiles(count)}
        output = {"Output": jax.ShapeDtypeStruct((count, outputs), dtype)}
        return self._call("matmul", (-(-outputs // block), count // _TILE), sizes | blocks, arrays, output)

    def kernel_gradient(self, rows: Rows, d_output: Rows, groups: Groups, dtype: DTypeLike) -> Kernels:
        (count, inputs), outputs, block = rows.shape, d_output.shape[1], self._block_out(rows)
        if transposed := rows.dtype.itemsize == 1:
            rows, d_output = rows.T, d_output.T
        sizes = {"ROWS": count, "INPUTS": inputs, "OUTPUTS": outputs, "TRANSPOSED": transposed}
        blocks = {"BLOCK_ROWS": _CONTRACTED_BYTES // rows.dtype.itemsize, "BLOCK_IN": _TILE, "BLOCK_OUT": block}
        arrays = {"Rows": rows, "DOutput": d_output, "Edges": jnp.pad(groups.ends, (1, 0))}
        output = {"DKernels": jax.ShapeDtypeStruct((len(groups.sizes), inputs, outputs), dtype)}
        grid = -(-outputs // block), -(-inputs // _TILE), len(groups.sizes)
        return self._call("kernel_gradient", grid, sizes | blocks, arrays, output)

    def _block_out(self, rows: Rows) -> int:
        # FP8 keeps a second, less precise sum in registers.
        return _TILINGS[self.tiling].outputs // (2 if rows.dtype.itemsize == 1 and self.tiling != "medium" else 1)

    def _call(
        self,
        name: str,
        grid: tuple[int, ...],
        constants: dict[str, int],
        arrays: dict[str, Array],
        output: dict[str, jax.ShapeDtypeStruct],
    ) -> Array:
        from blankverse.kernels.experts import triton_kernels  # Triton is optional.

        _, warps, stages = _TILINGS[self.tiling]
        kernel = getattr(triton_kernels, name)
        launch = KernelLaunch(kernel, f"grouped_{name}", grid, warps, stages, self.compute_capability, constants)
        return triton_call(launch, arrays, output)[0]
