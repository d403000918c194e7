"""8-bit matmuls, against operands that NumPy rounds and then multiplies in float64."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from blankverse.configs.quantization import native_quantization
from blankverse.kernels.experts.grouped_matmul import Groups, grouped_matmul
from blankverse.kernels.experts.xla import XlaGrouped
from blankverse.kernels.quantization import quantize, quantized_matmul
from tests.support import assert_trees_close, make_mesh


def rounded(x, quantization, axes, is_gradient=False):
    if quantization == "int8":
        scale = np.abs(x).max(axes, keepdims=True) / np.float32(127)
        return np.round(x / scale) * scale.astype(np.float64)
    dtype, limit = (ml_dtypes.float8_e5m2, 57_344) if is_gradient else (ml_dtypes.float8_e4m3fn, 448)
    scale = 2.0 ** np.ceil(np.log2(np.abs(x).max() / limit))
    return (x / scale).astype(dtype).astype(np.float64) * scale


def draw(*shapes):
    """Far from the formats' own ranges, so that a lost scale shows."""
    rng = np.random.default_rng(0)
    return [
        size * rng.normal(size=shape).astype(np.float32) for shape, size in zip(shapes, (900, 0.02, 1e-7), strict=True)
    ]


def both_passes(function, x, kernel, d_y):
    def run(x, kernel):
        y, vjp = jax.vjp(function, x, kernel)
        return y, *vjp(d_y)

    return jax.device_get(jax.jit(run)(x, kernel))


def assert_close(actual, expected):
    assert_trees_close(
        {at: one / np.abs(right).max() for at, (one, right) in enumerate(zip(actual, expected, strict=True))},
        {at: one / np.abs(one).max() for at, one in enumerate(expected)},
        1e-5,
    )


@pytest.mark.parametrize("mesh", [{}, {"fsdp": 2, "context": 2, "tensor": 2}], ids=["one device", "a mesh"])
@pytest.mark.parametrize(("quantization", "errors"), [("fp8", (0.037, 0.059, 0.059)), ("int8", (0.009,) * 3)])
def test_all_three_matmuls_have_rounded_operands(quantization, errors, mesh):
    x, kernel, d_y = draw((2, 128, 256), (256, 192), (2, 128, 192))
    with jax.set_mesh(make_mesh(**mesh)):
        actual = both_passes(functools.partial(quantized_matmul, quantization, ("embed", "ffn")), x, kernel, d_y)
    q, tokens = functools.partial(rounded, quantization=quantization), (1,) if mesh else (0, 1)
    expected = (
        q(x, axes=2) @ q(kernel, axes=0),
        q(d_y, axes=2, is_gradient=True) @ q(kernel, axes=1).T,
        np.einsum("bti,bto->io", q(x, axes=tokens), q(d_y, axes=tokens, is_gradient=True)),
    )
    assert_close(actual, expected)
    exact = x @ kernel, d_y @ kernel.T, np.einsum("bti,bto->io", x, d_y)
    found = [np.linalg.norm(one - right) / np.linalg.norm(right) for one, right in zip(actual, exact, strict=True)]
    assert found == pytest.approx(errors, rel=0.15)


@pytest.mark.parametrize("quantization", ["fp8", "int8"])
def test_the_experts_matmuls_have_rounded_operands(quantization):
    x, kernels, d_y = draw((32, 24), (2, 24, 40), (32, 40))
    matmul = functools.partial(grouped_matmul, XlaGrouped(), quantization, groups=Groups(jnp.array([8, 24]), 8))
    q, owners = functools.partial(rounded, quantization=quantization), np.eye(2)[np.repeat([0, 1], [8, 24])]
    expected = (
        np.einsum("rg,ri,gio->ro", owners, q(x, axes=1), q(kernels, axes=(0, 1))),
        np.einsum("rg,ro,gio->ri", owners, q(d_y, axes=1, is_gradient=True), q(kernels, axes=(0, 2))),
        np.einsum("rg,ri,ro->gio", owners, q(x, axes=0), q(d_y, axes=0, is_gradient=True)),
    )
    assert_close(both_passes(matmul, x, kernels, d_y), expected)


@pytest.mark.parametrize("quantization", ["fp8", "int8"])
def test_zeros_stay_zeros_a_value_at_the_limit_stays_finite_and_nan_is_not_hidden(quantization):
    matmul = jax.jit(lambda value: quantized_matmul(quantization, (None, None), jnp.full((1, 2, 4), value), jnp.eye(4)))
    assert not matmul(0.0).any()
    for value in (448.0, 448.1, 465.0, 1e30):
        np.testing.assert_allclose(matmul(value), value, rtol=0.07)
    assert not np.isfinite(matmul(np.nan)).any() and not np.isfinite(matmul(np.inf)).any()


def test_a_long_sum_of_int8_products_fits_in_int32():
    values = np.asarray(quantize(jnp.ones((2**20, 1)), "int8", [0], terms=2**20).values, np.int64)
    assert 2**30 < np.square(values).sum() < 2**31


def test_each_device_has_its_own_format():
    kinds = {("cpu", 0): "none", ("A100", 80): "none", ("L40S", 89): "fp8", ("H100", 90): "fp8"}
    kinds |= {("TPU v4", 0): "none", ("TPU v5 lite", 0): "int8", ("TPU v6 lite", 0): "int8"}
    assert {device: native_quantization(*device) for device in kinds} == kinds
