"""The device halves of masked LM and of the objectives that add to it: SBO, NSP, SOP and replaced-token detection."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float, Int

from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.batches import Field
from blankverse.kernels.elementwise import activate
from blankverse.kernels.embedding import lookup_embeddings
from blankverse.models.auxiliary import Ratio
from blankverse.models.backbones import Encoder, encoder_stack
from blankverse.models.context import Context
from blankverse.models.embeddings import Embeddings, Tokens
from blankverse.models.heads import BinaryHead, PairHead, VocabularyHead
from blankverse.models.layers import Hidden, Linear, Norm, initial_std
from blankverse.models.logits import Logits
from blankverse.models.parameters import AbstractModel, map_specs, parameter
from blankverse.objectives.alignment import is_shifted
from blankverse.objectives.device_half import (
    Batch,
    DeviceHalf,
    Losses,
    gather_columns,
    row_losses,
    shift_states,
    softmax_losses,
    tokens_of,
)
from blankverse.objectives.masked.host import MaskingSettings, RtdSettings, SboSettings, SentenceSettings
from blankverse.objectives.protocols import Part


class MlmDevice(DeviceHalf):
    """An encoder whose head runs only on the selected positions."""

    task = "masked-lm"

    def __init__(self, settings: MaskingSettings, model: ModelConfig, vocab_size: int) -> None:
        self.shift = is_shifted(settings)
        self.backbone = Encoder(model, vocab_size)
        self.head = VocabularyHead(model, vocab_size)

    def counts(self, batch: Batch) -> dict[str, Array]:
        return {"mlm": batch["scored"].sum()}

    def losses(self, batch: Batch, context: Context) -> Losses:
        return self.head_losses(self._encode(tokens_of(batch), context), batch, context)

    def head_losses(self, hidden: Hidden, batch: Batch, context: Context) -> Losses:
        logits = self.head(gather_columns(hidden, batch["selected"]), self.backbone.embeddings)
        sums = logits.cross_entropy(batch["targets"], batch["scored"], context.z_loss)
        return softmax_losses("mlm", sums, batch["scored"].sum(), context)

    def logits(self, *inputs: Tokens, context: Context) -> Float[Array, "batch length vocab"]:
        return self.head(self._encode(inputs[0], context), self.backbone.embeddings).dense()

    def hidden(self, tokens: Tokens, levels: Float[Array, " batch"], context: Context) -> Hidden:
        return self._encode(tokens, context)

    def _encode(self, tokens: Tokens, context: Context) -> Hidden:
        hidden = self.backbone(tokens, context)
        return shift_states(hidden, tokens.positions) if self.shift else hidden

    def flops(self, fields: Mapping[str, Field]) -> float:
        return self.backbone.encoder.flops(*fields["inputs"].shape) + self.head.flops(*fields["selected"].shape)


class BoundaryHead(nnx.Module):
    """Predicts a span's tokens from the states of its two neighbors and an offset, but from no state inside it."""

    def __init__(self, settings: SboSettings, model: ModelConfig, vocab_size: int) -> None:
        self.activation = model.head_activation or model.activation
        shape = (settings.boundary_targets, settings.offset_width)
        self.positions = parameter(shape, (None, None), "embedding", std=initial_std(model, shape[1]))
        self.dense = Linear(model, (2 * model.width + settings.offset_width, model.width), (None, "embed"))
        self.norm = Norm(model, model.width)
        self.head = VocabularyHead(model, vocab_size)

    def __call__(self, hidden: Hidden, batch: Batch, embeddings: Embeddings) -> Logits:
        offsets = (batch["selected"] - batch["before"] - 1) * batch["boundary_scored"]
        sides = [gather_columns(hidden, batch[side]) for side in ("before", "after")]
        positions = lookup_embeddings(self.positions[...], offsets, hidden.dtype).astype(hidden.dtype)
        x = jnp.concatenate([*sides, positions], axis=-1)
        return self.head(self.norm(activate(self.activation, self.dense(x))), embeddings)

    def flops(self, positions: int) -> float:
        inputs, outputs = self.dense.kernel.shape
        return 2 * positions * inputs * outputs + self.head.flops(positions)


class SboDevice(MlmDevice):
    """SpanBERT: a masked LM with a boundary head."""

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


