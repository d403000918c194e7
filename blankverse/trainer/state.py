"""The train state."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from blankverse.models.parameters import Params


class TrainState(NamedTuple):
    """Everything on the devices that a checkpoint holds. The leaves may also be shapes or shardings."""

    params: Params
    model_state: Params
    """The model's variables that have no gradient, which the optimizer never sees."""
    opt_state: Any

    @property
    def variables(self) -> Params:
        """All that a forward pass reads."""
        return self.params | self.model_state

    def to_trees(self) -> dict[str, dict[str, Any]]:
        """Flatten the state to a checkpoint's two dictionaries of named arrays."""
        leaves = jax.tree.leaves_with_path(self.opt_state)
        optimizer = {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
        return {"params": self.variables, "optimizer": optimizer}

    def with_trees(self, trees: Mapping[str, Mapping[str, Any]]) -> Self:
        """Return a state of this one's structure, with the values of a checkpoint."""
        leaves = [trees["optimizer"][name] for name in self.to_trees()["optimizer"]]
        return type(self)(
            {name: trees["params"][name] for name in self.params},
            {name: trees["params"][name] for name in self.model_state},
            jax.tree.unflatten(jax.tree.structure(self.opt_state), leaves),
        )


@jax.jit
def is_finite(state: TrainState) -> Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state)]).all()
