"""An encoder-decoder, scored on every token of the target."""

from collections.abc import Mapping
from typing import ClassVar

from jaxtyping import Array, Float

from blankverse.configs.model import ModelConfig
from blankverse.configs.settings import Settings
from blankverse.data_pipeline.batches import Field
from blankverse.models.backbones import EncoderDecoder
from blankverse.models.context import Context
from blankverse.models.embeddings import Tokens
from blankverse.models.heads import VocabularyHead
from blankverse.models.logits import Logits
from blankverse.objectives.device_half import Batch, DeviceHalf, Losses, softmax_losses, tokens_of


class SpanDevice(DeviceHalf):
    task = "seq2seq-lm"
    term: ClassVar[str] = "span"

    def __init__(self, settings: Settings, model: ModelConfig, vocab_size: int) -> None:
        self.backbone = EncoderDecoder(model, vocab_size)
        self.head = VocabularyHead(model, vocab_size)

    def counts(self, batch: Batch) -> dict[str, Array]:
        return {self.term: (batch["decoder_segments"] > 0).sum()}

    def losses(self, batch: Batch, context: Context) -> Losses:
        scored = batch["decoder_segments"] > 0
        logits = self._predict(tokens_of(batch), tokens_of(batch, "decoder_"), context)
        sums = logits.cross_entropy(batch["targets"], scored, context.z_loss)
        return softmax_losses(self.term, sums, scored.sum(), context)

    def logits(self, *inputs: Tokens, context: Context) -> Float[Array, "batch length vocab"]:
        return self._predict(inputs[0], inputs[1], context).dense()

    def flops(self, fields: Mapping[str, Field]) -> float:
        (source,), (target,) = fields["inputs"].shape, fields["targets"].shape
        stacks = self.backbone.encoder.flops(source) + self.backbone.decoder.flops(target, source)
        return stacks + self.head.flops(target)

    def _predict(self, source: Tokens, target: Tokens, context: Context) -> Logits:
        return self.head(self.backbone(source, target, context), self.backbone.embeddings)
