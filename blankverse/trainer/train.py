"""Training, from top to bottom: build the data, build the model, restore or initialize the state, and loop.

Whatever can be refused is refused before the run folder is changed.
"""

import contextlib
import dataclasses
import signal
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from jax.sharding import Mesh

from blankverse.checkpoint.manager import CheckpointManager
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.configs.quantization import check_quantization
from blankverse.configs.timeline import naming_errors
from blankverse.distributed.hosts import Hosts, initialize_distributed
from blankverse.distributed.preemption import StopRequest, StopSync, catch_stop_signals
from blankverse.objectives.device_half import Batch
from blankverse.objectives.registry import Objective
from blankverse.parallel.axes import check_ramp_divides
from blankverse.parallel.mesh import build_mesh, get_compute_capability, mesh_shape
from blankverse.parallel.xla_flags import configure_runtime
from blankverse.trainer import startup
from blankverse.trainer.compiled_steps import StepFunctions
from blankverse.trainer.downstream import Downstream
from blankverse.trainer.event_log import EventLog
from blankverse.trainer.feed import feed_batches
from blankverse.trainer.inputs import Inputs, open_inputs
from blankverse.trainer.loggers import MetricsLog, check_loggers
from blankverse.trainer.phase_checks import check_parameters_carry_over
from blankverse.trainer.profiler import ProfileWindow
from blankverse.trainer.progress import TrainingProgress
from blankverse.trainer.schedule import LearningRateSchedule
from blankverse.trainer.spike_guard import Limits
from blankverse.trainer.state import TrainState, is_finite
from blankverse.trainer.step import StepConfig, StepOutput
from blankverse.trainer.tracker import RunTracker
from blankverse.trainer.tuning import build_steps, tune_steps

_FINAL_METRICS = ("loss", "validation_loss", "tokens", "skipped_steps")


@dataclass(frozen=True)
class TrainResult:
    """The outcome of `blankverse.train`.

    Attributes:
        run_dir: The run folder.
        step: The number of updates made, all of which are saved.
        metrics: The last line of `metrics.jsonl`.
        stopped_by: The signal that stopped the run, or None if it reached `train.steps`.
    """

    run_dir: Path
    step: int
    metrics: dict[str, float]
    stopped_by: signal.Signals | None


def train(objective: Objective) -> TrainResult:
    """Train in `run.dir`, resuming from its latest checkpoint if it has one. Every host of a job calls this."""
    configure_runtime()
    check_loggers(objective.config.log)
    with initialize_distributed(objective.config.cluster) as hosts, contextlib.ExitStack() as stack:
        events = EventLog(objective.config, is_active=hosts.is_primary)
        hosts.on_failure(events.fail)
        stack.enter_context(events.alerting())

        # The devices, and whether the run is new, resumed or a branch.
        startup.check_hosts(objective.config, hosts)
        start = startup.find_start(objective, hosts)
        objective = start.objective
        meshes = _build_meshes(objective, start.step)
        StepConfig.from_config(objective.phases[0].config)  # muP refuses some models.

        # The data of every phase.
        hosts.set_activity("preparing the data")
        inputs = open_inputs(objective, start.resumed, start.parent, hosts)
        first = inputs.at(start.step + 1)

        # The model with its heads and losses, and any weights that it takes from a parent run or a pretrained model.
        check_parameters_carry_over(objective, len(inputs.tokenizer), start.parent.objective if start.parent else None)
        steps = build_steps(first.objective, first, meshes[first.number])
        downstream = Downstream(inputs, hosts, events)
        if start.resumed is None:
            downstream.check(first, steps)
        inherited = startup.read_inherited_state(start, steps, inputs, hosts)

        # Each phase's step, with the kernels and remat that suit the devices. From here, a signal saves and stops.
        stop = stack.enter_context(catch_stop_signals())
        recorded = start.resumed.tuning if start.resumed else ()
        tuned = tune_steps(inputs, meshes, start.step, recorded, hosts)
        startup.describe_run(objective, tuned.by_phase[inputs.phases[-1].number], inputs)

        # The state: from the latest checkpoint, or else inherited or drawn at random.
        stack.enter_context(startup.lock_run_folder(start, hosts))
        stack.enter_context(events.recording())
        initial = startup.restore_or_initialize(start, inherited, tuned.by_phase[first.number], inputs, hosts)
        if initial.step < start.step:  # The latest checkpoint was corrupt, and this one may be of an earlier phase.
            meshes = _build_meshes(objective, initial.step)
            tuned = tune_steps(inputs, meshes, initial.step, [*recorded, *tuned.tunings], hosts)
        metadata = dataclasses.replace(initial.metadata, tuning=tuned.tunings)
        hosts.run_on_primary(lambda: start.folder.write_metadata(metadata))
        startup.warm_up(tuned.by_phase, inputs, initial, hosts)

        # A checkpoint holds its own step's objective, so a branch that starts with another leaves that to its parent.
        names = {objective.at(initial.step + offset).config.objective.name for offset in (0, 1)}
        is_saved = bool(start.resumed) or len(names) > 1
        tracker = RunTracker(metadata, inputs, hosts, events, initial.step, is_saved=is_saved)
        if has_work := not start.resumed or initial.step < objective.config.train.steps:
            events.start(initial.step, hosts.count)
        result = _loop(tuned.by_phase, initial.state, inputs, tracker, downstream, start.folder, stop, hosts)
        if result.stopped_by is not None:
            events.end("stop", signal=result.stopped_by.name)
        elif has_work:
            events.end("finish", **{key: value for key, value in result.metrics.items() if key in _FINAL_METRICS})
        return result


