"""A model's weights on one device, and padding of its inputs to the few shapes that it is compiled for."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jaxtyping import Array, Int

from blankverse.data_pipeline.tokenizers.tokenizer import Ids
from blankverse.inference.request import Precision
from blankverse.kernels.attention.dispatch import Attention
from blankverse.models.context import Context, compute_dtype
from blankverse.models.embeddings import Tokens
from blankverse.models.parameters import AbstractModel, Params


class DeviceModel:
    """A model whose weights are on one device, in the dtype and the layout that generation needs."""

    def __init__(
        self,
        abstract_model: AbstractModel[Any],
        params: Mapping[str, np.ndarray],
        dtype: Precision,
        *,
        caches_encoder: bool = False,
    ) -> None:
        self.abstract_model, self._caches_encoder = abstract_model, caches_encoder
        self.context = Context(compute_dtype(dtype, jax.default_backend()), Attention())
        self.params: Params = {name: self._place(name, value) for name, value in params.items()}

    @contextlib.contextmanager
    def borrowing(self, params: Params, mesh: Mesh) -> Iterator[None]:
        """Generate on a mesh, with a sharded copy of weights that are on it. The copy is freed afterwards."""
        try:
            with jax.set_mesh(mesh):
                self.params = {name: self._place(name, value) for name, value in params.items()}
                yield
        finally:
            self.params = {}

    def bind(self, params: Params) -> Any:
        """Return the callable model. Parameters that only training uses may be missing from `params`."""
        return self.abstract_model.bind(dict.fromkeys(self.abstract_model.param_specs, jnp.zeros(())) | params)

    def _place(self, name: str, value: np.ndarray | Array) -> Any:
        """Put a weight on the device. Layers with a KV cache are unstacked, as slicing would copy them in each pass.

        A decoding pass is bound by the time to read the weights, so that copy would be costly.
        """
        spec = self.abstract_model.param_specs[name]
        value = value if spec.role in ("norm", "bias", "state") else value.astype(self.context.dtype, copy=False)
        is_cached = self._caches_encoder or ".encoder." not in name
        if isinstance(value, jax.Array):
            return jnp.unstack(value) if spec.stacked and is_cached else value
        return jax.device_put(tuple(value) if spec.stacked and is_cached else value)


def to_host(tree: Any) -> Any:
    """Fetch a result, which on a mesh of several hosts may be sharded among them."""

    def fetch(x: Array) -> np.ndarray:
        is_local = x.is_fully_addressable or x.is_fully_replicated
        return np.asarray(x if is_local else multihost_utils.process_allgather(x, tiled=True))

    return jax.tree.map(fetch, tree)


def next_power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def pad_rows(rows: Sequence[np.ndarray], length: int) -> Int[np.ndarray, "batch length"]:
    return np.stack([np.pad(row, (0, length - len(row))) for row in rows]).astype(np.int32)


def bucket_length(length: int) -> int:
    """Round a length up to one of four buckets per doubling."""
    unit = max(16, next_power_of_two(length) // 8)
    return -(-length // unit) * unit


def rows_to_tokens(rows: Sequence[Ids]) -> Tokens:
    """Pad each sequence into a row of its own."""
    length = bucket_length(max(map(len, rows)))
    ids, segments = pad_rows(rows, length), pad_rows(list(map(np.ones_like, rows)), length)
    return Tokens(*map(jnp.asarray, (ids, segments, np.arange(length, dtype=np.int32) * segments)))
