"""Resolving `auto`: attention kernels, remat, scan and the loss's chunks."""

import json
import logging
import math
import re

import jax
import numpy as np
import pytest

import blankverse
from blankverse.baselines.settings import is_baseline
from blankverse.configs.loader import list_recipes
from blankverse.data_pipeline.batches import batch_fields
from blankverse.errors import UserError
from blankverse.kernels.attention import autotune
from blankverse.kernels.attention.dispatch import Backends
from blankverse.objectives.registry import Objective
from blankverse.parallel.axes import MeshShape
from blankverse.trainer import attention_tuning, tuning
from blankverse.trainer.layouts import candidate_layouts, choose_layout
from blankverse.trainer.memory import CompiledMemory, MemoryEstimator
from tests.support import Rig, read_metrics, repeatable, rewind, uneven_rows, word_tokenizer

ONE_DEVICE = MeshShape()


def settings(platform, recipe, *overrides):
    config = blankverse.load_config(recipe, overrides)
    return [layout[-3:] for layout in candidate_layouts(config, ONE_DEVICE, platform, config.data.vocab_size)]


def test_the_layouts_go_from_the_fastest_to_the_smallest():
    unrolled = [(remat, False, 4096) for remat in ("none", "products", "attention", "full")]
    assert settings("gpu", "llama3-8b") == [*unrolled, ("full", True, 1024)]
    assert settings("gpu", "llama3-70b")[0] == ("none", True, 4096)
    assert settings("tpu", "bert-base") == [(remat, True, 1024) for remat, *_ in unrolled]
    assert settings("cpu", "gpt-tiny")[:2] == [("none", False, 1024), ("products", True, 1024)]


def test_a_value_that_the_user_gives_is_kept():
    given = ["model.remat=attention", "model.scan=true", "model.loss_chunk=100"]
    assert settings("gpu", "bert-base", *given) == [("attention", True, 100)]
    assert {scan for _, scan, _ in settings("tpu", "bert-base", "model.scan=false")} == {False}
    assert settings("cpu", "gpt-tiny", "model.remat=full") == [("full", True, 1024)]


def test_only_layouts_that_may_fit_are_compiled():
    rig, compiled = Rig("causal", "data.seq_len=256", "model.layers=12"), []
    estimator = MemoryEstimator(rig.objective, batch_fields(rig.host), 93, Backends("auto", "tpu"))
    layouts = candidate_layouts(rig.config, ONE_DEVICE, "tpu", 93)
    limit = estimator.argument_bytes(layouts[2]) + estimator.temp_bytes(layouts[2])
    assert choose_layout(layouts, limit, lambda layout: compiled.append(layout.remat) or 0, estimator) == layouts[2]
    assert compiled == ["attention"]


@pytest.mark.parametrize(("sizes", "chosen"), [((200, 94, 50), 1), ((99, 97, 120), 1), ((math.inf,) * 3, 2)])
def test_the_first_layout_with_headroom_is_chosen_or_else_the_smallest(sizes, chosen):
    assert choose_layout([0, 1, 2], 100, sizes.__getitem__, None) == chosen


def record_of(run):
    return json.loads((run / "run.json").read_text())


def test_a_run_takes_the_first_layout_that_fits_and_keeps_it_when_it_resumes(job, monkeypatch, tmp_path):
    sizes = {"none": 100, "products": 96, "attention": 50, "full": 10}
    monkeypatch.setattr(tuning, "memory_limit", lambda _: 100)
    monkeypatch.setattr(
        tuning,
        "compile_step",
        lambda steps: CompiledMemory(False, 0, 0, sizes[steps.model.backbone.decoder.config.remat]),
    )
    run = blankverse.train(job("model.scan=auto", "train.steps=4", "data.holdout=0")).run_dir
    assert (record_of(run)["config"]["model"]["remat"], record_of(run)["tuning"][0]["remat"]) == ("auto", "attention")

    sizes["none"] = 1
    blankverse.train(job("model.scan=auto", "train.steps=5", "data.holdout=0"))
    assert record_of(run)["tuning"][0]["remat"] == "attention"
    blankverse.train(job("train.steps=6", "data.holdout=0", "model.remat=none"))
    assert record_of(run)["tuning"][0]["remat"] == "none"


def test_a_step_that_cannot_fit_an_accelerator_is_refused_with_what_to_change(monkeypatch):
    rig = Rig("causal")
    monkeypatch.setattr(tuning, "memory_limit", lambda _: 2**30)
    monkeypatch.setattr(tuning, "compile_step", lambda _: CompiledMemory(False, 0, 0, 3 * 2**30))
    gpu, layouts = type("Gpu", (), {"platform": "gpu"}), candidate_layouts(rig.config, ONE_DEVICE, "gpu", 93)
    with pytest.raises(UserError, match=r"model.remat=full.*3.0 GiB.*1.0 GiB.*train.microbatches, mesh.fsdp"):
        tuning._fastest_that_fits(layouts, lambda _: None, lambda: None, gpu, tuning.Hosts())


def test_the_masks_that_are_timed_are_those_of_the_batch():
    rig = Rig("span")
    batch = rig.batch(uneven_rows(rig))
    masks = attention_tuning._compute_masks(rig.steps, batch, training=True)
    inputs, targets = batch["segments"], batch["decoder_segments"]
    for mask, expected in zip(masks.values(), [(inputs, inputs), (targets, targets), (targets, inputs)], strict=True):
        np.testing.assert_array_equal(mask.query_segments, expected[0])
        np.testing.assert_array_equal(mask.key_segments, expected[1])


