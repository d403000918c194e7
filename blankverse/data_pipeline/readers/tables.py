"""CSV and TSV as programs and spreadsheets write them: any usual separator, a title above the header, blank rows."""

import csv
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from blankverse.data_pipeline.readers.faults import Ambiguity, Fault, Options
from blankverse.data_pipeline.readers.fields import Documents, FieldChooser, plain
from blankverse.data_pipeline.readers.streams import Piece, Text
from blankverse.data_pipeline.readers.table_layout import Layout, find_header, is_number, uses_quotes

_SAMPLE_LINES, _SAMPLE_CHARACTERS = 5000, 2**22


class Table(NamedTuple):
    layout: Layout
    first_rows: list[list[str]]
    rows: Iterator[tuple[int, list[str] | Fault]]
    """All below the header, each with the line on which it starts."""


def read_table(text: Text, fields: FieldChooser, kind: str) -> Documents:
    table = open_table(text, kind, fields.by_name)
    if table is None:
        yield ""
        return
    column = _text_column(table.layout, table.first_rows, fields)
    yield from (row if isinstance(row, Fault) else row[column] for _, row in table.rows)


def open_table(text: Text, kind: str, names_text: Callable[[Collection[str]], object]) -> Table | None:
    """None if it is empty. `names_text` says whether some names are those of a header that the caller can use."""
    lines = text.lines()
    sample = _sample(lines, text.options)
    texts = [line if isinstance(line, str) else "" for _, line in sample]
    layout = find_header(texts, ",;\t|" if kind == "csv" else "\t,;|", names_text)
    if layout is None:
        return None
    quoting = uses_quotes(layout, texts) if kind == "tsv" else kind == "csv"
    layout = layout._replace(quoted=quoting is not False)
    rows = _whole_rows(itertools.chain(sample[layout.at + 1 :], lines), layout, text.options, kind, quoting)
    return Table(layout, layout.rows(texts[layout.at + 1 :]), rows)


def _whole_rows(
    lines: Iterator[Piece], layout: Layout, options: Options, kind: str, quoting: bool | None
) -> Iterator[tuple[int, list[str] | Fault]]:
    width, header = len(layout.names), [plain(name) for name in layout.names]
    as_text, as_cells = (options.spell("format", name) for name in ("plain-tsv", "csv"))
    way_out = "Mend it"
    if kind == "tsv":
        way_out += (
            f", or set {as_text} if quotes are text" if layout.quoted else f", or set {as_cells} if cells are quoted"
        )
    for number, row in _rows(lines, layout, options, way_out):
        if isinstance(row, Fault):
            yield number, row
        elif not (joined := "".join(row)).strip():
            continue
        elif quoting is None and "\n" in joined:
            choice = f"Set {as_cells} if it does, or {as_text} if quotes are text"
            raise Ambiguity("a quote seems to join several lines", f"line {number}", way_out=choice)
        elif len(row) < width or "".join(row[width:]).strip():
            yield number, Fault(f"it has {len(row)} columns, and the header {width}", f"line {number}", way_out=way_out)
        # Joined files repeat their header.
        elif width == 1 or len(joined) > 99 * width or [plain(cell.lstrip("\ufeff")) for cell in row[:width]] != header:
            yield number, row


def _sample(lines: Iterator[Piece], options: Options) -> list[Piece]:
    sample, size = [], 0
    for number, line in itertools.islice(lines, _SAMPLE_LINES):
        if isinstance(line, Fault) and not options.settings.skip_bad:
            raise line
        sample.append((number, line))
        if (size := size + len(str(line))) > _SAMPLE_CHARACTERS:
            break
    return sample


def _text_column(layout: Layout, rows: list[list[str]], fields: FieldChooser) -> int:
    names = layout.names
    columns = zip(*(row for row in rows if len(row) >= len(names)), strict=False)
    numbers = [name for name, cells in zip(names, columns, strict=False) if all(map(is_number, cells))]
    not_numbers = [name for name in names if name not in numbers]
    # Only a word above a column of numbers shows that the line is a header at all, and not the first document.
    is_header = not all(map(is_number, numbers))
    try:
        return names.index(fields.choose(names, not_numbers, f"line {layout.at + 1}", by_elimination=is_header))
    except Ambiguity as ambiguity:
        if len(names) == 1:
            as_lines = " ".join(fields.options.spell(*option) for option in (("format", "text"), ("split", "line")))
            ambiguity.way_out += f"; or, if it has no header, {as_lines}"
        raise


def _rows(
    lines: Iterator[Piece], layout: Layout, options: Options, way_out: str
) -> Iterator[tuple[int, list[str] | Fault]]:
    """Each with the line on which it starts."""
    start = size = 0
    spoilt: Fault | None = None

    def feed() -> Iterator[str]:
        nonlocal start, size, spoilt
        for number, line in lines:
            start, size = start or number, size + len(str(line)) + 1
            if isinstance(line, Fault):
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
                raise Fault("a quote is never closed", f"line {start}", way_out=way_out) from None
            row = Fault("a cell goes on after its closing quote", f"line {start}", way_out=way_out)
        if row is None:
            return
        yield start, spoilt or row
        start, size, spoilt = 0, 0, None
