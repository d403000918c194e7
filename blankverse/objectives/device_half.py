"""The half of an objective that runs inside the jitted step."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.batches import Field
from blankverse.kernels.gather import take_rows
from blankverse.models.auxiliary import Ratio
from blankverse.models.context import Context
from blankverse.models.embeddings import Tokens
from blankverse.models.logits import CrossEntropy

Batch = Mapping[str, Array]
Scalar = Float[Array, ""]
NoiseKind = Literal["masks", "uniform", "gaussian"]

# Stands in for a noise level of exactly 0 or 1, where a logarithm would not be finite.
NOISE_EPSILON = 1e-7


@dataclass(frozen=True)
class Losses:
    """What `DeviceHalf.losses` returns for some rows of a batch. `a | b` merges two of them.

    Attributes:
        terms: The scalar loss terms by name. Each is a sum over the rows, never a mean: the trainer divides it by its
            count over the global batch.
        metrics: Ratios that are only logged. One named `metric/part` is omitted from a step in which its count is 0.
        by_row: Each row's contribution to each term, of shape [batch]. Without it, the log has no loss for each source
            of a mixture.
        outputs: Arrays of shape [batch, ...], from which a fine-tuning task's host half makes its predictions.
        max_logits: The largest logit of each term that has logits, as a scalar. The largest of all is logged.
    """

    terms: dict[str, Scalar]
    metrics: dict[str, Ratio] = field(default_factory=dict)
    by_row: dict[str, Float[Array, " batch"]] = field(default_factory=dict)
    outputs: dict[str, Float[Array, "batch ..."]] = field(default_factory=dict)
    max_logits: dict[str, Scalar] = field(default_factory=dict)

    def __or__(self, other: "Losses") -> "Losses":
        return Losses(**{name: values | getattr(other, name) for name, values in vars(self).items()})


class DeviceHalf(nnx.Module, ABC):
    """The model of an objective: a backbone, its heads, and the losses of a batch.

    A subclass implements `__init__`, `counts`, `losses` and `flops`. It keeps its backbone in the attribute `backbone`,
    which is what `model.init_from` carries between objectives, and draws random numbers only from `Context.keys`.

    Attributes:
        task: What `logits` computes, such as "causal-lm" or "masked-lm". It selects the Hugging Face class of an
            export.
        training_only: The attributes whose parameters an export omits, unless its class has a place for them.
        exports_settings: Whether an export records the objective and its settings, and so loads as a model of it.
        exported_beside: Those of `training_only` that an export keeps in a separate file, as it does undeclared heads.
        term: The loss term that is a text's negative log-likelihood or a bound on it, if there are several terms.
        noise: The noise that a diffusion model removes, which selects its sampler. For "uniform", the attribute
            `settings` must have a `schedule` and a number of `timesteps`.
    """

    task: ClassVar[str | None] = None
    training_only: ClassVar[tuple[str, ...]] = ()
    exports_settings: ClassVar[bool] = False
    exported_beside: ClassVar[tuple[str, ...]] = ()
    term: ClassVar[str | None] = None
    noise: NoiseKind | None = None

    @abstractmethod
    def __init__(self, settings: Any, model: ModelConfig, vocab_size: int) -> None:
        """Build the modules. Parameters are only declared here, so nothing is allocated.

        Args:
            settings: The objective's validated settings, an instance of the host half's `settings_schema`.
            model: The `model` section of the config.
            vocab_size: The number of token ids.
        """

    def weight(self, term: str) -> float:
        """Return the factor by which a term's mean is multiplied in the loss."""
        return 1.0

    def weight_at(self, term: str, step: int, steps: int) -> float:
        """Return a term's weight at one step. This runs on the host, so a schedule causes no recompilation.

        Args:
            term: The term's name.
            step: The step, counting from 1.
            steps: The run's total number of steps.
        """
        return self.weight(term)

    @abstractmethod
    def counts(self, batch: Batch) -> dict[str, Array]:
        """Return each term's divisor. This is called without parameter values, so it may read only the batch.

        Args:
            batch: An array of shape [batch, *field.shape] for each of the host half's `fields`.

        Returns:
            A scalar for each key of `Losses.terms`, such as the number of scored tokens.
        """

    def loss_noise(self, batch: Batch) -> Scalar:
        """Return the standard deviation, up to a constant factor, that a batch's random weights give its loss.

        The spike guard widens its limits for a batch in which this is higher than usual. Only an objective whose
        weights have a long tail needs it. Like `counts`, it may read only the batch.
        """
        return jnp.float32(1)

    @abstractmethod
    def losses(self, batch: Batch, context: Context) -> Losses:
        """Run the model on some rows, which may be one microbatch.

        Args:
            batch: An array of shape [batch, *field.shape] for each of the host half's `fields`.
            context: The compute dtype, the random keys and the other state of this forward pass.

        Returns:
            The loss terms summed over those rows, and any metrics.
        """

    @abstractmethod
    def flops(self, fields: Mapping[str, Field]) -> float:
        """Return the matmul FLOPs of the forward pass on one full row, given the host half's `fields`."""

    def training_flops(self, fields: Mapping[str, Field]) -> float:
        """Return the FLOPs of training on one row. The backward pass costs twice the forward, and remat is ignored."""
        return 3 * self.flops(fields)

    def logits(self, *inputs: Tokens, context: Context) -> Array:
        """Compute what the exported model computes. Only an objective that is exported or loaded needs this.

        Args:
            *inputs: One uncorrupted `Tokens`, or a source and a target for an encoder-decoder.
            context: The state of this forward pass.

        Returns:
            The head's output: [batch, length, vocab] for a vocabulary head, or [batch, length] for a binary one.
        """
        raise NotImplementedError

    def hidden(
        self, tokens: Tokens, levels: Float[Array, " batch"], context: Context
    ) -> Float[Array, "batch length width"]:
        """Return the states that an encoder's head reads when it fills masks. By default they are the backbone's.

        Args:
            tokens: The noisy rows, of shape [batch, length].
            levels: The fraction of each row that is noise, of shape [batch].
            context: The state of this forward pass.

        Returns:
            The hidden states, of shape [batch, length, width].
        """
        return self.backbone(tokens, context)  # type: ignore[attr-defined]


