"""The weights of a model that `Family.recast` has put in another form."""

import numpy as np

from blankverse.configs.model import ModelConfig
from blankverse.huggingface.table import HEAD_TABLE, POSITIONS, TOKENS
from blankverse.models.weights import Weights


def recast_weights(weights: Weights, model: ModelConfig, recast: ModelConfig) -> Weights:
    shapes, zeros = dict(weights.shapes), set()
    untied, shift = model.tied_head and not recast.tied_head, recast.position_offset - model.position_offset
    if untied:
        shapes[HEAD_TABLE] = shapes[TOKENS]
    if shift:
        shapes[POSITIONS] = (shapes[POSITIONS][0] + shift, model.embedding_size)
    if recast.attention_biases != model.attention_biases:
        zeros = {name.replace(".kernel", ".bias") for name in shapes if name.endswith("attention.output.kernel")}
        shapes |= {name: (shapes[name.replace(".bias", ".kernel")][0], model.width) for name in zeros}

    def read(name: str, layer: int | None) -> np.ndarray:
        if name in zeros:
            return np.zeros(model.width, np.float32)
        value = weights.read(TOKENS if untied and name == HEAD_TABLE else name, layer)
        if shift and name == POSITIONS:
            return np.pad(value[model.position_offset :], [(recast.position_offset, 0), (0, 0)])
        return value

    return Weights(shapes, read)
