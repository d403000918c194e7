"""A masked LM with a second head, which sees a span's two neighbours and a place in it, but no state inside it."""

from collections.abc import Mapping

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.batches import Field
from blankverse.kernels.elementwise import activate
from blankverse.kernels.embedding import lookup_embeddings
from blankverse.models.context import Context
from blankverse.models.embeddings import Embeddings
from blankverse.models.heads import VocabularyHead
from blankverse.models.layers import Hidden, Linear, Norm, initial_std
from blankverse.models.logits import Logits
from blankverse.models.parameters import parameter
from blankverse.objectives.device_half import Batch, Losses, at_columns, softmax_losses
from blankverse.objectives.masked.mlm.device import MlmDevice
from blankverse.objectives.masked.sbo.host import SboSettings


class BoundaryHead(nnx.Module):
    def __init__(self, settings: SboSettings, model: ModelConfig, vocab_size: int) -> None:
        self.activation = model.head_activation or model.activation
        shape = (settings.boundary_targets, settings.offset_width)
        self.positions = parameter(shape, (None, None), "embedding", std=initial_std(model, shape[1]))
        self.dense = Linear(model, (2 * model.width + settings.offset_width, model.width), (None, "embed"))
        self.norm = Norm(model, model.width)
        self.head = VocabularyHead(model, vocab_size)

    def __call__(self, hidden: Hidden, batch: Batch, embeddings: Embeddings) -> Logits:
        offsets = (batch["selected"] - batch["before"] - 1) * batch["boundary_scored"]
        sides = [at_columns(hidden, batch[side]) for side in ("before", "after")]
        x = jnp.concatenate(
            [*sides, lookup_embeddings(self.positions[...], offsets, hidden.dtype).astype(hidden.dtype)], axis=-1
        )
        return self.head(self.norm(activate(self.activation, self.dense(x))), embeddings)

    def flops(self, positions: int) -> float:
        inputs, outputs = self.dense.kernel.shape
        return 2 * positions * inputs * outputs + self.head.flops(positions)


class SboDevice(MlmDevice):
    training_only = ("boundary",)

    def __init__(self, settings: SboSettings, model: ModelConfig, vocab_size: int) -> None:
        super().__init__(settings, model, vocab_size)
        self.boundary = BoundaryHead(settings, model, vocab_size)

    def counts(self, batch: Batch) -> dict[str, Array]:
        return super().counts(batch) | {"sbo": batch["boundary_scored"].sum()}

    def head_losses(self, hidden: Hidden, batch: Batch, context: Context) -> Losses:
        scored, logits = batch["boundary_scored"], self.boundary(hidden, batch, self.backbone.embeddings)
        sums = logits.cross_entropy(batch["targets"], scored, context.z_loss)
        return super().head_losses(hidden, batch, context) | softmax_losses("sbo", sums, scored.sum(), context)

    def flops(self, fields: Mapping[str, Field]) -> float:
        return super().flops(fields) + self.boundary.flops(*fields["selected"].shape)
