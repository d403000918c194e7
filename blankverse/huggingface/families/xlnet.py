"""XLNet."""

from collections.abc import Mapping
from typing import Any, ClassVar

from blankverse.configs.model import ModelConfig
from blankverse.huggingface.families.family import Family, Json, Key, unsupported
from blankverse.huggingface.weight_mapping import WeightMap, linear, norm, same, under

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
    """Its memory of earlier text holds no weights, and is neither trained nor needed."""

    model_type = "xlnet"
    architecture = "XLNetLMHeadModel"
    auto_class = "AutoModelForCausalLM"
    task = "permutation-lm"
    prefix = "transformer"
    embeddings = ("transformer.word_embedding.weight",)
    head = "lm_loss.weight"
    assumes: ClassVar[Json] = {"attn_type": "bi", "bi_data": False}
    keys: ClassVar[Mapping[str, Key]] = {
        "width": Key("d_model"),
        "layers": Key("n_layer"),
        "heads": Key("n_head"),
        "ffn_width": Key("d_inner"),
        "activation": Key("ff_activation", "gelu"),
        "norm_epsilon": Key("layer_norm_eps", 1e-12),
        "dropout": Key("dropout", 0.1),
        "init_std": Key("initializer_range", 0.02),
        "tied_head": Key("tie_word_embeddings", True),
    }

    def body(self, model: ModelConfig) -> list[WeightMap]:
        layer = [
            *(
                WeightMap((f"attention.{ours}",), f"rel_attn.{theirs}", transposed=theirs == "o", groups=model.heads)
                for ours, theirs in _BY_HEAD.items()
            ),
            *norm("attention_norm", "rel_attn.layer_norm", bias=True),
            *linear("ffn.up", "ff.layer_1", bias=True),
            *linear("ffn.down", "ff.layer_2", bias=True),
            *norm("ffn_norm", "ff.layer_norm", bias=True),
        ]
        return [
            WeightMap(("backbone.query",), "transformer.mask_emb", groups=1),
            *under("backbone.encoder.layers", "transformer.layer.{layer}", layer),
            *same("head.bias", "lm_loss.bias"),
        ]

    def write(self, model: ModelConfig) -> dict[str, Any]:
        return super().write(model) | {"d_head": model.width // model.heads, "mem_len": None}

    def read(self, config: Json) -> dict[str, Any]:
        if (config.get("clamp_len") or 0) > 0:
            raise unsupported("clamp_len", config["clamp_len"])
        return super().read(config)
