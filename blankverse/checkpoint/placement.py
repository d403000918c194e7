"""Putting a source's weights on a mesh."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from blankverse.models.parameters import AbstractModel, Params, ParamSpec
from blankverse.models.weights import Weights


def place_weights(weights: Weights, model: AbstractModel[Any], mesh: Mesh, vocab_size: int) -> Params:
    """The host holds one tensor of the files, and its own devices' shards of one parameter."""
    param_specs, abstract = model.param_specs, model.abstract(mesh)
    return {
        name: _place(weights.layers(name, param_specs[name], vocab_size), param_specs[name], abstract[name].sharding)
        for name in weights.shapes
    }


def _place(layers: Iterable[np.ndarray], declared: ParamSpec, sharding: jax.sharding.Sharding) -> jax.Array:
    def corner(index: tuple[slice, ...] | None) -> tuple[int, ...]:
        return tuple(part.start or 0 for part in index or ())

    indices = {
        corner(index): index or () for index in sharding.addressable_devices_indices_map(declared.shape).values()
    }
    shards = {key: np.empty(sharding.shard_shape(declared.shape), np.float32) for key in indices}
    for layer, value in enumerate(layers):
        for key, index in indices.items():
            # No mesh axis splits the layers.
            shards[key][layer if declared.stacked else ...] = value[index[declared.stacked :]]
    return jax.make_array_from_callback(declared.shape, sharding, lambda index: shards[corner(index)])
