"""A study's results, for people."""

from collections.abc import Callable

import numpy as np

from blankverse.display import Table, format_number
from blankverse.evaluation.studies.results import Difference, Estimate, Results, mean_of
from blankverse.evaluation.studies.scaling import Fit


def make_tables(results: Results) -> list[Table]:
    laws = [table for letter, fit in results.fits.items() for table in _law(results, letter, fit)]
    return [table for table in (_means(results), _differences(results), _costs(results), *laws) if table.rows]


def _means(results: Results) -> Table:
    names = list(dict.fromkeys(name for outcome in results.outcomes for name in outcome.scores))
    rows = []
    for (budget, arm), outcomes in results.cells.items():
        figures, letter = results.figures(outcomes), results.letters[outcomes[0].yardstick]
        scores = [_spelt(mean_of(figures[name])) if name in figures else "" for name in names]
        loss = f"{letter}: {_spelt(mean_of(own))}" if (own := figures.get(f"loss {letter}")) else ""
        rows.append([arm, f"{budget:g}", str(len(outcomes)), *scores, loss])
    note = "Means over seeds, with 95% intervals."
    note += " Losses with different letters measure different things, and are not compared." * (
        len(results.letters) > 1
    )
    return Table("Results", ["Arm", "FLOPs", "Seeds", *names, "Held-out loss"], rows, note)


def _differences(results: Results) -> Table:
    def verdict(one: Difference) -> str:
        if one.estimate.p_value is None:
            return "these seeds cannot tell"
        is_better = (one.estimate.mean < 0) == ("loss" in one.figure.split())
        return ("better" if is_better else "worse") if one.is_significant else "no significant difference"

    rows = [
        [one.arm, one.baseline, f"{one.budget:g}", one.figure, _spelt(one.estimate, "+"), verdict(one)]
        for one in results.differences
    ]
    note = "Welch's intervals. Verdicts allow for the number of rows, by Holm's rule."
    return Table("Differences", ["Arm", "Against", "FLOPs", "Figure", "Difference", "Verdict"], rows, note)


def _costs(results: Results) -> Table:
    columns: dict[str, Callable[[float], str]] = {
        "flops": "{:.3g}".format,
        "parameters": format_number,
        "steps": "{:,.0f}".format,
        "tokens_read": format_number,
        "tokens_scored": format_number,
        "seconds": "{:,.0f}".format,
    }
    rows = [
        [arm, *(spell(float(np.mean([getattr(one, name) for one in own]))) for name, spell in columns.items())]
        for (_, arm), own in results.cells.items()
    ]
    header = ["Arm", "FLOPs spent", *(name.replace("_", " ").capitalize() for name in list(columns)[1:])]
    return Table("What a run cost", header, rows)


def _law(results: Results, letter: str, fit: Fit) -> list[Table]:
    names = {"floor": "E", "alpha": "alpha", "beta": "beta", "growth": "power of compute in the best size"}
    rows = [[label, "{:.3f} ({:.3f} to {:.3f})".format(*fit.interval(name))] for name, label in names.items()]
    law, sizes = fit.law, [point.parameters for point in results.points(letter)]
    note = f"With A = {law.a:.3g} and B = {law.b:.3g}; it misses a run by {fit.error:.1%}. Intervals are by bootstrap."
    best = []
    for budget in results.budgets():
        size, *bounds = fit.interval("best_size", budget)
        is_known = min(sizes) <= size <= max(sizes) and budget < results.budgets()[-1]
        cells = (
            "{} ({} to {})".format(*map(format_number, (size, *bounds))),
            format_number(float(law.tokens(size, budget))),
        )
        best.append([f"{budget:g}", *cells, f"{law.loss(size, budget):.3f}", "" if is_known else "extrapolated"])
    return [
        Table(f"Loss {letter} = E + A / parameters^alpha + B / tokens^beta", ["", "Fitted"], rows, note),
        Table(f"The compute-optimal size for loss {letter}", ["FLOPs", "Parameters", "Tokens", "Loss", ""], best),
    ]


def _spelt(estimate: Estimate, sign: str = "") -> str:
    return f"{estimate.mean:{sign}.3f}" + ("" if estimate.margin is None else f" ± {estimate.margin:.3f}")
