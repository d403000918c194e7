import jax
import jax.numpy as jnp
import numpy as np
import pytest

from blankverse.kernels.embedding import lookup_embeddings
from tests.support import make_mesh


@pytest.mark.parametrize("sizes", [{}, {"fsdp": 4}, {"data": 2, "context": 2, "tensor": 2}])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 1e-2)])
def test_rows_are_read_and_a_frequent_tokens_gradient_is_added_up_whole(sizes, dtype, tolerance):
    rng = np.random.default_rng(0)
    table, ids = rng.normal(size=(38, 8)).astype(np.float32), rng.integers(0, 38, (4, 2048))
    ids[:, 100:] = 37
    cotangent, expected = rng.uniform(size=(*ids.shape, 8)).astype(np.float32), np.zeros(table.shape)
    np.add.at(expected, ids, cotangent)

    @jax.jit
    def both_ways(table):
        rows, pull_back = jax.vjp(lambda table: lookup_embeddings(table, jnp.asarray(ids), dtype, "vocab"), table)
        return rows, *pull_back(jnp.asarray(cotangent))

    with jax.set_mesh(make_mesh(**sizes)):
        rows, gradient = both_ways(table)
    np.testing.assert_allclose(rows, table[ids], rtol=tolerance)
    np.testing.assert_allclose(gradient, expected, rtol=tolerance)
