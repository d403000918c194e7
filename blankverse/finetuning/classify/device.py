"""A decoder goes on predicting its tokens beside the task, as GPT-1 does."""

from collections.abc import Mapping

import jax.numpy as jnp
from jaxtyping import Array, Bool

from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.batches import Field
from blankverse.finetuning.classify.host import RegressSettings
from blankverse.finetuning.device import Scores, TaskDevice
from blankverse.models.context import Context
from blankverse.models.heads import VocabularyHead
from blankverse.models.layers import Hidden
from blankverse.objectives.device_half import Batch, Losses, row_losses, softmax_losses


class ClassifyDevice(TaskDevice):
    task = "sequence-classification"
    head_task = "causal-lm"
    training_only = ("head",)
    term = "classify"

    def __init__(self, settings: RegressSettings, model: ModelConfig, vocab_size: int) -> None:
        self.labels, self.lm_weight = getattr(settings, "labels", None) or ("score",), settings.lm_weight
        self.build(model, vocab_size, len(self.labels))
        self.head = VocabularyHead(model, vocab_size) if model.stack == "decoder" and self.lm_weight else None

    def weight(self, term: str) -> float:
        return self.lm_weight if term == "causal" else 1.0

    def counts(self, batch: Batch) -> dict[str, Array]:
        return super().counts(batch) | ({} if self.head is None else {"causal": _has_next(batch).sum()})

    def head_losses(self, hidden: Hidden, batch: Batch, context: Context) -> Losses:
        losses = super().head_losses(hidden, batch, context)
        if self.head is None:
            return losses
        logits, scored = self.head(hidden, self.backbone.embeddings), _has_next(batch)
        sums = logits.cross_entropy(jnp.roll(batch["inputs"], -1, axis=1), scored, context.z_loss)
        return losses | softmax_losses("causal", sums, scored.sum(), context)

    def flops(self, fields: Mapping[str, Field]) -> float:
        return super().flops(fields) + (0 if self.head is None else self.head.flops(*fields["inputs"].shape))


class RegressDevice(ClassifyDevice):
    term = "regress"

    def score_losses(self, scores: Scores, batch: Batch) -> Losses:
        return row_losses(self.term, jnp.sum((scores[..., 0] - batch["targets"]) ** 2, axis=1, where=batch["scored"]))


def _has_next(batch: Batch) -> Bool[Array, "batch length"]:
    return jnp.roll(batch["positions"], -1, axis=1) > 0
