"""A mask is a description. Each back end turns it into whatever its kernel takes."""

from dataclasses import dataclass, field
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

BLOCKED = -1e30
"""A score that a softmax ignores. It is finite, so that a query with no keys gives a harmless mean and not NaN."""

MaskKind = Literal["full", "causal", "prefix"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mask:
    """A query sees the keys of its own segment that `kind` and `window` allow.

    Padding is segment 0, so no token sees it. What padding itself sees is of no account.
    """

    kind: MaskKind = field(metadata={"static": True})
    query_segments: Int[Array, "batch queries"]
    key_segments: Int[Array, "batch keys"]
    window: int | None = field(default=None, metadata={"static": True})
    """The greatest distance between a query and a key that it sees."""
    in_prefix: Bool[Array, "batch keys"] | None = None
    """A `prefix` mask is causal, except that every query of a segment sees these, its first keys."""
    is_packed: bool = field(default=True, metadata={"static": True})
    """False if each row is known to be one segment and then padding."""

    @property
    def needs_segments(self) -> bool:
        return self.is_packed or self.kind != "causal"

    def dense(self) -> Bool[Array, "batch queries keys"]:
        allowed = self.query_segments[:, :, None] == self.key_segments[:, None, :]
        behind = jnp.arange(allowed.shape[1])[:, None] - jnp.arange(allowed.shape[2])
        if self.kind == "causal":
            allowed &= behind >= 0
        if self.kind == "prefix":
            assert self.in_prefix is not None
            allowed &= (behind >= 0) | self.in_prefix[:, None, :]
        if self.window is not None:
            allowed &= jnp.abs(behind) <= self.window
        return allowed
