"""The device halves of span corruption, prefix LM and UL2. Their differences are almost all in the batch."""

from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from blankverse.configs.model import ModelConfig
from blankverse.configs.settings import Settings
from blankverse.data_pipeline.batches import Field
from blankverse.models.auxiliary import Ratio
from blankverse.models.backbones import EncoderDecoder
from blankverse.models.context import Context
from blankverse.models.embeddings import Tokens
from blankverse.models.heads import VocabularyHead
from blankverse.models.logits import Logits
from blankverse.objectives.causal.device import CausalDevice
from blankverse.objectives.device_half import Batch, DeviceHalf, Losses, softmax_losses, tokens_of
from blankverse.objectives.seq2seq.host import Ul2Settings


class SpanDevice(DeviceHalf):
    """An encoder-decoder that is scored on every token of the target."""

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
        return self.head(self.backbone(source, target, context), self.backbone.target_embeddings)


class PrefixDevice(SpanDevice):
    term = "prefix"
    exports_settings = True


class PrefixDecoderDevice(CausalDevice):
    term = "prefix"


class _Ul2Metrics(DeviceHalf):
    """A mixin that also logs the loss of each denoiser."""

    term = "ul2"

    def __init__(self, settings: Ul2Settings, model: ModelConfig, vocab_size: int) -> None:
        super().__init__(settings, model, vocab_size)  # type: ignore[safe-super]
        self.names = tuple(denoiser.name for denoiser in settings.denoisers)

    def losses(self, batch: Batch, context: Context) -> Losses:
        losses = super().losses(batch, context)  # type: ignore[safe-super]
        by_row = losses.by_row["ul2"], jax.vmap(self.counts)(batch)["ul2"]
        metrics = {
            f"ul2_loss/{name}": Ratio(*(jnp.sum(values, where=batch["denoisers"] == index) for values in by_row))
            for index, name in enumerate(self.names)
        }
        return losses | Losses({}, metrics)


class Ul2Device(_Ul2Metrics, SpanDevice):
    exports_settings = True


class Ul2DecoderDevice(_Ul2Metrics, PrefixDecoderDevice):
    pass
