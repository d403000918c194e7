"""Detection of a table's header line and delimiter. `csv.Sniffer` cannot skip a title above the header."""

import contextlib
import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from blankverse.data_pipeline.readers.fields import NamePredicate

_NO_SEPARATOR = "\uffff"
_MAX_TITLE_LINES = 10
_LINES_COMPARED = 200
_NUMBER = re.compile(r"\s*([-+\u2212]?[\d.,]*\d(e[-+]?\d+)?|\([\d.,]*\d\)|true|false|)\s*", re.IGNORECASE)
_NAME = re.compile(r"(?![\s\d]).{0,60}")
_TOTAL = re.compile(r"(Grand |Sub-?)?[Tt]otals?|Sum|Summe|Gesamt|Totale|Totaal|Итого|合计|合計")
_STATISTIC = re.compile(r"Average|Mean|Count")

MAX_SAMPLED_LINE = 2**20
"""A line of this length may have been truncated, and so does not show how wide the table is."""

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
    header_lines: int = 1
    """The number of lines from the header to the first row, which includes any row of units."""

    @property
    def first_row_index(self) -> int:
        return self.header_index + self.header_lines

    def reader(self, lines: Iterable[str]) -> Iterator[list[str]]:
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
        return [line for line in lines[self.first_row_index :][:_LINES_COMPARED] if len(line) < MAX_SAMPLED_LINE]

    def rows(self, lines: Sequence[str]) -> list[list[str]]:
        """Parse the rows that are not blank, up to any error."""
        rows: list[list[str]] = []
        with contextlib.suppress(csv.Error):
            for row in self.reader(f"{line}\n" for line in lines):
                if "".join(row).strip():
                    rows.append(row)
        return rows

    def numeric_columns(self, lines: Sequence[str]) -> set[int]:
        """Return the columns in which most of the sampled cells are numbers."""
        rows = (row[: len(self.names)] for row in self.rows(self.lines_below(lines)) if self.fits(row))
        columns = ([cell for cell in column if cell.strip()] for column in zip(*rows, strict=True))
        return {index for index, cells in enumerate(columns) if 2 * sum(map(is_number, cells)) > len(cells)}


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_summary(cells: Iterable[str], *, is_last: bool) -> bool:
    """Return whether a row is numbers and one word, such as Total. A word that may be a review must end the table."""
    words = (cell for cell in cells if not is_number(cell))
    word = next(words, "").strip().rstrip(": ")
    is_total = _TOTAL.fullmatch(word.capitalize()) and (is_last or not word.islower())
    is_statistic = is_last and _STATISTIC.fullmatch(word)
    return bool(is_total or is_statistic) and next(words, None) is None


def skip_units(layout: TableLayout, lines: Sequence[str]) -> TableLayout:
    """Extend the header over the next line, if that has words above columns of numbers and nothing above the others."""
    longer = layout._replace(header_lines=2)
    row = next(iter(layout.rows(lines[layout.first_row_index : longer.first_row_index])), [])
    filled = {index for index, cell in enumerate(row) if cell.strip()}
    if not layout.fits(row) or any(is_number(row[index]) for index in filled):
        return layout
    numeric = longer.numeric_columns(lines)
    return longer if filled <= numeric and len(numeric) < len(layout.names) else layout


def find_header(lines: Sequence[str], separators: str, has_known_name: NamePredicate) -> TableLayout | None:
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
    # A sentence with commas, or headings over groups of columns, can be as wide as the table. The line below is then
    # not a row if it has a word above numbers, or only known names.
    may_be_title = (
        first.spaced
        or "" in first.names[1:]
        or any(not is_number(below.names[index]) for index in below.numeric_columns(lines))
        or all(has_known_name([name]) for name in below.names)
    )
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
