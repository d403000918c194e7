"""From sums to logged figures, and the log that receives them."""

import time
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from blankverse.checkpoint.metadata import SourceSums
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.configs.data import UNNAMED
from blankverse.configs.schema import Config
from blankverse.trainer.background import BackgroundWriter
from blankverse.trainer.loggers import JsonlLogger, LogEntry, optional_loggers
from blankverse.trainer.step import LossSums

Metrics = dict[str, float]

_FLUSH_SECONDS = 3.0  # It comes out of a preemption notice, which can be as short as 15 seconds.


def compute_metrics(batches: Sequence[LossSums], weights: Mapping[str, float]) -> Metrics:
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

    def add(self, batch: LossSums) -> None:
        for term, ratio in batch.by_source.items():
            self.sums[term] = (np.array(ratio, np.float64) + self.sums.get(term, 0.0)).tolist()

    def take(self, weights: Mapping[str, float]) -> Metrics:
        sums, self.sums = self.sums, {}
        return {
            metric_key("loss", name): sum(
                weights[term] * total[at] / count[at] for term, (total, count) in sums.items()
            )
            for at, name in enumerate(self._names)
            if sums and all(count[at] for _, count in sums.values())
        }


def metric_key(figure: str, name: str) -> str:
    """The key of a figure of one source or validation set. TensorBoard groups charts by what is before the slash."""
    return figure if name == UNNAMED else f"{figure}/{name}"


class MetricsLog:
    """Sends metrics to every logger in the background. Opening it drops the steps after `step`, which are run again."""

    def __init__(self, folder: RunFolder, step: int, config: Config) -> None:
        kept = folder.logged(step)
        self.latest: Metrics = kept[-1] if kept else {}
        loggers = [JsonlLogger(folder.metrics, kept), *optional_loggers(config, folder, step)]
        self._jsonl, *self._others = map(BackgroundWriter[LogEntry], loggers)

    def write(self, figures: Metrics) -> None:
        self.latest, entry = figures, LogEntry(dict(figures), time.time())
        for writer in (self._jsonl, *self._others):
            writer.put(entry)

    def flush(self) -> None:
        """Call this before a save, so that the saved step is in `metrics.jsonl` unless that is slow or failing."""
        for writer in self._others:
            writer.flush()
        self._jsonl.flush(_FLUSH_SECONDS)

    def close(self) -> None:
        for writer in self._others:
            writer.begin_closing()
        for writer in (self._jsonl, *self._others):
            writer.close()
