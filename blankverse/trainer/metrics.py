"""Turning the step's sums into logged metrics."""

import itertools
from collections.abc import Collection, Mapping, Sequence

import jax
import numpy as np

from blankverse.checkpoint.metadata import SourceSums
from blankverse.configs.data import UNNAMED
from blankverse.data_pipeline.row_loader import OTHER_SOURCES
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


def describe_expert_loads(loads: Mapping[str, np.ndarray]) -> Metrics:
    """Return the largest load over the mean, and the number of unused experts, for each layer and over all."""
    imbalances = {layer: float(load.max() / load.mean()) for layer, load in loads.items() if load.any()}
    unused = {layer: int(np.count_nonzero(loads[layer] == 0)) for layer in imbalances}
    if not imbalances:
        return {}
    return (
        {"expert_imbalance": max(imbalances.values()), "unused_experts": sum(unused.values())}
        | {f"expert_imbalance/{layer}": value for layer, value in imbalances.items()}
        | {f"unused_experts/{layer}": value for layer, value in unused.items()}
    )


def metric_key(metric: str, source: str) -> str:
    """Name a metric of one source or validation set. TensorBoard groups charts by what is before the slash."""
    return metric if source == UNNAMED else f"{metric}/{source}"


class SourceLosses:
    """Each source's loss over all the steps since the last log, since one batch may have no row of a small source."""

    def __init__(self, names: Sequence[str], pooled: Collection[str], sums: SourceSums) -> None:
        self._is_pooled = np.isin(names, list(pooled))
        self._reported = [*itertools.compress(names, ~self._is_pooled), OTHER_SOURCES]
        self._sums = {term: np.array(values, np.float64) for term, values in sums.items()}

    @property
    def sums(self) -> SourceSums:
        return {term: values.tolist() for term, values in self._sums.items()}

    def add(self, batch: LossSums) -> None:
        for term, ratio in batch.by_source.items():
            self._sums[term] = np.array(ratio, np.float64) + self._sums.get(term, 0.0)

    def take(self, weights: Mapping[str, float]) -> Metrics:
        """Return the loss of each source that had rows, and reset the sums."""
        sums = {
            term: np.column_stack([values[:, ~self._is_pooled], values[:, self._is_pooled].sum(axis=1)]).tolist()
            for term, values in self._sums.items()
        }
        self._sums = {}
        return {
            metric_key("loss", name): sum(
                weights[term] * total[at] / count[at] for term, (total, count) in sums.items()
            )
            for at, name in enumerate(self._reported)
            if sums and all(count[at] for _, count in sums.values())
        }


def reindex_source_sums(sums: SourceSums, before: Sequence[str], now: Sequence[str]) -> SourceSums:
    """Reorder stored sums for a run to which sources have been added, or from which unused ones have been removed."""
    index = {name: at for at, name in enumerate(before)}
    return {
        term: [[values[index[name]] if name in index else 0.0 for name in now] for values in pair]
        for term, pair in sums.items()
    }
