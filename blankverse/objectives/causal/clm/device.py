"""A decoder, scored at every real position that has a target."""

from collections.abc import Mapping
from typing import ClassVar

from jaxtyping import Array, Bool, Float

from blankverse.configs.model import ModelConfig
from blankverse.configs.settings import Settings
from blankverse.data_pipeline.batches import Field
from blankverse.data_pipeline.rows import NO_TOKEN
from blankverse.models.auxiliary import Ratio
from blankverse.models.backbones import Decoder
from blankverse.models.context import Context
from blankverse.models.embeddings import Tokens
from blankverse.models.heads import VocabularyHead
from blankverse.models.logits import CrossEntropy, Logits
from blankverse.objectives.device_half import Batch, DeviceHalf, Losses, softmax_losses, tokens_of


def scored_positions(batch: Batch) -> Bool[Array, "batch length"]:
    return (batch["segments"] > 0) & (batch["targets"] != NO_TOKEN)


class NextTokenDevice(DeviceHalf):
    term: ClassVar[str]
    reads_left_to_right = True

    def counts(self, batch: Batch) -> dict[str, Array]:
        return {self.term: scored_positions(batch).sum()}

    def losses(self, batch: Batch, context: Context) -> Losses:
        return self.next_token_losses(self.next_token_logits(tokens_of(batch), context), batch, context)

    def next_token_losses(self, logits: Logits, batch: Batch, context: Context) -> Losses:
        scored = scored_positions(batch)
        sums = logits.cross_entropy(batch["targets"], scored, context.z_loss)
        return softmax_losses(self.term, sums, scored.sum(), context) | Losses({}, self.more_metrics(sums, batch))

    def more_metrics(self, sums: CrossEntropy, batch: Batch) -> dict[str, Ratio]:
        return {}

    def logits(self, *inputs: Tokens, context: Context) -> Float[Array, "batch length vocab"]:
        return self.next_token_logits(inputs[0], context).dense()


class CausalDevice(NextTokenDevice):
    task = "causal-lm"
    term = "causal"

    def __init__(self, settings: Settings, model: ModelConfig, vocab_size: int) -> None:
        self.backbone = Decoder(model, vocab_size)
        self.head = VocabularyHead(model, vocab_size)

    def flops(self, fields: Mapping[str, Field]) -> float:
        (length,) = fields["inputs"].shape
        return self.backbone.decoder.flops(length) + self.head.flops(length)

    def next_token_logits(self, tokens: Tokens, context: Context) -> Logits:
        return self.head(self.backbone(tokens, context), self.backbone.embeddings)
