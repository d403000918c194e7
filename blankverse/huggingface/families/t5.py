"""T5 1.0 and 1.1."""

from typing import Any

from blankverse.configs.schema import ModelConfig
from blankverse.huggingface.families.family import ACTIVATION_NAMES, Family
from blankverse.huggingface.table import Rule, by_token, linear, norm, same, under

_ATTENTION = {"query": "q", "key": "k", "value": "v", "output": "o"}


def _stack(model: ModelConfig, name: str) -> list[Rule]:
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


def _requires(model: ModelConfig) -> dict[str, Any]:
    return {
        "kv_heads": model.heads,
        "embedding_width": model.width,
        "norm": "rms",
        "norm_position": "pre",
        # "gated-gelu" means the tanh form, which leaves no name for the exact one.
        "activation": "gelu_tanh" if model.gated and model.activation == "gelu" else model.activation,
        "bias": False,
        "positions": "relative",
        "scale_attention": False,
        "embedding_norm": False,
        "segment_types": 0,
        "scale_output": model.tied_head,  # transformers 4 has one flag for both.
    }


def _settings(model: ModelConfig) -> dict[str, Any]:
    feed_forward = "gated-" * model.gated + ACTIVATION_NAMES[model.activation]
    return {
        "d_model": model.width,
        "num_layers": model.layers,
        "num_decoder_layers": model.num_decoder_layers,
        "num_heads": model.heads,
        "d_kv": model.head_size,
        "d_ff": model.ffn_size,
        "feed_forward_proj": feed_forward.replace("gated-gelu_new", "gated-gelu"),
        "relative_attention_num_buckets": model.relative_buckets,
        "relative_attention_max_distance": model.relative_max_distance,
        "layer_norm_epsilon": model.norm_epsilon,
        "dropout_rate": model.dropout,
        "scale_decoder_outputs": model.scale_output,
        "is_encoder_decoder": True,
    }


T5 = Family(
    model_type="t5",
    architecture="T5ForConditionalGeneration",
    auto_class="AutoModelForSeq2SeqLM",
    task="seq2seq-lm",
    requires=_requires,
    settings=_settings,
    table=lambda model: [
        *by_token("backbone.embeddings.tokens", "shared.weight"),
        *_stack(model, "encoder"),
        *_stack(model, "decoder"),
        *([] if model.tied_head else by_token("head.table", "lm_head.weight")),
    ],
)