def test_masks_made_inside_a_loop_are_replaced_by_synthetic_ones(monkeypatch):
    rig = Rig("causal")
    trace = rig.steps.trace_losses
    monkeypatch.setattr(
        rig.steps, "trace_losses", lambda rows, *a, **k: jax.checkpoint(lambda rows: trace(rows, *a, **k))(rows)
    )
    (mask,) = attention_tuning._compute_masks(rig.steps, rig.batch([]), training=True).values()
    assert mask.key_segments.shape == (8, 32) and mask.key_segments.max() == 3


@pytest.mark.usefixtures("own_steps")
def test_the_measured_kernel_is_cached_recorded_and_kept_on_resume(job, monkeypatch, caplog, tmp_path):
    seconds, timed = {"cudnn": 2.0, "cudnn-packed": 1.0}, []
    monkeypatch.setattr(Backends, "for_device", lambda *_: Backends("auto", "gpu", interpret=True))
    monkeypatch.setattr("blankverse.kernels.triton_call.is_interpreted", lambda: False)
    monkeypatch.setattr(autotune, "time_kernel", lambda one, *_: timed.append(one.label) or seconds[one.label])
    monkeypatch.setattr(autotune.Reference, "check", lambda *_: 0.0)

    def train(name, steps, cache):
        caplog.clear()
        with caplog.at_level(logging.INFO, "blankverse"):
            own = [f"train.steps={steps}", f"run.cache_dir={tmp_path / cache}", "data.holdout=0", "model.layers=1"]
            run = blankverse.train(job(*own, "model.remat=none", "model.loss_chunk=1024", name=name)).run_dir
        assert list(record_of(run)["tuning"][0]["attention"].values()) == ["cudnn-packed"]
        return caplog.text

    log = train("first", 1, "cache")
    assert re.search(r"cudnn-packed,.*fastest.*cudnn 2e\+03 ms", log) and re.search("Triton.*faster", log)
    seconds["cudnn"] = 0.5
    assert re.search("cudnn-packed,.*earlier run", train("second", 1, "cache"))
    assert re.search("cudnn-packed,.*recorded", train("first", 2, "another cache"))
    assert timed == ["cudnn", "cudnn-packed"]

    del seconds["cudnn"]
    assert "cudnn is dropped" in train("third", 1, "a third cache")
    assert not (tmp_path / "a third cache/attention").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("own_steps")
@pytest.mark.parametrize(
    "objective", ["span", *(pytest.param(one, marks=pytest.mark.wide) for one in ("causal", "mlm"))]
)
def test_a_run_through_the_triton_kernel_has_xlas_losses_and_resumes_exactly(job, objective, monkeypatch, tmp_path):
    monkeypatch.setattr(autotune, "time_kernel", lambda *_: 1.0)
    monkeypatch.setattr("blankverse.kernels.attention.dispatch.TILING_NAMES", ["large"])
    own = ["model.attention_dropout=0.1", "model.dropout=0.1", "model.heads=1", "model.layers=1", "train.batch_size=2"]
    own += ["train.steps=3", "checkpoint.every=2", "eval.max_rows=2"]

    def metrics(name, attention):
        config = job(*own, f"model.attention={attention}", objective=objective, name=name)
        return repeatable(read_metrics(blankverse.train(config).run_dir))

    fused = metrics("triton", "triton")
    for line, expected in zip(fused, metrics("xla", "xla"), strict=True):
        assert line == pytest.approx(expected, rel=1e-4)
    rewind(tmp_path / "triton", tmp_path / "resumed", 2)
    assert metrics("resumed", "triton") == fused


@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param(name, marks=[pytest.mark.wide] * (name not in ("ul2-20b", "electra-tiny")))
        for name in list_recipes()
    ],
)
def test_every_transformer_recipe_but_xlnet_has_a_fused_kernel_on_a_gpu(recipe):
    config = blankverse.load_config(
        recipe, ["model.dtype=bfloat16"] * (not is_baseline(blankverse.load_config(recipe)))
    )
    assert (config.model.remat, config.model.scan) == ("auto", "auto")
    if is_baseline(config) or not config.model.is_transformer:
        return
    objective = Objective.of(config)
    fields = batch_fields(objective.host_half(word_tokenizer(objective.special_tokens)))
    for capability in (80, 90):
        backends = Backends("auto", "gpu", capability)
        specs = MemoryEstimator(objective, fields, 1000, backends).attention_specs(ONE_DEVICE)
        assert {backends.default(spec).backend.name for spec in specs} == (set() if "xlnet" in recipe else {"triton"})


@pytest.mark.parametrize("attention", ["cudnn", "xla"])
def test_an_estimate_includes_the_dense_mask(attention):
    rig = Rig("mlm", "data.seq_len=1024", "model.dtype=bfloat16")
    (layout, *_), fields = candidate_layouts(rig.config, ONE_DEVICE, "gpu", 93), batch_fields(rig.host)
    dense, fused = (
        MemoryEstimator(rig.objective, fields, 93, Backends(name, "gpu")).temp_bytes(layout)
        for name in (attention, "triton")
    )
    assert dense - fused == 8 * 1024 * 1024 * {"cudnn": 2, "xla": 13}[attention]
