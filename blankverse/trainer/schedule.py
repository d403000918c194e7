"""Learning-rate schedules. They run on the host, so a longer run reuses the compiled step."""

import math
from dataclasses import dataclass, field
from typing import Self

from blankverse.checkpoint.metadata import RunMetadata
from blankverse.configs.schema import OptimizerConfig
from blankverse.configs.settings import resolve_count
from blankverse.data_pipeline.sampling.mixture import BranchPoint


@dataclass(frozen=True)
class LearningRateSchedule:
    """A linear warm-up and a decay, for a run of `steps` updates that starts at `origin`."""

    config: OptimizerConfig
    steps: int
    origin: BranchPoint = field(default_factory=BranchPoint)

    @classmethod
    def from_metadata(cls, metadata: RunMetadata) -> Self:
        return cls(metadata.config.optimizer, metadata.config.train.steps, metadata.origin)

    @property
    def warmup(self) -> int:
        return resolve_count(self.config.warmup, self.steps)

    @property
    def decay_start(self) -> int:
        """The last step at the peak."""
        if self.config.schedule == "cooldown":
            return self.origin.step
        if self.config.schedule == "wsd":
            return max(self.warmup, 1, self.steps - resolve_count(self.config.cooldown, self.steps))
        return max(self.warmup, 1)

    def __call__(self, step: int) -> float:
        """Return the learning rate of an update. Steps count from 1."""
        peak, final = self.config.learning_rate, self.config.final_ratio
        if self.config.schedule == "cooldown":
            peak = self.origin.learning_rate
        elif step <= self.decay_start:
            return peak * min(1.0, step / max(self.warmup, 1))
        if self.config.schedule == "inverse_sqrt":
            return peak * math.sqrt(self.decay_start / step)
        progress = min(1.0, (step - self.decay_start) / max(self.steps - self.decay_start, 1))
        remaining = (1 + math.cos(math.pi * progress)) / 2 if self.config.schedule == "cosine" else 1 - progress
        return peak * (final + (1 - final) * remaining)


def describe_extension(old: LearningRateSchedule, new: LearningRateSchedule, step: int) -> str:
    """Describe what raising `train.steps` does to the schedule of a run that has made `step` updates."""
    heading = f"train.steps rises from {old.steps:,} to {new.steps:,}"
    changes = []
    if new.warmup != old.warmup:
        changes.append(f"the warm-up ends at step {new.warmup:,} instead of {old.warmup:,}")
    if new.config.schedule != "inverse_sqrt":
        changes.append(f"the {new.config.schedule} decay runs from step {new.decay_start:,} to {new.steps:,}")
    if not changes:
        return f"{heading}; the inverse_sqrt schedule is unchanged"
    changes.append(f"step {step + 1:,} has learning rate {new(step + 1):.3g} instead of {old(step + 1):.3g}")
    return f"{heading}, which changes the schedule: {'; '.join(changes)}"
