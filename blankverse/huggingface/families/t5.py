"""T5 1.0 and 1.1."""

from collections.abc import Mapping
from typing import Any, ClassVar

from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.huggingface.families.family import (
    ACTIVATION_NAMES,
    Family,
    Json,
    Key,
    activation_named,
    check_assumptions,
)
from blankverse.huggingface.weight_mapping import WeightMap, linear, norm, same, under

_ATTENTION = {"query": "q", "key": "k", "value": "v", "output": "o"}


def _stack(model: ModelConfig, name: str) -> list[WeightMap]:
    ffn = {"gate": "wi_0", "up": "wi_1", "down": "wo"} if model.gated else {"up": "wi", "down": "wo"}
    branches = [("attention", "SelfAttention", _ATTENTION), ("ffn", "DenseReluDense", ffn)]
    if name == "decoder":
        branches.insert(1, ("cross_attention", "EncDecAttention", _ATTENTION))
    layer = []
    for index, (branch, module, projections) in enumerate(branches):
        layer += norm(f"{branch}_norm", f"layer.{index}.layer_norm", bias=False)
        for ours, theirs in projections.items():
            layer += linear(f"{branch}.{ours}", f"layer.{index}.{module}.{theirs}", bias=False)
    rules = [
        *under("layers", "block.{layer}", layer),
        *same("relative_bias.table", "block.0.layer.0.SelfAttention.relative_attention_bias.weight"),
        *norm("final_norm", "final_layer_norm", bias=False),
    ]
    return under(f"backbone.{name}", name, rules)


class T5(Family):
    """transformers 4 has one flag for a tied head and a scaled output. Version 5 always sets it, and has a second."""

    model_type = "t5"
    architecture = "T5ForConditionalGeneration"
    auto_class = "AutoModelForSeq2SeqLM"
    task = "seq2seq-lm"
    prefix = "transformer"
    embeddings = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
    head = "lm_head.weight"
    heads_divide_width = False
    keys: ClassVar[Mapping[str, Key]] = {
        "width": Key("d_model"),
        "layers": Key("num_layers"),
        "decoder_layers": Key("num_decoder_layers", None),
        "heads": Key("num_heads"),
        "head_width": Key("d_kv"),
        "ffn_width": Key("d_ff"),
        "max_positions": Key("n_positions", 512),
        "relative_buckets": Key("relative_attention_num_buckets", 32),
        "relative_max_distance": Key("relative_attention_max_distance", 128),
        "norm_epsilon": Key("layer_norm_epsilon", 1e-6),
        "dropout": Key("dropout_rate", 0.1),
        "tied_head": Key("tie_word_embeddings", True),
    }

    def body(self, model: ModelConfig) -> list[WeightMap]:
        return _stack(model, "encoder") + _stack(model, "decoder")

    def write(self, model: ModelConfig) -> dict[str, Any]:
        feed_forward = "gated-" * model.gated + ACTIVATION_NAMES[model.activation]
        return super().write(model) | {
            "feed_forward_proj": feed_forward.replace("gated-gelu_new", "gated-gelu"),
            "scale_decoder_outputs": model.tied_head,
            "is_encoder_decoder": True,
        }

    def read(self, config: Json) -> dict[str, Any]:
        settings, feed_forward = super().read(config), config.get("feed_forward_proj", "relu")
        check_assumptions(config, {"is_gated_act": feed_forward.startswith("gated-"), "is_encoder_decoder": True})
        # "gated-gelu" means the tanh form, which leaves no name for the exact one.
        activation = "gelu_new" if feed_forward == "gated-gelu" else feed_forward.removeprefix("gated-")
        return settings | {
            "preset": "t5-1.1" if feed_forward.startswith("gated-") else "t5",
            "activation": activation_named("feed_forward_proj", config.get("dense_act_fn", activation)),
            "scale_output": config.get("scale_decoder_outputs", settings["tied_head"]),
        }

    def recast(self, model: ModelConfig, tokenizer: Tokenizer) -> ModelConfig:
        return model if model.scale_output else model.model_copy(update={"tied_head": False})
