"""A decoder's stack with a key-value cache. It runs the blocks that were trained, and replaces only their attention.

A token's keys are stored at its position, and a query sees no slot past its own. So rows of different lengths need no
mask, and a token is taken back by writing another over it.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from blankverse.kernels.attention.backend import Bias, Keys, Queries
from blankverse.kernels.attention.masks import BLOCKED, Mask
from blankverse.kernels.dropout import Dropout
from blankverse.models.backbones import Stack
from blankverse.models.block import AttentionInputs, Hidden
from blankverse.models.context import Context
from blankverse.models.positions import rope_cache

Positions = Int[Array, "batch queries"]
Allowed = Bool[Array, "batch #queries slots"]


class KVCache(NamedTuple):
    key: Float[Array, "batch kv_heads slots size"]
    value: Float[Array, "batch kv_heads slots size"]


class LayerCache(NamedTuple):
    own: KVCache
    cross: KVCache | None = None
    """Of the encoder's output, from the first pass on."""


Cache = list[LayerCache]


class EncoderOutput(NamedTuple):
    lengths: Int[Array, " batch"]
    states: Hidden | None = None
    """The encoder's output. None once the cache has its keys."""


class DecodeOutput(NamedTuple):
    trunk: Hidden
    """What the last block read."""
    output: Hidden
    cache: Cache


def empty_cache(stack: Stack, rows: int, slots: int, context: Context) -> Cache:
    shape = (rows, stack.config.num_kv_heads, slots, stack.config.head_size)
    return [LayerCache(KVCache(*(jnp.zeros(shape, context.dtype) for _ in "kv"))) for _ in range(stack.depth)]


def run_cached(
    stack: Stack,
    x: Hidden,
    positions: Positions,
    cache: Sequence[LayerCache],
    context: Context,
    *,
    prefix_lengths: Int[Array, " batch"] | None = None,
    source: EncoderOutput | None = None,
) -> DecodeOutput:
    """The stack's parameters are tuples, with an array for each layer. A negative position is padding."""
    config, slots, ones = stack.config, jnp.arange(cache[0].own.key.shape[2]), jnp.ones_like(positions)
    ahead = slots - positions[..., None]
    seen = ahead <= 0 if prefix_lengths is None else (ahead <= 0) | (slots < prefix_lengths[:, None, None])
    bias = None if stack.relative_bias is None else stack.relative_bias.by_offset(len(slots))[:, ahead].swapaxes(0, 1)
    cross = None if source is None else AttentionInputs(Mask("full", ones, ones), memory=source.states)

    trunk, x, updated = x, stack.begin(x), []
    for layer, windowed in enumerate(config.windowed_layers(stack.depth)):
        at = 0 if config.shared_layers else layer
        block = jax.tree.map(lambda own: own[at], stack.layers, is_leaf=lambda node: isinstance(node, tuple))  # noqa: B023
        theta = (config.window_rope_theta if windowed else None) or config.rope_theta
        turned = rope_cache(positions, config, theta) if config.positions == "rotary" else None
        allowed = seen & (jnp.abs(ahead) <= (config.window or 0)) if windowed else seen
        attention = _CachedAttention(cache[layer], positions, allowed, bias, source)
        own, cached = (
            AttentionInputs(Mask("causal", ones, ones), turned),
            dataclasses.replace(context, attention=attention),
        )
        trunk, x = x, block(x, own, cross, jnp.asarray(layer), cached)
        updated.append(attention.cache)
    return DecodeOutput(trunk, stack.finish(x, context), updated)


class _CachedAttention:
    """For one pass of one block. Cross-attention's keys are used once; after that the compiler drops their products."""

    def __init__(
        self,
        cache: LayerCache,
        positions: Positions,
        allowed: Allowed,
        bias: Array | None,
        source: EncoderOutput | None,
    ) -> None:
        self.cache, self._positions, self._allowed, self._bias, self._source = cache, positions, allowed, bias, source

    def __call__(
        self,
        query: Queries,
        key: Keys,
        value: Keys,
        mask: Mask,
        bias: Bias | None,
        dropout: Dropout | None,
        scale: float,
    ) -> Queries:
        query *= scale
        if self._source is not None and mask.kind == "full":
            cross = self.cache.cross or KVCache(key.swapaxes(1, 2), value.swapaxes(1, 2))
            self.cache = self.cache._replace(cross=cross)
            return _attend(query, cross, jnp.arange(cross.key.shape[2]) < self._source.lengths[:, None, None], None)
        rows = jnp.arange(len(query))[:, None]
        own = KVCache(
            *(
                stored.at[rows, :, self._positions].set(new, mode="drop", wrap_negative_indices=False)
                for stored, new in zip(self.cache.own, (key, value), strict=True)
            )
        )
        self.cache = self.cache._replace(own=own)
        return _attend(query, own, self._allowed, self._bias)


def _attend(
    query: Queries, stored: KVCache, allowed: Allowed, bias: Float[Array, "batch heads queries slots"] | None
) -> Queries:
    (rows, queries, heads, size), kv_heads = query.shape, stored.key.shape[1]
    grouped = query.swapaxes(1, 2).reshape(rows, kv_heads, -1, size)
    scores = jnp.einsum("bhqd,bhkd->bhqk", grouped, stored.key, preferred_element_type=jnp.float32)
    scores = scores.reshape(rows, heads, queries, -1) + (0 if bias is None else bias)
    weights = jax.nn.softmax(jnp.where(allowed[:, None], scores, BLOCKED)).astype(query.dtype)
    mixed = jnp.einsum("bhqk,bhkd->bhqd", weights.reshape(*grouped.shape[:3], -1), stored.value)
    return mixed.reshape(rows, heads, queries, size).swapaxes(1, 2)
