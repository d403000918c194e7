"""What a `MODEL` names: a run, one of its checkpoints, a Hugging Face folder or a hub name. Opening needs no JAX."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from blankverse.configs.baselines import is_baseline
from blankverse.configs.data import DataConfig
from blankverse.configs.model import CONTEXT_KEYS, ModelConfig, differences, spell
from blankverse.configs.schema import Config, ObjectiveConfig
from blankverse.data_pipeline.tokenizers.tokenizer import Framing, Tokenizer
from blankverse.errors import UserError
from blankverse.files import is_remote, to_path
from blankverse.huggingface.extras import Extras
from blankverse.huggingface.reading import Published
from blankverse.models.weights import Shapes, Weights, module_of, unpadded_shapes
from blankverse.objectives.registry import OBJECTIVE_OF_TASK, TASKS, Objective, objectives
from blankverse.trainer.run_folder import RunFolder, as_checkpoint
from blankverse.trainer.saved_step import SavedStep

if TYPE_CHECKING:
    from blankverse.objectives.device_half import DeviceHalf

Result = TypeVar("Result")


@dataclass(frozen=True)
class Source:
    name: str
    config: Config
    """A run's own. A Hugging Face model's has its architecture, and the objective that fits its head."""
    tokenizer: Tokenizer | None
    vocab_size: int
    open_weights: Callable[[Shapes], Weights]
    base_model: str | None = None
    """Its name on the hub, or that of the model that it descends from."""
    step: int | None = None
    history: Mapping[str, float] = field(default_factory=dict)
    """A run's counts, and its last figures up to `step`."""
    arrays: Callable[[], dict[str, np.ndarray]] = dict
    """Everything in a run's checkpoint, which is how a baseline is read."""

    def weights_for(self, model: "DeviceHalf") -> Weights:
        """Those that fit `model`, which has this architecture. Another task's head does not, whatever its names."""
        from blankverse.models.parameters import Blueprint

        shapes = unpadded_shapes(Blueprint(model).declarations, self.vocab_size)
        own = Objective.of(self.config).device_half(self.vocab_size)
        theirs = unpadded_shapes(Blueprint(own).declarations, self.vocab_size)
        is_alike = type(own) is type(model) or (own.task is not None and own.task == model.task)
        if not is_alike or own.labels != model.labels:
            kept = {"backbone", *["head"] * ((model.head_task or "") == (own.head_task or own.task))}
            shapes = {name: shape for name, shape in shapes.items() if module_of(name) in kept}
        if any(name.startswith("backbone.decoder.") and name not in theirs for name in shapes):
            raise UserError(
                f"{self.name} has lost its decoder to a task that needs none. Use the model that it came from."
            )
        for module in model.exported_beside:  # Heads of another kind or number may have some of the same names.
            if any(module_of(name) == module for name, _ in shapes.items() ^ theirs.items()):
                shapes = {name: shape for name, shape in shapes.items() if module_of(name) != module}
        addends = {name: addend for name, addend in own.addends().items() if name in shapes and addend not in shapes}
        # A backbone is opened whole, though a model may use its encoder alone.
        spare = {name: shape for name, shape in theirs.items() if module_of(name) == "backbone" and name not in shapes}
        weights = self.open_weights(shapes | spare | {addend: shapes[name] for name, addend in addends.items()})
        return weights.without(spare).folded(addends)

    def check_architecture(self, model: ModelConfig) -> None:
        own = {key: value for key, value in differences(model, self.config.model).items() if key not in CONTEXT_KEYS}
        if own:
            raise UserError(f"{self.name} has {spell(own)}, which its weights cannot change. Leave that setting out.")

    def tokenizer_for(self, objective: Objective) -> Tokenizer:
        """Its tokenizer with the objective's special tokens, for which the model must already have rows."""
        tokenizer = self._own_tokenizer().with_special(objective.special_tokens)
        if len(tokenizer) > self.vocab_size:
            raise UserError(
                f"{self.name} has {self.vocab_size:,} embeddings, but its tokenizer has {len(tokenizer):,} tokens with "
                "those that the objective needs. Train them first, with model.init_from."
            )
        return tokenizer

    def framed(self) -> tuple[Tokenizer, Framing]:
        """A run's texts are framed as it trained on them. A Hugging Face model keeps its own framing."""
        tokenizer, objective = self._own_tokenizer(), Objective.of(self.config)
        if self.step is None and tokenizer.framing is not None:
            return tokenizer, tokenizer.framing
        tokenizer = self.tokenizer_for(objective)
        return tokenizer, objective.host_half(tokenizer).framing

    def _own_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise UserError(f"{self.name} has no tokenizer. Add its tokenizer.json to the folder.")
        return self.tokenizer

    def complete(self) -> tuple[Objective, Tokenizer, Weights]:
        """For using the model as it is. Only what served training alone may be missing."""
        objective = Objective.of(self.config)
        model = objective.device_half(self.vocab_size)
        weights = self.weights_for(model)
        self.require(model, weights, but=model.training_only)
        return objective, self._own_tokenizer(), weights.folded(model.addends())

    def require(self, model: "DeviceHalf", weights: Weights, but: tuple[str, ...] = ()) -> None:
        from blankverse.models.parameters import Blueprint

        missing = {module_of(name) for name in Blueprint(model).declarations if name not in weights.shapes} - set(but)
        if missing:
            raise UserError(
                f"{self.name} has no weights for the {' or '.join(sorted(missing))} that objective.name="
                f"{self.config.objective.name} needs. Train one first, with model.init_from={self.name}."
            )

    def part(self, name: str) -> "Source":
        """A second model that the objective trains beside the first."""
        model = Objective.of(self.config).device_half(self.vocab_size)
        weights = self.weights_for(model)
        part = model.parts().get(name)
        if part is None:
            others = f"It has: {', '.join(model.parts())}." if model.parts() else "Leave --part out."
            raise UserError(f"objective.name={self.config.objective.name} trains no part named {name}. {others}")
        self.require(model, weights)

        def renamed(wanted: Shapes) -> Weights:
            return Weights(wanted, lambda name, layer: weights.read(part.parameter(name), layer))

        config = self.config.model_copy(update={"model": part.model, "objective": ObjectiveConfig(name=part.objective)})
        return dataclasses.replace(self, config=config, open_weights=renamed)


