"""The settings of one forward pass: its compute dtype, its attention kernels and its randomness."""

import dataclasses
import zlib
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Key, UInt32

from blankverse.configs.quantization import Quantization
from blankverse.kernels.attention.backend import AttentionFunction
from blankverse.kernels.attention.dispatch import Attention
from blankverse.kernels.dropout import Dropout, fold_in
from blankverse.kernels.experts.grouped_matmul import GroupedBackend
from blankverse.kernels.experts.xla import XlaGrouped
from blankverse.models.auxiliary import AuxiliaryCollector

_ODD_MULTIPLIER = np.uint32(0x9E3779B1)


def compute_dtype(setting: str, platform: str) -> jnp.dtype:
    """Resolve a `dtype` setting. `auto` is float32 on a CPU and bfloat16 on an accelerator."""
    if setting == "auto":
        setting = "float32" if platform == "cpu" else "bfloat16"
    return jnp.dtype(setting)


@dataclass(frozen=True)
class Context:
    """What every layer needs beside its inputs. The step builds one, and objectives pass it on to their modules.

    Attributes:
        dtype: The compute dtype.
        attention: Computes attention with the kernel that was chosen for each shape and mask.
        row_keys: A random key for each row of the batch.
        training: Whether dropout is on.
        z_loss: The weight of the squared log-normalizer in a softmax over the vocabulary.
        salt: A hash of the scopes that the pass is in, which makes each scope's random draws differ.
        is_packed: False promises that each row is one segment, so a kernel needs no segment mask.
        scopes: The names of those scopes, outermost first.
        collector: Receives the blocks' auxiliary losses and metrics. Without one they are discarded.
        grouped_matmul: The backend that multiplies tokens by their experts' matrices.
        quantization: The 8-bit format of the blocks' matmuls, if any.
    """

    dtype: DTypeLike = jnp.float32
    attention: AttentionFunction = field(default_factory=Attention)
    row_keys: UInt32[Array, "batch 2"] | None = None
    training: bool = False
    z_loss: float = 0.0
    salt: UInt32[Array, ""] | int = 0
    is_packed: bool = True
    scopes: tuple[str, ...] = ()
    collector: AuxiliaryCollector | None = None
    grouped_matmul: GroupedBackend = field(default_factory=XlaGrouped)
    quantization: Quantization = "none"

    def within(self, scope: str | Int[Array, ""] | np.integer) -> "Context":
        """Return the context of a named submodule or a numbered layer, whose random draws are its own."""
        code: Array | np.integer
        if isinstance(scope, str):
            code, scopes = np.uint32(zlib.crc32(scope.encode())), (*self.scopes, scope)
        else:
            code, scopes = scope.astype(jnp.uint32) + 1, self.scopes
        return dataclasses.replace(self, salt=jnp.multiply(self.salt ^ code, _ODD_MULTIPLIER), scopes=scopes)

    def keys(self, purpose: str) -> Key[Array, " batch"]:
        """Return a random key for each row. It is the same on any device and in any micro-batch.

        Args:
            purpose: Names the draw. Different names give independent keys.
        """
        keys = jax.random.wrap_key_data(self._row_keys(purpose), impl="threefry2x32")
        return jax.vmap(jax.random.fold_in, (0, None))(keys, self.within(purpose).salt)

    def dropout(self, x: Float[Array, "batch ..."], rate: float, site: str) -> Float[Array, "batch ..."]:
        """Apply dropout to an activation in training. Each `site` within a scope has a mask of its own."""
        if not (self.training and rate):
            return x
        rows = x.reshape(len(x), -1, x.shape[-1])
        return Dropout.from_seeds(rate, self.dropout_seeds(site), *rows.shape[1:])(rows).reshape(x.shape)

    def attention_dropout(self, rate: float, heads: int, queries: int, keys: int) -> Dropout | None:
        """Return the dropout mask of one layer's attention probabilities, if there is one."""
        if not (self.training and rate):
            return None
        seeds = fold_in(self.dropout_seeds("attention")[:, None], jnp.arange(heads, dtype=jnp.uint32)[:, None])
        return Dropout.from_seeds(rate, seeds, queries, keys)

    def dropout_seeds(self, site: str) -> UInt32[Array, "batch 2"]:
        return fold_in(self._row_keys(site), self.within(site).salt)

    def _row_keys(self, purpose: str) -> UInt32[Array, "batch 2"]:
        if self.row_keys is None:
            raise ValueError(f"{purpose} is random, so it needs a context with row keys")
        return self.row_keys
