"""An encoder-decoder reads the source and writes the target. A decoder reads both, and is scored on the target."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from blankverse.configs.model import ModelConfig
from blankverse.configs.settings import Count
from blankverse.data_pipeline.batches import Field
from blankverse.data_pipeline.example_packing import ExamplePiece, PieceOutput, sequence_arrays, sequence_fields
from blankverse.data_pipeline.readers.errors import ParseError
from blankverse.data_pipeline.rows import NO_TOKEN
from blankverse.data_pipeline.tokenizers.tokenizer import Framing
from blankverse.errors import UserError
from blankverse.finetuning.host import TaskHost
from blankverse.finetuning.labels import (
    MANY_CLASSES,
    ClassSettings,
    NamedClass,
    found_classes,
    is_missing,
    is_total,
    label_of,
    label_value,
    note_missing,
    spelling,
)
from blankverse.finetuning.readers.columns import (
    KNOWN_FIELDS,
    LABEL_FIELDS,
    LIKELY_LABEL_FIELDS,
    Template,
    filled_in,
    select_label,
    select_texts,
    selection,
    template_fields,
)
from blankverse.finetuning.readers.records import Columns, Record, Selection, find_name, listed
from blankverse.finetuning.readers.squad import word_f1
from blankverse.objectives.host_half import View

_SOURCES = ("source", "input", "inputs", "prompt", "document", "article", "instruction")
_TARGETS = ("target", "output", "targets", "completion", "summary", "highlights", "answer", *LABEL_FIELDS)
_NO_TEXT = ("NA", "N/A", "#N/A", "<NA>", "NaN", "\\N")
"""The placeholders that are not also answers, as -1 and None are."""
_ROOM_FOR_TARGETS = 1.5
"""Times their mean share of a row, so that it is the sources that fill it."""


class Text2TextSettings(ClassSettings):
    template: Template | None = None
    """The source, with fields in braces: `sst2 sentence: {sentence}`. Unset: found, as for `classify`."""
    target_len: Count | None = None
    """The most tokens in a target, and in an encoder-decoder's row of them. Unset: half of `data.seq_len`."""


class Pair(NamedTuple):
    source: str
    target: str | None