def tokens_of(batch: Batch, prefix: str = "") -> Tokens:
    """Collect a backbone's inputs from a batch.

    Args:
        batch: Has `inputs`, `segments` and `positions`, and may have `types`, `in_prefix` and `ranks`, each of shape
            [batch, length].
        prefix: The start of those fields' names, such as "decoder_" for the target of an encoder-decoder.

    Returns:
        Those arrays as `Tokens`, with `inputs` as its `ids`.
    """
    arrays: dict[str, Any] = {name: batch[prefix + name] for name in Tokens._fields if prefix + name in batch}
    return Tokens(batch[f"{prefix}inputs"], **arrays)


def gather_columns(
    hidden: Float[Array, "batch length width"], columns: Int[Array, "batch count"]
) -> Float[Array, "batch count width"]:
    """Return each row's hidden states at its own columns."""
    return jax.vmap(take_rows)(hidden, columns)


def shift_states(
    hidden: Float[Array, "batch length width"], positions: Int[Array, "batch length"]
) -> Float[Array, "batch length width"]:
    """Move each state to the next position of its segment. A segment's first token keeps its own."""
    return jnp.where(positions[..., None] > 0, jnp.roll(hidden, 1, axis=1), hidden)


def row_losses(term: str, by_row: Float[Array, " batch"], **metrics: Ratio) -> Losses:
    """Make the `Losses` of one term from each row's loss.

    Args:
        term: The term's name, which `DeviceHalf.counts` must also have.
        by_row: The loss summed over each row, of shape [batch].
        **metrics: Ratios to log, by name.

    Returns:
        The term's sum, its value for each row, and the metrics.
    """
    return Losses({term: by_row.sum()}, metrics, {term: by_row})


def softmax_losses(term: str, sums: CrossEntropy, count: Array, context: Context) -> Losses:
    """Make the `Losses` of one term from a cross-entropy.

    Args:
        term: The term's name, which `DeviceHalf.counts` must also have.
        sums: The result of `cross_entropy` on the output of a `VocabularyHead`.
        count: The scalar number of scored positions in these rows, or the sum of their weights.
        context: The state of this forward pass, which says whether there is a z-loss.

    Returns:
        The term and its value for each row, with the metrics `{term}_accuracy` and, if there is one, `{term}_z_loss`.
    """
    metrics = {f"{term}_accuracy": Ratio(sums.correct, count)}
    if context.z_loss:
        metrics[f"{term}_z_loss"] = Ratio(sums.z_loss, count)
    return Losses({term: sums.loss}, metrics, {term: sums.by_row}, max_logits={term: sums.max_logit})


def add_uniform_noise(log_probs: Array, level: Array, classes: Array | int) -> Array:
    """Return the log-probabilities of tokens after each is replaced, with probability `level`, by a uniform one."""
    level = jnp.clip(level, NOISE_EPSILON, 1 - NOISE_EPSILON)
    return jnp.logaddexp(jnp.log1p(-level) + log_probs, jnp.log(level / classes))
