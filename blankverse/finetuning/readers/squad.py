"""Reading SQuAD files, either nested as published or flat with one question per record."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from blankverse.data_pipeline.readers.errors import ParseError
from blankverse.finetuning.readers.records import LabeledRecord, format_value

_LEVELS = {"data": "article", "paragraphs": "paragraph", "qas": "question"}


class Question(NamedTuple):
    id: str
    question: str
    context: str
    answers: list[tuple[int, str]] | None
    """Each answer's character offset and text. Empty if the question is unanswerable, and None if it is unlabeled."""


def parse_questions(record: LabeledRecord, *, needs_labels: bool) -> Iterator[Question | ParseError]:
    for entry in _flatten(record):
        try:
            question = _parse_question(entry, needs_labels)
        except ParseError as error:
            yield error
            continue
        if question.answers is None and entry.has("answers"):
            entry.note_missing_label(entry.get("answers"), is_left_out=needs_labels)
        if question.answers is not None or not needs_labels:
            yield question


def _flatten(record: LabeledRecord) -> Iterator[LabeledRecord]:
    """Yield one record per question. The published files are one line, so a place names the article and paragraph."""
    field = next((name for name in _LEVELS if name in record.fields), None)
    if field is None:
        yield record
        return
    entries = record.fields[field]
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise record.error(f"{field!r} is not a list of objects")
    inherited = {"context": record.fields["context"]} if "context" in record.fields else {}
    for number, entry in enumerate(entries, 1):
        place = f"{record.place}, {_LEVELS[field]} {number}"
        if "id" in entry:
            place += f" (id {format_value(entry['id'])})"
        yield from _flatten(LabeledRecord(inherited | entry, place, record.notes))


def _parse_question(record: LabeledRecord, needs_labels: bool) -> Question:
    question, context = record.get_text("question"), record.get_text("context", "passage")
    if not context.strip():
        raise record.error("its passage is empty")
    has_answers = (needs_labels or record.has("answers")) and record.get("answers") is not None
    answers = [_locate_answer(*answer, context, record) for answer in _parse_answers(record)] if has_answers else None
    if not answers and record.fields.get("is_impossible") is False:
        answers = None
    return Question(str(record.fields.get("id", record.place)), question.strip(), context, answers)


def _parse_answers(record: LabeledRecord) -> list[tuple[Any, Any]]:
    given = record.get("answers")
    try:
        if isinstance(given, dict) and isinstance(given["text"], str):
            given = [given]
        if isinstance(given, dict):
            return list(zip(given.get("answer_start") or [None] * len(given["text"]), given["text"], strict=True))
        return [(answer.get("answer_start"), answer["text"]) for answer in given]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise record.error("'answers' must have a 'text' and an 'answer_start' for each answer") from None


def _locate_answer(start: Any, text: Any, context: str, record: LabeledRecord) -> tuple[int, str]:
    if not record.check_text(text, "an answer").strip():
        raise record.error("an answer is empty", "If the passage has none, give an empty list")
    if text not in context:
        raise record.error(f"the answer {format_value(text)} is not in its passage")
    start = context.index(text) if start is None else start
    start = int(float(start)) if re.fullmatch(r"\d{1,9}(\.0)?", str(start)) else start
    if type(start) is not int or start < 0 or not context.startswith(text, start):
        raise record.error(
            f"the answer {format_value(text)} is not at character {format_value(start)} of its passage",
            f"Fix its answer_start; the answer first occurs at {context.index(text)}",
        )
    return start + len(text) - len(text.lstrip()), text.strip()
