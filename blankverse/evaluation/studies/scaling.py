"""Scaling laws: loss = floor + A / parameters^alpha + B / tokens^beta (Hoffmann et al., 2022)."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

# The Huber loss is linear in residuals above 1%, so that one diverged run does not distort the fit.
_SOLVER = {"loss": "huber", "f_scale": 0.01, "gtol": 1e-12}
_RESAMPLES = 300
_BOUNDS = ([-10, -20, -20, 0.01, 0.01], [5, 10, 10, 3, 3])


class ScalingPoint(NamedTuple):
    parameters: float
    tokens: float
    flops: float
    loss: float


@dataclass(frozen=True)
class ScalingLaw:
    floor: float
    a: float
    b: float
    alpha: float
    beta: float
    cost: tuple[float, float]
    """FLOPs per token are `cost[0] * parameters ** cost[1]`, which approaches 6 * parameters for large models."""

    def loss(self, parameters: np.ndarray | float, flops: np.ndarray | float) -> np.ndarray | float:
        return self.floor + self.a / parameters**self.alpha + self.b / self.tokens(parameters, flops) ** self.beta

    def tokens(self, parameters: np.ndarray | float, flops: np.ndarray | float) -> np.ndarray | float:
        return flops / (self.cost[0] * parameters ** self.cost[1])

    @property
    def growth(self) -> float:
        """The exponent with which the compute-optimal size grows with compute."""
        return self.beta / (self.alpha + self.beta * self.cost[1])

    def best_size(self, flops: float) -> float:
        balance = self.alpha * self.a / (self.beta * self.cost[1] * self.b)
        return balance ** (self.growth / self.beta) * (flops / self.cost[0]) ** self.growth


@dataclass(frozen=True)
class ScalingFit:
    law: ScalingLaw
    resampled: Sequence[ScalingLaw]
    """The fits to bootstrap samples of the runs."""
    error: float
    """The root mean square residual, as a fraction of the loss."""

    def interval(self, name: str, *arguments: float) -> tuple[float, float, float]:
        """Return the value of one of the law's attributes or methods, and the bounds of its 95% interval."""
        members = [getattr(law, name) for law in (self.law, *self.resampled)]
        value, *samples = [method(*arguments) for method in members] if arguments else members
        return value, *np.quantile(samples, [0.025, 0.975]).tolist()


def can_fit(points: Sequence[ScalingPoint]) -> bool:
    """Return whether the runs determine the five unknowns. With one budget, the size would also fix the tokens."""
    kinds, sizes = {(point.parameters, point.flops) for point in points}, {point.parameters for point in points}
    budgets = [point.flops for point in points]
    return len(sizes) >= 3 and len(kinds) >= 6 and max(budgets) > 1.2 * min(budgets)


def fit_law(points: Sequence[ScalingPoint]) -> ScalingFit:
    sizes, tokens, flops, losses = np.log(np.array(points, float)).T
    # Center the inputs, or the coefficients would swing with every change of an exponent.
    means = sizes.mean(), tokens.mean()
    power, factor = np.polyfit(sizes, flops - tokens, 1)

    # `x` holds the logs of the floor, A and B, and then alpha and beta.
    def log_terms(x: np.ndarray, runs: np.ndarray) -> np.ndarray:
        parts = x[1] - x[3] * (sizes[runs] - means[0]), x[2] - x[4] * (tokens[runs] - means[1])
        return np.stack(np.broadcast_arrays(x[0], *parts))

    def residuals(x: np.ndarray, runs: np.ndarray) -> np.ndarray:
        return special.logsumexp(log_terms(x, runs), axis=0) - losses[runs]

    def jacobian(x: np.ndarray, runs: np.ndarray) -> np.ndarray:
        weights = special.softmax(log_terms(x, runs), axis=0)
        return np.stack([*weights, weights[1] * (means[0] - sizes[runs]), weights[2] * (means[1] - tokens[runs])], 1)

    def solve(start: Sequence[float], runs: np.ndarray) -> optimize.OptimizeResult:
        return optimize.least_squares(residuals, np.clip(start, *_BOUNDS), jacobian, _BOUNDS, args=(runs,), **_SOLVER)

    def to_law(x: np.ndarray) -> ScalingLaw:
        floor, a, b = np.exp([x[0], x[1] + x[3] * means[0], x[2] + x[4] * means[1]]).tolist()
        return ScalingLaw(floor, a, b, float(x[3]), float(x[4]), (float(np.exp(factor)), float(power)))

    all_runs = np.arange(len(points))
    lowest = losses.min()
    starts = itertools.product([lowest - 2, lowest - 0.3], [lowest - 1], [lowest - 1], [0.2, 0.8], [0.2, 0.8])
    best = min((solve(start, all_runs) for start in starts), key=lambda result: result.cost)
    draws = np.random.default_rng(0).choice(all_runs, (20 * _RESAMPLES, len(points)))
    usable = itertools.islice((runs for runs in draws if can_fit([points[run] for run in runs])), _RESAMPLES)
    resampled = [to_law(solve(best.x, runs).x) for runs in usable] or [to_law(best.x)]
    return ScalingFit(to_law(best.x), resampled, float(np.sqrt(np.mean(best.fun**2))))
