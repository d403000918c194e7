"""CSV and TSV as programs and spreadsheets write them: any usual separator, a title above the header, blank rows."""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from blankverse.data_pipeline.readers.faults import Ambiguity, Fault, Options
from blankverse.data_pipeline.readers.fields import Documents, FieldChooser, plain
from blankverse.data_pipeline.readers.streams import Piece, Text

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"
_HEADER_LINES = 30
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 5000, 2**22
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?|true|false|")

csv.field_size_limit(2**31 - 1)  # The limit on a record stands in for this.


class _Header(NamedTuple):
    at: int
    """Among the file's lines, from 0."""
    separator: str
    names: list[str]


def read_table(text: Text, fields: FieldChooser, kind: str) -> Documents:
    lines, size = text.lines(), 0
    sample: list[Piece] = []
    for number, line in itertools.islice(lines, _SAMPLE_LINES):
        sample.append((number, line))
        if isinstance(line, Fault) and not text.options.settings.skip_bad:
            raise line
        if (size := size + len(str(line))) > _SAMPLE_CHARACTERS and len(sample) > _HEADER_LINES:
            break
    texts = [line if isinstance(line, str) else "" for _, line in sample]
    header = _find_header(texts, fields, kind)
    if header is None:
        yield ""
        return
    below = texts[header.at + 1 :]
    quoted = kind == "csv" or (kind == "tsv" and _uses_quotes(below, header, texts[header.at]))
    column = _text_column(header, _parse(below, header.separator, quoted=quoted), fields)
    width, repeated = len(header.names), [plain(name) for name in header.names]
    way_out = "Mend it"
    if kind == "tsv":
        meaning, other_format = ("are text", "plain-tsv") if quoted else ("enclose cells", "csv")
        way_out += f", or if its quotes {meaning}, set {text.options.spell('format', other_format)}"
    rest = itertools.chain(sample[header.at + 1 :], lines)
    for number, row in _rows(rest, header.separator, quoted, text.options, way_out):
        if isinstance(row, Fault):
            yield row
        elif not "".join(row).strip():
            continue
        elif len(row) < width or "".join(row[width:]).strip():
            yield Fault(f"it has {len(row)} columns, and the header {width}", f"line {number}", way_out=way_out)
        # Joined files repeat their header.
        elif width == 1 or len(row[column]) > 99 or [plain(cell.lstrip("\ufeff")) for cell in row[:width]] != repeated:
            yield row[column]


def _reader(lines: Iterable[str], separator: str, *, quoted: bool) -> Any:
    return csv.reader(lines, delimiter=separator, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE, strict=True)


def _parse(lines: Sequence[str], separator: str, *, quoted: bool = True) -> list[list[str]]:
    """The rows that are not blank, up to any error."""
    rows: list[list[str]] = []
    with contextlib.suppress(csv.Error):
        for row in _reader((f"{line}\n" for line in lines), separator, quoted=quoted):
            rows += [row] * bool("".join(row).strip())
    return rows


def _find_header(lines: Sequence[str], fields: FieldChooser, kind: str) -> _Header | None:
    """The widest line that names the text; or else the first that is as wide as the rows below it."""
    separators = _SEPARATORS if kind == "csv" else "\t" + _SEPARATORS
    candidates = [
        _Header(index, separator, _without_trailing_blanks(row))
        for separator in separators
        for index, line in enumerate(lines[:_HEADER_LINES])
        if not line.lower().startswith("sep=")  # Excel's hint.
        for row in _parse([line], separator)
    ]

    def merit(header: _Header) -> tuple[bool, float, int]:
        rows = _parse(lines[header.at + 1 :][:_HEADER_LINES], header.separator)
        width = len(header.names)
        agreeing = sum(len(_without_trailing_blanks(row)) <= width <= len(row) for row in rows) / max(len(rows), 1)
        if fields.by_name(header.names):
            return True, width + agreeing / 2, -header.at
        return False, (agreeing >= 0.5) * width, -header.at

    header = max(candidates, key=merit, default=None)
    # With one column there is nothing to separate, so writers leave commas unquoted, unless they pad the rows.
    if header is not None and header.separator not in lines[header.at]:
        return header._replace(separator=_NO_SEPARATOR)
    return header


def _without_trailing_blanks(row: list[str]) -> list[str]:
    return row[: max((index + 1 for index, cell in enumerate(row) if cell.strip()), default=0)]


def _uses_quotes(lines: Sequence[str], header: _Header, header_line: str) -> bool:
    """Pandas and Excel quote a cell of a TSV as in CSV. GLUE's files, and those of most scripts, do not."""
    sample, separator = "".join(f"{line}\n" for line in lines), re.escape(header.separator)
    if header_line.startswith('"') or '"' not in sample:
        return True
    # A writer that quotes leaves no quote bare. The sample may end inside a cell.
    opened = '"(?:[^"]++|"")*+'
    if not re.fullmatch(f'(?:(?:{opened}"|[^"{separator}\n]*+)[{separator}\n])*+(?:{opened})?', sample):
        return False
    # And it quotes only a cell that needs it: one that holds a quote, a separator or a line end.
    literal, width = _parse(lines, header.separator, quoted=False), len(header.names)
    spans_lines = width == 1 and len(_parse(lines, header.separator)) < len(literal)
    return '""' in sample or spans_lines or any(len(row) != width for row in literal)


def _text_column(header: _Header, rows: list[list[str]], fields: FieldChooser) -> int:
    names, place = header.names, f"line {header.at + 1}"
    columns = list(zip(*(row for row in rows if len(row) >= len(names)), strict=False))
    not_numbers = [
        name for name, cells in zip(names, columns, strict=False) if not all(_NUMBER.fullmatch(plain(c)) for c in cells)
    ]
    # Only words above a column of numbers show that the line is a header at all, and not the first document.
    is_header = any(not _NUMBER.fullmatch(plain(name)) for name in names[: len(columns)] if name not in not_numbers)
    try:
        return names.index(fields.choose(names, not_numbers if is_header else (), place))
    except Ambiguity as ambiguity:
        if len(names) == 1:
            as_lines = " ".join(fields.options.spell(*option) for option in (("format", "text"), ("split", "line")))
            ambiguity.way_out += f"; or, if it has no header, {as_lines}"
        raise


def _rows(
    lines: Iterator[Piece], separator: str, quoted: bool, options: Options, way_out: str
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

    reader = _reader(feed(), separator, quoted=quoted)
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
