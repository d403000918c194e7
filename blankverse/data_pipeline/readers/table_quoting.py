"""Detection of whether the quotes in a TSV enclose cells, as in pandas and Excel, or are text, as in GLUE."""

import pickle
import re
import tempfile
from collections.abc import Iterator

from blankverse.data_pipeline.readers.errors import AmbiguousFormatError, ParseError
from blankverse.data_pipeline.readers.options import ReadOptions
from blankverse.data_pipeline.readers.streams import NumberedLine
from blankverse.data_pipeline.readers.table_layout import TableLayout

_SPOOL_BYTES = 2**24
_OPENED = '"(?:[^"]++|"")*+'
_QUOTED = re.compile(f'{_OPENED}(?:"|$)')


def split_by_quoting(
    lines: Iterator[NumberedLine], layout: TableLayout, options: ReadOptions
) -> Iterator[tuple[TableLayout, Iterator[NumberedLine]]]:
    """Yield the lines before the first quote and then the rest, each with the layout for reading them.

    The rest is spooled to a temporary file until all of it has been seen, so the decision depends on the whole file.
    """
    evidence = _QuotingEvidence(layout, options)
    first_quoted: list[NumberedLine] = []

    def until_quote() -> Iterator[NumberedLine]:
        for line in lines:
            evidence.add(*line)
            if isinstance(line[1], str) and '"' in line[1]:
                first_quoted.append(line)
                return
            yield line

    yield layout._replace(quoted=False), until_quote()
    if not first_quoted:
        return
    with tempfile.SpooledTemporaryFile(_SPOOL_BYTES) as spool:
        pickle.dump(first_quoted[0], spool)
        count, deferred = 1, None
        try:
            for line in lines:
                evidence.add(*line)
                pickle.dump(line, spool)
                count += 1
        except ParseError as error:  # The rows before the error are still good.
            deferred = error
        spool.seek(0)
        yield layout._replace(quoted=evidence.is_quoted()), (pickle.load(spool) for _ in range(count))
    if deferred is not None:
        raise deferred


class _QuotingEvidence:
    """Counts the rows that only a quoting writer would produce, and those that no quoting writer would."""

    def __init__(self, layout: TableLayout, options: ReadOptions) -> None:
        self._layout, self._options = layout, options
        separator = re.escape(layout.separator)
        cell = f'(?:{_OPENED}"|[^"{separator}]*+)'
        cells = f"(?:{cell}{separator}{' *' if layout.spaced else ''})*+"
        self._closed, self._open = re.compile(cells + cell), re.compile(cells + _OPENED)
        self._counts = {"quoted": 0, "bare": 0}
        self._first_lines: dict[str, int] = {}
        self._quotes_follow_commas = True
        # The state of the current row.
        self._start, self._size, self._needs_quotes = 0, 0, False

    def add(self, number: int, line: str | ParseError) -> None:
        if isinstance(line, ParseError):
            return
        if not self._start and '"' not in line:
            self._quotes_follow_commas &= "," not in line
            return
        text = f'"{line}' if self._start else line
        self._start = self._start or number
        self._size += len(line) + 1
        quoted = _QUOTED.findall(text)
        self._needs_quotes |= (
            any('""' in cell[1:-1] for cell in quoted)
            or not self._layout.fits(line.split(self._layout.separator))
            or (len(self._layout.names) == 1 and (number > self._start or line == '""'))
        )
        self._quotes_follow_commas &= all("," in cell for cell in quoted) and "," not in _QUOTED.sub("", text)
        if self._closed.fullmatch(text):
            self._end_row("quoted" if self._needs_quotes else None)
        elif self._size > self._options.max_characters or not self._open.fullmatch(text):
            self._end_row("bare")

    def is_quoted(self) -> bool:
        if self._start:
            self._end_row("bare")
        quoted, bare = self._counts["quoted"], self._counts["bare"]
        if not bare:
            # Excel also quotes each cell that holds a comma.
            return quoted > 0 or self._quotes_follow_commas
        if bare > quoted:
            return False
        as_cells, as_text = (self._options.setting("format", name) for name in ("csv", "plain-tsv"))
        raise AmbiguousFormatError(
            f"its quotes are text, but those of line {self._first_lines['quoted']} enclose a cell",
            f"line {self._first_lines['bare']}",
            hint=f"Set {as_cells} if cells are quoted, or {as_text} if quotes are text",
        )

    def _end_row(self, kind: str | None) -> None:
        if kind is not None:
            self._counts[kind] += 1
            self._first_lines.setdefault(kind, self._start)
        self._start, self._size, self._needs_quotes = 0, 0, False
