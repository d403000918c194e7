"""Projections, norms and the feed-forward. Each computes in the precision of its input."""

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from blankverse.configs.model import ModelConfig
from blankverse.kernels.activations import activate
from blankverse.kernels.norm import normalize
from blankverse.models.context import Context
from blankverse.models.parameters import Role, parameter
from blankverse.parallel.sharding import all_gather_weight, with_logical_constraint


def initial_std(config: ModelConfig, fan_in: int) -> float:
    return fan_in**-0.5 if config.init == "fan_in" else config.init_std


def broadcast_cast(x: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Broadcast in float32 and then cast, so that the gradient is summed in float32. A GPU would use `dtype`."""
    return jnp.broadcast_to(x.astype(jnp.float32), shape).astype(dtype)


class Linear(nnx.Module):
    def __init__(
        self,
        config: ModelConfig,
        shape: tuple[int, int],
        axes: tuple[str | None, str | None],
        *,
        gain: float = 1.0,
        role: Role = "matrix",
        bias: bool | None = None,
    ) -> None:
        self.axes = axes
        self.kernel = parameter(shape, axes, role, std=gain * initial_std(config, shape[0]))
        self.bias = parameter(shape[1:], (None,), "bias") if (config.bias if bias is None else bias) else None

    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        kernel = all_gather_weight(self.kernel[...], x.dtype, *self.axes)
        # As a plain matrix, so that the kernel's gradient is one product with no transposed copy before it.
        y = (x.reshape(-1, x.shape[-1]) @ kernel).reshape(*x.shape[:-1], -1)
        return y if self.bias is None else y + broadcast_cast(self.bias[...], y.shape, y.dtype)


class Norm(nnx.Module):
    """LayerNorm or RMSNorm, always computed in float32."""

    def __init__(self, config: ModelConfig, width: int) -> None:
        self.centred, self.epsilon = config.norm == "layer", config.norm_epsilon
        self.scale = parameter((width,), (None,), "norm", mean=1.0)
        self.bias = parameter((width,), (None,), "bias") if self.centred and config.bias else None

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        bias = None if self.bias is None else self.bias[...]
        # A residual stream as a matrix, like in `Linear`: XLA then adds to it inside a matmul, with no copy before.
        rows = x.reshape(-1, x.shape[-1]) if x.ndim == 3 else x
        return normalize(rows, self.scale[...], bias, self.epsilon, self.centred).reshape(x.shape)


class FeedForward(nnx.Module):
    def __init__(self, config: ModelConfig, output_gain: float) -> None:
        self.config = config
        shape = (config.width, config.ffn_size)
        self.gate = Linear(config, shape, ("embed", "ffn")) if config.gated else None
        self.up = Linear(config, shape, ("embed", "ffn"))
        self.down = Linear(config, (config.ffn_size, config.width), ("ffn", "embed"), gain=output_gain)

    def __call__(self, x: Float[Array, "batch length width"], context: Context) -> Float[Array, "batch length width"]:
        projections = (self.up(x), None) if self.gate is None else (self.gate(x), self.up(x))
        inner = activate(self.config.activation, *projections)
        inner = with_logical_constraint(inner, "batch", None, "ffn")
        return self.down(context.dropout(inner, self.config.ffn_dropout, "ffn inner"))
