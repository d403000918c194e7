"""Speculative decoding: extra heads draft tokens, and rejection sampling preserves the model's own distribution."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from blankverse.inference.kv_cache import Cache, DecodeOutput, Positions, empty_cache, run_cached
from blankverse.inference.token_sampler import TokenSampler
from blankverse.models.context import Context
from blankverse.models.logits import draw_token
from blankverse.objectives.protocols import Drafter

Ids = Int[Array, "batch slots"]


class DraftState(NamedTuple):
    """What the extra heads keep between rounds."""

    states: Float[Array, "batch slots width"]
    """The model's hidden state that the heads read, at each position."""
    caches: list[Cache]

    @classmethod
    def empty(cls, model: Drafter, rows: int, slots: int, context: Context) -> "DraftState":
        states = jnp.zeros((rows, slots, model.backbone.decoder.config.width), context.dtype)
        return cls(states, [empty_cache(stack, rows, slots, context) for stack in model.draft_stacks])

    def record(self, model: Drafter, decoded: DecodeOutput, positions: Positions) -> "DraftState":
        """Store the hidden states of a pass through the model."""
        states = decoded.trunk if model.drafts_in_parallel else decoded.output
        return self._replace(states=put(self.states, positions, states))

    def run(
        self,
        model: Drafter,
        ids: Ids,
        positions: Positions,
        context: Context,
        sampling: tuple[TokenSampler, Key[Array, "depth batch"]] | None = None,
    ) -> tuple["DraftState", Ids, list[Float[Array, "batch vocab"]]]:
        """Update the heads' KV caches. With `sampling`, each head also drafts from the last position into `ids`."""
        caches, all_logits = [], []
        trunk = state = take(self.states, positions)
        for depth, (stack, cache) in enumerate(zip(model.draft_stacks, self.caches, strict=True), 1):
            x = model.draft_input(depth, trunk, state, take(ids, positions + depth))
            _, state, cache = run_cached(stack, x, positions, cache, context)
            caches.append(cache)
            if sampling is not None:
                all_logits.append(model.head(state[:, -1:], model.backbone.embeddings).dense()[:, 0])
                sampler, keys = sampling
                drafts = jax.vmap(sampler.choose)(all_logits[-1], keys[depth - 1])
                ids = put(ids, positions[:, -1:] + depth + 1, drafts[:, None])
        return self._replace(caches=caches), ids, all_logits


def stale_positions(model: Drafter) -> int:
    """Return how many positions of the heads' caches to recompute after a round.

    A round adds up to depth + 1 positions. Before those, the last d - 1 of sequential head d were computed from drafts.
    """
    depth = len(model.draft_stacks)
    return depth + 1 if model.drafts_in_parallel else 2 * depth


def verify_drafts(
    sampler: TokenSampler,
    logits: Float[Array, "depth+1 vocab"],
    draft_logits: Float[Array, "depth vocab"],
    drafts: Int[Array, " depth"],
    key: Key[Array, ""],
) -> tuple[Int[Array, ""], Int[Array, ""]]:
    """Return the number of accepted drafts, and the token that follows them."""

    def count_leading(is_kept: Array) -> Array:
        return jnp.append(is_kept, False).argmin()

    if sampler.temperature is None:
        best = logits.argmax(axis=1)
        kept = count_leading(drafts == best[:-1])
        return kept, best[kept]
    p, q = (jnp.exp(jax.vmap(sampler.log_probs)(scores)) for scores in (logits, draft_logits))
    accept_key, draw_key = jax.random.split(key)
    places = jnp.arange(len(drafts))
    kept = count_leading(jax.random.uniform(accept_key, drafts.shape) * q[places, drafts] < p[places, drafts])
    # After a rejection, sample from the residual. Sampling from p again would favor the drafted tokens.
    residual = jnp.maximum(p[kept] - jnp.where(kept < len(drafts), q[kept], 0), 0)
    return kept, draw_token(jnp.log(jnp.where(residual.any(), residual, p[kept])), draw_key)


def take(values: Array, positions: Positions) -> Array:
    return values[jnp.arange(len(values))[:, None], positions]


def put(values: Array, positions: Positions, new: Array) -> Array:
    return values.at[jnp.arange(len(values))[:, None], positions].set(new, mode="drop")
