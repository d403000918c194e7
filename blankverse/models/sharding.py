"""Logical axis names, and the one table that maps them to the mesh."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from jaxtyping import Array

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
    """The mesh axes that split a dimension: none if they do not divide it, so that any model runs anywhere."""
    sizes = (mesh or jax.sharding.get_abstract_mesh()).shape
    axes = tuple(axis for axis in (_RULES[logical] if logical else ()) if sizes.get(axis, 1) > 1)
    return axes if size % math.prod(sizes[axis] for axis in axes) == 0 else ()


def local_size(logical: str, size: int) -> int:
    """How much of a dimension each device of the current mesh holds."""
    sizes = jax.sharding.get_abstract_mesh().shape
    return size // math.prod(sizes[axis] for axis in mesh_axes(logical, size))


def partition(axes: Axes, shape: Sequence[int], mesh: Mesh | AbstractMesh | None = None) -> PartitionSpec:
    return PartitionSpec(*(mesh_axes(name, size, mesh) or None for name, size in zip(axes, shape, strict=True)))


def constrain(x: Array, *axes: str | None) -> Array:
    """Pin an activation's layout, so that the compiler moves weights to it and not it to the weights."""
    if jax.sharding.get_abstract_mesh().size <= 1:
        return x
    return jax.lax.with_sharding_constraint(x, partition(axes, x.shape))


def on_each_device(function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """`jax.shard_map` over the current mesh, if there is one."""
    if jax.sharding.get_abstract_mesh().size <= 1:
        return function
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, check_vma=False)
