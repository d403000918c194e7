"""The device half of permutation LM: an encoder with two-stream attention, scored on the query stream."""

from collections.abc import Mapping
from typing import cast

import jax.numpy as jnp
from jaxtyping import Array, Float

from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.batches import Field
from blankverse.models.backbones import Encoder
from blankverse.models.context import Context
from blankverse.models.embeddings import Tokens
from blankverse.models.heads import VocabularyHead
from blankverse.models.xlnet import Columns, XLNetStack
from blankverse.objectives.device_half import Batch, DeviceHalf, Losses, softmax_losses, tokens_of
from blankverse.objectives.masked.plm.host import PlmSettings


class PlmDevice(DeviceHalf):
    task = "permutation-lm"

    def __init__(self, settings: PlmSettings, model: ModelConfig, vocab_size: int) -> None:
        self.backbone = Encoder(model, vocab_size)
        self.head = VocabularyHead(model, vocab_size)

    def counts(self, batch: Batch) -> dict[str, Array]:
        return {"plm": batch["scored"].sum()}

    def losses(self, batch: Batch, context: Context) -> Losses:
        hidden = self._query_stream(tokens_of(batch), batch["selected"], context)
        logits = self.head(hidden, self.backbone.embeddings)
        sums = logits.cross_entropy(batch["targets"], batch["scored"], context.z_loss)
        return softmax_losses("plm", sums, batch["scored"].sum(), context)

    def logits(self, *inputs: Tokens, context: Context) -> Float[Array, "batch length vocab"]:
        """Predict each token from those of lower rank or, without ranks, return the content stream's logits."""
        (tokens,) = inputs
        if tokens.ranks is None:
            hidden = self.backbone(tokens, context)
        else:
            columns = jnp.broadcast_to(jnp.arange(tokens.ids.shape[1]), tokens.ids.shape)
            hidden = self._query_stream(tokens, columns, context)
        return self.head(hidden, self.backbone.embeddings).dense()

    def flops(self, fields: Mapping[str, Field]) -> float:
        (length,), (selected,) = fields["inputs"].shape, fields["selected"].shape
        return self._stack.flops(length, query_states=selected) + self.head.flops(selected)

    @property
    def _stack(self) -> XLNetStack:
        return cast(XLNetStack, self.backbone.encoder)  # The host half refuses any other model.

    def _query_stream(self, tokens: Tokens, columns: Columns, context: Context) -> Float[Array, "batch queries width"]:
        assert self.backbone.query is not None
        embedded = self.backbone.embeddings(tokens, context)
        return self._stack.query_stream(embedded, self.backbone.query[...], tokens, columns, context)
