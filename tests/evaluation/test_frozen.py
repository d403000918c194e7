"""Evaluating a frozen model: likelihoods, choices, vectors and probes."""

import json
import math
import re

import numpy as np
import pytest
import sklearn.linear_model
import torch
import transformers

import blankverse
from blankverse.evaluation.features import normalize
from blankverse.evaluation.probes import fit_linear, fit_mix
from tests.finetuning.support import read_lines, write_task
from tests.huggingface.support import BOOK, publish
from tests.support import cli

QUESTIONS = [
    {"question": "The object is", "choices": ["a class", "the name of it"], "answer": 1},
    {"question": "A name ", "choices": {"label": ["1", "2", "3"], "text": ["binds", "is", "was"]}, "answerKey": "3"},
    {"question": " ".join(BOOK.split()[:60]), "choices": ["value", "type"], "answer": "A"},
]


def publish_with_encoder(folder, name):
    model = publish(folder, name).requires_grad_(False)
    pipeline = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    return model, lambda text, **options: pipeline(text, **options)["input_ids"]


def masked_log_prob(model, ids, columns):
    rows, at = torch.tensor([ids] * len(columns)), torch.arange(len(columns))
    rows[at, columns] = 4
    return model(rows).logits.log_softmax(-1)[at, columns, torch.tensor(ids)[columns]].sum().item()


def log_prob(model, encode, context, choice):
    """Return a choice's log-probability, with as much of the context as fits in 45 positions."""
    targets = encode(f" {choice}", add_special_tokens=False)
    given = encode(context, add_special_tokens=False)
    if model.config.model_type == "bert":
        ids = [2, *(given + targets)[-43:], 3]
        return masked_log_prob(model, ids, list(range(len(ids) - 1 - len(targets), len(ids) - 1)))
    if model.config.model_type == "t5":
        return -model(torch.tensor([[*given[-44:], 1]]), labels=torch.tensor([targets])).loss.item() * len(targets)
    logits = model(torch.tensor([(given + targets)[-46:-1]])).logits[0, -len(targets) :]
    return logits.log_softmax(-1)[range(len(targets)), targets].sum().item()


@pytest.mark.parametrize("name", ["gpt2", "bert", "t5"])
def test_each_choice_has_the_likelihood_that_transformers_gives_it(name, tmp_path):
    model, encode = publish_with_encoder(tmp_path / name, name)
    (tmp_path / "q.json").write_text(json.dumps(QUESTIONS))
    (tmp_path / "solved.json").write_text(json.dumps([{"prompt": "It is", "options": ["in", "of"], "label": "of"}]))
    shots = ["--shots", 1, "--shots-from", tmp_path / "solved.json"] if name == "gpt2" else []

    result = cli(
        "choose",
        tmp_path / name,
        "--data",
        tmp_path / "q.json",
        *shots,
        "--predictions",
        tmp_path / "p.jsonl",
        "--json",
    )

    right = 0
    for question, ours, answer in zip(QUESTIONS, read_lines(tmp_path / "p.jsonl"), (1, 2, 0), strict=True):
        choices = question["choices"]["text"] if "answerKey" in question else question["choices"]
        context = ("It is of\n\n" if shots else "") + question["question"].strip()
        expected = [log_prob(model, encode, context, choice) for choice in choices]
        np.testing.assert_allclose(ours["log_chances"], expected, rtol=1e-4)
        assert ours["label"] == choices[answer]
        right += np.argmax(expected) == answer
    assert json.loads(result.stdout)["accuracy"] == right / 3


def test_pseudo_perplexity_masks_each_token_in_turn(tmp_path):
    model, encode = publish_with_encoder(tmp_path / "bert", "bert")
    texts = ["The object is a class.", "A name binds a value to it."]
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    metrics = blankverse.evaluate(tmp_path / "bert", tmp_path / "text.jsonl", pseudo=True)
    rows = list(map(encode, texts))
    assert metrics["tokens"] == sum(len(ids) - 2 for ids in rows)
    total = sum(masked_log_prob(model, ids, list(range(1, len(ids) - 1))) for ids in rows)
    assert metrics["pseudo_perplexity"] == pytest.approx(math.exp(-total / metrics["tokens"]), rel=1e-4)


