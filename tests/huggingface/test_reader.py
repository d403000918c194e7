"""Models that transformers made and saved, with random weights and no shape at its default."""

import json
import pickle
import re
import types

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

import blankverse
from blankverse import UserError
from tests.huggingface.support import (
    MORE_PUBLISHED,
    PUBLISHED,
    VOCAB_SIZE,
    both_logits,
    edit_config,
    edit_tensors,
    publish,
    stored_tensors,
)
from tests.support import assert_trees_close

ROWS = [np.random.default_rng(length).integers(5, VOCAB_SIZE, length) for length in (40, 17)]


@pytest.mark.parametrize("name", [*PUBLISHED, *(pytest.param(name, marks=pytest.mark.wide) for name in MORE_PUBLISHED)])
def test_it_imports_with_the_same_logits_and_exports_with_the_same_tensors(name, tmp_path):
    theirs = publish(tmp_path / "in", name)
    ours = blankverse.load(tmp_path / "in")
    np.testing.assert_allclose(*both_logits(ours, theirs, ROWS), rtol=0, atol=1e-4)

    assert blankverse.export(tmp_path / "in", tmp_path / "out", verify=False).architecture == type(theirs).__name__
    again, report = type(theirs).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    np.testing.assert_allclose(*both_logits(ours, again, ROWS), rtol=0, atol=1e-4)
    dropouts = [key for key in ("hidden_dropout_prob", "resid_pdrop", "dropout_rate") if key in theirs.config.to_dict()]
    assert all(getattr(again.config, key) == getattr(theirs.config, key) for key in dropouts)
    before, after = theirs.state_dict(), again.state_dict()
    # An untied head has a second bias, which nothing reads.
    unused = {"cls.predictions.bias"} if name == "bert untied" else set()
    assert {key for key in before if not torch.equal(before[key], after[key])} <= unused


def test_shards_half_precision_and_old_names_read_as_the_plain_file_does(tmp_path):
    publish(tmp_path / "plain", "bert")
    publish(tmp_path / "sharded", "bert", max_shard_size="20KB")
    publish(tmp_path / "old", "bert")
    edit_tensors(
        tmp_path / "old",
        lambda tensors: {
            name.replace("Norm.weight", "Norm.gamma")
            .replace("Norm.bias", "Norm.beta")
            .removeprefix("bert."): one.bfloat16()
            for name, one in tensors.items()
        },
    )
    plain = blankverse.load(tmp_path / "plain").params
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 3
    assert_trees_close(blankverse.load(tmp_path / "sharded").params, plain, 0)
    rounded = {name: torch.tensor(value).bfloat16().float().numpy() for name, value in plain.items()}
    assert_trees_close(blankverse.load(tmp_path / "old").params, rounded, 0)


@pytest.mark.parametrize(
    ("flags", "head", "tied", "scaled"),
    [
        ({}, None, True, True),
        ({}, "a copy", True, True),
        ({"tie_word_embeddings": False}, "its own", False, False),
        ({"tie_word_embeddings": True, "scale_decoder_outputs": False}, "its own", False, False),
        ({"tie_word_embeddings": True, "scale_decoder_outputs": False}, None, True, False),
    ],
)
def test_t5s_flags_are_read_as_the_release_that_wrote_them_meant(flags, head, tied, scaled, tmp_path):
    publish(tmp_path, "t5")
    config = json.loads((tmp_path / "config.json").read_text())
    config = {
        key: value for key, value in config.items() if key not in ("tie_word_embeddings", "scale_decoder_outputs")
    }
    (tmp_path / "config.json").write_text(json.dumps(config | flags))
    if head:
        edit_tensors(tmp_path, lambda one: one | {"lm_head.weight": one["shared.weight"] + (head == "its own")})
    model = blankverse.load(tmp_path).config.model
    assert (model.tied_head, model.scale_output) == (tied, scaled)


def test_of_two_output_biases_that_differ_the_one_that_transformers_uses_is_read(tmp_path):
    publish(tmp_path / "in", "albert")
    biases = {"predictions.bias": torch.randn(VOCAB_SIZE), "predictions.decoder.bias": torch.randn(VOCAB_SIZE)}
    edit_tensors(tmp_path / "in", lambda tensors: tensors | biases)
    theirs = transformers.AlbertForMaskedLM.from_pretrained(tmp_path / "in")
    np.testing.assert_allclose(*both_logits(blankverse.load(tmp_path / "in"), theirs, ROWS), rtol=0, atol=1e-4)
    assert blankverse.export(tmp_path / "in", tmp_path / "out", verify=False).dropped == ("predictions.bias",)


