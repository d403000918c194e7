"""Invertible maps between blankverse's parameters and Hugging Face's tensors. One list serves export and import."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from blankverse.models.weights import Shapes, Weights

TOKENS = "backbone.embeddings.tokens"
DECODER_TOKENS = "backbone.decoder_embeddings.tokens"
POSITIONS = "backbone.embeddings.positions"
HEAD_TABLE = "head.table"


@dataclass(frozen=True)
class WeightMap:
    """The correspondence between one or more parameters and a Hugging Face tensor.

    Attributes:
        param_names: Parameters of equal shape, which the tensor concatenates along their last axis.
        hf_name: The tensor's name. If it contains `{layer}`, the parameters are stacked and each layer has a tensor.
            If it also contains `{expert}`, so has each expert.
        transposed: Whether the tensor is the transpose of the parameters.
        aliases: Other names under which files may store the tensor.
        writes_aliases: Whether an export stores the tensor under its aliases too.
        first_layer: The first layer that has a tensor. In earlier layers, the parameter is an unused norm.
        groups: If set, the tensor's last axis is split into this many groups.
        layer_offset: The number of layers in the stack before the first that the parameters hold.
    """

    param_names: tuple[str, ...]
    hf_name: str
    transposed: bool = False
    aliases: tuple[str, ...] = ()
    writes_aliases: bool = False
    first_layer: int = 0
    groups: int | None = None
    layer_offset: int = 0


@dataclass(frozen=True)
class MappedTensor:
    """One Hugging Face tensor: a weight map, applied to one layer if its parameters are stacked."""

    weight_map: WeightMap
    layer: int | None
    shape: tuple[int, ...]
    expert: int | None = None

    @property
    def name(self) -> str:
        return self.weight_map.hf_name.format(
            layer=self.weight_map.layer_offset + (self.layer or 0), expert=self.expert
        )

    def to_hf(self, weights: Weights) -> np.ndarray:
        """Build the tensor from its parameters."""
        parts = [weights.read(name, self.layer) for name in self.weight_map.param_names]
        joined = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)
        joined = joined if self.expert is None else joined[self.expert]
        return (joined.swapaxes(-1, -2) if self.weight_map.transposed else joined).reshape(self.shape)

    def from_hf(self, tensor: np.ndarray, param_name: str) -> np.ndarray:
        """Extract one parameter from the tensor."""
        if self.weight_map.groups is not None:
            tensor = tensor.reshape(*tensor.shape[:-2], -1)
        names = self.weight_map.param_names
        parts = np.split(tensor.swapaxes(-1, -2) if self.weight_map.transposed else tensor, len(names), axis=-1)
        return parts[names.index(param_name)]


def expand_maps(maps: Sequence[WeightMap], shapes: Shapes) -> list[MappedTensor]:
    """List every tensor that the maps produce from parameters of the given shapes.

    Each parameter must be mapped exactly once, since a model that omitted one would load cleanly and be wrong.
    """
    uses = Counter(name for weight_map in maps for name in weight_map.param_names)
    if wrong := sorted(name for name in uses.keys() | shapes.keys() if uses[name] != 1 or name not in shapes):
        raise ValueError(f"the weight maps must cover each parameter exactly once, but do not for: {', '.join(wrong)}")
    tensors = []
    for weight_map in maps:
        param_shape = shapes[weight_map.param_names[0]]
        is_stacked = "{layer}" in weight_map.hf_name
        experts = range(param_shape[1]) if "{expert}" in weight_map.hf_name else [None]
        layer_shape = param_shape[is_stacked + (experts != [None]) :]
        shape = (*layer_shape[:-1], layer_shape[-1] * len(weight_map.param_names))
        if weight_map.transposed:
            shape = (*shape[:-2], shape[-1], shape[-2])
        if weight_map.groups is not None:
            shape = (*shape[:-1], weight_map.groups, shape[-1] // weight_map.groups)
        layers = range(weight_map.first_layer, param_shape[0]) if is_stacked else [None]
        tensors += [MappedTensor(weight_map, layer, shape, expert) for layer in layers for expert in experts]
    return tensors


def import_weights(
    tensors: Sequence[MappedTensor], shapes: Shapes, read_tensor: Callable[[MappedTensor], np.ndarray]
) -> Weights:
    """Return a lazy view of the parameters that Hugging Face's tensors hold."""
    by_param = defaultdict[tuple[str, int | None], list[MappedTensor]](list)
    for tensor in tensors:
        for name in tensor.weight_map.param_names:
            by_param[name, tensor.layer].append(tensor)

    def read(name: str, layer: int | None) -> np.ndarray:
        if not (own := by_param[name, layer]):  # An unused norm, before its map's first layer.
            return np.full(shapes[name][1:], 1.0 if name.endswith(".scale") else 0.0, np.float32)
        values = [tensor.from_hf(read_tensor(tensor), name) for tensor in own]
        return values[0] if own[0].expert is None else np.stack(values)

    return Weights(shapes, read)


def map_tensor(param_name: str, hf_name: str, *aliases: str, writes_aliases: bool = False) -> list[WeightMap]:
    """Map a parameter to a tensor with the same layout."""
    return [WeightMap((param_name,), hf_name, aliases=aliases, writes_aliases=writes_aliases)]


def map_linear(
    param_name: str | Sequence[str], hf_name: str, *, bias: bool, transposed: bool = True
) -> list[WeightMap]:
    """Map a linear layer, or several that Hugging Face fuses into one.

    PyTorch's `Linear` stores [out, in]. blankverse stores [in, out], as does GPT-2's `Conv1D` (`transposed=False`).
    """
    modules = [param_name] if isinstance(param_name, str) else param_name
    maps = [WeightMap(tuple(f"{module}.kernel" for module in modules), f"{hf_name}.weight", transposed)]
    if bias:
        maps.append(WeightMap(tuple(f"{module}.bias" for module in modules), f"{hf_name}.bias"))
    return maps


def map_norm(param_name: str, hf_name: str, *, bias: bool, first_layer: int = 0) -> list[WeightMap]:
    """Map a LayerNorm or an RMSNorm."""
    maps = [WeightMap((f"{param_name}.scale",), f"{hf_name}.weight", first_layer=first_layer)]
    if bias:
        maps.append(WeightMap((f"{param_name}.bias",), f"{hf_name}.bias", first_layer=first_layer))
    return maps


def add_prefixes(param_prefix: str, hf_prefix: str, maps: Iterable[WeightMap]) -> list[WeightMap]:
    """Return the maps with a module's name before the names on each side."""
    return [
        dataclasses.replace(
            weight_map,
            param_names=tuple(f"{param_prefix}.{name}" for name in weight_map.param_names),
            hf_name=f"{hf_prefix}.{weight_map.hf_name}",
        )
        for weight_map in maps
    ]
