"""BERT and ELECTRA, which share their encoder."""

from typing import Any

from blankverse.configs.schema import ModelConfig
from blankverse.huggingface.families.family import ACTIVATION_NAMES, Family, plain_heads
from blankverse.huggingface.table import Rule, by_token, linear, norm, same, under

_LAYER = [
    *linear("attention.query", "attention.self.query", bias=True),
    *linear("attention.key", "attention.self.key", bias=True),
    *linear("attention.value", "attention.self.value", bias=True),
    *linear("attention.output", "attention.output.dense", bias=True),
    *norm("attention_norm", "attention.output.LayerNorm", bias=True),
    *linear("ffn.up", "intermediate.dense", bias=True),
    *linear("ffn.down", "output.dense", bias=True),
    *norm("ffn_norm", "output.LayerNorm", bias=True),
]


def _encoder(model: ModelConfig, prefix: str) -> list[Rule]:
    rules = [
        *by_token("embeddings.tokens", "embeddings.word_embeddings.weight"),
        *same("embeddings.positions", "embeddings.position_embeddings.weight"),
        *same("embeddings.types", "embeddings.token_type_embeddings.weight"),
        *norm("embeddings.norm", "embeddings.LayerNorm", bias=True),
        *under("encoder.layers", "encoder.layer.{layer}", _LAYER),
    ]
    if model.embedding_size != model.width:
        rules += linear("encoder.projection", "embeddings_project", bias=True)
    return under("backbone", prefix, rules)


def _requires(model: ModelConfig) -> dict[str, Any]:
    return plain_heads(model) | {
        "norm": "layer",
        "norm_position": "post",
        "gated": False,
        "bias": True,
        "positions": "learned",
        "scale_attention": True,
        "embedding_norm": True,
        "segment_types": model.segment_types or 2,
        "scale_output": False,
    }


def _settings(model: ModelConfig) -> dict[str, Any]:
    return {
        "hidden_size": model.width,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "intermediate_size": model.ffn_size,
        "hidden_act": ACTIVATION_NAMES[model.activation],
        "hidden_dropout_prob": model.dropout,
        "attention_probs_dropout_prob": model.attention_dropout,
        "max_position_embeddings": model.max_positions,
        "type_vocab_size": model.segment_types,
        "layer_norm_eps": model.norm_epsilon,
        "initializer_range": model.init_std,
    }


def _electra_settings(model: ModelConfig) -> dict[str, Any]:
    return _settings(model) | {"embedding_size": model.embedding_size}


BERT = Family(
    model_type="bert",
    architecture="BertForMaskedLM",
    auto_class="AutoModelForMaskedLM",
    task="masked-lm",
    # An untied BERT has two output biases, and which one it uses differs between releases of transformers.
    requires=lambda model: _requires(model) | {"embedding_width": model.width, "tied_head": True},
    settings=_settings,
    table=lambda model: [
        *_encoder(model, "bert"),
        *linear("head.dense", "cls.predictions.transform.dense", bias=True),
        *norm("head.norm", "cls.predictions.transform.LayerNorm", bias=True),
        *by_token("head.bias", "cls.predictions.bias"),
    ],
)

ELECTRA_GENERATOR = Family(
    model_type="electra",
    architecture="ElectraForMaskedLM",
    auto_class="AutoModelForMaskedLM",
    task="masked-lm",
    requires=lambda model: _requires(model) | {"activation": "gelu"},  # Its head ignores `hidden_act`.
    settings=_electra_settings,
    table=lambda model: [
        *_encoder(model, "electra"),
        *linear("head.dense", "generator_predictions.dense", bias=True),
        *norm("head.norm", "generator_predictions.LayerNorm", bias=True),
        *by_token("head.bias", "generator_lm_head.bias"),
        *([] if model.tied_head else by_token("head.table", "generator_lm_head.weight")),
    ],
)

ELECTRA_DISCRIMINATOR = Family(
    model_type="electra",
    architecture="ElectraForPreTraining",
    auto_class="AutoModelForPreTraining",
    task="token-detection",
    requires=_requires,
    settings=_electra_settings,
    table=lambda model: [
        *_encoder(model, "electra"),
        *linear("head.dense", "discriminator_predictions.dense", bias=True),
        *linear("head.output", "discriminator_predictions.dense_prediction", bias=True),
    ],
)
