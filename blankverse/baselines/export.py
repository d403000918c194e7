"""Exporting Bengio's network and ELMo, for which transformers has no class."""

from pathlib import Path

from safetensors.numpy import save_file

from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.configs.equivalence import describe_computation
from blankverse.models.parameters import AbstractModel
from blankverse.storage.files import json_bytes

FORMAT_VERSION = 1
TENSORS, SETTINGS = "weights.safetensors", "settings.json"


def write_network(source: PretrainedModel, folder: Path) -> None:
    """The parameters under their own names, with no padding on the vocabulary."""
    objective, _, weights = source.open_complete()
    param_specs = AbstractModel(source.model).param_specs
    tensors = {
        name: weights.whole(name, param_specs[name], source.vocab_size)[: shape[0]]
        for name, shape in weights.shapes.items()
    }
    save_file(tensors, folder / TENSORS)
    settings = objective.config.model_dump(mode="json", include={"objective"})
    described = {"format_version": FORMAT_VERSION, **settings, "model": describe_computation(objective.config.model)}
    (folder / SETTINGS).write_bytes(json_bytes(described))
