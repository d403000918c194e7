"""The probability of each token given those before it, under an n-gram model or any left-to-right network."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from blankverse.baselines.dispatch import load_ngrams
from blankverse.baselines.ngram.model import frame_documents
from blankverse.baselines.settings import is_baseline
from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.data_pipeline.batches import Field
from blankverse.data_pipeline.rows import NO_TOKEN
from blankverse.data_pipeline.tokenizers.tokenizer import Ids
from blankverse.errors import UserError
from blankverse.evaluation.scorer import make_plain_runner
from blankverse.inference.runner import Runner, inference_config
from blankverse.models.context import Context
from blankverse.objectives.device_half import Batch, tokens_of
from blankverse.objectives.packing import pack_windows, sliding_windows
from blankverse.objectives.protocols import NextTokenModel
from blankverse.objectives.registry import OBJECTIVE_OF_TASK, Objective


class LogProbScorer:
    """Scores documents under a model. Each document is preceded by a BOS."""

    def __init__(self, source: PretrainedModel, overrides: Sequence[str] = ()) -> None:
        self.name = source.name
        self._ngrams = load_ngrams(source) if is_baseline(source.config) else None
        if self._ngrams is not None:
            self.tokenizer = self._ngrams.tokenizer
            return
        config = inference_config(source, (), overrides)
        model = Objective.of(config).device_half(source.vocab_size)
        if not isinstance(model, NextTokenModel) or source.is_prefix_decoder:
            raise UserError(f"{source.name} does not give left-to-right probabilities. Use a causal model or n-grams.")
        has_plain_form = model.task in OBJECTIVE_OF_TASK
        self._runner = make_plain_runner(source, config) if has_plain_form else Runner(source, config, model)
        self.tokenizer = source.extend_tokenizer(Objective.of(self._runner.config))

    def log_probs(self, documents: Sequence[Ids]) -> Float[np.ndarray, " tokens"]:
        """Return the log-probabilities of all the documents' tokens, concatenated."""
        if self._ngrams is None:
            return self._score_with_network(documents)[0]
        text = frame_documents(np.concatenate(documents), list(map(len, documents)), self.tokenizer, ends=False)
        return self._ngrams.log_probs(text)

    def ranks(self, document: Ids) -> Int[np.ndarray, " tokens"]:
        """Return each token's rank among the ordinary tokens, from 1. Ties go to the lower id."""
        if self._ngrams is None:
            return self._score_with_network([document])[1]
        ordinary = self.tokenizer.ordinary_ids
        ranks = []
        for position, target in enumerate(document):
            log_probs = self._ngrams.next_log_probs(document[:position])
            ranks.append(_rank(log_probs[ordinary], ordinary, log_probs[target], target))
        return np.array(ranks)

    def _score_with_network(self, documents: Sequence[Ids]) -> tuple[np.ndarray, np.ndarray]:
        """Return the log-probability and the rank of every token."""
        runner, ordinary = self._runner, self.tokenizer.ordinary_ids
        length, rows = runner.config.data.seq_len, runner.config.train.batch_size

        def score_target(logits: Array, target: Array) -> tuple[Array, Array]:
            return jax.nn.log_softmax(logits)[target], _rank(logits[ordinary], ordinary, logits[target], target)

        def forward(model: Any, batch: Batch, context: Context) -> tuple[Array, ...]:
            logits = model.next_token_logits(tokens_of(batch), context)
            scored = (batch["segments"] > 0) & (batch["targets"] != NO_TOKEN)
            return *logits.map(score_target, jnp.maximum(batch["targets"], 0)), scored

        sequences = (np.append(self.tokenizer["bos"], ids) for ids in documents)
        windows = (window for ids in sequences for window in sliding_windows(ids, length, length // 2))
        steps = runner.steps(dict.fromkeys(("inputs", "segments", "positions", "targets"), Field((length,))))
        outputs = runner.run_batches(steps, steps.compile_forward(forward), pack_windows(windows, rows, length))
        log_probs, ranks, scored = map(np.concatenate, zip(*outputs, strict=True))
        return log_probs[scored].astype(float), ranks[scored]


def _rank(scores: Any, ids: Ids, target_score: Any, target: Any) -> Any:
    return 1 + ((scores > target_score) | ((scores == target_score) & (ids < target))).sum()
