"""Choosing the backend of the grouped matmul: each candidate is checked against XLA's, and then timed."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from blankverse.configs.quantization import Quantization
from blankverse.errors import UserError
from blankverse.kernels.experts.grouped_matmul import GroupedBackend, Groups, grouped_matmul
from blankverse.kernels.experts.megablox import Megablox
from blankverse.kernels.experts.triton_matmul import TILING_NAMES, TritonGrouped
from blankverse.kernels.experts.xla import XlaGrouped
from blankverse.kernels.selection import Agreement, KernelUse, check_results, select_kernel, time_calls
from blankverse.parallel.mesh import get_compute_capability
from blankverse.parallel.xla_flags import compiler_options

_FUSED_KERNELS = {"tpu": "megablox", "gpu": "triton"}
_TILE = 128
# In tiles: a large group, an empty one and two small ones. Two more tiles are unused.
_CHECKED_SIZES, _CHECKED_TILES = (4, 0, 1, 1), 8


@dataclass(frozen=True)
class GroupedSpec:
    """One device's experts in a layer."""

    experts: int
    width: int
    inner: int
    dtype: str
    quantization: Quantization = "none"

    def __str__(self) -> str:
        dtype = self.dtype if self.quantization == "none" else self.quantization
        return f"{self.experts} of {self.width}x{self.inner}, {dtype}"


@dataclass(frozen=True)
class GroupedBackends:
    """The backends that a value of `model.grouped_matmul` allows on one kind of device."""

    requested: str = "auto"
    platform: str = "cpu"
    compute_capability: int = 90
    quantization: Quantization = "none"

    @classmethod
    def for_device(cls, requested: str, device: jax.Device, quantization: Quantization = "none") -> Self:
        return cls(requested, device.platform, get_compute_capability(device) or cls.compute_capability, quantization)

    def considered(self) -> list[GroupedBackend]:
        """List the allowed backends in order of preference, whether or not they can run. `auto` excludes XLA."""
        name = _FUSED_KERNELS.get(self.platform) if self.requested == "auto" else self.requested
        every: list[GroupedBackend] = [
            *(TritonGrouped(tiling, self.compute_capability) for tiling in TILING_NAMES),
            Megablox(),
            XlaGrouped(),
        ]
        return [backend for backend in every if backend.name == name]

    def obstacle(self) -> str | None:
        """Explain why the allowed backend cannot run. It is an error if that one was requested by name."""
        for backend in self.considered()[:1]:
            if reason := backend.unsupported_reason(self.quantization, self.platform):
                if self.requested != "auto":
                    raise UserError(f"model.grouped_matmul={backend.name} {reason}. Set model.grouped_matmul=auto.")
                return f"{backend.name} {reason}"
        return None

    def default(self) -> GroupedBackend:
        """Return the most preferred backend that can run, without measuring anything."""
        return XlaGrouped() if self.obstacle() else next(iter(self.considered()), XlaGrouped())

    def choose(
        self,
        specs: Sequence[GroupedSpec],
        copies: int | None = None,
        known: tuple[str, str] | None = None,
        agree: Agreement = lambda trial: trial,
    ) -> tuple[GroupedBackend, str]:
        """Run `select_kernel` on a model's specs. It is timed on so many `copies` of tokens, if that is given."""
        if self.default().name == "xla":
            default = f"the default on a {self.platform.upper()}" if self.requested == "auto" else "asked for by name"
            return XlaGrouped(), self.obstacle() or default
        references = [GroupedReference(spec) for spec in specs]
        use = KernelUse[GroupedBackend](
            f"Experts ({'; '.join(map(str, specs))})",
            "model.grouped_matmul",
            lambda backend: max(reference.check(backend) for reference in references),
            None if copies is None else lambda backend: sum(time_backend(backend, spec, copies) for spec in specs),
        )
        return select_kernel(self.considered(), use, known, agree)


class GroupedReference:
    """XLA's results for a few uneven groups. They are in float32, or quantized as the spec's are."""

    def __init__(self, spec: GroupedSpec) -> None:
        self._spec = dataclasses.replace(spec, experts=len(_CHECKED_SIZES))
        self._sample = _draw_sample(self._spec, np.array(_CHECKED_SIZES), _CHECKED_TILES)
        groups, *arrays = self._sample
        exact = [x.astype(jnp.float32) for x in arrays]
        self._expected = _to_host(_forward_and_backward(XlaGrouped(), spec.quantization)(groups, *exact))

    def check(self, backend: GroupedBackend) -> float:
        """Return the backend's largest relative error in an output or a gradient, or raise `KernelError`."""
        run = _forward_and_backward(backend, self._spec.quantization)
        return check_results(lambda: _to_host(run(*self._sample)), self._expected)


def time_backend(backend: GroupedBackend, spec: GroupedSpec, copies: int) -> float:
    """Return the seconds that a forward and a backward pass take, with an even load."""
    tiles = -(-copies // (spec.experts * _TILE))
    sample = _draw_sample(spec, np.full(spec.experts, tiles), spec.experts * tiles)
    return time_calls(functools.partial(_forward_and_backward(backend, spec.quantization), *sample))


def _draw_sample(spec: GroupedSpec, sizes: np.ndarray, tiles: int) -> tuple[Groups, Array, Array, Array, Array]:
    rows, up = (tiles * _TILE, spec.width), (spec.experts, spec.width, spec.inner)
    shapes, stds = (rows, up, (up[0], up[2], up[1]), rows), (1, spec.width**-0.5, spec.inner**-0.5, 1)

    @jax.jit
    def draw() -> list[Array]:
        keys = jax.random.split(jax.random.key(0), len(shapes))
        return [
            (std * jax.random.normal(key, shape)).astype(spec.dtype)
            for key, shape, std in zip(keys, shapes, stds, strict=True)
        ]

    x, up_kernels, down_kernels, d_output = draw()
    return Groups(jnp.asarray(_TILE * sizes, jnp.int32), _TILE), x, up_kernels, down_kernels, d_output


def _forward_and_backward(backend: GroupedBackend, quantization: Quantization) -> Callable[..., dict[str, Array]]:
    """Each projection has inputs of its own, since 8-bit rounding would amplify any difference that is passed on."""

    def run(groups: Groups, x: Array, up: Array, down: Array, d_output: Array) -> dict[str, Array]:
        inner, results = jnp.resize(x.T, (up.shape[2], len(x))).T, dict[str, Array]()
        for name, rows, kernels, d_rows in (("up", x, up, inner), ("down", inner, down, d_output)):
            y, vjp = jax.vjp(functools.partial(grouped_matmul, backend, quantization, groups=groups), rows, kernels)
            parts = ("output", "input gradient", "kernel gradient")
            results |= {f"{name} projection's {part}": one for part, one in zip(parts, (y, *vjp(d_rows)), strict=True)}
        return results

    return jax.jit(run, compiler_options=compiler_options(jax.default_backend()))


def _to_host(results: dict[str, Array]) -> dict[str, np.ndarray]:
    return {name: np.asarray(value).astype(np.float32) for name, value in results.items()}
