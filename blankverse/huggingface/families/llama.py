"""Llama, and the families that share its tensor names: Qwen2, Qwen3, Mistral, SmolLM3 and EuroBERT."""

from collections.abc import Mapping
from typing import Any, ClassVar

from blankverse.configs.equivalence import infer_rope_pattern
from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.huggingface.families.attention import (
    read_causal_windows,
    read_layer_types,
    read_rope,
    write_layer_types,
    write_rope,
)
from blankverse.huggingface.families.family import ConfigKey, Family, Json, unsupported_error
from blankverse.huggingface.tokenizer import apply_qwen2_rules
from blankverse.huggingface.weight_mapping import WeightMap, add_prefixes, map_linear, map_norm, map_tensor

_KEYS = {
    "width": ConfigKey("hidden_size"),
    "layers": ConfigKey("num_hidden_layers"),
    "heads": ConfigKey("num_attention_heads"),
    "kv_heads": ConfigKey("num_key_value_heads", None),
    "head_width": ConfigKey("head_dim", None),
    "ffn_width": ConfigKey("intermediate_size"),
    "activation": ConfigKey("hidden_act", "silu"),
    "max_positions": ConfigKey("max_position_embeddings", 2048),
    "norm_epsilon": ConfigKey("rms_norm_eps", 1e-6),
    "attention_dropout": ConfigKey("attention_dropout", 0.0),
    "init_std": ConfigKey("initializer_range", 0.02),
    "tied_head": ConfigKey("tie_word_embeddings", False),
}


def map_attention(model: ModelConfig, param_name: str, hf_name: str) -> list[WeightMap]:
    maps = map_linear("output", "o_proj", bias=model.attention_biases == "all")
    for name in ("query", "key", "value"):
        maps += map_linear(name, f"{name[0]}_proj", bias=model.attention_biases != "none")
    for name in ("query", "key") if model.qk_norm else ():
        maps += map_norm(f"{name}_norm", f"{name[0]}_norm", bias=False)
    return add_prefixes(param_name, hf_name, maps)


def map_layer(model: ModelConfig, norms: Mapping[str, str]) -> list[WeightMap]:
    """Map one layer's self-attention, its gated feed-forward, and the RMSNorms that `norms` names."""
    maps = map_attention(model, "attention", "self_attn")
    for name in ("gate", "up", "down"):
        maps += map_linear(f"ffn.{name}", f"mlp.{name}_proj", bias=model.bias)
    for param_name, hf_name in norms.items():
        maps += map_norm(param_name, hf_name, bias=False)
    return maps


