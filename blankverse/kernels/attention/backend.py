"""The interface of an attention backend, and the static facts that decide whether one can run."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from jaxtyping import Array, Float

from blankverse.kernels.attention.masks import Mask, MaskKind
from blankverse.kernels.dropout import Dropout
from blankverse.parallel.axes import MeshShape

Queries = Float[Array, "batch queries heads size"]
Keys = Float[Array, "batch keys kv_heads size"]
Bias = Float[Array, "heads queries keys"]


class AttentionSplit(NamedTuple):
    """How a mesh divides the attention of a row. `sharded.py` explains the choices."""

    head_axis: str
    """The logical axis of the heads."""
    head_shards: int
    query_shards: int


def split_attention(heads: int, mesh: MeshShape) -> AttentionSplit:
    if heads % mesh.shards("attention_heads") == 0:
        return AttentionSplit("attention_heads", mesh.shards("attention_heads"), 1)
    return AttentionSplit("heads", mesh.shards("heads", heads), mesh.shards("length"))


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
    query_shards: int = 1

    def per_device(self, mesh: MeshShape) -> "AttentionSpec":
        """Return the spec of one device's share. Its `queries` are still those of the whole row."""
        split = split_attention(self.heads, mesh)
        heads, kv_heads = (
            size // split.head_shards for size in (self.heads, math.lcm(self.kv_heads, split.head_shards))
        )
        return replace(self, heads=heads, kv_heads=kv_heads, query_shards=split.query_shards)

    @property
    def pairs(self) -> int:
        """The number of scores that one device has for each row and head."""
        return self.queries * self.keys // self.query_shards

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
        if self.query_shards > 1:
            parts.append(f"1/{self.query_shards} of the queries")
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
