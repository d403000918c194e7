"""Finds what a device half computes by tracing it on shapes alone, since a plug-in's declarations may not tell."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array

from blankverse.data_pipeline.batches import ROW_KEYS, Field
from blankverse.kernels.attention.dispatch import AttentionProbe
from blankverse.kernels.attention.masks import MaskKind
from blankverse.models.context import Context
from blankverse.models.embeddings import Tokens
from blankverse.models.parameters import AbstractModel, Params
from blankverse.models.weights import top_module
from blankverse.objectives.device_half import Batch, DeviceHalf


def mask_kinds(model: DeviceHalf, fields: Mapping[str, Field], rows: int) -> frozenset[MaskKind]:
    """Return the kinds of attention mask that the model is trained with."""
    abstract_model, probe = AbstractModel(model), AttentionProbe()

    def losses(params: Params, batch: Batch) -> dict[str, Array]:
        return abstract_model.bind(params).losses(batch, Context(attention=probe, row_keys=batch[ROW_KEYS])).terms

    batch = {name: jax.ShapeDtypeStruct((rows, *field.shape), field.dtype) for name, field in fields.items()}
    jax.eval_shape(losses, _abstract_params(abstract_model), batch)
    return frozenset(spec.kind for spec in probe.masks)


def modules_in_logits(model: DeviceHalf, sides: int) -> set[str]:
    """Return the attributes whose parameters `logits` reads, when it is given that many `Tokens`."""
    abstract_model, row = AbstractModel(model), jnp.zeros((1, 4), jnp.int32)
    params = _abstract_params(abstract_model)

    def logits(*values: Array) -> Array:
        bound = abstract_model.bind(dict(zip(params, values, strict=True)))
        return bound.logits(*[Tokens(row, row, row)] * sides, context=Context())

    jaxpr = jax.make_jaxpr(logits)(*params.values()).jaxpr
    read = {id(variable) for equation in jaxpr.eqns for variable in equation.invars}
    return {top_module(name) for name, variable in zip(params, jaxpr.invars, strict=True) if id(variable) in read}


def _abstract_params(abstract_model: AbstractModel[DeviceHalf]) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: jax.ShapeDtypeStruct(spec.shape, jnp.float32) for name, spec in abstract_model.param_specs.items()}
