"""Multiple choice with no training: the answer is the continuation that the model finds likeliest."""

import functools
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.configs.data import FilesConfig
from blankverse.data_pipeline.discovery import locate_labeled
from blankverse.data_pipeline.readers.errors import AmbiguousFormatError
from blankverse.data_pipeline.readers.options import DATA_FLAG
from blankverse.errors import UserError
from blankverse.evaluation.scorer import Scorer
from blankverse.finetuning.host import check_file_settings
from blankverse.finetuning.labels import ClassSettings, holds_classes, is_total, label_of, note_missing
from blankverse.finetuning.predictions import ScoredPredictions
from blankverse.finetuning.readers.columns import (
    KNOWN_FIELDS,
    LABEL_FIELDS,
    filled_in,
    select_label,
    select_texts,
    selection,
    template_fields,
)
from blankverse.finetuning.readers.records import Columns, Record, Selection, find_name, read_labelled, shown
from blankverse.inference.runner import inference_config

_PROMPTS = ("prompt", "query", "ctx", "goal", "question", "context", "sentence", "text")
_CHOICES, _ANSWERS = ("choices", "endings", "options"), ("answer", "answerKey", "gold", *LABEL_FIELDS)


class PromptSpec(NamedTuple):
    template: str | None
    choices: Sequence[str]
    """For every question, each as TEXT or LABEL=TEXT. If there are none, the files have each question's own."""

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(one.partition("=")[0] for one in self.choices)


class _Question(NamedTuple):
    prompt: str
    choices: list[str]
    answer: int


def choose(
    source: PretrainedModel,
    files: Sequence[str],
    overrides: Sequence[str],
    wording: PromptSpec,
    *,
    shots: int,
    shots_from: Sequence[str],
    seed: int,
) -> ScoredPredictions:
    """Each question has its own draw of `shots` solved ones before it, which never includes itself."""
    if len(wording.choices) == 1:
        raise UserError("one --choice is no choice. Give one for each label.")
    config = inference_config(source, files, overrides)
    check_file_settings(config)
    questions = _read(config.data, wording)
    solved = _read(config.data.model_copy(update={"files": tuple(shots_from)}), wording) if shots_from else questions
    if shots >= len(solved) + bool(shots_from):
        raise UserError(f"--shots {shots} needs more than the {len(solved)} questions there are. Lower it.")
    pairs, rng = [], random.Random(seed)
    for question in questions:
        drawn = [one for one in rng.sample(solved, min(shots + 1, len(solved))) if one.prompt != question.prompt][
            :shots
        ]
        context = "".join(f"{one.prompt} {one.choices[one.answer]}\n\n" for one in drawn) + question.prompt
        pairs += [(context, f" {choice}") for choice in question.choices]
    scorer = Scorer(source, config)
    scores, predictions = iter(scorer.score(scorer.split(pairs))), list[dict[str, Any]]()
    for prompt, choices, answer in questions:
        chances = [next(scores).log_prob for _ in choices]
        picks = {
            "prediction": np.argmax(chances),
            "by_character": np.argmax(np.divide(chances, list(map(len, choices)))),
        }
        own = {name: choices[at] for name, at in (picks | {"label": answer}).items()}
        predictions.append(own | {"log_chances": chances, "prompt": prompt})
    accuracy, by_character = (
        sum(one[name] == one["label"] for one in predictions) / len(questions)
        for name in ("prediction", "by_character")
    )
    figures = {
        "accuracy": accuracy,
        "standard_error": math.sqrt(accuracy * (1 - accuracy) / max(len(questions) - 1, 1)),
        "accuracy_by_character": by_character,
        "chance": sum(1 / len(question.choices) for question in questions) / len(questions),
    }
    return ScoredPredictions(figures | {"examples": len(questions)}, predictions)


def _read(files: FilesConfig, wording: PromptSpec) -> list[_Question]:
    select, parse = functools.partial(_selected, wording), functools.partial(_parsed, wording)
    known = (*_PROMPTS, *_ANSWERS, *KNOWN_FIELDS)
    return read_labelled(locate_labeled(files, DATA_FLAG), select, parse, known, by_word=False)


def _selected(wording: PromptSpec, columns: Columns) -> Selection:
    texts: Sequence[str] = template_fields(wording.template, "--template") if wording.template else ()
    if not texts and {"ctx", "endings"} <= columns.values.keys():  # HellaSwag also has the parts of its context.
        texts = ["ctx"]
    fits = functools.partial(holds_classes, columns, ClassSettings.model_construct(labels=wording.labels or None))
    given, hint = find_name(["answer"], columns.values), "Name its field `answer`"
    label = select_label(columns, given, [*texts, *_CHOICES], fits, usual=_ANSWERS, is_needed=True, hint=hint)
    if not texts:
        hint = "Set --template, with fields in braces"
        if len(texts := select_texts(columns, label, hint, _PROMPTS)) > 1:
            raise AmbiguousFormatError(f"its prompt has two parts, {texts[0]!r} and {texts[1]!r}", hint=hint)
    return selection(columns, texts, label)


def _parsed(wording: PromptSpec, record: Record, fields: Selection) -> Iterator[_Question]:
    if is_total(record, fields, wording.labels):
        return
    prompt = filled_in(wording.template, record, "--template") if wording.template else record.text(fields.texts)
    if wording.choices:
        labels, choices = wording.labels, [one.split("=", 1)[-1] for one in wording.choices]
    else:
        labels, choices = _own_choices(record)
    choices = [record.as_text(choice, "a choice").strip() for choice in choices]
    if len(choices) < 2 or not all(choices):
        raise record.fault("it needs at least two choices, none of them empty")
    # A file that joins several data sets has each one's name for the answer.
    answer = record.value([fields.label or "answer", *_ANSWERS])
    if answer in choices and answer not in labels:
        yield _Question(prompt.rstrip(), choices, choices.index(answer))
        return
    hint = "Mend it, or give --choice LABEL=TEXT for each label"
    label = label_of(answer, record, ClassSettings.model_construct(labels=labels), fields.class_names, hint=hint)
    if label is None:
        note_missing(answer, record, is_left_out=True)
    else:
        yield _Question(prompt.rstrip(), choices, labels.index(label))


def _own_choices(record: Record) -> tuple[tuple[str, ...], list[Any]]:
    """Read a list, which is lettered from A; or lists of labels and of texts, as in ARC."""
    given = record.value(_CHOICES, "--choice")
    if isinstance(given, list):
        return tuple(chr(ord("A") + at) for at in range(len(given))), given
    labels, texts = (given.get(key) if isinstance(given, dict) else None for key in ("label", "text"))
    if not (isinstance(labels, list) and isinstance(texts, list) and len(labels) == len(texts)):
        raise record.fault(f"its choices are {shown(given)}, not a list")
    return tuple(map(str, labels)), texts
