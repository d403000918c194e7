import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from transformers.models.t5.modeling_t5 import T5Attention

from blankverse.models.context import Context
from blankverse.models.parameters import AbstractModel
from blankverse.models.positions import relative_buckets
from tests.support import Rig, assert_trees_close, random_params, shared_rig, uneven_rows

BUSY = ["model.preset=t5-1.1", "model.dropout=0.1", "model.attention_dropout=0.1", "model.decoder_layers=3"]
WIDE = pytest.mark.wide


@pytest.mark.parametrize(
    ("scan", "remat"),
    [
        ("false", "none"),
        pytest.param("true", "full", marks=WIDE),
        pytest.param("true", "products", marks=WIDE),
        pytest.param("false", "attention", marks=WIDE),
        pytest.param("true", "attention", marks=WIDE),
        pytest.param("false", "full", marks=WIDE),
        pytest.param("false", "products", marks=WIDE),
    ],
)
def test_scanning_and_remat_do_not_change_the_gradient(scan, remat):
    plain, other = shared_rig("span", *BUSY), Rig("span", *BUSY, f"model.scan={scan}", f"model.remat={remat}")
    params, batch = random_params(plain.steps.abstract_model), plain.batch(uneven_rows(plain))
    for actual, expected in zip(other.gradient(params, batch), plain.gradient(params, batch), strict=True):
        assert_trees_close(actual, expected, 1e-5)


def test_each_remat_policy_keeps_less_than_the_one_before():
    def kept(remat):
        rig = Rig("causal", f"model.remat={remat}")
        abstract_model, batch = rig.steps.abstract_model, rig.batch([])

        def pull_back(params):
            return jax.vjp(lambda params: abstract_model.bind(params).losses(batch, Context()).terms, params)[1]

        return sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(pull_back, random_params(abstract_model))))

    assert kept("none") > kept("products") > kept("attention") > kept("full")


def test_a_scanned_program_does_not_grow_with_depth():
    sizes = [
        len(Rig("causal", f"model.layers={depth}").steps.lowered_update.as_text().splitlines()) for depth in (2, 9)
    ]
    assert sizes[0] == sizes[1]


def test_t5s_buckets():
    assert relative_buckets(np.array([-1, 1, -20, 20]), 32, 128, causal=False).tolist() == [1, 17, 10, 26]
    assert relative_buckets(np.array([-20]), 32, 128, causal=True).tolist() == [17]


@pytest.mark.parametrize("causal", [False, True])
def test_buckets_fall_as_in_transformers_even_on_their_edges(causal):
    offsets = np.arange(-1100, 1100)
    for buckets in (4, 10, 16, 32, 64):
        for distance in (40, 64, 100, 128, 256, 1000, 1024):
            expected = T5Attention._relative_position_bucket(torch.tensor(offsets), not causal, buckets, distance)
            np.testing.assert_array_equal(relative_buckets(offsets, buckets, distance, causal=causal), expected)


def test_dropout_has_its_rate_and_differs_by_row_layer_and_site():
    context = Context(row_keys=jnp.array([[1, 2], [3, 4], [1, 2]], jnp.uint32), training=True)
    ones = jnp.ones((3, 20000))
    dropped = np.asarray(context.dropout(ones, 0.2, "a"))
    assert set(np.unique(dropped)) == {0, 1.25}
    assert dropped.mean() == pytest.approx(1, abs=0.01)
    np.testing.assert_array_equal(dropped[0], dropped[2])
    others = [dropped[1], context.dropout(ones, 0.2, "b")[0], context.within(jnp.array(1)).dropout(ones, 0.2, "a")[0]]
    assert all(abs(np.corrcoef(dropped[0], other)[0, 1]) < 0.03 for other in others)
    assert Context(row_keys=context.row_keys).dropout(ones, 0.2, "a") is ones


@pytest.mark.parametrize("key", ["dropout", "ffn_dropout", "attention_dropout"])
def test_each_dropout_setting_acts_in_training_only(key):
    rig = Rig("causal", f"model.{key}=0.3")
    params, batch = random_params(rig.steps.abstract_model), rig.batch(uneven_rows(rig))
    without = shared_rig("causal").evaluate(params, batch)["loss"]
    assert rig.evaluate(params, batch)["loss"] == without
    assert abs(rig.gradient(params, batch)[1]["loss"] - without) > 1e-3


def test_flops_by_hand():
    rig = Rig("causal", "model.preset=llama", "model.kv_heads=2", "model.ffn_width=48")
    weights = 2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48
    attention = 2 * 32 * 32 // 2  # Two products over 32 keys of 32 numbers, halved by causality.
    assert rig.steps.model.flops(rig.host.fields) == 2 * 32 * (2 * (weights + attention) + 32 * len(rig.tokenizer))


def test_a_parameter_with_no_declaration_is_refused():
    with pytest.raises(TypeError, match=r"axes.*role"):
        AbstractModel(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))


@pytest.mark.parametrize(
    "settings",
    ["preset=modernbert window=3 global_every=2", pytest.param("preset=albert embedding_width=16", marks=WIDE)],
)
def test_cycles_of_masks_and_shared_layers_scan_as_they_unroll(settings):
    common = ["model.layers=5", "model.dropout=0.1", *(f"model.{one}" for one in settings.split())]
    scanned, unrolled = Rig("mlm", *common, "model.remat=full"), Rig("mlm", *common, "model.scan=false")
    params, batch = random_params(scanned.steps.abstract_model), scanned.batch(uneven_rows(scanned))
    assert_trees_close(scanned.gradient(params, batch)[0], unrolled.gradient(params, batch)[0], 1e-5)


def test_sinusoidal_positions_start_most_alike_for_neighbours():
    rig = Rig("mlm", "model.init_positions=sinusoidal", "model.init_std=0.06")
    table = np.asarray(rig.steps.initialize(0).params["backbone.embeddings.positions"])
    likeness = table @ table.T
    np.testing.assert_allclose(np.diag(likeness), 32 * 0.06**2, rtol=1e-5)
    for distance in range(1, 5):
        np.testing.assert_allclose(np.diag(likeness, distance), likeness[0, distance], atol=1e-6)
    assert likeness[0, 1] == likeness[0, 1:].max()
