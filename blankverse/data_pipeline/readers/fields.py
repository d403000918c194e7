"""The choice of the field that holds a record's text."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from blankverse.data_pipeline.readers.errors import AmbiguousFormatError, ParseError
from blankverse.data_pipeline.readers.long_text import Document, iter_chunks, spill
from blankverse.data_pipeline.readers.options import ReadOptions

_USUAL_NAMES = ("content", "contents", "raw_content", "body", "sentence")
_NEVER_TEXT = re.compile(r"(.*[_ -])?(name|title|source|label|lang|language)")
# pandas writes its index with no name, reads that back as "Unnamed: 0", and stores it as "__index_level_0__".
_METADATA = re.compile(
    r"|unnamed: \d+|__index_level_\d+__|#|(\S+[_ -])?"
    r"(q?id\d?|idx|index|g?u?uid|url|path|hash|date|time|timestamp|created_at|split)"
)

Documents = Iterator[Document | ParseError]
NamePredicate = Callable[[Collection[str]], object]
"""A function that returns whether any of the names is a field that the caller reads."""


def normalize_name(name: str) -> str:
    return name.strip().casefold()


def is_metadata(name: str) -> bool:
    """Return whether a field is named like an index, an identifier, an address or a date."""
    return _METADATA.fullmatch(normalize_name(re.sub("(?<=[a-z])(?=I[dD]$)", "_", name))) is not None


def match_text_fields(names: Collection[str], options: ReadOptions) -> list[str]:
    """Return the names that match `text_field`, or if that is unset, the usual names of a text field."""
    requested = options.settings.text_field
    if requested is not None:
        return [name for name in names if name == requested] or [
            name for name in names if normalize_name(name) == normalize_name(requested)
        ]
    return [name for name in names if normalize_name(name) == "text"] or [
        name for name in names if normalize_name(name) in _USUAL_NAMES
    ]


class FieldChooser:
    """Chooses the text field of one file, and reports it to `on_choice`."""

    def __init__(self, options: ReadOptions, on_choice: Callable[[str], None]) -> None:
        self.options, self._on_choice = options, on_choice

    def match_names(self, names: Collection[str]) -> list[str]:
        return match_text_fields(names, self.options)

    def is_final(self, field: str) -> bool:
        """Return whether the choice stands regardless of what the other fields of later records contain."""
        return self.options.settings.text_field is not None or normalize_name(field) == "text"

    def choose(
        self, names: Collection[str], non_numeric: Collection[str], location: str | None, *, by_elimination: bool = True
    ) -> str:
        """Return the field with the given or a usual name, or else the only one that is not a number or metadata."""
        requested, found = self.options.settings.text_field, self.match_names(names)
        if requested is None:
            found = [name for name in found if name in non_numeric or normalize_name(name) == "text"]
            others = [
                name
                for name in non_numeric
                if not is_metadata(name) and normalize_name(name) not in ("label", "lang", "language")
            ]
            if by_elimination and len(others) == 1 and not _NEVER_TEXT.fullmatch(normalize_name(others[0])):
                found = found or others
        if len(found) != 1:
            raise self._field_error(names, None if found else requested, location, AmbiguousFormatError)
        self._on_choice(found[0])
        return found[0]

    def confirm(self, field: str, names: Collection[str], non_numeric: Collection[str], location: str) -> None:
        """Reject the file if a later record has text in more fields, and so changes the choice."""
        if normalize_name(self.choose(names, non_numeric, location)) != normalize_name(field):
            raise self._field_error(names, None, location, AmbiguousFormatError)

    def _field_error(
        self, names: Collection[str], missing: str | None, location: str | None, kind: type[ParseError]
    ) -> ParseError:
        cause = "cannot tell which field is the text" if missing is None else f"no field {missing!r}"
        listed = ", ".join(name[:40] for name in list(names)[:20]) or "none"
        return kind(f"{cause} (it has: {listed})", location, hint=f"Set {self.options.setting('text_field')}")

    def extract_texts(self, records: Iterable[tuple[int | str, Any]], unit: str) -> Documents:
        """Yield the text of each numbered record, which may be an object, a bare string or a `ParseError`."""
        field: str | None = None
        is_final = False
        checked: set[str] = set()
        for number, record in records:
            location = f"{unit} {number}"
            if isinstance(record, dict):
                if field is None or field not in record:
                    found = self._find_field(record, field, location)
                    if isinstance(found, ParseError):
                        yield found
                        continue
                    field, is_final = found, self.is_final(found)
                if not is_final and not checked.issuperset(non_numeric := _non_numeric_fields(record)):
                    self.confirm(field, record, {field, *non_numeric}, location)
                    checked.update(non_numeric)
                record = record[field]
                if not isinstance(record, str):
                    shown = json.dumps(record, default=repr)[:40]
                    record = ParseError(f"{field!r} is {shown}, not text", location)
            elif not isinstance(record, str | ParseError):
                record = ParseError('expected an object, such as {"text": "..."}', location)
            if isinstance(record, str):
                is_valid = can_be_encoded(record)
                record = spill(record) if is_valid else ParseError("the text contains an unpaired surrogate", location)
            yield record

    def _find_field(self, record: Mapping[str, Any], previous: str | None, location: str) -> str | ParseError:
        if previous is not None:
            variants = (name for name in record if normalize_name(name) == normalize_name(previous))
            return next(variants, None) or self._field_error(record, previous, location, ParseError)
        if self.options.settings.text_field is not None and not self.match_names(record):
            return self._field_error(record, self.options.settings.text_field, location, ParseError)
        non_numeric = _non_numeric_fields(record)
        all_text = all(isinstance(record[name], str) for name in non_numeric)
        non_numeric += [name for name in self.match_names(record) if record[name] is None]
        return self.choose(record, non_numeric, location, by_elimination=all_text)


def _non_numeric_fields(record: Mapping[str, Any]) -> list[str]:
    return [name for name, value in record.items() if not isinstance(value, int | float | None)]


def can_be_encoded(text: str) -> bool:
    try:
        return text.isascii() or all(chunk.encode() for chunk in iter_chunks(text))
    except UnicodeEncodeError:
        return False
