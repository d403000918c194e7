"""Naming the host that the others wait for.

Collectives keep the hosts in lockstep, so all have the same step time. The slow one shows only in what it does alone:
reading its rows, and a matmul on its own devices.
"""

import logging
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

logger = logging.getLogger(__name__)

PROBE_SECONDS = 600.0
"""The time between two timings of the devices, and between two warnings about one host."""

_MIN_INPUT_SHARE = 0.2
_MAX_DEVICE_RATIO = 0.8
_MAX_NAMED = 3


class HostTiming(NamedTuple):
    """One host's times since the last log.

    Attributes:
        name: Its host name.
        input_wait: The seconds per step that it waited for its rows.
        device_flops: The FLOP/s of each of its accelerators, if they were timed.
    """

    name: str
    input_wait: float
    device_flops: Sequence[float] = ()


def find_stragglers(timings: Sequence[HostTiming], step_seconds: float) -> Iterator[tuple[int, str]]:
    """Yield the index of each host that is far behind the median, with the evidence."""
    usual_wait = statistics.median_low(timing.input_wait for timing in timings)
    usual_flops = statistics.median_high([flops for timing in timings for flops in timing.device_flops] or [0.0])
    for index, (_, wait, device_flops) in enumerate(timings):
        if wait - usual_wait > _MIN_INPUT_SHARE * step_seconds:
            yield index, f"it waited {wait:.3g} s per step for its rows, and the median host {usual_wait:.3g} s"
        elif (slowest := min(device_flops, default=math.inf)) < _MAX_DEVICE_RATIO * usual_flops:
            device = list(device_flops).index(slowest)
            yield index, f"its device {device} runs a matmul at {slowest / usual_flops:.0%} of the median speed"


class StragglerWarnings:
    def __init__(self) -> None:
        self._warned_at: dict[int, float] = {}

    def check(self, timings: Sequence[HostTiming], step_seconds: float) -> None:
        now = time.monotonic()
        slow = find_stragglers(timings, step_seconds)
        new = [(index, why) for index, why in slow if now - self._warned_at.get(index, -math.inf) >= PROBE_SECONDS]
        self._warned_at |= {index: now for index, _ in new}
        for index, why in new[:_MAX_NAMED]:
            logger.warning("host %d (%s) is slow: %s", index, timings[index].name, why)
        if new[_MAX_NAMED:]:
            logger.warning("these hosts are slow too: %s", ", ".join(str(index) for index, _ in new[_MAX_NAMED:]))
