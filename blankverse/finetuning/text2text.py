"""The host half of text-to-text fine-tuning.

An encoder-decoder reads the source and predicts the target. A decoder reads both, and is scored on the target alone.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from blankverse.configs.model import ModelConfig
from blankverse.configs.settings import Count
from blankverse.data_pipeline.batches import Field
from blankverse.data_pipeline.example_packing import ExamplePiece, sequence_arrays, sequence_fields
from blankverse.data_pipeline.readers.errors import ParseError
from blankverse.data_pipeline.rows import NO_TOKEN
from blankverse.data_pipeline.tokenizers.tokenizer import Framing
from blankverse.errors import UserError
from blankverse.finetuning.host import ExampleOutputs, Predictions, TaskHost, warn_truncated
from blankverse.finetuning.labels import (
    MANY_CLASSES,
    ClassSettings,
    NamedClass,
    get_label_cell,
    infer_classes,
    is_missing,
    normalize_cell,
    parse_class,
    skip_totals_row,
)
from blankverse.finetuning.metrics import compute_word_f1
from blankverse.finetuning.readers.columns import (
    KNOWN_FIELDS,
    LABEL_FIELDS,
    LIKELY_LABEL_FIELDS,
    Template,
    fill_template,
    find_template_fields,
    select_label,
    select_texts,
)
from blankverse.finetuning.readers.records import Columns, FieldSelection, LabeledRecord, find_name, format_names
from blankverse.objectives.host_half import View

_SOURCE_FIELDS = ("source", "input", "inputs", "prompt", "document", "article", "instruction")
_TARGET_FIELDS = ("target", "output", "targets", "completion", "summary", "highlights", "answer", *LABEL_FIELDS)
_MISSING_TEXTS = ("NA", "N/A", "#N/A", "<NA>", "NaN", "\\N")
"""The placeholders that, unlike -1 and None, are never valid targets."""
_TARGET_HEADROOM = 1.5
"""A decoder row holds this many times the targets of an average encoder row, so that the sources limit the packing."""


class Text2TextSettings(ClassSettings):
    template: Template | None = None
    """The source text, with fields in braces: `sst2 sentence: {sentence}`. Unset: inferred, as for `classify`."""
    target_len: Count | None = None
    """The maximum tokens in a target, and an encoder-decoder's decoder row length. Unset: half of `data.seq_len`."""


class Text2TextExample(NamedTuple):
    source: str
    target: str | None


