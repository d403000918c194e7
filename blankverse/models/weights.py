"""Parameter values that stay on disk, and are read a layer at a time. No reader ever holds a whole model."""

import math
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from blankverse.models.parameters import ParamSpec

Shapes = Mapping[str, tuple[int, ...]]

# Fixed, and not taken from the mesh, so that a checkpoint's shapes are the same on every mesh.
_VOCAB_MULTIPLE = 128
# Of the old rows' deviation. Enough to tell new tokens apart, and too little to move a logit far.
_NEW_ROW_NOISE = 0.01


@dataclass(frozen=True)
class Weights:
    shapes: Shapes
    """As declared, but with no padding on the vocabulary."""
    read: Callable[[str, int | None], np.ndarray]
    """One layer of a stacked parameter, or with `None` the whole of another."""
    unused: tuple[str, ...] = ()
    """What else the files hold."""

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def layers(self, name: str, declared: "ParamSpec", vocab_size: int) -> Iterator[np.ndarray]:
        """As the model holds them: float32, grown to `vocab_size` and padded. An unstacked parameter is one layer."""
        for layer in range(declared.shape[0]) if declared.stacked else [None]:
            value = self.read(name, layer).astype(np.float32, copy=False)
            yield _resized(value, name, vocab_size, declared.shape[0]) if declared.axes[0] == "vocab" else value

    def folded(self, addends: Mapping[str, str]) -> "Weights":
        """With the parameter that each key names added to the key's own, and gone. Absent ones are passed over."""
        addends = {name: addend for name, addend in addends.items() if {name, addend} <= self.shapes.keys()}

        def read(name: str, layer: int | None) -> np.ndarray:
            value = self.read(name, layer)
            return value + self.read(addends[name], layer) if name in addends else value

        shapes = {name: shape for name, shape in self.shapes.items() if name not in addends.values()}
        return Weights(shapes, read, self.unused)

    def without(self, names: Collection[str]) -> "Weights":
        return Weights(
            {name: shape for name, shape in self.shapes.items() if name not in names}, self.read, self.unused
        )

    def whole(self, name: str, declared: "ParamSpec", vocab_size: int) -> np.ndarray:
        return np.stack(list(self.layers(name, declared, vocab_size))).reshape(declared.shape)


def padded_vocab(vocab_size: int) -> int:
    return -(-vocab_size // _VOCAB_MULTIPLE) * _VOCAB_MULTIPLE


def unpadded_shapes(param_specs: Mapping[str, "ParamSpec"], vocab_size: int) -> dict[str, tuple[int, ...]]:
    return {
        name: (vocab_size, *one.shape[1:]) if one.axes[0] == "vocab" else one.shape for name, one in param_specs.items()
    }


def top_module(name: str) -> str:
    """The device half's attribute that a parameter is in: `backbone`, or a head."""
    return name.partition(".")[0]


def _resized(rows: np.ndarray, name: str, vocab_size: int, padded_size: int) -> np.ndarray:
    """New tokens start at the mean of the old. Their logits are then the mean logit, so they take little mass."""
    resized = np.zeros((padded_size, *rows.shape[1:]), np.float32)
    resized[: len(rows)] = rows
    if vocab_size > len(rows):
        noise = np.random.default_rng(zlib.crc32(name.encode())).normal(size=(vocab_size - len(rows), *rows.shape[1:]))
        resized[len(rows) : vocab_size] = rows.mean(0) + _NEW_ROW_NOISE * rows.std(0) * noise
    return resized
