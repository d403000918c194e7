"""CSV and TSV as programs and spreadsheets write them, with any common delimiter, title lines and blank rows."""

import csv
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from blankverse.data_pipeline.readers.errors import AmbiguousFormatError, ParseError, split_head
from blankverse.data_pipeline.readers.fields import Documents, FieldChooser, is_metadata, normalize_name
from blankverse.data_pipeline.readers.options import ReadOptions
from blankverse.data_pipeline.readers.streams import NumberedLine, TextStream
from blankverse.data_pipeline.readers.table_layout import TableLayout, find_header, is_number
from blankverse.data_pipeline.readers.table_quoting import split_by_quoting

_SAMPLE_LINES = 5000
_SAMPLE_CHARACTERS = 2**22
_SAMPLE_ROWS = 200

Rows = Iterator[tuple[int, list[str] | ParseError]]
"""Rows, each with the number of its first line."""


class DelimitedTable(NamedTuple):
    layout: TableLayout
    header: str
    rows: Rows


def read_table(text: TextStream, fields: FieldChooser, kind: str) -> Documents:
    table = open_table(text, kind, fields.match_names)
    if table is None:
        yield ""
        return
    names = table.layout.names
    first_rows, rest = split_head(table.rows, _SAMPLE_ROWS)
    columns = zip(*(row[: len(names)] for _, row in first_rows if isinstance(row, list)), strict=True)
    numbers = {i for i, cells in enumerate(columns) if all(map(is_number, cells))}
    column = _choose_text_column(table.layout, numbers, fields)
    # A column that began with numbers may continue with text.
    watched = set() if fields.is_final(names[column]) else numbers
    for number, row in itertools.chain(first_rows, rest):
        if isinstance(row, ParseError):
            yield row
            continue
        if watched and (changed := {i for i in watched if not is_number(row[i])}):
            watched -= changed
            non_numeric = [name for i, name in enumerate(names) if i not in watched]
            fields.confirm(names[column], names, non_numeric, f"line {number}")
        yield row[column]


def open_table(
    text: TextStream, kind: str, has_known_name: Callable[[Collection[str]], object]
) -> DelimitedTable | None:
    """Find a table's header, or return None if it is empty. `has_known_name` recognizes the caller's columns."""
    lines = text.lines()
    sample = _read_sample(lines, text.options)
    texts = [line if isinstance(line, str) else "" for _, line in sample]
    layout = find_header(texts, ",;\t|" if kind == "csv" else "\t,;|", has_known_name)
    if layout is None:
        return None
    header = texts[layout.header_index]
    below = itertools.chain(sample[layout.header_index + 1 :], lines)
    parts: Iterable[tuple[TableLayout, Iterator[NumberedLine]]] = [(layout._replace(quoted=kind != "plain-tsv"), below)]
    if kind == "tsv" and not header.startswith('"'):
        parts = split_by_quoting(below, layout, text.options)
    rows = (row for dialect, part in parts for row in _validate_rows(part, dialect, text.options, kind))
    return DelimitedTable(layout, header, rows)


def _validate_rows(lines: Iterator[NumberedLine], layout: TableLayout, options: ReadOptions, kind: str) -> Rows:
    """Yield the rows, without blank ones and the headers that concatenated files repeat."""
    width = len(layout.names)
    header = [normalize_name(name) for name in layout.names]
    hint = "Fix it"
    if kind == "tsv" and layout.quoted:
        hint += f", or set {options.setting('format', 'plain-tsv')} if quotes are text"
    for number, row in _parse_rows(lines, layout, options, hint):
        if isinstance(row, ParseError):
            yield number, row
        elif not (joined := "".join(row)).strip():
            continue
        elif not layout.fits(row):
            cause = f"it has {len(row)} columns, and the header has {width}"
            yield number, ParseError(cause, f"line {number}", hint=hint)
        elif len(row) > width and layout.has_votes:
            yield number, [*row[: width - 1], next(filter(str.strip, reversed(row[width - 1 :])), "")]
        else:
            may_be_header = width > 1 and len(joined) <= 99 * width
            if not may_be_header or [normalize_name(cell.lstrip("\ufeff")) for cell in row[:width]] != header:
                yield number, row


def _read_sample(lines: Iterator[NumberedLine], options: ReadOptions) -> list[NumberedLine]:
    sample, size = [], 0
    for number, line in itertools.islice(lines, _SAMPLE_LINES):
        if isinstance(line, ParseError) and not options.settings.skip_bad:
            raise line
        sample.append((number, line))
        if (size := size + len(str(line))) > _SAMPLE_CHARACTERS:
            break
    return sample


def _choose_text_column(layout: TableLayout, numbers: set[int], fields: FieldChooser) -> int:
    names = layout.names
    non_numeric = [name for i, name in enumerate(names) if i not in numbers]
    # Only a word above numbers, or the name of an index column, shows that the line is not the first document.
    is_header = any(not is_number(names[i]) for i in numbers) or (is_metadata(names[0]) and " " not in names[0])
    location = f"line {layout.header_index + 1}"
    try:
        return names.index(fields.choose(names, non_numeric, location, by_elimination=is_header))
    except AmbiguousFormatError as error:
        if len(names) == 1:
            as_lines = " ".join(fields.options.setting(*option) for option in (("format", "text"), ("split", "line")))
            error.hint += f"; or, if it has no header, {as_lines}"
        raise


def _parse_rows(lines: Iterator[NumberedLine], layout: TableLayout, options: ReadOptions, hint: str) -> Rows:
    start = size = 0
    bad_line: ParseError | None = None

    def feed() -> Iterator[str]:
        nonlocal start, size, bad_line
        for number, line in lines:
            start = start or number
            size += len(str(line)) + 1
            if isinstance(line, ParseError):
                # The bad line may open or close a quote, so reading cannot continue inside a quoted cell.
                if number > start:
                    raise line
                bad_line, line = line, ""
            elif size > options.max_characters + 1:
                raise options.too_long_error(f"line {start}", "Close its quote")
            yield f"{line}\n"

    reader = layout.reader(feed())
    while True:
        try:
            row = next(reader, None)
        except csv.Error as error:
            if "end of data" in str(error):
                raise ParseError("a quote is never closed", f"line {start}", hint=hint) from None
            row = ParseError("a cell continues after its closing quote", f"line {start}", hint=hint)
        if row is None:
            return
        yield start, bad_line or row
        start, size, bad_line = 0, 0, None
