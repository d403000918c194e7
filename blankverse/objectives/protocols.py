"""Optional capabilities of an objective, which export and inference look for.

An objective has a capability if it has the protocol's members. They are not part of the public base classes, and may
change between releases. This module imports no JAX.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from blankverse.configs.model import ModelConfig

if TYPE_CHECKING:
    import numpy as np
    from jaxtyping import Array, Bool, Float, Int

    from blankverse.models.backbones import Decoder
    from blankverse.models.context import Context
    from blankverse.models.embeddings import Tokens
    from blankverse.models.heads import VocabularyHead
    from blankverse.models.layers import Hidden
    from blankverse.models.logits import Logits
    from blankverse.models.stack import Stack

    Vectors = Float[Array, "batch length vector_width"]


@runtime_checkable
class NextTokenModel(Protocol):
    """A device half whose next-token logits are the whole model, and so define the likelihood of a text."""

    @property
    def reads_left_to_right(self) -> bool: ...

    def next_token_logits(self, tokens: Tokens, context: Context) -> Logits: ...


@runtime_checkable
class Drafter(Protocol):
    """A decoder with extra heads that draft tokens for speculative decoding. Head d predicts d tokens past the next."""

    backbone: Decoder
    head: VocabularyHead

    @property
    def draft_stacks(self) -> Sequence[Stack]:
        """The blocks of each extra head."""

    @property
    def drafts_in_parallel(self) -> bool:
        """Whether every head reads the last block's input. Otherwise each reads the output of the one before it."""

    def draft_input(self, depth: int, trunk: Hidden, previous: Hidden, ids: Int[Array, "batch length"]) -> Hidden:
        """Return the input of head `depth`, counting from 1. `ids` are the tokens `depth` positions ahead."""


class Denoiser(Protocol):
    """A device half whose `noise` is "gaussian": it diffuses word vectors, and rounds them to words."""

    @property
    def noise_levels(self) -> Float[np.ndarray, " timesteps"]:
        """The noise's fraction of the variance after each training step."""

    @property
    def word_vectors(self) -> Float[Array, "padded_vocab vector_width"]: ...

    def denoise(
        self,
        tokens: Tokens,
        noisy: Vectors,
        is_word: Bool[Array, "batch length"],
        levels: Float[Array, " batch"],
        context: Context,
    ) -> Vectors:
        """Predict the clean vectors."""

    def rounding_logits(self, vectors: Vectors) -> Logits:
        """Return logits that favor the words nearest to the vectors."""


@dataclass(frozen=True)
class Part:
    """A second model inside a device half, which can be exported as the model of another objective.

    Attributes:
        objective: The name of that objective.
        model: The part's architecture.
        prefixes: Maps the start of a parameter's name in that objective to the start of its name in this one.
    """

    objective: str
    model: ModelConfig
    prefixes: Mapping[str, str]

    def parameter(self, name: str) -> str:
        """Return the name that one of the part's parameters has in the whole model."""
        inner = next(prefix for prefix in self.prefixes if name.startswith(prefix))
        return self.prefixes[inner] + name.removeprefix(inner)


@runtime_checkable
class CompositeModel(Protocol):
    """A device half that trains a second model beside its own, as ELECTRA does."""

    def parts(self) -> Mapping[str, Part]:
        """Return the other models, by the names that `export --part` takes."""

    def addends(self) -> Mapping[str, str]:
        """Map each parameter that is trained as a sum to its other term. Other models are given the sum."""


@runtime_checkable
class LabeledModel(Protocol):
    """A fine-tuned device half whose task head has named outputs."""

    labels: tuple[str, ...]


@runtime_checkable
class AuxiliaryHeadModel(Protocol):
    """A device half whose `head` computes something other than its `task`."""

    head_task: str


@runtime_checkable
class ConditionalExport(Protocol):
    """A device half that some settings make impossible to export, and that then gives the reason."""

    export_obstacle: str | None


@runtime_checkable
class GapFiller(Protocol):
    """A host class whose models only ever fill gaps, so that a continuation is requested with a token."""

    gap_token: str


@runtime_checkable
class PromptedDiffusion(Protocol):
    """A host class of diffusion that can keep the start of each text free of noise."""

    def spares_prompts(self, settings: Any) -> bool:
        """Return whether a row's noise level leaves its prompt out."""


def get_parts(model: object) -> Mapping[str, Part]:
    return model.parts() if isinstance(model, CompositeModel) else {}


def get_addends(model: object) -> Mapping[str, str]:
    return model.addends() if isinstance(model, CompositeModel) else {}


def get_labels(model: object) -> tuple[str, ...]:
    return model.labels if isinstance(model, LabeledModel) else ()


def get_head_task(model: Any) -> str | None:
    return model.head_task if isinstance(model, AuxiliaryHeadModel) else model.task


def get_export_obstacle(model: object) -> str | None:
    return model.export_obstacle if isinstance(model, ConditionalExport) else None
