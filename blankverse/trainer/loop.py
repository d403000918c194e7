"""The training loop. It queues steps ahead of the device, and waits for it only to log or to save."""

import contextlib
import dataclasses
import math
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from blankverse.configs.data import UNNAMED
from blankverse.data_pipeline.batches import HostBatch
from blankverse.data_pipeline.loader import Loader
from blankverse.errors import RunError
from blankverse.models.parameters import Params
from blankverse.trainer.checkpoints import Saver
from blankverse.trainer.mesh import place_batch
from blankverse.trainer.metrics import Figures, MetricsLog, SourceLosses, figures_of, named
from blankverse.trainer.progress import Progress
from blankverse.trainer.record import Record
from blankverse.trainer.run_folder import RunFolder
from blankverse.trainer.signals import StopRequest
from blankverse.trainer.step import Outcome, State, Steps, Sums
from blankverse.trainer.throughput import Meter, real_tokens

# A stop must first drain the queue, and a preemption notice allows about 30 seconds.
_MOST_SECONDS_QUEUED = 4.0


def validate(steps: Steps, loader: Loader, params: Params) -> Figures:
    """Figures for each set of held-out rows, and for the sources' own together, or else for the other sets."""
    sums: dict[str, list[Sums]] = {}
    for name, batches in loader.validation(steps.config.eval.max_rows).items():
        with loader.prefetched(batches, lambda batch: place_batch(batch.arrays, steps.mesh)) as placed:
            sums[name] = [steps.evaluate(params, batch) for batch in placed]
    tails = [name for name in sums if name in loader.train_windows]
    together = {UNNAMED: [batch for name in tails or sums for batch in sums[name]]} if sums else {}
    return {
        named(key, name): value
        for name, batches in (together | sums).items()
        for key, value in figures_of(batches, steps.model.weight).items()
    }


@jax.jit
def _all_finite(state: State) -> Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state)]).all()


@dataclass
class Loop:
    steps: Steps
    loader: Loader
    folder: RunFolder
    meter: Meter
    record: Record
    state: State
    step: int
    """Updates made so far."""
    saved_step: int | None

    def __post_init__(self) -> None:
        self._config = self.steps.config
        self._schedule = self.record.schedule
        self._counters = Counter(self.record.counters)
        self._source_losses = SourceLosses(self.loader.mixture.names, self.steps.model.weight, self.record.source_sums)
        self._unchecked: list[Outcome] = []
        self._most_queued = 2

    def run(self, stop: StopRequest) -> Figures:
        """Train to the last step or to a stop, and return the last figures logged."""
        config, last = self._config, self._config.train.steps
        with contextlib.ExitStack() as stack:
            log = MetricsLog(self.folder, self.step, tensorboard=config.log.tensorboard)
            stack.callback(log.close)
            saver = stack.enter_context(contextlib.closing(Saver(self.folder, config.checkpoint)))
            progress = stack.enter_context(contextlib.closing(Progress(self.step, last)))
            batches = stack.enter_context(
                self.loader.prefetched(self.loader.training(self.step + 1, last), self._place)
            )
            self.meter.restart()
            while self.step < last and stop.by is None:
                asked = time.perf_counter()
                batch, counters = next(batches)
                self.meter.add_step(counters["tokens"], input_wait=time.perf_counter() - asked)
                self._counters.update(counters)
                self._update(batch)
                progress.advance()

                validating = self.step == last or self._is_multiple_of(config.eval.every)
                if validating or self.step == self.record.origin.step + 1 or self._is_multiple_of(config.log.every):
                    log.write(self._figures(validating))
                    progress.show(log.latest)
                # After the log, so that a kill between the two cannot leave a saved step unlogged.
                if saver.is_due(self.step):
                    self._save(saver)
            self._save(saver)
        return log.latest

    def _place(self, batch: HostBatch) -> tuple[dict[str, Array], dict[str, int]]:
        return place_batch(batch.arrays, self.steps.mesh), {
            "tokens": real_tokens(batch.arrays),
            **batch.counters,
        }

    def _is_multiple_of(self, every: int | None) -> bool:
        return every is not None and self.step % every == 0

    def _update(self, batch: dict[str, Array]) -> None:
        self.step += 1
        self.state, outcome = self.steps.update(self.state, batch, self._schedule(self.step))
        self._unchecked.append(outcome)
        if len(self._unchecked) > self._most_queued:
            # An old step, with newer ones behind it, so the device does not fall idle.
            self._unchecked[-1 - self._most_queued].grad_norm.block_until_ready()

    def _figures(self, validating: bool) -> Figures:
        figures = {"step": self.step, **self._check_outcomes(), "learning_rate": self._schedule(self.step)}
        figures |= self.meter.read() | self._counters
        figures |= self._source_losses.take()
        figures |= {named("epoch", name): epochs for name, epochs in self.loader.epochs_after(self.step).items()}
        self._most_queued = max(2, int(_MOST_SECONDS_QUEUED / figures["step_seconds"]))
        if validating:
            held_out = validate(self.steps, self.loader, self.state.params)
            for key in (named("loss", name) for name in self.loader.validation_windows):
                if not math.isfinite(held_out[key]):
                    raise self._diverged(f"the validation {key} is {held_out[key]} after step {self.step}")
            figures |= {f"validation_{name}": value for name, value in held_out.items()}
        self.meter.restart()
        return figures

    def _check_outcomes(self) -> Figures:
        """Wait for the queued steps, stop at the first that is not finite, and return the last one's figures."""
        outcomes, self._unchecked = jax.device_get(self._unchecked), []
        figures: Figures = {}
        for step, outcome in enumerate(outcomes, self.step - len(outcomes) + 1):
            figures = figures_of([outcome.sums], self.steps.model.weight) | {"grad_norm": float(outcome.grad_norm)}
            self._source_losses.add(outcome.sums)
            for name in ("loss", "grad_norm"):
                if not math.isfinite(figures[name]):
                    raise self._diverged(f"{name} is {figures[name]} at step {step}")
        return figures

    def _save(self, saver: Saver) -> None:
        if self.saved_step == self.step:
            return
        self._check_outcomes()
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
