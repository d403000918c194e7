"""BERT, and the families that share its post-norm encoder: RoBERTa, XLM-R, DistilBERT, ALBERT and ELECTRA."""

from collections.abc import Mapping
from typing import Any, ClassVar

from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.huggingface.families.family import ConfigKey, Family, Json, SecondHead
from blankverse.huggingface.weight_mapping import WeightMap, add_prefixes, map_linear, map_norm, map_tensor

_KEYS = {
    "width": ConfigKey("hidden_size"),
    "layers": ConfigKey("num_hidden_layers"),
    "heads": ConfigKey("num_attention_heads"),
    "ffn_width": ConfigKey("intermediate_size"),
    "activation": ConfigKey("hidden_act", "gelu"),
    "dropout": ConfigKey("hidden_dropout_prob", 0.1),
    "attention_dropout": ConfigKey("attention_probs_dropout_prob", 0.1),
    "max_positions": ConfigKey("max_position_embeddings", 512),
    "segment_types": ConfigKey("type_vocab_size", 2),
    "norm_epsilon": ConfigKey("layer_norm_eps", 1e-12),
    "init_std": ConfigKey("initializer_range", 0.02),
    "tied_head": ConfigKey("tie_word_embeddings", True),
}
_FACTORED_KEYS = _KEYS | {"embedding_width": ConfigKey("embedding_size", 128)}


def _map_modules(hf_names: Mapping[str, str]) -> list[WeightMap]:
    """Map norms and linear layers that all have biases."""
    maps = []
    for param_name, hf_name in hf_names.items():
        map_module = map_norm if param_name.endswith("norm") else map_linear
        maps += map_module(param_name, hf_name, bias=True)
    return maps


class _Encoder(Family):
    auto_class = "AutoModelForMaskedLM"
    task = "masked-lm"
    keys = _KEYS
    fixed_options: ClassVar[Json] = {
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "add_cross_attention": False,
    }

    layers: ClassVar[str] = "encoder.layer.{layer}"
    layer_modules: ClassVar[Mapping[str, str]] = {
        **{f"attention.{name}": f"attention.self.{name}" for name in ("query", "key", "value")},
        "attention.output": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "ffn.up": "intermediate.dense",
        "ffn.down": "output.dense",
        "ffn_norm": "output.LayerNorm",
    }
    projection: ClassVar[str] = "embeddings_project"
    head_modules: ClassVar[Mapping[str, str]]
    head_bias: ClassVar[tuple[str, ...]] = ()
    """The names of the output bias. Most classes have two, and releases differ in which one an untied head uses."""

    def map_body(self, model: ModelConfig) -> list[WeightMap]:
        backbone = [
            *map_tensor("embeddings.positions", "embeddings.position_embeddings.weight"),
            *map_norm("embeddings.norm", "embeddings.LayerNorm", bias=True),
        ]
        if "segment_types" in self.keys:
            backbone += map_tensor("embeddings.types", "embeddings.token_type_embeddings.weight")
        if model.projects_embeddings:
            backbone += map_linear("encoder.projection", self.projection, bias=True)
        backbone += add_prefixes("encoder.layers", self.layers, _map_modules(self.layer_modules))
        maps = add_prefixes("backbone", self.prefix, backbone) + _map_modules(self.head_modules)
        if self.head_bias:
            names = self.head_bias if model.tied_head else self.head_bias[::-1]
            maps += map_tensor("head.bias", *names, writes_aliases=not model.tied_head)
        return maps

    def write_config(self, model: ModelConfig) -> dict[str, Any]:
        # The class always adds a token type embedding, so a model without one must not read back as itself.
        types = {"type_vocab_size": model.segment_types or 2} if "segment_types" in self.keys else {}
        return super().write_config(model) | types


class Bert(_Encoder):
    model_type = prefix = "bert"
    architecture = "BertForMaskedLM"
    embeddings = ("bert.embeddings.word_embeddings.weight",)
    head = "cls.predictions.decoder.weight"
    head_bias = ("cls.predictions.bias", "cls.predictions.decoder.bias")
    head_modules: ClassVar[Mapping[str, str]] = {
        "head.dense": "cls.predictions.transform.dense",
        "head.norm": "cls.predictions.transform.LayerNorm",
    }


class BertWithPairs(Bert):
    architecture = "BertForPreTraining"
    auto_class = "AutoModelForPreTraining"
    second_head = SecondHead("pair_head", "cls.seq_relationship.weight", "nsp")
    head_modules: ClassVar[Mapping[str, str]] = {
        **Bert.head_modules,
        "pair_head.pooler": "bert.pooler.dense",
        "pair_head.output": "cls.seq_relationship",
    }


