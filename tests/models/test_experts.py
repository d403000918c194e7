"""The router and the layer of experts, against a loop over the tokens and against transformers' balance loss."""

import jax
import numpy as np
import pytest
import scipy.special
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from blankverse.configs.model import ModelConfig
from blankverse.models.context import Context
from blankverse.models.experts import MixtureOfExperts
from blankverse.models.parameters import AbstractModel
from tests.support import Rig, random_params, uneven_rows

X = np.random.default_rng(1).normal(size=(3, 10, 12)).astype(np.float32)
IS_REAL = np.arange(10) < np.array([10, 4, 0])[:, None]


def build(layers=1, **settings):
    model = AbstractModel(
        MixtureOfExperts(ModelConfig(width=12, heads=2, ffn_width=7, experts=5, **settings), 1.0, layers)
    )
    return jax.jit(lambda params, x=X: model.bind(params)(x, IS_REAL, Context())), random_params(model)


@pytest.mark.parametrize(
    "settings",
    [
        {"router_normalize": False, "experts_per_token": 3},
        {"router": "sigmoid", "router_scale": 2.5, "shared_experts": 2, "bias": True},
    ],
    ids=["softmax", "DeepSeek-V3"],
)
def test_each_token_gets_the_weighted_sum_of_its_experts(settings):
    run, p = build(**settings)
    is_sigmoid = settings.get("router") == "sigmoid"

    def feed_forward(x, module, index=()):
        def linear(x, name):
            return x @ p[f"{module}.{name}.kernel"][index] + (p[f"{module}.{name}.bias"][index] if is_sigmoid else 0)

        return linear(linear(x, "gate") * scipy.special.expit(linear(x, "gate")) * linear(x, "up"), "down")

    expected, load = np.zeros_like(X), np.zeros(5)
    for at in np.ndindex(X.shape[:2]):
        scores = (scipy.special.expit if is_sigmoid else scipy.special.softmax)(X[at] @ p["router.kernel"])
        chosen = np.argsort(scores + p.get("router.selection_bias", 0))[-settings.get("experts_per_token", 2) :]
        weights = 2.5 * scores / scores[chosen].sum() if is_sigmoid else scores
        expected[at] = sum(weights[one] * feed_forward(X[at], "experts", one) for one in chosen)
        expected[at] += feed_forward(X[at], "shared") if is_sigmoid else 0
        load[chosen] += IS_REAL[at]

    y, auxiliary = run(p)
    np.testing.assert_allclose(y, expected, atol=1e-5)
    np.testing.assert_array_equal(auxiliary.expert_load, load)


def test_the_losses_are_transformers_for_each_row_and_leave_out_padding():
    run, params = build(layers=4, balance_loss=0.5, router_z_loss=0.25)
    rows = [torch.tensor(x[real] @ params["router.kernel"]) for x, real in zip(X, IS_REAL, strict=True) if real.any()]
    expected = {
        "router_balance": 0.5 * sum(len(row) * load_balancing_loss_func((row,), 5, 2).item() for row in rows) / 4,
        "router_z": 0.25 * torch.cat(rows).logsumexp(-1).square().sum().item() / 4,
    }
    for x in (X, np.where(IS_REAL[..., None], X, 7)):
        assert jax.device_get(run(params, x)[1].losses) == pytest.approx(expected, rel=1e-5)


def test_a_router_that_chooses_one_expert_still_learns_from_the_output():
    run, params = build(experts_per_token=1)
    assert np.abs(jax.grad(lambda params: run(params)[0].sum())(params)["router.kernel"]).min() > 1e-4


@pytest.mark.parametrize("settings", [["train.microbatches=4"], ["model.shared_layers=true"]], ids=" ".join)
def test_the_selection_bias_moves_once_a_step_by_the_whole_batchs_load_and_has_no_optimizer(settings):
    rig = Rig("causal", "model.experts=4", "model.router=sigmoid", "model.router_bias_rate=0.25", *settings)
    batch = rig.batch(uneven_rows(rig))
    state, output = rig.update(rig.initial_state(), rig.place(rig.random_params(), batch)[1], 0.1)
    loads = np.stack([output.sums.expert_loads[layer] for layer in "01"])
    assert (loads.sum(1) == 2 * np.count_nonzero(batch["segments"])).all()

    loads = loads.sum(0, keepdims=True) if rig.config.model.shared_layers else loads
    ((name, bias),) = state.model_state.items()
    np.testing.assert_array_equal(bias, 0.25 * np.sign(loads.mean(1, keepdims=True) - loads))
    assert not [key for key in state.to_trees()["optimizer"] if name in key]


def test_flops_and_active_parameters_are_those_of_the_dense_twin_and_the_router():
    shape = ["model.preset=llama", "model.layers=3", "model.ffn_width=48"]
    sparse = ["model.experts=8", "model.expert_width=16", "model.shared_experts=1", "model.dense_layers=1"]
    dense, moe = Rig("causal", *shape), Rig("causal", *shape, *sparse)
    routers = 2 * 32 * 8
    assert moe.steps.abstract_model.active_size == dense.steps.abstract_model.size + routers
    assert moe.steps.abstract_model.size == dense.steps.abstract_model.size + routers + 2 * 6 * 3 * 32 * 16
    assert moe.steps.model.flops(moe.host.fields) == dense.steps.model.flops(dense.host.fields) + 2 * 32 * routers
