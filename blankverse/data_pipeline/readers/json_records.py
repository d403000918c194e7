"""JSON Lines, JSON arrays of any size, and single objects such as `{"data": [...]}` or any of pandas' orients."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from blankverse.data_pipeline.readers.errors import AmbiguousFormatError, ParseError, split_head
from blankverse.data_pipeline.readers.fields import match_text_fields
from blankverse.data_pipeline.readers.formats import UNKNOWN
from blankverse.data_pipeline.readers.streams import TextStream

NamePredicate = Callable[[Collection[str]], object]
"""A function that returns whether any of the names is a field that the caller reads."""

_WRAPPERS = ("data", "records", "rows", "items", "results", "examples", "documents")
_SPACE = re.compile(r"[\s\ufeff]*")
_MAX_LITERAL_LENGTH = 16
_DECODER = json.JSONDecoder()

Records = Iterator[tuple[int | str, Any]]
"""Records with their line numbers, and also their record numbers if one object holds them all."""


def read_json_records(
    text: TextStream, kind: str, has_known_name: NamePredicate | None = None, *, by_word: bool = False
) -> Records | None:
    """Return the file's records, or None if it is not JSON. By default, the known fields are those of a corpus."""
    # C4 and many others are JSON Lines named .json, and pandas writes an array whatever the name.
    if kind == "jsonl" and re.match(r"\s*\[\s*\{", text.head):
        kind = "json"
    if kind == "jsonl" or (kind in ("json", UNKNOWN) and _looks_like_json_lines(text.head)):
        records = _read_lines(text)
    elif kind == "json":
        records = _Scanner(text).records()
    else:
        return None
    if not text.head.lstrip().startswith("{"):
        return _number_columns(records) if kind == "json" else records
    return _unwrap_records(records, has_known_name or (lambda names: match_text_fields(names, text.options)), by_word)


def _number_columns(records: Records) -> Records:
    """Number the columns of rows that have no names, as in pandas' `values` orient."""
    for line, row in records:
        yield line, {str(column): value for column, value in enumerate(row)} if isinstance(row, list) else row


def _unwrap_records(records: Records, has_known_name: NamePredicate, by_word: bool) -> Records:
    """Yield the records inside an object that is the whole file, and any other records as they are."""
    first, rest = split_head(records, 2)
    if len(first) == 1:
        line, value = first[0]
        if isinstance(value, dict) and (inner := _extract_records(value, has_known_name, by_word=by_word)):
            first = [(f"{line}, record {number}", record) for number, record in enumerate(inner, 1)]
    yield from first
    yield from rest


def _looks_like_json_lines(head: str) -> bool:
    first, ends, _ = head.lstrip().partition("\n")
    return re.match(r'\{\s*"', first) is not None and (not ends or first.rstrip().endswith("}"))


def _read_lines(text: TextStream) -> Records:
    for number, line in text.lines():
        if isinstance(line, ParseError):
            yield number, line
        elif line := line.lstrip("\ufeff").strip():  # Concatenated files keep their byte-order marks.
            try:
                yield number, _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                hint = "Make each line one object"
                if line in ("[", "{"):
                    hint += f", or set {text.options.setting('format', 'json')}"
                yield number, _syntax_error(error, number, hint)


def _syntax_error(error: Exception, line: int, hint: str) -> ParseError:
    reason = getattr(error, "msg", "too deep or too long").removesuffix(" at").removesuffix(" starting")
    return ParseError(f"not valid JSON ({reason})", f"line {line}", hint=hint)


