"""The host half of extractive question answering.

A question is paired with each of the overlapping windows of its passage. In a window that lacks the answer, the target
is the summary position, such as the CLS token.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from blankverse.configs.settings import Count, CountOrZero
from blankverse.data_pipeline.batches import Field
from blankverse.data_pipeline.example_packing import ExamplePiece, PieceOutput
from blankverse.data_pipeline.readers.errors import ParseError
from blankverse.data_pipeline.tokenizers.tokenizer import Offsets
from blankverse.errors import UserError
from blankverse.finetuning.host import (
    VOCABULARY_LOSS_KEYS,
    ExampleOutputs,
    Predictions,
    TaskHost,
    TaskSettings,
    warn_truncated,
)
from blankverse.finetuning.metrics import score_answers
from blankverse.finetuning.readers.records import Columns, FieldSelection, LabeledRecord, find_name
from blankverse.finetuning.readers.squad import Question, parse_questions
from blankverse.objectives.host_half import View

_MAX_QUESTION_TOKENS = 64


class QaSettings(TaskSettings):
    ignores = (*TaskSettings.ignores, *VOCABULARY_LOSS_KEYS)

    overlap: CountOrZero = 128
    """The number of tokens that adjacent windows of a passage share, up to half a window."""
    max_answer: Count = 30
    """The maximum number of tokens in a predicted answer."""
    unanswerable: bool | None = None
    """Whether a prediction may be empty, as in SQuAD 2.0. Unset: true if any training question has no answer."""


class _PassageWindow(NamedTuple):
    start: int
    """The position in the piece of the window's first token."""
    offsets: Offsets
    summary: int


class QaHost(TaskHost[Question]):
    settings_schema = QaSettings
    device_half = "blankverse.finetuning.device:QaDevice"
    known_fields = ("question", "context", "answers")
    max_seq_len = 384
    main_metric = "f1"

    @classmethod
    def select_fields(cls, settings: QaSettings, columns: Columns, *, needs_labels: bool) -> FieldSelection:
        return FieldSelection(["question", find_name(["context", "passage"], columns.values) or "context"], "answers")

    @classmethod
    def parse(
        cls, settings: QaSettings, record: LabeledRecord, fields: FieldSelection, *, needs_labels: bool
    ) -> Iterator[Question | ParseError]:
        return parse_questions(record, needs_labels=needs_labels)

    @classmethod
    def infer_settings(cls, settings: QaSettings, read: Callable[[], list[Question]]) -> dict[str, Any]:
        if settings.unanswerable is not None:
            return {}
        has_answer = [bool(question.answers) for question in read()]
        if not any(has_answer):
            raise UserError("no training question has an answer, so there is nothing to learn. Check the files.")
        return {"unanswerable": not all(has_answer)}

    @property
    def fields(self) -> Mapping[str, Field]:
        return self.input_fields | dict.fromkeys(("is_start", "is_end"), Field((self.seq_len,), "bool"))

    def make_pieces(self, examples: Sequence[Question]) -> list[ExamplePiece]:
        contexts = list(dict.fromkeys(example.context for example in examples))
        passages = dict(zip(contexts, self.tokenizer.encode_with_offsets(contexts), strict=True))
        questions = self.tokenizer.encode_all([example.question for example in examples])
        limit = min(_MAX_QUESTION_TOKENS, self.max_text_tokens(2) // 2)
        truncated = sum(len(ids) > limit for ids in questions)
        warn_truncated(truncated, len(questions), f"questions, at over {limit} tokens,")
        pieces = []
        for index, (example, question) in enumerate(zip(examples, questions, strict=True)):
            ids, offsets = passages[example.context]
            size = self.max_text_tokens(2) - len(question[:limit])
            overlap = min(self.settings.overlap, size // 2)
            first, last = _find_answer_tokens(example, offsets)
            for start in range(0, max(len(ids) - overlap, 1), size - overlap):
                arrays, (_, position), summary = self.add_special_tokens(question[:limit], ids[start : start + size])
                has_answer = start <= first <= last < start + size
                for name, token in (("is_start", first), ("is_end", last)):
                    target = token - start + position if has_answer else summary
                    arrays[name] = (arrays["positions"] == target) & (example.answers is not None)
                window = _PassageWindow(position, offsets[start : start + size], summary)
                pieces.append(ExamplePiece(arrays, index, window))
        return pieces

    def predict(self, examples: Sequence[Question], outputs: ExampleOutputs) -> Predictions:
        predictions = []
        for example, windows in zip(examples, outputs, strict=True):
            score, start, stop = max(map(self._find_best_span, windows))
            # The minimum, since one window that is confident of an answer is enough.
            null_score = min(arrays["scores"][piece.notes.summary].sum() for piece, arrays in windows)
            text = "" if self.settings.unanswerable and null_score > score else example.context[start:stop].strip()
            label = None if example.answers is None else [text for _, text in example.answers]
            predictions.append({"prediction": text, "id": example.id, "question": example.question, "label": label})
        return predictions

    def _score_pairs(self, pairs: Sequence[tuple[list[str], str]]) -> dict[str, float]:
        return score_answers(pairs)

    def views(self, row: Mapping[str, np.ndarray]) -> dict[str, View]:
        is_inside = row["is_start"].cumsum() - row["is_end"].cumsum() + row["is_end"] > 0
        return {"inputs": View(row["inputs"], row["segments"], is_inside)}

    def _find_best_span(self, window: PieceOutput) -> tuple[float, int, int]:
        """Return the score of a window's best span, and its character range in the passage."""
        position, offsets, _ = window.piece.notes
        if not len(offsets):
            return -np.inf, 0, 0
        starts, ends = window.outputs["scores"][position : position + len(offsets)].T
        lengths = np.arange(len(offsets)) - np.arange(len(offsets))[:, None]
        scores = np.where((lengths >= 0) & (lengths < self.settings.max_answer), starts[:, None] + ends, -np.inf)
        first, last = np.unravel_index(scores.argmax(), scores.shape)
        return scores[first, last], offsets[first, 0], offsets[last, 1]


def _find_answer_tokens(example: Question, offsets: Offsets) -> tuple[int, int]:
    """Return the first and last token of the first answer, or (0, -1) if there is none."""
    if not example.answers:
        return 0, -1
    start, text = example.answers[0]
    # A multibyte character may be several tokens, of which only the last has a nonzero width.
    first = np.count_nonzero((offsets[:, 1] <= start) & (offsets[:, 0] < start))
    return int(first), int(np.searchsorted(offsets[:, 0], start + len(text))) - 1
