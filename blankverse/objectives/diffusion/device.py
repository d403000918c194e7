"""The device halves of the diffusion objectives."""

import math
from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from blankverse.configs.model import ModelConfig
from blankverse.configs.settings import Settings
from blankverse.data_pipeline.batches import Field
from blankverse.kernels.embedding import lookup_embeddings
from blankverse.models.auxiliary import Ratio
from blankverse.models.backbones import Encoder
from blankverse.models.context import Context
from blankverse.models.embeddings import Tokens
from blankverse.models.heads import VocabularyHead
from blankverse.models.layers import Hidden, Linear, broadcast_cast
from blankverse.models.logits import Logits
from blankverse.models.parameters import parameter
from blankverse.models.weights import padded_vocab
from blankverse.objectives.alignment import is_shifted
from blankverse.objectives.device_half import (
    NOISE_EPSILON,
    Batch,
    DeviceHalf,
    Losses,
    NoiseKind,
    Scalar,
    add_uniform_noise,
    row_losses,
    shift_states,
    softmax_losses,
    tokens_of,
)
from blankverse.objectives.diffusion.host import D3pmSettings, DiffusionLmSettings

Levels = Float[Array, " batch"]
"""The fraction of each row that is noise."""

_FREQUENCIES = np.geomspace(1, 1000, 16, dtype=np.float32)


class TimestepEmbedding(nnx.Module):
    """Embeds the noise level as a vector to add to every token. It starts at zero, to preserve an imported encoder."""

    def __init__(self, model: ModelConfig) -> None:
        inputs, width = 2 * len(_FREQUENCIES), model.embedding_size
        self.up = Linear(model.model_copy(update={"init": "fan_in"}), (inputs, width), (None, "embed"), bias=True)
        self.down = Linear(model, (width, width), ("embed", None), gain=0.0, bias=False)

    def __call__(self, levels: Levels, length: int, context: Context) -> Float[Array, "batch length width"]:
        angles = levels[:, None, None] * _FREQUENCIES
        waves = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
        vectors = self.down(jax.nn.silu(self.up(waves.astype(context.dtype))))
        return broadcast_cast(vectors, (len(levels), length, vectors.shape[-1]), context.dtype)


class MdlmDevice(DeviceHalf):
    """A masked LM with a weight on each position's loss. The host half computes the noise and the weights."""

    task = "masked-lm"
    exports_settings = True
    noise: NoiseKind = "masks"
    term: ClassVar[str] = "mdlm"
    export_obstacle: str | None = None

    def __init__(self, settings: Settings, model: ModelConfig, vocab_size: int) -> None:
        self.settings, self.shift = settings, is_shifted(settings)
        self.backbone = Encoder(model, vocab_size)
        self.head = VocabularyHead(model, vocab_size)
        self.clock = TimestepEmbedding(model) if getattr(settings, "time_input", False) else None
        if self.clock is not None:
            self.export_obstacle = (
                "no Hugging Face class takes the time as an input, as objective.time_input=true asks. Train without it."
            )

    def counts(self, batch: Batch) -> dict[str, Array]:
        return {self.term: batch["scored"].sum()}

    def loss_noise(self, batch: Batch) -> Scalar:
        # One corrupted token in a row with almost no noise can outweigh the rest of a small batch.
        if (weights := batch.get("weights")) is None:
            is_corrupted = batch["scored"] & (batch["inputs"] != batch["targets"])
            weights = is_corrupted / jnp.maximum(batch["noise_level"], NOISE_EPSILON)[:, None]
        return jnp.sqrt(jnp.square(weights).sum()) / jnp.maximum(self.counts(batch)[self.term], 1)

    def losses(self, batch: Batch, context: Context) -> Losses:
        sums = self.predict(batch, context).cross_entropy(batch["targets"], batch["weights"], context.z_loss)
        return softmax_losses(self.term, sums, batch["weights"].sum(), context)

    def hidden(self, tokens: Tokens, levels: Levels, context: Context) -> Hidden:
        x = self.backbone.embeddings(tokens, context)
        if self.clock is not None:
            x += self.clock(levels, x.shape[1], context)
        x = self.backbone.encoder(x, tokens, context)
        return shift_states(x, tokens.positions) if self.shift else x

    def predict(self, batch: Batch, context: Context) -> Logits:
        hidden = self.hidden(tokens_of(batch), batch["noise_level"], context)
        return self.restrict_classes(self.head(hidden, self.backbone.embeddings), batch)

    def restrict_classes(self, logits: Logits, batch: Batch) -> Logits:
        """Exclude the classes that never occur in clean text."""
        return logits.only(lambda ids: ids != batch["mask_id"].max())

    def logits(self, *inputs: Tokens, context: Context) -> Float[Array, "batch length vocab"]:
        hidden = self.hidden(inputs[0], jnp.zeros(len(inputs[0].ids)), context)
        return self.head(hidden, self.backbone.embeddings).dense()

    def flops(self, fields: Mapping[str, Field]) -> float:
        (length,) = fields["inputs"].shape
        return self.backbone.encoder.flops(length) + self.head.flops(length)


