"""Coordination between the hosts of a job. With one host, every operation is local and needs no coordinator."""

import contextlib
import importlib.util
import itertools
import json
import logging
import signal
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax
from jax._src.distributed import global_state  # JAX has no public name for it; Orbax uses this one too.

from blankverse.configs.schema import ClusterConfig
from blankverse.distributed.cluster import Cluster, detect_cluster
from blankverse.distributed.watchdog import Watchdog
from blankverse.errors import RunError, UserError, first_cause

logger = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

_FOREVER_MS = 2**31 - 1  # The watchdog ends a wait that is too long.
_runs_in_this_process = itertools.count()


class Hosts:
    """The hosts of a job. Every host must call the methods that exchange JSON values in the same order.

    `index` is the process id given to `jax.distributed`, which is also the scheduler's number for the host. Host 0 is
    therefore the coordinator, and the one that JAX lets write the compilation cache. On a TPU pod,
    `jax.process_index()` is a different number, taken from the chips' place in the slice: use it only for devices.
    """

    def __init__(self, watchdog: Watchdog | None = None, store: Any = None, prefix: str = "") -> None:
        self.index: int = 0 if store is None else global_state.process_id
        self.count: int = 1 if store is None else global_state.num_processes
        self._watchdog, self._store, self._prefix = watchdog, store, prefix
        self._round = 0

    @property
    def is_primary(self) -> bool:
        """Whether this is host 0, which prepares the data and writes the log."""
        return self.index == 0

    def set_activity(self, activity: str, step: int | None = None) -> None:
        """Begin an activity, worded to complete "it failed while ...". One with a step has the shorter time limit."""
        if self._watchdog is not None:
            self._watchdog.set_activity(activity, step)

    def on_failure(self, report: Callable[[str], None]) -> None:
        """Give `report` the message, and a few seconds, if the process is ended without unwinding its stack."""
        if self._watchdog is not None:
            self._watchdog.on_failure = report

    def gather_and_broadcast(self, value: T, combine: Callable[[list[T]], R]) -> R:
        """Gather every host's value, apply `combine` on the primary host, and return its result on every host."""
        if self._store is None:
            return combine([value])
        self._round += 1
        prefix = f"{self._prefix}/{self._round}"
        self._store.key_value_set(f"{prefix}/{self.index}", json.dumps(value))
        if not self.is_primary:
            return self._get(f"{prefix}/result")
        result = json.dumps(combine([self._get(f"{prefix}/{index}") for index in range(self.count)]))
        self._store.key_value_set(f"{prefix}/result", result)
        self._store.key_value_delete(f"{self._prefix}/{self._round - 1}/")  # Every host has read the last round.
        return json.loads(result)  # The round trip gives the primary host the same types as the others.

    def run_on_primary(self, work: Callable[[], R]) -> R:
        """Wait for all hosts, run `work` on the primary host, and return its result on every host."""
        return self.gather_and_broadcast(None, lambda _: work())

    def require_same(self, what: str, values: Mapping[str, Any], hint: str) -> None:
        """Raise `UserError` if any of `values` differs between the hosts."""

        def compare(all_values: list[dict[str, Any]]) -> None:
            first = all_values[0]
            for index, own in enumerate(all_values):
                for key in (key for key in first | own if first.get(key) != own.get(key)):
                    raise UserError(
                        f"the hosts do not share {what}: {key} is {json.dumps(first.get(key))} on host 0 and "
                        f"{json.dumps(own.get(key))} on host {index}. {hint}"
                    )

        self.gather_and_broadcast(dict(values), compare)

    @contextlib.contextmanager
    def abort_on_error(self) -> Iterator[None]:
        """End every host's process if the block raises on any host, since a host in a collective cannot be unwound."""
        try:
            yield
        except BaseException as error:
            if self._watchdog is not None and self.count > 1:
                self._watchdog.fail(error)
            raise

    def _get(self, key: str) -> Any:
        return json.loads(self._store.blocking_key_value_get(key, _FOREVER_MS))


@contextlib.contextmanager
def initialize_distributed(config: ClusterConfig) -> Iterator[Hosts]:
    """Connect to the job's other hosts, if there are any, and run the watchdog for the duration of the block."""
    prefix = f"blankverse/{next(_runs_in_this_process)}"
    cluster = None if jax.distributed.is_initialized() else detect_cluster(config)
    if cluster is not None:
        _connect(cluster, config)
    store = global_state.client if global_state.num_processes > 1 else None
    if store is None and config.stall_seconds is None:
        yield Hosts()
        return
    watchdog = Watchdog(config, store, f"{prefix}/health", global_state.process_id)
    hosts = Hosts(watchdog, store, prefix)
    package_logger = logging.getLogger("blankverse")
    level = package_logger.level
    if not hosts.is_primary:
        package_logger.setLevel(logging.ERROR)
    if cluster is not None:
        logger.info("Joined %d hosts, as found from %s", hosts.count, cluster.name)
    try:
        with hosts.abort_on_error():
            hosts.set_activity("starting the accelerators")
            if (spanned := jax.process_count()) != hosts.count:  # Each host would train a model of its own.
                raise UserError(
                    f"the job has {hosts.count} host(s), but its {jax.default_backend()} devices span {spanned}. "
                    "Start one process on each host of a TPU slice, and leave out cluster.coordinator there."
                )
            yield hosts
            hosts.run_on_primary(lambda: None)
    finally:
        watchdog.close()
        package_logger.setLevel(level)


def _connect(cluster: Cluster, config: ClusterConfig) -> None:
    if cluster.name == "Kubernetes" and importlib.util.find_spec("kubernetes") is None:
        raise UserError(
            "this is an indexed Kubernetes job, and finding its other pods needs `pip install kubernetes`. "
            "Or set cluster.coordinator, cluster.hosts and cluster.host."
        )
    handler = signal.getsignal(signal.SIGTERM)
    try:
        jax.distributed.initialize(
            **cluster.arguments,
            initialization_timeout=round(config.join_seconds),
            heartbeat_timeout_seconds=round(config.silence_seconds),
            shutdown_timeout_seconds=round(config.silence_seconds),
        )
    except (RuntimeError, ValueError) as error:
        raise RunError(f"cannot join the hosts found from {cluster.name}: {first_cause(error)}") from None
    # Undo JAX's SIGTERM handler, whose preemption protocol supports no other reason to stop or to save.
    with contextlib.suppress(ValueError):
        signal.signal(signal.SIGTERM, signal.SIG_DFL if handler is None else handler)
