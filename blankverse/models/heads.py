"""Heads, which turn hidden states into scores."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from blankverse.configs.model import ModelConfig
from blankverse.kernels.elementwise import activate
from blankverse.models.embeddings import Embeddings
from blankverse.models.layers import Linear, Norm, initial_std
from blankverse.models.logits import Logits
from blankverse.models.parameters import parameter
from blankverse.models.weights import padded_vocab


class VocabularyHead(nnx.Module):
    """The projection from hidden states to the vocabulary. An encoder's has BERT's dense layer, norm and bias.

    Args:
        config: The run's `model` settings. With `tied_head`, the projection is the token embeddings.
        vocab_size: The number of classes.
    """

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        self.config, self.vocab_size = config, vocab_size
        rows, width = padded_vocab(vocab_size), config.embedding_size
        transformed = (config.stack == "encoder" and config.head_dense) or width != config.width
        self.dense = Linear(config, (config.width, width), ("embed", None)) if transformed else None
        self.norm = Norm(config, width) if transformed else None
        std = initial_std(config, width)
        self.table = None if config.tied_head else parameter((rows, width), ("vocab", "embed"), "head", std=std)
        self.bias = parameter((rows,), ("vocab",), "bias") if config.stack == "encoder" else None

    def __call__(self, x: Float[Array, "batch length width"], embeddings: Embeddings) -> Logits:
        """Return lazy logits of shape [batch, length, vocab]. `embeddings` is the backbone's attribute of that name."""
        if self.dense is not None and self.norm is not None:
            x = self.norm(activate(self.config.head_activation or self.config.activation, self.dense(x)))
        if self.config.scale_output:
            x *= self.config.width**-0.5
        table = embeddings.tokens if self.table is None else self.table
        bias = None if self.bias is None else self.bias[...]
        return Logits(x, table[...], bias, self.vocab_size, self.config.loss_chunk_size, self.config.logit_soft_cap)

    def flops(self, positions: int) -> float:
        """Count the matmul FLOPs of the forward pass at that many positions."""
        dense = 0 if self.dense is None else self.config.width
        return 2 * positions * self.config.embedding_size * (self.vocab_size + dense)


class PlainHead(nnx.Module):
    """An untied projection to the vocabulary, with a bias, for hidden states of any width."""

    def __init__(self, config: ModelConfig, vocab_size: int, width: int) -> None:
        self.vocab_size, self.width, self.chunk = vocab_size, width, config.loss_chunk_size
        rows = padded_vocab(vocab_size)
        self.table = parameter((rows, width), ("vocab", "embed"), "head", std=initial_std(config, width))
        self.bias = parameter((rows,), ("vocab",), "bias")

    def __call__(self, x: Float[Array, "batch length width"]) -> Logits:
        return Logits(x, self.table[...], self.bias[...], self.vocab_size, self.chunk)

    def flops(self, positions: int) -> float:
        return 2 * positions * self.width * self.vocab_size


class BinaryHead(nnx.Module):
    """ELECTRA's discriminator head, which maps [batch, length, width] to one float32 logit for each position.

    Args:
        config: The run's `model` settings.
    """

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.dense = Linear(config, (config.width, config.width), ("embed", None))
        self.output = Linear(config, (config.width, 1), (None, None), role="head")

    def __call__(self, x: Float[Array, "batch length width"]) -> Float[Array, "batch length"]:
        return self.output(activate(self.config.activation, self.dense(x)).astype(jnp.float32))[..., 0]

    def flops(self, positions: int) -> float:
        return 2 * positions * self.config.width * (self.config.width + 1)


class PairHead(nnx.Module):
    """BERT's pooler and its two-way classifier for a pair of texts."""

    def __init__(self, config: ModelConfig) -> None:
        self.width = config.width
        self.pooler = Linear(config, (config.width, config.width), ("embed", None), bias=True)
        self.output = Linear(config, (config.width, 2), (None, None), role="head", bias=True)

    def __call__(self, first: Float[Array, "batch pairs width"]) -> Float[Array, "batch pairs 2"]:
        return self.output(jnp.tanh(self.pooler(first)).astype(jnp.float32))

    def flops(self, pairs: int) -> float:
        return 2 * pairs * self.width * (self.width + 2)
