"""Exporting Bengio's network and ELMo, for which transformers has no class."""

from pathlib import Path

from safetensors.numpy import save_file

from blankverse.checkpoint.pretrained import Source
from blankverse.configs.equivalence import computation
from blankverse.models.parameters import Blueprint
from blankverse.storage.files import json_bytes

FORMAT_VERSION = 1
TENSORS, SETTINGS = "weights.safetensors", "settings.json"


def write_network(source: Source, folder: Path) -> None:
    """The parameters under their own names, with no padding on the vocabulary."""
    objective, _, weights = source.complete()
    declarations = Blueprint(source.model).declarations
    tensors = {
        name: weights.whole(name, declarations[name], source.vocab_size)[: shape[0]]
        for name, shape in weights.shapes.items()
    }
    save_file(tensors, folder / TENSORS)
    settings = objective.config.model_dump(mode="json", include={"objective"})
    described = {"format_version": FORMAT_VERSION, **settings, "model": computation(objective.config.model)}
    (folder / SETTINGS).write_bytes(json_bytes(described))
