"""The head that fine-tuning adds to a backbone."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from blankverse.configs.model import ModelConfig
from blankverse.kernels.elementwise import activate
from blankverse.models.context import Context
from blankverse.models.layers import Linear, Norm


class TaskHead(nnx.Module):
    """Scores every position, with the layers that the family's Hugging Face class has for the task."""

    def __init__(self, config: ModelConfig, outputs: int, *, is_summary: bool) -> None:
        """With `is_summary`, the scores are read at one position and stand for the whole text."""
        self.config, self.outputs = config, outputs
        is_normed, is_plain = config.task_head == "normed", config.stack == "decoder" and is_summary
        has_dense = is_normed or (is_summary and not is_plain)
        shape = (config.width, config.width)
        self.dense = Linear(config, shape, ("embed", None), bias=config.bias or not is_normed) if has_dense else None
        self.norm = Norm(config, config.width) if is_normed else None
        self.output = Linear(config, (config.width, outputs), (None, None), role="head", bias=not is_plain)

    def __call__(self, x: Float[Array, "batch length width"], context: Context) -> Float[Array, "batch length outputs"]:
        config = self.config
        if self.dense is not None and self.norm is not None:
            x = self.norm(activate(config.head_activation or config.activation, self.dense(x)))
        elif self.dense is not None:
            x = activate("gelu", self.dense(x)) if config.task_head == "gelu" else jnp.tanh(self.dense(x))
        return self.output(context.dropout(x, config.dropout, "task head").astype(jnp.float32))

    def flops(self, positions: int) -> float:
        return 2 * positions * self.config.width * (self.outputs + self.config.width * (self.dense is not None))
