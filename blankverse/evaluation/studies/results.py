"""What a study has found, as it is stored, and its statistics."""

import functools
import math
import string
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydantic
from scipy import stats

from blankverse.errors import UserError
from blankverse.evaluation.studies.scaling import Fit, Point, can_fit, fit_law
from blankverse.storage.files import check_version, json_bytes, read_json, write_file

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


FORMAT_VERSION = 1
RESULTS = "results.json"


@dataclass(frozen=True)
class Outcome:
    arm: str
    budget: float
    seed: int
    run: str
    """Within the study's folder."""
    flops: float
    steps: int
    parameters: int
    tokens_read: int
    tokens_scored: int
    seconds: float
    """In training steps."""
    loss: float | None
    yardstick: str
    scores: dict[str, float]
    """By task or cross-test, and figure."""


@dataclass(frozen=True)
class Difference:
    figure: str
    budget: float
    arm: str
    baseline: str
    estimate: Estimate
    is_significant: bool


@dataclass(frozen=True)
class Results:
    outcomes: Sequence[Outcome]

    @classmethod
    def read(cls, folder: Path) -> "Results":
        stored = read_json(path := folder / RESULTS)
        try:
            check_version(stored, FORMAT_VERSION, path)
            return cls(
                pydantic.TypeAdapter(pydantic.conlist(Outcome, min_length=1)).validate_python(stored["outcomes"])
            )
        except (KeyError, TypeError, ValueError):
            raise UserError(f"{path} is damaged. Run the same `blankverse compare` again, which rewrites it.") from None

    def write(self, folder: Path) -> None:
        stored = {"format_version": FORMAT_VERSION, "outcomes": list(map(asdict, self.outcomes))}
        write_file(folder / RESULTS, json_bytes(stored))

    @functools.cached_property
    def cells(self) -> dict[tuple[float, str], list[Outcome]]:
        """The seeds of each budget and arm."""
        cells = defaultdict(list)
        for outcome in self.outcomes:
            cells[outcome.budget, outcome.arm].append(outcome)
        return dict(cells)

    @functools.cached_property
    def letters(self) -> dict[str, str]:
        """A name for each yardstick."""
        yardsticks = dict.fromkeys(outcome.yardstick for outcome in self.outcomes)
        return {one: string.ascii_uppercase[at % 26] * (at // 26 + 1) for at, one in enumerate(yardsticks)}

    def figures(self, outcomes: Sequence[Outcome]) -> dict[str, list[float]]:
        """Each over the seeds. A loss is named by its yardstick, so it meets only those that measure the same."""
        figures = defaultdict(list)
        for outcome in outcomes:
            own = {} if outcome.loss is None else {f"loss {self.letters[outcome.yardstick]}": outcome.loss}
            for name, value in (outcome.scores | own).items():
                figures[name].append(value)
        return dict(figures)

    @functools.cached_property
    def differences(self) -> list[Difference]:
        """Of each arm from the first that has the same figure at the same budget."""
        firsts: dict[tuple[float, str], tuple[str, list[float]]] = {}
        found = []
        for (budget, arm), outcomes in self.cells.items():
            for name, values in self.figures(outcomes).items():
                baseline, others = firsts.setdefault((budget, name), (arm, values))
                found += [(name, budget, arm, baseline, difference(values, others))] * (baseline != arm)
        verdicts = significant([1.0 if one[-1].p_value is None else one[-1].p_value for one in found])
        return [Difference(*one, verdict) for one, verdict in zip(found, verdicts, strict=True)]

    @functools.cached_property
    def fits(self) -> dict[str, Fit]:
        """For each yardstick that has enough sizes and budgets."""
        points = {letter: self.points(letter) for letter in self.letters.values()}
        return {letter: fit_law(own) for letter, own in points.items() if can_fit(own)}

    def points(self, letter: str) -> list[Point]:
        own = (one for one in self.outcomes if self.letters[one.yardstick] == letter)
        return [Point(one.parameters, one.tokens_read, one.flops, one.loss) for one in own if one.loss]

    def to_json(self) -> dict[str, Any]:
        means = [
            {"budget": budget, "arm": arm, "figure": name, **mean_of(values)._asdict()}
            for (budget, arm), outcomes in self.cells.items()
            for name, values in self.figures(outcomes).items()
        ]
        differences = [asdict(one) | {"estimate": one.estimate._asdict()} for one in self.differences]
        laws = {
            letter: {name: fit.interval(name) for name in ("floor", "a", "b", "alpha", "beta", "growth")}
            | {"best_size": {budget: fit.interval("best_size", budget) for budget in self.budgets()}}
            for letter, fit in self.fits.items()
        }
        return {"outcomes": list(map(asdict, self.outcomes)), "means": means, "differences": differences, "laws": laws}

    def budgets(self) -> list[float]:
        budgets = sorted({outcome.budget for outcome in self.outcomes})
        return [*budgets, 10 * budgets[-1]]
