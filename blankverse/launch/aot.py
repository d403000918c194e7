"""Ahead-of-time compilation without the hardware, through libtpu or XLA's CUDA plugin, and analysis of the program."""

import importlib.util
import math
import os
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from blankverse.errors import UserError
from blankverse.launch.targets import GIB, Target
from blankverse.parallel.xla_flags import configure_runtime

_CUDA_VERSIONS = {"jax_cuda13_plugin": "13.0.0", "jax_cuda12_plugin": "12.9.0"}
_COMPILER_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")


class _Gpu(NamedTuple):
    """The properties that XLA's cost models and code generators read, taken from NVIDIA's data sheets."""

    compute_capability: int
    cores: int
    fpus_per_core: int
    gigahertz: float
    gigabytes_per_second: int
    l2_mebibytes: int
    shared_kibibytes: int


_GPUS = {
    "A100": _Gpu(80, 108, 64, 1.41, 2039, 40, 164),
    "H100": _Gpu(90, 132, 128, 1.98, 3352, 50, 228),
    "H200": _Gpu(90, 132, 128, 1.98, 4800, 50, 228),
    "B200": _Gpu(100, 148, 128, 1.965, 7672, 126, 228),
}


def has_compiler(target: Target) -> bool:
    return importlib.util.find_spec("libtpu") is not None if target.is_tpu else _cuda_version() is not None


def compute_capability(target: Target) -> int:
    return _GPUS[target.chip.kind].compute_capability


def configure_aot(target: Target, compiles: bool, job_variables: Mapping[str, str]) -> None:
    """Make this process compile as the target's hosts would, without using a device. Call it before importing JAX."""
    # libtpu would otherwise look for a cloud's metadata service.
    os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
    if not compiles:
        return
    if not has_compiler(target):
        extra = "tpu" if target.is_tpu else "cuda"
        raise UserError(
            f"compiling for {target} needs its compiler, but no device. Install blankverse[{extra}], "
            "or add --estimate to estimate the memory only."
        )
    os.environ.update({name: job_variables[name] for name in _COMPILER_VARIABLES if name in job_variables})
    if target.is_tpu:
        configure_runtime(target.family)
        os.environ.update(
            TPU_WORKER_HOSTNAMES="localhost",
            TPU_ACCELERATOR_TYPE="v5litepod-4",  # Any valid type works.
            TPU_LOG_DIR="disabled",
            ALLOW_MULTIPLE_LIBTPU_LOAD="1",
        )
    else:
        os.environ.update(JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # XLA warns about every device query that fails.


def get_topology_devices(target: Target) -> list[Any]:
    """Return compile-only devices with the target's topology."""
    return _get_tpu_devices(target) if target.is_tpu else _get_gpu_devices(target)


def _get_tpu_devices(target: Target) -> list[Any]:
    from jax.experimental import topologies

    has_megacore, chips = target.chip.axes == 3, math.prod(target.topology)
    # A 3D torus wraps around only in whole cubes, and a 2D one only along a full side of the pod.
    wrap = [min(target.topology) >= 4] * 3 if has_megacore else [*(side == 16 for side in target.topology), False]
    return topologies.get_topology_desc(
        f"{target.family.replace('v5p', 'v5')}:{target.shape}",
        "tpu",
        chip_config_name="megacore" if has_megacore else "default",
        chips_per_host_bounds=(1, 1, 1) if chips == 1 else (2, 2, 1),
        wrap=tuple(wrap),
        num_slices=target.slices,
    ).devices


def _get_gpu_devices(target: Target) -> list[Any]:
    import jax
    from jax.experimental import topologies

    gpu, cuda = _GPUS[target.chip.kind], _cuda_version()
    features = "feature_extension: ACCELERATED_FEATURES" if gpu.compute_capability >= 90 else ""
    description = f"""
        platform_name: "CUDA"
        dnn_version_info {{ major: 9 minor: 19 }}
        gpu_device_info {{
            name: "NVIDIA {target.chip.kind}"
            cuda_compute_capability {{ major: {gpu.compute_capability // 10} {features} }}
            core_count: {gpu.cores} fpus_per_core: {gpu.fpus_per_core} clock_rate_ghz: {gpu.gigahertz}
            device_memory_size: {round(target.chip.memory_gib * GIB)} l2_cache_size: {gpu.l2_mebibytes * 2**20}
            memory_bandwidth: {gpu.gigabytes_per_second * 10**9}
            shared_memory_per_core: {gpu.shared_kibibytes * 1024} shared_memory_per_block: 49152
            shared_memory_per_block_optin: {(gpu.shared_kibibytes - 1) * 1024}
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
            thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            driver_version: "{cuda}" runtime_version: "{cuda}" compile_time_toolkit_version: "{cuda}"
            dnn_version: "9.19.0"
        }}
    """
    jax.devices()  # This registers the plugin.
    shape = f"1x{target.hosts}x{target.devices_per_host}"
    return topologies.get_topology_desc(target.family, "cuda", target_config=description, topology=shape).devices


def _cuda_version() -> str | None:
    return next((version for name, version in _CUDA_VERSIONS.items() if importlib.util.find_spec(name)), None)


_COLLECTIVE = re.compile(
    r"= (?P<result>.*?) (?P<kind>all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)"
    r"(?P<start>-start)?\((?:.*?channel_id=(?P<channel>\d+))?"
)
_SHARD_MAP_CHANNEL = "1"  # JAX gives this channel to every collective that it emits itself.
_ARRAY = re.compile(r"[a-z]+(\d*)\w*\[([\d,]*)\]")


def count_collectives(program: str) -> dict[str, dict[str, int]]:
    """Count an HLO program's collectives of each kind, and their output bytes per device. A loop body counts once."""
    counts, sizes = Counter[str](), Counter[str]()
    seen: set[tuple[str, str]] = set()
    # On a TPU, a reduce-scatter is an all-reduce and a slice inside a fusion of this name.
    for computation in re.split(r"\n(?=\S.*\{\n)", program):
        is_scatter = computation.lstrip("%").startswith("all-reduce-scatter")
        for match in _COLLECTIVE.finditer(computation):
            # A collective that overlaps with computation is repeated in each fusion that continues it.
            identity = match["channel"], match["result"].partition("{")[0]
            if match["channel"] not in (None, _SHARD_MAP_CHANNEL) and identity in seen:
                continue
            seen.add(identity)
            kind = "reduce-scatter" if is_scatter else match["kind"]
            arrays = _ARRAY.findall(match["result"])
            # An async start's result also lists its operands, except in the older all-reduce. Scalar flags may follow.
            if match["start"] and (kind != "all-reduce" or match["result"].startswith("((")):
                arrays = arrays[:-2] if match["result"].count("u32[]") == 2 else arrays
                arrays = arrays[len(arrays) // 2 :]
            counts[kind] += 1
            sizes[kind] += sum(
                int(bits or 8) // 8 * math.prod(map(int, filter(None, dims.split(",")))) for bits, dims in arrays
            )
    return {kind: {"count": counts[kind], "bytes": sizes[kind]} for kind in sorted(counts)}
