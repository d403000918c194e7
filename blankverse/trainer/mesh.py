"""The data x fsdp x tensor mesh, and putting batches on it."""

import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jaxtyping import Array

from blankverse.configs.schema import Config
from blankverse.errors import UserError
from blankverse.models.sharding import MESH_AXES, partition


def build_mesh(config: Config, devices: Sequence[jax.Device] | None = None) -> Mesh:
    devices = jax.devices() if devices is None else devices
    sizes = config.mesh.model_dump()
    fixed = math.prod(size for size in sizes.values() if size != -1)
    sizes = {axis: max(1, len(devices) // fixed) if size == -1 else size for axis, size in sizes.items()}
    described = " x ".join(f"mesh.{axis}={size}" for axis, size in sizes.items())
    if math.prod(sizes.values()) != len(devices):
        raise UserError(
            f"{described} needs {math.prod(sizes.values())} devices, but JAX sees {len(devices)} "
            f"({devices[0].platform}). Change the mesh; on a CPU, JAX_NUM_CPU_DEVICES makes virtual devices."
        )
    batch, microbatches = config.train.batch_size, config.train.microbatches
    parts = sizes["data"] * sizes["fsdp"] * microbatches
    if batch % parts:
        raise UserError(
            f"train.batch_size={batch} cannot be split over mesh.data={sizes['data']} x mesh.fsdp={sizes['fsdp']} "
            f"x train.microbatches={microbatches}. Use a multiple of {parts}, such as {-(-batch // parts) * parts}."
        )
    shape = [sizes[axis] for axis in MESH_AXES]
    return jax.make_mesh(shape, MESH_AXES, axis_types=(AxisType.Auto,) * len(shape), devices=devices)


def row_sharding(mesh: Mesh, rows: int) -> NamedSharding:
    return NamedSharding(mesh, partition(["batch"], [rows], mesh))


def place_batch(arrays: Mapping[str, np.ndarray], mesh: Mesh) -> dict[str, Array]:
    rows = len(next(iter(arrays.values())))
    return jax.device_put(dict(arrays), row_sharding(mesh, rows))
