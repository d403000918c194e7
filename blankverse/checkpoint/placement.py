"""Loading a pretrained model's weights straight into their shards on a mesh."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from blankverse.models.parameters import AbstractModel, Params, ParamSpec
from blankverse.models.weights import Weights

# Up to this size, a parameter's layers are stacked on the host, which needs no compilation.
_MAX_HOST_STACK_BYTES = 2**26


def place_weights(weights: Weights, model: AbstractModel[Any], mesh: Mesh, vocab_size: int) -> Params:
    """Shard stored weights. The host holds about one stored tensor at a time."""
    specs, abstract = model.param_specs, model.abstract(mesh)
    return {
        name: _place(weights.layers(name, specs[name], vocab_size), specs[name], abstract[name].sharding)
        for name in weights.shapes
    }


def _place(layers: Iterator[np.ndarray], spec: ParamSpec, sharding: Any) -> jax.Array:
    if not spec.stacked:
        return _shard(next(layers), sharding)
    if 4 * math.prod(spec.shape) <= _MAX_HOST_STACK_BYTES:
        return _shard(np.stack(list(layers)), sharding)
    stacked = jnp.zeros(spec.shape, jnp.float32, device=sharding)
    layer_sharding = NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[1:]))  # No mesh axis splits the layers.
    for index, layer in enumerate(layers):
        # Wait, or the layers that are queued for transfer would pile up on the host.
        stacked = _set_layer(stacked, _shard(layer, layer_sharding), index, sharding).block_until_ready()
    return stacked


def _shard(value: np.ndarray, sharding: NamedSharding) -> jax.Array:
    # A copy, since a CPU device may share the buffer, and the step then donates it.
    return jax.make_array_from_callback(value.shape, sharding, lambda index: np.array(value[index], order="C"))


@functools.partial(jax.jit, donate_argnums=0, static_argnums=3)
def _set_layer(stacked: jax.Array, layer: jax.Array, index: int, sharding: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint(jax.lax.dynamic_update_index_in_dim(stacked, layer, index, 0), sharding)
