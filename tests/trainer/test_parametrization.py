"""muP and CompleteP, against explicit multipliers in PyTorch, the papers' tables, and the coordinate check."""

import re
from dataclasses import astuple

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional

import blankverse
from blankverse import UserError
from blankverse.kernels.attention.masks import Mask
from blankverse.models.block import AttentionInputs
from blankverse.models.parameters import AbstractModel
from blankverse.objectives.device_half import tokens_of
from blankverse.objectives.registry import Objective, objectives
from blankverse.parallel.mesh import place_batch
from blankverse.trainer.parametrization import Parametrization
from tests.support import (
    SMALL_NETWORKS,
    Rig,
    assert_trees_close,
    random_documents,
    read_metrics,
    repeatable,
    rewind,
    shared_rig,
    tiny_config,
    uneven_rows,
)

WIDTH_RATIO, DEPTH_RATIO, HEAD_WIDTH = 4, 2, 8
COMPLETEP = ("mup.base_width=8", "mup.base_layers=1")
# An epsilon and a clipping norm near the gradient's size, so that a wrong factor on either shows.
SENSITIVE = (*COMPLETEP, "mup.attention_multiplier=3", "optimizer.epsilon=1e-3", "optimizer.clip_norm=0.1")
LAYERS = "backbone.decoder.layers"


def explicit_loss(weights, batch, vocab_size):
    """GPT-2 with tied embeddings, and CompleteP's multipliers in the forward pass."""
    inputs, targets, segments, positions = (
        torch.tensor(batch[name]).long() for name in ("inputs", "targets", "segments", "positions")
    )

    def norm(x, name, layer=...):
        return functional.layer_norm(x, x.shape[-1:], weights[f"{name}.scale"][layer], weights[f"{name}.bias"][layer])

    def linear(x, name, layer):
        return x @ weights[f"{LAYERS}.{name}.kernel"][layer] + weights[f"{LAYERS}.{name}.bias"][layer]

    allowed = (segments[:, None, :, None] == segments[:, None, None]).tril()
    x = weights["backbone.embeddings.tokens"][inputs] + weights["backbone.embeddings.positions"][positions]
    for layer in range(2):
        normed = norm(x, f"{LAYERS}.attention_norm", layer)
        parts = (linear(normed, f"attention.{name}", layer) for name in ("query", "key", "value"))
        heads = (part.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for part in parts)
        attended = functional.scaled_dot_product_attention(*heads, allowed, scale=3 / HEAD_WIDTH)
        x = x + linear(attended.transpose(1, 2).flatten(2), "attention.output", layer) / DEPTH_RATIO
        inner = functional.gelu(linear(norm(x, f"{LAYERS}.ffn_norm", layer), "ffn.up", layer), approximate="tanh")
        x = x + linear(inner, "ffn.down", layer) / DEPTH_RATIO
    logits = norm(x, "backbone.decoder.final_norm") @ weights["backbone.embeddings.tokens"].T / WIDTH_RATIO
    scored = (segments > 0) & (targets >= 0)
    return functional.cross_entropy(logits[scored][:, :vocab_size], targets[scored])


def explicit_optimizer(weights, rate):
    """Table 1 of Dey et al., 2025."""

    def group(name):
        ratio = WIDTH_RATIO if name.endswith("kernel") else 1
        decay = 0 if name.endswith(("scale", "bias")) else 0.1 * ratio
        epsilon = 1e-3 / WIDTH_RATIO / (DEPTH_RATIO if name.startswith(LAYERS) else 1)
        return {"params": [weights[name]], "lr": rate / ratio, "weight_decay": decay, "eps": epsilon}

    return torch.optim.AdamW(map(group, weights), betas=(0.9, 0.95))


