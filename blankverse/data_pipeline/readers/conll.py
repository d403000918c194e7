"""CoNLL files: a word on each line with its tag in the last column, and a blank line between sentences."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from blankverse.data_pipeline.readers.faults import Fault
from blankverse.data_pipeline.readers.streams import Piece, Text

WORD_LINES = "word lines"
"""The field of a sentence that has each word's line in the file."""

_SAMPLE_LINES = 200
_METADATA = re.compile(r"# ?[\w.]+ = ")
_HEADINGS = {
    "id",
    "word",
    "words",
    "token",
    "tokens",
    "form",
    "tag",
    "tags",
    "label",
    "labels",
    "ner",
    "ner_tags",
    "pos",
}
_UNIVERSAL_COLUMNS, _UNIVERSAL_WORD, _UNIVERSAL_TAG = 10, 1, 3


def conll_records(text: Text) -> Iterator[tuple[int, dict[str, Any] | Fault]]:
    """Each sentence, with its first line. CoNLL-U gives its universal parts of speech, and one column no tags."""
    lines = text.lines()
    sample = list(itertools.islice(lines, _SAMPLE_LINES))
    filled = [line for _, line in sample if isinstance(line, str) and line.strip()]
    # Where tabs separate the columns, a word may hold a space.
    separator = "\t" if any("\t" in line.strip() for line in filled) else None
    widths = Counter(len(line.strip().split(separator)) for line in filled if not line.startswith("#"))
    width = max(widths, key=widths.__getitem__, default=1)
    for is_blank, group in itertools.groupby(itertools.chain(sample, lines), lambda piece: not str(piece[1]).strip()):
        if not is_blank and (sentence := _sentence(list(group), separator, width)) is not None:
            yield sentence


def _sentence(lines: list[Piece], separator: str | None, width: int) -> tuple[int, dict[str, Any] | Fault] | None:
    rows: dict[int, list[str]] = {}
    for number, line in lines:
        if isinstance(line, Fault):
            return number, line
        cells = [cell.strip() for cell in line.lstrip("\ufeff").strip(" \t").split(separator)]
        # A word may be a hash sign too, but then its line has the columns of any other.
        is_comment = line.startswith("#") and (len(cells) != width or _METADATA.match(line))
        is_header = number == 1 and cells[0].lower() in _HEADINGS and cells[-1].lower() in _HEADINGS
        if cells[0].startswith("-DOCSTART-") or is_header or (is_comment and not rows):
            continue
        if len(cells) != width:
            return number, Fault(f"it has {len(cells)} column(s), and most lines {width}", f"line {number}")
        rows[number] = cells
    if width == _UNIVERSAL_COLUMNS and all(cells[0][:1].isdecimal() for cells in rows.values()):
        words = {number: cells for number, cells in rows.items() if cells[0].isdecimal()}  # Not "1-2" or "1.1".
        rows = {number: [cells[_UNIVERSAL_WORD], cells[_UNIVERSAL_TAG]] for number, cells in words.items()}
    elif width > 2 and _is_count([cells[0] for cells in rows.values()], [cells[1] for cells in rows.values()]):
        rows = {number: cells[1:] for number, cells in rows.items()}
    if not rows:
        return None
    tags = {"tags": [cells[-1] for cells in rows.values()]} if width > 1 else {}
    return min(rows), {"tokens": [cells[0] for cells in rows.values()], **tags, WORD_LINES: list(rows)}


def _is_count(first: list[str], second: list[str]) -> bool:
    """Whether the first column numbers the words. A sentence of the one word "1" has its part of speech next."""
    counts = ([str(number) for number in range(start, start + len(first))] for start in (0, 1))
    return first in counts and second != ["CD"]
