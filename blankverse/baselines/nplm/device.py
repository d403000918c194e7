"""Logits are b + Wx + U tanh(d + Hx). W and U are one table, so that the softmax is the usual chunked one."""

from collections.abc import Mapping

import jax.numpy as jnp

from blankverse.baselines.nplm.host import NplmSettings
from blankverse.baselines.nplm.model import Window
from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.batches import Field
from blankverse.models.context import Context
from blankverse.models.embeddings import Tokens
from blankverse.models.heads import PlainHead
from blankverse.models.logits import Logits
from blankverse.objectives.causal.device import NextTokenDevice


class NplmDevice(NextTokenDevice):
    term = "nplm"

    def __init__(self, settings: NplmSettings, model: ModelConfig, vocab_size: int) -> None:
        self.direct, self.backbone = settings.direct, Window(model, vocab_size)
        self.head = PlainHead(model, vocab_size, model.width + self.direct * self.backbone.words * model.embedding_size)

    def next_token_logits(self, tokens: Tokens, context: Context) -> Logits:
        joined, hidden = self.backbone(tokens, context)
        return self.head(jnp.concatenate([hidden, joined], axis=-1) if self.direct else hidden)

    def flops(self, fields: Mapping[str, Field]) -> float:
        (length,) = fields["inputs"].shape
        return self.backbone.flops(length) + self.head.flops(length)
