"""A small generator fills the masks, and the discriminator says which tokens now differ from the text."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float, Int

from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.batches import Field
from blankverse.models.auxiliary import Ratio
from blankverse.models.backbones import Encoder, encoder_stack
from blankverse.models.context import Context
from blankverse.models.embeddings import Embeddings, Tokens
from blankverse.models.heads import BinaryHead, VocabularyHead
from blankverse.models.logits import Logits
from blankverse.models.parameters import AbstractModel, map_specs
from blankverse.objectives.device_half import (
    Batch,
    DeviceHalf,
    Losses,
    Part,
    at_columns,
    row_losses,
    softmax_losses,
    tokens_of,
)
from blankverse.objectives.masked.rtd.host import RtdSettings


def generator_config(discriminator: ModelConfig, size: float) -> ModelConfig:
    width = max(2, round(discriminator.width * size))
    heads = max(1, width // 64)
    shape = {"width": width, "heads": heads, "kv_heads": None, "ffn_width": 4 * width}
    head_width = width // heads // 2 * 2  # Even, in case positions are rotary.
    return discriminator.model_copy(
        update=shape | {"head_width": head_width, "embedding_width": discriminator.embedding_size}
    )


class Generator(nnx.Module):
    """A masked LM with no embeddings of its own."""

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        self.encoder = encoder_stack(config)
        self.head = VocabularyHead(config, vocab_size)

    def __call__(self, batch: Batch, embeddings: Embeddings, context: Context) -> Logits:
        tokens = tokens_of(batch)
        hidden = self.encoder(embeddings(tokens, context), tokens, context)
        return self.head(at_columns(hidden, batch["selected"]), embeddings)


class RtdDevice(DeviceHalf):
    task = "token-detection"
    training_only = ("generator", "offsets")

    def __init__(self, settings: RtdSettings, model: ModelConfig, vocab_size: int) -> None:
        self.settings = settings
        self.backbone = Encoder(model, vocab_size)
        self.head = BinaryHead(model)
        self.generator = Generator(generator_config(model, settings.generator_size), vocab_size)
        zeros = map_specs(self.backbone.embeddings, lambda one: dataclasses.replace(one, mean=0.0, std=0.0))
        self.offsets = zeros if settings.sharing == "disentangled" else None
        self._shared = tuple(AbstractModel(zeros).param_specs)

    def weight(self, term: str) -> float:
        return self.settings.discriminator_weight if term == "discriminator" else 1.0

    def counts(self, batch: Batch) -> dict[str, Array]:
        return {"generator": batch["scored"].sum(), "discriminator": (batch["segments"] > 0).sum()}

    def losses(self, batch: Batch, context: Context) -> Losses:
        counts = self.counts(batch)
        proposals = self.generator(batch, self.backbone.embeddings, context.within("generator"))
        sums = proposals.cross_entropy(batch["targets"], batch["scored"], context.z_loss)
        generator = softmax_losses("generator", sums, counts["generator"], context)

        corrupted = _write_selected(batch, proposals.sample(context.keys("sampling")))
        replaced = corrupted != _write_selected(batch, batch["targets"])  # A right guess is no replacement.
        logits = self.logits(tokens_of(batch)._replace(ids=corrupted), context=context)
        real = batch["segments"] > 0
        by_row = jnp.sum(optax.sigmoid_binary_cross_entropy(logits, replaced), axis=1, where=real)
        flagged = (logits > 0) & real
        return generator | row_losses(
            "discriminator",
            by_row,
            discriminator_accuracy=Ratio(jnp.sum(flagged == replaced, where=real), counts["discriminator"]),
            discriminator_precision=Ratio(jnp.sum(flagged & replaced), flagged.sum()),
            discriminator_recall=Ratio(jnp.sum(flagged & replaced), replaced.sum()),
            replaced_share=Ratio(replaced.sum(), counts["discriminator"]),
        )

    def logits(self, *inputs: Tokens, context: Context) -> Float[Array, "batch length"]:
        embeddings = self.backbone.embeddings
        if self.offsets is not None:
            shared, structure = jax.tree.flatten(jax.lax.stop_gradient(embeddings))
            embeddings = jax.tree.unflatten(structure, map(jnp.add, shared, jax.tree.leaves(self.offsets)))
        return self.head(self.backbone.encoder(embeddings(inputs[0], context), inputs[0], context))

    def addends(self) -> Mapping[str, str]:
        return {f"backbone.embeddings.{name}": f"offsets.{name}" for name in self._shared if self.offsets is not None}

    def parts(self) -> Mapping[str, Part]:
        homes = {"backbone.encoder": "generator.encoder", "backbone": "backbone", "head": "generator.head"}
        return {"generator": Part("mlm", self.generator.encoder.config, homes)}

    def flops(self, fields: Mapping[str, Field]) -> float:
        (length,), (selected,) = fields["inputs"].shape, fields["selected"].shape
        generator = self.generator.encoder.flops(length) + self.generator.head.flops(selected)
        return generator + self.backbone.encoder.flops(length) + self.head.flops(length)


def _write_selected(batch: Batch, ids: Int[Array, "batch selected"]) -> Int[Array, "batch length"]:
    """The inputs, with `ids` at the scored positions."""
    columns = jnp.where(batch["scored"], batch["selected"], batch["inputs"].shape[1] + jnp.arange(ids.shape[1]))
    write = jax.vmap(lambda row, at, new: row.at[at].set(new, mode="drop", unique_indices=True))
    return write(batch["inputs"], columns, ids)
