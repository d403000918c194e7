"""Labels and texts, as labelled files name and spell them."""

import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import pydantic

from blankverse.data_pipeline.readers.labelled import Record, shown
from blankverse.errors import UserError

# GLUE's own files, and what `datasets` makes of them.
PAIR_FIELDS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("#1 String", "#2 String"),
    ("text1", "text2"),
    ("text_a", "text_b"),
)
TEXT_FIELDS = ("sentence", "text", "content")
LABEL_FIELDS = ("label", "gold_label", "score", "is_duplicate", "quality", "labels", "target", "class", "category")
KNOWN_FIELDS = (*(name for pair in PAIR_FIELDS for name in pair), *TEXT_FIELDS, *LABEL_FIELDS)

_FIELD = re.compile(r"\{([^{}]+)\}")
_AS_FLOAT = re.compile(r"-?\d+(\.\d+|(\.\d+)?e[-+]\d\d?)", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d{1,18}(\.\d+)?")


def _distinct(labels: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(labels)) < max(2, len(labels)):
        raise ValueError("must name at least two labels, each once")
    return labels


def _as_typed(template: Any) -> Any:
    """A template that is one field and no more reads as YAML's mapping."""
    return (
        f"{{{next(iter(template))}}}" if isinstance(template, dict) and list(template.values()) == [None] else template
    )


Template = Annotated[str, pydantic.BeforeValidator(_as_typed)]
Labels = Annotated[tuple[str, ...], pydantic.AfterValidator(_distinct)]


def text_fields(record: Record, setting: str) -> Sequence[str]:
    """The one or two that hold its text, if they have usual names."""
    pair = next((pair for pair in PAIR_FIELDS if all(record.find([name]) for name in pair)), None)
    numbered = (pair for pair in PAIR_FIELDS if "sentence" not in pair)
    if pair is None and (half := next((pair for pair in numbered if record.find(pair)), None)):
        return half  # Its reader says which is missing. One text of a pair would train, on half the task.
    if (found := pair or record.find(TEXT_FIELDS)) is None:
        raise record.lacking("no field 'sentence' or 'text', and no pair such as 'sentence1' and 'sentence2'", setting)
    return [found] if isinstance(found, str) else found


def filled_in(template: str, record: Record, setting: str) -> str:
    def text(field: re.Match[str]) -> str:
        value = record.value([field[1]], setting)
        return record.as_text(str(value) if isinstance(value, int | float) else value, repr(field[1]))

    if not _FIELD.search(template):
        raise UserError(f"{setting} names no field, so every example would be the same. Put one in braces.")
    return _FIELD.sub(text, template)


def is_hidden(value: Any, labels: Sequence[str] | None) -> bool:
    """As a test set hides its labels."""
    return str(value) in {"-1", "", "None"} - set(labels or ())


def label_of(
    value: Any,
    record: Record,
    labels: Sequence[str] | None,
    *,
    numbered: bool = True,
    way_out: str = "Mend it, or set objective.labels",
) -> str:
    """Where the labels are words and are `numbered`, a file may give each by its place."""
    if isinstance(value, bool):
        value = str(value).lower()
    elif isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        value = str(int(value))
    elif isinstance(value, float):
        raise record.fault(f"the label {value} is no class", "For a score, use the task regress")
    label = "" if value is None else record.as_text(value, "the label").strip()
    if label not in (labels or ()) and _AS_FLOAT.fullmatch(label) and float(label).is_integer():
        label = str(int(float(label)))  # As pandas writes a column that has a gap.
    if label in ("", "-") and label not in (labels or ()):
        raise record.fault(f"it has no label, but {shown(value)}")
    if labels is None or label in labels:
        return label
    is_place = _NUMBER.fullmatch(label) and float(label) in range(len(labels))
    if numbered and is_place and not any(map(_NUMBER.fullmatch, labels)):
        return labels[int(float(label))]
    known = ", ".join(labels[:20]) + ", ..." * (len(labels) > 20)
    raise record.fault(f"unknown label {shown(label)} (the labels are: {known})", way_out)


def sorted_labels(found: Iterable[str]) -> list[str]:
    labels = sorted(set(found))
    if len(labels) < 2:
        raise UserError(
            f"the training files have only the label {labels[0]}, so there is nothing to learn. Check them."
        )
    return sorted(labels, key=float) if all(map(_NUMBER.fullmatch, labels)) else labels
