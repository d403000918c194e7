"""Reading and writing safetensors files, single or sharded, without holding a whole model in memory."""

import itertools
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import huggingface_hub
import ml_dtypes
import numpy as np
import safetensors

from blankverse.errors import UserError
from blankverse.storage.files import json_bytes, read_json
from blankverse.storage.hub import Repository

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
WEIGHT_FILES = ("model*.safetensors", _INDEX_FILE)
FLOAT_DTYPES = ("F64", "F32", "F16", "BF16")
EXPORT_DTYPES = {"float32": np.dtype(np.float32), "bfloat16": np.dtype(ml_dtypes.bfloat16)}
_STORED_DTYPES = {"float32": "F32", "bfloat16": "BF16"}
_ROWS_PER_WRITE = 1024


class StoredTensor(NamedTuple):
    """A tensor in a safetensors file."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> np.ndarray:
        with _open(self.path) as file:
            return file.get_tensor(self.name)


class LazyTensor(NamedTuple):
    """A tensor to export, whose values are not read until it is written."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


def list_tensors(repository: Repository) -> dict[str, StoredTensor]:
    """List a model's tensors from the headers of its files."""
    files = repository.fetch([_SINGLE_FILE]) or _fetch_shards(repository)
    tensors: dict[str, StoredTensor] = {}
    for path in files.values():
        for name, stored in read_header(path).items():
            if name in tensors:
                raise UserError(f"{name} is in both {tensors[name].path} and {path}. Download the model again.")
            tensors[name] = stored
    return tensors


def read_header(path: Path) -> dict[str, StoredTensor]:
    with _open(path) as file:
        slices = {name: file.get_slice(name) for name in file.offset_keys()}
        return {name: StoredTensor(path, name, tuple(one.get_shape()), one.get_dtype()) for name, one in slices.items()}


def _fetch_shards(repository: Repository) -> dict[str, Path]:
    index = repository.fetch([_INDEX_FILE]).get(_INDEX_FILE)
    if index is None:
        raise UserError(
            f"{repository.name} has no {_SINGLE_FILE}. A pytorch_model.bin is a pickle, which can run code, so it is "
            "never opened. If you trust it, load it with transformers and save it again with save_pretrained."
        )
    shards = read_json(index).get("weight_map")
    if not (
        isinstance(shards, dict) and all(isinstance(one, str) and Path(one).name == one for one in shards.values())
    ):
        raise UserError(f"{index} must have a weight_map from tensors to files in its own folder.")
    names = sorted(set(shards.values()))
    files = repository.fetch(names)
    if missing := [name for name in names if name not in files]:
        raise UserError(f"{repository.name} lacks {missing[0]}, which its index lists. Download the model again.")
    return files


def _open(path: Path) -> Any:
    try:
        # Not memory-mapped, since mapped pages would count toward the process's memory.
        return safetensors.safe_open(path, "numpy", backend="pread")
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"cannot read {path} ({error}). Download it again.") from None


def write_shards(folder: Path, tensors: dict[str, LazyTensor], dtype: str, shard_bytes: int) -> list[str]:
    """Write the tensors, and return the names of the shards."""
    split = huggingface_hub.split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: math.prod(tensor.shape) * EXPORT_DTYPES[dtype].itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=shard_bytes,
    )
    for filename, names in split.filename_to_tensors.items():
        write_tensor_file(folder / filename, {name: tensors[name] for name in names}, dtype)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / _INDEX_FILE).write_bytes(json_bytes(index))
    return list(split.filename_to_tensors)


def write_tensor_file(path: Path, tensors: Mapping[str, LazyTensor], dtype: str) -> None:
    """Write a safetensors file one tensor at a time. The library's own writer needs them all in memory."""
    sizes = (math.prod(tensor.shape) * EXPORT_DTYPES[dtype].itemsize for tensor in tensors.values())
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    for name, offsets in zip(tensors, itertools.pairwise(itertools.accumulate(sizes, initial=0)), strict=True):
        header[name] = {"dtype": _STORED_DTYPES[dtype], "shape": tensors[name].shape, "data_offsets": offsets}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)  # Aligns the data.
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for tensor in tensors.values():
            _write_rows(file, tensor.read().reshape(tensor.shape), EXPORT_DTYPES[dtype])


def _write_rows(file: BinaryIO, array: np.ndarray, dtype: np.dtype) -> None:
    """Write a few rows at a time, so that casting or transposing never copies the whole array."""
    for start in range(0, len(array), _ROWS_PER_WRITE):
        file.write(array[start : start + _ROWS_PER_WRITE].astype(dtype, copy=False).tobytes())
