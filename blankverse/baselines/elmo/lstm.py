"""ELMo's backbone (Peters et al., 2018): two stacks of projected LSTMs, which never see each other's states."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from blankverse.baselines.elmo.char_cnn import CharCNNEmbedding, first_tokens
from blankverse.baselines.model_configs import ElmoConfig
from blankverse.kernels.gather import take_rows
from blankverse.models.context import Context
from blankverse.models.embeddings import Tokens
from blankverse.models.layers import Hidden, Linear
from blankverse.models.parameters import parameter, stack_layers
from blankverse.parallel.sharding import all_gather_weight

_CLIP = 3.0

Marks = Bool[Array, "batch length"]


class Lstm(nnx.Module):
    def __init__(self, config: ElmoConfig) -> None:
        width, cells = config.width // 2, config.ffn_size
        self.input = Linear(config, (width, 4 * cells), ("embed", "ffn"))
        self.recurrent = Linear(config, (width, 4 * cells), ("embed", "ffn"), bias=False)
        self.projection = Linear(config, (cells, width), ("ffn", "embed"), bias=False)

    def __call__(self, x: Hidden, is_read: Marks, is_fresh: Marks, *, reverse: bool) -> Hidden:
        """The state is zero where it `is_fresh`, and passes unchanged over what is not read."""
        # Gathered once, and not at each word.
        recurrent, projection = (
            all_gather_weight(one.kernel[...], x.dtype, *one.axes) for one in (self.recurrent, self.projection)
        )

        def step(state: tuple[Array, Array], inputs: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
            given, is_read, is_fresh = inputs
            cell, output = (jnp.where(is_fresh, 0, part) for part in state)
            admit, offer, keep, show = jnp.split((given + output @ recurrent).astype(jnp.float32), 4, axis=-1)
            new_cell = jax.nn.sigmoid(keep + 1) * cell + jax.nn.sigmoid(admit) * jnp.tanh(offer)
            new_cell = jnp.clip(new_cell, -_CLIP, _CLIP)
            shown = (jax.nn.sigmoid(show) * jnp.tanh(new_cell)).astype(x.dtype)
            output = jnp.where(is_read, jnp.clip(shown @ projection, -_CLIP, _CLIP), output)
            return (jnp.where(is_read, new_cell, cell), output), output

        zeros = jnp.zeros((len(x), len(projection))), jnp.zeros_like(x[:, 0])
        by_column = tuple(array.swapaxes(0, 1) for array in (self.input(x), is_read[..., None], is_fresh[..., None]))
        return jax.lax.scan(step, zeros, by_column, reverse=reverse)[1].swapaxes(0, 1)


class Directions(nnx.Module):
    def __init__(self, config: ElmoConfig) -> None:
        self.config = config
        self.forward, self.backward = (stack_layers(Lstm(config), config.layers) for _ in range(2))

    def states(self, x: Hidden, tokens: Tokens, starts: Marks, context: Context, *, reverse: bool) -> list[Hidden]:
        """The input, and each layer's output."""
        weights, structure = jax.tree.flatten(self.backward if reverse else self.forward)
        is_fresh = tokens.segments != jnp.roll(tokens.segments, -1 if reverse else 1, axis=1)
        states, context = [x], context.within("backward" if reverse else "forward")
        for layer, own in enumerate(zip(*map(jnp.unstack, weights), strict=True)):
            run = functools.partial(Lstm.__call__, is_read=starts, is_fresh=is_fresh, reverse=reverse)
            given = context.dropout(states[-1], self.config.dropout, f"layer {layer}")
            output = (run if self.config.remat in ("auto", "none") else jax.checkpoint(run))(
                jax.tree.unflatten(structure, own), given
            )
            states.append(output + given if layer else output)
        return states


class BiLstm(nnx.Module):
    def __init__(self, config: ElmoConfig, vocab_size: int) -> None:
        self.config = config
        self.embeddings = CharCNNEmbedding(config, vocab_size)
        self.encoder = Directions(config)

    def hidden_states(self, tokens: Tokens, context: Context) -> list[Hidden]:
        """The forward half and then the backward half. All the tokens of a word have the word's."""
        x, starts = self.embeddings(tokens, context)
        halves = (self.encoder.states(x, tokens, starts, context, reverse=reverse) for reverse in (False, True))
        firsts = first_tokens(starts)
        return [jax.vmap(take_rows)(jnp.concatenate(both, axis=-1), firsts) for both in zip(*halves, strict=True)]

    def make_layer_mix(self) -> "LayerMix":
        return LayerMix(self.config)

    def flops(self, length: int) -> float:
        return (
            self.embeddings.flops(length)
            + 2 * length * self.config.layers * 9 * self.config.width * self.config.ffn_size
        )


class LayerMix(nnx.Module):
    """What a task reads: a scaled, learned softmax over the layers, which starts as their mean."""

    def __init__(self, config: ElmoConfig) -> None:
        self.weights = parameter((config.layers + 1,), (None,), "bias")
        self.scale = parameter((1,), (None,), "norm", mean=1.0)

    def __call__(self, states: list[Hidden], tokens: Tokens) -> Float[Array, "batch length width"]:
        """No LSTM state stands for a whole text, so the opening token's is replaced by the text's mean."""
        shares = (self.scale[...] * jax.nn.softmax(self.weights[...])).astype(states[0].dtype)
        mixed = jnp.tensordot(shares, jnp.stack(states), 1)
        together = (tokens.segments[:, :, None] == tokens.segments[:, None]).astype(jnp.float32)
        means = (together / together.sum(-1, keepdims=True)).astype(mixed.dtype) @ mixed
        return jnp.where(tokens.positions[..., None] == 0, means, mixed)
