"""The answer is read at CLS, or at the last token where only that one sees all the others."""

import contextlib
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
from blankverse.data_pipeline.example_packing import ExamplePiece, PieceOutput
from blankverse.data_pipeline.tokenizers.tokenizer import Ids
from blankverse.display import escape_control_characters
from blankverse.errors import UserError
from blankverse.finetuning.host import VOCABULARY_LOSS_KEYS, TaskHost
from blankverse.finetuning.labels import (
    MANY_CLASSES,
    SENTINELS,
    ClassSettings,
    LabelSettings,
    found_classes,
    holds_classes,
    is_missing,
    is_numeric,
    is_total,
    label_of,
    label_value,
    note_missing,
    spelling,
    unclear_placeholder,
)
from blankverse.finetuning.metrics import class_scores, number_scores
from blankverse.finetuning.readers.columns import KNOWN_FIELDS, LABEL_FIELDS, select_label, select_texts, selection
from blankverse.finetuning.readers.records import Columns, Record, Selection, find_name, shown

logger = logging.getLogger(__name__)

_THOUSANDS = re.compile(r"\s*-?[1-9]\d{0,2},\d{3}\s*")
_DECODER = only("model.stack", "decoder")


class RegressSettings(LabelSettings):
    conditions = dict.fromkeys(VOCABULARY_LOSS_KEYS, (_DECODER, unless("objective.lm_weight", 0)))

    texts: Annotated[tuple[str, ...], pydantic.Field(min_length=1, max_length=2)] | None = None
    """The field of the text, or the two of a pair. Unset: found, if only one reading is possible."""
    lm_weight: Annotated[NonNegative, _DECODER, TRAINING] = 0.5
    """For a decoder: the weight of the causal loss on the same tokens, as in GPT-1."""

    @pydantic.field_validator("texts", mode="before")
    @classmethod
    def _one_or_two(cls, texts: Any) -> Any:
        return (texts,) if isinstance(texts, str) else texts


class ClassifySettings(ClassSettings, RegressSettings):
    pass


class Labelled(NamedTuple):
    texts: list[str]
    label: Any


class _SummaryHost(TaskHost[Labelled]):
    known_fields = KNOWN_FIELDS
    target_type: ClassVar[str]

    @classmethod
    def select(cls, settings: RegressSettings, columns: Columns, *, is_labelled: bool) -> Selection:
        fits, usual = functools.partial(cls.holds_labels, columns, settings), cls.label_fields(columns)
        label = select_label(columns, settings.label, settings.texts or (), fits, usual=usual, is_needed=is_labelled)
        hint = "Set objective.texts to one field, or to a pair as in 'objective.texts=[a,b]'"
        return selection(columns, settings.texts or select_texts(columns, label, hint), label)

    @classmethod
    def parse(
        cls, settings: RegressSettings, record: Record, fields: Selection, *, is_labelled: bool
    ) -> Iterator[Labelled]:
        if is_total(record, fields, getattr(settings, "labels", None)):
            return
        value = label_value(record, fields, is_needed=is_labelled)
        if (label := cls.answer(settings, value, record, fields)) is None and fields.label is not None:
            note_missing(value, record, is_left_out=is_labelled)
            if is_labelled:
                return
        texts = [record.text([name], "objective.texts") for name in fields.texts]
        if is_labelled and not "".join(texts).strip():
            raise record.fault("its text is empty")
        yield Labelled(texts, label)

    @classmethod
    def label_fields(cls, columns: Columns) -> Sequence[str]:
        return LABEL_FIELDS

    @classmethod
    @abstractmethod
    def holds_labels(cls, columns: Columns, settings: Any, name: str) -> bool: ...

    @classmethod
    @abstractmethod
    def answer(cls, settings: Any, value: Any, record: Record, fields: Selection) -> Any: ...

    @abstractmethod
    def target(self, label: Any) -> float: ...

    @property
    def fields(self) -> Mapping[str, Field]:
        row = (self.seq_len,)
        return self.input_fields | {"targets": Field(row, self.target_type), "scored": Field(row, "bool")}

    def pieces(self, examples: Sequence[Labelled]) -> list[ExamplePiece]:
        encoded = iter(self.tokenizer.encode_all([text for example in examples for text in example.texts]))
        pieces, cut = [], 0
        for number, example in enumerate(examples):
            texts, room = [next(encoded) for _ in example.texts], self.room(len(example.texts))
            cut += sum(map(len, texts)) > room
            arrays, _, summary = self.framed(*_shortened(texts, room))
            scored = (arrays["positions"] == summary) & (example.label is not None)
            targets = scored * (0 if example.label is None else self.target(example.label))
            pieces.append(ExamplePiece(arrays | {"targets": targets, "scored": scored}, number, summary))
        self.warn_of_cuts(cut, len(examples), "examples")
        return pieces


