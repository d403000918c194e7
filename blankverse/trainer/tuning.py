"""Building a run's step functions with every `auto` setting resolved for its devices.

The choices change the rounding, so the run records them, and keeps them when it resumes on the same devices.
"""

import functools
import logging
from collections.abc import Callable

import jax
from jax.sharding import Mesh

from blankverse.checkpoint.metadata import RunMetadata, Tuning
from blankverse.configs.schema import Config
from blankverse.data_pipeline.batches import batch_fields
from blankverse.distributed.hosts import Hosts
from blankverse.errors import UserError
from blankverse.kernels.attention.dispatch import Attention
from blankverse.objectives.registry import Objective
from blankverse.parallel.mesh import HostRows, mesh_shape
from blankverse.storage.files import json_hash
from blankverse.trainer.attention_tuning import Rows, tune_attention
from blankverse.trainer.compilation_cache import use_compilation_cache
from blankverse.trainer.inputs import Inputs
from blankverse.trainer.layouts import candidate_layouts, choose_layout
from blankverse.trainer.memory import MemoryEstimator, StepLayout, compile_step, memory_limit
from blankverse.trainer.step import StepFunctions, get_steps

logger = logging.getLogger(__name__)


def tune_steps(
    objective: Objective,
    untuned: StepFunctions,
    inputs: Inputs,
    saved_steps: list[int],
    resumed: RunMetadata | None,
    hosts: Hosts,
) -> tuple[StepFunctions, Tuning | None]:
    """Choose the kernels and the layout, and return the step functions with the choices to record.

    Every host must call this. A run with no steps left to make, and no recorded choices, is not tuned.
    """
    hosts.set_phase("compiling")
    config, mesh, backends = objective.config, untuned.mesh, untuned.attention.backends
    # Only host 0 writes the cache, and GPUs tune their kernels together: either all hosts find a step there, or none.
    if hosts.count == 1 or config.run.cache_dir is not None or backends.platform != "gpu":
        use_compilation_cache(config.run.cache_dir)
    recorded = resumed.tuning if resumed else None
    step = saved_steps[-1] if saved_steps else inputs.loader.mixture.origin.step
    if step >= config.train.steps and recorded is None:
        return untuned, None

    _check_remat_works(config, backends.platform)
    key = hosts.run_on_primary(lambda: _tuning_key(config, mesh))
    if recorded is not None and recorded.key != key:
        logger.info("The devices, the packages or the step's settings have changed, so the step is tuned again")
        recorded = None
    validates = bool(inputs.loader.validation_rows)
    kernels = tune_attention(
        untuned,
        lambda: _read_device_rows(untuned, inputs, step + 1),
        recorded.attention if recorded else {},
        hosts,
        validates=validates,
        cache_dir=config.run.cache_dir,
    )
    fields, tokens = batch_fields(inputs.host), len(inputs.tokenizer)

    @functools.cache
    def build(layout: StepLayout) -> StepFunctions:
        resolved = layout.apply(objective)
        return get_steps(resolved.config, resolved.device_half(tokens), fields, mesh, Attention(backends, kernels))

    layouts = candidate_layouts(config, mesh_shape(mesh), backends.platform, tokens)
    if recorded is not None:
        layout = layouts[0]._replace(remat=recorded.remat, scan=recorded.scan, loss_chunk=recorded.loss_chunk)
    else:
        estimator = functools.partial(MemoryEstimator, objective, fields, tokens, backends)
        layout = _fastest_that_fits(layouts, build, estimator, mesh.local_devices[0], hosts)
    _describe_choices(build(layout), layout, validates=validates)
    labels = {str(spec): choice.backend.label for spec, choice in kernels.items()}
    return build(layout), Tuning(key, layout.remat, layout.scan, layout.loss_chunk, labels)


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
            "has. Raise train.microbatches, mesh.fsdp or mesh.tensor, none of which changes the result. "
            "`blankverse plan CONFIG --target HARDWARE` finds values that fit."
        )
    return layout


def _tuning_key(config: Config, mesh: Mesh) -> str:
    """Hash what the choices depend on and a resumed run may change."""
    settings = config.model.model_dump(include={"attention", "remat", "scan", "loss_chunk"})
    devices = mesh.devices.flat[0].device_kind, dict(mesh.shape), jax.__version__
    return json_hash([devices, settings, config.train.microbatches])[:16]


def _read_device_rows(steps: StepFunctions, inputs: Inputs, step: int) -> Rows:
    """Read the rows that one device has of one micro-batch."""
    config, mesh = steps.config, steps.mesh
    count = config.batch_size // (mesh_shape(mesh).shards("batch") * config.microbatches)
    return inputs.loader.batch(step, HostRows(mesh, config.batch_size).indices[:count]).arrays
