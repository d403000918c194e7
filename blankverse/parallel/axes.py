"""The mesh axes, the logical axes that map to them, and the checks on a mesh's shape. This module imports no JAX.

Other packages name only logical axes, so a new kind of parallelism is a new mesh axis and a rule here.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from blankverse.configs.model import ModelConfig
from blankverse.configs.schema import Config, MeshConfig
from blankverse.configs.timeline import Timeline, naming_errors
from blankverse.errors import UserError

LOGICAL_RULES: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "length": (),
    "embed": ("fsdp",),
    "heads": ("tensor",),
    "ffn": ("tensor",),
    "vocab": ("tensor",),
}
"""The mesh axes that shard each logical axis."""

_MAX_TENSOR_PARALLELISM = 8


def sharding_axes(logical: str | None, size: int, mesh_sizes: Mapping[str, int]) -> tuple[str, ...]:
    """Return the mesh axes that shard a dimension. A dimension that they do not divide is replicated."""
    axes = tuple(axis for axis in (LOGICAL_RULES[logical] if logical else ()) if mesh_sizes.get(axis, 1) > 1)
    return axes if size % math.prod(mesh_sizes[axis] for axis in axes) == 0 else ()


class MeshShape(NamedTuple):
    """The size of each mesh axis. Later axes get the faster links."""

    data: int = 1
    fsdp: int = 1
    tensor: int = 1

    def __str__(self) -> str:
        return " x ".join(self.overrides())

    def overrides(self) -> list[str]:
        return [f"mesh.{axis}={size}" for axis, size in self._asdict().items()]

    def shards(self, logical: str | None, size: int = 0) -> int:
        """Count the shards of a dimension with this logical axis. Without a `size`, it is assumed to be divisible."""
        sizes = self._asdict()
        return math.prod(sizes[axis] for axis in sharding_axes(logical, size, sizes))

    @property
    def weight_shards(self) -> int:
        """The most shards that a weight can have."""
        return self.fsdp * self.tensor

    def communication_overhead(self, microbatches: int) -> float:
        """Guess the collectives' time as a fraction of the step, only to rank meshes."""
        # FSDP gathers the weights again for each micro-batch.
        accumulation = (0.06 if self.fsdp > 1 else 0.02) * math.log2(microbatches)
        return 0.1 * math.log2(self.tensor) + 0.002 * math.log2(self.fsdp) + accumulation


