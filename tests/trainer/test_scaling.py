"""Whole runs and steps with experts, context parallelism and 8-bit matmuls."""

import json
import re

import jax
import numpy as np
import pytest

import blankverse
from blankverse import UserError
from blankverse.launch.aot import count_collectives
from blankverse.trainer.metrics import describe_expert_loads
from tests.support import Rig, assert_trees_close, cli, read_metrics, repeatable, rewind, shared_rig, uneven_rows

EXPERTS = ["model.preset=llama", "model.experts=4", "model.expert_width=16"]


def losses(run):
    return [line["loss"] for line in read_metrics(run)]


@pytest.mark.parametrize(
    ("objective", "settings"),
    [
        ("causal", ["model.preset=llama", "model.kv_heads=1", "mesh.context=4"]),
        ("sequential mtp with fim", ["model.window=5", "model.global_every=2", "mesh.context=8"]),
        pytest.param("span", ["mesh.context=8"], marks=pytest.mark.wide),
        pytest.param("block-diffusion", ["mesh.context=4", "mesh.tensor=2"], marks=pytest.mark.wide),
        pytest.param("plm", ["mesh.context=8"], marks=pytest.mark.wide),
    ],
    ids=lambda one: one if isinstance(one, str) else "",
)
def test_gradients_match_where_there_are_too_few_heads_for_each_device(objective, settings):
    whole = shared_rig(objective, *(one for one in settings if not one.startswith("mesh.")))
    params, batch = whole.random_params(), whole.batch(uneven_rows(whole))
    for actual, expected in zip(
        Rig(objective, *settings, devices=8).gradient(params, batch), whole.gradient(params, batch), strict=True
    ):
        assert_trees_close(actual, expected, 1e-5)


@pytest.mark.parametrize("objective", ["causal", pytest.param("mlm", marks=pytest.mark.wide)])
def test_activation_memory_falls_in_proportion_and_no_whole_activation_is_gathered(objective):
    def compile_step(context):
        settings = [
            "data.seq_len=2048",
            "train.batch_size=4",
            "model.width=64",
            "mesh.data=2",
            f"mesh.context={context}",
        ]
        rotary = ["model.positions=rotary", "model.dropout=0.1"]
        return Rig(objective, *settings, *rotary, devices=2 * context).steps.update

    whole, split = compile_step(1), compile_step(4)
    collectives = count_collectives(split.as_text())
    assert collectives["all-to-all"]["count"] >= 8
    assert objective != "causal" or not re.search(r"2048,(64|256)\]\S* all-gather", split.as_text())
    # The portable attention's scores take most of the rest, and it holds one head's at a time on any mesh.
    residuals = [re.findall(r"f32\[2,2,(\d+),256\]", program.as_text()) for program in (whole, split)]
    assert max(map(int, residuals[0])) == 4 * max(map(int, residuals[1]))


def test_a_run_with_experts_logs_their_loads_and_resumes_on_another_mesh(job, use_devices, tmp_path):
    settings = [*EXPERTS, "model.dense_layers=1", "optimizer.name=muon", "train.steps=8"]
    blankverse.train(job(*settings))
    first = read_metrics(tmp_path / "run")[0]
    assert 1 <= first["expert_imbalance/1"] == first["expert_imbalance"] <= 2 and first["unused_experts/1"] == 0
    assert first["router_balance_loss"] == pytest.approx(0.01 * 2, rel=0.1)

    rewind(tmp_path / "run", tmp_path / "resumed", step=4)
    use_devices(8)
    blankverse.train(job(*settings, "mesh.expert=4", "mesh.context=2", name="resumed"))
    np.testing.assert_allclose(losses(tmp_path / "resumed"), losses(tmp_path / "run"), rtol=1e-4)


def test_the_load_metrics():
    metrics = describe_expert_loads({"0": np.array([6.0, 0, 0, 2]), "1": np.full(4, 2.0)})
    assert metrics == {"expert_imbalance": 3, "expert_imbalance/0": 3, "expert_imbalance/1": 1} | {
        "unused_experts": 2,
        "unused_experts/0": 2,
        "unused_experts/1": 0,
    }


