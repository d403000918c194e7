"""Labelled files, each of which is read whole. They are listed, unpacked and decoded as a corpus is."""

import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple, TypeVar

from blankverse.data_pipeline.readers.corpus import Corpus, ReadStats, describe_dropped
from blankverse.data_pipeline.readers.documents import open_seekable
from blankverse.data_pipeline.readers.errors import AmbiguousFormatError, ParseError, split_head
from blankverse.data_pipeline.readers.fields import can_be_encoded, normalize_name
from blankverse.data_pipeline.readers.formats import TABLES, infer_compression
from blankverse.data_pipeline.readers.json_records import Records, read_json_records
from blankverse.data_pipeline.readers.options import ReadOptions
from blankverse.data_pipeline.readers.streams import TextStream, read_blocks
from blankverse.data_pipeline.readers.table_layout import is_number
from blankverse.data_pipeline.readers.tables import open_table
from blankverse.display import escape_control_characters
from blankverse.errors import UserError
from blankverse.finetuning.readers.conll import WORD_LINES, conll_records
from blankverse.storage.listing import InputFile

logger = logging.getLogger(__name__)

Example = TypeVar("Example")

_COLA = ("source", "label", "notation", "sentence")
_TOTAL = re.compile(r"(Grand |Sub-?)?[Tt]otals?|Sum|Summe|Gesamt|Totale|Totaal|Итого|合计|合計")
_STATISTIC = re.compile(r"Average|Mean|Count")
_NOTES_SHOWN = 10


@dataclass(frozen=True)
class Record:
    fields: Mapping[str, Any]
    place: str
    """In its file."""
    notes: Counter[str] = field(default_factory=Counter)
    """Counts, for the whole file, what is left out or respelt. They are logged."""
    is_summary: bool = False
    """It looks like a spreadsheet's row of totals."""

    def fault(self, cause: str, hint: str = "Mend it") -> ParseError:
        return ParseError(cause, self.place, hint=hint)

    def find(self, names: Sequence[str]) -> str | None:
        """Return its own spelling of the first of those fields that it has."""
        return find_name(names, self.fields)

    def value(self, names: Sequence[str], setting: str | None = None) -> Any:
        if (name := self.find(names)) is None:
            hint = f"Mend it, or set {setting}" if setting else "Mend it"
            raise self.fault(f"no field {' or '.join(map(repr, names[:3]))} (it has: {listed(self.fields)})", hint)
        return self.fields[name]

    def text(self, names: Sequence[str], setting: str | None = None) -> str:
        return self.as_text(self.value(names, setting), repr(self.find(names)))

    def as_text(self, value: Any, what: str) -> str:
        if not isinstance(value, str):
            raise self.fault(f"{what} is {shown(value)}, not text")
        if not can_be_encoded(value):
            raise self.fault(f"{what} holds half of a surrogate pair")
        return value


class Columns(NamedTuple):
    """The values in one file, by field, without its rows of totals."""

    values: Mapping[str, Sequence[Any]]
    class_names: Mapping[str, tuple[str, ...]]
    """For each field whose numbers the file's metadata names."""


class Selection(NamedTuple):
    """The fields of one file that a task reads."""

    texts: Sequence[str]
    label: str | None
    class_names: tuple[str, ...] = ()


def find_name(wanted: Sequence[str], names: Collection[str]) -> str | None:
    """Return the first of `wanted` that is among `names`, in any case, as `names` spells it."""
    for name in wanted:
        if found := [name] if name in names else [own for own in names if normalize_name(own) == normalize_name(name)]:
            return found[0]
    return None


def listed(names: Collection[str]) -> str:
    return ", ".join(name[:40] for name in list(names)[:20] if name not in ("", WORD_LINES)) or "none"


def shown(value: Any) -> str:
    return json.dumps(value, default=repr, ensure_ascii=False)[:60]


def read_labelled(
    corpus: Corpus,
    select: Callable[[Columns], Selection],
    parse: Callable[[Record, Selection], Iterator[Example | ParseError]],
    names: Collection[str],
    *,
    by_word: bool,
) -> list[Example]:
    """Return the examples that `parse` makes of each record, from the fields that `select` chooses for its file.

    `names` are the usual fields, which identify a table's header. `by_word` says that a text is a list of words.
    """
    known, all_notes = {normalize_name(name) for name in names}, Counter[str]()

    def examples(file: InputFile, stored: IO[bytes], kind: str) -> Iterator[Example | ParseError]:
        class_names: dict[str, tuple[str, ...]] = {}
        numbered, rest = split_head(_records(file, stored, kind, corpus.options, known, class_names, by_word), None)
        notes, parsed = Counter[str](), list[Example | ParseError]()
        records = _as_records(numbered, "row" if kind in ("parquet", "arrow") else "line", notes)
        columns = Columns(_values_by_field(records), class_names)
        if not columns.values:
            yield from (record for record in records if isinstance(record, ParseError))
        else:
            selection = select(columns)
            for record in records:
                try:
                    parsed += [record] if isinstance(record, ParseError) else parse(record, selection)
                except ParseError as fault:
                    parsed.append(fault)
            yield from parsed
            count = sum(not isinstance(one, ParseError) for one in parsed)
            logger.info(
                escape_control_characters(
                    f"Read {count:,} example(s) from {file.name}: {_description(selection, columns)}"
                )
            )
            if notes:
                logger.info(escape_control_characters(f"In {file.name}: {_described(notes)}"))
            all_notes.update(notes)
        next(rest, None)  # Raises the fault that ended the reading, if one did.

    tally = ReadStats()
    found = list(corpus.items(examples, tally))
    if not found and all_notes:
        raise UserError(
            f"no example is left in {next(iter(corpus.formats)).name} ({_described(all_notes)}). Give labelled files."
        )
    if not found:
        raise corpus.empty_error(tally.dropped)
    if left_out := describe_dropped(tally.dropped):
        logger.info("Left out: %s", left_out)
    return found


