"""The data x fsdp x tensor mesh, and putting batches on it."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding
from jaxtyping import Array

from blankverse.configs.schema import Config
from blankverse.parallel.mesh_shape import mesh_shape
from blankverse.parallel.sharding import MESH_AXES, partition_spec


def build_mesh(config: Config, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """Later axes get the faster links: neighbouring chips of a TPU's torus, or the GPUs of one host."""
    devices = jax.devices() if devices is None else devices
    platform = devices[0].platform
    slices = len({getattr(device, "slice_index", 0) for device in devices}) if platform == "tpu" else 1
    seen = (
        f"JAX sees {len(devices)} ({platform}). Change the mesh; on a CPU, JAX_NUM_CPU_DEVICES makes virtual devices."
    )
    sizes = mesh_shape(config, len(devices), slices, seen)
    shape = [sizes[axis] for axis in MESH_AXES]
    if platform == "tpu":
        groups = [[one for one in devices if getattr(one, "slice_index", 0) == index] for index in range(slices)]
        grid = np.concatenate([_on_torus([shape[0] // slices, *shape[1:]], group) for group in groups])
    else:
        grid = np.array(sorted(devices, key=lambda device: (device.process_index, device.id))).reshape(shape)
    return Mesh(grid, MESH_AXES, axis_types=(AxisType.Auto,) * len(shape))


def _on_torus(shape: list[int], devices: Sequence[jax.Device]) -> np.ndarray:
    try:
        return mesh_utils.create_device_mesh(shape, devices)
    except NotImplementedError:  # No axis of the mesh is a product of whole axes of the torus.
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)


def row_sharding(mesh: Mesh, rows: int) -> NamedSharding:
    return NamedSharding(mesh, partition_spec(["batch"], [rows], mesh))


class HostRows:
    """The rows of each global batch that this host's devices hold."""

    def __init__(self, mesh: Mesh, batch_size: int) -> None:
        self._sharding, self._batch_size = row_sharding(mesh, batch_size), batch_size
        slices = self._sharding.addressable_devices_indices_map((batch_size,)).values()
        self.indices = np.unique([np.arange(batch_size)[rows] for rows in slices])

    def place(self, arrays: Mapping[str, np.ndarray]) -> dict[str, Array]:
        if self._sharding.is_fully_addressable:
            return jax.device_put(dict(arrays), self._sharding)
        return {name: self._place(array) for name, array in arrays.items()}

    def _place(self, array: np.ndarray) -> Array:
        def shard(index: tuple[slice, ...] | None) -> np.ndarray:
            start, stop, _ = (index or (slice(None),))[0].indices(self._batch_size)
            first = np.searchsorted(self.indices, start)
            return array[first : first + stop - start]

        return jax.make_array_from_callback((self._batch_size, *array.shape[1:]), self._sharding, shard)


def place_batch(arrays: Mapping[str, np.ndarray], mesh: Mesh) -> dict[str, Array]:
    """A whole batch, on one host."""
    return HostRows(mesh, len(next(iter(arrays.values())))).place(arrays)
