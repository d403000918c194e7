import re

import jax
import numpy as np
import optax
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blankverse.configs.schema import Config, OptimizerConfig
from blankverse.models.parameters import ParamSpec
from blankverse.trainer.muon import orthogonalize
from blankverse.trainer.optimizers import OptimizerSpec, build_optimizer
from blankverse.trainer.schedule import LearningRateSchedule, describe_extension
from tests.support import make_mesh

DECLARED = {
    "kernel": ParamSpec((2, 130, 140), (None, None, None), "matrix", stacked=True),
    "scale": ParamSpec((2, 140), (None, None), "norm", stacked=True),
    "table": ParamSpec((256, 128), (None, None), "embedding"),
}


def draw(seed):
    """Layers of very different sizes, so that treating a stack as one tensor shows."""
    rng = np.random.default_rng(seed)
    return {
        name: (rng.normal(size=one.shape).T * rng.uniform(0.01, 3, one.shape[0])).T.astype(np.float32)
        for name, one in DECLARED.items()
    }


def optimize(config, steps=4):
    optimizer, params = build_optimizer(OptimizerSpec.from_config(config), DECLARED), draw(0)
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for step in range(1, steps + 1):
        direction, state = update(draw(step), state, params)
        params = {name: params[name] - config.learning_rate * direction[name] for name in params}
    return params


def test_adamw_with_clipping_matches_pytorch():
    config = OptimizerConfig(learning_rate=0.1, beta1=0.8, beta2=0.9, epsilon=1e-3, weight_decay=0.2, clip_norm=2)
    tensors = {name: torch.tensor(value, requires_grad=True) for name, value in draw(0).items()}
    groups = [{"params": [value], "weight_decay": 0.2 * (name != "scale")} for name, value in tensors.items()]
    oracle = torch.optim.AdamW(groups, lr=0.1, betas=(0.8, 0.9), eps=1e-3)
    for step in range(1, 5):
        for name, gradient in draw(step).items():
            tensors[name].grad = torch.tensor(gradient)
        torch.nn.utils.clip_grad_norm_(tensors.values(), 2)
        oracle.step()
    for name, value in optimize(config).items():
        np.testing.assert_allclose(value, tensors[name].detach(), atol=1e-5)


def test_stable_adamw_lowers_the_rate_of_each_layer_whose_gradient_spikes():
    settings = {"learning_rate": 0.1, "beta1": 0.8, "beta2": 0.99, "epsilon": 0.05, "weight_decay": 0.2}
    actual, sizes = optimize(OptimizerConfig(name="stable-adamw", clip_norm=None, **settings)), []
    for name, layer in [("kernel", 0), ("kernel", 1), ("scale", 0), ("scale", 1), ("table", ...)]:
        value, first, second = draw(0)[name][layer].astype(np.float64), 0, 0
        for step in range(1, 5):  # Algorithm 2 of Wortsman et al., 2023, which corrects the bias through the betas.
            gradient = draw(step)[name][layer]
            beta1, beta2 = (beta * (1 - beta ** (step - 1)) / (1 - beta**step) for beta in (0.8, 0.99))
            first, second = beta1 * first + (1 - beta1) * gradient, beta2 * second + (1 - beta2) * gradient**2
            sizes.append(np.sqrt(np.mean(gradient**2 / np.maximum(second, 0.05**2))))
            value -= 0.1 / max(1, sizes[-1]) * (first / (np.sqrt(second) + 0.05) + 0.2 * (name != "scale") * value)
        np.testing.assert_allclose(actual[name][layer], value, atol=1e-5, err_msg=name)
    assert min(sizes) < 0.8 and max(sizes) > 1.2


def test_lamb_matches_optaxs_on_each_layer_and_leaves_norms_to_adam():
    config = OptimizerConfig(name="lamb", learning_rate=0.1, beta2=0.999, epsilon=1e-6, clip_norm=None)
    actual = optimize(config)
    for name, layer in [("kernel", 0), ("kernel", 1), ("table", ...), ("scale", ...)]:
        oracle = optax.adam(0.1, eps=1e-6) if name == "scale" else optax.lamb(0.1, weight_decay=0.1)
        state = oracle.init(value := draw(0)[name][layer])
        for step in range(1, 5):
            update, state = oracle.update(draw(step)[name][layer], state, value)
            value = value + update
        np.testing.assert_allclose(actual[name][layer], value, atol=1e-4, err_msg=name)


