"""The steps of starting a run that `train` calls: checking the hosts, and finding the state to start from."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from blankverse.checkpoint.adaptation import adapt_tokenizer, adapt_weights
from blankverse.checkpoint.loader import with_model
from blankverse.checkpoint.manager import restore_latest
from blankverse.checkpoint.metadata import HealthRecord, RunMetadata
from blankverse.checkpoint.placement import place_weights
from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.checkpoint.upcycling import is_upcycled, upcycle_weights
from blankverse.configs.defaults import with_values
from blankverse.configs.revisions import list_datasets, with_pinned_datasets
from blankverse.configs.schema import Config
from blankverse.configs.validation import flatten
from blankverse.distributed.cluster import count_allocated_gpus
from blankverse.distributed.hosts import Hosts
from blankverse.errors import UserError
from blankverse.huggingface.families import select_family
from blankverse.huggingface.sentencepiece import check_convertible
from blankverse.models.parameters import Params
from blankverse.models.weights import Weights
from blankverse.objectives.protocols import get_export_obstacle
from blankverse.objectives.registry import Objective
from blankverse.parallel.mesh import mesh_shape
from blankverse.storage import datasets
from blankverse.trainer.compiled_steps import StepFunctions
from blankverse.trainer.inputs import Inputs, describe_data
from blankverse.trainer.metrics import reindex_source_sums
from blankverse.trainer.phase_table import format_phases, summarize_phases
from blankverse.trainer.resume import Parent, check_position, find_parent, read_resumed_metadata
from blankverse.trainer.schedule import LearningRateSchedule, describe_extension
from blankverse.trainer.state import TrainState
from blankverse.trainer.validation import check_best_is_measured
from blankverse.version import __version__

logger = logging.getLogger(__name__)

_SHARE_THE_FOLDER = "Put run.dir on a shared disk or in a bucket."


@dataclass(frozen=True)
class RunStart:
    """Whether a run is resumed, is a branch, or is new."""

    objective: Objective
    """Its config has the settings that a resumed run or a branch remembers."""
    folder: RunFolder
    saved_steps: list[int]
    resumed: RunMetadata | None
    parent: Parent | None

    @property
    def step(self) -> int:
        """The step that it continues from, unless that checkpoint turns out to be corrupt."""
        return self.saved_steps[-1] if self.saved_steps else self.parent.origin.step if self.parent else 0


@dataclass(frozen=True)
class InheritedState:
    """What a new run takes from elsewhere: a parent run's whole state, or a pretrained model's weights."""

    state: TrainState | None = None
    weights: Params = field(default_factory=dict)
    base_model: str | None = None
    counters: dict[str, int] = field(default_factory=dict)


class InitialState(NamedTuple):
    step: int
    state: TrainState
    metadata: RunMetadata


def check_hosts(config: Config, hosts: Hosts) -> None:
    """Refuse hosts that differ in their config or packages, and a job with fewer devices than it was given."""
    hosts.set_activity("checking the hosts")
    settings = flatten(config.model_dump(mode="json", exclude={"cluster": {"host"}, "run": {"cache_dir"}}))
    versions = {"blankverse's version": __version__, "JAX's version": jax.__version__}
    hosts.require_same("the config", settings | versions, "Start every host with the same command and packages.")
    expected = config.cluster.devices or count_allocated_gpus()
    if expected not in (None, jax.device_count()):
        source = "cluster.devices" if config.cluster.devices else "Slurm's allocation"
        raise UserError(
            f"the job has {jax.device_count()} {jax.default_backend()} device(s) on {hosts.count} host(s), and "
            f"{source} says {expected}. Check the drivers, that JAX's accelerator extra is installed, and each "
            "task's visible devices; or set cluster.devices."
        )


def find_start(objective: Objective, hosts: Hosts) -> RunStart:
    """Inspect the run folder and any `run.branch_from`, and refuse a config that cannot continue from them."""
    folder = RunFolder(objective.config.run.dir)
    hosts.run_on_primary(folder.check_usable)
    saved_steps = folder.saved_steps()
    hosts.require_same("the run folder", {"its checkpoints": saved_steps}, _SHARE_THE_FOLDER)
    resumed = read_resumed_metadata(objective, saved_steps)
    parent = find_parent(objective, hosts.run_on_primary) if resumed is None else None
    earlier = resumed or (parent.metadata if parent else None)
    objective = objective.with_stored_settings(earlier.config if earlier else None)
    if names := list_datasets(objective.config):
        pinned = hosts.run_on_primary(lambda: {name: datasets.pin(name) for name in names})
        logger.info("Reading %s", ", ".join(pinned.values()))
        objective = Objective.of(with_pinned_datasets(objective.config, pinned))
    return RunStart(objective, folder, saved_steps, resumed, parent)


def read_inherited_state(start: RunStart, steps: StepFunctions, inputs: Inputs, hosts: Hosts) -> InheritedState:
    """Load the parent's checkpoint or the weights of `model.init_from`. A resumed run needs neither."""
    hosts.set_activity("reading the weights to start from")
    config, parent = start.objective.config, start.parent
    if parent is not None:
        state = parent.restore(steps.abstract_state_of(parent.objective.device_half(len(inputs.tokenizer))), hosts)
        return InheritedState(state, {}, parent.metadata.base_model, parent.metadata.counters)
    if config.model.init_from is not None and start.resumed is None:
        return with_model(
            config.model.init_from, None, lambda model: _import_weights(model, start.objective, steps, inputs)
        )
    return InheritedState()


