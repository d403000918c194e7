"""A masked LM whose loss at each position has a weight. The host has worked out the noise and the weights."""

from collections.abc import Mapping
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from blankverse.configs.model import ModelConfig
from blankverse.configs.settings import Settings
from blankverse.data_pipeline.batches import Field
from blankverse.models.backbones import Encoder
from blankverse.models.context import Context
from blankverse.models.embeddings import Tokens
from blankverse.models.heads import VocabularyHead
from blankverse.models.layers import Hidden
from blankverse.models.logits import Logits
from blankverse.objectives.device_half import Batch, DeviceHalf, Losses, Noise, softmax_losses, tokens_of
from blankverse.objectives.diffusion.timestep import Levels, TimestepEmbedding


class MdlmDevice(DeviceHalf):
    task = "masked-lm"
    exports_settings = True
    noise: Noise = "masks"
    term: ClassVar[str] = "mdlm"

    def __init__(self, settings: Settings, model: ModelConfig, vocab_size: int) -> None:
        self.settings = settings
        self.backbone = Encoder(model, vocab_size)
        self.head = VocabularyHead(model, vocab_size)
        self.clock = TimestepEmbedding(model) if getattr(settings, "time_input", False) else None
        if self.clock is not None:
            self.export_obstacle = (
                "no Hugging Face class takes the time as an input, as objective.time_input=true asks. Train without it."
            )

    def counts(self, batch: Batch) -> dict[str, Array]:
        return {self.term: batch["scored"].sum()}

    def losses(self, batch: Batch, context: Context) -> Losses:
        sums = self.predict(batch, context).cross_entropy(batch["targets"], batch["weights"], context.z_loss)
        return softmax_losses(self.term, sums, batch["weights"].sum(), context)

    def hidden(self, tokens: Tokens, levels: Levels, context: Context) -> Hidden:
        x = self.backbone.embeddings(tokens, context)
        if self.clock is not None:
            x += self.clock(levels, x.shape[1], context)
        return self.backbone.encoder(x, tokens, context)

    def predict(self, batch: Batch, context: Context) -> Logits:
        hidden = self.hidden(tokens_of(batch), batch["noise_level"], context)
        return self.possible(self.head(hidden, self.backbone.embeddings), batch)

    def possible(self, logits: Logits, batch: Batch) -> Logits:
        """Without the classes that no clean text has."""
        return logits.only(lambda ids: ids != batch["mask_id"].max())

    def logits(self, *inputs: Tokens, context: Context) -> Float[Array, "batch length vocab"]:
        return self.head(
            self.hidden(inputs[0], jnp.zeros(len(inputs[0].ids)), context), self.backbone.embeddings
        ).dense()

    def flops(self, fields: Mapping[str, Field]) -> float:
        (length,) = fields["inputs"].shape
        return self.backbone.encoder.flops(length) + self.head.flops(length)


class LladaDevice(MdlmDevice):
    term = "llada"

    def possible(self, logits: Logits, batch: Batch) -> Logits:
        return logits
