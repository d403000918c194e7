"""ArrayRecord files, whose records are TensorFlow examples (from TFDS or MaxText), JSON objects or text."""

import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

from array_record.python.array_record_module import ArrayRecordReader
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from blankverse.data_pipeline.readers.columnar import decode_text
from blankverse.data_pipeline.readers.errors import ParseError
from blankverse.data_pipeline.readers.fields import Documents, FieldChooser
from blankverse.errors import first_cause


def read_array_record(path: str, fields: FieldChooser) -> Documents:
    return fields.extract_texts(_parse_records(_read_records(path), fields), "record")


def _read_records(path: str) -> Iterator[bytes]:
    reader = ArrayRecordReader(path)
    try:
        if not reader.ok():
            reader.close()  # This raises the error that occurred on opening.
        for _ in range(reader.num_records()):
            yield reader.read()
        reader.close()
    except (RuntimeError, ValueError, IndexError) as error:
        raise ParseError(f"not a valid ArrayRecord file ({first_cause(error)})", hint="Download it again") from None


def _parse_records(records: Iterator[bytes], fields: FieldChooser) -> Iterator[tuple[int, Any]]:
    """Parse the records, which must all be of the same kind as the first."""
    parse: Callable[[bytes], dict[str, Any] | None] | None = None
    for number, record in enumerate(records, 1):
        if number == 1:
            parse = next((parse for parse in (_parse_example, _parse_json_object) if parse(record)), None)
        location = f"record {number}"
        if parse is None or len(record) > fields.options.max_bytes:
            yield number, decode_text(record, "the record", location, fields)
        else:
            yield number, parse(record) or ParseError("it is not of the same kind as the first record", location)


def _parse_json_object(record: bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(record)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _parse_example(record: bytes) -> dict[str, Any] | None:
    try:
        entries = _example_class().FromString(record).features.entries
    except DecodeError:
        return None
    return {entry.name: _decode_feature(entry.feature.strings.values) for entry in entries if entry.name}


def _decode_feature(strings: list[bytes]) -> Any:
    """Return a feature's string or strings, or 0 for a numeric feature, which has none."""
    texts = [string.decode(errors="surrogateescape") for string in strings]
    return texts[0] if len(texts) == 1 else texts or 0


@functools.cache
def _example_class() -> Any:
    """Build the part of `tf.train.Example` that holds text, so that reading it does not need TensorFlow."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message, number, name, kind, repeated in (
        ("Example", 1, "features", "Features", False),
        ("Features", 1, "entries", "Entry", True),
        ("Entry", 1, "name", field.TYPE_STRING, False),
        ("Entry", 2, "feature", "Feature", False),
        ("Feature", 1, "strings", "Strings", False),
        ("Strings", 1, "values", field.TYPE_BYTES, True),
    ):
        owner = next((proto for proto in file.message_type if proto.name == message), None) or file.message_type.add()
        owner.name = message
        typed = {"type": field.TYPE_MESSAGE, "type_name": f".{kind}"} if isinstance(kind, str) else {"type": kind}
        owner.field.add(name=name, number=number, label=field.LABEL_REPEATED if repeated else None, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