def _without(name):
    return lambda folder: edit_tensors(
        folder, lambda tensors: {key: one for key, one in tensors.items() if key != name}
    )


def _with(name, tensor):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors | {name: tensor})


def _config(**changes):
    return lambda folder: edit_config(folder, **changes)


def _file(name, content):
    return lambda folder: (folder / name).write_bytes(content((folder / name).read_bytes()))


DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("llama", _config(model_type="mamba"), "model_type.*mamba"),
        ("llama", _without(DOWN), f"lacks.*{DOWN}"),
        ("bert", _without("cls.predictions.transform.dense.bias"), "lacks.*cls.predictions.transform.dense.bias"),
        ("llama", _with(DOWN, torch.zeros(50, 36)), rf"{DOWN}.*\[50, 36\].*\[36, 50\]"),
        ("llama", _with(DOWN, torch.zeros(36, 50, dtype=torch.int8)), f"{DOWN}.*I8"),
        ("t5", _with("encoder.embed_tokens.weight", torch.zeros(701, 36)), "encoder.embed_tokens.weight differ"),
        ("modernbert", _config(architectures=["ModernBertForSequenceClassification"]), "no weights.* head"),
        ("llama", _config(vocab_size=700), r"model.embed_tokens.weight.*\[701, 36\]"),
        ("llama", _config(num_hidden_layers=2), r"model\.layers\.2\."),
        ("llama", _with("model.layers.0.self_attn.q_norm.weight", torch.ones(10)), "self_attn.q_norm.weight"),
        ("llama", _without("lm_head.weight"), "no weights.* head"),
        ("llama", _config(rope_scaling={"rope_type": "dynamic", "factor": 2}), 'rope_type="dynamic"'),
        ("llama", _config(partial_rotary_factor=0.5, rope_parameters=None), "partial_rotary_factor=0.5"),
        ("llama", _config(hidden_act="mish"), 'hidden_act="mish"'),
        ("llama", _config(quantization_config={"bits": 4}), "quantization_config"),
        ("llama", _config(hidden_size=None), "model.width=None"),
        ("llama", _config(rope_scaling="llama3"), "config.json.*wrong type"),
        ("bert", _config(position_embedding_type="relative_key"), 'position_embedding_type="relative_key"'),
        ("bert", _config(is_decoder=True), "is_decoder=true"),
        ("albert", _config(num_hidden_groups=3), "num_hidden_groups=3"),
        ("llama", _file("model.safetensors", lambda old: old[:-9]), r"model\.safetensors \("),
        ("llama", _file("config.json", lambda old: old[:-9]), "config.json.*JSON"),
        ("llama", _file("tokenizer.json", lambda old: old[:-9]), "read.*tokenizer.json"),
        ("llama", lambda folder: (folder / "tokenizer.json").unlink(), "no tokenizer.*tokenizer.json"),
    ],
)
def test_what_cannot_be_read_exactly_is_refused_by_name(name, change, message, tmp_path):
    publish(tmp_path, name)
    change(tmp_path)
    with pytest.raises(UserError, match=message) as error:
        blankverse.load(tmp_path)
    assert "\n" not in str(error.value)
    if "mamba" in message:
        assert "bert, " in str(error.value)  # The supported types are listed.


def test_an_index_must_name_files_that_are_in_its_folder(tmp_path):
    publish(tmp_path, "llama", max_shard_size="50KB")
    shard, index = next(tmp_path.glob("model-00002*")), tmp_path / "model.safetensors.index.json"
    shard.unlink()
    with pytest.raises(UserError, match=f"lacks {shard.name}"):
        blankverse.load(tmp_path)
    index.write_text(index.read_text().replace(shard.name, "../other.safetensors"))
    with pytest.raises(UserError, match=f"{index.name}.*weight_map"):
        blankverse.load(tmp_path)


def test_no_pickle_is_opened_and_no_code_is_run(tmp_path, caplog):
    class Marks:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    publish(tmp_path, "llama")
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Marks()))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(tmp_path, auto_map={"AutoModelForCausalLM": "own.Model", "AutoConfig": "own.Config"})
    blankverse.load(tmp_path)
    assert "custom code" in caplog.text
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"pytorch_model.bin"):
        blankverse.load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_from_the_hub_only_json_text_and_safetensors_of_one_commit_are_fetched(tmp_path, monkeypatch):
    publish(tmp_path / "c0ffee", "gpt2")
    calls = []

    def download(name, *, revision, allow_patterns, tqdm_class):
        calls.append((name, revision, allow_patterns))
        return str(tmp_path / "c0ffee")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(
        huggingface_hub, "list_repo_files", lambda *_, **__: [path.name for path in (tmp_path / "c0ffee").iterdir()]
    )
    blankverse.export("team/model@v2", tmp_path / "out", verify=False)
    assert [call[:2] for call in calls] == [("team/model", "v2"), *[("team/model", "c0ffee")] * (len(calls) - 1)]
    assert {name.rpartition(".")[2] for call in calls for name in call[2]} == {
        "json",
        "txt",
        "jinja",
        "model",
        "safetensors",
    }
    assert stored_tensors(tmp_path / "out").keys() == stored_tensors(tmp_path / "c0ffee").keys()
    assert "base_model: team/model\n" in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize(("status", "kind"), [(404, UserError), (429, blankverse.RunError), (503, blankverse.RunError)])
