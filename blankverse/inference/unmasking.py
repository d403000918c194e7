"""The samplers of masked diffusion. With one step, they are also how a masked LM fills its masks.

Which tokens an ancestral step reveals does not depend on the network. So each row's steps are planned first, the head
runs only where it is needed, and a step that reveals nothing costs nothing.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from blankverse.errors import UserError
from blankverse.inference.device_model import DeviceModel, padded, power_of_two
from blankverse.inference.request import Sampler
from blankverse.inference.sampling import Sampling, row_keys
from blankverse.models.embeddings import Tokens
from blankverse.models.logits import keys_at
from blankverse.models.parameters import Params
from blankverse.objectives.device_half import at_columns

Rows = Int[np.ndarray, "batch length"]
Propose = Callable[[Rows, Int[np.ndarray, "batch columns"], int], tuple[np.ndarray, np.ndarray]]
"""(ids, columns, step) -> a token for each of the columns, and its untempered log-chance."""


class Turn(NamedTuple):
    """Of these columns, those that are still masked compete, and that many are revealed."""

    columns: Int[np.ndarray, " columns"]
    reveals: int


def plan(
    masks: Int[np.ndarray, " masks"], sampler: Sampler, steps: int, block_length: int | None, rng: np.random.Generator
) -> list[Turn]:
    """One row's turns. Blocks are finished from the left, and share the steps equally."""
    blocks = np.split(masks, range(block_length, len(masks), block_length) if block_length else [])
    if steps < len(blocks):
        raise UserError(f"--steps {steps} is fewer than the {len(blocks)} blocks. Raise it, or --block-length.")
    turns = []
    for block, own in zip(blocks, _shares(steps, len(blocks)), strict=True):
        # From time t to s a mask is revealed with chance (t - s) / t, which makes every step as likely for it.
        counts = (
            rng.multinomial(len(block), [1 / own] * own).tolist()
            if sampler == "ancestral"
            else _shares(len(block), own)
        )
        if sampler == "confidence":
            turns += [Turn(block, count) for count in counts]
        else:
            turns += [Turn(some, len(some)) for some in np.split(rng.permutation(block), np.cumsum(counts)[:-1])]
    return turns


def unmask(
    propose: Propose, ids: Rows, is_masked: Bool[np.ndarray, "batch length"], plans: list[list[Turn]]
) -> Iterator[Rows]:
    """The rows after each pass. A token that has been revealed never changes."""
    ids, is_masked = ids.copy(), is_masked.copy()
    width = min(power_of_two(max(len(turn.columns) for turn in itertools.chain(*plans))), ids.shape[1])
    for step, turns in enumerate(zip(*plans, strict=True)):
        if any(turn.reveals for turn in turns):
            open_columns = [turn.columns[is_masked[row, turn.columns]] for row, turn in enumerate(turns)]
            tokens, confidence = propose(ids, padded(open_columns, width), step)
            for row, (columns, turn) in enumerate(zip(open_columns, turns, strict=True)):
                best = np.argsort(-confidence[row, : len(columns)], kind="stable")[: turn.reveals]
                ids[row, columns[best]], is_masked[row, columns[best]] = tokens[row, best], False
            yield ids.copy()


class Proposer:
    def __init__(self, placed: DeviceModel, is_ordinary: Bool[np.ndarray, " padded_vocab"], mask: int) -> None:
        self._placed, self._is_ordinary, self._mask, self._jitted = placed, is_ordinary, mask, jax.jit(self._propose)

    def on(self, tokens: Tokens, maskable: np.ndarray, sampling: Sampling, seed: int) -> Propose:
        def propose(ids: Rows, columns: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
            inputs = (tokens._replace(ids=ids), maskable, columns, step, sampling, np.uint32(seed))  # type: ignore[arg-type]
            return jax.device_get(self._jitted(self._placed.params, *inputs))

        return propose

    def _propose(
        self,
        params: Params,
        tokens: Tokens,
        maskable: Array,
        columns: Array,
        step: Array,
        sampling: Sampling,
        seed: Array,
    ) -> tuple[Int[Array, "batch columns"], Float[Array, "batch columns"]]:
        model, context, real = self._placed.bind(params), self._placed.context, tokens.segments > 0
        # The time is read off the row, so that it is right under any sampler and with any prompt.
        levels = jnp.sum(tokens.ids == self._mask, axis=1, where=real) / jnp.maximum(maskable, 1)
        hidden = model.hidden(tokens, levels, context)

        def propose(logits: Array, key: Array) -> tuple[Array, Array]:
            token = sampling.choose(logits, key)
            return token, jax.nn.log_softmax(logits)[token]

        logits = model.head(at_columns(hidden, columns), model.backbone.embeddings).only(lambda _: self._is_ordinary)
        return logits.map(propose, keys_at(row_keys(seed, jnp.full(len(columns), step)), columns))


def _shares(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]
