"""Checks of the attention and grouped matmul backends against XLA, and of the 8-bit matmul."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from blankverse.configs.quantization import Quantization, native_quantization
from blankverse.kernels.attention.backend import AttentionSpec, Backend
from blankverse.kernels.attention.dispatch import Backends
from blankverse.kernels.attention.self_check import Reference
from blankverse.kernels.attention.triton_attention import TILING_NAMES, Triton
from blankverse.kernels.attention.xla import Xla
from blankverse.kernels.experts.dispatch import GroupedBackends, GroupedReference, GroupedSpec
from blankverse.kernels.experts.grouped_matmul import GroupedBackend
from blankverse.kernels.experts.xla import XlaGrouped
from blankverse.kernels.quantization import FP8_CALL, quantized_matmul
from blankverse.kernels.selection import KernelError
from blankverse.kernels.triton_call import is_interpreted
from blankverse.launch.doctor.checks import Checklist, NotApplicableError
from blankverse.parallel.mesh import get_compute_capability
from blankverse.parallel.xla_flags import compiler_options

# On normal values, rounding alone gives 5.9% and 1.1%.
_MAX_ROUNDING_ERRORS = {"fp8": 0.07, "int8": 0.015}
_REMEDY = (
    "Install the accelerator's extra in a new environment, and keep other CUDA libraries off LD_LIBRARY_PATH. Until "
    "then, model.attention=auto uses another fused kernel if one passes, and model.attention=xla needs none."
)


def check_attention(checklist: Checklist) -> set[str]:
    """Check every backend of this platform in bfloat16, and return the labels of those that did not pass."""
    device = jax.local_devices()[0]
    backends = [*Backends.for_device("auto", device).considered(), Xla()]
    if device.platform == "cpu" and is_interpreted():
        backends.append(Triton())
    specs, reference = _make_specs(length=128 if device.platform == "cpu" else 512), functools.cache(Reference)

    def check(backend: Backend) -> str:
        supported = [spec for spec in specs if backend.unsupported_reason(spec, device.platform) is None]
        if not supported:
            raise NotApplicableError(f"it {backend.unsupported_reason(specs[0], device.platform)}")
        if isinstance(backend, Triton) and backend.tiling != TILING_NAMES[0]:
            supported = supported[:1]  # Each further case would compile three or four more kernels.
        errors = []
        for spec in supported:
            try:
                errors.append(reference(spec).check(backend))
            except KernelError as error:
                raise KernelError(f"{error} ({spec})") from None
        return f"within {max(errors):.2%} of XLA in float32, forward and backward, in {len(errors)} case(s)"

    return {
        backend.label
        for backend in backends
        if not checklist.run(f"attention: {backend.label}", functools.partial(check, backend), _REMEDY)
    }


def check_grouped_matmul(checklist: Checklist) -> None:
    """Check this platform's backends in bfloat16, and in its 8-bit format if they have one."""
    device = jax.local_devices()[0]
    requested = "triton" if device.platform == "cpu" and is_interpreted() else "auto"
    formats = dict.fromkeys(("none", _native_quantization(device)))
    reference = functools.cache(
        lambda quantization: GroupedReference(GroupedSpec(4, 256, 384, "bfloat16", quantization))
    )

    def check(backend: GroupedBackend) -> str:
        if reason := backend.unsupported_reason("none", device.platform):
            raise NotApplicableError(f"it {reason}")
        errors = [
            reference(one).check(backend) for one in formats if not backend.unsupported_reason(one, device.platform)
        ]
        return f"within {max(errors):.2%} of XLA in float32, forward and backward, in {len(errors)} format(s)"

    remedy = "Install the accelerator's extra in a new environment. Until then, set model.grouped_matmul=xla."
    for backend in [*GroupedBackends.for_device(requested, device).considered(), XlaGrouped()]:
        checklist.run(f"grouped matmul: {backend.label}", functools.partial(check, backend), remedy)


def check_quantized_matmul() -> str:
    """Compare the device's 8-bit matmul and its gradients with exact ones, and look for its units in the program."""
    if (quantization := _native_quantization(device := jax.local_devices()[0])) == "none":
        raise NotApplicableError(f"{device.device_kind} has no units for train.quantization")
    rng = np.random.default_rng(0)
    x, kernel, d_y = (
        rng.normal(size=shape).astype(jnp.bfloat16) for shape in ((2, 256, 512), (512, 256), (2, 256, 256))
    )

    def run(x: Array, kernel: Array, d_y: Array) -> tuple[Array, ...]:
        y, vjp = jax.vjp(functools.partial(quantized_matmul, quantization, (None, None)), x, kernel)
        return y, *vjp(d_y)

    compiled = jax.jit(run).lower(x, kernel, d_y).compile(compiler_options(device.platform))
    if device.platform == "gpu" and (compiled.as_text() or "").count(f'custom_call_target="{FP8_CALL}"') != 3:
        raise KernelError("XLA widens some FP8 matmuls")
    actual = compiled(x, kernel, d_y)
    x, kernel, d_y = (one.astype(np.float64) for one in (x, kernel, d_y))
    exact = x @ kernel, d_y @ kernel.T, np.einsum("bti,bto->io", x, d_y)
    error = max(
        np.linalg.norm(np.asarray(one, np.float64) - right) / np.linalg.norm(right)
        for one, right in zip(actual, exact, strict=True)
    )
    if not error < _MAX_ROUNDING_ERRORS[quantization]:
        raise KernelError(f"an {quantization} matmul is off by {error:.1%}, which is more than its rounding explains")
    return f"{quantization} is within {error:.1%} of exact products, forward and backward"


def _native_quantization(device: jax.Device) -> Quantization:
    return native_quantization(device.device_kind, get_compute_capability(device))


def _make_specs(length: int) -> list[AttentionSpec]:
    causal = AttentionSpec("causal", None, length, length, 4, 2, 64, "bfloat16", scale=1 / 8)
    full = dataclasses.replace(causal, kind="full")
    return [
        causal,
        full,
        dataclasses.replace(causal, window=48, is_packed=False),
        dataclasses.replace(causal, kind="prefix"),
        dataclasses.replace(causal, head_size=128),
        dataclasses.replace(full, window=48),
        dataclasses.replace(full, queries=114),
        dataclasses.replace(full, has_bias=True),
        dataclasses.replace(causal, has_bias=True, dropout=0.1),
    ]
