"""The training loop. It queues steps ahead of the device, and waits for it only to log or to save."""

import contextlib
import dataclasses
import functools
import logging
import math
import signal
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from blankverse.checkpoint.manager import CheckpointManager
from blankverse.checkpoint.metadata import BestStep, RunMetadata
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.configs.data import UNNAMED
from blankverse.data_pipeline.batches import HostBatch
from blankverse.data_pipeline.loader import RowLoader
from blankverse.distributed.hosts import Hosts
from blankverse.distributed.preemption import Requests, StopSync
from blankverse.distributed.signals import StopRequest
from blankverse.errors import RunError, UserError, suggest
from blankverse.models.parameters import Params
from blankverse.parallel.mesh import HostRows
from blankverse.trainer.metrics import Metrics, MetricsLog, SourceLosses, compute_metrics, metric_key
from blankverse.trainer.profiler import ProfileWindow
from blankverse.trainer.progress import TrainingProgress
from blankverse.trainer.step import LossSums, StepFunctions, StepOutput, TrainState
from blankverse.trainer.throughput import ThroughputMeter, real_tokens

logger = logging.getLogger(__name__)

Closable = TypeVar("Closable")

# A stop must first drain the queue, and a preemption notice allows about 30 seconds.
_MOST_SECONDS_QUEUED = 4.0


def validate(
    steps: StepFunctions,
    loader: RowLoader,
    params: Params,
    step: int,
    progressed: Callable[[], None] = lambda: None,
    max_rows: int | None = None,
) -> Metrics:
    """Figures for each set of held-out rows, and for the sources' own together, or else for the other sets."""
    rows, sums = HostRows(steps.mesh, loader.batch_size), defaultdict[str, list[LossSums]](list)
    for name, batches in loader.validation(max_rows or steps.config.eval.max_rows, rows.indices).items():
        with loader.prefetched(batches, lambda batch: rows.place(batch.arrays)) as placed:
            for batch in placed:
                sums[name].append(steps.evaluate(params, batch))
                sums[name][-2:-1] = jax.device_get(sums[name][-2:-1])  # The one before, so the device stays busy.
                progressed()
    tails = [name for name in sums if name in loader.train_rows]
    groups = ({UNNAMED: tails or list(sums)} if sums else {}) | {name: [name] for name in sums}

    @functools.cache
    def figures(*names: str) -> Metrics:
        batches = [batch for name in names for batch in sums[name]]
        outputs = {name: jax.device_get([batch.outputs for batch in sums[name]]) for name in names}
        return compute_metrics(batches, steps.weights_at(step)) | (loader.scores(outputs) if batches[0].outputs else {})

    return {metric_key(key, group): value for group, names in groups.items() for key, value in figures(*names).items()}


def check_best_is_measured(steps: StepFunctions, loader: RowLoader, params: Params) -> None:
    """Refuse a `checkpoint.best` that names no validation metric. Their names are known only by running one."""
    known = [f"validation_{name}" for name in validate(steps, loader, params, 1, max_rows=1)]
    if (name := steps.config.checkpoint.best) is not None and name not in known:
        raise UserError(f"checkpoint.best={name} is not a metric of this run. {suggest(name, known)}")


@jax.jit
def _all_finite(state: TrainState) -> Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state)]).all()


