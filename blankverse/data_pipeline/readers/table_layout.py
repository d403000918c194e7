"""Detection of a table's header line and delimiter. `csv.Sniffer` cannot skip a title above the header."""

import contextlib
import csv
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

_NO_SEPARATOR = "\uffff"
_MAX_TITLE_LINES = 10
_LINES_COMPARED = 200
_NUMBER = re.compile(r"\s*([-+]?[\d.,]*\d(e[-+]?\d+)?|true|false|)\s*", re.IGNORECASE)
_NAME = re.compile(r"(?![\s\d]).{0,60}")

csv.field_size_limit(2**31 - 1)  # `max_characters` limits whole records instead.


class TableLayout(NamedTuple):
    """The header and the dialect of a table."""

    header_index: int
    """The index of the header among the file's lines, from 0."""
    names: list[str]
    separator: str
    spaced: bool = False
    """Whether a space follows each separator."""
    quoted: bool = True

    def reader(self, lines: Iterable[str]) -> Any:
        quote = '"' if self.quoted else None
        return csv.reader(lines, delimiter=self.separator, quotechar=quote, skipinitialspace=self.spaced, strict=True)

    def fits(self, row: list[str]) -> bool:
        """Return whether a row has a cell for each column, and only empty cells after those."""
        width = len(self.names)
        return len(row) == width or (len(row) > width and (self.has_votes or len(_trim_row(row)) <= width))

    @property
    def has_votes(self) -> bool:
        """Whether the table is GLUE's SNLI, whose rows have one to five annotators' labels before the gold label."""
        return self.names[-2:] == ["label1", "gold_label"]

    def lines_below(self, lines: Sequence[str]) -> Sequence[str]:
        """Return a sample of the file's lines that follow the header."""
        return lines[self.header_index + 1 :][:_LINES_COMPARED]

    def rows(self, lines: Sequence[str]) -> list[list[str]]:
        """Parse the rows that are not blank, up to any error."""
        rows: list[list[str]] = []
        with contextlib.suppress(csv.Error):
            for row in self.reader(f"{line}\n" for line in lines):
                if "".join(row).strip():
                    rows.append(row)
        return rows


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def find_header(
    lines: Sequence[str], separators: str, has_known_name: Callable[[Collection[str]], object]
) -> TableLayout | None:
    """Return the layout of the first line that is as wide as the rows below it, or None if the table is empty.

    Any cell may contain the word "text", so a known name alone does not prove that a line is the header.
    """
    blank = f'{separators} "'
    # Excel's `sep=` line is not a row.
    filled = [i for i, line in enumerate(lines) if line.strip(blank) and not line.lower().startswith("sep=")]
    if not filled:
        return None

    def fit_fraction(layout: TableLayout) -> float:
        candidates = [layout._replace(quoted=quoted).rows(layout.lines_below(lines)) for quoted in (True, False)]
        fractions = (sum(map(layout.fits, rows)) / len(rows) for rows in candidates if rows)
        return max(fractions, default=1.0)

    def score(layout: TableLayout) -> tuple[bool, bool, float]:
        return len(layout.names) > 1, bool(has_known_name(layout.names)), fit_fraction(layout)

    def best_layout(index: int) -> TableLayout:
        headers = (_parse_header(lines[index], index, separator) for separator in separators)
        return max((_add_index_column(header, lines) for header in headers), key=score)

    first, *later = map(best_layout, filled[:_MAX_TITLE_LINES])
    # A header below a title must also look like a header. Otherwise the first line heads a single column.
    below = next((layout for layout in later if len(layout.names) > 1 and fit_fraction(layout) >= 0.5), None)
    if below is None or below.spaced or not all(map(_NAME.fullmatch, below.names)):
        return first
    if len(first.names) == 1:
        return below
    # A sentence with commas, or headings over groups of columns, can be as wide as the table.
    may_be_title = first.spaced or "" in first.names[1:]
    is_title = may_be_title and has_known_name(below.names) and not has_known_name(first.names)
    return below if is_title or fit_fraction(first) < 0.5 else first


def _parse_header(line: str, index: int, separator: str) -> TableLayout:
    spaced = line.count(separator) == line.count(f"{separator} ") > 0
    layout = TableLayout(index, [], separator, spaced)
    names = _trim_row(next(iter(layout.rows([line])), [line]))
    # With one column there is nothing to separate, so writers leave commas unquoted, unless they pad the rows.
    if len(names) == 1 and not line.rstrip(" ").endswith(separator):
        return TableLayout(index, names, _NO_SEPARATOR)
    return layout._replace(names=names)


def _add_index_column(layout: TableLayout, lines: Sequence[str]) -> TableLayout:
    """Add a last column that has no name and a different integer in each row, like a pandas index."""
    if not lines[layout.header_index].endswith(layout.separator):
        return layout
    extra = [_trim_row(row)[len(layout.names) :] for row in layout.rows(layout.lines_below(lines))]
    numbers = {cells[0] for cells in extra if len(cells) == 1 and cells[0].isdecimal()}
    return layout._replace(names=[*layout.names, ""]) if 1 < len(extra) == len(numbers) else layout


def _trim_row(row: list[str]) -> list[str]:
    return row[: max((index + 1 for index, cell in enumerate(row) if cell.strip()), default=0)]
