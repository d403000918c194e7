"""Selecting the text and label fields of a labeled file. A field is chosen only if there is no other candidate."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any

import pydantic

from blankverse.data_pipeline.readers.errors import AmbiguousFormatError, ParseError
from blankverse.data_pipeline.readers.fields import is_metadata, normalize_name
from blankverse.data_pipeline.readers.table_layout import is_number
from blankverse.errors import UserError
from blankverse.finetuning.readers.records import Columns, LabeledRecord, find_name, format_names

# The names in GLUE's own files, in its `datasets` version, and in transformers' arguments.
PAIR_FIELDS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("#1 String", "#2 String"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("sentence_a", "sentence_b"),
    ("text", "text_pair"),
)
TEXT_FIELDS = ("sentence", "text", "content")
LABEL_FIELDS = ("label", "labels", "gold_label", "is_duplicate")
"""Names that always mean the label."""
LIKELY_LABEL_FIELDS = ("score", "quality", "target", "class", "category")
"""Names that often mean the label, but may be other fields."""
KNOWN_FIELDS = (*(name for pair in PAIR_FIELDS for name in pair), *TEXT_FIELDS, *LABEL_FIELDS, *LIKELY_LABEL_FIELDS)

_TEXT_NAME = re.compile(
    r"(?!label)(\w+_)?(text|sentence|content|question|query|title|premise|hypothesis|context|passage|claim|aspect|review"
    r"|body|prompt|instruction)[_ .]?(\d|a|b|pair)?"
)
_UNSPACED_WORD = re.compile("[\u0e00-\u0eff\u3040-\u9fff]{2}")  # Thai, Lao, Japanese and Chinese.
_LETTER = re.compile(r"[^\W\d_]")
_MIN_PROSE_WORDS = 3
_FIELD = re.compile(r"\{([^{}]+)\}")


def _restore_braces(template: Any) -> Any:
    """Restore a template that is a single field, which YAML parses as a mapping."""
    if isinstance(template, dict) and list(template.values()) == [None]:
        return f"{{{next(iter(template))}}}"
    return template


Template = Annotated[str, pydantic.BeforeValidator(_restore_braces)]


def find_template_fields(template: str, setting: str) -> list[str]:
    if not (fields := _FIELD.findall(template)):
        raise UserError(f"{setting} names no field, so every example would be the same. Put a field in braces.")
    return fields


def fill_template(template: str, record: LabeledRecord, setting: str) -> str:
    def substitute(field: re.Match[str]) -> str:
        value = record.get(field[1], setting=setting)
        return record.check_text(str(value) if isinstance(value, int | float) else value, repr(field[1]))

    return _FIELD.sub(substitute, template)


def select_label(
    columns: Columns,
    given: str | None,
    texts: Collection[str],
    fits: Callable[[str], bool],
    *,
    usual: Collection[str] = LABEL_FIELDS,
    is_required: bool,
    hint: str = "Set objective.label",
) -> str | None:
    """Return the given field, the only one with a `usual` name, or the only one whose values `fits` accepts."""
    names = [name for name in columns.values if normalize_name(name) not in map(normalize_name, texts)]
    if given is not None:
        found = find_name([given], columns.values)
        if found is None and is_required:
            raise ParseError(f"no field {given!r} (it has: {format_names(columns.values)})", hint=hint)
        return found
    candidates = [name for name in names if re.sub(r"\.\d+$", "", normalize_name(name)) in map(normalize_name, usual)]
    if len(candidates) > 1:
        candidates = list(filter(fits, candidates)) or candidates
    elif not candidates:
        likely = [name for name in names if normalize_name(name) in LIKELY_LABEL_FIELDS]
        others = [name for name in names if name in likely or not (is_metadata(name) or _is_text(name, columns))]
        # If none fits, the parser's message about a value is more helpful than one about a missing field.
        candidates = list(filter(fits, others)) or likely or (others if is_required and len(others) == 1 else [])
    if len(candidates) > 1:
        options = " or ".join(f"{name} ({_format_common_values(columns.values[name])})" for name in candidates[:8])
        raise AmbiguousFormatError(f"cannot tell which column is the label: {options}", hint=hint)
    if not candidates and is_required:
        raise ParseError(
            f"no field is named 'label' or holds labels (it has: {format_names(columns.values)})", hint=hint
        )
    return next(iter(candidates), None)


def select_texts(columns: Columns, label: str | None, hint: str, usual: Collection[str] = ()) -> Sequence[str]:
    """Return the pair of fields with usual names, or else the only field that holds text."""
    names = [name for name in columns.values if name != label and not is_metadata(name)]
    strings = [name for name in names if _has_words(columns.values[name])]
    named = [name for name in strings if normalize_name(name) in usual or _TEXT_NAME.fullmatch(normalize_name(name))]
    for pair in PAIR_FIELDS:
        if all(find_name([name], names) for name in pair) and all(find_name([name], pair) for name in named):
            return pair
    found = [name for name in strings if name in named or _is_prose(columns.values[name])]
    if len(found) > 1 and label is not None:
        found = [name for name in found if name in named or not _mirrors_label(name, label, columns)] or found
    found = found or [name for name in names if normalize_name(name) in (*TEXT_FIELDS, *usual)] or strings
    if len(found) > 1:
        options = " or ".join(map(repr, found[:8]))
        raise AmbiguousFormatError(f"cannot tell whether to read {options}, or several", hint=hint)
    if not found:
        raise ParseError(f"no field holds text (it has: {format_names(columns.values)})", hint=hint)
    _check_header(found[0], label, columns, usual, hint)
    # One text of a pair would train without error, on half the task. Return both, and the parser reports the other.
    pairs = (pair for pair in PAIR_FIELDS if not {"sentence", "text"} & set(pair))
    return next((pair for pair in pairs if find_name(pair, found) and not find_name(pair, [label or ""])), found)


def flatten_column(values: Sequence[Any]) -> list[Any]:
    """Return a column's values, or the entries of its lists."""
    return [entry for value in values for entry in (value if isinstance(value, list) else [value])]


