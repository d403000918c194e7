"""Position information: learned tables, rotary embeddings (RoPE) and T5's relative bias."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from blankverse.configs.model import ModelConfig
from blankverse.kernels.gather import take_rows
from blankverse.models.layers import initial_std
from blankverse.models.parameters import parameter

RopeCache = tuple[Float[Array, "batch length 1 half"], Float[Array, "batch length 1 half"]]
"""The cosines and sines of each position's angles."""


@dataclass(frozen=True)
class Sinusoids:
    """Initializes a position table with waves whose periods run from 4 positions to twice the table's length."""

    rms: float

    def __call__(self, shape: tuple[int, ...]) -> Float[Array, "positions width"]:
        length, width = shape
        periods = np.geomspace(4, 2 * length, -(-width // 2), dtype=np.float32)
        angles = 2 * np.pi * jnp.arange(length)[:, None] / periods
        return self.rms * math.sqrt(2) * jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=1)[:, :width]


def position_rows(
    ids: Int[Array, "batch length"],
    segments: Int[Array, "batch length"],
    positions: Int[Array, "batch length"],
    config: ModelConfig,
) -> Int[Array, "batch length"]:
    """Return each token's row in the learned position table."""
    rows, pad_id = positions + config.position_offset, config.position_offset - 1
    if not config.position_skips_pad_id or pad_id < 0:
        return rows
    # A checkpoint's config may give the padding id to a real token, such as <s>, and it was trained that way.
    is_skipped = ids == pad_id
    skipped = jnp.cumsum(is_skipped, axis=1) - is_skipped
    is_start = segments != jnp.roll(segments, 1, axis=1)
    return jnp.where(is_skipped, pad_id, rows - skipped + jax.lax.cummax(skipped * is_start, axis=1))


def rope_cache(positions: Int[Array, "batch length"], config: ModelConfig, theta: float) -> RopeCache:
    """Compute RoPE's cosines and sines once for all the layers that have this base."""
    exponents = np.arange(0, config.head_size, 2, dtype=np.float32) / np.float32(config.head_size)
    # Rounded as PyTorch rounds it: a large position multiplies the error in the last bit.
    frequencies = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
    scaled = _interpolation_weights(frequencies, config, theta).astype(np.float32)
    frequencies = frequencies / np.float32(config.rope_factor) * scaled + frequencies * (1 - scaled)
    angles = positions[..., None, None].astype(jnp.float32) * frequencies
    # Lower frequencies flatten the attention probabilities, so YaRN lowers the softmax's temperature.
    factor = 1 + 0.1 * math.log(config.rope_factor) if config.rope_scaling == "yarn" else 1.0
    return factor * jnp.cos(angles), factor * jnp.sin(angles)


def _interpolation_weights(frequencies: Float[np.ndarray, " half"], config: ModelConfig, theta: float) -> np.ndarray:
    """Return 1 for a frequency that is divided by the whole scaling factor, and 0 for one that is unchanged."""
    if config.rope_scaling in ("none", "linear"):
        return np.full(len(frequencies), config.rope_scaling == "linear")
    few, many = config.rope_blend
    cycles = (config.rope_original_positions or 0) / (2 * math.pi)
    if config.rope_scaling == "llama3":
        return np.clip((many - cycles * frequencies) / (many - few), 0, 1)
    # YaRN blends by a frequency's index, between the integers that enclose those numbers of rotations.
    first, last = (len(frequencies) * math.log(cycles / turns, theta) for turns in (many, few))
    first, last = max(math.floor(first), 0), min(math.ceil(last), config.head_size - 1)
    return np.clip((np.arange(len(frequencies)) - first) / (last - first or 1e-3), 0, 1)


def apply_rope(x: Float[Array, "batch length heads size"], rope: RopeCache) -> Float[Array, "batch length heads size"]:
    """Rotate dimension i together with i + size / 2, as Hugging Face does, so that no export permutes weights."""
    cos, sin = rope
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def relative_buckets(
    offsets: Int[np.ndarray, " n"], buckets: int, max_distance: int, *, causal: bool
) -> Int[np.ndarray, " n"]:
    """Return T5's bucket for each key-minus-query offset: exact when near, logarithmic when far."""
    if causal:
        first, distance = np.zeros_like(offsets), np.maximum(-offsets, 0)
    else:
        buckets //= 2
        first, distance = (offsets > 0) * buckets, np.abs(offsets)
    exact = buckets // 2
    # In float32 and in this order, because a distance on a bucket's edge must fall as it does in PyTorch.
    growth = np.log((np.maximum(distance, exact).astype(np.float32) / exact).astype(np.float64)).astype(np.float32)
    far = exact + (growth / math.log(max_distance / exact) * (buckets - exact)).astype(offsets.dtype)
    return first + np.where(distance < exact, distance, np.minimum(far, buckets - 1))


class RelativeBias(nnx.Module):
    """T5's learned attention bias. Documents are contiguous, so offsets in a row are offsets in a document."""

    def __init__(self, config: ModelConfig, *, causal: bool) -> None:
        self.config, self.causal = config, causal
        shape = (config.relative_buckets, config.heads)
        self.table = parameter(shape, (None, None), "bias", std=initial_std(config, config.width))

    def by_offset(self, length: int) -> Float[Array, "heads 2*length"]:
        """Return the bias for offsets 0, 1, ... and then -length, ..., -1, so that an offset is its own index."""
        offsets = np.roll(np.arange(-length, length), length)
        buckets = relative_buckets(
            offsets, self.config.relative_buckets, self.config.relative_max_distance, causal=self.causal
        )
        return take_rows(self.table[...], jnp.asarray(buckets)).T

    def __call__(self, length: int) -> Float[Array, "heads length length"]:
        # Tiling the list and reshaping it to rows one shorter shifts each row by one. Unlike a gather of
        # length * length entries, that has a dense gradient and needs no scatter.
        line = 2 * length - 1
        return jnp.tile(self.by_offset(length), length)[:, : length * line].reshape(-1, length, line)[..., :length]
