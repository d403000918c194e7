"""Predicting the memory and time that a config needs on a target, without an accelerator or data."""

import functools
import logging
import math
from dataclasses import dataclass, field
from pathlib import Path

from blankverse.checkpoint.loader import with_model
from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.configs.loader import with_overrides
from blankverse.configs.timeline import naming_errors
from blankverse.data_pipeline.batches import batch_fields
from blankverse.data_pipeline.tokenizers.loader import read_tokenizer
from blankverse.data_pipeline.tokenizers.trainer import train_tokenizer
from blankverse.errors import RunError, UserError
from blankverse.kernels.attention.dispatch import Backends
from blankverse.kernels.experts.dispatch import GroupedBackends
from blankverse.launch.aot import compute_capability, count_collectives, get_topology_devices
from blankverse.launch.target_checks import check_target
from blankverse.launch.targets import GIB, Target
from blankverse.models.parameters import AbstractModel
from blankverse.objectives.registry import Objective
from blankverse.parallel.axes import (
    candidate_meshes,
    check_parameters_divide,
    divisors,
    resolve_mesh_shape,
)
from blankverse.parallel.mesh import build_mesh
from blankverse.parallel.xla_flags import GPU_MEMORY_FRACTION
from blankverse.trainer.compiled_steps import get_steps
from blankverse.trainer.layouts import HEADROOM, REMAT_COSTS, candidate_layouts, choose_layout
from blankverse.trainer.memory import MemoryEstimator, StepLayout, compile_step
from blankverse.trainer.phase_checks import check_parameters_carry_over
from blankverse.trainer.throughput import positions_per_row, rated_tflops

logger = logging.getLogger(__name__)

_MAX_ALTERNATIVES = 3
_LARGE_PARAMETER_BYTES = 2**26
# The fraction of a chip's nominal memory that a step can use. A GPU's driver takes about 1%.
_USABLE_FRACTIONS = {"tpu": 0.96, "gpu": 0.99 * GPU_MEMORY_FRACTION}
# An estimate fits only if its temporaries could be this many times as large. benchmarks/README.md has the errors seen.
_ESTIMATE_MARGINS = {"tpu": 1.6, "gpu": 1.15}


@dataclass(frozen=True)
class Footprint:
    """The memory and communication of one layout of the train step. Sizes are per chip."""

    fits: bool
    argument_bytes: int
    temp_bytes: int
    peak_bytes: int
    is_estimate: bool
    layout: StepLayout
    collectives: dict[str, dict[str, int]]
    attention: list[str]
    program: str | None = field(default=None, repr=False)
    """The compiled step, as HLO text."""


@dataclass(frozen=True)
class StepPlan:
    """What `blankverse plan` predicts for the step of one phase."""

    target: Target
    footprint: Footprint
    alternative: Footprint | None
    """A layout that fits, if the config's does not."""
    parameters: int
    active_parameters: int
    """Those that a token uses, which leaves out its idle experts."""
    grouped_matmul: str | None
    """The experts' backend, if there are any."""
    quantization: str
    vocab_size: int
    replicated: dict[str, int]
    """The bytes per chip of each large parameter that is replicated, or sharded less than it could be."""
    flops_per_step: float
    tokens_per_step: int
    step_seconds: float


def plan_phases(objective: Objective, target: Target, compiles: bool, mfu: float) -> list[StepPlan]:
    """Plan the step of each phase. Phases that have the same step share a plan."""
    timeline, tokens = objective.timeline, _count_vocabulary(objective)
    check_target(timeline, target)
    check_parameters_carry_over(objective, tokens)
    configs = (one.config for one in objective.phases)
    steps = [(config.model, config.objective, config.train, config.mesh, config.data.seq_len) for config in configs]
    plans: list[StepPlan] = []
    for index, (phase, own) in enumerate(zip(timeline.phases, objective.phases, strict=True)):
        with naming_errors(phase.name):
            first = steps.index(steps[index])
            plans.append(plans[first] if first < index else Planner(own, target, compiles, tokens).plan(mfu))
    return plans


