"""Real checkpoints, downloaded from the hub. A wrong mapping usually loads cleanly, so these are the final check."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import blankverse
from tests.huggingface.support import BOOK, both_logits, edge_case_strings, stored_tensors

pytestmark = pytest.mark.slow

# By its commit, since a mirror may fail to list the files of `main`. It also tries `name@revision` on a real hub.
BERT = "google-bert/bert-base-uncased@86b5e0934494bd15c9632b12f734a8a67f723594"
ONE_OF_EACH_STACK = {
    BERT: "bert-tiny",
    "openai-community/gpt2": "gpt-tiny",
    "google-t5/t5-small": "t5-tiny",
}
OTHERS = {
    "FacebookAI/roberta-base": "bert-tiny",
    "FacebookAI/xlm-roberta-base": "bert-tiny",
    "distilbert/distilbert-base-uncased": "bert-tiny",
    "albert/albert-base-v2": "bert-tiny",
    "answerdotai/ModernBERT-base": "bert-tiny",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "gpt-tiny",
    "google/flan-t5-small": "t5-tiny",
}
# Heads of other tasks, buffers, and two tensors that transformers never reads.
NOT_EXPORTED = (
    "pooler.",
    "seq_relationship.",
    "position_ids",
    ".attn.bias",
    "predictions.bias",
    "EncDecAttention.relative",
)


def downloaded(name):
    """Return its folder in the cache. Other tests are kept off the network, so a process of its own fetches it."""
    files = '["model.safetensors"], ["*.json", "*.txt", "*.model", "*.jinja"]'
    path = f"hub.Repository({name!r}).fetch({files})['model.safetensors']"
    script = f"from blankverse.storage import hub; print({path}.parent)"
    fetch = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"HF_HUB_OFFLINE": "0"}, capture_output=True, text=True
    )
    if "cannot download" in fetch.stderr or "cannot list the files" in fetch.stderr:
        pytest.skip(f"{name} cannot be downloaded here, so only random weights test its family")
    assert fetch.returncode == 0, fetch.stderr
    return fetch.stdout.strip()


@pytest.mark.parametrize("name", [*ONE_OF_EACH_STACK, *(pytest.param(name, marks=pytest.mark.wide) for name in OTHERS)])
def test_it_imports_matches_transformers_and_exports_back(name, tmp_path, corpus):
    folder = downloaded(name)
    settings = [
        f"model.init_from={name}",
        "train.steps=0",
        "model.scan=true",
        f"data.files={corpus}",
        f"run.dir={tmp_path / 'run'}",
    ]
    run = blankverse.train(blankverse.load_config((ONE_OF_EACH_STACK | OTHERS)[name], settings)).run_dir
    architecture = blankverse.export(run, tmp_path / "out", verify=False).architecture

    original, exported = (transformers.AutoTokenizer.from_pretrained(one) for one in (folder, tmp_path / "out"))
    ours, theirs = (
        blankverse.load(run),
        getattr(transformers, architecture).from_pretrained(folder, dtype=torch.float32),
    )
    rows = [original(text, truncation=True, max_length=200)["input_ids"] for text in (BOOK[:2000], BOOK[9000:9200])]
    actual, expected = both_logits(ours, theirs, rows)
    assert np.abs(actual - expected).max() < 1e-4 * np.abs(expected).max()

    def by_bare_name(folder):
        renamed = {
            key.replace(".gamma", ".weight").replace(".beta", ".bias").removeprefix("transformer."): one
            for key, one in stored_tensors(folder).items()
        }
        return {key: one.float() for key, one in renamed.items()}

    before, after = by_bare_name(folder), by_bare_name(tmp_path / "out")
    assert all(torch.equal(before[key], after[key]) for key in after)
    assert all(any(part in key for part in NOT_EXPORTED) for key in before.keys() - after.keys())

    assert exported.get_vocab() == original.get_vocab()
    assert exported.special_tokens_map == original.special_tokens_map
    prompt = f"Paris is the {original.mask_token or original.all_special_tokens[-1]} of France."
    assert exported(prompt, "A second text.")["input_ids"] == original(prompt, "A second text.")["input_ids"]
    for text in [*edge_case_strings(), BOOK]:
        ids = exported(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
        assert ids == ours.tokenizer.encode(text).tolist(), repr(text[:80])


@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        *(
            pytest.param(name, marks=pytest.mark.wide)
            for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small")
        ),
    ],
)
def test_greedy_output_is_that_of_transformers(name):
    folder, is_paired = downloaded(name), "t5" in name
    kind = transformers.AutoModelForSeq2SeqLM if is_paired else transformers.AutoModelForCausalLM
    theirs, tokenizer = (
        kind.from_pretrained(folder, dtype=torch.float32),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    prompts = ["Translate to German: The ships came home one by one.", "def area(radius):\n", BOOK[:1500]]
    if "Smol" in name:
        prompts += ["<|im_start|>user\nName a colour.<|im_end|>\n<|im_start|>assistant\n"]
    for prompt, ours in zip(prompts, blankverse.generate(folder, prompts, max_new_tokens=32), strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        expected = theirs.generate(**inputs, max_new_tokens=32, do_sample=False)[0].tolist()
        assert ours.token_ids == expected[1 if is_paired else inputs["input_ids"].shape[1] :]
        assert ours.text == tokenizer.decode(
            ours.token_ids[: -1 if ours.finish == "end" else None], clean_up_tokenization_spaces=False
        )


@pytest.mark.wide
@pytest.mark.skipif("BROWN" not in os.environ, reason="set BROWN to a file of every tenth document, a sentence a line")
def test_the_published_bert_tells_our_pairs_apart():
    model, settings = downloaded(BERT), ["objective.name=nsp", "data.sentences=lines"]
    assert blankverse.evaluate(model, os.environ["BROWN"], settings)["nsp_accuracy"] > 0.85
