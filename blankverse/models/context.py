"""How one forward pass runs: its precision, its attention kernels and its randomness."""

import dataclasses
import zlib
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Key, UInt32

from blankverse.models.attention.dispatch import Attention
from blankverse.models.dropout import Dropout


@dataclass(frozen=True)
class Context:
    dtype: DTypeLike = jnp.float32
    attention: Attention = field(default_factory=Attention)
    row_keys: UInt32[Array, "batch 2"] | None = None
    training: bool = False
    """Turns dropout on."""
    z_loss: float = 0.0
    path: tuple[int | Array, ...] = ()

    def within(self, scope: str | Array) -> "Context":
        """The context of a named part, or of a numbered layer, whose draws differ from every other's."""
        step = zlib.crc32(scope.encode()) if isinstance(scope, str) else scope
        return dataclasses.replace(self, path=(*self.path, step))

    def keys(self, purpose: str) -> Key[Array, " batch"]:
        """A key for each row. A row draws the same on any device and in any micro-batch."""
        if self.row_keys is None:
            raise ValueError(f"{purpose} is random, so it needs a context with row keys")
        keys = jax.random.wrap_key_data(self.row_keys, impl="threefry2x32")
        for step in self.within(purpose).path:
            keys = jax.vmap(jax.random.fold_in, (0, None))(keys, jnp.asarray(step, jnp.uint32))
        return keys

    def dropout(self, x: Float[Array, "batch ..."], rate: float, site: str) -> Float[Array, "batch ..."]:
        return Dropout(rate, self.keys(site))(x) if self.training and rate else x