class Planner:
    """Measures layouts of one phase's train step on a target, by compiling them or else by estimating."""

    def __init__(self, objective: Objective, target: Target, compiles: bool, tokens: int | None = None) -> None:
        self._objective, self._target, self._compiles = objective, target, compiles
        config = objective.config
        self._num_tokens = tokens or _count_vocabulary(objective)
        # Batch shapes do not depend on the vocabulary, so a small tokenizer stands in for the real one.
        stand_in = train_tokenizer(["a plan"], 1000 + len(objective.special_tokens), objective.special_tokens)
        self._fields = batch_fields(objective.host_half(stand_in))
        self._backends = Backends(config.model.attention, "tpu")
        if not target.is_tpu:
            self._backends = Backends(config.model.attention, "gpu", compute_capability(target))
        self._estimator = MemoryEstimator(objective, self._fields, self._num_tokens, self._backends)
        self._usable = target.chip.memory_gib * GIB * _USABLE_FRACTIONS[self._backends.platform]
        self._margin = _ESTIMATE_MARGINS[self._backends.platform]
        self._measure = functools.cache(self._compute_footprint)

    def plan(self, mfu: float) -> StepPlan:
        config, target, estimator = self._objective.config, self._target, self._estimator
        hint = f"{target} has {target.devices}. Change the mesh."
        mesh = resolve_mesh_shape(config, target.devices, target.slices, hint)
        check_parameters_divide(estimator.param_specs, mesh)

        def required_bytes(layout: StepLayout) -> float:
            footprint = self._measure(layout)
            if not self._compiles:
                return footprint.argument_bytes + self._margin * footprint.temp_bytes
            return math.inf if footprint.program is None else footprint.peak_bytes

        # The same search as at the start of a run.
        layouts = candidate_layouts(config, mesh, self._backends.platform, self._num_tokens)
        layout = choose_layout(layouts, self._usable, required_bytes, estimator)
        footprint = self._measure(layout)
        sizes = {name: 4 * math.prod(spec.shape) for name, spec in estimator.param_specs.items()}
        shards = {name: estimator.shards(spec, layout) for name, spec in estimator.param_specs.items()}
        max_shards = max(mesh.weight_shards, min(2, target.devices))
        replicated = {
            name: size // shards[name]
            for name, size in sizes.items()
            if shards[name] < max_shards and size // shards[name] >= _LARGE_PARAMETER_BYTES
        }
        rows, model = config.train.batch_size, self._objective.device_half(self._num_tokens)
        flops = rows * model.training_flops(self._fields)
        platform, capability = self._backends.platform, self._backends.compute_capability
        grouped = GroupedBackends(config.model.grouped_matmul, platform, capability, config.train.quantization)
        return StepPlan(
            target=target,
            footprint=footprint,
            alternative=None if footprint.fits else self._find_alternative(footprint),
            parameters=AbstractModel(model).size,
            active_parameters=AbstractModel(model).active_size,
            grouped_matmul=grouped.default().name if config.model.experts else None,
            quantization=config.train.quantization,
            vocab_size=config.model.vocab_size(self._num_tokens),
            replicated=replicated,
            flops_per_step=flops,
            tokens_per_step=rows * positions_per_row(self._fields),
            step_seconds=flops / (mfu * rated_tflops(target.chip.kind) * 1e12 * target.devices),
        )

    def _compute_footprint(self, layout: StepLayout) -> Footprint:
        estimator = self._estimator
        arguments, estimate = estimator.argument_bytes(layout), estimator.temp_bytes(layout)
        specs = estimator.attention_specs(layout.mesh)
        attention = [f"{spec}: {self._backends.default(spec).backend.name}" for spec in specs]
        if not self._compiles:
            fits = arguments + self._margin * estimate <= self._usable
            return Footprint(fits, arguments, estimate, arguments + estimate, True, layout, {}, attention)
        logger.info("Compiling for %s with %s", self._target, " ".join(layout.overrides()))
        objective = layout.apply(self._objective)
        mesh = build_mesh(objective.config, get_topology_devices(self._target))
        steps = get_steps(objective.config, objective.device_half(self._num_tokens), self._fields, mesh)
        memory = compile_step(steps)
        program = None if memory.is_refused else steps.update.as_text()
        arguments = memory.argument_bytes or arguments
        total = max(memory.total_bytes or arguments + estimate, arguments)
        return Footprint(
            fits=memory.required_bytes <= self._usable,
            argument_bytes=arguments,
            temp_bytes=total - arguments,
            peak_bytes=memory.peak_bytes or total,
            is_estimate=memory.total_bytes is None,
            layout=layout,
            collectives=count_collectives(program or ""),
            attention=attention,
            program=program,
        )

    def _find_alternative(self, failed: Footprint) -> Footprint | None:
        """Find a layout that fits, at the same batch size. Each failure corrects the estimate for the next choice."""
        estimator, tried, correction = self._estimator, [failed], 1.0 if self._compiles else self._margin
        candidates = self._list_layouts()

        def predict_bytes(layout: StepLayout) -> float:
            return estimator.argument_bytes(layout) + correction * estimator.temp_bytes(layout)

        while len(tried) <= _MAX_ALTERNATIVES:
            correction = max(correction, tried[-1].temp_bytes / estimator.temp_bytes(tried[-1].layout))
            candidates = [each for each in candidates if each != tried[-1].layout]
            room = self._usable
            if self._compiles:
                room = min((1 - HEADROOM) * room, 0.9 * predict_bytes(tried[-1].layout))
            layout = next((each for each in candidates if predict_bytes(each) <= room), None)
            if layout is None and self._compiles:
                # The estimate may be too high, so try the smallest layout whose state fits.
                possible = (each for each in candidates if estimator.argument_bytes(each) < self._usable)
                layout, candidates = min(possible, key=predict_bytes, default=None), []
            if layout is None:
                return None
            tried.append(self._measure(layout))
            if tried[-1].fits:
                return tried[-1]
        return None

    def _list_layouts(self) -> list[StepLayout]:
        """List every mesh, number of micro-batches and remat policy on the target, the likely fastest first."""
        config = with_overrides(self._objective.config, ["model.remat=auto"])
        target, specs = self._target, self._estimator.param_specs
        layouts = [
            layout._replace(microbatches=microbatches)
            for mesh in candidate_meshes(config, specs, target.devices, target.slices)
            for layout in candidate_layouts(config, mesh, self._backends.platform, self._num_tokens)
            for microbatches in divisors(config.train.batch_size // mesh.shards("batch"))
        ]
        return sorted(layouts, key=_estimate_slowdown)


def _estimate_slowdown(layout: StepLayout) -> float:
    """Guess a layout's relative step time, only to rank it."""
    return REMAT_COSTS[layout.remat] * (1 + layout.mesh.communication_overhead(layout.microbatches))


def _count_vocabulary(objective: Objective) -> int:
    """Return the length of the tokenizer that the config names, or else the size that a new one may reach."""
    config = objective.config
    if (named := config.data.tokenizer) is not None:
        try:
            return len(read_tokenizer(named).with_special(objective.special_tokens))
        except (UserError, RunError):
            if Path(named).expanduser().exists():
                raise
            logger.info(f"{named} cannot be reached, so the plan assumes {config.data.vocab_size:,} tokens")
    if config.model.init_from is None:
        return config.data.vocab_size

    def count_tokens(source: PretrainedModel) -> int:
        assert source.tokenizer is not None
        return len(source.tokenizer.with_special(objective.special_tokens))

    return config.model.min_vocab_size or with_model(config.model.init_from, None, count_tokens)