def _import_weights(
    model: PretrainedModel, objective: Objective, steps: StepFunctions, inputs: Inputs
) -> InheritedState:
    config, has_new_tokens = objective.phases[0].config, False
    if config.data.tokenizer is not None and model.tokenizer is not None:
        # Only the primary host need have the files of `data.tokenizer`, so compare the run's tokenizer instead.
        own = adapt_tokenizer(model, objective.config.model.stack, None).with_special(objective.special_tokens)
        has_new_tokens = own.fingerprint != inputs.tokenizer.fingerprint
    if is_upcycled(model.config.model, config.model):
        dense = Objective.of(with_values(config, {"model.experts": None}))
        dense_half = dense.device_half(len(inputs.tokenizer))
        weights = adapt_weights(model, dense_half, dense.config.model, inputs.tokenizer, has_new_tokens=has_new_tokens)
        weights = upcycle_weights(weights, steps.abstract_model.param_specs, config.model)
    else:
        weights = adapt_weights(model, steps.model, config.model, inputs.tokenizer, has_new_tokens=has_new_tokens)
    vocab_size = config.model.vocab_size(len(inputs.tokenizer))
    missing = [name for name in steps.abstract_model.param_specs if name not in weights.shapes]
    if vocab_size < model.vocab_size and not has_new_tokens:
        raise UserError(f"{model.name} has model.min_vocab_size={model.vocab_size}. Leave that setting out.")
    if not missing and (given := {"model.init", "model.init_std"}.intersection(config.given)):
        raise UserError(f"{min(given)} has no effect, since {model.name} has every weight. Leave it out.")
    placed = place_weights(weights, steps.abstract_model, steps.mesh, vocab_size)

    step = "" if model.step is None else f" at step {model.step}"
    logger.info(f"Imported {weights.size:,} parameters from {model.name}{step}")
    if missing:
        logger.info("Newly initialized: %s", ", ".join(missing))
    if weights.unused:
        logger.info("Left out: %s", ", ".join(weights.unused))
    if vocab_size > model.vocab_size:
        logger.info(f"The embeddings grow from {model.vocab_size:,} to {vocab_size:,} rows")
    return InheritedState(weights=placed, base_model=model.base_model)


def describe_run(objective: Objective, steps: StepFunctions, inputs: Inputs) -> None:
    """Log the model, the data, the phases and the mesh, and warn now if the result could not be exported."""
    config, mesh, model = objective.phases[-1].config, steps.mesh, steps.abstract_model
    names = ", then ".join(name for name, _ in itertools.groupby(one.config.objective.name for one in objective.phases))
    logger.info(f"Model: {config.model.preset}, {model.describe_size()}, {steps.dtype.name}; objective: {names}")
    describe_data(config, inputs)
    if objective.config.phases or len(objective.phases) > 1:
        logger.info("Phases:\n%s", format_phases(summarize_phases(objective, inputs)))
    shape = str(mesh_shape(mesh)).replace("mesh.", "").replace("=", " ")
    logger.info(f"Mesh: {shape}, on {mesh.size} {mesh.devices.flat[0].device_kind} device(s)")
    if not config.model.is_transformer:
        return
    try:
        if obstacle := get_export_obstacle(steps.model):
            raise UserError(obstacle)
        check_convertible(inputs.tokenizer)
        select_family(config.sized_model(), steps.model.task, inputs.tokenizer)
    except UserError as error:
        logger.warning("This run will train but not export: %s", error)


@contextlib.contextmanager
def lock_run_folder(start: RunStart, hosts: Hosts) -> Iterator[None]:
    """Hold the run folder's lock on the primary host, and clear away what an interrupted run left."""
    hosts.set_activity("taking the run folder")
    with contextlib.ExitStack() as stack:
        mark = hosts.run_on_primary(lambda: stack.enter_context(start.folder.lock()))
        hosts.require_same(
            "the run folder", {"whether the lock shows": start.folder.sees_lock(mark)}, _SHARE_THE_FOLDER
        )
        hosts.run_on_primary(lambda: start.folder.take_over(start.saved_steps, start.resumed))
        yield


