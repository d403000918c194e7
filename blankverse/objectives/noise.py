"""Noise schedules of discrete diffusion, which training and sampling share."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

ScheduleName = Literal["linear", "cosine", "square"]


class NoiseSchedule(NamedTuple):
    """The fraction of tokens that is noise as a function of time, from 0 at time 0 to 1 at time 1."""

    level: Callable[[np.ndarray], np.ndarray]
    weight: Callable[[np.ndarray], np.ndarray]
    """The level's derivative divided by the level. With this weight, every schedule has the same expected loss."""


SCHEDULES: dict[ScheduleName, NoiseSchedule] = {
    "linear": NoiseSchedule(lambda t: t, lambda t: 1 / t),
    "cosine": NoiseSchedule(lambda t: 2 * np.sin(np.pi * t / 4) ** 2, lambda t: np.pi / 2 / np.tan(np.pi * t / 4)),
    "square": NoiseSchedule(np.square, lambda t: 2 / t),
}
