"""Parameter specs, which let a model be built without allocating it.

A module's constructor records each parameter's shape, logical axes, role and initializer. That is enough to shard,
initialize, restore or export a model of any size. The values live apart, in one flat dictionary under the dotted names
that checkpoints use.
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

from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.parallel.sharding import partition_spec

Role = Literal["embedding", "matrix", "head", "norm", "bias", "state"]
"""What a variable is for, which decides its weight decay and its optimizer. `state` is not trained."""
Params = dict[str, Array]
Mean = float | Callable[[tuple[int, ...]], Array]
"""A constant, or a function from a parameter's shape to an array."""
TokenizerInitializer = Callable[[Tokenizer, tuple[int, ...]], np.ndarray]
StateUpdate = Callable[[Array, Array], Array]
"""Returns a state variable's value after a step, from its value before and its statistic's sum over the batch."""
Module = TypeVar("Module", bound=nnx.Module)


@dataclass(frozen=True)
class ParamSpec:
    """The description of one float32 variable of a model."""

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    role: Role
    mean: Mean = 0.0
    std: float = 0.0
    from_tokenizer: TokenizerInitializer | None = None
    """Computes the initial value from the run's tokenizer and the shape, in place of a random draw."""
    stacked: bool = False
    """Whether the first axis indexes layers."""
    first_layer: int = 0
    """The position in its stack of a stacked parameter's first layer."""
    active_share: float = 1.0
    """The share of its values that one token uses."""
    update: StateUpdate | None = None

    @property
    def leading_axes(self) -> int:
        """The number of first axes that index separate tensors: a stack's layers, and a layer's experts."""
        return self.stacked + ("expert" in self.axes)

    def as_param(self) -> nnx.Param:
        return nnx.Param(jax.ShapeDtypeStruct(self.shape, jnp.float32), spec=self)


def parameter(
    shape: tuple[int, ...], axes: tuple[str | None, ...], role: Role, *, mean: Mean = 0.0, std: float = 0.0
) -> nnx.Param:
    """Declare a float32 parameter that is initialized from a normal distribution. Nothing is allocated.

    Args:
        shape: The parameter's shape.
        axes: The logical axis of each dimension, which decides its sharding: "embed", "heads", "ffn", "vocab" or None.
        role: "embedding", "matrix", "head", "norm" or "bias". It decides weight decay, and whether Muon is used.
        mean: The mean of the initial values.
        std: Their standard deviation.

    Returns:
        A placeholder to assign to a module's attribute. In a forward pass, `placeholder[...]` is the array.
    """
    return ParamSpec(shape, axes, role, mean, std).as_param()


def state_variable(
    shape: tuple[int, ...],
    axes: tuple[str | None, ...],
    *,
    from_tokenizer: TokenizerInitializer | None = None,
    update: StateUpdate | None = None,
) -> nnx.Param:
    """Declare model state: a variable that is saved and exported, but has no gradient and no optimizer state."""
    return ParamSpec(shape, axes, "state", from_tokenizer=from_tokenizer, update=update).as_param()


@jax.custom_vjp
def report_statistic(x: Array, variable: Array, statistic: Array) -> Array:
    """Return `x`, which the loss must depend on, and pass a statistic to the `update` of a state variable.

    It travels as that variable's gradient, and so is summed over micro-batches and shared layers like any other.
    """
    return x


report_statistic.defvjp(lambda x, _, statistic: (x, statistic), lambda statistic, d_x: (d_x, statistic, None))


def get_spec(param: nnx.Param) -> ParamSpec:
    return param.get_metadata("spec")


def map_specs(module: Module, change: Callable[[ParamSpec], ParamSpec]) -> Module:
    """Return a copy of an abstract module in which `change` has been applied to every spec."""
    return jax.tree.map(
        lambda param: change(get_spec(param)).as_param(), module, is_leaf=lambda node: isinstance(node, nnx.Param)
    )


def stack_layers(module: Module, layers: int, first_layer: int = 0) -> Module:
    """Return a copy of an abstract module in which every parameter has a leading axis of size `layers`."""

    def add_axis(spec: ParamSpec) -> ParamSpec:
        shape, axes = (layers, *spec.shape), (None, *spec.axes)
        return dataclasses.replace(spec, shape=shape, axes=axes, stacked=True, first_layer=first_layer)

    return map_specs(module, add_axis)


class AbstractModel(Generic[Module]):
    """A module split into its structure and the specs of its variables.

    Attributes:
        param_specs: Every variable's spec, by its dotted name.
        trainable: The specs of the variables that the optimizer updates. The others are model state.
    """

    def __init__(self, module: Module) -> None:
        self.module = module
        self.graph, state = nnx.split(module)
        self._structure = jax.tree.structure(state)
        self.param_specs: dict[str, ParamSpec] = {}
        for path, variable in jax.tree.leaves_with_path(state, is_leaf=lambda node: isinstance(node, nnx.Variable)):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            if not isinstance(variable, nnx.Param) or "spec" not in variable.get_metadata():
                raise TypeError(f"{name} has no axes or role; declare it with blankverse.objectives.kit.parameter")
            self.param_specs[name] = get_spec(variable)
        self.trainable = {name: spec for name, spec in self.param_specs.items() if spec.role != "state"}

    @property
    def size(self) -> int:
        """The number of trainable values."""
        return sum(math.prod(spec.shape) for spec in self.trainable.values())

    @property
    def active_size(self) -> int:
        """The number of trainable values without those of the experts that a token does not use."""
        return round(sum(math.prod(spec.shape) * spec.active_share for spec in self.trainable.values()))

    def describe_size(self) -> str:
        active = "" if self.active_size == self.size else f" ({self.active_size:,} active)"
        return f"{self.size:,} parameters{active}"

    def bind(self, variables: Params) -> Module:
        """Return the module with a value for every variable, ready to be called."""
        values = [variables[name] for name in self.param_specs]
        return nnx.merge(self.graph, jax.tree.unflatten(self._structure, values))

    def keys(self, seed: int) -> dict[str, UInt32[np.ndarray, " 2"]]:
        """Derive each variable's random key from its name, so that adding a head changes no other variable."""
        names = self.param_specs
        return {name: np.random.SeedSequence([seed, zlib.crc32(name.encode())]).generate_state(2) for name in names}

    def initialize(self, keys: Mapping[str, UInt32[Array, " 2"]]) -> Params:
        """Draw every variable's initial value."""
        variables = {}
        for name, spec in self.param_specs.items():
            mean = spec.mean(spec.shape) if callable(spec.mean) else spec.mean
            variables[name] = jnp.full(spec.shape, mean, jnp.float32)
            if spec.std:
                key = jax.random.wrap_key_data(keys[name], impl="threefry2x32")
                variables[name] += spec.std * jax.random.normal(key, spec.shape)
        return variables

    def values_from(self, tokenizer: Tokenizer) -> dict[str, np.ndarray]:
        """Compute the initial values that depend on the tokenizer."""
        specs = self.param_specs.items()
        return {name: spec.from_tokenizer(tokenizer, spec.shape) for name, spec in specs if spec.from_tokenizer}

    def abstract(self, mesh: Mesh) -> dict[str, jax.ShapeDtypeStruct]:
        """Return every variable's shape, dtype and sharding on a mesh."""
        return {
            name: jax.ShapeDtypeStruct(
                spec.shape, jnp.float32, sharding=NamedSharding(mesh, partition_spec(spec.axes, spec.shape, mesh))
            )
            for name, spec in self.param_specs.items()
        }
