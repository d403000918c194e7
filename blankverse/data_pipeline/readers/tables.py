"""CSV and TSV as programs and spreadsheets write them: any usual separator, a title above the header, blank rows."""

import csv
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from blankverse.data_pipeline.readers.errors import AmbiguousFormatError, ParseError, split_head
from blankverse.data_pipeline.readers.fields import Documents, FieldChooser, is_metadata, normalize_name
from blankverse.data_pipeline.readers.options import ReadOptions
from blankverse.data_pipeline.readers.streams import NumberedLine, TextStream
from blankverse.data_pipeline.readers.table_layout import Layout, find_header, is_number
from blankverse.data_pipeline.readers.table_quoting import sections

_SAMPLE_LINES, _SAMPLE_CHARACTERS = 5000, 2**22
_ROWS_TO_CHOOSE_BY = 200

Rows = Iterator[tuple[int, list[str] | ParseError]]
"""Each with the line on which it starts."""


class Table(NamedTuple):
    layout: Layout
    header: str
    rows: Rows


def read_table(text: TextStream, fields: FieldChooser, kind: str) -> Documents:
    table = open_table(text, kind, fields.by_name)
    if table is None:
        yield ""
        return
    names, (first_rows, rest) = table.layout.names, split_head(table.rows, _ROWS_TO_CHOOSE_BY)
    columns = zip(*(row[: len(names)] for _, row in first_rows if isinstance(row, list)), strict=True)
    numbers = {at for at, cells in enumerate(columns) if all(map(is_number, cells))}
    column = _text_column(table.layout, numbers, fields)
    # A column that began with numbers may go on with text.
    watched = set() if fields.is_final(names[column]) else numbers
    for number, row in itertools.chain(first_rows, rest):
        if isinstance(row, ParseError):
            yield row
            continue
        if watched and (changed := {at for at in watched if not is_number(row[at])}):
            watched -= changed
            not_numbers = [name for at, name in enumerate(names) if at not in watched]
            fields.confirm(names[column], names, not_numbers, f"line {number}")
        yield row[column]


def open_table(text: TextStream, kind: str, names_text: Callable[[Collection[str]], object]) -> Table | None:
    """None if it is empty. `names_text` says whether some names are those of a header that the caller can use."""
    lines = text.lines()
    sample = _sample(lines, text.options)
    texts = [line if isinstance(line, str) else "" for _, line in sample]
    layout = find_header(texts, ",;\t|" if kind == "csv" else "\t,;|", names_text)
    if layout is None:
        return None
    header, below = texts[layout.at], itertools.chain(sample[layout.at + 1 :], lines)
    parts: Iterable[tuple[Layout, Iterator[NumberedLine]]] = [(layout._replace(quoted=kind != "plain-tsv"), below)]
    if kind == "tsv" and not header.startswith('"'):
        parts = sections(below, layout, text.options)
    return Table(layout, header, (row for own, part in parts for row in _whole_rows(part, own, text.options, kind)))


def _whole_rows(lines: Iterator[NumberedLine], layout: Layout, options: ReadOptions, kind: str) -> Rows:
    width, header = len(layout.names), [normalize_name(name) for name in layout.names]
    hint = "Mend it"
    if kind == "tsv" and layout.quoted:
        hint += f", or set {options.spell('format', 'plain-tsv')} if quotes are text"
    for number, row in _rows(lines, layout, options, hint):
        if isinstance(row, ParseError):
            yield number, row
        elif not (joined := "".join(row)).strip():
            continue
        elif not layout.fits(row):
            yield (
                number,
                ParseError(f"it has {len(row)} columns, and the header {width}", f"line {number}", hint=hint),
            )
        elif len(row) > width and layout.has_votes:
            yield number, [*row[: width - 1], next(filter(str.strip, reversed(row[width - 1 :])), "")]
        # Joined files repeat their header.
        elif (
            width == 1
            or len(joined) > 99 * width
            or [normalize_name(cell.lstrip("\ufeff")) for cell in row[:width]] != header
        ):
            yield number, row


def _sample(lines: Iterator[NumberedLine], options: ReadOptions) -> list[NumberedLine]:
    sample, size = [], 0
    for number, line in itertools.islice(lines, _SAMPLE_LINES):
        if isinstance(line, ParseError) and not options.settings.skip_bad:
            raise line
        sample.append((number, line))
        if (size := size + len(str(line))) > _SAMPLE_CHARACTERS:
            break
    return sample


def _text_column(layout: Layout, numbers: set[int], fields: FieldChooser) -> int:
    names = layout.names
    not_numbers = [name for at, name in enumerate(names) if at not in numbers]
    # Only a word above numbers, or a name such as an index has, shows that the line is not the first document.
    is_header = any(not is_number(names[at]) for at in numbers) or (is_metadata(names[0]) and " " not in names[0])
    try:
        return names.index(fields.choose(names, not_numbers, f"line {layout.at + 1}", by_elimination=is_header))
    except AmbiguousFormatError as ambiguity:
        if len(names) == 1:
            as_lines = " ".join(fields.options.spell(*option) for option in (("format", "text"), ("split", "line")))
            ambiguity.hint += f"; or, if it has no header, {as_lines}"
        raise


def _rows(lines: Iterator[NumberedLine], layout: Layout, options: ReadOptions, hint: str) -> Rows:
    start = size = 0
    spoilt: ParseError | None = None

    def feed() -> Iterator[str]:
        nonlocal start, size, spoilt
        for number, line in lines:
            start, size = start or number, size + len(str(line)) + 1
            if isinstance(line, ParseError):
                # It is not known whether the line opens or closes a quote, so there is no reading on inside one.
                if number > start:
                    raise line
                spoilt, line = line, ""
            elif size > options.limit + 1:
                raise options.too_long(f"line {start}", "Close its quote")
            yield f"{line}\n"

    reader = layout.reader(feed())
    while True:
        try:
            row = next(reader, None)
        except csv.Error as error:
            if "end of data" in str(error):
                raise ParseError("a quote is never closed", f"line {start}", hint=hint) from None
            row = ParseError("a cell goes on after its closing quote", f"line {start}", hint=hint)
        if row is None:
            return
        yield start, spoilt or row
        start, size, spoilt = 0, 0, None
