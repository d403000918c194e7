"""Throughput: step time, tokens per second, time spent waiting for input, model FLOPs utilization, and goodput."""

import functools
import time
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from blankverse.data_pipeline.batches import Field, is_segments
from blankverse.parallel.xla_flags import compiler_options

# Dense bfloat16 TFLOP/s of one JAX device, from the makers' data sheets. The first name found is used.
_PEAK_TFLOPS = {
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5e": 197,
    "TPU v5": 459,
    "TPU v6": 918,
    "A100": 312,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GB200": 2500,
    "B200": 2250,
}


def real_tokens(arrays: Mapping[str, np.ndarray]) -> int:
    return sum(int(np.count_nonzero(array)) for name, array in arrays.items() if is_segments(name))


def positions_per_row(fields: Mapping[str, Field]) -> int:
    return sum(field.shape[0] for name, field in fields.items() if is_segments(name))


def rated_tflops(device_kind: str) -> float:
    """Return a device's rated peak, or 0 if it is not known."""
    return next((peak for name, peak in _PEAK_TFLOPS.items() if name in device_kind), 0)


def peak_flops(mesh: Mesh, dtype: np.dtype, configured_tflops: float | None) -> float:
    """Return the peak FLOP/s of the whole mesh: as configured, as rated, or else as measured."""
    device = mesh.local_devices[0]
    tflops = configured_tflops or rated_tflops(device.device_kind)
    if tflops:
        return tflops * 1e12 * mesh.size
    # A CPU's virtual devices share its cores.
    return measure_flops(device, dtype) * (1 if device.platform == "cpu" else mesh.size)


@functools.cache
def measure_flops(device: jax.Device, dtype: np.dtype) -> float:
    return time_matmul(device, dtype, 1024 if device.platform == "cpu" else 8192)


def time_matmul(device: jax.Device, dtype: np.dtype, size: int) -> float:
    """Time the product of two square matrices, and return the FLOP/s of its fastest call."""
    matrix, product = jnp.ones((size, size), dtype, device=device), _jit_matmul(device.platform)
    seconds = []
    for _ in range(8):
        start = time.perf_counter()
        product(matrix, matrix).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


@functools.cache
def _jit_matmul(platform: str) -> jax.stages.Wrapped:
    return jax.jit(jnp.matmul, compiler_options=compiler_options(platform))


class ThroughputMeter:
    """Measures the steps since `restart`. Read it only after waiting for the device."""

    def __init__(self, flops_per_token: float, peak: float) -> None:
        self._flops_per_token, self._peak = flops_per_token, peak
        self.restart()

    def restart(self) -> None:
        self._start, self._steps, self._tokens, self._waited = time.perf_counter(), 0, 0, 0.0

    def add_step(self, input_wait: float) -> None:
        self._steps += 1
        self._waited += input_wait

    def add_tokens(self, tokens: int) -> None:
        self._tokens += tokens

    def read(self) -> dict[str, float]:
        seconds = time.perf_counter() - self._start
        return {
            "step_seconds": seconds / self._steps,
            "tokens_per_second": self._tokens / seconds,
            "input_wait_seconds": self._waited / self._steps,
            "mfu": self._flops_per_token * self._tokens / seconds / self._peak,
        }


class GoodputMeter:
    """Measures the share of the wall time since `first_start`, a Unix time, that went into steps that were kept."""

    def __init__(self, first_start: float, kept_seconds: float) -> None:
        self._first_start, self.kept_seconds = first_start, kept_seconds
        self.restart()

    def restart(self) -> None:
        """Call this after other work than training, while the devices are idle."""
        self._start, self._steps, self._kept = time.perf_counter(), 0, 0

    def add_step(self, *, is_kept: bool) -> None:
        self._steps, self._kept = self._steps + 1, self._kept + is_kept

    def settle(self) -> None:
        """Count the time since `restart`. Call this once every queued step has ended and has been added."""
        self.kept_seconds += (time.perf_counter() - self._start) * self._kept / max(self._steps, 1)
        self.restart()

    def read(self) -> float:
        return self.kept_seconds / max(time.time() - self._first_start, self.kept_seconds, 1e-9)
