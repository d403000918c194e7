"""The documents in one file: the dispatch on its format, and the readers of prose and source code."""

import contextlib
import itertools
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import IO

from blankverse.configs.data import FilesConfig
from blankverse.data_pipeline.readers.errors import ParseError, UnsupportedFormatError
from blankverse.data_pipeline.readers.fields import Documents, FieldChooser
from blankverse.data_pipeline.readers.formats import BINARY_RECORDS, MARKUP, TABLES, UNKNOWN, infer_compression
from blankverse.data_pipeline.readers.json_records import read_json_records
from blankverse.data_pipeline.readers.long_text import Document, DocumentBuilder, iter_chunks, strip_chunks
from blankverse.data_pipeline.readers.options import ReadOptions
from blankverse.data_pipeline.readers.streams import TextStream, read_blocks
from blankverse.data_pipeline.readers.tables import read_table
from blankverse.storage.listing import NOT_A_FILE, InputFile

_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_MARKUP = re.compile(r"\s*<(!doctype html|html[ >]|\?xml )", re.IGNORECASE)
_SPLITTERS: dict[str, Callable[[str], list[str]]] = {
    "file": lambda text: [text],
    "paragraph": re.compile(r"\n[^\S\n]*+(?=\n)").split,
    "line": lambda text: text.split("\n"),
}


def read_documents(file: InputFile, raw: IO[bytes], kind: str, fields: FieldChooser) -> Documents:
    """Yield the documents in a file of format `kind`. `raw` is the open file, which may be compressed."""
    if kind in BINARY_RECORDS:
        yield from _read_binary_records(file, raw, kind, fields)
        return
    is_known_text = kind not in (UNKNOWN, MARKUP, "code")
    text = TextStream(raw, file.name, fields.options, keep_line_ends=kind == "code", is_surely_text=is_known_text)
    if needs_sniffing(kind, fields.options.settings):
        yield from _read_sniffed(text, fields)
    elif (records := read_json_records(text, kind)) is not None:
        yield from fields.extract_texts(records, "line")
    elif kind in TABLES:
        yield from read_table(text, fields, kind)
    elif kind == "code":  # Source code is kept exactly as it is.
        yield from (document for _, document in text.split(_SPLITTERS["file"]))
    else:
        yield from _read_prose(text)


def needs_sniffing(kind: str, settings: FilesConfig) -> bool:
    """Return whether a file's content decides its format. Exports and downloads name JSON and HTML as text too."""
    return kind in ("text", UNKNOWN) and settings.format is None


def sniff_format(file: InputFile, options: ReadOptions) -> str | None:
    """Return "json" or "text" from a file's first bytes, or None if it is unreadable, which its reader will report."""
    if file.version != NOT_A_FILE:
        with contextlib.suppress(ParseError), file.open() as raw:
            return "json" if _JSON.match(TextStream(raw, file.name, options).head) else "text"
    return None


@contextlib.contextmanager
def open_seekable(file: InputFile, raw: IO[bytes], *, needs_path: bool = False) -> Iterator[IO[bytes]]:
    """Yield the file for random access: `raw` itself if possible, or else a decompressed copy on a local disk."""
    # pandas users write .parquet.gzip for a file in which only the pages are compressed.
    compression = None if raw.read(4) == b"PAR1" else infer_compression(file.name)
    raw.seek(0)
    if compression is None and (file.is_local or not needs_path):
        yield raw
        return
    with tempfile.NamedTemporaryFile() as copy:
        if compression is None:
            shutil.copyfileobj(raw, copy)
        else:
            copy.writelines(read_blocks(raw, compression))
        copy.seek(0)
        yield copy


def _read_binary_records(file: InputFile, raw: IO[bytes], kind: str, fields: FieldChooser) -> Documents:
    from blankverse.data_pipeline.readers import array_records, columnar  # pyarrow takes time and memory to import.

    with open_seekable(file, raw, needs_path=kind == "array-record") as seekable:
        if kind == "array-record":
            yield from array_records.read_array_record(file.address if seekable is raw else seekable.name, fields)
        elif kind == "parquet":
            yield from columnar.read_parquet(seekable, fields)
        else:
            yield from columnar.read_arrow(seekable, fields)


def _read_sniffed(text: TextStream, fields: FieldChooser) -> Documents:
    as_prose = f", or set {fields.options.setting('format', 'text')} to read it as it is"
    if _MARKUP.match(text.head):
        raise UnsupportedFormatError("it is HTML or XML, not plain text", hint=f"Extract its text{as_prose}")
    if not _JSON.match(text.head):
        yield from _read_prose(text)
        return
    try:
        for document in fields.extract_texts(read_json_records(text, "json") or (), "line"):
            if isinstance(document, ParseError):
                document.hint += as_prose
            yield document
    except ParseError as error:
        error.hint += as_prose
        raise


def _read_prose(text: TextStream) -> Documents:
    settings, setting = text.options.settings, text.options.setting
    split = settings.split or ("paragraph" if settings.sentences == "lines" else "file")
    hint = f"Set {setting('split', 'paragraph')} or {setting('split', 'line')}" if split == "file" else "Fix it"
    for _, part in text.split(_SPLITTERS[split], hint):
        document = part if isinstance(part, ParseError) else _strip_blank_lines(part)
        # A blank line between documents is only layout, but an empty file is counted.
        if document or split == "file":
            yield document


def _strip_blank_lines(document: Document) -> Document:
    """Drop blank lines at both ends, and the byte-order mark that concatenating files leaves at the start."""
    if isinstance(document, str):
        text = document.lstrip("\ufeff")
        return "".join(strip_chunks([text], keep_margins=True)) if "\n" in text or text.isspace() else text
    chunks = iter_chunks(document)
    first = next(chunks).lstrip("\ufeff")
    return DocumentBuilder(strip_chunks(itertools.chain([first], chunks), keep_margins=True)).build()
