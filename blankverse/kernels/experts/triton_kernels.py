"""The grouped matmul in Triton. A program owns one block of the result, so there are no atomics.

Capitalized parameters are pointers. `ROWS`, `INPUTS` and `OUTPUTS` are the sizes of the operands' axes.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

# Hopper adds up FP8 products in less than float32, so their partial sums are moved to float32 this often.
_IMPRECISE_TERMS = constexpr(64)


@triton.jit
def _load(pointers: tensor, is_inside: tensor, IS_WHOLE: constexpr) -> tensor:
    return tl.load(pointers) if IS_WHOLE else tl.load(pointers, is_inside, other=0.0)


@triton.jit
def matmul(Rows: tensor, Kernels: tensor, TileGroups: tensor, Output: tensor, GROUPS: constexpr, INPUTS: constexpr,
           OUTPUTS: constexpr, TRANSPOSED: constexpr, TILE: constexpr, BLOCK_IN: constexpr,
           BLOCK_OUT: constexpr) -> None:  # fmt: skip
    """Multiply a tile of rows by a block of its group's kernel, which is [OUTPUTS, INPUTS] if it is `TRANSPOSED`."""
    # Neighbouring programs share a tile and a kernel, which then stay in the L2 cache.
    tile, outputs = tl.program_id(1), tl.program_id(0) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    group, rows, inputs = tl.load(TileGroups + tile), tl.arange(0, TILE), tl.arange(0, BLOCK_IN)
    Rows += tile.to(tl.int64) * (TILE * INPUTS) + rows[:, None] * INPUTS + inputs[None, :]
    Kernels += group.to(tl.int64) * (INPUTS * OUTPUTS)
    if TRANSPOSED:
        Kernels += inputs[:, None] + outputs[None, :] * INPUTS
    else:
        Kernels += inputs[:, None] * OUTPUTS + outputs[None, :]
    total = tl.zeros((TILE, BLOCK_OUT), tl.float32)
    for start in range(0, tl.where(group < GROUPS, INPUTS, 0), BLOCK_IN):
        is_input = inputs < INPUTS - start
        left = _load(Rows + start, is_input[None, :], INPUTS % BLOCK_IN == 0)
        right = _load(
            Kernels + start * (1 if TRANSPOSED else OUTPUTS),
            is_input[:, None] & (outputs[None, :] < OUTPUTS),
            INPUTS % BLOCK_IN == 0 and OUTPUTS % BLOCK_OUT == 0,
        )
        total = tl.dot(left, right, total, max_num_imprecise_acc=_IMPRECISE_TERMS)
    Output += tile.to(tl.int64) * (TILE * OUTPUTS) + rows[:, None] * OUTPUTS + outputs[None, :]
    tl.store(Output, total.to(Output.dtype.element_ty), outputs[None, :] < OUTPUTS)


@triton.jit
def kernel_gradient(Rows: tensor, DOutput: tensor, Edges: tensor, DKernels: tensor, ROWS: constexpr, INPUTS: constexpr,
                    OUTPUTS: constexpr, TRANSPOSED: constexpr, BLOCK_ROWS: constexpr, BLOCK_IN: constexpr,
                    BLOCK_OUT: constexpr) -> None:  # fmt: skip
    """Sum a block of a group's outer products. `TRANSPOSED` operands have their rows last."""
    group, rows = tl.program_id(2), tl.arange(0, BLOCK_ROWS)
    inputs = tl.program_id(1) * BLOCK_IN + tl.arange(0, BLOCK_IN)
    outputs = tl.program_id(0) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    if TRANSPOSED:
        Rows += inputs[:, None].to(tl.int64) * ROWS + rows[None, :]
        DOutput += rows[:, None] + outputs[None, :].to(tl.int64) * ROWS
    else:
        Rows += inputs[:, None] + rows[None, :] * INPUTS
        DOutput += rows[:, None] * OUTPUTS + outputs[None, :]
    total = tl.zeros((BLOCK_IN, BLOCK_OUT), tl.float32)
    for block in range(tl.load(Edges + group) // BLOCK_ROWS, tl.load(Edges + group + 1) // BLOCK_ROWS):
        start = tl.cast(block, tl.int64) * BLOCK_ROWS
        left = _load(Rows + start * (1 if TRANSPOSED else INPUTS), inputs[:, None] < INPUTS, INPUTS % BLOCK_IN == 0)
        right = _load(
            DOutput + start * (1 if TRANSPOSED else OUTPUTS), outputs[None, :] < OUTPUTS, OUTPUTS % BLOCK_OUT == 0
        )
        total = tl.dot(left, right, total, max_num_imprecise_acc=_IMPRECISE_TERMS)
    DKernels += group.to(tl.int64) * (INPUTS * OUTPUTS) + inputs[:, None] * OUTPUTS + outputs[None, :]
    tl.store(DKernels, total.to(DKernels.dtype.element_ty), (inputs[:, None] < INPUTS) & (outputs[None, :] < OUTPUTS))