def test_folded_multipliers_train_as_explicit_ones_do_in_pytorch():
    rig = shared_rig("causal", *SENSITIVE)
    model, state, weights = rig.steps.abstract_model, rig.initial_state(), {}
    for name, standard in jax.device_get(jax.jit(model.initialize)(model.keys(0))).items():
        gain = WIDTH_RATIO**-0.5 if name.endswith("kernel") else 1
        gain *= DEPTH_RATIO**0.5 if name.endswith(("output.kernel", "down.kernel")) else 1  # GPT-2's, at the base depth
        weights[name] = torch.tensor(gain * standard, requires_grad=True)
    optimizer = explicit_optimizer(weights, 0.05)

    for step in range(5):
        batch = rig.batch(uneven_rows(rig)[step:])
        state, output = rig.update(state, place_batch(batch, rig.steps.mesh), 0.05)
        optimizer.zero_grad()
        (loss := explicit_loss(weights, batch, len(rig.tokenizer))).backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), 0.1)
        optimizer.step()
        assert norm > 0.1
        ours = rig.metrics(output.sums)["loss"], float(output.grad_norm)
        assert ours == pytest.approx((loss.item(), norm.item()), rel=1e-4)

    multipliers = {"query.": 3 * HEAD_WIDTH**-0.5, "output.": 1 / DEPTH_RATIO, "down.": 1 / DEPTH_RATIO}
    multipliers["final_norm."] = 1 / WIDTH_RATIO
    folded = {
        name: value.detach().numpy() * next((factor for part, factor in multipliers.items() if part in name), 1)
        for name, value in weights.items()
    }
    assert_trees_close(state.params, folded, 2e-5)


def test_given_weights_are_not_rescaled():
    rig = shared_rig("causal", *SENSITIVE)
    assert_trees_close(rig.steps.initialize(0, rig.random_params()).params, rig.random_params(), 0)


@pytest.mark.slow
def test_a_run_resumes_exactly_and_exports_as_a_standard_model(job, tmp_path):
    settings = (*COMPLETEP, "optimizer.name=stable-adamw")
    run = blankverse.train(job(*settings)).run_dir
    rewind(run, tmp_path / "resumed", 4)
    with pytest.raises(UserError, match=r"mup\.base_width"):
        blankverse.train(job(*settings, "mup.base_width=16", name="resumed"))
    resumed = blankverse.train(job(*settings, name="resumed")).run_dir
    assert repeatable(read_metrics(resumed)) == repeatable(read_metrics(run))
    export = blankverse.export(run, tmp_path / "export", verify=True)
    assert export.architecture == "GPT2LMHeadModel" and export.logit_difference < 1e-5


def scales_of(objective, *overrides):
    return dict(Parametrization.from_config(tiny_config(objective, *COMPLETEP, *overrides)).scales)


ENCODER = "backbone.encoder.layers"
ALBERT = ("mlm", "model.preset=albert", "model.embedding_width=16")
LLAMA = ("causal", "model.preset=llama")


@pytest.mark.parametrize(
    ("settings", "name", "init", "multiplier", "rate", "epsilon"),
    [
        (LLAMA, "head.table", 1, 1 / 4, 1, 1 / 4),
        (LLAMA, "backbone.decoder.final_norm.scale", 1, 1, 1, 1 / 4),
        ((*LLAMA, "model.embedding_width=32"), "head.table", 1, 1 / 4, 1, 1 / 4),
        ((*LLAMA, "model.scale_output=true"), "head.table", 1, 1 / 2, 1, 1 / 4),
        ((*LLAMA, "mup.base_layers=null"), f"{LAYERS}.ffn.down.kernel", 1 / 2, 1, 1 / 4, 1 / 4),
        ((*LLAMA, "optimizer.name=muon"), f"{LAYERS}.ffn.up.kernel", 1 / 2, 1, 1 / 2, 1 / 8),
        (("causal", "model.preset=qwen3"), f"{LAYERS}.attention.query_norm.scale", 1, 8**-0.5, 1, 1 / 2),
        (("causal", "model.preset=qwen3"), f"{LAYERS}.attention.query.kernel", 1 / 2, 1, 1 / 4, 1 / 8),
        (("mlm",), "head.norm.bias", 1, 1 / 4, 1, 1 / 4),
        (("mlm",), "head.bias", 1, 1, 1, 1),
        (("mlm",), f"{ENCODER}.ffn_norm.scale", 1, 1, 1 / 2, 1 / 4),
        (
            ("mlm", "model.init=fan_in", "model.init_positions=sinusoidal"),
            "backbone.embeddings.positions",
            2,
            1,
            1,
            1 / 4,
        ),
        (ALBERT, "backbone.embeddings.tokens", 1, 1, 1, 1),
        (ALBERT, "backbone.encoder.projection.kernel", 1, 1, 1, 1 / 4),
        (ALBERT, f"{ENCODER}.ffn.down.kernel", 1 / 2, 1 / 2, 1 / 4, 1 / 4),
        (ALBERT, "head.dense.kernel", 1, 1 / 4, 1, 1 / 4),
        (ALBERT, "head.norm.scale", 1, 1, 1, 1),
        (("nsp",), "pair_head.output.kernel", 1, 1 / 4, 1, 1 / 4),
        (("rtd",), "generator.head.norm.scale", 1, 1 / 4, 1, 1 / 4),
        (("mtp",), "extra_heads.0.block.final_norm.scale", 1, 1 / 4, 1, 1 / 4),
        (("mtp",), "extra_heads.0.block.layers.ffn.down.kernel", 1 / 2, 1, 1 / 4, 1 / 4),
        (("span",), f"{LAYERS}.cross_attention.output.kernel", 1, 1 / 2, 1 / 4, 1 / 8),
        (("span",), f"{LAYERS}.cross_attention.query.kernel", 8**0.5, 1 / 8, 1 / 4, 1 / 8),
        (("span",), "backbone.decoder.final_norm.scale", 1, 1 / 2, 1, 1 / 4),
        (("span",), "backbone.encoder.final_norm.scale", 1, 1, 1, 1 / 4),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, tuple) else value if isinstance(value, str) else "",
)
def test_scales_by_hand(settings, name, init, multiplier, rate, epsilon):
    assert astuple(scales_of(*settings)[name]) == pytest.approx((init, multiplier, rate, epsilon))


