"""XLNet's attention: scores for content, for distance and for being in the same text, in an order given by ranks.

A target cannot be predicted from its own state, which has seen it, and later targets need that state. So there are
two streams. They share every weight, and we run them as one longer row: the content states, and after them a query
state for each target. Only the first give keys and values.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from blankverse.configs.model import ModelConfig
from blankverse.kernels.attention.backend import Keys, Queries
from blankverse.kernels.attention.masks import BLOCKED, Mask
from blankverse.kernels.dropout import Dropout
from blankverse.models.layers import Linear, broadcast_cast
from blankverse.models.parameters import parameter

Columns = Int[Array, "batch queries"]


class Streams(NamedTuple):
    types: Int[Array, "batch length"] | None = None
    ranks: Int[Array, "batch length"] | None = None
    queries: Columns | None = None
    """The token that each query state stands for."""

    def of_both(self, values: Int[Array, "batch length"], step: int = 0) -> Int[Array, "batch states"]:
        """Each token's value, and then for each query its token's plus `step`."""
        if self.queries is None:
            return values
        return jnp.concatenate([values, jnp.take_along_axis(values, self.queries, axis=1) + step], axis=1)

    def allowed(self, mask: Mask) -> Bool[Array, "batch states length"]:
        allowed = self.of_both(mask.query_segments)[..., None] == mask.key_segments[:, None]
        if mask.window is not None:
            columns = jnp.broadcast_to(jnp.arange(allowed.shape[2]), mask.key_segments.shape)
            allowed &= jnp.abs(self.of_both(columns)[..., None] - columns[:, None]) <= mask.window
        if self.ranks is not None:
            allowed &= self.of_both(self.ranks, -1)[..., None] >= self.ranks[:, None]
        return allowed


class RelativeTerms(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.width, inner, std = config.width, config.heads * config.head_size, config.init_std
        self.distance = Linear(config, (config.width, inner), ("embed", "heads"), bias=False)
        self.types = parameter((2, inner), (None, "heads"), "embedding", std=std)
        """The keys of being in the same text, and in another."""
        self.content_bias = parameter((inner,), ("heads",), "bias", std=std)
        self.distance_bias = parameter((inner,), ("heads",), "bias", std=std)
        self.type_bias = parameter((inner,), ("heads",), "bias", std=std)

    def attend(
        self,
        query: Queries,
        key: Keys,
        value: Keys,
        mask: Mask,
        streams: Streams,
        scale: Array | float,
        dropout: Dropout | None,
    ) -> Queries:
        def by_head(x: Array) -> Array:
            return x.astype(query.dtype).reshape(*x.shape[:-1], *query.shape[2:])

        def scored(bias: nnx.Param, keys: Array) -> Float[Array, "batch heads states keys"]:
            equation = "bqhd,bkhd->bhqk" if keys.ndim == 4 else "bqhd,khd->bhqk"
            shifted = query + broadcast_cast(bias[...].reshape(query.shape[2:]), query.shape, query.dtype)
            return jnp.einsum(equation, shifted * scale, keys, preferred_element_type=jnp.float32)

        distances = self.distance(_sinusoids(key.shape[1], self.width).astype(query.dtype))
        scores = scored(self.content_bias, key) + _aligned(scored(self.distance_bias, by_head(distances)), streams)
        if streams.types is not None:
            same, other = jnp.split(scored(self.type_bias, by_head(self.types[...])), 2, axis=-1)
            is_same = streams.of_both(streams.types)[..., None] == streams.types[:, None]
            scores += jnp.where(is_same[:, None], same, other)
        allowed = streams.allowed(mask)[:, None]
        # A first target may have nothing to see. Its softmax would spread over all the row, its own token too.
        weights = jax.nn.softmax(jnp.where(allowed, scores, BLOCKED)) * allowed.any(-1, keepdims=True)
        weights = weights if dropout is None else dropout(weights)
        return checkpoint_name(jnp.einsum("bhqk,bkhd->bqhd", weights.astype(value.dtype), value), "attention")


def _sinusoids(length: int, width: int) -> Float[Array, "2*length width"]:
    """Of query minus key, from `length` down to 1 - `length`."""
    frequencies = 1 / 10_000 ** (np.arange(0, width, 2, dtype=np.float32) / width)
    angles = jnp.arange(length, -length, -1.0)[:, None] * frequencies
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=1)


def _aligned(
    by_distance: Float[Array, "batch heads states 2*length"], streams: Streams
) -> Float[Array, "batch heads states length"]:
    """For a state at column i and a key at column j, entry length - i + j."""
    *leading, _, distances = by_distance.shape
    length = distances // 2
    # Read in lines one shorter, each line shifts by one. Unlike a gather, that has a dense gradient.
    flat = by_distance[:, :, :length].reshape(*leading, -1)[..., length:]
    content = flat.reshape(*leading, length, distances - 1)[..., :length]
    if streams.queries is None:
        return content
    # One slice for each query. Unlike a gather's, their gradients are known not to overlap, so they need no atomics.
    take_slices = jax.vmap(
        jax.vmap(lambda line, start: jax.lax.dynamic_slice_in_dim(line, start, length, 1), (1, 0), 1)
    )
    return jnp.concatenate([content, take_slices(by_distance[:, :, length:], length - streams.queries)], axis=2)
