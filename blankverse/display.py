"""Tables, numbers and progress bars for people to read. No text that passes through here is parsed as markup."""

import contextlib
import datetime
import io
import logging
import operator
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeVar

import rich.table
from rich import box, filesize, progress
from rich.console import Console
from rich.text import Text

logger = logging.getLogger(__name__)

Item = TypeVar("Item")

_UNLIMITED_WIDTH = 2**20
_SECONDS_BETWEEN_LOG_LINES = 10


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""

    def as_text(self) -> str:
        """Render the table as aligned Markdown, without wrapping or truncating any cell."""

        def literal(cell: str) -> Text:
            # rich would size a column too narrowly for a cell with a Unicode line separator.
            return Text(" ".join(escape_control_characters(cell).splitlines()))

        table = rich.table.Table(box=box.MARKDOWN)
        for name in self.header:
            table.add_column(literal(name))
        for row in self.rows:
            table.add_row(*map(literal, row))
        output = io.StringIO()
        Console(file=output, width=_UNLIMITED_WIDTH, force_terminal=False, force_jupyter=False).print(table)
        return "\n\n".join(filter(None, [self.title, output.getvalue().strip(), self.note]))


def escape_control_characters(text: str, but: str = "") -> str:
    """Escape all control characters except those in `but`, so that a corpus or a model cannot control the terminal."""
    codes = (code for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in but)
    return text.translate({code: repr(chr(code))[1:-1] for code in codes})


def format_number(count: float) -> str:
    """Format a count to three significant digits, as in 1.25M or 7B."""
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if 0.9995 * size <= count < 1e15:
            return f"{count / size:.3g}{letter}"
    return f"{count:.3g}"


@contextlib.contextmanager
def suppress_logging() -> Iterator[None]:
    """Silence messages below ERROR, for work that will be repeated and logged later."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


class ProgressBar:
    """A progress bar that is drawn only on a terminal, from its creation until `close`.

    A persistent bar goes to standard output and stays there. Any other goes to standard error and is erased.
    """

    def __init__(
        self,
        total: int | None,
        unit: Literal["items", "bytes"] = "items",
        *,
        completed: int = 0,
        is_persistent: bool = False,
        is_enabled: bool = True,
    ) -> None:
        amounts: list[progress.ProgressColumn] = [progress.MofNCompleteColumn()]
        if unit == "bytes":
            amounts = [progress.DownloadColumn(), progress.TransferSpeedColumn()]
        elif total is None:
            amounts.append(progress.TaskProgressColumn(show_speed=True))
        self._progress = progress.Progress(
            *amounts,
            progress.BarColumn(bar_width=None),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=Console(stderr=not is_persistent),
            transient=not is_persistent,
            refresh_per_second=2,
        )
        self._task = self._progress.add_task("", total=total, completed=completed)
        self.is_shown = is_enabled and (sys.stdout if is_persistent else sys.stderr).isatty()
        if self.is_shown:
            self._progress.start()

    def advance(self) -> None:
        self._progress.advance(self._task)

    def update(self, *, completed: int | None = None, description: str | None = None) -> None:
        self._progress.update(self._task, completed=completed, description=description)

    def close(self) -> None:
        if self.is_shown:
            self._progress.stop()


def track(items: Iterable[Item]) -> Iterator[Item]:
    """Iterate over `items` with a progress bar."""
    with contextlib.closing(ProgressBar(operator.length_hint(items) or None)) as bar:
        for item in items:
            yield item
            bar.advance()


class ByteProgress(ProgressBar):
    """The progress of a long read: a bar on a terminal, and otherwise an occasional log line."""

    def __init__(self, title: str, total_bytes: int) -> None:
        logger.info("%s, %s", title, filesize.decimal(total_bytes))
        super().__init__(total_bytes, "bytes", is_enabled=logger.isEnabledFor(logging.INFO))
        self._total = max(total_bytes, 1)
        self._started = self._last_logged = time.monotonic()

    def track(self, items: Iterable[Item], bytes_read: Callable[[], int]) -> Iterator[Item]:
        """Iterate over `items`, and report `bytes_read()` before each one."""
        for item in items:
            read, now = bytes_read(), time.monotonic()
            if self.is_shown:
                self.update(completed=read)
            elif read and now - self._last_logged >= _SECONDS_BETWEEN_LOG_LINES:
                self._last_logged = now
                speed = read / (now - self._started)
                remaining = datetime.timedelta(seconds=round(max(self._total - read, 0) / speed))
                logger.info(f"{read / self._total:.0%}, {filesize.decimal(int(speed))}/s, {remaining} left")
            yield item
