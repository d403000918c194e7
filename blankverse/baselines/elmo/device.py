"""ELMo's device half. Both directions' top layers share one softmax, and the loss is the mean of the two."""

import math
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
        def direction_losses(name: str, logits: Logits) -> Losses:
            scored = batch[name] != NO_TOKEN
            if context.training and self.samples:
                by_position = sampled_cross_entropy(logits, jnp.maximum(batch[name], 0), self.samples, context)
                return row_losses(name, jnp.sum(by_position, axis=1, where=scored))
            sums = logits.cross_entropy(batch[name], scored, context.z_loss)
            return softmax_losses(name, sums, scored.sum(), context)

        forward, backward = self._compute_logits(tokens_of(batch), context)
        return direction_losses("forward", forward) | direction_losses("backward", backward)

    def next_token_logits(self, tokens: Tokens, context: Context) -> Logits:
        return self._compute_logits(tokens, context)[0]

    def logits(self, *inputs: Tokens, context: Context) -> Float[Array, "batch length 2 vocab"]:
        """Return the logits of the next word and of the previous word."""
        return jnp.stack([logits.dense() for logits in self._compute_logits(inputs[0], context)], axis=2)

    def flops(self, fields: Mapping[str, Field]) -> float:
        (length,) = fields["inputs"].shape
        fraction = 1 if self.samples is None else (1 + self.samples) / self.head.vocab_size
        return self.backbone.flops(length) + len(_DIRECTIONS) * fraction * self.head.flops(length)

    def _compute_logits(self, tokens: Tokens, context: Context) -> list[Logits]:
        top = context.dropout(self.backbone.hidden_states(tokens, context)[-1], self.dropout, "output")
        return [self.head(half) for half in jnp.split(top, len(_DIRECTIONS), axis=-1)]


def sample_zipf_ids(key: Array, count: int, vocab_size: int) -> Int[Array, " count"]:
    """Sample a band of ids and then an offset in it, since one float32 has too few values to reach a million ids."""
    band, offset = jax.random.uniform(key, (2, count))
    starts = jnp.asarray(np.geomspace(1, vocab_size + 1, _BANDS, endpoint=False))[(band * _BANDS).astype(jnp.int32)]
    ranks = starts + starts * jnp.expm1(offset * math.log(vocab_size + 1) / _BANDS)
    return jnp.minimum(ranks.astype(jnp.int32), vocab_size) - 1


def sampled_cross_entropy(
    logits: Logits, targets: Int[Array, "batch length"], samples: int, context: Context
) -> Float[Array, "batch length"]:
    """Compute a sampled softmax loss. Each row samples from Zipf's law, since ids are sorted by frequency."""
    hidden, bias, scale = logits.hidden, logits.bias, math.log(logits.vocab_size + 1)
    assert bias is not None
    sampled = jax.vmap(lambda key: sample_zipf_ids(key, samples, logits.vocab_size))(context.keys("samples"))
    expected_count = samples * jnp.log1p(1 / (sampled + 1)) / scale
    target_rows, sampled_rows = (
        lookup_embeddings(logits.table, ids, hidden.dtype, "vocab").astype(hidden.dtype) for ids in (targets, sampled)
    )
    target_bias, sampled_bias = (
        lookup_embeddings(bias[:, None], ids, jnp.float32, "vocab")[..., 0] for ids in (targets, sampled)
    )
    target_logit = jnp.einsum("blw,blw->bl", hidden, target_rows, preferred_element_type=jnp.float32) + target_bias
    sampled_logits = jnp.einsum("blw,bsw->bls", hidden, sampled_rows, preferred_element_type=jnp.float32)
    sampled_logits += (sampled_bias - jnp.log(expected_count))[:, None]
    sampled_logits = jnp.where(targets[..., None] == sampled[:, None], BLOCKED, sampled_logits)
    log_normalizer = jnp.logaddexp(target_logit, jax.nn.logsumexp(sampled_logits, axis=-1))
    return log_normalizer - target_logit + context.z_loss * jnp.square(log_normalizer)
