"""Compiling the functions of `step.py` for a batch shape, and sharing the programs between callers."""

import collections
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from blankverse.configs.schema import Config
from blankverse.data_pipeline.batches import ROW_KEYS, Field
from blankverse.kernels.attention.dispatch import Attention, Backends
from blankverse.kernels.experts.dispatch import GroupedBackends
from blankverse.kernels.experts.grouped_matmul import GroupedBackend
from blankverse.models.context import Context
from blankverse.models.parameters import Params
from blankverse.models.weights import swap_stack
from blankverse.objectives.device_half import Batch, DeviceHalf
from blankverse.parallel.mesh import batch_sharding
from blankverse.parallel.xla_flags import compiler_options
from blankverse.trainer.norms import sum_squares
from blankverse.trainer.spike_guard import Limits
from blankverse.trainer.state import TrainState, start_ema
from blankverse.trainer.step import StepConfig, TracedSteps

# By default the CPU compiler schedules for concurrency, which keeps far more buffers alive at once.
_CPU_OPTIONS: dict[str, str | bool] = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


class StepFunctions(TracedSteps):
    """A model's programs on one mesh. Each is compiled on first use; building this needs no memory and no data."""

    def __init__(
        self,
        config: StepConfig,
        model: DeviceHalf,
        fields: Mapping[str, Field],
        mesh: Mesh,
        attention: Attention,
        grouped_matmul: GroupedBackend | None = None,
    ) -> None:
        super().__init__(config, model, mesh, attention, grouped_matmul)
        platform = mesh.devices.flat[0].platform
        self._platform_options = compiler_options(platform)
        # With `_CPU_OPTIONS`, JAX 0.11 lets a collective race those inside a loop, so several devices can deadlock.
        self._compiler_options = _CPU_OPTIONS if platform == "cpu" and mesh.size == 1 else self._platform_options
        sharding = batch_sharding(mesh, config.batch_size)
        self._abstract_batch = {
            name: jax.ShapeDtypeStruct((config.batch_size, *field.shape), field.dtype, sharding=sharding)
            for name, field in fields.items()
        }

    def initialize(self, seed: int, given: Params | None = None) -> TrainState:
        """Draw the variables that are not `given`. Each device draws its own shards, the same on any mesh."""
        return self._jitted_initialize(self.abstract_model.keys(seed), given or {})

    def adopt(self, state: TrainState, seed: int) -> TrainState:
        """Take over the state of another phase or of a parent run. Any head or EMA that it lacks is started."""
        state = self._move_to_mesh(state)
        if jax.tree.map(jnp.shape, state.variables) != jax.tree.map(jnp.shape, self.abstract_state.variables):
            convert = jax.jit(self._convert, donate_argnums=0, out_shardings=self._shardings)
            with warnings.catch_warnings(action="ignore"):  # The buffers of a head that is dropped are not reused.
                return convert(state, self.abstract_model.keys(seed))
        state = self.abstract_state.with_trees(state.to_trees())
        if self.config.ema_decay and not state.ema:
            return state._replace(ema=jax.jit(start_ema, out_shardings=self._shardings.ema)(state.params))
        return state

    def _move_to_mesh(self, state: TrainState) -> TrainState:
        """Reshard a state from another mesh of these devices, an array at a time, so that it is never held twice."""
        if all(getattr(array.sharding, "mesh", None) == self.mesh for array in state.params.values()):
            return state
        own, trees = self._shardings.to_trees(), state.to_trees()
        for group, tree in trees.items():
            trees[group], shardings = dict(tree), own.get(group, {})
            for name, array in tree.items():
                # What this model lacks, such as another objective's head, is about to be dropped.
                sharding = shardings.get(name) or shardings.get(swap_stack(name)) or self._replicated
                trees[group][name] = jax.device_put(array, sharding, donate=True).block_until_ready()
        return state.with_trees(trees)

    def loss_weights(self, step: int, total_steps: int) -> dict[str, float]:
        """Return the weight of each of the objective's terms at one step of a run."""
        return {name: float(self.model.weight_at(name, step, total_steps)) for name in self._terms}

    @functools.cached_property
    def update(self) -> jax.stages.Compiled:
        """The train step: (state, batch, learning rate, loss weights) -> (state, `StepOutput`). It donates the state.

        If it `can_skip`, it also takes the keyword `limits`.
        It is compiled ahead of time, so an input of another shape or sharding is an error and not a recompilation.
        """
        return self.lowered_update.compile(self._compiler_options)

    @functools.cached_property
    def ramp_update(self) -> jax.stages.Compiled:
        """The train step during a batch size ramp. It also takes the batch size, as a multiple of the first one."""
        size = jax.ShapeDtypeStruct((), jnp.int32, sharding=self._replicated)
        return self._lower_update(size).compile(self._compiler_options)

    @functools.cached_property
    def evaluate(self) -> jax.stages.Compiled:
        """The validation step: (variables, batch) -> `LossSums`, without dropout, quantization or auxiliary losses."""
        return self.lowered_evaluate.compile(self._platform_options)

    @functools.cached_property
    def param_squares(self) -> jax.stages.Compiled:
        """The program (params) -> `sum_squares`. Only logged steps need it, so it is no part of `update`."""
        function = functools.partial(sum_squares, specs=self.abstract_model.trainable)
        return jax.jit(function, out_shardings=self._replicated).lower(self.abstract_state.params).compile()

    def compile_forward(self, function: Callable[[Any, Batch, Context], Any]) -> jax.stages.Compiled:
        """Compile (variables, batch) -> `function(model, batch, context)`. The result is replicated."""

        def forward(variables: Params, batch: Batch) -> Any:
            context = Context(self.dtype, self.attention, batch.get(ROW_KEYS), grouped_matmul=self.grouped_matmul)
            return function(self.abstract_model.bind(variables), batch, context)

        return self._lower_forward(forward).compile(self._platform_options)

    @functools.cached_property
    def lowered_update(self) -> jax.stages.Lowered:
        return self._lower_update()

    def _lower_update(self, *ramp_size: jax.ShapeDtypeStruct) -> jax.stages.Lowered:
        update = jax.jit(self._update, donate_argnums=0, out_shardings=(self._shardings, self._replicated))
        scalar = jax.ShapeDtypeStruct((), jnp.float32, sharding=self._replicated)
        with jax.set_mesh(self.mesh):
            weights = dict.fromkeys(self._terms, scalar)
            limits = {"limits": Limits(scalar, scalar, scalar, scalar)} if self.config.can_skip else {}
            return update.lower(self.abstract_state, self._abstract_batch, scalar, weights, *ramp_size, **limits)

    @functools.cached_property
    def lowered_evaluate(self) -> jax.stages.Lowered:
        return self._lower_forward(self._evaluate)

    def _lower_forward(self, function: Callable[[Params, Batch], Any]) -> jax.stages.Lowered:
        with jax.set_mesh(self.mesh):
            jitted = jax.jit(function, out_shardings=self._replicated)
            return jitted.lower(self.abstract_state.variables, self._abstract_batch)

    @functools.cached_property
    def _jitted_initialize(self) -> jax.stages.Wrapped:
        return jax.jit(
            self._initialize, donate_argnums=1, out_shardings=self._shardings, compiler_options=self._compiler_options
        )

    def abstract_state_of(self, model: DeviceHalf) -> TrainState:
        """Return the shapes and shardings of the state in which an earlier phase, with that model, was saved."""
        return TracedSteps(self.config, model, self.mesh, self.attention, self.grouped_matmul).abstract_state

    @functools.cached_property
    def _terms(self) -> list[str]:
        return list(jax.eval_shape(self.model.counts, self._abstract_batch))


