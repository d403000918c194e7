"""The places where a new kind of block plugs in: auxiliary losses, layer groups, model state and the cached step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from blankverse.data_pipeline.batches import batch_fields
from blankverse.inference.kv_cache import empty_cache, run_cached
from blankverse.models import stack
from blankverse.models.auxiliary import Auxiliary, Ratio
from blankverse.models.block import Block
from blankverse.models.context import Context
from blankverse.models.layer_plan import LayerGroup
from blankverse.objectives.device_half import tokens_of
from blankverse.trainer.compiled_steps import get_steps
from tests.support import Rig, uneven_rows

SCALE = "backbone.decoder.layers.ffn_norm.scale"


class PenalizedBlock(Block):
    """Adds, for each real token, half the squared norm of one parameter."""

    def __call__(self, x, inputs, cross, layer, context):
        x, _ = super().__call__(x, inputs, cross, layer, context)
        tokens = jnp.count_nonzero(inputs.mask.query_segments)
        penalty = tokens * jnp.square(self.ffn_norm.scale[...]).sum() / 2
        return x, Auxiliary({"penalty": penalty}, {"number": Ratio(tokens * layer, tokens)})


@pytest.mark.parametrize(
    "settings",
    [
        ["model.scan=false"],
        ["model.remat=full", "train.microbatches=2"],
        ["model.window=4", "model.global_every=2"],
    ],
    ids=["unrolled", "scanned with remat and accumulation", "a cycle and a remainder"],
)
def test_a_blocks_auxiliary_loss_reaches_the_gradient_and_the_log(settings, monkeypatch):
    monkeypatch.setattr(stack.Stack, "block_class", PenalizedBlock)
    rig = Rig("causal", "model.layers=3", *settings)
    params, batch = rig.random_params(), rig.batch(uneven_rows(rig))
    # With the objective's weight at 0, the gradient is the penalty's alone.
    with jax.set_mesh(rig.steps.mesh):
        gradient, sums = jax.jit(rig.steps.gradient)(*rig.place(params, batch), {"causal": 0.0})
    metrics = rig.metrics(sums)

    np.testing.assert_allclose(gradient[SCALE], params[SCALE], rtol=1e-5)
    assert metrics["penalty_loss"] == pytest.approx(np.square(params[SCALE]).sum() / 2, rel=1e-5)
    assert metrics["loss"] == pytest.approx(metrics["causal_loss"] + metrics["penalty_loss"])
    assert [metrics[f"number/{layer}"] for layer in range(3)] == [0, 1, 2]


def test_layer_groups_compute_what_one_group_does_in_training_and_with_the_kv_cache(monkeypatch):
    settings = ["model.layers=3", "model.window=4", "model.global_every=2"]
    whole = Rig("causal", *settings)
    params, tokens = whole.random_params(), tokens_of(whole.batch([[np.arange(5, 25)]]))

    def hidden(model, params):
        return model.bind(params).backbone(tokens, Context())

    expected = jax.jit(hidden, static_argnums=0)(whole.steps.abstract_model, params)

    monkeypatch.setattr(
        stack, "layer_groups", lambda config, _: (LayerGroup("first", 1, config), LayerGroup("layers", 2, config))
    )
    split = Rig("causal", *settings).steps.abstract_model
    stacked = [name for name in params if ".layers." in name]
    params |= {name.replace(".layers.", ".first."): params[name][:1] for name in stacked}
    params |= {name: params[name][1:] for name in stacked}
    assert split.param_specs[SCALE].first_layer == 1
    np.testing.assert_allclose(jax.jit(hidden, static_argnums=0)(split, params), expected, atol=1e-5)

    @jax.jit
    def cached(params):
        unstacked = {name: tuple(x) if split.param_specs[name].stacked else x for name, x in params.items()}
        backbone, context = split.bind(unstacked).backbone, Context()
        cache = empty_cache(backbone.decoder, *tokens.ids.shape, context)
        positions = jnp.where(tokens.segments > 0, tokens.positions, -1)
        return run_cached(backbone.decoder, backbone.embeddings(tokens, context), positions, cache, context).output

    np.testing.assert_allclose(cached(params)[0, :20], expected[0, :20], atol=1e-4)


def test_model_state_is_saved_with_the_parameters_and_has_no_optimizer_state():
    state = Rig("elmo").steps.abstract_state
    (name,) = state.model_state
    trees = state.to_trees()
    assert name in trees["params"] and name not in state.params
    assert not [key for key in trees["optimizer"] if name in key]
    assert state.with_trees(trees) == state


@pytest.mark.usefixtures("own_steps")
@pytest.mark.parametrize(
    ("override", "is_shared"),
    [
        *((one, True) for one in ("train.steps=7", "optimizer.learning_rate=1", "optimizer.warmup=3", "run.seed=5")),
        *((one, False) for one in ("train.z_loss=0.1", "optimizer.beta2=0.5", "model.dropout=0.3", "data.seq_len=24")),
    ],
)
def test_steps_are_shared_exactly_when_they_trace_the_same_settings(override, is_shared):
    def steps(*overrides):
        rig = Rig("causal", "model.init_positions=sinusoidal", *overrides)
        return get_steps(rig.config, rig.steps.model, batch_fields(rig.host), rig.steps.mesh)

    assert (steps() is steps(override)) == is_shared
