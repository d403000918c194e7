"""The interface of an attention backend, and the static facts that decide whether one can run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from blankverse.kernels.attention.masks import Mask, MaskKind
from blankverse.kernels.dropout import Dropout
from blankverse.parallel.sharding import mesh_axes, shard_map

Queries = Float[Array, "batch queries heads size"]
Keys = Float[Array, "batch keys kv_heads size"]
Bias = Float[Array, "heads queries keys"]


@dataclass(frozen=True)
class AttentionSpec:
    """One use of attention in a model. Layers with the same spec use the same kernel."""

    kind: MaskKind
    window: int | None
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_size: int
    dtype: str
    has_bias: bool = False
    dropout: float = 0.0
    is_packed: bool = True
    scale: float = 1.0
    soft_cap: float | None = None
    block_size: int | None = None

    def per_device(self, devices: int) -> "AttentionSpec":
        """Return the spec of one device in a tensor-parallel group. Heads that do not divide evenly are replicated."""
        if self.kv_heads % devices:
            return self
        return replace(self, heads=self.heads // devices, kv_heads=self.kv_heads // devices)

    def __str__(self) -> str:
        heads = f"{self.heads} heads" if self.heads == self.kv_heads else f"{self.heads}/{self.kv_heads} heads"
        parts = [f"{self.kind} {self.queries}x{self.keys}", f"{heads} of {self.head_size}"]
        if self.window is not None:
            parts.append(f"window {self.window}")
        if self.block_size is not None:
            parts.append(f"blocks of {self.block_size}")
        if self.soft_cap is not None:
            parts.append(f"soft cap {self.soft_cap:g}")
        if self.has_bias:
            parts.append("bias")
        if self.dropout:
            parts.append("dropout")
        if not self.is_packed:
            parts.append("unpacked")
        return ", ".join(parts)


class AttentionFunction(Protocol):
    """The function that an attention layer calls."""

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
        """Attend with the logits `scale * query . key + bias`. Query head i uses key head i // group size.

        With a `soft_cap` c, each scaled product s becomes c * tanh(s / c) before the bias is added.
        """


class Backend(AttentionFunction, Protocol):
    """An implementation of attention."""

    @property
    def name(self) -> str:
        """The value of `model.attention` that selects this backend."""

    @property
    def label(self) -> str:
        """The name and any tuning parameters, as they are logged and recorded."""

    def unsupported_reason(self, spec: AttentionSpec, platform: str) -> str | None:
        """Return the reason why this backend cannot run the spec, or None if it can."""

    def workspace_bytes(self, spec: AttentionSpec, rows: int) -> int:
        """Return the size of the [queries, keys] arrays that it builds for one device's rows and heads."""


def run_sharded(
    kernel: Callable[..., Queries],
    query: Queries,
    key: Keys,
    value: Keys,
    mask: Mask,
    bias: Bias | None,
    dropout: Dropout | None,
) -> Queries:
    """Give each device its own rows and heads, since the compiler cannot see inside a kernel to split it."""
    rows, heads = mesh_axes("batch", len(query)) or None, mesh_axes("heads", key.shape[2]) or None
    by_head = PartitionSpec(rows, None, heads)
    in_specs = (by_head, by_head, by_head, PartitionSpec(rows), PartitionSpec(heads), PartitionSpec(rows, heads))
    return shard_map(kernel, in_specs, by_head)(query, key, value, mask, bias, dropout)
