"""XLNet: Transformer-XL's relative attention, in a permuted order, with two streams.

A target cannot be predicted from its content state, which has seen the token, yet later targets need that state. So
each target also has a query state. The two streams share every weight, and run here as one longer row: the content
states, followed by a query state for each target. Only the content states give keys and values.
"""

import dataclasses
from dataclasses import dataclass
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
from blankverse.models.block import AttentionInputs, Block, LayerIndex, MultiHeadAttention
from blankverse.models.context import Context
from blankverse.models.embeddings import Tokens
from blankverse.models.layers import Hidden, Linear, broadcast_cast
from blankverse.models.parameters import parameter
from blankverse.models.stack import InputsByPattern, Stack
from blankverse.parallel.sharding import with_logical_constraint

Columns = Int[Array, "batch queries"]


class Streams(NamedTuple):
    """The layout of a row that holds both streams."""

    types: Int[Array, "batch length"] | None = None
    ranks: Int[Array, "batch length"] | None = None
    queries: Columns | None = None
    """The column of the token that each query state predicts."""

    def extend(self, values: Int[Array, "batch length"], offset: int = 0) -> Int[Array, "batch states"]:
        """Append to the tokens' values, for each query state, its token's value plus `offset`."""
        if self.queries is None:
            return values
        return jnp.concatenate([values, jnp.take_along_axis(values, self.queries, axis=1) + offset], axis=1)

    def allowed(self, mask: Mask) -> Bool[Array, "batch states length"]:
        """Build the dense mask. A query state attends only to tokens of a lower rank than its own."""
        allowed = self.extend(mask.query_segments)[..., None] == mask.key_segments[:, None]
        if mask.window is not None:
            columns = jnp.broadcast_to(jnp.arange(allowed.shape[2]), mask.key_segments.shape)
            allowed &= jnp.abs(self.extend(columns)[..., None] - columns[:, None]) <= mask.window
        if self.ranks is not None:
            allowed &= self.extend(self.ranks, -1)[..., None] >= self.ranks[:, None]
        return allowed


@dataclass(frozen=True)
class XLNetInputs(AttentionInputs):
    streams: Streams = Streams()  # noqa: RUF009


class RelativeTerms(nnx.Module):
    """The parameters of the attention scores for relative distance and for being in the same text of a pair."""

    def __init__(self, config: ModelConfig) -> None:
        inner, std = config.heads * config.head_size, config.init_std
        self.distance = Linear(config, (config.width, inner), ("embed", "heads"), bias=False)
        self.types = parameter((2, inner), (None, "heads"), "embedding", std=std)  # Same text, other text.
        self.content_bias = parameter((inner,), ("heads",), "bias", std=std)
        self.distance_bias = parameter((inner,), ("heads",), "bias", std=std)
        self.type_bias = parameter((inner,), ("heads",), "bias", std=std)


class XLNetAttention(MultiHeadAttention):
    """Attention whose scores have terms for content, distance and text. No fused kernel computes it."""

    def __init__(self, config: ModelConfig, output_gain: float) -> None:
        super().__init__(config, output_gain)
        self.relative = RelativeTerms(config)

    def __call__(self, x: Hidden, inputs: AttentionInputs, layer: LayerIndex, context: Context) -> Hidden:
        content = x[:, : inputs.mask.key_segments.shape[1]]
        return super().__call__(x, dataclasses.replace(inputs, memory=content), layer, context)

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
        assert isinstance(inputs, XLNetInputs)
        terms, streams = self.relative, inputs.streams
        query, key, value = (
            with_logical_constraint(x, "batch", None, "attention_heads", None) for x in (query, key, value)
        )

        def split_heads(x: Array) -> Array:
            return x.astype(query.dtype).reshape(*x.shape[:-1], *query.shape[2:])

        def score(bias: nnx.Param, keys: Array) -> Float[Array, "batch heads states keys"]:
            equation = "bqhd,bkhd->bhqk" if keys.ndim == 4 else "bqhd,khd->bhqk"
            shifted = query + broadcast_cast(bias[...].reshape(query.shape[2:]), query.shape, query.dtype)
            return jnp.einsum(equation, shifted * scale, keys, preferred_element_type=jnp.float32)

        distances = terms.distance(_distance_encodings(key.shape[1], self.config.width).astype(query.dtype))
        scores = score(terms.content_bias, key)
        scores += _relative_shift(score(terms.distance_bias, split_heads(distances)), streams)
        if streams.types is not None:
            same, other = jnp.split(score(terms.type_bias, split_heads(terms.types[...])), 2, axis=-1)
            is_same = streams.extend(streams.types)[..., None] == streams.types[:, None]
            scores += jnp.where(is_same[:, None], same, other)
        allowed = streams.allowed(inputs.mask)[:, None]
        # The first target may have no keys. Its softmax would spread over the whole row, its own token included.
        probabilities = jax.nn.softmax(jnp.where(allowed, scores, BLOCKED)) * allowed.any(-1, keepdims=True)
        if dropout is not None:
            probabilities = dropout(probabilities)
        return checkpoint_name(jnp.einsum("bhqk,bkhd->bqhd", probabilities.astype(value.dtype), value), "attention")


