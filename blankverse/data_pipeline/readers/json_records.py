"""JSON Lines, JSON arrays of any size, and single objects such as `{"data": [...]}` or any of pandas' orients."""

import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from blankverse.data_pipeline.readers.errors import AmbiguousFormatError, ParseError, split_head
from blankverse.data_pipeline.readers.fields import NamePredicate, match_text_fields
from blankverse.data_pipeline.readers.formats import UNKNOWN
from blankverse.data_pipeline.readers.long_text import MAX_STRING_LENGTH, Document
from blankverse.data_pipeline.readers.streams import TextStream, is_blank_line

_WRAPPERS = ("data", "records", "rows", "items", "results", "examples", "documents")
_SPACE = re.compile(r"[\s\ufeff]*")
_ARRAY_OR_INDENTED = re.compile(r"\[\s*\{|[\[{][ \t]*\n")
_MAX_LITERAL_LENGTH = 16
_DECODER = json.JSONDecoder()

Records = Iterator[tuple[int | str, Any]]
"""Records with their line numbers, and also their record numbers if one object holds them all."""


def read_json_records(
    text: TextStream, kind: str, has_known_name: NamePredicate | None = None, *, by_word: bool = False
) -> Records | None:
    """Return the file's records, or None if it is not JSON. By default, the known fields are those of a corpus."""
    opening = text.head.strip()
    # pandas writes one JSON value whatever the file's name, and C4 and many others are JSON Lines named .json.
    if kind == "jsonl" and _ARRAY_OR_INDENTED.match(opening):
        records = _Scanner(text).records()
    elif kind == "jsonl" and opening.startswith("[") and "\n" not in opening:
        records = _Scanner(text).records(is_one_array=True)
    elif kind == "jsonl" or (kind in ("json", UNKNOWN) and _looks_like_json_lines(text.head)):
        records = (_parse_line(*line) for line in text.lines() if not is_blank_line(line))
        if not opening.startswith("{"):
            return records
    elif kind == "json":
        records = _Scanner(text).records()
    else:
        return None
    if not opening.startswith("{"):
        return itertools.starmap(_number_columns, records)
    return _unwrap_records(records, has_known_name or (lambda names: match_text_fields(names, text.options)), by_word)


def _number_columns(line: int | str, row: Any) -> tuple[int | str, Any]:
    """Number the columns of a row that has no names, as in pandas' `values` orient."""
    return line, {str(column): value for column, value in enumerate(row)} if isinstance(row, list) else row


def _unwrap_records(records: Records, has_known_name: NamePredicate, by_word: bool) -> Records:
    """Yield the records inside an object that is the whole file, and any other records as they are."""
    head, rest = split_head(records, 1)
    # Looking past a record that is too long would read all of it before it is refused.
    if is_one_object := len(head) == 1 and isinstance(head[0][1], dict):
        head[1:], rest = split_head(rest, 1)
        is_one_object = len(head) == 1
    if is_one_object and (inner := _extract_records(head[0][1], has_known_name, by_word=by_word)):
        head = [(f"{head[0][0]}, record {number}", record) for number, record in enumerate(inner, 1)]
    head.reverse()
    while head:  # A record may be huge, so none is kept once it has been yielded.
        yield head.pop()
    yield from rest


def _looks_like_json_lines(head: str) -> bool:
    first, ends, _ = head.lstrip().partition("\n")
    return re.match(r'\{\s*"', first) is not None and (not ends or first.rstrip().endswith("}"))


def _parse_line(number: int, line: Document | ParseError) -> tuple[int, Any]:
    if isinstance(line, ParseError):
        return number, line
    try:
        return number, _DECODER.decode(str(line).lstrip("\ufeff").strip())  # Concatenated files keep their BOMs.
    except (ValueError, RecursionError) as error:
        return number, _syntax_error(error, number, "Make each line one object")


def _syntax_error(error: Exception, line: int, hint: str = "Fix it") -> ParseError:
    reason = getattr(error, "msg", "too deep or too long").removesuffix(" at").removesuffix(" starting")
    return ParseError(f"not valid JSON ({reason})", f"line {line}", hint=hint)


class _Scanner:
    """Reads one JSON value at a time. A syntax error ends the file, because the next value cannot be located.

    ijson is not used: it rejects the NaN that Python writes, and its errors have no line numbers.
    """

    def __init__(self, text: TextStream) -> None:
        self._text, self._chunks = text, filter(None, text.chunks())
        self._buffer, self._offset = "", 0
        self._line = 1

    def records(self, *, is_one_array: bool = False) -> Records:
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
            if is_one_array and self._peek():
                raise AmbiguousFormatError("its lines are arrays", hint="Make each line one object")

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
                    raise _syntax_error(error, line_of_error) from None
            except (ValueError, RecursionError) as error:
                raise _syntax_error(error, line) from None
        problem = self._text.find_bad_bytes(self._buffer, line, self._offset, end)
        if problem is None and end - self._offset > options.max_characters:
            problem = options.too_long_error(f"line {line}")
        self._advance(end)
        if end > max(MAX_STRING_LENGTH, len(self._buffer) // 2):  # Free the source of a huge record.
            self._buffer, self._offset = self._buffer[end:], 0
        return line, problem or value

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._offset, to)
        self._offset = to

    def _read_more(self) -> bool:
        """Extend the unread part of the buffer by half, so that repeatedly parsing a long value takes linear time."""
        chunks = [self._buffer[self._offset :]]
        wanted = min(len(chunks[0]) // 2, self._text.options.max_characters - len(chunks[0]))
        for chunk in self._chunks:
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

    def transpose() -> list[dict[str, Any]]:
        return [{name: column.get(row) for name, column in table.items()} for row in inner]

    by_row, by_column = _are_row_numbers(table), _are_row_numbers(inner)
    is_unnamed = by_row and by_column
    if by_row == by_column:
        by_row, by_column = bool(has_known_name(inner)), bool(has_known_name(table))
    if by_row == by_column and is_unnamed:
        # A row can mix text with numbers, and a column cannot. If neither does, only a single column is unambiguous.
        by_row, by_column = _mixes_types(table.values()), _mixes_types(transpose())
        if not by_row and not by_column:
            by_row, by_column = len(inner) == 1 < len(table), len(table) == 1
    if by_row == by_column:
        raise AmbiguousFormatError("cannot tell whether its keys name rows or columns", hint="Save it as JSON Lines")
    return list(table.values()) if by_row else transpose()


def _mixes_types(groups: Iterable[dict[str, Any]]) -> bool:
    return any(len({isinstance(cell, str) for cell in group.values() if cell is not None}) > 1 for group in groups)


def _are_row_numbers(keys: Collection[str]) -> bool:
    return all(key.isdecimal() for key in keys)


def _all_instances(values: Collection[Any], kind: type) -> bool:
    return all(isinstance(value, kind) for value in values)