class Roberta(_Encoder):
    """RoBERTa counts positions from the padding id plus one, so its position table has that many unused rows."""

    model_type = prefix = "roberta"
    architecture = "RobertaForMaskedLM"
    embeddings = ("roberta.embeddings.word_embeddings.weight",)
    head = "lm_head.decoder.weight"
    head_bias = ("lm_head.bias", "lm_head.decoder.bias")
    head_modules: ClassVar[Mapping[str, str]] = {"head.dense": "lm_head.dense", "head.norm": "lm_head.layer_norm"}

    def write_config(self, model: ModelConfig) -> dict[str, Any]:
        rows = model.position_offset + (model.max_positions or 0)
        pad = model.position_offset - 1
        return super().write_config(model) | {"max_position_embeddings": rows, "pad_token_id": pad}

    def read_config(self, config: Json) -> dict[str, Any]:
        settings = super().read_config(config)
        offset = config.get("pad_token_id", 1) + 1
        rows = settings["max_positions"] - offset
        return settings | {"position_offset": offset, "position_skips_pad_id": True, "max_positions": rows}

    def convert(self, model: ModelConfig, tokenizer: Tokenizer) -> ModelConfig:
        if model.position_skips_pad_id:
            return model
        # The class always skips one id, so give it the one that no text contains.
        return model.model_copy(update={"position_offset": tokenizer["pad"] + 1, "position_skips_pad_id": True})

    def unmet_requirement(self, model: ModelConfig, tokenizer: Tokenizer) -> str | None:
        if tokenizer.find("pad") is None and not model.position_skips_pad_id:
            return "a data.tokenizer with a padding token"
        return super().unmet_requirement(model, tokenizer)


class XlmRoberta(Roberta):
    model_type = "xlm-roberta"
    architecture = "XLMRobertaForMaskedLM"


class DistilBert(_Encoder):
    model_type = prefix = "distilbert"
    architecture = "DistilBertForMaskedLM"
    embeddings = ("distilbert.embeddings.word_embeddings.weight",)
    head = "vocab_projector.weight"
    head_bias = ("vocab_projector.bias",)
    head_modules: ClassVar[Mapping[str, str]] = {"head.dense": "vocab_transform", "head.norm": "vocab_layer_norm"}
    keys = {key: _KEYS[key] for key in ("max_positions", "init_std", "tied_head")} | {
        "width": ConfigKey("dim"),
        "layers": ConfigKey("n_layers"),
        "heads": ConfigKey("n_heads"),
        "ffn_width": ConfigKey("hidden_dim"),
        "activation": ConfigKey("activation", "gelu"),
        "dropout": ConfigKey("dropout", 0.1),
        "attention_dropout": ConfigKey("attention_dropout", 0.1),
    }
    layers = "transformer.layer.{layer}"
    layer_modules: ClassVar[Mapping[str, str]] = {
        **{f"attention.{name}": f"attention.{name[0]}_lin" for name in ("query", "key", "value")},
        "attention.output": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "ffn.up": "ffn.lin1",
        "ffn.down": "ffn.lin2",
        "ffn_norm": "output_layer_norm",
    }


class Albert(_Encoder):
    model_type = prefix = "albert"
    architecture = "AlbertForMaskedLM"
    embeddings = ("albert.embeddings.word_embeddings.weight",)
    head = "predictions.decoder.weight"
    head_bias = ("predictions.decoder.bias", "predictions.bias")
    head_modules: ClassVar[Mapping[str, str]] = {
        "head.dense": "predictions.dense",
        "head.norm": "predictions.LayerNorm",
    }
    keys = _FACTORED_KEYS | {
        "activation": ConfigKey("hidden_act", "gelu_new"),
        "dropout": ConfigKey("hidden_dropout_prob", 0.0),
        "attention_dropout": ConfigKey("attention_probs_dropout_prob", 0.0),
    }
    fixed_options: ClassVar[Json] = {**_Encoder.fixed_options, "num_hidden_groups": 1, "inner_group_num": 1}
    projection = "encoder.embedding_hidden_mapping_in"
    layers = "encoder.albert_layer_groups.{layer}.albert_layers.0"
    layer_modules: ClassVar[Mapping[str, str]] = {
        **{f"attention.{name}": f"attention.{name}" for name in ("query", "key", "value")},
        "attention.output": "attention.dense",
        "attention_norm": "attention.LayerNorm",
        "ffn.up": "ffn",
        "ffn.down": "ffn_output",
        "ffn_norm": "full_layer_layer_norm",
    }


class AlbertWithPairs(Albert):
    architecture = "AlbertForPreTraining"
    auto_class = "AutoModelForPreTraining"
    second_head = SecondHead("pair_head", "sop_classifier.classifier.weight", "sop")
    head_modules: ClassVar[Mapping[str, str]] = {
        **Albert.head_modules,
        "pair_head.pooler": "albert.pooler",
        "pair_head.output": "sop_classifier.classifier",
    }


class ElectraGenerator(_Encoder):
    model_type = prefix = "electra"
    architecture = "ElectraForMaskedLM"
    embeddings = ("electra.embeddings.word_embeddings.weight",)
    head: ClassVar[str | None] = "generator_lm_head.weight"
    head_bias: ClassVar[tuple[str, ...]] = ("generator_lm_head.bias",)
    head_modules: ClassVar[Mapping[str, str]] = {
        "head.dense": "generator_predictions.dense",
        "head.norm": "generator_predictions.LayerNorm",
    }
    keys = _FACTORED_KEYS


class ElectraDiscriminator(ElectraGenerator):
    architecture = "ElectraForPreTraining"
    auto_class = "AutoModelForPreTraining"
    task = "token-detection"
    head, head_bias = None, ()
    head_modules: ClassVar[Mapping[str, str]] = {
        "head.dense": "discriminator_predictions.dense",
        "head.output": "discriminator_predictions.dense_prediction",
    }

    def convert(self, model: ModelConfig, tokenizer: Tokenizer) -> ModelConfig:
        # The class has no vocabulary head, so this setting changes nothing.
        return model.model_copy(update={"head_activation": "gelu"})
