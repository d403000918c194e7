"""Choosing the backend that runs each use of attention in a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from blankverse.errors import UserError
from blankverse.kernels.attention.backend import AttentionSpec, Backend, Bias, Keys, Queries
from blankverse.kernels.attention.cudnn import Cudnn, CudnnPacked
from blankverse.kernels.attention.masks import Mask
from blankverse.kernels.attention.splash import Splash
from blankverse.kernels.attention.triton_attention import TILING_NAMES, Triton
from blankverse.kernels.attention.xla import Xla
from blankverse.kernels.dropout import Dropout
from blankverse.parallel.mesh import get_compute_capability
from blankverse.parallel.sharding import current_mesh_shape

_FUSED_KERNELS = {"tpu": ("splash",), "gpu": ("triton", "cudnn", "cudnn-packed")}


class BackendChoice(NamedTuple):
    backend: Backend
    reason: str


@dataclass(frozen=True)
class Backends:
    """The backends that a value of `model.attention` allows on one kind of device."""

    requested: str = "xla"
    platform: str = "cpu"
    compute_capability: int = 90
    interpret: bool = False
    """Emulate cuDNN and splash, on any platform."""
    excluded: frozenset[str] = frozenset()
    """The labels of backends to leave out."""

    @classmethod
    def for_device(cls, requested: str, device: jax.Device) -> Self:
        return cls(requested, device.platform, get_compute_capability(device) or cls.compute_capability)

    def considered(self) -> list[Backend]:
        """List the allowed backends in order of preference, whether or not they can run. `auto` excludes XLA."""
        names = _FUSED_KERNELS.get(self.platform, ()) if self.requested == "auto" else (self.requested,)
        every: list[Backend] = [
            *(Triton(tiling, self.compute_capability) for tiling in TILING_NAMES),
            Cudnn(self.compute_capability, self.interpret),
            CudnnPacked(self.compute_capability, self.interpret),
            Splash(self.interpret),
            Xla(),
        ]
        return [backend for backend in every if backend.name in names and backend.label not in self.excluded]

    def candidates(self, spec: AttentionSpec) -> list[Backend]:
        """List the backends that support the spec. It is an error if a backend requested by name does not."""
        found = [backend for backend in self.considered() if not backend.unsupported_reason(spec, self.platform)]
        if not found and self.requested != "auto":
            raise UserError(f"model.attention={self.unsupported(spec)}. Set model.attention=auto.")
        return found

    def unsupported(self, spec: AttentionSpec) -> str:
        """Explain why each allowed backend that is not a candidate cannot run the spec."""
        reasons = {backend.name: backend.unsupported_reason(spec, self.platform) for backend in self.considered()}
        return "; ".join(f"{name} {reason}" for name, reason in reasons.items() if reason)

    def default(self, spec: AttentionSpec) -> BackendChoice:
        """Return the most preferred backend that supports the spec, without measuring anything."""
        candidates, default = self.candidates(spec), f"the default on a {self.platform.upper()}"
        if not candidates:
            return BackendChoice(Xla(), self.unsupported(spec) or default)
        return BackendChoice(candidates[0], default if self.requested == "auto" else "asked for by name")


class Attention:
    """Runs each attention layer on the backend chosen for its spec, or else on the default one.

    After a trace, `choices` has every spec that the traced function uses.
    """

    def __init__(
        self, backends: Backends = Backends(), tuned: Mapping[AttentionSpec, BackendChoice] | None = None
    ) -> None:
        self.backends, self.tuned = backends, tuned or {}
        self.choices: dict[AttentionSpec, BackendChoice] = {}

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
        spec = make_spec(query, key, mask, bias, dropout, scale, soft_cap)
        self.choices[spec] = self.choose(spec)
        return self.choices[spec].backend(query, key, value, mask, bias, dropout, scale, soft_cap)

    def choose(self, spec: AttentionSpec) -> BackendChoice:
        return self.tuned.get(spec) or self.backends.default(spec.per_device(current_mesh_shape()))


def make_spec(
    query: Queries,
    key: Keys,
    mask: Mask,
    bias: Bias | None,
    dropout: Dropout | None,
    scale: float,
    soft_cap: float | None,
) -> AttentionSpec:
    return AttentionSpec(
        kind=mask.kind,
        window=mask.window,
        queries=query.shape[1],
        keys=key.shape[1],
        heads=query.shape[2],
        kv_heads=key.shape[2],
        head_size=query.shape[3],
        dtype=query.dtype.name,
        has_bias=bias is not None,
        dropout=0.0 if dropout is None else dropout.rate,
        is_packed=mask.is_packed,
        scale=scale,
        soft_cap=soft_cap,
        block_size=mask.block_size,
    )


class AttentionProbe:
    """A stand-in for attention that records each spec and its mask, in a trace that is never run.

    It saves the same arrays for the backward pass as a fused kernel does.
    """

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
        soft_cap: float | None = None,
    ) -> Queries:
        self.masks.setdefault(make_spec(query, key, mask, bias, dropout, scale, soft_cap), mask)
        return _placeholder(query, key, value)


@jax.custom_vjp
def _placeholder(query: Queries, key: Keys, value: Keys) -> Queries:
    return query + jnp.sum(key * value)


def _placeholder_forward(query: Queries, key: Keys, value: Keys) -> tuple[Queries, tuple[jax.Array, ...]]:
    output = checkpoint_name(query + jnp.sum(key * value), "attention")
    return output, (query, key, value, output)


_placeholder.defvjp(_placeholder_forward, lambda saved, d_output: (d_output * saved[0] * saved[3], saved[1], saved[2]))