class LlamaLike(Family):
    """A class with Llama's tensor names, whose layers have the norms in `norms`."""

    auto_class = "AutoModelForCausalLM"
    task = "causal-lm"
    prefix = "model"
    embeddings = ("model.embed_tokens.weight",)
    head = "lm_head.weight"
    keys = _KEYS
    norms: ClassVar[Mapping[str, str]] = {"attention_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    fixed_attention_bias: ClassVar[str | None] = None
    """The `model.attention_bias` of a class whose config has no key for it."""

    def map_body(self, model: ModelConfig) -> list[WeightMap]:
        return [
            *add_prefixes(f"backbone.{model.stack}.layers", "model.layers.{layer}", map_layer(model, self.norms)),
            *map_norm(f"backbone.{model.stack}.final_norm", "model.norm", bias=False),
        ]

    def write_config(self, model: ModelConfig) -> dict[str, Any]:
        biases = {} if self.fixed_attention_bias else {"attention_bias": model.attention_biases == "all"}
        return super().write_config(model) | write_rope(model) | biases

    def read_config(self, config: Json) -> dict[str, Any]:
        biases = self.fixed_attention_bias or ("all" if config.get("attention_bias") else "none")
        return super().read_config(config) | self.read_rope(config) | {"attention_bias": biases}

    def read_rope(self, config: Json) -> dict[str, Any]:
        return read_rope(config)


class Llama(LlamaLike):
    model_type = "llama"
    architecture = "LlamaForCausalLM"
    keys = _KEYS | {"bias": ConfigKey("mlp_bias", False)}

    def convert(self, model: ModelConfig, tokenizer: Tokenizer) -> ModelConfig:
        return model.model_copy(update={"attention_bias": "all"}) if model.attention_biases == "qkv" else model


class EuroBert(LlamaLike):
    """EuroBERT is Llama's block with bidirectional attention, as is LLaDA. It needs transformers 5.

    In blankverse an encoder's logits have a bias, but the class has one only if its feed-forward layers have biases
    too. A model without those is therefore exported with zeros for them.
    """

    model_type = "eurobert"
    architecture = "EuroBertForMaskedLM"
    auto_class = "AutoModelForMaskedLM"
    task = "masked-lm"
    extra_token_roles = ("mask",)
    keys = Llama.keys | {
        "max_positions": ConfigKey("max_position_embeddings", 8192),
        "norm_epsilon": ConfigKey("rms_norm_eps", 1e-5),
    }

    def map_body(self, model: ModelConfig) -> list[WeightMap]:
        return [*super().map_body(model), *map_tensor("head.bias", "lm_head.bias")]

    def convert(self, model: ModelConfig, tokenizer: Tokenizer) -> ModelConfig:
        biases = "none" if model.attention_biases == "none" else "all"
        return model.model_copy(update={"bias": True, "attention_bias": biases})

    def write_config(self, model: ModelConfig) -> dict[str, Any]:
        return super().write_config(model) | {"classifier_pooling": "bos"}

    def read_config(self, config: Json) -> dict[str, Any]:
        if not config.get("mlp_bias"):
            raise unsupported_error("mlp_bias", False)
        return super().read_config(config)


class _Qwen(LlamaLike):
    """Qwen uses a sliding window from layer `max_window_layers` on. The window's size includes the query."""

    heads_divide_width = False
    keys = _KEYS | {
        "kv_heads": ConfigKey("num_key_value_heads", 32),
        "max_positions": ConfigKey("max_position_embeddings", 32_768),
    }

    def write_config(self, model: ModelConfig) -> dict[str, Any]:
        return super().write_config(model) | {
            "use_sliding_window": model.window is not None,
            "sliding_window": model.window and model.window + 1,
            "max_window_layers": (*model.windowed_layers(model.layers), True).index(True),
            "layer_types": write_layer_types(model),
        }

    def read_config(self, config: Json) -> dict[str, Any]:
        settings = super().read_config(config)
        size = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
        windowed = [layer >= config.get("max_window_layers", 28) for layer in range(settings["layers"])]
        return settings | read_layer_types(config, windowed, size and size - 1)


class Qwen2(_Qwen):
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"
    fixed_attention_bias = "qkv"

    def unmet_requirement(self, model: ModelConfig, tokenizer: Tokenizer) -> str | None:
        if apply_qwen2_rules(tokenizer) is not tokenizer:
            return "a data.tokenizer with Qwen2's own rules, which transformers imposes on this class"
        return super().unmet_requirement(model, tokenizer)


class Qwen3(_Qwen):
    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"
    keys = _Qwen.keys | {"head_width": ConfigKey("head_dim", 128)}


class Mistral(LlamaLike):
    """Llama with one sliding window for all of its layers, or none."""

    model_type = "mistral"
    architecture = "MistralForCausalLM"
    heads_divide_width = False
    fixed_attention_bias = "none"
    fixed_options: ClassVar[Json] = {"layer_types": None}  # With that key, transformers loads another class.
    keys = _KEYS | {
        "kv_heads": ConfigKey("num_key_value_heads", 8),
        "max_positions": ConfigKey("max_position_embeddings", 131_072),
    }

    def write_config(self, model: ModelConfig) -> dict[str, Any]:
        return super().write_config(model) | {"sliding_window": model.window and model.window + 1}

    def read_config(self, config: Json) -> dict[str, Any]:
        settings = super().read_config(config)
        return settings | read_causal_windows(config, "L", settings["layers"])


class SmolLM3(LlamaLike):
    """Llama with some layers that have no RoPE. Despite its name, `no_rope_layers` has 1 for a layer with RoPE."""

    model_type = "smollm3"
    architecture = "SmolLM3ForCausalLM"
    heads_divide_width = False
    keys = Llama.keys | {
        "kv_heads": ConfigKey("num_key_value_heads", 4),
        "max_positions": ConfigKey("max_position_embeddings", 32_768),
        "tied_head": ConfigKey("tie_word_embeddings", True),
    }

    def write_config(self, model: ModelConfig) -> dict[str, Any]:
        return super().write_config(model) | {
            "no_rope_layers": list(map(int, model.rotary_layers(model.layers))),
            "use_sliding_window": model.window is not None,
            "sliding_window": model.window and model.window + 1,
            "layer_types": write_layer_types(model),
        }

    def read_rope(self, config: Json) -> dict[str, Any]:
        return read_rope(config, default_theta=2_000_000.0)

    def read_config(self, config: Json) -> dict[str, Any]:
        settings, interval = super().read_config(config), config.get("no_rope_layer_interval", 4)
        flags = config.get("no_rope_layers") or [(layer + 1) % interval for layer in range(settings["layers"])]
        rotary = tuple(map(bool, flags[: settings["layers"]]))
        windowed = [bool(config.get("use_sliding_window")) and not is_rotary for is_rotary in rotary]
        size = config.get("sliding_window")
        return settings | infer_rope_pattern(rotary) | read_layer_types(config, windowed, size and size - 1)
