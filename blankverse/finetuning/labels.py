"""Parsing labels: the classes of a task, their spelling variants, and the values that mean no label."""

import functools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Annotated, Any

import pydantic

from blankverse.configs.effects import unless
from blankverse.errors import UserError
from blankverse.finetuning.host import TaskSettings
from blankverse.finetuning.readers.columns import flatten_column
from blankverse.finetuning.readers.records import Columns, FieldSelection, LabeledRecord, format_value

MANY_CLASSES = 20
SENTINELS = ("-1", "-99", "-100", "-999", "-9999")
"""Numbers that datasets use for a missing label."""

# What R, pandas, spreadsheets, databases and annotators write for a missing value, after `fold_label`.
_CLASS_OR_PLACEHOLDER = ("none", "unknown", "missing", "todo")
_PLACEHOLDERS = frozenset(
    ("na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "\\n", "-", "\u2013", "\u2014", "_", "?", "tbd")
).union(("unlabeled", "unlabelled", "#value!", "#ref!", "#div/0!"), _CLASS_OR_PLACEHOLDER, SENTINELS)
_AS_FLOAT = re.compile(r"[-+]?\d+([.,]0{1,2}|\.\d+|(\.\d+)?e[-+]\d\d?)|\+\d+", re.IGNORECASE)
_CODE = re.compile("[A-Z]{2,4}")
_NUMBER = re.compile(r"-?\d{1,18}(\.\d+)?")


def _check_distinct(labels: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(labels)) < max(2, len(labels)):
        raise ValueError("must name at least two labels, each once")
    return labels


class LabelSettings(TaskSettings):
    label: str | None = None
    """The label's field, or its 1-based column in a CoNLL file. Unset: inferred, if there is only one candidate."""
    missing: tuple[str, ...] | None = None
    """Values that mean no label; such examples are left out. Unset: `NA`, `-` and similar, unless they are classes."""


class ClassSettings(LabelSettings):
    labels: Annotated[tuple[str, ...], pydantic.AfterValidator(_check_distinct)] | None = None
    """The classes, in order. Unset: taken from the training files' metadata, or else from their rows and sorted."""
    numbered: Annotated[bool, unless("objective.labels", None)] = True
    """Whether files may give a label as its index in `labels`. Turned off if `labels` is inferred from the rows."""


class NamedClass(str):
    """A class index from a file whose metadata lists the class `names`."""

    __slots__ = ("names",)
    names: tuple[str, ...]


@functools.lru_cache(2**14)
def fold_label(label: str) -> str:
    """Return a key that spelling variants of a label share. It ignores case, a final period and word separators."""
    folded = re.sub(r"(?<=[^\W\d_]{2})\.$", "", unicodedata.normalize("NFKC", label).casefold())
    return re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W\d_])", " ", folded)


def is_numeric(label: str) -> bool:
    return _NUMBER.fullmatch(label) is not None


def normalize_cell(value: Any) -> str:
    """Return a cell as text. Whole numbers lose their decimals, since pandas writes 1.0 in a column with gaps."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    text = str(value).lower() if isinstance(value, bool) else str(value).strip()
    if _AS_FLOAT.fullmatch(text) and (number := float(text.replace(",", "."))).is_integer():
        return str(int(number))
    return text


def is_missing(text: str, settings: LabelSettings, placeholders: Collection[str] = _PLACEHOLDERS) -> bool:
    """Return whether a normalized cell is empty or in `settings.missing`, which defaults to `placeholders`."""
    if settings.missing is not None:
        placeholders = [fold_label(normalize_cell(value)) for value in settings.missing]
    return not text or fold_label(text) in placeholders


def get_label_cell(record: LabeledRecord, fields: FieldSelection, *, is_required: bool) -> Any:
    if fields.label is None or not (is_required or record.has(fields.label)):
        return None
    return record.get(fields.label, setting="objective.label")


def skip_totals_row(record: LabeledRecord, fields: FieldSelection, labels: Collection[str] | None) -> bool:
    """Return whether a record is a row of totals, and note it if so. One with a text and a known label is not."""
    if not record.is_summary:
        return False
    has_text = any(normalize_cell(record.get(name)) for name in fields.texts)
    if has_text and normalize_cell(get_label_cell(record, fields, is_required=False)) in (labels or ()):
        return False
    record.notes[f"row of totals left out ({record.place})"] += 1
    return True


def parse_class(
    value: Any,
    record: LabeledRecord,
    settings: ClassSettings,
    class_names: tuple[str, ...] = (),
    *,
    hint: str = "Fix it, or set objective.labels or objective.missing",
) -> str | None:
    """Return a cell's class, or None if it has none. Until the labels are known, a placeholder counts as a class."""
    labels = settings.labels or ()
    text = normalize_cell(value)
    if not isinstance(value, int | float | None) and record.check_text(value, "the label").strip() in labels:
        text = value.strip()
    if isinstance(value, float) and not (value.is_integer() or math.isnan(value)):
        raise record.error(f"the label {value} is not a class", "For a score, use the task regress")
    if class_names and text.isdecimal():
        if int(text) >= len(class_names):
            raise record.error(f"the label is {text}, but the file's metadata names {len(class_names)} classes")
        if not labels:
            named = NamedClass(text)
            named.names = class_names
            return named
        text = _match_class_names(class_names, labels, settings.numbered)[int(text)]
    if is_missing(text, settings, ()) or (class_names and text == "-1" and text not in labels):
        return None
    if not labels or text in labels:
        return text
    if len(variants := [label for label in labels if fold_label(label) == fold_label(text)]) == 1:
        record.notes[f"{format_value(text)} read as {format_value(variants[0])}"] += 1
        return variants[0]
    if is_missing(text, settings):
        return None
    is_index = text.isdecimal() and is_numeric(text) and int(text) < len(labels)
    if is_index and settings.numbered and not any(map(is_numeric, labels)):
        return labels[int(text)]
    known = ", ".join(labels if len(labels) <= MANY_CLASSES else [*labels[:MANY_CLASSES], "..."])
    raise record.error(f"unknown label {format_value(text)} (the labels are: {known})", hint)


