"""Checks of the packages, the driver, the devices and the links between them."""

import contextlib
import functools
import importlib.metadata
import os
import platform
import subprocess
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from blankverse.configs.schema import ClusterConfig
from blankverse.distributed.cluster import count_allocated_gpus
from blankverse.distributed.hosts import Hosts
from blankverse.errors import first_line
from blankverse.launch.doctor.checks import CheckError, NotApplicableError
from blankverse.models.context import compute_dtype
from blankverse.parallel.xla_flags import attached_tpu, compiler_options
from blankverse.trainer.throughput import measure_flops, rated_tflops
from blankverse.version import __version__

_PACKAGES = (
    *("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "libtpu", "jax-cuda12-plugin", "jax-cuda13-plugin"),
    *("nvidia-cudnn-cu12", "nvidia-cudnn-cu13", "nvidia-nccl-cu12", "nvidia-nccl-cu13", "triton", "jax-triton"),
)
_OLDEST_DRIVERS = {"cuda": 580, "cuda12": 525}
# A healthy accelerator does a large matmul at well over half of its rated speed.
_MIN_FRACTION_OF_PEAK = 0.4
_ALL_REDUCE_BYTES, _ALL_REDUCE_BYTES_ON_CPU = 2**28, 2**22


def check_versions(hosts: Hosts) -> str:
    versions = {"blankverse": __version__, "Python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    by_host = hosts.gather_and_broadcast(versions, list)
    if differing := [name for name in by_host[0] | versions if by_host[0].get(name) != versions.get(name)]:
        name = differing[0]
        detail = f"{name} is {versions.get(name, 'absent')}, but {by_host[0].get(name, 'absent')} on host 0"
        raise CheckError(detail, "Install the same packages on every host.")
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def check_devices(cluster: ClusterConfig) -> str:
    driver = _find_nvidia_driver()
    try:
        backend = jax.default_backend()
    except RuntimeError as error:
        raise CheckError(first_line(error), _suggest_installation()) from None
    if backend == "cpu" and os.environ.get("JAX_PLATFORMS") != "cpu" and (driver or attached_tpu()):
        found = f"an NVIDIA GPU with driver {driver}" if driver else f"a TPU {attached_tpu()}"
        raise CheckError(f"this machine has {found}, but JAX sees only the CPU", _suggest_installation())
    detail = f"{jax.device_count()} x {jax.devices()[0].device_kind} on {jax.process_count()} host(s)"
    if (expected := cluster.devices or count_allocated_gpus()) not in (None, jax.device_count()):
        remedy = "Check CUDA_VISIBLE_DEVICES on each host, and that every host was started; or set cluster.devices."
        raise CheckError(f"{detail}, but the job should have {expected} devices", remedy)
    return f"{detail}, NVIDIA driver {driver}" if driver else detail


def _suggest_installation() -> str:
    """Return a remedy that names the extra for this machine's accelerator and driver."""
    if attached_tpu():
        return "Install blankverse[tpu], and stop any other process that holds the TPU."
    if (driver := _find_nvidia_driver()) is None:
        return "Check JAX_PLATFORMS, and for a GPU that nvidia-smi works."
    extra = next((name for name, oldest in _OLDEST_DRIVERS.items() if int(driver.split(".")[0]) >= oldest), None)
    if extra is None:
        return f"Upgrade NVIDIA's driver from {driver} to {_OLDEST_DRIVERS['cuda12']} or later."
    return f"For driver {driver}, install blankverse[{extra}] in a new environment, and check CUDA_VISIBLE_DEVICES."


def _find_nvidia_driver() -> str | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout.split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return None


def check_matmul() -> str:
    backend, rated = jax.default_backend(), rated_tflops(jax.devices()[0].device_kind)
    dtype = compute_dtype("auto", backend)
    devices = jax.local_devices()[:1] if backend == "cpu" else jax.local_devices()  # CPU devices share the cores.
    tflops, slowest = min((measure_flops(device, dtype) / 1e12, device.id) for device in devices)
    detail = f"{tflops:.3g} TFLOP/s in {dtype.name} on the slowest device, number {slowest}"
    if not rated:
        return detail
    detail += f", which is {tflops / rated:.0%} of its rated peak"
    if tflops < _MIN_FRACTION_OF_PEAK * rated:
        raise CheckError(detail, "Look for other processes on that device, a power limit, thermal throttling or MIG.")
    return detail


def check_collectives() -> str:
    count, backend = jax.device_count(), jax.default_backend()
    if count == 1:
        raise NotApplicableError("there is one device")
    size = _ALL_REDUCE_BYTES_ON_CPU if backend == "cpu" else _ALL_REDUCE_BYTES
    mesh, shape = Mesh(np.array(jax.devices()), ("devices",), axis_types=(AxisType.Auto,)), (count, size // 4)

    def own_row(index: tuple[slice, ...] | None) -> np.ndarray:
        return np.full((1, shape[1]), index[0].start if index else 0, np.int32)

    rows = jax.make_array_from_callback(shape, NamedSharding(mesh, PartitionSpec("devices")), own_row)
    all_reduce = jax.jit(
        functools.partial(jnp.sum, axis=0),
        out_shardings=NamedSharding(mesh, PartitionSpec()),
        compiler_options=compiler_options(backend),
    )
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        total = all_reduce(rows).block_until_ready()
        seconds.append(time.perf_counter() - start)
    if any((np.asarray(shard.data) != count * (count - 1) // 2).any() for shard in total.addressable_shards):
        raise CheckError("an all-reduce gave a wrong sum", "A device or a link is faulty. Do not train on these hosts.")
    # NCCL's bus bandwidth is what each device sends in a ring, which is comparable to a link's speed at any scale.
    bus_bandwidth = 2 * (count - 1) / count * size / min(seconds)
    return f"all-reduce of {size // 2**20} MiB over {count} devices: bus bandwidth {bus_bandwidth / 1e9:.3g} GB/s"
