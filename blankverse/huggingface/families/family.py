"""What describes one Hugging Face class."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from blankverse.configs.schema import ModelConfig
from blankverse.huggingface.table import Rule

ACTIVATION_NAMES = {"gelu": "gelu", "gelu_tanh": "gelu_new", "relu": "relu", "silu": "silu"}

# Settings whose value may be left unset, and the property that works it out.
_RESOLVED = {"kv_heads": "num_kv_heads", "head_width": "head_size", "embedding_width": "embedding_size"}


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    auto_class: str
    task: str
    """Matches `DeviceHalf.task`."""
    requires: Callable[[ModelConfig], dict[str, Any]]
    """The settings for which the class has no option, with the values that it assumes."""
    settings: Callable[[ModelConfig], dict[str, Any]]
    """Its part of config.json."""
    table: Callable[[ModelConfig], list[Rule]]

    def obstacles(self, model: ModelConfig) -> list[str]:
        return [
            f"model.{key}={value if isinstance(value, str) else json.dumps(value)}"
            for key, value in ({"window": None} | self.requires(model)).items()
            if getattr(model, _RESOLVED.get(key, key)) != value
        ]


def plain_heads(model: ModelConfig) -> dict[str, Any]:
    """For the classes whose heads split the width evenly and share no keys."""
    size, remainder = divmod(model.width, model.heads)
    return {"kv_heads": model.heads, "head_width": model.width / model.heads if remainder else size}
