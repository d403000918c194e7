"""Word2vec's gradient descent, which reads and writes only the rows that a word touches.

Its rates are for one example at a time. Summing a large batch's updates would hit a common word's row hundreds of times
with stale values, and averaging them would barely move a rare one. So a step is a compiled loop over blocks of a few
centres. Within a block, neighbours' windows overlap and a centre's pairs share its noise words, so a centre costs one
input row and one set of output rows, and the rest is small matrix products.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from blankverse.baselines.word2vec.huffman import Paths

BLOCK = 8
_WORST_MARGIN = 80.0
"""Its exponential is still a float32."""


class Tables(NamedTuple):
    inputs: Float[Array, "words width"]
    """The word vectors."""
    outputs: Float[Array, "words width"]
    """A row for each word, or for each inner node of the tree."""

    @classmethod
    def initial(cls, words: int, width: int, seed: int) -> "Tables":
        inputs = (np.random.default_rng(seed).random((words, width), np.float32) - 0.5) / width
        return cls(jnp.asarray(inputs), jnp.zeros(inputs.shape))


@functools.partial(jax.jit, static_argnames=("window", "averages", "block"), donate_argnums=0)
def descend(
    tables: Tables,
    batch: Mapping[str, Array],
    rate: float,
    paths: Paths | None,
    *,
    window: int,
    averages: bool,
    block: int = BLOCK,
) -> tuple[Tables, Float[Array, " 2"]]:
    """With the sum of the losses and their number. CBOW `averages` a window. Skip-gram has a loss for each word in it.

    As in the C code, skip-gram predicts the centre from each neighbour, which over a text makes the same pairs.
    """
    size = batch["ids"].size

    def flat(name: str, margin: int = 0) -> Array:
        values = batch[name].reshape(size, *batch[name].shape[2:])
        return jnp.pad(values, [(margin, margin + -size % block)] + [(0, 0)] * (values.ndim - 1))

    ids, segments, radii, noise = flat("ids", window), flat("segments", window), flat("radii"), flat("noise")
    distances, middle = np.abs(np.arange(-window, block + window) - np.arange(block)[:, None]), slice(window, -window)

    def of_block(number: Array, carried: tuple[Tables, Array]) -> tuple[Tables, Array]:
        (inputs, outputs), sums = carried

        def own(values: Array, margin: int = 0) -> Array:
            return jax.lax.dynamic_slice_in_dim(values, number * block, block + 2 * margin)

        words, texts = own(ids, window), own(segments, window)
        is_near = (distances > 0) & (distances <= own(radii)[:, None]) & (texts[middle, None] == texts)
        if paths is None:
            rows = jnp.concatenate([words[middle, None], own(noise)], axis=1)
            # A noise word that is the centre itself is skipped.
            signs = jnp.where(np.arange(rows.shape[1]) == 0, 1.0, jnp.where(rows == rows[:, :1], 0.0, -1.0))
        else:
            rows, signs = jnp.asarray(paths.nodes)[words[middle]], jnp.asarray(paths.signs, float)[words[middle]]
        gains = _cbow if averages else _skipgram
        to_inputs, to_outputs, loss, count = gains(_rows(inputs, words), _rows(outputs, rows), signs, is_near, rate)
        updated = Tables(_added(inputs, words, to_inputs), _added(outputs, rows, to_outputs))
        return updated, sums + jnp.stack([loss, count])

    blocks = -(-jnp.count_nonzero(segments) // block)
    return jax.lax.fori_loop(0, blocks, of_block, (tables, jnp.zeros(2)))


def _cbow(
    words: Float[Array, "span width"],
    targets: Float[Array, "block rows width"],
    signs: Float[Array, "block rows"],
    is_near: Bool[Array, "block span"],
    rate: float,
) -> tuple[Array, Array, Array, Array]:
    near = is_near.astype(float)
    sizes = near.sum(1, keepdims=True)
    means = near @ words / jnp.maximum(sizes, 1)
    slopes, loss = _logistic((means[:, None] * targets).sum(-1), signs * (sizes > 0), rate)
    # Each word gets the whole of its mean's gradient, as in the C code, whose rates suit that.
    to_words = near.T @ (slopes[..., None] * targets).sum(1)
    return to_words, slopes[..., None] * means[:, None], loss, jnp.minimum(sizes, 1).sum()


def _skipgram(
    words: Float[Array, "span width"],
    targets: Float[Array, "block rows width"],
    signs: Float[Array, "block rows"],
    is_near: Bool[Array, "block span"],
    rate: float,
) -> tuple[Array, Array, Array, Array]:
    flat, pairs = targets.reshape(signs.size, -1), (signs[..., None] * is_near[:, None]).reshape(signs.size, -1)
    slopes, loss = _logistic(flat @ words.T, pairs, rate)
    return slopes.T @ flat, (slopes @ words).reshape(targets.shape), loss, is_near.sum(dtype=float)


def _logistic(scores: Array, signs: Array, rate: float) -> tuple[Array, Array]:
    """The step on each score, and the loss. A sign of 0 leaves a score out."""
    odds = jnp.exp(jnp.minimum(-signs * scores, _WORST_MARGIN))
    # Not softplus, whose log1p the CPU compiler does not vectorise.
    return rate * signs * odds / (1 + odds), jnp.sum(jnp.abs(signs) * jnp.log(1 + odds))


def _rows(table: Array, rows: Array) -> Array:
    return table.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _added(table: Array, rows: Array, steps: Array) -> Array:
    return table.at[rows].add(steps, mode="promise_in_bounds", wrap_negative_indices=False)
