"""Calling a Triton kernel from JAX: through jax-triton on a GPU, or in Triton's interpreter on a CPU."""

import importlib.util
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

_INTERPRETER_LOCK = threading.Lock()  # The interpreter keeps the running program's id in a global.
# Triton writes the newest PTX that its own assembler reads, but XLA's assembler gets the kernel, and may be older.
_PTX_OF_CUDA_12_8 = 87
_PTX_VERSIONS = {103: 88, 110: 90, 121: 88}


def is_interpreted() -> bool:
    """Return whether Triton's interpreter is enabled."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def find_missing_requirement(platform: str) -> str | None:
    """Describe what Triton kernels need but lack on this platform, or return None if they can run."""
    if is_interpreted():
        if all(map(importlib.util.find_spec, ("triton", "torch"))):
            return None
        return "needs the triton and torch packages to run under TRITON_INTERPRET=1"
    if platform != "gpu":
        return f"needs an NVIDIA GPU, and this is a {platform.upper()}"
    if importlib.util.find_spec("jax_triton") is not None:
        return None
    python = " on Python 3.12 or later" if sys.version_info < (3, 12) else ""
    return f"needs jax-triton, which blankverse[cuda] installs{python}"


@dataclass(frozen=True)
class KernelLaunch:
    """Everything about one call of a kernel except its arrays."""

    kernel: Any
    name: str
    grid: tuple[int, ...]
    warps: int
    stages: int
    compute_capability: int
    constants: Mapping[str, Any]
    """The kernel's `constexpr` parameters."""

    def options(self) -> dict[str, Any]:
        """Return the options of Triton's compiler."""
        is_exact = jax.config.values["jax_default_matmul_precision"] in ("highest", "float32")
        return {
            "num_warps": self.warps,
            "num_stages": self.stages,
            "enable_fp_fusion": True,
            "ptx_version": _PTX_VERSIONS.get(self.compute_capability, _PTX_OF_CUDA_12_8),
            "default_dot_input_precision": "ieee" if is_exact else "tf32",
        }


def triton_call(
    launch: KernelLaunch, inputs: Mapping[str, Array | None], outputs: Mapping[str, jax.ShapeDtypeStruct]
) -> Sequence[Array]:
    """Run a kernel. The keys are its parameters' names, and `outputs` must be in the order of those parameters."""
    if is_interpreted():
        return jax.pure_callback(lambda arrays: _interpret(launch, arrays, outputs), list(outputs.values()), inputs)
    import jax_triton

    return jax_triton.triton_call(
        kernel=launch.kernel,
        name=launch.name,
        out_type=list(outputs.values()),
        grid=launch.grid,
        compute_capability=launch.compute_capability,
        backend_options=launch.options(),
        **inputs,
        **launch.constants,
    )


def _interpret(
    launch: KernelLaunch, inputs: Mapping[str, Any], outputs: Mapping[str, jax.ShapeDtypeStruct]
) -> list[np.ndarray]:
    import torch

    def as_tensor(array: Any) -> Any:
        array = np.array(array, order="C")
        # The interpreter has no bfloat16 or FP8 arithmetic.
        is_narrow = array.dtype in (jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2)
        return torch.from_numpy(array.astype(np.float32) if is_narrow else array)

    tensors = jax.tree.map(as_tensor, dict(inputs))
    # A GPU's buffers are not zeroed, so an element that the kernel fails to write must show.
    results = {name: as_tensor(np.full(output.shape, np.nan, output.dtype)) for name, output in outputs.items()}
    with _INTERPRETER_LOCK:
        launch.kernel[launch.grid](**tensors, **results, **launch.constants)
    return [results[name].numpy().astype(output.dtype) for name, output in outputs.items()]
