"""The weights of a model that `Family.recast` has put in another form."""

import numpy as np

from blankverse.configs.model import ModelConfig
from blankverse.huggingface.weight_mapping import HEAD_TABLE, POSITIONS, TOKENS
from blankverse.models.weights import Weights


def recast_weights(weights: Weights, model: ModelConfig, recast: ModelConfig) -> Weights:
    shapes = dict(weights.shapes)
    untied, shift = model.tied_head and not recast.tied_head, recast.position_offset - model.position_offset
    if untied:
        shapes[HEAD_TABLE] = shapes[TOKENS]
    if shift:
        shapes[POSITIONS] = (shapes[POSITIONS][0] + shift, model.embedding_size)
    gain_biases: tuple[str, ...] = ()
    if recast.attention_biases != model.attention_biases:
        gain_biases += ("attention.output.kernel",)
    if recast.bias != model.bias:
        gain_biases += ("ffn.gate.kernel", "ffn.up.kernel", "ffn.down.kernel")
    zeros = {
        name.replace(".kernel", ".bias"): (shape[0], shape[-1])
        for name, shape in shapes.items()
        if name.endswith(gain_biases)
    }
    shapes |= zeros

    def read(name: str, layer: int | None) -> np.ndarray:
        if name in zeros:
            return np.zeros(zeros[name][1], np.float32)
        value = weights.read(TOKENS if untied and name == HEAD_TABLE else name, layer)
        if shift and name == POSITIONS:
            return np.pad(value[model.position_offset :], [(recast.position_offset, 0), (0, 0)])
        return value

    return Weights(shapes, read)
