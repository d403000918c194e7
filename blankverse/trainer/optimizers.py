"""Optimizers. Each gives the direction of an update; the step multiplies it by the learning rate."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import optax
from jax.typing import DTypeLike

from blankverse.configs.schema import OptimizerConfig
from blankverse.models.parameters import Params, ParamSpec
from blankverse.trainer.muon import orthogonalize


def build_optimizer(
    config: OptimizerConfig, param_specs: Mapping[str, ParamSpec], dtype: DTypeLike = "float32"
) -> optax.GradientTransformation:
    """`dtype` is the precision of Muon's products. All state is in float32."""
    moments = optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)
    if config.name == "muon":
        momentum = optax.trace(config.muon_momentum, nesterov=True)
        muon = optax.named_chain(("momentum", momentum), ("step", orthogonalize(param_specs, config.muon_size, dtype)))
        moments = _by_role(param_specs, muon, moments)
    elif config.name == "adafactor":
        adafactor = optax.named_chain(
            ("factored", optax.scale_by_factored_rms()),
            ("clip", optax.clip_by_block_rms(1.0)),
            ("relative", optax.scale_by_param_block_rms()),
        )
        moments = _for_each_layer(adafactor, param_specs)
    decays = {name: declared.role in config.decay_roles for name, declared in param_specs.items()}
    trust = [("trust", _trust_ratio(param_specs))] if config.name == "lamb" else []
    # Checkpoints name the state by these labels, so they must not change.
    return optax.named_chain(
        (
            "clip",
            optax.identity() if config.clip_norm is None else optax.clip_by_global_norm(config.clip_norm),
        ),
        (config.name, moments),
        ("decay", optax.add_decayed_weights(config.weight_decay, decays)),
        *trust,
        *[("layers", _slower_further_down(config.layer_decay, param_specs))] * (config.layer_decay < 1),
    )


def _slower_further_down(decay: float, param_specs: Mapping[str, ParamSpec]) -> optax.GradientTransformation:
    """An encoder's blocks lie under its decoder's. What is in a stack but in no block goes with its nearer end."""
    stacks = [f"backbone.{name}." for name in ("decoder", "encoder")]
    depths = [
        max((one.shape[0] for name, one in param_specs.items() if one.stacked and name.startswith(stack)), default=0)
        for stack in stacks
    ]

    def levels_down(name: str) -> int | np.ndarray:
        at = next((at for at, stack in enumerate(stacks) if name.startswith(stack)), None)
        if at is None:
            return sum(depths) + 1 if name.startswith("backbone.") else 0
        above, declared = sum(depths[:at]), param_specs[name]
        if not declared.stacked:
            return above if "final_norm" in name else above + depths[at] + 1
        return above + np.arange(depths[at], 0, -1).reshape(-1, *[1] * (len(declared.shape) - 1))

    factors = {name: np.asarray(decay ** levels_down(name), np.float32) for name in param_specs}
    return optax.stateless(lambda updates, _: {name: factors[name] * update for name, update in updates.items()})


def _by_role(
    param_specs: Mapping[str, ParamSpec],
    matrices: optax.GradientTransformation,
    others: optax.GradientTransformation,
) -> optax.GradientTransformation:
    parts = {"matrices": matrices, "others": others}

    def own(part: str, tree: Params) -> Params:
        return {name: x for name, x in tree.items() if (param_specs[name].role == "matrix") == (part == "matrices")}

    def init(params: Params) -> dict[str, Any]:
        return {part: inner.init(own(part, params)) for part, inner in parts.items()}

    def update(updates: Params, state: dict[str, Any], params: Params) -> tuple[Params, dict[str, Any]]:
        pairs = {part: inner.update(own(part, updates), state[part]) for part, inner in parts.items()}
        return pairs["matrices"][0] | pairs["others"][0], {part: pair[1] for part, pair in pairs.items()}

    return optax.GradientTransformation(init, update)


def _trust_ratio(param_specs: Mapping[str, ParamSpec]) -> optax.GradientTransformation:
    """LAMB's. Norms and biases keep Adam's step, as in ALBERT."""
    scaled = _for_each_layer(optax.scale_by_trust_ratio(), param_specs)

    def update(updates: Params, state: dict[str, Any], params: Params) -> tuple[Params, dict[str, Any]]:
        kept = {name: value for name, value in updates.items() if param_specs[name].role in ("norm", "bias")}
        return scaled.update(updates, state, params)[0] | kept, state

    return optax.GradientTransformation(scaled.init, update)


def _for_each_layer(
    inner: optax.GradientTransformation, param_specs: Mapping[str, ParamSpec]
) -> optax.GradientTransformation:
    """Run a transformation that measures whole tensors on each layer of a stack, and not on the stack."""

    def lifted(function: Callable[..., Any], name: str) -> Callable[..., Any]:
        return jax.vmap(function) if param_specs[name].stacked else function

    def init(params: Params) -> dict[str, Any]:
        return {name: lifted(inner.init, name)(value) for name, value in params.items()}

    def update(updates: Params, state: dict[str, Any], params: Params) -> tuple[Params, dict[str, Any]]:
        pairs = {name: lifted(inner.update, name)(updates[name], state[name], params[name]) for name in updates}
        return {name: pair[0] for name, pair in pairs.items()}, {name: pair[1] for name, pair in pairs.items()}

    return optax.GradientTransformation(init, update)
