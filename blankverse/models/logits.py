"""Lazy logits, which are never materialized whole.

At length 8,192 and vocabulary 128,000, one row's logits take 4 GiB, more than all of its other activations
under remat. So a head returns the two factors, and they are multiplied a chunk of positions at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key

from blankverse.kernels.cross_entropy import Penalty, chunk_size, chunked_cross_entropy
from blankverse.kernels.elementwise import apply_soft_cap
from blankverse.parallel.sharding import current_mesh_shape, local_size, with_logical_constraint

_MASKED = -1e30
_SAMPLING_BLOCK = 128


class CrossEntropy(NamedTuple):
    """A cross-entropy summed over the scored positions. Only `loss` has a gradient."""

    loss: Float[Array, ""]
    """Cross-entropy in nats, plus `z_loss`."""
    z_loss: Float[Array, ""]
    correct: Float[Array, ""]
    by_position: Float[Array, "batch length"]
    """Each position's part of `loss`."""
    max_logit: Float[Array, ""]
    """The largest logit at a scored position, or minus infinity if none is scored."""

    @property
    def by_row(self) -> Float[Array, " batch"]:
        return self.by_position.sum(axis=1)


@dataclass(frozen=True)
class Logits:
    """Represents `hidden @ table.T + bias`. Rows of the table from `vocab_size` on are padding.

    With a `soft_cap` c, the product p becomes c * tanh(p / c) before the bias is added.
    """

    hidden: Float[Array, "batch length width"]
    table: Float[Array, "padded_vocab width"]
    bias: Float[Array, " padded_vocab"] | None
    vocab_size: int
    chunk: int
    soft_cap: float | None = None

    def dense(self) -> Float[Array, "batch length vocab"]:
        """Materialize the logits, in float32. This is for inference on a few rows."""
        return self._project(self.hidden)[..., : self.vocab_size]

    def cross_entropy(
        self,
        targets: Int[Array, "batch length"],
        weights: Float[Array, "batch length"] | Bool[Array, "batch length"],
        z_loss: float = 0.0,
        penalty: Penalty = jnp.zeros_like,
    ) -> CrossEntropy:
        """Compute the weighted sum of the positions' cross-entropies, a chunk at a time.

        Args:
            targets: The correct id at each position. Where the weight is 0, it may be any id.
            weights: Each position's weight, or a mask of the scored positions.
            z_loss: The weight of the squared log-normalizer. Pass `context.z_loss`.
            penalty: A further term, as a function of the log-normalizer.
        """
        arrays = (self.hidden, self.table, self._offsets(), targets, weights.astype(jnp.float32))
        loss, *statistics = chunked_cross_entropy(*arrays, self.chunk, z_loss, penalty, self.soft_cap)
        return CrossEntropy(loss, *jax.lax.stop_gradient(statistics))

    def shifted(self, by: Float[Array, "#padded_vocab"] | float) -> "Logits":
        return replace(self, bias=(jnp.zeros(len(self.table)) if self.bias is None else self.bias) + by)

    def only(self, is_allowed: Callable[[Int[Array, " padded_vocab"]], Bool[Array, " padded_vocab"]]) -> "Logits":
        """Exclude the other ids from the softmax."""
        return self.shifted(jnp.where(is_allowed(jnp.arange(len(self.table))), 0.0, _MASKED))

    def map(self, function: Callable[..., Any], *arrays: Array) -> Any:
        """Apply `function(logits, *values)` at each position, in chunks. The backward pass recomputes the logits."""
        (batch, length, _), shards = self.hidden.shape, current_mesh_shape().shards("length")

        def to_columns(x: Array) -> Array:
            """A column has one position from each shard of each row."""
            # Positions are repeated as padding, since `function` may not be finite on zeros.
            x = x[:, np.minimum(np.arange(length + -length % shards), length - 1)] if length % shards else x
            return jnp.moveaxis(x.reshape(batch, shards, -1, *x.shape[2:]), 2, 0)

        @jax.checkpoint
        def apply_to_column(inputs: tuple[Array, ...]) -> Any:
            column, *values = inputs
            logits = with_logical_constraint(self._project(column), "batch", "length", "vocab")
            return jax.vmap(jax.vmap(function))(logits, *values)

        size = chunk_size(-(-length // shards), max(1, self.chunk // local_size("batch", batch)))
        by_column = jax.lax.map(apply_to_column, tuple(map(to_columns, (self.hidden, *arrays))), batch_size=size)
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, 2).reshape(batch, -1, *x.shape[3:])[:, :length], by_column)

    def sample(self, keys: Key[Array, " batch"]) -> Int[Array, "batch length"]:
        """Draw one token from each position's softmax."""
        hidden, table, bias = jax.lax.stop_gradient((self.hidden, self.table, self.bias))
        fixed = replace(self, hidden=hidden, table=table, bias=bias)
        return fixed.map(draw_token, keys_at(keys, jnp.arange(hidden.shape[1])))

    def _project(self, hidden: Float[Array, "*rows width"]) -> Float[Array, "*rows padded_vocab"]:
        products = jnp.einsum(
            "...w,vw->...v", hidden, self.table.astype(hidden.dtype), preferred_element_type=jnp.float32
        )
        return apply_soft_cap(products, self.soft_cap)[0] + self._offsets()

    def _offsets(self) -> Float[Array, " padded_vocab"]:
        """Return the bias, with the vocabulary's padding excluded from the softmax."""
        is_token = jnp.arange(len(self.table)) < self.vocab_size
        return jnp.where(is_token, 0.0 if self.bias is None else self.bias, _MASKED).astype(jnp.float32)


def keys_at(keys: Key[Array, " batch"], places: Int[Array, "*#batch length"]) -> Key[Array, "batch length"]:
    """Derive a random key for each position from its row's key."""
    places = jnp.broadcast_to(places, (len(keys), places.shape[-1]))
    return jax.vmap(jax.vmap(jax.random.fold_in, (None, 0)))(keys, places)


def draw_token(logits: Float[Array, " vocab"], key: Key[Array, ""]) -> Int[Array, ""]:
    """Sample from a softmax in two stages: a block of the vocabulary, and then a token inside it.

    That needs a few hundred random numbers instead of one for each token. It also keeps the long tail's
    probability, since Gumbel noise in float32 never picks a choice whose probability is under about 1e-7.
    """
    blocks = jnp.pad(logits, (0, -len(logits) % _SAMPLING_BLOCK), constant_values=_MASKED).reshape(-1, _SAMPLING_BLOCK)
    first, second = jax.random.split(key)
    block = jax.random.categorical(first, jax.nn.logsumexp(blocks, axis=-1))
    return block * _SAMPLING_BLOCK + jax.random.categorical(second, blocks[block])
