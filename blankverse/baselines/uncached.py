"""Generation with models that have no attention, and so no KV cache: n-grams, Bengio's network and ELMo."""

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
def _sample(sampler: TokenSampler, logits: jax.Array, seed: int, positions: jax.Array, row: int) -> jax.Array:
    return sampler.choose(logits, row_keys(seed, positions)[row])


class UncachedGenerator:
    """Generates one token at a time, by calling `next_logits` with the whole document so far."""

    def __init__(self, tokenizer: Tokenizer, next_logits: Callable[[Ids], np.ndarray | jax.Array]) -> None:
        self._codec, self._next_logits = TextCodec(tokenizer, ((), ())), next_logits

    def __call__(
        self, prompts: Sequence[str], suffixes: Sequence[str] | None, request: Request, on_progress: OnProgress | None
    ) -> list[Generation]:
        request.refuse("speculative", "sampler", "steps", "block_length", since="this model is autoregressive")
        if suffixes is not None:
            raise UserError("--suffix has no use here, since this model reads from left to right. Leave it out.")
        codec, sampler = self._codec, TokenSampler.from_request(request)
        limit, eos = request.max_new_tokens or DEFAULT_NEW_TOKENS, codec.tokenizer["eos"]
        results = []
        for row, prompt in enumerate(prompts):
            prompt_ids = codec.tokenizer.encode(prompt)
            completion = Completion(codec, [eos], request.stop, (limit, "length"), continues=bool(prompt))
            while completion.finish is None:
                logits = self._next_logits(np.array([*prompt_ids, *completion.ids], np.int32))
                positions = np.full(len(prompts), len(completion.ids))
                completion.add([int(_sample(sampler, logits, np.uint32(request.seed), positions, row))])
                if on_progress is not None:
                    on_progress(GenerationProgress(row, completion.text, False))
            results.append(Generation(completion.text, completion.ids, completion.finish, len(completion.ids)))
        return results


def make_baseline_generator(model: Ngrams | WordVectors) -> UncachedGenerator:
    if isinstance(model, WordVectors):
        raise UserError("word vectors cannot generate text. `blankverse neighbours` lists the words nearest to a word.")
    return UncachedGenerator(model.tokenizer, model.next_log_probs)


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
