"""A shuffle of rows or of blocks: for each epoch, a permutation that is computed and never stored.

It is a Feistel network over the two digits of an index, each about the square root of the size. grain's shuffle is
the same idea, but takes one index a call, which cost a quarter of the time of a batch. Stored runs depend on every
constant here.
"""

import math

import numpy as np
from jaxtyping import Int, UInt64

_ROUNDS = 8


def shuffle_indices(places: Int[np.ndarray, " rows"], size: int, seed: int) -> Int[np.ndarray, " rows"]:
    """The index at each place of an endless sequence in which each `size` places hold every index once."""
    epochs, indices = np.divmod(places.astype(np.uint64), np.uint64(size))
    keys = _mixed(_mixed(epochs)[None] + np.random.SeedSequence(seed).generate_state(_ROUNDS, np.uint64)[:, None])
    # The digits cover a few more indices than there are. One that lands outside goes round again.
    bases = (math.isqrt(size) + 1, -(-size // (math.isqrt(size) + 1)))
    outside = np.arange(len(places))
    while len(outside):
        digits = list(np.divmod(indices[outside], bases[1]))
        for at, key in enumerate(keys[:, outside]):
            digits[at % 2] = (digits[at % 2] + (_mixed(digits[1 - at % 2] + key) >> 1)) % bases[at % 2]
        indices[outside] = digits[0] * bases[1] + digits[1]
        outside = outside[indices[outside] >= size]
    return indices.astype(np.int64)


def hashed(values: Int[np.ndarray, " rows"], seed: int) -> UInt64[np.ndarray, " rows"]:
    """64 random bits for each value, independent of `shuffle_indices` with the same seed."""
    return _mixed(_mixed(values.astype(np.uint64)) + np.random.SeedSequence([seed, 1]).generate_state(1, np.uint64))


def _mixed(x: UInt64[np.ndarray, "..."]) -> UInt64[np.ndarray, "..."]:
    """SplitMix64's finaliser."""
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)