class _Scanner:
    """Reads one JSON value at a time. A syntax error ends the file, because the next value cannot be located.

    ijson is not used: it rejects the NaN that Python writes, and its errors have no line numbers.
    """

    def __init__(self, text: TextStream) -> None:
        self._text = text
        self._buffer, self._offset = "", 0
        self._line = 1

    def records(self) -> Records:
        while opening := self._peek():
            if opening != "[":
                yield self._read_value()
                continue
            self._advance(self._offset + 1)
            while self._peek() != "]":
                yield self._read_value()
                if self._peek() == ",":
                    self._advance(self._offset + 1)
                elif self._peek() != "]":
                    cause = "expected , or ]" if self._peek() else "the array is truncated"
                    raise ParseError(f"not valid JSON ({cause})", f"line {self._line}")
            self._advance(self._offset + 1)

    def _peek(self) -> str:
        """Skip whitespace and return the next character, or an empty string at the end."""
        while True:
            self._advance(_SPACE.match(self._buffer, self._offset).end())  # type: ignore[union-attr]
            if self._offset < len(self._buffer) or not self._read_more():
                return self._buffer[self._offset : self._offset + 1]

    def _read_value(self) -> tuple[int, Any]:
        line, options = self._line, self._text.options
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._offset)
                break
            except json.JSONDecodeError as error:
                if len(self._buffer) - self._offset > options.max_characters and _may_be_incomplete(error):
                    raise options.too_long_error(f"line {line}") from None
                line_of_error = line + self._buffer.count("\n", self._offset, error.pos)
                if not (_may_be_incomplete(error) and self._read_more()):
                    raise _syntax_error(error, line_of_error, "Fix it") from None
            except (ValueError, RecursionError) as error:
                raise _syntax_error(error, line, "Fix it") from None
        source = self._text.validate(self._buffer[self._offset : end], line)
        self._advance(end)
        if isinstance(source, ParseError):
            return line, source
        return line, value if len(source) <= options.max_characters else options.too_long_error(f"line {line}")

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._offset, to)
        self._offset = to

    def _read_more(self) -> bool:
        """Double the unread part of the buffer, so that repeatedly parsing a long value takes linear time."""
        chunks = [self._buffer[self._offset :]]
        wanted = min(len(chunks[0]), self._text.options.max_characters - len(chunks[0]))
        for chunk in filter(None, self._text.chunks):
            chunks.append(chunk)
            if (wanted := wanted - len(chunk)) < 0:
                break
        self._buffer, self._offset = "".join(chunks), 0
        return len(chunks) > 1


def _may_be_incomplete(error: json.JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated string") or error.pos >= len(error.doc) - _MAX_LITERAL_LENGTH


def _extract_records(table: dict[str, Any], has_known_name: NamePredicate, *, by_word: bool) -> list[Any] | None:
    """Return the records that an object holds, or None if it is a record itself. With `by_word`, a text is a list."""
    lists = {name: value for name, value in table.items() if isinstance(value, list) and value}
    texts = [name for name, value in table.items() if isinstance(value, str)]
    if by_word:
        texts += [name for name, value in lists.items() if _all_instances(value, str) and name != "columns"]
    if not table or has_known_name(texts):
        return None
    if {"columns", "data"} <= lists.keys() and _all_instances(lists["data"], list):
        if any(len(row) != len(lists["columns"]) for row in lists["data"]):
            raise AmbiguousFormatError("'data' has a row that is not as long as 'columns'")
        return [dict(zip(map(str, lists["columns"]), row, strict=True)) for row in lists["data"]]
    if _all_instances(table.values(), dict):
        return _extract_nested(table, has_known_name)
    if _are_row_numbers(table):
        return list(table.values())
    object_lists = [name for name, value in lists.items() if _all_instances(value, dict)]
    is_columns = len(lists) == len(table) and len(set(map(len, lists.values()))) == 1
    wrappers = [name for name in lists if name.lower() in _WRAPPERS]
    if is_columns and len(object_lists) < len(lists) and (has_known_name(lists) or not wrappers):
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    # Beside prose, a list with another name is more likely to be part of one record, such as its comments.
    if not wrappers and not any(" " in table[name] for name in texts):
        wrappers = object_lists
    if len(wrappers) > 1:
        raise AmbiguousFormatError(
            f"it has several lists of records ({', '.join(wrappers[:20])})", hint="Save each to a file"
        )
    return lists[wrappers[0]] if wrappers else None


def _extract_nested(table: dict[str, dict[str, Any]], has_known_name: NamePredicate) -> list[Any]:
    """Read `{column: {row: value}}`, which is pandas' default, or `{row: {column: value}}`."""
    inner = dict.fromkeys(key for value in table.values() for key in value)
    by_row, by_column = _are_row_numbers(table), _are_row_numbers(inner)
    if by_row == by_column:
        by_row, by_column = bool(has_known_name(inner)), bool(has_known_name(table))
    if by_row == by_column:
        raise AmbiguousFormatError("cannot tell whether its keys name rows or columns", hint="Save it as JSON Lines")
    if by_row:
        return list(table.values())
    return [{name: column.get(row) for name, column in table.items()} for row in inner]


def _are_row_numbers(keys: Collection[str]) -> bool:
    return all(key.isdecimal() for key in keys)


def _all_instances(values: Collection[Any], kind: type) -> bool:
    return all(isinstance(value, kind) for value in values)
