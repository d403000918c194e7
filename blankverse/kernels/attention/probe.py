"""A stand-in for attention that records how a model uses it, in a trace that is never run."""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from blankverse.kernels.attention.backend import AttentionSpec, Bias, Keys, Queries
from blankverse.kernels.attention.dispatch import make_spec
from blankverse.kernels.attention.masks import Mask
from blankverse.kernels.dropout import Dropout


class AttentionProbe:
    """Keeps a mask for each spec. For the backward pass it holds on to the same arrays as a fused kernel."""

    def __init__(self) -> None:
        self.masks: dict[AttentionSpec, Mask] = {}

    def __call__(
        self,
        query: Queries,
        key: Keys,
        value: Keys,
        mask: Mask,
        bias: Bias | None,
        dropout: Dropout | None,
        scale: float,
    ) -> Queries:
        self.masks.setdefault(make_spec(query, key, mask, bias, dropout, scale), mask)
        return _placeholder(query, key, value)


@jax.custom_vjp
def _placeholder(query: Queries, key: Keys, value: Keys) -> Queries:
    return query + jnp.sum(key * value)


def _forward(query: Queries, key: Keys, value: Keys) -> tuple[Queries, tuple[jax.Array, ...]]:
    output = checkpoint_name(query + jnp.sum(key * value), "attention")
    return output, (query, key, value, output)


_placeholder.defvjp(_forward, lambda saved, d_output: (d_output * saved[0] * saved[3], saved[1], saved[2]))
