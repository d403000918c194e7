"""Generation by block diffusion: denoise one block against the KV cache, add it to the cache, and go on to the next."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from blankverse.checkpoint.trained import TrainedModel
from blankverse.data_pipeline.tokenizers.tokenizer import Ids
from blankverse.errors import UserError
from blankverse.inference.device_model import next_power_of_two, pad_rows, to_host
from blankverse.inference.diffusion_samplers import Rows, draft_text, plan_reveals, propose_token, unmask
from blankverse.inference.generator import TransformerGenerator
from blankverse.inference.kv_cache import Cache, DecodeOutput, Positions, empty_cache, run_cached
from blankverse.inference.request import Generation, GenerationProgress, OnProgress, Precision, Request
from blankverse.inference.text import Completion
from blankverse.inference.token_sampler import TokenSampler, row_keys
from blankverse.models.embeddings import Tokens
from blankverse.models.logits import Logits, keys_at
from blankverse.models.parameters import Params
from blankverse.models.weights import padded_vocab
from blankverse.objectives.device_half import gather_columns

_MAX_PREFILL_CHUNK = 256


class BlockState(NamedTuple):
    cache: Cache
    last: Float[Array, "batch 1 width"]
    """The state of the last clean token, from which a shifted model predicts the next block's first."""


class BlockDiffusionGenerator(TransformerGenerator):
    caches_encoder = True

    def __init__(self, trained: TrainedModel, dtype: Precision) -> None:
        super().__init__(trained, dtype)
        tokenizer = self.codec.tokenizer
        self._size = self.device_model.abstract_model.module.block_size
        self._mask, self._end = tokenizer["mask"], tokenizer["sep"]
        self._is_allowed = np.isin(np.arange(padded_vocab(self.vocab_size)), [*tokenizer.ordinary_ids, self._end])
        self._jit_commit = jax.jit(self._commit, donate_argnames="state")
        self._jit_propose = jax.jit(self._propose, donate_argnames="state")

    def __call__(
        self, prompts: Sequence[str], suffixes: Sequence[str] | None, request: Request, on_progress: OnProgress | None
    ) -> list[Generation]:
        request.refuse("speculative", "block_length", since=f"{self.name} was trained on blocks of {self._size}")
        rows = [np.concatenate([self.codec.opening, self.codec.encode_prompt(prompt)]) for prompt in prompts]
        if suffixes is not None or any(self._mask in row for row in rows):
            raise UserError(f"{self.name} writes from left to right, so it takes no --suffix and fills no masks.")
        limits = [self.new_token_limit(len(row), request) for row in rows]
        completions = [
            Completion(self.codec, {self._end}, request.stop, limit, continues=bool(prompt))
            for prompt, limit in zip(prompts, limits, strict=True)
        ]
        passes = np.zeros(len(rows), int)
        for drafts in self._passes(rows, max(count for count, _ in limits), request):
            is_complete = not any(self._mask in draft for draft in drafts)
            for row in [row for row, completion in enumerate(completions) if completion.finish is None]:
                passes[row] += 1
                if is_complete:
                    completions[row].add(drafts[row])
                if on_progress is not None:
                    text = completions[row].text + ("" if is_complete else draft_text(self.codec, drafts[row]))
                    on_progress(GenerationProgress(row, text, is_draft=True))
            if all(completion.finish for completion in completions):
                break
        return [
            Generation(completion.text, completion.ids, completion.finish or "length", int(count))
            for completion, count in zip(completions, passes, strict=True)
        ]

    def _passes(self, prompts: Sequence[Ids], max_new_tokens: int, request: Request) -> Iterator[list[list[int]]]:
        """Yield the new tokens of each row's current block after every denoising pass, block after block."""
        params, size = self.device_model.params, self._size
        lengths = np.array(list(map(len, prompts)))
        state = self.prefill(prompts, next_power_of_two(int(lengths.max()) + max_new_tokens + size))
        sampling = TokenSampler.from_request(request, by_default=True), np.uint32(request.seed)
        rngs = [np.random.default_rng([request.seed, row]) for row in range(len(prompts))]
        # A prompt's last tokens may be the clean start of the first block.
        positions = (lengths // size * size)[:, None] + np.arange(size)
        is_free = positions >= lengths[:, None]
        tails = [prompt[len(prompt) // size * size :] for prompt in prompts]
        block = np.where(is_free, self._mask, pad_rows(tails, size))

        def propose(positions: Rows, ids: Rows, columns: Rows, step: int) -> Any:
            nonlocal state
            state, proposals = self._jit_propose(params, state, ids, positions, columns, sampling, step)
            return to_host(proposals)

        while True:
            plans = [
                plan_reveals(np.flatnonzero(free), request.sampler or "random", request.steps or size, None, rng)
                for free, rng in zip(is_free, rngs, strict=True)
            ]
            for ids in unmask(functools.partial(propose, positions), block, is_free, plans):
                yield [row[free].tolist() for row, free in zip(ids, is_free, strict=True)]
            state = self._jit_commit(params, state, ids, positions)
            positions, is_free, block = positions + size, np.ones_like(is_free), np.full_like(block, self._mask)

    def prefill(self, prompts: Sequence[Ids], slots: int) -> BlockState:
        """Cache the whole blocks of each prompt."""
        model, size = self.device_model, self._size
        stack = model.abstract_model.module.backbone.encoder
        last = jnp.zeros((len(prompts), 1, stack.config.width), model.context.dtype)
        state = BlockState(empty_cache(stack, len(prompts), slots, model.context), last)
        ends = np.array([len(prompt) // size * size for prompt in prompts])
        chunk = size * min(next_power_of_two(max(1, int(ends.max()) // size)), max(1, _MAX_PREFILL_CHUNK // size))
        ids = pad_rows(prompts, max(map(len, prompts)) + chunk)
        for start in range(0, ends.max(), chunk):
            columns = start + np.arange(chunk)
            positions = np.where(columns < ends[:, None], columns, -1)
            state = self._jit_commit(model.params, state, ids[:, columns], positions)
        return state

    def predict(
        self, params: Params, state: BlockState, ids: Array, positions: Positions, columns: Int[Array, "batch columns"]
    ) -> tuple[BlockState, Logits]:
        """Return the logits at some columns of a noisy block. Its keys stay in the cache until they are overwritten."""
        model = self.device_model.bind(params)
        _, hidden, cache = self._run(model, state, ids, positions)
        if model.shift:
            hidden = jnp.concatenate([state.last, hidden[:, :-1]], axis=1)
        return state._replace(cache=cache), model.head(gather_columns(hidden, columns), model.backbone.embeddings)

    def _propose(
        self,
        params: Params,
        state: BlockState,
        ids: Array,
        positions: Positions,
        columns: Array,
        sampling: tuple[TokenSampler, Array],
        step: Array,
    ) -> tuple[BlockState, tuple[Array, Array]]:
        (sampler, seed), (state, logits) = sampling, self.predict(params, state, ids, positions, columns)
        keys = keys_at(row_keys(seed, jnp.full(len(ids), step)), positions[:, :1] + columns)
        allowed = logits.only(lambda _: jnp.asarray(self._is_allowed))
        return state, allowed.map(functools.partial(propose_token, sampler), keys)

    def _commit(self, params: Params, state: BlockState, ids: Array, positions: Positions) -> BlockState:
        """Add clean blocks to the cache. Negative positions are padding."""
        _, hidden, cache = self._run(self.device_model.bind(params), state, ids, positions)
        last = gather_columns(hidden, positions.argmax(axis=1, keepdims=True))
        return BlockState(cache, jnp.where(positions[:, :1, None] >= 0, last, state.last))

    def _run(self, model: Any, state: BlockState, ids: Array, positions: Positions) -> DecodeOutput:
        context, block_ends = self.device_model.context, (positions // self._size + 1) * self._size
        x = model.backbone.embeddings(Tokens(ids, jnp.ones_like(ids), jnp.maximum(positions, 0)), context)
        return run_cached(model.backbone.encoder, x, positions, state.cache, context, visible_to=block_ends)
