"""Attention in plain array operations. It runs anything anywhere, in memory that grows as length squared."""

import jax
import jax.numpy as jnp

from blankverse.models.attention.backend import Bias, Case, Dropout, Keys, Queries
from blankverse.models.attention.masks import Mask

# Finite, so that a padding query with no keys gives a harmless mean and not NaN.
_BLOCKED = -1e30


class Xla:
    name = "xla"

    def obstacle(self, case: Case, platform: str) -> str | None:
        return None

    def __call__(
        self, query: Queries, key: Keys, value: Keys, mask: Mask, bias: Bias | None, dropout: Dropout | None
    ) -> Queries:
        batch, queries, heads, size = query.shape
        _, keys, kv_heads, _ = key.shape
        grouped = query.reshape(batch, queries, kv_heads, heads // kv_heads, size)
        scores = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, key, preferred_element_type=jnp.float32)
        if bias is not None:
            scores += bias.reshape(kv_heads, -1, queries, keys)
        weights = jax.nn.softmax(jnp.where(mask.dense()[:, None, None], scores, _BLOCKED)).astype(value.dtype)
        if dropout is not None:
            weights = dropout(weights)
        return jnp.einsum("bhgqk,bkhd->bqhgd", weights, value).reshape(query.shape)
