"""The compiled loop of autoregressive decoding: prefill the KV cache, then run one forward pass per round."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from blankverse.data_pipeline.tokenizers.tokenizer import Ids
from blankverse.inference import speculative
from blankverse.inference.device_model import (
    DeviceModel,
    bucket_length,
    next_power_of_two,
    pad_rows,
    rows_to_tokens,
    to_host,
)
from blankverse.inference.kv_cache import Cache, DecodeOutput, EncoderOutput, Positions, empty_cache, run_cached
from blankverse.inference.speculative import DraftState, put, take
from blankverse.inference.token_sampler import TokenSampler, row_keys
from blankverse.models.embeddings import Tokens
from blankverse.models.parameters import Params

_MAX_PREFILL_CHUNK = 256
"""A prompt is prefilled in chunks, which bounds the memory of its attention scores."""
_MIN_CACHE_SLOTS = 64
_Sampling = tuple[TokenSampler, Array]
"""A sampler and its seed."""


class DecodeRound(NamedTuple):
    tokens: Int[Array, "batch max_tokens"]
    counts: Int[Array, " batch"]
    """The number of new tokens in each row. Only speculative decoding yields more than one."""


class _DecodeState(NamedTuple):
    ids: Int[Array, "batch slots"]
    lengths: Int[Array, " batch"]
    """The number of tokens in each row. The last of them is not in the cache yet."""
    cache: Cache
    source: EncoderOutput | None
    draft: DraftState | None


class DecodeLoop:
    def __init__(self, model: DeviceModel, *, is_prefix_decoder: bool) -> None:
        self._model, self._context = model, model.context
        self._is_prefix_decoder = is_prefix_decoder
        self._jit_initialize = jax.jit(self._initialize, static_argnames="drafts")
        self._jit_prefill = jax.jit(self._prefill, static_argnames="size", donate_argnames="state")
        self._jit_decode = jax.jit(self._decode, donate_argnames="state")

    def rounds(
        self,
        prompts: Sequence[Ids],
        sources: Sequence[Ids] | None,
        max_new_tokens: int,
        sampler: TokenSampler,
        seed: int,
        *,
        drafts: bool,
        forced: Sequence[int] | int = 0,
    ) -> Iterator[DecodeRound]:
        """Yield rounds until every row has `max_new_tokens`. Shapes are rounded up, so that few are compiled.

        `prompts` begin the decoder's rows, and `sources` are the encoder's inputs, if there is an encoder. `drafts`
        turns on speculative decoding, which needs a `Drafter`. The last `forced` tokens of each prompt belong to its
        answer, so a prefix decoder reads them causally.
        """
        params, lengths = self._model.params, np.array(list(map(len, prompts)), np.int32)
        longest = int(lengths.max())
        spare = len(self._model.abstract_model.module.draft_stacks) if drafts else 0
        slots = next_power_of_two(max(longest + max_new_tokens + spare, _MIN_CACHE_SLOTS))
        source = None if sources is None else rows_to_tokens(sources)
        state = self._jit_initialize(params, pad_rows(prompts, slots), lengths, source, drafts=drafts)
        size = 1 if sources is not None else bucket_length(longest)
        size = size if self._is_prefix_decoder else min(size, _MAX_PREFILL_CHUNK)
        sampling = jax.device_put((sampler, np.uint32(seed)))
        prefix_lengths = lengths - np.array(forced, np.int32) if self._is_prefix_decoder else None
        for start in range(0, longest, size):
            state, pending = self._jit_prefill(params, state, start, prefix_lengths, sampling, size=size)
        for _ in range(max_new_tokens - 1):
            # Queue the next round first, so that it runs while the caller handles this one.
            state, following = self._jit_decode(params, state, sampling)
            yield to_host(pending)
            pending = following
        yield to_host(pending)

    def _initialize(
        self, params: Params, ids: Array, lengths: Array, tokens: Tokens | None, drafts: bool
    ) -> _DecodeState:
        model, context = self._model.bind(params), self._context
        rows, slots = ids.shape
        stack, source = model.backbone.decoder, None
        cache = empty_cache(stack, rows, slots, context)
        if tokens is not None:
            states = model.backbone.encoder(model.backbone.embeddings(tokens, context), tokens, context)
            source = EncoderOutput(tokens.segments.sum(axis=1))
            # A pass over padding, to fill the cache with the keys and values of cross-attention.
            x, nowhere = jnp.zeros((rows, 1, stack.config.embedding_size), context.dtype), jnp.full((rows, 1), -1)
            cache = run_cached(stack, x, nowhere, cache, context, source=source._replace(states=states)).cache
        draft = DraftState.empty(model, rows, slots, context) if drafts else None
        return _DecodeState(ids, lengths + 1, cache, source, draft)

    def _prefill(
        self, params: Params, state: _DecodeState, start: Array, prefixes: Array | None, sampling: _Sampling, size: int
    ) -> tuple[_DecodeState, DecodeRound]:
        """Run one chunk of the prompts. A row whose prompt ends in this chunk gets its first new token."""
        sampler, seed = sampling
        model, ends = self._model.bind(params), state.lengths[:, None] - 1
        positions = jnp.broadcast_to(start + jnp.arange(size), (len(ends), size))
        state, decoded = self._forward(model, state, positions, prefixes)
        logits = model.head(take(decoded.output, ends - 1 - start), model.backbone.target_embeddings).dense()
        chosen = jax.vmap(sampler.choose)(logits[:, 0], row_keys(seed, ends[:, 0]))
        first = jnp.where((start < ends) & (ends <= start + size), chosen[:, None], take(state.ids, ends))
        state = state._replace(ids=put(state.ids, ends, first))
        if state.draft is not None:
            state = state._replace(draft=state.draft.run(model, state.ids, positions, self._context)[0])
        return state, DecodeRound(first, jnp.ones_like(state.lengths))

    def _decode(self, params: Params, state: _DecodeState, sampling: _Sampling) -> tuple[_DecodeState, DecodeRound]:
        model, (sampler, seed) = self._model.bind(params), sampling
        last, keys = state.lengths[:, None] - 1, row_keys(seed, state.lengths)
        if state.draft is None:
            state, decoded = self._forward(model, state, last)
            logits = model.head(decoded.output, model.backbone.target_embeddings).dense()
            chosen = jax.vmap(sampler.choose)(logits[:, 0], keys)
            kept, span = jnp.zeros_like(state.lengths), last
        else:
            span = last + jnp.arange(len(model.draft_stacks) + 1)
            keys = jax.vmap(functools.partial(jax.random.split, num=span.shape[1]), out_axes=1)(keys)
            recent = last + jnp.arange(-speculative.stale_positions(model), 0)
            draft, ids, proposals = state.draft.run(model, state.ids, recent, self._context, (sampler, keys[1:]))
            state, decoded = self._forward(model, state._replace(ids=ids, draft=draft), span)
            logits = model.head(decoded.output, model.backbone.target_embeddings).dense()
            verify = jax.vmap(functools.partial(speculative.verify_drafts, sampler))
            kept, chosen = verify(logits, jnp.stack(proposals, axis=1), take(ids, span[:, 1:]), keys[0])
        ids = put(state.ids, last + 1 + kept[:, None], chosen[:, None])
        return state._replace(ids=ids, lengths=state.lengths + kept + 1), DecodeRound(take(ids, span + 1), kept + 1)

    def _forward(
        self, model: Any, state: _DecodeState, positions: Positions, prefix_lengths: Array | None = None
    ) -> tuple[_DecodeState, DecodeOutput]:
        x = model.backbone.target_embeddings(Tokens(take(state.ids, positions), positions, positions), self._context)
        stack, cache, source = model.backbone.decoder, state.cache, state.source
        visible_to = None if prefix_lengths is None else prefix_lengths[:, None]
        decoded = run_cached(stack, x, positions, cache, self._context, visible_to=visible_to, source=source)
        draft = state.draft and state.draft.record(model, decoded, positions)
        return state._replace(cache=decoded.cache, draft=draft), decoded