class LladaDevice(MdlmDevice):
    term = "llada"

    def restrict_classes(self, logits: Logits, batch: Batch) -> Logits:
        return logits


class SeddDevice(MdlmDevice):
    """SEDD: the network predicts ratios of probabilities, and score entropy is computed by the chunked cross-entropy.

    At a mask, the true ratios sum to r = (1 - level) / level. The network's are r * exp(logit) / classes, and sum to
    r * Z. The score entropy is then r * (cross-entropy + Z - 1 - ln Z), and the noise rate times r is MDLM's weight.
    """

    term = "sedd"

    def losses(self, batch: Batch, context: Context) -> Losses:
        logits = self.predict(batch, context).shifted(-math.log(self.head.vocab_size - 1))
        sums = logits.cross_entropy(batch["targets"], batch["weights"], context.z_loss, _normalizer_penalty)
        return softmax_losses(self.term, sums, batch["weights"].sum(), context)


def _normalizer_penalty(log_z: Array) -> Array:
    return jnp.expm1(log_z) - log_z


class D3pmDevice(MdlmDevice):
    """D3PM: the network predicts the clean token, and the exact posterior turns that into a reverse step."""

    term = "d3pm"
    settings: D3pmSettings

    def __init__(self, settings: D3pmSettings, model: ModelConfig, vocab_size: int) -> None:
        super().__init__(settings, model, vocab_size)
        if settings.transition == "uniform":
            self.noise = "uniform"
            self.export_obstacle = "objective.transition=uniform has no masks, so it is not a masked LM. Use absorbing."

    def losses(self, batch: Batch, context: Context) -> Losses:
        logits, scored = self.predict(batch, context), batch["scored"]
        clean_weights = scored * batch["clean_weight"][:, None]
        if self.settings.transition == "absorbing":
            weights = batch["weights"] + clean_weights
            sums = logits.cross_entropy(batch["targets"], weights, context.z_loss)
            bounds = sums.by_position * batch["weights"] / jnp.where(weights > 0, weights, 1)
            metrics = {"d3pm_bound": Ratio(bounds.sum(), scored.sum())}
            return Losses({self.term: sums.loss}, metrics, {self.term: sums.by_row}, {}, {self.term: sums.max_logit})
        per_row = batch["previous_level"], batch["step_rate"], batch["classes"]
        step = (jnp.broadcast_to(values[:, None], scored.shape) for values in per_row)
        (divergences, clean_losses, log_z), tops = logits.map(
            lambda own, *values: (_uniform_losses(own, *values), own.max()), batch["targets"], batch["inputs"], *step
        )
        bounds = self.settings.timesteps * divergences * scored
        by_row = (bounds + clean_weights * clean_losses + scored * context.z_loss * jnp.square(log_z)).sum(axis=1)
        largest = Losses({}, max_logits={self.term: jnp.max(tops, where=scored, initial=-jnp.inf)})
        return row_losses(self.term, by_row, d3pm_bound=Ratio(bounds.sum(), scored.sum())) | largest

    def restrict_classes(self, logits: Logits, batch: Batch) -> Logits:
        if self.settings.transition == "absorbing":
            return super().restrict_classes(logits, batch)
        return logits.only(lambda ids: ids < batch["classes"].max())


def _uniform_losses(
    logits: Float[Array, " vocab"],
    clean: Int[Array, ""],
    noisy: Int[Array, ""],
    level: Scalar,
    rate: Scalar,
    classes: Array,
) -> tuple[Scalar, Scalar, Scalar]:
    """Return one step's KL divergence, the clean token's cross-entropy, and the log-normalizer.

    Let g be the distribution of the token before this step given the clean one, h the model's, and w the true posterior
    probability that this step resampled it. The KL is w * (KL(g, h) - ln(g / h)) + ln(1 - w + w * g / h), with g and h
    taken at the noisy token. Summing over the two posteriors directly would cause a rounding error, which the number of
    steps then multiplies.
    """
    ids, log_z = jnp.arange(len(logits)), jax.nn.logsumexp(logits)

    def at(token: Array, values: Array) -> Scalar:
        return jnp.sum(values, where=ids == token)

    log_g = add_uniform_noise(jnp.where(ids == clean, 0.0, -jnp.inf), level, classes)
    log_h = add_uniform_noise(logits - log_z, level, classes)
    kl = jnp.sum(jnp.exp(log_g) * (log_g - log_h), where=ids < classes)
    odds = jnp.log(rate / classes) - jnp.log(jnp.maximum(1 - rate, NOISE_EPSILON))
    true, modeled = odds - at(noisy, log_g), odds - at(noisy, log_h)
    divergence = jax.nn.sigmoid(true) * (kl + true - modeled) + jax.nn.softplus(modeled) - jax.nn.softplus(true)
    return divergence, log_z - at(clean, logits), log_z


