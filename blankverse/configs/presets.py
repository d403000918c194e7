"""Model families, as settings of the one block. A preset fills only the keys that a config leaves out."""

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

PRESETS: dict[str, dict[str, Any]] = {
    "bert": _BERT,
    "electra": _BERT,
    "gpt2": {
        "stack": "decoder",
        "norm": "layer",
        "norm_epsilon": 1e-5,
        "activation": "gelu_tanh",
        "positions": "learned",
        "bias": True,
        "tied_head": True,
    },
    "llama": {"stack": "decoder", "activation": "silu", "gated": True, "positions": "rotary"},
    "t5": _T5,
    "t5-1.1": _T5 | {"activation": "gelu_tanh", "gated": True, "tied_head": False, "scale_output": False},
}
