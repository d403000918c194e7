"""From sums to logged figures, and the files that hold those."""

import json
import math
import time
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from blankverse.configs.data import UNNAMED
from blankverse.configs.schema import Config
from blankverse.files import is_remote, write_file
from blankverse.trainer.dashboards import open_dashboards
from blankverse.trainer.record import SourceSums
from blankverse.trainer.run_folder import RunFolder
from blankverse.trainer.step import Sums

Figures = dict[str, float]

_SECONDS_BETWEEN_UPLOADS = 60


def figures_of(batches: Sequence[Sums], weights: Mapping[str, float]) -> Figures:
    """Add the batches' sums and counts, and only then divide."""
    parts = jax.device_get([(one.terms, one.metrics) for one in batches])
    sums = jax.tree.map(lambda *values: sum(map(float, values)), *parts)
    terms, metrics = (
        {name: total / count if count else 0.0 for name, (total, count) in part.items() if count or "/" not in name}
        for part in sums
    )
    loss = sum(weights[name] * mean for name, mean in terms.items())
    return {"loss": loss} | {f"{name}_loss": mean for name, mean in terms.items()} | metrics


class SourceLosses:
    """Each source's loss over all the steps since the last log, since one batch may have no row of a small source."""

    def __init__(self, names: Sequence[str], sums: SourceSums) -> None:
        self._names, self.sums = names, dict(sums)

    def add(self, batch: Sums) -> None:
        for term, ratio in batch.by_source.items():
            self.sums[term] = (np.array(ratio, np.float64) + self.sums.get(term, 0.0)).tolist()

    def take(self, weights: Mapping[str, float]) -> Figures:
        sums, self.sums = self.sums, {}
        return {
            named("loss", name): sum(weights[term] * total[at] / count[at] for term, (total, count) in sums.items())
            for at, name in enumerate(self._names)
            if sums and all(count[at] for _, count in sums.values())
        }


def named(figure: str, name: str) -> str:
    """The key of a figure of one source or validation set. TensorBoard groups charts by what is before the slash."""
    return figure if name == UNNAMED else f"{figure}/{name}"


class MetricsLog:
    """`metrics.jsonl` and the dashboards. Opening it forgets the steps after `step`, which will be run again."""

    def __init__(self, folder: RunFolder, step: int, config: Config) -> None:
        kept = folder.logged(step)
        self.latest: Figures = kept[-1] if kept else {}
        self._path, self._lines = folder.metrics, [json.dumps(figures) + "\n" for figures in kept]
        write_file(self._path, "".join(self._lines))
        self._uploaded = time.monotonic()
        self._dashboards = open_dashboards(config, folder, step)

    def write(self, figures: Figures) -> None:
        finite = {name: value for name, value in figures.items() if math.isfinite(value)}
        self.latest, line = figures, json.dumps(dict.fromkeys(figures) | finite) + "\n"  # JSON has no NaN.
        if is_remote(self._path):
            self._lines.append(line)
            if time.monotonic() - self._uploaded > _SECONDS_BETWEEN_UPLOADS:
                self.flush()
        else:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(line)
        step = int(finite.pop("step"))
        for dashboard in self._dashboards:
            dashboard.write(step, finite)

    def flush(self) -> None:
        """An object in a bucket cannot be appended to."""
        if is_remote(self._path):
            write_file(self._path, "".join(self._lines))
            self._uploaded = time.monotonic()

    def close(self) -> None:
        self.flush()
        for dashboard in self._dashboards:
            dashboard.close()
