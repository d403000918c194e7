from dataclasses import dataclass

import numpy as np
import pytest

from blankverse.parallel.axes import MeshShape
from blankverse.parallel.mesh import _tpu_grid


@dataclass(frozen=True)
class Chip:
    slice_index: int
    coords: tuple
    core_on_chip: int = 0
    platform: str = "tpu"
    device_kind: str = "TPU v6 lite"


@pytest.mark.parametrize("slices", [1, 2])
def test_only_the_data_axis_crosses_tpu_slices(slices):
    chips = [Chip(index, (x, y, 0)) for x in range(4) for index in range(slices) for y in range(4)]
    grid = _tpu_grid(MeshShape(data=2 * slices, fsdp=4, tensor=2), chips, slices, split_axes=True)
    assert grid.shape == (2 * slices, 4, 1, 1, 2) and set(grid.flat) == set(chips)
    by_replica = [{chip.slice_index for chip in replica.flat} for replica in grid]
    assert by_replica == [{index} for index in np.repeat(range(slices), 2)]
