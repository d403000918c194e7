"""BERT, and the families that keep its post-norm encoder: RoBERTa, ALBERT and ELECTRA."""

from collections.abc import Mapping
from typing import Any, ClassVar

from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.huggingface.families.family import Family, Json, Key, SecondHead
from blankverse.huggingface.weight_mapping import WeightMap, linear, norm, same, under

_KEYS = {
    "width": Key("hidden_size"),
    "layers": Key("num_hidden_layers"),
    "heads": Key("num_attention_heads"),
    "ffn_width": Key("intermediate_size"),
    "activation": Key("hidden_act", "gelu"),
    "dropout": Key("hidden_dropout_prob", 0.1),
    "attention_dropout": Key("attention_probs_dropout_prob", 0.1),
    "max_positions": Key("max_position_embeddings", 512),
    "segment_types": Key("type_vocab_size", 2),
    "norm_epsilon": Key("layer_norm_eps", 1e-12),
    "init_std": Key("initializer_range", 0.02),
    "tied_head": Key("tie_word_embeddings", True),
}
_FACTORED_KEYS = _KEYS | {"embedding_width": Key("embedding_size", 128)}


def _modules(names: Mapping[str, str]) -> list[WeightMap]:
    kinds = {ours: norm if ours.endswith("norm") else linear for ours in names}
    return [rule for ours, theirs in names.items() for rule in kinds[ours](ours, theirs, bias=True)]


class _Encoder(Family):
    auto_class = "AutoModelForMaskedLM"
    task = "masked-lm"
    keys = _KEYS
    assumes: ClassVar[Json] = {"position_embedding_type": "absolute", "is_decoder": False, "add_cross_attention": False}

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
    """Most classes have it under two names, and which one an untied head uses differs between releases."""

    def body(self, model: ModelConfig) -> list[WeightMap]:
        backbone = [
            *same("embeddings.positions", "embeddings.position_embeddings.weight"),
            *same("embeddings.types", "embeddings.token_type_embeddings.weight"),
            *norm("embeddings.norm", "embeddings.LayerNorm", bias=True),
            *linear("encoder.projection", self.projection, bias=True) * model.projects_embeddings,
            *under("encoder.layers", self.layers, _modules(self.layer_modules)),
        ]
        rules = under("backbone", self.prefix, backbone) + _modules(self.head_modules)
        if self.head_bias:
            names = self.head_bias if model.tied_head else self.head_bias[::-1]
            rules += same("head.bias", *names, repeated=not model.tied_head)
        return rules

    def write(self, model: ModelConfig) -> dict[str, Any]:
        # The class always adds a segment's embedding, so a model with none must read back as another.
        return super().write(model) | {"type_vocab_size": model.segment_types or 2}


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
    """Its positions count from the id of padding plus one, so its table has that many unused rows."""

    model_type = prefix = "roberta"
    architecture = "RobertaForMaskedLM"
    embeddings = ("roberta.embeddings.word_embeddings.weight",)
    head = "lm_head.decoder.weight"
    head_bias = ("lm_head.bias", "lm_head.decoder.bias")
    head_modules: ClassVar[Mapping[str, str]] = {"head.dense": "lm_head.dense", "head.norm": "lm_head.layer_norm"}

    def write(self, model: ModelConfig) -> dict[str, Any]:
        rows = model.position_offset + (model.max_positions or 0)
        return super().write(model) | {"max_position_embeddings": rows, "pad_token_id": model.position_offset - 1}

    def read(self, config: Json) -> dict[str, Any]:
        settings, offset = super().read(config), config.get("pad_token_id", 1) + 1
        rows = settings["max_positions"] - offset
        return settings | {"position_offset": offset, "position_skips_pad_id": True, "max_positions": rows}

    def recast(self, model: ModelConfig, tokenizer: Tokenizer) -> ModelConfig:
        if model.position_skips_pad_id:
            return model
        # The class always skips one id, so give it the one that no text contains.
        return model.model_copy(update={"position_offset": tokenizer["pad"] + 1, "position_skips_pad_id": True})

    def obstacle(self, model: ModelConfig, tokenizer: Tokenizer) -> str | None:
        if tokenizer.find("pad") is None and not model.position_skips_pad_id:
            return "a data.tokenizer with a padding token"
        return super().obstacle(model, tokenizer)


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
        "activation": Key("hidden_act", "gelu_new"),
        "dropout": Key("hidden_dropout_prob", 0.0),
        "attention_dropout": Key("attention_probs_dropout_prob", 0.0),
    }
    assumes: ClassVar[Json] = {**_Encoder.assumes, "num_hidden_groups": 1, "inner_group_num": 1}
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

    def recast(self, model: ModelConfig, tokenizer: Tokenizer) -> ModelConfig:
        return model.model_copy(update={"head_activation": "gelu"})  # It has no vocabulary head for that to change.
