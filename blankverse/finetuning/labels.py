"""The classes of a task: how files spell them, and which values mean that an example has no label."""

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
from blankverse.finetuning.readers.columns import flattened
from blankverse.finetuning.readers.records import Columns, Record, Selection, shown

MANY_CLASSES = 20
SENTINELS = ("-1", "-99", "-100", "-999", "-9999")
"""Numbers that data sets use for no label."""

# What R, pandas, spreadsheets, databases and annotators write for no value, as `label_key` gives it.
_CLASS_OR_PLACEHOLDER = ("none", "unknown", "missing", "todo")
_PLACEHOLDERS = frozenset(
    ("na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "\\n", "-", "\u2013", "\u2014", "_", "?", "tbd")
).union(("unlabeled", "unlabelled", "#value!", "#ref!", "#div/0!"), _CLASS_OR_PLACEHOLDER, SENTINELS)
_AS_FLOAT = re.compile(r"[-+]?\d+([.,]0{1,2}|\.\d+|(\.\d+)?e[-+]\d\d?)|\+\d+", re.IGNORECASE)
_CODE = re.compile("[A-Z]{2,4}")
_NUMBER = re.compile(r"-?\d{1,18}(\.\d+)?")


def _distinct(labels: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(labels)) < max(2, len(labels)):
        raise ValueError("must name at least two labels, each once")
    return labels


class LabelSettings(TaskSettings):
    label: str | None = None
    """The field of the label, or in a CoNLL file its column from 1. Unset: found, if only one field can be meant."""
    missing: tuple[str, ...] | None = None
    """The values that mean no label. Such examples are left out. Unset: `NA`, `-` and the like, unless a class."""


class ClassSettings(LabelSettings):
    labels: Annotated[tuple[str, ...], pydantic.AfterValidator(_distinct)] | None = None
    """The classes, in order. Unset: those in the training files' metadata, or else in their rows, sorted."""
    numbered: Annotated[bool, unless("objective.labels", None)] = True
    """Files may give a label by its index in `labels`. It is turned off when those are found and sorted."""


class NamedClass(str):
    """A class's number in a file whose metadata has the `names` of its classes."""

    __slots__ = ("names",)
    names: tuple[str, ...]


@functools.lru_cache(2**14)
def label_key(label: str) -> str:
    """Return what the spellings of one label share: all but case, a full stop and what joins their words."""
    folded = re.sub(r"(?<=[^\W\d_]{2})\.$", "", unicodedata.normalize("NFKC", label).casefold())
    return re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W\d_])", " ", folded)


def is_numeric(label: str) -> bool:
    return _NUMBER.fullmatch(label) is not None


def spelling(value: Any) -> str:
    """Return a cell as text. A whole number has one spelling, since pandas writes 1.0 in a column with a gap."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    text = str(value).lower() if isinstance(value, bool) else str(value).strip()
    if _AS_FLOAT.fullmatch(text) and (number := float(text.replace(",", "."))).is_integer():
        return str(int(number))
    return text


def is_missing(text: str, settings: LabelSettings, placeholders: Collection[str] = _PLACEHOLDERS) -> bool:
    """Say whether a `spelling` is empty or in `settings.missing`, or if that is unset, among the placeholders."""
    if settings.missing is not None:
        placeholders = [label_key(spelling(value)) for value in settings.missing]
    return not text or label_key(text) in placeholders


def label_value(record: Record, fields: Selection, *, is_needed: bool) -> Any:
    if fields.label is None or not (is_needed or record.find([fields.label])):
        return None
    return record.value([fields.label], "objective.label")


def is_total(record: Record, fields: Selection, labels: Collection[str] | None) -> bool:
    """Say whether a record is a row of totals, and note it if so. With a text and a known label, it is an example."""
    if not record.is_summary:
        return False
    has_text = any(spelling(record.value([name])) for name in fields.texts)
    if has_text and spelling(label_value(record, fields, is_needed=False)) in (labels or ()):
        return False
    record.notes[f"row of totals left out ({record.place})"] += 1
    return True


def note_missing(value: Any, record: Record, *, is_left_out: bool) -> None:
    record.notes[f"{'left out ' if is_left_out else ''}with no label ({shown(value)})"] += 1


def label_of(
    value: Any,
    record: Record,
    settings: ClassSettings,
    class_names: tuple[str, ...] = (),
    *,
    hint: str = "Mend it, or set objective.labels or objective.missing",
) -> str | None:
    """Return a cell's class, or None if it has none. Until the labels are known, a placeholder is returned too."""
    labels, text = settings.labels or (), spelling(value)
    if not isinstance(value, int | float | None) and record.as_text(value, "the label").strip() in labels:
        text = value.strip()
    if isinstance(value, float) and not (value.is_integer() or math.isnan(value)):
        raise record.fault(f"the label {value} is no class", "For a score, use the task regress")
    if class_names and text.isdecimal():
        if int(text) >= len(class_names):
            raise record.fault(f"the label is {text}, but the file's metadata names {len(class_names)} classes")
        if not labels:
            named = NamedClass(text)
            named.names = class_names
            return named
        text = _labels_by_number(class_names, labels, settings.numbered)[int(text)]
    if is_missing(text, settings, ()) or (class_names and text == "-1" and text not in labels):
        return None
    if not labels or text in labels:
        return text
    if len(respelt := [label for label in labels if label_key(label) == label_key(text)]) == 1:
        record.notes[f"{shown(text)} read as {shown(respelt[0])}"] += 1
        return respelt[0]
    if is_missing(text, settings):
        return None
    is_index = text.isdecimal() and is_numeric(text) and int(text) < len(labels)
    if is_index and settings.numbered and not any(map(is_numeric, labels)):
        return labels[int(text)]
    known = ", ".join(labels if len(labels) <= MANY_CLASSES else [*labels[:MANY_CLASSES], "..."])
    raise record.fault(f"unknown label {shown(text)} (the labels are: {known})", hint)