@pytest.mark.parametrize(
    "name", ["bert", *(pytest.param(name, marks=pytest.mark.wide) for name in ("albert", "modernbert", "llama", "t5"))]
)
def test_vectors_are_transformers_hidden_states(name, tmp_path):
    model, encode = publish_with_encoder(tmp_path / name, name)
    texts = ["The object is a class.", "It", " ".join(BOOK.split()[:60])]
    (tmp_path / "lines.txt").write_text("\n".join(texts))
    body = model.encoder if name == "t5" else model
    states = [body(torch.tensor([encode(text)]), output_hidden_states=True).hidden_states for text in texts[:2]]
    states = [torch.cat(layers, -1)[0].numpy() for layers in states]

    def embed(pooling):
        cli(
            "embed",
            tmp_path / name,
            "--data",
            tmp_path / "lines.txt",
            "--layers",
            "last4",
            "--pooling",
            pooling,
            "--out",
            tmp_path / pooling,
        )
        return np.load(tmp_path / pooling / "vectors.npy")

    np.testing.assert_allclose(embed("mean")[:2], [own.mean(0) for own in states], atol=2e-4)
    vectors, listed = embed("none"), read_lines(tmp_path / "none/texts.jsonl")
    start = encode(texts[0]).index(listed[0]["token_ids"][0])
    np.testing.assert_allclose(vectors[: listed[1]["row"]], states[0][start:][: listed[1]["row"]], atol=2e-4)
    assert len(vectors) - listed[2]["row"] == len(encode(texts[2], add_special_tokens=False)) > 45
    assert np.abs(vectors).sum(axis=1).min() > 0


def test_a_probe_finds_what_a_layer_holds_and_its_mix_embeds(tmp_path):
    publish(tmp_path / "bert", "bert")
    train, dev = write_task(tmp_path, "tag")
    files = "--train", train, "--dev", dev, "--out", tmp_path / "probe"
    result = cli("probe", tmp_path / "bert", "--task", "tag", *files, "--json")
    assert len(re.findall("text.*'tokens'.*label.*'tags'", result.stderr)) == 2
    scores, mix = (json.loads(result.stdout)[key] for key in ("scores", "mix"))
    assert list(scores) == ["0", "1", "2", "3", "last4", "mix"]
    assert scores["0"]["f1"] == scores["mix"]["f1"] == 1
    assert "<svg" in (tmp_path / "probe/probe.svg").read_text()

    (tmp_path / "a.txt").write_text("the class\n")
    for out, layers in (("all", "all"), ("mixed", f"mix:{tmp_path / 'probe'}")):
        cli("embed", tmp_path / "bert", "--data", tmp_path / "a.txt", "--layers", layers, "--out", tmp_path / out)
    every = torch.nn.functional.layer_norm(
        torch.tensor(np.load(tmp_path / "all/vectors.npy")).reshape(4, 36), [36], eps=0
    )
    np.testing.assert_allclose(np.load(tmp_path / "mixed/vectors.npy")[0], mix @ every.numpy(), atol=1e-5)


def test_the_linear_models_are_scikit_learns():
    rng = np.random.default_rng(0)
    features = (rng.normal(size=(300, 6)) * [1, 50, 1, 1, 0.1, 1] + 3).astype(np.float32)
    standard = (features - features.mean(0)) / features.std(0)
    noisy = standard[:, :3] + rng.normal(size=(300, 3))
    classes = sklearn.linear_model.LogisticRegression(C=1 / 3, tol=1e-8).fit(standard, noisy.argmax(1))
    ours = torch.tensor(fit_linear(features, noisy.argmax(1), 3, 0.01)(features)).softmax(1)
    np.testing.assert_allclose(ours, classes.predict_proba(standard), atol=2e-3)
    ridge = sklearn.linear_model.Ridge(3).fit(standard, noisy[:, 0])
    np.testing.assert_allclose(
        fit_linear(features, noisy[:, 0].astype("f"), 1, 0.01)(features)[:, 0], ridge.predict(standard), atol=2e-3
    )


def test_the_mix_goes_to_the_layer_that_has_the_answer_whatever_its_size():
    states = np.random.default_rng(0).normal(size=(500, 4, 8)).astype(np.float32) * np.float32(
        [[1], [1], [0.01], [100]]
    )
    assert fit_mix(states, (normalize(states)[:, 2, 0] > 0).astype(int), 2, 1e-3)[2] > 0.9


@pytest.mark.wide
def test_the_harness_gives_the_same_results_as_for_transformers(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    import lm_eval
    from lm_eval.models.huggingface import HFLM

    from blankverse.evaluation.harness import BlankverseLM

    publish(tmp_path / "base", "gpt2")
    folder = str(blankverse.export(tmp_path / "base", tmp_path / "gpt2", verify=False).out)
    records = [QUESTIONS[0], QUESTIONS[2] | {"answer": 0}]
    (tmp_path / "q.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    data = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "q.jsonl")}},
        "test_split": "test",
    }
    kinds = {
        "multiple_choice": {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "answer"},
        "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "question"},
        "generate_until": {
            "doc_to_text": "question",
            "doc_to_target": "question",
            "generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 6, "do_sample": False},
        },
    }
    ours, theirs = (
        lm_eval.simple_evaluate(
            model,
            tasks=[{"task": kind, "output_type": kind, **data, **own} for kind, own in kinds.items()],
            bootstrap_iters=0,
        )["samples"]
        for model in (BlankverseLM(folder), HFLM(folder, device="cpu"))
    )
    for kind in kinds:
        for one, other in zip(ours[kind], theirs[kind], strict=True):
            if kind == "generate_until":
                assert one["filtered_resps"] == other["filtered_resps"]
            else:
                np.testing.assert_allclose(one["filtered_resps"], other["filtered_resps"], rtol=1e-4)
