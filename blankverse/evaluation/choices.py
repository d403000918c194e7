"""Zero- and few-shot multiple choice: the prediction is the continuation with the highest likelihood."""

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
from blankverse.finetuning.labels import ClassSettings, holds_classes, parse_class, skip_totals_row
from blankverse.finetuning.predictions import ScoredPredictions
from blankverse.finetuning.readers.columns import (
    KNOWN_FIELDS,
    LABEL_FIELDS,
    fill_template,
    find_template_fields,
    select_label,
    select_texts,
)
from blankverse.finetuning.readers.records import (
    Columns,
    FieldSelection,
    LabeledRecord,
    find_name,
    format_value,
    read_labeled,
)
from blankverse.inference.runner import inference_config

_PROMPT_FIELDS = ("prompt", "query", "ctx", "goal", "question", "context", "sentence", "text")
_CHOICE_FIELDS = ("choices", "endings", "options")
_ANSWER_FIELDS = ("answer", "answerKey", "gold", *LABEL_FIELDS)


class PromptSpec(NamedTuple):
    template: str | None
    choices: Sequence[str]
    """The choices of every question, each as TEXT or LABEL=TEXT. If empty, each record has its own."""
    section: str = DATA_FLAG
    """The section of the config that holds these settings, unless they are a command's flags."""

    @property
    def template_setting(self) -> str:
        return "--template" if self.section == DATA_FLAG else f"{self.section}.template"

    @property
    def choices_setting(self) -> str:
        return "--choice" if self.section == DATA_FLAG else f"{self.section}.choices"

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(choice.partition("=")[0] for choice in self.choices)


class ChoiceQuestion(NamedTuple):
    prompt: str
    choices: list[str]
    answer: int


def choose(
    pretrained: PretrainedModel,
    files: Sequence[str],
    overrides: Sequence[str],
    spec: PromptSpec,
    *,
    shots: int,
    shots_from: Sequence[str],
    seed: int,
) -> ScoredPredictions:
    """Answer each question, after its own sample of `shots` solved examples, which never includes the question."""
    if len(spec.choices) == 1:
        raise UserError("only one --choice is given. Pass one for each label.")
    config = inference_config(pretrained, files, overrides)
    check_file_settings(config)
    questions = read_questions(config.data, spec)
    solved = (
        read_questions(config.data.model_copy(update={"files": tuple(shots_from)}), spec) if shots_from else questions
    )
    if shots >= len(solved) + bool(shots_from):
        raise UserError(f"--shots {shots} needs more than the {len(solved)} questions available. Lower it.")
    return answer_questions(Scorer(pretrained, config), questions, solved, shots, seed)


def answer_questions(
    scorer: Scorer, questions: Sequence[ChoiceQuestion], solved: Sequence[ChoiceQuestion], shots: int, seed: int
) -> ScoredPredictions:
    pairs, rng = [], random.Random(seed)
    for question in questions:
        sample = [shot for shot in rng.sample(solved, min(shots + 1, len(solved))) if shot.prompt != question.prompt]
        context = "".join(f"{shot.prompt} {shot.choices[shot.answer]}\n\n" for shot in sample[:shots])
        pairs += [(context + question.prompt, f" {choice}") for choice in question.choices]
    scores = iter(scorer.score(scorer.encode_pairs(pairs)))

    predictions: list[dict[str, Any]] = []
    for prompt, choices, answer in questions:
        log_probs = [next(scores).log_prob for _ in choices]
        best, best_by_character = np.argmax(log_probs), np.argmax(np.divide(log_probs, list(map(len, choices))))
        chosen = {"prediction": choices[best], "by_character": choices[best_by_character], "label": choices[answer]}
        predictions.append(chosen | {"log_chances": log_probs, "prompt": prompt})
    count = len(questions)
    accuracy = sum(line["prediction"] == line["label"] for line in predictions) / count
    metrics = {
        "accuracy": accuracy,
        "standard_error": math.sqrt(accuracy * (1 - accuracy) / max(count - 1, 1)),
        "accuracy_by_character": sum(line["by_character"] == line["label"] for line in predictions) / count,
        "chance": sum(1 / len(question.choices) for question in questions) / count,
        "examples": count,
    }
    return ScoredPredictions(metrics, predictions)