def restore_or_initialize(
    start: RunStart, inherited: InheritedState, steps: StepFunctions, inputs: Inputs, hosts: Hosts
) -> InitialState:
    config, loader = start.objective.config, inputs.loader
    # Without this process's place in its job, so that the stored config can start the next job too.
    cluster = config.cluster.model_copy(update=dict.fromkeys(("coordinator", "hosts", "host")))
    stored_config = config.model_copy(update={"cluster": cluster})
    metadata = RunMetadata(stored_config, inputs.tokenizer, loader.source_keys, loader.mixture.origin)
    if start.saved_steps:
        return _restore(start, metadata, steps, inputs, hosts)

    hosts.set_activity("initializing the weights")
    logger.info("Starting %s", start.folder.path)
    origin = metadata.origin
    if config.run.branch_from is not None:
        next_rate = LearningRateSchedule.from_metadata(metadata)(origin.step + 1)
        logger.info(
            f"It branches from step {origin.step:,} of {config.run.branch_from}. The learning rate goes from "
            f"{origin.learning_rate:.3g} to {next_rate:.3g} at the next step"
        )
    elif config.model.init_from is not None and config.train.steps:
        logger.info(f"The peak learning rate is {config.optimizer.learning_rate:g}")
    state = inherited.state or steps.initialize(config.run.seed, inherited.weights | _tokenizer_values(steps, inputs))
    state = steps.adopt(state, config.run.seed)
    if "checkpoint.best" in config.given:
        check_best_is_measured(config, steps, loader, state)
    health = HealthRecord(guard=_inherit_guard(start))
    metadata = dataclasses.replace(
        metadata, counters=inherited.counters, base_model=inherited.base_model, health=health
    )
    return InitialState(origin.step, state, metadata)


def _inherit_guard(start: RunStart) -> dict[str, Any] | None:
    """Return the parent's spike history, unless the branch changes anything that may move the loss."""
    if start.parent is None:
        return None
    configs = start.parent.objective.config, start.objective.at(start.step + 1).config
    before, now = ((one.data, one.objective, one.model, one.optimizer, one.train.batch_size) for one in configs)
    return start.parent.metadata.health.guard if before == now else None


def _restore(start: RunStart, new: RunMetadata, steps: StepFunctions, inputs: Inputs, hosts: Hosts) -> InitialState:
    hosts.set_activity("reading a checkpoint")
    config = new.config

    def abstract_at(step: int) -> TrainState:
        return steps.abstract_state_of(start.objective.at(step).device_half(len(inputs.tokenizer)))

    step, trees, saved = restore_latest(start.folder, start.saved_steps, lambda at: abstract_at(at).to_trees(), hosts)
    logger.info("Resuming %s from step %d", start.folder.path, step)
    loader = inputs.at(step).loader
    check_position(saved, step, loader.mixture.branch_at(step))
    if saved.config.train.steps and (config.train.steps, config.phases) != (
        saved.config.train.steps,
        saved.config.phases,
    ):
        logger.info(
            describe_extension(LearningRateSchedule.from_metadata(saved), LearningRateSchedule.from_metadata(new), step)
        )
    best = saved.best
    if best is not None and (
        best.step not in start.saved_steps
        or best.held_out != inputs.at(best.step).loader.identity(config.eval.max_rows)
    ):
        logger.info("The best step so far is gone, or was measured on other data, so the search begins again")
        best = None
    sums = reindex_source_sums(saved.source_sums, sorted(saved.sources), loader.mixture.names)
    metadata = dataclasses.replace(
        saved, config=config, sources=new.sources, origin=new.origin, source_sums=sums, best=best, position=None
    )
    return InitialState(step, abstract_at(step).with_trees(trees), metadata)


def _tokenizer_values(steps: StepFunctions, inputs: Inputs) -> Params:
    values = steps.abstract_model.values_from(inputs.tokenizer)
    weights = Weights({name: value.shape for name, value in values.items()}, lambda name, _: values[name])
    return place_weights(weights, steps.abstract_model, steps.mesh, len(inputs.tokenizer))


def warm_up(steps: Mapping[int, StepFunctions], inputs: Inputs, initial: InitialState, hosts: Hosts) -> None:
    """Compile every phase now, so that no step or validation is timed with a compilation or taken for a stall."""
    for own in (own for own in inputs.phases if own.phase.last_step > initial.step):
        hosts.set_activity("compiling")
        _ = steps[own.number].update, steps[own.number].param_squares
        if steps[own.number].config.ramp_sizes > 1:
            _ = steps[own.number].ramp_update
        if own.loader.validation_rows:
            _ = steps[own.number].evaluate
    jax.block_until_ready(initial.state)
