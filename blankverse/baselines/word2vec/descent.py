"""Word2vec's gradient descent, one example at a time, which reads and writes only the rows that a word touches.

Summing a batch's updates would hit a common word's row hundreds of times with stale values, and averaging them would
barely move a rare one. So a step is the C code's loops. XLA's CPU runtime takes longer to start an operation than a
row's arithmetic does, so they are compiled into one function, which can hold slices but no scatter.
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


class Paths(NamedTuple):
    """For each word, the inner nodes above it and the turn that each takes towards it."""

    nodes: Int[np.ndarray, "words depth"]
    signs: Int[np.ndarray, "words depth"]
    """1 or -1, and 0 past the path's end."""


def huffman_paths(counts: Int[np.ndarray, " words"]) -> Paths:
    """A word that never occurs has no path. Inner nodes are numbered from 0, so one row for each word holds them."""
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
    while (goes_on := (signs[-1] != 0) & (turns[below := size + nodes[-1]] != 0)).any():
        nodes.append(parents[below] * goes_on)
        signs.append(turns[below] * goes_on)
    return Paths(np.stack(nodes, 1), np.stack(signs, 1))


_LANES = 8
"""An example's scores are padded to a multiple of this, so that their exponentials are taken together."""
_WORST_MARGIN = 80.0
"""Its exponential is still a float32."""

_as_one_function = xla_metadata_call(xla_cpu_small_call="true", inlineable="false")


class Tables(NamedTuple):
    inputs: Float[Array, "words width"]
    """The word vectors."""
    outputs: Float[Array, "words width"]
    """A row for each word, or for each inner node of the tree."""

    @classmethod
    def initial(cls, words: int, width: int, seed: int) -> "Tables":
        inputs = (np.random.default_rng(seed).random((words, width), np.float32) - 0.5) / width
        return cls(jnp.asarray(inputs), jnp.zeros(inputs.shape))


class _Targets(NamedTuple):
    """The output rows that stand for a centre: itself and its noise words, or its path down the tree."""

    rows: Int[Array, "*centres most"]
    signs: Float[Array, "*centres padded"]
    """1 for a score that should be high, -1 for one that should be low, and 0 for one that is left out."""
    size: Int[Array, "*centres"]


_Progress = tuple[Tables, Float[Array, ""]]
"""With the sum of the losses so far."""


@functools.partial(jax.jit, static_argnames=("window", "averages"), donate_argnums=0)
def descend(
    tables: Tables, batch: Mapping[str, Array], rate: float, paths: Paths | None, *, window: int, averages: bool
) -> tuple[Tables, Float[Array, " 2"]]:
    """With the sum of the losses and their number. CBOW `averages` a window. Skip-gram has a loss for each word in it.

    As in the C code, skip-gram predicts the centre from each neighbour, which over a text makes the same pairs.
    """
    ids, segments, radii = (batch[name].ravel() for name in ("ids", "segments", "radii"))
    before, after = (jnp.minimum(radii, _room(segments, window, side)) for side in (-1, 1))
    centres, near = jnp.count_nonzero(segments), before + after
    all_targets = _targets(ids, batch["noise"], paths)

    def of_centre(centre: Array, progress: _Progress) -> _Progress:
        targets = _Targets(*(_at(one, centre) for one in all_targets))
        first, size = centre - _at(before, centre), _at(near, centre)

        def word(nth: Array) -> Array:
            return _at(ids, first + nth + (first + nth >= centre))

        def of_pair(nth: Array, progress: _Progress) -> _Progress:
            (inputs, outputs), total = progress
            outputs, step, loss = _predict(outputs, _at(inputs, word(nth)), targets, rate)
            return Tables(_added(inputs, word(nth), step), outputs), total + loss

        if not averages:
            return fori_loop(0, size, of_pair, progress)
        (inputs, outputs), total = progress
        summed = fori_loop(0, size, lambda nth, summed: summed + _at(inputs, word(nth)), jnp.zeros(inputs.shape[1]))
        outputs, step, loss = _predict(outputs, summed / jnp.maximum(size, 1), targets, rate)
        # Each word gets the whole of its mean's gradient, as in the C code, whose rates suit that.
        inputs = fori_loop(0, size, lambda nth, inputs: _added(inputs, word(nth), step), inputs)
        return Tables(inputs, outputs), total + loss * (size > 0)

    tables, total = _as_one_function(lambda tables: fori_loop(0, centres, of_centre, (tables, 0.0)))(tables)
    return tables, jnp.stack([total, jnp.count_nonzero(near) if averages else near.sum()])


def _room(segments: Int[Array, " centres"], window: int, side: int) -> Int[Array, " centres"]:
    """How many words on one side, up to `window`, are of the centre's segment."""
    padded = jnp.pad(segments, window, constant_values=-1)
    others = jnp.stack([padded[window + side * away :][: len(segments)] for away in range(1, window + 1)])
    return (others == segments).sum(0)


def _targets(ids: Int[Array, " centres"], noise: Array, paths: Paths | None) -> _Targets:
    if paths is None:
        rows = jnp.concatenate([ids[:, None], noise.reshape(len(ids), -1)], axis=1)
        # A noise word that is the centre itself is skipped.
        signs = jnp.where(np.arange(rows.shape[1]) == 0, 1.0, jnp.where(rows == rows[:, :1], 0.0, -1.0))
        sizes = jnp.full(len(ids), rows.shape[1])
    else:
        rows, signs = jnp.asarray(paths.nodes)[ids], jnp.asarray(paths.signs)[ids].astype(float)
        sizes = jnp.count_nonzero(signs, axis=1)
    return _Targets(rows, jnp.pad(signs, ((0, 0), (0, -signs.shape[1] % _LANES))), sizes)


def _predict(
    outputs: Float[Array, "words width"], hidden: Float[Array, " width"], targets: _Targets, rate: float
) -> tuple[Float[Array, "words width"], Float[Array, " width"], Float[Array, ""]]:
    """One example: the updated table, the step that `hidden` should take, and the loss."""
    rows, signs, size = targets

    def row(nth: Array) -> Array:
        return _at(outputs, _at(rows, nth))

    scores = fori_loop(0, size, lambda nth, scores: _put(scores, nth, row(nth) @ hidden), jnp.zeros_like(signs))
    odds = jnp.exp(jnp.minimum(-signs * scores, _WORST_MARGIN))
    slopes = rate * signs * odds / (1 + odds)

    # The slopes pass through this loop so that the writes wait for its reads. Otherwise XLA copies the table.
    def gather(nth: Array, carried: tuple[Array, Array]) -> tuple[Array, Array]:
        return carried[0] + _at(slopes, nth) * row(nth), _put(carried[1], nth, _at(slopes, nth))

    step, used = fori_loop(0, size, gather, (jnp.zeros_like(hidden), jnp.zeros_like(slopes)))
    updated = fori_loop(0, size, lambda nth, table: _added(table, _at(rows, nth), _at(used, nth) * hidden), outputs)
    # Not softplus, whose log1p the CPU compiler does not vectorise.
    return updated, step, jnp.sum(jnp.abs(signs) * jnp.log(1 + odds))


def _at(values: Array, index: Array) -> Array:
    return jax.lax.dynamic_index_in_dim(values, index, keepdims=False, allow_negative_indices=False)


def _put(values: Array, index: Array, value: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(values, value, index, 0, allow_negative_indices=False)


def _added(table: Array, row: Array, step: Array) -> Array:
    return _put(table, row, _at(table, row) + step)