@functools.cache
def _match_class_names(names: tuple[str, ...], labels: tuple[str, ...], numbered: bool) -> Sequence[str]:
    """Return the label for each of a file's class indices: its name there, unless the run numbers or renames them."""
    file_keys, run_keys = list(map(fold_label, names)), list(map(fold_label, labels))
    if set(file_keys) <= set(run_keys) or set(run_keys) <= set(file_keys):
        return names
    if all(map(is_numeric, labels)):
        return list(map(str, range(len(names))))
    is_renaming = len(file_keys) == len(run_keys) and all(
        a == b or a not in run_keys for a, b in zip(file_keys, run_keys, strict=True)
    )
    return labels if numbered and is_renaming else names


def holds_classes(columns: Columns, settings: ClassSettings, name: str) -> bool:
    """Return whether a column could be the label: most values are known labels or, if none is known, values repeat."""
    values = flatten_column(columns.values[name])
    texts = [text for text in map(normalize_cell, values) if not is_missing(text, settings)]
    distinct = set(map(fold_label, texts))
    if any(isinstance(value, dict) for value in values):
        return False
    if settings.labels is None:
        fractions = [text for text in distinct if is_numeric(text) and "." in text]
        return 1 < len(distinct) < len(texts) and 2 * len(fractions) <= len(distinct)
    if names := columns.class_names.get(name):
        distinct = set(map(fold_label, _match_class_names(names, settings.labels, settings.numbered)))
    known = set(map(fold_label, settings.labels))
    if settings.numbered:
        known.update(map(str, range(len(settings.labels))))
    return 2 * len(distinct & known) > len(distinct)


def infer_classes(seen: Sequence[str], settings: ClassSettings) -> dict[str, Any]:
    """Return the settings `labels` and `numbered`, given the label of every training example."""
    if named := dict.fromkeys(label.names for label in seen if isinstance(label, NamedClass)):
        labels = list(dict.fromkeys(name for names in named for name in names))
        numbered = len(named) == 1
    else:
        counts = Counter[str]()
        spellings: dict[str, str] = {}  # The most common spelling of each label wins.
        for label, count in Counter(sorted(seen)).most_common():
            counts[spellings.setdefault(fold_label(label), label)] += count
        labels, numbered = sorted(counts), False
        if settings.missing is None:
            labels = [label for label in labels if not is_missing(label, settings) or _is_class(label, counts)]
        if all(map(is_numeric, labels)):
            labels.sort(key=float)
    if len(labels) < 2:
        what = f"only the label {labels[0]}" if labels else "no labels"
        raise UserError(f"the training files have {what}, so there is nothing to learn. Check them.")
    return {"labels": labels, "numbered": numbered}


def _is_class(placeholder: str, counts: Counter[str]) -> bool:
    """Return whether an apparent placeholder is really a class. Raise `UserError` if it could be either."""
    others = [label for label in counts if fold_label(label) not in _PLACEHOLDERS]
    if all(map(is_numeric, others)):
        if placeholder in SENTINELS and (others == ["1"] or any(label.startswith("-") for label in others)):
            return True
        # SNLI on the Hub uses -1 for its few pairs with no gold label. With only 0 and 1, it may be a polarity.
        is_marker = "2" in others and counts[placeholder] < min(counts[label] for label in others)
        is_ambiguous = placeholder == "-1" and bool(others) and not is_marker
    elif placeholder == "-" and "+" in others:
        return True
    else:
        # NA is also North America (next to EU), and the most common class in relation extraction.
        is_ambiguous = placeholder not in SENTINELS and (
            fold_label(placeholder) in _CLASS_OR_PLACEHOLDER
            or (placeholder == "NA" and any(map(_CODE.fullmatch, others)))
            or counts[placeholder] == max(counts.values())
        )
    if is_ambiguous:
        raise ambiguous_label_error(placeholder, counts[placeholder])
    return False


def ambiguous_label_error(label: str, count: int) -> UserError:
    return UserError(
        f"{count:,} training example(s) have the label {label}, which may mean that they have none. "
        f"Set 'objective.missing=[{format_value(label)}]' to leave them out, or 'objective.missing=[]' to learn it."
    )
