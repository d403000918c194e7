"""CSV and TSV as programs and spreadsheets write them, with any common delimiter, title lines and blank rows.

`pyarrow.csv` is not used: it accepts a quote that is never closed, and so merges the rest of the file into one cell.
"""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterator

from blankverse.data_pipeline.readers.errors import AmbiguousFormatError, ParseError
from blankverse.data_pipeline.readers.fields import Documents, FieldChooser, NamePredicate, is_metadata, normalize_name
from blankverse.data_pipeline.readers.long_text import MAX_STRING_LENGTH, spill
from blankverse.data_pipeline.readers.streams import TextStream
from blankverse.data_pipeline.readers.table_layout import (
    MAX_SAMPLED_LINE,
    TableLayout,
    find_header,
    is_number,
    is_summary,
    skip_units,
)
from blankverse.data_pipeline.readers.table_quoting import has_quoted_cells

_SAMPLE_LINES = 5000
_SAMPLE_CHARACTERS = 2**22
_SAMPLE_ROWS = 200
_MAX_TOTALS_CELL = 30
# What R, pandas and spreadsheets write in a column of numbers.
_PLACEHOLDER = re.compile(r"\s*(nan|n/?a|null|-?inf(inity)?|#[\w/]+[!?]?|-)\s*", re.IGNORECASE)

Rows = Iterator[tuple[int, list[str] | ParseError]]
"""Rows, each with the number of its first line."""


def read_table(text: TextStream, fields: FieldChooser, kind: str) -> Documents:
    layout = find_layout(text, kind, fields.match_names)
    if layout is None:
        yield ""
        return
    names = layout.names
    numbers = _find_numeric_columns(_blank_totals(read_rows(text, layout, kind), names), len(names))
    column = _choose_text_column(layout, numbers, fields)
    # A column that began with numbers may continue with text.
    watched = set() if fields.is_final(names[column]) else numbers
    for number, row in _blank_totals(read_rows(text, layout, kind), names):
        if isinstance(row, ParseError):
            yield row
            continue
        if watched and (changed := {i for i in watched if not _is_numeric(row[i])}):
            watched -= changed
            non_numeric = [name for i, name in enumerate(names) if i not in watched]
            fields.confirm(names[column], names, non_numeric, f"line {number}")
        yield spill(row.pop(column))  # The generators above still refer to the row.


def find_layout(text: TextStream, kind: str, has_known_name: NamePredicate) -> TableLayout | None:
    """Find a table's header and dialect, or return None if it is empty. A TSV's quoting depends on the whole file."""
    sample = _read_sample(text)
    layout = find_header(sample, ",;\t|" if kind == "csv" else "\t,;|", has_known_name)
    if layout is None:
        return None
    layout = skip_units(layout, sample)
    if kind != "tsv" or sample[layout.header_index].startswith('"'):
        return layout._replace(quoted=kind != "plain-tsv")
    lines = itertools.islice(_readable_lines(text), layout.first_row_index, None)
    return layout._replace(quoted=has_quoted_cells(lines, layout, text.options))


def read_rows(text: TextStream, layout: TableLayout, kind: str) -> Rows:
    """Yield the rows, without blank ones and the headers that concatenated files repeat."""
    width = len(layout.names)
    header = [normalize_name(name) for name in layout.names]
    hint = "Fix it"
    if kind == "tsv" and layout.quoted:
        hint += f", or set {text.options.setting('format', 'plain-tsv')} if quotes are text"
    for number, row in _parse_rows(text, layout, hint):
        if isinstance(row, ParseError):
            yield number, row
        elif not any(map(str.strip, row)):
            continue
        elif not layout.fits(row):
            cause = f"it has {len(row)} columns, and the header has {width}"
            yield number, ParseError(cause, f"line {number}", hint=hint)
        elif len(row) > width and layout.has_votes:
            yield number, [*row[: width - 1], next(filter(str.strip, reversed(row[width - 1 :])), "")]
        else:
            may_be_header = width > 1 and sum(map(len, row)) <= 99 * width
            if not may_be_header or [normalize_name(cell.lstrip("\ufeff")) for cell in row[:width]] != header:
                yield number, row


def _read_sample(text: TextStream) -> list[str]:
    sample, size = [], 0
    for line in itertools.islice(_readable_lines(text), _SAMPLE_LINES):
        sample.append(line[:MAX_SAMPLED_LINE])
        if (size := size + len(line)) > _SAMPLE_CHARACTERS:
            break
    return sample


