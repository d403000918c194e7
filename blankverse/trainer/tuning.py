"""Building a run's step functions with every `auto` setting resolved for its devices.

The choices change the rounding, so the run records them, and keeps them when it resumes on the same devices.
"""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from blankverse.checkpoint.metadata import Tuning
from blankverse.configs.defaults import with_values
from blankverse.configs.schema import Config
from blankverse.configs.timeline import naming_errors
from blankverse.data_pipeline.batches import batch_fields
from blankverse.distributed.hosts import Hosts
from blankverse.errors import UserError
from blankverse.kernels.attention.dispatch import Attention
from blankverse.objectives.registry import Objective
from blankverse.parallel.axes import check_parameters_divide
from blankverse.parallel.mesh import HostRows, mesh_shape
from blankverse.storage.files import json_hash
from blankverse.trainer.attention_tuning import Rows, tune_attention
from blankverse.trainer.compilation_cache import use_compilation_cache
from blankverse.trainer.compiled_steps import StepFunctions, get_steps
from blankverse.trainer.expert_tuning import tune_grouped_matmul
from blankverse.trainer.inputs import Inputs, PhaseInputs
from blankverse.trainer.layouts import candidate_layouts, choose_layout
from blankverse.trainer.memory import MemoryEstimator, StepLayout, compile_step, memory_limit
from blankverse.trainer.step import StepConfig

logger = logging.getLogger(__name__)


class TunedSteps(NamedTuple):
    by_phase: dict[int, StepFunctions]
    """The step functions of the phases that remain, by number."""
    tunings: list[Tuning]
    """The choices to record."""


def build_steps(objective: Objective, inputs: PhaseInputs, mesh: Mesh) -> StepFunctions:
    """Return a phase's step functions before tuning, and refuse a mesh that does not divide its parameters."""
    model = objective.device_half(len(inputs.host.tokenizer))
    steps = get_steps(objective.config, model, batch_fields(inputs.host), mesh)
    check_parameters_divide(steps.abstract_model.param_specs, mesh_shape(mesh))
    return steps


def tune_steps(
    inputs: Inputs, meshes: Mapping[int, Mesh], step: int, recorded: Sequence[Tuning], hosts: Hosts
) -> TunedSteps:
    """Choose the kernels and the layout of every phase after `step`, and refuse one that does not fit in memory.

    Every host must call this, with those phases' `meshes` by number. Phases that differ only in their data or their
    schedule share their step functions.
    """
    hosts.set_activity("compiling")
    config, last = inputs.phases[0].phase.config, inputs.phases[-1]
    # Only host 0 writes the cache, and GPUs tune their kernels together: either all hosts find a step there, or none.
    if hosts.count == 1 or config.run.cache_dir is not None or meshes[last.number].devices.flat[0].platform != "gpu":
        use_compilation_cache(config.run.cache_dir)
    if step >= config.train.steps:
        return TunedSteps({last.number: build_steps(last.objective, last, meshes[last.number])}, list(recorded))

    known, tunings = {tuning.key: tuning for tuning in recorded}, dict[str, Tuning]()
    by_phase: dict[int, StepFunctions] = {}
    built: list[tuple[object, StepFunctions]] = []
    for own in (own for own in inputs.phases if own.phase.last_step > step):
        objective, mesh, first_step = own.objective, meshes[own.number], max(step + 1, own.phase.first_step)
        if own.phase.batches.ramp_end < first_step:
            no_ramp = dict.fromkeys(("train.ramp_from", "train.ramp_steps", "train.ramp_tokens"))
            objective = Objective.of(with_values(objective.config, no_ramp))
        key = hosts.run_on_primary(functools.partial(_tuning_key, objective.config, mesh))
        if known and not by_phase and key not in known and own.phase.first_step <= step:
            logger.info("The devices, the packages or the step's settings have changed, so the step is tuned again")
        identity = (key, StepConfig.from_config(objective.config))
        if (steps := next((steps for other, steps in built if other == identity), None)) is None:
            if len(inputs.phases) > 1:
                logger.info("Preparing the step of phase %d", own.number)
            with naming_errors(own.phase.name):
                steps, tunings[key] = _tune(
                    objective, own, mesh, first_step, key, tunings.get(key) or known.get(key), hosts
                )
            built.append((identity, steps))
        by_phase[own.number] = steps
    return TunedSteps(by_phase, list(tunings.values()))