def using(name: str | Path, step: int | None, work: Callable[[Source], Result]) -> Result:
    """Do `work` on a model. Unless a step is named, a run's is its best, or else the latest that proves readable."""
    path = to_path(name)
    if step is None and (checkpoint := as_checkpoint(path)):
        folder, step = checkpoint
        return folder.newest_readable([step], lambda step: work(_saved(str(name), folder, path, step)))[1]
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
    return folder.newest_readable(
        sorted(steps, key=lambda one: one == best) if step is None else [step],
        lambda step: work(_saved(str(name), folder, folder.checkpoints / str(step), step)),
    )[1]


def architecture_of(init_from: str, run_dir: str) -> dict[str, Any]:
    """A run that has begun knows its own, and so resumes when the model that it started from is out of reach."""
    folder = RunFolder(run_dir)
    if folder.saved_steps():
        model = folder.read_record().config.model
        if model.init_from == init_from:
            return model.architecture()

    def of(source: Source) -> dict[str, Any]:
        if is_baseline(source.config):
            raise UserError(f"{init_from} is a {source.config.objective.name} run, and has no weights for a network.")
        return source.config.model.architecture()

    try:
        return using(init_from, None, of)
    except UserError as error:
        raise UserError(f"model.init_from: {error}") from None


def _saved(name: str, folder: RunFolder, path: Path, step: int) -> Source:
    saved = SavedStep(path)
    config, tokenizer = saved.record.config, saved.record.tokenizer
    config = config if is_baseline(config) else config.model_copy(update={"model": config.sized_model()})
    history = folder.last_figures(step) | saved.record.counters | {"step": step}
    return Source(
        name,
        config,
        tokenizer,
        config.model.vocab_size(len(tokenizer)),
        saved.weights,
        saved.record.base_model,
        step,
        history,
        saved.arrays,
    )


def _published(name: str) -> Source:
    published = Published.open(name)
    model, extra = published.model, Extras.find(published.repository, objectives() | TASKS)
    usual = ObjectiveConfig(name=published.objective or OBJECTIVE_OF_TASK[published.family.task])
    data = DataConfig(seq_len=max(4, min(model.max_positions or 512, 512)))
    config = Config(model=model, objective=extra.objective if extra else usual, data=data)

    if extra is not None:
        try:
            Objective.of(config)
        except UserError as error:
            raise extra.refusal(error) from None

    def weights(wanted: Shapes) -> Weights:
        if extra is None:
            return published.weights(wanted)
        return extra.added_to(published.as_class_for(Objective.of(config).device_class.task).weights(wanted), wanted)

    return Source(name, config, published.tokenizer(), model.vocab_size(0), weights, published.repository.hub_name)