def _readable_lines(text: TextStream) -> Iterator[str]:
    """Yield the lines for inferring the layout. Errors that `skip_bad` allows are left for `read_rows` to report."""
    skip_bad, number = text.options.settings.skip_bad, 0
    try:
        for number, line in text.lines():  # noqa: B007
            if isinstance(line, ParseError) and not skip_bad:
                raise line
            yield "" if isinstance(line, ParseError) else str(line)
    except ParseError:
        if not (skip_bad and number):
            raise


def _blank_totals(rows: Rows, names: list[str]) -> Rows:
    """Replace a spreadsheet's rows of totals with empty cells, so that they are counted as empty documents."""

    def may_be_totals(row: list[str]) -> bool:
        if max(map(len, row)) > _MAX_TOTALS_CELL or not is_summary(row, is_last=True):
            return False
        return any(
            cell.strip() and is_number(cell) and not is_metadata(name) for name, cell in zip(names, row, strict=False)
        )

    held: list[tuple[int, list[str]]] = []  # Rows that are totals if they end the table.
    for number, row in rows:
        if isinstance(row, list) and may_be_totals(row):
            held.append((number, row))
            continue
        if held:
            yield from (
                (line, [""] * len(names) if is_summary(cells, is_last=False) else cells) for line, cells in held
            )
            held = []
        yield number, row
    yield from ((line, [""] * len(names)) for line, _ in held)


def _is_numeric(cell: str) -> bool:
    return is_number(cell) or _PLACEHOLDER.fullmatch(cell) is not None


def _find_numeric_columns(rows: Rows, width: int) -> set[int]:
    """Return the columns that hold only numbers in the first rows."""
    numbers, has_rows = set(range(width)), False
    with contextlib.suppress(ParseError):  # It is reported after the rows before it.
        for _, row in itertools.islice(rows, _SAMPLE_ROWS):
            if isinstance(row, list):
                numbers, has_rows = {i for i in numbers if _is_numeric(row[i])}, True
                row.clear()  # It may be huge, and so may the next.
    return numbers if has_rows else set()


def _choose_text_column(layout: TableLayout, numbers: set[int], fields: FieldChooser) -> int:
    names = layout.names
    non_numeric = [name for i, name in enumerate(names) if i not in numbers]
    # These show that the line is not the first document: a word above numbers, the name of an index column, and the
    # numbers that pandas gives to columns that have no names.
    is_header = (
        any(not _is_numeric(names[i]) for i in numbers)
        or (is_metadata(names[0]) and " " not in names[0])
        or names == list(map(str, range(len(names))))
    )
    location = f"line {layout.header_index + 1}"
    try:
        return names.index(fields.choose(names, non_numeric, location, by_elimination=is_header))
    except AmbiguousFormatError as error:
        if len(names) == 1:
            as_lines = " ".join(fields.options.setting(*option) for option in (("format", "text"), ("split", "line")))
            error.hint += f"; or, if it has no header, {as_lines}"
        raise


def _parse_rows(text: TextStream, layout: TableLayout, hint: str) -> Rows:
    start = size = 0
    bad_line: ParseError | None = None

    def feed() -> Iterator[str]:
        nonlocal start, size, bad_line
        for number, line in itertools.islice(text.lines(), layout.first_row_index, None):
            start = start or number
            if isinstance(line, ParseError):
                # The bad line may open or close a quote, so reading cannot continue inside a quoted cell.
                if number > start:
                    raise line
                bad_line, line = line, ""
            if (size := size + len(line) + 1) > text.options.max_characters + 1:
                raise text.options.too_long_error(f"line {start}", "Close its quote")
            if number > start:
                yield "\n"  # The reader keeps it, since it is inside a quoted cell.
            yield str(line)

    lines = feed()
    reader = layout.reader(lines)
    while True:
        try:
            row: list[str] | ParseError | None = next(reader, None)
        except csv.Error as error:
            if "end of data" in str(error):
                raise ParseError("a quote is never closed", f"line {start}", hint=hint) from None
            row = ParseError("a cell continues after its closing quote", f"line {start}", hint=hint)
        if row is None:
            return
        if size > MAX_STRING_LENGTH:  # A reader never shrinks its buffer, which takes four bytes per character.
            reader = layout.reader(lines)
        yield start, bad_line or row
        start, size, bad_line = 0, 0, None
