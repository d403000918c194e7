"""JSON Lines, JSON arrays of any size, and files that are one JSON object."""

import json
import re
from collections.abc import Iterator
from typing import Any

from blankverse.data_pipeline.readers.errors import ParseError, split_head
from blankverse.data_pipeline.readers.fields import text_names
from blankverse.data_pipeline.readers.formats import UNKNOWN
from blankverse.data_pipeline.readers.json_tables import KnownNames, records_in
from blankverse.data_pipeline.readers.streams import TextStream

_SPACE = re.compile(r"[\s\ufeff]*")
_LONGEST_WORD = 16
_DECODER = json.JSONDecoder()

Records = Iterator[tuple[int | str, Any]]
"""Each with its line, and its number too if one object holds them all."""


def read_json_records(
    text: TextStream, kind: str, knows: KnownNames | None = None, *, by_word: bool = False
) -> Records | None:
    """Return the file's records, or None if it is not JSON. By default, the known fields are those of a corpus."""
    # C4 and many others are JSON Lines under the name of JSON, and pandas writes an array whatever the name.
    if kind == "jsonl" and re.match(r"\s*\[\s*\{", text.head):
        kind = "json"
    if kind == "jsonl" or (kind in ("json", UNKNOWN) and looks_like_json_lines(text.head)):
        records = _lines(text)
    elif kind == "json":
        records = _Scanner(text).records()
    else:
        return None
    if not text.head.lstrip().startswith("{"):
        # The rows of pandas' `values` orient have no names, so their columns are numbered.
        has_rows = kind == "json"
        return ((line, _numbered(value) if has_rows and isinstance(value, list) else value) for line, value in records)
    return _unwrapped(records, knows or (lambda names: text_names(names, text.options)), by_word)


def _numbered(row: list[Any]) -> dict[str, Any]:
    return {str(column): value for column, value in enumerate(row)}


def _unwrapped(records: Records, knows: KnownNames, by_word: bool) -> Records:
    """Yield the records inside an object that is the whole file, and any other records as they are."""
    first, rest = split_head(records, 2)
    if len(first) == 1 and isinstance(first[0][1], dict) and (inner := records_in(first[0][1], knows, by_word=by_word)):
        first = [(f"{first[0][0]}, record {number}", record) for number, record in enumerate(inner, 1)]
    yield from first
    yield from rest


def looks_like_json_lines(head: str) -> bool:
    first, ends, _ = head.lstrip().partition("\n")
    return re.match(r'\{\s*"', first) is not None and (not ends or first.rstrip().endswith("}"))


def _lines(text: TextStream) -> Records:
    for number, line in text.lines():
        if isinstance(line, ParseError):
            yield number, line
        elif line := line.lstrip("\ufeff").strip():  # Joined files keep their byte-order marks.
            try:
                yield number, _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                hint = "Make each line one object"
                if line in ("[", "{"):
                    hint += f", or set {text.options.spell('format', 'json')}"
                yield number, _invalid(error, number, hint)


def _invalid(error: Exception, line: int, hint: str) -> ParseError:
    reason = getattr(error, "msg", "too deep or too long").removesuffix(" at").removesuffix(" starting")
    return ParseError(f"not valid JSON ({reason})", f"line {line}", hint=hint)


class _Scanner:
    """Reads one value at a time. After bad syntax there is no telling where the next begins, so that ends the file."""

    def __init__(self, text: TextStream) -> None:
        self._text, self._buffer, self._at, self._line = text, "", 0, 1

    def records(self) -> Records:
        while opening := self._peek():
            if opening != "[":
                yield self._value()
                continue
            self._advance(self._at + 1)
            while self._peek() != "]":
                yield self._value()
                if self._peek() == ",":
                    self._advance(self._at + 1)
                elif self._peek() != "]":
                    cause = "expected , or ]" if self._peek() else "the array is cut short"
                    raise ParseError(f"not valid JSON ({cause})", f"line {self._line}")
            self._advance(self._at + 1)

    def _peek(self) -> str:
        """The next character that is not space; nothing at the end."""
        while True:
            self._advance(_SPACE.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _value(self) -> tuple[int, Any]:
        line, options = self._line, self._text.options
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
                break
            except json.JSONDecodeError as error:
                if len(self._buffer) - self._at > options.limit and _may_be_cut(error):
                    raise options.too_long(f"line {line}") from None
                line_of_error = line + self._buffer.count("\n", self._at, error.pos)
                if not (_may_be_cut(error) and self._read_more()):
                    raise _invalid(error, line_of_error, "Mend it") from None
            except (ValueError, RecursionError) as error:
                raise _invalid(error, line, "Mend it") from None
        source = self._text.checked(self._buffer[self._at : end], line)
        self._advance(end)
        if isinstance(source, ParseError):
            return line, source
        return line, value if len(source) <= options.limit else options.too_long(f"line {line}")

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Doubles what is unread, so that parsing a long value again and again takes linear time."""
        chunks = [self._buffer[self._at :]]
        wanted = min(len(chunks[0]), self._text.options.limit - len(chunks[0]))
        for chunk in filter(None, self._text.chunks):
            chunks.append(chunk)
            if (wanted := wanted - len(chunk)) < 0:
                break
        self._buffer, self._at = "".join(chunks), 0
        return len(chunks) > 1


def _may_be_cut(error: json.JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated string") or error.pos >= len(error.doc) - _LONGEST_WORD
