"""A trained model in host memory."""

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
    config: Config
    tokenizer: Tokenizer
    params: dict[str, np.ndarray]
    step: int | None
    """None for a Hugging Face model."""
    vocab_size: int
    pretrained: PretrainedModel = field(repr=False)

    @classmethod
    def from_pretrained(cls, source: PretrainedModel) -> "TrainedModel":
        objective, tokenizer, weights = source.open_complete()
        param_specs = AbstractModel(source.model).param_specs
        params = {name: weights.whole(name, param_specs[name], source.vocab_size) for name in weights.shapes}
        return cls(objective.config, tokenizer, params, source.step, source.vocab_size, source)

    def logits(self, *inputs: Tokens) -> Array:
        """In float32, with no dropout. An encoder-decoder takes a source and a target."""
        return self.heads(inputs, None)[0]

    def heads(self, inputs: Sequence[Tokens], pair_head: str | None) -> list[Array]:
        """Return `logits`, and then those of the attribute `pair_head`, which reads each row's first state."""
        with jax.default_matmul_precision("highest"):
            return self._heads(self.params, inputs, pair_head)

    @functools.cached_property
    def _heads(self) -> jax.stages.Wrapped:
        abstract_model = AbstractModel(self.pretrained.model)

        def heads(params: Params, inputs: Sequence[Tokens], pair_head: str | None) -> list[Array]:
            # What serves training alone may be absent, and is never read.
            absent = {
                name: jnp.zeros(one.shape) for name, one in abstract_model.param_specs.items() if name not in params
            }
            model: Any = abstract_model.bind(params | absent)
            logits = model.logits(*inputs, context=Context())
            if pair_head is None:
                return [logits]
            return [logits, getattr(model, pair_head)(model.backbone(*inputs, Context())[:, :1])[:, 0]]

        return jax.jit(heads, static_argnames="pair_head")
