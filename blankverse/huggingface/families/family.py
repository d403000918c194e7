"""What describes one Hugging Face class, in both directions."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from blankverse.configs.equivalence import describe_computation, diff_models, format_settings
from blankverse.configs.model import ModelConfig
from blankverse.configs.presets import PRESETS
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.errors import UserError
from blankverse.huggingface.weight_mapping import HEAD_TABLE, TOKENS, WeightMap, same

Json = Mapping[str, Any]

ACTIVATION_NAMES = {"gelu": "gelu", "gelu_tanh": "gelu_new", "relu": "relu", "silu": "silu"}
_ACTIVATIONS = {theirs: ours for ours, theirs in ACTIVATION_NAMES.items()} | {
    "gelu_python": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "swish": "silu",
}
_ASSUMED_BY_ALL: Json = {"per_layer_config": {}, "pruned_heads": {}, "tie_encoder_decoder": False}


class Key(NamedTuple):
    """A key of config.json that is one of our settings under another name."""

    name: str
    default: Any = ...
    """What the class assumes without it. With none, the file must have it."""


class SecondHead(NamedTuple):
    """What a class has beyond another of the same task."""

    ours: str
    """The device half's attribute."""
    theirs: str
    """One of its tensors, by which a file is known to hold it."""
    objective: str


class Family(ABC):
    """It expresses a model if the config that it writes reads back as that model. No list of limits can go stale."""

    model_type: str
    architecture: str
    auto_class: str
    task: str
    """Matches `DeviceHalf.task`."""
    prefix: str
    """What a file saved from the bare backbone leaves off its names."""
    embeddings: ClassVar[tuple[str, ...]]
    """The names of the token embeddings."""
    head: ClassVar[str | None]
    """The name of the output projection."""
    keys: ClassVar[Mapping[str, Key]]
    assumes: ClassVar[Json] = {}
    """Options of the class that our block lacks, each with the value at which it does nothing."""
    heads_divide_width: ClassVar[bool] = True
    more_token_roles: tuple[str, ...] = ()
    """Special tokens whose ids its config has, besides those that every class's has."""
    second_head: ClassVar[SecondHead | None] = None

    @abstractmethod
    def body(self, model: ModelConfig) -> list[WeightMap]:
        """The rules for all but the token embeddings and the output projection."""

    def table(self, model: ModelConfig) -> list[WeightMap]:
        if self.head is None or not model.tied_head:
            head = [] if self.head is None else same(HEAD_TABLE, self.head)
            return [*same(TOKENS, *self.embeddings), *self.body(model), *head]
        return [*same(TOKENS, *self.embeddings, self.head), *self.body(model)]

    def write(self, model: ModelConfig) -> dict[str, Any]:
        """Its part of config.json."""
        values = model.model_dump() | {"head_activation": model.activation} | describe_computation(model)
        return {
            key.name: ACTIVATION_NAMES[values[ours]] if ours.endswith("activation") else values[ours]
            for ours, key in self.keys.items()
        }

    def read(self, config: Json) -> dict[str, Any]:
        """Our settings, where they are not the preset's."""
        # transformers 5 applies `is_causal` to every layer, so no value of it suits an encoder-decoder.
        is_causal = {"causal-lm": True, "seq2seq-lm": None}.get(self.task, False)
        check_assumptions(config, {**_ASSUMED_BY_ALL, "is_causal": is_causal, **self.assumes})
        settings: dict[str, Any] = {"preset": self.model_type}
        for ours, key in self.keys.items():
            value = config.get(key.name, key.default)
            if value is ...:
                raise UserError(f"it has no {key.name}. Add it, or fetch the file again.")
            settings[ours] = activation_named(key.name, value) if ours.endswith("activation") else value
        return settings

    def recast(self, model: ModelConfig, tokenizer: Tokenizer) -> ModelConfig:
        """The same function in a form that the class has. `recasting.py` makes its weights."""
        return model

    def obstacle(self, model: ModelConfig, tokenizer: Tokenizer) -> str | None:
        """What the class needs, if it cannot compute exactly this model."""
        if self.heads_divide_width and model.width % model.heads:
            return "a model.width that model.heads divides"
        model = self.recast(model, tokenizer)
        settings = self.read(self.write(model))
        needs = diff_models(model, ModelConfig.model_construct(**(PRESETS[settings["preset"]] | settings)))
        return format_settings(needs) or None


def check_assumptions(config: Json, assumed: Json) -> None:
    for name, harmless in assumed.items():
        if config.get(name) not in (None, harmless):
            raise unsupported(name, config[name])


def activation_named(key: str, name: Any) -> str:
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise unsupported(key, name)
    return _ACTIVATIONS[name]


def unsupported(key: str, value: Any) -> UserError:
    return UserError(f"it sets {key}={json.dumps(value)}, which blankverse cannot compute. Use another model.")
