"""Transformer families, as values of `ModelConfig`. A preset fills only the keys that a config leaves out."""

from typing import Any

_BERT: dict[str, Any] = {
    "stack": "encoder",
    "norm": "layer",
    "norm_position": "post",
    "norm_epsilon": 1e-12,
    "activation": "gelu",
    "positions": "learned",
    "bias": True,
    "embedding_norm": True,
    "segment_types": 2,
    "tied_head": True,
}

_T5: dict[str, Any] = {
    "stack": "encoder-decoder",
    "activation": "relu",
    "positions": "relative",
    "scale_attention": False,
    "tied_head": True,
    "scale_output": True,
    "init": "fan_in",
}

_LLAMA: dict[str, Any] = {"stack": "decoder", "activation": "silu", "gated": True, "positions": "rotary"}

_ROBERTA = _BERT | {"norm_epsilon": 1e-5, "segment_types": 1, "head_activation": "gelu"}

_T5_1_1 = _T5 | {"activation": "gelu_tanh", "gated": True, "tied_head": False, "scale_output": False}

_GEMMA = _LLAMA | {
    "activation": "gelu_tanh",
    "norm_position": "sandwich",
    "zero_centered_norm": True,
    "scale_embeddings": True,
    "tied_head": True,
    "window": 4095,
}

_GEMMA2 = _GEMMA | {"window_pattern": "LG", "attention_soft_cap": 50.0, "logit_soft_cap": 30.0}

_OLMO2 = _LLAMA | {"norm_position": "output", "qk_norm": True, "qk_norm_across_heads": True, "rope_theta": 500_000.0}

PRESETS: dict[str, dict[str, Any]] = {
    "bert": _BERT,
    "distilbert": _BERT | {"segment_types": 0},
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "albert": _BERT
    | {"activation": "gelu_tanh", "embedding_width": 128, "embedding_projection": True, "shared_layers": True},
    "electra": _BERT | {"head_activation": "gelu"},
    "modernbert": {
        "stack": "encoder",
        "norm": "layer",
        "norm_epsilon": 1e-5,
        "first_norm": False,
        "activation": "gelu",
        "gated": True,
        "positions": "rotary",
        "rope_theta": 160_000.0,
        "window": 64,
        "global_every": 3,
        "window_rope_theta": 10_000.0,
        "embedding_norm": True,
        "tied_head": True,
    },
    "eurobert": _LLAMA | {"stack": "encoder", "norm_epsilon": 1e-5, "head_dense": False},
    "xlnet": _BERT
    | {
        "positions": "transformer-xl",
        "attention_bias": "none",
        "embedding_norm": False,
        "segment_types": 0,
        "head_dense": False,
    },
    "gpt2": {
        "stack": "decoder",
        "norm": "layer",
        "norm_epsilon": 1e-5,
        "activation": "gelu_tanh",
        "positions": "learned",
        "bias": True,
        "tied_head": True,
    },
    "llama": _LLAMA,
    "qwen2": _LLAMA | {"attention_bias": "qkv"},
    "qwen3": _LLAMA | {"qk_norm": True},
    "mistral": _LLAMA | {"norm_epsilon": 1e-5, "window": 4095},
    "smollm3": _LLAMA | {"tied_head": True, "rope_theta": 2_000_000.0, "rope_pattern": "RRRN"},
    "gemma2": _GEMMA2,
    "gemma3": _GEMMA
    | {
        "qk_norm": True,
        "window": 1023,
        "window_pattern": "LLLLLG",
        "rope_theta": 1_000_000.0,
        "window_rope_theta": 10_000.0,
        "window_rope_scaling": False,
    },
    "olmo2": _OLMO2,
    "olmo3": _OLMO2 | {"window": 4095, "window_pattern": "LLLG", "window_rope_scaling": False},
    "mixtral": _LLAMA | {"norm_epsilon": 1e-5, "rope_theta": 1_000_000.0, "experts": 8},
    "qwen3-moe": _LLAMA | {"qk_norm": True, "rope_theta": 1_000_000.0, "experts": 128, "experts_per_token": 8},
    "olmoe": _LLAMA
    | {
        "norm_epsilon": 1e-5,
        "qk_norm": True,
        "qk_norm_across_heads": True,
        "experts": 64,
        "experts_per_token": 8,
        "router_normalize": False,
    },
    "starcoder2": {
        "stack": "decoder",
        "norm": "layer",
        "norm_epsilon": 1e-5,
        "activation": "gelu_tanh",
        "bias": True,
        "tied_head": True,
    },
    "t5": _T5,
    "t5-1.1": _T5_1_1,
    "mt5": _T5_1_1,
    "t5gemma": _GEMMA2 | {"stack": "encoder-decoder", "separate_embeddings": True},
}
