"""Sharding arrays by their logical axes, inside a traced function."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from blankverse.parallel.axes import GATHERED_AXES, MeshShape, sharding_axes

Axes = Sequence[str | None]
"""The logical axis of each dimension of an array, or None for one that is never sharded."""


def mesh_axes(logical: str | None, size: int, mesh: Mesh | AbstractMesh | None = None) -> tuple[str, ...]:
    """Return the axes of `mesh`, or of the current mesh, that shard a dimension."""
    return sharding_axes(logical, size, (mesh or jax.sharding.get_abstract_mesh()).shape)


def mesh_platform() -> str | None:
    """Return the platform of the current mesh's devices, or None if there is no mesh."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return None if device is None else device.platform


def current_mesh_shape() -> MeshShape:
    return MeshShape(**jax.sharding.get_abstract_mesh().shape)


def local_size(logical: str | None, size: int) -> int:
    """Return how much of a dimension each device of the current mesh holds."""
    sizes = jax.sharding.get_abstract_mesh().shape
    return size // math.prod(sizes[axis] for axis in mesh_axes(logical, size))


def partition_spec(axes: Axes, shape: Sequence[int], mesh: Mesh | AbstractMesh | None = None) -> PartitionSpec:
    return PartitionSpec(*(mesh_axes(name, size, mesh) or None for name, size in zip(axes, shape, strict=True)))


def with_logical_constraint(x: Array, *axes: str | None) -> Array:
    """Fix an activation's sharding, so that the compiler moves weights to it rather than the reverse."""
    if jax.sharding.get_abstract_mesh().size <= 1:
        return x
    # An objective may derive any length, such as that of its targets, so the compiler is left to pad it.
    shape = [0 if axis == "length" else size for axis, size in zip(axes, x.shape, strict=True)]
    return jax.lax.with_sharding_constraint(x, partition_spec(axes, shape))


def pad_length(x: Array, multiple: int = 1, axis: int = 1) -> Array:
    """Pad a row's positions with zeros, so that they divide into equal shards of a `multiple` each."""
    padding = -x.shape[axis] % (multiple * current_mesh_shape().shards("length"))
    return jnp.pad(x, [(0, padding * (at == axis % x.ndim)) for at in range(x.ndim)]) if padding else x


def flatten_tokens(x: Array) -> Array:
    """Merge the leading axes, unless the length is sharded: a device's tokens would then not be consecutive."""
    return x if current_mesh_shape().shards("length") > 1 else x.reshape(-1, x.shape[-1])


def token_axes(batch: int) -> tuple[PartitionSpec, tuple[str, ...] | None]:
    """Return the sharding of an array of [batch, padded length, ...], and all the mesh axes that it names."""
    rows, positions = mesh_axes("batch", batch), mesh_axes("length", 0)
    return PartitionSpec(rows or None, positions or None), (*rows, *positions) or None


def all_gather_weight(weight: Array, dtype: DTypeLike, *axes: str | None) -> Array:
    """Cast a weight to `dtype` and all-gather it over the FSDP axis. Casting first halves the traffic."""
    return with_logical_constraint(weight.astype(dtype), *(None if axis in GATHERED_AXES else axis for axis in axes))


def reduce_scatter_grad(
    partials: Float[Array, "devices rows columns"], *axes: str | None
) -> Float[Array, "rows columns"]:
    """Sum each device's partial gradient of a table into the table's shards. The sum runs in the input's dtype."""
    shape = partials.shape[1:]
    spec = partition_spec(axes, shape)
    if any(spec) and mesh_platform() != "gpu":
        # A TPU reduce-scatters only sizes with enough factors of 2. It would all-reduce others, at twice the cost.
        padding = (
            0 if is_sharded else -size % 2 ** max(0, size.bit_length() - 3)
            for size, is_sharded in zip(shape, spec, strict=True)
        )
        partials = jnp.pad(partials, [(0, 0), *((0, size) for size in padding)])
    total = jax.lax.reduce_sum(partials, (0,))
    if any(spec):
        total = jax.lax.with_sharding_constraint(total, spec)
    return total[: shape[0], : shape[1]].astype(jnp.float32)


def shard_map(function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """Apply `jax.shard_map` over the current mesh. With no mesh, or one device, return `function` itself."""
    if jax.sharding.get_abstract_mesh().size <= 1:
        return function
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, check_vma=False)
