"""Prose, whose blank lines at either end mean nothing, and source code, which is kept to the byte."""

import itertools
import re
from collections.abc import Callable, Iterator

from blankverse.data_pipeline.readers.faults import ParseError
from blankverse.data_pipeline.readers.long_text import Document, DocumentBuilder, chunks_of, stripped
from blankverse.data_pipeline.readers.streams import Text

_SPLITTERS: dict[str, Callable[[str], list[str]]] = {
    "file": lambda text: [text],
    "paragraph": re.compile(r"\n[^\S\n]*+(?=\n)").split,
    "line": lambda text: text.split("\n"),
}


def read_prose(text: Text) -> Iterator[Document | ParseError]:
    settings, spell = text.options.settings, text.options.spell
    split = settings.split or ("paragraph" if settings.sentences == "lines" else "file")
    hint = f"Set {spell('split', 'paragraph')} or {spell('split', 'line')}" if split == "file" else "Mend it"
    for _, piece in text.pieces(_SPLITTERS[split], hint):
        document = piece if isinstance(piece, ParseError) else _trimmed(piece)
        # Between documents, a blank line is layout. An empty file is counted.
        if document or split == "file":
            yield document


def read_code(text: Text) -> Iterator[Document | ParseError]:
    return (piece for _, piece in text.pieces(_SPLITTERS["file"]))


def _trimmed(document: Document) -> Document:
    """Drop blank lines at both ends, and the byte-order mark that joining files leaves at the start."""
    if isinstance(document, str):
        text = document.lstrip("\ufeff")
        return "".join(stripped([text], keep_margins=True)) if "\n" in text or text.isspace() else text
    chunks = chunks_of(document)
    first = next(chunks).lstrip("\ufeff")
    return DocumentBuilder(stripped(itertools.chain([first], chunks), keep_margins=True)).build()
