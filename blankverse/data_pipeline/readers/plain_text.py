"""Prose, whose blank lines at either end mean nothing, and source code, which is kept to the byte."""

import itertools
import re
from collections.abc import Callable, Iterator

from blankverse.data_pipeline.readers.errors import ParseError
from blankverse.data_pipeline.readers.long_text import Document, DocumentBuilder, iter_chunks, strip_chunks
from blankverse.data_pipeline.readers.streams import TextStream

_SPLITTERS: dict[str, Callable[[str], list[str]]] = {
    "file": lambda text: [text],
    "paragraph": re.compile(r"\n[^\S\n]*+(?=\n)").split,
    "line": lambda text: text.split("\n"),
}


def read_prose(text: TextStream) -> Iterator[Document | ParseError]:
    settings, spell = text.options.settings, text.options.spell
    split = settings.split or ("paragraph" if settings.sentences == "lines" else "file")
    hint = f"Set {spell('split', 'paragraph')} or {spell('split', 'line')}" if split == "file" else "Mend it"
    for _, piece in text.pieces(_SPLITTERS[split], hint):
        document = piece if isinstance(piece, ParseError) else _trimmed(piece)
        # Between documents, a blank line is layout. An empty file is counted.
        if document or split == "file":
            yield document


def read_code(text: TextStream) -> Iterator[Document | ParseError]:
    return (piece for _, piece in text.pieces(_SPLITTERS["file"]))


def _trimmed(document: Document) -> Document:
    """Drop blank lines at both ends, and the byte-order mark that joining files leaves at the start."""
    if isinstance(document, str):
        text = document.lstrip("\ufeff")
        return "".join(strip_chunks([text], keep_margins=True)) if "\n" in text or text.isspace() else text
    chunks = iter_chunks(document)
    first = next(chunks).lstrip("\ufeff")
    return DocumentBuilder(strip_chunks(itertools.chain([first], chunks), keep_margins=True)).build()
