"""Training word2vec. Its batches come from the trainer's loader, so it resumes exactly, like any other run."""

import contextlib
import dataclasses
import functools
import logging
import math
import time
from collections import Counter
from collections.abc import Iterable, Mapping

import jax
import numpy as np
from jaxtyping import Int

from blankverse.baselines.runs import BaselineRun, DocumentBatch, SavedState
from blankverse.baselines.settings import Baseline
from blankverse.baselines.word2vec.batches import CenterBatcher
from blankverse.baselines.word2vec.descent import EmbeddingTables, build_huffman_paths, sgd_step
from blankverse.checkpoint.manager import CheckpointManager
from blankverse.configs.data import UNNAMED
from blankverse.configs.defaults import with_values
from blankverse.configs.resume import check_resumable
from blankverse.data_pipeline.batches import HostBatch
from blankverse.data_pipeline.loader import Loader
from blankverse.distributed.preemption import StopRequest, catch_stop_signals
from blankverse.errors import RunError, UserError
from blankverse.trainer.compilation_cache import use_compilation_cache
from blankverse.trainer.loggers import MetricsLog
from blankverse.trainer.metrics import Metrics, metric_key
from blankverse.trainer.progress import TrainingProgress
from blankverse.trainer.schedule import LearningRateSchedule, describe_extension
from blankverse.trainer.train import TrainResult

logger = logging.getLogger(__name__)

_TOKENS_PER_READ = 2**24


class Word2Vec:
    """The two embedding tables, with the Huffman tree and the sampling distributions that the word counts determine."""

    def __init__(self, baseline: Baseline, counts: Int[np.ndarray, " words"], arrays: Mapping[str, np.ndarray]) -> None:
        config, settings = baseline.config, baseline.settings
        self.counts, self.batcher = counts, CenterBatcher(settings, counts, config.data.seq_len)
        self._paths = jax.device_put(build_huffman_paths(counts)) if settings.output == "hierarchical" else None
        self._step = functools.partial(sgd_step, window=settings.window, is_cbow=settings.is_cbow)
        if arrays:
            self._tables = EmbeddingTables(*(jax.numpy.array(arrays[name]) for name in EmbeddingTables._fields))
        else:
            self._tables = EmbeddingTables.initialize(len(counts), settings.width, config.run.seed)

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: np.array(table) for name, table in self._tables._asdict().items()} | {"counts": self.counts}

    def train_step(self, batch: HostBatch, rate: float) -> np.ndarray:
        """Update the tables, and return the sum and the number of the losses."""
        arrays = {name: batch.arrays[name] for name in self.batcher.fields}
        self._tables, sums = self._step(self._tables, arrays, rate, self._paths)
        return np.array(sums, float)

    def evaluate(self, batches: Iterable[HostBatch]) -> np.ndarray:
        """Return the sum and the number of the losses, without changing the tables."""
        return sum((self.train_step(batch, 0.0) for batch in batches), np.zeros(2))


def use_cpu() -> contextlib.AbstractContextManager[object]:
    """Compute on the CPU, since a long chain of tiny products is slower on an accelerator."""
    return jax.default_device(jax.local_devices(backend="cpu")[0])


def train(baseline: Baseline) -> TrainResult:
    run = BaselineRun.open(baseline)
    config, settings = run.config, baseline.settings
    use_compilation_cache(config.run.cache_dir)
    counts = _count_words(run)
    batcher, rows = CenterBatcher(settings, counts, config.data.seq_len), config.train.batch_size
    loader = Loader(config.data, run.stores, batcher, batch_size=rows, seed=config.run.seed, origin=run.origin)
    if settings.epochs is not None:
        steps = math.ceil(settings.epochs * len(loader.train_rows[UNNAMED]) / rows)
        config = with_values(config, {"train.steps": steps})
    run = dataclasses.replace(run, config=config, origin=loader.mixture.origin)
    if run.resumed is not None:
        check_resumable(run.resumed.config, config, run.saved_steps[-1], settings, but=["objective.epochs"])
    logger.info(
        f"Model: {config.objective.name}, {np.count_nonzero(counts):,} words; {config.train.steps:,} steps, "
        f"{loader.epochs_after(config.train.steps)[UNNAMED]:.3g} epochs"
    )
    with use_cpu(), catch_stop_signals() as stop, run.lock() as saved:
        loop = _Loop(run, Word2Vec(baseline, counts, saved.arrays if saved else {}), loader, saved)
        latest = loop.run(stop)
    return TrainResult(run.folder.path, loop.step, latest, stop.by if loop.step < config.train.steps else None)


