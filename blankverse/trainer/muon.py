"""Muon's update: each matrix's momentum, orthogonalized by Newton-Schulz iterations (Jordan et al., 2024).

The iterations multiply a whole matrix by itself, and no device holds a whole one. Gathering each one everywhere would
have all devices repeat the same work. So matrices of the same shape are distributed across the devices.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from blankverse.models.parameters import Params, ParamSpec
from blankverse.parallel.sharding import Axes, mesh_axes, partition_spec, shard_map

# Five iterations of this odd polynomial bring all but the smallest singular values to between about 0.7 and 1.2.
_NS_COEFFICIENTS, _NS_STEPS = (3.4445, -4.7750, 2.0315), 5
# Far above the values whose squares vanish: a norm that came out too small would make the iterations diverge.
_MIN_NORM = 1e-12

Matrices = Float[Array, "matrices experts inputs outputs"]
"""Each expert is a matrix of its own. A dense layer counts as one expert."""


def orthogonalize(param_specs: Mapping[str, ParamSpec], size: float, dtype: DTypeLike) -> optax.GradientTransformation:
    """Scale each update to an RMS near `size` whatever its shape, so AdamW's learning rate suits (Liu et al., 2025)."""

    def update(momenta: Params, _: Params | None) -> Params:
        by_shape = defaultdict[tuple[tuple[int, ...], Axes], list[str]](list)
        for name in momenta:
            spec = param_specs[name]
            experts, axis = (spec.shape[-3], "expert") if "expert" in spec.axes else (1, None)
            by_shape[(experts, *spec.shape[-2:]), (axis, *spec.axes[-2:])].append(name)
        steps = {}
        for (shape, axes), names in by_shape.items():
            stacks = [_normalize(momenta[name].reshape(-1, *shape)).astype(dtype) for name in names]
            done = _distributed_newton_schulz(jnp.concatenate(stacks), axes)
            for name, own in zip(names, jax.lax.split(done, list(map(len, stacks))), strict=True):
                own = own.reshape(momenta[name].shape).astype(jnp.float32)
                steps[name] = size * math.sqrt(max(shape[1:])) * own
        return steps

    return optax.stateless(update)


def _normalize(x: Matrices) -> Matrices:
    return x / jnp.maximum(jnp.linalg.matrix_norm(x, keepdims=True), _MIN_NORM)


def _distributed_newton_schulz(matrices: Matrices, axes: Axes) -> Matrices:
    mesh, sharded = jax.sharding.get_abstract_mesh(), list(map(mesh_axes, axes, matrices.shape[1:]))
    splits = {side: sharded[side] for side in (1, 2) if sharded[side]}
    replicas = tuple(axis for axis in mesh.shape if mesh.shape[axis] > 1 and not any(axis in own for own in sharded))
    # The devices that have parts or copies of the same experts.
    peers = math.prod(size for axis, size in mesh.shape.items() if axis not in sharded[0])

    def on_device(shards: Matrices) -> Matrices:
        x, count = shards.reshape(-1, *shards.shape[2:]), math.prod(shards.shape[:2])
        x = jnp.pad(x, [(0, -count % peers), (0, 0), (0, 0)])
        if replicas:
            x = x.reshape(jax.lax.axis_size(replicas), -1, *x.shape[1:])[jax.lax.axis_index(replicas)]
        for side, own in splits.items():
            x = jax.lax.all_to_all(x, own, 0, side, tiled=True)
        x = jax.lax.map(_newton_schulz, x)
        for side, own in reversed(splits.items()):
            x = jax.lax.all_to_all(x, own, side, 0, tiled=True)
        return (jax.lax.all_gather(x, replicas, tiled=True) if replicas else x)[:count].reshape(shards.shape)

    layout = PartitionSpec(None, *partition_spec(axes, matrices.shape[1:]))
    return shard_map(on_device, layout, layout)(matrices)


def _newton_schulz(x: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
    if len(x) > x.shape[1]:
        return _newton_schulz(x.T).T
    first, third, fifth = _NS_COEFFICIENTS
    matmul = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)

    def iterate(_: Array, x: Array) -> Array:
        gram = x @ x.T
        factor = (third * gram.astype(jnp.float32) + fifth * matmul(gram, gram)).astype(x.dtype)
        return (first * x.astype(jnp.float32) + matmul(factor, x)).astype(x.dtype)

    return jax.lax.fori_loop(0, _NS_STEPS, iterate, x)
