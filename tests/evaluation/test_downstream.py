"""Evaluation during training gives what the commands give for the checkpoint, and never ends the run."""

import json
import random

import numpy as np
import pytest

import blankverse
from blankverse import Tokens, UserError
from blankverse.configs.data import FilesConfig
from blankverse.evaluation import cloze, downstream
from tests.support import assert_trees_close, cli, read_events, read_metrics, write_corpus

WORDS = ["the", "ship", "sailed", "north", "while", "a", "whale", "slept"]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture
def files(tmp_path):
    rng = random.Random(0)
    texts = [" ".join(rng.choices(WORDS, k=5)) for _ in range(24)]
    questions = [{"prompt": text, "choices": rng.sample(WORDS, 3), "answer": rng.randrange(3)} for text in texts]
    write_corpus(tmp_path / "text.jsonl", 5, seed=7)
    return {
        "choices": write_records(tmp_path / "choices.jsonl", questions),
        "cloze": write_records(tmp_path / "cloze.jsonl", [{"text": text} for text in texts]),
        "probes": write_records(
            tmp_path / "labels.jsonl", [{"text": one, "label": int("ship" in one)} for one in texts]
        ),
        "text": tmp_path / "text.jsonl",
    }


def tasks(files, *kinds):
    dev = [f"downstream.probes.my-probes.dev={files['probes']}"] if "probes" in kinds else []
    return [*(f"downstream.{kind}.my-{kind}.files={files[kind]}" for kind in kinds), *dev]


def run_json(*command):
    return json.loads(cli(*command, "--json").stdout)


def test_a_decoder_on_a_mesh_gets_the_scores_and_the_sample_of_its_checkpoint(job, files, use_devices):
    use_devices(4)
    settings = ["mesh.fsdp=2", "mesh.tensor=2", "downstream.every=8", "downstream.prompts=[the ship]", "log.every=5"]
    run = blankverse.train(job(*settings, *tasks(files, "choices", "cloze", "text"))).run_dir
    use_devices(1)
    lines = {line["step"]: line for line in read_metrics(run) if "downstream_loss/my-text" in line}
    assert list(lines) == [8, 12]
    scores = blankverse.evaluate(run, files["text"], step=8)
    assert lines[8]["downstream_bits_per_byte/my-text"] == pytest.approx(scores["bits_per_byte"], abs=1e-4)
    assert (
        lines[12]["downstream_accuracy/my-choices"] == run_json("choose", run, "--data", files["choices"])["accuracy"]
    )
    model = blankverse.load(run)
    sample = blankverse.generate(model, "the ship", max_new_tokens=32).text
    assert read_events(run, "samples")[-1]["samples"] == {"the ship": sample}

    texts = [json.loads(line)["text"] for line in files["cloze"].read_text().splitlines()]
    rows = [[model.tokenizer["bos"], *model.tokenizer.encode(text)] for text in texts]
    ids = np.array([row + [0] * (32 - len(row)) for row in rows])
    logits = np.asarray(model.logits(Tokens(ids, np.ones_like(ids), np.tile(np.arange(32), (len(ids), 1)))), float)
    log_probs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    firsts = [1 + len(model.tokenizer.encode(text.rpartition(" ")[0])) for text in texts]
    total = sum(
        own[at - 1, row[at]]
        for own, row, first in zip(log_probs, rows, firsts, strict=True)
        for at in range(first, len(row))
    )
    assert lines[12]["downstream_loss/my-cloze"] == pytest.approx(-total / len(texts), abs=1e-3)


def test_an_encoder_is_probed_and_its_training_is_not_changed(job, finished, files, tmp_path):
    plain, settings = finished("mlm", "plain"), tasks(files, "probes")
    run = blankverse.train(job(*settings, "downstream.every=5", objective="mlm")).run_dir
    assert_trees_close(blankverse.load(run).params, blankverse.load(plain).params, 0)
    options = ["--train", files["probes"], "--dev", files["probes"], "--out", tmp_path / "probe"]
    expected = run_json("probe", run, "--task", "classify", *options)["scores"]["2"]["accuracy"]
    assert read_metrics(run)[-1]["downstream_accuracy/my-probes"] == expected
    assert cli("report", run, "--out", tmp_path / "report.html").exit_code == 0
    assert 'alt="my-probes: accuracy"' in (tmp_path / "report.html").read_text()


