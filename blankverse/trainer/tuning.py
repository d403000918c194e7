"""Building a run's steps with every `auto` setting resolved for its devices.

The choices change the rounding, so the run records them, and keeps them when it resumes on the same devices.
"""

import functools
import logging
from collections.abc import Callable

import jax

from blankverse.checkpoint.metadata import Tuning
from blankverse.configs.schema import Config
from blankverse.data_pipeline.batches import batch_fields
from blankverse.distributed.hosts import Hosts
from blankverse.errors import UserError
from blankverse.kernels.attention.dispatch import Attention
from blankverse.objectives.registry import Objective
from blankverse.parallel.mesh import HostRows
from blankverse.storage.files import json_hash
from blankverse.trainer.attention_tuning import Rows, tune_attention
from blankverse.trainer.inputs import Inputs
from blankverse.trainer.layouts import candidate_layouts, choose_layout
from blankverse.trainer.memory import MemoryEstimator, StepLayout, compile_step, memory_limit
from blankverse.trainer.step import StepFunctions

logger = logging.getLogger(__name__)


def tune_steps(
    objective: Objective, untuned: StepFunctions, inputs: Inputs, step: int, recorded: Tuning | None, hosts: Hosts
) -> tuple[StepFunctions, Tuning]:
    """Return the steps for a run that has made `step` updates, and the choices to record. Every host must call it."""
    mesh, fields, tokens = untuned.mesh, batch_fields(inputs.host), len(inputs.tokenizer)
    _check_remat_works(objective.config, untuned.attention.backends.platform)
    key = hosts.run_on_primary(lambda: _tuning_key(untuned))
    if recorded is not None and recorded.key != key:
        logger.info("The devices, the packages or the step's settings have changed, so the step is tuned again")
        recorded = None
    kernels = tune_attention(
        untuned,
        lambda: _device_rows(untuned, inputs, step + 1),
        recorded.attention if recorded else {},
        hosts,
        validates=bool(inputs.loader.validation_rows),
    )

    @functools.cache
    def build(layout: StepLayout) -> StepFunctions:
        resolved, attention = layout.apply(objective), Attention(untuned.attention.backends, kernels)
        return StepFunctions(resolved.config, resolved.device_half(tokens), fields, mesh, attention)

    layouts = candidate_layouts(objective.config, mesh.shape, untuned.attention.backends.platform, tokens)
    if recorded is not None:
        layout = layouts[0]._replace(remat=recorded.remat, scan=recorded.scan, loss_chunk=recorded.loss_chunk)
    else:
        estimator = functools.partial(MemoryEstimator, objective, fields, tokens, untuned.attention.backends)
        layout = _fastest_that_fits(layouts, build, estimator, mesh.local_devices[0], hosts)
    labels = {str(spec): choice.backend.label for spec, choice in kernels.items()}
    return build(layout), Tuning(key, layout.remat, layout.scan, layout.loss_chunk, labels)


def _check_remat_works(config: Config, platform: str) -> None:
    model, is_given = config.model, {"model.remat", "model.scan"}.intersection(config.given)
    if (
        platform == "cpu"
        and model.is_transformer
        and model.remat not in ("auto", "none")
        and not model.scan
        and is_given
    ):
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


def _tuning_key(steps: StepFunctions) -> str:
    """Hash what the choices depend on and a resumed run may change."""
    config = steps.config
    settings = config.model.model_dump(include={"attention", "remat", "scan", "loss_chunk"})
    devices = steps.mesh.devices.flat[0].device_kind, dict(steps.mesh.shape), jax.__version__
    return json_hash([devices, settings, config.train.microbatches])[:16]


def _device_rows(steps: StepFunctions, inputs: Inputs, step: int) -> Rows:
    train, mesh = steps.config.train, steps.mesh
    count = train.batch_size // (mesh.shape["data"] * mesh.shape["fsdp"] * train.microbatches)
    return inputs.loader.batch(step, HostRows(mesh, train.batch_size).indices[:count]).arrays
