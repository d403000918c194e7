"""ELMo's word embeddings, from a convolution over each word's bytes.

A backbone receives ids, so a fixed table holds each token's bytes. An out-of-vocabulary word arrives as several tokens,
whose bytes are joined here. Every command that gives a model ids can therefore give this one any word.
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

# A byte's symbol is its value plus 1, and 0 is padding. The word boundary symbols come after the bytes.
_WORD_START, _WORD_END, _SYMBOLS = 257, 258, 259
_CONTINUES, _OPENS, _STANDS_ALONE = range(3)
_HIGHWAYS = 2


def make_byte_table(tokenizer: Tokenizer, shape: tuple[int, ...]) -> Float[np.ndarray, "padded_vocab 1+bytes"]:
    """Return a table with a row for each id: whether it starts a word, followed by its bytes."""
    table, special = np.zeros(shape, np.float32), set(tokenizer.special.values())
    table[: len(tokenizer), 0] = Words(tokenizer).starts(np.arange(len(tokenizer))[:, None])[:, 0] * _OPENS
    table[list(special), 0] = _STANDS_ALONE
    for index, data in enumerate(tokenizer.token_bytes):
        prefix = b"\xff" if index in special else b""  # Not valid in UTF-8, so no text looks like a special token.
        data = (prefix + data.strip())[: shape[1] - 1]
        table[index, 1 : 1 + len(data)] = np.frombuffer(data, np.uint8) + 1.0
    return table


class CharCNNEmbedding(nnx.Module):
    def __init__(self, config: ElmoConfig, vocab_size: int) -> None:
        self.config = config
        size, filters = config.embedding_size, sum(config.filters)
        self.spellings = state_variable(
            (padded_vocab(vocab_size), 1 + config.word_bytes), ("vocab", None), from_tokenizer=make_byte_table
        )
        self.symbols = parameter((_SYMBOLS, size), (None, None), "embedding", std=3**-0.5)
        self.filters = nnx.List(
            Linear(config, (width * size, count), (None, None)) for width, count in enumerate(config.filters, 1)
        )
        self.highways = nnx.List(Linear(config, (filters, 2 * filters), ("embed", None)) for _ in range(_HIGHWAYS))
        self.projection = Linear(config, (filters, config.width // 2), (None, "embed"))

    def __call__(self, tokens: Tokens, context: Context) -> tuple[Array, Bool[Array, "batch length"]]:
        """Return each word's embedding at its first token, and a mask of those tokens."""
        symbols, starts = self._gather_word_bytes(tokens)
        x = lookup_embeddings(self.symbols[...], symbols.reshape(len(symbols), -1), context.dtype)
        x = x.reshape(*symbols.shape, -1).astype(context.dtype)
        length, pooled = x.shape[2], []
        for width, convolution in enumerate(self.filters, 1):
            windows = [x[:, :, at : length - width + 1 + at] for at in range(width)]
            pooled.append(convolution(jnp.concatenate(windows, axis=-1)).astype(jnp.float32).max(axis=2))
        x = jax.nn.relu(jnp.concatenate(pooled, axis=-1).astype(context.dtype))
        for highway in self.highways:
            transformed, gate = jnp.split(highway(x), 2, axis=-1)
            gate = jax.nn.sigmoid(gate - 2)  # Biased towards passing the input through.
            x = gate * jax.nn.relu(transformed) + (1 - gate) * x
        return self.projection(x), starts

    def _gather_word_bytes(
        self, tokens: Tokens
    ) -> tuple[Int[Array, "batch length bytes+2"], Bool[Array, "batch length"]]:
        """Return each word's leading bytes between boundary symbols, and a mask of the words' first tokens."""
        rows = jnp.asarray(self.spellings[...]).astype(jnp.int32)[tokens.ids]
        kinds, token_bytes = rows[..., 0], rows[..., 1:]
        starts = (kinds != _CONTINUES) | (jnp.roll(kinds, 1, axis=1) == _STANDS_ALONE) | (tokens.positions == 0)
        sizes = jnp.count_nonzero(token_bytes, axis=-1)
        before = jnp.cumsum(sizes, axis=1) - sizes
        firsts = find_word_starts(starts)
        offsets = (before - jnp.take_along_axis(before, firsts, axis=1))[..., None] + jnp.arange(token_bytes.shape[-1])

        def join(token_bytes: Array, firsts: Array, offsets: Array) -> Array:
            return jnp.zeros_like(token_bytes).at[firsts[:, None], offsets].add(token_bytes, mode="drop")

        words = jnp.pad(jax.vmap(join)(token_bytes, firsts, offsets), ((0, 0), (0, 0), (1, 1)))
        words = words.at[..., 0].set(_WORD_START)
        is_end = jnp.arange(words.shape[-1]) == jnp.count_nonzero(words, axis=-1, keepdims=True)
        return jnp.where(is_end, _WORD_END, words), starts & (tokens.segments > 0)

    def flops(self, length: int) -> float:
        config, filters = self.config, sum(self.config.filters)
        taps = sum((config.word_bytes + 3 - width) * width * count for width, count in enumerate(config.filters, 1))
        return 2 * length * (taps * config.embedding_size + filters * (2 * _HIGHWAYS * filters + config.width // 2))


def find_word_starts(starts: Bool[Array, "batch length"]) -> Int[Array, "batch length"]:
    """Return the column at which each token's word starts."""
    return jax.lax.cummax(jnp.where(starts, jnp.arange(starts.shape[1]), 0), axis=1)
