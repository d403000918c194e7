"""Running a decoder's stack with a KV cache. It uses the trained blocks, and replaces only their attention function.

A token's keys and values are stored at its position, and a query attends to no slot past its own. So rows of different
lengths need no padding mask, and a rejected token is undone by overwriting it.
"""

import dataclasses
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from blankverse.kernels.attention.backend import Bias, Keys, Queries
from blankverse.kernels.attention.masks import BLOCKED, Mask
from blankverse.kernels.dropout import Dropout
from blankverse.kernels.elementwise import apply_soft_cap
from blankverse.models.block import AttentionInputs
from blankverse.models.context import Context
from blankverse.models.layers import Hidden
from blankverse.models.stack import Stack

Positions = Int[Array, "batch queries"]
Allowed = Bool[Array, "batch #queries slots"]


class KVCache(NamedTuple):
    key: Float[Array, "batch kv_heads slots size"]
    value: Float[Array, "batch kv_heads slots size"]


class LayerCache(NamedTuple):
    self_attention: KVCache
    cross_attention: KVCache | None = None
    """The keys and values of the encoder's output, which the first pass computes."""


Cache = list[LayerCache]


class EncoderOutput(NamedTuple):
    lengths: Int[Array, " batch"]
    states: Hidden | None = None
    """The encoder's output. None once the cache has its keys."""


class DecodeOutput(NamedTuple):
    trunk: Hidden
    """The last block's input."""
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
    visible_to: Positions | None = None,
    source: EncoderOutput | None = None,
) -> DecodeOutput:
    """Run the stack on new tokens. Each parameter is a tuple of one array per layer. Negative positions are padding.

    A query also sees every slot before its `visible_to`, which is the end of a prefix or of its own block.
    """
    slots, ones = jnp.arange(cache[0].self_attention.key.shape[2]), jnp.ones_like(positions)
    offsets = slots - positions[..., None]
    visible = offsets <= 0 if visible_to is None else (offsets <= 0) | (slots < visible_to[..., None])
    bias = None if stack.relative_bias is None else stack.relative_bias.by_offset(len(slots))[:, offsets].swapaxes(0, 1)
    cross = None if source is None else AttentionInputs(Mask("full", ones, ones), memory=source.states)

    trunk, x = x, stack.project(x)
    updated = []
    for layer, layer_cache in zip(stack.plan, cache, strict=True):
        block = jax.tree.map(
            operator.itemgetter(layer.slot), getattr(stack, layer.group), is_leaf=lambda node: isinstance(node, tuple)
        )
        window = layer.attention.window
        allowed = visible if window is None else visible & (jnp.abs(offsets) <= window)
        attention = _CachedAttention(layer_cache, positions, allowed, bias, source)
        inputs = AttentionInputs(Mask("causal", ones, ones), stack.rope(layer.attention, positions))
        trunk = x
        x, _ = block(x, inputs, cross, jnp.asarray(layer.number), dataclasses.replace(context, attention=attention))
        updated.append(attention.cache)
    return DecodeOutput(trunk, stack.finalize(x, context), updated)


@dataclasses.dataclass(eq=False)
class _CachedAttention:
    """The attention of one block in one pass. Once cross-attention's keys are cached, XLA drops their matmuls."""

    cache: LayerCache
    positions: Positions
    allowed: Allowed
    bias: Array | None
    source: EncoderOutput | None

    def __call__(
        self,
        query: Queries,
        key: Keys,
        value: Keys,
        mask: Mask,
        bias: Bias | None,
        dropout: Dropout | None,
        scale: float,
        soft_cap: float | None = None,
    ) -> Queries:
        query *= scale
        if self.source is not None and mask.kind == "full":
            cross = self.cache.cross_attention or KVCache(key.swapaxes(1, 2), value.swapaxes(1, 2))
            self.cache = self.cache._replace(cross_attention=cross)
            in_source = jnp.arange(cross.key.shape[2]) < self.source.lengths[:, None, None]
            return _attend(query, cross, in_source, None, soft_cap)
        rows = jnp.arange(len(query))[:, None]

        def write(stored: Array, new: Keys) -> Array:
            return stored.at[rows, :, self.positions].set(new, mode="drop", wrap_negative_indices=False)

        updated = KVCache(*map(write, self.cache.self_attention, (key, value)))
        self.cache = self.cache._replace(self_attention=updated)
        return _attend(query, updated, self.allowed, self.bias, soft_cap)


def _attend(
    query: Queries,
    stored: KVCache,
    allowed: Allowed,
    bias: Float[Array, "batch heads queries slots"] | None,
    soft_cap: float | None,
) -> Queries:
    (rows, queries, heads, size), kv_heads = query.shape, stored.key.shape[1]
    grouped = query.swapaxes(1, 2).reshape(rows, kv_heads, -1, size)
    scores = jnp.einsum("bhqd,bhkd->bhqk", grouped, stored.key, preferred_element_type=jnp.float32)
    scores = apply_soft_cap(scores, soft_cap)[0].reshape(rows, heads, queries, -1) + (0 if bias is None else bias)
    weights = jax.nn.softmax(jnp.where(allowed[:, None], scores, BLOCKED)).astype(query.dtype)
    mixed = jnp.einsum("bhqk,bhkd->bhqd", weights.reshape(*grouped.shape[:3], -1), stored.value)
    return mixed.reshape(rows, heads, queries, size).swapaxes(1, 2)
