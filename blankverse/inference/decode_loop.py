"""Decoding from left to right, a round at a time. A round is one pass through the model."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from blankverse.data_pipeline.tokenizers.tokenizer import Ids
from blankverse.inference import speculative
from blankverse.inference.device_model import DeviceModel, padded, power_of_two, rounded_up, rows_to_tokens
from blankverse.inference.kv_cache import Cache, DecodeOutput, EncoderOutput, Positions, empty_cache, run_cached
from blankverse.inference.speculative import Drafter, put, take
from blankverse.inference.token_sampler import TokenSampler, row_keys
from blankverse.models.embeddings import Tokens
from blankverse.models.parameters import Params

_LONGEST_CHUNK = 256
"""A prompt is read in chunks, which bounds the memory of its attention scores."""
_FEWEST_SLOTS = 64


class Round(NamedTuple):
    tokens: Int[Array, "batch most"]
    counts: Int[Array, " batch"]
    """How many of each row's are new."""


class _State(NamedTuple):
    ids: Int[Array, "batch slots"]
    lengths: Int[Array, " batch"]
    """Each row's last token is not in the cache yet."""
    cache: Cache
    source: EncoderOutput | None
    drafter: Drafter | None


class DecodeLoop:
    def __init__(self, placed: DeviceModel, *, reads_both_ways: bool) -> None:
        self._placed, self._context, self._reads_both_ways = placed, placed.context, reads_both_ways
        self._begin = jax.jit(self._initial, static_argnames="drafts")
        self._read = jax.jit(self._read_chunk, static_argnames="size", donate_argnames="state")
        self._advance = jax.jit(self._round, donate_argnames="state")

    def rounds(
        self,
        prompts: Sequence[Ids],
        sources: Sequence[Ids] | None,
        most: int,
        sampling: TokenSampler,
        seed: int,
        *,
        drafts: bool,
        forced: Sequence[int] | int = 0,
    ) -> Iterator[Round]:
        """Until each row has `most` new tokens. Shapes are rounded up, so that few are ever compiled.

        The last `forced` tokens of a prompt begin its answer, so a prefix decoder reads them from left to right.
        """
        params, lengths = self._placed.params, np.array(list(map(len, prompts)), np.int32)
        longest, spare = int(lengths.max()), self._placed.abstract_model.module.settings.depth if drafts else 0
        slots = power_of_two(max(longest + most + spare, _FEWEST_SLOTS))
        source = None if sources is None else rows_to_tokens(sources)
        state = self._begin(params, padded(prompts, slots), lengths, source, drafts=drafts)
        size = 1 if sources is not None else rounded_up(longest)
        size = size if self._reads_both_ways else min(size, _LONGEST_CHUNK)
        drawing = jax.device_put((sampling, np.uint32(seed)))
        prefix_lengths = lengths - np.array(forced, np.int32) if self._reads_both_ways else None
        for start in range(0, longest, size):
            state, pending = self._read(params, state, start, prefix_lengths, *drawing, size=size)
        for _ in range(most - 1):
            # The next round is under way while the caller looks at this one.
            state, following = self._advance(params, state, *drawing)
            yield jax.device_get(pending)
            pending = following
        yield jax.device_get(pending)

    def _initial(self, params: Params, ids: Array, lengths: Array, tokens: Tokens | None, drafts: bool) -> _State:
        model, context, (rows, slots) = self._placed.bind(params), self._context, ids.shape
        stack, source = model.backbone.decoder, None
        cache = empty_cache(stack, rows, slots, context)
        if tokens is not None:
            states = model.backbone.encoder(model.backbone.embeddings(tokens, context), tokens, context)
            source = EncoderOutput(tokens.segments.sum(axis=1))
            # A pass over padding, of which only the encoder's keys and values are kept.
            x, nowhere = jnp.zeros((rows, 1, stack.config.embedding_size), context.dtype), jnp.full((rows, 1), -1)
            cache = run_cached(stack, x, nowhere, cache, context, source=source._replace(states=states)).cache
        return _State(ids, lengths + 1, cache, source, Drafter.empty(model, rows, slots, context) if drafts else None)

    def _read_chunk(
        self,
        params: Params,
        state: _State,
        start: Array,
        prefix_lengths: Array | None,
        sampling: TokenSampler,
        seed: Array,
        size: int,
    ) -> tuple[_State, Round]:
        """Part of the prompts. A row whose prompt ends in it gets its first token."""
        model, ends = self._placed.bind(params), state.lengths[:, None] - 1
        positions = jnp.broadcast_to(start + jnp.arange(size), (len(ends), size))
        state, passed = self._passed(model, state, positions, prefix_lengths)
        logits = model.head(take(passed.output, ends - 1 - start), model.backbone.embeddings).dense()
        chosen = jax.vmap(sampling.choose)(logits[:, 0], row_keys(seed, ends[:, 0]))
        first = jnp.where((start < ends) & (ends <= start + size), chosen[:, None], take(state.ids, ends))
        state = state._replace(ids=put(state.ids, ends, first))
        if state.drafter is not None:
            state = state._replace(drafter=state.drafter.run(model, state.ids, positions, self._context)[0])
        return state, Round(first, jnp.ones_like(state.lengths))

    def _round(self, params: Params, state: _State, sampling: TokenSampler, seed: Array) -> tuple[_State, Round]:
        model, last, keys = self._placed.bind(params), state.lengths[:, None] - 1, row_keys(seed, state.lengths)
        if state.drafter is None:
            state, passed = self._passed(model, state, last)
            logits = model.head(passed.output, model.backbone.embeddings).dense()
            kept, chosen, span = jnp.zeros_like(state.lengths), jax.vmap(sampling.choose)(logits[:, 0], keys), last
        else:
            span = last + jnp.arange(model.settings.depth + 1)
            keys = jax.vmap(functools.partial(jax.random.split, num=span.shape[1]), out_axes=1)(keys)
            recent = last + jnp.arange(-speculative.stale_positions(model), 0)
            drafter, ids, proposals = state.drafter.run(model, state.ids, recent, self._context, (sampling, keys[1:]))
            state, passed = self._passed(model, state._replace(ids=ids, drafter=drafter), span)
            logits = model.head(passed.output, model.backbone.embeddings).dense()
            verify = jax.vmap(functools.partial(speculative.verify_drafts, sampling))
            kept, chosen = verify(logits, jnp.stack(proposals, axis=1), take(ids, span[:, 1:]), keys[0])
        ids = put(state.ids, last + 1 + kept[:, None], chosen[:, None])
        return state._replace(ids=ids, lengths=state.lengths + kept + 1), Round(take(ids, span + 1), kept + 1)

    def _passed(
        self, model: Any, state: _State, positions: Positions, prefix_lengths: Array | None = None
    ) -> tuple[_State, DecodeOutput]:
        x = model.backbone.embeddings(Tokens(take(state.ids, positions), positions, positions), self._context)
        stack, source = model.backbone.decoder, state.source
        passed = run_cached(
            stack, x, positions, state.cache, self._context, prefix_lengths=prefix_lengths, source=source
        )
        drafter = state.drafter and state.drafter.noting(model, passed, positions)
        return state._replace(cache=passed.cache, drafter=drafter), passed
