"""The records of a JSON file that is one object: `{"data": [...]}`, or a table in any of pandas' orients."""

from collections.abc import Callable, Collection
from typing import Any

from blankverse.data_pipeline.readers.errors import AmbiguousFormatError

KnownNames = Callable[[Collection[str]], object]
"""Says whether any of some names is that of a field which the caller reads."""

_WRAPPERS = ("data", "records", "rows", "items", "results", "examples", "documents")


def records_in(table: dict[str, Any], knows: KnownNames, *, by_word: bool) -> list[Any] | None:
    """Return the records that an object holds, or None if it is itself one. With `by_word`, a text is a list."""
    lists = {name: value for name, value in table.items() if isinstance(value, list) and value}
    texts = [name for name, value in table.items() if isinstance(value, str)]
    if by_word:
        texts += [name for name, value in lists.items() if _all(value, str) and name != "columns"]
    if not table or knows(texts):
        return None
    if {"columns", "data"} <= lists.keys() and _all(lists["data"], list):
        if any(len(row) != len(lists["columns"]) for row in lists["data"]):
            raise AmbiguousFormatError("'data' has a row that is not as long as 'columns'")
        return [dict(zip(map(str, lists["columns"]), row, strict=True)) for row in lists["data"]]
    if _all(table.values(), dict):
        return _from_nested(table, knows)
    if _are_row_numbers(table):
        return list(table.values())
    of_objects = [name for name, value in lists.items() if _all(value, dict)]
    is_columns = len(lists) == len(table) and len(set(map(len, lists.values()))) == 1
    wrappers = [name for name in lists if name.lower() in _WRAPPERS]
    if is_columns and len(of_objects) < len(lists) and (knows(lists) or not wrappers):
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    # Beside prose, a list with another name is more likely a part of one record, such as its comments.
    if not wrappers and not any(" " in table[name] for name in texts):
        wrappers = of_objects
    if len(wrappers) > 1:
        raise AmbiguousFormatError(
            f"it has several lists of records ({', '.join(wrappers[:20])})", hint="Save each to a file"
        )
    return lists[wrappers[0]] if wrappers else None


def _from_nested(table: dict[str, dict[str, Any]], knows: KnownNames) -> list[Any]:
    """Read `{column: {row: value}}`, which is pandas' default, or `{row: {column: value}}`."""
    inner = dict.fromkeys(key for value in table.values() for key in value)
    by_row, by_column = _are_row_numbers(table), _are_row_numbers(inner)
    if by_row == by_column:
        by_row, by_column = bool(knows(inner)), bool(knows(table))
    if by_row == by_column:
        raise AmbiguousFormatError("cannot tell whether its keys name rows or columns", hint="Save it as JSON Lines")
    if by_row:
        return list(table.values())
    return [{name: column.get(row) for name, column in table.items()} for row in inner]


def _are_row_numbers(keys: Collection[str]) -> bool:
    return all(key.isdecimal() for key in keys)


def _all(values: Collection[Any], kind: type) -> bool:
    return all(isinstance(value, kind) for value in values)
