"""Dropout, norms, activations and gathers, whose backward passes are written by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from torch.nn import functional

from blankverse.kernels import cross_entropy, gather
from blankverse.kernels.dropout import Dropout
from blankverse.kernels.elementwise import activate, normalize


def assert_matches_torch(ours, theirs, *arrays):
    tensors = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    expected, (output, vjp) = theirs(*tensors), jax.vjp(ours, *arrays)
    d_output = np.random.default_rng(1).normal(size=output.shape).astype(np.float32)
    expected.backward(torch.tensor(d_output))
    for actual, right in zip([output, *vjp(d_output)], [expected.detach(), *(x.grad for x in tensors)], strict=True):
        np.testing.assert_allclose(actual, right, atol=2e-5)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def test_layer_norm_and_rms_norm_match_pytorch():
    x, scale, bias = 3 + normal(2, 5, 16), normal(16, seed=1), normal(16, seed=2)
    layer_norm = functools.partial(functional.layer_norm, eps=0.1)
    assert_matches_torch(lambda *a: normalize(*a, 0.1, True), lambda x, *a: layer_norm(x, [16], *a), x, scale, bias)
    rms_norm = functools.partial(functional.rms_norm, eps=0.1)
    assert_matches_torch(lambda *a: normalize(*a, None, 0.1, False), lambda x, w: rms_norm(x, [16], w), x, scale)


def test_layer_norm_in_bfloat16_survives_a_large_mean():
    x = (50 + normal(4, 768)).astype(jnp.bfloat16)
    expected = stats.zscore(x.astype(np.float64), axis=-1)
    actual = normalize(x, np.ones(768, np.float32), None, 1e-12, True)
    np.testing.assert_allclose(actual.astype(np.float32), expected, rtol=2**-7, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("gelu", functional.gelu),
        ("gelu_tanh", functools.partial(functional.gelu, approximate="tanh")),
        ("relu", functional.relu),
        ("silu", functional.silu),
    ],
)
def test_gated_activations_match_pytorch(name, function):
    arrays = normal(3, 8), normal(3, 8, seed=1)
    assert_matches_torch(functools.partial(activate, name), lambda x, y: function(x) * y, *arrays)


def test_the_backward_passes_keep_only_their_inputs():
    x, scale = np.ones((64, 32), jnp.bfloat16), np.ones(32, np.float32)
    dropout = Dropout.from_seeds(0.1, np.zeros(2, np.uint32), 64, 32)
    for function, copies in [
        (lambda x: normalize(x, scale, scale, 1e-6, True), 1),
        (lambda x: activate("gelu", x), 1),
        (dropout, 0),
    ]:
        residuals = jax.tree.leaves(jax.eval_shape(lambda x: jax.vjp(function, x)[1], x))  # noqa: B023
        assert [leaf.dtype for leaf in residuals if leaf.shape == x.shape] == [jnp.bfloat16] * copies


@pytest.mark.parametrize("rate", [0.1, 0.5])
@pytest.mark.parametrize("seeds", [(0, 0), (123456789, 987654321)])
def test_a_dropout_mask_looks_like_independent_draws(rate, seeds):
    size = 512
    kept = np.asarray(Dropout.from_seeds(rate, np.array(seeds, np.uint32), size, size)(np.ones((size, size)))) > 0
    z = (kept - (1 - rate)) / np.sqrt(rate * (1 - rate))
    neighbors = z[::2] * z[1::2], z[:, ::2] * z[:, 1::2], np.triu(z * z.T, 1)
    corners = z[::2, ::2] * z[::2, 1::2] * z[1::2, ::2] * z[1::2, 1::2]  # A separable hash could tie these together.
    for products in (z, *neighbors, corners):
        assert abs(products.sum()) < 4 * np.sqrt(np.count_nonzero(products))
    for lines in (z, z.T):
        assert np.var(lines.sum(1) / np.sqrt(size)) == pytest.approx(1, abs=0.25)
        correlations = (lines @ lines.T / np.sqrt(size))[np.triu_indices(size, 1)]
        assert correlations.var() == pytest.approx(1, abs=0.05) and np.abs(correlations).max() < 6


def test_dropouts_gradient_has_the_same_mask():
    dropout = Dropout.from_seeds(0.3, np.array([[1, 2], [3, 4]], np.uint32), 5, 7)
    output, vjp = jax.vjp(dropout, np.ones((2, 5, 7), np.float32))
    np.testing.assert_array_equal(vjp(np.ones((2, 5, 7), np.float32))[0], output)


sorted_sum = jax.jit(gather.sorted_sum, static_argnums=(2, 3))


@given(st.integers(0, 2**32 - 1), st.floats(1.05, 4), st.sampled_from([50, 60_000]))
@settings(max_examples=30)
def test_the_gpus_sum_without_scatter_matches_numpy(seed, exponent, size):
    """The larger table takes the sorted path. Zipf's law gives runs that are shorter and longer than a block."""
    rng = np.random.default_rng(seed)
    indices = (rng.zipf(exponent, 700) * 7919 % (size + 10) - 5).astype(np.int32)
    rows, expected = rng.integers(-9, 10, (700, 3)).astype(np.float32), np.zeros((size, 3))
    is_inside = (indices >= 0) & (indices < size)
    np.add.at(expected, indices[is_inside], rows[is_inside])
    np.testing.assert_array_equal(sorted_sum(rows, indices, size, jnp.float32), expected)


@pytest.mark.parametrize("size", [2, 60_000])
def test_a_frequent_row_is_summed_in_float32(size):
    total = sorted_sum(np.ones((4096, 2), jnp.bfloat16), np.ones(4096, np.int32), size, jnp.bfloat16)
    assert total[:2].tolist() == [[0, 0], [4096, 4096]]


def test_take_rows_matches_pytorch():
    indices = np.array([[0, 3, 3], [-1, 2, 3]])
    assert_matches_torch(lambda table: gather.take_rows(table, indices), lambda table: table[indices], normal(5, 4))


def test_the_gpus_one_pass_softmax_statistics_match_scipy():
    logits = 30 * normal(4, 1000)
    logits[0, :900], logits[1] = -1e30, 7
    top, total = jax.jit(cross_entropy._online_statistics)(logits)
    np.testing.assert_array_equal(top, logits.max(-1))
    np.testing.assert_allclose(top + np.log(total), special.logsumexp(logits.astype(np.float64), -1), rtol=1e-6)