def test_adafactor_treats_each_layer_of_a_stack_as_its_own_tensor():
    def unstacked(tree):
        return {name: list(value) if DECLARED[name].stacked else value for name, value in tree.items()}

    oracle, params = optax.adafactor(0.1), unstacked(draw(0))
    state, update = oracle.init(params), jax.jit(oracle.update)
    for step in range(1, 5):
        updates, state = update(unstacked(draw(step)), state, params)
        params = optax.apply_updates(params, updates)
    config = OptimizerConfig(name="adafactor", learning_rate=0.1, weight_decay=0, clip_norm=None)
    for name, value in optimize(config).items():
        np.testing.assert_allclose(value, np.array(params[name]), atol=1e-5)


def test_muon_matches_pytorchs_on_each_layer_and_leaves_the_other_roles_to_adamw():
    settings = {"learning_rate": 0.01, "weight_decay": 0.2, "clip_norm": None}
    actual, adamw = (optimize(OptimizerConfig(name=name, **settings)) for name in ("muon", "adamw"))
    for name in ("scale", "table"):
        np.testing.assert_array_equal(actual[name], adamw[name])
    layers = [torch.tensor(layer, requires_grad=True) for layer in draw(0)["kernel"]]
    oracle = torch.optim.Muon(layers, lr=0.01, weight_decay=0.2, adjust_lr_fn="match_rms_adamw")
    for step in range(1, 5):
        for layer, gradient in zip(layers, draw(step)["kernel"], strict=True):
            layer.grad = torch.tensor(gradient)
        oracle.step()
    for ours, theirs, start in zip(actual["kernel"], layers, draw(0)["kernel"] * (1 - 0.01 * 0.2) ** 4, strict=True):
        # PyTorch iterates in bfloat16.
        assert np.linalg.norm(ours - theirs.detach().numpy()) < 0.03 * np.linalg.norm(ours - start)


@pytest.mark.parametrize(
    "sizes", [{}, {"fsdp": 4}, {"data": 2, "context": 2, "tensor": 2}, {"data": 2, "fsdp": 2, "expert": 2}]
)
def test_muons_step_is_its_polynomial_of_the_singular_values_on_any_mesh(sizes):
    declared = {
        "wide": ParamSpec((3, 8, 12), (None, "embed", "ffn"), "matrix", stacked=True),
        "twin": ParamSpec((8, 12), ("embed", "ffn"), "matrix"),
        "tall": ParamSpec((9, 12, 8), (None, "ffn", "embed"), "matrix", stacked=True),
        "experts": ParamSpec((3, 4, 8, 12), (None, "expert", "expert_embed", "ffn"), "matrix", stacked=True),
        "odd": ParamSpec((5, 7), ("embed", "heads"), "matrix"),
    }
    rng = np.random.default_rng(0)
    momenta = {name: rng.normal(size=one.shape).astype(np.float32) * 1e-9 for name, one in declared.items()}
    momenta["wide"][1] = 0
    with jax.set_mesh(make_mesh(**sizes)):
        steps, _ = jax.jit(orthogonalize(declared, 0.5, "float32").update)(momenta, ())
    for name, momentum in momenta.items():
        left, values, right = np.linalg.svd(momentum.astype(np.float64), full_matrices=False)
        values /= np.linalg.norm(values, axis=-1, keepdims=True) + 1e-300
        for _ in range(5):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        expected = 0.5 * max(momentum.shape[-2:]) ** 0.5 * (left * values[..., None, :]) @ right
        np.testing.assert_allclose(steps[name], expected, atol=1e-4, err_msg=name)