def _build_meshes(objective: Objective, after_step: int) -> dict[int, Mesh]:
    """Build the mesh of each phase that remains, by its number, and refuse a phase that the devices cannot run."""
    meshes, timeline = {}, objective.timeline
    for index in range(timeline.index(after_step + 1), len(timeline.phases)):
        phase = timeline.phases[index]
        with naming_errors(phase.name):
            meshes[index + 1] = mesh = build_mesh(phase.config)
            check_ramp_divides(phase, mesh_shape(mesh), after_step)
            device = mesh.devices.flat[0]
            check_quantization(phase.config.train, device.device_kind, get_compute_capability(device))
    return meshes


def train_step(
    steps: StepFunctions, state: TrainState, batch: Batch, step: int, schedule: LearningRateSchedule, limits: Limits
) -> tuple[TrainState, StepOutput]:
    """Queue one update on the devices, and return without waiting for it. Steps count from 1."""
    arguments = state, batch, schedule(step), steps.loss_weights(step, schedule.steps)
    options = {"limits": limits} if steps.config.can_skip else {}
    if step <= (sizes := schedule.timeline.at(step).batches).ramp_end:
        return steps.ramp_update(*arguments, sizes.at(step) // sizes.ramp_from, **options)
    return steps.update(*arguments, **options)


def _loop(
    steps_by_phase: Mapping[int, StepFunctions],
    state: TrainState,
    inputs: Inputs,
    tracker: RunTracker,
    downstream: Downstream,
    folder: RunFolder,
    stop: StopRequest,
    hosts: Hosts,
) -> TrainResult:
    """Train to the last step or to a stop. The host runs ahead of the devices, and waits only to log or to save."""
    config, step, last_step = tracker.config, tracker.step, tracker.config.train.steps
    first_step = inputs.loader.mixture.origin.step + 1  # A branch does not start at 1.
    boundaries = {own.phase.last_step for own in inputs.phases[:-1]}
    meshes = {number: steps.mesh for number, steps in steps_by_phase.items()}

    def begin_phase() -> tuple[StepFunctions, TrainState]:
        own = inputs.at(step + 1)
        tracker.begin_phase(own, steps := steps_by_phase[own.number])
        return steps, steps.adopt(state, config.run.seed)

    steps, state = begin_phase()
    with (
        contextlib.closing(MetricsLog(folder, step, config, is_active=hosts.is_primary)) as log,
        contextlib.closing(ProfileWindow(config.log, folder.tensorboard, is_active=hosts.is_primary)) as profiler,
        contextlib.closing(CheckpointManager(folder, config.checkpoint, boundaries)) as checkpoints,
        contextlib.closing(TrainingProgress(step, last_step, config.checkpoint.best, is_shown=hosts.is_primary)) as bar,
        contextlib.closing(feed_batches(inputs, meshes, step)) as batches,
        hosts.abort_on_error(),  # Innermost, since closing the others would wait for hosts that cannot come.
    ):

        def save() -> None:
            if tracker.saved_step == step:
                return
            with tracker.saving() as metadata:
                hosts.set_activity("saving", step)
                log.flush()
                if not is_finite(state):
                    raise tracker.divergence_error(f"the weights are not finite after step {step}")
                checkpoints.save(step, state.to_trees(), metadata, tracker.healthy_steps)

        sync = StopSync(stop, checkpoints.is_overdue, steps.mesh, hosts)
        tracker.start_timing()
        while step < last_step and sync.signal is None:
            step += 1
            hosts.set_activity("reading the batch", step)
            with tracker.waiting_for_input():
                batch, counts = next(batches)

            hosts.set_activity("computing", step)
            profiler.before(step, state)
            limits = tracker.next_limits()
            sync.exchange()
            state, output = train_step(steps, state, batch, step, tracker.schedule, limits)
            tracker.add(output, counts)
            bar.advance()
            checkpoints.check()

            validates = step == last_step or step in boundaries or _is_multiple(step, config.eval.every)
            evaluates = config.downstream.has_tasks and (
                step == last_step or _is_multiple(step, config.downstream.every)
            )
            is_first = step == first_step or step - 1 in boundaries
            if validates or evaluates or is_first or _is_multiple(step, config.log.every):
                metrics = tracker.collect_metrics(state)
                if validates:
                    # A preemption notice may run out during validation, so save first unless it picks the best step.
                    if sync.signal is not None and config.checkpoint.best is None:
                        save()
                    metrics |= tracker.validate(state)
                if evaluates and (sync.signal is None or step == last_step):
                    metrics |= downstream.evaluate(step, steps, state)
                tracker.start_timing()
                bar.show(metrics)
                log.write(metrics)
            # After the log, so that a kill between the two cannot leave a saved step unlogged.
            if sync.wants_save or checkpoints.is_due(step) or tracker.is_best_step:
                save()
            if step in boundaries:
                steps, state = begin_phase()

        save()
        hosts.set_activity("finishing the checkpoint", step)
    return TrainResult(folder.path, step, log.latest, sync.signal if step < last_step else None)


def _is_multiple(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
