"""Muon's step: each matrix's momentum, with its singular values brought near 1 (Jordan et al., 2024).

That takes products of the whole matrix with itself, and no device holds a whole one. Gathering each everywhere would
have all devices repeat the same work. So matrices of one shape are dealt out, and each device does only its own.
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

# An odd polynomial that lifts small values fast. Five rounds leave all but the least between about 0.7 and 1.2.
_COEFFICIENTS, _ROUNDS = (3.4445, -4.7750, 2.0315), 5
# Far above the values whose squares vanish: a norm that came out too small would make the rounds diverge.
_LEAST_NORM = 1e-12

Matrices = Float[Array, "matrices inputs outputs"]


def orthogonalize(param_specs: Mapping[str, ParamSpec], size: float, dtype: DTypeLike) -> optax.GradientTransformation:
    """Each step has a root mean square near `size` whatever its shape, so AdamW's rate suits it (Liu et al., 2025)."""

    def update(momenta: Params, _: Params | None) -> Params:
        alike = defaultdict[tuple[tuple[int, ...], Axes], list[str]](list)
        for name in momenta:
            alike[param_specs[name].shape[-2:], param_specs[name].axes[-2:]].append(name)
        steps = {}
        for (shape, axes), names in alike.items():
            stacks = [_of_norm_one(momenta[name].reshape(-1, *shape)).astype(dtype) for name in names]
            done = _dealt_out(jnp.concatenate(stacks), axes)
            for name, own in zip(names, jax.lax.split(done, list(map(len, stacks))), strict=True):
                steps[name] = size * math.sqrt(max(shape)) * own.reshape(momenta[name].shape).astype(jnp.float32)
        return steps

    return optax.stateless(update)


def _of_norm_one(x: Matrices) -> Matrices:
    return x / jnp.maximum(jnp.linalg.matrix_norm(x, keepdims=True), _LEAST_NORM)


def _dealt_out(matrices: Matrices, axes: Axes) -> Matrices:
    mesh, count = jax.sharding.get_abstract_mesh(), len(matrices)
    splits = {side: own for side in (1, 2) if (own := mesh_axes(axes[side - 1], matrices.shape[side]))}
    replicas = tuple(axis for axis in mesh.shape if mesh.shape[axis] > 1 and (axis,) not in splits.values())

    def on_device(x: Matrices) -> Matrices:
        x = jnp.pad(x, [(0, -count % max(1, mesh.size)), (0, 0), (0, 0)])
        if replicas:
            x = x.reshape(jax.lax.axis_size(replicas), -1, *x.shape[1:])[jax.lax.axis_index(replicas)]
        for side, own in splits.items():
            x = jax.lax.all_to_all(x, own, 0, side, tiled=True)
        x = jax.lax.map(_newton_schulz, x)
        for side, own in reversed(splits.items()):
            x = jax.lax.all_to_all(x, own, side, 0, tiled=True)
        return (jax.lax.all_gather(x, replicas, tiled=True) if replicas else x)[:count]

    layout = PartitionSpec(None, *partition_spec(axes, matrices.shape[1:]))
    return shard_map(on_device, layout, layout)(matrices)


def _newton_schulz(x: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
    if len(x) > x.shape[1]:
        return _newton_schulz(x.T).T
    first, third, fifth = _COEFFICIENTS
    product = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)

    def once(_: Array, x: Array) -> Array:
        gram = x @ x.T
        factor = (third * gram.astype(jnp.float32) + fifth * product(gram, gram)).astype(x.dtype)
        return (first * x.astype(jnp.float32) + product(factor, x)).astype(x.dtype)

    return jax.lax.fori_loop(0, _ROUNDS, once, x)
