"""What can be wrong with a file, and how a message names the option that settles it."""

import itertools
from collections.abc import Iterator
from typing import TypeVar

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


class NotTextError(ParseError):
    """A picture, a program or the like, which a folder may well hold."""


def split_head(items: Iterator[Item], count: int | None) -> tuple[list[Item], Iterator[Item]]:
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