def test_a_momentum_that_dies_away_never_gives_muon_a_large_step():
    momenta = np.logspace(-30, 0, 61, dtype=np.float32)[:, None, None] * np.ones((16, 16), np.float32)
    declared = {"kernel": ParamSpec(momenta.shape, (None,) * 3, "matrix", stacked=True)}
    steps, _ = orthogonalize(declared, 1, "float32").update({"kernel": momenta}, ())
    assert np.abs(steps["kernel"]).max() < 1.3 * 16**0.5 / 16


def schedule(name, steps=110, **settings):
    optimizer = OptimizerConfig(schedule=name, learning_rate=2, **({"warmup": 10} | settings))
    return LearningRateSchedule(Config(optimizer=optimizer, train={"steps": steps}))


@pytest.mark.parametrize(
    ("name", "rates"),
    [
        ("cosine", {35: 0.2 + 1.8 * (2 + 2**0.5) / 4, 60: 1.1, 110: 0.2}),
        ("linear", {35: 1.55, 60: 1.1, 110: 0.2}),
        ("constant", {11: 2, 110: 2}),
        ("one_minus_sqrt", {35: 1.1, 74: 0.56, 110: 0.2}),
        ("inverse_sqrt", {40: 1, 90: 2 / 3}),
        ("wsd", {60: 2, 99: 2, 100: 2 - 1.8 / 11, 110: 0.2}),
    ],
)
def test_schedules_by_hand(name, rates):
    rates = {1: 0.2, 5: 1, 10: 2} | rates
    assert {step: schedule(name)(step) for step in rates} == pytest.approx(rates)


@given(
    st.sampled_from(["cosine", "linear", "inverse_sqrt", "wsd"]),
    st.integers(1, 60),
    st.sampled_from([0, 0.1, 0.99, 1, 1000]),
    st.sampled_from([0, 0.5, 1000]),
)
def test_a_schedule_works_with_any_number_of_steps(name, steps, warmup, cooldown):
    rates = [schedule(name, steps, warmup=warmup, cooldown=cooldown)(step) for step in range(1, steps + 1)]
    peak = int(np.argmax(rates))
    assert 0 < min(rates) <= max(rates) <= 2
    assert rates[: peak + 1] == sorted(rates[: peak + 1])
    assert rates[peak:] == sorted(rates[peak:], reverse=True)


def test_a_longer_run_is_told_what_happens_to_its_schedule():
    told = describe_extension(schedule("linear"), schedule("linear", 210), 109)
    assert "110 to 210" in told
    assert re.search(r"step 110 .* 1\.1 .* 0\.2", told)
    assert "unchanged" in describe_extension(schedule("inverse_sqrt"), schedule("inverse_sqrt", 210), 110)
    told = describe_extension(schedule("wsd", warmup=0.1), schedule("wsd", 210, warmup=0.1), 50)
    assert re.search("warm.*step 21 .* 11", told)


def test_layer_decay_slows_each_block_by_its_distance_from_the_head():
    levels = {
        "task_head.output.kernel": 0,
        "backbone.decoder.final_norm.scale": 0,
        "backbone.decoder.layers.ffn.up.kernel": [2, 1],
        "backbone.encoder.final_norm.scale": 2,
        "backbone.encoder.layers.ffn.up.kernel": [5, 4, 3],
        "backbone.encoder.relative_bias.table": 6,
        "backbone.embeddings.tokens": 6,
    }
    declared = {
        name: ParamSpec((np.size(own), 3), (None, None), "matrix", stacked="layers" in name)
        for name, own in levels.items()
    }
    ones = {name: np.ones(one.shape, np.float32) for name, one in declared.items()}
    optimizers = (
        build_optimizer(OptimizerSpec.from_config(OptimizerConfig(layer_decay=decay)), declared) for decay in (1, 0.5)
    )
    plain, decayed = (optimizer.update(ones, optimizer.init(ones), ones)[0] for optimizer in optimizers)
    for name, own in levels.items():
        np.testing.assert_allclose(decayed[name], plain[name] * 0.5 ** np.reshape(own, (-1, 1)), err_msg=name)
