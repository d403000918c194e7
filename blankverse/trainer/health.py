"""The health of a job's machines: their memory, and whether one of them is slow."""

import os
import resource
import socket
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from blankverse.distributed.hosts import Hosts
from blankverse.distributed.stragglers import PROBE_SECONDS, HostTiming, StragglerWarnings
from blankverse.trainer.metrics import Metrics
from blankverse.trainer.throughput import time_matmul

_PROBE_SIZE = 4096  # Two matrices of 32 MiB, at a time when the step's activations have been freed.


class HostMonitor:
    """Compares the hosts at each logged step. Every host must make the same calls."""

    def __init__(self, hosts: Hosts) -> None:
        self._hosts, self._warnings = hosts, StragglerWarnings()
        self._probed_at, self._is_probe_due = time.monotonic(), False
        self._is_warm = False  # The first interval includes the filling of each host's caches.

    def check(self, mesh: Mesh, dtype: np.dtype, input_wait: float, step_seconds: float) -> Metrics:
        """Warn of any slow host, and return the memory of the fullest device."""
        # A CPU's virtual devices share their cores with everything else, so their speed says nothing.
        timed = [device for device in mesh.local_devices if self._is_probe_due and device.platform != "cpu"]
        timing = HostTiming(socket.gethostname(), input_wait, [time_matmul(one, dtype, _PROBE_SIZE) for one in timed])

        def combine(reports: list[Any]) -> tuple[bool, list[int]]:
            if self._is_warm:
                self._warnings.check([HostTiming(*report[0]) for report in reports], step_seconds)
            if is_due := mesh.size > 1 and time.monotonic() - self._probed_at >= PROBE_SECONDS:
                self._probed_at = time.monotonic()
            return is_due, np.max([report[1] for report in reports], axis=0).tolist()

        own = timing, measure_memory(mesh.local_devices)
        self._is_probe_due, (in_use, peak) = self._hosts.gather_and_broadcast(own, combine)
        self._is_warm = True
        return {"memory_bytes": in_use, "peak_memory_bytes": peak}


def measure_memory(devices: Sequence[jax.Device]) -> tuple[int, int]:
    """Return the bytes in use on the fullest device, now and at the peak. A CPU's are those of the process."""
    if stats := [own for device in devices if (own := device.memory_stats())]:
        return max(own["bytes_in_use"] for own in stats), max(own["peak_bytes_in_use"] for own in stats)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform != "linux":
        return peak, peak
    in_use = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return in_use, max(in_use, 1024 * peak)
