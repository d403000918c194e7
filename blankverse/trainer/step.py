"""The jitted functions of a run: initialise, update and evaluate. None of them knows the objective."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, UInt32

from blankverse.configs.schema import Config
from blankverse.data_pipeline.batches import ROW_KEYS, ROW_SOURCES, Field
from blankverse.kernels.attention.dispatch import Attention, AttentionFunction, Backends
from blankverse.models.context import Context, compute_dtype
from blankverse.models.parameters import AbstractModel, Params
from blankverse.objectives.device_half import Batch, DeviceHalf, Losses, Ratio, Scalar
from blankverse.parallel.mesh import row_sharding
from blankverse.parallel.sharding import with_logical_constraint
from blankverse.parallel.xla_flags import compiler_options
from blankverse.trainer.optimizers import build_optimizer

# By default the CPU compiler orders work for concurrency, which keeps far more buffers alive at once.
_CPU_OPTIONS: dict[str, str | bool] = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


class TrainState(NamedTuple):
    params: Params
    optimizer: Any


class LossSums(NamedTuple):
    """Nothing here is divided yet, so those of several batches add up."""

    terms: dict[str, Ratio]
    metrics: dict[str, Ratio]
    by_source: dict[str, Ratio]
    """In a mixture, each term again with an element for each source."""
    outputs: dict[str, Array]
    """From `evaluate` alone. These are not sums: each has the batch's rows."""


class StepOutput(NamedTuple):
    sums: LossSums
    grad_norm: Scalar


