"""An array's checksum depends on its bits and their order, and not on where it is computed."""

import jax
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from blankverse.checkpoint.checksums import compute_checksums


def by_definition(words):
    total = 0
    for position, word in enumerate(words):
        x = (word + position * 0x9E3779B1) % 2**32
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        total += x ^ x >> 16
    return total % 2**32


@pytest.mark.parametrize(
    ("shape", "dtype", "layout"),
    [
        ((), np.int32, ()),
        ((8,), ml_dtypes.bfloat16, ("a",)),
        ((280, 256), np.float32, ("b", "a")),  # More words than the host hashes at a time.
        ((3, 4, 6), np.float32, (None, "a", "b")),
    ],
)
def test_the_host_and_any_mesh_compute_the_stored_format(shape, dtype, layout):
    array = np.asarray(np.random.default_rng(0).normal(0, 9, shape)).astype(dtype)
    layers = array if array.ndim > 2 else [array]
    expected = [by_definition(layer.ravel().view(f"u{array.itemsize}").tolist()) for layer in layers]
    mesh = Mesh(np.reshape(jax.devices(), (4, 2)), ("a", "b"))
    sharded = jax.device_put(array, NamedSharding(mesh, PartitionSpec(*layout)))
    assert compute_checksums({"host": array, "mesh": sharded}) == {"host": expected, "mesh": expected}


@given(st.sets(st.integers(0, 63), min_size=1), st.integers(0, 31), st.sampled_from([np.float32, np.int64]))
def test_the_same_bit_flipped_in_any_set_of_words_is_detected(words, bit, dtype):
    array = np.arange(64).astype(dtype)
    flipped = array.copy()
    flipped.view(np.uint32)[list(words)] ^= np.uint32(1 << bit)
    assert compute_checksums({"x": array}) != compute_checksums({"x": flipped})


def test_swapped_halves_are_detected():
    array = np.arange(64, dtype=np.float32)
    assert compute_checksums({"x": array}) != compute_checksums({"x": np.roll(array, 32)})
