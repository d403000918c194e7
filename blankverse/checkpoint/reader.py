"""Reading parts of a checkpoint on the host, without the mesh that wrote it or memory for the whole model."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import tensorstore

from blankverse.checkpoint.checksums import (
    compute_checksums,
    compute_layer_checksum,
    is_checked_by_layer,
    verify_checksums,
)
from blankverse.checkpoint.corruption import CorruptCheckpointError, diagnose_read_errors
from blankverse.checkpoint.metadata import read_checkpoint_metadata
from blankverse.checkpoint.run_paths import check_readable_path
from blankverse.errors import UserError
from blankverse.models.weights import Shapes, Weights, padded_vocab, top_module
from blankverse.storage.files import resolve_path
from blankverse.storage.folders import Folder

Result = TypeVar("Result")

_PARAMS, _EMA = "params", "ema"


class CheckpointReader:
    """Reads a checkpoint's metadata and parameters, and verifies their checksums.

    Orbax stores each array as Zarr in one OCDBT store. It cannot read part of an array, so this uses tensorstore.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        check_readable_path(path)
        self.metadata, self._checksums = self._run_diagnosed(lambda: read_checkpoint_metadata(path))

    def open_weights(self, wanted: Shapes) -> Weights:
        """Open the wanted parameters of the modules that the checkpoint holds."""
        return self._open_weights(wanted, dict.fromkeys(self._list_arrays(), _PARAMS))

    @property
    def has_ema(self) -> bool:
        return _EMA in (self._checksums or {})

    def open_ema(self, wanted: Shapes) -> Weights:
        """Open the wanted parameters' exponential moving average. Model state has none, and is read as it is."""
        averaged = self._list_arrays(_EMA)
        if not self._read(_EMA, "count", self._open(_EMA, "count")):
            raise UserError(f"--ema: train.ema_decay has averaged no step in {self.path}. Choose a later --step.")
        return self._open_weights(wanted, {name: _EMA if name in averaged else _PARAMS for name in self._list_arrays()})

    def _open_weights(self, wanted: Shapes, stored: Mapping[str, str]) -> Weights:
        """`stored` gives the tree from which each parameter is read."""
        present = {"backbone", *map(top_module, stored)}
        shapes = {name: shape for name, shape in wanted.items() if top_module(name) in present}
        if missing := [name for name in shapes if name not in stored]:
            raise UserError(f"{self.path} lacks the tensor {missing[0]}. Use the settings that it was trained with.")
        arrays = {name: self._open(stored[name], name) for name in shapes}
        for name, shape in shapes.items():
            if arrays[name].shape not in (shape, (padded_vocab(shape[0]), *shape[1:])):
                raise UserError(
                    f"{self.path}: the tensor {name} has shape {list(arrays[name].shape)}, but the settings imply "
                    f"{list(shape)}. Use those that it was trained with."
                )

        def read(name: str, layer: int | None) -> np.ndarray:
            if layer is not None and is_checked_by_layer(arrays[name]):
                return self._read_layer(stored[name], name, arrays[name], layer)
            return self._read(stored[name], name, arrays[name])[slice(shapes[name][0]) if layer is None else layer]

        return Weights(shapes, read, tuple(name for name in stored if name not in shapes))

    def arrays(self) -> dict[str, np.ndarray]:
        """Read every parameter, as it was saved."""
        return {name: self._read(_PARAMS, name, self._open(_PARAMS, name)) for name in self._list_arrays()}

    def check_index(self) -> None:
        """Raise `CorruptCheckpointError` unless every array that was saved can be found. No values are read."""
        for tree in self._checksums or {}:
            self._list_arrays(tree)

    def _read(self, tree: str, name: str, array: tensorstore.TensorStore) -> np.ndarray:
        values = self._run_diagnosed(lambda: array.read().result())
        if self._checksums is not None:
            verify_checksums(compute_checksums({name: values}), self._checksums[tree])
        return values

    def _read_layer(self, tree: str, name: str, array: tensorstore.TensorStore, layer: int) -> np.ndarray:
        values = self._run_diagnosed(lambda: array[layer].read().result())
        if self._checksums is not None:
            stored = self._checksums[tree][name][layer : layer + 1]
            verify_checksums({name: [compute_layer_checksum(values)]}, {name: stored})
        return values

    def _list_arrays(self, tree: str = _PARAMS) -> list[str]:
        keys = self._run_diagnosed(lambda: tensorstore.KvStore.open(self._store_spec(tree)).result().list().result())
        names = [key.decode().removesuffix("/zarr.json") for key in keys if key.endswith(b"/zarr.json")]
        if not names:
            raise CorruptCheckpointError(f"it has no arrays in {tree}")
        if self._checksums is not None and (others := self._checksums[tree].keys() ^ names):
            raise CorruptCheckpointError(f"its index and its metadata disagree about {min(others)}")
        return names

    def _store_spec(self, tree: str) -> dict[str, Any]:
        return {"driver": "ocdbt", "base": Folder(str(self.path / tree)).spec()}

    def _open(self, tree: str, name: str) -> tensorstore.TensorStore:
        # By default, a missing chunk reads as zeros.
        store = self._store_spec(tree) | {"path": f"{name}/"}
        spec = {"driver": "zarr3", "kvstore": store, "fill_missing_data_reads": False}
        spec |= {"recheck_cached_data": False, "recheck_cached_metadata": False}  # A checkpoint never changes.
        return self._run_diagnosed(lambda: tensorstore.open(spec, read=True).result())

    def _run_diagnosed(self, read: Callable[[], Result]) -> Result:
        with diagnose_read_errors(resolve_path(self.path)):
            return read()
