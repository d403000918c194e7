"""A softmax over each piece's own positions for the answer's start, and another for its end."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from blankverse.configs.model import ModelConfig
from blankverse.finetuning.device import Scores, TaskDevice
from blankverse.finetuning.qa.host import QaSettings
from blankverse.objectives.device_half import Batch, Losses, row_losses


class QaDevice(TaskDevice):
    task = "question-answering"
    term = "qa"

    def __init__(self, settings: QaSettings, model: ModelConfig, vocab_size: int) -> None:
        self.labels = ("start", "end")
        self.build(model, vocab_size, len(self.labels))

    def counts(self, batch: Batch) -> dict[str, Array]:
        return {self.term: batch["is_start"].sum()}

    def score_losses(self, scores: Scores, batch: Batch) -> Losses:
        is_same = batch["segments"][:, :, None] == batch["segments"][:, None]
        totals = jax.nn.logsumexp(jnp.where(is_same[..., None], scores[:, None], -jnp.inf), axis=2)
        is_target = jnp.stack([batch["is_start"], batch["is_end"]], axis=-1)
        return row_losses(self.term, jnp.sum(totals - scores, axis=(1, 2), where=is_target) / 2)
