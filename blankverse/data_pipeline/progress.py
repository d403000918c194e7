"""How far a long read has come: a bar on a terminal, and a line now and then in a log."""

import datetime
import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from rich import console, filesize, progress

logger = logging.getLogger(__name__)

Item = TypeVar("Item")

_SECONDS_BETWEEN_LINES = 10


class ReadingProgress:
    def __init__(self, title: str, total_bytes: int) -> None:
        logger.info("%s, %s", title, filesize.decimal(total_bytes))
        self._total, self._started = max(total_bytes, 1), time.monotonic()
        self._last_line = self._started
        self._on_terminal = sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            transient=True,
        )
        self._task = self._bar.add_task("", total=total_bytes)
        if self._on_terminal:
            self._bar.start()

    def following(self, items: Iterable[Item], bytes_read: Callable[[], int]) -> Iterator[Item]:
        for item in items:
            self._show(bytes_read())
            yield item

    def close(self) -> None:
        if self._on_terminal:
            self._bar.stop()

    def _show(self, read: int) -> None:
        now = time.monotonic()
        if self._on_terminal:
            self._bar.update(self._task, completed=read)
        elif read and now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line, speed = now, read / (now - self._started)
            left = datetime.timedelta(seconds=round(max(self._total - read, 0) / speed))
            logger.info(f"{read / self._total:.0%}, {filesize.decimal(int(speed))}/s, {left} left")
