"""Word2vec's stochastic gradient descent: one example at a time, touching only the rows that the example uses.

Summing a batch's updates would apply hundreds of stale gradients to a frequent word's row, and averaging them would
barely move a rare word's. So a step runs the loops of the C code. XLA's CPU runtime takes longer to dispatch an
operation than to do a row's arithmetic, so they are compiled into one function, which allows slices but no scatter.
"""

import functools
import heapq
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.scheduling_groups import xla_metadata_call
from jax.lax import fori_loop
from jaxtyping import Array, Float, Int


class HuffmanPaths(NamedTuple):
    """The tree of a hierarchical softmax: each word's inner nodes, and the branch that each takes towards it."""

    nodes: Int[np.ndarray, "words depth"]
    signs: Int[np.ndarray, "words depth"]
    """1 or -1 for the branch, and 0 past the end of the path."""


def build_huffman_paths(counts: Int[np.ndarray, " words"]) -> HuffmanPaths:
    """Build the tree. Unseen words have no path. Inner nodes are numbered from 0, so one row per word holds them."""
    size, words = len(counts), np.flatnonzero(counts)
    heap = list(zip(counts[words].tolist(), words.tolist(), strict=True))
    heapq.heapify(heap)
    # A root, or a word with no path, leads to node 0 with no turn.
    parents, turns = np.zeros(2 * size, np.int32), np.zeros(2 * size, np.int8)
    for node in range(len(words) - 1):
        (first_count, first), (second_count, second) = heapq.heappop(heap), heapq.heappop(heap)
        parents[[first, second]], turns[[first, second]] = node, (1, -1)
        heapq.heappush(heap, (first_count + second_count, size + node))
    nodes, signs = [parents[:size]], [turns[:size]]
    while (continues := (signs[-1] != 0) & (turns[below := size + nodes[-1]] != 0)).any():
        nodes.append(parents[below] * continues)
        signs.append(turns[below] * continues)
    return HuffmanPaths(np.stack(nodes, 1), np.stack(signs, 1))


_LANES = 8
"""An example's scores are padded to a multiple of this, so that their exponentials are vectorized."""
_MAX_MARGIN = 80.0
"""The limit on a margin, whose exponential must fit in a float32."""

_as_one_function = xla_metadata_call(xla_cpu_small_call="true", inlineable="false")


class EmbeddingTables(NamedTuple):
    inputs: Float[Array, "words width"]
    """The word vectors."""
    outputs: Float[Array, "words width"]
    """A row for each word, or for each inner node of the tree."""

    @classmethod
    def initialize(cls, words: int, width: int, seed: int) -> "EmbeddingTables":
        inputs = (np.random.default_rng(seed).random((words, width), np.float32) - 0.5) / width
        return cls(jnp.asarray(inputs), jnp.zeros(inputs.shape))


class _Targets(NamedTuple):
    """A center word's output rows: itself and its negative samples, or its path in the Huffman tree."""

    rows: Int[Array, "*centers max_rows"]
    signs: Float[Array, "*centers padded"]
    """1 for a score that should be high, -1 for one that should be low, and 0 for one that is ignored."""
    size: Int[Array, "*centers"]


_Carry = tuple[EmbeddingTables, Float[Array, ""]]
"""The tables, and the sum of the losses so far."""


