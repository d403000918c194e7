"""The host halves of classification and regression, on one text or a pair.

The output is read at the CLS token, or at the last token in models where only that one attends to all the others.
"""

import difflib
import functools
import logging
import math
import re
import unicodedata
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
import pydantic

from blankverse.configs.data import FilesConfig
from blankverse.configs.effects import TRAINING, only, unless
from blankverse.configs.settings import NonNegative
from blankverse.data_pipeline.batches import Field
from blankverse.data_pipeline.example_packing import ExamplePiece
from blankverse.data_pipeline.tokenizers.tokenizer import Ids
from blankverse.display import escape_control_characters
from blankverse.errors import UserError
from blankverse.finetuning.host import VOCABULARY_LOSS_KEYS, ExampleOutputs, Predictions, TaskHost, warn_truncated
from blankverse.finetuning.labels import (
    MANY_CLASSES,
    SENTINELS,
    ClassSettings,
    LabelSettings,
    ambiguous_label_error,
    get_label_cell,
    holds_classes,
    infer_classes,
    is_missing,
    is_numeric,
    normalize_cell,
    parse_class,
    skip_totals_row,
)
from blankverse.finetuning.metrics import score_classes, score_regression
from blankverse.finetuning.readers.columns import KNOWN_FIELDS, LABEL_FIELDS, select_label, select_texts
from blankverse.finetuning.readers.records import Columns, FieldSelection, LabeledRecord, find_name, format_value

logger = logging.getLogger(__name__)

_THOUSANDS = re.compile(r"\s*[-(]?[1-9]\d{0,2},\d{3}\)?\s*")
_ACCOUNTING_NEGATIVE = re.compile(r"^\s*\((\d*\.\d+)\)\s*$")
_NUMBERED_CHOICE = re.compile(r"\s*\(\d+\)\s*")
_DECODER = only("model.stack", "decoder")


class RegressSettings(LabelSettings):
    conditions = dict.fromkeys(VOCABULARY_LOSS_KEYS, (_DECODER, unless("objective.lm_weight", 0)))

    texts: Annotated[tuple[str, ...], pydantic.Field(min_length=1, max_length=2)] | None = None
    """The text's field, or the two fields of a pair. Unset: inferred, if there is only one candidate."""
    lm_weight: Annotated[NonNegative, _DECODER, TRAINING] = 0.5
    """For a decoder, the weight of an auxiliary causal LM loss on the same tokens, as in GPT-1."""

    @pydantic.field_validator("texts", mode="before")
    @classmethod
    def _wrap_single(cls, texts: Any) -> Any:
        return (texts,) if isinstance(texts, str) else texts


class ClassifySettings(ClassSettings, RegressSettings):
    pass


class LabeledTexts(NamedTuple):
    texts: list[str]
    label: Any


class _SequenceLabelHost(TaskHost[LabeledTexts]):
    """A task with one label for the whole input."""

    known_fields = KNOWN_FIELDS
    target_dtype: ClassVar[str]

    @classmethod
    def select_fields(cls, settings: RegressSettings, columns: Columns, *, needs_labels: bool) -> FieldSelection:
        fits = functools.partial(cls._holds_labels, columns, settings)
        usual = cls._label_fields(columns)
        label = select_label(columns, settings.label, settings.texts or (), fits, usual=usual, is_required=needs_labels)
        hint = "Set objective.texts to one field, or to a pair as in 'objective.texts=[a,b]'"
        return columns.select(settings.texts or select_texts(columns, label, hint), label)

    @classmethod
    def parse(
        cls, settings: RegressSettings, record: LabeledRecord, fields: FieldSelection, *, needs_labels: bool
    ) -> Iterator[LabeledTexts]:
        if skip_totals_row(record, fields, getattr(settings, "labels", None)):
            return
        value = get_label_cell(record, fields, is_required=needs_labels)
        if (label := cls._parse_label(settings, value, record, fields)) is None and fields.label is not None:
            record.note_missing_label(value, is_left_out=needs_labels)
            if needs_labels:
                return
        texts = [record.get_text(name, setting="objective.texts") for name in fields.texts]
        if needs_labels and not "".join(texts).strip():
            raise record.error("its text is empty")
        yield LabeledTexts(texts, label)

    @classmethod
    def _label_fields(cls, columns: Columns) -> Sequence[str]:
        return LABEL_FIELDS

    @classmethod
    @abstractmethod
    def _holds_labels(cls, columns: Columns, settings: Any, name: str) -> bool: ...

    @classmethod
    @abstractmethod
    def _parse_label(cls, settings: Any, value: Any, record: LabeledRecord, fields: FieldSelection) -> Any: ...

    def _encode_label(self, label: Any) -> float:
        return label

    @property
    def fields(self) -> Mapping[str, Field]:
        shape = (self.seq_len,)
        return self.input_fields | {"targets": Field(shape, self.target_dtype), "scored": Field(shape, "bool")}

    def make_pieces(self, examples: Sequence[LabeledTexts]) -> list[ExamplePiece]:
        """Return one piece per example. Its notes hold the position at which the output is read."""
        encoded = iter(self.tokenizer.encode_all([text for example in examples for text in example.texts]))
        pieces, truncated = [], 0
        for index, example in enumerate(examples):
            texts = [next(encoded) for _ in example.texts]
            max_tokens = self.max_text_tokens(len(texts))
            truncated += sum(map(len, texts)) > max_tokens
            arrays, _, summary = self.add_special_tokens(*_truncate(texts, max_tokens))
            scored = (arrays["positions"] == summary) & (example.label is not None)
            targets = scored * (0 if example.label is None else self._encode_label(example.label))
            pieces.append(ExamplePiece(arrays | {"targets": targets, "scored": scored}, index, summary))
        warn_truncated(truncated, len(examples), "examples")
        return pieces


