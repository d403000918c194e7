"""From logits to a token. The numbers are traced, so another temperature compiles nothing."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key

from blankverse.inference.request import Request
from blankverse.models.logits import draw_token, keys_at

Scores = Float[Array, "vocab"]

_COLDEST = 1e-6


class TokenSampler(NamedTuple):
    temperature: float | None = None
    """None: greedy."""
    top_k: int | None = None
    top_p: float | None = None

    @classmethod
    def from_request(cls, request: Request, *, by_default: bool = False) -> "TokenSampler":
        truncates = request.top_k is not None or request.top_p is not None
        temperature = float(by_default or truncates) if request.temperature is None else request.temperature
        return cls(temperature, request.top_k, request.top_p) if temperature >= _COLDEST else cls()

    def log_chances(self, logits: Scores) -> Scores:
        """After the temperature, top-k and top-p, in that order. Tokens that tie for the last place are all kept."""
        if self.temperature is None:
            return jnp.where(jnp.arange(len(logits)) == logits.argmax(), 0.0, -jnp.inf)
        logits = jnp.where(logits > -1e29, (logits - logits.max()) / self.temperature, -jnp.inf)
        if self.top_k is not None:
            logits = _likeliest(logits, jnp.ones_like(logits), self.top_k)
        if self.top_p is not None:
            logits = _likeliest(logits, jax.nn.softmax(logits), self.top_p)
        return jax.nn.log_softmax(logits)

    def choose(self, logits: Scores, key: Key[Array, ""]) -> Int[Array, ""]:
        return logits.argmax() if self.temperature is None else draw_token(self.log_chances(logits), key)


def row_keys(seed: int | Array, places: Int[Array, " batch"]) -> Key[Array, " batch"]:
    """Each row's key for one draw. It does not depend on the other rows."""
    rows = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), np.arange(len(places)))
    return keys_at(rows, places[:, None])[:, 0]


def _likeliest(logits: Scores, sizes: Scores, needed: float) -> Scores:
    """The fewest whose sizes add up to `needed`. Finding the cut bit by bit is many times as fast as a sort."""
    ranks = jax.lax.bitcast_convert_type(jnp.exp(logits), jnp.int32)  # Positive floats sort as their bits do.

    def raise_cut(bit: Array, cut: Array) -> Array:
        higher = cut | 1 << 29 - bit
        return jnp.where(jnp.sum(sizes, where=ranks >= higher) >= needed, higher, cut)

    return jnp.where(ranks >= jax.lax.fori_loop(0, 30, raise_cut, jnp.int32(0)), logits, -jnp.inf)
