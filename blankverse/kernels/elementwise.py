"""Activation functions, LayerNorm and RMSNorm, with backward passes that need only their inputs.

These operations are bound by memory traffic, and automatic differentiation would store several float32 copies of each
activation. The custom gradients recompute those values instead, behind a `barrier` that stops XLA from reusing them.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from blankverse.parallel.sharding import mesh_platform

Tree = TypeVar("Tree")


def barrier(values: Tree) -> Tree:
    """Stop XLA from merging, fusing or reordering work across these values. It is skipped on a CPU, for speed."""
    return values if mesh_platform() == "cpu" else jax.lax.optimization_barrier(values)


Activations = Float[Array, "*shape"]

_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def activate(name: str, x: Activations, multiplier: Activations | None = None) -> Activations:
    """Apply an activation function. A gated feed-forward multiplies the result by a second projection."""
    return _activate(name, x, multiplier)


def _activate(name: str, x: Activations, multiplier: Activations | None) -> Activations:
    return _FUNCTIONS[name](x) if multiplier is None else _FUNCTIONS[name](x) * multiplier


def _activate_backward(
    name: str, inputs: tuple[Activations, Activations | None], d_y: Activations
) -> tuple[Array, ...]:
    # Without the barrier, XLA would reuse the forward pass's intermediate values, and so store them.
    return jax.vjp(functools.partial(_activate, name), *barrier(inputs))[1](d_y)


activate.defvjp(lambda name, *inputs: (_activate(name, *inputs), inputs), _activate_backward)


def apply_soft_cap(logits: Activations, cap: float | None) -> tuple[Activations, Activations | None]:
    """Return `cap * tanh(logits / cap)` and its derivative, or the logits and None if there is no cap."""
    if cap is None:
        return logits, None
    squashed = jnp.tanh(logits / cap)
    return cap * squashed, 1 - jnp.square(squashed)


Rows = Float[Array, "*rows width"]
Vector = Float[Array, " width"]
Statistic = Float[Array, "*rows 1"]
_Residuals = tuple[Rows, Statistic | None, Statistic, Vector, Vector | None]


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def normalize(x: Rows, scale: Vector, bias: Vector | None, epsilon: float, subtract_mean: bool) -> Rows:
    """Normalize the last axis in float32, and return the dtype of `x`."""
    return _normalize_forward(x, scale, bias, epsilon, subtract_mean)[0]


def _normalize_forward(
    x: Rows, scale: Vector, bias: Vector | None, epsilon: float, subtract_mean: bool
) -> tuple[Rows, _Residuals]:
    mean = x.astype(jnp.float32).mean(-1, keepdims=True) if subtract_mean else None
    centered = _center(x, mean)
    if mean is not None and x.dtype == jnp.bfloat16:
        # One pass for both moments. What it loses to cancellation is far below the input's own rounding.
        variance = jnp.maximum(jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True) - jnp.square(mean), 0)
    else:
        variance = jnp.square(centered).mean(-1, keepdims=True)
    inverse_std = jax.lax.rsqrt(variance + epsilon)
    y = centered * inverse_std * scale
    return (y if bias is None else y + bias).astype(x.dtype), (x, mean, inverse_std, scale, bias)


def _normalize_backward(
    epsilon: float, subtract_mean: bool, residuals: _Residuals, d_y: Rows
) -> tuple[Rows, Vector, Vector | None]:
    x, mean, inverse_std, scale, bias = residuals
    # Without the barrier, XLA would reuse the forward pass's float32 values, and so store them.
    x = barrier(x)
    normalized, d_y = _center(x, mean) * inverse_std, d_y.astype(jnp.float32)
    d_normalized = d_y * scale
    d_centered = d_normalized - normalized * (d_normalized * normalized).mean(-1, keepdims=True)
    if subtract_mean:
        d_centered -= d_normalized.mean(-1, keepdims=True)
    rows = tuple(range(x.ndim - 1))
    d_bias = None if bias is None else d_y.sum(rows)
    return (d_centered * inverse_std).astype(x.dtype), (d_y * normalized).sum(rows), d_bias


normalize.defvjp(_normalize_forward, _normalize_backward)


def _center(x: Rows, mean: Statistic | None) -> Rows:
    return x.astype(jnp.float32) if mean is None else x.astype(jnp.float32) - mean