def _as_records(numbered: Sequence[tuple[int | str, Any]], unit: str, notes: Counter[str]) -> list[Record | ParseError]:
    records: list[Record | ParseError] = []
    is_last = True
    for number, fields in reversed(numbered):
        if isinstance(fields, dict):
            is_summary = _is_summary(fields, is_last)
            is_last &= is_summary
            records.append(Record(fields, f"{unit} {number}", notes, is_summary))
        else:
            records.append(
                fields if isinstance(fields, ParseError) else ParseError("expected an object", f"{unit} {number}")
            )
    return records[::-1]


def _is_summary(fields: Mapping[str, Any], is_last: bool) -> bool:
    """Say whether a row is numbers beside one word, such as Total. A word that may be a review must end the table."""
    words = (str(value) for value in fields.values() if value is not None and not is_number(str(value)))
    word = next(words, "").strip().rstrip(": ")
    name = word.capitalize()
    is_named = (_TOTAL.fullmatch(name) and (is_last or not word.islower())) or (is_last and _STATISTIC.fullmatch(word))
    return bool(is_named) and next(words, None) is None


def _values_by_field(records: Sequence[Record | ParseError]) -> dict[str, list[Any]]:
    rows = [record.fields for record in records if isinstance(record, Record) and not record.is_summary]
    spellings: dict[str, str] = {}
    values: dict[str, list[Any]] = {}
    for at, row in enumerate(rows):
        for name, value in row.items():
            if (own := spellings.setdefault(normalize_name(name), name)) not in values:
                values[own] = [None] * len(rows)
            values[own][at] = value
    values.pop(WORD_LINES, None)
    return values


def _description(selection: Selection, columns: Columns) -> str:
    parts = [f"text from {' and '.join(map(repr, selection.texts))}"]
    if selection.label is not None:
        source = f"column {selection.label}" if selection.label.isdecimal() else repr(selection.label)
        parts.append(f"label from {source}" + (", named by the file's metadata" if selection.class_names else ""))
    used = {normalize_name(name) for name in (*selection.texts, selection.label or "")}
    unused = [name for name in columns.values if name and normalize_name(name) not in used]
    if unused and find_name(selection.texts, columns.values):  # SQuAD's texts are nested in its other fields.
        parts.append(f"not read: {listed(unused)}")
    return "; ".join(parts)


def _described(notes: Counter[str]) -> str:
    return "; ".join(f"{count:,} {note}" for note, count in notes.most_common(_NOTES_SHOWN))


def _records(
    file: InputFile,
    stored: IO[bytes],
    kind: str,
    options: ReadOptions,
    known: set[str],
    class_names: dict[str, tuple[str, ...]],
    by_word: bool,
) -> Records:
    def knows(names: Collection[str]) -> bool:
        return not known.isdisjoint(map(normalize_name, names))

    if kind in ("parquet", "arrow"):
        from blankverse.data_pipeline.readers.columnar import read_all_columns

        with open_seekable(file, stored) as seekable:
            yield from read_all_columns(seekable, kind, class_names)
        return
    if kind == "array-record":
        raise AmbiguousFormatError(
            "labels are not read from ArrayRecord files", hint="Convert it to JSON Lines or Parquet"
        )
    text = TextStream(
        read_blocks(stored, infer_compression(file.name)), options, keep_line_ends=False, is_surely_text=True
    )
    if (records := read_json_records(text, kind, knows, by_word=by_word)) is not None:
        yield from records
    elif by_word and kind != "csv":
        yield from conll_records(text)
    else:
        yield from _table_records(text, kind if kind in TABLES else "tsv", knows)


def _table_records(text: TextStream, kind: str, knows: Callable[[Collection[str]], bool]) -> Records:
    table = open_table(text, kind, knows)
    if table is None:
        return
    names: Sequence[str] = table.layout.names
    # The one file of GLUE that has no header.
    if len(names) == len(_COLA) and names[1] in ("0", "1") and not names[2].strip("*?"):
        yield (
            table.layout.header_index + 1,
            dict(zip(names := _COLA, table.header.split(table.layout.separator), strict=False)),
        )
    # Number a repeated name as pandas does, so that neither column hides the other.
    repeats = [list(map(normalize_name, names[:at])).count(normalize_name(name)) for at, name in enumerate(names)]
    names = [f"{name}.{repeat}" if repeat and name else name for name, repeat in zip(names, repeats, strict=True)]
    for number, row in table.rows:
        yield number, row if isinstance(row, ParseError) else dict(zip(names, row, strict=False))
