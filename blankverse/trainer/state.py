"""The train state."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from blankverse.models.parameters import Params
from blankverse.models.weights import swap_stack


class TrainState(NamedTuple):
    """Everything on the devices that a checkpoint holds. The leaves may also be shapes or shardings."""

    params: Params
    model_state: Params
    """The model's variables that have no gradient, which the optimizer never sees."""
    opt_state: Any
    ema: Params = {}  # noqa: RUF012
    """With `train.ema_decay`, the moving average of `params`, and under "count" the number of steps in it."""

    @property
    def variables(self) -> Params:
        """All that a forward pass reads."""
        return self.params | self.model_state

    def to_trees(self) -> dict[str, dict[str, Any]]:
        """Flatten the state to a checkpoint's dictionaries of named arrays."""
        leaves = jax.tree.leaves_with_path(self.opt_state)
        optimizer = {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
        trees = {"params": self.variables, "optimizer": optimizer}
        return trees | {"ema": self.ema} if self.ema else trees

    def with_trees(self, trees: Mapping[str, Mapping[str, Any]]) -> Self:
        """Return a state of this one's structure, with the values of a checkpoint."""
        leaves = [trees["optimizer"][name] for name in self.to_trees()["optimizer"]]
        return type(self)(
            {name: trees["params"][name] for name in self.params},
            {name: trees["params"][name] for name in self.model_state},
            jax.tree.unflatten(jax.tree.structure(self.opt_state), leaves),
            dict(trees.get("ema", {})) if self.ema else {},
        )

    @property
    def ema_variables(self) -> Params:
        return {name: self.ema[name] for name in self.params} | self.model_state


def carry_over(old: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `wanted` values that `old` has with the same shape, under the same name or that of the other stack."""
    found = {name: old.get(name, old.get(swap_stack(name))) for name in wanted}
    return {name: value for name, value in found.items() if value is not None and value.shape == wanted[name].shape}


def start_ema(params: Params) -> Params:
    return jax.tree.map(jnp.copy, params) | {"count": jnp.zeros((), jnp.int32)}


def update_ema(ema: Params, params: Params, decay: float) -> Params:
    """Fold in one step. The weights of the steps so far add up to 1, so the first values carry no extra weight."""
    count = ema["count"] + 1
    rate = (1 - decay) / -jnp.expm1(count * math.log(decay))
    return {name: ema[name] + rate * (value - ema[name]) for name, value in params.items()} | {"count": count}


@jax.jit
def is_finite(state: TrainState) -> Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state)]).all()
