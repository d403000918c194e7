"""The optimizers. Each gives the direction of an update, which the step multiplies by the learning rate."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from blankverse.configs.schema import OptimizerConfig
from blankverse.models.parameters import Params, ParamSpec
from blankverse.trainer.muon import orthogonalize
from blankverse.trainer.norms import global_norm
from blankverse.trainer.parametrization import STANDARD, Parametrization

ParamSpecs = Mapping[str, ParamSpec]


@dataclass(frozen=True)
class OptimizerSpec:
    """The `optimizer` settings that are traced. The others make up the schedule, which runs on the host."""

    name: str
    weight_decay: float
    decay_roles: tuple[str, ...]
    beta1: float
    beta2: float
    epsilon: float
    muon_momentum: float
    muon_size: float
    layer_decay: float
    clip_norm: float | None
    parametrization: Parametrization

    @classmethod
    def from_config(cls, config: OptimizerConfig, parametrization: Parametrization = STANDARD) -> Self:
        settings = config.model_dump(include={field.name for field in dataclasses.fields(cls)})
        return cls(**settings, parametrization=parametrization)


def build_optimizer(
    spec: OptimizerSpec, param_specs: ParamSpecs, dtype: DTypeLike = "float32"
) -> optax.GradientTransformation:
    """Build an optimizer, whose state is in float32. Muon's Newton-Schulz iterations run in `dtype`."""
    preconditioner = optax.scale_by_adam(spec.beta1, spec.beta2, spec.epsilon)
    if spec.name == "muon":
        momentum = optax.trace(spec.muon_momentum, nesterov=True)
        muon = optax.named_chain(("momentum", momentum), ("step", orthogonalize(param_specs, spec.muon_size, dtype)))
        preconditioner = _partition_matrices(param_specs, muon, preconditioner)
    elif spec.name == "adafactor":
        adafactor = optax.named_chain(
            ("factored", optax.scale_by_factored_rms()),
            ("clip", optax.clip_by_block_rms(1.0)),
            ("relative", optax.scale_by_param_block_rms()),
        )
        preconditioner = _per_layer(adafactor, param_specs)
    decays = {name: param.role in spec.decay_roles for name, param in param_specs.items()}
    # Checkpoints name the state by these labels, so they must not change.
    update = [
        (spec.name, preconditioner),
        ("rates", _stateless(spec.parametrization.scale_update)),
        ("decay", optax.add_decayed_weights(spec.weight_decay, decays)),
    ]
    if spec.name == "stable-adamw":
        update = [("stable", _clip_updates(optax.named_chain(*update), spec, param_specs))]
    chain = [
        ("multipliers", _stateless(spec.parametrization.scale_gradient)),
        ("clip", optax.identity() if spec.clip_norm is None else _clip_gradient(spec.clip_norm, param_specs)),
        ("epsilon", _stateless(spec.parametrization.scale_for_epsilon)),
        *update,
    ]
    if spec.name == "lamb":
        chain.append(("trust", _trust_ratio(param_specs)))
    if spec.layer_decay < 1:
        chain.append(("layers", _layerwise_lr_decay(spec.layer_decay, param_specs)))
    return optax.named_chain(*chain)


def _stateless(function: Callable[[Params], Params]) -> optax.GradientTransformation:
    return optax.stateless(lambda updates, _: function(updates))


def _clip_gradient(max_norm: float, param_specs: ParamSpecs) -> optax.GradientTransformation:
    """Clip by the global norm. Unlike Optax's, it is summed as the logged norms are, so the sums are shared."""

    def clip(gradient: Params) -> Params:
        norm = global_norm(gradient, param_specs)
        return {name: jnp.where(norm < max_norm, x, x / norm * max_norm) for name, x in gradient.items()}

    return _stateless(clip)


