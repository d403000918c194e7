"""Reading labeled files into memory. They are listed, decompressed and decoded in the same way as a corpus."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple, TypeVar

from blankverse.data_pipeline.readers.corpus import Corpus, ReadStats, describe_dropped
from blankverse.data_pipeline.readers.documents import open_seekable
from blankverse.data_pipeline.readers.errors import AmbiguousFormatError, ParseError, split_head
from blankverse.data_pipeline.readers.fields import NamePredicate, can_be_encoded, normalize_name
from blankverse.data_pipeline.readers.formats import TABLES
from blankverse.data_pipeline.readers.json_records import Records, read_json_records
from blankverse.data_pipeline.readers.options import ReadOptions
from blankverse.data_pipeline.readers.streams import TextStream
from blankverse.data_pipeline.readers.table_layout import is_summary
from blankverse.data_pipeline.readers.tables import find_layout, read_rows
from blankverse.display import escape_control_characters
from blankverse.errors import UserError
from blankverse.finetuning.readers.conll import WORD_LINES, read_conll
from blankverse.storage.listing import InputFile

logger = logging.getLogger(__name__)

Example = TypeVar("Example")

_COLA_FIELDS = ("source", "label", "notation", "sentence")
_MAX_NOTES_SHOWN = 10


@dataclass(frozen=True)
class LabeledRecord:
    """One row, JSON object or CoNLL sentence of a labeled file.

    Attributes:
        place: Its position in the file, such as "line 3".
        notes: Counts of what was left out or respelled. A file's records share them, and they are logged.
        is_summary: Whether it looks like a spreadsheet's row of totals.
    """

    fields: Mapping[str, Any]
    place: str
    notes: Counter[str] = field(default_factory=Counter)
    is_summary: bool = False

    def error(self, cause: str, hint: str = "Fix it") -> ParseError:
        return ParseError(cause, self.place, hint=hint)

    def has(self, name: str) -> bool:
        return find_name([name], self.fields) is not None

    def get(self, *names: str, setting: str | None = None) -> Any:
        """Return the first of the named fields that exists. If none does, the error suggests `setting`."""
        if (name := find_name(names, self.fields)) is None:
            cause = f"no field {' or '.join(map(repr, names[:3]))} (it has: {format_names(self.fields)})"
            raise self.error(cause, f"Fix it, or set {setting}" if setting else "Fix it")
        return self.fields[name]

    def get_text(self, *names: str, setting: str | None = None) -> str:
        return self.check_text(self.get(*names, setting=setting), repr(find_name(names, self.fields)))

    def check_text(self, value: Any, what: str) -> str:
        """Return `value` if it is valid text, and otherwise raise an error that calls it `what`."""
        if not isinstance(value, str):
            raise self.error(f"{what} is {format_value(value)}, not text")
        if not can_be_encoded(value):
            raise self.error(f"{what} contains an unpaired surrogate")
        return value

    def note_missing_label(self, value: Any, *, is_left_out: bool) -> None:
        self.notes[f"{'left out ' if is_left_out else ''}with no label ({format_value(value)})"] += 1


class FieldSelection(NamedTuple):
    """The fields of one file that a task reads."""

    texts: Sequence[str]
    label: str | None
    class_names: tuple[str, ...] = ()


class Columns(NamedTuple):
    """One file's values by field, without its rows of totals, and any class names that its metadata gives a field."""

    values: Mapping[str, Sequence[Any]]
    class_names: Mapping[str, tuple[str, ...]]

    def select(self, texts: Sequence[str], label: str | None) -> FieldSelection:
        return FieldSelection(texts, label, self.class_names.get(label or "", ()))


def find_name(wanted: Sequence[str], names: Collection[str]) -> str | None:
    """Return the first of `wanted` that is among `names`, ignoring case, as `names` spells it."""
    for name in wanted:
        if name in names:
            return name
        for candidate in names:
            if normalize_name(candidate) == normalize_name(name):
                return candidate
    return None


def format_names(names: Collection[str]) -> str:
    return ", ".join(name[:40] for name in list(names)[:20] if name not in ("", WORD_LINES)) or "none"


def format_value(value: Any) -> str:
    return json.dumps(value, default=repr, ensure_ascii=False)[:60]