@pytest.mark.parametrize("objective", [name for name in objectives() if name not in SMALL_NETWORKS])
@pytest.mark.parametrize("init", ["normal", "fan_in"])
def test_every_objective_starts_from_the_base_models_sizes(objective, init):
    """The oracle is the standard model, built at the base width and depth."""
    settings = (f"model.init={init}", "model.tied_head=false", "model.scale_attention=true", "model.width=64")
    base, scaled = (
        AbstractModel(Objective.of(tiny_config(objective, *settings, *size)).device_half(100)).trainable
        for size in (("model.width=16", "model.layers=1"), ())
    )
    for name, scale in scales_of(objective, *settings, "mup.base_width=16").items():
        if not name.startswith("boundary.dense"):  # Its inputs have a fixed part, so its size is only near the base's.
            is_hidden = scaled[name].role == "matrix" and np.all(np.less(base[name].shape, scaled[name].shape)[-2:])
            assert scale.init * scaled[name].std == pytest.approx(base[name].std / (2 if is_hidden else 1)), name


@pytest.mark.wide
@pytest.mark.parametrize(
    "settings", [LLAMA, ("causal", "model.preset=qwen3"), ("span",), ("nsp", "model.preset=xlnet")], ids=" ".join
)
def test_the_folded_multiplier_scales_every_term_of_the_attention_scores(settings):
    scaled = Rig(*settings, "model.tied_head=false", "model.scale_attention=true")
    unscaled = (*settings, "model.tied_head=false", "model.scale_attention=false")
    folded = Rig(*unscaled, "mup.base_width=32", f"mup.attention_multiplier={HEAD_WIDTH**0.5}")
    scales = dict(folded.steps.config.optimizer.parametrization.scales)
    params, batch = scaled.random_params(), scaled.loader(random_documents([40] * 20)).batch(1).arrays
    stored = {name: scales[name].multiplier * value for name, value in params.items()}
    loss = scaled.evaluate(params, batch)["loss"]
    assert folded.evaluate(stored, batch)["loss"] == pytest.approx(loss, abs=1e-5)
    assert folded.evaluate(params, batch)["loss"] != pytest.approx(loss, abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        (("causal", "optimizer.name=adafactor"), "optimizer.name"),
        (("causal", "optimizer.name=lamb"), "optimizer.name"),
        (("elmo",), "model.stack"),
        (("plm",), "model.tied_head"),
        (("causal", "model.norm_position=post"), "model.tied_head"),
        (("nsp", "model.preset=eurobert", "model.tied_head=true"), "model.tied_head"),
        (("mtp", "objective.heads=sequential"), "model.tied_head"),
    ],
)
def test_what_cannot_be_scaled_is_refused(settings, key):
    with pytest.raises(UserError, match=rf"mup\.base_width.*{key}"):
        scales_of(*settings)


