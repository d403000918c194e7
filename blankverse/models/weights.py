"""Parameter values on disk, read a layer at a time so that no reader holds a whole model."""

import math
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from blankverse.models.parameters import ParamSpec

Shapes = Mapping[str, tuple[int, ...]]

# Fixed, and not taken from the mesh, so that a checkpoint's shapes are the same on every mesh.
_VOCAB_MULTIPLE = 128
# Relative to the old rows' standard deviation: enough to tell new tokens apart, too little to move a logit far.
_NEW_ROW_NOISE = 0.01


@dataclass(frozen=True)
class Weights:
    """A lazy view of a model's stored parameters."""

    shapes: Shapes
    """Each parameter's shape, with no padding on the vocabulary."""
    read: Callable[[str, int | None], np.ndarray]
    """Reads one layer of a stacked parameter or, given None, the whole of another."""
    unused: tuple[str, ...] = ()
    """The names of the other tensors in the files."""

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def layers(self, name: str, spec: "ParamSpec", vocab_size: int) -> Iterator[np.ndarray]:
        """Yield a parameter's layers in float32, grown to `vocab_size` and padded. An unstacked one is one layer."""
        for layer in range(spec.shape[0]) if spec.stacked else [None]:
            value = self.read(name, layer).astype(np.float32, copy=False)
            yield _resize_vocabulary(value, name, vocab_size, spec.shape[0]) if spec.axes[0] == "vocab" else value

    def folded(self, addends: Mapping[str, str]) -> "Weights":
        """Add each addend to the parameter that it is listed under, and drop it. Absent ones are skipped."""
        addends = {name: addend for name, addend in addends.items() if {name, addend} <= self.shapes.keys()}

        def read(name: str, layer: int | None) -> np.ndarray:
            value = self.read(name, layer)
            return value + self.read(addends[name], layer) if name in addends else value

        shapes = {name: shape for name, shape in self.shapes.items() if name not in addends.values()}
        return Weights(shapes, read, self.unused)

    def with_vocabulary(self, tables: Collection[str], matches: Sequence[Sequence[int]]) -> "Weights":
        """Rebuild the `tables` so that row i is the mean of the old rows `matches[i]`, or if none, a new row."""

        def read(name: str, layer: int | None) -> np.ndarray:
            value = self.read(name, layer)
            return _mix_rows(value.astype(np.float32, copy=False), name, matches) if name in tables else value

        shapes = {name: (len(matches), *shape[1:]) if name in tables else shape for name, shape in self.shapes.items()}
        return Weights(shapes, read, self.unused)

    def without(self, names: Collection[str]) -> "Weights":
        return Weights(
            {name: shape for name, shape in self.shapes.items() if name not in names}, self.read, self.unused
        )

    def whole(self, name: str, spec: "ParamSpec", vocab_size: int) -> np.ndarray:
        return np.stack(list(self.layers(name, spec, vocab_size))).reshape(spec.shape)


def padded_vocab(vocab_size: int) -> int:
    return -(-vocab_size // _VOCAB_MULTIPLE) * _VOCAB_MULTIPLE


def unpadded_shapes(param_specs: Mapping[str, "ParamSpec"], vocab_size: int) -> dict[str, tuple[int, ...]]:
    return {
        name: (vocab_size, *one.shape[1:]) if one.axes[0] == "vocab" else one.shape for name, one in param_specs.items()
    }


def top_module(name: str) -> str:
    """Return the device half's attribute that holds a parameter: `backbone`, or a head."""
    return name.partition(".")[0]


def swap_stack(name: str) -> str:
    """Return the name that a decoder's parameter has in an encoder, or the reverse."""
    encoder, decoder = "backbone.encoder.", "backbone.decoder."
    return name.replace(encoder, decoder) if encoder in name else name.replace(decoder, encoder)


def _resize_vocabulary(rows: np.ndarray, name: str, vocab_size: int, padded_size: int) -> np.ndarray:
    resized = np.zeros((padded_size, *rows.shape[1:]), np.float32)
    resized[: len(rows)] = rows
    if vocab_size > len(rows):
        resized[len(rows) : vocab_size] = _draw_new_rows(rows, name, vocab_size - len(rows))
    return resized


def _mix_rows(rows: np.ndarray, name: str, matches: Sequence[Sequence[int]]) -> np.ndarray:
    mixed = rows[[ids[0] if ids else 0 for ids in matches]]
    for index, ids in enumerate(matches):
        if len(ids) > 1:
            mixed[index] = rows[list(ids)].mean(0)
    if unmatched := [index for index, ids in enumerate(matches) if not ids]:
        mixed[unmatched] = _draw_new_rows(rows, name, len(unmatched))
    return mixed


def _draw_new_rows(rows: np.ndarray, name: str, count: int) -> np.ndarray:
    """New rows start at the mean, so new tokens take little probability."""
    noise = np.random.default_rng(zlib.crc32(name.encode())).normal(size=(count, *rows.shape[1:]))
    return rows.mean(0) + _NEW_ROW_NOISE * rows.std(0) * noise
