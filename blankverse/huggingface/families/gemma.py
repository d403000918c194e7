"""Gemma 2, Gemma 3's text model, and T5Gemma, whose two stacks are made of Gemma 2's blocks."""

from collections.abc import Mapping
from typing import Any, ClassVar

from blankverse.configs.equivalence import infer_global_layers
from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.errors import UserError
from blankverse.huggingface.families.attention import (
    read_causal_windows,
    read_rope_by_layer_type,
    write_causal_windows,
)
from blankverse.huggingface.families.family import ConfigKey, Family, Json, check_fixed_options
from blankverse.huggingface.families.llama import LlamaLike, map_attention, map_layer
from blankverse.huggingface.weight_mapping import (
    DECODER_TOKENS,
    HEAD_TABLE,
    TOKENS,
    WeightMap,
    add_prefixes,
    map_norm,
    map_tensor,
)

_FFN_NORMS = {"ffn_norm": "pre_feedforward_layernorm", "ffn_output_norm": "post_feedforward_layernorm"}


class _Gemma(LlamaLike):
    """Every key has a default, since the config of a multimodal Gemma 3 lists only the keys that differ from them."""

    norms: ClassVar[Mapping[str, str]] = {
        "attention_norm": "input_layernorm",
        "attention_output_norm": "post_attention_layernorm",
        **_FFN_NORMS,
    }
    fixed_options: ClassVar[Json] = {"use_bidirectional_attention": False}
    keys = LlamaLike.keys | {
        "width": ConfigKey("hidden_size", 2304),
        "layers": ConfigKey("num_hidden_layers", 26),
        "heads": ConfigKey("num_attention_heads", 8),
        "kv_heads": ConfigKey("num_key_value_heads", 4),
        "head_width": ConfigKey("head_dim", 256),
        "ffn_width": ConfigKey("intermediate_size", 9216),
        "activation": ConfigKey("hidden_activation", "gelu_pytorch_tanh"),
        "tied_head": ConfigKey("tie_word_embeddings", True),
        "attention_scale_width": ConfigKey("query_pre_attn_scalar", 256),
    }

    def write_config(self, model: ModelConfig) -> dict[str, Any]:
        return super().write_config(model) | write_causal_windows(model)


class Gemma2(_Gemma):
    model_type = "gemma2"
    architecture = "Gemma2ForCausalLM"
    keys = _Gemma.keys | {
        "max_positions": ConfigKey("max_position_embeddings", 8192),
        "attention_soft_cap": ConfigKey("attn_logit_softcapping", 50.0),
        "logit_soft_cap": ConfigKey("final_logit_softcapping", 30.0),
    }

    def write_config(self, model: ModelConfig) -> dict[str, Any]:
        return super().write_config(model) | _require_soft_cap(model)

    def read_config(self, config: Json) -> dict[str, Any]:
        settings = super().read_config(config)
        return settings | read_causal_windows(config, "LG", settings["layers"])


class Gemma3(_Gemma):
    """From 4B parameters on, the text model is published inside a class that also has a vision tower."""

    model_type = "gemma3_text"
    container_type = "gemma3"
    architecture = "Gemma3ForCausalLM"
    keys = _Gemma.keys | {
        "max_positions": ConfigKey("max_position_embeddings", 131_072),
        "logit_soft_cap": ConfigKey("final_logit_softcapping", None),
    }

    @property
    def preset(self) -> str:
        return "gemma3"

    def unwrap_config(self, config: Json) -> Json:
        if config.get("model_type") != self.container_type:
            return config
        # The multimodal class has its own head, which applies no soft cap.
        head = {"final_logit_softcapping": None, "tie_word_embeddings": config.get("tie_word_embeddings") is not False}
        return {"vocab_size": 262_208, **(config.get("text_config") or {}), **head, "model_type": self.model_type}

    def unwrap_name(self, name: str) -> str | None:
        if name.removeprefix("model.").startswith(("vision_tower.", "multi_modal_projector.")):
            return None
        return name.replace("model.language_model.", "model.").removeprefix("language_model.")

    def write_config(self, model: ModelConfig) -> dict[str, Any]:
        return super().write_config(model) | {"rope_local_base_freq": model.window_rope_theta or model.rope_theta}

    def read_rope(self, config: Json) -> dict[str, Any]:
        return read_rope_by_layer_type(config, 1_000_000.0, config.get("rope_local_base_freq", 10_000.0))

    def read_config(self, config: Json) -> dict[str, Any]:
        settings = super().read_config(config)
        period = config.get("sliding_window_pattern", 6)
        return settings | read_causal_windows(config, "L" * (period - 1) + "G", settings["layers"])


