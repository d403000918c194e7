"""A train step's memory on each device: as the compiler reports it, and as an estimate that needs no compiler.

The estimate traces the objective's loss and adds up the residuals that its backward pass keeps, so it covers any
objective.
"""

import dataclasses
import functools
import math
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from blankverse.configs.loader import with_overrides
from blankverse.data_pipeline.batches import ROW_KEYS, Field
from blankverse.errors import RunError, first_cause
from blankverse.kernels.attention.backend import AttentionSpec
from blankverse.kernels.attention.dispatch import AttentionProbe, Backends
from blankverse.kernels.experts.layer import CAPACITY
from blankverse.kernels.experts.xla import XlaGrouped
from blankverse.models.context import Context, compute_dtype
from blankverse.models.parameters import AbstractModel, ParamSpec
from blankverse.objectives.registry import Objective
from blankverse.parallel.axes import GATHERED_AXES, MeshShape
from blankverse.trainer.compiled_steps import StepFunctions
from blankverse.trainer.optimizers import OptimizerSpec, build_optimizer

_SIZE = r"([\d.]+)([KMGT])"
_OUT_OF_MEMORY = re.compile(rf"Used {_SIZE} of {_SIZE} hbm|requires? {_SIZE}|\({_SIZE}\) exceeds", re.IGNORECASE)


class StepLayout(NamedTuple):
    """The settings that change a step's memory and speed, and its result only by rounding."""

    mesh: MeshShape
    microbatches: int
    remat: str
    scan: bool
    loss_chunk: int

    def overrides(self) -> list[str]:
        model = [
            f"model.remat={self.remat}",
            f"model.scan={str(self.scan).lower()}",
            f"model.loss_chunk={self.loss_chunk}",
        ]
        return [*self.mesh.overrides(), f"train.microbatches={self.microbatches}", *model]

    def apply(self, objective: Objective) -> Objective:
        return Objective.of(with_overrides(objective.config, self.overrides()))


class CompiledMemory(NamedTuple):
    """The bytes that the compiler reports. A size is None if it refused the step without giving that."""

    is_refused: bool
    total_bytes: int | None
    argument_bytes: int | None = None
    peak_bytes: int | None = None
    """It can be under the total on a TPU, whose compiler counts temporaries generously."""

    @property
    def required_bytes(self) -> float:
        """The memory that must be free for the step to run. It is infinite if the compiler refused the step."""
        return math.inf if self.is_refused else self.peak_bytes or 0


def compile_step(steps: StepFunctions) -> CompiledMemory:
    """Compile the train step. A TPU's compiler refuses one that does not fit; a GPU's leaves that to the allocator."""
    try:
        programs = [steps.update, steps.ramp_update] if steps.config.ramp_sizes > 1 else [steps.update]
        analyses: list[Any] = [program.memory_analysis() for program in programs]
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise RunError(f"the step does not compile: {first_cause(error)}") from None
        found = _OUT_OF_MEMORY.search(str(error))
        if found is None:
            return CompiledMemory(True, None)
        number, unit = [group for group in found.groups() if group][:2]
        return CompiledMemory(True, round(float(number) * 1024 ** " KMGT".index(unit.upper())))
    memory = max(analyses, key=lambda analysis: analysis.temp_size_in_bytes)
    arguments = memory.argument_size_in_bytes
    total = arguments + memory.temp_size_in_bytes
    # Elsewhere the temporaries are one allocation of their whole size.
    peak = memory.peak_memory_in_bytes if steps.mesh.devices.flat[0].platform == "tpu" else total
    return CompiledMemory(False, total, arguments, peak)


def memory_limit(device: jax.Device) -> float:
    """Return the bytes that one of this host's devices can allocate."""
    if device.platform == "cpu":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / jax.local_device_count()
    # An allocator that takes memory as it goes reports no limit.
    return (device.memory_stats() or {}).get("bytes_limit") or math.inf


class _UnpaddedGroups(XlaGrouped):
    """Keeps the experts' residuals proportional to the rows, since those of one row are multiplied up."""

    def tile(self, group_size: float) -> int:
        return 1


