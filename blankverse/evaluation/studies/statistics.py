"""Means over seeds with 95% intervals, and which differences are more than the seeds' noise."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

LEVEL = 0.05


class Estimate(NamedTuple):
    mean: float
    margin: float | None
    """Half of its interval. One seed gives none."""
    p_value: float | None = None
    """For a difference: the chance of one as large, if there is none."""


def mean_of(values: Sequence[float]) -> Estimate:
    count = len(values)
    margin = stats.t.ppf(1 - LEVEL / 2, count - 1) * stats.sem(values) if count > 1 else None
    return Estimate(float(np.mean(values)), None if margin is None else float(margin))


def difference(values: Sequence[float], baseline: Sequence[float]) -> Estimate:
    """By Welch's test, which lets the two vary by different amounts."""
    gap, sides = float(np.mean(values) - np.mean(baseline)), (values, baseline)
    # Seeds may all agree because each has learned only the commonest class.
    if min(map(len, sides)) < 2 or not any(map(np.ptp, sides)):
        return Estimate(gap, None)
    variances = [np.var(side, ddof=1) / len(side) for side in sides]
    error = math.sqrt(sum(variances))
    freedom = error**4 / sum(variance**2 / (len(side) - 1) for variance, side in zip(variances, sides, strict=True))
    margin, p_value = stats.t.ppf(1 - LEVEL / 2, freedom) * error, 2 * stats.t.sf(abs(gap) / error, freedom)
    return Estimate(gap, float(margin), float(p_value))


def significant(p_values: Sequence[float]) -> list[bool]:
    """By Holm's rule, so that the chance of any false claim among them all is 5%."""
    order = np.argsort(p_values)
    passes = np.logical_and.accumulate(np.array(p_values)[order] <= LEVEL / np.arange(len(order), 0, -1))
    return passes[np.argsort(order)].tolist()
