"""A question is read with each of the overlapping windows of its passage.

A window that lacks the answer points at the position that stands for the whole input.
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
from blankverse.finetuning.host import VOCABULARY_LOSS_KEYS, TaskHost, TaskSettings
from blankverse.finetuning.readers.records import Columns, Record, Selection, find_name
from blankverse.finetuning.readers.squad import Question, answer_scores, questions
from blankverse.objectives.host_half import View

_LONGEST_QUESTION = 64


class QaSettings(TaskSettings):
    ignores = (*TaskSettings.ignores, *VOCABULARY_LOSS_KEYS)

    overlap: CountOrZero = 128
    """Tokens that neighbouring windows of a passage share, up to half of a window."""
    max_answer: Count = 30
    """The most tokens in a predicted answer."""
    unanswerable: bool | None = None
    """A prediction may be empty, as in SQuAD 2.0. Unset: if any training question has no answer."""


class _Window(NamedTuple):
    column: int
    """Of the passage's first token in the piece."""
    offsets: Offsets
    summary: int


class QaHost(TaskHost[Question]):
    settings_schema = QaSettings
    device_half = "blankverse.finetuning.device:QaDevice"
    known_fields = ("question", "context", "answers")
    longest_row = 384

    @classmethod
    def select(cls, settings: QaSettings, columns: Columns, *, is_labelled: bool) -> Selection:
        return Selection(["question", find_name(["context", "passage"], columns.values) or "context"], "answers")

    @classmethod
    def parse(
        cls, settings: QaSettings, record: Record, fields: Selection, *, is_labelled: bool
    ) -> Iterator[Question | ParseError]:
        return questions(record, is_labelled=is_labelled)

    @classmethod
    def found_in(cls, settings: QaSettings, examples: Callable[[], list[Question]]) -> dict[str, Any]:
        if settings.unanswerable is not None:
            return {}
        answered = [bool(one.answers) for one in examples()]
        if not any(answered):
            raise UserError("no training question has an answer, so there is nothing to learn. Check the files.")
        return {"unanswerable": not all(answered)}

    @classmethod
    def main_metric(cls, settings: QaSettings) -> str:
        return "f1"

    @property
    def fields(self) -> Mapping[str, Field]:
        return self.input_fields | dict.fromkeys(("is_start", "is_end"), Field((self.seq_len,), "bool"))

    def pieces(self, examples: Sequence[Question]) -> list[ExamplePiece]:
        contexts = list(dict.fromkeys(example.context for example in examples))
        passages = dict(zip(contexts, self.tokenizer.encode_with_offsets(contexts), strict=True))
        asked, longest = (
            self.tokenizer.encode_all([one.question for one in examples]),
            min(_LONGEST_QUESTION, self.room(2) // 2),
        )
        self.warn_of_cuts(sum(len(ids) > longest for ids in asked), len(asked), f"questions, at over {longest} tokens,")
        pieces = []
        for number, (example, question) in enumerate(zip(examples, asked, strict=True)):
            (ids, offsets), size = passages[example.context], self.room(2) - len(question[:longest])
            overlap, (first, last) = min(self.settings.overlap, size // 2), _answer_tokens(example, offsets)
            for start in range(0, max(len(ids) - overlap, 1), size - overlap):
                arrays, (_, column), summary = self.framed(question[:longest], ids[start : start + size])
                has_answer = start <= first <= last < start + size
                for name, token in (("is_start", first), ("is_end", last)):
                    target = token - start + column if has_answer else summary
                    arrays[name] = (arrays["positions"] == target) & (example.answers is not None)
                pieces.append(ExamplePiece(arrays, number, _Window(column, offsets[start : start + size], summary)))
        return pieces

    def predictions(
        self, examples: Sequence[Question], answers: Sequence[Sequence[PieceOutput]]
    ) -> list[dict[str, Any]]:
        predictions = []
        for example, windows in zip(examples, answers, strict=True):
            score, start, stop = max(map(self._best_span, windows))
            # One window that is sure of an answer is enough.
            nothing = min(outputs["scores"][piece.notes.summary].sum() for piece, outputs in windows)
            text = "" if self.settings.unanswerable and nothing > score else example.context[start:stop].strip()
            truths = None if example.answers is None else [text for _, text in example.answers]
            predictions.append({"prediction": text, "id": example.id, "question": example.question, "label": truths})
        return predictions

    def scores(self, examples: Sequence[Question], predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        pairs = [(one["label"], one["prediction"]) for one in predictions if one["label"] is not None]
        return answer_scores(pairs) if pairs else {}

    def views(self, row: Mapping[str, np.ndarray]) -> dict[str, View]:
        is_inside = row["is_start"].cumsum() - row["is_end"].cumsum() + row["is_end"] > 0
        return {"inputs": View(row["inputs"], row["segments"], is_inside)}

    def _best_span(self, answer: PieceOutput) -> tuple[float, int, int]:
        """Its score, and its bounds in the passage's characters."""
        column, offsets, _ = answer.piece.notes
        if not len(offsets):
            return -np.inf, 0, 0
        starts, ends = answer.outputs["scores"][column : column + len(offsets)].T
        lengths = np.arange(len(offsets)) - np.arange(len(offsets))[:, None]
        scores = np.where((lengths >= 0) & (lengths < self.settings.max_answer), starts[:, None] + ends, -np.inf)
        first, last = np.unravel_index(scores.argmax(), scores.shape)
        return scores[first, last], offsets[first, 0], offsets[last, 1]


def _answer_tokens(example: Question, offsets: Offsets) -> tuple[int, int]:
    """The first and the last of its first answer. With none, they are out of order."""
    if not example.answers:
        return 0, -1
    start, text = example.answers[0]
    # A character of several bytes may be several tokens, of which only the last has any width.
    first = np.count_nonzero((offsets[:, 1] <= start) & (offsets[:, 0] < start))
    return int(first), int(np.searchsorted(offsets[:, 0], start + len(text))) - 1
