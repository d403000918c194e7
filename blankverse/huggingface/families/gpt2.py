"""The GPT-2 family."""

from collections.abc import Mapping
from typing import Any, ClassVar

from blankverse.configs.model import ModelConfig
from blankverse.huggingface.families.family import ConfigKey, Family, Json
from blankverse.huggingface.weight_mapping import POSITIONS, WeightMap, add_prefixes, map_linear, map_norm, map_tensor

_LAYER = [
    *map_norm("attention_norm", "ln_1", bias=True),
    *map_linear(["attention.query", "attention.key", "attention.value"], "attn.c_attn", bias=True, transposed=False),
    *map_linear("attention.output", "attn.c_proj", bias=True, transposed=False),
    *map_norm("ffn_norm", "ln_2", bias=True),
    *map_linear("ffn.up", "mlp.c_fc", bias=True, transposed=False),
    *map_linear("ffn.down", "mlp.c_proj", bias=True, transposed=False),
]


class Gpt2(Family):
    model_type = "gpt2"
    architecture = "GPT2LMHeadModel"
    auto_class = "AutoModelForCausalLM"
    task = "causal-lm"
    prefix = "transformer"
    embeddings = ("transformer.wte.weight",)
    head = "lm_head.weight"
    fixed_options: ClassVar[Json] = {"add_cross_attention": False}
    keys: ClassVar[Mapping[str, ConfigKey]] = {
        "width": ConfigKey("n_embd"),
        "layers": ConfigKey("n_layer"),
        "heads": ConfigKey("n_head"),
        "ffn_width": ConfigKey("n_inner", None),
        "max_positions": ConfigKey("n_positions", 1024),
        "activation": ConfigKey("activation_function", "gelu_new"),
        "norm_epsilon": ConfigKey("layer_norm_epsilon", 1e-5),
        "scale_attention": ConfigKey("scale_attn_weights", True),
        "scale_by_layer": ConfigKey("scale_attn_by_inverse_layer_idx", False),
        "dropout": ConfigKey("resid_pdrop", 0.1),
        "attention_dropout": ConfigKey("attn_pdrop", 0.1),
        "init_std": ConfigKey("initializer_range", 0.02),
        "tied_head": ConfigKey("tie_word_embeddings", True),
    }

    def map_body(self, model: ModelConfig) -> list[WeightMap]:
        return [
            *map_tensor(POSITIONS, "transformer.wpe.weight"),
            *add_prefixes("backbone.decoder.layers", "transformer.h.{layer}", _LAYER),
            *map_norm("backbone.decoder.final_norm", "transformer.ln_f", bias=True),
        ]

    def write_config(self, model: ModelConfig) -> dict[str, Any]:
        config = super().write_config(model) | {"embd_pdrop": model.dropout}
        if model.scale_by_layer or not model.scale_attention:
            # In transformers 4, the default attention implementation silently ignores both scaling options.
            config["_attn_implementation"] = "eager"
        return config