@functools.cache
def _labels_by_number(names: tuple[str, ...], labels: tuple[str, ...], numbered: bool) -> Sequence[str]:
    """Return the file's names for its classes, unless the run's labels are those classes' numbers or other names."""
    theirs, ours = list(map(label_key, names)), list(map(label_key, labels))
    if set(theirs) <= set(ours) or set(ours) <= set(theirs):
        return names
    if all(map(is_numeric, labels)):
        return list(map(str, range(len(names))))
    is_renaming = len(theirs) == len(ours) and all(a == b or a not in ours for a, b in zip(theirs, ours, strict=True))
    return labels if numbered and is_renaming else names


def holds_classes(columns: Columns, settings: ClassSettings, name: str) -> bool:
    """Say whether a column could be the label: most of its values are known labels, or with none known, repeat."""
    values = flattened(columns.values[name])
    texts = [text for text in map(spelling, values) if not is_missing(text, settings)]
    distinct = set(map(label_key, texts))
    if any(isinstance(value, dict) for value in values):
        return False
    if settings.labels is None:
        fractions = [text for text in distinct if is_numeric(text) and "." in text]
        return 1 < len(distinct) < len(texts) and 2 * len(fractions) <= len(distinct)
    if names := columns.class_names.get(name):
        distinct = set(map(label_key, _labels_by_number(names, settings.labels, settings.numbered)))
    known = set(map(label_key, settings.labels))
    if settings.numbered:
        known.update(map(str, range(len(settings.labels))))
    return 2 * len(distinct & known) > len(distinct)


def found_classes(found: Sequence[str], settings: ClassSettings) -> dict[str, Any]:
    """Return `labels` and `numbered`, from the label of every training example."""
    if named := dict.fromkeys(label.names for label in found if isinstance(label, NamedClass)):
        labels = list(dict.fromkeys(name for names in named for name in names))
        numbered = len(named) == 1
    else:
        counts, spellings = Counter[str](), dict[str, str]()
        for label, count in Counter(sorted(found)).most_common():
            counts[spellings.setdefault(label_key(label), label)] += count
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
    """Say whether what looks like a placeholder is one of the classes. Refuse to guess if it may be either."""
    others = [label for label in counts if label_key(label) not in _PLACEHOLDERS]
    if all(map(is_numeric, others)):
        if placeholder in SENTINELS and (others == ["1"] or any(label.startswith("-") for label in others)):
            return True
        # The hub marks SNLI's few pairs with no gold label by -1. Beside 0 and 1 alone, it may be a polarity.
        is_marker = "2" in others and counts[placeholder] < min(counts[label] for label in others)
        is_unclear = placeholder == "-1" and bool(others) and not is_marker
    elif placeholder == "-" and "+" in others:
        return True
    else:
        # NA is also North America beside EU, and the commonest class in relation extraction.
        is_unclear = placeholder not in SENTINELS and (
            label_key(placeholder) in _CLASS_OR_PLACEHOLDER
            or (placeholder == "NA" and any(map(_CODE.fullmatch, others)))
            or counts[placeholder] == max(counts.values())
        )
    if is_unclear:
        raise unclear_placeholder(placeholder, counts[placeholder])
    return False


def unclear_placeholder(label: str, count: int) -> UserError:
    return UserError(
        f"{count:,} training example(s) have the label {label}, which may mean that they have none. "
        f"Set 'objective.missing=[{shown(label)}]' to leave them out, or 'objective.missing=[]' to learn that label."
    )
