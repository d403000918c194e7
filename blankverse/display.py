"""Text for people, on a terminal or a page."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""

    def as_text(self) -> str:
        """Aligned, and valid as Markdown."""
        cells = [[escape_control_characters(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [
            " | ".join(map(str.ljust, row, widths)) for row in (cells[0], ["-" * one for one in widths], *cells[1:])
        ]
        return "\n\n".join(filter(None, [self.title, "\n".join(f"| {line} |" for line in lines), self.note]))


def escape_control_characters(text: str, but: str = "") -> str:
    """With control characters spelt out: neither a corpus nor a model may steer the terminal."""
    codes = (code for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in but)
    return text.translate({code: repr(chr(code))[1:-1] for code in codes})


def format_number(count: float) -> str:
    """To three figures: 1.25M."""
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if 0.9995 * size <= count < 1e15:
            return f"{count / size:.3g}{letter}"
    return f"{count:.3g}"


@contextlib.contextmanager
def suppress_logging() -> Iterator[None]:
    """For work that is done again later, and speaks then."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
