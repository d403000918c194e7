"""Bengio's network: the embeddings x of the last few words, concatenated, and one hidden layer.

The logits are b + Wx + U tanh(d + Hx). W and U are one table, so that the usual chunked cross-entropy applies.
"""

from collections.abc import Mapping

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from blankverse.baselines.nplm.host import NplmSettings
from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.batches import Field
from blankverse.kernels.embedding import lookup_embeddings
from blankverse.models.context import Context
from blankverse.models.embeddings import Tokens
from blankverse.models.heads import PlainHead
from blankverse.models.layers import Linear
from blankverse.models.logits import Logits
from blankverse.models.parameters import parameter
from blankverse.models.weights import padded_vocab
from blankverse.objectives.causal.device import NextTokenDevice


class NplmBackbone(nnx.Module):
    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        self.config, self.words = config, config.window or 1
        shape = padded_vocab(vocab_size), config.embedding_size
        self.tokens = parameter(shape, ("vocab", "embed"), "embedding", std=config.init_std)
        self.hidden = Linear(config, (self.words * config.embedding_size, config.width), (None, "embed"))

    def __call__(self, tokens: Tokens, context: Context) -> tuple[Array, Float[Array, "batch length width"]]:
        """Return the concatenated embeddings (nearest first, zero before a segment starts) and the hidden layer."""
        vectors, length = lookup_embeddings(self.tokens[...], tokens.ids, context.dtype, "vocab"), tokens.ids.shape[1]
        padded = jnp.pad(vectors.astype(context.dtype), ((0, 0), (self.words, 0), (0, 0)))
        shifted = [
            padded[:, self.words - back :][:, :length] * (tokens.positions >= back)[..., None]
            for back in range(self.words)
        ]
        concatenated = context.dropout(jnp.concatenate(shifted, axis=-1), self.config.dropout, "embeddings")
        return concatenated, context.dropout(jnp.tanh(self.hidden(concatenated)), self.config.dropout, "hidden")

    def flops(self, length: int) -> float:
        return 2 * length * self.words * self.config.embedding_size * self.config.width


class NplmDevice(NextTokenDevice):
    term = "nplm"

    def __init__(self, settings: NplmSettings, model: ModelConfig, vocab_size: int) -> None:
        self.direct = settings.direct
        self.backbone = NplmBackbone(model, vocab_size)
        direct_width = self.backbone.words * model.embedding_size if self.direct else 0
        self.head = PlainHead(model, vocab_size, model.width + direct_width)

    def next_token_logits(self, tokens: Tokens, context: Context) -> Logits:
        concatenated, hidden = self.backbone(tokens, context)
        return self.head(jnp.concatenate([hidden, concatenated], axis=-1) if self.direct else hidden)

    def flops(self, fields: Mapping[str, Field]) -> float:
        (length,) = fields["inputs"].shape
        return self.backbone.flops(length) + self.head.flops(length)
