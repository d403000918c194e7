"""What a config would take on a target, found with no accelerator and no data."""

import functools
import logging
import math
from dataclasses import dataclass, field
from pathlib import Path

from blankverse.checkpoint.loader import with_model
from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.configs.loader import with_overrides
from blankverse.data_pipeline.batches import batch_fields
from blankverse.data_pipeline.tokenizers.loader import read_tokenizer
from blankverse.data_pipeline.tokenizers.trainer import train_tokenizer
from blankverse.errors import RunError, UserError
from blankverse.kernels.attention.dispatch import Backends
from blankverse.launch.aot import compute_capability, count_collectives, get_topology_devices
from blankverse.launch.targets import GIB, Target
from blankverse.models.parameters import AbstractModel
from blankverse.objectives.registry import Objective
from blankverse.parallel.axes import candidate_meshes, check_parameters_divide, divisors, resolve_mesh_shape
from blankverse.parallel.mesh import build_mesh
from blankverse.parallel.xla_flags import GPU_MEMORY_FRACTION
from blankverse.trainer.layouts import HEADROOM, REMAT_COSTS, candidate_layouts, choose_layout
from blankverse.trainer.memory import MemoryEstimator, StepLayout, compile_step
from blankverse.trainer.step import get_steps
from blankverse.trainer.throughput import positions_per_row, rated_tflops

logger = logging.getLogger(__name__)

_MOST_ALTERNATIVES = 3
_LARGE_PARAMETER_BYTES = 2**26
# The share of a chip's nominal memory that a step can have. A GPU's driver takes about 1%.
_USABLE = {"tpu": 0.96, "gpu": 0.99 * GPU_MEMORY_FRACTION}
# An estimate fits only if its temporaries could be this many times as large. benchmarks/README.md has the errors seen.
_ESTIMATE_MARGINS = {"tpu": 1.6, "gpu": 1.15}


@dataclass(frozen=True)
class Footprint:
    """On each chip."""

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
class RunPlan:
    target: Target
    footprint: Footprint
    alternative: Footprint | None
    """One that fits, if the config's own does not."""
    parameters: int
    vocab_size: int
    replicated: dict[str, int]
    """Large parameters that the mesh leaves whole, or splits less than it could, and their bytes on each chip."""
    flops_per_step: float
    tokens_per_step: int
    step_seconds: float


