"""Comparing an attention kernel with XLA. A wrong kernel would train a wrong model without any sign."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from blankverse.kernels.attention.backend import AttentionSpec, Backend
from blankverse.kernels.attention.masks import Mask
from blankverse.kernels.attention.xla import Xla
from blankverse.kernels.dropout import Dropout
from blankverse.kernels.selection import check_results
from blankverse.parallel.xla_flags import compiler_options

# A kernel is compiled for its lengths, so the check keeps the run's own unless XLA would need more memory than this.
_MAX_REFERENCE_BYTES = 2**31


class KernelSample(NamedTuple):
    """Random inputs for one spec, and a gradient for its output."""

    arrays: dict[str, Array]
    mask: Mask
    dropout_seeds: UInt32[Array, "batch heads 2"]
    d_output: Array


def draw_sample(spec: AttentionSpec, mask: Mask) -> KernelSample:
    """Draw inputs whose logits have about unit variance."""
    if spec.query_shards > 1:
        mask = mask.for_shard(spec.query_shards - 1, spec.query_shards)
    rng, (batch, length) = np.random.default_rng(0), mask.query_segments.shape

    def normal(*shape: int, std: float = 1.0) -> np.ndarray:
        return (std * rng.standard_normal(shape, np.float32)).astype(jnp.dtype(spec.dtype))

    queries, keys = (batch, length, spec.heads, spec.head_size), (batch, spec.keys, spec.kv_heads, spec.head_size)
    query = normal(*queries, std=spec.head_size**-0.5 / spec.scale)
    arrays = {"query": query, "key": normal(*keys), "value": normal(*keys)}
    if spec.has_bias:
        arrays["bias"] = normal(spec.heads, length, spec.keys)
    seeds, d_output = rng.integers(2**32, size=(batch, spec.heads, 2), dtype=np.uint32), normal(*queries)
    d_output[np.asarray(mask.query_segments) == 0] = 0  # No loss reads the output at padding.
    return KernelSample(*jax.device_put((arrays, mask, seeds, d_output)))


def forward_and_backward(backend: Backend, spec: AttentionSpec) -> Callable[[KernelSample], dict[str, Array]]:
    """Return a function from a sample to the output and every gradient, compiled as the train step is."""

    def run(sample: KernelSample) -> dict[str, Array]:
        dropout = None
        if spec.dropout:
            dropout = Dropout.from_seeds(spec.dropout, sample.dropout_seeds, sample.d_output.shape[1], spec.keys)

        def attend(x: dict[str, Array]) -> Array:
            return backend(
                x["query"], x["key"], x["value"], sample.mask, x.get("bias"), dropout, spec.scale, spec.soft_cap
            )

        output, vjp = jax.vjp(attend, sample.arrays)
        return {"output": output} | {f"{name} gradient": value for name, value in vjp(sample.d_output)[0].items()}

    return jax.jit(run, compiler_options=compiler_options(jax.default_backend()))


class Reference:
    """XLA's float32 results for two packed and padded rows of a spec."""

    def __init__(self, spec: AttentionSpec) -> None:
        while Xla().workspace_bytes(spec, rows=2) > _MAX_REFERENCE_BYTES:
            spec = dataclasses.replace(spec, queries=spec.queries // 4 * 2, keys=spec.keys // 4 * 2)
        # A window must be shorter than a document for the check to see it.
        window = spec.window and min(spec.window, max(1, spec.keys // 8))
        # Likewise, a soft cap must be near the size of the logits.
        self._spec = dataclasses.replace(spec, window=window, soft_cap=spec.soft_cap and min(spec.soft_cap, 2.0))
        self._sample = sample = draw_sample(self._spec, make_synthetic_mask(self._spec, rows=2))
        arrays, d_output = jax.tree.map(lambda x: np.asarray(x, np.float32), (sample.arrays, sample.d_output))
        exact = sample._replace(arrays=arrays, d_output=d_output)
        self._expected = self._to_host(forward_and_backward(Xla(), self._spec)(exact))

    def check(self, backend: Backend) -> float:
        """Return the backend's largest relative error in the output or a gradient, or raise `KernelError`."""
        run = forward_and_backward(backend, self._spec)
        return check_results(lambda: self._to_host(run(self._sample)), self._expected)

    def _to_host(self, results: dict[str, Array]) -> dict[str, np.ndarray]:
        arrays = {name: np.asarray(value).astype(np.float32) for name, value in results.items()}
        # Backends differ in what padding attends to. Multiplying keeps a NaN there, which would spread in a model.
        arrays["output"] *= np.asarray(self._sample.mask.query_segments)[..., None, None] > 0
        return arrays


def make_synthetic_mask(spec: AttentionSpec, rows: int) -> Mask:
    """Make rows that alternate between three documents (or one) with padding, and one whole document."""

    def segments(length: int) -> np.ndarray:
        period = length // 2 if spec.kind == "block" else length
        fraction, ids = np.arange(length) % period / period, [1, 2, 3] if spec.is_packed else [1, 1, 1]
        both = np.array([np.select([fraction < 0.2, fraction < 0.65, fraction < 0.9], ids), np.ones(length)], np.int32)
        return both[np.arange(rows) % 2]

    keys, positions = segments(spec.keys), np.arange(spec.keys)
    starts = np.maximum.accumulate(positions * (np.diff(keys, prepend=0) != 0), axis=1)
    in_prefix = positions - starts < spec.keys // 8 if spec.kind == "prefix" else None
    query_segments, key_segments, prefixes = jax.device_put((segments(spec.queries), keys, in_prefix))
    return Mask(spec.kind, query_segments, key_segments, spec.window, prefixes, spec.is_packed, spec.block_size)
