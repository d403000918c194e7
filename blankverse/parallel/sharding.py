"""Logical axis names, and the one table that maps them to the mesh."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from blankverse.errors import UserError

MESH_AXES = ("data", "fsdp", "tensor")

_RULES: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "embed": ("fsdp",),
    "heads": ("tensor",),
    "ffn": ("tensor",),
    "vocab": ("tensor",),
}

Axes = Sequence[str | None]


def mesh_axes(logical: str | None, size: int, mesh: Mesh | AbstractMesh | None = None) -> tuple[str, ...]:
    """The mesh axes that split a dimension: none if they do not divide it, as with few key and value heads."""
    sizes = (mesh or jax.sharding.get_abstract_mesh()).shape
    axes = tuple(axis for axis in (_RULES[logical] if logical else ()) if sizes.get(axis, 1) > 1)
    return axes if size % math.prod(sizes[axis] for axis in axes) == 0 else ()


def check_parameters_divide(param_specs: Mapping[str, Any], sizes: Mapping[str, int]) -> None:
    """Refuse a mesh that would replicate a parameter which it is meant to shard, other than for keys and values."""
    for name, declared in param_specs.items():
        for logical, size in zip(declared.axes, declared.shape, strict=True):
            is_kv = logical == "heads" and name.endswith((".key.kernel", ".value.kernel"))
            for axis in _RULES[logical] if logical and not is_kv else ():
                if size % sizes[axis]:
                    raise UserError(
                        f"mesh.{axis}={sizes[axis]} does not divide the dimension of {size} in {name}. "
                        f"Use a mesh.{axis} that does, and give the other devices to mesh.data."
                    )


def mesh_platform() -> str | None:
    """Return the platform of the current mesh's devices, or None if there is no mesh."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return None if device is None else device.platform


def local_size(logical: str | None, size: int) -> int:
    """How much of a dimension each device of the current mesh holds."""
    sizes = jax.sharding.get_abstract_mesh().shape
    return size // math.prod(sizes[axis] for axis in mesh_axes(logical, size))


def partition_spec(axes: Axes, shape: Sequence[int], mesh: Mesh | AbstractMesh | None = None) -> PartitionSpec:
    return PartitionSpec(*(mesh_axes(name, size, mesh) or None for name, size in zip(axes, shape, strict=True)))


def with_logical_constraint(x: Array, *axes: str | None) -> Array:
    """Pin an activation's layout, so that the compiler moves weights to it and not it to the weights."""
    if jax.sharding.get_abstract_mesh().size <= 1:
        return x
    return jax.lax.with_sharding_constraint(x, partition_spec(axes, x.shape))


def all_gather_weight(weight: Array, dtype: DTypeLike, *axes: str | None) -> Array:
    """A weight as a product uses it: rounded before it travels, and gathered once for the product and its gradient."""
    return with_logical_constraint(weight.astype(dtype), *(None if axis == "embed" else axis for axis in axes))


def reduce_scatter_grad(
    shares: Float[Array, "devices rows columns"], *axes: str | None
) -> Float[Array, "rows columns"]:
    """A table's gradient from each device's share. It is reduced in the shares' precision, straight into its shards."""
    shape = shares.shape[1:]
    layout = partition_spec(axes, shape)
    if any(layout) and mesh_platform() != "gpu":
        # A TPU scatters only what it can halve into small pieces. It would all-reduce other sizes, at twice the cost.
        extra = (
            0 if split else -size % 2 ** max(0, size.bit_length() - 3)
            for size, split in zip(shape, layout, strict=True)
        )
        shares = jnp.pad(shares, [(0, 0), *((0, size) for size in extra)])
    total = jax.lax.reduce_sum(shares, (0,))
    total = jax.lax.with_sharding_constraint(total, layout) if any(layout) else total
    return total[: shape[0], : shape[1]].astype(jnp.float32)


def shard_map(function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """`jax.shard_map` over the current mesh, if there is one."""
    if jax.sharding.get_abstract_mesh().size <= 1:
        return function
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, check_vma=False)
