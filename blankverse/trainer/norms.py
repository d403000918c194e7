"""The norms of parameters, gradients and updates, layer by layer."""

import math
import re
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from blankverse.models.parameters import Params, ParamSpec

_STACK = re.compile(r"(.+?)\.\w*layers\.")


def sum_squares(tree: Params, specs: Mapping[str, ParamSpec]) -> Float[Array, " tensors"]:
    """Return the squared norm of each parameter in `specs`, or of each layer of a stacked one, as one vector."""
    sums = (jnp.square(tree[name]).sum(range(spec.stacked, len(spec.shape))) for name, spec in specs.items())
    return jnp.concatenate([total.reshape(-1) for total in sums])


def global_norm(tree: Params, specs: Mapping[str, ParamSpec]) -> Float[Array, ""]:
    """Return the norm of a whole tree. It is built from `sum_squares`, so the layers' norms need no second pass."""
    return jnp.sqrt(sum_squares(tree, specs).sum())


def norms_by_layer(squares: Float[np.ndarray, " tensors"], specs: Mapping[str, ParamSpec]) -> dict[str, float]:
    """Group the result of `sum_squares` by block, as in `decoder.3`, or else by module, as in `embeddings`."""
    layers = []
    for name, spec in specs.items():
        name = name.removeprefix("backbone.")
        module = name.partition(".")[0]
        if spec.stacked:
            stack = found[1] if (found := _STACK.match(name)) else module
            layers += [f"{stack}.{spec.first_layer + index}" for index in range(spec.shape[0])]
        else:
            layers.append(module)
    totals = dict.fromkeys(layers, 0.0)
    for layer, square in zip(layers, squares.tolist(), strict=True):
        totals[layer] += square
    return {layer: math.sqrt(total) for layer, total in totals.items()}
