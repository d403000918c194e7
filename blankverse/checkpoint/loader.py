"""Opening a `MODEL`, without JAX: a run, one of its checkpoints, a Hugging Face folder or a hub name."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from blankverse import plugins
from blankverse.checkpoint.adaptation import adapt_architecture
from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.checkpoint.reader import CheckpointReader
from blankverse.checkpoint.run_folder import RunFolder, parse_checkpoint_path
from blankverse.configs.data import DataConfig
from blankverse.configs.schema import Config, ObjectiveConfig
from blankverse.configs.timeline import Timeline
from blankverse.configs.validation import Tree
from blankverse.data_pipeline.tokenizers.loader import read_tokenizer
from blankverse.errors import UserError
from blankverse.huggingface.extras import Extras
from blankverse.huggingface.inheritance import read_defaults
from blankverse.huggingface.reader import HFCheckpoint
from blankverse.models.weights import Shapes, Weights
from blankverse.objectives.alignment import AlignmentSettings, inherit_shift
from blankverse.objectives.registry import OBJECTIVE_OF_TASK, Objective, get_host_class, objectives
from blankverse.storage.files import is_remote, to_path

Result = TypeVar("Result")


def with_model(name: str | Path, step: int | None, work: Callable[[PretrainedModel], Result]) -> Result:
    """Open a model and return `work(model)`.

    Unless a step is given, a run's model is its best checkpoint, or else its latest. Weights are read lazily, so
    corruption may come to light during `work`, which is then called again with the next checkpoint.
    """
    path = to_path(name)
    if step is None and (checkpoint := parse_checkpoint_path(path)):
        folder, step = checkpoint
        return folder.read_newest([step], lambda step: work(_open_checkpoint(str(name), folder, path, step)))[1]
    folder = RunFolder(path)
    steps = folder.saved_steps()
    if not steps:
        if is_remote(path) or (path.is_dir() and not (path / "config.json").exists()):
            raise UserError(f"{name} has no checkpoint and no config.json. Name a run or a Hugging Face folder.")
        if step is not None:
            raise UserError(f"--step selects a checkpoint of a run, but {name} is not a run with checkpoints.")
        return work(_open_hugging_face(str(name)))
    if step is None:
        best = folder.best_step(steps)
        steps.sort(key=lambda step: step == best)  # The last is tried first.
    elif step in steps:
        steps = [step]
    else:
        raise UserError(f"{name} has no checkpoint of step {step}. It has: {', '.join(map(str, steps))}.")
    return folder.read_newest(
        steps, lambda step: work(_open_checkpoint(str(name), folder, folder.checkpoints / str(step), step))
    )[1]


def read_inherited_settings(settings: Tree) -> Tree:
    """Return the defaults that a config, given by dotted key, takes from its `model.init_from`.

    They are the architecture, converted to the objective's stack, and whether predictions are shifted. A run stores
    them, so that it can resume without that model.
    """
    init_from, name = settings["model.init_from"], str(settings.get("objective.name", ObjectiveConfig().name))
    folder = RunFolder(str(settings.get("run.dir")))
    if folder.saved_steps() and (stored := folder.read_metadata().config).model.init_from == init_from:
        shift = stored.objective.model_dump(include={"shift"}) if stored.objective.name == name else {}
        return {"model": stored.model.architecture(), "objective": shift}
    try:
        source = with_model(init_from, None, lambda pretrained: pretrained)
        if (objective := source.config.objective.name) in plugins.STANDALONE:
            raise UserError(f"{init_from} is a {objective} run, and has no weights for a network.")
    except UserError as error:
        raise UserError(f"model.init_from: {error}") from None
    model = source.config.model
    if name in plugins.STANDALONE:
        return {"model": model.architecture()}
    host, named = get_host_class(name), settings.get("data.tokenizer")
    stack = str(settings.get("model.stack") or host.for_model(model).stack)
    adapted = adapt_architecture(source, stack, read_tokenizer(named) if isinstance(named, str) else None)
    shift = {}
    if issubclass(host.settings_schema, AlignmentSettings):
        shift = inherit_shift(host.settings_schema, Objective.of(source.config).settings, model.stack)
    return {"model": adapted.architecture(), "objective": shift}


def _open_checkpoint(name: str, folder: RunFolder, path: Path, step: int) -> PretrainedModel:
    reader = CheckpointReader(path)
    metadata = reader.metadata
    config = metadata.config
    if config.objective.name not in plugins.STANDALONE:
        config = Timeline(config).at(step).config
        config = config.model_copy(update={"model": config.sized_model()})
    return PretrainedModel(
        name,
        config,
        metadata.tokenizer,
        config.model.vocab_size(len(metadata.tokenizer)),
        reader.open_weights,
        base_model=metadata.base_model,
        step=step,
        history=folder.latest_metrics(step) | metadata.counters | {"step": step},
        arrays=reader.arrays,
        metadata=metadata,
        store_fim=metadata.origin.store_fim,
        checkpoint=path,
        open_ema=reader.open_ema if reader.has_ema else None,
    )


def _open_hugging_face(name: str) -> PretrainedModel:
    checkpoint = HFCheckpoint.open(name)
    model, repository = checkpoint.model, checkpoint.repository
    extras = Extras.find(repository, objectives() | plugins.TASKS)
    if extras is None:
        objective = ObjectiveConfig(name=checkpoint.objective or OBJECTIVE_OF_TASK[checkpoint.family.task])
        data = DataConfig(seq_len=max(4, min(model.max_positions or 512, 512)))
        config = Config(model=model, objective=objective, data=data)
    else:
        config = Config(model=model, objective=extras.objective, data=extras.data)
        try:
            Objective.of(config)
        except UserError as error:
            raise extras.mismatch_error(error) from None

    def open_weights(wanted: Shapes) -> Weights:
        if extras is None:
            return checkpoint.open_weights(wanted)
        task = Objective.of(config).device_class.task
        return extras.add_heads(checkpoint.with_task(task).open_weights(wanted), wanted)

    defaults = read_defaults(repository, model)
    return PretrainedModel(
        name,
        config,
        checkpoint.read_tokenizer(defaults),
        model.vocab_size(0),
        open_weights,
        base_model=repository.hub_name,
        objective_is_guessed=extras is None,
        folder=repository.folder,
        defaults=defaults,
        store_fim=extras.store_fim if extras else None,
    )
