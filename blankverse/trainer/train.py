"""Starting or resuming a run. Whatever can be refused is refused before the run folder is touched."""

import contextlib
import logging
import signal
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import jax

import blankverse
from blankverse.baselines.elmo.char_cnn import spelling_table
from blankverse.checkpoint.loader import with_model
from blankverse.checkpoint.manager import restore_latest
from blankverse.checkpoint.metadata import RunMetadata, Tuning
from blankverse.checkpoint.placement import describe_import, place_weights
from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.configs.schema import Config
from blankverse.configs.validation import flatten
from blankverse.data_pipeline.batches import batch_fields
from blankverse.distributed.cluster import allotted_gpus
from blankverse.distributed.hosts import Hosts, initialize_distributed
from blankverse.distributed.signals import stop_requests
from blankverse.errors import UserError
from blankverse.huggingface.families import family_for
from blankverse.huggingface.sentencepiece import check_convertible
from blankverse.models.parameters import Params
from blankverse.models.weights import Weights
from blankverse.objectives.registry import Objective
from blankverse.parallel.mesh import build_mesh
from blankverse.parallel.sharding import check_parameters_divide
from blankverse.parallel.xla_flags import configure_runtime
from blankverse.trainer.branch import find_parent
from blankverse.trainer.compilation_cache import use_compilation_cache
from blankverse.trainer.inputs import Inputs, describe_data, open_inputs, resumed_record
from blankverse.trainer.loggers import check_loggers
from blankverse.trainer.loop import Loop, check_best_is_measured
from blankverse.trainer.schedule import describe_extension
from blankverse.trainer.step import StepFunctions, TrainState
from blankverse.trainer.throughput import ThroughputMeter, peak_flops, positions_per_row
from blankverse.trainer.tuning import tune_steps

logger = logging.getLogger(__name__)

_SHARE_THE_FOLDER = "Put run.dir on a shared disk or at gs://."


@dataclass(frozen=True)
class TrainResult:
    run_dir: Path
    step: int
    """The updates made, all of them saved."""
    metrics: dict[str, float]
    """The last line of `metrics.jsonl`."""
    stopped_by: signal.Signals | None
    """None if the run reached `train.steps`."""


@dataclass(frozen=True)
class _Beginning:
    """What a run that has no checkpoint of its own starts from."""

    state: Callable[[], TrainState]
    base_model: str | None = None
    counters: dict[str, int] = field(default_factory=dict)


def train(objective: Objective) -> TrainResult:
    configure_runtime()
    check_loggers(objective.config.log)
    with initialize_distributed(objective.config.cluster) as hosts:
        return _train(objective, hosts)