Vectors = Float[Array, "batch length vector_width"]


class LatentEmbeddings(nnx.Module):
    """The word vectors that are diffused, and their projections to and from the encoder's width."""

    def __init__(self, width: int, model: ModelConfig, vocab_size: int) -> None:
        self.vocab_size, self.chunk = vocab_size, model.loss_chunk_size
        self.tokens = parameter((padded_vocab(vocab_size), width), ("vocab", None), "embedding", std=1.0)
        by_fan_in = model.model_copy(update={"init": "fan_in"})
        self.up = Linear(by_fan_in, (width, model.embedding_size), (None, "embed"))
        self.down = Linear(model, (model.width, width), ("embed", None), role="head")


class DiffusionLmDevice(DeviceHalf):
    """Diffusion-LM: the encoder reads MASK plus a noisy vector for each word, and predicts the clean vector."""

    term: ClassVar[str] = "diffusion_lm"
    noise = "gaussian"

    def __init__(self, settings: DiffusionLmSettings, model: ModelConfig, vocab_size: int) -> None:
        self.settings = settings
        self.backbone = Encoder(model, vocab_size)
        self.vectors = LatentEmbeddings(settings.vector_width, model, vocab_size)
        self.clock = TimestepEmbedding(model)

    @property
    def noise_levels(self) -> Float[np.ndarray, " timesteps"]:
        return self.settings.levels

    @property
    def word_vectors(self) -> Float[Array, "padded_vocab vector_width"]:
        return self.vectors.tokens[...]

    def rounding_logits(self, vectors: Vectors) -> Logits:
        """Return minus half the squared distance to each word, without the term that all words share."""
        table = self.word_vectors
        return Logits(vectors, table, -jnp.square(table).sum(axis=1) / 2, self.vectors.vocab_size, self.vectors.chunk)

    def counts(self, batch: Batch) -> dict[str, Array]:
        return {self.term: batch["scored"].sum()}

    def losses(self, batch: Batch, context: Context) -> Losses:
        scored, levels, schedule = batch["scored"], batch["noise_level"], self.noise_levels
        words = lookup_embeddings(self.word_vectors, batch["targets"], jnp.float32, "vocab")
        draw = jax.vmap(lambda key: jax.random.normal(key, (2, *words.shape[1:])), out_axes=1)
        jitter, noise = draw(context.keys("noise"))
        start = words + math.sqrt(schedule[0]) * jitter
        noisy = jnp.sqrt(1 - levels)[:, None, None] * start + jnp.sqrt(levels)[:, None, None] * noise
        predicted = self.denoise(tokens_of(batch), noisy, scored, levels, context)

        goals = jnp.where(batch["is_first_step"][:, None, None], words, start)
        errors = jnp.sum(jnp.square(predicted - goals).mean(axis=2), axis=1, where=scored)
        priors = float(1 - schedule[-1]) * jnp.sum(jnp.square(start).mean(axis=2), axis=1, where=scored)
        rounding = self.rounding_logits(start).cross_entropy(batch["targets"], scored)
        parts = {"squared_error": errors.sum(), "rounding_error": rounding.loss}
        return Losses(
            {self.term: errors.sum() + priors.sum() + rounding.loss},
            {name: Ratio(total, scored.sum()) for name, total in parts.items()},
            {self.term: errors + priors + rounding.by_row},
            max_logits={self.term: rounding.max_logit},
        )

    def denoise(
        self, tokens: Tokens, noisy: Vectors, is_word: Bool[Array, "batch length"], levels: Levels, context: Context
    ) -> Vectors:
        lifted = self.vectors.up(noisy.astype(context.dtype)) * is_word[..., None]
        x = self.backbone.embeddings(tokens, context) + lifted + self.clock(levels, lifted.shape[1], context)
        return self.vectors.down(self.backbone.encoder(x, tokens, context).astype(jnp.float32))

    def logits(self, *inputs: Tokens, context: Context) -> Float[Array, "batch length vocab"]:
        tokens = inputs[0]
        words, levels = self.word_vectors[tokens.ids], jnp.zeros(len(tokens.ids))
        return self.rounding_logits(self.denoise(tokens, words, tokens.segments > 0, levels, context)).dense()

    def flops(self, fields: Mapping[str, Field]) -> float:
        (length,), model = fields["inputs"].shape, self.backbone.encoder.config
        outside = self.settings.vector_width * (model.embedding_size + model.width + self.vectors.vocab_size)
        return self.backbone.encoder.flops(length) + 2 * length * outside