class ClassifyHost(_SummaryHost):
    settings_schema = ClassifySettings
    device_half = "blankverse.finetuning.device:ClassifyDevice"
    target_type = "int32"

    @classmethod
    def read(cls, settings: Any, files: FilesConfig, section: str, *, is_labelled: bool = True) -> list[Labelled]:
        examples = super().read(settings, files, section, is_labelled=is_labelled)
        counts = Counter(example.label for example in examples)
        if settings.labels and len(settings.labels) <= MANY_CLASSES and set(counts) != {None}:
            logger.info(
                escape_control_characters(
                    f"Labels: {', '.join(f'{name} ({counts[name]:,})' for name in settings.labels)}"
                )
            )
        return examples

    @classmethod
    def holds_labels(cls, columns: Columns, settings: ClassifySettings, name: str) -> bool:
        return not any(isinstance(value, list) for value in columns.values[name]) and holds_classes(
            columns, settings, name
        )

    @classmethod
    def answer(cls, settings: ClassifySettings, value: Any, record: Record, fields: Selection) -> str | None:
        return label_of(value, record, settings, fields.class_names)

    @classmethod
    def found_in(cls, settings: ClassifySettings, examples: Callable[[], list[Labelled]]) -> dict[str, Any]:
        if settings.labels is not None:
            return {}
        found = found_classes(given := [example.label for example in examples()], settings)
        if not found["numbered"]:
            _check_classes(found["labels"], Counter(given))
        return found

    @classmethod
    def main_metric(cls, settings: ClassifySettings) -> str:
        return "accuracy"

    def target(self, label: str) -> int:
        return self.settings.labels.index(label)

    def predictions(
        self, examples: Sequence[Labelled], answers: Sequence[Sequence[PieceOutput]]
    ) -> list[dict[str, Any]]:
        predictions = []
        for example, ((piece, outputs),) in zip(examples, answers, strict=True):
            scores = outputs["scores"][piece.notes]
            chance = round(1 / float(np.exp(scores - scores.max()).sum()), 6)
            own = {"prediction": self.settings.labels[scores.argmax()], "probability": chance}
            predictions.append(own | example._asdict())
        return predictions

    def scores(self, examples: Sequence[Labelled], predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        pairs = [[self.target(one[key]) for key in ("label", "prediction")] for one in predictions if one["label"]]
        return class_scores(*np.transpose(pairs), classes=len(self.settings.labels)) if pairs else {}

    def notes(self, row: Mapping[str, np.ndarray]) -> dict[str, str]:
        return {"labels": " | ".join(self.settings.labels[index] for index in row["targets"][row["scored"]])}


class RegressHost(_SummaryHost):
    settings_schema = RegressSettings
    device_half = "blankverse.finetuning.device:RegressDevice"
    target_type = "float32"

    @classmethod
    def label_fields(cls, columns: Columns) -> Sequence[str]:
        """Count `score` among them in STS-B, and beside `label`, where either may be meant."""
        return (*LABEL_FIELDS, "score") if find_name(["sentence1", *LABEL_FIELDS], columns.values) else LABEL_FIELDS

    @classmethod
    def holds_labels(cls, columns: Columns, settings: RegressSettings, name: str) -> bool:
        values = [value for value in columns.values[name] if not is_missing(spelling(value), settings)]
        return 2 * sum(_number(value) is not None for value in values) > len(values)

    @classmethod
    def answer(cls, settings: RegressSettings, value: Any, record: Record, fields: Selection) -> float | None:
        number = _number(value)
        # A number such as -1 is a score, unless the settings or the file's classes say otherwise.
        is_score = number is not None and settings.missing is None and not fields.class_names
        if not is_score and is_missing(spelling(value), settings):
            return None
        if _THOUSANDS.fullmatch(str(value)):
            raise record.fault(f"the comma in {value} may mark thousands or decimals", "Write the number without it")
        if number is None:
            raise record.fault(f"the label {shown(value)} is not a number", "For classes, use the task classify")
        return number

    @classmethod
    def found_in(cls, settings: RegressSettings, examples: Callable[[], list[Labelled]]) -> dict[str, Any]:
        """Find nothing, but refuse scores whose only negative value is one that often means no score."""
        counts = Counter(example.label for example in examples()) if settings.missing is None else Counter()
        negative = [spelling(score) for score in counts if score < 0]
        if len(negative) == 1 and negative[0] in SENTINELS and set(counts) not in ({-1, 1}, {-1, 0, 1}):
            raise unclear_placeholder(negative[0], counts[min(counts)])
        return {}

    @classmethod
    def main_metric(cls, settings: RegressSettings) -> str:
        return "spearman"

    def target(self, label: float) -> float:
        return label

    def predictions(
        self, examples: Sequence[Labelled], answers: Sequence[Sequence[PieceOutput]]
    ) -> list[dict[str, Any]]:
        return [
            {"prediction": float(outputs["scores"][piece.notes, 0]), **example._asdict()}
            for example, ((piece, outputs),) in zip(examples, answers, strict=True)
        ]

    def scores(self, examples: Sequence[Labelled], predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        pairs = [(one["label"], one["prediction"]) for one in predictions if one["label"] is not None]
        return (
            number_scores(*np.transpose(pairs)) if any(label != -1 for label, _ in pairs) else {}
        )  # Or they are hidden.

    def notes(self, row: Mapping[str, np.ndarray]) -> dict[str, str]:
        return {"labels": " | ".join(f"{value:g}" for value in row["targets"][row["scored"]])}


def _number(value: Any) -> float | None:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if isinstance(value, str):  # A spreadsheet may write a decimal comma, a typographic minus or wide characters.
            value = unicodedata.normalize("NFKC", value).replace(",", ".").replace("\u2212", "-")
        number = float(value)
        return number if math.isfinite(number) else None
    return None


def _check_classes(labels: Sequence[str], counts: Counter[str]) -> None:
    """Refuse labels that are scores or texts, and a label of one example that looks like a slip."""
    if len(labels) > MANY_CLASSES:
        if len(labels) > counts.total() / 2 or any(is_numeric(label) and "." in label for label in labels):
            raise UserError(
                f"the training files have {len(labels):,} labels for {counts.total():,} examples, such as "
                f"{labels[1]!r}. For a score, use the task regress; or name the field with objective.label, or list "
                "objective.labels."
            )
        return
    common = [label for label in labels if counts[label] > 1]
    for lone in (label for label in labels if counts[label] == 1 and len(common) > 1):
        is_misspelt = not re.search(r"\d", lone) and difflib.get_close_matches(lone, common, cutoff=0.85)
        if is_misspelt or is_numeric(lone) not in map(is_numeric, common):
            raise UserError(
                f"one training example has the label {lone!r}, beside {', '.join(common)}. "
                "Mend it; or list it in objective.missing to leave it out, or in objective.labels if it is a class."
            )


def _shortened(texts: list[Ids], room: int) -> list[Ids]:
    """The longer text of a pair loses its end first."""
    if len(texts) == 1:
        return [texts[0][:room]]
    first = texts[0][: max(room - len(texts[1]), (room + (len(texts[0]) > len(texts[1]))) // 2)]
    return [first, texts[1][: room - len(first)]]
