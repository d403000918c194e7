"""From sums to logged figures, and the files that hold those."""

import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from blankverse.files import write_file
from blankverse.trainer.run_folder import RunFolder
from blankverse.trainer.step import Sums

Figures = dict[str, float]


def figures_of(batches: Sequence[Sums], weight: Callable[[str], float]) -> Figures:
    """Add the batches' sums and counts, and only then divide."""
    sums: Sums = jax.tree.map(lambda *values: sum(map(float, values)), *jax.device_get(batches))
    terms, metrics = (
        {name: float(total / count) if count else 0.0 for name, (total, count) in part.items()} for part in sums
    )
    loss = sum(weight(name) * mean for name, mean in terms.items())
    return {"loss": loss} | {f"{name}_loss": mean for name, mean in terms.items()} | metrics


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
