"""The one Transformer block. Encoders, decoders and every family are settings of it."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from blankverse.configs.model import ModelConfig
from blankverse.kernels.attention.masks import Mask
from blankverse.models.context import Context
from blankverse.models.layers import FeedForward, Linear, Norm
from blankverse.models.positions import RopeCache, apply_rope
from blankverse.models.xlnet import RelativeTerms, Streams
from blankverse.parallel.sharding import with_logical_constraint

Hidden = Float[Array, "batch length width"]
Layer = Int[Array, ""] | np.integer
"""A block's place in its stack, from 0."""
Sublayer = Callable[..., Hidden]


@dataclass(frozen=True)
class AttentionInputs:
    """What the queries of one attention layer see."""

    mask: Mask
    rotation: RopeCache | None = None
    bias: Float[Array, "heads queries keys"] | None = None
    memory: Float[Array, "batch keys width"] | None = None
    """The source of keys and values in cross-attention."""
    streams: Streams = Streams()  # noqa: RUF009


class MultiHeadAttention(nnx.Module):
    def __init__(self, config: ModelConfig, output_gain: float) -> None:
        self.config = config
        width, size = config.width, config.head_size
        # Where the scores are not scaled, the queries start smaller to make up for it.
        query_gain = 1.0 if config.scale_attention else size**-0.5
        queries, keys, biases = config.heads * size, config.num_kv_heads * size, config.attention_biases
        self.query = Linear(config, (width, queries), ("embed", "heads"), gain=query_gain, bias=biases != "none")
        self.key = Linear(config, (width, keys), ("embed", "heads"), bias=biases != "none")
        self.value = Linear(config, (width, keys), ("embed", "heads"), bias=biases != "none")
        self.output = Linear(config, (queries, width), ("heads", "embed"), gain=output_gain, bias=biases == "all")
        self.query_norm = Norm(config, size) if config.qk_norm else None
        self.key_norm = Norm(config, size) if config.qk_norm else None
        self.relative = RelativeTerms(config) if config.positions == "transformer-xl" else None

    def __call__(self, x: Hidden, sight: AttentionInputs, layer: Layer, context: Context) -> Hidden:
        config = self.config
        # Past the row, `x` may hold XLNet's query stream, which gives no keys.
        source = x[:, : sight.mask.key_segments.shape[1]] if sight.memory is None else sight.memory
        query, key, value = (self._heads(y) for y in (self.query(x), self.key(source), self.value(source)))
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        if sight.rotation is not None:
            query, key = apply_rope(query, sight.rotation), apply_rope(key, sight.rotation)
        scale = config.head_size**-0.5 if config.scale_attention else 1.0
        layer_scale = 1 / (layer + 1).astype(query.dtype) if config.scale_by_layer else 1.0
        dropout = context.attention_dropout(config.attention_dropout, config.heads, query.shape[1], key.shape[1])
        if self.relative is None:
            # A kernel's scale is static, and under a scan the layer's number is not.
            mixed = context.attention(query * layer_scale, key, value, sight.mask, sight.bias, dropout, scale)
        else:
            mixed = self.relative.attend(query, key, value, sight.mask, sight.streams, scale * layer_scale, dropout)
        return self.output(mixed.reshape(*x.shape[:2], -1))

    def _heads(self, x: Float[Array, "batch length heads*size"]) -> Float[Array, "batch length heads size"]:
        return with_logical_constraint(x.reshape(*x.shape[:2], -1, self.config.head_size), "batch", None, "heads", None)


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, depth: int, *, cross_attention: bool) -> None:
        self.config = config
        # Nothing renormalises a pre-norm stream, so its branches start smaller the more of them there are.
        gain = (2 * depth) ** -0.5 if config.norm_position == "pre" and config.init == "normal" else 1.0
        self.attention = MultiHeadAttention(config, gain)
        self.attention_norm = Norm(config, config.width)
        self.cross_attention = MultiHeadAttention(config, gain) if cross_attention else None
        self.cross_attention_norm = Norm(config, config.width) if cross_attention else None
        self.ffn = FeedForward(config, gain)
        self.ffn_norm = Norm(config, config.width)

    def __call__(
        self, x: Hidden, own: AttentionInputs, cross: AttentionInputs | None, layer: Layer, context: Context
    ) -> Hidden:
        def norm(x: Hidden) -> Hidden:
            # The first block keeps its unused norm, so that all blocks have one shape and can be scanned.
            return self.attention_norm(x) if self.config.first_norm else jnp.where(layer > 0, self.attention_norm(x), x)

        x = self._add(x, norm, self.attention, context.within("attention"), own, layer)
        if self.cross_attention is not None and self.cross_attention_norm is not None:
            x = self._add(x, self.cross_attention_norm, self.cross_attention, context.within("cross"), cross, layer)
        return self._add(x, self.ffn_norm, self.ffn, context.within("ffn"))

    def _add(self, x: Hidden, norm: Sublayer, branch: Sublayer, context: Context, *args: object) -> Hidden:
        pre = self.config.norm_position == "pre"
        update = branch(norm(x) if pre else x, *args, context)
        x = with_logical_constraint(x + context.dropout(update, self.config.dropout, "residual"), "batch", None, None)
        return x if pre else norm(x)
