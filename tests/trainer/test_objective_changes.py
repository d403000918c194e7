"""Phases and branches that change the objective."""

import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp

import blankverse
from blankverse import UserError
from blankverse.configs.loader import to_yaml
from blankverse.models.weights import swap_stack
from blankverse.objectives.registry import Objective
from tests.support import assert_trees_close, cli, read_metrics, repeatable, rewind, tiny_config

CAUSAL_THEN_MLM = ["model.preset=llama", "train.steps=4", "checkpoint.every=1"]
CAUSAL_THEN_MLM += ["phases=[{steps: 2}, {objective: {name: mlm, rate: 0.3}}]"]


def load_state(run, step, part):
    return ocp.load(run / f"checkpoints/{step}", checkpointable_name=part)


def test_a_decoder_becomes_an_encoder_with_its_optimizer_state_and_resumes_exactly(job, tmp_path):
    run = blankverse.train(job(*CAUSAL_THEN_MLM)).run_dir
    lines = read_metrics(run)
    assert [("causal_loss" in line, "mlm_loss" in line) for line in lines] == [(True, False)] * 2 + [(False, True)] * 2
    assert (np.diff([line["epoch"] for line in lines]) > 0).all()

    # Adam's second moment cannot shrink by more than beta2 in a step, and would be far smaller had it been reset.
    before, after = (load_state(run, step, "optimizer") for step in (2, 3))
    moments = [name for name in before if ".nu." in name]
    assert moments and all((after[swap_stack(name)] >= 0.949 * before[name]).all() for name in moments)
    before, after = (load_state(run, step, "params") for step in (2, 3))
    assert (
        max(np.abs(after[swap_stack(name)] - value).max() for name, value in before.items())
        < 2 * lines[2]["learning_rate"]
    )

    for step in (1, 2, 3):
        rewind(run, tmp_path / str(step), step)
        blankverse.train(job(*CAUSAL_THEN_MLM, name=str(step)))
        assert repeatable(read_metrics(tmp_path / str(step))) == repeatable(lines)
        for part in ("params", "optimizer"):
            assert_trees_close(load_state(tmp_path / str(step), 4, part), load_state(run, 4, part), 0)

    for step, architecture in ((2, "LlamaForCausalLM"), (4, "EuroBertForMaskedLM")):
        assert blankverse.export(run, tmp_path / architecture, step=step, verify=False).architecture == architecture
    assert cli("report", run, "--out", tmp_path / "report.html").exit_code == 0


@pytest.mark.wide
@pytest.mark.parametrize(
    "settings",
    [
        ["phases=[{steps: 2}, {objective.name: fim}]"],
        [
            "phases=[{steps: 1}, {steps: 1, objective.name: mtp}, {objective.name: block-diffusion}]",
            "train.ema_decay=0.9",
        ],
        ["phases=[{steps: 2}, {objective.name: rtd}]", "optimizer.name=muon", "mesh.fsdp=2"],
    ],
)
def test_other_changes_resume_from_a_boundary_exactly(settings, job, tmp_path, use_devices):
    use_devices(2)
    run = blankverse.train(job(*settings, "train.steps=4")).run_dir
    rewind(run, tmp_path / "resumed", 2)
    assert cli("train", tmp_path / "resumed/config.yaml").exit_code == 0
    assert_trees_close(load_state(tmp_path / "resumed", 4, "params"), load_state(run, 4, "params"), 0)


@pytest.mark.wide
def test_a_branch_changes_the_objective_as_a_phase_does(job, tmp_path):
    run = blankverse.train(job(*CAUSAL_THEN_MLM, "optimizer.schedule=constant")).run_dir
    settings = ["model.preset=llama", "model.stack=encoder", "model.head_dense=false", "objective.rate=0.3"]
    settings += ["train.steps=4", "optimizer.schedule=constant", f"run.branch_from={run}/checkpoints/2"]
    branch = blankverse.train(job(*settings, objective="mlm", name="branch")).run_dir
    assert_trees_close(load_state(branch, 4, "params"), load_state(run, 4, "params"), 0)


def test_a_phase_gets_the_stack_and_the_settings_of_its_objective(tmp_path):
    phases = "phases=[{steps: 1, objective.name: causal}, {steps: 1, objective.name: mdlm}, {objective.name: mlm}]"
    config = blankverse.load_config("modernbert-tiny", [phases])
    (tmp_path / "stored.yaml").write_text(to_yaml(config))
    assert blankverse.load_config(tmp_path / "stored.yaml") == config
    first, second, third = Objective.of(config).phases
    assert (first.config.model.stack, second.config.model, third.config.model) == (
        "decoder",
        config.model,
        config.model,
    )
    assert second.settings.shift and third.settings.shift and third.settings.rate == 0.3
    edited = blankverse.load_config(tmp_path / "stored.yaml", ["phases.2.objective.name=fim"])
    assert [one.config.model.stack for one in Objective.of(edited).phases] == ["decoder", "decoder", "encoder"]


@pytest.mark.parametrize(
    ("phase", "named"),
    [
        ("objective.name: span", "model.stack"),
        ("objective.name: classify", "objective.name"),
        ("objective.name: mlmm", "mlmm"),
        ("model.stack: encoder", "model.stack"),
        ("objective.name: mlm, objective.depth: 2", "objective.depth"),
    ],
)
def test_a_change_that_cannot_work_is_refused_with_its_phase(phase, named):
    with pytest.raises(UserError, match=f"^phase 2: .*{named}"):
        tiny_config("causal", f"phases=[{{steps: 2}}, {{{phase}}}]")


def test_a_discriminator_whose_embeddings_are_a_sum_cannot_be_taken_over(job):
    with pytest.raises(UserError, match=r"^phase 2: .*embeddings"):
        blankverse.train(job("phases=[{steps: 2}, {objective.name: mlm}]", objective="disentangled rtd"))
