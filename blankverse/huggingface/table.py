"""A family's weights as a table of invertible rules, which can be run in either direction."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from blankverse.models.backbones import padded_vocab

Tensors = dict[str, np.ndarray]


@dataclass(frozen=True)
class Rule:
    """Our parameters, joined on their last axis, are their tensor."""

    ours: tuple[str, ...]
    theirs: str
    """With `{layer}` in it, ours are stacked and they have one tensor for each layer."""
    transposed: bool = False
    padded: bool = False
    """The first axis is the vocabulary, which only we pad."""

    @property
    def stacked(self) -> bool:
        return "{layer}" in self.theirs

    def forward(self, params: Mapping[str, np.ndarray], vocab_size: int) -> Tensors:
        joined = np.concatenate([params[name] for name in self.ours], axis=-1)
        tensors = {}
        for layer, tensor in enumerate(joined if self.stacked else [joined]):
            tensor = tensor[:vocab_size] if self.padded else tensor
            tensors[self.theirs.format(layer=layer)] = np.ascontiguousarray(tensor.T if self.transposed else tensor)
        return tensors

    def backward(self, tensors: Mapping[str, np.ndarray]) -> Tensors:
        names = [self.theirs.format(layer=0)]
        while self.stacked and self.theirs.format(layer=len(names)) in tensors:
            names.append(self.theirs.format(layer=len(names)))
        layers = [tensors[name].T if self.transposed else tensors[name] for name in names]
        joined = np.stack(layers) if self.stacked else layers[0]
        if self.padded:
            joined = np.pad(joined, [(0, padded_vocab(len(joined)) - len(joined))] + [(0, 0)] * (joined.ndim - 1))
        return dict(zip(self.ours, np.split(joined, len(self.ours), axis=-1), strict=True))


def same(ours: str, theirs: str) -> list[Rule]:
    return [Rule((ours,), theirs)]


def by_token(ours: str, theirs: str) -> list[Rule]:
    return [Rule((ours,), theirs, padded=True)]


def linear(ours: str | Sequence[str], theirs: str, *, bias: bool, transposed: bool = True) -> list[Rule]:
    """PyTorch's `Linear` stores (out, in); ours, like GPT-2's `Conv1D`, stores (in, out)."""
    parts = [ours] if isinstance(ours, str) else ours
    rules = [Rule(tuple(f"{part}.kernel" for part in parts), f"{theirs}.weight", transposed)]
    return rules + [Rule(tuple(f"{part}.bias" for part in parts), f"{theirs}.bias")] * bias


def norm(ours: str, theirs: str, *, bias: bool) -> list[Rule]:
    return same(f"{ours}.scale", f"{theirs}.weight") + same(f"{ours}.bias", f"{theirs}.bias") * bias


def under(ours: str, theirs: str, rules: Iterable[Rule]) -> list[Rule]:
    """The same rules, with a prefix on each side."""
    return [
        Rule(
            tuple(f"{ours}.{name}" for name in rule.ours),
            f"{theirs}.{rule.theirs}",
            rule.transposed,
            rule.padded,
        )
        for rule in rules
    ]


def to_huggingface(rules: Sequence[Rule], params: Mapping[str, np.ndarray], vocab_size: int) -> Tensors:
    """Every parameter must be mapped once: one that is left behind would load cleanly and be wrong."""
    used = Counter(name for rule in rules for name in rule.ours)
    wrong = sorted(name for name in used.keys() | params.keys() if used[name] != 1 or name not in params)
    if wrong:
        raise ValueError(f"the table does not map each parameter once: {', '.join(wrong)}")
    return {name: tensor for rule in rules for name, tensor in rule.forward(params, vocab_size).items()}


def from_huggingface(rules: Sequence[Rule], tensors: Mapping[str, np.ndarray]) -> Tensors:
    return {name: value for rule in rules for name, value in rule.backward(tensors).items()}
