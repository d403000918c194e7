"""A masked LM with a two-way head on each pair's CLS. Both tasks have the same head, so either can score it."""

from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.batches import Field
from blankverse.models.auxiliary import Ratio
from blankverse.models.context import Context
from blankverse.models.heads import PairHead
from blankverse.models.layers import Hidden
from blankverse.objectives.device_half import Batch, Losses, at_columns, row_losses
from blankverse.objectives.masked.mlm.device import MlmDevice
from blankverse.objectives.masked.sentence.host import SentenceSettings


class NspDevice(MlmDevice):
    training_only = ("pair_head",)
    term: ClassVar[str] = "nsp"

    def __init__(self, settings: SentenceSettings, model: ModelConfig, vocab_size: int) -> None:
        super().__init__(settings, model, vocab_size)
        self.pair_head = PairHead(model)

    def counts(self, batch: Batch) -> dict[str, Array]:
        return super().counts(batch) | {self.term: batch["pair_scored"].sum()}

    def head_losses(self, hidden: Hidden, batch: Batch, context: Context) -> Losses:
        labels, scored = batch["pair_labels"], batch["pair_scored"]
        logits = self.pair_head(at_columns(hidden, batch["pair_starts"]))
        by_row = jnp.sum(optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, 2)), axis=1, where=scored)
        accuracy = Ratio(jnp.sum(logits.argmax(-1) == labels, where=scored), scored.sum())
        own = row_losses(self.term, by_row, **{f"{self.term}_accuracy": accuracy})
        return super().head_losses(hidden, batch, context) | own

    def flops(self, fields: Mapping[str, Field]) -> float:
        return super().flops(fields) + self.pair_head.flops(*fields["pair_starts"].shape)


class SopDevice(NspDevice):
    term = "sop"
