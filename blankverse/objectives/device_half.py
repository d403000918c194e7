"""The half of an objective that runs inside the jitted step."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import jax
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


@dataclass(frozen=True)
class Losses:
    terms: dict[str, Scalar]
    """Sums over the rows given, never means. The trainer divides each by its count over the global batch."""
    metrics: dict[str, Ratio] = field(default_factory=dict)
    """For the log alone. One named `figure/part` is left out of a step that has none of that part."""
    by_row: dict[str, Float[Array, " batch"]] = field(default_factory=dict)
    """Each row's part of each term. Without it, the log has no loss for each source of a mixture."""
    outputs: dict[str, Float[Array, "batch ..."]] = field(default_factory=dict)
    """What a task's host half makes its predictions from."""

    def __or__(self, other: "Losses") -> "Losses":
        return Losses(**{name: own | getattr(other, name) for name, own in vars(self).items()})


class DeviceHalf(nnx.Module, ABC):
    """Its `backbone`, its heads, and the losses of a batch. Any other objective can start from that backbone."""

    task: ClassVar[str | None] = None
    """What `logits` computes. It picks the Hugging Face class of an export, if there is one for that task."""
    training_only: ClassVar[tuple[str, ...]] = ()
    """Attributes whose parameters an export leaves behind, unless its class has a place for them."""
    exports_settings: ClassVar[bool] = False
    """An export names the objective and its settings, and is read back as a model of it."""
    exported_beside: ClassVar[tuple[str, ...]] = ()
    """Those of `training_only` that an export keeps in a file of their own, as it does any undeclared head."""
    term: ClassVar[str | None] = None
    """The term that is a text's negative log-likelihood or a bound on it, if the loss has others too."""
    noise: NoiseKind | None = None
    """What a diffusion model undoes, which picks its sampler."""

    @abstractmethod
    def __init__(self, settings: Any, model: ModelConfig, vocab_size: int) -> None: ...

    def weight(self, term: str) -> float:
        """The factor of a term's mean in the loss."""
        return 1.0

    def weight_at(self, term: str, step: int, steps: int) -> float:
        """That factor at one step of a run. The host computes it, so a schedule compiles nothing."""
        return self.weight(term)

    @abstractmethod
    def counts(self, batch: Batch) -> dict[str, Array]:
        """Each term's divisor. It follows from the batch alone, and is called with no parameter values."""

    @abstractmethod
    def losses(self, batch: Batch, context: Context) -> Losses: ...

    @abstractmethod
    def flops(self, fields: Mapping[str, Field]) -> float:
        """Matrix FLOPs of one full row's forward pass."""

    def training_flops(self, fields: Mapping[str, Field]) -> float:
        """The backward pass costs twice the forward one. Recomputation is not useful work."""
        return 3 * self.flops(fields)

    def logits(self, *inputs: Tokens, context: Context) -> Array:
        """What the exported model computes from clean inputs: one `Tokens`, or a source and a target."""
        raise NotImplementedError

    def hidden(
        self, tokens: Tokens, levels: Float[Array, " batch"], context: Context
    ) -> Float[Array, "batch length width"]:
        """What an encoder's head reads, given each row's share of noise."""
        return self.backbone(tokens, context)  # type: ignore[attr-defined]


def tokens_of(batch: Batch, prefix: str = "") -> Tokens:
    arrays: dict[str, Any] = {name: batch[prefix + name] for name in Tokens._fields if prefix + name in batch}
    return Tokens(batch[f"{prefix}inputs"], **arrays)


def gather_columns(
    hidden: Float[Array, "batch length width"], columns: Int[Array, "batch count"]
) -> Float[Array, "batch count width"]:
    return jax.vmap(take_rows)(hidden, columns)


def row_losses(term: str, by_row: Float[Array, " batch"], **metrics: Ratio) -> Losses:
    return Losses({term: by_row.sum()}, metrics, {term: by_row})


def softmax_losses(term: str, sums: CrossEntropy, count: Array, context: Context) -> Losses:
    """A cross-entropy as a term, with its accuracy and the part of it that is z-loss."""
    metrics = {f"{term}_accuracy": Ratio(sums.correct, count)}
    if context.z_loss:
        metrics[f"{term}_z_loss"] = Ratio(sums.z_loss, count)
    return Losses({term: sums.loss}, metrics, {term: sums.by_row})
