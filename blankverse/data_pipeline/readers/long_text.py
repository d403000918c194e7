"""Documents that are too long to hold in memory, which are kept in a temporary file and read in chunks."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator

MAX_STRING_LENGTH = 2**20
"""The maximum number of characters of a document that are held in memory."""

_CHUNK_CHARACTERS = 2**16


class LongText:
    """A text in a temporary file. Use `iter_chunks` to read it."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile("w+", encoding="utf-8", newline="")  # noqa: SIM115
        self.length = 0
        weakref.finalize(self, self.file.close)

    def __len__(self) -> int:
        return self.length

    def __str__(self) -> str:
        return "".join(iter_chunks(self))

    def isspace(self) -> bool:
        return all(chunk.isspace() for chunk in iter_chunks(self))


Document = str | LongText


class DocumentBuilder:
    """Joins chunks into a string, or into a `LongText` once they exceed `MAX_STRING_LENGTH`."""

    def __init__(self, chunks: Iterable[str] = ()) -> None:
        self._chunks: list[str] = []
        self._length = 0
        self._long: LongText | None = None
        for chunk in chunks:
            self.add(chunk)

    def add(self, chunk: str) -> None:
        self._chunks.append(chunk)
        self._length += len(chunk)
        if self._length > MAX_STRING_LENGTH:
            self._long = self._long or LongText()
            self._long.file.writelines(self._chunks)
            self._long.length, self._chunks = self._length, []

    def build(self) -> Document:
        return self._long or "".join(self._chunks)


def spill(text: str) -> Document:
    """Move a long text to a temporary file, so that it does not stay in memory while the next is parsed."""
    return text if len(text) <= MAX_STRING_LENGTH else DocumentBuilder(iter_chunks(text)).build()


def iter_chunks(document: Document, size: int = _CHUNK_CHARACTERS) -> Iterator[str]:
    """Yield consecutive slices of `size` characters. A `LongText` supports one such pass at a time."""
    if isinstance(document, str):
        yield from (document[start : start + size] for start in range(0, len(document), size))
    else:
        document.file.seek(0)
        yield from iter(lambda: document.file.read(size), "")


def strip_chunks(chunks: Iterable[str], *, keep_margins: bool = False) -> Iterator[str]:
    """Strip whitespace from both ends of a chunked text. With `keep_margins`, strip only whole blank lines."""
    blank = ""
    has_begun = False
    for chunk in chunks:
        if body := chunk.rstrip():
            text, blank = blank + body, chunk[len(body) :]
            if not has_begun:
                first = len(text) - len(text.lstrip())
                text = text[text.rfind("\n", 0, first) + 1 if keep_margins else first :]
                has_begun = True
            yield text
        else:
            blank += chunk
    if has_begun and keep_margins:
        yield blank.partition("\n")[0]