def _clip_updates(
    adamw: optax.GradientTransformation, spec: OptimizerSpec, param_specs: ParamSpecs
) -> optax.GradientTransformation:
    """Lower a tensor's learning rate when its gradient outgrows Adam's second moment (Wortsman et al., 2023)."""

    def update(gradient: Params, state: dict[str, Any], params: Params) -> tuple[Params, dict[str, Any]]:
        updates, state = adamw.update(gradient, state, params)
        moments = optax.tree.bias_correction(state[spec.name].nu, spec.beta2, state[spec.name].count)

        def clip(name: str) -> jax.Array:
            ratios = jnp.square(gradient[name]) / jnp.maximum(moments[name], spec.epsilon**2)
            axes = tuple(range(param_specs[name].leading_axes, ratios.ndim))
            return updates[name] / jnp.maximum(jnp.sqrt(ratios.mean(axes, keepdims=True)), 1)

        return {name: clip(name) for name in updates}, state

    return optax.GradientTransformation(adamw.init, update)


def _layerwise_lr_decay(decay: float, param_specs: ParamSpecs) -> optax.GradientTransformation:
    """Multiply each update by `decay` once for every layer above its own. An encoder is below its decoder."""
    stacks = [f"backbone.{name}." for name in ("decoder", "encoder")]
    ends = {name: spec.first_layer + spec.shape[0] for name, spec in param_specs.items() if spec.stacked}
    depths = [max((end for name, end in ends.items() if name.startswith(stack)), default=0) for stack in stacks]

    def layers_above(name: str) -> int | np.ndarray:
        stack = next((index for index, prefix in enumerate(stacks) if name.startswith(prefix)), None)
        if stack is None:
            return sum(depths) + 1 if name.startswith("backbone.") else 0
        above, spec = sum(depths[:stack]), param_specs[name]
        if not spec.stacked:  # It belongs to the nearer end of its stack.
            return above if "final_norm" in name else above + depths[stack] + 1
        layers = np.arange(spec.first_layer, ends[name])
        return (above + depths[stack] - layers).reshape(-1, *[1] * (len(spec.shape) - 1))

    factors = {name: np.asarray(decay ** layers_above(name), np.float32) for name in param_specs}
    return optax.stateless(lambda updates, _: {name: factors[name] * update for name, update in updates.items()})


def _partition_matrices(
    param_specs: ParamSpecs, matrices: optax.GradientTransformation, others: optax.GradientTransformation
) -> optax.GradientTransformation:
    """Apply one transformation to the matrices and another to the rest. `optax.partition` would rename the state."""
    parts = {"matrices": matrices, "others": others}

    def select(part: str, tree: Params) -> Params:
        return {name: x for name, x in tree.items() if (param_specs[name].role == "matrix") == (part == "matrices")}

    def init(params: Params) -> dict[str, Any]:
        return {part: inner.init(select(part, params)) for part, inner in parts.items()}

    def update(updates: Params, state: dict[str, Any], params: Params) -> tuple[Params, dict[str, Any]]:
        pairs = {part: inner.update(select(part, updates), state[part]) for part, inner in parts.items()}
        return pairs["matrices"][0] | pairs["others"][0], {part: pair[1] for part, pair in pairs.items()}

    return optax.GradientTransformation(init, update)


def _trust_ratio(param_specs: ParamSpecs) -> optax.GradientTransformation:
    """Apply LAMB's trust ratio. Norms and biases keep Adam's update, as in ALBERT."""
    scaled = _per_layer(optax.scale_by_trust_ratio(), param_specs)

    def update(updates: Params, state: dict[str, Any], params: Params) -> tuple[Params, dict[str, Any]]:
        kept = {name: value for name, value in updates.items() if param_specs[name].role in ("norm", "bias")}
        return scaled.update(updates, state, params)[0] | kept, state

    return optax.GradientTransformation(scaled.init, update)


def _per_layer(inner: optax.GradientTransformation, param_specs: ParamSpecs) -> optax.GradientTransformation:
    """Apply a transformation that takes statistics of whole tensors to each layer, and each expert, apart."""

    def lift(function: Callable[..., Any], name: str) -> Callable[..., Any]:
        for _ in range(param_specs[name].leading_axes):
            function = jax.vmap(function)
        return function

    def init(params: Params) -> dict[str, Any]:
        return {name: lift(inner.init, name)(value) for name, value in params.items()}

    def update(updates: Params, state: dict[str, Any], params: Params) -> tuple[Params, dict[str, Any]]:
        pairs = {name: lift(inner.update, name)(updates[name], state[name], params[name]) for name in updates}
        return {name: pair[0] for name, pair in pairs.items()}, {name: pair[1] for name, pair in pairs.items()}

    return optax.GradientTransformation(init, update)
