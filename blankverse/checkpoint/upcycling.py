"""Upcycling: starting a mixture of experts from a dense model, so that at first it computes the same function.

Every expert is a copy of its layer's feed-forward, and a token's weights add up to 1, so the routing does not matter.
"""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from blankverse.configs.model import UPCYCLING_KEYS, ModelConfig
from blankverse.errors import UserError
from blankverse.models.weights import Weights

if TYPE_CHECKING:
    from blankverse.models.parameters import ParamSpec

logger = logging.getLogger(__name__)


def is_upcycled(source: ModelConfig, model: ModelConfig) -> bool:
    return source.is_transformer and source.experts is None and model.experts is not None


def upcycle_architecture(dense: ModelConfig, model: ModelConfig, name: str) -> ModelConfig:
    """Give a dense architecture the experts of `model`, and refuse those that could not reproduce it."""
    if model.expert_size != dense.ffn_size:
        raise UserError(
            f"model.expert_width={model.expert_size} cannot hold the feed-forward of {name}, whose width is "
            f"{dense.ffn_size}. Leave that setting out."
        )
    if not model.router_normalize:
        raise UserError(f"model.router_normalize=false would shrink every feed-forward of {name}. Leave it out.")
    return dense.model_copy(update=model.model_dump(include=set(UPCYCLING_KEYS)))


def upcycle_weights(dense: Weights, param_specs: Mapping[str, "ParamSpec"], config: ModelConfig) -> Weights:
    """Return the weights for `param_specs` from those of the same model without experts. Its routers are left out."""
    logger.info(f"Each of the {config.experts} experts of a layer starts as a copy of its feed-forward")
    origins, shapes = {}, {}
    for name, spec in param_specs.items():
        origin = name.replace(".dense_layers.", ".layers.").replace(".ffn.experts.", ".ffn.")
        origin = origin.replace(".ffn.shared.down.", ".ffn.down.")
        # ELECTRA's generator has experts of another width if model.expert_width is set.
        if origin in dense.shapes and (".experts." not in name or spec.shape[2:] == dense.shapes[origin][1:]):
            origins[name], shapes[name] = origin, spec.shape if spec.stacked else dense.shapes[origin]

    def read(name: str, layer: int | None) -> np.ndarray:
        spec = param_specs[name]
        if ".ffn.shared." in name:  # It starts silent, and its other matrices at random.
            return np.zeros(spec.shape[1:], np.float32)
        value = dense.read(
            origins[name], None if layer is None else 0 if config.shared_layers else spec.first_layer + layer
        )
        if ".ffn.experts.down." in name:
            value = value.astype(np.float32) / np.float32(config.router_scale)
        return np.broadcast_to(value, spec.shape[1:]) if ".ffn.experts." in name else value

    return Weights(shapes, read, dense.unused)
