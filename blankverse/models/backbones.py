"""The three stacks. Each turns tokens into hidden states and knows nothing of objectives."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from blankverse.configs.model import ModelConfig
from blankverse.kernels.attention.masks import Kind, Mask
from blankverse.kernels.barrier import barrier
from blankverse.kernels.embedding import lookup_embeddings
from blankverse.models.block import AttentionInputs, Block, Hidden, Layer
from blankverse.models.context import Context
from blankverse.models.layers import Linear, Norm, broadcast_cast
from blankverse.models.parameters import Mean, parameter, stack_layers
from blankverse.models.positions import RelativeBias, position_rows, rope_cache, sinusoids
from blankverse.models.weights import padded_vocab
from blankverse.models.xlnet import Columns, Streams
from blankverse.parallel.sharding import all_gather_weight, with_logical_constraint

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
    types: Int[Array, "batch length"] | None = None
    """0 in a pair's first text and 1 in its second."""
    in_prefix: Bool[Array, "batch length"] | None = None
    """In a decoder, the tokens at the start of a segment that all see each other."""
    ranks: Int[Array, "batch length"] | None = None
    """In XLNet, a token sees those of no higher rank."""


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
        self.positions = (
            positions(config.position_offset + (config.max_positions or 0)) if config.positions == "learned" else None
        )
        self.types = table(config.segment_types) if config.segment_types else None
        self.norm = Norm(config, width) if config.embedding_norm else None

    def of_ids(self, ids: Int[Array, "batch length"], dtype: DTypeLike) -> Hidden:
        """The tokens' own vectors, in float32."""
        return lookup_embeddings(self.tokens[...], ids, dtype, "vocab")

    def __call__(self, tokens: Tokens, context: Context) -> Hidden:
        x = self.of_ids(tokens.ids, context.dtype)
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
        x = with_logical_constraint(x.astype(context.dtype), "batch", None, None)
        return context.dropout(x, self.config.dropout, "embeddings")