class MemoryEstimator:
    def __init__(self, objective: Objective, fields: Mapping[str, Field], tokens: int, backends: Backends) -> None:
        self._objective, self._fields, self._tokens, self._backends = objective, fields, tokens, backends
        self._config = config = objective.config
        self._dtype = compute_dtype(config.model.dtype, backends.platform)
        model = AbstractModel(objective.device_half(tokens))
        self.param_specs = model.param_specs
        self._params = {name: jax.ShapeDtypeStruct(one.shape, jnp.float32) for name, one in self.param_specs.items()}
        optimizer = build_optimizer(OptimizerSpec.from_config(config.optimizer), model.trainable)
        moments = jax.eval_shape(optimizer.init, {name: self._params[name] for name in model.trainable})
        self._state_copies = 1 + bool(config.train.ema_decay) + _bytes(moments) / _bytes(self._params)
        self._probe = AttentionProbe()
        self._residual_bytes = functools.cache(self._trace_residuals)

    def shards(self, spec: ParamSpec, layout: StepLayout, *, is_gathered: bool = False) -> int:
        """Count a parameter's shards, as it is stored or after `all_gather_weight`."""
        dimensions = zip(spec.axes, spec.shape, strict=True)
        return math.prod(
            layout.mesh.shards(axis, size) for axis, size in dimensions if not (is_gathered and axis in GATHERED_AXES)
        )

    def argument_bytes(self, layout: StepLayout) -> int:
        """Add up the weights, the optimizer's state, any EMA and the batch."""
        row = sum(math.prod(field.shape) * jnp.dtype(field.dtype).itemsize for field in self._fields.values())
        rows = self._config.train.batch_size // layout.mesh.shards("batch")
        return round(self._state_copies * self._weight_bytes(layout)) + row * rows

    def temp_bytes(self, layout: StepLayout) -> int:
        """Add up the residuals, the gradient, the gathered weights, a chunk of logits and attention's workspace."""
        model = self._config.model
        rows = self._config.train.batch_size // (layout.mesh.shards("batch") * layout.microbatches)
        # Each block's input is whole on every device of a tensor-parallel group. What is inside the block is split.
        inputs, kept, everything = map(self._residual_bytes, ("full", layout.remat, "none"))
        inside = (kept - inputs + 2 * everything / model.total_layers) / layout.mesh.shards("ffn")
        tokens = rows * self._config.data.seq_len / layout.mesh.shards("length")
        activations = rows * (inputs + inside) / layout.mesh.shards("length")
        if (group := layout.mesh.shards("expert")) > 1:
            # Its experts have spare rows, and read and write the tokens of the whole group, in both passes.
            gathered_tokens = 4 * group * tokens * model.width * self._dtype.itemsize
            activations += (CAPACITY - 1) * rows * inside / layout.mesh.shards("length") + gathered_tokens
        gradients = self._weight_bytes(layout) * (1 if layout.microbatches == 1 else 2)

        def gathered(spec: ParamSpec) -> float:
            return math.prod(spec.shape[spec.stacked :]) / self.shards(spec, layout, is_gathered=True)

        # A weight is used whole, in the compute dtype, and its gradient is whole before it is scattered.
        block = sum(gathered(one) for one in self.param_specs.values() if one.stacked)
        table = max(gathered(one) for one in self.param_specs.values() if not one.stacked)
        weights = (self._dtype.itemsize + 4) * max(block, table)
        if layout.remat == "none":  # Every block's gathered weights are then residuals.
            weights += self._dtype.itemsize * sum(
                gathered(one) * one.shape[0] for one in self.param_specs.values() if one.stacked
            )
        positions = min(layout.loss_chunk, tokens)
        logits = (4 + self._dtype.itemsize) * positions * model.vocab_size(self._tokens) / layout.mesh.shards("vocab")
        # Masks with different specs can all be alive at once.
        specs = self.attention_specs(layout.mesh)
        workspace = sum(self._backends.default(spec).backend.workspace_bytes(spec, rows) for spec in specs)
        # Where the queries are sharded, a layer has all the keys and values, and their gradients.
        gathered_keys = (4 * one.keys * one.kv_heads * one.head_size for one in specs if one.query_shards > 1)
        workspace += rows * self._dtype.itemsize * max(gathered_keys, default=0)
        return round(activations + gradients + weights + logits + workspace)

    def attention_specs(self, mesh: MeshShape) -> list[AttentionSpec]:
        """List one device's share of each use of attention."""
        self._residual_bytes("none")
        return [spec.per_device(mesh) for spec in self._probe.masks]

    def _weight_bytes(self, layout: StepLayout) -> float:
        return sum(4 * math.prod(one.shape) / self.shards(one, layout) for one in self.param_specs.values())

    def _trace_residuals(self, remat: str) -> int:
        """Return the bytes that the backward pass keeps for each row."""
        config = with_overrides(self._config, [f"model.remat={remat}", "model.scan=true"])
        abstract_model = AbstractModel(Objective.of(config).device_half(self._tokens))
        context = Context(self._dtype, self._probe, training=True, is_packed=config.train.isolate_documents)
        context = dataclasses.replace(context, grouped_matmul=_UnpaddedGroups(), quantization=config.train.quantization)

        def residuals(params: dict[str, jax.Array], batch: dict[str, jax.Array]) -> object:
            def loss(params: dict[str, jax.Array]) -> jax.Array:
                losses = abstract_model.bind(params).losses(
                    batch, dataclasses.replace(context, row_keys=batch[ROW_KEYS])
                )
                return sum(losses.terms.values(), jnp.zeros(()))

            return jax.vjp(loss, params)[1]

        def residual_bytes(rows: int) -> int:
            batch = {name: jax.ShapeDtypeStruct((rows, *one.shape), one.dtype) for name, one in self._fields.items()}
            return _bytes(jax.eval_shape(residuals, self._params, batch))

        return residual_bytes(2) - residual_bytes(1)  # The difference leaves out the weights.


def _bytes(tree: object) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