def _tune(
    objective: Objective,
    inputs: PhaseInputs,
    mesh: Mesh,
    first_step: int,
    key: str,
    recorded: Tuning | None,
    hosts: Hosts,
) -> tuple[StepFunctions, Tuning]:
    config, untuned = objective.config, build_steps(objective, inputs, mesh)
    backends = untuned.attention.backends
    _check_remat_works(config, backends.platform)
    validates = bool(inputs.loader.validation_rows)
    kernels = tune_attention(
        untuned,
        lambda: _read_device_rows(untuned, inputs, first_step),
        recorded.attention if recorded else {},
        hosts,
        validates=validates,
        cache_dir=config.run.cache_dir,
    )
    grouped = tune_grouped_matmul(config, untuned.model, mesh, hosts, recorded.grouped_matmul if recorded else None)
    fields, tokens = batch_fields(inputs.host), len(inputs.host.tokenizer)

    @functools.cache
    def build(layout: StepLayout) -> StepFunctions:
        resolved, attention = layout.apply(objective), Attention(backends, kernels)
        return get_steps(resolved.config, resolved.device_half(tokens), fields, mesh, attention, grouped)

    layouts = candidate_layouts(config, mesh_shape(mesh), backends.platform, tokens)
    if recorded is not None:
        layout = layouts[0]._replace(remat=recorded.remat, scan=recorded.scan, loss_chunk=recorded.loss_chunk)
    else:
        estimator = functools.partial(MemoryEstimator, objective, fields, tokens, backends)
        layout = _fastest_that_fits(layouts, build, estimator, mesh.local_devices[0], hosts)
    _describe_choices(build(layout), layout, validates=validates)
    labels = {str(spec): choice.backend.label for spec, choice in kernels.items()}
    return build(layout), Tuning(
        key, layout.remat, layout.scan, layout.loss_chunk, labels, grouped.label if grouped else None
    )


def _describe_choices(steps: StepFunctions, layout: StepLayout, *, validates: bool) -> None:
    _ = steps.lowered_update  # Tracing finds every use of attention, and compiles nothing.
    if validates:
        _ = steps.lowered_evaluate
    for spec, (backend, reason) in steps.attention.choices.items():
        logger.info("Attention (%s): %s, %s", spec, backend.label, reason)
    layers = "scanned" if layout.scan else "unrolled"
    logger.info(f"Step: remat {layout.remat}, layers {layers}, loss chunk {layout.loss_chunk}")


def _check_remat_works(config: Config, platform: str) -> None:
    model, is_given = config.model, {"model.remat", "model.scan"}.intersection(config.given)
    is_undone = platform == "cpu" and model.is_transformer and not model.scan
    if is_given and is_undone and model.remat not in ("auto", "none"):
        raise UserError(
            f"model.remat={model.remat} has no effect on a CPU with model.scan=false, since the compiler undoes "
            "recomputation outside a loop. Set model.scan=true."
        )


def _fastest_that_fits(
    layouts: list[StepLayout],
    build: Callable[[StepLayout], StepFunctions],
    estimator: Callable[[], MemoryEstimator],
    device: jax.Device,
    hosts: Hosts,
) -> StepLayout:
    limit, is_cpu = hosts.gather_and_broadcast(memory_limit(device), min), device.platform == "cpu"

    def peak_bytes(layout: StepLayout) -> float:
        if layout != layouts[0]:
            logger.info("To fit in memory, trying model.remat=%s model.scan=%s", layout.remat, str(layout.scan).lower())
        return hosts.gather_and_broadcast(compile_step(build(layout)).required_bytes, max)

    # On a CPU the first layout nearly always fits, and the estimate would take as long as compiling it.
    layout = choose_layout(layouts, limit, peak_bytes, None if is_cpu else estimator())
    memory = compile_step(build(layout))
    if not is_cpu and memory.required_bytes > limit:
        needed = memory.peak_bytes or memory.total_bytes
        amount = "more memory" if needed is None else f"{needed / 2**30:.1f} GiB on each device, which is more"
        raise UserError(
            f"with model.remat={layout.remat}, the step needs {amount} than the {limit / 2**30:.1f} GiB that a device "
            "has. Raise train.microbatches, mesh.fsdp, mesh.context or mesh.tensor, none of which changes the "
            "result. `blankverse plan CONFIG --target HARDWARE` finds values that fit."
        )
    return layout


def _tuning_key(config: Config, mesh: Mesh) -> str:
    """Hash what the choices depend on, and a phase or a resumed run may change."""
    train = config.train.model_dump(include={"batch_size", "microbatches", "isolate_documents", "quantization"})
    network = config.model_dump(mode="json", include={"model", "objective"})
    devices = mesh.devices.flat[0].device_kind, dict(mesh.shape), jax.__version__
    return json_hash([devices, network, train, config.data.seq_len])[:16]


def _read_device_rows(steps: StepFunctions, inputs: PhaseInputs, step: int) -> Rows:
    """Read as many rows as one device has of one micro-batch. A ramp's rows are repeated to make that number."""
    config, mesh = steps.config, steps.mesh
    count = config.batch_size // (mesh_shape(mesh).shards("batch") * config.microbatches)
    return inputs.loader.batch(step, np.resize(HostRows(mesh, inputs.phase.batches.at(step)).indices, count)).arrays
