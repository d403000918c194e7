"""Loading a pretrained model's weights straight into their shards on a mesh."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from blankverse.models.parameters import AbstractModel, Params, ParamSpec
from blankverse.models.weights import Weights


def place_weights(weights: Weights, model: AbstractModel[Any], mesh: Mesh, vocab_size: int) -> Params:
    """Shard stored weights. The host holds one stored tensor, and its own shards of one parameter, at a time."""
    specs, abstract = model.param_specs, model.abstract(mesh)
    return {
        name: _place(weights.layers(name, specs[name], vocab_size), specs[name], abstract[name].sharding)
        for name in weights.shapes
    }


def _place(layers: Iterable[np.ndarray], spec: ParamSpec, sharding: jax.sharding.Sharding) -> jax.Array:
    def offsets(index: tuple[slice, ...] | None) -> tuple[int, ...]:
        return tuple(part.start or 0 for part in index or ())

    indices = {offsets(index): index or () for index in sharding.addressable_devices_indices_map(spec.shape).values()}
    shards = {key: np.empty(sharding.shard_shape(spec.shape), np.float32) for key in indices}
    for layer, value in enumerate(layers):
        for key, index in indices.items():
            if spec.stacked:  # No mesh axis splits the layers.
                shards[key][layer] = value[index[1:]]
            else:
                shards[key][...] = value[index]
    return jax.make_array_from_callback(spec.shape, sharding, lambda index: shards[offsets(index)])
