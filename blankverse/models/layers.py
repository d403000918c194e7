"""Linear layers, norms and the feed-forward. Each computes in the dtype of its input."""

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from blankverse.configs.model import ModelConfig
from blankverse.configs.quantization import Quantization
from blankverse.kernels.elementwise import activate, normalize
from blankverse.kernels.quantization import quantized_matmul
from blankverse.models.context import Context
from blankverse.models.parameters import Role, parameter
from blankverse.parallel.sharding import all_gather_weight, flatten_tokens, with_logical_constraint

Hidden = Float[Array, "batch length width"]


def initial_std(config: ModelConfig, fan_in: int) -> float:
    """Return the standard deviation of a matrix's initial values."""
    return fan_in**-0.5 if config.init == "fan_in" else config.init_std


def broadcast_cast(x: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Broadcast in float32 and then cast, so that the gradient is summed in float32. A GPU would use `dtype`."""
    return jnp.broadcast_to(x.astype(jnp.float32), shape).astype(dtype)


class Linear(nnx.Module):
    """A linear layer that maps [..., inputs] to [..., outputs].

    Args:
        config: The run's `model` settings.
        shape: The numbers of inputs and outputs.
        axes: The logical axis of each, such as ("embed", None).
        gain: A factor on the initial standard deviation.
        role: "matrix", or "head" for a layer that outputs logits.
        bias: Whether it has a bias. By default, `model.bias` decides.
    """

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

    def __call__(
        self, x: Float[Array, "*rows inputs"], quantization: Quantization = "none"
    ) -> Float[Array, "*rows outputs"]:
        if quantization == "none":
            kernel = all_gather_weight(self.kernel[...], x.dtype, *self.axes)
            # Flattened to 2-D, so that the kernel's gradient is one matmul with no transposed copy before it.
            y = (flatten_tokens(x) @ kernel).reshape(*x.shape[:-1], -1)
        else:
            y = quantized_matmul(quantization, self.axes, x, self.kernel[...].astype(x.dtype))
        return y if self.bias is None else y + broadcast_cast(self.bias[...], y.shape, y.dtype)


class Norm(nnx.Module):
    """LayerNorm or RMSNorm over the last axis, as `model.norm` says. It is always computed in float32.

    Args:
        config: The run's `model` settings.
        width: The size of the last axis.
    """

    def __init__(self, config: ModelConfig, width: int) -> None:
        self.centered, self.epsilon = config.norm == "layer", config.norm_epsilon
        self.is_zero_centered = config.zero_centered_norm
        self.scale = parameter((width,), (None,), "norm", mean=0.0 if self.is_zero_centered else 1.0)
        self.bias = parameter((width,), (None,), "bias") if self.centered and config.bias else None

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        bias = None if self.bias is None else self.bias[...]
        # Flattened as in `Linear`, so that XLA can fuse the residual addition into a matmul with no copy before it.
        rows = flatten_tokens(x) if x.ndim == 3 else x
        scale = 1 + self.scale[...] if self.is_zero_centered else self.scale[...]
        return normalize(rows, scale, bias, self.epsilon, self.centered).reshape(x.shape)


class FeedForward(nnx.Module):
    """A two-layer MLP, optionally gated (SwiGLU, GeGLU)."""

    def __init__(self, config: ModelConfig, output_gain: float) -> None:
        self.config = config
        shape = (config.width, config.ffn_size)
        self.gate = Linear(config, shape, ("embed", "ffn")) if config.gated else None
        self.up = Linear(config, shape, ("embed", "ffn"))
        self.down = Linear(config, (config.ffn_size, config.width), ("ffn", "embed"), gain=output_gain)

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        layers = (self.up,) if self.gate is None else (self.gate, self.up)
        inner = activate(self.config.activation, *(layer(x, context.quantization) for layer in layers))
        inner = with_logical_constraint(inner, "batch", "length", "ffn")
        return self.down(context.dropout(inner, self.config.ffn_dropout, "ffn inner"), context.quantization)
