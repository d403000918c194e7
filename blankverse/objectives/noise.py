"""How the share of tokens that is noise grows with time, from 0 at 0 to 1 at 1."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

ScheduleName = Literal["linear", "cosine", "square"]


class NoiseSchedule(NamedTuple):
    level: Callable[[np.ndarray], np.ndarray]
    weight: Callable[[np.ndarray], np.ndarray]
    """The level's slope over the level. Under it, every schedule has the same expected loss."""


SCHEDULES: dict[ScheduleName, NoiseSchedule] = {
    "linear": NoiseSchedule(lambda t: t, lambda t: 1 / t),
    "cosine": NoiseSchedule(lambda t: 2 * np.sin(np.pi * t / 4) ** 2, lambda t: np.pi / 2 / np.tan(np.pi * t / 4)),
    "square": NoiseSchedule(np.square, lambda t: 2 / t),
}
