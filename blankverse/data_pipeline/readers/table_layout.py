"""Which line of a table is its header, and what separates its cells."""

import contextlib
import csv
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

_NO_SEPARATOR = "\uffff"
_TITLE_LINES, _LINES_COMPARED = 10, 200
_NUMBER = re.compile(r"\s*([-+]?[\d.,]*\d(e[-+]?\d+)?|true|false|)\s*", re.IGNORECASE)
_NAME = re.compile(r"(?![\s\d]).{0,60}")

csv.field_size_limit(2**31 - 1)  # The limit on a record stands in for this.


class Layout(NamedTuple):
    at: int
    """The header's place among the file's lines, from 0."""
    names: list[str]
    separator: str
    spaced: bool = False
    """A space follows each separator."""
    quoted: bool = True

    def reader(self, lines: Iterable[str]) -> Any:
        quote = '"' if self.quoted else None
        return csv.reader(lines, delimiter=self.separator, quotechar=quote, skipinitialspace=self.spaced, strict=True)

    def fits(self, row: list[str]) -> bool:
        """Say whether a row has a cell for each column, and none after them but empty ones."""
        width = len(self.names)
        return len(row) == width or (len(row) > width and (self.has_votes or len(_trimmed(row)) <= width))

    @property
    def has_votes(self) -> bool:
        """Say whether it is GLUE's SNLI, whose rows have one to five annotators' labels before the gold label."""
        return self.names[-2:] == ["label1", "gold_label"]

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
    lines: Sequence[str], separators: str, names_text: Callable[[Collection[str]], object]
) -> Layout | None:
    """The first line that is as wide as the rows below it. Any cell may say "text", so that alone proves nothing."""
    # Excel's hint is not a row.
    filled = [
        at for at, line in enumerate(lines) if line.strip(f'{separators} "') and not line.lower().startswith("sep=")
    ]
    if not filled:
        return None

    def fit(layout: Layout) -> float:
        below = lines[layout.at + 1 :][:_LINES_COMPARED]
        readings = [layout._replace(quoted=quoted).rows(below) for quoted in (True, False)]
        shares = (sum(map(layout.fits, rows)) / len(rows) for rows in readings if rows)
        return max(shares, default=1.0)

    def best_reading(at: int) -> Layout:
        readings = [_with_last_index(_as_header(lines[at], at, separator), lines) for separator in separators]
        return max(readings, key=lambda one: (len(one.names) > 1, bool(names_text(one.names)), fit(one)))

    first, *later = map(best_reading, filled[:_TITLE_LINES])
    # Below a title, a header must also look like one. Otherwise the title is the header of a single column.
    below = next((one for one in later if len(one.names) > 1 and fit(one) >= 0.5), None)
    if below is None or below.spaced or not all(map(_NAME.fullmatch, below.names)):
        return first
    if len(first.names) == 1:
        return below
    # A sentence with commas, or headings over groups of columns, can be as wide as the table.
    is_title = (first.spaced or "" in first.names[1:]) and names_text(below.names) and not names_text(first.names)
    return below if is_title or fit(first) < 0.5 else first


def _as_header(line: str, at: int, separator: str) -> Layout:
    spaced = line.count(separator) == line.count(f"{separator} ") > 0
    layout = Layout(at, [], separator, spaced)
    names = _trimmed(next(iter(layout.rows([line])), [line]))
    # With one column there is nothing to separate, so writers leave commas unquoted, unless they pad the rows.
    if len(names) == 1 and not line.rstrip(" ").endswith(separator):
        return Layout(at, names, _NO_SEPARATOR)
    return layout._replace(names=names)


def _with_last_index(layout: Layout, lines: Sequence[str]) -> Layout:
    """Add a last column that has no name and a different whole number in each row, as pandas' index has."""
    if not lines[layout.at].endswith(layout.separator):
        return layout
    extra = [_trimmed(row)[len(layout.names) :] for row in layout.rows(lines[layout.at + 1 :][:_LINES_COMPARED])]
    numbers = {cells[0] for cells in extra if len(cells) == 1 and cells[0].isdecimal()}
    return layout._replace(names=[*layout.names, ""]) if 1 < len(extra) == len(numbers) else layout


def _trimmed(row: list[str]) -> list[str]:
    return row[: max((index + 1 for index, cell in enumerate(row) if cell.strip()), default=0)]
