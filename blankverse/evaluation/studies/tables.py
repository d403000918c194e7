"""A study's results as tables, for the terminal and the report."""

from collections.abc import Callable

import numpy as np

from blankverse.display import Table, format_number
from blankverse.evaluation.studies.results import ArmDifference, SeedEstimate, StudyResults, estimate_mean
from blankverse.evaluation.studies.scaling import ScalingFit

_COST_FORMATS: dict[str, Callable[[float], str]] = {
    "flops": "{:.3g}".format,
    "parameters": format_number,
    "steps": "{:,.0f}".format,
    "tokens_read": format_number,
    "tokens_scored": format_number,
    "seconds": "{:,.0f}".format,
}


def make_tables(results: StudyResults) -> list[Table]:
    tables = [_tabulate_means(results), _tabulate_differences(results), _tabulate_costs(results)]
    for letter, fit in results.fits.items():
        tables += _tabulate_law(results, letter, fit)
    return [table for table in tables if table.rows]


def _tabulate_means(results: StudyResults) -> Table:
    names = list(dict.fromkeys(name for trial in results.trials for name in trial.scores))
    rows = []
    for (budget, arm), trials in results.groups.items():
        means = {name: _format(estimate_mean(values)) for name, values in results.collect_metrics(trials).items()}
        letter = results.letters[trials[0].comparability_key]
        loss = f"{letter}: {mean}" if (mean := means.get(f"loss {letter}")) else ""
        rows.append([arm, f"{budget:g}", str(len(trials)), *(means.get(name, "") for name in names), loss])
    note = "Means over seeds, with 95% intervals."
    if len(results.letters) > 1:
        note += " Losses with different letters measure different things, and are not compared."
    return Table("Results", ["Arm", "FLOPs", "Seeds", *names, "Held-out loss"], rows, note)


def _tabulate_differences(results: StudyResults) -> Table:
    rows = [
        [row.arm, row.baseline, f"{row.budget:g}", row.metric, _format(row.estimate, "+"), _describe_verdict(row)]
        for row in results.differences
    ]
    note = "Welch's intervals. The verdicts are corrected for multiple comparisons by Holm's method."
    return Table("Differences", ["Arm", "Against", "FLOPs", "Metric", "Difference", "Verdict"], rows, note)


def _describe_verdict(difference: ArmDifference) -> str:
    if difference.estimate.p_value is None:
        return "not testable with these seeds"
    if not difference.is_significant:
        return "no significant difference"
    is_loss = "loss" in difference.metric.split()
    return "better" if (difference.estimate.mean < 0) == is_loss else "worse"


def _tabulate_costs(results: StudyResults) -> Table:
    rows = []
    for (_, arm), trials in results.groups.items():
        means = {name: float(np.mean([getattr(trial, name) for trial in trials])) for name in _COST_FORMATS}
        rows.append([arm, *(_COST_FORMATS[name](mean) for name, mean in means.items())])
    header = ["Arm", "FLOPs spent", "Parameters", "Steps", "Tokens read", "Tokens scored", "Seconds"]
    return Table("Cost per run", header, rows)


def _tabulate_law(results: StudyResults, letter: str, fit: ScalingFit) -> list[Table]:
    law = fit.law
    names = {"floor": "E", "alpha": "alpha", "beta": "beta", "growth": "exponent of compute in the optimal size"}
    rows = [[label, "{:.3f} ({:.3f} to {:.3f})".format(*fit.interval(name))] for name, label in names.items()]
    note = f"A = {law.a:.3g} and B = {law.b:.3g}. The RMS error is {fit.error:.1%}. Intervals are bootstrapped."
    sizes = [point.parameters for point in results.points(letter)]
    optima = []
    for budget in results.projected_budgets:
        size, *bounds = fit.interval("best_size", budget)
        interval = "{} ({} to {})".format(*map(format_number, (size, *bounds)))
        tokens = format_number(float(law.tokens(size, budget)))
        remark = "" if min(sizes) <= size <= max(sizes) and budget in results.budgets else "extrapolated"
        optima.append([f"{budget:g}", interval, tokens, f"{law.loss(size, budget):.3f}", remark])
    return [
        Table(f"Loss {letter} = E + A / parameters^alpha + B / tokens^beta", ["", "Fitted"], rows, note),
        Table(f"The compute-optimal size for loss {letter}", ["FLOPs", "Parameters", "Tokens", "Loss", ""], optima),
    ]


def _format(estimate: SeedEstimate, sign: str = "") -> str:
    return f"{estimate.mean:{sign}.3f}" + ("" if estimate.margin is None else f" ± {estimate.margin:.3f}")
