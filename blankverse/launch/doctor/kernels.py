"""Checks of the attention backends against XLA."""

import dataclasses
import functools

import jax

from blankverse.kernels.attention.backend import AttentionSpec, Backend
from blankverse.kernels.attention.dispatch import Backends
from blankverse.kernels.attention.self_check import KernelError, Reference
from blankverse.kernels.attention.triton_attention import TILING_NAMES, Triton
from blankverse.kernels.attention.xla import Xla
from blankverse.kernels.triton_call import is_interpreted
from blankverse.launch.doctor.checks import Checklist, NotApplicableError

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
