"""Cloze tests: a model must give the words that are missing from a text, as in LAMBADA."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from blankverse.configs.data import FilesConfig
from blankverse.data_pipeline.discovery import locate_labeled
from blankverse.evaluation.scorer import Scorer
from blankverse.finetuning.readers.columns import select_texts
from blankverse.finetuning.readers.records import Columns, FieldSelection, LabeledRecord, find_name, read_labeled
from blankverse.trainer.metrics import Metrics

_TEXT_FIELDS = ("text", "prompt", "sentence", "context", "question")
_ANSWER_FIELDS = ("answer", "target")
_BLANK = re.compile(r"(?<!\w)_{3,}(?!\w)|\[MASK\]|<mask>")


class ClozeItem(NamedTuple):
    before: str
    answer: str
    """With any space that precedes it."""
    after: str


def read_cloze(files: FilesConfig, section: str) -> list[ClozeItem]:
    """Read records with a text and an `answer` for its blank or its end. With no answer, the last word is hidden."""

    def select(columns: Columns) -> FieldSelection:
        answer = find_name(_ANSWER_FIELDS, columns.values)
        if text := find_name([files.text_field] if files.text_field else (), columns.values) or files.text_field:
            return columns.select([text], answer)
        return columns.select(select_texts(columns, answer, f"Set {section}.text_field", _TEXT_FIELDS), answer)

    known = (*_TEXT_FIELDS, *_ANSWER_FIELDS)
    return read_labeled(locate_labeled(files, section), select, _parse, known, by_word=False)


def _parse(record: LabeledRecord, fields: FieldSelection) -> Iterator[ClozeItem]:
    if record.is_summary:
        return
    if len(fields.texts) > 1:
        raise record.error(f"its text has two parts, {fields.texts[0]!r} and {fields.texts[1]!r}", "Join them")
    before, *rest = _BLANK.split(record.get_text(*fields.texts).strip())
    if not (before or rest):
        raise record.error("its text is empty")
    if len(rest) > 1 or (rest and fields.label is None):
        raise record.error(f"it has {len(rest)} blank(s)", "Give one blank, and its text in the field `answer`")
    if fields.label is None:
        if len(words := before.rsplit(maxsplit=1)) < 2:
            raise record.error("it needs at least two words, or a field `answer`")
        yield ClozeItem(words[0], before.removeprefix(words[0]), "")
        return
    answer = record.get(fields.label)
    if not (answer := str(answer) if type(answer) is int else record.check_text(answer, "its answer").strip()):
        raise record.error("its answer is empty")
    space = before.removeprefix(before.rstrip()) if rest else " "
    yield ClozeItem(before.rstrip(), space + answer, "".join(rest))


def score_cloze(scorer: Scorer, items: Sequence[ClozeItem]) -> Metrics:
    """Return the share of answers that greedy decoding gives, and their mean loss in nats.

    Only a masked LM reads the text after the blank.
    """
    pairs, suffixes = scorer.encode_pairs([(item.before, item.answer) for item in items]), None
    if scorer.is_masked:
        split = scorer.encode_pairs([(item.before + item.answer, item.after) for item in items])
        suffixes = [after for _, after in split]
    scores = scorer.score(pairs, suffixes)
    return {
        "accuracy": sum(score.is_greedy for score in scores) / len(scores),
        "loss": -sum(score.log_prob for score in scores) / len(scores),
    }
