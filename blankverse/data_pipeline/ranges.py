"""Disjoint ranges of integers, and their members numbered from 0 as if the ranges were laid end to end."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Bool, Int

Integers = Int[np.ndarray, " _"]


class Ranges:
    def __init__(self, bounds: Int[np.ndarray, "ranges 2"]) -> None:
        """There is at least one range, and they are in order."""
        self.bounds, (self.starts, self.stops) = bounds, bounds.T
        self._before = np.append(0, np.cumsum(self.stops - self.starts))

    @classmethod
    def joined(cls, parts: Iterable["Ranges"]) -> "Ranges":
        return cls(np.concatenate([part.bounds for part in parts]))

    def count_below(self, values: Integers) -> Integers:
        """How many members are less than each value. For a member, that is its number."""
        at = np.maximum(self.starts.searchsorted(values, "right") - 1, 0)
        return self._before[at] + np.clip(values, self.starts[at], self.stops[at]) - self.starts[at]

    def overlap(self, starts: Integers, stops: Integers) -> Bool[np.ndarray, " _"]:
        """Whether each [start, stop) holds a member."""
        return self.count_below(stops) > self.count_below(starts)

    def locate(self, numbers: Integers) -> tuple[Integers, Integers, Integers]:
        """Return the bounds, in numbers, of the range that each number is in, and its members' offset from them."""
        at = self._before.searchsorted(numbers, "right") - 1
        return self._before[at], self._before[at + 1], self.starts[at] - self._before[at]