class Planner:
    def __init__(self, objective: Objective, target: Target, compiles: bool) -> None:
        self._objective, self._target, self._compiles = objective, target, compiles
        config, self._tokens = objective.config, _tokens(objective)
        self._vocab_size = config.model.vocab_size(self._tokens)
        # The shapes of a batch depend on no tokenizer's vocabulary, so a small one stands in.
        stand_in = train_tokenizer(["a plan"], 1000 + len(objective.special_tokens), objective.special_tokens)
        self._fields = batch_fields(objective.host_half(stand_in))
        self._backends = Backends(config.model.attention, "tpu")
        if not target.is_tpu:
            self._backends = Backends(config.model.attention, "gpu", compute_capability(target))
        self._estimator = MemoryEstimator(objective, self._fields, self._tokens, self._backends)
        self._usable = target.chip.memory_gib * GIB * _USABLE[self._backends.platform]
        self._margin = _ESTIMATE_MARGINS[self._backends.platform]
        self._measure = functools.cache(self._footprint)

    def plan(self, mfu: float) -> RunPlan:
        config, target, estimator = self._objective.config, self._target, self._estimator
        seen = f"{target} has {target.devices}. Change the mesh."
        mesh = resolve_mesh_shape(config, target.devices, target.slices, seen)
        check_parameters_divide(estimator.param_specs, mesh)

        def required_bytes(layout: StepLayout) -> float:
            footprint = self._measure(layout)
            if not self._compiles:
                return footprint.argument_bytes + self._margin * footprint.temp_bytes
            return math.inf if footprint.program is None else footprint.peak_bytes

        # The same search as at the start of a run.
        layouts = candidate_layouts(config, mesh, self._backends.platform, self._tokens)
        layout = choose_layout(layouts, self._usable, required_bytes, estimator)
        footprint = self._measure(layout)
        sizes = {name: 4 * math.prod(one.shape) for name, one in estimator.param_specs.items()}
        shards = {name: estimator.shards(one, layout) for name, one in estimator.param_specs.items()}
        most_shards = max(mesh.weight_shards, min(2, target.devices))
        rows = config.train.batch_size
        model = self._objective.device_half(self._tokens)
        flops = rows * model.training_flops(self._fields)
        return RunPlan(
            target,
            footprint,
            None if footprint.fits else self._alternative(footprint),
            AbstractModel(model).size,
            self._vocab_size,
            {
                name: size // shards[name]
                for name, size in sizes.items()
                if shards[name] < most_shards and size // shards[name] >= _LARGE_PARAMETER_BYTES
            },
            flops,
            rows * positions_per_row(self._fields),
            flops / (mfu * rated_tflops(target.chip.kind) * 1e12 * target.devices),
        )

    def _footprint(self, layout: StepLayout) -> Footprint:
        arguments, estimate = self._estimator.argument_bytes(layout), self._estimator.temp_bytes(layout)
        attention = [
            f"{spec}: {self._backends.default(spec).backend.name}" for spec in self._estimator.attention_specs()
        ]
        if not self._compiles:
            fits = arguments + self._margin * estimate <= self._usable
            return Footprint(fits, arguments, estimate, arguments + estimate, True, layout, {}, attention)
        logger.info("Compiling for %s with %s", self._target, " ".join(layout.overrides()))
        objective = layout.apply(self._objective)
        mesh = build_mesh(objective.config, get_topology_devices(self._target))
        steps = get_steps(objective.config, objective.device_half(self._tokens), self._fields, mesh)
        memory = compile_step(steps)
        program = None if memory.is_refused else steps.update.as_text()
        arguments = memory.argument_bytes or arguments
        total = max(memory.total_bytes or arguments + estimate, arguments)
        sizes, is_estimate = (arguments, total - arguments, memory.peak_bytes or total), memory.total_bytes is None
        found = count_collectives(program or "")
        return Footprint(memory.required_bytes <= self._usable, *sizes, is_estimate, layout, found, attention, program)

    def _alternative(self, failed: Footprint) -> Footprint | None:
        """Find a layout that fits, at the same batch size. Each failure corrects the estimate for the next choice."""
        estimator, tried, correction = self._estimator, [failed], 1.0 if self._compiles else self._margin
        candidates = self._all_layouts()

        def predicted(layout: StepLayout) -> float:
            return estimator.argument_bytes(layout) + correction * estimator.temp_bytes(layout)

        while len(tried) <= _MOST_ALTERNATIVES:
            correction = max(correction, tried[-1].temp_bytes / estimator.temp_bytes(tried[-1].layout))
            candidates = [one for one in candidates if one != tried[-1].layout]
            room = self._usable
            if self._compiles:
                room = min((1 - HEADROOM) * room, 0.9 * predicted(tried[-1].layout))
            layout = next((one for one in candidates if predicted(one) <= room), None)
            if layout is None and self._compiles:
                # The estimate may be too high, so the smallest is worth a try unless the state alone is too much.
                possible = (one for one in candidates if estimator.argument_bytes(one) < self._usable)
                layout, candidates = min(possible, key=predicted, default=None), []
            if layout is None:
                return None
            tried.append(self._measure(layout))
            if tried[-1].fits:
                return tried[-1]
        return None

    def _all_layouts(self) -> list[StepLayout]:
        """List every mesh, number of micro-batches and remat policy on the target, the likely fastest first."""
        config = with_overrides(self._objective.config, ["model.remat=auto"])
        target, specs = self._target, self._estimator.param_specs
        layouts = [
            layout._replace(microbatches=microbatches)
            for mesh in candidate_meshes(config, specs, target.devices, target.slices)
            for layout in candidate_layouts(config, mesh, self._backends.platform, self._tokens)
            for microbatches in divisors(config.train.batch_size // mesh.shards("batch"))
        ]
        return sorted(layouts, key=_slowdown)


def _slowdown(layout: StepLayout) -> float:
    """Guess a layout's relative step time, only to rank it."""
    return REMAT_COSTS[layout.remat] * (1 + layout.mesh.communication_overhead(layout.microbatches))


def _tokens(objective: Objective) -> int:
    """Return the length of the tokenizer that the config names, or else the size that a new one may reach."""
    config = objective.config
    if (named := config.data.tokenizer) is not None:
        try:
            return len(read_tokenizer(named).with_special(objective.special_tokens))
        except (UserError, RunError):
            if Path(named).expanduser().exists():
                raise
            logger.info(f"{named} is out of reach from here, so the plan is for {config.data.vocab_size:,} tokens")
    if config.model.init_from is None:
        return config.data.vocab_size

    def of_run(source: PretrainedModel) -> int:
        assert source.tokenizer is not None
        return len(source.tokenizer.with_special(objective.special_tokens))

    return config.model.min_vocab_size or with_model(config.model.init_from, None, of_run)
