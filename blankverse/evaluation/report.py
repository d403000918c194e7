"""One page on some runs and studies."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from blankverse import plugins
from blankverse.checkpoint.metadata import RunMetadata
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.configs.validation import flatten
from blankverse.display import Table, format_number
from blankverse.errors import RunError, UserError
from blankverse.evaluation import plots
from blankverse.evaluation.page import SIGNATURE, Page
from blankverse.evaluation.studies.results import RESULTS, Results
from blankverse.evaluation.studies.tables import make_tables
from blankverse.evaluation.studies.trials import yardstick
from blankverse.objectives.registry import Objective
from blankverse.storage.files import check_writable, to_path, write_file
from blankverse.trainer.inputs import open_inputs

_SAMPLE_ROWS = 2


@dataclass(frozen=True)
class _Run:
    record: RunMetadata
    lines: list[dict[str, float]]

    @classmethod
    def at(cls, path: Path) -> "_Run":
        folder = RunFolder(path)
        if not folder.metrics.exists():
            raise UserError(
                f"{path} is no run or study: it has no {folder.metrics.name} and no {RESULTS}. Check the path."
            )
        return cls(folder.read_metadata(), folder.read_metrics(10**18))

    def line(self, figure: str) -> plots.Line:
        known = [line for line in self.lines if line.get(figure) is not None and "tokens" in line]
        return [line["tokens"] for line in known], [line[figure] for line in known]

    def last(self, figure: str) -> float:
        return (self.line(figure)[1] or [np.nan])[-1]

    @property
    def yardstick(self) -> str:
        own = yardstick(self.record.config, self.record.tokenizer)
        return f"{own} of the end" if self.record.origin.legacy_sources else own  # It holds out other text.


Groups = Mapping[str, Sequence[_Run]]
"""Runs by name. Those of one name differ only in their seeds."""


def write_report(folders: Sequence[str], out: Path, *, samples: bool = False) -> None:
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out {out} is to be a web page. End its name in .html.")
    paths = list(dict.fromkeys(map(to_path, folders)))
    names = [path.name for path in paths]
    names = names if len(set(names)) == len(names) and all(names) else list(map(str, paths))
    page, groups = Page(", ".join(names)), dict[str, list[_Run]]()
    for name, path in zip(names, paths, strict=True):
        if not (path / RESULTS).exists():
            groups[name] = [_Run.at(path)]
            continue
        results = Results.read(path)
        _comparison(page, name, results)
        has_budgets = len({budget for budget, _ in results.cells}) > 1
        for (budget, arm), outcomes in results.cells.items():
            label = f"{name}/" * (len(paths) > 1) + arm + f" at {budget:g}" * has_budgets
            groups[label] = [_Run.at(path / outcome.run) for outcome in outcomes]
    check_writable(out, "--out", SIGNATURE)
    _curves(page, groups)
    _throughput(page, groups)
    _settings(page, groups)
    if samples:
        _samples(page, groups)
    write_file(out, page.html())


def _comparison(page: Page, name: str, results: Results) -> None:
    page.heading(f"Comparison: {name}")
    for table in make_tables(results):
        page.table(table)
    budgets = sorted({budget for budget, _ in results.cells})
    for letter, fit in results.fits.items():
        title = f"Loss {letter} against size"
        page.chart(plots.scaling(title, results.points(letter), budgets, fit.law), title)


def _by_yardstick(groups: Groups) -> list[Groups]:
    alike = defaultdict[str, dict[str, Sequence[_Run]]](dict)
    for name, runs in groups.items():
        alike[runs[0].yardstick][name] = runs
    return list(alike.values())


def _chart(page: Page, title: str, groups: Groups, every: Groups, figure: str, marks: str = "") -> None:
    lines, marked = (
        {name: [run.line(own) for run in runs] for name, runs in groups.items()} for own in (figure, marks)
    )
    if any(line[0] for own in lines.values() for line in own):
        page.chart(plots.curves(title, lines, marked, list(every)), title)


def _curves(page: Page, groups: Groups) -> None:
    page.heading("Curves")
    for alike in _by_yardstick(groups):
        config = next(iter(alike.values()))[0].record.config
        _chart(page, f"{config.objective.name} loss", alike, groups, "loss", "validation_loss")
        if (best := config.checkpoint.best) not in (None, "validation_loss"):
            _chart(page, str(best).replace("_", " "), alike, groups, str(best), str(best))
    page.note("Lines are training, and dots held-out data. Losses share a chart only if they measure the same thing.")


def _throughput(page: Page, groups: Groups) -> None:
    def median(runs: Sequence[_Run], figure: str) -> float:
        return float(np.median([value for run in runs for value in run.line(figure)[1]] or [np.nan]))

    page.heading("Throughput")
    rows = [
        [
            name,
            runs[0].record.config.objective.name,
            f"{runs[0].last('step'):,.0f} of {runs[0].record.config.train.steps:,}",
            format_number(runs[0].last("tokens")),
            f"{median(runs, 'step_seconds'):.3g}",
            format_number(median(runs, "tokens_per_second")),
            f"{median(runs, 'mfu'):.0%}".replace("nan%", ""),
        ]
        for name, runs in groups.items()
    ]
    header = ["Run", "Objective", "Steps", "Tokens read", "Seconds a step", "Tokens a second", "MFU"]
    page.table(Table("", header, rows, "Speeds are medians over the log."))
    _chart(page, "tokens a second", groups, groups, "tokens_per_second")


def _settings(page: Page, groups: Groups) -> None:
    settings = [flatten(runs[0].record.config.model_dump(mode="json")) for runs in groups.values()]
    keys = [key for key in dict.fromkeys(key for own in settings for key in own) if key != "run.dir"]
    rows = [[key, *(_spelt(own[key]) if key in own else "" for own in settings)] for key in sorted(keys)]
    if len(groups) > 1:
        page.heading("Settings that differ")
        page.table(Table("", ["Key", *groups], differing := [row for row in rows if len(set(row[1:])) > 1]))
        page.note("" if differing else "None does.")


def _spelt(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _samples(page: Page, groups: Groups) -> None:
    page.heading("What the models saw")
    page.note("The first rows of the first step. Yellow is corrupted or scored, blue is a special token.")
    for alike in _by_yardstick(groups):
        record = next(iter(alike.values()))[0].record
        if record.config.objective.name in plugins.STANDALONE:
            continue
        page.heading(", ".join(alike), 3)
        try:
            inputs = open_inputs(Objective.of(record.config), record)
        except (UserError, RunError) as error:
            page.note(f"Its data cannot be read from here: {error}")
            continue
        arrays = inputs.loader.batch(record.origin.step + 1, slice(_SAMPLE_ROWS)).arrays
        for at in range(len(arrays["inputs"])):
            page.lines(inputs.host.preview({name: array[at] for name, array in arrays.items()}).items())
