"""Matmuls in FP8 or int8, forward and backward, with current scaling: each operand is scaled by its own largest value.

FP8 has one scale for a tensor, as cuBLAS needs. Weights and activations are e4m3, and gradients e5m2. int8 has far less
range, so it has a scale for each row or column, and an operand is quantized again for each matmul that reads it.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from blankverse.configs.quantization import Quantization
from blankverse.parallel.sharding import Axes, all_gather_weight, flatten_tokens, local_size

FP8_CALL = "__cublas$lt$matmul$f8"
"""What a compiled GPU program calls for a real FP8 matmul."""

_MIN_MAGNITUDE = 1e-30
_MANTISSA, _EXPONENT = 0x007FFFFF, 0x7F800000


class Quantized(NamedTuple):
    """An array as `values * scale`. The scale is float32, and broadcasts against the values."""

    values: Array
    scale: Array


def quantize(
    x: Array, quantization: Quantization, contracted: Sequence[int], *, is_gradient: bool = False, terms: int = 1
) -> Quantized:
    """Round an operand of a matmul that sums over its `contracted` axes. int32 must hold a sum of `terms` products."""
    if quantization == "int8":
        limit = min(127, math.isqrt((2**31 - 1) // terms))
        largest = jnp.abs(x).max(tuple(contracted), keepdims=True).astype(jnp.float32)
        scale = jnp.maximum(largest, _MIN_MAGNITUDE) / limit
        return Quantized(jnp.round(x.astype(jnp.float32) / scale).astype(jnp.int8), scale)
    dtype = jnp.float8_e5m2 if is_gradient else jnp.float8_e4m3fn
    scale = jnp.maximum(jnp.abs(x).max().astype(jnp.float32), _MIN_MAGNITUDE) / float(jnp.finfo(dtype).max)
    # Rounded up to a power of two, so that scaling is exact in any dtype, and no value needs clipping.
    bits = (jax.lax.bitcast_convert_type(scale, jnp.uint32) + _MANTISSA) & _EXPONENT
    scale = jax.lax.bitcast_convert_type(bits, jnp.float32)
    return Quantized((x.astype(jnp.float32) / scale).astype(dtype), scale)


def multiply(equation: str, left: Array, right: Array) -> Array:
    """Apply an einsum to operands of any dtype, and return its sums in float32."""

    def in_dtype(operands: DTypeLike | None, sums: DTypeLike, left: Array, right: Array) -> Array:
        left, right = (x if operands is None else x.astype(operands) for x in (left, right))
        return jnp.einsum(equation, left, right, preferred_element_type=sums).astype(jnp.float32)

    if left.dtype.itemsize > 1:
        return in_dtype(None, jnp.float32, left, right)
    if left.dtype != jnp.int8:
        return in_dtype(jnp.bfloat16, jnp.float32, left, right)
    # A CPU has no fast kernel for integers.
    emulated, native = (
        functools.partial(in_dtype, jnp.float32, jnp.float32),
        functools.partial(in_dtype, None, jnp.int32),
    )
    product: Array = jax.lax.platform_dependent(left, right, cpu=emulated, default=native)
    return product


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def quantized_matmul(
    quantization: Quantization,
    axes: Axes,
    x: Float[Array, "batch length inputs"],
    kernel: Float[Array, "inputs outputs"],
) -> Float[Array, "batch length outputs"]:
    """Return `x @ kernel`. The kernel, whose logical axes are `axes`, is quantized before it is all-gathered."""
    return _matmul(quantization, axes, x, kernel, is_gradient=False)


def _matmul(quantization: Quantization, axes: Axes, x: Array, kernel: Array, *, is_gradient: bool) -> Array:
    left = quantize(flatten_tokens(x), quantization, [-1], is_gradient=is_gradient, terms=len(kernel))
    right = quantize(kernel, quantization, [0], terms=len(kernel))
    right = right._replace(values=all_gather_weight(right.values, right.values.dtype, *axes))
    if quantization == "fp8":
        y = _dequantize(left, x.dtype) @ _dequantize(right, x.dtype)
    else:
        y = (multiply("...i,io->...o", left.values, right.values) * left.scale * right.scale).astype(x.dtype)
    return y.reshape(*x.shape[:-1], -1)


def _backward(quantization: Quantization, axes: Axes, inputs: tuple[Array, Array], d_y: Array) -> tuple[Array, Array]:
    x, kernel = inputs
    d_x = _matmul(quantization, axes[::-1], d_y, kernel.T, is_gradient=True)
    if quantization == "fp8":
        left, right = quantize(flatten_tokens(x), "fp8", []), quantize(flatten_tokens(d_y), "fp8", [], is_gradient=True)
        d_kernel = jnp.einsum("...i,...o->io", _dequantize(left, x.dtype), _dequantize(right, x.dtype))
    else:
        # Each device's rows have their own scales, so that their sum fits in int32 and needs no collective.
        rows = local_size("batch", len(x))
        left, right = (
            quantize(one.reshape(-1, rows, *one.shape[1:]), "int8", [1, 2], terms=rows * x.shape[1]) for one in (x, d_y)
        )
        partials = multiply("dbti,dbto->dio", left.values, right.values) * left.scale[:, 0].mT * right.scale[:, 0]
        d_kernel = jax.lax.reduce_sum(partials.astype(x.dtype), (0,))
    return d_x, all_gather_weight(d_kernel, kernel.dtype, *axes)


quantized_matmul.defvjp(lambda *inputs: (_matmul(*inputs, is_gradient=False), inputs[2:]), _backward)


def _dequantize(x: Quantized, dtype: DTypeLike) -> Array:
    """Just before a matmul, this is the pattern that XLA replaces with one FP8 call to cuBLAS."""
    return x.values.astype(dtype) * x.scale.astype(dtype)