class ClassifyHost(_SequenceLabelHost):
    settings_schema = ClassifySettings
    device_half = "blankverse.finetuning.device:ClassifyDevice"
    target_dtype = "int32"
    main_metric = "accuracy"

    @classmethod
    def read(cls, settings: Any, files: FilesConfig, section: str, *, needs_labels: bool = True) -> list[LabeledTexts]:
        examples = super().read(settings, files, section, needs_labels=needs_labels)
        counts = Counter(example.label for example in examples)
        if settings.labels and len(settings.labels) <= MANY_CLASSES and set(counts) != {None}:
            summary = ", ".join(f"{name} ({counts[name]:,})" for name in settings.labels)
            logger.info("Labels: %s", escape_control_characters(summary))
        return examples

    @classmethod
    def _holds_labels(cls, columns: Columns, settings: ClassifySettings, name: str) -> bool:
        has_lists = any(isinstance(value, list) for value in columns.values[name])
        return not has_lists and holds_classes(columns, settings, name)

    @classmethod
    def _parse_label(cls, settings: Any, value: Any, record: LabeledRecord, fields: FieldSelection) -> str | None:
        return parse_class(value, record, settings, fields.class_names)

    @classmethod
    def infer_settings(cls, settings: ClassifySettings, read: Callable[[], list[LabeledTexts]]) -> dict[str, Any]:
        if settings.labels is not None:
            return {}
        labels = [example.label for example in read()]
        inferred = infer_classes(labels, settings)
        if not inferred["numbered"]:
            _check_classes(inferred["labels"], Counter(labels))
        return inferred

    def _encode_label(self, label: str) -> int:
        return self.settings.labels.index(label)

    def predict(self, examples: Sequence[LabeledTexts], outputs: ExampleOutputs) -> Predictions:
        predictions = []
        for example, ((piece, arrays),) in zip(examples, outputs, strict=True):
            logits = arrays["scores"][piece.notes]
            probability = round(1 / float(np.exp(logits - logits.max()).sum()), 6)
            label = self.settings.labels[logits.argmax()]
            predictions.append({"prediction": label, "probability": probability, **example._asdict()})
        return predictions

    def _score_pairs(self, pairs: Sequence[tuple[str, str]]) -> dict[str, float]:
        classes = [list(map(self._encode_label, pair)) for pair in pairs]
        return score_classes(*np.transpose(classes), num_classes=len(self.settings.labels))

    def notes(self, row: Mapping[str, np.ndarray]) -> dict[str, str]:
        return {"labels": " | ".join(self.settings.labels[index] for index in row["targets"][row["scored"]])}