class Text2TextHost(TaskHost[Text2TextExample]):
    """Unlike the other tasks, it predicts by generating from the prompt in a piece's notes, not from step outputs."""

    settings_schema = Text2TextSettings
    device_half = "blankverse.finetuning.device:Text2TextDevice"
    known_fields = (*_SOURCE_FIELDS, *_TARGET_FIELDS, *KNOWN_FIELDS)
    main_metric = "text2text_accuracy"
    reported_metric = "exact_match"

    @classmethod
    def for_model(cls, model: ModelConfig) -> type[TaskHost[Any]]:
        if model.stack == "encoder" or not model.is_transformer:
            raise UserError("text2text needs a decoder or an encoder-decoder. Use classify, tag or qa.")
        if model.stack == "decoder" and cls is Text2TextHost:
            return Text2TextDecoderHost.for_model(model)
        return super().for_model(model)

    @classmethod
    def default_framing(cls) -> Framing:
        return (("bos",), ("<sep>",)) if cls.stack == "decoder" else super().default_framing()

    @classmethod
    def special_tokens(cls, settings: Text2TextSettings) -> Sequence[str]:
        return (*super().special_tokens(settings), "eos")

    @classmethod
    def check(cls, settings: Text2TextSettings, seq_len: int) -> None:
        if cls.stack == "decoder" and (settings.target_len or 0) > seq_len - 2:
            raise UserError("objective.target_len leaves no room for a source in a decoder's row. Raise data.seq_len.")

    @classmethod
    def select_fields(cls, settings: Text2TextSettings, columns: Columns, *, needs_labels: bool) -> FieldSelection:
        texts = find_template_fields(settings.template, "objective.template") if settings.template is not None else []
        label = None
        # Any field could be a free-text target, so one without a usual name is never chosen by elimination.
        if settings.label or find_name([*_TARGET_FIELDS, *LIKELY_LABEL_FIELDS], columns.values):
            sources = texts or _SOURCE_FIELDS
            label = select_label(
                columns, settings.label, sources, lambda _: True, usual=_TARGET_FIELDS, is_required=needs_labels
            )
        elif needs_labels:
            cause = f"no field is named 'target' (it has: {format_names(columns.values)})"
            raise ParseError(cause, hint="Set objective.label")
        hint = "Set objective.template, with fields in braces"
        return columns.select(texts or select_texts(columns, label, hint, _SOURCE_FIELDS), label)

    @classmethod
    def parse(
        cls, settings: Text2TextSettings, record: LabeledRecord, fields: FieldSelection, *, needs_labels: bool
    ) -> Iterator[Text2TextExample]:
        if skip_totals_row(record, fields, settings.labels):
            return
        value = get_label_cell(record, fields, is_required=needs_labels)
        if (target := _parse_target(value, record, settings, fields)) is None and fields.label is not None:
            record.note_missing_label(value, is_left_out=needs_labels)
            if needs_labels:
                return
        if settings.template is not None:
            source = fill_template(settings.template, record, "objective.template")
        elif len(fields.texts) == 1:
            source = record.get_text(*fields.texts)
        else:
            source = " ".join(f"{name}: {record.get_text(name)}" for name in fields.texts)
        if not source.strip():
            raise record.error("its source is empty")
        yield Text2TextExample(source, target)

    @classmethod
    def infer_settings(cls, settings: Text2TextSettings, read: Callable[[], list[Text2TextExample]]) -> dict[str, Any]:
        """Infer `labels` if the targets are classes that need normalizing, or else `missing` for free text."""
        if settings.labels is not None:
            return {}
        targets = [example.target for example in read() if example.target]
        distinct = set(targets)
        if any(isinstance(target, NamedClass) for target in targets):
            return infer_classes(targets, settings)
        if 1 < len(distinct) <= min(MANY_CLASSES, len(targets) / 2):
            inferred = infer_classes(targets, settings)
            return {} if set(inferred["labels"]) == distinct else inferred
        placeholders = sorted(distinct.intersection(_MISSING_TEXTS))
        return {"missing": placeholders} if placeholders and settings.missing is None else {}

    @property
    def target_len(self) -> int:
        return self.settings.target_len or self.seq_len // 2

    @property
    def input_fields(self) -> dict[str, Field]:
        return sequence_fields(self.seq_len)

    @property
    def fields(self) -> Mapping[str, Field]:
        if self.stack == "decoder":
            return self.input_fields | {"targets": Field((self.seq_len,))}
        return self.input_fields | sequence_fields(self.target_len, "decoder_") | {"targets": Field((self.target_len,))}

    def make_pieces(self, examples: Sequence[Text2TextExample]) -> list[ExamplePiece]:
        sources = self.tokenizer.encode_all([example.source for example in examples])
        targets = self.tokenizer.encode_all([example.target or "" for example in examples])
        max_tokens = self.max_text_tokens(1)
        if self.stack == "decoder":
            max_tokens -= self.target_len - 1
        warn_truncated(sum(len(ids) > max_tokens for ids in sources), len(sources), "sources")
        truncated = sum(len(ids) >= self.target_len for ids in targets)
        warn_truncated(truncated, len(targets), "targets", "objective.target_len")
        pieces = []
        for index, (source, text) in enumerate(zip(sources, targets, strict=True)):
            prompt = self.add_special_tokens(source[:max_tokens]).arrays
            # A truncated target has no EOS, so that the model does not learn to stop there.
            target = np.append(text, self.tokenizer["eos"])[: self.target_len]
            if self.stack == "decoder":
                arrays = sequence_arrays(np.append(prompt["inputs"], target[:-1]))
                arrays["targets"] = np.append(np.full(len(prompt["inputs"]) - 1, NO_TOKEN), target)
            else:
                arrays = (
                    prompt
                    | sequence_arrays(np.append(self.decoder_start, target[:-1]), "decoder_")
                    | {"targets": target}
                )
            pieces.append(ExamplePiece(arrays, index, prompt["inputs"]))
        return pieces

    def fit_lengths(self, pieces: Sequence[ExamplePiece]) -> dict[str, int]:
        sources = [len(piece.notes) for piece in pieces]
        targets = [int(np.count_nonzero(piece.arrays["targets"] != NO_TOKEN)) for piece in pieces]
        target_len = self.settings.target_len or min(self.target_len, -(-max(targets) // 8) * 8)
        if self.stack == "decoder":
            was_truncated = max(sources) + self.target_len > self.seq_len
            seq_len = self.seq_len if was_truncated else self.round_seq_len(max(sources) + target_len)
        else:
            seq_len = self.round_seq_len(max(sources))
            packed_len = 8 * int(_TARGET_HEADROOM * seq_len * sum(targets) / sum(sources) / 8 + 1)
            target_len = max(target_len, min(seq_len, packed_len))
        return {"data.seq_len": seq_len, "objective.target_len": target_len}

    def predict(self, examples: Sequence[Text2TextExample], outputs: ExampleOutputs) -> Predictions:
        return [
            {"prediction": str(arrays["text"]).strip(), "source": example.source, "label": example.target}
            for example, ((_, arrays),) in zip(examples, outputs, strict=True)
        ]

    def _score_pairs(self, pairs: Sequence[tuple[str, str]]) -> dict[str, float]:
        words = [(label.split(), prediction.split()) for label, prediction in pairs]
        exact, f1 = np.mean([(label == predicted, compute_word_f1(label, predicted)) for label, predicted in words], 0)
        return {"exact_match": float(exact), "f1": float(f1)}

    def views(self, row: Mapping[str, np.ndarray]) -> dict[str, View]:
        segments = row.get("decoder_segments", row["segments"])
        scored = (row["targets"] != NO_TOKEN) & (segments > 0)
        return super().views(row) | {"targets": View(row["targets"][scored], segments[scored])}


class Text2TextDecoderHost(Text2TextHost):
    device_half = "blankverse.finetuning.device:Text2TextDecoderDevice"


def _parse_target(value: Any, record: LabeledRecord, settings: Text2TextSettings, fields: FieldSelection) -> str | None:
    if settings.labels or fields.class_names or not isinstance(value, str | float):
        return parse_class(value, record, settings, fields.class_names)
    text = record.check_text(str(value), "the target").strip()
    if not text and settings.missing == ():
        return text
    return None if is_missing(normalize_cell(value), settings, ()) else text
