"""A trained model, wherever it is kept, and which of its weights another model can use."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from blankverse.configs.equivalence import diff_models, format_settings
from blankverse.configs.model import CONTEXT_KEYS, ModelConfig
from blankverse.configs.schema import Config, ObjectiveConfig
from blankverse.data_pipeline.batches import batch_fields
from blankverse.data_pipeline.tokenizers.tokenizer import Framing, Tokenizer
from blankverse.errors import UserError
from blankverse.huggingface.families import KNOWN_TASKS
from blankverse.models.weights import Shapes, Weights, top_module, unpadded_shapes
from blankverse.objectives.protocols import get_addends, get_head_task, get_labels, get_parts
from blankverse.objectives.registry import Objective

if TYPE_CHECKING:
    from blankverse.checkpoint.metadata import RunMetadata
    from blankverse.objectives.device_half import DeviceHalf

_STANDARD_MODULES = {"backbone", "head", "task_head"}
_NEEDED_MASKS = {"encoder": {"full"}, "encoder-decoder": {"full", "causal"}}


@dataclass(frozen=True)
class PretrainedModel:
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
    """Returns every array in a run's checkpoint, for the models in `plugins.STANDALONE`."""
    objective_is_guessed: bool = False
    """From a Hugging Face model's head, since none of its files names one."""
    folder: Path | None = None
    """Where a Hugging Face model's files are."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """A Hugging Face model's generation defaults, as settings of its tokenizer."""
    metadata: "RunMetadata | None" = None
    """A run's."""
    store_fim: Mapping[str, Any] | None = None
    """The FIM settings of a rearranged store that it trained on."""

    @functools.cached_property
    def model(self) -> "DeviceHalf":
        """Its param_specs, with no values."""
        return Objective.of(self.config).device_half(self.vocab_size)

    @functools.cached_property
    def extra_modules(self) -> set[str]:
        """The model's attributes that have parameters, are not standard, and are not declared `training_only`."""
        from blankverse.models.parameters import AbstractModel

        modules = set(map(top_module, AbstractModel(self.model).param_specs))
        return modules - _STANDARD_MODULES - set(self.model.training_only)

    @functools.cached_property
    def _mask_kinds(self) -> frozenset[str]:
        from blankverse.objectives.introspection import mask_kinds

        objective = Objective.of(self.config)
        host = objective.host_half(self._own_tokenizer().with_special(objective.special_tokens))
        return mask_kinds(self.model, batch_fields(host), self.config.train.batch_size)

    @property
    def is_prefix_decoder(self) -> bool:
        """Whether it is a decoder that was trained with some bidirectional attention."""
        return self.config.model.stack == "decoder" and not self.objective_is_guessed and self._mask_kinds != {"causal"}

    def check_standard(self) -> None:
        """Refuse a model that its backbone and head, with the usual attention masks, would not compute."""
        from blankverse.objectives.introspection import modules_in_logits

        model, name = self.config.model, f"{self.name} is no standard {self.config.model.stack}"
        sides = 2 if model.stack == "encoder-decoder" else 1
        if self.extra_modules and (others := modules_in_logits(self.model, sides) & self.extra_modules):
            raise UserError(
                f"{name}: its logits depend on its {min(others)}. Use `blankverse eval` or `blankverse.load`."
            )
        # XLNet has an attention module of its own, and a T5 that tags has lost its decoder.
        is_traced = model.positions != "transformer-xl" and not (self.objective_is_guessed or get_labels(self.model))
        if is_traced and (needed := _NEEDED_MASKS.get(model.stack)) and not needed <= self._mask_kinds:
            raise UserError(
                f"{name}: it was trained with no {min(needed - self._mask_kinds)} attention mask. "
                "Use `blankverse eval` or `blankverse.load`."
            )

    def weights_for(self, model: "DeviceHalf") -> Weights:
        """Those that fit `model`, which has this architecture. Another task's head does not, whatever its names."""
        from blankverse.models.parameters import AbstractModel

        shapes = unpadded_shapes(AbstractModel(model).param_specs, self.vocab_size)
        own = self.model
        theirs = unpadded_shapes(AbstractModel(own).param_specs, self.vocab_size)
        is_alike = type(own) is type(model) or (own.task is not None and own.task == model.task)
        if not is_alike or get_labels(own) != get_labels(model):
            kept = {"backbone", "head"} if _share_a_head(own, model) else {"backbone"}
            shapes = {name: shape for name, shape in shapes.items() if top_module(name) in kept}
        if any(name.startswith("backbone.decoder.") and name not in theirs for name in shapes):
            raise UserError(
                f"{self.name} has lost its decoder to a task that needs none. Use the model that it came from."
            )
        # Heads of another kind or number may have some of the same names.
        for module in set(map(top_module, shapes)) - {"backbone"}:
            if any(top_module(name) == module for name, _ in shapes.items() ^ theirs.items()):
                shapes = {name: shape for name, shape in shapes.items() if top_module(name) != module}
        addends = {name: addend for name, addend in get_addends(own).items() if name in shapes and addend not in shapes}
        # A backbone is opened whole, though a model may use its encoder alone.
        spare = {name: shape for name, shape in theirs.items() if top_module(name) == "backbone" and name not in shapes}
        weights = self.open_weights(shapes | spare | {addend: shapes[name] for name, addend in addends.items()})
        return weights.without(spare).folded(addends)

    def check_architecture(self, model: ModelConfig) -> None:
        own = {key: value for key, value in diff_models(model, self.config.model).items() if key not in CONTEXT_KEYS}
        own |= {"preset": self.config.model.preset} if model.task_head != self.config.model.task_head else {}
        if own:
            raise UserError(
                f"{self.name} has {format_settings(own)}, which its weights cannot change. Leave that setting out."
            )

    def tokenizer_for(self, objective: Objective) -> Tokenizer:
        """Its tokenizer with the objective's special tokens, for which the model must already have rows."""
        tokenizer = self._own_tokenizer().with_special(objective.special_tokens)
        if len(tokenizer) > self.vocab_size:
            raise UserError(
                f"{self.name} has {self.vocab_size:,} embeddings, but its tokenizer has {len(tokenizer):,} tokens with "
                "those that the objective needs. Train them first, with model.init_from."
            )
        return tokenizer

    def tokenizer_and_framing(self) -> tuple[Tokenizer, Framing]:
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

    def open_complete(self) -> tuple[Objective, Tokenizer, Weights]:
        """For using the model as it is. Only what served training alone may be missing."""
        objective, model = Objective.of(self.config), self.model
        weights = self.weights_for(model)
        self.require_weights(model, weights, but=model.training_only)
        return objective, self._own_tokenizer(), weights.folded(get_addends(model))

    def require_weights(self, model: "DeviceHalf", weights: Weights, but: tuple[str, ...] = ()) -> None:
        from blankverse.models.parameters import AbstractModel

        missing = {top_module(name) for name in AbstractModel(model).param_specs if name not in weights.shapes} - set(
            but
        )
        if missing:
            raise UserError(
                f"{self.name} has no weights for the {' or '.join(sorted(missing))} that objective.name="
                f"{self.config.objective.name} needs. Train one first, with model.init_from={self.name}."
            )

    def part(self, name: str) -> "PretrainedModel":
        """A second model that the objective trains beside the first."""
        model = self.model
        weights = self.weights_for(model)
        part = get_parts(model).get(name)
        if part is None:
            others = f"It has: {', '.join(get_parts(model))}." if get_parts(model) else "Leave --part out."
            raise UserError(f"objective.name={self.config.objective.name} trains no part named {name}. {others}")
        self.require_weights(model, weights)

        def renamed(wanted: Shapes) -> Weights:
            return Weights(wanted, lambda name, layer: weights.read(part.parameter(name), layer))

        config = self.config.model_copy(update={"model": part.model, "objective": ObjectiveConfig(name=part.objective)})
        return dataclasses.replace(self, config=config, open_weights=renamed)


def _share_a_head(one: "DeviceHalf", other: "DeviceHalf") -> bool:
    """Whether the `head` of one serves the other. Where a task is unknown, the heads' classes decide."""
    tasks = {get_head_task(model) for model in (one, other)}
    if tasks <= set(KNOWN_TASKS):
        return len(tasks) == 1
    return type(getattr(one, "head", None)) is type(getattr(other, "head", None))
