"""A study's results: their stored form, means over seeds with 95% confidence intervals, and significance tests."""

import functools
import string
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import pydantic
from scipy import stats

from blankverse.errors import UserError
from blankverse.evaluation.studies.scaling import ScalingFit, ScalingPoint, can_fit, fit_law
from blankverse.storage.files import check_version, json_bytes, read_json, write_file

FORMAT_VERSION = 1
RESULTS = "results.json"

_ALPHA = 0.05


@dataclass(frozen=True)
class TrialResult:
    """The cost and metrics of one run.

    Attributes:
        run: The run folder, relative to the study's folder.
        seconds: The time spent in training steps.
        comparability_key: Equal for runs whose losses measure the same thing.
        scores: The metrics of the tasks and cross-tests.
    """

    arm: str
    budget: float
    seed: int
    run: str
    flops: float
    steps: int
    parameters: int
    tokens_read: int
    tokens_scored: int
    seconds: float
    loss: float | None
    comparability_key: Annotated[str, pydantic.Field(alias="yardstick")]
    scores: dict[str, float]


_STORED_TRIALS = pydantic.TypeAdapter[list[TrialResult]](Annotated[list[TrialResult], pydantic.Field(min_length=1)])


class SeedEstimate(NamedTuple):
    mean: float
    margin: float | None
    """Half the width of the confidence interval, or None if the seeds do not give one."""
    p_value: float | None = None


class ArmDifference(NamedTuple):
    metric: str
    budget: float
    arm: str
    baseline: str
    estimate: SeedEstimate
    is_significant: bool


@dataclass(frozen=True)
class StudyResults:
    trials: list[TrialResult]

    @classmethod
    def read(cls, folder: Path) -> "StudyResults":
        stored = read_json(path := folder / RESULTS)
        try:
            check_version(stored, FORMAT_VERSION, path)
            return cls(_STORED_TRIALS.validate_python(stored["outcomes"]))
        except (KeyError, TypeError, ValueError):
            raise UserError(f"{path} is corrupt. Run the same `blankverse compare` again to rewrite it.") from None

    def write(self, folder: Path) -> None:
        write_file(folder / RESULTS, json_bytes({"format_version": FORMAT_VERSION, "outcomes": self._dump_trials()}))

    def _dump_trials(self) -> list[dict[str, Any]]:
        return _STORED_TRIALS.dump_python(self.trials, by_alias=True)

    @property
    def budgets(self) -> list[float]:
        return sorted({trial.budget for trial in self.trials})

    @property
    def projected_budgets(self) -> list[float]:
        """The budgets at which a scaling law is reported: the study's own, and ten times the largest."""
        return [*self.budgets, 10 * self.budgets[-1]]

    @functools.cached_property
    def groups(self) -> dict[tuple[float, str], list[TrialResult]]:
        """The trials of each budget and arm, which differ only in their seeds."""
        groups = defaultdict(list)
        for trial in self.trials:
            groups[trial.budget, trial.arm].append(trial)
        return dict(groups)

    @functools.cached_property
    def letters(self) -> dict[str, str]:
        """A letter for each comparability key."""
        keys = dict.fromkeys(trial.comparability_key for trial in self.trials)
        return {key: string.ascii_uppercase[index % 26] * (index // 26 + 1) for index, key in enumerate(keys)}

    def collect_metrics(self, trials: Sequence[TrialResult]) -> dict[str, list[float]]:
        """Return each metric's values. A loss's name includes its letter, so that only comparable losses meet."""
        metrics = defaultdict(list)
        for trial in trials:
            loss = {} if trial.loss is None else {f"loss {self.letters[trial.comparability_key]}": trial.loss}
            for name, value in (trial.scores | loss).items():
                metrics[name].append(value)
        return dict(metrics)

    @functools.cached_property
    def differences(self) -> list[ArmDifference]:
        """Each arm's difference from the first arm that has the same metric at the same budget."""
        baselines: dict[tuple[float, str], tuple[str, list[float]]] = {}
        rows = []
        for (budget, arm), trials in self.groups.items():
            for name, values in self.collect_metrics(trials).items():
                baseline, baseline_values = baselines.setdefault((budget, name), (arm, values))
                if baseline != arm:
                    rows.append((name, budget, arm, baseline, estimate_difference(values, baseline_values)))
        verdicts = apply_holm([1.0 if estimate.p_value is None else estimate.p_value for *_, estimate in rows])
        return [ArmDifference(*row, verdict) for row, verdict in zip(rows, verdicts, strict=True)]

    @functools.cached_property
    def fits(self) -> dict[str, ScalingFit]:
        """A scaling law for each letter that has enough sizes and budgets."""
        by_letter = {letter: self.points(letter) for letter in self.letters.values()}
        return {letter: fit_law(points) for letter, points in by_letter.items() if can_fit(points)}

    def points(self, letter: str) -> list[ScalingPoint]:
        runs = (trial for trial in self.trials if self.letters[trial.comparability_key] == letter)
        return [ScalingPoint(run.parameters, run.tokens_read, run.flops, run.loss) for run in runs if run.loss]

    def to_json(self) -> dict[str, Any]:
        means = [
            {"budget": budget, "arm": arm, "figure": name, **estimate_mean(values)._asdict()}
            for (budget, arm), trials in self.groups.items()
            for name, values in self.collect_metrics(trials).items()
        ]
        differences = [
            {"figure": metric, "budget": budget, "arm": arm, "baseline": baseline}
            | {"estimate": estimate._asdict(), "is_significant": is_significant}
            for metric, budget, arm, baseline, estimate, is_significant in self.differences
        ]
        laws = {
            letter: {name: fit.interval(name) for name in ("floor", "a", "b", "alpha", "beta", "growth")}
            | {"best_size": {budget: fit.interval("best_size", budget) for budget in self.projected_budgets}}
            for letter, fit in self.fits.items()
        }
        return {"outcomes": self._dump_trials(), "means": means, "differences": differences, "laws": laws}


def estimate_mean(values: Sequence[float]) -> SeedEstimate:
    """Return the mean with its Student's t interval."""
    margin = float(stats.t.ppf(1 - _ALPHA / 2, len(values) - 1) * stats.sem(values)) if len(values) > 1 else None
    return SeedEstimate(float(np.mean(values)), margin)


def estimate_difference(values: Sequence[float], baseline: Sequence[float]) -> SeedEstimate:
    """Return the difference of the means with Welch's t-test, which allows unequal variances."""
    difference = float(np.mean(values) - np.mean(baseline))
    # All seeds may agree because each has learned only the majority class, which is no evidence of low variance.
    if min(len(values), len(baseline)) < 2 or not (np.ptp(values) or np.ptp(baseline)):
        return SeedEstimate(difference, None)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # SciPy warns if one side is constant.
        test = stats.ttest_ind(values, baseline, equal_var=False)
    low, high = test.confidence_interval(1 - _ALPHA)
    return SeedEstimate(difference, float(high - low) / 2, float(test.pvalue))


def apply_holm(p_values: Sequence[float]) -> list[bool]:
    """Return which tests are significant by the Holm-Bonferroni method, at a family-wise error rate of 5%."""
    order = np.argsort(p_values)
    passes = np.logical_and.accumulate(np.array(p_values)[order] <= _ALPHA / np.arange(len(order), 0, -1))
    return passes[np.argsort(order)].tolist()
