"""A run's progress: a bar on a terminal, or plain lines in a log."""

import logging

from blankverse.display import ProgressBar

logger = logging.getLogger(__name__)


class TrainingProgress(ProgressBar):
    """Shows the step and the latest metrics. `watched` names an extra validation metric to show."""

    def __init__(self, step: int, steps: int, watched: str | None, *, is_shown: bool) -> None:
        super().__init__(steps, completed=step, is_persistent=True, is_enabled=is_shown)
        self._steps, self._watched = steps, watched or ""

    def show(self, metrics: dict[str, float]) -> None:
        """Put the metrics beside the bar. Also log them if they include a validation, or if there is no bar."""
        summary = f"loss {metrics['loss']:.4f}  {metrics['tokens_per_second']:,.0f} tokens/s"
        if "mfu" in metrics:
            summary += f"  MFU {metrics['mfu']:.0%}"
        self.update(description=summary)
        if "validation_loss" in metrics:
            summary += f"  validation loss {metrics['validation_loss']:.4f}"
            if self._watched in metrics.keys() - {"validation_loss"}:
                summary += f"  {self._watched.removeprefix('validation_')} {metrics[self._watched]:.4f}"
        elif self.is_shown:
            return
        logger.info("step %d/%d  %s", metrics["step"], self._steps, summary)