class T5Gemma(Family):
    """Each stack has a Gemma 2 config of its own. They may differ here in their depth and their window.

    A `sliding_window` of W reaches W - 1 tokens back in the decoder. In the encoder it reaches W tokens each way in
    transformers 5, which this class follows, and W - 1 in transformers 4.
    """

    model_type = "t5gemma"
    architecture = "T5GemmaForConditionalGeneration"
    auto_class = "AutoModelForSeq2SeqLM"
    task = "seq2seq-lm"
    prefix = "model"
    embeddings = ("model.decoder.embed_tokens.weight",)
    head = "lm_head.out_proj.weight"
    keys: ClassVar[Mapping[str, ConfigKey]] = {}

    _stack = Gemma2()

    def map_weights(self, model: ModelConfig) -> list[WeightMap]:
        maps = map_tensor(TOKENS, "model.encoder.embed_tokens.weight") + self.map_body(model)
        if model.separate_embeddings:
            maps += map_tensor(DECODER_TOKENS, *self.embeddings, *([self.head] if model.tied_head else []))
        return maps if model.tied_head else maps + map_tensor(HEAD_TABLE, self.head)

    def map_body(self, model: ModelConfig) -> list[WeightMap]:
        def norms(branch: str, hf_name: str) -> dict[str, str]:
            return {f"{branch}_norm": f"pre_{hf_name}_layernorm", f"{branch}_output_norm": f"post_{hf_name}_layernorm"}

        encoder_norms = norms("attention", "self_attn") | _FFN_NORMS
        decoder = map_layer(model, encoder_norms | norms("cross_attention", "cross_attn"))
        decoder += map_attention(model, "cross_attention", "cross_attn")
        maps = []
        for stack, layer in (("encoder", map_layer(model, encoder_norms)), ("decoder", decoder)):
            maps += add_prefixes(f"backbone.{stack}.layers", f"model.{stack}.layers.{{layer}}", layer)
            maps += map_norm(f"backbone.{stack}.final_norm", f"model.{stack}.norm", bias=False)
        return maps

    def convert(self, model: ModelConfig, tokenizer: Tokenizer) -> ModelConfig:
        return model.model_copy(update={"separate_embeddings": True})

    def write_config(self, model: ModelConfig) -> dict[str, Any]:
        encoder, decoder = (
            self._stack.write_config(model.model_copy(update={"stack": "decoder", "layers": layers}))
            for layers in (model.layers, model.num_decoder_layers)
        )
        if model.window is not None:
            encoder["sliding_window"] = model.encoder_window or model.window
        return {
            "encoder": encoder,
            "decoder": decoder,
            "is_encoder_decoder": True,
            "tie_word_embeddings": model.tied_head,
            "dropout_rate": model.dropout,
            "attention_dropout": model.attention_dropout,
            **_require_soft_cap(model),
        }

    def read_config(self, config: Json) -> dict[str, Any]:
        check_fixed_options(config, {"is_encoder_decoder": True, "is_causal": None})
        shared = {"tie_word_embeddings": config.get("tie_word_embeddings", True)}
        shared["attention_dropout"] = config.get("attention_dropout", 0.0)
        stacks = [{**(config.get(name) or {}), **shared} for name in ("encoder", "decoder")]
        encoder, decoder = map(self._stack.read_config, stacks)
        own = {"layers", "window", "max_positions", "init_std", "logit_soft_cap", *infer_global_layers((True,))}
        if key := next((key for key in sorted(decoder.keys() - own) if encoder.get(key) != decoder[key]), None):
            raise UserError(f"its encoder and its decoder differ in model.{key}, and must not. Use a balanced model.")
        shallower, deeper = sorted((ModelConfig.model_construct(**one) for one in (encoder, decoder)), key=_depth)
        if deeper.windowed_layers(shallower.layers) != shallower.is_windowed:
            raise UserError("its encoder and its decoder have different layer_types, and must not. Use another model.")
        settings = decoder | deeper.model_dump(include=set(infer_global_layers((True,))))
        return settings | {
            "preset": self.preset,
            "layers": encoder["layers"],
            "decoder_layers": decoder["layers"],
            "window": decoder["window"] or encoder["window"],
            "encoder_window": encoder["window"] and encoder["window"] + 1,
            "dropout": config.get("dropout_rate", 0.0),
        }

    def unwrap_config(self, config: Json) -> Json:
        decoder = {"vocab_size": 256_000, "bos_token_id": 2, **(config.get("decoder") or {})}
        return {**config, "vocab_size": decoder["vocab_size"], "decoder_start_token_id": decoder["bos_token_id"]}

    def wrap_config(self, config: dict[str, Any]) -> dict[str, Any]:
        own = {key: config[key] for key in ("vocab_size", "pad_token_id", "eos_token_id")}
        own["bos_token_id"] = config["decoder_start_token_id"]
        return {**config, **own, "encoder": config["encoder"] | own, "decoder": config["decoder"] | own}


def _require_soft_cap(model: ModelConfig) -> dict[str, Any]:
    """In transformers 4, the default attention implementation silently ignores the soft cap."""
    return {"_attn_implementation": "eager"} if model.attention_soft_cap else {}


def _depth(model: ModelConfig) -> int:
    return model.layers