class XLNetBlock(Block):
    attention_class = XLNetAttention


class XLNetStack(Stack):
    """A stack that runs the content stream alone when it is called, and both streams in `query_stream`."""

    block_class = XLNetBlock

    def attention_inputs(self, tokens: Tokens, context: Context, queries: Columns | None = None) -> InputsByPattern:
        usual, streams = super().attention_inputs(tokens, context), Streams(tokens.types, tokens.ranks, queries)
        return lambda pattern: XLNetInputs(usual(pattern).mask, streams=streams)

    def query_stream(
        self, embedded: Hidden, query: Float[Array, "1 width"], tokens: Tokens, columns: Columns, context: Context
    ) -> Float[Array, "batch queries width"]:
        """Return the final query states at `columns`. Each starts from the `query` embedding."""
        queries = broadcast_cast(query, (*columns.shape, query.shape[-1]), context.dtype)
        x = jnp.concatenate([embedded, context.dropout(queries, self.config.dropout, "queries")], axis=1)
        x = self.run_layers(self.project(x), self.plan, self.attention_inputs(tokens, context, columns), None, context)
        return self.finalize(x, context)[:, embedded.shape[1] :]

    def flops(self, length: int, memory_length: int = 0, query_states: int = 0) -> float:
        config = self.config
        inner = config.heads * config.head_size
        per_query = 2 * config.width * (inner + config.active_ffn_size) + 3 * length * inner
        return super().flops(length) + 2 * self.depth * (length * length * inner + query_states * per_query)


def query_embedding(config: ModelConfig) -> nnx.Param:
    """Declare the vector from which every query state starts."""
    return parameter((1, config.embedding_size), (None, None), "embedding", std=config.init_std)


def _distance_encodings(length: int, width: int) -> Float[Array, "2*length width"]:
    """Encode each query-minus-key distance, from `length` down to 1 - `length`, as sinusoids."""
    frequencies = 1 / 10_000 ** (np.arange(0, width, 2, dtype=np.float32) / width)
    angles = jnp.arange(length, -length, -1.0)[:, None] * frequencies
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=1)


def _relative_shift(
    by_distance: Float[Array, "batch heads states 2*length"], streams: Streams
) -> Float[Array, "batch heads states length"]:
    """Select, for a state at column i and a key at column j, the entry length - i + j."""
    *leading, _, distances = by_distance.shape
    length = distances // 2
    # Reshaping to rows that are one shorter shifts each row by one. Unlike a gather, that has a dense gradient.
    flat = by_distance[:, :, :length].reshape(*leading, -1)[..., length:]
    content = flat.reshape(*leading, length, distances - 1)[..., :length]
    if streams.queries is None:
        return content
    # One slice for each query. Unlike a gather's, their gradients are known not to overlap, so they need no atomics.
    take_slices = jax.vmap(jax.vmap(lambda row, start: jax.lax.dynamic_slice_in_dim(row, start, length, 1), (1, 0), 1))
    return jnp.concatenate([content, take_slices(by_distance[:, :, length:], length - streams.queries)], axis=2)
