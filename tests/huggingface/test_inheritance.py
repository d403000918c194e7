"""Whatever transformers does with a base model in tokenizing, templating and generating, it does with the export."""

import json

import pytest
import torch
import transformers

import blankverse
from blankverse.data_pipeline.tokenizers.loader import read_tokenizer
from tests.huggingface.support import BOOK, edit_config, json_tokenizer, publish, short_run_from
from tests.huggingface.test_tokenizer import export as export_tokenizer
from tests.support import rewind

SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 9, "repetition_penalty": 1.3, "max_new_tokens": 12}
TEMPLATES = {"default": "{{ messages[0].content }}{{ eot_token }}", "tool_use": "{{ tools | length }} tool(s)"}


@pytest.fixture
def base(tmp_path):
    folder = tmp_path / "base"
    publish(folder, "llama")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"),
        eos_token="<|endoftext|>",
        pad_token="<|endoftext|>",
        extra_special_tokens={"eot_token": "<|eot|>"},
        padding_side="left",
        truncation_side="left",
        model_max_length=20,
    )
    tokenizer.chat_template = TEMPLATES
    tokenizer.save_pretrained(folder)
    transformers.GenerationConfig(eos_token_id=[700, 0], pad_token_id=5, **SAMPLING).save_pretrained(folder)
    return folder


def tokenized(folder):
    tokenizer, chat = transformers.AutoTokenizer.from_pretrained(folder), [{"role": "user", "content": "hi"}]
    tools = [{"type": "function", "function": {"name": "lock", "description": "Opens it.", "parameters": {}}}]
    return (
        [tokenizer.apply_chat_template(chat, tools=given, tokenize=False) for given in (None, tools)],
        tokenizer([BOOK[:900], "It is<|eot|>"], padding=True, truncation=True)["input_ids"],
    )


def sampled(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.manual_seed(0)
    return model.generate(torch.tensor([[7, 8, 9]])).tolist()


def generation_settings(folder):
    return json.loads((folder / "generation_config.json").read_text())


def continued(source, corpus, folder, *overrides):
    settings = [*short_run_from(source, corpus, folder), "data.seq_len=32", "train.batch_size=8"]
    return blankverse.load_config("gpt-tiny", [*settings, "model.scan=true", "train.steps=5", *overrides])


def test_a_converted_model_tokenizes_templates_and_samples_as_its_base(base, tmp_path):
    result = blankverse.export(base, tmp_path / "out")
    assert len(result.verified) == 3 and not result.not_verified
    assert tokenized(base)[0] == ["hi<|eot|>", "1 tool(s)"]
    assert tokenized(result.out) == tokenized(base)
    assert sampled(result.out) == sampled(base)


def test_it_all_survives_training_a_resume_without_the_base_and_a_second_run(base, corpus, tmp_path):
    (base / "generation_config.json").write_text(json.dumps(SAMPLING | {"eos_token_id": 700}))
    expected = tokenized(base)
    blankverse.train(continued(base, corpus, tmp_path / "first"))
    base.rename(tmp_path / "gone")
    rewind(tmp_path / "first", tmp_path / "resumed", step=4)
    blankverse.train(continued(base, corpus, tmp_path / "resumed"))
    run = blankverse.train(continued(tmp_path / "resumed", corpus, tmp_path / "second")).run_dir
    out = blankverse.export(run, tmp_path / "out", verify=False).out
    assert tokenized(out) == expected
    assert generation_settings(out) == SAMPLING | {"eos_token_id": [700, 0]}  # Training has taught it the second.


def test_a_borrowed_tokenizer_brings_its_stop_tokens_and_not_its_models_sampling(base, job, tmp_path):
    run = blankverse.train(job(f"data.tokenizer={base}", "train.steps=1")).run_dir
    settings = generation_settings(blankverse.export(run, tmp_path / "out", verify=False).out)
    assert settings["eos_token_id"] == [700, 0] and not settings.keys() & SAMPLING.keys()


def test_generation_settings_in_an_older_config_are_kept(base, tmp_path):
    (base / "generation_config.json").unlink()
    prefixes = {"text-generation": {"prefix": "Once"}}
    edit_config(base, do_sample=True, top_k=3, max_length=11, eos_token_id=[4, 5], task_specific_params=prefixes)
    out = blankverse.export(base, tmp_path / "out").out
    assert sampled(out) == sampled(base)
    assert transformers.AutoConfig.from_pretrained(out).task_specific_params == prefixes


def test_settings_do_not_make_it_another_tokenizer(base):
    before = read_tokenizer(base).fingerprint
    (base / "chat_template.jinja").write_text("another")
    assert read_tokenizer(base).fingerprint == before


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("WordPiece", {"tokenizer_class": "BertTokenizer", "do_lower_case": False}),
        ("byte-level", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
    ],
)
def test_a_classs_options_override_its_tokenizer_file(kind, options, tmp_path):
    for name in ("base", "out"):
        (tmp_path / name).mkdir()
    (tmp_path / "base/tokenizer.json").write_text(json_tokenizer(kind).text)
    (tmp_path / "base/tokenizer_config.json").write_text(json.dumps(options))
    ours, text = read_tokenizer(tmp_path / "base").with_special(["cls", "sep"]), "The Object is a class"
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path / "base").encode(text, add_special_tokens=False)
    assert ours.encode(text).tolist() == expected != json_tokenizer(kind).encode(text).tolist()
    assert export_tokenizer(ours, tmp_path / "out").encode(text, add_special_tokens=False) == expected