def test_a_phase_may_change_the_mesh(job, use_devices, tmp_path):
    def train(name, mesh):
        phases = f"phases=[{{steps: 4}}, {{steps: 4, data.seq_len: 64, train.batch_size: 4, mesh: {mesh}}}]"
        blankverse.train(job("model.preset=llama", "train.steps=8", "train.ema_decay=0.9", phases, name=name))
        return repeatable(read_metrics(tmp_path / name))

    train("whole", "{data: 1}")
    use_devices(4)
    lines = train("run", "{context: 2, fsdp: 2}")
    np.testing.assert_allclose(losses(tmp_path / "run"), losses(tmp_path / "whole"), rtol=1e-4)
    rewind(tmp_path / "run", tmp_path / "resumed", step=4)
    assert train("resumed", "{context: 2, fsdp: 2}") == lines


@pytest.mark.parametrize("quantization", ["fp8", pytest.param("int8", marks=pytest.mark.wide)])
def test_only_the_blocks_matmuls_are_quantized_and_only_in_training(quantization):
    settings = [*EXPERTS, "model.dense_layers=1", "model.experts_per_token=4"]
    exact, rounded = Rig("causal", *settings), Rig("causal", *settings, f"train.quantization={quantization}")
    params, batch = jax.device_get(exact.initial_state().variables), exact.batch(uneven_rows(exact))
    (expected, _), (gradient, _) = exact.gradient(params, batch), rounded.gradient(params, batch)
    for name in (name for name in gradient if name.endswith(".kernel") and "router" not in name):
        assert 1e-3 < np.linalg.norm(gradient[name] - expected[name]) / np.linalg.norm(expected[name]) < 0.2, name

    narrow = {"fp8": "f8E", "int8": "i8>"}[quantization]
    shapes = set(re.findall(rf"tensor<([\dx]+)x{narrow}", rounded.steps.lowered_update.as_text()))
    assert {"4x32x16", "32x128"} <= shapes and not any(re.search(r"(^|x)32x4$", shape) for shape in shapes)
    assert narrow not in rounded.steps.lowered_evaluate.as_text()


@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        ("train.quantization=fp8", "train.quantization=fp8.*train.quantization=none"),
        ("mesh.expert=2", "mesh.expert.*model.experts"),
        ("model.experts=3 mesh.expert=2", "mesh.expert=2.*model.experts=3"),
        ("model.experts=2 model.experts_per_token=3", "model.experts_per_token=3.*model.experts=2"),
        ("model.experts=2 model.dense_layers=2", "model.dense_layers=2"),
        ("model.experts=2 model.expert_width=5 mesh.tensor=2", "mesh.tensor=2.*model.expert_width=5"),
        ("model.experts=2 model.grouped_matmul=megablox", "model.grouped_matmul=megablox"),
        ("mesh.context=2 data.seq_len=33", "mesh.context=2.*data.seq_len=33"),
        ("mesh.context=4 mesh.fsdp=2 model.width=36", "mesh.fsdp=2 x mesh.context=4.*model.width=36"),
        ("phases=[{steps:\t6},{mesh.context:\t3}]", "phase 2.*mesh.context=3"),
    ],
)
def test_an_impossible_combination_is_refused_before_anything_is_written(settings, keys, job, use_devices, tmp_path):
    use_devices(8)
    with pytest.raises(UserError, match=keys):
        blankverse.train(job(*(one.replace("\t", " ") for one in settings.split(" "))))
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("target", "quantization", "is_refused"),
    [("h100-8", "fp8", False), ("a100-8", "fp8", True), ("h100-8", "int8", True)],
)
def test_a_job_is_refused_if_its_target_lacks_the_units(target, quantization, is_refused):
    settings = [f"launch.target={target}", f"train.quantization={quantization}"]
    result = cli("submit", "gpt-tiny", *settings, "--on", "slurm", "--dry-run")
    assert (result.exit_code, "train.quantization" in result.stderr) == ((2, True) if is_refused else (0, False))


@pytest.mark.slow
def test_the_experts_kernel_is_checked_recorded_and_kept_on_resume(job, tmp_path, caplog):
    settings = [*EXPERTS, "model.layers=1", "model.grouped_matmul=triton", "train.batch_size=2", "data.holdout=0"]
    with caplog.at_level("INFO", "blankverse"):
        for steps in (1, 2):
            blankverse.train(job(*settings, f"train.steps={steps}"))
    label = json.loads((tmp_path / "run/run.json").read_text())["tuning"][0]["grouped_matmul"]
    assert all(re.search(f"{re.escape(label)},.*{reason}", caplog.text) for reason in ("fastest", "recorded"))
