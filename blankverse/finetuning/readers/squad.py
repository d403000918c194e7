"""SQuAD's files, nested as published or a question to a record, and its metrics."""

import re
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from blankverse.data_pipeline.readers.errors import ParseError
from blankverse.finetuning.labels import note_missing
from blankverse.finetuning.readers.records import Record, shown

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")


class Question(NamedTuple):
    id: str
    question: str
    context: str
    answers: list[tuple[int, str]] | None
    """Each one's first character and its text. Empty if the passage holds none, and None if the file does not say."""


def questions(record: Record, *, is_labelled: bool) -> Iterator[Question | ParseError]:
    for own in _flattened(record):
        try:
            question = _question(own, is_labelled)
        except ParseError as fault:
            yield fault
            continue
        if question.answers is None and own.find(["answers"]):
            note_missing(own.value(["answers"]), own, is_left_out=is_labelled)
        if question.answers is not None or not is_labelled:
            yield question


def _flattened(record: Record) -> Iterator[Record]:
    """The published files are one line, so a question's place is its article, its paragraph and its id."""
    levels = (("data", "article"), ("paragraphs", "paragraph"), ("qas", "question"))
    field, unit = next((level for level in levels if level[0] in record.fields), (None, None))
    if field is None:
        yield record
        return
    entries, inherited = (
        record.fields[field],
        {"context": record.fields["context"]} if "context" in record.fields else {},
    )
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise record.fault(f"{field!r} is not a list of objects")
    for number, entry in enumerate(entries, 1):
        place = f"{record.place}, {unit} {number}" + (f" (id {shown(entry['id'])})" if "id" in entry else "")
        yield from _flattened(Record(inherited | entry, place, record.notes))


def _question(record: Record, is_labelled: bool) -> Question:
    question, context = record.text(["question"]), record.text(["context", "passage"])
    if not context.strip():
        raise record.fault("its passage is empty")
    has_answers = (is_labelled or record.find(["answers"])) and record.value(["answers"]) is not None
    answers = [_located(*one, context, record) for one in _answers(record)] if has_answers else None
    if not answers and record.fields.get("is_impossible") is False:
        answers = None
    return Question(str(record.fields.get("id", record.place)), question.strip(), context, answers)


def _answers(record: Record) -> list[tuple[Any, Any]]:
    given = record.value(["answers"])
    try:
        if isinstance(given, dict) and isinstance(given["text"], str):
            given = [given]
        if isinstance(given, dict):
            return list(zip(given.get("answer_start") or [None] * len(given["text"]), given["text"], strict=True))
        return [(answer.get("answer_start"), answer["text"]) for answer in given]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise record.fault("'answers' must have a 'text' and an 'answer_start' for each answer") from None


def _located(start: Any, text: Any, context: str, record: Record) -> tuple[int, str]:
    if not record.as_text(text, "an answer").strip():
        raise record.fault("an answer is empty", "If the passage has none, give an empty list")
    if text not in context:
        raise record.fault(f"the answer {shown(text)} is not in its passage")
    start = context.index(text) if start is None else start
    start = int(float(start)) if re.fullmatch(r"\d{1,9}(\.0)?", str(start)) else start
    if type(start) is not int or start < 0 or not context.startswith(text, start):
        raise record.fault(
            f"the answer {shown(text)} is not at character {shown(start)} of its passage",
            f"Mend its answer_start; it first comes at {context.index(text)}",
        )
    return start + len(text) - len(text.lstrip()), text.strip()


def answer_scores(pairs: Sequence[tuple[Sequence[str], str]]) -> dict[str, float]:
    """Of each question's true answers and the predicted one. With no true answer, only an empty one is right."""
    exact = overlap = 0.0
    for answers, prediction in pairs:
        truths, words = [own for own in map(_words, answers) if own] or [[]], _words(prediction)
        exact += words in truths
        overlap += max(word_f1(truth, words) for truth in truths)
    return {"f1": overlap / len(pairs), "exact_match": exact / len(pairs)}


def word_f1(truth: Sequence[str], words: Sequence[str]) -> float:
    shared = (Counter(truth) & Counter(words)).total()
    return 2 * shared / (len(truth) + len(words)) if truth or words else 1.0


def _words(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()
