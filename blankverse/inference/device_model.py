"""A model on one device, laid out for generating, and rows in the few shapes that it is compiled for."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from blankverse.data_pipeline.tokenizers.tokenizer import Ids
from blankverse.inference.request import Precision
from blankverse.kernels.attention.dispatch import Attention
from blankverse.models.context import Context, compute_dtype
from blankverse.models.embeddings import Tokens
from blankverse.models.parameters import AbstractModel, Params, ParamSpec


class DeviceModel:
    def __init__(self, abstract_model: AbstractModel[Any], params: Mapping[str, np.ndarray], dtype: Precision) -> None:
        self.abstract_model, self.context = (
            abstract_model,
            Context(compute_dtype(dtype, jax.default_backend()), Attention()),
        )
        self.params: Params = {
            name: self._place(name, abstract_model.param_specs[name], params[name]) for name in params
        }

    def bind(self, params: Params) -> Any:
        """What serves training alone may be absent."""
        return self.abstract_model.bind(dict.fromkeys(self.abstract_model.param_specs, jnp.zeros(())) | params)

    def _place(self, name: str, declared: ParamSpec, value: np.ndarray) -> Any:
        """A round of decoding takes as long as reading the weights, and slicing a stack would copy them first."""
        value = value if declared.role in ("norm", "bias") else value.astype(self.context.dtype, copy=False)
        return jax.device_put(tuple(value) if declared.stacked and ".encoder." not in name else value)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def padded(rows: Sequence[np.ndarray], length: int) -> Int[np.ndarray, "batch length"]:
    return np.stack([np.pad(row, (0, length - len(row))) for row in rows]).astype(np.int32)


def rounded_up(length: int) -> int:
    """To one of four lengths in each doubling."""
    unit = max(16, power_of_two(length) // 8)
    return -(-length // unit) * unit


def rows_to_tokens(rows: Sequence[Ids]) -> Tokens:
    length = rounded_up(max(map(len, rows)))
    ids, segments = padded(rows, length), padded(list(map(np.ones_like, rows)), length)
    return Tokens(*map(jnp.asarray, (ids, segments, np.arange(length, dtype=np.int32) * segments)))
