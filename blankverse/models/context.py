"""How one forward pass runs: its precision, its attention kernels and its randomness."""

import dataclasses
import zlib
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Key, UInt32

from blankverse.kernels.attention.dispatch import Attention, AttentionFunction
from blankverse.kernels.dropout import Dropout, fold_in

_ODD_MULTIPLIER = np.uint32(0x9E3779B1)


def compute_dtype(name: str, platform: str) -> jnp.dtype:
    """What a `dtype` setting means there."""
    return jnp.dtype(name if name != "auto" else "float32" if platform == "cpu" else "bfloat16")


@dataclass(frozen=True)
class Context:
    dtype: DTypeLike = jnp.float32
    attention: AttentionFunction = field(default_factory=Attention)
    row_keys: UInt32[Array, "batch 2"] | None = None
    training: bool = False
    """Turns dropout on."""
    z_loss: float = 0.0
    salt: UInt32[Array, ""] | int = 0
    """A hash of the scopes that the pass is in."""
    is_packed: bool = True
    """False promises one segment in each row, which spares a kernel its mask."""

    def within(self, scope: str | Int[Array, ""] | np.integer) -> "Context":
        """The context of a named part, or of a numbered layer, whose draws differ from every other's."""
        step = np.uint32(zlib.crc32(scope.encode())) if isinstance(scope, str) else scope.astype(jnp.uint32) + 1
        return dataclasses.replace(self, salt=jnp.multiply(self.salt ^ step, _ODD_MULTIPLIER))

    def keys(self, purpose: str) -> Key[Array, " batch"]:
        """A key for each row. A row draws the same on any device and in any micro-batch."""
        keys = jax.random.wrap_key_data(self._row_keys(purpose), impl="threefry2x32")
        return jax.vmap(jax.random.fold_in, (0, None))(keys, self.within(purpose).salt)

    def dropout(self, x: Float[Array, "batch ..."], rate: float, site: str) -> Float[Array, "batch ..."]:
        """Apply dropout to an activation in training. Each `site` within a scope has a mask of its own."""
        if not (self.training and rate):
            return x
        rows = x.reshape(len(x), -1, x.shape[-1])
        return Dropout.from_seeds(rate, self._seeds(site), *rows.shape[1:])(rows).reshape(x.shape)

    def attention_dropout(self, rate: float, heads: int, queries: int, keys: int) -> Dropout | None:
        """Return the dropout mask of one layer's attention probabilities, if there is one."""
        if not (self.training and rate):
            return None
        seeds = fold_in(self._seeds("attention")[:, None], jnp.arange(heads, dtype=jnp.uint32)[:, None])
        return Dropout.from_seeds(rate, seeds, queries, keys)

    def _seeds(self, site: str) -> UInt32[Array, "batch 2"]:
        return fold_in(self._row_keys(site), self.within(site).salt)

    def _row_keys(self, purpose: str) -> UInt32[Array, "batch 2"]:
        if self.row_keys is None:
            raise ValueError(f"{purpose} is random, so it needs a context with row keys")
        return self.row_keys
