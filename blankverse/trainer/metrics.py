"""From sums to logged figures, and the files that hold those."""

import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from blankverse.configs.data import UNNAMED
from blankverse.files import write_file
from blankverse.trainer.record import SourceSums
from blankverse.trainer.run_folder import RunFolder
from blankverse.trainer.step import Sums

Figures = dict[str, float]


def figures_of(batches: Sequence[Sums], weight: Callable[[str], float]) -> Figures:
    """Add the batches' sums and counts, and only then divide."""
    parts = jax.device_get([(one.terms, one.metrics) for one in batches])
    sums = jax.tree.map(lambda *values: sum(map(float, values)), *parts)
    terms, metrics = (
        {name: float(total / count) if count else 0.0 for name, (total, count) in part.items()} for part in sums
    )
    loss = sum(weight(name) * mean for name, mean in terms.items())
    return {"loss": loss} | {f"{name}_loss": mean for name, mean in terms.items()} | metrics


class SourceLosses:
    """Each source's loss over all the steps since the last log, since one batch may have no row of a small source."""

    def __init__(self, names: Sequence[str], weight: Callable[[str], float], sums: SourceSums) -> None:
        self._names, self._weight, self.sums = names, weight, dict(sums)

    def add(self, batch: Sums) -> None:
        for term, ratio in batch.by_source.items():
            self.sums[term] = (np.array(ratio, np.float64) + self.sums.get(term, 0.0)).tolist()

    def take(self) -> Figures:
        sums, self.sums = self.sums, {}
        return {
            named("loss", name): sum(
                self._weight(term) * total[at] / count[at] for term, (total, count) in sums.items()
            )
            for at, name in enumerate(self._names)
            if sums and all(count[at] for _, count in sums.values())
        }


def named(figure: str, name: str) -> str:
    """The key of a figure of one source or validation set. TensorBoard groups charts by what is before the slash."""
    return figure if name == UNNAMED else f"{figure}/{name}"


class MetricsLog:
    """`metrics.jsonl` and TensorBoard. Opening it forgets the steps after `step`, which will be run again."""

    def __init__(self, folder: RunFolder, step: int, *, tensorboard: bool) -> None:
        kept = folder.logged(step)
        write_file(folder.metrics, "".join(json.dumps(figures) + "\n" for figures in kept))
        self.latest: Figures = kept[-1] if kept else {}
        self._file = folder.metrics.open("a", encoding="utf-8", buffering=1)
        self._board = _open_tensorboard(folder, step) if tensorboard else None

    def write(self, figures: Figures) -> None:
        self.latest = figures
        self._file.write(json.dumps(figures) + "\n")
        if self._board is not None:
            for name in figures.keys() - {"step"}:
                self._board.add_scalar(name, figures[name], figures["step"])

    def close(self) -> None:
        self._file.close()
        if self._board is not None:
            self._board.close()


def _open_tensorboard(folder: RunFolder, step: int) -> Any:
    # tensorboardX imports PyTorch if it can, for one type hint, which costs 200 MB and a second or two.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    try:
        import tensorboardX
    finally:
        if sys.modules["torch"] is None:
            del sys.modules["torch"]
    return tensorboardX.SummaryWriter(
        str(folder.tensorboard), purge_step=step + 1, flush_secs=10, filename_suffix=f".{step}"
    )
