"""Parameters are declared by modules and made elsewhere.

Building a module allocates nothing: it records each parameter's shape, logical axes, role and initial
spread. That is enough to shard, initialise, restore or export a model of any size, and the values live
in one flat dictionary under the dotted names that checkpoints use.
"""

import dataclasses
import zlib
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, PRNGKeyArray

from blankverse.models.sharding import partition

Role = Literal["embedding", "matrix", "head", "norm", "bias"]
Params = dict[str, Array]
Module = TypeVar("Module", bound=nnx.Module)


@dataclass(frozen=True)
class Declaration:
    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    role: Role
    mean: float = 0.0
    std: float = 0.0
    stacked: bool = False
    """The first axis counts layers."""

    def as_param(self) -> nnx.Param:
        return nnx.Param(jax.ShapeDtypeStruct(self.shape, jnp.float32), declaration=self)


def parameter(
    shape: tuple[int, ...], axes: tuple[str | None, ...], role: Role, *, mean: float = 0.0, std: float = 0.0
) -> nnx.Param:
    """Declare a float32 parameter that starts as a normal draw."""
    return Declaration(shape, axes, role, mean, std).as_param()


def stack(module: Module, layers: int) -> Module:
    """The same module with a leading axis of `layers` on each of its parameters."""

    def grow(param: nnx.Param) -> nnx.Param:
        one: Declaration = param.get_metadata("declaration")
        return dataclasses.replace(one, shape=(layers, *one.shape), axes=(None, *one.axes), stacked=True).as_param()

    return jax.tree.map(grow, module, is_leaf=lambda node: isinstance(node, nnx.Param))


class Blueprint(Generic[Module]):
    """A module, split once into its structure and its declarations."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._graph, state = nnx.split(module)
        self._structure = jax.tree.structure(state)
        self.declarations: dict[str, Declaration] = {}
        variables = jax.tree.leaves_with_path(state, is_leaf=lambda node: isinstance(node, nnx.Variable))
        for path, variable in variables:
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            if not isinstance(variable, nnx.Param) or "declaration" not in variable.get_metadata():
                raise TypeError(f"{name} has no axes or role; declare it with blankverse.models.parameters.parameter")
            self.declarations[name] = variable.get_metadata("declaration")

    def bind(self, params: Params) -> Module:
        """The module, with values."""
        return nnx.merge(self._graph, self._structure.unflatten([params[name] for name in self.declarations]))

    def initialize(self, key: PRNGKeyArray) -> Params:
        """Each parameter draws by its name, so adding a head changes no other's values."""
        params = {}
        for name, declared in self.declarations.items():
            params[name] = jnp.full(declared.shape, declared.mean, jnp.float32)
            if declared.std:
                own_key = jax.random.fold_in(key, zlib.crc32(name.encode()))
                params[name] += declared.std * jax.random.normal(own_key, declared.shape)
        return params

    def abstract(self, mesh: Mesh) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            name: jax.ShapeDtypeStruct(
                one.shape, jnp.float32, sharding=NamedSharding(mesh, partition(one.axes, one.shape, mesh))
            )
            for name, one in self.declarations.items()
        }