@dataclass
class Loop:
    steps: StepFunctions
    loader: RowLoader
    hosts: Hosts
    folder: RunFolder
    meter: ThroughputMeter
    record: RunMetadata
    state: TrainState
    step: int
    """Updates made so far."""
    saved_step: int | None

    def __post_init__(self) -> None:
        self._config = self.steps.config
        self._schedule = self.record.schedule
        self._counters = Counter(self.record.counters)
        self._uncounted = Counter[str]()
        self._rows = HostRows(self.steps.mesh, self.loader.batch_size)
        self._source_losses = SourceLosses(self.loader.mixture.names, self.record.source_sums)
        self._unchecked: list[StepOutput] = []
        self._most_queued = 2

    def run(self, stop: StopRequest) -> tuple[Metrics, signal.Signals | None]:
        """Train to the last step or to a stop. Returns the last figures logged, and the signal that any host got."""
        config, last, hosts = self._config, self._config.train.steps, self.hosts
        with contextlib.ExitStack() as stack:

            def closing(resource: Closable) -> Closable:
                return stack.enter_context(contextlib.closing(resource))  # type: ignore[type-var]

            log = closing(MetricsLog(self.folder, self.step, config)) if hosts.is_primary else None
            profile = closing(ProfileWindow(config.log, self.folder.tensorboard)) if hosts.is_primary else None
            saver = closing(CheckpointManager(self.folder, config.checkpoint))
            progress = closing(TrainingProgress(self.step, last, config.checkpoint.best, is_shown=hosts.is_primary))
            training = self.loader.training(self.step + 1, last, self._rows.indices)
            batches = stack.enter_context(self.loader.prefetched(training, self._place))
            stack.enter_context(hosts.failing_together())  # Before those are closed, which would wait for the others.
            latest, ballot = log.latest if log else {}, StopSync(self.steps.mesh) if hosts.count > 1 else None
            requests = Requests(hosts.gather_and_broadcast(stop.by, lambda signals: next(filter(None, signals), None)))
            self.meter.restart()
            while self.step < last and requests.stop is None:
                hosts.set_phase("reading the batch", self.step + 1)
                asked = time.perf_counter()
                batch, counters = next(batches)
                self.meter.add_step(input_wait=time.perf_counter() - asked)
                self._uncounted.update(counters)
                hosts.set_phase("computing", self.step + 1)
                if profile is not None:
                    profile.before(self.step + 1, self.state)
                if ballot is not None:
                    ballot.cast(Requests(stop.by, saver.is_overdue()))
                self._update(batch)
                progress.advance()
                requests = ballot.result() if ballot is not None else Requests(stop.by, saver.is_overdue())

                saver.check()
                validating = self.step == last or self._is_multiple_of(config.eval.every)
                if validating or self.step == self.record.origin.step + 1 or self._is_multiple_of(config.log.every):
                    latest = self._figures()
                    if validating:
                        # The notice may run out first, and a line of the log costs less, unless it picks the best step.
                        if requests.stop is not None and config.checkpoint.best is None:
                            self._save(saver, log)
                        latest |= self._validated()
                        self._note_best(latest)
                    self.meter.restart()
                    progress.show(latest)
                    if log is not None:
                        log.write(latest)
                # After the log, so that a kill between the two cannot leave a saved step unlogged.
                if requests.save or saver.is_due(self.step) or self._is_best():
                    self._save(saver, log)
                requests = requests if ballot is not None else Requests(stop.by)
            self._save(saver, log)
            hosts.set_phase("finishing the checkpoint", self.step)
        return latest, requests.stop and signal.Signals(requests.stop)

    def _place(self, batch: HostBatch) -> tuple[dict[str, Array], dict[str, int]]:
        return self._rows.place(batch.arrays), {"tokens": real_tokens(batch.arrays), **batch.counters}

    def _count(self) -> None:
        """Add up what the hosts have counted. Hosts that split the same rows by tensor have each counted them."""

        def total(counts: list[tuple[int, dict[str, int]]]) -> dict[str, int]:
            copies = sum(rows for rows, _ in counts) // self.loader.batch_size
            return {name: sum(own.get(name, 0) for _, own in counts) // copies for _, one in counts for name in one}

        counted = self.hosts.gather_and_broadcast((len(self._rows.indices), dict(self._uncounted)), total)
        self._uncounted.clear()
        self._counters.update(counted)
        self.meter.add_tokens(counted.get("tokens", 0))

    def _is_multiple_of(self, every: int | None) -> bool:
        return every is not None and self.step % every == 0

    def _update(self, batch: dict[str, Array]) -> None:
        self.step += 1
        self.state, outcome = self.steps.update(self.state, batch, self._schedule(self.step), self.step)
        self._unchecked.append(outcome)
        if len(self._unchecked) > self._most_queued:
            # An old step, with newer ones behind it, so the device does not fall idle.
            self._unchecked[-1 - self._most_queued].grad_norm.block_until_ready()

    def _figures(self) -> Metrics:
        figures = {"step": self.step, **self._check_outcomes(), "learning_rate": self._schedule(self.step)}
        self._count()
        figures |= self.meter.read() | self._counters
        figures |= self._source_losses.take(self.steps.weights_at(self.step))
        figures |= {metric_key("epoch", name): epochs for name, epochs in self.loader.epochs_after(self.step).items()}
        self._most_queued = max(2, int(_MOST_SECONDS_QUEUED / figures["step_seconds"]))
        return figures

    def _validated(self) -> Metrics:
        progressed = functools.partial(self.hosts.set_phase, "validating", self.step)
        progressed()
        held_out = validate(self.steps, self.loader, self.state.params, self.step, progressed)
        for key in (metric_key("loss", name) for name in self.loader.validation_rows):
            if not math.isfinite(held_out[key]):
                raise self._diverged(f"the validation {key} is {held_out[key]} after step {self.step}")
        return {f"validation_{name}": value for name, value in held_out.items()}

    def _note_best(self, figures: Metrics) -> None:
        if (name := self._config.checkpoint.best) not in figures:
            return
        if self.record.best is None or self.record.best.is_beaten_by(name, figures[name]):
            self.record = dataclasses.replace(
                self.record, best=BestStep(self.step, figures[name], self.loader.identity(self._config.eval.max_rows))
            )

    def _is_best(self) -> bool:
        return self.record.best is not None and self.record.best.step == self.step

    def _check_outcomes(self) -> Metrics:
        """Wait for the queued steps, deal with any that is not finite, and return the last one's figures."""
        outcomes, self._unchecked = jax.device_get(self._unchecked), []
        figures: Metrics = {}
        for step, outcome in enumerate(outcomes, self.step - len(outcomes) + 1):
            figures = compute_metrics([outcome.sums], self.steps.weights_at(step)) | {
                "grad_norm": float(outcome.grad_norm)
            }
            if bad := next((name for name in ("loss", "grad_norm") if not math.isfinite(figures[name])), None):
                self._skip(f"{bad} is {figures[bad]} at step {step}")
            else:
                self._source_losses.add(outcome.sums)
                self._counters["scored_tokens"] += max(
                    round(float(term.divisor)) for term in outcome.sums.terms.values()
                )
        return figures

    def _skip(self, what: str) -> None:
        allowed = self._config.train.max_skipped_steps
        if self._counters["skipped_steps"] >= allowed:
            raise self._diverged(what + f", and train.max_skipped_steps={allowed} have been skipped" * bool(allowed))
        self._counters["skipped_steps"] += 1
        logger.warning("%s, so it made no update (%d of %d allowed)", what, self._counters["skipped_steps"], allowed)

    def _save(self, saver: CheckpointManager, log: MetricsLog | None) -> None:
        if self.saved_step == self.step:
            return
        self._check_outcomes()
        self._count()
        self.hosts.set_phase("saving", self.step)
        if log is not None:
            log.flush()
        if not _all_finite(self.state):
            raise self._diverged(f"the weights are not finite after step {self.step}")
        tallies: dict[str, Any] = {"counters": dict(self._counters), "source_sums": dict(self._source_losses.sums)}
        saver.save(self.step, self.state, dataclasses.replace(self.record, **tallies))
        self.saved_step = self.step

    def _diverged(self, what: str) -> RunError:
        kept = (
            "No checkpoint was saved" if self.saved_step is None else f"The last checkpoint is step {self.saved_step}"
        )
        return RunError(
            f"{what}, so the run has stopped. {kept}. Try a lower optimizer.learning_rate or a longer "
            "optimizer.warmup in a new run.dir; `blankverse preview --step N` shows a step's batch."
        )
