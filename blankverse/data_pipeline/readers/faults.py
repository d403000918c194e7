"""What can be wrong with a file, and how a message names the option that settles it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from blankverse.configs.data import FilesConfig

DATA_FLAG = "--data"
"""The section of a command that takes its files by this flag, and the other settings as `data.KEY=VALUE`."""

_MOST_CHARACTERS = 100_000_000  # Twenty times the King James Bible.

Item = TypeVar("Item")


class ParseError(Exception):
    """Bad input. A reader yields one in place of a record, or raises it if it cannot read on."""

    def __init__(self, cause: str, place: str | None = None, *, hint: str = "Mend it") -> None:
        super().__init__(cause)
        self.cause, self.place, self.hint = cause, place, hint

    def describe(self, file: str) -> str:
        return f"{file}{f', {self.place}' if self.place else ''}: {self.cause}. {self.hint}"


class AmbiguousFormatError(ParseError):
    """The user must say how to read the file. Skipping it would lose good text."""


class NotText(ParseError):
    """A picture, a program or the like, which a folder may well hold."""


def split_off(items: Iterator[Item], count: int | None) -> tuple[list[Item], Iterator[Item]]:
    """Return the first `count` items, or all, and the rest. The rest raises any fault that ended the reading."""

    def failing(fault: ParseError) -> Iterator[Item]:
        yield from ()
        raise fault

    first: list[Item] = []
    try:
        first.extend(itertools.islice(items, count))
    except ParseError as fault:
        return first, failing(fault)
    return first, items


@dataclass(frozen=True)
class Options:
    settings: FilesConfig
    section: str | None
    """The group of the config that the settings are in. None: they are a command's flags."""

    @property
    def limit(self) -> int:
        return self.settings.max_characters or _MOST_CHARACTERS

    @property
    def limit_in_bytes(self) -> int:
        """UTF-8 that is longer than this is surely over the limit."""
        return 4 * self.limit

    def spell(self, key: str, value: str | None = None) -> str:
        if self.section == DATA_FLAG:
            return DATA_FLAG if key == "files" else Options(self.settings, "data").spell(key, value)
        if self.section is not None:
            return f"{self.section}.{key}" if value is None else f"{self.section}.{key}={value}"
        if key == "files":
            return "FILES"
        flag = f"--{key.replace('_', '-')}"
        return flag if value in (None, "true") else f"{flag} {value}"

    def too_long(self, place: str | None, other_way: str = "Mend it") -> ParseError:
        hint = f"{other_way}, or raise {self.spell('max_characters')}"
        return ParseError(f"a record is over the limit of {self.limit:,} characters", place, hint=hint)