def _train(objective: Objective, hosts: Hosts) -> TrainResult:
    config = objective.config
    folder = RunFolder(config.run.dir)
    hosts.set_phase("checking the hosts")
    _check_hosts(config, hosts)
    mesh = build_mesh(config)
    hosts.run_on_primary(folder.check_usable)
    seen_steps = folder.saved_steps()
    hosts.require_same("the run folder", {"its checkpoints": seen_steps}, _SHARE_THE_FOLDER)
    resumed = resumed_record(objective, seen_steps)
    parent = find_parent(objective, hosts.run_on_primary) if resumed is None else None
    earlier = resumed or (parent.record if parent else None)
    objective = objective.continuing(earlier.config if earlier else None)
    config = objective.config
    hosts.set_phase("preparing the data")
    inputs = open_inputs(objective, resumed, parent, hosts)
    steps = StepFunctions(config, objective.device_half(len(inputs.tokenizer)), batch_fields(inputs.host), mesh)
    check_parameters_divide(steps.abstract_model.param_specs, mesh.shape)
    hosts.set_phase("reading the weights to start from")
    beginning = _Beginning(lambda: steps.initialize(config.run.seed, _spellings(steps, inputs)))
    if parent is not None:
        state = parent.restore(steps.abstract_state, hosts)
        beginning = _Beginning(lambda: state, parent.record.base_model, parent.record.counters)
    elif config.model.init_from is not None and resumed is None:
        beginning = with_model(config.model.init_from, None, lambda source: _import(source, steps, inputs))

    with stop_requests() as stop, contextlib.ExitStack() as held:
        hosts.set_phase("compiling")
        # Only host 0 writes the cache, and GPUs tune their kernels together: all must find a step, or none.
        if hosts.count == 1 or config.run.cache_dir is not None or jax.default_backend() != "gpu":
            use_compilation_cache(config.run.cache_dir)
        tuning = resumed.tuning if resumed else None
        step = seen_steps[-1] if seen_steps else inputs.loader.mixture.origin.step
        if step < config.train.steps or tuning is not None:
            steps, tuning = tune_steps(objective, steps, inputs, step, tuning, hosts)
            _describe_tuning(steps, validates=bool(inputs.loader.validation_rows))
        _describe(steps, inputs)
        hosts.set_phase("taking the run folder")
        mark = hosts.run_on_primary(lambda: held.enter_context(folder.exclusive()))
        hosts.require_same("the run folder", {"whether the lock shows": folder.shows(mark)}, _SHARE_THE_FOLDER)
        hosts.run_on_primary(lambda: folder.take_over(seen_steps))
        loop = _begin(config, tuning, steps, inputs, folder, seen_steps, beginning, hosts)
        metrics, stopped_by = loop.run(stop)
    return TrainResult(folder.path, loop.step, metrics, stopped_by if loop.step < config.train.steps else None)


def _check_hosts(config: Config, hosts: Hosts) -> None:
    settings = flatten(config.model_dump(mode="json", exclude={"cluster": {"host"}, "run": {"cache_dir"}}))
    versions = {"blankverse's version": blankverse.__version__, "JAX's version": jax.__version__}
    hosts.require_same("the config", settings | versions, "Start every host with the same command and packages.")
    expected = config.cluster.devices or allotted_gpus()
    if expected not in (None, jax.device_count()):
        source = "cluster.devices" if config.cluster.devices else "Slurm's allocation"
        raise UserError(
            f"the job has {jax.device_count()} {jax.default_backend()} device(s) on {hosts.count} host(s), and "
            f"{source} says {expected}. Check the drivers, that JAX's accelerator extra is installed, and each "
            "task's visible devices; or set cluster.devices."
        )


def _import(source: PretrainedModel, steps: StepFunctions, inputs: Inputs) -> _Beginning:
    weights, vocab_size = source.weights_for(steps.model), steps.config.model.vocab_size(len(inputs.tokenizer))
    if vocab_size < source.vocab_size:
        raise UserError(f"{source.name} has model.min_vocab_size={source.vocab_size}. Leave that setting out.")
    if weights.shapes.keys() >= steps.abstract_model.param_specs.keys() and (
        given := {"model.init", "model.init_std"}.intersection(steps.config.given)
    ):
        raise UserError(f"{min(given)} has no effect, since {source.name} has every weight. Leave it out.")
    params = place_weights(weights, steps, vocab_size)
    describe_import(source, weights, steps, vocab_size)
    return _Beginning(
        lambda: steps.initialize(steps.config.run.seed, params | _spellings(steps, inputs)), source.base_model
    )


def _spellings(steps: StepFunctions, inputs: Inputs) -> Params:
    tables = {
        name: spelling_table(inputs.tokenizer, one.shape)
        for name, one in steps.abstract_model.param_specs.items()
        if one.role == "spelling"
    }
    weights = Weights({name: table.shape for name, table in tables.items()}, lambda name, _: tables[name])
    return place_weights(weights, steps, len(inputs.tokenizer))


