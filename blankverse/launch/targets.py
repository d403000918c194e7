"""The hardware that a job can be planned for and submitted to."""

import itertools
import math
import re
from dataclasses import dataclass

from blankverse.errors import UserError

GIB = 2**30


@dataclass(frozen=True)
class Chip:
    kind: str
    """JAX's `device_kind`."""
    memory_gib: float
    gke_label: str
    runtime: str | None = None
    """The TPU VM image."""
    axes: int = 0
    """The axes of a TPU's torus, or 0 for a GPU. A chip with three has two cores, and slice names count cores."""


_CHIPS = {
    "v4": Chip("TPU v4", 32, "tpu-v4-podslice", "tpu-ubuntu2204-base", 3),
    "v5e": Chip("TPU v5e", 16, "tpu-v5-lite-podslice", "v2-alpha-tpuv5-lite", 2),
    "v5p": Chip("TPU v5", 95, "tpu-v5p-slice", "v2-alpha-tpuv5", 3),
    "v6e": Chip("TPU v6", 32, "tpu-v6e-slice", "v2-alpha-tpuv6e", 2),
    "a100": Chip("A100", 80, "nvidia-a100-80gb"),
    "a100-40gb": Chip("A100", 40, "nvidia-tesla-a100"),
    "h100": Chip("H100", 80, "nvidia-h100-80gb"),
    "h200": Chip("H200", 140, "nvidia-h200-141gb"),
    "b200": Chip("B200", 179, "nvidia-b200"),
}
_FLAT_SLICES = {1: (1, 1), 4: (2, 2), 8: (2, 4), 16: (4, 4), 32: (4, 8), 64: (8, 8), 128: (8, 16), 256: (16, 16)}
_PARTS_OF_A_CUBE = {4: (2, 2, 1), 8: (2, 2, 2), 16: (2, 2, 4), 32: (2, 4, 4)}
_CUBE_CHIPS = 64
_MAX_SLICE_CHIPS = 6144
_GPUS_PER_HOST = 8


@dataclass(frozen=True)
class Target:
    """A set of accelerators, such as v6e-256 or h100-8. `size` is the number in its name."""

    family: str
    size: int
    slices: int
    topology: tuple[int, ...]
    """The shape of one TPU slice, or the number of GPUs."""
    gpus_per_host: int
    """The number of GPUs in a node. A smaller job uses part of a node."""

    @classmethod
    def from_name(cls, name: str, slices: int = 1, gpus_per_host: int | None = None) -> "Target":
        match = re.fullmatch(r"([a-z]\w+(?:-40gb)?)(?:-([1-9]\d{0,5}))?", name.lower().replace("v5litepod", "v5e"))
        if match is None or match[1] not in _CHIPS or (_CHIPS[match[1]].axes and not match[2]):
            raise UserError(
                f"{name} is not a target. Give one of {', '.join(_CHIPS)} and a size, as in v6e-256 or h100-8."
            )
        family, size = match[1], int(match[2] or _GPUS_PER_HOST)
        chip, per_host = _CHIPS[family], gpus_per_host or _GPUS_PER_HOST
        if chip.axes and gpus_per_host is not None:
            raise UserError(f"launch.gpus_per_host is for GPUs, and {name} is a TPU. Leave it out.")
        topology = _find_topology(chip, size, per_host)
        if topology is None and not chip.axes:
            raise UserError(
                f"there is no {name} on nodes of {per_host} GPUs. "
                f"Ask for a multiple of {per_host}, or set launch.gpus_per_host to what your nodes have."
            )
        if topology is None:
            sizes = [valid for valid in range(1, 513) if _find_topology(chip, valid, per_host)][:8]
            raise UserError(f"there is no {name}. The smallest sizes of {family} are {', '.join(map(str, sizes))}.")
        if slices > 1 and not chip.axes:
            raise UserError(f"launch.slices is for TPUs. Name all the GPUs, as in {family}-{size * slices}.")
        return cls(family, size, slices, topology, per_host)

    def __str__(self) -> str:
        name = f"{self.family}-{self.size}"
        return f"{self.slices} x {name}" if self.slices > 1 else name

    @property
    def chip(self) -> Chip:
        return _CHIPS[self.family]

    @property
    def is_tpu(self) -> bool:
        return self.chip.axes > 0

    @property
    def devices(self) -> int:
        return math.prod(self.topology) * self.slices

    @property
    def devices_per_host(self) -> int:
        chips = math.prod(self.topology)
        if not self.is_tpu:
            return min(chips, self.gpus_per_host)
        return chips if self.chip.axes == 2 and chips <= 8 else 4

    @property
    def hosts(self) -> int:
        return self.devices // self.devices_per_host

    @property
    def shape(self) -> str:
        return "x".join(map(str, self.topology))


def _find_topology(chip: Chip, size: int, gpus_per_host: int) -> tuple[int, ...] | None:
    if not chip.axes:
        return (size,) if size <= gpus_per_host or size % gpus_per_host == 0 else None
    if chip.axes == 2:
        return _FLAT_SLICES.get(size)
    cubes, rest = divmod(size, 2 * _CUBE_CHIPS)
    if rest or cubes * _CUBE_CHIPS > _MAX_SLICE_CHIPS:
        return _PARTS_OF_A_CUBE.get(size // 2) if size % 2 == 0 else None
    # Whole cubes of 4 x 4 x 4 chips, stacked as near to a cube as their number allows.
    sides = [side for side in range(1, cubes + 1) if cubes % side == 0]
    stacks = (stack for stack in itertools.combinations_with_replacement(sides, 3) if math.prod(stack) == cubes)
    return tuple(4 * side for side in min(stacks, key=sum))
