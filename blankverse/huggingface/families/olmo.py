"""OLMo 2, and OLMo 3, which adds sliding window layers to it."""

from collections.abc import Mapping
from typing import Any, ClassVar

from blankverse.configs.model import ModelConfig
from blankverse.errors import UserError
from blankverse.huggingface.families.attention import (
    read_causal_windows,
    read_rope_by_layer_type,
    write_causal_windows,
    write_rope,
)
from blankverse.huggingface.families.family import ConfigKey, Json
from blankverse.huggingface.families.llama import LlamaLike

_OLMO3_THETA = 500_000.0


class Olmo2(LlamaLike):
    model_type = "olmo2"
    architecture = "Olmo2ForCausalLM"
    heads_divide_width = False
    keys = LlamaLike.keys | {"norm_epsilon": ConfigKey("rms_norm_eps", 1e-5)}
    norms: ClassVar[Mapping[str, str]] = {
        "attention_norm": "post_attention_layernorm",
        "ffn_norm": "post_feedforward_layernorm",
    }


class Olmo3(Olmo2):
    """transformers 4 applies `rope_theta` to every layer. Version 5 leaves the windowed layers at their default."""

    model_type = "olmo3"
    architecture = "Olmo3ForCausalLM"

    def write_config(self, model: ModelConfig) -> dict[str, Any]:
        unscaled = {"rope_type": "default", "rope_theta": model.rope_theta}
        full = unscaled | write_rope(model).get("rope_scaling", {})
        rope = {"rope_parameters": {"full_attention": full, "sliding_attention": unscaled}}
        return super().write_config(model) | write_causal_windows(model) | rope

    def read_rope(self, config: Json) -> dict[str, Any]:
        is_explicit = "rope_theta" in ((config.get("rope_parameters") or {}).get("sliding_attention") or {})
        if not is_explicit and config.get("rope_theta", _OLMO3_THETA) != _OLMO3_THETA:
            raise UserError(
                f"rope_theta={config['rope_theta']} is ambiguous: transformers 4 applies it to the sliding window "
                "layers, and version 5 does not. Set rope_parameters.sliding_attention.rope_theta."
            )
        return read_rope_by_layer_type(config, _OLMO3_THETA, _OLMO3_THETA)

    def read_config(self, config: Json) -> dict[str, Any]:
        settings = super().read_config(config)
        return settings | read_causal_windows(config, "LLLG", settings["layers"])
