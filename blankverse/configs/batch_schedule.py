"""The batch size of each step of a phase."""

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from blankverse.configs.schema import Config


@dataclass(frozen=True)
class BatchSchedule:
    """A constant batch size, which a ramp may precede.

    The ramp takes each multiple of `ramp_from` below `size` for an equal number of steps. Those sizes do not depend on
    `train.microbatches`, which may therefore still change on resume.

    Attributes:
        start: The step after which the ramp begins.
        last_step: The end of the phase, if it is known.
    """

    size: int
    ramp_from: int = 0
    ramp_steps: int = 0
    start: int = 0
    last_step: int | None = None

    @classmethod
    def from_config(cls, config: Config, start: int) -> Self:
        train = config.train
        if train.ramp_from is None or train.ramp_from == train.batch_size:
            return cls(train.batch_size, start=start)
        # The mean of the ramp's sizes is half of the full size.
        steps = train.ramp_steps or math.ceil(2 * (train.ramp_tokens or 0) / (train.batch_size * config.data.seq_len))
        return cls(train.batch_size, train.ramp_from, steps, start)

    def until(self, last_step: int) -> Self:
        return replace(self, last_step=last_step)

    @property
    def ramp_end(self) -> int:
        return self.start + self.ramp_steps

    def at(self, step: int) -> int:
        if step > self.ramp_end or not self.ramp_steps:
            return self.size
        return self.ramp_from * (1 + (step - self.start - 1) * len(self._ramp_ends) // self.ramp_steps)

    def rows(self, after: int, through: int) -> int:
        """Count the rows of the steps in (after, through]."""
        # Each size of the ramp adds `ramp_from` rows, which the steps before it lack.
        lacking = sum(min(through, end) - min(after, end) for end in self._ramp_ends)
        return (through - after) * self.size - lacking * self.ramp_from

    def steps_for(self, rows: int) -> int:
        """Return the fewest steps from `start` on that hold this many rows."""
        steps = range(self.ramp_steps + rows // self.size + 2)
        return bisect.bisect_left(steps, rows, key=lambda count: self.rows(self.start, self.start + count))

    def intervals(self, first_step: int, last_step: int) -> Iterator[tuple[int, int]]:
        """Divide a range of steps, with both ends included, into ranges of one batch size."""
        for end in (*self._ramp_ends, last_step):
            if first_step <= (end := min(end, last_step)):
                yield first_step, end
                first_step = end + 1

    @property
    def _ramp_ends(self) -> list[int]:
        """The last step at each size below the full one."""
        count = self.size // self.ramp_from - 1 if self.ramp_steps else 0
        return [self.start - (-index * self.ramp_steps // count) for index in range(1, count + 1)]
