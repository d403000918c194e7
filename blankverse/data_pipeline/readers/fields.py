"""Which field of a record holds its text."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from blankverse.data_pipeline.readers.faults import Ambiguity, Fault, Options

_USUAL = ("content", "contents", "raw_content", "body", "sentence")
_NEVER_TEXT = re.compile(r"(.*[_ -])?(id|uid|uuid|url|path|name|title|source|date|timestamp|label|lang|language|hash)")

Documents = Iterator[str | Fault]


def plain(name: str) -> str:
    return name.strip().casefold()


class FieldChooser:
    """Chooses once for each file, and tells `chosen` of it."""

    def __init__(self, options: Options, chosen: Callable[[str], None]) -> None:
        self.options, self._chosen = options, chosen

    def by_name(self, names: Collection[str]) -> list[str]:
        """Those that the user named, or else that are called what text usually is."""
        asked = self.options.settings.text_field
        if asked is not None:
            return [name for name in names if name == asked] or [name for name in names if plain(name) == plain(asked)]
        return [name for name in names if plain(name) == "text"] or [name for name in names if plain(name) in _USUAL]

    def choose(
        self, names: Collection[str], not_numbers: Collection[str], place: str | None, *, by_elimination: bool = True
    ) -> str:
        """A field is also obvious if all the others hold numbers."""
        asked, found = self.options.settings.text_field, self.by_name(names)
        if asked is None:
            found = [name for name in found if name in not_numbers or plain(name) == "text"]
            if not found and by_elimination and len(not_numbers) == 1:
                found = [name for name in not_numbers if not _NEVER_TEXT.fullmatch(plain(name))]
        if len(found) != 1:
            raise self._unknown(names, None if found else asked, place, Ambiguity)
        self._chosen(found[0])
        return found[0]

    def _unknown(self, names: Collection[str], missing: str | None, place: str | None, kind: type[Fault]) -> Fault:
        cause = "cannot tell which field is the text" if missing is None else f"no field {missing!r}"
        listed = ", ".join(name[:40] for name in list(names)[:20]) or "none"
        return kind(f"{cause} (it has: {listed})", place, way_out=f"Set {self.options.spell('text_field')}")

    def texts(self, records: Iterable[tuple[int, Any]], unit: str) -> Documents:
        """Of numbered records, each an object, a bare string or a fault."""
        field: str | None = None
        for number, record in records:
            if isinstance(record, dict):
                if field not in record:
                    found = self._field_of(record, field, f"{unit} {number}")
                    if isinstance(found, Fault):
                        yield found
                        continue
                    field = found
                record = record[field]
                if not isinstance(record, str):
                    shown = json.dumps(record, default=repr)[:40]
                    record = Fault(f"{field!r} is {shown}, not text", f"{unit} {number}")
            elif not isinstance(record, str | Fault):
                record = Fault('expected an object, such as {"text": "..."}', f"{unit} {number}")
            if isinstance(record, str) and not can_be_encoded(record):
                record = Fault("the text holds half of a surrogate pair", f"{unit} {number}")
            yield record

    def _field_of(self, record: Mapping[str, Any], earlier: str | None, place: str) -> str | Fault:
        if earlier is not None:
            respelt = (name for name in record if plain(name) == plain(earlier))
            return next(respelt, None) or self._unknown(record, earlier, place, Fault)
        if self.options.settings.text_field is not None and not self.by_name(record):
            return self._unknown(record, self.options.settings.text_field, place, Fault)
        not_numbers = [name for name, value in record.items() if not isinstance(value, int | float)]
        all_text = all(isinstance(record[name], str) for name in not_numbers)
        return self.choose(record, not_numbers, place, by_elimination=all_text)


def can_be_encoded(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