def resolve_mesh_shape(config: Config, devices: int, slices: int, available: str) -> MeshShape:
    """Fill in the axis that is -1, and check the mesh against the devices, the batch and the model.

    Args:
        config: The run's config.
        devices: The number of devices in the job.
        slices: The number of TPU slices. The network between them is slow, so only data parallelism crosses it.
        available: Ends the error for a wrong number of devices: "... needs 8 devices, but {available}".
    """
    sizes = config.mesh.model_dump()
    if sizes["data"] != -1 and -1 in sizes.values():
        sizes["data"] = math.lcm(sizes["data"], slices)
    fixed = math.prod(size for size in sizes.values() if size != -1)
    mesh = MeshShape(**{axis: max(1, devices // fixed) if size == -1 else size for axis, size in sizes.items()})
    if math.prod(mesh) != devices:
        raise UserError(f"{mesh} needs {math.prod(mesh)} devices, but {available}")
    if mesh.data % slices:
        raise UserError(f"{mesh} cannot span {slices} slices. Make mesh.data a multiple of {slices}.")
    _check_batch_divides(config, mesh, slices)
    if indivisible := _find_indivisible(config.model, mesh):
        axis, key, size = indivisible
        raise UserError(
            f"mesh.{axis}={getattr(mesh, axis)} does not divide model.{key}={size}. Use a mesh.{axis} that does, such "
            f"as {math.gcd(size, getattr(mesh, axis))}, and give the other devices to mesh.data."
        )
    return mesh


def check_phases_divide(timeline: Timeline, mesh: MeshShape, after_step: int = 0, slices: int = 1) -> None:
    """Refuse a mesh that cannot split the batch of some step after `after_step`."""
    for phase in (phase for phase in timeline.phases if phase.last_step > after_step):
        with naming_errors(phase.name):
            _check_batch_divides(phase.config, mesh, slices)
            if phase.batches.ramp_end > after_step and phase.batches.ramp_from % mesh.shards("batch"):
                raise UserError(
                    f"train.ramp_from={phase.batches.ramp_from} cannot be split over mesh.data={mesh.data} x "
                    f"mesh.fsdp={mesh.fsdp}. Use a multiple of {mesh.shards('batch')}."
                )


def _check_batch_divides(config: Config, mesh: MeshShape, slices: int) -> None:
    batch, microbatches = config.train.batch_size, config.train.microbatches
    if batch % (mesh.shards("batch") * microbatches):
        raise UserError(
            f"train.batch_size={batch} cannot be split over mesh.data={mesh.data} x mesh.fsdp={mesh.fsdp} "
            f"x train.microbatches={microbatches}. {_suggest_batch_split(config, mesh, slices)}"
        )


def max_batch_shards(config: MeshConfig, devices: int) -> int:
    """Return the most ways in which a mesh can split a batch, for choosing a batch size before there is a mesh."""
    return max(1, devices // max(config.tensor, 1))


def check_parameters_divide(param_specs: Mapping[str, Any], mesh: MeshShape) -> None:
    """Refuse a mesh that would replicate a parameter that it should shard. KV heads may be replicated."""
    for name, spec in param_specs.items():
        for logical, size in zip(spec.axes, spec.shape, strict=True):
            if logical is None or (logical == "heads" and name.endswith((".key.kernel", ".value.kernel"))):
                continue
            for axis in LOGICAL_RULES[logical]:
                if size % getattr(mesh, axis):
                    raise UserError(
                        f"mesh.{axis}={getattr(mesh, axis)} does not divide the dimension of {size} in {name}. "
                        f"Use a mesh.{axis} that does, and give the other devices to mesh.data."
                    )


def candidate_meshes(config: Config, param_specs: Mapping[str, Any], devices: int, slices: int) -> Iterator[MeshShape]:
    """Yield every mesh of the devices that divides the batch and the model."""
    per_slice, model = devices // slices, config.model
    for tensor in divisors(math.gcd(per_slice, model.num_kv_heads)):
        if tensor > _MAX_TENSOR_PARALLELISM or config.train.batch_size % (devices // tensor):
            continue
        for fsdp in divisors(math.gcd(per_slice // tensor, model.width)):
            mesh = MeshShape(devices // (fsdp * tensor), fsdp, tensor)
            try:
                check_parameters_divide(param_specs, mesh)
            except UserError:
                continue
            yield mesh


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _find_indivisible(model: ModelConfig, mesh: MeshShape) -> tuple[str, str, int] | None:
    """Return a mesh axis that does not divide one of the model's sizes, with that setting's name and value."""
    if not model.is_transformer:
        return None
    dimensions = [
        ("fsdp", "width", model.width),
        ("fsdp", "embedding_width", model.embedding_size),
        ("tensor", "heads", model.heads),
        ("tensor", "ffn_width", model.ffn_size),
    ]
    return next(((axis, key, size) for axis, key, size in dimensions if size % getattr(mesh, axis)), None)


def _suggest_batch_split(config: Config, mesh: MeshShape, slices: int) -> str:
    """Prefer other micro-batches or another mesh, which keep the result, to another batch size, which does not."""
    batch, microbatches, model = config.train.batch_size, config.train.microbatches, config.model
    parts = mesh.shards("batch") * microbatches
    new_size = f"a multiple of {parts}, such as {-(-batch // parts) * parts}"
    shards = math.gcd(batch, mesh.shards("batch"))
    fewer = next(count for count in range(microbatches, 0, -1) if batch // shards % count == 0)
    if shards == mesh.shards("batch"):
        return f"Set train.microbatches={fewer}, or change the batch size to {new_size}."
    other = MeshShape(slices, shards // slices or 1, math.prod(mesh) // shards)
    splits_heads = model.is_transformer and model.num_kv_heads % other.tensor == 0
    if shards % slices == 0 and splits_heads and not _find_indivisible(model, other):
        return f"Set {' '.join(other.overrides())} train.microbatches={fewer}, or change the batch size to {new_size}."
    return f"No mesh of these devices splits it, so use {new_size}."
