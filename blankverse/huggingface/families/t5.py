"""The T5 family: versions 1.0 and 1.1, and mT5."""

from collections.abc import Mapping
from typing import Any, ClassVar

from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.huggingface.families.family import (
    HF_ACTIVATIONS,
    ConfigKey,
    Family,
    Json,
    check_fixed_options,
    read_activation,
)
from blankverse.huggingface.weight_mapping import WeightMap, add_prefixes, map_linear, map_norm, map_tensor

_ATTENTION = {"query": "q", "key": "k", "value": "v", "output": "o"}


def _map_stack(model: ModelConfig, name: str) -> list[WeightMap]:
    ffn = {"gate": "wi_0", "up": "wi_1", "down": "wo"} if model.gated else {"up": "wi", "down": "wo"}
    branches = [("attention", "SelfAttention", _ATTENTION), ("ffn", "DenseReluDense", ffn)]
    if name == "decoder":
        branches.insert(1, ("cross_attention", "EncDecAttention", _ATTENTION))
    layer = []
    for index, (branch, module, projections) in enumerate(branches):
        layer += map_norm(f"{branch}_norm", f"layer.{index}.layer_norm", bias=False)
        for param_name, hf_name in projections.items():
            layer += map_linear(f"{branch}.{param_name}", f"layer.{index}.{module}.{hf_name}", bias=False)
    maps = [
        *add_prefixes("layers", "block.{layer}", layer),
        *map_tensor("relative_bias.table", "block.0.layer.0.SelfAttention.relative_attention_bias.weight"),
        *map_norm("final_norm", "final_layer_norm", bias=False),
    ]
    return add_prefixes(f"backbone.{name}", name, maps)


class T5(Family):
    """In transformers 4, one flag both ties the head and scales the output. Version 5 always sets it, and adds one."""

    model_type = "t5"
    architecture = "T5ForConditionalGeneration"
    auto_class = "AutoModelForSeq2SeqLM"
    task = "seq2seq-lm"
    prefix = "transformer"
    embeddings = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
    head = "lm_head.weight"
    heads_divide_width = False
    default_feed_forward: ClassVar[str] = "relu"
    keys: ClassVar[Mapping[str, ConfigKey]] = {
        "width": ConfigKey("d_model"),
        "layers": ConfigKey("num_layers"),
        "decoder_layers": ConfigKey("num_decoder_layers", None),
        "heads": ConfigKey("num_heads"),
        "head_width": ConfigKey("d_kv"),
        "ffn_width": ConfigKey("d_ff"),
        "max_positions": ConfigKey("n_positions", 512),
        "relative_buckets": ConfigKey("relative_attention_num_buckets", 32),
        "relative_max_distance": ConfigKey("relative_attention_max_distance", 128),
        "norm_epsilon": ConfigKey("layer_norm_epsilon", 1e-6),
        "dropout": ConfigKey("dropout_rate", 0.1),
        "tied_head": ConfigKey("tie_word_embeddings", True),
    }

    def map_body(self, model: ModelConfig) -> list[WeightMap]:
        return _map_stack(model, "encoder") + _map_stack(model, "decoder")

    def write_config(self, model: ModelConfig) -> dict[str, Any]:
        activation = HF_ACTIVATIONS[model.activation]
        feed_forward = f"gated-{activation}" if model.gated else activation
        return super().write_config(model) | {
            "feed_forward_proj": feed_forward.replace("gated-gelu_new", "gated-gelu"),
            "scale_decoder_outputs": model.tied_head,
            "is_encoder_decoder": True,
        }

    def read_config(self, config: Json) -> dict[str, Any]:
        settings = super().read_config(config)
        feed_forward = config.get("feed_forward_proj", self.default_feed_forward)
        check_fixed_options(config, {"is_gated_act": feed_forward.startswith("gated-"), "is_encoder_decoder": True})
        # "gated-gelu" means the tanh form, which leaves no name for the exact one.
        activation = "gelu_new" if feed_forward == "gated-gelu" else feed_forward.removeprefix("gated-")
        return settings | {
            "preset": "t5-1.1" if feed_forward.startswith("gated-") else "t5",
            "activation": read_activation("feed_forward_proj", config.get("dense_act_fn", activation)),
            "scale_output": config.get("scale_decoder_outputs", settings["tied_head"]),
        }

    def convert(self, model: ModelConfig, tokenizer: Tokenizer) -> ModelConfig:
        return model if model.scale_output else model.model_copy(update={"tied_head": False})


class MT5(T5):
    """T5 1.1 under another name. transformers 5 marks its head as tied whatever it is, so the tensors decide."""

    model_type = "mt5"
    architecture = "MT5ForConditionalGeneration"
    default_feed_forward = "gated-gelu"

    def read_config(self, config: Json) -> dict[str, Any]:
        return super().read_config(config) | {"preset": self.preset, "scale_output": False}