class Stack(nnx.Module):
    """Blocks whose parameters share a leading axis, scanned or not, so that both read one checkpoint."""

    def __init__(self, config: ModelConfig, depth: int, *, causal: bool, cross_attention: bool = False) -> None:
        self.config, self.depth, self.causal = config, depth, causal
        shape = (config.embedding_size, config.width)
        self.projection = Linear(config, shape, (None, "embed")) if config.projects_embeddings else None
        self.relative_bias = RelativeBias(config, causal=causal) if config.positions == "relative" else None
        self.layers = stack_layers(
            Block(config, depth, cross_attention=cross_attention), 1 if config.shared_layers else depth
        )
        self.final_norm = Norm(config, config.width) if config.norm_position == "pre" else None

    def __call__(
        self,
        x: Hidden,
        tokens: Tokens,
        context: Context,
        cross: AttentionInputs | None = None,
        queries: Columns | None = None,
    ) -> Hidden:
        """For XLNet's `queries`, `x` goes on past the row with a state for each."""
        return self.finish(self.run(self.begin(x), tokens, context, slice(None), cross, queries), context)

    def every_state(self, x: Hidden, tokens: Tokens, context: Context) -> list[Hidden]:
        """The first block's input and each block's output. The last is the stack's own output."""
        states = [self.begin(x)]
        for layer in range(self.depth):
            states.append(self.run(states[-1], tokens, context, slice(layer, layer + 1)))
        return [*states[:-1], self.finish(states[-1], context)]

    def begin(self, x: Hidden) -> Hidden:
        return x if self.projection is None else self.projection(x)

    def finish(self, x: Hidden, context: Context) -> Hidden:
        return x if self.final_norm is None else context.dropout(self.final_norm(x), self.config.ffn_dropout, "output")

    def run(
        self,
        x: Hidden,
        tokens: Tokens,
        context: Context,
        layers: slice,
        cross: AttentionInputs | None = None,
        queries: Columns | None = None,
    ) -> Hidden:
        """Some of the blocks, and nothing before or after them."""
        config = self.config
        streams = Streams(tokens.types, tokens.ranks, queries)
        kind: Kind = "full" if not self.causal else "causal" if tokens.in_prefix is None else "prefix"
        bias = None if self.relative_bias is None else self.relative_bias(x.shape[1])

        @functools.cache
        def sight(windowed: bool) -> AttentionInputs:
            window, theta = (config.window, config.window_rope_theta) if windowed else (None, None)
            return AttentionInputs(
                Mask(kind, tokens.segments, tokens.segments, window, tokens.in_prefix, context.is_packed),
                rope_cache(tokens.positions, config, theta or config.rope_theta)
                if config.positions == "rotary"
                else None,
                bias,
                streams=streams,
            )

        pattern = config.windowed_layers(self.depth)[layers]
        return self._run_layers(x, list(map(sight, _shortest_cycle(pattern))), cross, context, layers) if pattern else x

    def _run_layers(
        self,
        x: Hidden,
        cycle: Sequence[AttentionInputs],
        cross: AttentionInputs | None,
        context: Context,
        chosen: slice,
    ) -> Hidden:
        """A kernel's mask is static, so the scan runs over whole cycles of masks, and the rest is unrolled."""
        config = self.config
        is_unrolled = not config.scan  # Training resolves `auto`. Elsewhere it scans, and nothing is recomputed.
        # Shared weights add up a gradient from every layer, which must be done in float32.
        modules = _cast_matrices(self.layers, x.dtype) if is_unrolled and not config.shared_layers else self.layers
        weights, structure = jax.tree.flatten(modules)
        shared = [weight[0] for weight in weights] if config.shared_layers else []
        indices, weights = np.arange(self.depth)[chosen], [] if shared else [weight[chosen] for weight in weights]

        def run(
            own: AttentionInputs, x: Hidden, index: Layer, weights: Sequence[Array], *, is_loop_body: bool = False
        ) -> Hidden:
            def block(x: Hidden, weights: Sequence[Array]) -> Hidden:
                return jax.tree.unflatten(structure, shared or weights)(x, own, cross, index, context.within(index))

            if config.remat not in _REMAT_POLICIES:
                return block(x, weights)
            # A loop's body needs no barrier to keep the compiler from undoing the recomputation.
            return jax.checkpoint(block, policy=_REMAT_POLICIES[config.remat], prevent_cse=not is_loop_body)(x, weights)

        def unrolled(x: Hidden, indices: Iterable[Layer], stacked: Sequence[Array]) -> Hidden:
            # The gradient of `unstack` is one concatenation; that of indexing is a padded copy for each layer.
            layers = list(zip(indices, *map(jnp.unstack, stacked), strict=True))
            own_weights = [layer[1:] for layer in layers]
            for at, (own, (index, *_)) in enumerate(zip(itertools.cycle(cycle), layers)):
                x, own_weights[at + 1 : at + 2] = _finish_gradients_together((x, own_weights[at + 1 : at + 2]))
                x = run(own, x, index, own_weights[at])
            return x

        if is_unrolled:
            return unrolled(x, indices, _finish_gradients_together(weights))

        def loop_body(x: Hidden, layer: tuple[Any, Sequence[Array]]) -> tuple[Hidden, None]:
            return run(cycle[0], x, *layer, is_loop_body=True), None

        if len(cycle) == 1:
            return jax.lax.scan(loop_body, x, (indices, weights))[0]
        whole = len(indices) - len(indices) % len(cycle)
        scanned, rest = zip(*(jnp.split(array, [whole]) for array in (indices, *weights)), strict=True)
        cycles = [array.reshape(-1, len(cycle), *array.shape[1:]) for array in scanned]
        x = jax.lax.scan(lambda x, one: (unrolled(x, one[0], one[1:]), None), x, cycles)[0]
        return unrolled(x, indices[whole:], rest[1:])

    def flops(self, length: int, memory_length: int = 0, query_states: int = 0) -> float:
        """Matrix FLOPs of one row's forward pass. Causal attention counts at half."""
        config = self.config
        queries, keys = config.heads * config.head_size, config.num_kv_heads * config.head_size
        in_window = min(length, 2 * (config.window or length) + 1)
        reach = sum(in_window if windowed else length for windowed in config.windowed_layers(self.depth)) / self.depth
        products: float = length * config.width * (2 * queries + 2 * keys + (2 + config.gated) * config.ffn_size)
        products += 2 * length * queries * (reach / 2 if self.causal else reach)
        if config.positions == "transformer-xl":
            products += length * length * queries
            products += query_states * (config.width * 2 * (queries + config.ffn_size) + 3 * length * queries)
        if memory_length:
            products += 2 * (
                config.width * (length * queries + memory_length * keys) + length * memory_length * queries
            )
        projection = 0 if self.projection is None else length * config.embedding_size * config.width
        return 2 * (self.depth * products + projection)


