"""Models with random weights, as `load` would give them, with no files."""

from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.checkpoint.trained import TrainedModel
from blankverse.models.weights import Weights
from tests.support import Rig, random_params


def random_model(objective, *overrides, change=lambda params, tokenizer: None):
    rig = Rig(objective, *overrides)
    params = random_params(rig.steps.abstract_model)
    change(params, rig.tokenizer)

    def weights(shapes):
        return Weights(shapes, lambda name, layer: params[name][slice(shapes[name][0]) if layer is None else layer])

    return TrainedModel.from_pretrained(
        PretrainedModel("the model", rig.config, rig.tokenizer, len(rig.tokenizer), weights, step=1)
    )
