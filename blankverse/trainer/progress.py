"""A run's progress: a bar on a terminal, or plain lines in a log."""

import logging
import sys

from rich import progress

logger = logging.getLogger(__name__)


class TrainingProgress:
    def __init__(self, step: int, steps: int, watched: str | None, *, is_shown: bool) -> None:
        self._steps, self._watched = steps, watched or ""
        self._bar = progress.Progress(
            progress.MofNCompleteColumn(),
            progress.BarColumn(bar_width=None),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}"),
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("", total=steps, completed=step)
        self._on_terminal = is_shown and sys.stdout.isatty()
        if self._on_terminal:
            self._bar.start()

    def advance(self) -> None:
        self._bar.advance(self._task)

    def show(self, metrics: dict[str, float]) -> None:
        summary = f"loss {metrics['loss']:.4f}  {metrics['tokens_per_second']:,.0f} tokens/s"
        summary += f"  MFU {metrics['mfu']:.0%}" if "mfu" in metrics else ""
        self._bar.update(self._task, description=summary)
        if "validation_loss" in metrics:
            summary += f"  validation loss {metrics['validation_loss']:.4f}"
            if self._watched in metrics.keys() - {"validation_loss"}:
                summary += f"  {self._watched.removeprefix('validation_')} {metrics[self._watched]:.4f}"
        elif self._on_terminal:
            return
        logger.info("step %d/%d  %s", metrics["step"], self._steps, summary)

    def close(self) -> None:
        if self._on_terminal:
            self._bar.stop()
