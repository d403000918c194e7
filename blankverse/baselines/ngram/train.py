"""Training an n-gram model, as a run of one step."""

import contextlib
import logging
import math
import time

from blankverse.baselines.ngram.counts import fit_ngrams
from blankverse.baselines.ngram.model import Ngrams, frame_documents
from blankverse.baselines.runs import BaselineRun, DocumentBatch
from blankverse.baselines.settings import Baseline
from blankverse.checkpoint.manager import CheckpointManager
from blankverse.configs.data import UNNAMED
from blankverse.data_pipeline.sampling.mixture import TokenRanges
from blankverse.data_pipeline.tokenizers.tokenizer import Ids
from blankverse.errors import UserError
from blankverse.trainer.loggers import MetricsLog
from blankverse.trainer.metrics import Metrics, metric_key
from blankverse.trainer.train import TrainResult

logger = logging.getLogger(__name__)

_MAX_TOKENS = 2**30
_TRAIN_LOSS_TOKENS = 2**17


def train(baseline: Baseline) -> TrainResult:
    run = BaselineRun.open(baseline)
    config = run.config
    if run.train_tokens > _MAX_TOKENS:
        raise UserError(f"n-grams are counted in memory, on up to {_MAX_TOKENS:,} tokens. Use fewer data.files.")
    with run.lock() as saved, contextlib.closing(MetricsLog(run.folder, int(bool(saved)), config)) as log:
        if saved is None:
            start_time = time.perf_counter()
            model = fit_ngrams(_read_framed(run, UNNAMED, run.split.trained), run.tokenizer, baseline.settings)
            seconds, sizes = time.perf_counter() - start_time, [len(order.keys) - 1 for order in model.orders]
            metrics = {"step": 1, "step_seconds": seconds, "tokens": run.train_tokens, "ngrams": sum(sizes)}
            metrics |= {"tokens_per_second": run.train_tokens / seconds} | _compute_losses(model, run)
            counted = ", ".join(f"{size:,} {n}-grams" for n, size in enumerate(sizes, 1))
            logger.info(f"Counted {counted} in {seconds:.1f} s")
            if "validation_loss" in metrics:
                logger.info(f"Held-out perplexity: {math.exp(metrics['validation_loss']):,.2f}")
            log.write(metrics)
            log.flush()
            with contextlib.closing(CheckpointManager(run.folder, config.checkpoint)) as checkpoints:
                checkpoints.save(1, {"params": model.arrays()}, run.make_metadata(tokens=run.train_tokens))
    return TrainResult(run.folder.path, 1, log.latest, None)


def _read_framed(run: BaselineRun, name: str, ranges: TokenRanges) -> Ids:
    ids, lengths, is_ended = DocumentBatch.read(run.stores[name], ranges)
    return frame_documents(ids, lengths, run.tokenizer, ends=is_ended)


def _compute_losses(model: Ngrams, run: BaselineRun) -> Metrics:
    per_range = _TRAIN_LOSS_TOKENS // len(run.split.trained)
    scored = {"loss": (UNNAMED, [(start, min(stop, start + per_range)) for start, stop in run.split.trained])}
    for name, store in run.stores.items():
        ranges = list(run.split.held_out) if name == UNNAMED else [(0, store.num_tokens)]
        scored[metric_key("validation_loss", name)] = name, ranges
    return {
        key: float(-model.log_probs(_read_framed(run, name, ranges)).mean())
        for key, (name, ranges) in scored.items()
        if ranges
    }
