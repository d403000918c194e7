"""The ModernBERT family."""

from collections.abc import Mapping
from typing import Any, ClassVar

from blankverse.configs.model import ModelConfig
from blankverse.huggingface.families.attention import read_layer_types, read_rope_type
from blankverse.huggingface.families.family import ConfigKey, Family, Json, unsupported_error
from blankverse.huggingface.weight_mapping import WeightMap, add_prefixes, map_linear, map_norm, map_tensor

# For each layer type: the setting for its RoPE base, and transformers 4's key and default.
_THETAS = {
    "full_attention": ("rope_theta", "global_rope_theta", 160_000.0),
    "sliding_attention": ("window_rope_theta", "local_rope_theta", 10_000.0),
}
_OTHER_BIASES = ("norm_bias", "classifier_bias")


class ModernBert(Family):
    model_type = "modernbert"
    architecture = "ModernBertForMaskedLM"
    auto_class = "AutoModelForMaskedLM"
    task = "masked-lm"
    prefix = "model"
    embeddings = ("model.embeddings.tok_embeddings.weight",)
    head = "decoder.weight"
    fixed_options: ClassVar[Json] = {"decoder_bias": True}
    keys: ClassVar[Mapping[str, ConfigKey]] = {
        "width": ConfigKey("hidden_size"),
        "layers": ConfigKey("num_hidden_layers"),
        "heads": ConfigKey("num_attention_heads"),
        "ffn_width": ConfigKey("intermediate_size"),
        "activation": ConfigKey("hidden_activation", "gelu"),
        "head_activation": ConfigKey("classifier_activation", "gelu"),
        "bias": ConfigKey("mlp_bias", False),
        "dropout": ConfigKey("embedding_dropout", 0.0),
        "ffn_dropout": ConfigKey("mlp_dropout", 0.0),
        "attention_dropout": ConfigKey("attention_dropout", 0.0),
        "max_positions": ConfigKey("max_position_embeddings", 8192),
        "norm_epsilon": ConfigKey("norm_eps", 1e-5),
        "init_std": ConfigKey("initializer_range", 0.02),
        "tied_head": ConfigKey("tie_word_embeddings", True),
    }

    def map_body(self, model: ModelConfig) -> list[WeightMap]:
        bias, attention_bias = model.bias, model.attention_biases == "all"
        layer = [
            *map_norm("attention_norm", "attn_norm", bias=bias, first_layer=1),
            *map_linear(["attention.query", "attention.key", "attention.value"], "attn.Wqkv", bias=attention_bias),
            *map_linear("attention.output", "attn.Wo", bias=attention_bias),
            *map_norm("ffn_norm", "mlp_norm", bias=bias),
            *map_linear(["ffn.gate", "ffn.up"], "mlp.Wi", bias=bias),
            *map_linear("ffn.down", "mlp.Wo", bias=bias),
        ]
        return [
            *map_norm("backbone.embeddings.norm", "model.embeddings.norm", bias=bias),
            *add_prefixes("backbone.encoder.layers", "model.layers.{layer}", layer),
            *map_norm("backbone.encoder.final_norm", "model.final_norm", bias=bias),
            *map_linear("head.dense", "head.dense", bias=bias),
            *map_norm("head.norm", "head.norm", bias=bias),
            *map_tensor("head.bias", "decoder.bias"),
        ]

    def write_config(self, model: ModelConfig) -> dict[str, Any]:
        """Return the keys of transformers 4, which version 5 reads too."""
        return super().write_config(model) | {
            **dict.fromkeys(_OTHER_BIASES, model.bias),
            "attention_bias": model.attention_biases == "all",
            "global_attn_every_n_layers": (model.global_every or model.layers) if model.window else 1,
            "local_attention": 2 * (model.window or 64),
            "global_rope_theta": model.rope_theta,
            "local_rope_theta": model.window_rope_theta or model.rope_theta,
        }

    def read_config(self, config: Json) -> dict[str, Any]:
        settings = super().read_config(config)
        for name in _OTHER_BIASES:
            if (value := config.get(name, False)) != settings["bias"]:
                raise unsupported_error(f"mlp_bias={str(settings['bias']).lower()} with {name}", value)
        for kind, (setting, key, default) in _THETAS.items():
            rope = {**((config.get("rope_parameters") or {}).get(kind) or {}), **(config.get("rope_scaling") or {})}
            if read_rope_type(rope) != "default":
                raise unsupported_error("rope_type", read_rope_type(rope))
            settings[setting] = rope.get("rope_theta", config.get(key, default))
        every = config.get("global_attn_every_n_layers", 3)
        windowed = [layer % every > 0 for layer in range(settings["layers"])]
        settings["attention_bias"] = "all" if config.get("attention_bias") else "none"
        return settings | read_layer_types(config, windowed, config.get("local_attention", 128) // 2)
