import importlib.util

import numpy as np
import pytest
import transformers

import blankverse
from blankverse import RunError, UserError
from blankverse.huggingface import writing
from tests.support import snapshot


@pytest.fixture
def run(job):
    return blankverse.train(job()).run_dir


@pytest.mark.parametrize("objective", ["causal", "mlm", "rtd", "span"])
def test_a_run_exports_verifies_and_works_in_transformers(objective, job, tmp_path):
    out = tmp_path / "new/folder"
    result = blankverse.export(blankverse.train(job(objective=objective)).run_dir, out, verify=True)

    assert result.step == 12
    assert 0 <= result.logit_difference < 1e-4
    assert bool(result.dropped) == (objective == "rtd")
    assert {path.name for path in out.iterdir()} == {
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    }
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    if objective == "mlm":
        guesses = transformers.pipeline("fill-mask", model=str(out))("the [MASK] sailed north")
        assert [guess["sequence"].endswith(" sailed north") for guess in guesses] == [True] * 5
    if objective == "causal":
        (text,) = transformers.pipeline("text-generation", model=str(out))(
            "the ship", max_new_tokens=3, do_sample=False
        )
        assert text["generated_text"].startswith("the ship")
    if objective == "span":
        prompt = tokenizer("the <extra_id_0> sailed", return_tensors="pt")
        generated = transformers.AutoModelForSeq2SeqLM.from_pretrained(out).generate(**prompt, max_new_tokens=2)
        assert generated[0, 0] == tokenizer.pad_token_id
        assert tokenizer.convert_tokens_to_ids("<extra_id_0>") == len(tokenizer) - 1


def test_any_kept_step_exports_and_no_other(run, tmp_path):
    assert blankverse.export(run, tmp_path / "early", step=4).step == 4
    weights = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "early").get_input_embeddings().weight.detach()
    )
    np.testing.assert_array_equal(
        weights, blankverse.load(run, step=4).params["backbone.embeddings.tokens"][: len(weights)]
    )
    with pytest.raises(UserError, match=r"no checkpoint of step 5. It has: 4, 8, 12"):
        blankverse.export(run, tmp_path / "other", step=5)
    with pytest.raises(UserError, match="has no checkpoint"):
        blankverse.export(tmp_path, tmp_path / "other")


def test_a_folder_is_replaced_only_when_asked_and_only_if_it_is_an_export(run, tmp_path):
    out = tmp_path / "out"
    blankverse.export(run, out, step=4)
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match="--overwrite"):
        blankverse.export(run, out)
    with pytest.raises(UserError, match="is not an exported model"):
        blankverse.export(run, run, overwrite=True)
    assert snapshot(tmp_path) == before
    blankverse.export(run, out, overwrite=True)
    after = snapshot(tmp_path)
    assert {path for path in before | after if before.get(path) != after.get(path)} == {out / "model.safetensors"}


@pytest.mark.parametrize(
    ("function", "spoil", "message"),
    [
        (
            "to_huggingface",
            lambda tensors: tensors | {"transformer.ln_f.bias": tensors["transformer.ln_f.bias"] + 0.01},
            "logits differ",
        ),
        (
            "to_huggingface",
            lambda tensors: {k: v for k, v in tensors.items() if k != "transformer.ln_f.bias"},
            "missing_keys",
        ),
        ("convert_tokenizer", lambda converted: setattr(converted, "normalizer", None) or converted, "other ids"),
    ],
    ids=["a wrong weight", "a missing weight", "a wrong tokenizer"],
)
def test_verification_catches_and_does_not_publish(function, spoil, message, run, tmp_path, monkeypatch):
    original, before = getattr(writing, function), snapshot(tmp_path)
    monkeypatch.setattr(writing, function, lambda *args: spoil(original(*args)))
    with pytest.raises(RunError, match=message):
        blankverse.export(run, tmp_path / "new/out", verify=True)
    assert snapshot(tmp_path) == before


def test_verify_says_how_to_install_what_it_lacks(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install torch transformers"):
        blankverse.export(tmp_path / "run", tmp_path / "out", verify=True)
