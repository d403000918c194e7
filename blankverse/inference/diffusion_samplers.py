"""The samplers of masked diffusion. With one step, they are also how a masked LM fills its masks.

Which tokens an ancestral step reveals does not depend on the network. So each row's steps are planned first, the head
runs only where it is needed, and a step that reveals nothing costs nothing.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key

from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.errors import UserError
from blankverse.inference.device_model import DeviceModel, padded, power_of_two
from blankverse.inference.request import Sampler
from blankverse.inference.token_sampler import TokenSampler, row_keys
from blankverse.models.embeddings import Tokens
from blankverse.models.logits import Logits, draw_token, keys_at
from blankverse.models.parameters import Params
from blankverse.objectives.device_half import gather_columns
from blankverse.objectives.diffusion.device import add_uniform_noise
from blankverse.objectives.noise import SCHEDULES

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

    def on(self, tokens: Tokens, maskable: np.ndarray, sampling: TokenSampler, seed: int) -> Propose:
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
        sampling: TokenSampler,
        seed: Array,
    ) -> tuple[Int[Array, "batch columns"], Float[Array, "batch columns"]]:
        model, context, real = self._placed.bind(params), self._placed.context, tokens.segments > 0
        # The time is read off the row, so that it is right under any sampler and with any prompt.
        levels = jnp.sum(tokens.ids == self._mask, axis=1, where=real) / jnp.maximum(maskable, 1)
        hidden = model.hidden(tokens, levels, context)

        def propose(logits: Array, key: Array) -> tuple[Array, Array]:
            token = sampling.choose(logits, key)
            return token, jax.nn.log_softmax(logits)[token]

        logits = model.head(gather_columns(hidden, columns), model.backbone.embeddings).only(
            lambda _: self._is_ordinary
        )
        return logits.map(propose, keys_at(row_keys(seed, jnp.full(len(columns), step)), columns))


def _shares(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


class Jump(NamedTuple):
    level: float
    """Of noise."""
    next_level: float
    rate: float
    """The noise that leads from the second back to the first."""


class Denoiser(ABC):
    samples_by_default: bool
    """Otherwise the noise alone makes samples differ, and each prediction is the likeliest."""

    def __init__(
        self, placed: DeviceModel, is_ordinary: Bool[np.ndarray, " padded_vocab"], tokenizer: Tokenizer
    ) -> None:
        self._placed, self._is_ordinary, self._tokenizer = placed, is_ordinary, tokenizer
        self._settings, self._jitted = placed.abstract_model.module.settings, jax.jit(self._step)

    def denoise(
        self, tokens: Tokens, is_free: np.ndarray, steps: int, sampling: TokenSampler, seed: int
    ) -> Iterator[np.ndarray]:
        """The rows after each pass. Only the free tokens change."""
        levels = self.levels()
        levels = levels[np.linspace(len(levels) - 1, 0, min(steps + 1, len(levels))).round().astype(int)]
        state = self.noise(row_keys(np.uint32(seed), jnp.zeros(len(is_free), int)), is_free.shape[1])  # type: ignore[arg-type]
        for step, (level, next_level) in enumerate(itertools.pairwise(levels.tolist()), 1):
            jump = Jump(level, next_level, (level - next_level) / (1 - next_level))
            state, ids = self._jitted(
                self._placed.params, state, tokens, is_free, jump, sampling, np.uint32(seed), step
            )
            yield np.where(is_free, ids, tokens.ids)

    def _step(
        self,
        params: Any,
        state: Array,
        tokens: Tokens,
        is_free: Array,
        jump: Jump,
        sampling: TokenSampler,
        seed: Array,
        step: Array,
    ) -> tuple[Array, Array]:
        keys = keys_at(row_keys(seed, jnp.full(len(state), step)), jnp.arange(state.shape[1]))
        return self.jumped(self._placed.bind(params), state, tokens, is_free, jump, sampling, keys)

    def ordinary(self, logits: Logits) -> Logits:
        return logits.only(lambda _: jnp.asarray(self._is_ordinary))

    @abstractmethod
    def levels(self) -> Float[np.ndarray, " timesteps+1"]:
        """From 0."""

    @abstractmethod
    def noise(self, keys: Key[Array, " batch"], length: int) -> Array: ...

    @abstractmethod
    def jumped(
        self, model: Any, state: Array, tokens: Tokens, is_free: Array, jump: Jump, sampling: TokenSampler, keys: Array
    ) -> tuple[Array, Array]:
        """The next state, and the tokens that it stands for."""


class UniformDenoiser(Denoiser):
    samples_by_default = True

    def levels(self) -> np.ndarray:
        return SCHEDULES[self._settings.schedule].level(np.linspace(0, 1, self._settings.timesteps + 1))

    def noise(self, keys: Array, length: int) -> Array:
        return jax.vmap(lambda key: jax.random.randint(key, (length,), 0, len(self._tokenizer)))(keys)

    def jumped(
        self, model: Any, state: Array, tokens: Tokens, is_free: Array, jump: Jump, sampling: TokenSampler, keys: Array
    ) -> tuple[Array, Array]:
        noisy = tokens._replace(ids=jnp.where(is_free, state, tokens.ids))
        hidden = model.hidden(noisy, jnp.full(len(state), jump.level), self._placed.context)

        def step_back(logits: Array, token: Array, key: Array) -> Array:
            return draw_token(uniform_posterior(sampling.log_chances(logits), token, jump, len(self._tokenizer)), key)

        ids = self.ordinary(model.head(hidden, model.backbone.embeddings)).map(step_back, state, keys)
        return ids, ids


def uniform_posterior(clean: Float[Array, " vocab"], noisy: Array, jump: Jump, classes: int) -> Float[Array, " vocab"]:
    """The log-chances of the token before, up to a constant, from those of the clean token."""
    ids = jnp.arange(len(clean))
    before = jnp.where(jump.next_level > 0, add_uniform_noise(clean, jnp.asarray(jump.next_level), classes), clean)
    return jnp.where(ids < classes, before + jnp.log(jump.rate / classes + (1 - jump.rate) * (ids == noisy)), -jnp.inf)


class GaussianDenoiser(Denoiser):
    samples_by_default = False

    def levels(self) -> np.ndarray:
        return np.append(0, self._settings.levels)

    def noise(self, keys: Array, length: int) -> Array:
        return jax.vmap(lambda key: jax.random.normal(key, (length, self._settings.vector_width)))(keys)

    def jumped(
        self, model: Any, state: Array, tokens: Tokens, is_free: Array, jump: Jump, sampling: TokenSampler, keys: Array
    ) -> tuple[Array, Array]:
        table, (level, next_level, rate) = model.vectors.tokens[...].astype(jnp.float32), jump
        given_noise, noise, rounding = jax.vmap(jax.vmap(lambda key: tuple(jax.random.split(key, 3))))(keys)
        normal = jax.vmap(jax.vmap(lambda key: jax.random.normal(key, state.shape[2:])))
        # The network has only ever seen rows with one level of noise, so the given words get it too.
        given = jnp.sqrt(1 - level) * table[tokens.ids] + jnp.sqrt(level) * normal(given_noise)
        state = jnp.where(is_free[..., None], state, given)
        is_word = (tokens.positions > 0) & (tokens.positions < tokens.segments.sum(axis=1, keepdims=True) - 1)
        blank = tokens._replace(ids=jnp.where(is_word, self._tokenizer["mask"], tokens.ids))
        clean = model.denoised(blank, state, is_word, jnp.full(len(state), level), self._placed.context)
        ids = self.ordinary(model.vectors.rounded(clean)).map(sampling.choose, rounding)
        # The paper's clamping, once the prediction is more than the mean of all words.
        clean = jnp.where(level < 0.5, table[ids], clean)
        mean = (jnp.sqrt(1 - next_level) * rate * clean + jnp.sqrt(1 - rate) * next_level * state) / level
        return mean + jnp.sqrt(rate * next_level / level) * normal(noise), ids


DENOISERS: dict[str, type[Denoiser]] = {"uniform": UniformDenoiser, "gaussian": GaussianDenoiser}
"""By `DeviceHalf.noise`."""
