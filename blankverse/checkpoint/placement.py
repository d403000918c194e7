"""Putting a source's weights on a mesh."""

import logging
from collections.abc import Iterable

import jax
import numpy as np

from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.models.parameters import Params, ParamSpec
from blankverse.models.weights import Weights
from blankverse.trainer.step import StepFunctions

logger = logging.getLogger(__name__)


def place_weights(weights: Weights, steps: StepFunctions, vocab_size: int) -> Params:
    """The host holds one tensor of the files, and its own devices' shards of one parameter."""
    param_specs, abstract = steps.abstract_model.param_specs, steps.abstract_state.params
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


def describe_import(source: PretrainedModel, weights: Weights, steps: StepFunctions, vocab_size: int) -> None:
    step = "" if source.step is None else f" at step {source.step}"
    logger.info(f"Imported {weights.size:,} parameters from {source.name}{step}")
    if fresh := [name for name in steps.abstract_model.param_specs if name not in weights.shapes]:
        logger.info("Initialised, as it has none: %s", ", ".join(fresh))
    if weights.unused:
        logger.info("Left out: %s", ", ".join(weights.unused))
    if vocab_size > source.vocab_size:
        logger.info(f"The embeddings grow from {source.vocab_size:,} to {vocab_size:,} rows")
