"""Which field of a record holds its text."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from blankverse.data_pipeline.readers.errors import AmbiguousFormatError, ParseError
from blankverse.data_pipeline.readers.options import ReadOptions

_USUAL = ("content", "contents", "raw_content", "body", "sentence")
_NEVER_TEXT = re.compile(r"(.*[_ -])?(name|title|source|label|lang|language)")
# Pandas writes its index with no name, reads that back as "Unnamed: 0", and stores it as "__index_level_0__".
_METADATA = re.compile(
    r"|unnamed: \d+|__index_level_\d+__|#|(\S+[_ -])?"
    r"(q?id\d?|idx|index|g?u?uid|url|path|hash|date|time|timestamp|created_at|split)"
)

Documents = Iterator[str | ParseError]


def normalize_name(name: str) -> str:
    return name.strip().casefold()


def is_metadata(name: str) -> bool:
    """Say whether a field is named like an index, an identifier, an address or a date."""
    return _METADATA.fullmatch(normalize_name(re.sub("(?<=[a-z])(?=I[dD]$)", "_", name))) is not None


def text_names(names: Collection[str], options: ReadOptions) -> list[str]:
    """Return the names that match `text_field`, or if that is unset, those that text usually has."""
    asked = options.settings.text_field
    if asked is not None:
        return [name for name in names if name == asked] or [
            name for name in names if normalize_name(name) == normalize_name(asked)
        ]
    return [name for name in names if normalize_name(name) == "text"] or [
        name for name in names if normalize_name(name) in _USUAL
    ]


class FieldChooser:
    """Chooses the text field of one file, and reports it to `chosen`."""

    def __init__(self, options: ReadOptions, chosen: Callable[[str], None]) -> None:
        self.options, self._chosen = options, chosen

    def by_name(self, names: Collection[str]) -> list[str]:
        return text_names(names, self.options)

    def is_final(self, field: str) -> bool:
        """Say whether the choice holds whatever the other fields of later records contain."""
        return self.options.settings.text_field is not None or normalize_name(field) == "text"

    def choose(
        self, names: Collection[str], not_numbers: Collection[str], place: str | None, *, by_elimination: bool = True
    ) -> str:
        """Return the field with the given or a usual name, or else the only one that is not a number or metadata."""
        asked, found = self.options.settings.text_field, self.by_name(names)
        if asked is None:
            found = [name for name in found if name in not_numbers or normalize_name(name) == "text"]
            others = [
                name
                for name in not_numbers
                if not is_metadata(name) and normalize_name(name) not in ("label", "lang", "language")
            ]
            if (
                not found
                and by_elimination
                and len(others) == 1
                and not _NEVER_TEXT.fullmatch(normalize_name(others[0]))
            ):
                found = others
        if len(found) != 1:
            raise self._unknown(names, None if found else asked, place, AmbiguousFormatError)
        self._chosen(found[0])
        return found[0]

    def confirm(self, field: str, names: Collection[str], not_numbers: Collection[str], place: str) -> None:
        """Refuse the file if a later record, which has text in more fields, overturns the choice."""
        if normalize_name(self.choose(names, not_numbers, place)) != normalize_name(field):
            raise self._unknown(names, None, place, AmbiguousFormatError)

    def _unknown(
        self, names: Collection[str], missing: str | None, place: str | None, kind: type[ParseError]
    ) -> ParseError:
        cause = "cannot tell which field is the text" if missing is None else f"no field {missing!r}"
        listed = ", ".join(name[:40] for name in list(names)[:20]) or "none"
        return kind(f"{cause} (it has: {listed})", place, hint=f"Set {self.options.spell('text_field')}")

    def texts(self, records: Iterable[tuple[int | str, Any]], unit: str) -> Documents:
        """Of numbered records, each an object, a bare string or a fault."""
        field: str | None = None
        is_final, checked = False, set[str]()
        for number, record in records:
            if isinstance(record, dict):
                if field is None or field not in record:
                    found = self._field_of(record, field, f"{unit} {number}")
                    if isinstance(found, ParseError):
                        yield found
                        continue
                    field, is_final = found, self.is_final(found)
                if not is_final and not checked.issuperset(not_numbers := _not_numbers(record)):
                    self.confirm(field, record, {field, *not_numbers}, f"{unit} {number}")
                    checked.update(not_numbers)
                record = record[field]
                if not isinstance(record, str):
                    shown = json.dumps(record, default=repr)[:40]
                    record = ParseError(f"{field!r} is {shown}, not text", f"{unit} {number}")
            elif not isinstance(record, str | ParseError):
                record = ParseError('expected an object, such as {"text": "..."}', f"{unit} {number}")
            if isinstance(record, str) and not can_be_encoded(record):
                record = ParseError("the text holds half of a surrogate pair", f"{unit} {number}")
            yield record

    def _field_of(self, record: Mapping[str, Any], earlier: str | None, place: str) -> str | ParseError:
        if earlier is not None:
            respelt = (name for name in record if normalize_name(name) == normalize_name(earlier))
            return next(respelt, None) or self._unknown(record, earlier, place, ParseError)
        if self.options.settings.text_field is not None and not self.by_name(record):
            return self._unknown(record, self.options.settings.text_field, place, ParseError)
        not_numbers = _not_numbers(record)
        all_text = all(isinstance(record[name], str) for name in not_numbers)
        not_numbers += [name for name in self.by_name(record) if record[name] is None]
        return self.choose(record, not_numbers, place, by_elimination=all_text)


def _not_numbers(record: Mapping[str, Any]) -> list[str]:
    return [name for name, value in record.items() if not isinstance(value, int | float | None)]


def can_be_encoded(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
