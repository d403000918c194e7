"""The bookkeeping of a running loop: the outputs of queued steps, the counters, its health and the best step."""

import contextlib
import dataclasses
import functools
import logging
import math
import shlex
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping

import jax
import numpy as np

from blankverse.checkpoint.metadata import BestStep, DataPosition, HealthRecord, RunMetadata
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.data_pipeline.row_loader import OTHER_SOURCES
from blankverse.distributed.hosts import Hosts
from blankverse.errors import RunError
from blankverse.parallel.mesh import HostRows
from blankverse.trainer import validation
from blankverse.trainer.compiled_steps import StepFunctions
from blankverse.trainer.event_log import EventLog
from blankverse.trainer.health import HostMonitor
from blankverse.trainer.inputs import Inputs, PhaseInputs
from blankverse.trainer.metrics import Metrics, SourceLosses, compute_metrics, describe_expert_loads, metric_key
from blankverse.trainer.norms import norms_by_layer
from blankverse.trainer.schedule import LearningRateSchedule
from blankverse.trainer.spike_guard import LAG, Limits, SpikeGuard
from blankverse.trainer.state import TrainState
from blankverse.trainer.step import StepOutput
from blankverse.trainer.throughput import GoodputMeter, ThroughputMeter, peak_flops, positions_per_row

logger = logging.getLogger(__name__)

# A stop must first drain the queue, and a preemption notice allows about 30 seconds.
_MAX_QUEUED_SECONDS = 4.0


