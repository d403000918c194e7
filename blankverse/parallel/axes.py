"""The mesh axes, the logical axes that map to them, and the checks on a mesh's shape. This module imports no JAX.

Other packages name only logical axes, so a new kind of parallelism is a new mesh axis and a rule here.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from blankverse.configs.schema import Config, MeshConfig
from blankverse.configs.timeline import Phase
from blankverse.errors import UserError

LOGICAL_RULES: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp", "expert"),
    "length": ("context",),
    # Weights are stored in shards on all the devices that divide the tokens, except for data-parallel replicas.
    "embed": ("fsdp", "expert", "context"),
    "expert": ("expert",),
    "expert_embed": ("fsdp", "context"),
    "heads": ("tensor",),
    # Inside attention, a device has whole rows, and so fewer heads.
    "attention_heads": ("tensor", "context"),
    "ffn": ("tensor",),
    "vocab": ("tensor",),
}
"""The mesh axes that shard each logical axis."""

GATHERED_AXES = ("embed", "expert_embed")
"""The logical axes along which a weight is all-gathered before it is used."""

_MAX_TENSOR_PARALLELISM = 8
# The search for a fit gives a device no fewer positions of a row than this.
_MIN_POSITIONS_PER_DEVICE = 1024


def sharding_axes(logical: str | None, size: int, mesh_sizes: Mapping[str, int]) -> tuple[str, ...]:
    """Return the mesh axes that shard a dimension. A dimension that they do not divide is replicated."""
    axes = tuple(axis for axis in (LOGICAL_RULES[logical] if logical else ()) if mesh_sizes.get(axis, 1) > 1)
    return axes if size % math.prod(mesh_sizes[axis] for axis in axes) == 0 else ()


class MeshShape(NamedTuple):
    """The size of each mesh axis. Later axes get the faster links."""

    data: int = 1
    fsdp: int = 1
    expert: int = 1
    context: int = 1
    tensor: int = 1

    def __str__(self) -> str:
        return " x ".join(self.overrides(self))

    def describe(self, logical: str) -> str:
        """Name the settings that shard a logical axis."""
        axes = [axis for axis in LOGICAL_RULES[logical] if getattr(self, axis) > 1] or LOGICAL_RULES[logical][:1]
        return " x ".join(f"mesh.{axis}={getattr(self, axis)}" for axis in axes)

    def overrides(self, replaced: "MeshShape | None" = None) -> list[str]:
        """Return its settings. The rarer axes are left out if neither it nor the mesh that it replaces uses them."""
        unused = {
            axis for axis in ("expert", "context") if replaced and getattr(replaced, axis) * getattr(self, axis) == 1
        }
        return [f"mesh.{axis}={size}" for axis, size in self._asdict().items() if axis not in unused]

    def shards(self, logical: str | None, size: int = 0) -> int:
        """Count the shards of a dimension with this logical axis. Without a `size`, it is assumed to be divisible."""
        sizes = self._asdict()
        return math.prod(sizes[axis] for axis in sharding_axes(logical, size, sizes))

    @property
    def weight_shards(self) -> int:
        """The most shards that a weight can have."""
        return math.prod(self) // self.data

    def communication_overhead(self, microbatches: int) -> float:
        """Guess the collectives' time as a fraction of the step, only to rank meshes."""
        # FSDP gathers the weights again for each micro-batch.
        accumulation = (0.06 if self.shards("embed") > 1 else 0.02) * math.log2(microbatches)
        activations = 0.1 * math.log2(self.tensor) + 0.08 * math.log2(self.expert) + 0.04 * math.log2(self.context)
        return activations + 0.002 * math.log2(self.fsdp) + accumulation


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
    if mesh.expert > 1 and not config.model.experts:
        raise UserError(f"mesh.expert={mesh.expert} needs model.experts. Give those devices to mesh.fsdp.")
    _check_batch_divides(config, mesh, slices)
    if indivisible := _find_indivisible(config, mesh):
        logical, key, size = indivisible
        raise UserError(
            f"{mesh.describe(logical)} does not divide {key}={size}. Use a number that does, such as "
            f"{math.gcd(size, mesh.shards(logical))}, and give the other devices to mesh.data."
        )
    return mesh


def check_ramp_divides(phase: Phase, mesh: MeshShape, after_step: int) -> None:
    if phase.batches.ramp_end > after_step and phase.batches.ramp_from % mesh.shards("batch"):
        raise UserError(
            f"train.ramp_from={phase.batches.ramp_from} cannot be split over {mesh.describe('batch')}. "
            f"Use a multiple of {mesh.shards('batch')}."
        )


