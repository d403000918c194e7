"""Optional capabilities of an objective, which export and inference look for.

An objective has a capability if it has the protocol's members, or the attribute that a function here reads. They are
not part of the public base classes, and may change between releases. This module imports no JAX.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from blankverse.configs.model import ModelConfig

if TYPE_CHECKING:
    from jaxtyping import Array, Int

    from blankverse.models.backbones import Decoder
    from blankverse.models.context import Context
    from blankverse.models.embeddings import Tokens
    from blankverse.models.heads import VocabularyHead
    from blankverse.models.layers import Hidden
    from blankverse.models.logits import Logits
    from blankverse.models.stack import Stack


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


@dataclass(frozen=True)
class Part:
    """A second model inside a device half, which can be exported as the model of another objective."""

    objective: str
    model: ModelConfig
    prefixes: Mapping[str, str]
    """Maps the start of a parameter's name in that objective to the start of its name in this one."""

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


def get_parts(model: object) -> Mapping[str, Part]:
    return model.parts() if isinstance(model, CompositeModel) else {}


def get_addends(model: object) -> Mapping[str, str]:
    return model.addends() if isinstance(model, CompositeModel) else {}


def get_labels(model: object) -> tuple[str, ...]:
    """Return the names of a task head's outputs, which only a fine-tuned device half has."""
    return getattr(model, "labels", ())


def get_head_task(model: Any) -> str | None:
    """Return what a device half's `head` computes. That is its `task`, unless the head is auxiliary."""
    return getattr(model, "head_task", model.task)


def get_shift(model: object) -> bool:
    """Return whether an encoder predicts each token at the position before it."""
    return getattr(model, "shift", False) is True


def get_block_size(model: object) -> int | None:
    """Return the size of the blocks of a model that generates by block diffusion."""
    return getattr(model, "block_size", None) if getattr(model, "noise", None) == "masks" else None


def get_scoring_obstacle(model: object) -> str | None:
    """Return the reason, if there is one, why a device half's backbone and head are not a plain language model."""
    return getattr(model, "export_obstacle", None)


def get_export_obstacle(model: object) -> str | None:
    """Return the reason, if there is one, why a device half's settings make it impossible to export."""
    if get_shift(model) and not get_scoring_obstacle(model):
        return (
            "with objective.shift=true it predicts each token at the position before it, and no masked LM class does. "
            "Use it through blankverse, export a model that is fine-tuned from it, or end its training with a phase "
            "that sets objective.shift=false."
        )
    return get_scoring_obstacle(model)
