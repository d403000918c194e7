"""A sentence is its words joined by spaces, and each word's tag is read at its first token."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from blankverse.data_pipeline.batches import Field
from blankverse.data_pipeline.example_packing import ExamplePiece, PieceOutput
from blankverse.data_pipeline.tokenizers.tokenizer import Framing, Offsets
from blankverse.errors import UserError
from blankverse.finetuning.host import VOCABULARY_LOSS_KEYS, TaskHost
from blankverse.finetuning.labels import (
    ClassSettings,
    found_classes,
    holds_classes,
    label_key,
    label_of,
    label_value,
    note_missing,
)
from blankverse.finetuning.metrics import marks_entities, stray_tags, tag_scores
from blankverse.finetuning.readers.columns import select_label, selection
from blankverse.finetuning.readers.conll import WORD_LINES
from blankverse.finetuning.readers.records import Columns, Record, Selection, find_name, shown
from blankverse.objectives.host_half import View

_WORD_FIELDS = ("tokens", "words")
_TAG_FIELDS = ("tags", "tag", "ner_tags", "ner", "labels", "label", "upos")


class TagSettings(ClassSettings):
    ignores = (*ClassSettings.ignores, *VOCABULARY_LOSS_KEYS)


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str] | None


class TagHost(TaskHost[Sentence]):
    settings_schema = TagSettings
    device_half = "blankverse.finetuning.device:TagDevice"
    known_fields = _WORD_FIELDS + _TAG_FIELDS
    by_word = True

    @classmethod
    def frame(cls) -> Framing:
        return (("bos",), ()) if cls.layout == "decoder" else super().frame()

    @classmethod
    def select(cls, settings: ClassSettings, columns: Columns, *, is_labelled: bool) -> Selection:
        def holds_tags(name: str) -> bool:
            return any(isinstance(value, list) for value in columns.values[name]) and holds_classes(
                columns, settings, name
            )

        words = [find_name(_WORD_FIELDS, columns.values) or _WORD_FIELDS[0]]
        label = select_label(columns, settings.label, words, holds_tags, usual=_TAG_FIELDS, is_needed=is_labelled)
        return selection(columns, words, label)

    @classmethod
    def parse(
        cls, settings: ClassSettings, record: Record, fields: Selection, *, is_labelled: bool
    ) -> Iterator[Sentence]:
        def listed(name: str | None, values: Any) -> list[Any]:
            if not isinstance(values, list) or not values:
                raise record.fault(f"{name!r} is {shown(values)}, not a list with an entry for each word")
            return values

        words = [record.as_text(word, "a word") for word in listed(fields.texts[0], record.value(fields.texts))]
        given = label_value(record, fields, is_needed=is_labelled)
        values = [None] * len(words) if given is None else listed(fields.label, given)
        if len(values) != len(words):
            raise record.fault(f"it has {len(words)} words and {len(values)} tags")
        places = [replace(record, place=f"line {line}") for line in record.fields.get(WORD_LINES, ())]
        places = places or [record] * len(words)
        tags = [label_of(*own, settings, fields.class_names) for own in zip(values, places, strict=True)]
        if None not in tags:
            yield Sentence(words, list(filter(None, tags)))
        elif any(tags):
            at = tags.index(None)
            cause = f"the word {shown(words[at])} has no tag, but {shown(values[at])}"
            raise places[at].fault(cause, "Mend it, or set 'objective.missing=[]' if that is a tag")
        else:
            if fields.label is not None:
                note_missing(values[0], record, is_left_out=is_labelled)
            if not is_labelled:
                yield Sentence(words, None)

    @classmethod
    def found_in(cls, settings: ClassSettings, examples: Callable[[], list[Sentence]]) -> dict[str, Any]:
        if settings.labels:
            return {}
        found = found_classes(tags := [tag for one in examples() for tag in one.tags or ()], settings)
        if stray := stray_tags(found["labels"]):
            raise UserError(f"the tag {stray[0]!r} marks no entity, as others do. Mend it, or list objective.labels.")
        # In some sets of parts of speech, case matters.
        merged = {label_key(tag): tag for tag in found["labels"] if not marks_entities(found["labels"])}
        for tag in sorted(set(tags)):
            if (other := merged.get(label_key(tag), tag)) != tag:
                raise UserError(
                    f"the tags {other!r} and {tag!r} may be one or two. Mend them, or list objective.labels."
                )
        return found

    @classmethod
    def main_metric(cls, settings: ClassSettings) -> str:
        return "f1" if marks_entities(settings.labels or ()) else "accuracy"

    @property
    def input_fields(self) -> dict[str, Field]:
        return {name: field for name, field in super().input_fields.items() if name != "decoder_inputs"}

    @property
    def fields(self) -> Mapping[str, Field]:
        return self.input_fields | {"targets": Field((self.seq_len,)), "scored": Field((self.seq_len,), "bool")}

    def pieces(self, examples: Sequence[Sentence]) -> list[ExamplePiece]:
        """A sentence that no row can hold is cut into several, between words. Each notes its words and columns."""
        encoded = self.tokenizer.encode_with_offsets([" ".join(sentence.words) for sentence in examples])
        pieces, room = list[ExamplePiece](), self.room(1)
        for number, (sentence, (ids, offsets)) in enumerate(zip(examples, encoded, strict=True)):
            words, firsts = _first_tokens(sentence.words, offsets)
            classes = np.array([self.settings.labels.index(tag) for tag in sentence.tags or ()], np.int32)
            start = 0
            while not pieces or pieces[-1].example < number or start < len(ids):
                breaks = firsts[(start < firsts) & (firsts <= start + room)]
                stop = breaks[-1] if len(breaks) and start + room < len(ids) else start + room
                arrays, (offset,), _ = self.framed(ids[start:stop])
                is_own = (start <= firsts) & (firsts < stop)
                columns, targets = firsts[is_own] - start + offset, np.full_like(arrays["inputs"], -1)
                targets[columns] = classes[words[is_own]] if len(classes) else -1
                arrays |= {"targets": np.maximum(targets, 0), "scored": targets >= 0}
                pieces.append(ExamplePiece(arrays, number, (words[is_own], columns)))
                start = stop
        return pieces

    def predictions(
        self, examples: Sequence[Sentence], answers: Sequence[Sequence[PieceOutput]]
    ) -> list[dict[str, Any]]:
        labels, predictions = self.settings.labels, []
        for sentence, own in zip(examples, answers, strict=True):
            # A word that the tokenizer drops is still marked.
            classes = np.full(len(sentence.words), labels.index("O") if "O" in labels else 0)
            for piece, outputs in own:
                words, columns = piece.notes
                classes[words] = outputs["scores"][columns].argmax(-1)
            predicted = [labels[index] for index in classes]
            predictions.append({"prediction": predicted, "words": sentence.words, "label": sentence.tags})
        return predictions

    def scores(self, examples: Sequence[Sentence], predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        pairs = [(one["label"], one["prediction"]) for one in predictions if one["label"]]
        return tag_scores(pairs, with_entities=marks_entities(self.settings.labels)) if pairs else {}

    def views(self, row: Mapping[str, np.ndarray]) -> dict[str, View]:
        is_marked = row["scored"] & (np.array(self.settings.labels)[row["targets"]] != "O")
        return {"inputs": View(row["inputs"], row["segments"], is_marked)}

    def notes(self, row: Mapping[str, np.ndarray]) -> dict[str, str]:
        return {"tags": " ".join(self.settings.labels[index] for index in row["targets"][row["scored"]])}


def _first_tokens(words: Sequence[str], offsets: Offsets) -> tuple[np.ndarray, np.ndarray]:
    """The words that have a token, and the first of each."""
    ends = np.cumsum([len(word) + 1 for word in words]) - 1
    firsts = np.searchsorted(offsets[:, 1], ends - list(map(len, words)), "right")
    has_one = np.append(offsets[:, 0], ends[-1])[firsts] < ends
    return np.flatnonzero(has_one), firsts[has_one]
