"""A family's weights as a table of invertible rules. Export runs it forward, and import backward."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from blankverse.models.weights import Shapes, Weights

TOKENS, POSITIONS, HEAD_TABLE = "backbone.embeddings.tokens", "backbone.embeddings.positions", "head.table"


@dataclass(frozen=True)
class WeightMap:
    """Our parameters, of one shape and joined on their last axis, are their tensor."""

    ours: tuple[str, ...]
    theirs: str
    """With `{layer}` in it, ours are stacked and they have one tensor for each layer."""
    transposed: bool = False
    aliases: tuple[str, ...] = ()
    """Other names under which files hold the tensor."""
    repeated: bool = False
    """An export writes it under those too."""
    first_layer: int = 0
    """Before this layer they have no tensor, and ours is an unused norm."""
    groups: int | None = None
    """Theirs has the last axis divided into this many."""


@dataclass(frozen=True)
class Entry:
    """One of their tensors."""

    rule: WeightMap
    layer: int | None
    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.rule.theirs.format(layer=self.layer)

    def forward(self, weights: Weights) -> np.ndarray:
        parts = [weights.read(name, self.layer) for name in self.rule.ours]
        joined = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)
        return (joined.T if self.rule.transposed else joined).reshape(self.shape)

    def backward(self, tensor: np.ndarray, name: str) -> np.ndarray:
        tensor = tensor if self.rule.groups is None else tensor.reshape(*tensor.shape[:-2], -1)
        parts = np.split(tensor.T if self.rule.transposed else tensor, len(self.rule.ours), axis=-1)
        return parts[self.rule.ours.index(name)]


def entries(rules: Iterable[WeightMap], shapes: Shapes) -> list[Entry]:
    """Every parameter must be mapped once: one that is left behind would load cleanly and be wrong."""
    rules = list(rules)
    used = Counter(name for rule in rules for name in rule.ours)
    wrong = sorted(name for name in used.keys() | shapes.keys() if used[name] != 1 or name not in shapes)
    if wrong:
        raise ValueError(f"the table does not map each parameter once: {', '.join(wrong)}")
    found = []
    for rule in rules:
        shape, stacked = shapes[rule.ours[0]], "{layer}" in rule.theirs
        joined = (*shape[stacked:-1], shape[-1] * len(rule.ours))
        layers = range(rule.first_layer, shape[0]) if stacked else [None]
        joined = joined[::-1] if rule.transposed else joined
        joined = joined if rule.groups is None else (*joined[:-1], rule.groups, joined[-1] // rule.groups)
        found += [Entry(rule, layer, joined) for layer in layers]
    return found


def run_backward(table: Sequence[Entry], shapes: Shapes, tensor_of: Callable[[Entry], np.ndarray]) -> Weights:
    entry_of = {(name, entry.layer): entry for entry in table for name in entry.rule.ours}

    def read(name: str, layer: int | None) -> np.ndarray:
        entry = entry_of.get((name, layer))
        if entry is None:  # Before its rule's first layer.
            return np.full(shapes[name][1:], name.endswith(".scale"), np.float32)
        return entry.backward(tensor_of(entry), name)

    return Weights(shapes, read)


def same(ours: str, theirs: str, *aliases: str, repeated: bool = False) -> list[WeightMap]:
    return [WeightMap((ours,), theirs, aliases=aliases, repeated=repeated)]


def linear(ours: str | Sequence[str], theirs: str, *, bias: bool, transposed: bool = True) -> list[WeightMap]:
    """PyTorch's `Linear` stores (out, in); ours, like GPT-2's `Conv1D`, stores (in, out)."""
    parts = [ours] if isinstance(ours, str) else ours
    rules = [WeightMap(tuple(f"{part}.kernel" for part in parts), f"{theirs}.weight", transposed)]
    return rules + [WeightMap(tuple(f"{part}.bias" for part in parts), f"{theirs}.bias")] * bias


def norm(ours: str, theirs: str, *, bias: bool, first_layer: int = 0) -> list[WeightMap]:
    names = {"scale": "weight", "bias": "bias"} if bias else {"scale": "weight"}
    return [WeightMap((f"{ours}.{one}",), f"{theirs}.{other}", first_layer=first_layer) for one, other in names.items()]


def under(ours: str, theirs: str, rules: Iterable[WeightMap]) -> list[WeightMap]:
    """The same rules, with a prefix on each side."""
    return [
        dataclasses.replace(rule, ours=tuple(f"{ours}.{name}" for name in rule.ours), theirs=f"{theirs}.{rule.theirs}")
        for rule in rules
    ]