def _check_batch_divides(config: Config, mesh: MeshShape, slices: int) -> None:
    batch, microbatches = config.train.batch_size, config.train.microbatches
    if batch % (mesh.shards("batch") * microbatches):
        raise UserError(
            f"train.batch_size={batch} cannot be split over {mesh.describe('batch')} "
            f"x train.microbatches={microbatches}. {_suggest_batch_split(config, mesh, slices)}"
        )


def max_batch_shards(config: MeshConfig, devices: int) -> int:
    """Return the most ways in which a mesh can split a batch, for choosing a batch size before there is a mesh."""
    return max(1, devices // (max(config.tensor, 1) * max(config.context, 1)))


def check_parameters_divide(param_specs: Mapping[str, Any], mesh: MeshShape) -> None:
    """Refuse a mesh that would replicate a parameter that it should shard. KV heads may be replicated."""
    for name, spec in param_specs.items():
        for logical, size in zip(spec.axes, spec.shape, strict=True):
            if logical is None or (logical == "heads" and name.endswith((".key.kernel", ".value.kernel"))):
                continue
            if size % mesh.shards(logical):
                raise UserError(
                    f"{mesh.describe(logical)} does not divide the dimension of {size} in {name}. "
                    "Use a number that does, and give the other devices to mesh.data."
                )


def candidate_meshes(config: Config, param_specs: Mapping[str, Any], devices: int, slices: int) -> Iterator[MeshShape]:
    """Yield every mesh of the devices that divides the batch and the model."""
    per_slice, model = devices // slices, config.model
    longest = config.data.seq_len // _MIN_POSITIONS_PER_DEVICE if model.is_transformer else 1
    tensors = [size for size in divisors(model.num_kv_heads) if size <= _MAX_TENSOR_PARALLELISM]
    contexts = [size for size in divisors(per_slice) if size <= max(longest, 1)]
    for fsdp, expert, context, tensor in itertools.product(
        divisors(per_slice), divisors(model.experts or 1), contexts, tensors
    ):
        replicas, rest = divmod(per_slice, fsdp * expert * context * tensor)
        mesh = MeshShape(replicas * slices, fsdp, expert, context, tensor)
        if rest or config.train.batch_size % mesh.shards("batch") or _find_indivisible(config, mesh):
            continue
        with contextlib.suppress(UserError):
            check_parameters_divide(param_specs, mesh)
            yield mesh


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _find_indivisible(config: Config, mesh: MeshShape) -> tuple[str, str, int] | None:
    """Return a logical axis whose shards do not divide one of the model's sizes, with that setting's key and value."""
    model = config.model
    if not model.is_transformer:
        return None
    dimensions = [
        ("length", "data.seq_len", config.data.seq_len),
        ("expert", "model.experts", model.experts or 0),
        ("embed", "model.width", model.width),
        ("embed", "model.embedding_width", model.embedding_size),
        ("heads", "model.heads", model.heads),
        ("ffn", "model.ffn_width", model.ffn_size if model.uses_ffn_width else 0),
        ("ffn", "model.expert_width", model.expert_size if model.experts else 0),
    ]
    return next(((logical, key, size) for logical, key, size in dimensions if size % mesh.shards(logical)), None)


def _suggest_batch_split(config: Config, mesh: MeshShape, slices: int) -> str:
    """Prefer other micro-batches or another mesh, which keep the result, to another batch size, which does not."""
    batch, microbatches, model = config.train.batch_size, config.train.microbatches, config.model
    parts = mesh.shards("batch") * microbatches
    new_size = f"a multiple of {parts}, such as {-(-batch // parts) * parts}"
    shards = math.gcd(batch, mesh.shards("batch"))
    fewer = next(count for count in range(microbatches, 0, -1) if batch // shards % count == 0)
    if shards == mesh.shards("batch"):
        return f"Set train.microbatches={fewer}, or change the batch size to {new_size}."
    other = MeshShape(slices, shards // slices or 1, 1, mesh.context, math.prod(mesh) // (shards * mesh.context))
    splits_heads = model.is_transformer and model.num_kv_heads % other.tensor == 0
    if shards % slices == 0 and splits_heads and not _find_indivisible(config, other):
        return (
            f"Set {' '.join(other.overrides(mesh))} train.microbatches={fewer}, or change the batch size to {new_size}."
        )
    return f"No mesh of these devices splits it, so use {new_size}."
