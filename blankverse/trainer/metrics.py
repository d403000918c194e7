"""Turning the step's sums into logged metrics."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np

from blankverse.checkpoint.metadata import SourceSums
from blankverse.configs.data import UNNAMED
from blankverse.trainer.step import LossSums

Metrics = dict[str, float]


def compute_metrics(batches: Sequence[LossSums], weights: Mapping[str, float]) -> Metrics:
    """Add up the batches' sums and counts, and then divide. `loss` is the weighted sum of all the terms."""
    parts = jax.device_get([(batch.terms, batch.auxiliary, batch.metrics) for batch in batches])
    sums = jax.tree.map(lambda *values: sum(map(float, values)), *parts)
    terms, auxiliary, metrics = (
        {name: total / count if count else 0.0 for name, (total, count) in part.items() if count or "/" not in name}
        for part in sums
    )
    loss = sum(weights[name] * mean for name, mean in terms.items()) + sum(auxiliary.values())
    return {"loss": loss} | {f"{name}_loss": mean for name, mean in (terms | auxiliary).items()} | metrics


def metric_key(metric: str, source: str) -> str:
    """Name a metric of one source or validation set. TensorBoard groups charts by what is before the slash."""
    return metric if source == UNNAMED else f"{metric}/{source}"


class SourceLosses:
    """Each source's loss over all the steps since the last log, since one batch may have no row of a small source."""

    def __init__(self, names: Sequence[str], sums: SourceSums) -> None:
        self._names, self.sums = names, dict(sums)

    def add(self, batch: LossSums) -> None:
        for term, ratio in batch.by_source.items():
            self.sums[term] = (np.array(ratio, np.float64) + self.sums.get(term, 0.0)).tolist()

    def take(self, weights: Mapping[str, float]) -> Metrics:
        """Return the loss of each source that had rows, and reset the sums."""
        sums, self.sums = self.sums, {}
        return {
            metric_key("loss", name): sum(
                weights[term] * total[at] / count[at] for term, (total, count) in sums.items()
            )
            for at, name in enumerate(self._names)
            if sums and all(count[at] for _, count in sums.values())
        }
