import jax
import numpy as np
import pytest

from blankverse.errors import UserError
from blankverse.parallel.axes import MeshShape
from blankverse.parallel.mesh import build_mesh, mesh_shape, place_batch
from tests.support import Rig, assert_trees_close, emulated, random_params, shared_rig, tiny_config, uneven_rows

SHARDED = ["mesh.data=2", "mesh.fsdp=2", "mesh.tensor=2"]


def test_state_is_born_sharded_with_the_same_values_as_on_one_device():
    state, alone = Rig("causal", *SHARDED, devices=8).steps.initialize(3), shared_rig("causal").steps.initialize(3)
    assert_trees_close(state.params, alone.params, 0)
    moments = state.opt_state["adamw"]
    for name in (
        "backbone.embeddings.tokens",
        "backbone.decoder.layers.ffn.up.kernel",
        "backbone.decoder.layers.attention.output.kernel",
    ):
        for tree in (state.params, moments.mu, moments.nu):
            assert {shard.data.size for shard in tree[name].addressable_shards} == {tree[name].size // 4}


def test_initial_values_follow_their_declarations_and_the_seed():
    steps = shared_rig("causal").steps
    params, other = steps.initialize(0).params, steps.initialize(1).params
    for name, declared in steps.abstract_model.param_specs.items():
        assert np.std(params[name]) == pytest.approx(declared.std, rel=0.1)
        assert np.mean(params[name]) == pytest.approx(declared.mean, abs=0.003)
    query, key = (f"backbone.decoder.layers.attention.{name}.kernel" for name in ("query", "key"))
    draws = np.stack([params[query][0], params[query][1], params[key][0], other[query][0]]).reshape(4, -1)
    assert np.abs(np.corrcoef(draws) - np.eye(4)).max() < 0.15


@pytest.mark.parametrize(
    "optimizer", ["adamw", *(pytest.param(name, marks=pytest.mark.wide) for name in ("adafactor", "muon"))]
)
def test_an_update_donates_the_state_and_gives_the_same_result_on_a_mesh(optimizer):
    def updated(rig):
        state = rig.steps.initialize(0)
        new, _ = rig.update(state, place_batch(rig.batch(uneven_rows(rig)), rig.steps.mesh), 1e-3, 1)
        assert all(leaf.is_deleted() for leaf in state.params.values())
        return new.params

    settings = ["model.preset=llama", "model.width=128", f"optimizer.name={optimizer}", "optimizer.epsilon=1e-4"]
    assert_trees_close(updated(Rig("causal", *settings, *SHARDED, devices=8)), updated(Rig("causal", *settings)), 1e-5)


def test_z_loss_is_added_in_training_and_left_out_of_validation():
    rig = Rig("causal", "train.z_loss=0.01")
    zeros, batch = jax.tree.map(np.zeros_like, random_params(rig.steps.abstract_model)), rig.batch(uneven_rows(rig))
    uniform, (_, training) = np.log(len(rig.tokenizer)), rig.gradient(zeros, batch)
    assert training["causal_z_loss"] == pytest.approx(0.01 * uniform**2, rel=1e-5)
    assert training["loss"] == pytest.approx(uniform + 0.01 * uniform**2, rel=1e-5)
    assert rig.evaluate(zeros, batch)["loss"] == pytest.approx(uniform, rel=1e-5)


def test_documents_that_are_not_isolated_train_as_one_text_and_validate_apart():
    joined = Rig("causal", "train.isolate_documents=false", attention=emulated("gpu", "cudnn"))
    apart = shared_rig("causal")
    params, batch = random_params(apart.steps.abstract_model), apart.batch(uneven_rows(apart))
    is_real = (batch["segments"] > 0).astype(np.int32)
    one_text = batch | {"segments": is_real, "positions": is_real * np.arange(32, dtype=np.int32)}
    for actual, expected in zip(joined.gradient(params, batch), apart.gradient(params, one_text), strict=True):
        assert_trees_close(actual, expected, 1e-5)
    assert [case.is_packed for case in joined.steps.attention.choices] == [False]
    assert_trees_close(joined.evaluate(params, batch), apart.evaluate(params, batch), 1e-5)


@pytest.mark.parametrize("objective", ["mlm", "span", "prefix decoder", "nplm"])
def test_only_a_causal_decoder_can_see_across_documents(objective):
    with pytest.raises(UserError, match=r"train\.isolate_documents"):
        tiny_config(objective, "train.isolate_documents=false")


def _meshes():
    yield "causal", (1, 2, 2), "tpu"
    for objective in ("causal", "mlm", "rtd", "span"):
        for shape in ((4, 1, 1), (1, 1, 4), (2, 2, 2)):
            yield pytest.param(objective, shape, "cpu", marks=pytest.mark.wide)
        for platform in ("tpu", "gpu"):
            yield pytest.param(objective, (2, 1, 2), platform, marks=pytest.mark.wide)


@pytest.mark.parametrize(("objective", "shape", "platform"), list(_meshes()), ids=str)
def test_any_mesh_and_kernel_give_the_gradient_of_one_device(objective, shape, platform):
    settings = ["model.kv_heads=2", "model.window=9", "model.remat=products", "train.microbatches=2"]
    mesh = [f"mesh.{axis}={size}" for axis, size in zip(("data", "fsdp", "tensor"), shape, strict=True)]
    alone = Rig(objective, *settings)
    sharded = Rig(objective, *settings, *mesh, devices=np.prod(shape), attention=emulated(platform))
    params, batch = random_params(alone.steps.abstract_model), alone.batch(uneven_rows(alone))
    for actual, expected in zip(sharded.gradient(params, batch), alone.gradient(params, batch), strict=True):
        assert_trees_close(actual, expected, 1e-5)


def test_the_open_axis_takes_the_devices_left_over():
    assert mesh_shape(build_mesh(tiny_config("causal", "mesh.tensor=2"))) == MeshShape(data=4, tensor=2)
    assert mesh_shape(build_mesh(tiny_config("causal", "mesh.data=2", "mesh.fsdp=-1"))) == MeshShape(data=2, fsdp=4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["mesh.data=2"], " 2 devices.* 8"),
        (["mesh.tensor=3"], " 6 devices.* 8"),
        (["train.batch_size=12"], "batch_size=12 .*mesh.fsdp=4 mesh.tensor=2 .* 16"),
        (["train.batch_size=7"], "batch_size=7 .*No mesh.* 8"),
        (["train.microbatches=2"], "train.microbatches=2.*train.microbatches=1.* 16"),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        build_mesh(tiny_config("causal", *overrides))
