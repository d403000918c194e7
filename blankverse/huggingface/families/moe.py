"""The mixtures of experts with Llama's attention: Mixtral, Qwen3-MoE and OLMoE.

A file has either a tensor for each expert, which transformers 4 and 5 both read, or version 5's fused tensors.
"""

import dataclasses
from collections.abc import Collection
from typing import Any, ClassVar

from blankverse.configs.model import ModelConfig
from blankverse.errors import UserError
from blankverse.huggingface.families.attention import read_causal_windows, read_rope
from blankverse.huggingface.families.family import ConfigKey, Json, unsupported_error
from blankverse.huggingface.families.llama import LlamaLike, map_layer
from blankverse.huggingface.weight_mapping import WeightMap, add_prefixes, map_linear, map_norm

_KEYS = {key: value for key, value in LlamaLike.keys.items() if key != "ffn_width"}
_FUSED_GATE_UP, _FUSED_DOWN = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"


class _Moe(LlamaLike):
    has_experts = True
    heads_divide_width = False
    module: ClassVar[str] = "mlp"
    projections: ClassVar[tuple[str, str, str]] = ("gate_proj", "up_proj", "down_proj")
    count_key: ClassVar[ConfigKey]
    """The number of experts. transformers 5 may write it under either of two names."""

    def map_body(self, model: ModelConfig) -> list[WeightMap]:
        layers, dense = f"backbone.{model.stack}", model.count_dense_layers(model.layers)
        maps = [one for one in map_layer(model, self.norms) if not one.param_names[0].startswith("ffn.")]
        maps += map_linear("ffn.router", f"{self.module}.gate", bias=False)
        for name, hf_name in zip(("gate", "up", "down"), self.projections, strict=True):
            maps += map_linear(f"ffn.experts.{name}", f"{self.module}.experts.{{expert}}.{hf_name}", bias=False)
        maps = [dataclasses.replace(one, layer_offset=dense) for one in maps]
        return [
            *add_prefixes(
                f"{layers}.dense_layers", "model.layers.{layer}", map_layer(model, self.norms) if dense else ()
            ),
            *add_prefixes(f"{layers}.layers", "model.layers.{layer}", maps),
            *map_norm(f"{layers}.final_norm", "model.norm", bias=False),
        ]

    def match_layout(self, maps: list[WeightMap], stored_names: Collection[str]) -> list[WeightMap]:
        if not any(name.endswith(_FUSED_GATE_UP) for name in stored_names):
            return maps
        gate, up, down = (one for one in maps if "{expert}" in one.hf_name)
        layer = gate.hf_name.partition(f".{self.module}.")[0]
        others = (one for one in maps if "{expert}" not in one.hf_name)
        return [
            *(dataclasses.replace(one, hf_name=one.hf_name.replace(f".{self.module}.", ".mlp.")) for one in others),
            dataclasses.replace(
                gate, param_names=gate.param_names + up.param_names, hf_name=f"{layer}.{_FUSED_GATE_UP}"
            ),
            dataclasses.replace(down, hf_name=f"{layer}.{_FUSED_DOWN}"),
        ]

    def write_config(self, model: ModelConfig) -> dict[str, Any]:
        # The default kernel of transformers 5 needs rows of whole 16-byte units.
        kernel = {"experts_implementation": "eager"} if model.width % 8 or model.expert_size % 8 else {}
        return (
            super().write_config(model)
            | kernel
            | {
                self.count_key.name: model.experts,
                # transformers averages the balance loss over the layers, as blankverse does.
                "router_aux_loss_coef": model.balance_weight,
            }
        )

    def read_config(self, config: Json) -> dict[str, Any]:
        counts = {config[key] for key in ("num_experts", "num_local_experts") if config.get(key) is not None}
        if len(counts) > 1:
            raise UserError("num_experts and num_local_experts differ. Keep the one that fits the weights.")
        return super().read_config(config) | {"experts": next(iter(counts), self.count_key.default)}


class Mixtral(_Moe):
    model_type = "mixtral"
    architecture = "MixtralForCausalLM"
    module, projections = "block_sparse_moe", ("w1", "w3", "w2")
    count_key = ConfigKey("num_local_experts", 8)
    fixed_attention_bias = "none"
    keys = _KEYS | {
        "expert_width": ConfigKey("intermediate_size", 14_336),
        "experts_per_token": ConfigKey("num_experts_per_tok", 2),
        "kv_heads": ConfigKey("num_key_value_heads", 8),
        "max_positions": ConfigKey("max_position_embeddings", 131_072),
        "norm_epsilon": ConfigKey("rms_norm_eps", 1e-5),
    }

    def write_config(self, model: ModelConfig) -> dict[str, Any]:
        return super().write_config(model) | {"sliding_window": model.window and model.window + 1}

    def read_rope(self, config: Json) -> dict[str, Any]:
        return read_rope(config, default_theta=1_000_000.0)

    def read_config(self, config: Json) -> dict[str, Any]:
        settings = super().read_config(config)
        return settings | read_causal_windows({"sliding_window": config.get("sliding_window")}, "L", settings["layers"])


class Qwen3Moe(_Moe):
    model_type = "qwen3_moe"
    architecture = "Qwen3MoeForCausalLM"
    count_key = ConfigKey("num_experts", 128)
    fixed_options: ClassVar[Json] = {"decoder_sparse_step": 1}
    keys = _KEYS | {
        "ffn_width": ConfigKey("intermediate_size", 6144),
        "expert_width": ConfigKey("moe_intermediate_size", 768),
        "experts_per_token": ConfigKey("num_experts_per_tok", 8),
        "router_normalize": ConfigKey("norm_topk_prob", False),
        "kv_heads": ConfigKey("num_key_value_heads", 4),
        "max_positions": ConfigKey("max_position_embeddings", 32_768),
    }

    @property
    def preset(self) -> str:
        return "qwen3-moe"

    def write_config(self, model: ModelConfig) -> dict[str, Any]:
        return super().write_config(model) | {
            "intermediate_size": model.ffn_size,
            "mlp_only_layers": list(range(model.dense_layers)),
            "use_sliding_window": model.window is not None,
            "sliding_window": model.window and model.window + 1,
        }

    def read_config(self, config: Json) -> dict[str, Any]:
        settings, dense = super().read_config(config), sorted(config.get("mlp_only_layers") or ())
        if dense != list(range(len(dense))):
            raise unsupported_error("mlp_only_layers", dense)
        size = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
        windows = read_causal_windows({"sliding_window": size}, "L", settings["layers"])
        return settings | windows | {"dense_layers": len(dense)}


class Olmoe(_Moe):
    model_type = "olmoe"
    architecture = "OlmoeForCausalLM"
    heads_divide_width = True
    count_key = ConfigKey("num_experts", 64)
    fixed_options: ClassVar[Json] = {"clip_qkv": None}
    keys = {key: value for key, value in _KEYS.items() if key != "head_width"} | {
        "expert_width": ConfigKey("intermediate_size", 2048),
        "experts_per_token": ConfigKey("num_experts_per_tok", 8),
        "router_normalize": ConfigKey("norm_topk_prob", False),
        "max_positions": ConfigKey("max_position_embeddings", 4096),
        "norm_epsilon": ConfigKey("rms_norm_eps", 1e-5),
    }