class RegressHost(_SequenceLabelHost):
    settings_schema = RegressSettings
    device_half = "blankverse.finetuning.device:RegressDevice"
    target_dtype = "float32"
    main_metric = "spearman"

    @classmethod
    def _label_fields(cls, columns: Columns) -> Sequence[str]:
        """Include `score` for STS-B, and in a file that also has `label`, where either could be meant."""
        return (*LABEL_FIELDS, "score") if find_name(["sentence1", *LABEL_FIELDS], columns.values) else LABEL_FIELDS

    @classmethod
    def _holds_labels(cls, columns: Columns, settings: RegressSettings, name: str) -> bool:
        values = [value for value in columns.values[name] if not is_missing(normalize_cell(value), settings)]
        return 2 * sum(_parse_number(value) is not None for value in values) > len(values)

    @classmethod
    def _parse_label(cls, settings: Any, value: Any, record: LabeledRecord, fields: FieldSelection) -> float | None:
        number = _parse_number(value)
        # A number such as -1 is a score, unless the settings or the file's classes say otherwise.
        is_score = number is not None and settings.missing is None and not fields.class_names
        if not is_score and is_missing(normalize_cell(value), settings):
            return None
        if _THOUSANDS.fullmatch(str(value)):
            raise record.error(f"the comma in {value} may mark thousands or decimals", "Write the number without it")
        if _NUMBERED_CHOICE.fullmatch(str(value)):
            raise record.error(f"{value} may be a negative number or a numbered choice", "Write it as -N or N")
        if number is None:
            raise record.error(f"the label {format_value(value)} is not a number", "For classes, use the task classify")
        return number

    @classmethod
    def infer_settings(cls, settings: RegressSettings, read: Callable[[], list[LabeledTexts]]) -> dict[str, Any]:
        """Infer nothing, but reject scores whose only negative value is a common marker for a missing score."""
        counts = Counter(example.label for example in read()) if settings.missing is None else Counter()
        negative = [normalize_cell(score) for score in counts if score < 0]
        if len(negative) == 1 and negative[0] in SENTINELS and set(counts) not in ({-1, 1}, {-1, 0, 1}):
            raise ambiguous_label_error(negative[0], counts[min(counts)])
        return {}

    def predict(self, examples: Sequence[LabeledTexts], outputs: ExampleOutputs) -> Predictions:
        return [
            {"prediction": float(arrays["scores"][piece.notes, 0]), **example._asdict()}
            for example, ((piece, arrays),) in zip(examples, outputs, strict=True)
        ]

    def _score_pairs(self, pairs: Sequence[tuple[float, float]]) -> dict[str, float]:
        are_hidden = all(label == -1 for label, _ in pairs)  # As in GLUE's test sets.
        return {} if are_hidden else score_regression(*np.transpose(pairs))

    def notes(self, row: Mapping[str, np.ndarray]) -> dict[str, str]:
        return {"labels": " | ".join(f"{value:g}" for value in row["targets"][row["scored"]])}


def _parse_number(value: Any) -> float | None:
    if isinstance(value, str):  # A spreadsheet may write a decimal comma, a typographic minus or full-width digits.
        value = unicodedata.normalize("NFKC", value).replace(",", ".").replace("\u2212", "-")
        value = _ACCOUNTING_NEGATIVE.sub(r"-\1", value)
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def _check_classes(labels: Sequence[str], counts: Counter[str]) -> None:
    """Reject labels that are really scores or free text, and a label that occurs once and looks like a typo."""
    if len(labels) > MANY_CLASSES:
        if len(labels) > counts.total() / 2 or any(is_numeric(label) and "." in label for label in labels):
            raise UserError(
                f"the training files have {len(labels):,} labels for {counts.total():,} examples, such as "
                f"{labels[1]!r}. For a score, use the task regress; or name the field with objective.label, or list "
                "objective.labels."
            )
        return
    common = [label for label in labels if counts[label] > 1]
    for rare in (label for label in labels if counts[label] == 1 and len(common) > 1):
        is_misspelled = not re.search(r"\d", rare) and difflib.get_close_matches(rare, common, cutoff=0.85)
        if is_misspelled or is_numeric(rare) not in map(is_numeric, common):
            raise UserError(
                f"only one training example has the label {rare!r}; the usual labels are {', '.join(common)}. "
                "Fix it; or list it in objective.missing to leave it out, or in objective.labels if it is a class."
            )


def _truncate(texts: list[Ids], max_tokens: int) -> list[Ids]:
    """Truncate to `max_tokens` in total, removing tokens from the end of the longer text first."""
    if len(texts) == 1:
        return [texts[0][:max_tokens]]
    first, second = texts
    first = first[: max(max_tokens - len(second), (max_tokens + (len(first) > len(second))) // 2)]
    return [first, second[: max_tokens - len(first)]]