def _check_header(text: str, label: str | None, columns: Columns, usual: Collection[str], hint: str) -> None:
    """Reject a table whose first row may be an example, which would be lost as the header."""
    if normalize_name(text) in usual or _TEXT_NAME.fullmatch(normalize_name(text)) or text.isdecimal():
        return
    if label is None:
        is_header = any(name and is_metadata(name) for name in columns.values)
    else:
        labels = {normalize_name(str(value)) for value in columns.values[label]}
        is_value = is_number(label) or normalize_name(label) in labels
        is_header = normalize_name(label) in KNOWN_FIELDS or not (is_value or len(text.split()) > _MIN_PROSE_WORDS)
    if not is_header:
        cause = f"its first row ({format_names(columns.values)}) may be an example, not a header"
        raise AmbiguousFormatError(cause, hint=f"Add a header, such as text and label. If it is one: {hint.lower()}")


def _is_text(name: str, columns: Columns) -> bool:
    values = columns.values[name]
    return _has_words(values) and (_TEXT_NAME.fullmatch(normalize_name(name)) is not None or _is_prose(values))


def _has_words(values: Sequence[Any]) -> bool:
    return any(isinstance(value, str) and not is_number(value) for value in values)


def _is_prose(values: Sequence[Any]) -> bool:
    """Return whether a column averages several words per row, or has a different phrase in most rows."""
    texts = [value for value in values if isinstance(value, str) and _LETTER.search(value)]
    words = [len(text.split()) + (0 if text.isascii() else len(_UNSPACED_WORD.findall(text))) for text in texts]
    phrases = {text for text, count in zip(texts, words, strict=True) if count > 1}
    return sum(words) >= _MIN_PROSE_WORDS * len(values) or len(phrases) > len(values) / 2


def _mirrors_label(name: str, label: str, columns: Columns) -> bool:
    """Return whether a column has one value for each class, as `label_text` does."""
    values, labels = (list(map(str, columns.values[key])) for key in (name, label))
    return len(set(zip(values, labels, strict=True))) == len(set(values)) == len(set(labels)) <= len(labels) / 2


def _format_common_values(values: Sequence[Any]) -> str:
    common = [value[:20] for value, _ in Counter(map(str, flatten_column(values))).most_common(4)]
    return ", ".join(common if len(common) < 4 else [*common[:3], "..."])
