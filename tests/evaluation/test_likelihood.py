import functools
import json
import math

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import blankverse
from blankverse import UserError
from blankverse.cli import app
from blankverse.objectives.causal.device import MtpDevice
from blankverse.objectives.causal.host import MtpHost
from blankverse.objectives.packing import pack_windows, sliding_windows
from tests.huggingface.support import BOOK, VOCAB_SIZE, edit_tensors, publish

TEXTS = [BOOK[:900], "café 日本語", "a", BOOK[2000:2040], BOOK[5000:5300]]


@pytest.fixture
def texts(tmp_path):
    path = tmp_path / "texts.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return path


def token_losses(model, ids, length, stride):
    """One forward pass for each token, with the context of the first window that holds it."""
    losses = []
    for at in range(1, len(ids)):
        start = max(0, math.ceil((at + 1 - length) / stride)) * stride
        with torch.no_grad():
            losses.append(-model(torch.tensor([ids[start:at]])).logits[0, -1].log_softmax(-1)[ids[at]].item())
    return losses


@given(st.lists(st.integers(1, 60), max_size=6), st.integers(4, 20), st.data())
def test_every_token_but_each_first_is_scored_once_after_its_predecessor(lengths, length, data):
    stride = data.draw(st.integers(1, length - 1))
    sequences = [100 * number + np.arange(size) for number, size in enumerate(lengths)]
    scored = []
    for batch in pack_windows(
        (piece for ids in sequences for piece in sliding_windows(ids, length, stride)), 3, length
    ):
        is_scored = (batch["segments"] > 0) & (batch["targets"] >= 0)
        targets, context = batch["targets"][is_scored], batch["positions"][is_scored] + 1
        np.testing.assert_array_equal(batch["inputs"][is_scored] + 1, targets)
        assert (context >= np.minimum(targets % 100, length - stride)).all()
        scored += targets.tolist()
    assert scored == [token for ids in sequences for token in ids[1:]]


@pytest.mark.parametrize("stride", [None, 7])
def test_a_causal_models_figures_are_those_of_transformers(stride, texts, tmp_path):
    model = publish(tmp_path / "model", "gpt2")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "model/tokenizer.json"))
    encoded = tokenizer(TEXTS)["input_ids"]
    losses = [loss for ids in encoded for loss in token_losses(model, ids, 45, stride or 22)]
    size = sum(len(tokenizer.decode(ids[1:]).encode()) for ids in encoded)

    metrics = blankverse.evaluate(tmp_path / "model", texts, ["train.batch_size=4"], stride=stride)

    assert metrics["tokens"] == len(losses)
    assert metrics["loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    assert metrics["perplexity"] == pytest.approx(math.exp(np.mean(losses)), rel=1e-4)
    assert metrics["bits_per_byte"] == pytest.approx(sum(losses) / math.log(2) / size, rel=1e-5)


def test_uniform_logits_give_the_vocabulary_as_perplexity(texts, tmp_path):
    publish(tmp_path / "model", "llama")
    edit_tensors(tmp_path / "model", lambda tensors: tensors | {"lm_head.weight": 0 * tensors["lm_head.weight"]})
    metrics = blankverse.evaluate(tmp_path / "model", texts, max_tokens=100)
    assert (metrics["tokens"], metrics["perplexity"]) == (99, pytest.approx(VOCAB_SIZE, rel=1e-5))


@pytest.mark.parametrize("objective", ["causal", "mlm", "span"])
def test_a_run_and_its_export_score_the_same_on_any_batch_size_and_mesh(
    objective, finished, corpus, tmp_path, use_devices
):
    run = finished(objective)
    blankverse.export(run, tmp_path / "out", verify=False)
    metrics = blankverse.evaluate(run, corpus, ["train.batch_size=8"])
    assert ("perplexity" in metrics) == ("bits_per_byte" in metrics) == (objective == "causal")
    assert metrics["loss"] < blankverse.evaluate(run, corpus, ["train.batch_size=8"], step=4)["loss"]
    use_devices(4)
    other = blankverse.evaluate(tmp_path / "out", corpus, ["mesh.fsdp=2", "mesh.tensor=2", "train.batch_size=12"])
    assert other == pytest.approx(metrics, rel=1e-5)


def test_a_scheduled_term_has_its_weight_at_the_checkpoints_step_of_the_run(job, corpus, monkeypatch):
    """The weight changes after step 2 of 4. In a run of one step or of the default length, it would not."""
    monkeypatch.setattr(
        MtpDevice,
        "weight_at",
        lambda _, term, step, steps: 1 if term == "causal" else 0.8 if step <= steps / 2 else 0.1,
    )
    run = blankverse.train(job("train.steps=4", "objective.depth=1", "checkpoint.every=1", objective="mtp")).run_dir
    evaluate = functools.partial(blankverse.evaluate, run, corpus, ["train.batch_size=8"], max_tokens=200)

    # With a likelihood, `loss` is the next token's alone. Without one, it is the weighted sum of the terms.
    metrics = evaluate()
    assert metrics["loss"] == metrics["causal_loss"]
    monkeypatch.setattr(MtpHost, "likelihood_batches", lambda *_: None)
    for step, weight in ((2, 0.8), (3, 0.1)):
        metrics = evaluate(step=step)
        assert metrics["depth1_loss"] > 1
        assert metrics["loss"] == pytest.approx(metrics["causal_loss"] + weight * metrics["depth1_loss"])


def test_the_command_takes_several_files_and_settings(texts, tmp_path):
    publish(tmp_path / "model", "gpt2")
    (tmp_path / "more.txt").write_text("one more document")
    words = ["eval", tmp_path / "model", "--data", texts, tmp_path / "more.txt", "train.batch_size=8"]
    plain, as_json = (CliRunner().invoke(app, [*map(str, words), *flags]) for flags in ([], ["--json"]))
    expected = blankverse.evaluate(tmp_path / "model", [texts, tmp_path / "more.txt"], ["train.batch_size=8"])
    assert json.loads(as_json.stdout) == expected
    assert f"{expected['bits_per_byte']:.4f}" in plain.stdout


@pytest.mark.parametrize(
    ("name", "architecture", "options", "message"),
    [
        ("electra", None, {}, "weights.* generator"),
        ("bert", "BertModel", {}, "weights.* head"),
        ("bert", None, {"stride": 4}, "--stride"),
        ("gpt2", None, {"stride": 46}, "--stride 46"),
        ("gpt2", None, {"max_tokens": 1}, "short"),
        ("gpt2", None, {"step": 3}, "--step"),
    ],
)
def test_a_metric_that_would_mean_nothing_is_refused(name, architecture, options, message, texts, tmp_path):
    publish(tmp_path / "model", name, architecture)
    with pytest.raises(UserError, match=message):
        blankverse.evaluate(tmp_path / "model", texts, **options)