# Not a dictionary, since an objective's settings may not be hashable.
_recent_steps = collections.deque[tuple[object, StepFunctions]](maxlen=128)


def get_steps(
    config: Config,
    model: DeviceHalf,
    fields: Mapping[str, Field],
    mesh: Mesh,
    attention: Attention | None = None,
    grouped_matmul: GroupedBackend | None = None,
) -> StepFunctions:
    """Return the step functions for a model. Calls that would trace the same programs get the same ones.

    A user's own objective is not cached, since its code may be edited in place between calls, as in a notebook.
    """
    device, requested = mesh.devices.flat[0], config.model.grouped_matmul if config.model.experts else "xla"
    attention = attention or Attention(Backends.for_device(config.model.attention, device))
    grouped_matmul = (
        grouped_matmul or GroupedBackends.for_device(requested, device, config.train.quantization).default()
    )
    steps = StepFunctions(StepConfig.from_config(config), model, fields, mesh, attention, grouped_matmul)
    if not type(model).__module__.startswith("blankverse."):
        return steps
    kernels = (type(attention), attention.backends, attention.tuned, grouped_matmul)
    jax_options = {name: value for name, value in jax.config.values.items() if "cache" not in name}
    compiler = (compiler_options(device.platform), jax_options)
    key = (steps.config, dict(fields), mesh, kernels, compiler, steps.abstract_model.graph)
    for other, cached in _recent_steps:
        if other == key:
            return cached
    _recent_steps.appendleft((key, steps))
    return steps