class NspDevice(MlmDevice):
    """A masked LM with a two-class head on each pair's CLS. NSP and SOP share the head, so either can score it."""

    training_only = ("pair_head",)
    term: ClassVar[str] = "nsp"

    def __init__(self, settings: SentenceSettings, model: ModelConfig, vocab_size: int) -> None:
        super().__init__(settings, model, vocab_size)
        self.pair_head = PairHead(model)

    def counts(self, batch: Batch) -> dict[str, Array]:
        return super().counts(batch) | {self.term: batch["pair_scored"].sum()}

    def head_losses(self, hidden: Hidden, batch: Batch, context: Context) -> Losses:
        labels, scored = batch["pair_labels"], batch["pair_scored"]
        logits = self.pair_head(gather_columns(hidden, batch["pair_starts"]))
        by_row = jnp.sum(optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, 2)), axis=1, where=scored)
        accuracy = Ratio(jnp.sum(logits.argmax(-1) == labels, where=scored), scored.sum())
        pair_losses = row_losses(self.term, by_row, **{f"{self.term}_accuracy": accuracy})
        return super().head_losses(hidden, batch, context) | pair_losses

    def flops(self, fields: Mapping[str, Field]) -> float:
        return super().flops(fields) + self.pair_head.flops(*fields["pair_starts"].shape)


class SopDevice(NspDevice):
    term = "sop"


def generator_config(discriminator: ModelConfig, size: float) -> ModelConfig:
    width = max(2, round(discriminator.width * size))
    heads = max(1, width // 64)
    head_width = width // heads // 2 * 2  # Even, in case positions are rotary.
    shape = {"width": width, "heads": heads, "kv_heads": None, "head_width": head_width, "ffn_width": 4 * width}
    return discriminator.model_copy(update=shape | {"embedding_width": discriminator.embedding_size})


class RtdGenerator(nnx.Module):
    """A masked LM that uses the discriminator's embeddings."""

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        self.encoder = encoder_stack(config)
        self.head = VocabularyHead(config, vocab_size)

    def __call__(self, batch: Batch, embeddings: Embeddings, context: Context) -> Logits:
        tokens = tokens_of(batch)
        hidden = self.encoder(embeddings(tokens, context), tokens, context)
        return self.head(gather_columns(hidden, batch["selected"]), embeddings)


class RtdDevice(DeviceHalf):
    """ELECTRA: a small generator fills the masks, and the discriminator predicts which tokens differ from the text.

    This class implements `CompositeModel`.
    """

    task = "token-detection"
    training_only = ("generator", "offsets")

    def __init__(self, settings: RtdSettings, model: ModelConfig, vocab_size: int) -> None:
        self.settings = settings
        self.backbone = Encoder(model, vocab_size)
        self.head = BinaryHead(model)
        self.generator = RtdGenerator(generator_config(model, settings.generator_size), vocab_size)
        zeros = map_specs(self.backbone.embeddings, lambda spec: dataclasses.replace(spec, mean=0.0, std=0.0))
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
        replaced = corrupted != _write_selected(batch, batch["targets"])  # A correct guess is not a replacement.
        logits = self.logits(tokens_of(batch)._replace(ids=corrupted), context=context)
        real = batch["segments"] > 0
        by_row = jnp.sum(optax.sigmoid_binary_cross_entropy(logits, replaced), axis=1, where=real)
        flagged = (logits > 0) & real
        largest = Losses({}, max_logits={"discriminator": jnp.max(jnp.abs(logits), where=real, initial=0)})
        return (
            generator
            | largest
            | row_losses(
                "discriminator",
                by_row,
                discriminator_accuracy=Ratio(jnp.sum(flagged == replaced, where=real), counts["discriminator"]),
                discriminator_precision=Ratio(jnp.sum(flagged & replaced), flagged.sum()),
                discriminator_recall=Ratio(jnp.sum(flagged & replaced), replaced.sum()),
                replaced_share=Ratio(replaced.sum(), counts["discriminator"]),
            )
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
        prefixes = {"backbone.encoder": "generator.encoder", "backbone": "backbone", "head": "generator.head"}
        return {"generator": Part("mlm", self.generator.encoder.config, prefixes)}

    def flops(self, fields: Mapping[str, Field]) -> float:
        (length,), (selected,) = fields["inputs"].shape, fields["selected"].shape
        generator = self.generator.encoder.flops(length) + self.generator.head.flops(selected)
        return generator + self.backbone.encoder.flops(length) + self.head.flops(length)


def _write_selected(batch: Batch, ids: Int[Array, "batch selected"]) -> Int[Array, "batch length"]:
    """Return the inputs with `ids` written at the scored positions."""
    columns = jnp.where(batch["scored"], batch["selected"], batch["inputs"].shape[1] + jnp.arange(ids.shape[1]))
    write = jax.vmap(lambda row, at, new: row.at[at].set(new, mode="drop", unique_indices=True))
    return write(batch["inputs"], columns, ids)
