"""Logits that are never built whole.

At length 8,192 and vocabulary 128,000, one row's logits take 4 GiB, more than all of its other activations
under remat. So a head returns the two factors, and they are multiplied a chunk of positions at a time.
Rematerialising the chunks in the backward pass would repeat the model's largest product. But the loss is a
sum, so its gradient is known up to one scalar, and each chunk adds its share while its logits are at hand.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int, Key

from blankverse.models.sharding import constrain, local_size, mesh_axes, on_each_device

_NEVER = -1e30
_SAMPLING_BLOCK = 128


class CrossEntropy(NamedTuple):
    """Sums over the scored positions. Only `loss` has a gradient."""

    loss: Float[Array, ""]
    """Cross-entropy in nats, plus `z_loss`."""
    z_loss: Float[Array, ""]
    correct: Float[Array, ""]
    by_row: Float[Array, " batch"]
    """Each row's part of `loss`."""


@dataclass(frozen=True)
class Logits:
    """Stands for `hidden @ table.T + bias`. Rows of the table from `vocab_size` on are padding."""

    hidden: Float[Array, "batch length width"]
    table: Float[Array, "padded_vocab width"]
    bias: Float[Array, " padded_vocab"] | None
    vocab_size: int
    chunk: int

    def dense(self) -> Float[Array, "batch length vocab"]:
        """All of them at once, for inference on a few rows."""
        table = self.table.astype(self.hidden.dtype)
        return _project(self.hidden, table, self._offsets())[..., : self.vocab_size]

    def cross_entropy(
        self,
        targets: Int[Array, "batch length"],
        weights: Float[Array, "batch length"] | Bool[Array, "batch length"],
        z_loss: float = 0.0,
    ) -> CrossEntropy:
        """The weighted sum of losses. A position of weight 0 may have any target."""
        arrays = (self.hidden, self.table, self._offsets(), targets, weights.astype(jnp.float32))
        loss, *tallies = _cross_entropy(*arrays, self.chunk, z_loss)
        return CrossEntropy(loss, *jax.lax.stop_gradient(tallies))

    def sample(self, keys: Key[Array, " batch"]) -> Int[Array, "batch length"]:
        """One draw from each position's softmax, with no gradient.

        It draws a block of the vocabulary and then a token inside it, which is exact and needs a
        few hundred random numbers for each position instead of one for each token.
        """
        hidden, table, offsets = jax.lax.stop_gradient((self.hidden, self.table, self._offsets()))
        table = table.astype(hidden.dtype)
        batch, length, _ = hidden.shape

        def draw(key: Array, logits: Float[Array, "blocks block"]) -> Array:
            first, second = jax.random.split(key)
            block = jax.random.categorical(first, jax.nn.logsumexp(logits, axis=-1))
            return block * _SAMPLING_BLOCK + jax.random.categorical(second, logits[block])

        def draw_column(inputs: tuple[Array, Float[Array, "batch width"]]) -> Int[Array, " batch"]:
            position, column = inputs
            logits = constrain(_project(column, table, offsets), "batch", "vocab")
            own_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, position)
            return jax.vmap(draw)(own_keys, logits.reshape(batch, -1, _SAMPLING_BLOCK))

        columns = _even_chunk(length, max(1, self.chunk // local_size("batch", batch)))
        return jax.lax.map(draw_column, (jnp.arange(length), hidden.swapaxes(0, 1)), batch_size=columns).T

    def _offsets(self) -> Float[Array, " padded_vocab"]:
        """The bias, with the padding ruled out of the softmax."""
        is_token = jnp.arange(len(self.table)) < self.vocab_size
        return jnp.where(is_token, 0.0 if self.bias is None else self.bias, _NEVER).astype(jnp.float32)


def _project(hidden: Array, table: Array, offsets: Array) -> Array:
    return jnp.einsum("...w,vw->...v", hidden, table, preferred_element_type=jnp.float32) + offsets


def _even_chunk(count: int, most: int) -> int:
    """The size of the fewest equal chunks that cover `count`."""
    return -(-count // -(-count // most))


@functools.partial(jax.custom_vjp, nondiff_argnums=(5, 6))
def _cross_entropy(
    hidden: Array, table: Array, offsets: Array, targets: Array, weights: Array, chunk: int, z_loss: float
) -> tuple[Array, ...]:
    # With nothing to read them, the compiler drops the gradients.
    return _forward(hidden, table, offsets, targets, weights, chunk, z_loss)[0]


def _forward(
    hidden: Array, table: Array, offsets: Array, targets: Array, weights: Array, chunk: int, z_loss: float
) -> tuple[tuple[Array, ...], tuple[Array, Array, Array]]:
    vocab_axes = mesh_axes("vocab", len(table))
    rows, vocab = mesh_axes("batch", len(hidden)) or None, vocab_axes or None
    by_row, by_vocab = PartitionSpec(rows), PartitionSpec(vocab)
    # Each device returns its own share of the table's gradient on a new leading axis. Adding them out here, once,
    # lets the compiler reduce it straight into its shards.
    sums, d_hidden, d_table, d_offsets = on_each_device(
        functools.partial(_local_loss, chunk=chunk, z_loss=z_loss, vocab_axes=vocab_axes),
        in_specs=(by_row, by_vocab, by_vocab, by_row, by_row),
        out_specs=(by_row, by_row, PartitionSpec(rows, vocab), PartitionSpec(rows, vocab)),
    )(hidden, table.astype(hidden.dtype), offsets, targets, weights)
    return (*sums.sum(0), sums[:, 0]), (d_hidden, constrain(d_table.sum(0), "vocab", "embed"), d_offsets.sum(0))


def _backward(
    chunk: int, z_loss: float, gradients: tuple[Array, Array, Array], cotangents: tuple[Array, ...]
) -> tuple[Array | None, ...]:
    return *((cotangents[0] * gradient).astype(gradient.dtype) for gradient in gradients), None, None


_cross_entropy.defvjp(_forward, _backward)


def _local_loss(
    hidden: Float[Array, "batch length width"],
    table: Float[Array, "vocab width"],
    offsets: Float[Array, " vocab"],
    targets: Int[Array, "batch length"],
    weights: Float[Array, "batch length"],
    *,
    chunk: int,
    z_loss: float,
    vocab_axes: tuple[str, ...],
) -> tuple[Array, Array, Array, Array]:
    """One device's rows against its slice of the vocabulary: each row's sums, and the loss's gradients."""
    count = targets.size
    size = _even_chunk(count, chunk)
    first_id = jax.lax.axis_index(vocab_axes) * len(table) if vocab_axes else 0

    def chunked(x: Array) -> Array:
        x = x.reshape(count, *x.shape[2:])
        return jnp.pad(x, [(0, -count % size)] + [(0, 0)] * (x.ndim - 1)).reshape(-1, size, *x.shape[1:])

    def add_chunk(
        totals: tuple[Array, ...], inputs: tuple[Array, ...]
    ) -> tuple[tuple[Array, ...], tuple[Array, Array]]:
        x, target, weight = inputs
        logits = _project(x, table, offsets)
        is_target = jnp.arange(len(table)) == target[:, None]
        top = jax.lax.pmax(logits.max(-1), vocab_axes)
        exps = jnp.exp(logits - top[:, None])
        mass, target_logit = jax.lax.psum((exps.sum(-1), jnp.where(is_target, logits, 0).sum(-1)), vocab_axes)
        log_z = top + jnp.log(mass)
        penalty = z_loss * jnp.square(log_z)
        scores = jnp.stack([log_z - target_logit + penalty, penalty, target_logit >= top], -1) * weight[:, None]

        slope = weight * (1 + 2 * z_loss * log_z) / mass
        d_logits = (exps * slope[:, None] - jnp.where(is_target, weight[:, None], 0)).astype(x.dtype)
        d_x = jnp.einsum("nv,vw->nw", d_logits, table, preferred_element_type=jnp.float32)
        d_table = jnp.einsum("nv,nw->vw", d_logits, x, preferred_element_type=jnp.float32)
        shares = (d_table, d_logits.sum(0, dtype=jnp.float32))
        return jax.tree.map(jnp.add, totals, shares), (scores, d_x)

    zeros: tuple[Array, ...] = (jnp.zeros(table.shape), jnp.zeros(offsets.shape))
    (d_table, d_offsets), (scores, d_hidden) = jax.lax.scan(
        add_chunk, zeros, (chunked(hidden), chunked(targets - first_id), chunked(weights))
    )
    d_hidden = jax.lax.psum(d_hidden.reshape(-1, hidden.shape[-1])[:count], vocab_axes)
    sums = scores.reshape(-1, 3)[:count].reshape(*targets.shape, 3).sum(1)
    return sums, d_hidden.reshape(hidden.shape).astype(hidden.dtype), d_table[None], d_offsets[None]
