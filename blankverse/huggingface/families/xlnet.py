"""The XLNet family."""

from collections.abc import Mapping
from typing import Any, ClassVar

from blankverse.configs.model import ModelConfig
from blankverse.huggingface.families.family import ConfigKey, Family, Json, unsupported_error
from blankverse.huggingface.weight_mapping import WeightMap, add_prefixes, map_linear, map_norm, map_tensor

_BY_HEAD = {
    "query.kernel": "q",
    "key.kernel": "k",
    "value.kernel": "v",
    "output.kernel": "o",
    "relative.distance.kernel": "r",
    "relative.types": "seg_embed",
    "relative.content_bias": "r_w_bias",
    "relative.distance_bias": "r_r_bias",
    "relative.type_bias": "r_s_bias",
}


class XLNet(Family):
    """XLNet's memory of earlier segments has no weights, so blankverse neither trains nor needs it."""

    model_type = "xlnet"
    architecture = "XLNetLMHeadModel"
    auto_class = "AutoModelForCausalLM"
    task = "permutation-lm"
    prefix = "transformer"
    embeddings = ("transformer.word_embedding.weight",)
    head = "lm_loss.weight"
    fixed_options: ClassVar[Json] = {"attn_type": "bi", "bi_data": False}
    keys: ClassVar[Mapping[str, ConfigKey]] = {
        "width": ConfigKey("d_model"),
        "layers": ConfigKey("n_layer"),
        "heads": ConfigKey("n_head"),
        "ffn_width": ConfigKey("d_inner"),
        "activation": ConfigKey("ff_activation", "gelu"),
        "norm_epsilon": ConfigKey("layer_norm_eps", 1e-12),
        "dropout": ConfigKey("dropout", 0.1),
        "init_std": ConfigKey("initializer_range", 0.02),
        "tied_head": ConfigKey("tie_word_embeddings", True),
    }

    def map_body(self, model: ModelConfig) -> list[WeightMap]:
        layer = [
            WeightMap((f"attention.{name}",), f"rel_attn.{hf_name}", transposed=hf_name == "o", groups=model.heads)
            for name, hf_name in _BY_HEAD.items()
        ]
        layer += [
            *map_norm("attention_norm", "rel_attn.layer_norm", bias=True),
            *map_linear("ffn.up", "ff.layer_1", bias=True),
            *map_linear("ffn.down", "ff.layer_2", bias=True),
            *map_norm("ffn_norm", "ff.layer_norm", bias=True),
        ]
        return [
            WeightMap(("backbone.query",), "transformer.mask_emb", groups=1),
            *add_prefixes("backbone.encoder.layers", "transformer.layer.{layer}", layer),
            *map_tensor("head.bias", "lm_loss.bias"),
        ]

    def write_config(self, model: ModelConfig) -> dict[str, Any]:
        return super().write_config(model) | {"d_head": model.width // model.heads, "mem_len": None}

    def read_config(self, config: Json) -> dict[str, Any]:
        if (config.get("clamp_len") or 0) > 0:
            raise unsupported_error("clamp_len", config["clamp_len"])
        return super().read_config(config)
