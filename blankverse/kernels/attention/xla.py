"""Attention in plain array operations, which supports every spec on every platform.

It takes one key head at a time and recomputes that head's weights in the backward pass. So the scores of only
one head exist at once, not those of every head of every layer, and on a CPU they stay in the cache.
A long row's queries are split into blocks, and each block attends only to the keys that it can reach.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float

from blankverse.kernels.attention.backend import AttentionSpec, Bias, Keys, Queries
from blankverse.kernels.attention.masks import BLOCKED, Mask
from blankverse.kernels.attention.sharded import run_sharded
from blankverse.kernels.dropout import Dropout
from blankverse.kernels.elementwise import apply_soft_cap

_FEW_ROWS = 16
# Smaller blocks cost more in overhead than they skip, and each block is compiled separately.
_MIN_BLOCK, _MAX_BLOCKS = 512, 8


class Xla:
    name = label = "xla"

    def unsupported_reason(self, spec: AttentionSpec, platform: str) -> str | None:
        return None

    def workspace_bytes(self, spec: AttentionSpec, rows: int) -> int:
        # A Boolean mask, and one key head's float32 scores, probabilities and their gradient.
        return rows * spec.pairs * (1 + 3 * 4 * spec.heads // spec.kv_heads)

    def __call__(
        self,
        query: Queries,
        key: Keys,
        value: Keys,
        mask: Mask,
        bias: Bias | None,
        dropout: Dropout | None,
        scale: float,
        soft_cap: float | None = None,
    ) -> Queries:
        return run_sharded(functools.partial(_on_device, soft_cap), query * scale, key, value, mask, bias, dropout)


class _Head(NamedTuple):
    """One key head and its group of query heads. To loop over, each array gains a leading axis of key heads."""

    query: Float[Array, "batch group queries size"]
    key: Float[Array, "batch 1 keys size"]
    value: Float[Array, "batch 1 keys size"]
    bias: Float[Array, "1 group queries keys"] | None
    dropout: Dropout | None

    def scores(self, soft_cap: float | None) -> tuple[Float[Array, "batch group queries keys"], Array | None]:
        """Return the logits, and the derivative of their soft cap."""
        scores, slope = apply_soft_cap(_einsum("bgqd,bkd->bgqk", self.query, self.key[:, 0]), soft_cap)
        return scores if self.bias is None else scores + self.bias, slope

    def drop(self, weights: Array) -> Array:
        return weights if self.dropout is None else self.dropout(weights)


@dataclass(frozen=True)
class _Block:
    """A range of queries, and the range of keys that the mask can allow them."""

    queries: tuple[int, int]
    keys: tuple[int, int]

    def select(self, heads: _Head) -> _Head:
        queries, keys = slice(*self.queries), slice(*self.keys)
        bias = None if heads.bias is None else heads.bias[..., queries, keys]
        dropout = heads.dropout
        if dropout is not None:
            dropout = Dropout(dropout.rate, dropout.row_hashes[..., queries], dropout.column_hashes[..., keys])
        return _Head(heads.query[..., queries, :], heads.key[..., keys, :], heads.value[..., keys, :], bias, dropout)

    def allowed(self, mask: Mask) -> Bool[Array, "batch 1 queries keys"]:
        return mask.dense()[:, None, slice(*self.queries), slice(*self.keys)]


def _split_blocks(mask: Mask) -> list[_Block]:
    queries, keys = mask.query_segments.shape[1], mask.key_segments.shape[1]
    behind = queries if mask.window is None else mask.window
    ahead = 0 if mask.kind == "causal" else keys if mask.window is None else mask.window
    count = min(queries // _MIN_BLOCK, _MAX_BLOCKS)
    if count < 2 or queries != keys or min(behind, ahead) >= keys or mask.kind == "block" or mask.shard:
        return [_Block((0, queries), (0, keys))]
    edges = itertools.pairwise(queries * index // count for index in range(count + 1))
    return [_Block((first, end), (max(0, first - behind), min(keys, end + ahead))) for first, end in edges]


def _on_device(
    soft_cap: float | None,
    query: Queries,
    key: Keys,
    value: Keys,
    mask: Mask,
    bias: Bias | None,
    dropout: Dropout | None,
) -> Queries:
    def by_key_head(x: Float[Array, "batch heads ..."]) -> Float[Array, "kv_heads batch group ..."]:
        return x.reshape(len(x), key.shape[2], -1, *x.shape[2:]).swapaxes(0, 1)

    heads = _Head(
        query.swapaxes(1, 2), key.swapaxes(1, 2), value.swapaxes(1, 2), None if bias is None else bias[None], dropout
    )
    heads = jax.tree.map(by_key_head, heads)
    mixed = [_attend(block, soft_cap, block.select(heads), mask) for block in _split_blocks(mask)]
    return jnp.concatenate(mixed, axis=3).transpose(1, 3, 0, 2, 4).reshape(query.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(block: _Block, soft_cap: float | None, heads: _Head, mask: Mask) -> Array:
    return _forward(block, soft_cap, heads, mask)[0]


def _forward(
    block: _Block, soft_cap: float | None, heads: _Head, mask: Mask
) -> tuple[Array, tuple[_Head, Mask, Array, Array]]:
    allowed = block.allowed(mask)

    def attend(head: _Head) -> tuple[Array, Array]:
        scores = jnp.where(allowed, head.scores(soft_cap)[0], BLOCKED)
        top = scores.max(-1, keepdims=True)
        exps = jnp.exp(scores - top)
        mass = exps.sum(-1, keepdims=True)
        mixed = _einsum("bgqk,bkd->bgqd", head.drop(exps).astype(head.value.dtype), head.value[:, 0]) / mass
        return mixed.astype(head.value.dtype), top + jnp.log(mass)

    mixed, log_mass = jax.lax.map(attend, heads)
    # Named, so that model.remat=attention keeps what the backward pass needs and does not run this again.
    mixed, log_mass = checkpoint_name(mixed, "attention"), checkpoint_name(log_mass, "attention")
    return mixed, (heads, mask, mixed, log_mass)


def _backward(
    block: _Block, soft_cap: float | None, saved: tuple[_Head, Mask, Array, Array], d_mixed: Array
) -> tuple[_Head, None]:
    heads, mask, mixed, log_mass = saved
    allowed = block.allowed(mask)

    def differentiate(inputs: tuple[_Head, Array, Array, Array]) -> _Head:
        head, d_mixed, log_mass, delta = inputs
        dtype = head.value.dtype
        scores, slope = head.scores(soft_cap)
        weights = jnp.where(allowed, jnp.exp(scores - log_mass), 0)
        d_scores = weights * (head.drop(_einsum("bgqd,bkd->bgqk", d_mixed, head.value[:, 0])) - delta)
        d_products = (d_scores if slope is None else d_scores * slope).astype(dtype)
        gradients = (
            _einsum("bgqk,bkd->bgqd", d_products, head.key[:, 0]),
            _sum_over_queries(d_products, head.query),
            _sum_over_queries(head.drop(weights).astype(dtype), d_mixed),
        )
        d_query, d_key, d_value = (gradient.astype(dtype) for gradient in gradients)
        return _Head(d_query, d_key, d_value, None if head.bias is None else _sum_over_rows(d_scores), None)

    # Each query's weighted mean of its weights' gradients, which the softmax subtracts from all of them.
    delta = (d_mixed.astype(jnp.float32) * mixed).sum(-1, keepdims=True)
    return jax.lax.map(differentiate, (heads, d_mixed, log_mass, delta)), None


_attend.defvjp(_forward, _backward)


def _sum_over_rows(x: Float[Array, "batch group queries keys"]) -> Float[Array, "1 group queries keys"]:
    """Sum a few rows with plain additions, which fuse. A CPU's reduction over a leading axis is ten times slower."""
    return functools.reduce(jnp.add, jnp.split(x, len(x))) if len(x) <= _FEW_ROWS else x.sum(0, keepdims=True)


def _sum_over_queries(
    weights: Float[Array, "batch group queries keys"], x: Float[Array, "batch group queries size"]
) -> Float[Array, "batch 1 keys size"]:
    """Sum over queries, transposing the small operand and the result but never the square one."""
    batch, _, _, keys = weights.shape
    x = x.reshape(batch, -1, x.shape[-1]).swapaxes(1, 2)
    transposed = _einsum("bdn,bnk->bdk", _cpu_barrier(x), weights.reshape(batch, -1, keys))
    return _cpu_barrier(transposed).swapaxes(1, 2)[:, None]


def _cpu_barrier(x: Array) -> Array:
    """Stop the compiler from folding the transposes into the matmul, which is slow on a CPU."""
    kept: Array = jax.lax.platform_dependent(x, cpu=jax.lax.optimization_barrier, default=lambda x: x)
    return kept


def _einsum(equation: str, left: Array, right: Array) -> Array:
    return jnp.einsum(equation, left, right, preferred_element_type=jnp.float32)
