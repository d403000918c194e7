"""The encoder reads MASK in the place of each word, with the word's noisy vector added, and predicts the clean one."""

import math
from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.batches import Field
from blankverse.kernels.embedding import lookup_embeddings
from blankverse.models.auxiliary import Ratio
from blankverse.models.backbones import Encoder
from blankverse.models.context import Context
from blankverse.models.embeddings import Tokens
from blankverse.models.layers import Linear
from blankverse.models.logits import Logits
from blankverse.models.parameters import parameter
from blankverse.models.weights import padded_vocab
from blankverse.objectives.device_half import Batch, DeviceHalf, Losses, tokens_of
from blankverse.objectives.diffusion.diffusion_lm.host import DiffusionLmSettings
from blankverse.objectives.diffusion.timestep import Levels, TimestepEmbedding

Vectors = Float[Array, "batch length vector_width"]


class WordVectors(nnx.Module):
    def __init__(self, width: int, model: ModelConfig, vocab_size: int) -> None:
        self.vocab_size, self.chunk = vocab_size, model.loss_chunk_size
        self.tokens = parameter((padded_vocab(vocab_size), width), ("vocab", None), "embedding", std=1.0)
        by_fan_in = model.model_copy(update={"init": "fan_in"})
        self.up = Linear(by_fan_in, (width, model.embedding_size), (None, "embed"))
        self.down = Linear(model, (model.width, width), ("embed", None), role="head")

    def rounded(self, vectors: Vectors) -> Logits:
        """Minus half the squared distance to each word, but for what all words share."""
        table = self.tokens[...]
        return Logits(vectors, table, -jnp.square(table).sum(axis=1) / 2, self.vocab_size, self.chunk)


class DiffusionLmDevice(DeviceHalf):
    term: ClassVar[str] = "diffusion_lm"
    noise = "gaussian"

    def __init__(self, settings: DiffusionLmSettings, model: ModelConfig, vocab_size: int) -> None:
        self.settings = settings
        self.backbone = Encoder(model, vocab_size)
        self.vectors = WordVectors(settings.vector_width, model, vocab_size)
        self.clock = TimestepEmbedding(model)

    def counts(self, batch: Batch) -> dict[str, Array]:
        return {self.term: batch["scored"].sum()}

    def losses(self, batch: Batch, context: Context) -> Losses:
        scored, levels, schedule = batch["scored"], batch["noise_level"], self.settings.levels
        words = lookup_embeddings(self.vectors.tokens[...], batch["targets"], jnp.float32, "vocab")
        jitter, noise = jax.vmap(lambda key: jax.random.normal(key, (2, *words.shape[1:])), out_axes=1)(
            context.keys("noise")
        )
        start = words + math.sqrt(schedule[0]) * jitter
        noisy = jnp.sqrt(1 - levels)[:, None, None] * start + jnp.sqrt(levels)[:, None, None] * noise
        denoised = self.denoised(tokens_of(batch), noisy, scored, levels, context)

        goals = jnp.where(batch["is_first_step"][:, None, None], words, start)
        errors = jnp.sum(jnp.square(denoised - goals).mean(axis=2), axis=1, where=scored)
        priors = float(1 - schedule[-1]) * jnp.sum(jnp.square(start).mean(axis=2), axis=1, where=scored)
        rounding = self.vectors.rounded(start).cross_entropy(batch["targets"], scored)
        parts = {"squared_error": errors.sum(), "rounding_error": rounding.loss}
        return Losses(
            {self.term: errors.sum() + priors.sum() + rounding.loss},
            {name: Ratio(total, scored.sum()) for name, total in parts.items()},
            {self.term: errors + priors + rounding.by_row},
        )

    def denoised(
        self, tokens: Tokens, noisy: Vectors, is_word: Bool[Array, "batch length"], levels: Levels, context: Context
    ) -> Vectors:
        lifted = self.vectors.up(noisy.astype(context.dtype)) * is_word[..., None]
        x = self.backbone.embeddings(tokens, context) + lifted + self.clock(levels, lifted.shape[1], context)
        return self.vectors.down(self.backbone.encoder(x, tokens, context).astype(jnp.float32))

    def logits(self, *inputs: Tokens, context: Context) -> Float[Array, "batch length vocab"]:
        tokens = inputs[0]
        words, levels = self.vectors.tokens[...][tokens.ids], jnp.zeros(len(tokens.ids))
        return self.vectors.rounded(self.denoised(tokens, words, tokens.segments > 0, levels, context)).dense()

    def flops(self, fields: Mapping[str, Field]) -> float:
        (length,), model = fields["inputs"].shape, self.backbone.encoder.config
        outside = self.settings.vector_width * (model.embedding_size + model.width + self.vectors.vocab_size)
        return self.backbone.encoder.flops(length) + 2 * length * outside
