"""The samplers of diffusion models.

Masked diffusion reveals tokens and never changes them. With one step, that is also how a masked LM fills its masks.
Which tokens an ancestral step reveals does not depend on the network, so each row's steps are planned first, the head
runs only where it is needed, and a step that reveals nothing costs nothing.

In uniform D3PM and Diffusion-LM, any token may change until the last step. Their samplers jump between evenly spaced
steps of the training schedule, using the exact posterior given the predicted clean text.
"""

import functools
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
from blankverse.inference.device_model import DeviceModel, next_power_of_two, pad_rows, to_host
from blankverse.inference.request import Sampler
from blankverse.inference.text import TextCodec
from blankverse.inference.token_sampler import TokenSampler, row_keys
from blankverse.models.embeddings import Tokens
from blankverse.models.logits import Logits, draw_token, keys_at
from blankverse.models.parameters import Params
from blankverse.objectives.device_half import add_uniform_noise, gather_columns
from blankverse.objectives.noise import SCHEDULES

Rows = Int[np.ndarray, "batch length"]
Propose = Callable[[Rows, Int[np.ndarray, "batch columns"], int], tuple[np.ndarray, np.ndarray]]
"""Maps (ids, columns, step) to a token for each of the columns, and its log-probability at temperature 1."""

_MASK_PLACEHOLDER = "░"


class SamplerInputs(NamedTuple):
    """What stays the same through all the steps of one generation."""

    tokens: Tokens
    is_free: Bool[np.ndarray, "batch length"]
    """Which tokens are generated."""
    token_sampler: TokenSampler
    seed: Any

    def keys_of(self, step: int | Array) -> Key[Array, " batch"]:
        return row_keys(self.seed, jnp.full(len(self.is_free), step))


class RevealStep(NamedTuple):
    """One step of one row: of the `columns` that are still masked, reveal the `reveals` most confident."""

    columns: Int[np.ndarray, " columns"]
    reveals: int


def plan_reveals(
    masks: Int[np.ndarray, " masks"], sampler: Sampler, steps: int, block_length: int | None, rng: np.random.Generator
) -> list[RevealStep]:
    """Plan one row's steps. Blocks are completed from left to right, and each gets an equal number of steps."""
    blocks = np.split(masks, range(block_length, len(masks), block_length) if block_length else [])
    if steps < len(blocks):
        raise UserError(f"--steps {steps} is fewer than the {len(blocks)} blocks. Raise it, or --block-length.")
    row_steps = []
    for block, block_steps in zip(blocks, _split_evenly(steps, len(blocks)), strict=True):
        # From time t to s a mask is revealed with probability (t - s) / t, so every step is equally likely.
        if sampler == "ancestral":
            counts = rng.multinomial(len(block), [1 / block_steps] * block_steps).tolist()
        else:
            counts = _split_evenly(len(block), block_steps)
        if sampler == "confidence":
            row_steps += [RevealStep(block, count) for count in counts]
        else:
            groups = np.split(rng.permutation(block), np.cumsum(counts)[:-1])
            row_steps += [RevealStep(group, len(group)) for group in groups]
    return row_steps


def unmask(
    propose: Propose, ids: Rows, is_masked: Bool[np.ndarray, "batch length"], plans: list[list[RevealStep]]
) -> Iterator[Rows]:
    """Yield the rows after each forward pass. A token that has been revealed never changes."""
    ids, is_masked = ids.copy(), is_masked.copy()
    width = min(next_power_of_two(max(len(planned.columns) for planned in itertools.chain(*plans))), ids.shape[1])
    for step, current in enumerate(zip(*plans, strict=True)):
        if any(planned.reveals for planned in current):
            open_columns = [planned.columns[is_masked[row, planned.columns]] for row, planned in enumerate(current)]
            tokens, confidence = propose(ids, pad_rows(open_columns, width), step)
            for row, (columns, planned) in enumerate(zip(open_columns, current, strict=True)):
                best = np.argsort(-confidence[row, : len(columns)], kind="stable")[: planned.reveals]
                ids[row, columns[best]], is_masked[row, columns[best]] = tokens[row, best], False
            yield ids.copy()


