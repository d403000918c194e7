"""Llama, and the families that share its tensor names: Qwen2, Qwen3 and EuroBERT."""

from typing import Any

from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.huggingface.families.attention import read_layer_types, read_rope, write_rope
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


class _LlamaLike(Family):
    auto_class = "AutoModelForCausalLM"
    task = "causal-lm"
    prefix = "model"
    embeddings = ("model.embed_tokens.weight",)
    head = "lm_head.weight"
    keys = _KEYS

    def map_body(self, model: ModelConfig) -> list[WeightMap]:
        layer = [
            *map_norm("attention_norm", "input_layernorm", bias=False),
            *map_norm("ffn_norm", "post_attention_layernorm", bias=False),
            *map_linear("attention.output", "self_attn.o_proj", bias=model.attention_biases == "all"),
        ]
        for name in ("query", "key", "value"):
            layer += map_linear(f"attention.{name}", f"self_attn.{name[0]}_proj", bias=model.attention_biases != "none")
        if model.qk_norm:
            for name in ("query", "key"):
                layer += map_norm(f"attention.{name}_norm", f"self_attn.{name[0]}_norm", bias=False)
        for name in ("gate", "up", "down"):
            layer += map_linear(f"ffn.{name}", f"mlp.{name}_proj", bias=model.bias)
        return [
            *add_prefixes(f"backbone.{model.stack}.layers", "model.layers.{layer}", layer),
            *map_norm(f"backbone.{model.stack}.final_norm", "model.norm", bias=False),
        ]

    def write_config(self, model: ModelConfig) -> dict[str, Any]:
        return super().write_config(model) | write_rope(model) | {"attention_bias": model.attention_biases == "all"}

    def read_config(self, config: Json) -> dict[str, Any]:
        biases = "all" if config.get("attention_bias") else "none"
        return super().read_config(config) | read_rope(config) | {"attention_bias": biases}


class Llama(_LlamaLike):
    model_type = "llama"
    architecture = "LlamaForCausalLM"
    keys = _KEYS | {"bias": ConfigKey("mlp_bias", False)}

    def convert(self, model: ModelConfig, tokenizer: Tokenizer) -> ModelConfig:
        return model.model_copy(update={"attention_bias": "all"}) if model.attention_biases == "qkv" else model


class EuroBert(_LlamaLike):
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


class _Qwen(_LlamaLike):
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
        }

    def read_config(self, config: Json) -> dict[str, Any]:
        settings = super().read_config(config)
        size = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
        windowed = [layer >= config.get("max_window_layers", 28) for layer in range(settings["layers"])]
        return settings | read_layer_types(config, windowed, size and size - 1)


class Qwen2(_Qwen):
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"

    def write_config(self, model: ModelConfig) -> dict[str, Any]:
        return {key: value for key, value in super().write_config(model).items() if key != "attention_bias"}

    def read_config(self, config: Json) -> dict[str, Any]:
        return super().read_config(config) | {"attention_bias": "qkv"}

    def unmet_requirement(self, model: ModelConfig, tokenizer: Tokenizer) -> str | None:
        if apply_qwen2_rules(tokenizer) is not tokenizer:
            return "a data.tokenizer with Qwen2's own rules, which transformers imposes on this class"
        return super().unmet_requirement(model, tokenizer)


class Qwen3(_Qwen):
    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"
    keys = _Qwen.keys | {"head_width": ConfigKey("head_dim", 128)}
