"""What a Hugging Face class has no place for, in files beside the model that transformers passes over.

One names the objective, since the class alone would make a diffusion model a masked LM, or lose a masking rate.
The other holds extra heads, under our own names.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from blankverse.configs.data import DataConfig
from blankverse.configs.schema import Config, ObjectiveConfig
from blankverse.data_pipeline.fim import FimSettings
from blankverse.errors import UserError
from blankverse.huggingface.tensor_files import DTYPES, FLOATS, Pending, read_header, write_file_of_tensors
from blankverse.models.weights import Shapes, Weights, top_module
from blankverse.storage.files import check_version, json_bytes, read_json
from blankverse.storage.hub import Repository

OBJECTIVE, HEADS = "blankverse.json", "extra_heads.safetensors"
FORMAT_VERSION = 1

_WAY_OUT = f"Fetch it again, or delete {OBJECTIVE} to use the model as transformers does."


def write_extras(
    folder: Path, config: Config, heads: Mapping[str, Pending], dtype: str, store_fim: Mapping[str, Any] | None
) -> None:
    described = {
        "format_version": FORMAT_VERSION,
        "objective": config.objective.model_dump(mode="json"),
        "seq_len": config.data.seq_len,
        **({"store_fim": store_fim} if store_fim else {}),
    }
    (folder / OBJECTIVE).write_bytes(json_bytes(described))
    if heads:
        write_file_of_tensors(folder / HEADS, heads, DTYPES[dtype])


@dataclass(frozen=True)
class Extras:
    path: Path
    objective: ObjectiveConfig
    data: DataConfig
    """With the length of row at which those settings held."""
    heads: Path | None
    store_fim: dict[str, Any] | None

    @classmethod
    def find(cls, repository: Repository, objectives: Collection[str]) -> "Extras | None":
        """They may name one of `objectives`, and never a module to import."""
        # With a file that is there, since the hub warns if it has none of those asked for.
        files = repository.fetch(["config.json", OBJECTIVE, HEADS])
        if (path := files.get(OBJECTIVE)) is None:
            return None
        stored = read_json(path)
        try:
            check_version(stored, FORMAT_VERSION, path)
            objective = ObjectiveConfig.model_validate(stored["objective"])
            data = DataConfig(seq_len=stored["seq_len"])
            store_fim = FimSettings(**stored["store_fim"]).model_dump() if "store_fim" in stored else None
        except (KeyError, TypeError, ValueError):
            raise UserError(f"{path} does not describe an objective. {_WAY_OUT}") from None
        if objective.name not in objectives:
            raise UserError(f"{path} names an objective that is not installed, {objective.name!r}. {_WAY_OUT}")
        return cls(path, objective, data, files.get(HEADS), store_fim)

    def refusal(self, reason: object) -> UserError:
        return UserError(f"{self.path} does not fit its model ({reason}) {_WAY_OUT}")

    def added_to(self, weights: Weights, wanted: Shapes) -> Weights:
        """The wanted modules that the file of heads holds, and that the model's own files do not."""
        tensors = read_header(self.heads) if self.heads else {}
        modules = set(map(top_module, tensors)) - set(map(top_module, weights.shapes))
        shapes = {name: shape for name, shape in wanted.items() if top_module(name) in modules}
        for name, shape in shapes.items():
            if (stored := tensors.get(name)) is None or stored.shape != shape or stored.dtype not in FLOATS:
                raise UserError(f"{self.heads} has no tensor {name} of shape {list(shape)}. {_WAY_OUT}")

        def read(name: str, layer: int | None) -> np.ndarray:
            return (
                tensors[name].read()[... if layer is None else layer] if name in shapes else weights.read(name, layer)
            )

        unused = (name for name in tensors if name not in shapes)
        return Weights({**weights.shapes, **shapes}, read, (*weights.unused, *unused))
