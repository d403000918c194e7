"""Learning rate schedules. They run on the host, so a longer run reuses the compiled step.

Progress is counted in tokens, which is the same as in steps wherever the batch does not change.
"""

import bisect
import math
from collections.abc import Callable
from typing import NamedTuple, Self

from blankverse.checkpoint.metadata import RunMetadata
from blankverse.configs.schema import Config, OptimizerConfig
from blankverse.configs.settings import resolve_count
from blankverse.configs.timeline import SCHEDULE_KEYS, Timeline
from blankverse.data_pipeline.sampling.mixture import BranchPoint

_DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "one_minus_sqrt": lambda progress: 1 - math.sqrt(progress),
}
"""The fraction of a decay that remains, given its progress from 0 to 1."""


class Curve(NamedTuple):
    """One warmup and decay, over the steps after `start` up to `end`."""

    config: OptimizerConfig
    start: int
    start_rate: float
    warmup_end: int
    decay_start: int
    """The last step at the peak."""
    end: int


class LearningRateSchedule:
    """The learning rate of each step of a run. Each phase that sets the rate or its schedule begins a new curve."""

    def __init__(self, config: Config, origin: BranchPoint | None = None) -> None:
        self.timeline, self.steps = Timeline(config), config.train.steps
        origin, (first, *later) = origin or BranchPoint(), self.timeline.phases
        # Each curve's settings, by the step after which it starts.
        starts = {0: first.config.optimizer}
        if first.config.optimizer.schedule == "cooldown":  # A branch's own, which replaces every earlier curve.
            starts = {origin.step: self.timeline.at(origin.step + 1).config.optimizer}
            later = [phase for phase in later if phase.first_step > origin.step + 1]
        starts |= {one.first_step - 1: one.config.optimizer for one in later if SCHEDULE_KEYS & one.changes.keys()}
        used_rates = {int(step): rate for step, rate in origin.rates.items()} | {origin.step: origin.learning_rate}
        self._curves: list[Curve] = []
        for start, optimizer in starts.items():
            # A cooldown interrupts the curve before it, as a branch interrupts its parent's.
            ends = [step for step in starts if step > start and starts[step].schedule != "cooldown"]
            if optimizer.schedule == "cooldown":
                ends = [step for step in starts if step > start]
            rate = used_rates[start] if start in used_rates else self(start) if start else 0.0
            self._curves.append(self._make_curve(optimizer, start, rate, min(ends, default=self.steps)))

    @classmethod
    def from_metadata(cls, metadata: RunMetadata) -> Self:
        return cls(metadata.config, metadata.origin)

    def curve(self, step: int) -> Curve:
        return next((curve for curve in reversed(self._curves) if curve.start < step), self._curves[0])

    def __call__(self, step: int) -> float:
        """Return the learning rate of an update. Steps count from 1."""
        config, start, start_rate, warmup_end, decay_start, end = self.curve(step)
        peak = start_rate if config.schedule == "cooldown" else config.learning_rate
        if step <= warmup_end:
            return start_rate + (peak - start_rate) * self._progress(start, warmup_end, step)
        if step <= decay_start or config.schedule == "constant":
            return peak
        if config.schedule == "inverse_sqrt":
            return peak * math.sqrt(self.timeline.tokens_after(decay_start) / self.timeline.tokens_after(step))
        decay = _DECAYS[config.cooldown_shape if config.schedule in ("wsd", "cooldown") else config.schedule]
        return peak * (config.final_ratio + (1 - config.final_ratio) * decay(self._progress(decay_start, end, step)))

    def _progress(self, start: int, end: int, step: int) -> float:
        first, last, now = map(self.timeline.tokens_after, (start, max(end, start + 1), step))
        return min(1.0, (now - first) / (last - first))

    def _make_curve(self, config: OptimizerConfig, start: int, start_rate: float, end: int) -> Curve:
        if config.schedule == "cooldown":
            return Curve(config, start, start_rate, start, start, end)
        warmup = self._count_steps(config.warmup, config.warmup_tokens, start, end)
        # A run's first step is at the peak even with no warmup.
        decay_start = max(start + warmup, 1)
        if config.schedule == "wsd":
            decay_start = max(decay_start, end - self._count_steps(config.cooldown, config.cooldown_tokens, end, start))
        return Curve(config, start, start_rate, start + warmup, decay_start, end)

    def _count_steps(self, length: float, tokens: int | None, edge: int, other_edge: int) -> int:
        """Convert a length to steps, counted from one edge of a curve toward the other."""
        steps, direction = abs(other_edge - edge), 1 if other_edge >= edge else -1

        def distance(count: int) -> int:
            return abs(self.timeline.tokens_after(edge + direction * count) - self.timeline.tokens_after(edge))

        if tokens is None and (length >= 1 or distance(steps) == steps * distance(min(1, steps))):
            return resolve_count(length, steps)
        wanted = length * distance(steps) if tokens is None else tokens
        return bisect.bisect_left(range(steps), wanted, key=distance)


def describe_extension(old: LearningRateSchedule, new: LearningRateSchedule, step: int) -> str:
    """Describe what another length, or other phases, do to the schedule of a run that has made `step` updates."""
    heading = "The list of phases is new"
    if new.steps != old.steps:
        heading = f"train.steps {'rises' if new.steps > old.steps else 'falls'} from {old.steps:,} to {new.steps:,}"
    before, curve, changes = old.curve(step + 1), new.curve(step + 1), []
    if curve.warmup_end != before.warmup_end and curve.start == before.start:
        changes.append(f"the warmup ends at step {curve.warmup_end:,} instead of {before.warmup_end:,}")
    if curve.config.schedule not in ("inverse_sqrt", "constant"):
        changes.append(f"the {curve.config.schedule} decay runs from step {curve.decay_start:,} to {curve.end:,}")
    if not changes:
        return f"{heading}; the {curve.config.schedule} schedule is unchanged"
    changes.append(f"step {step + 1:,} has learning rate {new(step + 1):.3g} instead of {old(step + 1):.3g}")
    return f"{heading}, which changes the schedule: {'; '.join(changes)}"