def _cast_matrices(block: Block, dtype: DTypeLike) -> Block:
    """Cast a stack's matrices once, so that their gradients are stacked in the compute dtype too."""

    def cast(param: nnx.Param) -> nnx.Param:
        is_matrix = param.get_metadata("declaration").role == "matrix"
        return jax.tree.map(lambda value: value.astype(dtype), param) if is_matrix else param

    return jax.tree.map(cast, block, is_leaf=lambda node: isinstance(node, nnx.Param))


@jax.custom_vjp
def _finish_gradients_together(values: Any) -> Any:
    """Return the values. In the backward pass, none of their gradients is used until all are computed.

    Only the optimizer needs a weight's gradient, so XLA would put those matmuls off to the end of an unrolled stack,
    and keep their operands until then. Each layer's are due one layer later, which lets their collectives overlap.
    """
    return values


_finish_gradients_together.defvjp(lambda values: (values, None), lambda _, d: (barrier(d),))


def _shortest_cycle(pattern: tuple[bool, ...]) -> tuple[bool, ...]:
    return next(pattern[:size] for size in range(1, len(pattern) + 1) if pattern[size:] == pattern[:-size])


class Encoder(nnx.Module):
    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        self.embeddings = Embeddings(config, vocab_size)
        self.encoder = Stack(config, config.layers, causal=False)
        query = parameter((1, config.embedding_size), (None, None), "embedding", std=config.init_std)
        self.query = query if config.positions == "transformer-xl" else None

    def __call__(self, tokens: Tokens, context: Context) -> Hidden:
        return self.encoder(self.embeddings(tokens, context), tokens, context)

    def every_state(self, tokens: Tokens, context: Context) -> list[Hidden]:
        return self.encoder.every_state(self.embeddings(tokens, context), tokens, context)

    def query_states(self, tokens: Tokens, columns: Columns, context: Context) -> Hidden:
        """XLNet's second stream at those columns. It sees only the tokens of a lower rank than theirs."""
        assert self.query is not None
        query = broadcast_cast(self.query[...], (*columns.shape, self.query.shape[-1]), context.dtype)
        query = context.dropout(query, self.encoder.config.dropout, "queries")
        both = jnp.concatenate([self.embeddings(tokens, context), query], axis=1)
        return self.encoder(both, tokens, context, queries=columns)[:, tokens.ids.shape[1] :]


class Decoder(nnx.Module):
    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        self.embeddings = Embeddings(config, vocab_size)
        self.decoder = Stack(config, config.layers, causal=True)

    def __call__(self, tokens: Tokens, context: Context) -> Hidden:
        return self.decoder(self.embeddings(tokens, context), tokens, context)

    def every_state(self, tokens: Tokens, context: Context) -> list[Hidden]:
        return self.decoder.every_state(self.embeddings(tokens, context), tokens, context)


class EncoderDecoder(nnx.Module):
    """Segment n of the decoder's row attends to segment n of the encoder's."""

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        self.embeddings = Embeddings(config, vocab_size)
        self.encoder = Stack(config, config.layers, causal=False)
        self.decoder = Stack(config, config.num_decoder_layers, causal=True, cross_attention=True)

    def __call__(self, source: Tokens, target: Tokens, context: Context) -> Hidden:
        encoding, decoding = context.within("encoder"), context.within("decoder")
        memory = self.encoder(self.embeddings(source, encoding), source, encoding)
        cross = AttentionInputs(Mask("full", target.segments, source.segments), memory=memory)
        return self.decoder(self.embeddings(target, decoding), target, decoding, cross)
