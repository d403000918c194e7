"""Parquet and Arrow files. For a corpus, only the text column is decoded, one batch of rows at a time."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import IO

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from blankverse.data_pipeline.readers.errors import ParseError
from blankverse.data_pipeline.readers.fields import Documents, FieldChooser
from blankverse.data_pipeline.readers.json_records import Records
from blankverse.errors import first_cause

_BATCH_BYTES = 2**21
_BATCH_ROWS = 1024
_TEXT_TYPES = ("string", "large_string", "string_view", "binary", "large_binary", "binary_view")


def read_parquet(file: IO[bytes], fields: FieldChooser) -> Documents:
    with _wrap_arrow_errors("Parquet"):
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        field = _choose_text_field(parquet.schema_arrow, fields)
        first = 1
        column = [parquet.schema.column(i).path for i in range(len(parquet.schema))].index(field)
        for index in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(index)
            mean_bytes = group.column(column).total_uncompressed_size // max(group.num_rows, 1)
            # A page is decompressed whole, so this is the only cheap opportunity to reject a huge one.
            if mean_bytes > fields.options.max_bytes + 2**10:
                yield fields.options.too_long_error(f"row {first}")
            else:
                rows = min(max(_BATCH_BYTES // max(mean_bytes, 1), 1), _BATCH_ROWS)
                batches = parquet.iter_batches(rows, [index], [field], use_threads=False)
                yield from _read_column(batches, field, first, fields)
            first += group.num_rows


def read_arrow(file: IO[bytes], fields: FieldChooser) -> Documents:
    with _wrap_arrow_errors("Arrow"):
        schema, batches = _open_arrow(file)
        yield from _read_column(batches, _choose_text_field(schema, fields), 1, fields)


def read_all_columns(file: IO[bytes], kind: str, class_names: dict[str, tuple[str, ...]]) -> Records:
    """Yield every column of each row, with the row's number, and add the file's class names to `class_names`."""
    with _wrap_arrow_errors(kind.capitalize()):
        if kind == "parquet":
            parquet = pyarrow.parquet.ParquetFile(file)
            schema, batches = parquet.schema_arrow, parquet.iter_batches(_BATCH_ROWS)
        else:
            schema, batches = _open_arrow(file)
        class_names |= _read_class_names(schema)
        for number, row in enumerate((batch.slice(i, 1) for batch in batches for i in range(len(batch))), 1):
            try:
                yield number, row.to_pylist()[0]
            except UnicodeDecodeError:
                yield number, ParseError("it is not valid UTF-8", f"row {number}")


def _read_class_names(schema: pyarrow.Schema) -> dict[str, tuple[str, ...]]:
    """Read the names of each `ClassLabel` column, or list of them, from the metadata that `datasets` writes."""
    stored = (schema.metadata or {}).get(b"huggingface")
    found = {}
    try:
        features = json.loads(stored)["info"].get("features", {}) if stored else {}
        for column, feature in features.items():
            item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(item, dict) and item.get("_type") == "ClassLabel" and item.get("names"):
                found[column] = tuple(map(str, item["names"]))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ParseError("its `huggingface` metadata is corrupt", hint="Download it again") from None
    return found


def _open_arrow(file: IO[bytes]) -> tuple[pyarrow.Schema, Iterable[pyarrow.RecordBatch]]:
    """Open either the file format, which Feather uses, or the stream format, which `datasets` writes."""
    is_file_format = file.read(6) == b"ARROW1"
    file.seek(0)
    reader = pyarrow.ipc.open_file(file) if is_file_format else pyarrow.ipc.open_stream(file)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches)) if is_file_format else reader


def _choose_text_field(schema: pyarrow.Schema, fields: FieldChooser) -> str:
    kinds = pyarrow.types
    numbers = (kinds.is_integer, kinds.is_floating, kinds.is_boolean, kinds.is_temporal)
    non_numeric = [column.name for column in schema if not any(is_kind(column.type) for is_kind in numbers)]
    field = fields.choose(schema.names, non_numeric, None)
    kind = schema.field(field).type
    if str(kind.value_type if kinds.is_dictionary(kind) else kind) not in _TEXT_TYPES:
        raise ParseError(f"{field!r} holds {kind}, not text", hint=f"Set {fields.options.setting('text_field')}")
    return field


def _read_column(batches: Iterable[pyarrow.RecordBatch], field: str, row: int, fields: FieldChooser) -> Documents:
    for batch in batches:
        for start in range(0, len(batch), _BATCH_ROWS):
            # Read bytes, because Arrow does not check that a file's strings are UTF-8.
            column = batch.column(field).slice(start, _BATCH_ROWS)
            column = column.dictionary_decode() if pyarrow.types.is_dictionary(column.type) else column
            for value in column.cast(pyarrow.large_binary()).to_pylist():
                yield decode_text(value, field, f"row {row}", fields)
                row += 1


def decode_text(value: bytes | None, field: str, location: str, fields: FieldChooser) -> str | ParseError:
    """Decode one value as UTF-8, or return the error if it is null, invalid or too long."""
    if value is None:
        return ParseError(f"{field!r} is null, not text", location)
    try:
        text = value.decode()
    except UnicodeDecodeError:
        return ParseError(f"{field!r} is not valid UTF-8", location)
    return text if len(text) <= fields.options.max_characters else fields.options.too_long_error(location)


@contextlib.contextmanager
def _wrap_arrow_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (pyarrow.ArrowException, OSError) as error:
        raise ParseError(
            f"not a valid {name} file ({first_cause(error).rstrip('.')})", hint="Download it again"
        ) from None