def _count_words(run: BaselineRun) -> Int[np.ndarray, " words"]:
    counts, store = np.zeros(len(run.tokenizer), np.int64), run.stores[UNNAMED]
    for first, end in run.split.trained:
        for start in range(first, end, _TOKENS_PER_READ):
            ids = DocumentBatch.read(store, [(start, min(start + _TOKENS_PER_READ, end))]).ids
            counts += np.bincount(ids, minlength=len(counts))
    counts[list(run.tokenizer.special.values())] = 0
    if np.count_nonzero(counts) < 2:
        raise UserError(
            f"the text to train on has {np.count_nonzero(counts)} known word(s), and word2vec needs two. "
            "Lower data.min_count, or use more text."
        )
    return counts


class _Loop:
    def __init__(self, run: BaselineRun, model: Word2Vec, loader: Loader, saved: SavedState | None) -> None:
        self._run, self._model, self._loader = run, model, loader
        self._schedule = LearningRateSchedule(run.config)
        self.step = self._saved_step = saved.step if saved else 0
        self._counters = Counter(saved.metadata.counters if saved else {})
        if saved is not None and run.config.train.steps > saved.metadata.config.train.steps:
            before = LearningRateSchedule.from_metadata(saved.metadata)
            logger.info(describe_extension(before, self._schedule, saved.step))

    def run(self, stop: StopRequest) -> Metrics:
        config, last, folder = self._run.config, self._run.config.train.steps, self._run.folder
        with (
            contextlib.closing(MetricsLog(folder, self.step, config)) as log,
            contextlib.closing(CheckpointManager(folder, config.checkpoint)) as checkpoints,
            contextlib.closing(TrainingProgress(self.step, last, None, is_shown=True)) as progress,
            self._loader.prefetch(self._loader.training(self.step + 1, last), lambda batch: batch) as batches,
        ):
            since = time.perf_counter(), self.step, self._counters["tokens"]
            while self.step < last and stop.by is None:
                self.step, batch = self.step + 1, next(batches)
                total, count = self._model.train_step(batch, self._schedule(self.step))
                if not math.isfinite(total):
                    raise RunError(
                        f"the loss is {total} at step {self.step}, so the run has stopped. "
                        "Try a lower optimizer.learning_rate in a new run.dir."
                    )
                self._counters.update(batch.counters)
                progress.advance()
                validates = self.step == last or self.step % (config.eval.every or last) == 0
                if validates or self.step == 1 or self.step % config.log.every == 0:
                    metrics = self._collect_metrics(total / max(count, 1), *since)
                    if validates:
                        metrics |= self._validate()
                    progress.show(metrics)
                    log.write(metrics)
                    since = time.perf_counter(), self.step, self._counters["tokens"]
                checkpoints.check()
                if checkpoints.is_due(self.step) or checkpoints.is_overdue():
                    self._save(checkpoints, log)
            self._save(checkpoints, log)
            return log.latest

    def _collect_metrics(self, loss: float, start_time: float, step: int, tokens: int) -> Metrics:
        seconds = time.perf_counter() - start_time
        return {
            "step": self.step,
            "loss": loss,
            "learning_rate": self._schedule(self.step),
            "step_seconds": seconds / (self.step - step),
            "tokens_per_second": (self._counters["tokens"] - tokens) / seconds,
            "epoch": self._loader.epochs_after(self.step)[UNNAMED],
            **self._counters,
        }

    def _validate(self) -> Metrics:
        datasets = self._loader.validation(self._run.config.eval.max_rows)
        sums = {name: self._model.evaluate(batches) for name, batches in datasets.items()}
        return {metric_key("validation_loss", name): total / count for name, (total, count) in sums.items() if count}

    def _save(self, checkpoints: CheckpointManager, log: MetricsLog) -> None:
        if self._saved_step != self.step:
            log.flush()
            checkpoints.save(self.step, {"params": self._model.arrays()}, self._run.make_metadata(**self._counters))
            self._saved_step = self.step
