"""ELMo's backbone (Peters et al., 2018): independent forward and backward stacks of projected LSTMs."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from blankverse.baselines.elmo.char_cnn import CharCNNEmbedding, find_word_starts
from blankverse.baselines.model_configs import ElmoConfig
from blankverse.kernels.gather import take_rows
from blankverse.models.context import Context
from blankverse.models.embeddings import Tokens
from blankverse.models.layers import Hidden, Linear
from blankverse.models.parameters import parameter, stack_layers
from blankverse.parallel.sharding import all_gather_weight

_CLIP = 3.0

TokenMask = Bool[Array, "batch length"]


class ProjectedLstm(nnx.Module):
    def __init__(self, config: ElmoConfig) -> None:
        width, cells = config.width // 2, config.ffn_size
        self.input = Linear(config, (width, 4 * cells), ("embed", "ffn"))
        self.recurrent = Linear(config, (width, 4 * cells), ("embed", "ffn"), bias=False)
        self.projection = Linear(config, (cells, width), ("ffn", "embed"), bias=False)

    def __call__(self, x: Hidden, is_word: TokenMask, is_reset: TokenMask, *, reverse: bool) -> Hidden:
        """Run over the sequence. The state is zeroed where `is_reset`, and is updated only where `is_word`."""
        # All-gather the weights once, not at each step of the scan.
        recurrent, projection = (
            all_gather_weight(layer.kernel[...], x.dtype, *layer.axes) for layer in (self.recurrent, self.projection)
        )

        def step(state: tuple[Array, Array], inputs: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
            x_in, is_word, is_reset = inputs
            cell, output = (jnp.where(is_reset, 0, part) for part in state)
            gates = (x_in + output @ recurrent).astype(jnp.float32)
            input_gate, candidate, forget_gate, output_gate = jnp.split(gates, 4, axis=-1)
            new_cell = jax.nn.sigmoid(forget_gate + 1) * cell + jax.nn.sigmoid(input_gate) * jnp.tanh(candidate)
            new_cell = jnp.clip(new_cell, -_CLIP, _CLIP)
            hidden = (jax.nn.sigmoid(output_gate) * jnp.tanh(new_cell)).astype(x.dtype)
            output = jnp.where(is_word, jnp.clip(hidden @ projection, -_CLIP, _CLIP), output)
            return (jnp.where(is_word, new_cell, cell), output), output

        zeros = jnp.zeros((len(x), len(projection))), jnp.zeros_like(x[:, 0])
        by_column = tuple(array.swapaxes(0, 1) for array in (self.input(x), is_word[..., None], is_reset[..., None]))
        return jax.lax.scan(step, zeros, by_column, reverse=reverse)[1].swapaxes(0, 1)


class LstmStacks(nnx.Module):
    def __init__(self, config: ElmoConfig) -> None:
        self.config = config
        self.forward, self.backward = (stack_layers(ProjectedLstm(config), config.layers) for _ in range(2))

    def states(self, x: Hidden, tokens: Tokens, starts: TokenMask, context: Context, *, reverse: bool) -> list[Hidden]:
        """Return the input and each layer's output, for one direction."""
        weights, structure = jax.tree.flatten(self.backward if reverse else self.forward)
        is_reset = tokens.segments != jnp.roll(tokens.segments, -1 if reverse else 1, axis=1)
        states, context = [x], context.within("backward" if reverse else "forward")
        for layer, layer_weights in enumerate(zip(*map(jnp.unstack, weights), strict=True)):
            run: Callable[..., Hidden] = functools.partial(
                ProjectedLstm.__call__, is_word=starts, is_reset=is_reset, reverse=reverse
            )
            x_in = context.dropout(states[-1], self.config.dropout, f"layer {layer}")
            if self.config.remat not in ("auto", "none"):
                run = jax.checkpoint(run)
            output = run(jax.tree.unflatten(structure, layer_weights), x_in)
            states.append(output + x_in if layer else output)
        return states


class BiLstm(nnx.Module):
    def __init__(self, config: ElmoConfig, vocab_size: int) -> None:
        self.config = config
        self.embeddings = CharCNNEmbedding(config, vocab_size)
        self.encoder = LstmStacks(config)

    def hidden_states(self, tokens: Tokens, context: Context) -> list[Hidden]:
        """Return each layer's forward and backward states, concatenated. All tokens of a word share its state."""
        x, starts = self.embeddings(tokens, context)
        halves = (self.encoder.states(x, tokens, starts, context, reverse=reverse) for reverse in (False, True))
        firsts = find_word_starts(starts)
        return [jax.vmap(take_rows)(jnp.concatenate(both, axis=-1), firsts) for both in zip(*halves, strict=True)]

    def make_layer_mix(self) -> "LayerMix":
        return LayerMix(self.config)

    def flops(self, length: int) -> float:
        config = self.config
        return self.embeddings.flops(length) + 2 * length * config.layers * 9 * config.width * config.ffn_size


class LayerMix(nnx.Module):
    """The input of a task head: a scaled sum of the layers with learned softmax weights, initially their mean."""

    def __init__(self, config: ElmoConfig) -> None:
        self.weights = parameter((config.layers + 1,), (None,), "bias")
        self.scale = parameter((1,), (None,), "norm", mean=1.0)

    def __call__(self, states: list[Hidden], tokens: Tokens) -> Float[Array, "batch length width"]:
        """Mix the layers. No LSTM state summarizes a whole text, so the first token gets the text's mean state."""
        weights = (self.scale[...] * jax.nn.softmax(self.weights[...])).astype(states[0].dtype)
        mixed = jnp.tensordot(weights, jnp.stack(states), 1)
        same_segment = (tokens.segments[:, :, None] == tokens.segments[:, None]).astype(jnp.float32)
        means = (same_segment / same_segment.sum(-1, keepdims=True)).astype(mixed.dtype) @ mixed
        return jnp.where(tokens.positions[..., None] == 0, means, mixed)
