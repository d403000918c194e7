"""Feeding the devices: each step's batch, from its phase's loader, placed on the mesh ahead of time."""

import functools
from collections.abc import Generator, Mapping

import numpy as np
from jax.sharding import Mesh

from blankverse.data_pipeline.batches import HostBatch
from blankverse.objectives.device_half import Batch
from blankverse.parallel.mesh import HostRows
from blankverse.trainer.inputs import Inputs
from blankverse.trainer.throughput import real_tokens

PlacedBatch = tuple[Batch, dict[str, int]]
"""A global batch on the devices, and what this host's rows of it add to the run's counters."""


def feed_batches(inputs: Inputs, meshes: Mapping[int, Mesh], after_step: int) -> Generator[PlacedBatch, None, None]:
    """Yield the batch of every later step of the run. Close it to stop the threads that read ahead."""
    for own in (own for own in inputs.phases if own.phase.last_step > after_step):
        loader, schedule, mesh = own.loader, own.phase.batches, meshes[own.number]
        for first, last in schedule.intervals(max(after_step + 1, own.phase.first_step), own.phase.last_step):
            size, unit = schedule.at(first), schedule.ramp_from or schedule.size
            place = functools.partial(_place, HostRows(mesh, schedule.size), size // unit, schedule.size // unit)
            with loader.prefetch(loader.training(first, last, HostRows(mesh, size).indices), place) as batches:
                yield from batches


def _place(rows: HostRows, used: int, total: int, batch: HostBatch) -> PlacedBatch:
    arrays = batch.arrays if used == total else pad_ramp_batch(batch.arrays, used, total)
    return rows.place(arrays), {"tokens": real_tokens(batch.arrays), **batch.counters}


def pad_ramp_batch(arrays: Mapping[str, np.ndarray], used: int, total: int) -> dict[str, np.ndarray]:
    """Pad every `used` rows to `total`, so that the padding falls in whole micro-batches, which the step leaves out."""

    def pad(rows: np.ndarray) -> np.ndarray:
        padded = np.zeros((len(rows) // used, total, *rows.shape[1:]), rows.dtype)
        padded[:, :used] = rows.reshape(-1, used, *rows.shape[1:])
        return padded.reshape(-1, *rows.shape[1:])

    return {name: pad(rows) for name, rows in arrays.items()}