def _begin(
    config: Config,
    tuning: Tuning | None,
    steps: StepFunctions,
    inputs: Inputs,
    folder: RunFolder,
    saved_steps: list[int],
    beginning: _Beginning,
    hosts: Hosts,
) -> Loop:
    # Without this process's place in its job, so that the stored config can start the next job too.
    cluster = config.cluster.model_copy(update=dict.fromkeys(("coordinator", "hosts", "host")))
    config, origin = config.model_copy(update={"cluster": cluster}), inputs.loader.mixture.origin
    record = RunMetadata(config, inputs.tokenizer, inputs.loader.source_keys, origin, tuning=tuning)
    if saved_steps:
        hosts.set_phase("reading a checkpoint")
        step, state, saved = restore_latest(folder, saved_steps, steps.abstract_state, hosts)
        logger.info("Resuming %s from step %d", folder.path, step)
        if config.train.steps > saved.config.train.steps > 0:
            logger.info(describe_extension(saved.schedule, record.schedule, step))
        best = saved.best
        if best is not None and (
            best.step not in saved_steps or best.held_out != inputs.loader.identity(config.eval.max_rows)
        ):
            logger.info("The best step so far is gone, or was judged on other data, so the search begins again")
            best = None
        record, saved_step = replace(saved, config=config, origin=origin, best=best, tuning=tuning), step
    else:
        hosts.set_phase("initialising the weights")
        logger.info("Starting %s", folder.path)
        if config.run.branch_from is not None:
            logger.info(
                f"It branches from step {origin.step:,} of {config.run.branch_from}. The learning rate goes from "
                f"{origin.learning_rate:.3g} to {record.schedule(origin.step + 1):.3g} at the next step"
            )
        elif config.model.init_from is not None and config.train.steps:
            logger.info(f"The peak learning rate is {config.optimizer.learning_rate:g}")
        step, state, saved_step = origin.step, beginning.state(), None
        if "checkpoint.best" in config.given and config.checkpoint.best not in (None, "validation_loss"):
            check_best_is_measured(steps, inputs.loader, state.params)
        record = replace(record, counters=beginning.counters, base_model=beginning.base_model)
    hosts.run_on_primary(lambda: folder.write_record(record))
    hosts.set_phase("compiling")
    if step < config.train.steps:
        _ = steps.compiled_update  # Compiled here, so that the first step's time is a step's.
        if inputs.loader.validation_rows:
            _ = steps.evaluate  # And a validation is not taken for a stall.
    flops_a_token = steps.model.training_flops(inputs.host.fields) / max(1, positions_per_row(inputs.host.fields))
    jax.block_until_ready(state)  # Or a timed peak would share the device with the initialisation.
    meter = ThroughputMeter(flops_a_token, peak_flops(steps.mesh, steps.dtype, config.log.peak_tflops))
    return Loop(steps, inputs.loader, hosts, folder, meter, record, state, step, saved_step)


def _describe_tuning(steps: StepFunctions, *, validates: bool) -> None:
    _ = steps.lowered_update  # Tracing finds every use of attention, and compiles nothing.
    if validates:
        _ = steps.lowered_evaluate
    for spec, (backend, reason) in steps.attention.choices.items():
        logger.info("Attention (%s): %s, %s", spec, backend.label, reason)
    model = steps.config.model
    logger.info(
        f"Step: remat {model.remat}, layers {'scanned' if model.scan else 'unrolled'}, loss chunk {model.loss_chunk}"
    )


def _describe(steps: StepFunctions, inputs: Inputs) -> None:
    config, mesh = steps.config, steps.mesh
    size = steps.abstract_model.size
    logger.info(
        f"Model: {config.model.preset}, {size:,} parameters, {steps.dtype.name}; objective: {config.objective.name}"
    )
    describe_data(config, inputs)
    shape = " x ".join(f"{axis} {size}" for axis, size in mesh.shape.items())
    logger.info(f"Mesh: {shape}, on {mesh.size} {mesh.devices.flat[0].device_kind} device(s)")
    if not config.model.is_transformer:
        return
    try:
        if steps.model.export_obstacle is not None:
            raise UserError(steps.model.export_obstacle)
        check_convertible(inputs.tokenizer)
        family_for(config.sized_model(), steps.model.task, inputs.tokenizer)
    except UserError as error:
        logger.warning("This run will train but not export: %s", error)
