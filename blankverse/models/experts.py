"""A mixture of experts (MoE): a router, and feed-forward networks of which each token uses a few."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from blankverse.configs.model import ModelConfig
from blankverse.kernels.dropout import Dropout
from blankverse.kernels.experts.layer import (
    DOWN_AXES,
    UP_AXES,
    DropoutHashes,
    ExpertOptions,
    ExpertWeights,
    Projection,
    Routing,
    apply_experts,
)
from blankverse.models.auxiliary import Auxiliary
from blankverse.models.context import Context
from blankverse.models.layers import FeedForward, Hidden, initial_std
from blankverse.models.parameters import ParamSpec, parameter, report_statistic, state_variable
from blankverse.parallel.sharding import all_gather_weight, with_logical_constraint

RealTokens = Bool[Array, "batch length"]
Scores = Float[Array, "batch length experts"]

_EPSILON = 1e-20


@dataclass(frozen=True)
class BiasUpdate:
    """DeepSeek-V3's rule for the selection bias, which is applied once a step with the loads of the whole batch."""

    rate: float

    def __call__(self, bias: Float[Array, "*layers experts"], load: Float[Array, "*layers experts"]) -> Array:
        return bias + self.rate * jnp.sign(load.mean(-1, keepdims=True) - load)


class Router(nnx.Module):
    """Chooses each token's experts and their weights. Its losses are divided among the stack's `layers` of experts."""

    def __init__(self, config: ModelConfig, experts: int, layers: int) -> None:
        self.config, self.layers = config, layers
        self.kernel = parameter((config.width, experts), ("embed", None), "head", std=initial_std(config, config.width))
        update = BiasUpdate(config.router_bias_rate)
        self.selection_bias = state_variable((experts,), (None,), update=update) if config.router == "sigmoid" else None

    def __call__(self, x: Hidden, is_real: RealTokens) -> tuple[Routing, Auxiliary]:
        config, kernel = self.config, all_gather_weight(self.kernel[...], x.dtype, "embed", None)
        logits = jnp.matmul(x, kernel, preferred_element_type=jnp.float32)
        logits = with_logical_constraint(logits, "batch", "length", None)
        scores = jax.nn.softmax(logits) if self.selection_bias is None else jax.nn.sigmoid(logits)
        preferences = logits if self.selection_bias is None else scores + self.selection_bias[...]
        # Named, so that no remat policy chooses again, and perhaps differently, in the backward pass.
        choices = checkpoint_name(_top_k(jax.lax.stop_gradient(preferences), config.experts_per_token), "routing")

        is_chosen = choices[..., None] == jnp.arange(logits.shape[-1])
        weights = jnp.where(is_chosen, scores[:, :, None], 0).sum(-1)
        if config.router_normalize:
            total = weights.sum(-1, keepdims=True) + _EPSILON
            # A single weight is always 1. With its divisor held fixed, the router still learns from it.
            weights /= total if config.experts_per_token > 1 else jax.lax.stop_gradient(total)
        row_loads = jnp.sum(is_chosen & is_real[..., None, None], axis=(1, 2), dtype=jnp.float32)
        if self.selection_bias is not None:
            weights = report_statistic(weights, self.selection_bias[...], row_loads.sum(0))
        auxiliary = Auxiliary(self._losses(logits, scores, row_loads, is_real), expert_load=row_loads.sum(0))
        return Routing(choices, config.router_scale * weights), auxiliary

    def _losses(
        self, logits: Scores, scores: Scores, row_loads: Float[Array, "batch experts"], is_real: RealTokens
    ) -> dict[str, Array]:
        """The balance loss is taken within each row, so that micro-batches and devices do not change it."""
        config, losses = self.config, {}
        if config.balance_weight:
            probabilities = jnp.sum(scores / (scores.sum(-1, keepdims=True) + _EPSILON), 1, where=is_real[..., None])
            shares = row_loads / jnp.maximum(is_real.sum(1, keepdims=True), 1)
            losses["router_balance"] = config.balance_weight * logits.shape[-1] * jnp.sum(shares * probabilities)
        if config.router_z_loss and config.router == "softmax":
            squares = jnp.square(jax.nn.logsumexp(logits, axis=-1))
            losses["router_z"] = config.router_z_loss * jnp.sum(squares, where=is_real)
        return {name: total / self.layers for name, total in losses.items()}


