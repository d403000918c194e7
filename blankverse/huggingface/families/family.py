"""The base class that describes one Hugging Face class, for both import and export."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple

from blankverse.configs.equivalence import describe_computation, diff_models, format_settings
from blankverse.configs.model import ModelConfig
from blankverse.configs.presets import PRESETS
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.errors import UserError
from blankverse.huggingface.weight_mapping import HEAD_TABLE, TOKENS, WeightMap, map_tensor

Json = Mapping[str, Any]

HF_ACTIVATIONS = {"gelu": "gelu", "gelu_tanh": "gelu_new", "relu": "relu", "silu": "silu"}
_ACTIVATIONS = {hf_name: name for name, hf_name in HF_ACTIVATIONS.items()} | {
    "gelu_python": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "swish": "silu",
}
_FIXED_FOR_ALL: Json = {"per_layer_config": {}, "pruned_heads": {}, "tie_encoder_decoder": False}


class ConfigKey(NamedTuple):
    """A key of config.json that holds a model setting, and transformers' default for it. Without one it is required."""

    name: str
    default: Any = ...


class SecondHead(NamedTuple):
    """A head that a class has in addition to that of its task, and the objective that trains it."""

    param_name: str
    """The device half's attribute that holds the head."""
    hf_name: str
    """One of the head's tensors, which shows that a file holds it."""
    objective: str


class Family(ABC):
    """The mapping of a config and weights between blankverse and one class of transformers.

    A class can compute a model if the config that it writes reads back as the same model, so no family keeps a list of
    its limits that could go stale.

    Attributes:
        model_type: The `model_type` in config.json.
        container_type: The `model_type` of a multimodal class that has this one as its text model, if any does.
        architecture: The name of the class in transformers.
        auto_class: The name of the auto class that loads it.
        task: The `DeviceHalf.task` that its head serves.
        prefix: The prefix of the backbone's tensors, which a file saved from the bare backbone omits.
        embeddings: The names of the token embeddings.
        head: The name of the output projection, if there is one.
        keys: For each model setting, the key of config.json that holds it.
        fixed_options: Options that the block does not implement, each with the only value that is accepted.
        heads_divide_width: Whether the class requires the number of heads to divide the width.
        extra_token_roles: Special tokens whose ids its config holds, besides those that every config holds.
        second_head: A further head, such as BERT's for next sentence prediction.
        has_experts: Whether the class is a mixture of experts.
        is_finetuned: Whether the head is for a fine-tuning task.
        pools_sequence: Whether the class returns logits for each sequence, and not for each position.
        splits_logits: Whether the class returns each logit of a position as a separate output.
    """

    model_type: str
    container_type: ClassVar[str | None] = None
    architecture: str
    auto_class: str
    task: str
    prefix: str
    embeddings: ClassVar[tuple[str, ...]]
    head: ClassVar[str | None]
    keys: ClassVar[Mapping[str, ConfigKey]]
    fixed_options: ClassVar[Json] = {}
    heads_divide_width: ClassVar[bool] = True
    extra_token_roles: tuple[str, ...] = ()
    second_head: ClassVar[SecondHead | None] = None
    has_experts: bool = False
    is_finetuned: ClassVar[bool] = False
    pools_sequence: bool = False
    splits_logits: bool = False

    @property
    def preset(self) -> str:
        """The `model.preset` of an imported model."""
        return self.model_type

    @property
    def pipeline_tag(self) -> str | None:
        """The hub's name for the pipeline that runs this class."""
        return {"causal-lm": "text-generation", "masked-lm": "fill-mask"}.get(self.task)

    @abstractmethod
    def map_body(self, model: ModelConfig) -> list[WeightMap]:
        """Map every parameter except the token embeddings and the output projection."""

    def map_weights(self, model: ModelConfig) -> list[WeightMap]:
        """Map every parameter."""
        body = self.map_body(model)
        if self.head is None:
            return map_tensor(TOKENS, *self.embeddings) + body
        if model.tied_head:
            return map_tensor(TOKENS, *self.embeddings, self.head) + body
        return map_tensor(TOKENS, *self.embeddings) + body + map_tensor(HEAD_TABLE, self.head)

    def match_layout(self, maps: list[WeightMap], stored_names: Collection[str]) -> list[WeightMap]:
        """Return the maps with which to read a file, if the class can also be saved in another layout."""
        return maps

    def write_config(self, model: ModelConfig) -> dict[str, Any]:
        """Return the keys of config.json that describe the architecture."""
        values = model.model_dump() | {"head_activation": model.activation} | describe_computation(model)
        return {
            key.name: HF_ACTIVATIONS[values[setting]] if setting.endswith("activation") else values[setting]
            for setting, key in self.keys.items()
        }

    def read_config(self, config: Json) -> dict[str, Any]:
        """Return the model settings that a config.json gives. The preset supplies the others."""
        # transformers 5 applies `is_causal` to every layer, so no value of it suits an encoder-decoder.
        is_causal = {"causal-lm": True, "seq2seq-lm": None}.get(self.task, False)
        check_fixed_options(config, {**_FIXED_FOR_ALL, "is_causal": is_causal, **self.fixed_options})
        settings: dict[str, Any] = {"preset": self.preset}
        for setting, key in self.keys.items():
            value = config.get(key.name, key.default)
            if value is ...:
                raise UserError(f"it has no {key.name}. Add it, or download the file again.")
            settings[setting] = read_activation(key.name, value) if setting.endswith("activation") else value
        return settings

    def unwrap_config(self, config: Json) -> Json:
        """Return the text model's config, with `vocab_size` at the top level, from a config.json that nests it."""
        return config

    def wrap_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return the config.json to write, if the class wants the vocabulary's size and ids in nested configs."""
        return config

    def unwrap_name(self, name: str) -> str | None:
        """Return a stored tensor's name in the text model, or None if it belongs to another modality."""
        return name

    def convert(self, model: ModelConfig, tokenizer: Tokenizer) -> ModelConfig:
        """Return an equivalent model in a form that the class supports. `convert_weights` makes its weights."""
        return model

    def unmet_requirement(self, model: ModelConfig, tokenizer: Tokenizer) -> str | None:
        """Return what the class would need in order to compute exactly this model, or None if it already can."""
        if self.has_experts and model.experts is None:
            return "model.experts"
        if self.heads_divide_width and model.width % model.heads:
            return "a model.width that model.heads divides"
        model = self.convert(model, tokenizer)
        settings = self.read_config(self.write_config(model))
        needed = diff_models(model, ModelConfig.model_construct(**(PRESETS[settings["preset"]] | settings)))
        return format_settings(needed) or None


def check_fixed_options(config: Json, fixed: Json) -> None:
    """Refuse a config that sets any of the options to another value."""
    for name, value in fixed.items():
        if config.get(name) not in (None, value):
            raise unsupported_error(name, config[name])


def read_activation(key: str, hf_name: Any) -> str:
    if not isinstance(hf_name, str) or hf_name not in _ACTIVATIONS:
        raise unsupported_error(key, hf_name)
    return _ACTIVATIONS[hf_name]


def unsupported_error(key: str, value: Any) -> UserError:
    return UserError(f"it sets {key}={json.dumps(value)}, which blankverse does not support. Use another model.")
