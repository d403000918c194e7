"""GPT-2."""

from collections.abc import Mapping
from typing import ClassVar

from blankverse.configs.model import ModelConfig
from blankverse.huggingface.families.family import Family, Json, Key
from blankverse.huggingface.weight_mapping import POSITIONS, WeightMap, linear, norm, same, under

_LAYER = [
    *norm("attention_norm", "ln_1", bias=True),
    *linear(["attention.query", "attention.key", "attention.value"], "attn.c_attn", bias=True, transposed=False),
    *linear("attention.output", "attn.c_proj", bias=True, transposed=False),
    *norm("ffn_norm", "ln_2", bias=True),
    *linear("ffn.up", "mlp.c_fc", bias=True, transposed=False),
    *linear("ffn.down", "mlp.c_proj", bias=True, transposed=False),
]


class Gpt2(Family):
    model_type = "gpt2"
    architecture = "GPT2LMHeadModel"
    auto_class = "AutoModelForCausalLM"
    task = "causal-lm"
    prefix = "transformer"
    embeddings = ("transformer.wte.weight",)
    head = "lm_head.weight"
    assumes: ClassVar[Json] = {"add_cross_attention": False}
    keys: ClassVar[Mapping[str, Key]] = {
        "width": Key("n_embd"),
        "layers": Key("n_layer"),
        "heads": Key("n_head"),
        "ffn_width": Key("n_inner", None),
        "max_positions": Key("n_positions", 1024),
        "activation": Key("activation_function", "gelu_new"),
        "norm_epsilon": Key("layer_norm_epsilon", 1e-5),
        "scale_attention": Key("scale_attn_weights", True),
        "scale_by_layer": Key("scale_attn_by_inverse_layer_idx", False),
        "dropout": Key("resid_pdrop", 0.1),
        "attention_dropout": Key("attn_pdrop", 0.1),
        "init_std": Key("initializer_range", 0.02),
        "tied_head": Key("tie_word_embeddings", True),
    }

    def body(self, model: ModelConfig) -> list[WeightMap]:
        return [
            *same(POSITIONS, "transformer.wpe.weight"),
            *under("backbone.decoder.layers", "transformer.h.{layer}", _LAYER),
            *norm("backbone.decoder.final_norm", "transformer.ln_f", bias=True),
        ]

    def write(self, model: ModelConfig) -> dict[str, object]:
        # In transformers 4, the default attention silently ignores both options for scaling.
        eager = {"_attn_implementation": "eager"} if model.scale_by_layer or not model.scale_attention else {}
        return super().write(model) | {"embd_pdrop": model.dropout} | eager