def read_labeled(
    corpus: Corpus,
    select: Callable[[Columns], FieldSelection],
    parse: Callable[[LabeledRecord, FieldSelection], Iterator[Example | ParseError]],
    known_fields: Collection[str],
    *,
    by_word: bool,
) -> list[Example]:
    """Return the examples that `parse` makes of each record, from the fields that `select` chooses for its file.

    `known_fields` are the usual names, which identify a table's header. With `by_word`, a text is a list of words.
    """
    known = set(map(normalize_name, known_fields))
    all_notes = Counter[str]()

    def has_known_field(names: Collection[str]) -> bool:
        return not known.isdisjoint(map(normalize_name, names))

    def read_file(file: InputFile, stream: IO[bytes], kind: str) -> Iterator[Example | ParseError]:
        class_names: dict[str, tuple[str, ...]] = {}
        rows, rest = split_head(
            _read_rows(file, stream, kind, corpus.options, has_known_field, class_names, by_word), None
        )
        notes = Counter[str]()
        records = _to_records(rows, "row" if kind in ("parquet", "arrow") else "line", notes)
        columns = Columns(_group_by_field(records), class_names)
        if not columns.values:
            yield from (record for record in records if isinstance(record, ParseError))
        else:
            fields = select(columns)
            parsed: list[Example | ParseError] = []
            for record in records:
                try:
                    parsed += [record] if isinstance(record, ParseError) else parse(record, fields)
                except ParseError as error:
                    parsed.append(error)
            yield from parsed
            count = sum(not isinstance(example, ParseError) for example in parsed)
            summary = f"Read {count:,} example(s) from {file.name}: {_describe_fields(fields, columns)}"
            logger.info(escape_control_characters(summary))
            if notes:
                logger.info(escape_control_characters(f"In {file.name}: {_describe_notes(notes)}"))
            all_notes.update(notes)
        next(rest, None)  # Raises the error that ended the reading, if any.

    stats = ReadStats()
    examples = list(corpus.items(read_file, stats))
    if not examples and all_notes:
        name = next(iter(corpus.formats)).name
        raise UserError(f"no example is left in {name} ({_describe_notes(all_notes)}). Use labeled files.")
    if not examples:
        raise corpus.empty_error(stats.dropped)
    if dropped := describe_dropped(stats.dropped):
        logger.info("Left out: %s", dropped)
    return examples


def _to_records(
    rows: Sequence[tuple[int | str, Any]], unit: str, notes: Counter[str]
) -> list[LabeledRecord | ParseError]:
    records: list[LabeledRecord | ParseError] = []
    is_last = True  # Only rows of totals follow this one.
    for number, fields in reversed(rows):
        if isinstance(fields, dict):
            is_totals = is_summary((str(value) for value in fields.values() if value is not None), is_last=is_last)
            is_last &= is_totals
            records.append(LabeledRecord(fields, f"{unit} {number}", notes, is_totals))
        elif isinstance(fields, ParseError):
            records.append(fields)
        else:
            records.append(ParseError("expected an object", f"{unit} {number}"))
    return records[::-1]


def _group_by_field(records: Sequence[LabeledRecord | ParseError]) -> dict[str, list[Any]]:
    rows = [record.fields for record in records if isinstance(record, LabeledRecord) and not record.is_summary]
    first_spellings: dict[str, str] = {}
    values: dict[str, list[Any]] = {}
    for index, row in enumerate(rows):
        for name, value in row.items():
            if (key := first_spellings.setdefault(normalize_name(name), name)) not in values:
                values[key] = [None] * len(rows)
            values[key][index] = value
    values.pop(WORD_LINES, None)
    return values


def _describe_fields(fields: FieldSelection, columns: Columns) -> str:
    parts = [f"text from {' and '.join(map(repr, fields.texts))}"]
    if fields.label is not None:
        column = f"column {fields.label}" if fields.label.isdecimal() else repr(fields.label)
        parts.append(f"label from {column}" + (", named by the file's metadata" if fields.class_names else ""))
    used = {normalize_name(name) for name in (*fields.texts, fields.label or "")}
    unused = [name for name in columns.values if name and normalize_name(name) not in used]
    if unused and find_name(fields.texts, columns.values):  # SQuAD's texts are nested in its other fields.
        parts.append(f"not read: {format_names(unused)}")
    return "; ".join(parts)


def _describe_notes(notes: Counter[str]) -> str:
    return "; ".join(f"{count:,} {note}" for note, count in notes.most_common(_MAX_NOTES_SHOWN))


def _read_rows(
    file: InputFile,
    stream: IO[bytes],
    kind: str,
    options: ReadOptions,
    has_known_field: NamePredicate,
    class_names: dict[str, tuple[str, ...]],
    by_word: bool,
) -> Records:
    """Yield a file's numbered rows, and fill `class_names` from its metadata."""
    if kind in ("parquet", "arrow"):
        from blankverse.data_pipeline.readers.columnar import read_all_columns

        with open_seekable(file, stream) as seekable:
            yield from read_all_columns(seekable, kind, class_names)
        return
    if kind == "array-record":
        hint = "Convert it to JSON Lines or Parquet"
        raise AmbiguousFormatError("labels cannot be read from ArrayRecord files", hint=hint)
    text = TextStream(stream, file.name, options)
    if (records := read_json_records(text, kind, has_known_field, by_word=by_word)) is not None:
        yield from records
    elif by_word and kind != "csv":
        yield from read_conll(text)
    else:
        yield from _read_table(text, kind if kind in TABLES else "tsv", has_known_field)


def _read_table(text: TextStream, kind: str, has_known_field: NamePredicate) -> Records:
    layout = find_layout(text, kind, has_known_field)
    if layout is None:
        return
    names = layout.names
    # CoLA is the one GLUE file with no header, so its first line is an example.
    if len(names) == len(_COLA_FIELDS) and names[1] in ("0", "1") and not names[2].strip("*?"):
        names = list(_COLA_FIELDS)
        layout = layout._replace(names=names, header_lines=0)
    # Number a repeated name as pandas does, so that neither column hides the other.
    keys = list(map(normalize_name, names))
    repeats = [keys[:index].count(key) for index, key in enumerate(keys)]
    names = [f"{name}.{repeat}" if repeat and name else name for name, repeat in zip(names, repeats, strict=True)]
    for number, row in read_rows(text, layout, kind):
        yield number, row if isinstance(row, ParseError) else dict(zip(names, row, strict=False))
