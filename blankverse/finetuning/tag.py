"""The host half of token classification. Words are joined by spaces, and a word's tag is read at its first token."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from blankverse.data_pipeline.batches import Field
from blankverse.data_pipeline.example_packing import ExamplePiece
from blankverse.data_pipeline.tokenizers.tokenizer import Framing, Offsets
from blankverse.errors import UserError
from blankverse.finetuning.host import VOCABULARY_LOSS_KEYS, ExampleOutputs, Predictions, TaskHost
from blankverse.finetuning.labels import (
    ClassSettings,
    fold_label,
    get_label_cell,
    holds_classes,
    infer_classes,
    parse_class,
)
from blankverse.finetuning.metrics import are_entity_tags, score_tags
from blankverse.finetuning.readers.columns import select_label
from blankverse.finetuning.readers.conll import WORD_LINES
from blankverse.finetuning.readers.records import Columns, FieldSelection, LabeledRecord, find_name, format_value
from blankverse.objectives.host_half import View

_WORD_FIELDS = ("tokens", "words")
_TAG_FIELDS = ("tags", "tag", "ner_tags", "ner", "labels", "label", "upos")


class TagSettings(ClassSettings):
    ignores = (*ClassSettings.ignores, *VOCABULARY_LOSS_KEYS)


class TaggedSentence(NamedTuple):
    words: list[str]
    tags: list[str] | None


class TagHost(TaskHost[TaggedSentence]):
    settings_schema = TagSettings
    device_half = "blankverse.finetuning.device:TagDevice"
    known_fields = _WORD_FIELDS + _TAG_FIELDS
    by_word = True

    @classmethod
    def default_framing(cls) -> Framing:
        return (("bos",), ()) if cls.layout == "decoder" else super().default_framing()

    @classmethod
    def select_fields(cls, settings: ClassSettings, columns: Columns, *, needs_labels: bool) -> FieldSelection:
        def holds_tags(name: str) -> bool:
            has_lists = any(isinstance(value, list) for value in columns.values[name])
            return has_lists and holds_classes(columns, settings, name)

        words = [find_name(_WORD_FIELDS, columns.values) or _WORD_FIELDS[0]]
        label = select_label(columns, settings.label, words, holds_tags, usual=_TAG_FIELDS, is_required=needs_labels)
        return columns.select(words, label)

    @classmethod
    def parse(
        cls, settings: ClassSettings, record: LabeledRecord, fields: FieldSelection, *, needs_labels: bool
    ) -> Iterator[TaggedSentence]:
        def check_list(name: str | None, values: Any) -> list[Any]:
            if not isinstance(values, list) or not values:
                raise record.error(f"{name!r} is {format_value(values)}, not a list with an entry for each word")
            return values

        words = [record.check_text(word, "a word") for word in check_list(fields.texts[0], record.get(*fields.texts))]
        cell = get_label_cell(record, fields, is_required=needs_labels)
        values = [None] * len(words) if cell is None else check_list(fields.label, cell)
        if len(values) != len(words):
            raise record.error(f"it has {len(words)} words and {len(values)} tags")
        # In a CoNLL file, an error names the word's own line.
        places = [replace(record, place=f"line {line}") for line in record.fields.get(WORD_LINES, ())]
        places = places or [record] * len(words)
        tags = [parse_class(*pair, settings, fields.class_names) for pair in zip(values, places, strict=True)]
        if None not in tags:
            yield TaggedSentence(words, list(filter(None, tags)))
        elif any(tags):
            index = tags.index(None)
            cause = f"the word {format_value(words[index])} has {format_value(values[index])} instead of a tag"
            raise places[index].error(cause, "Fix it, or set 'objective.missing=[]' if that is a tag")
        else:
            if fields.label is not None:
                record.note_missing_label(values[0], is_left_out=needs_labels)
            if not needs_labels:
                yield TaggedSentence(words, None)

    @classmethod
    def infer_settings(cls, settings: ClassSettings, read: Callable[[], list[TaggedSentence]]) -> dict[str, Any]:
        if settings.labels:
            return {}
        tags = [tag for sentence in read() for tag in sentence.tags or ()]
        inferred = infer_classes(tags, settings)
        _check_tags(inferred["labels"], set(tags))
        return inferred

    @property
    def main_metric(self) -> str:
        return "f1" if are_entity_tags(self.settings.labels or ()) else "accuracy"

    @property
    def input_fields(self) -> dict[str, Field]:
        return {name: field for name, field in super().input_fields.items() if name != "decoder_inputs"}

    @property
    def fields(self) -> Mapping[str, Field]:
        return self.input_fields | {"targets": Field((self.seq_len,)), "scored": Field((self.seq_len,), "bool")}

    def make_pieces(self, examples: Sequence[TaggedSentence]) -> list[ExamplePiece]:
        """Split long sentences between words. A piece's notes hold its words' indices and their positions in it."""
        encoded = self.tokenizer.encode_with_offsets([" ".join(sentence.words) for sentence in examples])
        max_tokens = self.max_text_tokens(1)
        pieces: list[ExamplePiece] = []
        for index, (sentence, (ids, offsets)) in enumerate(zip(examples, encoded, strict=True)):
            words, firsts = _find_first_tokens(sentence.words, offsets)
            classes = np.array([self.settings.labels.index(tag) for tag in sentence.tags or ()], np.int32)
            start = 0
            while start == 0 or start < len(ids):  # A sentence with no tokens still gets a piece.
                breaks = firsts[(start < firsts) & (firsts <= start + max_tokens)]
                stop = breaks[-1] if len(breaks) and start + max_tokens < len(ids) else start + max_tokens
                arrays, (offset,), _ = self.add_special_tokens(ids[start:stop])
                is_inside = (start <= firsts) & (firsts < stop)
                positions = firsts[is_inside] - start + offset
                targets = np.full_like(arrays["inputs"], -1)
                targets[positions] = classes[words[is_inside]] if len(classes) else -1
                arrays |= {"targets": np.maximum(targets, 0), "scored": targets >= 0}
                pieces.append(ExamplePiece(arrays, index, (words[is_inside], positions)))
                start = stop
        return pieces

    def predict(self, examples: Sequence[TaggedSentence], outputs: ExampleOutputs) -> Predictions:
        labels = self.settings.labels
        predictions = []
        for sentence, parts in zip(examples, outputs, strict=True):
            # A word that the tokenizer drops still needs a tag.
            classes = np.full(len(sentence.words), labels.index("O") if "O" in labels else 0)
            for piece, arrays in parts:
                words, positions = piece.notes
                classes[words] = arrays["scores"][positions].argmax(-1)
            tags = [labels[index] for index in classes]
            predictions.append({"prediction": tags, "words": sentence.words, "label": sentence.tags})
        return predictions

    def _score_pairs(self, pairs: Sequence[tuple[list[str], list[str]]]) -> dict[str, float]:
        return score_tags(pairs, with_entities=are_entity_tags(self.settings.labels))

    def views(self, row: Mapping[str, np.ndarray]) -> dict[str, View]:
        is_marked = row["scored"] & (np.array(self.settings.labels)[row["targets"]] != "O")
        return {"inputs": View(row["inputs"], row["segments"], is_marked)}

    def notes(self, row: Mapping[str, np.ndarray]) -> dict[str, str]:
        return {"tags": " ".join(self.settings.labels[index] for index in row["targets"][row["scored"]])}


def _check_tags(labels: Sequence[str], seen: set[str]) -> None:
    """Reject a stray tag among entity tags, and part-of-speech tags that were merged although case may matter."""
    strays = [tag for tag in labels if not are_entity_tags([tag])]
    if not strays:
        return
    if any(tag.startswith("B-") for tag in labels):
        raise UserError(
            f"the tag {strays[0]!r} is not an entity tag like the others. Fix it, or list objective.labels."
        )
    merged = {fold_label(tag): tag for tag in labels}
    for tag in sorted(seen):
        if (other := merged.get(fold_label(tag), tag)) != tag:
            raise UserError(f"the tags {other!r} and {tag!r} may be the same tag. Fix them, or list objective.labels.")


def _find_first_tokens(words: Sequence[str], offsets: Offsets) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the words that have tokens, and the index of each one's first token."""
    ends = np.cumsum([len(word) + 1 for word in words]) - 1
    firsts = np.searchsorted(offsets[:, 1], ends - list(map(len, words)), "right")
    has_token = np.append(offsets[:, 0], ends[-1])[firsts] < ends
    return np.flatnonzero(has_token), firsts[has_token]