@pytest.mark.wide
@pytest.mark.parametrize(
    ("objective", "kinds", "prompt"),
    [
        ("mlm", ["choices", "cloze", "text"], "the [MASK] sailed"),
        ("disentangled rtd", ["probes", "text"], None),
        ("span", ["choices", "cloze", "text", "probes"], "the ship"),
        ("mtp", ["choices", "text"], "the ship"),
        ("plm", ["probes", "text"], None),
        ("mdlm", ["cloze", "text"], "the ship"),
        ("uniform d3pm", ["text"], "the ship"),
        ("block-diffusion", ["text"], "the ship"),
    ],
)
def test_every_kind_of_model_is_evaluated_on_a_mesh(job, files, use_devices, objective, kinds, prompt):
    use_devices(4)
    settings = [*tasks(files, *kinds), "mesh.fsdp=2", "mesh.context=1" if objective == "plm" else "mesh.context=2"]
    settings += [f"downstream.prompts=['{prompt}']", "downstream.max_new_tokens=6"] if prompt else []
    run = blankverse.train(job(*settings, "train.steps=2", objective=objective)).run_dir
    assert not read_events(run, "evaluation_failure") and len(read_events(run, "samples")) == bool(prompt)
    line = read_metrics(run)[-1]
    assert {key.partition("/my-")[2] for key in line if key.startswith("downstream_")} == set(kinds)
    assert 0 < line["max_logit"] < 20


def test_a_failed_evaluation_is_logged_and_tried_again_while_the_run_goes_on(job, run, files, monkeypatch, caplog):
    results = iter([MemoryError("out of memory"), {"accuracy": 0.5}])

    def score(*_):
        if isinstance(result := next(results), Exception):
            raise result
        return result

    monkeypatch.setattr(downstream, "score_cloze", score)
    files["choices"].unlink()
    result = blankverse.train(job(*tasks(files, "choices", "cloze"), "train.steps=14", "downstream.every=1"))
    assert result.metrics["downstream_accuracy/my-cloze"] == 0.5 and "out of memory" in caplog.text
    failures = [(event["step"], event["task"].split(".")[1]) for event in read_events(run, "evaluation_failure")]
    assert failures == [(13, "choices"), (13, "cloze"), (14, "choices")]


@pytest.mark.parametrize(
    ("objective", "setting", "cause"),
    [
        ("causal", "downstream.cloze.a.files=missing.jsonl", "downstream.cloze.a.*missing.jsonl"),
        ("causal", "downstream.cloze.a={{files: {cloze}, split: line}}", "downstream.cloze.a.split .*no effect"),
        ("causal", "downstream.choices.a={{files: {choices}, shots: 99}}", "downstream.choices.a.shots"),
        ("rtd", "downstream.choices.a.files={choices}", "downstream.choices.a.*probabilities"),
        ("mlm", "downstream.prompts=[the ship]", "downstream.prompts.*mask"),
    ],
)
def test_a_task_that_cannot_work_is_refused_before_a_new_run_starts(job, files, tmp_path, objective, setting, cause):
    with pytest.raises(UserError, match=cause):
        blankverse.train(job(setting.format(**files), objective=objective))
    assert not (tmp_path / "run").exists()


def test_a_cloze_file_hides_its_blank_its_answer_or_its_last_word(tmp_path):
    def read(*records):
        return cloze.read_cloze(FilesConfig(files=str(write_records(tmp_path / "cloze.jsonl", records))), "task")

    assert read({"text": "a ship sailed\nnorth "}) == [("a ship sailed", "\nnorth", "")]
    answered = [{"text": text, "answer": "ship"} for text in ("a ___ sailed", "[MASK]s sail", "he saw a")]
    assert read(*answered) == [("a", " ship", " sailed"), ("", "ship", "s sail"), ("he saw a", " ship", "")]
    for record in (
        {"text": "a ___ sailed"},
        {"text": "___ and ___", "answer": "x"},
        {"text": "word"},
        {"text": " ", "answer": "x"},
    ):
        with pytest.raises(UserError, match="line 1"):
            read(record)