class StepFunctions:
    """Building this allocates and compiles nothing, and needs no data."""

    def __init__(
        self,
        config: Config,
        model: DeviceHalf,
        fields: Mapping[str, Field],
        mesh: Mesh,
        attention: Attention | None = None,
    ) -> None:
        platform = mesh.devices.flat[0].platform
        self.config, self.model, self.mesh = config, model, mesh
        self.dtype = compute_dtype(config.model.dtype, platform)
        self.attention = attention or Attention(Backends.for_device(config.model.attention, mesh.devices.flat[0]))
        self.abstract_model = AbstractModel(model)
        self._optimizer = build_optimizer(config.optimizer, self.abstract_model.param_specs, self.dtype)

        self._platform_options = compiler_options(platform)
        # With these options, JAX 0.11 lets a collective race those inside a loop, so several devices can deadlock.
        self._compiler_options = _CPU_OPTIONS if platform == "cpu" and mesh.size == 1 else self._platform_options
        self._replicated = NamedSharding(mesh, PartitionSpec())
        self.abstract_state = self._abstract_state()
        self._shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
        rows = config.train.batch_size
        self._abstract_batch = {
            name: jax.ShapeDtypeStruct((rows, *field.shape), field.dtype, sharding=row_sharding(mesh, rows))
            for name, field in fields.items()
        }

    @functools.cached_property
    def _terms(self) -> list[str]:
        return list(jax.eval_shape(self.model.counts, self._abstract_batch))

    def initialize(self, seed: int, given: Params | None = None) -> TrainState:
        """Draw the parameters that are not `given`. Each device draws its own shards, the same on any mesh."""
        initialize = jax.jit(
            self._initialize, donate_argnums=1, out_shardings=self._shardings, compiler_options=self._compiler_options
        )
        return initialize(self.abstract_model.keys(seed), given or {})

    def weights_at(self, step: int) -> dict[str, float]:
        """Each term's factor in the loss."""
        return {name: float(self.model.weight_at(name, step, self.config.train.steps)) for name in self._terms}

    def update(self, state: TrainState, batch: Batch, learning_rate: float, step: int) -> tuple[TrainState, StepOutput]:
        """The old state's memory becomes the new one's."""
        return self.compiled_update(state, batch, learning_rate, self.weights_at(step))

    @functools.cached_property
    def lowered_update(self) -> jax.stages.Lowered:
        update = jax.jit(self._update, donate_argnums=0, out_shardings=(self._shardings, self._replicated))
        scalar = jax.ShapeDtypeStruct((), jnp.float32, sharding=self._replicated)
        with jax.set_mesh(self.mesh):
            return update.lower(self.abstract_state, self._abstract_batch, scalar, dict.fromkeys(self._terms, scalar))

    @functools.cached_property
    def compiled_update(self) -> jax.stages.Compiled:
        """Compiled ahead of time: an input of another shape or layout is an error, not a second compilation."""
        return self.lowered_update.compile(self._compiler_options)

    @functools.cached_property
    def lowered_evaluate(self) -> jax.stages.Lowered:
        return self._lowered_forward(self._evaluate)

    @functools.cached_property
    def evaluate(self) -> jax.stages.Compiled:
        """(params, batch) -> sums, with no dropout and no z-loss."""
        return self.lowered_evaluate.compile(self._platform_options)

    def forward(self, function: Callable[[Any, Batch, Context], Any]) -> jax.stages.Compiled:
        """(params, batch) -> what `function` makes of the model and the batch, on every host."""

        def forward(params: Params, batch: Batch) -> Any:
            return function(self.abstract_model.bind(params), batch, Context(self.dtype, self.attention))

        return self._lowered_forward(forward).compile(self._platform_options)

    def _lowered_forward(self, function: Callable[[Params, Batch], Any]) -> jax.stages.Lowered:
        with jax.set_mesh(self.mesh):
            jitted = jax.jit(function, out_shardings=self._replicated)
            return jitted.lower(self.abstract_state.params, self._abstract_batch)

    def gradient(self, params: Params, batch: Batch, weights: Mapping[str, Scalar]) -> tuple[Params, LossSums]:
        """The counts come first, from the whole batch, so each micro-batch's gradient is simply added."""
        batch = batch if self.config.train.isolate_documents else _as_one_text(batch)
        counts = self.model.counts(batch)

        def loss(params: Params, rows: Batch) -> tuple[Scalar, LossSums]:
            sums = self._sums(params, rows, training=True)
            shares = (weights[name] * _divide(term.total, counts[name]) for name, term in sums.terms.items())
            return functools.reduce(jnp.add, shares), sums

        def accumulate(total: Params, rows: Batch) -> tuple[Params, LossSums]:
            gradient, sums = jax.grad(loss, has_aux=True)(params, rows)
            return self._like_params(jax.tree.map(jnp.add, total, gradient)), sums

        zeros = jax.tree.map(jnp.zeros_like, params)
        if self.config.train.microbatches == 1:
            return accumulate(zeros, batch)
        gradient, sums = jax.lax.scan(accumulate, self._like_params(zeros), self._microbatches(batch))
        return gradient, _total(sums)

    def trace_losses(self, rows: Batch, attention: AttentionFunction, *, training: bool) -> None:
        """Trace the forward pass of some rows with placeholder parameters, for what `attention` records of it."""
        params = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), self.abstract_state.params)
        rows = _as_one_text(rows) if training and not self.config.train.isolate_documents else rows
        self.abstract_model.bind(params).losses(rows, self._context(rows, attention, training=training))

    def _update(
        self, state: TrainState, batch: Batch, learning_rate: Scalar, weights: Mapping[str, Scalar]
    ) -> tuple[TrainState, StepOutput]:
        gradient, sums = self.gradient(state.params, batch, weights)
        direction, optimizer = self._optimizer.update(gradient, state.optimizer, state.params)
        params = jax.tree.map(lambda value, step: value - learning_rate * step, state.params, direction)
        updated, norm = TrainState(params, optimizer), optax.tree.norm(gradient)
        if self.config.train.max_skipped_steps:
            is_finite = jnp.isfinite(norm + sum(term.total for term in sums.terms.values()))
            updated = jax.tree.map(lambda new, old: jnp.where(is_finite, new, old), updated, state)
        return updated, StepOutput(sums, norm)

    def _evaluate(self, params: Params, batch: Batch) -> LossSums:
        sums = jax.lax.map(lambda rows: self._sums(params, rows, training=False), self._microbatches(batch))
        outputs = {name: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]) for name, x in sums.outputs.items()}
        return _total(sums)._replace(outputs=outputs)

    def _context(self, rows: Batch, attention: AttentionFunction, *, training: bool) -> Context:
        z_loss = self.config.train.z_loss if training else 0.0
        is_packed = self.config.train.isolate_documents or not training
        return Context(self.dtype, attention, rows[ROW_KEYS], training, z_loss, is_packed=is_packed)

    def _sums(self, params: Params, rows: Batch, *, training: bool) -> LossSums:
        context = self._context(rows, self.attention, training=training)
        losses, counts = self.abstract_model.bind(params).losses(rows, context), self.model.counts(rows)
        terms = {name: Ratio(total, counts[name]) for name, total in losses.terms.items()}
        if training:
            return LossSums(terms, losses.metrics, self._by_source(losses, rows), {})
        return LossSums(terms, losses.metrics, {}, losses.outputs)

    def _by_source(self, losses: Losses, rows: Batch) -> dict[str, Ratio]:
        if not self.config.data.sources or losses.by_row.keys() != losses.terms.keys():
            return {}
        is_own = rows[ROW_SOURCES] == jnp.arange(len(self.config.data.sources))[:, None]
        counts = jax.vmap(self.model.counts)(jax.tree.map(lambda field: field[:, None], rows))
        return {
            name: Ratio(*(jnp.where(is_own, by_row, 0).sum(axis=1) for by_row in (totals, counts[name])))
            for name, totals in losses.by_row.items()
        }

    def _microbatches(self, batch: Batch) -> Batch:
        """Micro-batch i takes every nth row from i on. Each device then has its part, and no row moves."""

        def split(x: Array) -> Array:
            x = x.reshape(-1, self.config.train.microbatches, *x.shape[1:]).swapaxes(0, 1)
            return with_logical_constraint(x, None, "batch", *[None] * (x.ndim - 2))

        return jax.tree.map(split, batch)

    def _like_params(self, tree: Params) -> Params:
        return jax.lax.with_sharding_constraint(tree, self._shardings.params)

    def _initialize(self, keys: Mapping[str, UInt32[Array, " 2"]], given: Params | None = None) -> TrainState:
        params = self.abstract_model.initialize(keys) | (given or {})
        return TrainState(params, self._optimizer.init(params))

    def _abstract_state(self) -> TrainState:
        """A moment is laid out like its parameter. Counters and Adafactor's factors are small, and replicated."""
        params = self.abstract_model.abstract(self.mesh)

        def place(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            owners = (params[key.key] for key in path if getattr(key, "key", None) in params)
            sharding = next((owner.sharding for owner in owners if owner.shape == leaf.shape), self._replicated)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return TrainState(params, jax.tree.map_with_path(place, jax.eval_shape(self._optimizer.init, params)))  # type: ignore[arg-type]


def _as_one_text(batch: Batch) -> Batch:
    segments = jnp.minimum(batch["segments"], 1)
    return {**batch, "segments": segments, "positions": segments * jnp.arange(segments.shape[1])}


def _total(microbatches: LossSums) -> LossSums:
    return jax.tree.map(lambda stacked: stacked.sum(axis=0), microbatches)


def _divide(total: Scalar, count: Array) -> Scalar:
    return total / jnp.where(count > 0, count, 1)
