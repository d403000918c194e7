"""Detection of whether the quotes in a TSV enclose cells, as in pandas and Excel, or are text, as in GLUE."""

import re
from collections import Counter
from collections.abc import Iterable

from blankverse.data_pipeline.readers.errors import AmbiguousFormatError
from blankverse.data_pipeline.readers.options import ReadOptions
from blankverse.data_pipeline.readers.table_layout import TableLayout

_OPENED = '"(?:[^"]++|"")*+'
_QUOTED = re.compile(f'{_OPENED}(?:"|$)')


def has_quoted_cells(lines: Iterable[str], layout: TableLayout, options: ReadOptions) -> bool:
    """Weigh the rows that only a quoting writer would produce against those that no quoting writer would."""
    separator = re.escape(layout.separator)
    cell = f'(?:{_OPENED}"|[^"{separator}]*+)'
    cells = f"(?:{cell}{separator}{' *' if layout.spaced else ''})*+"
    closed_row, open_row = re.compile(cells + cell), re.compile(cells + _OPENED)
    counts = Counter[str]()
    first_lines: dict[str, int] = {}
    quotes_follow_commas = True
    start, size, needs_quotes = 0, 0, False  # The state of the current row.
    for number, line in enumerate(lines, layout.first_row_index + 1):
        if not start and '"' not in line:
            quotes_follow_commas &= "," not in line
            continue
        text = f'"{line}' if start else line
        start, size = start or number, size + len(line) + 1
        quoted = _QUOTED.findall(text)
        needs_quotes |= (
            any('""' in cell[1:-1] for cell in quoted)
            or not layout.fits(line.split(layout.separator))
            or (len(layout.names) == 1 and (number > start or line == '""'))
        )
        quotes_follow_commas &= all("," in cell for cell in quoted) and "," not in _QUOTED.sub("", text)
        if closed_row.fullmatch(text):
            kind = "quoted" if needs_quotes else "either"
        elif size > options.max_characters or not open_row.fullmatch(text):
            kind = "bare"
        else:
            continue
        counts[kind] += 1
        first_lines.setdefault(kind, start)
        start, size, needs_quotes = 0, 0, False
    if start:
        counts["bare"] += 1
        first_lines.setdefault("bare", start)

    if not counts["bare"]:
        # Excel also quotes each cell that holds a comma.
        return counts["quoted"] > 0 or (counts["either"] > 0 and quotes_follow_commas)
    if counts["bare"] > counts["quoted"]:
        return False
    as_cells, as_text = (options.setting("format", name) for name in ("csv", "plain-tsv"))
    raise AmbiguousFormatError(
        f"its quotes are text, but those of line {first_lines['quoted']} enclose a cell",
        f"line {first_lines['bare']}",
        hint=f"Set {as_cells} if cells are quoted, or {as_text} if quotes are text",
    )
