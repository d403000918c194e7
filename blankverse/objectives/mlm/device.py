"""An encoder, whose head runs on the selected positions alone."""

from collections.abc import Mapping

import jax.numpy as jnp
from jaxtyping import Array, Float

from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.batches import Field
from blankverse.models.backbones import Encoder, Tokens
from blankverse.models.context import Context
from blankverse.models.heads import VocabularyHead
from blankverse.objectives.device_half import Batch, DeviceHalf, Losses, softmax_losses, tokens_of
from blankverse.objectives.mlm.host import MlmSettings


def at_selected(hidden: Float[Array, "batch length width"], batch: Batch) -> Float[Array, "batch selected width"]:
    return jnp.take_along_axis(hidden, batch["selected"][..., None], axis=1)


class MlmDevice(DeviceHalf):
    task = "masked-lm"

    def __init__(self, settings: MlmSettings, model: ModelConfig, vocab_size: int) -> None:
        self.backbone = Encoder(model, vocab_size)
        self.head = VocabularyHead(model, vocab_size)

    def counts(self, batch: Batch) -> dict[str, Array]:
        return {"mlm": batch["scored"].sum()}

    def losses(self, batch: Batch, context: Context) -> Losses:
        hidden = self.backbone(tokens_of(batch), context)
        logits = self.head(at_selected(hidden, batch), self.backbone.embeddings)
        sums = logits.cross_entropy(batch["targets"], batch["scored"], context.z_loss)
        return softmax_losses("mlm", sums, batch["scored"].sum(), context)

    def logits(self, *inputs: Tokens, context: Context) -> Float[Array, "batch length vocab"]:
        return self.head(self.backbone(inputs[0], context), self.backbone.embeddings).dense()

    def flops(self, fields: Mapping[str, Field]) -> float:
        return self.backbone.encoder.flops(*fields["inputs"].shape) + self.head.flops(*fields["selected"].shape)
