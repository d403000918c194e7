"""How a network is told the time."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from blankverse.configs.model import ModelConfig
from blankverse.models.context import Context
from blankverse.models.layers import Linear, broadcast_cast

Levels = Float[Array, " batch"]
"""The share of noise in each row."""

_FREQUENCIES = np.geomspace(1, 1000, 16, dtype=np.float32)


class TimestepEmbedding(nnx.Module):
    """The noise level, as a vector to add to every embedding. It starts at zero, so an imported encoder is itself."""

    def __init__(self, model: ModelConfig) -> None:
        inputs, width = 2 * len(_FREQUENCIES), model.embedding_size
        self.up = Linear(model.model_copy(update={"init": "fan_in"}), (inputs, width), (None, "embed"), bias=True)
        self.down = Linear(model, (width, width), ("embed", None), gain=0.0, bias=False)

    def __call__(self, levels: Levels, length: int, context: Context) -> Float[Array, "batch length width"]:
        angles = levels[:, None, None] * _FREQUENCIES
        waves = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
        vectors = self.down(jax.nn.silu(self.up(waves.astype(context.dtype))))
        return broadcast_cast(vectors, (len(levels), length, vectors.shape[-1]), context.dtype)
