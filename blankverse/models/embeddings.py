"""A backbone's inputs, and their token, position and segment-type embeddings."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from blankverse.configs.model import ModelConfig
from blankverse.kernels.embedding import lookup_embeddings
from blankverse.models.context import Context
from blankverse.models.layers import Hidden, Norm
from blankverse.models.parameters import Mean, parameter
from blankverse.models.positions import Sinusoids, position_rows
from blankverse.models.weights import padded_vocab
from blankverse.parallel.sharding import all_gather_weight, with_logical_constraint


class Tokens(NamedTuple):
    """A batch of packed rows, as a backbone reads it. Every field has the shape [batch, length].

    Attributes:
        ids: The token ids.
        segments: Each token's document within its row, from 1. Tokens attend only within their segment, and 0 marks
            padding, whatever its id.
        positions: Each token's position within its segment, from 0.
        types: For a pair of texts, 0 in the first and 1 in the second.
        in_prefix: For a prefix decoder, the tokens at the start of a segment that attend to each other both ways.
        ranks: For XLNet, the factorization order. A token attends to those of no higher rank.
    """

    ids: Int[Array, "batch length"]
    segments: Int[Array, "batch length"]
    positions: Int[Array, "batch length"]
    types: Int[Array, "batch length"] | None = None
    in_prefix: Bool[Array, "batch length"] | None = None
    ranks: Int[Array, "batch length"] | None = None


class Embeddings(nnx.Module):
    """The sum of the token embeddings and any learned position and segment-type embeddings."""

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        self.config = config
        width, std = config.embedding_size, config.init_std
        if config.init == "fan_in":
            # Through a tied head, a token's own logit grows with the width, and at T5's standard deviation of 1 it
            # swamps the others. These exponents keep that logit, and so the first loss, independent of the width.
            std = width ** (-0.25 if config.scale_output else -0.5) if config.tied_head else 1.0

        def table(rows: int, axis: str | None = None, mean: Mean = 0.0, std: float = std) -> nnx.Param:
            return parameter((rows, width), (axis, "embed"), "embedding", mean=mean, std=std)

        def position_table() -> nnx.Param:
            rows = config.position_offset + (config.max_positions or 0)
            return table(rows, mean=Sinusoids(std), std=0.0) if config.init_positions == "sinusoidal" else table(rows)

        self.tokens = table(padded_vocab(vocab_size), "vocab")
        self.positions = position_table() if config.positions == "learned" else None
        self.types = table(config.segment_types) if config.segment_types else None
        self.norm = Norm(config, width) if config.embedding_norm else None

    def lookup(self, ids: Int[Array, "batch length"], dtype: DTypeLike) -> Hidden:
        """Return the token embeddings alone, in float32."""
        return lookup_embeddings(self.tokens[...], ids, dtype, "vocab")

    def __call__(self, tokens: Tokens, context: Context) -> Hidden:
        x = self.lookup(tokens.ids, context.dtype)
        if self.config.scale_embeddings:
            x *= self.config.embedding_size**0.5
        if self.positions is not None:
            rows = position_rows(tokens.ids, tokens.segments, tokens.positions, self.config)
            x += lookup_embeddings(self.positions[...], rows, context.dtype)
        if self.types is not None:
            types = self.types[...]
            if tokens.types is None:
                x += all_gather_weight(types, jnp.float32, None, "embed")[0]
            else:  # RoBERTa has one row for both texts of a pair.
                x += lookup_embeddings(types, jnp.minimum(tokens.types, len(types) - 1), jnp.float32)
        if self.norm is not None:
            x = self.norm(x)
        x = with_logical_constraint(x.astype(context.dtype), "batch", "length", None)
        return context.dropout(x, self.config.dropout, "embeddings")
