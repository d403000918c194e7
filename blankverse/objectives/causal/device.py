"""A decoder, scored at every real position."""

from collections.abc import Mapping

from jaxtyping import Array, Float

from blankverse.configs.schema import ModelConfig, Settings
from blankverse.data_pipeline.batches import Field
from blankverse.models.backbones import Decoder, Tokens
from blankverse.models.context import Context
from blankverse.models.heads import VocabularyHead
from blankverse.models.logits import Logits
from blankverse.objectives.device_half import Batch, DeviceHalf, Losses, softmax_losses, tokens_of


class CausalDevice(DeviceHalf):
    task = "causal-lm"

    def __init__(self, settings: Settings, model: ModelConfig, vocab_size: int) -> None:
        self.backbone = Decoder(model, vocab_size)
        self.head = VocabularyHead(model, vocab_size)

    def counts(self, batch: Batch) -> dict[str, Array]:
        return {"causal": (batch["segments"] > 0).sum()}

    def losses(self, batch: Batch, context: Context) -> Losses:
        scored = batch["segments"] > 0
        sums = self._predict(tokens_of(batch), context).cross_entropy(batch["targets"], scored, context.z_loss)
        return softmax_losses("causal", sums, scored.sum(), context)

    def logits(self, *inputs: Tokens, context: Context) -> Float[Array, "batch length vocab"]:
        return self._predict(inputs[0], context).dense()

    def flops(self, fields: Mapping[str, Field]) -> float:
        (length,) = fields["inputs"].shape
        return self.backbone.decoder.flops(length) + self.head.flops(length)

    def _predict(self, tokens: Tokens, context: Context) -> Logits:
        return self.head(self.backbone(tokens, context), self.backbone.embeddings)
