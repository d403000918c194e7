"""Each token's chance after those before it, from n-grams or from any network that reads from left to right."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from blankverse.baselines.dispatch import load_ngrams
from blankverse.baselines.ngram.model import framed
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


class TokenLogProbs(NamedTuple):
    logs: Float[np.ndarray, " tokens"]
    ranks: Int[np.ndarray, " tokens"]
    """Among the ordinary tokens, from 1. Of two that tie, the lower id comes first."""


class LogProbScorer:
    """Each document is read after a BOS."""

    def __init__(self, source: PretrainedModel, overrides: Sequence[str] = ()) -> None:
        self.name = source.name
        self._ngrams = load_ngrams(source) if is_baseline(source.config) else None
        if self._ngrams is not None:
            self.tokenizer = self._ngrams.tokenizer
            return
        config = inference_config(source, (), overrides)
        model = Objective.of(config).device_half(source.vocab_size)
        if not isinstance(model, NextTokenModel) or source.is_prefix_decoder:
            raise UserError(f"{source.name} gives no text a chance from left to right. Use a causal model or n-grams.")
        self._runner = (
            make_plain_runner(source, config) if model.task in OBJECTIVE_OF_TASK else Runner(source, config, model)
        )
        self.tokenizer = source.tokenizer_for(Objective.of(self._runner.config))

    def log_chances(self, documents: Sequence[Ids]) -> Float[np.ndarray, " tokens"]:
        """Of all the documents' tokens, end to end."""
        if self._ngrams is None:
            return self._from_network(documents).logs
        text = framed(np.concatenate(documents), list(map(len, documents)), self.tokenizer, ends=False)
        return self._ngrams.log_chances(text)

    def ranks(self, document: Ids) -> Int[np.ndarray, " tokens"]:
        if self._ngrams is None:
            return self._from_network([document]).ranks
        ordinary = self.tokenizer.ordinary_ids
        logs = (self._ngrams.next_log_chances(document[:at]) for at in range(len(document)))
        return np.array(
            [_rank(own[ordinary], ordinary, own[one], one) for own, one in zip(logs, document, strict=True)]
        )

    def _from_network(self, documents: Sequence[Ids]) -> TokenLogProbs:
        runner, ordinary = self._runner, self.tokenizer.ordinary_ids
        length, rows = runner.config.data.seq_len, runner.config.train.batch_size

        def of_target(logits: Array, target: Array) -> tuple[Array, Array]:
            return jax.nn.log_softmax(logits)[target], _rank(logits[ordinary], ordinary, logits[target], target)

        def forward(model: Any, batch: Batch, context: Context) -> tuple[Array, ...]:
            logits = model.next_token_logits(tokens_of(batch), context)
            scored = (batch["segments"] > 0) & (batch["targets"] != NO_TOKEN)
            return *logits.map(of_target, jnp.maximum(batch["targets"], 0)), scored

        sequences = (np.append(self.tokenizer["bos"], ids) for ids in documents)
        batches = pack_windows(
            (piece for ids in sequences for piece in sliding_windows(ids, length, length // 2)), rows, length
        )
        steps = runner.steps(dict.fromkeys(("inputs", "segments", "positions", "targets"), Field((length,))))
        outputs = runner.run_batches(steps, steps.compile_forward(forward), batches)
        logs, ranks = zip(*((logs[scored], ranks[scored]) for logs, ranks, scored in outputs), strict=True)
        return TokenLogProbs(np.concatenate(logs).astype(float), np.concatenate(ranks))


def _rank(scores: Any, ids: Ids, own: Any, target: Any) -> Any:
    return 1 + ((scores > own) | ((scores == own) & (ids < target))).sum()
