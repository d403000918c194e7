"""`train` for an n-gram model. Its run has one step."""

import contextlib
import dataclasses
import logging
import math
import time

from blankverse.baselines.ngram.counts import fit
from blankverse.baselines.ngram.model import Ngrams, framed
from blankverse.baselines.runs import Documents, Run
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

_MOST_TOKENS = 2**30
_TOKENS_FOR_THE_LOSS = 2**17


def train(baseline: Baseline) -> TrainResult:
    run = Run.open(baseline)
    config = run.config
    if run.trained > _MOST_TOKENS:
        raise UserError(f"n-grams are counted in memory, on up to {_MOST_TOKENS:,} tokens. Give fewer data.files.")
    with run.held(config) as saved, contextlib.closing(MetricsLog(run.folder, int(bool(saved)), config)) as log:
        if saved is None:
            began = time.perf_counter()
            model = fit(_read_framed(run, UNNAMED, run.split.trained), run.tokenizer, baseline.settings)
            seconds, sizes = time.perf_counter() - began, [len(order.keys) - 1 for order in model.orders]
            figures = {"step": 1, "step_seconds": seconds, "tokens": run.trained, "ngrams": sum(sizes)}
            figures |= {"tokens_per_second": run.trained / seconds} | _losses(model, run)
            counted = ", ".join(f"{size:,} {n}-grams" for n, size in enumerate(sizes, 1))
            logger.info(f"Counted {counted} in {seconds:.1f} s")
            if "validation_loss" in figures:
                logger.info(f"Held-out perplexity: {math.exp(figures['validation_loss']):,.2f}")
            log.write(figures)
            log.flush()
            record = dataclasses.replace(run.record(config), counters={"tokens": run.trained})
            with contextlib.closing(CheckpointManager(run.folder, config.checkpoint)) as saver:
                saver.save(1, {"params": model.arrays()}, record)
    return TrainResult(run.folder.path, 1, log.latest, None)


def _read_framed(run: Run, name: str, ranges: TokenRanges) -> Ids:
    ids, lengths, is_ended = Documents.read(run.stores[name], ranges)
    return framed(ids, lengths, run.tokenizer, ends=is_ended)


def _losses(model: Ngrams, run: Run) -> Metrics:
    share = _TOKENS_FOR_THE_LOSS // len(run.split.trained)
    scored = {"loss": (UNNAMED, [(start, min(stop, start + share)) for start, stop in run.split.trained])}
    for name, store in run.stores.items():
        ranges = list(run.split.held_out) if name == UNNAMED else [(0, store.num_tokens)]
        scored[metric_key("validation_loss", name)] = name, ranges
    return {
        key: float(-model.log_chances(_read_framed(run, name, ranges)).mean())
        for key, (name, ranges) in scored.items()
        if ranges
    }
