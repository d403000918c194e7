"""The tasks of the `downstream` section: `eval`, `choose`, `probe` and `generate`, for a model in training."""

import random
from collections.abc import Sequence
from typing import Any, TypeVar

from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.checkpoint.trained import TrainedModel
from blankverse.configs.data import FilesConfig
from blankverse.configs.downstream import ChoiceTask, ClozeTask, ProbeTask, TextTask
from blankverse.configs.loader import as_overrides
from blankverse.data_pipeline.discovery import locate
from blankverse.errors import UserError
from blankverse.evaluation.choices import PromptSpec, answer_questions, read_questions
from blankverse.evaluation.cloze import read_cloze, score_cloze
from blankverse.evaluation.likelihood import TextScorer
from blankverse.evaluation.probes import Prober
from blankverse.evaluation.scorer import Scorer
from blankverse.inference.dispatch import make_generator
from blankverse.inference.mask_filling import MaskFillingGenerator
from blankverse.inference.request import Request
from blankverse.inference.runner import inference_config
from blankverse.storage.files import json_hash
from blankverse.trainer.downstream import SAMPLES, PreparedTask

Item = TypeVar("Item")

_TEXT_METRICS = ("loss", "bits_per_byte", "bits_per_byte_bound")
_CHOICE_METRICS = ("accuracy", "accuracy_by_character")


def prepare_task(section: str, model: PretrainedModel) -> PreparedTask:
    """Read the files of one task. This must queue no work on the devices, since another host may have failed."""
    if section == SAMPLES:
        return _prepare_samples(model)
    task = model.config.downstream.tasks[section]
    _refuse_unused_settings(section, task)
    if isinstance(task, TextTask):
        return _prepare_text(section, task, model)
    if isinstance(task, ProbeTask):
        return _prepare_probe(section, task, model)
    assert isinstance(task, ClozeTask)
    scorer = Scorer(model, inference_config(model, (), ()))
    if isinstance(task, ChoiceTask):
        return _prepare_choices(section, task, scorer)
    items = _sample(read_cloze(task, section), task.max_examples)
    return PreparedTask(json_hash(items), lambda: score_cloze(scorer, items))


def _refuse_unused_settings(section: str, task: FilesConfig) -> None:
    unused = [] if isinstance(task, TextTask) else ["split", "sentences"]
    if isinstance(task, ChoiceTask | ProbeTask):
        unused.append("text_field")
    if given := next((name for name in unused if getattr(task, name) is not None), None):
        raise UserError(f"{section}.{given} has no effect, since the files hold labeled examples. Leave it out.")


def _sample(items: Sequence[Item], count: int) -> list[Item]:
    """Return the same sample every time. The head of a file would not do, as it is often sorted by label or subject."""
    return [items[index] for index in sorted(random.Random(0).sample(range(len(items)), min(count, len(items))))]


def _select(metrics: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: metrics[name] for name in names if name in metrics}


def _prepare_choices(section: str, task: ChoiceTask, scorer: Scorer) -> PreparedTask:
    solved = read_questions(task, PromptSpec(task.template, task.choices, section))
    if task.shots >= len(solved):
        raise UserError(f"{section}.shots={task.shots} needs more than its {len(solved)} questions. Lower it.")
    questions = _sample(solved, task.max_examples)
    return PreparedTask(
        json_hash(solved),
        lambda: _select(answer_questions(scorer, questions, solved, task.shots, seed=0).metrics, _CHOICE_METRICS),
    )


def _prepare_text(section: str, task: TextTask, model: PretrainedModel) -> PreparedTask:
    corpus = locate(task, section, [f"{section}.{name}" for name in task.model_fields_set])
    scorer = TextScorer(model, inference_config(model, (), ()), corpus, max_tokens=task.max_tokens)
    fingerprint = json_hash([[len(ids), int(ids.sum())] for ids in scorer.text.documents])
    return PreparedTask(fingerprint, lambda: _select(scorer.score(), _TEXT_METRICS))


def _prepare_probe(section: str, task: ProbeTask, model: PretrainedModel) -> PreparedTask:
    reading = task.model_dump(include=FilesConfig.model_fields.keys() - {"files"}, exclude_none=True)
    columns = task.model_dump(include={"label", "texts"}, exclude_none=True)
    overrides = as_overrides({"data": reading}) if reading else []
    overrides += as_overrides({"objective": columns}) if columns else []
    prober = Prober(model, task.task, task.files or (), overrides, [model.config.model.layers])
    splits = [_sample(prober.read(files, section), task.max_examples) for files in (task.files or (), task.dev)]
    return PreparedTask(json_hash(repr(splits)), lambda: prober.score_one_layer(splits))


def _prepare_samples(model: PretrainedModel) -> PreparedTask:
    settings, live = model.config.downstream, model.live
    assert live is not None
    generator = make_generator(
        TrainedModel(model.config, model.require_tokenizer(), {}, model.step, model.vocab_size, model), "auto"
    )
    requests = {}
    for prompt in settings.prompts:
        fills_masks = isinstance(generator, MaskFillingGenerator) and generator.has_masks(prompt)
        if isinstance(generator, MaskFillingGenerator) and not fills_masks and model.model.noise is None:
            raise UserError(f"a masked LM only fills masks, and {prompt!r} has no {generator.codec.mask}. Add one.")
        requests[prompt] = Request(max_new_tokens=None if fills_masks else settings.max_new_tokens)

    def run() -> dict[str, str]:
        _, _, weights = model.open_complete()
        with generator.device_model.borrowing(live.select(weights.shapes, model.model), live.mesh):
            return {prompt: generator([prompt], None, request, None)[0].text for prompt, request in requests.items()}

    return PreparedTask("", run)
