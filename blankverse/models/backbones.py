"""The three stacks. Each turns tokens into hidden states and knows nothing of objectives."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from blankverse.configs.schema import ModelConfig
from blankverse.models.attention.masks import Mask
from blankverse.models.block import Block, Hidden, Sight
from blankverse.models.context import Context
from blankverse.models.layers import Linear, Norm
from blankverse.models.parameters import Mean, parameter, stack
from blankverse.models.positions import RelativeBias, rotation, sinusoids
from blankverse.models.sharding import constrain

# Fixed, and not taken from the mesh, so that a checkpoint's shapes are the same on every mesh.
VOCAB_MULTIPLE = 128

_policies = jax.checkpoint_policies
_KEEP_ATTENTION = _policies.save_only_these_names("attention")
_REMAT_POLICIES: dict[str, Callable[..., bool]] = {
    "full": _policies.nothing_saveable,
    "attention": _KEEP_ATTENTION,
    "products": _policies.save_from_both_policies(_KEEP_ATTENTION, _policies.dots_with_no_batch_dims_saveable),
}


class Tokens(NamedTuple):
    """Packed rows, as a backbone reads them."""

    ids: Int[Array, "batch length"]
    segments: Int[Array, "batch length"]
    """Tokens attend only within their own segment. 0 marks padding, whatever its id."""
    positions: Int[Array, "batch length"]


def padded_vocab(vocab_size: int) -> int:
    return -(-vocab_size // VOCAB_MULTIPLE) * VOCAB_MULTIPLE


class Embeddings(nnx.Module):
    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        self.config = config
        width, std = config.embedding_size, config.init_std
        if config.init == "fan_in":
            # Through a tied head a token's own logit grows with the width, and at T5's deviation of 1 it
            # swamps the others. These keep it, and so the first loss, about the same at every width.
            std = width ** (-0.25 if config.scale_output else -0.5) if config.tied_head else 1.0

        def table(rows: int, axis: str | None = None, mean: Mean = 0.0, std: float = std) -> nnx.Param:
            return parameter((rows, width), (axis, "embed"), "embedding", mean=mean, std=std)

        def positions(rows: int) -> nnx.Param:
            if config.init_positions == "sinusoidal":
                return table(rows, mean=functools.partial(sinusoids, size=std), std=0.0)
            return table(rows)

        self.tokens = table(padded_vocab(vocab_size), "vocab")
        self.positions = positions(config.max_positions or 0) if config.positions == "learned" else None
        self.types = table(config.segment_types) if config.segment_types else None
        self.norm = Norm(config, width) if config.embedding_norm else None

    def __call__(self, tokens: Tokens, context: Context) -> Hidden:
        # Gathered in float32: the gradient adds up a frequent token's rows, which bfloat16 would lose.
        x = self.tokens[...][tokens.ids]
        if self.positions is not None:
            x += self.positions[...][tokens.positions]
        if self.types is not None:
            x += self.types[...][0]
        if self.norm is not None:
            x = self.norm(x)
        x = constrain(x.astype(context.dtype), "batch", None, None)
        return context.dropout(x, self.config.dropout, "embeddings")


class Stack(nnx.Module):
    """Blocks whose parameters share a leading axis, scanned or not, so that both read one checkpoint."""

    def __init__(self, config: ModelConfig, depth: int, *, causal: bool, cross_attention: bool = False) -> None:
        self.config, self.depth, self.causal = config, depth, causal
        projected = config.embedding_size != config.width
        self.projection = Linear(config, (config.embedding_size, config.width), (None, "embed")) if projected else None
        self.relative_bias = RelativeBias(config, causal=causal) if config.positions == "relative" else None
        self.layers = stack(Block(config, depth, cross_attention=cross_attention), depth)
        self.final_norm = Norm(config, config.width) if config.norm_position == "pre" else None

    def __call__(self, x: Hidden, tokens: Tokens, context: Context, cross: Sight | None = None) -> Hidden:
        config = self.config
        own = Sight(
            Mask("causal" if self.causal else "full", tokens.segments, tokens.segments, config.window),
            rotation(tokens.positions, config.head_size, config.rope_theta) if config.positions == "rotary" else None,
            None if self.relative_bias is None else self.relative_bias(x.shape[1]),
        )
        if self.projection is not None:
            x = self.projection(x)
        x = self._run_layers(x, own, cross, context)
        if self.final_norm is not None:
            x = context.dropout(self.final_norm(x), config.ffn_dropout, "output")
        return x

    def _run_layers(self, x: Hidden, own: Sight, cross: Sight | None, context: Context) -> Hidden:
        weights, structure = jax.tree.flatten(self.layers)

        def layer(x: Hidden, inputs: tuple[Any, ...]) -> tuple[Hidden, None]:
            index, *own_weights = inputs
            return jax.tree.unflatten(structure, own_weights)(x, own, cross, context.within(index)), None

        if self.config.remat != "none":
            policy = _REMAT_POLICIES[self.config.remat]
            layer = jax.checkpoint(layer, policy=policy, prevent_cse=not self.config.scan)
        layers = (jnp.arange(self.depth), *weights)
        if self.config.scan:
            return jax.lax.scan(layer, x, layers)[0]
        # The gradient of `unstack` is one concatenation; that of indexing is a padded copy for each layer.
        for inputs in zip(*map(jnp.unstack, layers), strict=True):
            x, _ = layer(x, inputs)
        return x

    def flops(self, length: int, memory_length: int = 0) -> float:
        """Matrix FLOPs of one row's forward pass. Causal attention counts at half."""
        config = self.config
        queries, keys = config.heads * config.head_size, config.num_kv_heads * config.head_size
        reach = length if config.window is None else min(length, 2 * config.window + 1)
        products: float = length * config.width * (2 * queries + 2 * keys + (2 + config.gated) * config.ffn_size)
        products += 2 * length * queries * (reach / 2 if self.causal else reach)
        if memory_length:
            products += 2 * (
                config.width * (length * queries + memory_length * keys) + length * memory_length * queries
            )
        projection = 0 if self.projection is None else length * config.embedding_size * config.width
        return 2 * (self.depth * products + projection)


class Encoder(nnx.Module):
    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        self.embeddings = Embeddings(config, vocab_size)
        self.encoder = Stack(config, config.layers, causal=False)

    def __call__(self, tokens: Tokens, context: Context) -> Hidden:
        return self.encoder(self.embeddings(tokens, context), tokens, context)


class Decoder(nnx.Module):
    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        self.embeddings = Embeddings(config, vocab_size)
        self.decoder = Stack(config, config.layers, causal=True)

    def __call__(self, tokens: Tokens, context: Context) -> Hidden:
        return self.decoder(self.embeddings(tokens, context), tokens, context)


class EncoderDecoder(nnx.Module):
    """Segment n of the decoder's row attends to segment n of the encoder's."""

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        self.embeddings = Embeddings(config, vocab_size)
        self.encoder = Stack(config, config.layers, causal=False)
        self.decoder = Stack(config, config.num_decoder_layers, causal=True, cross_attention=True)

    def __call__(self, source: Tokens, target: Tokens, context: Context) -> Hidden:
        encoding, decoding = context.within("encoder"), context.within("decoder")
        memory = self.encoder(self.embeddings(source, encoding), source, encoding)
        cross = Sight(Mask("full", target.segments, source.segments), memory=memory)
        return self.decoder(self.embeddings(target, decoding), target, decoding, cross)