class RunTracker:
    """Turns the steps' outputs into logged metrics and checkpoint metadata. Every host must make the same calls.

    Attributes:
        step: The number of updates that have been queued.
        saved_step: The step of the latest checkpoint, if there is one.
    """

    def __init__(
        self, metadata: RunMetadata, inputs: Inputs, hosts: Hosts, events: EventLog, step: int, *, is_saved: bool
    ) -> None:
        self.config, self.schedule = metadata.config, LearningRateSchedule.from_metadata(metadata)
        self.step, self.saved_step = step, step if is_saved else None
        self._metadata, self._inputs, self._hosts = metadata, inputs, hosts
        self._counters, self._local_counts = Counter(metadata.counters), Counter[str]()
        self._source_losses = SourceLosses(inputs.loader.mixture.names, inputs.loader.pooled, metadata.source_sums)
        self._queued = deque[StepOutput]()
        self._last_step: tuple[StepOutput, Metrics] | None = None
        self._events, self._monitor, health, train = events, HostMonitor(hosts), metadata.health, self.config.train
        self._goodput = GoodputMeter(events.first_start, health.kept_seconds)
        self._unlogged_steps, self._clipped_steps = health.unlogged_steps, health.clipped_steps
        self._guard = SpikeGuard(train.spike_sigmas, step, health.guard) if train.spike_guard else None

    def begin_phase(self, inputs: PhaseInputs, steps: StepFunctions) -> None:
        """Switch to the phase of the next step. No step of the one before it may still be queued."""
        self._phase, self._steps, self._loader, self._max_queued = inputs, steps, inputs.loader, 2
        self._local_rows = len(HostRows(steps.mesh, inputs.loader.batch_size).indices)
        fields = inputs.host.fields
        flops_per_token = steps.model.training_flops(fields) / max(1, positions_per_row(fields))
        self._meter = ThroughputMeter(flops_per_token, peak_flops(steps.mesh, steps.dtype, self.config.log.peak_tflops))
        if self._guard is not None and self.step + 1 == inputs.phase.first_step:
            self._guard.begin_phase()
        if (best := self._metadata.best) and _validation_task(self._inputs.at(best.step)) != _validation_task(inputs):
            logger.info(
                "Phase %d is validated differently, so the search for the best step begins again", inputs.number
            )
            self._metadata = dataclasses.replace(self._metadata, best=None)

    def start_timing(self) -> None:
        """Begin the interval that the next logged speed covers."""
        self._meter.restart()
        self._goodput.restart()

    @contextlib.contextmanager
    def saving(self) -> Iterator[RunMetadata]:
        """Wait for the queued steps, and yield the metadata for a checkpoint of this step."""
        self._drain()
        self._sum_counts()
        end = self._inputs.at(self.step).loader.mixture.branch_at(self.step)
        guard = self._guard.to_json() if self._guard else None
        yield dataclasses.replace(
            self._metadata,
            counters=dict(self._counters),
            source_sums=self._source_losses.sums,
            position=DataPosition(end.rows, end.cursors, end.shapes),
            health=HealthRecord(self._goodput.kept_seconds, self._unlogged_steps, self._clipped_steps, guard),
        )
        self.saved_step = self.step
        self._goodput.restart()

    @property
    def healthy_steps(self) -> list[int]:
        """The last steps whose weights the spike guard has seen to be sound."""
        return self._guard.protected_steps if self._guard else []

    def next_limits(self) -> Limits:
        """Return the spike guard's limits for the next step, or stop a run that has diverged."""
        if self._guard is None:
            return Limits()
        if self.step in self._loader.mixture.reweighted_after:
            self._drain()
            self._guard.begin_phase()
        while len(self._queued) >= LAG:
            self._take_oldest()
        limits = self._guard.limits(self.step + 1)
        if self._guard.strikes >= self.config.train.divergence_steps:
            raise self._lasting_divergence_error(self._guard.healthy_step)
        return limits

    @contextlib.contextmanager
    def waiting_for_input(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._meter.add_step(input_wait=time.perf_counter() - start)

    def add(self, output: StepOutput, counts: Mapping[str, int]) -> None:
        """Record a step that has just been queued, and keep the host from running too far ahead."""
        self._events.step = self.step = self.step + 1
        self._local_counts.update(counts)
        self._queued.append(output)
        if len(self._queued) > self._max_queued:
            # An old step, with newer ones behind it, so the devices do not fall idle.
            self._queued[-1 - self._max_queued].grad_norm.block_until_ready()

    def collect_metrics(self, state: TrainState) -> Metrics:
        """Wait for the queued steps, and return the training metrics to log for the last of them."""
        param_squares = self._steps.param_squares(state.params)
        self._drain()
        metrics = {"step": self.step, **self._describe_last_step(np.asarray(param_squares))}
        if self._phase.phase.name:
            metrics |= {"phase": self._phase.number, "seq_len": self._phase.phase.config.data.seq_len}
        if self._phase.phase.name or self._phase.phase.batches.ramp_steps:
            metrics["batch_size"] = self._phase.phase.batches.at(self.step)
        self._sum_counts()
        metrics |= self._meter.read() | self._counters
        metrics |= self._source_losses.take(self._loss_weights(self.step))
        epochs = self._loader.epochs_after(self.step)
        if self._loader.pooled:
            epochs[OTHER_SOURCES] = max(map(epochs.pop, self._loader.pooled))
        metrics |= {metric_key("epoch", name): value for name, value in epochs.items()}
        times = metrics["input_wait_seconds"], metrics["step_seconds"]
        metrics |= self._monitor.check(self._steps.mesh, self._steps.dtype, *times) | {"goodput": self._goodput.read()}
        self._max_queued = max(2, int(_MAX_QUEUED_SECONDS / metrics["step_seconds"]))
        return metrics

    def validate(self, state: TrainState) -> Metrics:
        """Return the validation metrics to log, and note whether this step is the best so far."""
        max_rows, best = self.config.eval.max_rows, self.config.checkpoint.best
        on_progress = functools.partial(self._hosts.set_activity, "validating", self.step)
        on_progress()
        weights = self._loss_weights(self.step)
        metrics = validation.validate(self._steps, self._loader, state.variables, weights, max_rows, on_progress)
        if state.ema:
            metrics |= validation.validate_ema(self._steps, self._loader, state, weights, max_rows, on_progress)
        for key in (metric_key("validation_loss", name) for name in self._loader.validation_rows):
            if not math.isfinite(metrics[key]):
                raise self.divergence_error(f"{key} is {metrics[key]} after step {self.step}")
        if best in metrics and (self._metadata.best is None or self._metadata.best.is_beaten_by(best, metrics[best])):
            step = BestStep(self.step, metrics[best], self._loader.identity(max_rows))
            self._metadata = dataclasses.replace(self._metadata, best=step)
        return metrics

    @property
    def is_best_step(self) -> bool:
        return self._metadata.best is not None and self._metadata.best.step == self.step

    def divergence_error(self, cause: str) -> RunError:
        kept = "No checkpoint was saved"
        if self.saved_step is not None:
            kept = f"The last checkpoint is step {self.saved_step}"
        return RunError(
            f"{cause}, so the run has stopped. {kept}. `blankverse preview --step N` shows a step's batch, and "
            "`blankverse rollback --skip-batches K` passes over it. Or try a lower optimizer.learning_rate in a branch."
        )

    def _lasting_divergence_error(self, healthy_step: int) -> RunError:
        run, patience = self.config.run.dir, self.config.train.divergence_steps
        saved, remedy = RunFolder(run).saved_steps(), "There is no checkpoint. Lower optimizer.learning_rate."
        if saved:
            step = max((step for step in saved if step <= healthy_step), default=saved[0])
            remedy = (
                f"The {'last healthy' if step <= healthy_step else 'oldest'} checkpoint is step {step}. If the data is "
                f"at fault, run `blankverse rollback {shlex.quote(run)} --step {step} --skip-batches "
                f"{self.step - step}`. If not, branch from it with a lower optimizer.learning_rate."
            )
        return RunError(
            f"the run has diverged, and has stopped at step {self.step}: its loss rose after step {healthy_step}, and "
            f"has stayed far above its earlier level for train.divergence_steps={patience}. {remedy}"
        )

    def _loss_weights(self, step: int) -> dict[str, float]:
        return self._steps.loss_weights(step, self.config.train.steps)

    def _drain(self) -> None:
        while self._queued:
            self._take_oldest()
        self._goodput.settle()

    def _take_oldest(self) -> None:
        """Wait for the oldest queued step, and count it."""
        step = self.step - len(self._queued) + 1
        output = jax.device_get(self._queued.popleft())
        metrics = compute_metrics([output.sums], self._loss_weights(step))
        self._last_step = output, metrics
        loss, norm = metrics["loss"], float(output.grad_norm)
        is_skipped = bool(output.is_skipped) or not math.isfinite(loss + norm)
        if self._guard is not None:
            self._guard.observe(step, loss, norm, float(output.loss_noise), is_skipped=is_skipped)
        self._goodput.add_step(is_kept=not is_skipped)
        self._unlogged_steps += 1
        if is_skipped:
            self._count_skipped_step(step, loss, norm)
            return
        self._clipped_steps += norm > (self._steps.config.optimizer.clip_norm or math.inf)
        self._source_losses.add(output.sums)
        self._counters["scored_tokens"] += round(max(float(term.divisor) for term in output.sums.terms.values()))

    def _count_skipped_step(self, step: int, loss: float, norm: float) -> None:
        cause = f"the loss is {loss:.4g} and grad_norm is {norm:.4g} at step {step}"
        if math.isfinite(loss + norm):
            self._counters["spikes"] += 1
            cause += ", far above the steps before it"
        else:
            cause = f"grad_norm is {norm} at step {step}" if math.isfinite(loss) else f"loss is {loss} at step {step}"
            allowed = self.config.train.max_skipped_steps
            if not allowed and self._guard is None:
                raise self.divergence_error(cause)
            if allowed and self._counters["skipped_steps"] - self._counters["spikes"] >= allowed:
                raise self.divergence_error(f"{cause}, and train.max_skipped_steps={allowed} have been skipped")
        self._counters["skipped_steps"] += 1
        logger.warning("%s, so it made no update (%d skipped so far)", cause, self._counters["skipped_steps"])
        self._events.record("spike", step, loss=loss, grad_norm=norm)

    def _describe_last_step(self, param_squares: np.ndarray) -> Metrics:
        """Return the metrics of the last step, and the share of clipped steps since the last log."""
        assert self._last_step is not None
        (output, losses), specs = self._last_step, self._steps.abstract_model.trainable
        metrics = losses | {"grad_norm": float(output.grad_norm), "learning_rate": self.schedule(self.step)}
        metrics |= {"param_norm": math.sqrt(param_squares.sum(dtype=float)), "update_norm": float(output.update_norm)}
        if output.sums.max_logits:
            metrics["max_logit"] = float(max(output.sums.max_logits.values()))
        metrics["clipped_share"] = self._clipped_steps / self._unlogged_steps
        self._unlogged_steps = self._clipped_steps = 0
        for key, squares in (("param_norm", param_squares), ("grad_norm", np.asarray(output.grad_squares))):
            metrics |= {f"{key}/{layer}": norm for layer, norm in norms_by_layer(squares, specs).items()}
        return metrics | describe_expert_loads(jax.device_get(output.sums.expert_loads))

    def _sum_counts(self) -> None:
        """Add the hosts' counts to the counters. Under tensor or context parallelism, some count the same rows."""

        def total(counts: list[tuple[int, dict[str, int]]]) -> dict[str, int]:
            copies = sum(rows for rows, _ in counts) // self._loader.batch_size
            return {name: sum(own.get(name, 0) for _, own in counts) // copies for _, one in counts for name in one}

        summed = self._hosts.gather_and_broadcast((self._local_rows, dict(self._local_counts)), total)
        self._local_counts.clear()
        self._counters.update(summed)
        self._meter.add_tokens(summed.get("tokens", 0))


def _validation_task(inputs: PhaseInputs) -> object:
    """Return what must be equal for two validation losses to be comparable."""
    return inputs.objective.host_class, inputs.objective.settings, inputs.phase.config.data.seq_len
