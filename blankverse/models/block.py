"""The Transformer block. Encoders, decoders and every model family are settings of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from blankverse.configs.model import ModelConfig
from blankverse.kernels.attention.backend import Keys, Queries
from blankverse.kernels.attention.masks import Mask
from blankverse.kernels.dropout import Dropout
from blankverse.models.auxiliary import Auxiliary
from blankverse.models.context import Context
from blankverse.models.experts import MixtureOfExperts
from blankverse.models.layers import FeedForward, Hidden, Linear, Norm
from blankverse.models.positions import RopeCache, apply_rope
from blankverse.parallel.sharding import with_logical_constraint

LayerIndex = Int[Array, ""] | np.integer
"""A block's position in its stack, from 0. It is traced when the layers are scanned."""


@dataclass(frozen=True)
class AttentionInputs:
    """What an attention layer needs beside the hidden states. Layers with the same window share one."""

    mask: Mask
    """Describes which keys each query attends to: the segments, causality and any sliding window."""
    rope: RopeCache | None = None
    bias: Float[Array, "heads queries keys"] | None = None
    memory: Float[Array, "batch keys width"] | None = None
    """The encoder's output, from which cross-attention takes its keys and values."""


class MultiHeadAttention(nnx.Module):
    """Multi-head or grouped-query attention, for self-attention and cross-attention."""

    def __init__(self, config: ModelConfig, output_gain: float) -> None:
        self.config = config
        width, size = config.width, config.head_size
        # Where the scores are not scaled, the queries are initialized smaller to make up for it.
        query_gain = 1.0 if config.scale_attention else size**-0.5
        queries, keys, biases = config.heads * size, config.num_kv_heads * size, config.attention_biases
        self.query = Linear(config, (width, queries), ("embed", "heads"), gain=query_gain, bias=biases != "none")
        self.key = Linear(config, (width, keys), ("embed", "heads"), bias=biases != "none")
        self.value = Linear(config, (width, keys), ("embed", "heads"), bias=biases != "none")
        self.output = Linear(config, (queries, width), ("heads", "embed"), gain=output_gain, bias=biases == "all")
        self.query_norm = Norm(config, queries if config.qk_norm_across_heads else size) if config.qk_norm else None
        self.key_norm = Norm(config, keys if config.qk_norm_across_heads else size) if config.qk_norm else None

    def __call__(self, x: Hidden, inputs: AttentionInputs, layer: LayerIndex, context: Context) -> Hidden:
        config = self.config
        source = x if inputs.memory is None else inputs.memory
        query = self._split_heads(self.query(x, context.quantization), self.query_norm)
        key = self._split_heads(self.key(source, context.quantization), self.key_norm)
        value = self._split_heads(self.value(source, context.quantization))
        if inputs.rope is not None:
            query, key = apply_rope(query, inputs.rope), apply_rope(key, inputs.rope)
        if config.scale_by_layer:  # Applied here because a kernel's scale is static, and a scanned index is not.
            query *= 1 / (layer + 1).astype(query.dtype)
        dropout = context.attention_dropout(config.attention_dropout, config.heads, query.shape[1], key.shape[1])
        attended = self.attend(query, key, value, inputs, dropout, config.attention_scale, context)
        return self.output(attended.reshape(*x.shape[:2], -1), context.quantization)

    def attend(
        self,
        query: Queries,
        key: Keys,
        value: Keys,
        inputs: AttentionInputs,
        dropout: Dropout | None,
        scale: float,
        context: Context,
    ) -> Queries:
        """Compute attention with the chosen kernel. XLNet overrides this."""
        return context.attention(
            query, key, value, inputs.mask, inputs.bias, dropout, scale, self.config.attention_soft_cap
        )

    def _split_heads(
        self, x: Float[Array, "batch length heads*size"], norm: Norm | None = None
    ) -> Float[Array, "batch length heads size"]:
        if norm is not None and self.config.qk_norm_across_heads:
            x, norm = norm(x), None
        x = with_logical_constraint(
            x.reshape(*x.shape[:2], -1, self.config.head_size), "batch", "length", "heads", None
        )
        return x if norm is None else norm(x)


class Block(nnx.Module):
    """Self-attention, optional cross-attention and a feed-forward, each on a residual branch."""

    attention_class: ClassVar[type[MultiHeadAttention]] = MultiHeadAttention

    def __init__(self, config: ModelConfig, depth: int, *, cross_attention: bool) -> None:
        self.config = config
        # Nothing renormalizes a pre-norm residual stream, so deeper stacks initialize their branches smaller.
        gain = (2 * depth) ** -0.5 if config.norm_position == "pre" and config.init == "normal" else 1.0

        def sandwich_norm() -> Norm | None:
            return Norm(config, config.width) if config.norm_position == "sandwich" else None

        self.attention = self.attention_class(config, gain)
        self.attention_norm, self.attention_output_norm = Norm(config, config.width), sandwich_norm()
        self.cross_attention = MultiHeadAttention(config, gain) if cross_attention else None
        self.cross_attention_norm = Norm(config, config.width) if cross_attention else None
        self.cross_attention_output_norm = sandwich_norm() if cross_attention else None
        sparse_layers = depth - config.count_dense_layers(depth)
        self.ffn = MixtureOfExperts(config, gain, sparse_layers) if config.experts else FeedForward(config, gain)
        self.ffn_norm, self.ffn_output_norm = Norm(config, config.width), sandwich_norm()

    def __call__(
        self, x: Hidden, inputs: AttentionInputs, cross: AttentionInputs | None, layer: LayerIndex, context: Context
    ) -> tuple[Hidden, Auxiliary]:
        def norm(x: Hidden) -> Hidden:
            # Checkpoints hold a norm for the first block even where it is unused.
            return self.attention_norm(x) if self.config.first_norm else jnp.where(layer > 0, self.attention_norm(x), x)

        scope = context.within("attention")
        update = self.attention(self._branch_input(x, norm), inputs, layer, scope)
        x = self._add_branch(x, update, norm, self.attention_output_norm, scope)

        if self.cross_attention is not None and self.cross_attention_norm is not None:
            assert cross is not None
            scope = context.within("cross")
            update = self.cross_attention(self._branch_input(x, self.cross_attention_norm), cross, layer, scope)
            x = self._add_branch(x, update, self.cross_attention_norm, self.cross_attention_output_norm, scope)

        scope, normed = context.within("ffn"), self._branch_input(x, self.ffn_norm)
        if isinstance(self.ffn, MixtureOfExperts):
            # XLNet's row goes on after its tokens, with states that do not count toward the load.
            is_real = inputs.mask.query_segments > 0
            update, auxiliary = self.ffn(normed, jnp.pad(is_real, [(0, 0), (0, x.shape[1] - is_real.shape[1])]), scope)
        else:
            update, auxiliary = self.ffn(normed, scope), Auxiliary()
        return self._add_branch(x, update, self.ffn_norm, self.ffn_output_norm, scope), auxiliary

    def _branch_input(self, x: Hidden, norm: Callable[[Hidden], Hidden]) -> Hidden:
        return norm(x) if self.config.norm_position in ("pre", "sandwich") else x

    def _add_branch(
        self, x: Hidden, update: Hidden, norm: Callable[[Hidden], Hidden], sandwich_norm: Norm | None, context: Context
    ) -> Hidden:
        position = self.config.norm_position
        if output_norm := norm if position == "output" else sandwich_norm:
            update = output_norm(update)
        x += context.dropout(update, self.config.dropout, "residual")
        x = with_logical_constraint(x, "batch", "length", None)
        return norm(x) if position == "post" else x
