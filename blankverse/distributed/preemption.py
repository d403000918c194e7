"""Stopping on SIGTERM or Ctrl-C, and agreeing between hosts on the step at which to stop or to save."""

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from signal import Signals
from types import FrameType

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from blankverse.distributed.hosts import Hosts

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@dataclass
class StopRequest:
    by: Signals | None = None
    """The signal that this process has received, if any."""


@contextlib.contextmanager
def catch_stop_signals() -> Iterator[StopRequest]:
    """Record SIGTERM and Ctrl-C instead of exiting, so that the loop can save between steps.

    A second Ctrl-C exits at once. A second SIGTERM does not, since schedulers often send several.
    """
    request = StopRequest()

    def handle(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and request.by == signal.SIGINT:
            raise KeyboardInterrupt
        request.by = Signals(number)

    can_handle = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in _SIGNALS if can_handle}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


class StopSync:
    """Turns one host's signal, or its timer for a save, into a decision that every host takes after the same step.

    The requests merge in a tiny collective that is queued before each step. Reading its result, once that step has been
    queued too, waits only for the previous step, so the devices are never idle. One host needs no collective.
    """

    def __init__(self, request: StopRequest, is_save_due: Callable[[], bool], mesh: Mesh, hosts: Hosts) -> None:
        self._request, self._is_save_due = request, is_save_due
        self._is_single_host = hosts.count == 1
        self._sharding, self._shape = NamedSharding(mesh, PartitionSpec(mesh.axis_names)), (mesh.size, 2)
        self._reduce = jax.jit(functools.partial(jnp.max, axis=0), out_shardings=NamedSharding(mesh, PartitionSpec()))
        self._placed: dict[tuple[int, bool], Array] = {}
        self._agreed: Array | list[int] = [hosts.gather_and_broadcast(int(request.by or 0), max), 0]

    def exchange(self) -> None:
        """Queue the collective. Call this before each step."""
        if self._is_single_host:
            return
        own = (int(self._request.by or 0), self._is_save_due())
        if own not in self._placed:
            self._placed[own] = jax.make_array_from_callback(
                self._shape, self._sharding, lambda _: np.array([own], np.int32)
            )
        self._agreed = self._reduce(self._placed[own])

    @property
    def signal(self) -> Signals | None:
        """The signal on which all hosts are to stop, if any."""
        if self._is_single_host:
            return self._request.by
        number = int(np.asarray(self._agreed)[0])
        return Signals(number) if number else None

    @property
    def wants_save(self) -> bool:
        return self._is_save_due() if self._is_single_host else bool(np.asarray(self._agreed)[1])
