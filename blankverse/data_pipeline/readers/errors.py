"""Errors in the content of an input file."""

import itertools
from collections.abc import Iterator
from typing import TypeVar

Item = TypeVar("Item")


class ParseError(Exception):
    """Bad input. A reader yields this error in place of a record, or raises it if it cannot continue.

    Attributes:
        cause: What is wrong.
        location: Where it is in the file, such as "line 3".
        hint: The remedy, without a final period.
    """

    def __init__(self, cause: str, location: str | None = None, *, hint: str = "Fix it") -> None:
        super().__init__(cause)
        self.cause, self.location, self.hint = cause, location, hint

    def describe(self, file: str) -> str:
        where = f"{file}, {self.location}" if self.location else file
        return f"{where}: {self.cause}. {self.hint}"


class AmbiguousFormatError(ParseError):
    """The user must say how to read the file. It is never skipped, because that would lose good text."""


class NotTextError(ParseError):
    """The file is an image, a program or other binary data, as a folder of text may well contain."""


class UnsupportedFormatError(NotTextError):
    """The file's first bytes show an unsupported format, whatever its name says."""


def split_head(items: Iterator[Item], count: int | None) -> tuple[list[Item], Iterator[Item]]:
    """Return the first `count` items, or all of them, and an iterator over the rest.

    A `ParseError` that is raised while reading the head is deferred until the rest is iterated.
    """

    def raise_later(error: ParseError) -> Iterator[Item]:
        yield from ()
        raise error

    head: list[Item] = []
    try:
        head.extend(itertools.islice(items, count))
    except ParseError as error:
        return head, raise_later(error)
    return head, items
