"""Hyperparameter transfer across width (muP, Yang et al., 2022) and depth (CompleteP, Dey et al., 2025).

The papers put multipliers in the forward pass. Here a parameter is stored with its multiplier already folded in, and
the optimizer makes up for that. Training is the same up to rounding, and every checkpoint is a standard model.

No objective declares how its parameters scale. The model is built again at twice the width and at twice the depth,
which allocates nothing, to see which dimensions grow and how each initial value already depends on them.
"""

import functools
import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass
from typing import Literal, Self, TypeVar

from flax import nnx

from blankverse.configs.model import ModelConfig
from blankverse.configs.schema import Config
from blankverse.errors import UserError
from blankverse.models.block import Block, MultiHeadAttention
from blankverse.models.heads import VocabularyHead
from blankverse.models.layers import Norm
from blankverse.models.parameters import AbstractModel, Params, ParamSpec
from blankverse.models.positions import Sinusoids
from blankverse.models.stack import Stack
from blankverse.models.xlnet import XLNetAttention
from blankverse.objectives.device_half import DeviceHalf
from blankverse.objectives.protocols import Drafter
from blankverse.objectives.registry import Objective

Model = AbstractModel[DeviceHalf]
Module = TypeVar("Module", bound=nnx.Module)
Kind = Literal["hidden", "output", "vector", "fixed"]
"""What grows with the width: both sides of a matrix, only its inputs, some other dimension, or nothing."""


@dataclass(frozen=True)
class Scale:
    """One parameter's factors, as the papers give them. Its stored value is `multiplier` times theirs."""

    init: float = 1.0
    """On the initial values that the model would otherwise have."""
    multiplier: float = 1.0
    rate: float = 1.0
    """On the learning rate. The weight decay is divided by it, so that the decay in a step is unchanged."""
    epsilon: float = 1.0

    def __mul__(self, other: "Scale") -> "Scale":
        return Scale(*map(operator.mul, astuple(self), astuple(other)))


Rules = Iterator[tuple[str, Scale]]
"""Scales, each with the name of a parameter or of a module to whose parameters it applies."""


@dataclass(frozen=True)
class Parametrization:
    """The scale of each parameter. The standard parametrization has none, and adds nothing to a traced program."""

    scales: tuple[tuple[str, Scale], ...] = ()

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Derive the scales from `mup`, and raise `UserError` if the model has no place for a multiplier."""
        mup, size = config.mup, config.model
        if mup.base_width is None:
            return cls()
        model, wider = _build(config, size), _build(config, _double_width(size))
        kinds = {name: _classify(spec, wider.trainable[name]) for name, spec in model.trainable.items()}
        ratio = size.width / mup.base_width
        rules = [
            *_base_init_rules(model, wider, ratio),
            *_width_rules(model, kinds, ratio, uses_muon=config.optimizer.name == "muon"),
            *_head_rules(model, wider, kinds, ratio),
            *_attention_rules(model, mup.attention_multiplier),
        ]
        if mup.base_layers is not None:
            deeper, ratio = _build(config, _double_depth(size)), size.layers / mup.base_layers
            rules += [*_base_init_rules(model, deeper, ratio), *_depth_rules(model, deeper, ratio)]

        def combine(name: str) -> Scale:
            return functools.reduce(operator.mul, (scale for path, scale in rules if _is_within(name, path)), Scale())

        return cls(tuple((name, combine(name)) for name in model.trainable))

    def scale_initial(self, variables: Params) -> Params:
        """Turn a standard model's initial values into this one's."""
        return _multiply(variables, {name: scale.init * scale.multiplier for name, scale in self.scales})

    def scale_gradient(self, gradient: Params) -> Params:
        """Return the gradient that a model with explicit multipliers would have. This is the one that is clipped."""
        return _multiply(gradient, {name: scale.multiplier for name, scale in self.scales})

    def scale_for_epsilon(self, gradient: Params) -> Params:
        """Divide a gradient by its factor on epsilon. To Adam, that is the same as multiplying epsilon."""
        return _multiply(gradient, {name: 1 / scale.epsilon for name, scale in self.scales})

    def scale_update(self, update: Params) -> Params:
        """Turn the optimizer's update, before weight decay, into that of the stored values."""
        return _multiply(update, {name: scale.rate * scale.multiplier for name, scale in self.scales})


STANDARD = Parametrization()


def _base_init_rules(model: Model, doubled: Model, ratio: float) -> Rules:
    """Recover the base model's initial sizes, taking each to be a power of the width or the depth."""
    for name, spec in model.trainable.items():
        if size := _initial_size(spec):
            yield name, Scale(init=ratio ** -math.log2(_initial_size(doubled.trainable[name]) / size))


def _width_rules(model: Model, kinds: Mapping[str, Kind], ratio: float, *, uses_muon: bool) -> Rules:
    for name, kind in kinds.items():
        if kind != "fixed":
            yield name, Scale(epsilon=1 / ratio)
        if kind == "output":
            yield name, Scale(multiplier=1 / ratio)
        if kind == "hidden":
            # The spectral norm of Adam's update grows as the width, and that of Muon's as its square root.
            is_orthogonalized = uses_muon and model.trainable[name].role == "matrix"
            yield name, Scale(init=ratio**-0.5, rate=ratio ** (-0.5 if is_orthogonalized else -1))


