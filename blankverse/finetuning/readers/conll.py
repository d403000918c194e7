"""CoNLL files: a word and its tags on each line, and a blank line between sentences."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from blankverse.data_pipeline.readers.errors import ParseError, split_head
from blankverse.data_pipeline.readers.fields import normalize_name
from blankverse.data_pipeline.readers.streams import NumberedLine, TextStream, is_blank_line

WORD_LINES = "word lines"
"""The extra field that holds the line number of each word, for error messages."""

_METADATA = re.compile(r"# ?[\w.]+ = ")
_WORD_HEADINGS = {"word", "words", "token", "tokens", "form"}
_HEADINGS = {"id", "tag", "tags", "label", "labels", "ner", "ner_tags", "pos", "upos", *_WORD_HEADINGS}
_CONLL_U = ("id", "tokens", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_CONLL_2003 = ("tokens", "pos_tags", "chunk_tags", "ner_tags")
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")

_Sentence = dict[int, list[str]]
"""The cells of each line, by line number."""


def read_conll(text: TextStream) -> Iterator[tuple[int, dict[str, Any] | ParseError]]:
    """Yield each sentence with its line number. Its fields are `tokens` and the other columns' names or numbers."""
    lines, rest = split_head(text.lines(), None)
    content = [line.strip() for _, line in lines if isinstance(line, str) and line.strip()]
    content = [line for line in content if not line.startswith(("#", "-DOCSTART-"))]
    # If tabs separate the columns, a word may contain a space.
    separator = "\t" if 2 * sum("\t" in line for line in content) >= max(len(content), 1) else None
    widths = Counter(len(line.split(separator)) for line in content)
    width = max(widths, key=widths.__getitem__, default=1)
    groups = (list(group) for is_blank, group in itertools.groupby(lines, is_blank_line) if not is_blank)
    sentences = [(group[0][0], _parse_sentence(group, separator, width)) for group in groups]
    readable = [sentence for _, sentence in sentences if isinstance(sentence, dict) and sentence]
    names = _take_header(readable) or _infer_column_names(readable, width)
    for line, sentence in sentences:
        if isinstance(sentence, ParseError):
            yield line, sentence
        # CoNLL-U's "1-2" spans two words, and its "1.1" is an elided word.
        elif words := {number: row for number, row in sentence.items() if not _is_not_a_word(row, names)}:
            columns = dict(zip(names, map(list, zip(*words.values(), strict=True)), strict=True))
            yield min(words), columns | {WORD_LINES: list(words)}
    next(rest, None)  # Raises the error that ended the reading, if any.


def _is_not_a_word(row: list[str], names: Sequence[str]) -> bool:
    return names[0] == "id" and _NOT_A_WORD.fullmatch(row[0]) is not None


def _parse_sentence(lines: list[NumberedLine], separator: str | None, width: int) -> _Sentence | ParseError:
    rows: _Sentence = {}
    for number, content in lines:
        if isinstance(content, ParseError):
            return content
        line = str(content)
        cells = [cell.strip() for cell in line.lstrip("\ufeff").strip(" \t").split(separator)]
        # A word can be a hash sign too, but then its line has the usual number of columns.
        is_comment = line.startswith("#") and len(cells) != width and not rows
        if is_comment or _METADATA.match(line) or cells[0].startswith("-DOCSTART-"):
            continue
        if len(cells) != width:
            return ParseError(f"it has {len(cells)} column(s), but most lines have {width}", f"line {number}")
        rows[number] = cells
    return rows


def _take_header(sentences: list[_Sentence]) -> Sequence[str]:
    """If the first line is a header, remove it and return its names."""
    if not sentences:
        return ()
    line, cells = next(iter(sentences[0].items()))
    names = list(map(normalize_name, cells))
    word = next((index for index, name in enumerate(names) if name in _WORD_HEADINGS), None)
    if word is None or len(set(names)) < len(names) or len(_HEADINGS.intersection(names)) < min(2, len(names)):
        return ()
    del sentences[0][line]
    return [*names[:word], "tokens", *names[word + 1 :]]


def _infer_column_names(sentences: list[_Sentence], width: int) -> Sequence[str]:
    rows = [row for sentence in sentences for row in sentence.values() if not _NOT_A_WORD.fullmatch(row[0])]
    numbers = [int(row[0]) if row[0].isdecimal() and len(row[0]) < 10 else -2 for row in rows]
    consecutive = sum(number in (0, 1, previous + 1) for previous, number in itertools.pairwise([0, *numbers]))
    is_numbered = width > 1 and 2 * consecutive > len(rows)
    if is_numbered and width == len(_CONLL_U):
        return _CONLL_U
    if not is_numbered and width == len(_CONLL_2003) and any(row[2] in ("B-NP", "I-NP") for row in rows):
        return _CONLL_2003
    first = ["id", "tokens"] if is_numbered else ["tokens"]
    return [*first, *map(str, range(len(first) + 1, width + 1))]
