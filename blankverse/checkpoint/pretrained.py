"""A stored model, from a run or from Hugging Face, and the rules for which of its weights another model can use."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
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
from blankverse.huggingface.families import known_tasks
from blankverse.models.weights import Shapes, Weights, top_module, unpadded_shapes
from blankverse.objectives.protocols import get_addends, get_head_task, get_labels, get_parts
from blankverse.objectives.registry import Objective

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from blankverse.checkpoint.metadata import RunMetadata
    from blankverse.kernels.attention.dispatch import Attention
    from blankverse.kernels.experts.grouped_matmul import GroupedBackend
    from blankverse.models.parameters import ParamSpec
    from blankverse.objectives.device_half import DeviceHalf

_STANDARD_MODULES = {"backbone", "head", "task_head"}
_NEEDED_MASKS = {"encoder": {"full"}, "encoder-decoder": {"full", "causal"}}


@dataclass
class LiveWeights:
    """The weights of a model in training, which stay on the run's mesh. The trainer lends `variables` between steps."""

    mesh: "Mesh"
    attention: "Attention"
    grouped_matmul: "GroupedBackend"
    variables: dict[str, Any] = field(default_factory=dict)

    def open_weights(self, wanted: Shapes) -> Weights:
        def read(name: str, layer: int | None) -> np.ndarray:
            raise NotImplementedError("the weights of a model in training are not copied to the host")

        return Weights(wanted, read)

    def select(self, names: Iterable[str], owner: "DeviceHalf") -> dict[str, Any]:
        """Return some of the variables of `owner`. One that is trained as a sum gets its addend, unless that is too."""
        chosen = {name: self.variables[name] for name in names}
        addends = {name: other for name, other in get_addends(owner).items() if name in chosen and other not in chosen}
        return chosen | {name: chosen[name] + self.variables[other] for name, other in addends.items()}


