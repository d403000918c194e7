"""Each direction's top layer goes through the same softmax, and the loss is the mean of the two."""

import functools
import math
import operator
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from blankverse.baselines.elmo.host import ElmoSettings
from blankverse.baselines.elmo.lstm import BiLstm
from blankverse.baselines.model_configs import ElmoConfig
from blankverse.data_pipeline.batches import Field
from blankverse.data_pipeline.rows import NO_TOKEN
from blankverse.kernels.attention.masks import BLOCKED
from blankverse.kernels.embedding import lookup_embeddings
from blankverse.models.context import Context
from blankverse.models.embeddings import Tokens
from blankverse.models.heads import PlainHead
from blankverse.models.logits import Logits
from blankverse.objectives.device_half import Batch, DeviceHalf, Losses, row_losses, softmax_losses, tokens_of

_DIRECTIONS = ("forward", "backward")
_BANDS = 1024


class ElmoDevice(DeviceHalf):
    def __init__(self, settings: ElmoSettings, model: ElmoConfig, vocab_size: int) -> None:
        self.samples, self.dropout = settings.samples, model.dropout
        self.backbone = BiLstm(model, vocab_size)
        self.head = PlainHead(model, vocab_size, model.width // 2)

    def weight(self, term: str) -> float:
        return 1 / len(_DIRECTIONS)

    def counts(self, batch: Batch) -> dict[str, Array]:
        return {name: (batch[name] != NO_TOKEN).sum() for name in _DIRECTIONS}

    def losses(self, batch: Batch, context: Context) -> Losses:
        def of(name: str, logits: Logits) -> Losses:
            scored = batch[name] != NO_TOKEN
            if context.training and self.samples:
                by_position = sampled_cross_entropy(logits, jnp.maximum(batch[name], 0), self.samples, context)
                return row_losses(name, jnp.sum(by_position, axis=1, where=scored))
            return softmax_losses(
                name, logits.cross_entropy(batch[name], scored, context.z_loss), scored.sum(), context
            )

        return functools.reduce(operator.or_, map(of, _DIRECTIONS, self._both(tokens_of(batch), context)))

    def next_token_logits(self, tokens: Tokens, context: Context) -> Logits:
        return self._both(tokens, context)[0]

    def logits(self, *inputs: Tokens, context: Context) -> Float[Array, "batch length 2 vocab"]:
        """Of the next word, and of the one before."""
        return jnp.stack([one.dense() for one in self._both(inputs[0], context)], axis=2)

    def flops(self, fields: Mapping[str, Field]) -> float:
        (length,) = fields["inputs"].shape
        share = 1 if self.samples is None else (1 + self.samples) / self.head.vocab_size
        return self.backbone.flops(length) + len(_DIRECTIONS) * share * self.head.flops(length)

    def _both(self, tokens: Tokens, context: Context) -> list[Logits]:
        top = context.dropout(self.backbone.hidden_states(tokens, context)[-1], self.dropout, "output")
        return [self.head(half) for half in jnp.split(top, len(_DIRECTIONS), axis=-1)]


def zipf_ids(key: Array, count: int, vocab_size: int) -> Int[Array, " count"]:
    """A band of ids and then a place in it: one float32 has too few values to reach all of a million ids."""
    band, place = jax.random.uniform(key, (2, count))
    starts = jnp.asarray(np.geomspace(1, vocab_size + 1, _BANDS, endpoint=False))[(band * _BANDS).astype(jnp.int32)]
    ranks = starts + starts * jnp.expm1(place * math.log(vocab_size + 1) / _BANDS)
    return jnp.minimum(ranks.astype(jnp.int32), vocab_size) - 1


def sampled_cross_entropy(
    logits: Logits, targets: Int[Array, "batch length"], samples: int, context: Context
) -> Float[Array, "batch length"]:
    """The normaliser is estimated from each row's own draws, by Zipf's law: a vocabulary's ids go by count."""
    hidden, bias, scale = logits.hidden, logits.bias, math.log(logits.vocab_size + 1)
    assert bias is not None
    drawn = jax.vmap(lambda key: zipf_ids(key, samples, logits.vocab_size))(context.keys("samples"))
    expected = samples * jnp.log1p(1 / (drawn + 1)) / scale
    own, others = (
        lookup_embeddings(logits.table, ids, hidden.dtype, "vocab").astype(hidden.dtype) for ids in (targets, drawn)
    )
    own_bias, other_biases = (
        lookup_embeddings(bias[:, None], ids, jnp.float32, "vocab")[..., 0] for ids in (targets, drawn)
    )
    right = jnp.einsum("blw,blw->bl", hidden, own, preferred_element_type=jnp.float32) + own_bias
    wrong = jnp.einsum("blw,bsw->bls", hidden, others, preferred_element_type=jnp.float32)
    wrong = jnp.where(
        targets[..., None] == drawn[:, None], BLOCKED, wrong + (other_biases - jnp.log(expected))[:, None]
    )
    normaliser = jnp.logaddexp(right, jax.nn.logsumexp(wrong, axis=-1))
    return normaliser - right + context.z_loss * jnp.square(normaliser)