@functools.partial(jax.jit, static_argnames=("window", "is_cbow"), donate_argnums=0)
def sgd_step(
    tables: EmbeddingTables,
    batch: Mapping[str, Array],
    rate: float,
    paths: HuffmanPaths | None,
    *,
    window: int,
    is_cbow: bool,
) -> tuple[EmbeddingTables, Float[Array, " 2"]]:
    """Train on a batch, and return the updated tables with the sum and the number of the losses.

    CBOW has one loss per window, and skip-gram one per context word. As in the C code, skip-gram predicts the center
    word from each context word, which gives the same pairs over a whole text.
    """
    ids, segments, radii = (batch[name].ravel() for name in ("ids", "segments", "radii"))
    before, after = (jnp.minimum(radii, _count_context(segments, window, side)) for side in (-1, 1))
    centers, context_sizes = jnp.count_nonzero(segments), before + after
    all_targets = _make_targets(ids, batch["noise"], paths)

    def center_step(center: Array, carry: _Carry) -> _Carry:
        targets = _Targets(*(_get(array, center) for array in all_targets))
        first, size = center - _get(before, center), _get(context_sizes, center)

        def word(nth: Array) -> Array:
            return _get(ids, first + nth + (first + nth >= center))

        def pair_step(nth: Array, carry: _Carry) -> _Carry:
            (inputs, outputs), total = carry
            outputs, step, loss = _predict(outputs, _get(inputs, word(nth)), targets, rate)
            return EmbeddingTables(_add_row(inputs, word(nth), step), outputs), total + loss

        if not is_cbow:
            return fori_loop(0, size, pair_step, carry)
        (inputs, outputs), total = carry
        summed = fori_loop(0, size, lambda nth, summed: summed + _get(inputs, word(nth)), jnp.zeros(inputs.shape[1]))
        outputs, step, loss = _predict(outputs, summed / jnp.maximum(size, 1), targets, rate)
        # Each word gets the mean's whole gradient, as in the C code, whose learning rates assume that.
        inputs = fori_loop(0, size, lambda nth, inputs: _add_row(inputs, word(nth), step), inputs)
        return EmbeddingTables(inputs, outputs), total + loss * (size > 0)

    tables, total = _as_one_function(lambda tables: fori_loop(0, centers, center_step, (tables, 0.0)))(tables)
    return tables, jnp.stack([total, jnp.count_nonzero(context_sizes) if is_cbow else context_sizes.sum()])


def _count_context(segments: Int[Array, " centers"], window: int, side: int) -> Int[Array, " centers"]:
    """Count the words on one side of each center word, up to `window`, that are in the same segment."""
    padded = jnp.pad(segments, window, constant_values=-1)
    others = jnp.stack([padded[window + side * distance :][: len(segments)] for distance in range(1, window + 1)])
    return (others == segments).sum(0)


def _make_targets(ids: Int[Array, " centers"], noise: Array, paths: HuffmanPaths | None) -> _Targets:
    if paths is None:
        rows = jnp.concatenate([ids[:, None], noise.reshape(len(ids), -1)], axis=1)
        # Skip a negative sample that is the center word itself.
        signs = jnp.where(np.arange(rows.shape[1]) == 0, 1.0, jnp.where(rows == rows[:, :1], 0.0, -1.0))
        sizes = jnp.full(len(ids), rows.shape[1])
    else:
        rows, signs = jnp.asarray(paths.nodes)[ids], jnp.asarray(paths.signs)[ids].astype(float)
        sizes = jnp.count_nonzero(signs, axis=1)
    return _Targets(rows, jnp.pad(signs, ((0, 0), (0, -signs.shape[1] % _LANES))), sizes)


def _predict(
    outputs: Float[Array, "words width"], hidden: Float[Array, " width"], targets: _Targets, rate: float
) -> tuple[Float[Array, "words width"], Float[Array, " width"], Float[Array, ""]]:
    """Train on one example, and return the updated output table, the update for `hidden`, and the loss."""
    rows, signs, size = targets

    def row(nth: Array) -> Array:
        return _get(outputs, _get(rows, nth))

    scores = fori_loop(0, size, lambda nth, scores: _set(scores, nth, row(nth) @ hidden), jnp.zeros_like(signs))
    odds = jnp.exp(jnp.minimum(-signs * scores, _MAX_MARGIN))
    slopes = rate * signs * odds / (1 + odds)

    # The slopes pass through this loop so that the writes wait for its reads. Otherwise XLA copies the table.
    def gather(nth: Array, carried: tuple[Array, Array]) -> tuple[Array, Array]:
        return carried[0] + _get(slopes, nth) * row(nth), _set(carried[1], nth, _get(slopes, nth))

    step, used = fori_loop(0, size, gather, (jnp.zeros_like(hidden), jnp.zeros_like(slopes)))
    updated = fori_loop(0, size, lambda nth, table: _add_row(table, _get(rows, nth), _get(used, nth) * hidden), outputs)
    # Not softplus, whose log1p the CPU compiler does not vectorize.
    return updated, step, jnp.sum(jnp.abs(signs) * jnp.log(1 + odds))


def _get(values: Array, index: Array) -> Array:
    return jax.lax.dynamic_index_in_dim(values, index, keepdims=False, allow_negative_indices=False)


def _set(values: Array, index: Array, value: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(values, value, index, 0, allow_negative_indices=False)


def _add_row(table: Array, row: Array, step: Array) -> Array:
    return _set(table, row, _get(table, row) + step)
