"""safetensors files, single or sharded, read and written a tensor at a time."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from blankverse.errors import UserError
from blankverse.storage.files import json_bytes, read_json
from blankverse.storage.hub import Repository

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
WEIGHT_FILES = ("model*.safetensors", INDEX)
FLOATS = ("F64", "F32", "F16", "BF16")
DTYPES = {"float32": np.dtype(np.float32), "bfloat16": np.dtype(ml_dtypes.bfloat16)}


class Stored(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> np.ndarray:
        with _open(self.path) as file:
            return file.get_tensor(self.name)


def list_tensors(repository: Repository) -> dict[str, Stored]:
    """Reads the headers alone."""
    files = repository.fetch([SINGLE]) or _shards(repository)
    tensors: dict[str, Stored] = {}
    for path in files.values():
        for name, stored in read_header(path).items():
            if name in tensors:
                raise UserError(f"{name} is in both {tensors[name].path} and {path}. Fetch the model again.")
            tensors[name] = stored
    return tensors


def read_header(path: Path) -> dict[str, Stored]:
    with _open(path) as file:
        parts = {name: file.get_slice(name) for name in file.offset_keys()}
        return {name: Stored(path, name, tuple(one.get_shape()), one.get_dtype()) for name, one in parts.items()}


def _shards(repository: Repository) -> dict[str, Path]:
    index = repository.fetch([INDEX]).get(INDEX)
    if index is None:
        raise UserError(
            f"{repository.name} has no {SINGLE}. A pytorch_model.bin is a pickle, which can run code and is never "
            "opened: if you trust it, load it with transformers and save it again with save_pretrained."
        )
    homes = read_json(index).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(one, str) and Path(one).name == one for one in homes.values()):
        raise UserError(f"{index} must have a weight_map from tensors to files in its own folder.")
    names = sorted(set(homes.values()))
    files = repository.fetch(names)
    if missing := [name for name in names if name not in files]:
        raise UserError(f"{repository.name} lacks {missing[0]}, which its index lists. Fetch the model again.")
    return files


def _open(path: Path) -> Any:
    try:
        # Not mapped, since mapped pages would count as the process's memory.
        return safetensors.safe_open(path, "numpy", backend="pread")
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"cannot read {path} ({error}). Fetch it again.") from None


class Pending(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


def write_tensors(folder: Path, tensors: Mapping[str, Pending], dtype: str, shard_bytes: int) -> list[str]:
    """Holds one file's tensors at a time, and returns the files' names."""
    sizes = {name: math.prod(tensor.shape) * DTYPES[dtype].itemsize for name, tensor in tensors.items()}
    groups = list(_grouped(sizes, shard_bytes))
    files = [f"model-{number:05}-of-{len(groups):05}.safetensors" for number in range(1, len(groups) + 1)]
    files = files if len(files) > 1 else [SINGLE]
    for file, names in zip(files, groups, strict=True):
        write_file_of_tensors(folder / file, {name: tensors[name] for name in names}, DTYPES[dtype])
    if len(files) > 1:
        homes = {name: file for file, names in zip(files, groups, strict=True) for name in names}
        (folder / INDEX).write_bytes(json_bytes({"metadata": {"total_size": sum(sizes.values())}, "weight_map": homes}))
    return files


def write_file_of_tensors(path: Path, tensors: Mapping[str, Pending], dtype: np.dtype) -> None:
    path.touch()
    mode = path.stat().st_mode
    arrays = {name: np.ascontiguousarray(tensor.read(), dtype) for name, tensor in tensors.items()}
    try:
        safetensors.numpy.save_file(arrays, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write {path.name}: {error}") from None
    path.chmod(mode)  # safetensors makes its file private, whatever the umask.


def _grouped(sizes: Mapping[str, int], most: int) -> Iterator[Sequence[str]]:
    """A tensor that is larger than `most` gets a file to itself."""
    group: list[str] = []
    total = 0
    for name, size in sizes.items():
        if group and total + size > most:
            yield group
            group, total = [], 0
        group.append(name)
        total += size
    yield group
