"""The bookkeeping of a running loop: the outputs of queued steps, the counters, the speed and the best step."""

import contextlib
import dataclasses
import functools
import logging
import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping

import jax

from blankverse.checkpoint.metadata import BestStep, DataPosition, RunMetadata
from blankverse.data_pipeline.row_loader import OTHER_SOURCES
from blankverse.distributed.hosts import Hosts
from blankverse.errors import RunError
from blankverse.parallel.mesh import HostRows
from blankverse.trainer import validation
from blankverse.trainer.inputs import Inputs, PhaseInputs
from blankverse.trainer.metrics import Metrics, SourceLosses, compute_metrics, describe_expert_loads, metric_key
from blankverse.trainer.schedule import LearningRateSchedule
from blankverse.trainer.state import TrainState
from blankverse.trainer.step import StepFunctions, StepOutput
from blankverse.trainer.throughput import ThroughputMeter, peak_flops, positions_per_row

logger = logging.getLogger(__name__)

# A stop must first drain the queue, and a preemption notice allows about 30 seconds.
_MAX_QUEUED_SECONDS = 4.0


class RunTracker:
    """Turns the steps' outputs into logged metrics and checkpoint metadata. Every host must make the same calls.

    Attributes:
        step: The number of updates that have been queued.
        saved_step: The step of the latest checkpoint, if there is one.
    """

    def __init__(self, metadata: RunMetadata, inputs: Inputs, hosts: Hosts, step: int, *, is_saved: bool) -> None:
        self.config, self.schedule = metadata.config, LearningRateSchedule.from_metadata(metadata)
        self.step, self.saved_step = step, step if is_saved else None
        self._metadata, self._inputs, self._hosts = metadata, inputs, hosts
        self._counters, self._local_counts = Counter(metadata.counters), Counter[str]()
        self._source_losses = SourceLosses(inputs.loader.mixture.names, inputs.loader.pooled, metadata.source_sums)
        self._queued: list[StepOutput] = []

    def begin_phase(self, inputs: PhaseInputs, steps: StepFunctions) -> None:
        """Switch to the phase of the next step. No step of the one before it may still be queued."""
        self._phase, self._steps, self._loader, self._max_queued = inputs, steps, inputs.loader, 2
        self._local_rows = len(HostRows(steps.mesh, inputs.loader.batch_size).indices)
        fields = inputs.host.fields
        flops_per_token = steps.model.training_flops(fields) / max(1, positions_per_row(fields))
        self._meter = ThroughputMeter(flops_per_token, peak_flops(steps.mesh, steps.dtype, self.config.log.peak_tflops))
        if (best := self._metadata.best) and _validation_task(self._inputs.at(best.step)) != _validation_task(inputs):
            logger.info(
                "Phase %d is validated differently, so the search for the best step begins again", inputs.number
            )
            self._metadata = dataclasses.replace(self._metadata, best=None)

    def start_timing(self) -> None:
        """Begin the interval that the next logged speed covers."""
        self._meter.restart()

    @contextlib.contextmanager
    def waiting_for_input(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._meter.add_step(input_wait=time.perf_counter() - start)

    def add(self, output: StepOutput, counts: Mapping[str, int]) -> None:
        """Record a step that has just been queued, and keep the host from running too far ahead."""
        self.step += 1
        self._local_counts.update(counts)
        self._queued.append(output)
        if len(self._queued) > self._max_queued:
            # An old step, with newer ones behind it, so the devices do not fall idle.
            self._queued[-1 - self._max_queued].grad_norm.block_until_ready()

    def collect_metrics(self) -> Metrics:
        """Wait for the queued steps, and return the training metrics to log for the last of them."""
        metrics = {"step": self.step, **self._drain(), "learning_rate": self.schedule(self.step)}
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

    def current_metadata(self) -> RunMetadata:
        """Wait for the queued steps, and return the metadata for a checkpoint of this step."""
        self._drain()
        self._sum_counts()
        end = self._inputs.at(self.step).loader.mixture.branch_at(self.step)
        return dataclasses.replace(
            self._metadata,
            counters=dict(self._counters),
            source_sums=self._source_losses.sums,
            position=DataPosition(end.rows, end.cursors, end.shapes),
        )

    def divergence_error(self, cause: str) -> RunError:
        kept = "No checkpoint was saved"
        if self.saved_step is not None:
            kept = f"The last checkpoint is step {self.saved_step}"
        return RunError(
            f"{cause}, so the run has stopped. {kept}. Try a lower optimizer.learning_rate or a longer "
            "optimizer.warmup in a new run.dir; `blankverse preview --step N` shows a step's batch."
        )

    def _loss_weights(self, step: int) -> dict[str, float]:
        return self._steps.loss_weights(step, self.config.train.steps)

    def _drain(self) -> Metrics:
        """Fetch the queued steps' outputs, handle any that is not finite, and return the last one's metrics."""
        outputs, self._queued = jax.device_get(self._queued), []
        metrics: Metrics = {}
        for step, output in enumerate(outputs, self.step - len(outputs) + 1):
            metrics = compute_metrics([output.sums], self._loss_weights(step)) | {"grad_norm": float(output.grad_norm)}
            if bad := next((name for name in ("loss", "grad_norm") if not math.isfinite(metrics[name])), None):
                self._count_skipped_step(f"{bad} is {metrics[bad]} at step {step}")
            else:
                self._source_losses.add(output.sums)
                scored = max(float(term.divisor) for term in output.sums.terms.values())
                self._counters["scored_tokens"] += round(scored)
        return metrics | describe_expert_loads(outputs[-1].sums.expert_loads if outputs else {})

    def _count_skipped_step(self, cause: str) -> None:
        allowed = self.config.train.max_skipped_steps
        if not allowed:
            raise self.divergence_error(cause)
        if self._counters["skipped_steps"] >= allowed:
            raise self.divergence_error(f"{cause}, and train.max_skipped_steps={allowed} have been skipped")
        self._counters["skipped_steps"] += 1
        logger.warning("%s, so it made no update (%d of %d allowed)", cause, self._counters["skipped_steps"], allowed)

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