@dataclass(frozen=True)
class PretrainedModel:
    """A stored model whose weights have not been read yet.

    Attributes:
        name: The path or hub name under which it was opened.
        config: A run's config. For a Hugging Face model, its architecture and the objective that fits its head.
        tokenizer: Its tokenizer, if it has one.
        vocab_size: The number of classes that it predicts.
        open_weights: Opens those of the given parameters that are stored.
        base_model: Its name on the hub, or that of the model that it descends from.
        step: The step of a run's checkpoint.
        history: A run's counters, and its latest metrics up to `step`.
        arrays: Reads every array in a run's checkpoint, for the models in `plugins.STANDALONE`.
        objective_is_guessed: Whether the objective was inferred from a Hugging Face head, since no file names one.
        folder: The local folder of a Hugging Face model.
        defaults: A Hugging Face model's generation defaults, as tokenizer settings.
        metadata: A run's metadata.
        store_fim: The FIM settings of the token store that it trained on, if that was prepared with FIM.
        checkpoint: The folder of a run's checkpoint.
        open_ema: Opens the exponential moving average (EMA) of the parameters, if the checkpoint holds one.
        is_ema: Whether `open_weights` opens that EMA.
        members: The models whose average this is, if it is one. The other attributes describe one of them.
        live: The weights on the devices, if the model is in training.
    """

    name: str
    config: Config
    tokenizer: Tokenizer | None
    vocab_size: int
    open_weights: Callable[[Shapes], Weights]
    base_model: str | None = None
    step: int | None = None
    history: Mapping[str, float] = field(default_factory=dict)
    arrays: Callable[[], dict[str, np.ndarray]] = dict
    objective_is_guessed: bool = False
    folder: Path | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    metadata: "RunMetadata | None" = None
    store_fim: Mapping[str, Any] | None = None
    checkpoint: Path | None = None
    open_ema: Callable[[Shapes], Weights] | None = None
    is_ema: bool = False
    members: tuple["PretrainedModel", ...] = ()
    live: LiveWeights | None = None

    @functools.cached_property
    def model(self) -> "DeviceHalf":
        """The abstract model, which has parameter specs but no values."""
        return Objective.of(self.config).device_half(self.vocab_size)

    @functools.cached_property
    def extra_modules(self) -> set[str]:
        """The model's attributes that have parameters, are not standard, and are not declared `training_only`."""
        return set(map(top_module, get_param_specs(self.model))) - _STANDARD_MODULES - set(self.model.training_only)

    @functools.cached_property
    def _mask_kinds(self) -> frozenset[str]:
        from blankverse.objectives.introspection import mask_kinds

        objective = Objective.of(self.config)
        host = objective.host_half(self.require_tokenizer().with_special(objective.special_tokens))
        return mask_kinds(self.model, batch_fields(host), self.config.train.batch_size)

    @property
    def is_prefix_decoder(self) -> bool:
        """Whether it is a decoder that was trained with some bidirectional attention."""
        return self.config.model.stack == "decoder" and not self.objective_is_guessed and self._mask_kinds != {"causal"}

    def check_standard(self) -> None:
        """Refuse a model that its backbone and head, with the usual attention masks, would not compute."""
        from blankverse.objectives.introspection import modules_in_logits

        model = self.config.model
        name = f"{self.name} is not a standard {model.stack}"
        sides = 2 if model.stack == "encoder-decoder" else 1
        if self.extra_modules and (others := modules_in_logits(self.model, sides) & self.extra_modules):
            raise UserError(
                f"{name}: its logits depend on its {min(others)}. Use `blankverse eval` or `blankverse.load`."
            )
        # XLNet has an attention module of its own, and a fine-tuned encoder-decoder may have no decoder.
        is_traced = model.positions != "transformer-xl" and not (self.objective_is_guessed or get_labels(self.model))
        if is_traced and (needed := _NEEDED_MASKS.get(model.stack)) and not needed <= self._mask_kinds:
            raise UserError(
                f"{name}: it was trained with no {min(needed - self._mask_kinds)} attention mask. "
                "Use `blankverse eval` or `blankverse.load`."
            )

    def select_weights(self, model: "DeviceHalf") -> Weights:
        """Open the weights that `model`, which has this architecture, can use. Another task's head is left out."""
        shapes = unpadded_shapes(get_param_specs(model), self.vocab_size)
        own = self.model
        own_shapes = unpadded_shapes(get_param_specs(own), self.vocab_size)
        has_same_task = type(own) is type(model) or (own.task is not None and own.task == model.task)
        if not has_same_task or get_labels(own) != get_labels(model):
            kept = {"backbone", "head"} if _can_share_head(own, model) else {"backbone"}
            shapes = {name: shape for name, shape in shapes.items() if top_module(name) in kept}
        if any(name.startswith("backbone.decoder.") and name not in own_shapes for name in shapes):
            raise UserError(
                f"{self.name} was fine-tuned without its decoder, so it has no decoder weights. Use its base model."
            )
        # Heads of another kind or number may have some of the same names. A head that `own` lacks is still
        # looked for, since the files of a published masked LM often hold its pair head too.
        own_heads = set(map(top_module, own_shapes)) - {"backbone"}
        mismatched = own_heads & {top_module(name) for name, _ in shapes.items() ^ own_shapes.items()}
        shapes = {name: shape for name, shape in shapes.items() if top_module(name) not in mismatched}
        addends = {name: addend for name, addend in get_addends(own).items() if name in shapes and addend not in shapes}
        # The whole backbone is opened, although a model may use only its encoder.
        spare = {name: own_shapes[name] for name in own_shapes if top_module(name) == "backbone" and name not in shapes}
        weights = self.open_weights(shapes | spare | {addend: shapes[name] for name, addend in addends.items()})
        return weights.without(spare).folded(addends)

    def check_architecture(self, model: ModelConfig, adapted: ModelConfig | None = None) -> None:
        """Refuse settings that contradict the stored weights, or the `adapted` architecture that they are given."""
        stored = adapted or self.config.model
        own = {key: value for key, value in diff_models(model, stored).items() if key not in CONTEXT_KEYS}
        if model.task_head != stored.task_head:
            own["preset"] = stored.preset
        if own:
            raise UserError(
                f"{self.name} has {format_settings(own)}, which its weights cannot change. Leave that setting out."
            )

    def extend_tokenizer(self, objective: Objective) -> Tokenizer:
        """Return the tokenizer with the objective's special tokens, which must already have embeddings."""
        tokenizer = self.require_tokenizer().with_special(objective.special_tokens)
        # Other special tokens may have no embedding, as the image token has none in a text-only Gemma 3.
        if max(tokenizer.ordinary_ids[-1], *map(tokenizer.__getitem__, objective.special_tokens), 0) >= self.vocab_size:
            raise UserError(
                f"{self.name} has {self.vocab_size:,} embeddings, but its tokenizer has {len(tokenizer):,} tokens with "
                "those that the objective needs. Train them first, with model.init_from."
            )
        return tokenizer

    def tokenizer_and_framing(self) -> tuple[Tokenizer, Framing]:
        """Return the tokenizer and the special tokens around a text: a run's from training, or else its own."""
        tokenizer = self.require_tokenizer()
        objective = Objective.of(self.config)
        if self.step is None and tokenizer.framing is not None:
            return tokenizer, tokenizer.framing
        tokenizer = self.extend_tokenizer(objective)
        return tokenizer, objective.host_half(tokenizer).framing

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise UserError(f"{self.name} has no tokenizer. Add its tokenizer.json to the folder.")
        return self.tokenizer

    def open_complete(self) -> tuple[Objective, Tokenizer, Weights]:
        """Open the model for use as it is. Only modules that are `training_only` may be missing."""
        objective, model = Objective.of(self.config), self.model
        weights = self.select_weights(model)
        self.require_weights(model, weights, optional=model.training_only)
        return objective, self.require_tokenizer(), weights.folded(get_addends(model))

    def require_weights(self, model: "DeviceHalf", weights: Weights, optional: tuple[str, ...] = ()) -> None:
        """Refuse weights that lack any module of `model` other than the `optional` ones."""
        missing = {top_module(name) for name in get_param_specs(model) if name not in weights.shapes} - set(optional)
        if missing:
            raise UserError(
                f"{self.name} has no weights for the {' or '.join(sorted(missing))} that objective.name="
                f"{self.config.objective.name} needs. Train one first, with model.init_from={self.name}."
            )

    def select_ema(self) -> "PretrainedModel":
        """Return the model with the exponential moving average in place of its weights."""
        if self.open_ema is None:
            raise UserError(
                f"--ema: {self.checkpoint or self.name} has no moving average of its weights. Only a network that is "
                "trained with train.ema_decay keeps one. Train with that, or leave --ema out."
            )
        return dataclasses.replace(self, open_weights=self.open_ema, is_ema=True)

    def select_part(self, name: str) -> "PretrainedModel":
        """Return a second model that the objective trains beside the main one, such as ELECTRA's generator."""
        model = self.model
        weights = self.select_weights(model)
        part = get_parts(model).get(name)
        if part is None:
            others = f"It has: {', '.join(get_parts(model))}." if get_parts(model) else "Leave --part out."
            raise UserError(f"objective.name={self.config.objective.name} trains no part named {name}. {others}")
        self.require_weights(model, weights)

        def open_weights(wanted: Shapes) -> Weights:
            return Weights(wanted, lambda name, layer: weights.read(part.parameter(name), layer))

        config = self.config.model_copy(update={"model": part.model, "objective": ObjectiveConfig(name=part.objective)})
        return dataclasses.replace(self, config=config, open_weights=open_weights)


def get_param_specs(model: "DeviceHalf") -> "dict[str, ParamSpec]":
    from blankverse.models.parameters import AbstractModel  # It imports JAX, which opening a model does not need.

    return AbstractModel(model).param_specs


def _can_share_head(one: "DeviceHalf", other: "DeviceHalf") -> bool:
    """Return whether the `head` of one model fits the other. If a task is unknown, the heads' classes decide."""
    tasks = {get_head_task(model) for model in (one, other)}
    if tasks <= known_tasks():
        return len(tasks) == 1
    return type(getattr(one, "head", None)) is type(getattr(other, "head", None))
