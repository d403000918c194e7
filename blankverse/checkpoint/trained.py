"""A trained model whose parameters are in host memory."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.configs.schema import Config
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.models.context import Context
from blankverse.models.embeddings import Tokens
from blankverse.models.parameters import AbstractModel, Params


@dataclass(frozen=True, eq=False)
class TrainedModel:
    """A model with its config and tokenizer, as `blankverse.load` returns it.

    Attributes:
        config: The run's config. For a Hugging Face model, it holds the architecture and the objective that the
            export names, or else the one that fits the model's head.
        tokenizer: The model's tokenizer.
        params: The float32 parameters, by the dotted names that checkpoints use. A stack's parameters have a leading
            axis of layers, and a vocabulary axis is padded with zeros to a multiple of 128.
        step: The step of the checkpoint, or None for a Hugging Face model.
        vocab_size: The number of classes that the model predicts, which is at least the length of the tokenizer.
        pretrained: The stored model from which the parameters were read.
    """

    config: Config
    tokenizer: Tokenizer
    params: dict[str, np.ndarray]
    step: int | None
    vocab_size: int
    pretrained: PretrainedModel = field(repr=False)

    @classmethod
    def from_pretrained(cls, pretrained: PretrainedModel) -> "TrainedModel":
        """Read all of a stored model's parameters."""
        objective, tokenizer, weights = pretrained.open_complete()
        specs = AbstractModel(pretrained.model).param_specs
        params = {name: weights.whole(name, specs[name], pretrained.vocab_size) for name in weights.shapes}
        return cls(objective.config, tokenizer, params, pretrained.step, pretrained.vocab_size, pretrained)

    def logits(self, *inputs: Tokens) -> Array:
        """Run the model in float32, with no dropout.

        Args:
            *inputs: One `Tokens`, whose arrays have shape [batch, length]. An encoder-decoder takes two: the encoder's
                input and the decoder's.

        Returns:
            The logits at each position of the last input. From a language modeling head, they have shape
            [batch, length, vocab_size].
        """
        return self.compute_heads(inputs, None)[0]

    def compute_heads(self, inputs: Sequence[Tokens], pair_head: str | None) -> list[Array]:
        """Return `logits`, and then those of the module `pair_head`, if any, which reads each row's first position."""
        with jax.default_matmul_precision("highest"):
            return self._forward(self.params, inputs, pair_head)

    @functools.cached_property
    def _forward(self) -> jax.stages.Wrapped:
        abstract_model = AbstractModel(self.pretrained.model)

        def forward(params: Params, inputs: Sequence[Tokens], pair_head: str | None) -> list[Array]:
            # Parameters that only training uses may be absent, and are never read.
            specs = abstract_model.param_specs
            absent = {name: jnp.zeros(spec.shape) for name, spec in specs.items() if name not in params}
            model: Any = abstract_model.bind(params | absent)
            logits = model.logits(*inputs, context=Context())
            if pair_head is None:
                return [logits]
            return [logits, getattr(model, pair_head)(model.backbone(*inputs, Context())[:, :1])[:, 0]]

        return jax.jit(forward, static_argnames="pair_head")