def read_questions(files: FilesConfig, spec: PromptSpec) -> list[ChoiceQuestion]:
    select, parse = functools.partial(_select_fields, spec), functools.partial(_parse, spec)
    known_fields = (*_PROMPT_FIELDS, *_ANSWER_FIELDS, *KNOWN_FIELDS)
    return read_labeled(locate_labeled(files, spec.section), select, parse, known_fields, by_word=False)


def _select_fields(spec: PromptSpec, columns: Columns) -> FieldSelection:
    texts: Sequence[str] = find_template_fields(spec.template, spec.template_setting) if spec.template else ()
    if not texts and {"ctx", "endings"} <= columns.values.keys():  # HellaSwag also has its context in two parts.
        texts = ["ctx"]
    fits = functools.partial(holds_classes, columns, ClassSettings.model_construct(labels=spec.labels or None))
    given, excluded = find_name(["answer"], columns.values), [*texts, *_CHOICE_FIELDS]
    hint = "Name its field `answer`"
    label = select_label(columns, given, excluded, fits, usual=_ANSWER_FIELDS, is_required=True, hint=hint)
    if not texts:
        hint = f"Set {spec.template_setting}, with fields in braces"
        if len(texts := select_texts(columns, label, hint, _PROMPT_FIELDS)) > 1:
            raise AmbiguousFormatError(f"its prompt has two parts, {texts[0]!r} and {texts[1]!r}", hint=hint)
    return columns.select(texts, label)


def _parse(spec: PromptSpec, record: LabeledRecord, fields: FieldSelection) -> Iterator[ChoiceQuestion]:
    if skip_totals_row(record, fields, spec.labels):
        return
    prompt = (
        fill_template(spec.template, record, spec.template_setting) if spec.template else record.get_text(*fields.texts)
    )
    if spec.choices:
        labels, choices = spec.labels, [choice.split("=", 1)[-1] for choice in spec.choices]
    else:
        labels, choices = _parse_choices(record, spec.choices_setting)
    choices = [record.check_text(choice, "a choice").strip() for choice in choices]
    if len(choices) < 2 or not all(choices):
        raise record.error("it needs at least two choices, none of them empty")
    # A file that combines several datasets may name the answer field differently in each record.
    answer = record.get(fields.label or "answer", *_ANSWER_FIELDS)
    if answer in choices and answer not in labels:
        yield ChoiceQuestion(prompt.rstrip(), choices, choices.index(answer))
        return
    hint = f"Fix it, or give {spec.choices_setting} LABEL=TEXT for each label"
    label = parse_class(answer, record, ClassSettings.model_construct(labels=labels), fields.class_names, hint=hint)
    if label is None:
        record.note_missing_label(answer, is_left_out=True)
    else:
        yield ChoiceQuestion(prompt.rstrip(), choices, labels.index(label))


def _parse_choices(record: LabeledRecord, setting: str) -> tuple[tuple[str, ...], list[Any]]:
    """Return the labels and texts of a record's choices: a list, which is lettered from A, or two lists as in ARC."""
    given = record.get(*_CHOICE_FIELDS, setting=setting)
    if isinstance(given, list):
        return tuple(chr(ord("A") + index) for index in range(len(given))), given
    labels, texts = (given.get(key) if isinstance(given, dict) else None for key in ("label", "text"))
    if not (isinstance(labels, list) and isinstance(texts, list) and len(labels) == len(texts)):
        raise record.error(f"its choices are {format_value(given)}, not a list")
    return tuple(map(str, labels)), texts
