"""Scaling laws: loss = floor + A / parameters^alpha + B / tokens^beta (Hoffmann et al., 2022)."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

# A residual of over 1% counts less than its square, so that one unlucky run does not bend the law.
_HUBER = 0.01
_RESAMPLES = 300
_BOUNDS = ([-10, -20, -20, 0.01, 0.01], [5, 10, 10, 3, 3])


class Point(NamedTuple):
    parameters: float
    tokens: float
    flops: float
    loss: float


@dataclass(frozen=True)
class Law:
    floor: float
    a: float
    b: float
    alpha: float
    beta: float
    cost: tuple[float, float]
    """A token's FLOPs are the first times the parameters to the power of the second: 6 and 1, for large models."""

    def loss(self, parameters: np.ndarray | float, flops: np.ndarray | float) -> np.ndarray | float:
        return self.floor + self.a / parameters**self.alpha + self.b / self.tokens(parameters, flops) ** self.beta

    def tokens(self, parameters: np.ndarray | float, flops: np.ndarray | float) -> np.ndarray | float:
        return flops / (self.cost[0] * parameters ** self.cost[1])

    @property
    def growth(self) -> float:
        """The best size goes as this power of the compute."""
        return self.beta / (self.alpha + self.beta * self.cost[1])

    def best_size(self, flops: float) -> float:
        balance = self.alpha * self.a / (self.beta * self.cost[1] * self.b)
        return balance ** (self.growth / self.beta) * (flops / self.cost[0]) ** self.growth


@dataclass(frozen=True)
class Fit:
    law: Law
    resampled: Sequence[Law]
    """The same fit, on runs drawn with replacement."""
    error: float
    """The root mean square of the residuals, as a share of the loss."""

    def interval(self, name: str, *arguments: float) -> tuple[float, float, float]:
        """An attribute or a method of the law, and the bounds of its 95% interval."""
        first, *others = (getattr(law, name) for law in (self.law, *self.resampled))
        first, others = (first(*arguments), [one(*arguments) for one in others]) if arguments else (first, others)
        return first, *np.quantile(others, [0.025, 0.975]).tolist()


def can_fit(points: Sequence[Point]) -> bool:
    """Five unknowns need more than five kinds of run. At one budget, a model's size would also fix its tokens."""
    kinds, sizes = {(point.parameters, point.flops) for point in points}, {point.parameters for point in points}
    budgets = [point.flops for point in points]
    return len(sizes) >= 3 and len(kinds) >= 6 and max(budgets) > 1.2 * min(budgets)


def fit_law(points: Sequence[Point]) -> Fit:
    sizes, tokens, flops, losses = np.log(np.array(points, float)).T
    # About their means, or the coefficients would swing with every change of an exponent.
    centres = sizes.mean(), tokens.mean()
    power, factor = np.polyfit(sizes, flops - tokens, 1)

    def terms(x: np.ndarray, runs: np.ndarray) -> np.ndarray:
        parts = x[1] - x[3] * (sizes[runs] - centres[0]), x[2] - x[4] * (tokens[runs] - centres[1])
        return np.stack(np.broadcast_arrays(x[0], *parts))

    def residuals(x: np.ndarray, runs: np.ndarray) -> np.ndarray:
        return special.logsumexp(terms(x, runs), axis=0) - losses[runs]

    def slopes(x: np.ndarray, runs: np.ndarray) -> np.ndarray:
        shares = special.softmax(terms(x, runs), axis=0)
        return np.stack([*shares, shares[1] * (centres[0] - sizes[runs]), shares[2] * (centres[1] - tokens[runs])], 1)

    def solved(start: Sequence[float], runs: np.ndarray) -> optimize.OptimizeResult:
        return optimize.least_squares(
            residuals, np.clip(start, *_BOUNDS), slopes, _BOUNDS, loss="huber", f_scale=_HUBER, gtol=1e-12, args=(runs,)
        )

    def law(x: np.ndarray) -> Law:
        floor, a, b = np.exp([x[0], x[1] + x[3] * centres[0], x[2] + x[4] * centres[1]]).tolist()
        return Law(floor, a, b, float(x[3]), float(x[4]), (float(np.exp(factor)), float(power)))

    every, least = np.arange(len(points)), losses.min()
    starts = itertools.product([least - 2, least - 0.3], [least - 1], [least - 1], [0.2, 0.8], [0.2, 0.8])
    best = min((solved(start, every) for start in starts), key=lambda result: result.cost)
    draws = (runs for runs in np.random.default_rng(0).choice(every, (20 * _RESAMPLES, len(every))))
    usable = itertools.islice((runs for runs in draws if can_fit([points[at] for at in runs])), _RESAMPLES)
    return Fit(
        law(best.x),
        [law(solved(best.x, runs).x) for runs in usable] or [law(best.x)],
        float(np.sqrt(np.mean(best.fun**2))),
    )
