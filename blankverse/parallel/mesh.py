"""Building the device mesh, and placing batches on it."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding
from jaxtyping import Array

from blankverse.configs.schema import Config
from blankverse.parallel.axes import MeshShape, resolve_mesh_shape
from blankverse.parallel.sharding import partition_spec


def build_mesh(config: Config, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """Build a run's mesh. Its later axes get the faster links: neighbours on a TPU's torus, or one host's GPUs."""
    devices = jax.devices() if devices is None else devices
    platform = devices[0].platform
    slices = len({getattr(device, "slice_index", 0) for device in devices}) if platform == "tpu" else 1
    available = (
        f"JAX sees {len(devices)} ({platform}). Change the mesh; on a CPU, JAX_NUM_CPU_DEVICES makes virtual devices."
    )
    shape = resolve_mesh_shape(config, len(devices), slices, available)
    if platform == "tpu":
        try:
            grid = _tpu_grid(shape, devices, slices, split_axes=False)
        except NotImplementedError:  # No mesh axis is a product of whole axes of the torus.
            grid = _tpu_grid(shape, devices, slices, split_axes=True)
    else:
        grid = np.array(sorted(devices, key=lambda device: (device.process_index, device.id))).reshape(shape)
    return Mesh(grid, MeshShape._fields, axis_types=(AxisType.Auto,) * len(shape))


def _tpu_grid(shape: MeshShape, devices: Sequence[jax.Device], slices: int, *, split_axes: bool) -> np.ndarray:
    if slices == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=split_axes)
    within, between = shape._replace(data=shape.data // slices), MeshShape(data=slices)
    return mesh_utils.create_hybrid_device_mesh(within, between, devices, allow_split_physical_axes=split_axes)


def get_compute_capability(device: jax.Device) -> int:
    """Return 90 for a GPU of compute capability 9.0, and 0 for any other kind of device."""
    return int(device.compute_capability.replace(".", "")) if device.platform == "gpu" else 0


def mesh_shape(mesh: Mesh) -> MeshShape:
    return MeshShape(**mesh.shape)


def batch_sharding(mesh: Mesh, batch_size: int) -> NamedSharding:
    return NamedSharding(mesh, partition_spec(["batch"], [batch_size], mesh))


class HostRows:
    """The rows of each global batch that this host's devices hold. `indices` lists them in ascending order."""

    def __init__(self, mesh: Mesh, batch_size: int) -> None:
        self._sharding, self._batch_size = batch_sharding(mesh, batch_size), batch_size
        slices = self._sharding.addressable_devices_indices_map((batch_size,)).values()
        self.indices = np.unique([np.arange(batch_size)[rows] for rows in slices])

    def place(self, arrays: Mapping[str, np.ndarray]) -> dict[str, Array]:
        """Make global arrays from this host's rows of each."""
        if self._sharding.is_fully_addressable:
            return jax.device_put(dict(arrays), self._sharding)
        return {
            name: jax.make_array_from_process_local_data(self._sharding, rows, (self._batch_size, *rows.shape[1:]))
            for name, rows in arrays.items()
        }


def place_batch(arrays: Mapping[str, np.ndarray], mesh: Mesh) -> dict[str, Array]:
    """Place a whole batch, of which every host has a copy."""
    size = len(next(iter(arrays.values())))
    rows = HostRows(mesh, size)
    return rows.place(arrays if len(rows.indices) == size else {name: x[rows.indices] for name, x in arrays.items()})
