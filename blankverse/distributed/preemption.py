"""A stop or a save that one host asks for, made into a decision that all take after the same step."""

import functools
import signal
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array


class Requests(NamedTuple):
    stop: signal.Signals | None = None
    save: bool = False


class StopSync:
    """The hosts' requests meet in a tiny collective that is queued before each step.

    Reading it after that step has been queued too waits only for the step before, so the devices never fall idle.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._sharding, self._shape = NamedSharding(mesh, PartitionSpec(mesh.axis_names)), (mesh.size, 2)
        self._count = jax.jit(functools.partial(jnp.max, axis=0), out_shardings=NamedSharding(mesh, PartitionSpec()))
        self._placed: dict[Requests, Array] = {}
        self._result: Array | None = None

    def cast(self, own: Requests) -> None:
        if own not in self._placed:
            paper = np.array([[own.stop or 0, own.save]], np.int32)
            self._placed[own] = jax.make_array_from_callback(self._shape, self._sharding, lambda _: paper)
        self._result = self._count(self._placed[own])

    def result(self) -> Requests:
        stop, save = np.asarray(self._result).tolist()
        return Requests(signal.Signals(stop) if stop else None, bool(save))