def _head_rules(model: Model, wider: Model, kinds: Mapping[str, Kind], ratio: float) -> Rules:
    """Scale the logits of a tied head through the norm that feeds it, since its table is also an input."""
    wider_heads = _find(wider.module, VocabularyHead)
    for path, head in _find(model.module, VocabularyHead).items():
        # `scale_output` must keep the factor that it has at the base width.
        multiplier = ratio**0.5 if head.config.scale_output else 1.0
        if head.table is not None:
            yield f"{path}.table", Scale(multiplier=multiplier)
            continue
        if wider_heads[path].config.embedding_size > head.config.embedding_size:
            multiplier /= ratio
        for norm in [f"{path}.norm"] if head.norm is not None else _final_norms(model, head.config, kinds):
            yield norm, Scale(multiplier=multiplier)


def _final_norms(model: Model, config: ModelConfig, kinds: Mapping[str, Kind]) -> list[str]:
    """Return the final norms that feed a tied head, and refuse a model in which they would scale anything else."""
    half = model.module
    drafts = half.draft_stacks if isinstance(half, Drafter) else ()
    last = "backbone.encoder" if config.stack == "encoder" else "backbone.decoder"
    stacks = {path: stack for path, stack in _find(half, Stack).items() if path == last or stack in drafts}
    readers = [name for name, kind in kinds.items() if kind in ("hidden", "output")]
    if not stacks or any(stack.final_norm is None for stack in stacks.values()):
        cause = "this model has no final norm"
    elif others := [name for name in readers if not any(_is_within(name, path) for path in ("backbone", *stacks))]:
        cause = f"{others[0]} may read that norm too"
    else:
        return [f"{path}.final_norm" for path in stacks]
    raise UserError(
        f"mup.base_width scales the logits of a tied head through the norm that feeds it, and {cause}. "
        "Set model.tied_head=false, or leave out mup.base_width."
    )


def _attention_rules(model: Model, attention_multiplier: float) -> Rules:
    """Divide the scores by the head width. The base model does too, so a wider one may have more heads or wider."""
    for path, attention in _find(model.module, MultiHeadAttention).items():
        size, is_scaled = attention.config.head_size, attention.config.scale_attention
        queries = ["query" if attention.query_norm is None else "query_norm"]
        if isinstance(attention, XLNetAttention):
            queries += [f"relative.{term}_bias" for term in ("content", "distance", "type")]
        for name in queries:
            yield f"{path}.{name}", Scale(multiplier=attention_multiplier * size ** (-0.5 if is_scaled else -1))
        if not is_scaled:  # The multiplier takes the place of the queries' smaller initial values.
            yield f"{path}.query.kernel", Scale(init=size**0.5)


def _depth_rules(model: Model, deeper: Model, ratio: float) -> Rules:
    deeper_stacks = _find(deeper.module, Stack)
    for stack_path, stack in _find(model.module, Stack).items():
        if deeper_stacks[stack_path].depth == stack.depth:
            continue
        for group, block in _find(stack, Block).items():
            path, config = f"{stack_path}.{group}", block.config
            for output in (
                "attention.output",
                "cross_attention.output",
                "ffn.down",
                "ffn.experts.down",
                "ffn.shared.down",
            ):
                yield f"{path}.{output}", Scale(multiplier=1 / ratio)
            # A branch's gradient shrinks with its multiplier, unless it is a sum over shared layers.
            in_branch = Scale(epsilon=1.0 if config.shared_layers else 1 / ratio)
            for name, child in nnx.iter_children(block):
                # A post-norm is on the residual stream itself, where the updates of all the layers add up.
                is_on_stream = isinstance(child, Norm) and config.norm_position == "post"
                yield f"{path}.{name}", Scale(rate=1 / ratio) if is_on_stream else in_branch


def _classify(spec: ParamSpec, wider: ParamSpec) -> Kind:
    grows = [after > before for before, after in zip(spec.shape, wider.shape, strict=True)]
    if not any(grows):
        return "fixed"
    if spec.role in ("matrix", "head") and grows[-2:] == [True, True]:
        return "hidden"
    # A matrix has its inputs first, and a head may have them on either side.
    return "output" if spec.role == "head" or (spec.role == "matrix" and not grows[-1]) else "vector"


def _double_width(model: ModelConfig) -> ModelConfig:
    """Double the width and the number of heads. Embeddings that have a width of their own keep it."""
    sizes = {"width": model.width, "heads": model.heads, "kv_heads": model.num_kv_heads, "ffn_width": model.ffn_size}
    sizes |= {"expert_width": model.expert_size}
    embeddings = {"embedding_width": model.embedding_width if model.projects_embeddings else None}
    return model.model_copy(update={key: 2 * size for key, size in sizes.items()} | embeddings)


def _double_depth(model: ModelConfig) -> ModelConfig:
    return model.model_copy(update={"layers": 2 * model.layers, "decoder_layers": 2 * model.num_decoder_layers})


def _build(config: Config, model: ModelConfig) -> Model:
    # No scale depends on the vocabulary's size, so the tokenizer is not needed.
    return AbstractModel(Objective.of(config.model_copy(update={"model": model})).device_half(config.data.vocab_size))


def _find(root: nnx.Module, kind: type[Module]) -> dict[str, Module]:
    return {".".join(map(str, path)): module for path, module in nnx.iter_modules(root) if isinstance(module, kind)}


def _initial_size(spec: ParamSpec) -> float:
    return spec.mean.rms if isinstance(spec.mean, Sinusoids) else spec.std


def _is_within(name: str, path: str) -> bool:
    return f"{name}.".startswith(f"{path}.")


def _multiply(values: Params, factors: Mapping[str, float]) -> Params:
    return {name: value if factors.get(name, 1) == 1 else factors[name] * value for name, value in values.items()}
