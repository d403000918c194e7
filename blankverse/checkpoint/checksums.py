"""Checksums of a checkpoint's arrays, which are the same on any mesh and on the host.

A CRC would need each array's bytes in order on one machine. This checksum is a sum, modulo 2**32, of a hash of each
32-bit word and its position, so every device adds up its own shard. The hash is a bijection of the word: a change to
one word is always detected, and any other change is missed once in 2**32 times.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from blankverse.checkpoint.corruption import CorruptCheckpointError

Checksums = dict[str, list[int]]
"""For each array's name, one checksum, or one for each layer."""

_BLOCK_WORDS = 2**16  # Small enough to stay in the processor's cache.


def is_checked_by_layer(array: Any) -> bool:
    """Return whether an array has a checksum for each index of its first axis, so that a layer can be read alone."""
    return bool(array.ndim > 2)


def compute_checksums(arrays: Mapping[str, Any]) -> Checksums:
    """Compute the checksums of NumPy or JAX arrays. For sharded arrays, every host must call this."""
    checksums = {}
    for name, x in arrays.items():
        # Each is waited for. With many all-reduces in flight, virtual CPU devices run out of threads and deadlock.
        sums = _checksum_on_host(x) if isinstance(x, np.ndarray) else _build_device_checksum()(x).block_until_ready()
        checksums[name] = np.atleast_1d(sums).tolist()
    return checksums


def verify_checksums(computed: Checksums, stored: Checksums) -> None:
    """Raise `CorruptCheckpointError` unless every computed checksum equals the stored one."""
    for name, sums in computed.items():
        if sums != stored.get(name):
            raise CorruptCheckpointError(f"the values of {name} do not match their checksum")


def compute_layer_checksum(layer: np.ndarray) -> int:
    words = np.ascontiguousarray(layer).reshape(-1).view(_word_type(layer.dtype))
    total = 0
    for start in range(0, len(words), _BLOCK_WORDS):
        block = words[start : start + _BLOCK_WORDS].astype(np.uint32, copy=False)
        positions = np.arange(len(block), dtype=np.uint32) + np.uint32(start % 2**32)
        total += int(_hash(block, positions).sum(dtype=np.uint32))
    return total % 2**32


def _checksum_on_host(array: np.ndarray) -> np.ndarray:
    return np.array([compute_layer_checksum(layer) for layer in (array if is_checked_by_layer(array) else [array])])


@functools.cache
def _build_device_checksum() -> Callable[[Any], Any]:
    import jax  # Imported here, since opening and reading a model must not need JAX.
    import jax.numpy as jnp

    @jax.jit
    def checksum(array: jax.Array) -> jax.Array:
        words = jax.lax.bitcast_convert_type(array, _word_type(array.dtype)).astype(jnp.uint32)
        axes = tuple(range(is_checked_by_layer(array), words.ndim))
        # Built axis by axis, since flattening a sharded array would gather it.
        positions = jnp.zeros_like(words)
        for axis in axes:
            stride = np.uint32(math.prod(words.shape[axis + 1 :]) % 2**32)
            positions += jax.lax.broadcasted_iota(jnp.uint32, words.shape, axis) * stride
        return _hash(words, positions).sum(axes, dtype=jnp.uint32)

    return checksum


def _word_type(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{min(dtype.itemsize, 4)}")


def _hash(words: Any, positions: Any) -> Any:
    """Apply MurmurHash3's finalizer to each word plus a multiple of its position."""
    x = words + positions * np.uint32(0x9E3779B1)
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