def test_a_baseline_refuses_it():
    with pytest.raises(UserError, match=r"mup\.base_width .*no effect"):
        blankverse.load_config("ngram-tiny", ["mup.base_width=8"])


def activations(model, batch, context):
    """The residual stream in the middle and at the end of each stack, and the logits."""
    backbone, found, cross = model.backbone, {}, None
    names = [name for name in ("encoder", "decoder") if hasattr(backbone, name)]
    inputs = [tokens_of(batch, prefix) for prefix in ("", "decoder_")[: len(names)]]
    for name, tokens in zip(names, inputs, strict=True):
        stack = getattr(backbone, name)
        x = stack.project(backbone.embeddings(tokens, context))
        for part, layers in {"middle": slice(stack.depth // 2), "end": slice(stack.depth // 2, None)}.items():
            x = found[f"{name} {part}"] = stack.run(x, tokens, context, layers, cross)
        cross = AttentionInputs(Mask("full", inputs[-1].segments, tokens.segments), memory=stack.finalize(x, context))
    return found | {"logits": model.logits(*inputs, context=context)}


def coordinates(*settings):
    """The RMS of each activation after three steps, and of its change in them. Also the change in the loss."""
    rig = Rig(*settings, "data.seq_len=16", "model.init_std=0.1", "mup.attention_multiplier=4")
    batch = place_batch(rig.loader(random_documents([200] * 4)).batch(1).arrays, rig.steps.mesh)
    state, forward, losses = rig.initial_state(), rig.steps.compile_forward(activations), []
    before = jax.device_get(forward(state.variables, batch))
    for _ in range(3):
        state, output = rig.update(state, batch, 2e-4)
        losses.append(rig.metrics(output.sums)["loss"])
    after = jax.device_get(forward(state.variables, batch))
    changes = {f"change in {name}": after[name] - before[name] for name in after}
    changes["change in loss"] = losses[-1] - losses[0]
    return {name: float(np.sqrt(np.mean(np.square(values)))) for name, values in (after | changes).items()}


def growth(settings, small, large):
    before, after = coordinates(*settings, *small), coordinates(*settings, *large)
    return {name: after[name] / before[name] for name in before}


def outside(growths, low, high, pattern=""):
    return {name: factor for name, factor in growths.items() if re.search(pattern, name) and not low < factor < high}


def cases(mark, *settings):
    return [pytest.param(one, marks=mark, id=" ".join(one)) for one in settings]


FAMILIES = cases(pytest.mark.slow, ("causal",), ("mlm",), ("span",)) + cases(
    pytest.mark.wide,
    ("causal", "model.preset=qwen3"),
    ("mlm", "model.preset=modernbert"),
    ("span", "model.preset=t5-1.1"),
    ("rtd",),
    (*LLAMA, "optimizer.name=muon"),
)
# Over an eightfold growth, what is still random in the logits, or in the sum of the branches, shrinks by up to √8.
RANDOM_PART = 0.9 / 8**0.5


@pytest.mark.parametrize("settings", FAMILIES)
def test_coordinates_keep_their_size_across_widths_only_under_mup(settings):
    sizes = ("model.width=64", "model.heads=4"), ("model.width=512", "model.heads=32")
    mup = growth((*settings, "mup.base_width=64"), *sizes)
    assert outside(mup, 0.8, 1.5, "middle|end|loss") == {}
    assert outside(mup, RANDOM_PART, 1.5, "logits") == {}
    assert outside(growth(settings, *sizes), 2, np.inf, "change") == {}


@pytest.mark.parametrize("settings", FAMILIES + cases(pytest.mark.wide, ALBERT))
def test_coordinates_keep_their_size_across_depths_only_under_completep(settings):
    settings, sizes = (*settings, "mup.base_width=32"), (("model.layers=4",), ("model.layers=32",))
    completep = growth((*settings, "mup.base_layers=4"), *sizes)
    assert outside(completep, RANDOM_PART, 1.25, "middle|end") == {}
    assert outside(completep, 0.8, 2, "logits|loss") == {}
    assert outside(growth(settings, *sizes), 2, np.inf, "change.*(middle|end)") == {}