def _top_k(scores: Scores, count: int) -> Int[Array, "batch length count"]:
    """Unlike `lax.top_k`, this is no sort on a TPU, and the compiler can shard it."""
    choices = []
    for _ in range(count):
        choices.append(scores.argmax(-1, keepdims=True))
        scores = jnp.where(choices[-1] == jnp.arange(scores.shape[-1]), -jnp.inf, scores)
    return jnp.concatenate(choices, axis=-1)


class ExpertLinear(nnx.Module):
    """A linear layer for each expert."""

    def __init__(self, config: ModelConfig, shape: tuple[int, int, int], axes: tuple[str, ...], gain: float) -> None:
        share, std = config.experts_per_token / shape[0], gain * initial_std(config, shape[1])
        self.kernel = ParamSpec(shape, axes, "matrix", std=std, active_share=share).as_param()
        bias = ParamSpec((shape[0], shape[2]), ("expert", None), "bias", active_share=share)
        self.bias = bias.as_param() if config.bias else None


class Experts(nnx.Module):
    """The routed experts. Each has the form of `FeedForward`."""

    def __init__(self, config: ModelConfig, experts: int, output_gain: float) -> None:
        self.config, width, inner = config, config.width, config.expert_size
        self.gate = ExpertLinear(config, (experts, width, inner), UP_AXES, 1.0) if config.gated else None
        self.up = ExpertLinear(config, (experts, width, inner), UP_AXES, 1.0)
        self.down = ExpertLinear(config, (experts, inner, width), DOWN_AXES, output_gain)

    def __call__(self, x: Hidden, routing: Routing, context: Context) -> Hidden:
        config = self.config
        inputs = tuple(
            Projection(layer.kernel[...].astype(x.dtype), None if layer.bias is None else layer.bias[...])
            for layer in ((self.up,) if self.gate is None else (self.gate, self.up))
        )
        weights = ExpertWeights(inputs, self.down.kernel[...].astype(x.dtype))
        options = ExpertOptions(config.activation, context.grouped_matmul, context.quantization, config.ffn_dropout)
        y = apply_experts(x, routing, weights, options, self._dropout_hashes(routing, context))
        if self.down.bias is None:
            return y
        biases = with_logical_constraint(self.down.bias[...], None, None)
        by_expert = jnp.where(routing.choices[..., None] == jnp.arange(len(biases)), routing.weights[..., None], 0)
        return y + (by_expert.sum(2) @ biases).astype(y.dtype)

    def _dropout_hashes(self, routing: Routing, context: Context) -> DropoutHashes | None:
        """A copy's hash follows it to its expert. Rows of any example meet there, so all share the columns' hashes."""
        rate, (_, length, count) = self.config.ffn_dropout, routing.choices.shape
        if not (context.training and rate):
            return None
        copies = Dropout.from_seeds(rate, context.dropout_seeds("expert inner"), length * count, 0).row_hashes
        columns = Dropout.from_seeds(rate, jnp.zeros(2, jnp.uint32), 0, self.config.expert_size).column_hashes
        return DropoutHashes(copies.reshape(routing.choices.shape), columns)


class MixtureOfExperts(nnx.Module):
    """The feed-forward of a sparse layer, of which its stack has `layers`."""

    def __init__(self, config: ModelConfig, output_gain: float, layers: int) -> None:
        assert config.experts is not None
        self.router = Router(config, config.experts, layers)
        self.experts = Experts(config, config.experts, output_gain)
        shared = config.model_copy(update={"ffn_width": config.shared_experts * config.expert_size})
        self.shared = FeedForward(shared, output_gain) if config.shared_experts else None

    def __call__(self, x: Hidden, is_real: RealTokens, context: Context) -> tuple[Hidden, Auxiliary]:
        routing, auxiliary = self.router(x, is_real)
        y = self.experts(x, routing, context)
        return y if self.shared is None else y + self.shared(x, context), auxiliary