def test_a_hub_that_is_busy_is_no_mistake_of_the_users(status, kind, monkeypatch):
    def download(*_, **__):
        cause = OSError()
        cause.response = types.SimpleNamespace(status_code=status)
        raise huggingface_hub.errors.LocalEntryNotFoundError("not in the cache") from cause

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(kind, match="team/model"):
        blankverse.load("team/model")


def test_a_mistyped_folder_is_not_looked_for_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    for name in ("runs/brt", "./brt", "/brt", "a/b/c"):
        with pytest.raises(UserError, match=f"folder {name}"):
            blankverse.load(name)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemma_3_is_read_from_inside_the_multimodal_class(prefix, tmp_path):
    text = publish(tmp_path / "in", "gemma3_text").config.to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 8, "patch_size": 4}, mm_tokens_per_image=4
    )
    theirs = transformers.Gemma3ForConditionalGeneration(config).eval()
    for value in theirs.parameters():
        value.data.normal_(0, 0.2)
    theirs.save_pretrained(tmp_path / "in")
    edit_tensors(
        tmp_path / "in",
        lambda tensors: {
            re.sub(r"^(model\.)?language_model\.(model\.)?", prefix, name): x for name, x in tensors.items()
        },
    )
    theirs.config.pad_token_id = 0
    np.testing.assert_allclose(*both_logits(blankverse.load(tmp_path / "in"), theirs, ROWS), rtol=0, atol=1e-4)

    result = blankverse.export(tmp_path / "in", tmp_path / "out", verify=True)
    assert result.architecture == "Gemma3ForCausalLM" and any("vision_tower" in name for name in result.dropped)


def test_an_mt5_whose_config_claims_a_tied_head_keeps_its_own(tmp_path):
    theirs = publish(tmp_path, "mt5")
    theirs.lm_head.weight = torch.nn.Parameter(torch.randn_like(theirs.lm_head.weight) / 6)
    edit_tensors(tmp_path, lambda tensors: tensors | {"lm_head.weight": theirs.lm_head.weight.data})
    edit_config(tmp_path, tie_word_embeddings=True)
    np.testing.assert_allclose(*both_logits(blankverse.load(tmp_path), theirs, ROWS), rtol=0, atol=1e-4)


def test_t5gemma_starts_its_decoder_with_the_token_that_its_config_names(tmp_path):
    publish(tmp_path / "in", "t5gemma")
    decoder = json.loads((tmp_path / "in/config.json").read_text())["decoder"]
    edit_config(tmp_path / "in", decoder=decoder | {"bos_token_id": 7}, bos_token_id=7)
    (tmp_path / "in/generation_config.json").write_text('{"bos_token_id": 7, "eos_token_id": 1, "pad_token_id": 0}')
    (tmp_path / "in/tokenizer_config.json").write_text('{"bos_token": "<extra_id_4>"}')
    blankverse.export(tmp_path / "in", tmp_path / "out", verify=False)
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out", attn_implementation="eager")
    model = blankverse.load(tmp_path / "in")
    expected = theirs.generate(torch.tensor([[*model.tokenizer.encode("a class"), 1]]), max_new_tokens=5)[0].tolist()
    assert [7, *blankverse.generate(model, "a class", max_new_tokens=5).token_ids] == expected


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("llama", {"model_type": "falcon"}, "falcon.*gemma3.*xlm-roberta"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("olmo3", {"rope_parameters": None, "rope_theta": 1e4}, "rope_theta"),
        ("mistral", {"layer_types": ["full_attention"] * 3}, "layer_types"),
        ("t5gemma", {"encoder": {}}, "model.attention_scale_width"),
    ],
)
def test_a_variant_that_would_be_computed_wrongly_is_refused_by_name(name, changes, named, tmp_path):
    publish(tmp_path, name)
    edit_config(tmp_path, **changes)
    with pytest.raises(UserError, match=named):
        blankverse.load(tmp_path)
