"""What a step computes: the initial state, the update and the evaluation. None of them knows the objective."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int, UInt32

from blankverse.configs.quantization import Quantization
from blankverse.configs.schema import Config
from blankverse.data_pipeline.batches import ROW_KEYS, ROW_SOURCES, is_segments
from blankverse.kernels.attention.backend import AttentionFunction
from blankverse.kernels.attention.dispatch import Attention
from blankverse.kernels.experts.grouped_matmul import GroupedBackend
from blankverse.kernels.experts.xla import XlaGrouped
from blankverse.models.auxiliary import AuxiliaryCollector, Ratio
from blankverse.models.context import Context, compute_dtype
from blankverse.models.parameters import AbstractModel, Params
from blankverse.objectives.device_half import Batch, DeviceHalf, Losses, Scalar
from blankverse.parallel.sharding import with_logical_constraint
from blankverse.trainer.norms import global_norm, sum_squares
from blankverse.trainer.optimizers import OptimizerSpec, build_optimizer
from blankverse.trainer.parametrization import Parametrization
from blankverse.trainer.spike_guard import Limits
from blankverse.trainer.state import TrainState, carry_over, start_ema, update_ema


@dataclass(frozen=True)
class StepConfig:
    """The settings, beside the model's, that the traced programs depend on."""

    dtype: str
    batch_size: int
    microbatches: int
    ramp_sizes: int
    """The number of batch sizes in the ramp, with the full one. It is 1 if there is no ramp."""
    isolate_documents: bool
    z_loss: float
    quantization: Quantization
    can_skip: bool
    """Whether the update is skipped if the loss or the gradient norm is not finite, or is over its limit."""
    mixture_sources: int
    ema_decay: float | None
    optimizer: OptimizerSpec

    @classmethod
    def from_config(cls, config: Config) -> Self:
        train = config.train
        return cls(
            dtype=config.model.dtype,
            batch_size=train.batch_size,
            microbatches=train.microbatches,
            ramp_sizes=train.batch_size // (train.ramp_from or train.batch_size),
            isolate_documents=train.isolate_documents,
            z_loss=train.z_loss,
            quantization=train.quantization,
            can_skip=train.spike_guard or train.max_skipped_steps > 0,
            mixture_sources=len(config.data.sources),
            ema_decay=train.ema_decay,
            optimizer=OptimizerSpec.from_config(config.optimizer, Parametrization.from_config(config)),
        )


class LossSums(NamedTuple):
    """A batch's losses and metrics. Nothing is divided yet, so those of several batches can be added."""

    terms: dict[str, Ratio]
    """The objective's loss terms, without their weights."""
    auxiliary: dict[str, Ratio]
    """The model's own loss terms, with their weights. Only training has them."""
    metrics: dict[str, Ratio]
    by_source: dict[str, Ratio]
    """In a mixture, each of `terms` again, with an element for each source."""
    outputs: dict[str, Array]
    """Only from `evaluate`. These are not sums: each has the batch's rows."""
    expert_loads: dict[str, Array] = {}  # noqa: RUF012
    """For each layer of experts, the number of tokens that chose each. Only training has them."""
    statistics: Params = {}  # noqa: RUF012
    """What the model reported for each state variable that has a rule for its update."""
    max_logits: dict[str, Scalar] = {}  # noqa: RUF012
    """Only training has these. They are not sums: each is the largest logit of a term."""


class StepOutput(NamedTuple):
    sums: LossSums
    grad_norm: Scalar
    grad_squares: Float[Array, " tensors"]
    """The result of `sum_squares` for the gradient, before clipping."""
    update_norm: Scalar
    loss_noise: Scalar
    is_skipped: Bool[Array, ""]


