"""What a `MODEL` names: a run, one of its checkpoints, a Hugging Face folder or a hub name. Opening needs no JAX."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from blankverse import plugins
from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.checkpoint.reader import CheckpointReader
from blankverse.checkpoint.run_folder import RunFolder, parse_checkpoint_path
from blankverse.configs.data import DataConfig
from blankverse.configs.schema import Config, ObjectiveConfig
from blankverse.errors import UserError
from blankverse.huggingface.extras import Extras
from blankverse.huggingface.inheritance import read_defaults
from blankverse.huggingface.reader import HFCheckpoint
from blankverse.models.weights import Shapes, Weights
from blankverse.objectives.registry import OBJECTIVE_OF_TASK, Objective, objectives
from blankverse.plugins import TASKS
from blankverse.storage.files import is_remote, to_path

Result = TypeVar("Result")


def with_model(name: str | Path, step: int | None, work: Callable[[PretrainedModel], Result]) -> Result:
    """Do `work` on a model. Unless a step is named, a run's is its best, or else the latest that proves readable."""
    path = to_path(name)
    if step is None and (checkpoint := parse_checkpoint_path(path)):
        folder, step = checkpoint
        return folder.read_newest([step], lambda step: work(_saved(str(name), folder, path, step)))[1]
    folder = RunFolder(path)
    steps = folder.saved_steps()
    if not steps:
        if is_remote(path) or (path.is_dir() and not (path / "config.json").exists()):
            raise UserError(f"{name} has no checkpoint and no config.json. Name a run or a Hugging Face folder.")
        if step is not None:
            raise UserError(f"--step picks a checkpoint of a run, and {name} is not a run that has any.")
        return work(_published(str(name)))
    if step is not None and step not in steps:
        raise UserError(f"{name} has no checkpoint of step {step}. It has: {', '.join(map(str, steps))}.")
    best = folder.best_step(steps) if step is None else None
    return folder.read_newest(
        sorted(steps, key=lambda one: one == best) if step is None else [step],
        lambda step: work(_saved(str(name), folder, folder.checkpoints / str(step), step)),
    )[1]


def read_architecture(init_from: str, run_dir: str) -> dict[str, Any]:
    """A run that has begun knows its own, and so resumes when the model that it started from is out of reach."""
    folder = RunFolder(run_dir)
    if folder.saved_steps():
        model = folder.read_metadata().config.model
        if model.init_from == init_from:
            return model.architecture()

    def of(source: PretrainedModel) -> dict[str, Any]:
        if source.config.objective.name in plugins.STANDALONE:
            raise UserError(f"{init_from} is a {source.config.objective.name} run, and has no weights for a network.")
        return source.config.model.architecture()

    try:
        return with_model(init_from, None, of)
    except UserError as error:
        raise UserError(f"model.init_from: {error}") from None


def _saved(name: str, folder: RunFolder, path: Path, step: int) -> PretrainedModel:
    saved = CheckpointReader(path)
    config, tokenizer = saved.metadata.config, saved.metadata.tokenizer
    if config.objective.name not in plugins.STANDALONE:
        config = config.model_copy(update={"model": config.sized_model()})
    history = folder.latest_metrics(step) | saved.metadata.counters | {"step": step}
    return PretrainedModel(
        name,
        config,
        tokenizer,
        config.model.vocab_size(len(tokenizer)),
        saved.weights,
        saved.metadata.base_model,
        step,
        history,
        saved.arrays,
        metadata=saved.metadata,
        store_fim=saved.metadata.origin.store_fim,
    )


def _published(name: str) -> PretrainedModel:
    published = HFCheckpoint.open(name)
    model, extra = published.model, Extras.find(published.repository, objectives() | TASKS)
    usual = ObjectiveConfig(name=published.objective or OBJECTIVE_OF_TASK[published.family.task])
    data = DataConfig(seq_len=max(4, min(model.max_positions or 512, 512)))
    config = Config(model=model, objective=extra.objective if extra else usual, data=extra.data if extra else data)

    if extra is not None:
        try:
            Objective.of(config)
        except UserError as error:
            raise extra.refusal(error) from None

    def weights(wanted: Shapes) -> Weights:
        if extra is None:
            return published.weights(wanted)
        return extra.added_to(published.as_class_for(Objective.of(config).device_class.task).weights(wanted), wanted)

    repository, defaults = published.repository, read_defaults(published.repository, model)
    return PretrainedModel(
        name,
        config,
        published.tokenizer(defaults),
        model.vocab_size(0),
        weights,
        repository.hub_name,
        objective_is_guessed=extra is None,
        folder=repository.folder,
        defaults=defaults,
        store_fim=extra.store_fim if extra else None,
    )
