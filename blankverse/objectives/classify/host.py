"""The answer is read at CLS, or at the last token where only that one sees all the others."""

import contextlib
import logging
import math
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
import pydantic

from blankverse.configs.settings import NonNegative, Settings
from blankverse.data_pipeline.batches import Field
from blankverse.data_pipeline.pieces import Answer, Piece
from blankverse.data_pipeline.readers.labelled import Record, shown
from blankverse.data_pipeline.tokenizers.tokenizer import Ids
from blankverse.errors import UserError
from blankverse.objectives.classify.scores import class_scores, number_scores
from blankverse.objectives.labels import (
    KNOWN_FIELDS,
    LABEL_FIELDS,
    Labels,
    is_hidden,
    label_of,
    sorted_labels,
    text_fields,
)
from blankverse.objectives.task_host import TaskHost

logger = logging.getLogger(__name__)

_MANY_CLASSES = 20
_THOUSANDS = re.compile(r"\s*-?[1-9]\d{0,2},\d{3}\s*")


class RegressSettings(Settings):
    texts: Annotated[tuple[str, ...], pydantic.Field(min_length=1, max_length=2)] | None = None
    """The field of the text, or the two of a pair. Unset: found, if they have GLUE's names or other usual ones."""
    label: str | None = None
    """The field of the answer. Unset: found in the same way."""
    lm_weight: NonNegative = 0.5
    """For a decoder: the weight of the causal loss on the same tokens, as in GPT-1."""

    @pydantic.field_validator("texts", mode="before")
    @classmethod
    def _one_or_two(cls, texts: Any) -> Any:
        return (texts,) if isinstance(texts, str) else texts


class ClassifySettings(RegressSettings):
    labels: Labels | None = None
    """The classes, in order. Unset: those in the training files, sorted."""
    numbered: bool = True
    """Files may give a label by its place in `labels`. It is turned off when those are found, in an order of ours."""


class Labelled(NamedTuple):
    texts: list[str]
    label: Any


class _SummaryHost(TaskHost[Labelled]):
    known_fields = KNOWN_FIELDS
    target_type: ClassVar[str]

    @classmethod
    def parse(cls, settings: RegressSettings, record: Record, *, is_labelled: bool) -> Iterator[Labelled]:
        texts = [
            record.text([name], "objective.texts") for name in settings.texts or text_fields(record, "objective.texts")
        ]
        if is_labelled and not "".join(texts).strip():
            raise record.fault("its text is empty")
        names = [settings.label] if settings.label else LABEL_FIELDS
        if not is_labelled and record.find(names) is None:
            yield Labelled(texts, None)
        else:
            yield Labelled(texts, cls.answer(settings, record.value(names, "objective.label"), record, is_labelled))

    @classmethod
    @abstractmethod
    def answer(cls, settings: Any, value: Any, record: Record, is_needed: bool) -> Any: ...

    @abstractmethod
    def target(self, label: Any) -> float: ...

    @property
    def fields(self) -> Mapping[str, Field]:
        row = (self.seq_len,)
        return self.input_fields | {"targets": Field(row, self.target_type), "scored": Field(row, "bool")}

    def pieces(self, examples: Sequence[Labelled]) -> list[Piece]:
        encoded = iter(self.tokenizer.encode_all([text for example in examples for text in example.texts]))
        pieces, cut = [], 0
        for number, example in enumerate(examples):
            texts, room = [next(encoded) for _ in example.texts], self.room(len(example.texts))
            cut += sum(map(len, texts)) > room
            arrays, _, summary = self.framed(*_shortened(texts, room))
            scored = (arrays["positions"] == summary) & (example.label is not None)
            targets = scored * (0 if example.label is None else self.target(example.label))
            pieces.append(Piece(arrays | {"targets": targets, "scored": scored}, number, summary))
        self.warn_of_cuts(cut, len(examples), "examples")
        return pieces


class ClassifyHost(_SummaryHost):
    settings_schema = ClassifySettings
    device_half = "blankverse.objectives.classify.device:ClassifyDevice"
    target_type = "int32"

    @classmethod
    def answer(cls, settings: ClassifySettings, value: Any, record: Record, is_needed: bool) -> str | None:
        if not is_needed and is_hidden(value, settings.labels):
            return None
        return label_of(value, record, settings.labels, numbered=settings.numbered)

    @classmethod
    def found_in(cls, settings: ClassifySettings, examples: Callable[[], list[Labelled]]) -> dict[str, Any]:
        if settings.labels is not None:
            return {}
        labels = sorted_labels(found := [example.label for example in examples()])
        if len(labels) > _MANY_CLASSES and (
            len(labels) > len(found) / 2 or any(re.fullmatch(r"[-\d]+\.\d+", label) for label in labels)
        ):
            raise UserError(
                f"the training files have {len(labels):,} labels for {len(found):,} examples, such as {labels[1]!r}. "
                "For a score, use the task regress; or name the field with objective.label, or list objective.labels."
            )
        if lone := [label for label, count in Counter(found).items() if count == 1]:
            logger.warning(
                f"{len(lone)} label(s) have one example each, such as {lone[0]!r}. Check that they are meant"
            )
        return {"labels": labels, "numbered": False}

    @classmethod
    def main_figure(cls, settings: ClassifySettings) -> str:
        return "accuracy"

    def target(self, label: str) -> int:
        return self.settings.labels.index(label)

    def predictions(self, examples: Sequence[Labelled], answers: Sequence[Sequence[Answer]]) -> list[dict[str, Any]]:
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
    device_half = "blankverse.objectives.classify.device:RegressDevice"
    target_type = "float32"

    @classmethod
    def answer(cls, settings: RegressSettings, value: Any, record: Record, is_needed: bool) -> float | None:
        if _THOUSANDS.fullmatch(str(value)):
            raise record.fault(f"the comma in {value} may mark thousands or decimals", "Write the number without it")
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            # A spreadsheet may write a decimal comma.
            if math.isfinite(number := float(value.replace(",", ".") if isinstance(value, str) else value)):
                return number
        if is_needed or value not in (None, ""):
            raise record.fault(f"the label {shown(value)} is not a number", "For classes, use the task classify")
        return None

    @classmethod
    def main_figure(cls, settings: RegressSettings) -> str:
        return "spearman"

    def target(self, label: float) -> float:
        return label

    def predictions(self, examples: Sequence[Labelled], answers: Sequence[Sequence[Answer]]) -> list[dict[str, Any]]:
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


def _shortened(texts: list[Ids], room: int) -> list[Ids]:
    """The longer text of a pair loses its end first."""
    if len(texts) == 1:
        return [texts[0][:room]]
    first = texts[0][: max(room - len(texts[1]), (room + (len(texts[0]) > len(texts[1]))) // 2)]
    return [first, texts[1][: room - len(first)]]