class Text2TextHost(TaskHost[Pair]):
    """A piece notes its prompt. Its answer is generated from that, and is no output of the step."""

    settings_schema = Text2TextSettings
    device_half = "blankverse.finetuning.device:Text2TextDevice"
    known_fields = (*_SOURCES, *_TARGETS, *KNOWN_FIELDS)

    @classmethod
    def for_model(cls, model: ModelConfig) -> type[TaskHost[Any]]:
        if model.stack == "encoder" or not model.is_transformer:
            raise UserError("text2text needs a decoder or an encoder-decoder. Use classify, tag or qa.")
        if model.stack == "decoder" and cls is Text2TextHost:
            return Text2TextDecoderHost.for_model(model)
        return super().for_model(model)

    @classmethod
    def frame(cls) -> Framing:
        return (("bos",), ("<sep>",)) if cls.stack == "decoder" else super().frame()

    @classmethod
    def special_tokens(cls, settings: Text2TextSettings) -> Sequence[str]:
        return (*super().special_tokens(settings), "eos")

    @classmethod
    def check(cls, settings: Text2TextSettings, seq_len: int) -> None:
        if cls.stack == "decoder" and (settings.target_len or 0) > seq_len - 2:
            raise UserError("objective.target_len leaves no room for a source in a decoder's row. Raise data.seq_len.")

    @classmethod
    def select(cls, settings: Text2TextSettings, columns: Columns, *, is_labelled: bool) -> Selection:
        texts = template_fields(settings.template, "objective.template") if settings.template is not None else []
        # Any field could be a free-text target, so one with no usual name is never taken by elimination.
        is_named = settings.label or find_name([*_TARGETS, *LIKELY_LABEL_FIELDS], columns.values)
        if not is_named and is_labelled:
            raise ParseError(
                f"no field is named 'target' (it has: {listed(columns.values)})", hint="Set objective.label"
            )
        label, taken = None, texts or _SOURCES
        if is_named:
            label = select_label(columns, settings.label, taken, lambda _: True, usual=_TARGETS, is_needed=is_labelled)
        hint = "Set objective.template, with fields in braces"
        return selection(columns, texts or select_texts(columns, label, hint, _SOURCES), label)

    @classmethod
    def parse(
        cls, settings: Text2TextSettings, record: Record, fields: Selection, *, is_labelled: bool
    ) -> Iterator[Pair]:
        if is_total(record, fields, settings.labels):
            return
        value = label_value(record, fields, is_needed=is_labelled)
        if (target := _target(value, record, settings, fields)) is None and fields.label is not None:
            note_missing(value, record, is_left_out=is_labelled)
            if is_labelled:
                return
        if settings.template is not None:
            source = filled_in(settings.template, record, "objective.template")
        elif len(fields.texts) == 1:
            source = record.text(fields.texts)
        else:
            source = " ".join(f"{name}: {record.text([name])}" for name in fields.texts)
        if not source.strip():
            raise record.fault("its source is empty")
        yield Pair(source, target)

    @classmethod
    def found_in(cls, settings: Text2TextSettings, examples: Callable[[], list[Pair]]) -> dict[str, Any]:
        """Find the labels of targets that are classes and need respelling, or else the placeholders in free text."""
        if settings.labels is not None:
            return {}
        targets = [example.target for example in examples() if example.target]
        distinct = set(targets)
        if any(isinstance(target, NamedClass) for target in targets):
            return found_classes(targets, settings)
        if 1 < len(distinct) <= min(MANY_CLASSES, len(targets) / 2):
            found = found_classes(targets, settings)
            return {} if set(found["labels"]) == distinct else found
        placeholders = sorted(distinct.intersection(_NO_TEXT))
        return {"missing": placeholders} if placeholders and settings.missing is None else {}

    @classmethod
    def main_metric(cls, settings: Text2TextSettings) -> str:
        return "text2text_accuracy"

    @classmethod
    def reported_metric(cls, settings: Text2TextSettings) -> str:
        return "exact_match"

    @property
    def longest_answer(self) -> int:
        return self.settings.target_len or self.seq_len // 2

    @property
    def input_fields(self) -> dict[str, Field]:
        return sequence_fields(self.seq_len)

    @property
    def fields(self) -> Mapping[str, Field]:
        if self.stack == "decoder":
            return self.input_fields | {"targets": Field((self.seq_len,))}
        return (
            self.input_fields
            | sequence_fields(self.longest_answer, "decoder_")
            | {"targets": Field((self.longest_answer,))}
        )

    def pieces(self, examples: Sequence[Pair]) -> list[ExamplePiece]:
        sources = self.tokenizer.encode_all([example.source for example in examples])
        targets = self.tokenizer.encode_all([example.target or "" for example in examples])
        room = self.room(1) - (self.longest_answer - 1) * (self.stack == "decoder")
        self.warn_of_cuts(sum(len(ids) > room for ids in sources), len(sources), "sources")
        cut = sum(len(ids) >= self.longest_answer for ids in targets)
        self.warn_of_cuts(cut, len(targets), "targets", "objective.target_len")
        pieces = []
        for number, (source, text) in enumerate(zip(sources, targets, strict=True)):
            # A target that is cut has no EOS, so that the model does not learn to stop there.
            prompt, target = (
                self.framed(source[:room]).arrays,
                np.append(text, self.tokenizer["eos"])[: self.longest_answer],
            )
            if self.stack == "decoder":
                unscored = np.full(len(prompt["inputs"]) - 1, NO_TOKEN)
                arrays = sequence_arrays(np.append(prompt["inputs"], target[:-1])) | {
                    "targets": np.append(unscored, target)
                }
            else:
                arrays = prompt | sequence_arrays(np.append(self.filler, target[:-1]), "decoder_") | {"targets": target}
            pieces.append(ExamplePiece(arrays, number, prompt["inputs"]))
        return pieces

    def fitted(self, pieces: Sequence[ExamplePiece]) -> dict[str, int]:
        sources = [len(piece.notes) for piece in pieces]
        targets = [int(np.count_nonzero(piece.arrays["targets"] != NO_TOKEN)) for piece in pieces]
        longest = self.settings.target_len or min(self.longest_answer, -(-max(targets) // 8) * 8)
        if self.stack == "decoder":
            was_cut = max(sources) + self.longest_answer > self.seq_len
            length = self.seq_len if was_cut else self.row_for(max(sources) + longest)
            return {"data.seq_len": length, "objective.target_len": longest}
        length = self.row_for(max(sources))
        share = min(length, 8 * int(_ROOM_FOR_TARGETS * length * sum(targets) / sum(sources) / 8 + 1))
        return {"data.seq_len": length, "objective.target_len": max(longest, share)}

    def predictions(self, examples: Sequence[Pair], answers: Sequence[Sequence[PieceOutput]]) -> list[dict[str, Any]]:
        return [
            {"prediction": str(outputs["text"]).strip(), "source": example.source, "label": example.target}
            for example, ((_, outputs),) in zip(examples, answers, strict=True)
        ]

    def scores(self, examples: Sequence[Pair], predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        pairs = [(one["label"].split(), one["prediction"].split()) for one in predictions if one["label"] is not None]
        both = [(truth == words, word_f1(truth, words)) for truth, words in pairs]
        return dict(zip(("exact_match", "f1"), np.mean(both, axis=0).tolist(), strict=True)) if both else {}

    def views(self, row: Mapping[str, np.ndarray]) -> dict[str, View]:
        segments = row.get("decoder_segments", row["segments"])
        scored = (row["targets"] != NO_TOKEN) & (segments > 0)
        return super().views(row) | {"targets": View(row["targets"][scored], segments[scored])}


def _target(value: Any, record: Record, settings: Text2TextSettings, fields: Selection) -> str | None:
    if settings.labels or fields.class_names or not isinstance(value, str | float):
        return label_of(value, record, settings, fields.class_names)
    text = record.as_text(str(value), "the target").strip()
    if not text and settings.missing == ():
        return text
    return None if is_missing(spelling(value), settings, ()) else text


class Text2TextDecoderHost(Text2TextHost):
    device_half = "blankverse.finetuning.device:Text2TextDecoderDevice"