def propose_token(sampler: TokenSampler, logits: Float[Array, " vocab"], key: Key[Array, ""]) -> tuple[Array, Array]:
    """Sample a token, and return it with its log-probability at temperature 1."""
    token = sampler.choose(logits, key)
    return token, jax.nn.log_softmax(logits)[token]


def draft_text(codec: TextCodec, ids: list[int]) -> str:
    """Decode tokens of which some are still masked."""
    return codec.decode(ids).replace(str(codec.mask), _MASK_PLACEHOLDER)


class Proposer:
    """Runs an encoder to propose tokens for masked positions."""

    def __init__(self, model: DeviceModel, is_ordinary: Bool[np.ndarray, " padded_vocab"], mask: int) -> None:
        self._model, self._is_ordinary, self._mask, self._jitted = model, is_ordinary, mask, jax.jit(self._propose)

    def bind(self, inputs: SamplerInputs, maskable: np.ndarray) -> Propose:
        return lambda *arguments: to_host(self._jitted(self._model.params, inputs, maskable, *arguments))

    def _propose(
        self, params: Params, inputs: SamplerInputs, maskable: Array, ids: Array, columns: Array, step: Array
    ) -> tuple[Int[Array, "batch columns"], Float[Array, "batch columns"]]:
        model, tokens = self._model.bind(params), inputs.tokens._replace(ids=ids)
        # The noise level is computed from the row, so that it is right with any sampler and with any prompt.
        levels = jnp.sum(ids == self._mask, axis=1, where=tokens.segments > 0) / jnp.maximum(maskable, 1)
        hidden = gather_columns(model.hidden(tokens, levels, self._model.context), columns)
        logits = model.head(hidden, model.backbone.embeddings).only(lambda _: self._is_ordinary)
        return logits.map(
            functools.partial(propose_token, inputs.token_sampler), keys_at(inputs.keys_of(step), columns)
        )


