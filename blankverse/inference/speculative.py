"""Drafting tokens from the extra heads, and keeping just those that leave the model's own distribution as it is."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from blankverse.inference.kv_cache import Cache, DecodeOutput, Positions, empty_cache, run_cached
from blankverse.inference.token_sampler import TokenSampler
from blankverse.models.context import Context
from blankverse.models.logits import draw_token
from blankverse.objectives.causal.device import MtpDevice

Ids = Int[Array, "batch slots"]


class Drafter(NamedTuple):
    states: Float[Array, "batch slots width"]
    """What the heads read of the model, at each position."""
    caches: list[Cache]

    @classmethod
    def empty(cls, model: MtpDevice, rows: int, slots: int, context: Context) -> "Drafter":
        states = jnp.zeros((rows, slots, model.backbone.decoder.config.width), context.dtype)
        return cls(states, [empty_cache(extra.block, rows, slots, context) for extra in model.extra_heads])

    def noting(self, model: MtpDevice, passed: DecodeOutput, positions: Positions) -> "Drafter":
        states = passed.trunk if model.settings.heads == "parallel" else passed.output
        return self._replace(states=put(self.states, positions, states))

    def run(
        self,
        model: MtpDevice,
        ids: Ids,
        positions: Positions,
        context: Context,
        drawing: tuple[TokenSampler, Key[Array, "depth batch"]] | None = None,
    ) -> tuple["Drafter", Ids, list[Float[Array, "batch vocab"]]]:
        """Bring the heads' caches up to date. With `drawing`, each also drafts from the last position, into `ids`."""
        embeddings, caches, all_logits = model.backbone.embeddings, [], []
        trunk = state = take(self.states, positions)
        for depth, (extra, cache) in enumerate(zip(model.extra_heads, self.caches, strict=True), 1):
            x = trunk if extra.join is None else extra.join(state, take(ids, positions + depth), embeddings)
            _, state, cache = run_cached(extra.block, x, positions, cache, context)
            caches.append(cache)
            if drawing is not None:
                all_logits.append(model.head(state[:, -1:], embeddings).dense()[:, 0])
                drafts = jax.vmap(drawing[0].choose)(all_logits[-1], drawing[1][depth - 1])
                ids = put(ids, positions[:, -1:] + depth + 1, drafts[:, None])
        return self._replace(caches=caches), ids, all_logits


def stale_positions(model: MtpDevice) -> int:
    """A round adds up to depth + 1 positions. Before them, module d's last d - 1 were computed from drafts."""
    depth = model.settings.depth
    return depth + 1 if model.settings.heads == "parallel" else 2 * depth


def verify_drafts(
    sampling: TokenSampler,
    logits: Float[Array, "depth+1 vocab"],
    draft_logits: Float[Array, "depth vocab"],
    drafts: Int[Array, " depth"],
    key: Key[Array, ""],
) -> tuple[Int[Array, ""], Int[Array, ""]]:
    """How many of the drafts are kept, and the token after them."""

    def run_of(is_kept: Array) -> Array:
        return jnp.append(is_kept, False).argmin()

    if sampling.temperature is None:
        best = logits.argmax(axis=1)
        kept = run_of(drafts == best[:-1])
        return kept, best[kept]
    p, q = (jnp.exp(jax.vmap(sampling.log_chances)(one)) for one in (logits, draft_logits))
    (test, draw), places = jax.random.split(key), jnp.arange(len(drafts))
    kept = run_of(jax.random.uniform(test, drafts.shape) * q[places, drafts] < p[places, drafts])
    # After a refusal, what the drafts gave too seldom. Drawing from p again would favour their own tokens.
    residual = jnp.maximum(p[kept] - jnp.where(kept < len(drafts), q[kept], 0), 0)
    return kept, draw_token(jnp.log(jnp.where(residual.any(), residual, p[kept])), draw)


def take(values: Array, positions: Positions) -> Array:
    return values[jnp.arange(len(values))[:, None], positions]


def put(values: Array, positions: Positions, new: Array) -> Array:
    return values.at[jnp.arange(len(values))[:, None], positions].set(new, mode="drop")
