"""ELMo's word vectors, from a convolution over each word's bytes.

A backbone is given ids, so a fixed table holds each token's bytes. A word outside the vocabulary comes as several
tokens, whose bytes are joined here. Every command that feeds a model ids can then feed this one any word.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from blankverse.baselines.model_configs import ElmoConfig
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.data_pipeline.tokenizers.words import Words
from blankverse.kernels.embedding import lookup_embeddings
from blankverse.models.context import Context
from blankverse.models.embeddings import Tokens
from blankverse.models.layers import Linear
from blankverse.models.parameters import parameter, state_variable
from blankverse.models.weights import padded_vocab

# A byte is its value plus 1. These come after the bytes, and 0 is no byte.
_OPENING, _CLOSING, _SYMBOLS = 257, 258, 259
_CONTINUES, _OPENS, _STANDS_ALONE = range(3)
_HIGHWAYS = 2


def spelling_table(tokenizer: Tokenizer, shape: tuple[int, ...]) -> Float[np.ndarray, "padded_vocab 1+bytes"]:
    """For each id, whether it begins a word, and then its bytes."""
    table, special = np.zeros(shape, np.float32), set(tokenizer.special.values())
    table[: len(tokenizer), 0] = Words(tokenizer).starts(np.arange(len(tokenizer))[:, None])[:, 0] * _OPENS
    table[list(special), 0] = _STANDS_ALONE
    for index, spelt in enumerate(tokenizer.token_bytes):
        # No text has the byte 255, so none can spell a special token.
        spelt = (b"\xff" * (index in special) + spelt.strip())[: shape[1] - 1]
        table[index, 1 : 1 + len(spelt)] = np.frombuffer(spelt, np.uint8) + 1.0
    return table


class CharCNNEmbedding(nnx.Module):
    def __init__(self, config: ElmoConfig, vocab_size: int) -> None:
        self.config, size, filters = config, config.embedding_size, sum(config.filters)
        self.spellings = state_variable(
            (padded_vocab(vocab_size), 1 + config.word_bytes), ("vocab", None), from_tokenizer=spelling_table
        )
        self.symbols = parameter((_SYMBOLS, size), (None, None), "embedding", std=3**-0.5)
        self.filters = nnx.List(
            Linear(config, (width * size, count), (None, None)) for width, count in enumerate(config.filters, 1)
        )
        self.highways = nnx.List(Linear(config, (filters, 2 * filters), ("embed", None)) for _ in range(_HIGHWAYS))
        self.projection = Linear(config, (filters, config.width // 2), (None, "embed"))

    def __call__(self, tokens: Tokens, context: Context) -> tuple[Array, Bool[Array, "batch length"]]:
        """A vector at the first token of each word, and which tokens those are."""
        symbols, starts = self.spelt(tokens)
        x = lookup_embeddings(self.symbols[...], symbols.reshape(len(symbols), -1), context.dtype)
        x = x.reshape(*symbols.shape, -1).astype(context.dtype)
        places, pooled = x.shape[2], []
        for width, convolution in enumerate(self.filters, 1):
            stretches = [x[:, :, at : places - width + 1 + at] for at in range(width)]
            pooled.append(convolution(jnp.concatenate(stretches, axis=-1)).astype(jnp.float32).max(axis=2))
        x = jax.nn.relu(jnp.concatenate(pooled, axis=-1).astype(context.dtype))
        for highway in self.highways:
            changed, gate = jnp.split(highway(x), 2, axis=-1)
            gate = jax.nn.sigmoid(gate - 2)  # At first it mostly carries its input.
            x = gate * jax.nn.relu(changed) + (1 - gate) * x
        return self.projection(x), starts

    def spelt(self, tokens: Tokens) -> tuple[Int[Array, "batch length bytes+2"], Bool[Array, "batch length"]]:
        """Each word's first bytes, between an opening and a closing symbol."""
        rows = jnp.asarray(self.spellings[...]).astype(jnp.int32)[tokens.ids]
        kinds, own = rows[..., 0], rows[..., 1:]
        starts = (kinds != _CONTINUES) | (jnp.roll(kinds, 1, axis=1) == _STANDS_ALONE) | (tokens.positions == 0)
        sizes = jnp.count_nonzero(own, axis=-1)
        before = jnp.cumsum(sizes, axis=1) - sizes
        firsts = first_tokens(starts)
        places = (before - jnp.take_along_axis(before, firsts, axis=1))[..., None] + jnp.arange(own.shape[-1])

        def joined(own: Array, firsts: Array, places: Array) -> Array:
            return jnp.zeros_like(own).at[firsts[:, None], places].add(own, mode="drop")

        words = jnp.pad(jax.vmap(joined)(own, firsts, places), ((0, 0), (0, 0), (1, 1))).at[..., 0].set(_OPENING)
        is_end = jnp.arange(words.shape[-1]) == jnp.count_nonzero(words, axis=-1, keepdims=True)
        return jnp.where(is_end, _CLOSING, words), starts & (tokens.segments > 0)

    def flops(self, length: int) -> float:
        config, filters = self.config, sum(self.config.filters)
        taps = sum((config.word_bytes + 3 - width) * width * count for width, count in enumerate(config.filters, 1))
        return 2 * length * (taps * config.embedding_size + filters * (2 * _HIGHWAYS * filters + config.width // 2))


def first_tokens(starts: Bool[Array, "batch length"]) -> Int[Array, "batch length"]:
    """The column at which each token's word begins."""
    return jax.lax.cummax(jnp.where(starts, jnp.arange(starts.shape[1]), 0), axis=1)
