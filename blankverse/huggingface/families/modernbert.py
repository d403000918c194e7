"""ModernBERT."""

from collections.abc import Mapping
from typing import Any, ClassVar

from blankverse.configs.model import ModelConfig
from blankverse.huggingface.families.attention import read_layer_types, rope_type
from blankverse.huggingface.families.family import Family, Json, Key, unsupported
from blankverse.huggingface.weight_mapping import WeightMap, linear, norm, same, under

# Each kind of layer, our setting for its RoPE, and transformers 4's key and default.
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
    assumes: ClassVar[Json] = {"decoder_bias": True}
    keys: ClassVar[Mapping[str, Key]] = {
        "width": Key("hidden_size"),
        "layers": Key("num_hidden_layers"),
        "heads": Key("num_attention_heads"),
        "ffn_width": Key("intermediate_size"),
        "activation": Key("hidden_activation", "gelu"),
        "head_activation": Key("classifier_activation", "gelu"),
        "bias": Key("mlp_bias", False),
        "dropout": Key("embedding_dropout", 0.0),
        "ffn_dropout": Key("mlp_dropout", 0.0),
        "attention_dropout": Key("attention_dropout", 0.0),
        "max_positions": Key("max_position_embeddings", 8192),
        "norm_epsilon": Key("norm_eps", 1e-5),
        "init_std": Key("initializer_range", 0.02),
        "tied_head": Key("tie_word_embeddings", True),
    }

    def body(self, model: ModelConfig) -> list[WeightMap]:
        bias, attention_bias = model.bias, model.attention_biases == "all"
        layer = [
            *norm("attention_norm", "attn_norm", bias=bias, first_layer=1),
            *linear(["attention.query", "attention.key", "attention.value"], "attn.Wqkv", bias=attention_bias),
            *linear("attention.output", "attn.Wo", bias=attention_bias),
            *norm("ffn_norm", "mlp_norm", bias=bias),
            *linear(["ffn.gate", "ffn.up"], "mlp.Wi", bias=bias),
            *linear("ffn.down", "mlp.Wo", bias=bias),
        ]
        return [
            *norm("backbone.embeddings.norm", "model.embeddings.norm", bias=bias),
            *under("backbone.encoder.layers", "model.layers.{layer}", layer),
            *norm("backbone.encoder.final_norm", "model.final_norm", bias=bias),
            *linear("head.dense", "head.dense", bias=bias),
            *norm("head.norm", "head.norm", bias=bias),
            *same("head.bias", "decoder.bias"),
        ]

    def write(self, model: ModelConfig) -> dict[str, Any]:
        """With transformers 4's keys, which 5 reads too."""
        return super().write(model) | {
            **dict.fromkeys(_OTHER_BIASES, model.bias),
            "attention_bias": model.attention_biases == "all",
            "global_attn_every_n_layers": (model.global_every or model.layers) if model.window else 1,
            "local_attention": 2 * (model.window or 64),
            "global_rope_theta": model.rope_theta,
            "local_rope_theta": model.window_rope_theta or model.rope_theta,
        }

    def read(self, config: Json) -> dict[str, Any]:
        settings = super().read(config)
        for name in _OTHER_BIASES:
            if config.get(name, False) != settings["bias"]:
                raise unsupported(f"mlp_bias={str(settings['bias']).lower()} with {name}", config.get(name, False))
        for kind, (ours, theirs, default) in _THETAS.items():
            rope = {**((config.get("rope_parameters") or {}).get(kind) or {}), **(config.get("rope_scaling") or {})}
            if rope_type(rope) != "default":
                raise unsupported("rope_type", rope_type(rope))
            settings[ours] = rope.get("rope_theta", config.get(theirs, default))
        every = config.get("global_attn_every_n_layers", 3)
        usual = [layer % every > 0 for layer in range(settings["layers"])]
        settings["attention_bias"] = "all" if config.get("attention_bias") else "none"
        return settings | read_layer_types(config, usual, config.get("local_attention", 128) // 2)
