"""Pretrain language models with any objective, resume exactly, and export to Hugging Face."""

import importlib
from typing import TYPE_CHECKING, Any

from blankverse.version import __version__ as __version__

if TYPE_CHECKING:
    from blankverse.api import evaluate, export, finetune, generate, load, load_config, train
    from blankverse.configs.schema import Config
    from blankverse.errors import RunError, UserError
    from blankverse.inference.request import Generation
    from blankverse.models.embeddings import Tokens
    from blankverse.objectives.device_half import DeviceHalf
    from blankverse.objectives.host_half import HostHalf
    from blankverse.objectives.registry import register_objective

__all__ = [
    "Config",
    "DeviceHalf",
    "Generation",
    "HostHalf",
    "RunError",
    "Tokens",
    "UserError",
    "evaluate",
    "export",
    "finetune",
    "generate",
    "load",
    "load_config",
    "register_objective",
    "train",
]

# Imported on first use, so that `import blankverse` does not import JAX.
_MODULES = {
    "Config": "configs.schema",
    "DeviceHalf": "objectives.device_half",
    "Generation": "inference.request",
    "HostHalf": "objectives.host_half",
    "RunError": "errors",
    "Tokens": "models.embeddings",
    "UserError": "errors",
    "register_objective": "objectives.registry",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'blankverse' has no attribute {name!r}")
    return getattr(importlib.import_module(f"blankverse.{_MODULES.get(name, 'api')}"), name)
