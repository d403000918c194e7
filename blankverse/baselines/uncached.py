"""Generating with a model that has no attention, and so no cache: n-grams, Bengio's network and ELMo's forward half."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np

from blankverse.baselines.ngram.model import Ngrams
from blankverse.baselines.word2vec.vectors import WordVectors
from blankverse.checkpoint.trained import TrainedModel
from blankverse.data_pipeline.tokenizers.tokenizer import Ids, Tokenizer
from blankverse.errors import UserError
from blankverse.inference.device_model import DeviceModel, rows_to_tokens
from blankverse.inference.generator import DEFAULT_NEW_TOKENS
from blankverse.inference.request import Generation, GenerationProgress, OnProgress, Precision, Request
from blankverse.inference.text import Completion, TextCodec
from blankverse.inference.token_sampler import TokenSampler, row_keys
from blankverse.models.embeddings import Tokens
from blankverse.models.parameters import AbstractModel, Params


@jax.jit
def _chosen(sampling: TokenSampler, logits: jax.Array, seed: int, places: jax.Array, row: int) -> jax.Array:
    return sampling.choose(logits, row_keys(seed, places)[row])


class UncachedGenerator:
    def __init__(self, tokenizer: Tokenizer, next_logits: Callable[[Ids], np.ndarray | jax.Array]) -> None:
        """`next_logits` is given the beginning of a document."""
        self._texts, self._next_logits = TextCodec(tokenizer, ((), ())), next_logits

    def __call__(
        self, prompts: Sequence[str], suffixes: Sequence[str] | None, request: Request, on_progress: OnProgress | None
    ) -> list[Generation]:
        request.refuse("speculative", "sampler", "steps", "block_length", since="this model writes a token at a time")
        if suffixes is not None:
            raise UserError("--suffix has no use here, since this model reads from left to right. Leave it out.")
        texts, sampling, results = self._texts, TokenSampler.from_request(request), []
        ends, limit = [texts.tokenizer["eos"]], request.max_new_tokens or DEFAULT_NEW_TOKENS
        for row, prompt in enumerate(prompts):
            given = texts.tokenizer.encode(prompt)
            written = Completion(texts, ends, request.stop, (limit, "length"), continues=bool(prompt))
            while written.finish is None:
                logits = self._next_logits(np.array([*given, *written.ids], np.int32))
                places = np.full(len(prompts), len(written.ids))
                written.add([int(_chosen(sampling, logits, np.uint32(request.seed), places, row))])
                if on_progress is not None:
                    on_progress(GenerationProgress(row, written.text, False))
            results.append(Generation(written.text, written.ids, written.finish, len(written.ids)))
        return results


def make_baseline_generator(model: Ngrams | WordVectors) -> UncachedGenerator:
    if isinstance(model, WordVectors):
        raise UserError("word vectors cannot generate text. `blankverse neighbours` lists the words nearest to a word.")
    return UncachedGenerator(model.tokenizer, model.next_log_chances)


def make_network_generator(trained: TrainedModel, dtype: Precision) -> UncachedGenerator:
    model = DeviceModel(AbstractModel(trained.pretrained.model), trained.params, dtype)
    bos, seq_len = trained.tokenizer["bos"], trained.config.data.seq_len

    @jax.jit
    def logits_at(params: Params, tokens: Tokens, column: int) -> jax.Array:
        logits = model.bind(params).next_token_logits(tokens, model.context)
        return dataclasses.replace(logits, hidden=logits.hidden[0, column]).dense()

    def next_logits(document: Ids) -> jax.Array:
        row = np.append(bos, document)[-seq_len:]
        return logits_at(model.params, rows_to_tokens([row]), len(row) - 1)

    return UncachedGenerator(trained.tokenizer, next_logits)
