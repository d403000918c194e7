"""Parameters are declared by modules and made elsewhere.

Building a module allocates nothing: it records each parameter's shape, logical axes, role and initial
spread. That is enough to shard, initialise, restore or export a model of any size, and the values live
in one flat dictionary under the dotted names that checkpoints use.
"""

import dataclasses
import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, UInt32

from blankverse.parallel.sharding import partition_spec

Role = Literal["embedding", "matrix", "head", "norm", "bias", "spelling"]
"""A `spelling` is filled from the tokenizer, and never trained."""
Params = dict[str, Array]
Mean = float | Callable[[tuple[int, ...]], Array]
"""A number, or a function from a parameter's shape to an array."""
Module = TypeVar("Module", bound=nnx.Module)


@dataclass(frozen=True)
class ParamSpec:
    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    role: Role
    mean: Mean = 0.0
    std: float = 0.0
    stacked: bool = False
    """The first axis counts layers."""

    def as_param(self) -> nnx.Param:
        return nnx.Param(jax.ShapeDtypeStruct(self.shape, jnp.float32), declaration=self)


def parameter(
    shape: tuple[int, ...], axes: tuple[str | None, ...], role: Role, *, mean: Mean = 0.0, std: float = 0.0
) -> nnx.Param:
    """Declare a float32 parameter that starts as a normal draw."""
    return ParamSpec(shape, axes, role, mean, std).as_param()


def map_specs(module: Module, change: Callable[[ParamSpec], ParamSpec]) -> Module:
    return jax.tree.map(
        lambda param: change(param.get_metadata("declaration")).as_param(),
        module,
        is_leaf=lambda node: isinstance(node, nnx.Param),
    )


def stack_layers(module: Module, layers: int) -> Module:
    """The same module with a leading axis of `layers` on each of its parameters."""
    return map_specs(
        module, lambda one: dataclasses.replace(one, shape=(layers, *one.shape), axes=(None, *one.axes), stacked=True)
    )


class AbstractModel(Generic[Module]):
    """A module, split once into its structure and its param_specs."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._graph, state = nnx.split(module)
        self._structure = jax.tree.structure(state)
        self.param_specs: dict[str, ParamSpec] = {}
        variables = jax.tree.leaves_with_path(state, is_leaf=lambda node: isinstance(node, nnx.Variable))
        for path, variable in variables:
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            if not isinstance(variable, nnx.Param) or "declaration" not in variable.get_metadata():
                raise TypeError(f"{name} has no axes or role; declare it with blankverse.models.parameters.parameter")
            self.param_specs[name] = variable.get_metadata("declaration")

    @property
    def size(self) -> int:
        """How many values are trained."""
        return sum(math.prod(one.shape) for one in self.param_specs.values() if one.role != "spelling")

    def bind(self, params: Params) -> Module:
        """The module, with values."""
        return nnx.merge(self._graph, jax.tree.unflatten(self._structure, [params[name] for name in self.param_specs]))

    def keys(self, seed: int) -> dict[str, UInt32[np.ndarray, " 2"]]:
        """Each parameter's key follows from its name, so adding a head changes no other's values."""
        names = self.param_specs
        return {name: np.random.SeedSequence([seed, zlib.crc32(name.encode())]).generate_state(2) for name in names}

    def initialize(self, keys: Mapping[str, UInt32[Array, " 2"]]) -> Params:
        params = {}
        for name, declared in self.param_specs.items():
            mean = declared.mean(declared.shape) if callable(declared.mean) else declared.mean
            params[name] = jnp.full(declared.shape, mean, jnp.float32)
            if declared.std:
                key = jax.random.wrap_key_data(keys[name], impl="threefry2x32")
                params[name] += declared.std * jax.random.normal(key, declared.shape)
        return params

    def abstract(self, mesh: Mesh) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            name: jax.ShapeDtypeStruct(
                one.shape, jnp.float32, sharding=NamedSharding(mesh, partition_spec(one.axes, one.shape, mesh))
            )
            for name, one in self.param_specs.items()
        }
