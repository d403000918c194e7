"""Files beside an exported model that hold what its Hugging Face class cannot. transformers ignores them.

One names the objective, since the class alone would turn a diffusion model into a masked LM, or lose a masking rate.
The other holds extra heads, under the names that checkpoints use.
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
from blankverse.huggingface.tensor_files import FLOAT_DTYPES, LazyTensor, read_header, write_tensor_file
from blankverse.models.weights import Shapes, Weights, top_module
from blankverse.storage.files import check_version, json_bytes, read_json
from blankverse.storage.hub import Repository

OBJECTIVE_FILE = "blankverse.json"
HEADS_FILE = "extra_heads.safetensors"
FORMAT_VERSION = 1

_HINT = f"Download it again, or delete {OBJECTIVE_FILE} to use the model as transformers does."


def write_extras(
    folder: Path, config: Config, heads: Mapping[str, LazyTensor], dtype: str, store_fim: Mapping[str, Any] | None
) -> None:
    described: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "objective": config.objective.model_dump(mode="json"),
        "seq_len": config.data.seq_len,
    }
    if store_fim:
        described["store_fim"] = store_fim
    (folder / OBJECTIVE_FILE).write_bytes(json_bytes(described))
    if heads:
        write_tensor_file(folder / HEADS_FILE, heads, dtype)


@dataclass(frozen=True)
class Extras:
    """The content of an export's extra files. `data` has the sequence length at which the objective's settings held."""

    path: Path
    objective: ObjectiveConfig
    data: DataConfig
    heads: Path | None
    store_fim: dict[str, Any] | None

    @classmethod
    def find(cls, repository: Repository, objectives: Collection[str]) -> "Extras | None":
        """Read the extra files, if any. They may name one of `objectives`, but never a module to import."""
        # Ask for config.json too, since the hub warns if none of the requested files exists.
        files = repository.fetch(["config.json", OBJECTIVE_FILE, HEADS_FILE])
        if (path := files.get(OBJECTIVE_FILE)) is None:
            return None
        stored = read_json(path)
        try:
            check_version(stored, FORMAT_VERSION, path)
            objective = ObjectiveConfig.model_validate(stored["objective"])
            data = DataConfig(seq_len=stored["seq_len"])
            store_fim = FimSettings(**stored["store_fim"]).model_dump() if "store_fim" in stored else None
        except (KeyError, TypeError, ValueError):
            raise UserError(f"{path} does not describe an objective. {_HINT}") from None
        if objective.name not in objectives:
            raise UserError(f"{path} names an objective that is not installed, {objective.name!r}. {_HINT}")
        return cls(path, objective, data, files.get(HEADS_FILE), store_fim)

    def mismatch_error(self, reason: object) -> UserError:
        return UserError(f"{self.path} does not fit its model ({reason}) {_HINT}")

    def add_heads(self, weights: Weights, wanted: Shapes) -> Weights:
        """Return `weights` with the wanted modules that only the file of extra heads holds."""
        tensors = read_header(self.heads) if self.heads else {}
        modules = set(map(top_module, tensors)) - set(map(top_module, weights.shapes))
        shapes = {name: shape for name, shape in wanted.items() if top_module(name) in modules}
        for name, shape in shapes.items():
            if (stored := tensors.get(name)) is None or stored.shape != shape or stored.dtype not in FLOAT_DTYPES:
                raise UserError(f"{self.heads} has no tensor {name} of shape {list(shape)}. {_HINT}")

        def read(name: str, layer: int | None) -> np.ndarray:
            if name not in shapes:
                return weights.read(name, layer)
            return tensors[name].read()[... if layer is None else layer]

        unused = (name for name in tensors if name not in shapes)
        return Weights({**weights.shapes, **shapes}, read, (*weights.unused, *unused))
