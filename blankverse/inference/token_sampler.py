"""Sampling a token from logits, with a temperature, top-k and top-p."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key

from blankverse.inference.request import Request
from blankverse.models.logits import draw_token, keys_at

Scores = Float[Array, "vocab"]

_MIN_TEMPERATURE = 1e-6


class TokenSampler(NamedTuple):
    """The sampling parameters. They are traced, so changing their values causes no recompilation."""

    temperature: float | None = None
    """None means greedy decoding."""
    top_k: int | None = None
    top_p: float | None = None

    @classmethod
    def from_request(cls, request: Request, *, by_default: bool = False) -> "TokenSampler":
        """Read a request. If it sets no option, sample at temperature 1 if `by_default`, and otherwise be greedy."""
        truncates = request.top_k is not None or request.top_p is not None
        temperature = float(by_default or truncates) if request.temperature is None else request.temperature
        return cls(temperature, request.top_k, request.top_p) if temperature >= _MIN_TEMPERATURE else cls()

    def log_probs(self, logits: Scores) -> Scores:
        """Apply the temperature, top-k and top-p, in that order. Tokens that tie at the cutoff are all kept."""
        if self.temperature is None:
            return jnp.where(jnp.arange(len(logits)) == logits.argmax(), 0.0, -jnp.inf)
        logits = jnp.where(logits > -1e29, (logits - logits.max()) / self.temperature, -jnp.inf)
        if self.top_k is not None:
            logits = _keep_top(logits, jnp.ones_like(logits), self.top_k)
        if self.top_p is not None:
            logits = _keep_top(logits, jax.nn.softmax(logits), self.top_p)
        return jax.nn.log_softmax(logits)

    def choose(self, logits: Scores, key: Key[Array, ""]) -> Int[Array, ""]:
        return logits.argmax() if self.temperature is None else draw_token(self.log_probs(logits), key)


def row_keys(seed: int | Array, counters: Int[Array, " batch"]) -> Key[Array, " batch"]:
    """Derive each row's random key from its counter. A row's key does not depend on the other rows."""
    rows = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), np.arange(len(counters)))
    return keys_at(rows, counters[:, None])[:, 0]


def _keep_top(logits: Scores, sizes: Scores, needed: float) -> Scores:
    """Keep the fewest top tokens whose `sizes` sum to `needed`. Finding the cutoff bit by bit is faster than a sort."""
    ranks = jax.lax.bitcast_convert_type(jnp.exp(logits), jnp.int32)  # Positive floats sort as their bits do.

    def raise_cut(bit: Array, cut: Array) -> Array:
        higher = cut | 1 << 29 - bit
        return jnp.where(jnp.sum(sizes, where=ranks >= higher) >= needed, higher, cut)

    return jnp.where(ranks >= jax.lax.fori_loop(0, 30, raise_cut, jnp.int32(0)), logits, -jnp.inf)
