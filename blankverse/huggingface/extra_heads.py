"""Heads that no Hugging Face class has, in a file beside the model that transformers passes over.

Its tensors have our own names. Its header has the format's version and the objective that the heads belong to.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from blankverse.configs.schema import ObjectiveConfig
from blankverse.errors import UserError
from blankverse.hub import Repository
from blankverse.huggingface.tensor_files import DTYPES, FLOATS, Pending, Stored, read_header, write_file_of_tensors
from blankverse.models.weights import Shapes, Weights, module_of

FILE = "extra_heads.safetensors"
FORMAT_VERSION = 1

_WAY_OUT = "Fetch it again, or delete it to use the model without them."


def write_extra_heads(folder: Path, objective: ObjectiveConfig, tensors: Mapping[str, Pending], dtype: str) -> None:
    header = {"format_version": str(FORMAT_VERSION), "objective": objective.model_dump_json()}
    write_file_of_tensors(folder / FILE, tensors, DTYPES[dtype], header)


@dataclass(frozen=True)
class ExtraHeads:
    path: Path
    objective: ObjectiveConfig
    tensors: Mapping[str, Stored]

    @classmethod
    def find(cls, repository: Repository, objectives: Collection[str]) -> "ExtraHeads | None":
        """It may name one of `objectives`, and never a module to import."""
        # With a file that is there, since the hub warns if it has none of those asked for.
        if (path := repository.fetch(["config.json", FILE]).get(FILE)) is None:
            return None
        header, tensors = read_header(path)
        try:
            if int(header["format_version"]) > FORMAT_VERSION:
                raise UserError(f"{path} was written by a newer blankverse. Upgrade to read it.")
            objective = ObjectiveConfig.model_validate(json.loads(header["objective"]))
        except (KeyError, ValueError):
            raise UserError(f"{path} does not say what its heads are. {_WAY_OUT}") from None
        if objective.name not in objectives:
            raise UserError(f"{path} has the heads of an objective that is not installed, {objective.name}. {_WAY_OUT}")
        return cls(path, objective, tensors)

    def added_to(self, weights: Weights, wanted: Shapes) -> Weights:
        """The wanted modules that it holds, and that the model's own files do not."""
        modules = set(map(module_of, self.tensors)) - set(map(module_of, weights.shapes))
        shapes = {name: shape for name, shape in wanted.items() if module_of(name) in modules}
        for name, shape in shapes.items():
            if (stored := self.tensors.get(name)) is None or stored.shape != shape or stored.dtype not in FLOATS:
                raise UserError(
                    f"{self.path} has no tensor {name} of shape {list(shape)}, as the model and the objective's "
                    f"settings imply. {_WAY_OUT}"
                )

        def read(name: str, layer: int | None) -> np.ndarray:
            return (
                self.tensors[name].read()[... if layer is None else layer]
                if name in shapes
                else weights.read(name, layer)
            )

        unused = (name for name in self.tensors if name not in shapes)
        return Weights({**weights.shapes, **shapes}, read, (*weights.unused, *unused))
