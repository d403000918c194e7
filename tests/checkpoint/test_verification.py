"""Verification runs when it can, says what it covered, and catches a fault on either side of the round trip."""

import importlib.util
import re

import numpy as np
import pytest
import torch
import transformers

import blankverse
from blankverse import RunError, Tokens, UserError
from blankverse.checkpoint import verification
from blankverse.huggingface import reader, writer
from blankverse.huggingface.families.bert import Roberta
from blankverse.models.weights import Weights
from tests.huggingface.support import edit_config, publish, short_run_from
from tests.support import cli, snapshot

ONE_STEP = ["train.steps=1", "train.batch_size=2"]


def shift_parameter(parameter):
    """Return a function that adds a small offset to one parameter."""

    def change(weights):
        def read(name, layer):
            return weights.read(name, layer) + 0.01 * name.endswith(parameter)

        return Weights(weights.shapes, read)

    return change


def remove_normalizer(converted):
    converted.normalizer = None
    return converted


def patch_result(monkeypatch, owner, function, change):
    original = getattr(owner, function)
    monkeypatch.setattr(owner, function, lambda *args: change(original(*args)))


def import_as_run(source, corpus, folder, recipe, *overrides):
    settings = [*short_run_from(source, corpus, folder), "data.seq_len=32", "train.steps=0"]
    return blankverse.train(blankverse.load_config(recipe, [*settings, "model.scan=true", *overrides])).run_dir


@pytest.mark.parametrize(
    ("objective", "function", "change", "message"),
    [
        ("causal", "convert_weights", shift_parameter("final_norm.bias"), "logits differ"),
        ("nsp", "convert_weights", shift_parameter("pair_head.output.bias"), "logits differ"),
        (
            "causal",
            "expand_maps",
            lambda tensors: [one for one in tensors if "ln_f.bias" not in one.name],
            "missing_keys",
        ),
        ("causal", "convert_tokenizer", remove_normalizer, "tokenizer"),
    ],
    ids=["a wrong weight", "a wrong sentence head", "a missing weight", "a wrong tokenizer"],
)
def test_a_wrong_export_is_not_written(objective, function, change, message, finished, tmp_path, monkeypatch):
    run = finished(objective)
    before = snapshot(tmp_path)
    patch_result(monkeypatch, writer, function, change)
    with pytest.raises(RunError, match=message):
        blankverse.export(run, tmp_path / "new/out")
    assert snapshot(tmp_path) == before


def test_a_wrong_import_is_caught_in_a_model_and_in_a_run_of_no_steps(corpus, tmp_path, monkeypatch):
    publish(tmp_path / "base", "llama")
    patch_result(monkeypatch, reader, "import_weights", shift_parameter("final_norm.scale"))
    for model in (tmp_path / "base", import_as_run(tmp_path / "base", corpus, tmp_path / "run", "gpt-tiny")):
        with pytest.raises(RunError, match=r"logits.*base model"):
            blankverse.export(model, tmp_path / "out")


def test_an_import_with_another_context_is_not_compared_with_its_source(corpus, tmp_path):
    publish(tmp_path / "base", "llama")
    run = import_as_run(tmp_path / "base", corpus, tmp_path / "run", "gpt-tiny", "model.rope_theta=70")
    assert "is new" in blankverse.export(run, tmp_path / "out").not_verified[-1]


@pytest.fixture
def roberta(tmp_path):
    """Its config gives the padding id to the token that begins every text."""
    publish(tmp_path / "base", "roberta")
    edit_config(tmp_path / "base", pad_token_id=2)
    return tmp_path / "base"


def test_a_roberta_whose_config_pads_with_a_real_token_keeps_its_logits(roberta, corpus, tmp_path):
    run = import_as_run(roberta, corpus, tmp_path / "run", "roberta-tiny")
    out = blankverse.export(run, tmp_path / "out", verify=False).out
    ids = transformers.AutoTokenizer.from_pretrained(out)("The object is a class.", return_tensors="pt").input_ids
    ours = blankverse.load(run).logits(Tokens(ids.numpy(), np.ones(ids.shape, int), np.arange(ids.shape[1])[None]))
    assert ids[0, 0] == 2
    for folder in (roberta, out):
        with torch.no_grad():
            expected = transformers.AutoModelForMaskedLM.from_pretrained(folder)(ids).logits
        np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-4)


def test_a_run_that_counted_that_token_exports_and_resumes_as_it_was_trained(roberta, corpus, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch_result(patch, Roberta, "read_config", lambda settings: settings | {"position_skips_pad_id": False})
        run = import_as_run(roberta, corpus, tmp_path / "run", "roberta-tiny", *ONE_STEP)
    assert blankverse.export(run, tmp_path / "out").logit_difference < 1e-4
    for name, more in (("branch", [f"run.branch_from={run}"]), ("run", [])):
        later = import_as_run(roberta, corpus, tmp_path / name, "roberta-tiny", *ONE_STEP, "train.steps=2", *more)
        model = blankverse.load(later)
        assert (model.step, model.config.model.position_skips_pad_id) == (2, False)


def test_without_the_packages_an_export_says_so_and_verify_refuses(run, tmp_path, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "torch" else find_spec(name))
    with pytest.raises(UserError, match="pip install torch`"):
        blankverse.export(run, tmp_path / "out", verify=True)
    assert re.search("Not verified: .*`pip install torch`", cli("export", run, "--out", tmp_path / "out").stdout)


@pytest.mark.parametrize(
    ("flags", "said"), [([], " GB "), (["--no-verify"], "--no-verify"), (["--verify"], "Verified: ")]
)
def test_without_the_memory_only_verify_insists(flags, said, run, tmp_path, monkeypatch):
    monkeypatch.setattr(verification, "available_memory", lambda: 10**6)
    output = cli("export", run, "--out", tmp_path / "out", *flags).stdout
    assert said in output and ("Not verified: " in output) == (flags != ["--verify"])


@pytest.mark.parametrize(
    ("line", "limit"), [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/job/memory.limit_in_bytes")]
)
def test_the_limit_of_a_control_group_bounds_the_available_memory(line, limit, tmp_path):
    files = {"proc/self/cgroup": f"{line}\n", "sys/fs/cgroup/memory.max": "max\n"}
    files |= {"proc/meminfo": "MemTotal:  90 kB\nMemAvailable:  50 kB\n", "proc/self/status": "VmRSS:\t 2 kB\n"}
    for name, text in (files | {f"sys/fs/cgroup/{limit}": "10000\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert verification.available_memory(tmp_path) == 10_000 - 2 * 1024
    (tmp_path / "sys/fs/cgroup" / limit).write_text("max\n")
    assert verification.available_memory(tmp_path) == 50 * 1024
