"""The StarCoder2 family."""

from collections.abc import Mapping
from typing import Any, ClassVar

from blankverse.configs.model import ModelConfig
from blankverse.huggingface.families.attention import read_rope, write_rope
from blankverse.huggingface.families.family import ConfigKey, Family, Json
from blankverse.huggingface.weight_mapping import WeightMap, add_prefixes, map_linear, map_norm


class Starcoder2(Family):
    model_type = "starcoder2"
    architecture = "Starcoder2ForCausalLM"
    auto_class = "AutoModelForCausalLM"
    task = "causal-lm"
    prefix = "model"
    embeddings = (f"{prefix}.embed_tokens.weight",)
    head = "lm_head.weight"
    keys: ClassVar[Mapping[str, ConfigKey]] = {
        "width": ConfigKey("hidden_size"),
        "layers": ConfigKey("num_hidden_layers"),
        "heads": ConfigKey("num_attention_heads"),
        "kv_heads": ConfigKey("num_key_value_heads", 2),
        "head_width": ConfigKey("head_dim", None),
        "ffn_width": ConfigKey("intermediate_size"),
        "activation": ConfigKey("hidden_act", "gelu_pytorch_tanh"),
        "max_positions": ConfigKey("max_position_embeddings", 4096),
        "norm_epsilon": ConfigKey("norm_epsilon", 1e-5),
        "dropout": ConfigKey("residual_dropout", 0.0),
        "attention_dropout": ConfigKey("attention_dropout", 0.0),
        "init_std": ConfigKey("initializer_range", 0.018042),
        "tied_head": ConfigKey("tie_word_embeddings", True),
    }
    fixed_options: ClassVar[Json] = {"use_bias": True}  # Without it, LayerNorm would still have a bias.

    def map_body(self, model: ModelConfig) -> list[WeightMap]:
        layer = [
            *map_norm("attention_norm", "input_layernorm", bias=True),
            *map_norm("ffn_norm", "post_attention_layernorm", bias=True),
            *map_linear("ffn.up", "mlp.c_fc", bias=True),
            *map_linear("ffn.down", "mlp.c_proj", bias=True),
        ]
        for name in ("query", "key", "value", "output"):
            layer += map_linear(f"attention.{name}", f"self_attn.{name[0]}_proj", bias=True)
        return [
            *add_prefixes("backbone.decoder.layers", "model.layers.{layer}", layer),
            *map_norm("backbone.decoder.final_norm", "model.norm", bias=True),
        ]

    def write_config(self, model: ModelConfig) -> dict[str, Any]:
        # transformers counts the query itself in its window.
        window = {"sliding_window": model.window and model.window + 1}
        return super().write_config(model) | write_rope(model) | window | {"embedding_dropout": model.dropout}

    def read_config(self, config: Json) -> dict[str, Any]:
        size = config.get("sliding_window")
        return super().read_config(config) | read_rope(config) | {"window": size and size - 1}