class TracedSteps:
    """The pure functions of a model's state on one mesh. `StepFunctions` compiles them."""

    def __init__(
        self,
        config: StepConfig,
        model: DeviceHalf,
        mesh: Mesh,
        attention: Attention,
        grouped_matmul: GroupedBackend | None,
    ) -> None:
        self.config, self.model, self.mesh, self.attention = config, model, mesh, attention
        self.grouped_matmul = grouped_matmul or XlaGrouped()
        self.dtype = compute_dtype(config.dtype, mesh.devices.flat[0].platform)
        self.abstract_model = AbstractModel(model)
        specs = self.abstract_model.param_specs
        self._state_updates = {name: spec.update for name, spec in specs.items() if spec.update is not None}
        self._optimizer = build_optimizer(config.optimizer, self.abstract_model.trainable, self.dtype)
        self._replicated = NamedSharding(mesh, PartitionSpec())

    def _update(
        self,
        state: TrainState,
        batch: Batch,
        learning_rate: Scalar,
        loss_weights: Mapping[str, Scalar],
        ramp_size: Int[Array, ""] | None = None,
        limits: Limits = Limits(),  # noqa: B008
    ) -> tuple[TrainState, StepOutput]:
        gradient, sums = self.gradient(state.variables, batch, loss_weights, ramp_size)
        specs = self.abstract_model.trainable
        squares = sum_squares(self.config.optimizer.parametrization.scale_gradient(gradient), specs)
        norm, is_kept, noise = jnp.sqrt(squares.sum()), jnp.bool_(True), jnp.float32(1)
        if self.config.can_skip:
            means = [loss_weights[name] * _divide(*term) for name, term in sums.terms.items()]
            loss = functools.reduce(jnp.add, [*means, *(_divide(*term) for term in sums.auxiliary.values())])
            noise = self.model.loss_noise(batch)
            is_kept = jnp.isfinite(loss + norm) & limits.allow(loss, norm, noise)

        def unless_skipped(new: Any, old: Any) -> Any:
            return jax.tree.map(functools.partial(jnp.where, is_kept), new, old) if self.config.can_skip else new

        direction, opt_state = self._optimizer.update(gradient, state.opt_state, state.params)
        direction = unless_skipped(direction, dict.fromkeys(direction, 0.0))
        params = jax.tree.map(lambda value, update: value - learning_rate * update, state.params, direction)
        ema = update_ema(state.ema, params, self.config.ema_decay) if self.config.ema_decay else {}
        buffers = {
            name: rule(state.model_state[name], sums.statistics[name]) for name, rule in self._state_updates.items()
        }
        updated = TrainState(params, *unless_skipped((state.model_state | buffers, opt_state, ema), tuple(state[1:])))
        # From the weights: a norm of `direction` makes a GPU split the optimizer's fused kernels in two.
        update_norm = global_norm(jax.tree.map(jnp.subtract, params, state.params), specs)
        return updated, StepOutput(sums._replace(statistics={}), norm, squares, update_norm, noise, ~is_kept)

    def gradient(
        self,
        variables: Params,
        batch: Batch,
        loss_weights: Mapping[str, Scalar],
        ramp_size: Int[Array, ""] | None = None,
    ) -> tuple[Params, LossSums]:
        """Compute the gradient of the trainable variables, with gradient accumulation over the micro-batches.

        Every term is divided by its count over the whole batch, so the micro-batches' gradients are simply added.
        During a ramp, only the first `ramp_size` of every `ramp_sizes` rows are used. The rest are padding.
        """
        batch = batch if self.config.isolate_documents else _join_documents(batch)
        counts = self.model.counts(batch) if ramp_size is None else self._count_ramp_rows(batch, ramp_size)
        params = {name: variables[name] for name in self.abstract_model.trainable}
        buffers = {name: variables[name] for name in self._state_updates}

        def loss(params: Params, buffers: Params, rows: Batch) -> tuple[Scalar, LossSums]:
            sums = self._loss_sums(variables | params | buffers, rows, training=True)
            means = [loss_weights[name] * _divide(term.total, counts[name]) for name, term in sums.terms.items()]
            means += [_divide(term.total, _count_tokens(batch)) for term in sums.auxiliary.values()]
            return functools.reduce(jnp.add, means), sums

        def accumulate(total: Params, rows: Batch) -> tuple[Params, LossSums]:
            (gradient, statistics), sums = jax.grad(loss, (0, 1), has_aux=True)(params, buffers, rows)
            return self._shard_like_params(jax.tree.map(jnp.add, total, gradient)), sums._replace(statistics=statistics)

        zeros = jax.tree.map(jnp.zeros_like, params)
        if ramp_size is not None:
            return self._accumulate_ramp(accumulate, self._shard_like_params(zeros), batch, ramp_size)
        if self.config.microbatches == 1:
            return accumulate(zeros, batch)
        gradient, sums = jax.lax.scan(accumulate, self._shard_like_params(zeros), self._split_microbatches(batch))
        return gradient, _sum_microbatches(sums)

    def _count_ramp_rows(self, batch: Batch, size: Int[Array, ""]) -> dict[str, Array]:
        sizes = self.config.ramp_sizes
        counts = jax.vmap(self.model.counts)(self._split_microbatches(batch, sizes))
        return {name: jnp.sum(count, where=jnp.arange(sizes) < size) for name, count in counts.items()}

    def _accumulate_ramp(
        self, accumulate: Callable[[Params, Batch], tuple[Params, LossSums]], zeros: Params, batch: Batch, size: Array
    ) -> tuple[Params, LossSums]:
        """Loop over only the micro-batches in use. Their number is traced, so one program serves the whole ramp."""
        sizes = self.config.ramp_sizes
        count = math.lcm(sizes, self.config.microbatches)
        microbatches = self._split_microbatches(batch, count)

        def add(index: Array, totals: tuple[Params, LossSums]) -> tuple[Params, LossSums]:
            rows = jax.tree.map(lambda x: x[index // size * sizes + index % size], microbatches)
            gradient, sums = accumulate(totals[0], rows)
            return gradient, _sum_microbatches(jax.tree.map(lambda *pair: jnp.stack(pair), totals[1], sums))

        _, shapes = jax.eval_shape(accumulate, zeros, jax.tree.map(lambda x: x[0], microbatches))
        no_sums = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        no_sums = no_sums._replace(max_logits=dict.fromkeys(shapes.max_logits, jnp.float32(-jnp.inf)))
        return jax.lax.fori_loop(0, size * (count // sizes), add, (zeros, no_sums))

    def _evaluate(self, variables: Params, batch: Batch) -> LossSums:
        evaluate = functools.partial(self._loss_sums, variables, training=False)
        sums = jax.lax.map(evaluate, self._split_microbatches(batch))
        outputs = {name: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]) for name, x in sums.outputs.items()}
        return _sum_microbatches(sums)._replace(outputs=outputs)

    def _initialize(self, keys: Mapping[str, UInt32[Array, " 2"]], given: Params) -> TrainState:
        drawn = self.config.optimizer.parametrization.scale_initial(self.abstract_model.initialize(keys))
        params, model_state = self._split_variables(drawn | given)
        ema = start_ema(params) if self.config.ema_decay else {}
        return TrainState(params, model_state, self._optimizer.init(params), ema)

    def _convert(self, state: TrainState, keys: Mapping[str, UInt32[Array, " 2"]]) -> TrainState:
        """Turn the state of another objective into this one's. The compiler drops the initial values that go unused."""
        new = self._initialize(keys, carry_over(state.variables, self.abstract_state.variables))
        old = state.to_trees()
        return new.with_trees(
            {name: tree | carry_over(old.get(name, {}), tree) for name, tree in new.to_trees().items()}
        )

    def trace_losses(self, rows: Batch, attention: AttentionFunction, *, training: bool) -> None:
        """Trace the forward pass of some rows with placeholder variables, for what `attention` records of it."""
        variables = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), self.abstract_state.variables)
        rows = _join_documents(rows) if training and not self.config.isolate_documents else rows
        self.abstract_model.bind(variables).losses(rows, self._context(rows, attention, None, training=training))

    def _loss_sums(self, variables: Params, rows: Batch, *, training: bool) -> LossSums:
        collector = AuxiliaryCollector()
        context = self._context(rows, self.attention, collector if training else None, training=training)
        losses, counts = self.abstract_model.bind(variables).losses(rows, context), self.model.counts(rows)
        terms = {name: Ratio(total, counts[name]) for name, total in losses.terms.items()}
        if not training:
            return LossSums(terms, {}, losses.metrics, {}, losses.outputs)
        auxiliary = {name: Ratio(total, _count_tokens(rows)) for name, total in collector.losses.items()}
        metrics, by_source = losses.metrics | collector.metrics, self._sums_by_source(losses, rows)
        largest = {name: jax.lax.stop_gradient(top).astype(jnp.float32) for name, top in losses.max_logits.items()}
        return LossSums(terms, auxiliary, metrics, by_source, {}, collector.expert_loads, max_logits=largest)

    def _context(
        self, rows: Batch, attention: AttentionFunction, collector: AuxiliaryCollector | None, *, training: bool
    ) -> Context:
        return Context(
            self.dtype,
            attention,
            rows[ROW_KEYS],
            training,
            z_loss=self.config.z_loss if training else 0.0,
            is_packed=self.config.isolate_documents or not training,
            collector=collector,
            grouped_matmul=self.grouped_matmul,
            quantization=self.config.quantization if training else "none",
        )

    def _sums_by_source(self, losses: Losses, rows: Batch) -> dict[str, Ratio]:
        if not self.config.mixture_sources or losses.by_row.keys() != losses.terms.keys():
            return {}
        is_from_source = rows[ROW_SOURCES] == jnp.arange(self.config.mixture_sources)[:, None]
        counts = jax.vmap(self.model.counts)(jax.tree.map(lambda field: field[:, None], rows))
        return {
            name: Ratio(*(jnp.where(is_from_source, by_row, 0).sum(axis=1) for by_row in (totals, counts[name])))
            for name, totals in losses.by_row.items()
        }

    def _split_microbatches(self, batch: Batch, count: int | None = None) -> Batch:
        """Give micro-batch i every nth row from row i on, so that no row moves between devices."""

        def split(x: Array) -> Array:
            x = x.reshape(-1, count or self.config.microbatches, *x.shape[1:]).swapaxes(0, 1)
            return with_logical_constraint(x, None, "batch", *[None] * (x.ndim - 2))

        return jax.tree.map(split, batch)

    def _shard_like_params(self, tree: Params) -> Params:
        return jax.lax.with_sharding_constraint(tree, self._shardings.params)

    def _split_variables(self, variables: Mapping[str, Any]) -> tuple[Params, Params]:
        params = {name: variables[name] for name in self.abstract_model.trainable}
        return params, {name: value for name, value in variables.items() if name not in params}

    @functools.cached_property
    def abstract_state(self) -> TrainState:
        """The state's shapes and shardings. A moment is sharded like its parameter, and the rest is replicated."""
        params, model_state = self._split_variables(self.abstract_model.abstract(self.mesh))

        def shard(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            owners = (params[key.key] for key in path if getattr(key, "key", None) in params)
            sharding = next((owner.sharding for owner in owners if owner.shape == leaf.shape), self._replicated)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        opt_state = jax.tree.map_with_path(shard, jax.eval_shape(self._optimizer.init, params))
        ema = jax.tree.map_with_path(shard, jax.eval_shape(start_ema, params)) if self.config.ema_decay else {}
        return TrainState(params, model_state, opt_state, ema)

    @functools.cached_property
    def _shardings(self) -> TrainState:
        return jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)


def _join_documents(batch: Batch) -> Batch:
    """Make each row one segment, so that attention crosses the documents' boundaries."""
    segments = jnp.minimum(batch["segments"], 1)
    return {**batch, "segments": segments, "positions": segments * jnp.arange(segments.shape[1])}


def _count_tokens(batch: Batch) -> Array:
    return sum((jnp.count_nonzero(array) for name, array in batch.items() if is_segments(name)), jnp.int32(0))


def _sum_microbatches(sums: LossSums) -> LossSums:
    largest = {name: stacked.max(axis=0) for name, stacked in sums.max_logits.items()}
    return jax.tree.map(lambda stacked: stacked.sum(axis=0), sums)._replace(max_logits=largest)


def _divide(total: Scalar, count: Array) -> Scalar:
    return total / jnp.where(count > 0, count, 1)
