"""An HTML report on runs and studies."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from blankverse import plugins
from blankverse.checkpoint.events import Event, describe_events, in_kept_steps, parse_events, read_lines
from blankverse.checkpoint.metadata import RunMetadata
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.configs.timeline import Timeline
from blankverse.configs.validation import flatten
from blankverse.display import Table, format_number
from blankverse.errors import RunError, UserError
from blankverse.evaluation import plots
from blankverse.evaluation.page import SIGNATURE, Page
from blankverse.evaluation.studies.results import RESULTS, StudyResults
from blankverse.evaluation.studies.tables import make_tables
from blankverse.evaluation.studies.trials import compute_comparability_key
from blankverse.objectives.registry import Objective
from blankverse.storage.files import check_writable, list_folder, to_path, write_file
from blankverse.trainer.inputs import open_inputs
from blankverse.trainer.phase_table import format_changes

_SAMPLE_ROWS = 2
_MAX_TABLE_ROWS = 200
_HEALTH_CHARTS = {
    "grad_norm": "gradient norm",
    "param_norm": "parameter norm",
    "update_norm": "update norm",
    "max_logit": "largest logit",
    "clipped_share": "share of clipped steps",
    "peak_memory_bytes": "peak device memory in bytes",
    "goodput": "goodput",
}


@dataclass(frozen=True)
class _RunLog:
    metadata: RunMetadata
    lines: list[dict[str, float]]
    events: list[Event]

    @classmethod
    def read(cls, path: Path) -> "_RunLog":
        folder = RunFolder(path)
        if folder.metrics.name not in list_folder(folder.path):
            raise UserError(f"{path} is not a run or a study: it has no {folder.metrics.name} or {RESULTS}. Check it.")
        return cls(folder.read_metadata(), folder.read_metrics(10**18), parse_events(read_lines(folder.events)))

    def curve(self, metric: str) -> plots.Line:
        lines = [line for line in self.lines if line.get(metric) is not None and "tokens" in line]
        return [line["tokens"] for line in lines], [line[metric] for line in lines]

    def last(self, metric: str) -> float:
        return (self.curve(metric)[1] or [np.nan])[-1]

    @property
    def phase_ends(self) -> list[dict[str, float]]:
        """The last line of each phase that has been logged."""
        return list({line["phase"]: line for line in self.lines if "phase" in line}.values())

    @property
    def incidents(self) -> dict[str, list[Event]]:
        """The restarts, the skipped steps that are still part of the run, and the rollbacks."""
        starts, rollbacks = ([one for one in self.events if one["event"] == kind] for kind in ("start", "rollback"))
        return {"restart": starts[1:], "skipped step": in_kept_steps(self.events, "spike"), "rollback": rollbacks}

    def tokens_at(self, events: Sequence[Event]) -> list[float]:
        """Place events on the axis of tokens, between the logged steps."""
        (tokens, steps), wanted = self.curve("step"), [event["step"] for event in events]
        return np.interp(wanted, steps, tokens).tolist() if steps else []

    @property
    def comparability_key(self) -> tuple[str, bool]:
        # A run with legacy sources holds out the end of its corpus, which is different text.
        is_legacy = bool(self.metadata.origin.legacy_sources)
        return compute_comparability_key(self.metadata.config, self.metadata.tokenizer), is_legacy


RunGroups = Mapping[str, Sequence[_RunLog]]
"""Runs by name. The runs with one name differ only in their seeds."""


def write_report(folders: Sequence[str], out: Path, *, samples: bool = False) -> None:
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out {out} will be a web page. End its name with .html.")
    paths = list(dict.fromkeys(map(to_path, folders)))
    names = [path.name for path in paths]
    if len(set(names)) < len(names) or not all(names):
        names = list(map(str, paths))
    page = Page(", ".join(names))
    groups: dict[str, list[_RunLog]] = {}
    for name, path in zip(names, paths, strict=True):
        if not (path / RESULTS).exists():
            groups[name] = [_RunLog.read(path)]
            continue
        results = StudyResults.read(path)
        _add_comparison(page, name, results)
        prefix = f"{name}/" if len(paths) > 1 else ""
        for (budget, arm), trials in results.groups.items():
            suffix = f" at {budget:g}" if len(results.budgets) > 1 else ""
            groups[prefix + arm + suffix] = [_RunLog.read(path / trial.run) for trial in trials]
    check_writable(out, "--out", SIGNATURE)
    _add_curves(page, groups)
    _add_downstream(page, groups, samples=samples)
    _add_health(page, groups)
    _add_events(page, groups)
    _add_phases(page, groups)
    _add_throughput(page, groups)
    if len(groups) > 1:
        _add_settings(page, groups)
    if samples:
        _add_samples(page, groups)
    write_file(out, page.render())


def _add_comparison(page: Page, name: str, results: StudyResults) -> None:
    page.add_heading(f"Comparison: {name}")
    for table in make_tables(results):
        page.add_table(table)
    for letter, fit in results.fits.items():
        title = f"Loss {letter} against size"
        page.add_chart(plots.plot_scaling(title, results.points(letter), results.budgets, fit.law), title)


def _split_comparable(groups: RunGroups) -> list[RunGroups]:
    """Partition the groups into those whose losses measure the same thing."""
    by_key = defaultdict[tuple[str, bool], dict[str, Sequence[_RunLog]]](dict)
    for name, runs in groups.items():
        by_key[runs[0].comparability_key][name] = runs
    return list(by_key.values())


def _add_chart(page: Page, title: str, groups: RunGroups, all_names: list[str], metric: str, marked: str = "") -> None:
    lines = {name: [run.curve(metric) for run in runs] for name, runs in groups.items()}
    markers = {name: [run.curve(marked) for run in runs] for name, runs in groups.items()}
    if any(tokens for curves in lines.values() for tokens, _ in curves):
        boundaries = {name: [line["tokens"] for line in runs[0].phase_ends[:-1]] for name, runs in groups.items()}
        incidents = defaultdict[str, list[float]](list)
        for run in (run for runs in groups.values() for run in runs):
            for kind, events in run.incidents.items():
                incidents[kind] += run.tokens_at(events)
        page.add_chart(plots.plot_curves(title, lines, markers, all_names, boundaries, incidents), title)


def _add_curves(page: Page, groups: RunGroups) -> None:
    page.add_heading("Curves")
    for comparable in _split_comparable(groups):
        config = next(iter(comparable.values()))[0].metadata.config
        _add_chart(page, f"{config.objective.name} loss", comparable, list(groups), "loss", "validation_loss")
        if (best := config.checkpoint.best) is not None and best != "validation_loss":
            _add_chart(page, best.replace("_", " "), comparable, list(groups), best, best)
    page.add_note("Lines show training, and dots held-out data. Losses share a chart only if they are comparable.")


def _add_downstream(page: Page, groups: RunGroups, *, samples: bool) -> None:
    keys = {key for runs in groups.values() for line in runs[0].lines for key in line if key.startswith("downstream_")}
    generated = {name: in_kept_steps(runs[0].events, "samples") for name, runs in groups.items() if samples}
    if keys or any(generated.values()):
        page.add_heading("Downstream evaluation")
    for key in sorted(keys):
        metric, _, task = key.removeprefix("downstream_").partition("/")
        _add_chart(page, f"{task}: {metric.replace('_', ' ')}", groups, list(groups), key, key)
    for name, events in generated.items():
        if rows := [[f"{event['step']:,}", *pair] for event in events for pair in event["samples"].items()]:
            page.add_table(Table(f"Samples of {name}", ["Step", "Prompt", "Text"], rows[-_MAX_TABLE_ROWS:], ""))


def _add_health(page: Page, groups: RunGroups) -> None:
    page.add_heading("Health")
    for metric, title in _HEALTH_CHARTS.items():
        _add_chart(page, title, groups, list(groups), metric)
    if len(groups) > 1:
        return
    run = next(iter(groups.values()))[0]
    for metric in ("grad_norm", "param_norm"):
        keys = dict.fromkeys(key for line in run.lines for key in line if key.startswith(f"{metric}/"))
        if layers := {key.partition("/")[2]: run.curve(key) for key in keys}:
            title = f"{_HEALTH_CHARTS[metric]} by layer"
            page.add_chart(plots.plot_layer_curves(title, layers), title)


def _add_events(page: Page, groups: RunGroups) -> None:
    rows = [[name, *row] for name, runs in groups.items() for row in describe_events(runs[0].events)]
    if any(events for runs in groups.values() for events in runs[0].incidents.values()) or len(rows) > 2 * len(groups):
        page.add_heading("Events")
        note = f"The last {_MAX_TABLE_ROWS} of {len(rows):,}." if len(rows) > _MAX_TABLE_ROWS else ""
        page.add_table(Table("", ["Run", "Time (UTC)", "Step", "Event"], rows[-_MAX_TABLE_ROWS:], note))


def _add_phases(page: Page, groups: RunGroups) -> None:
    def describe(run: _RunLog, line: dict[str, float]) -> list[str]:
        phase = Timeline(run.metadata.config).at(int(line["step"]))
        loss = f"{line['validation_loss']:.4f}" if line.get("validation_loss") else ""
        counts = [f"{line[key]:,}" for key in ("phase", "step", "seq_len", "batch_size")]
        return [*counts, format_number(line["tokens"]), loss, format_changes(phase.changes)]

    if rows := [[name, *describe(runs[0], line)] for name, runs in groups.items() for line in runs[0].phase_ends]:
        header = ["Run", "Phase", "To step", "Length", "Batch", "Tokens read", "Validation loss", "Changes"]
        page.add_heading("Phases")
        page.add_table(Table("", header, rows, "A dotted line in a chart marks the end of a phase."))


def _add_throughput(page: Page, groups: RunGroups) -> None:
    def median(runs: Sequence[_RunLog], metric: str) -> float:
        return float(np.median([value for run in runs for value in run.curve(metric)[1]] or [np.nan]))

    page.add_heading("Throughput")
    rows = [
        [
            name,
            runs[0].metadata.config.objective.name,
            f"{runs[0].last('step'):,.0f} of {runs[0].metadata.config.train.steps:,}",
            format_number(runs[0].last("tokens")),
            f"{median(runs, 'step_seconds'):.3g}",
            format_number(median(runs, "tokens_per_second")),
            f"{median(runs, 'mfu'):.0%}".replace("nan%", ""),
        ]
        for name, runs in groups.items()
    ]
    header = ["Run", "Objective", "Steps", "Tokens read", "Seconds per step", "Tokens per second", "MFU"]
    page.add_table(Table("", header, rows, "Speeds are medians over the logged steps."))
    _add_chart(page, "tokens per second", groups, list(groups), "tokens_per_second")


def _add_settings(page: Page, groups: RunGroups) -> None:
    def format_setting(value: object) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    configs = [flatten(runs[0].metadata.config.model_dump(mode="json")) for runs in groups.values()]
    keys = sorted({key for config in configs for key in config} - {"run.dir", "log.alert_command"})
    rows = [[key, *(format_setting(config.get(key, "")) for config in configs)] for key in keys]
    differing = [row for row in rows if len(set(row[1:])) > 1]
    page.add_heading("Settings that differ")
    page.add_table(Table("", ["Key", *groups], differing, "" if differing else "No setting differs."))


def _add_samples(page: Page, groups: RunGroups) -> None:
    page.add_heading("What the models saw")
    page.add_note("The first rows of the first step. Corrupted or scored tokens are yellow, and special tokens blue.")
    for comparable in _split_comparable(groups):
        metadata = next(iter(comparable.values()))[0].metadata
        if metadata.config.objective.name in plugins.STANDALONE:
            continue
        page.add_heading(", ".join(comparable), 3)
        try:
            inputs = open_inputs(Objective.of(metadata.config), metadata)
        except (UserError, RunError) as error:
            page.add_note(f"Its data cannot be read from here: {error}")
            continue
        arrays = inputs.loader.batch(metadata.origin.step + 1, slice(_SAMPLE_ROWS)).arrays
        for row in range(len(arrays["inputs"])):
            page.add_lines(inputs.host.preview({name: array[row] for name, array in arrays.items()}).items())
