"""An encoder, whose head runs on the selected positions alone."""

from collections.abc import Mapping

from jaxtyping import Array, Float

from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.batches import Field
from blankverse.models.backbones import Encoder
from blankverse.models.context import Context
from blankverse.models.embeddings import Tokens
from blankverse.models.heads import VocabularyHead
from blankverse.models.layers import Hidden
from blankverse.objectives.device_half import Batch, DeviceHalf, Losses, at_columns, softmax_losses, tokens_of
from blankverse.objectives.masked.mlm.settings import MlmSettings


class MlmDevice(DeviceHalf):
    task = "masked-lm"

    def __init__(self, settings: MlmSettings, model: ModelConfig, vocab_size: int) -> None:
        self.backbone = Encoder(model, vocab_size)
        self.head = VocabularyHead(model, vocab_size)

    def counts(self, batch: Batch) -> dict[str, Array]:
        return {"mlm": batch["scored"].sum()}

    def losses(self, batch: Batch, context: Context) -> Losses:
        return self.head_losses(self.backbone(tokens_of(batch), context), batch, context)

    def head_losses(self, hidden: Hidden, batch: Batch, context: Context) -> Losses:
        logits = self.head(at_columns(hidden, batch["selected"]), self.backbone.embeddings)
        sums = logits.cross_entropy(batch["targets"], batch["scored"], context.z_loss)
        return softmax_losses("mlm", sums, batch["scored"].sum(), context)

    def logits(self, *inputs: Tokens, context: Context) -> Float[Array, "batch length vocab"]:
        return self.head(self.backbone(inputs[0], context), self.backbone.embeddings).dense()

    def flops(self, fields: Mapping[str, Field]) -> float:
        return self.backbone.encoder.flops(*fields["inputs"].shape) + self.head.flops(*fields["selected"].shape)
