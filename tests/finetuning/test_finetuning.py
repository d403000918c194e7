import json
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

import blankverse
from blankverse import UserError, api
from blankverse.checkpoint.loader import with_model
from blankverse.checkpoint.metadata import BestStep
from blankverse.inference import runner
from blankverse.objectives.registry import Objective
from tests.finetuning.support import read_lines, write_task
from tests.huggingface.support import publish
from tests.support import cli, read_metrics, repeatable, rewind

QUICKLY = ["optimizer.learning_rate=4e-3", "optimizer.layer_decay=0.9", "model.dropout=0.02", "log.peak_tflops=1"]
MAIN = {"classify": "accuracy", "regress": "pearson", "tag": "f1", "qa": "exact_match", "text2text": "exact_match"}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A folder with a BERT, and files for classifying."""
    folder = tmp_path_factory.mktemp("tuned")
    publish(folder / "bert", "bert")
    write_task(folder, "classify")
    return folder


def classify(folder, *more, out="run"):
    files = ["--train", folder / "train.jsonl", "--dev", folder / "dev.jsonl", "--out", folder / out]
    settings = [*QUICKLY, "train.batch_size=8", "checkpoint.keep=2", "--epochs", 8]
    return cli("finetune", folder / "bert", "--task", "classify", *files, *settings, "--json", *more)


@pytest.mark.slow
def test_a_classifier_learns_and_its_best_step_predicts_the_same_in_transformers_and_resumes_exactly(tuned):
    result, lines = json.loads(classify(tuned).stdout), read_metrics(tuned / "run")
    best = max((line for line in lines if "validation_accuracy" in line), key=lambda line: line["validation_accuracy"])
    kept = sorted(int(path.name) for path in (tuned / "run/checkpoints").iterdir())

    assert result["scores"]["accuracy"] == best["validation_accuracy"] > 0.95
    assert [result["step"], blankverse.load(tuned / "run").step] == [best["step"]] * 2
    assert (kept[0], len(kept), kept[-1]) == (best["step"], 3, lines[-1]["step"])

    examples, predictions = read_lines(tuned / "dev.jsonl"), read_lines(tuned / "run/predictions.jsonl")
    pipeline = transformers.pipeline("text-classification", result["export"])
    theirs = pipeline([{"text": one["sentence1"], "text_pair": one["sentence2"]} for one in examples])
    assert [one["label"] for one in theirs] == [one["prediction"] for one in predictions]
    np.testing.assert_allclose([one["score"] for one in theirs], [one["probability"] for one in predictions], atol=1e-5)

    rewind(tuned / "run", tuned / "resumed", kept[1])
    assert json.loads(classify(tuned, out="resumed").stdout)["scores"] == result["scores"]
    assert repeatable(read_metrics(tuned / "resumed")) == repeatable(lines)

    (tuned / "test.jsonl").write_text("".join(json.dumps(one | {"label": -1}) + "\n" for one in examples))
    scored = cli(
        "eval", result["export"], "--data", tuned / "test.jsonl", "--predictions", tuned / "out.jsonl", "--json"
    )
    assert json.loads(scored.stdout) == {"examples": 40}
    assert read_lines(tuned / "out.jsonl") == [one | {"label": None} for one in predictions]
    assert "--predictions" in cli("generate", tuned / "run", "--prompt", "a").stderr

    def heads_kept(*settings):
        config = api.plan_finetuning(
            tuned / "run", "classify", tuned / "train.jsonl", None, tuned / "next", settings, 1, 8
        ).objective.config
        model = Objective.of(config).device_half(701)
        return (
            "task_head.output.kernel"
            in with_model(tuned / "run", None, lambda source: source.select_weights(model)).shapes
        )

    assert heads_kept()
    assert not heads_kept("objective.labels=[yes,no]")


@pytest.mark.parametrize(
    ("name", "task"),
    [
        pytest.param(name, task, marks=[] if (name, task) == ("t5", "text2text") else [pytest.mark.wide])
        for name in ("bert", "xlnet", "gpt2", "t5")
        for task in MAIN
        if task != "text2text" or name in ("gpt2", "t5")
    ],
)
@pytest.mark.slow
def test_each_stack_learns_each_task(name, task, tmp_path):
    publish(tmp_path / name, name)
    train, _ = write_task(tmp_path, task, (400, 0))
    settings = [*QUICKLY, "train.batch_size=8", "data.seq_len=32"]
    if task == "regress":  # With two scores, Spearman's is at its highest long before the values are right.
        settings.append("checkpoint.best=validation_pearson")
    result = blankverse.finetune(tmp_path / name, task, train, None, tmp_path / "run", settings, epochs=10)
    assert result.scores["examples"] == 40
    assert result.scores[MAIN[task]] > 0.9
    if task == "text2text":
        (first, *_), tokenizer = (
            read_lines(result.predictions),
            transformers.AutoTokenizer.from_pretrained(result.export),
        )
        auto = transformers.AutoModelForCausalLM if name == "gpt2" else transformers.AutoModelForSeq2SeqLM
        prompt = tokenizer(first["source"], return_tensors="pt")
        with torch.no_grad():
            ids = auto.from_pretrained(result.export).generate(**prompt, max_new_tokens=8)[0]
        new = ids[prompt["input_ids"].shape[1] :] if name == "gpt2" else ids
        assert tokenizer.decode(new, skip_special_tokens=True).strip() == first["prediction"]


@pytest.mark.wide
def test_a_mesh_and_micro_batches_change_only_the_rounding(tuned, use_devices, monkeypatch):
    short = ["train.steps=6", "--no-export"]
    classify(tuned, *short, out="one")
    use_devices(4)
    monkeypatch.setattr(runner, "place_weights", placing := mock.Mock(wraps=runner.place_weights))
    classify(tuned, *short, "mesh.fsdp=2", "mesh.tensor=2", "train.microbatches=2", out="four")
    assert placing.call_args.args[2].shape["tensor"] == 2, "a model that needs the mesh is scored on it too"
    for one, four in zip(*(repeatable(read_metrics(tuned / name)) for name in ("one", "four")), strict=True):
        assert four == pytest.approx(one, rel=1e-3)


def test_a_decoder_keeps_its_language_head_for_the_second_loss(tmp_path):
    publish(tmp_path / "llama", "llama")
    planned = api.plan_finetuning(
        tmp_path / "llama", "classify", *write_task(tmp_path, "classify"), tmp_path / "run", (), 1, 32
    )
    model = planned.objective.device_half(701)
    assert "head.table" in with_model(tmp_path / "llama", None, lambda source: source.select_weights(model)).shapes
    assert (model.weight("classify"), model.weight("causal")) == (1, 0.5)


def test_a_dry_run_gives_a_config_for_preview_with_about_that_many_examples_in_a_batch(tuned, tmp_path):
    files = ["--train", tuned / "train.jsonl", "--out", tmp_path / "run", "--batch-size", 72, "--epochs", 16]
    (tmp_path / "job.yaml").write_text(
        cli("finetune", tuned / "bert", "--task", "classify", *files, "--dry-run").stdout
    )
    batch = json.loads(cli("preview", tmp_path / "job.yaml", "--json").stdout)
    assert np.sum(batch["scored"]) == pytest.approx(72, rel=0.15)
    assert blankverse.load_config(tmp_path / "job.yaml").train.steps == pytest.approx(16 * 216 / 72, rel=0.15)
    assert "labels  " in cli("preview", tmp_path / "job.yaml").stdout
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("task", "dev", "message"),
    [
        ("classify", '{"text": "a", "label": "maybe"}', r'dev.jsonl, line 1: .*"maybe".*no, yes'),
        ("text2text", "", "text2text.*decoder"),
        ("mlm", "", "mlm.*task"),
    ],
)
def test_a_mistake_is_refused_before_the_run_folder_is_made(tuned, tmp_path, task, dev, message):
    (tmp_path / "dev.jsonl").write_text(dev)
    with pytest.raises(UserError, match=message):
        blankverse.finetune(tuned / "bert", task, tuned / "train.jsonl", tmp_path / "dev.jsonl", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_best_loss_is_the_lowest_and_the_best_score_the_highest():
    best = BestStep(step=1, value=0.5, held_out="")
    assert best.is_beaten_by("validation_loss/web", 0.4)
    assert best.is_beaten_by("validation_f1/loss", 0.6)
    assert not best.is_beaten_by("validation_squared_error", 0.6)
    assert not best.is_beaten_by("validation_f1", 0.5)