def _split_evenly(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


class Jump(NamedTuple):
    """One reverse step, from the noise level `level` to the lower `next_level`."""

    level: float
    next_level: float
    rate: float
    """The noise that the forward process adds between `next_level` and `level`."""


class JumpSampler(ABC):
    """The reverse process of a model whose noise is not masks."""

    samples_by_default: bool
    """If False, each prediction is the most likely token by default, and only the noise makes samples differ."""

    def __init__(
        self, model: DeviceModel, is_ordinary: Bool[np.ndarray, " padded_vocab"], tokenizer: Tokenizer
    ) -> None:
        self._model, self._is_ordinary, self._tokenizer = model, is_ordinary, tokenizer
        self._jitted = jax.jit(self._step)

    def denoise(self, inputs: SamplerInputs, steps: int) -> Iterator[np.ndarray]:
        """Yield the rows after each forward pass."""
        levels = self.levels()
        levels = levels[np.linspace(len(levels) - 1, 0, min(steps + 1, len(levels))).round().astype(int)]
        state = self.initial_noise(inputs.keys_of(0), inputs.is_free.shape[1])
        for step, (level, next_level) in enumerate(itertools.pairwise(levels.tolist()), 1):
            jump = Jump(level, next_level, (level - next_level) / (1 - next_level))
            state, ids = self._jitted(self._model.params, inputs, state, jump, step)
            yield np.where(inputs.is_free, to_host(ids), inputs.tokens.ids)

    def _step(self, params: Params, inputs: SamplerInputs, state: Array, jump: Jump, step: int) -> tuple[Array, Array]:
        keys = keys_at(inputs.keys_of(step), jnp.arange(state.shape[1]))
        return self.reverse(self._model.bind(params), inputs, state, jump, keys)

    def only_ordinary(self, logits: Logits) -> Logits:
        return logits.only(lambda _: jnp.asarray(self._is_ordinary))

    @abstractmethod
    def levels(self) -> Float[np.ndarray, " timesteps+1"]:
        """Return the noise levels of the training schedule, starting from 0."""

    @abstractmethod
    def initial_noise(self, keys: Key[Array, " batch"], length: int) -> Array: ...

    @abstractmethod
    def reverse(self, model: Any, inputs: SamplerInputs, state: Array, jump: Jump, keys: Array) -> tuple[Array, Array]:
        """Return the state after a jump, and the tokens that it represents."""


class UniformSampler(JumpSampler):
    samples_by_default = True

    def levels(self) -> np.ndarray:
        settings = self._model.abstract_model.module.settings
        return SCHEDULES[settings.schedule].level(np.linspace(0, 1, settings.timesteps + 1))

    def initial_noise(self, keys: Array, length: int) -> Array:
        return jax.vmap(lambda key: jax.random.randint(key, (length,), 0, len(self._tokenizer)))(keys)

    def reverse(self, model: Any, inputs: SamplerInputs, state: Array, jump: Jump, keys: Array) -> tuple[Array, Array]:
        noisy = inputs.tokens._replace(ids=jnp.where(inputs.is_free, state, inputs.tokens.ids))
        hidden = model.hidden(noisy, jnp.full(len(state), jump.level), self._model.context)

        def step_back(logits: Array, token: Array, key: Array) -> Array:
            clean = inputs.token_sampler.log_probs(logits)
            return draw_token(uniform_posterior(clean, token, jump, len(self._tokenizer)), key)

        ids = self.only_ordinary(model.head(hidden, model.backbone.embeddings)).map(step_back, state, keys)
        return ids, ids


def uniform_posterior(clean: Float[Array, " vocab"], noisy: Array, jump: Jump, classes: int) -> Float[Array, " vocab"]:
    """Return the unnormalized log-probabilities of the token after a jump, from those of the clean token."""
    ids = jnp.arange(len(clean))
    before = jnp.where(jump.next_level > 0, add_uniform_noise(clean, jnp.asarray(jump.next_level), classes), clean)
    return jnp.where(ids < classes, before + jnp.log(jump.rate / classes + (1 - jump.rate) * (ids == noisy)), -jnp.inf)


class GaussianSampler(JumpSampler):
    """Diffusion-LM's sampler. The model has `noise_levels`, `word_vectors`, `denoise` and `rounding_logits`."""

    samples_by_default = False

    def levels(self) -> np.ndarray:
        return np.append(0, self._model.abstract_model.module.noise_levels)

    def initial_noise(self, keys: Array, length: int) -> Array:
        width = self._model.bind(self._model.params).word_vectors.shape[1]
        return jax.vmap(lambda key: jax.random.normal(key, (length, width)))(keys)

    def reverse(self, model: Any, inputs: SamplerInputs, state: Array, jump: Jump, keys: Array) -> tuple[Array, Array]:
        tokens, is_free, token_sampler, _ = inputs
        table = model.word_vectors.astype(jnp.float32)
        level, next_level, rate = jump
        given_noise, noise, rounding = jax.vmap(jax.vmap(lambda key: tuple(jax.random.split(key, 3))))(keys)
        normal = jax.vmap(jax.vmap(lambda key: jax.random.normal(key, state.shape[2:])))
        # The network has only ever seen rows with one level of noise, so the given words get it too.
        given = jnp.sqrt(1 - level) * table[tokens.ids] + jnp.sqrt(level) * normal(given_noise)
        state = jnp.where(is_free[..., None], state, given)
        is_word = (tokens.positions > 0) & (tokens.positions < tokens.segments.sum(axis=1, keepdims=True) - 1)
        blank = tokens._replace(ids=jnp.where(is_word, self._tokenizer["mask"], tokens.ids))
        clean = model.denoise(blank, state, is_word, jnp.full(len(state), level), self._model.context)
        ids = self.only_ordinary(model.rounding_logits(clean)).map(token_sampler.choose, rounding)
        # The paper's clamping trick, once the prediction is better than the mean of all words.
        clean = jnp.where(level < 0.5, table[ids], clean)
        mean = (jnp.sqrt(1 - next_level) * rate * clean + jnp.sqrt(1 - rate) * next_level * state) / level
        return mean + jnp.sqrt(rate * next_level / level) * normal(noise), ids


JUMP_SAMPLERS: dict[str, type[JumpSampler]] = {"uniform": UniformSampler, "gaussian": GaussianSampler}
"""The sampler for each value of `DeviceHalf.noise` other than "masks"."""
