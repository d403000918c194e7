"""The documents in one file, by the reader that its format has."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO

from blankverse.configs.data import FilesConfig
from blankverse.data_pipeline.readers import built_in
from blankverse.data_pipeline.readers.errors import ParseError
from blankverse.data_pipeline.readers.fields import FieldChooser
from blankverse.data_pipeline.readers.formats import BINARY_RECORDS, MARKUP, TABLES, UNKNOWN, infer_compression
from blankverse.data_pipeline.readers.json_records import read_json_records
from blankverse.data_pipeline.readers.long_text import Document
from blankverse.data_pipeline.readers.plain_text import read_code, read_prose
from blankverse.data_pipeline.readers.streams import TextStream, UnsupportedFormatError, read_blocks
from blankverse.data_pipeline.readers.tables import read_table
from blankverse.storage.listing import InputFile

_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_MARKUP = re.compile(r"\s*<(!doctype html|html[ >]|\?xml )", re.IGNORECASE)


def documents_in(
    file: InputFile, stored: IO[bytes], kind: str, fields: FieldChooser
) -> Iterator[Document | ParseError]:
    if kind == built_in.REFERENCE:
        yield from built_in.reference()
    elif kind in BINARY_RECORDS:
        # Here, since pyarrow takes a moment and some memory to load.
        from blankverse.data_pipeline.readers import array_records, columnar

        needs_path = kind == "array-record"
        with open_seekable(file, stored, needs_path=needs_path) as seekable:
            if needs_path:
                yield from array_records.read_array_record(
                    file.address if seekable is stored else seekable.name, fields
                )
            else:
                yield from (columnar.read_parquet if kind == "parquet" else columnar.read_arrow)(seekable, fields)
    else:
        content, is_surely_text = (
            read_blocks(stored, infer_compression(file.name)),
            kind not in (UNKNOWN, MARKUP, "code"),
        )
        text = TextStream(content, fields.options, keep_line_ends=kind == "code", is_surely_text=is_surely_text)
        if is_read_by_content(kind, fields.options.settings):
            yield from _read_by_content(text, fields)
        elif (records := read_json_records(text, kind)) is not None:
            yield from fields.texts(records, "line")
        elif kind in TABLES:
            yield from read_table(text, fields, kind)
        else:
            yield from read_code(text) if kind == "code" else read_prose(text)


def is_read_by_content(kind: str, settings: FilesConfig) -> bool:
    return kind in ("text", UNKNOWN) and settings.format is None


def begins_like_json(text: TextStream) -> bool:
    return _JSON.match(text.head) is not None


def _read_by_content(text: TextStream, fields: FieldChooser) -> Iterator[Document | ParseError]:
    """Read a file whose name suggests prose, though exports and downloads give such names to JSON and HTML too."""
    as_prose = f", or set {fields.options.spell('format', 'text')} to read it as it is"
    if _MARKUP.match(text.head):
        raise UnsupportedFormatError("it is HTML or XML, not plain text", hint=f"Extract its text{as_prose}")
    if not begins_like_json(text):
        yield from read_prose(text)
        return
    try:
        for document in fields.texts(read_json_records(text, "json") or (), "line"):
            if isinstance(document, ParseError):
                document.hint += as_prose
            yield document
    except ParseError as fault:
        fault.hint += as_prose
        raise


@contextlib.contextmanager
def open_seekable(file: InputFile, stored: IO[bytes], *, needs_path: bool = False) -> Iterator[IO[bytes]]:
    """For a format that is read out of order: the file itself if it will do, or else a copy on disk."""
    # Pandas' users write .parquet.gzip for a file whose pages are compressed.
    compression = None if stored.read(4) == b"PAR1" else infer_compression(file.name)
    stored.seek(0)
    if compression is None and not (needs_path and file.filesystem is not None):
        yield stored
        return
    with tempfile.NamedTemporaryFile() as copy:
        if compression is None:
            shutil.copyfileobj(stored, copy)
        else:
            copy.writelines(read_blocks(stored, compression))
        copy.seek(0)
        yield copy
