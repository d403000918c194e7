"""Cross-entropy over a large vocabulary, a chunk of positions at a time.

Rematerializing each chunk's logits in the backward pass would repeat the model's largest matmul. But the loss is a
sum, so its gradient is known up to one scalar, and each chunk adds its part while its logits are still in memory.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from blankverse.kernels.elementwise import apply_soft_cap
from blankverse.parallel.sharding import (
    all_gather_weight,
    mesh_axes,
    pad_length,
    reduce_scatter_grad,
    shard_map,
    token_axes,
    with_logical_constraint,
)

# Up to this many chunks, the table's gradient is accumulated in the compute dtype, which halves a large step's largest
# array. A ring all-reduce over as many devices rounds just as often.
_MAX_ROUNDINGS = 16
_ALIGNMENT = 16

Penalty = Callable[[Array], Array]
"""An extra loss, as a function of each position's log-normalizer."""


def chunk_size(count: int, max_size: int) -> int:
    """Return the size of the fewest equal chunks, of at most `max_size`, that cover `count`."""
    size = -(-count // -(-count // max_size))
    # cuBLAS needs aligned sizes, and XLA would otherwise pad the logits' gradient in a copy.
    return min(size + -size % _ALIGNMENT, max_size) if size > _ALIGNMENT**2 else size


@functools.partial(jax.custom_vjp, nondiff_argnums=(5, 6, 7, 8))
def chunked_cross_entropy(
    hidden: Array,
    table: Array,
    offsets: Array,
    targets: Array,
    weights: Array,
    chunk: int,
    z_loss: float,
    penalty: Penalty,
    soft_cap: float | None = None,
) -> tuple[Array, ...]:
    """Compute the cross-entropy of the logits `hidden @ table.T + offsets`, `chunk` positions at a time.

    Return the weighted sums of the loss, of its z-loss part and of correct predictions; each position's weighted
    loss; and the largest scored logit. Only the first has a gradient. A `soft_cap` applies before the offsets.
    """
    # If nothing reads the gradients, the compiler removes them.
    return _forward(hidden, table, offsets, targets, weights, chunk, z_loss, penalty, soft_cap)[0]


def _forward(
    hidden: Array,
    table: Array,
    offsets: Array,
    targets: Array,
    weights: Array,
    chunk: int,
    z_loss: float,
    penalty: Penalty,
    soft_cap: float | None = None,
) -> tuple[tuple[Array, ...], tuple[Array, Array, Array]]:
    vocab_axes = mesh_axes("vocab", len(table))
    (by_token, all_tokens), vocab, length = token_axes(len(hidden)), vocab_axes or None, hidden.shape[1]
    # Transpose a sharded table before gathering it. A TPU would otherwise copy the whole table and its gradient.
    order, axes = ((1, 0), ("embed", "vocab")) if mesh_axes("embed", table.shape[1]) else ((0, 1), ("vocab", "embed"))
    kernel = all_gather_weight(
        with_logical_constraint(table.astype(hidden.dtype).transpose(order), *axes), hidden.dtype, *axes
    )
    split, letters = [(vocab, None)[side] for side in order], "".join("vw"[side] for side in order)
    # Each device returns its own part of the table's gradient, on a new leading axis.
    scores, d_hidden, d_kernel, d_offsets = shard_map(
        functools.partial(
            _local_loss, letters, chunk=chunk, z_loss=z_loss, penalty=penalty, soft_cap=soft_cap, vocab_axes=vocab_axes
        ),
        in_specs=(by_token, PartitionSpec(*split), PartitionSpec(vocab), by_token, by_token),
        out_specs=(by_token, by_token, PartitionSpec(all_tokens, *split), PartitionSpec(all_tokens, vocab)),
    )(pad_length(hidden), kernel, offsets, pad_length(targets), pad_length(weights))
    gradients = d_hidden[:, :length], reduce_scatter_grad(d_kernel, *axes).transpose(order), d_offsets.sum(0)
    return (*scores[..., :3].sum(1).sum(0), scores[:, :length, 0], scores[..., 3].max()), gradients


def _backward(
    chunk: int,
    z_loss: float,
    penalty: Penalty,
    soft_cap: float | None,
    gradients: tuple[Array, Array, Array],
    cotangents: tuple[Array, ...],
) -> tuple[Array | None, ...]:
    # Without the barrier, XLA delays the table's reduction and keeps an unsharded gradient through the backward pass.
    gradients = jax.lax.optimization_barrier(gradients)
    return *((cotangents[0] * gradient).astype(gradient.dtype) for gradient in gradients), None, None


chunked_cross_entropy.defvjp(_forward, _backward)


def _local_loss(
    letters: str,
    hidden: Float[Array, "batch length width"],
    kernel: Array,
    offsets: Float[Array, " vocab"],
    targets: Int[Array, "batch length"],
    weights: Float[Array, "batch length"],
    *,
    chunk: int,
    z_loss: float,
    penalty: Penalty,
    soft_cap: float | None,
    vocab_axes: tuple[str, ...],
) -> tuple[Array, Array, Array, Array]:
    """Compute each position's scores and the loss's gradients, for one device's tokens and slice of the vocabulary.

    `letters` names the kernel's axes in their order: `v` for the vocabulary and `w` for the width.
    """
    count = targets.size
    size = chunk_size(count, chunk)
    first_id = jax.lax.axis_index(vocab_axes) * len(offsets) if vocab_axes else 0

    def split_chunks(x: Array) -> Array:
        x = x.reshape(count, *x.shape[2:])
        return jnp.pad(x, [(0, -count % size)] + [(0, 0)] * (x.ndim - 1)).reshape(-1, size, *x.shape[1:])

    def add_chunk(
        totals: tuple[Array, ...], inputs: tuple[Array, ...]
    ) -> tuple[tuple[Array, ...], tuple[Array, Array]]:
        x, target, weight = inputs
        products = jnp.einsum(f"nw,{letters}->nv", x, kernel, preferred_element_type=jnp.float32)
        products, cap_slope = apply_soft_cap(products, soft_cap)
        logits = products + offsets
        is_target = jnp.arange(len(offsets)) == target[:, None]
        statistics = jax.lax.platform_dependent(logits, cuda=_online_statistics, default=_two_pass_statistics)
        top = jax.lax.pmax(statistics[0], vocab_axes)
        own_sums = statistics[1] * jnp.exp(statistics[0] - top), jnp.where(is_target, logits, 0).sum(-1)
        mass, target_logit = jax.lax.psum(own_sums, vocab_axes)
        exps = jnp.exp(logits - top[:, None])
        log_z = top + jnp.log(mass)
        squared = z_loss * jnp.square(log_z)
        # At unscored positions the normalizer is unconstrained, and could make the penalty infinite.
        extra, extra_slope = jax.jvp(penalty, (jnp.where(weight > 0, log_z, 0),), (jnp.ones_like(log_z),))
        scores = jnp.stack([log_z - target_logit + squared + extra, squared, target_logit >= top], -1) * weight[:, None]
        scores = jnp.column_stack([scores, jnp.where(weight > 0, top, -jnp.inf)])

        slope = weight * (1 + 2 * z_loss * log_z + extra_slope) / mass
        d_logits = (exps * slope[:, None] - jnp.where(is_target, weight[:, None], 0)).astype(x.dtype)
        # Without the barrier, a GPU would read the float32 logits once more for the bias's gradient.
        d_logits = jax.lax.platform_dependent(d_logits, cuda=jax.lax.optimization_barrier, default=lambda x: x)
        d_products = d_logits if cap_slope is None else (d_logits * cap_slope).astype(x.dtype)
        d_x = jnp.einsum(f"nv,{letters}->nw", d_products, kernel, preferred_element_type=jnp.float32)
        d_kernel = jnp.einsum(f"nv,nw->{letters}", d_products, x, preferred_element_type=total_type)
        partials = (d_kernel, d_logits.sum(0, dtype=jnp.float32))
        return jax.tree.map(jnp.add, totals, partials), (scores, d_x)

    total_type = kernel.dtype if count <= _MAX_ROUNDINGS * size else jnp.float32
    zeros: tuple[Array, ...] = (jnp.zeros(kernel.shape, total_type), jnp.zeros(offsets.shape))
    (d_kernel, d_offsets), (scores, d_hidden) = jax.lax.scan(
        add_chunk, zeros, (split_chunks(hidden), split_chunks(targets - first_id), split_chunks(weights))
    )
    d_hidden = jax.lax.psum(d_hidden.reshape(-1, hidden.shape[-1])[:count], vocab_axes)
    scores = scores.reshape(-1, 4)[:count].reshape(*targets.shape, 4)
    return (
        scores,
        d_hidden.reshape(hidden.shape).astype(hidden.dtype),
        d_kernel.astype(kernel.dtype)[None],
        d_offsets[None],
    )


def _two_pass_statistics(logits: Float[Array, "positions vocab"]) -> tuple[Array, Array]:
    """Return each position's largest logit, and the sum of `exp(logit - largest)`."""
    top = logits.max(-1)
    return top, jnp.exp(logits - top[:, None]).sum(-1)


def _online_statistics(logits: Float[Array, "positions vocab"]) -> tuple[Array, Array]:
    """Compute `_two_pass_statistics` in one pass, by rescaling a partial sum whenever its maximum rises."""

    def merge(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        (left_top, left_sum), (right_top, right_sum) = left, right
        ratio = jnp.exp(-jnp.abs(left_top - right_top))
        total = jnp.where(left_top > right_top, left_sum + right_sum * ratio, right_sum + left_sum * ratio)
        return jnp.maximum(left_top, right_top), total

    # The identity is finite, since the difference of two infinities is NaN.
    identity = jnp.finfo(logits.dtype).min, jnp.zeros((), logits.dtype)
    return jax.lax.reduce((logits, jnp.ones_like(logits)), identity, merge, (1,))
