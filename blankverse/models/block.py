"""The one Transformer block. Encoders, decoders and every family are settings of it."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
from flax import nnx
from jaxtyping import Array, Float

from blankverse.configs.schema import ModelConfig
from blankverse.models.attention.masks import Mask
from blankverse.models.context import Context
from blankverse.models.dropout import Dropout
from blankverse.models.layers import FeedForward, Linear, Norm
from blankverse.models.positions import Rotation, rotate
from blankverse.models.sharding import constrain

Hidden = Float[Array, "batch length width"]


@dataclass(frozen=True)
class Sight:
    """What the queries of one attention layer see. Every layer of a stack shares it."""

    mask: Mask
    rotation: Rotation | None = None
    bias: Float[Array, "heads queries keys"] | None = None
    memory: Float[Array, "batch keys width"] | None = None
    """The source of keys and values in cross-attention."""


class MultiHeadAttention(nnx.Module):
    def __init__(self, config: ModelConfig, output_gain: float) -> None:
        self.config = config
        width, size = config.width, config.head_size
        # Where the scores are not scaled, the queries start smaller to make up for it.
        query_gain = 1.0 if config.scale_attention else size**-0.5
        self.query = Linear(config, (width, config.heads * size), ("embed", "heads"), gain=query_gain)
        self.key = Linear(config, (width, config.num_kv_heads * size), ("embed", "heads"))
        self.value = Linear(config, (width, config.num_kv_heads * size), ("embed", "heads"))
        self.output = Linear(config, (config.heads * size, width), ("heads", "embed"), gain=output_gain)

    def __call__(self, x: Hidden, sight: Sight, context: Context) -> Hidden:
        config = self.config
        source = x if sight.memory is None else sight.memory
        query, key, value = (self._heads(y) for y in (self.query(x), self.key(source), self.value(source)))
        if sight.rotation is not None:
            query, key = rotate(query, sight.rotation), rotate(key, sight.rotation)
        if config.scale_attention:
            query *= config.head_size**-0.5
        dropout = None
        if context.training and config.attention_dropout:
            keys = jax.vmap(lambda row: jax.random.split(row, config.heads))(context.keys("weights"))
            dropout = Dropout(config.attention_dropout, keys)
        mixed = context.attention(query, key, value, sight.mask, sight.bias, dropout)
        return self.output(mixed.reshape(*x.shape[:2], -1))

    def _heads(self, x: Float[Array, "batch length heads*size"]) -> Float[Array, "batch length heads size"]:
        return constrain(x.reshape(*x.shape[:2], -1, self.config.head_size), "batch", None, "heads", None)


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

    def __call__(self, x: Hidden, own: Sight, cross: Sight | None, context: Context) -> Hidden:
        x = self._add(x, self.attention_norm, self.attention, context.within("attention"), own)
        if self.cross_attention is not None and self.cross_attention_norm is not None:
            x = self._add(x, self.cross_attention_norm, self.cross_attention, context.within("cross"), cross)
        return self._add(x, self.ffn_norm, self.ffn, context.within("ffn"))

    def _add(self, x: Hidden, norm: Norm, branch: Callable[..., Hidden], context: Context, *args: object) -> Hidden:
        pre = self.config.norm_position == "pre"
        update = branch(norm(x) if pre else x, *args, context)
        x = constrain(x + context.dropout(update, self.config.dropout, "residual"), "batch", None, None)
        return x if pre else norm(x)
