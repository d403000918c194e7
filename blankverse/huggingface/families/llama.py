"""Llama, and Qwen2, Qwen3 and EuroBERT, which keep its names."""

from typing import Any

from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.huggingface.families.attention import read_layer_types, read_rope, write_rope
from blankverse.huggingface.families.family import Family, Json, Key, unsupported
from blankverse.huggingface.tokenizer import as_qwen2_reads
from blankverse.huggingface.weight_mapping import WeightMap, linear, norm, same, under

_KEYS = {
    "width": Key("hidden_size"),
    "layers": Key("num_hidden_layers"),
    "heads": Key("num_attention_heads"),
    "kv_heads": Key("num_key_value_heads", None),
    "head_width": Key("head_dim", None),
    "ffn_width": Key("intermediate_size"),
    "activation": Key("hidden_act", "silu"),
    "max_positions": Key("max_position_embeddings", 2048),
    "norm_epsilon": Key("rms_norm_eps", 1e-6),
    "attention_dropout": Key("attention_dropout", 0.0),
    "init_std": Key("initializer_range", 0.02),
    "tied_head": Key("tie_word_embeddings", False),
}


class _LlamaLike(Family):
    auto_class = "AutoModelForCausalLM"
    task = "causal-lm"
    prefix = "model"
    embeddings = ("model.embed_tokens.weight",)
    head = "lm_head.weight"
    keys = _KEYS

    def body(self, model: ModelConfig) -> list[WeightMap]:
        layer = [
            *norm("attention_norm", "input_layernorm", bias=False),
            *norm("ffn_norm", "post_attention_layernorm", bias=False),
            *linear("attention.output", "self_attn.o_proj", bias=model.attention_biases == "all"),
        ]
        for name in ("query", "key", "value"):
            layer += linear(f"attention.{name}", f"self_attn.{name[0]}_proj", bias=model.attention_biases != "none")
        for name in ("query", "key") * model.qk_norm:
            layer += norm(f"attention.{name}_norm", f"self_attn.{name[0]}_norm", bias=False)
        for name in ("gate", "up", "down"):
            layer += linear(f"ffn.{name}", f"mlp.{name}_proj", bias=model.bias)
        return [
            *under(f"backbone.{model.stack}.layers", "model.layers.{layer}", layer),
            *norm(f"backbone.{model.stack}.final_norm", "model.norm", bias=False),
        ]

    def write(self, model: ModelConfig) -> dict[str, Any]:
        return super().write(model) | write_rope(model) | {"attention_bias": model.attention_biases == "all"}

    def read(self, config: Json) -> dict[str, Any]:
        biases = "all" if config.get("attention_bias") else "none"
        return super().read(config) | read_rope(config) | {"attention_bias": biases}


class Llama(_LlamaLike):
    model_type = "llama"
    architecture = "LlamaForCausalLM"
    keys = _KEYS | {"bias": Key("mlp_bias", False)}

    def recast(self, model: ModelConfig, tokenizer: Tokenizer) -> ModelConfig:
        return model.model_copy(update={"attention_bias": "all"}) if model.attention_biases == "qkv" else model


class EuroBert(_LlamaLike):
    """Llama's block with bidirectional attention, which is also LLaDA's. transformers has it from version 5.

    An encoder's logits have a bias here, and the class has one only together with biases in the feed-forward. A model
    without those is therefore written with zeros for them.
    """

    model_type = "eurobert"
    architecture = "EuroBertForMaskedLM"
    auto_class = "AutoModelForMaskedLM"
    task = "masked-lm"
    more_token_roles = ("mask",)
    keys = Llama.keys | {
        "max_positions": Key("max_position_embeddings", 8192),
        "norm_epsilon": Key("rms_norm_eps", 1e-5),
    }

    def body(self, model: ModelConfig) -> list[WeightMap]:
        return [*super().body(model), *same("head.bias", "lm_head.bias")]

    def recast(self, model: ModelConfig, tokenizer: Tokenizer) -> ModelConfig:
        biases = "none" if model.attention_biases == "none" else "all"
        return model.model_copy(update={"bias": True, "attention_bias": biases})

    def write(self, model: ModelConfig) -> dict[str, Any]:
        return super().write(model) | {"classifier_pooling": "bos"}

    def read(self, config: Json) -> dict[str, Any]:
        if not config.get("mlp_bias"):
            raise unsupported("mlp_bias", False)
        return super().read(config)


class _Qwen(_LlamaLike):
    """Layers from `max_window_layers` on keep to a window, whose size counts the query itself."""

    heads_divide_width = False
    keys = _KEYS | {
        "kv_heads": Key("num_key_value_heads", 32),
        "max_positions": Key("max_position_embeddings", 32_768),
    }

    def write(self, model: ModelConfig) -> dict[str, Any]:
        return super().write(model) | {
            "use_sliding_window": model.window is not None,
            "sliding_window": model.window and model.window + 1,
            "max_window_layers": (*model.windowed_layers(model.layers), True).index(True),
        }

    def read(self, config: Json) -> dict[str, Any]:
        settings = super().read(config)
        size = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
        usual = [layer >= config.get("max_window_layers", 28) for layer in range(settings["layers"])]
        return settings | read_layer_types(config, usual, size and size - 1)


class Qwen2(_Qwen):
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"

    def write(self, model: ModelConfig) -> dict[str, Any]:
        return {key: value for key, value in super().write(model).items() if key != "attention_bias"}

    def read(self, config: Json) -> dict[str, Any]:
        return super().read(config) | {"attention_bias": "qkv"}

    def obstacle(self, model: ModelConfig, tokenizer: Tokenizer) -> str | None:
        if as_qwen2_reads(tokenizer) is not tokenizer:
            return "a data.tokenizer with Qwen2's own rules, which transformers imposes on this class"
        return super().obstacle(model, tokenizer)


class Qwen3(_Qwen):
    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"
    keys = _Qwen.keys | {"head_width": Key("head_dim", 128)}
