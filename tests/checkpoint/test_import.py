"""Runs that start from another model."""

import logging
import shutil

import jax
import numpy as np
import pytest
import torch
import transformers

import blankverse
from blankverse import UserError
from blankverse.trainer import startup
from tests.finetuning.support import write_task
from tests.huggingface.support import VOCAB_SIZE, edit_config, edit_tensors, publish, short_run_from, trained_pipeline
from tests.support import assert_trees_close, read_metrics, repeatable, rewind, snapshot


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def continued_config(corpus, source, tmp_path):
    def make(recipe, *overrides, name="run"):
        common = [
            *short_run_from(source, corpus, tmp_path / name),
            "data.seq_len=32",
            "train.batch_size=8",
            "model.scan=true",
        ]
        return blankverse.load_config(recipe, [*common, *overrides])

    return make


def test_the_architecture_replaces_a_recipes_and_yields_to_the_users_context_settings(source, tmp_path):
    publish(source, "llama")
    (tmp_path / "base.yaml").write_text(
        "extends: gpt-tiny\nmodel: {dropout: 0.2, window: 3, scan: false}\ndata.tokenizer: old.model"
    )
    (tmp_path / "job.yaml").write_text(f"extends: base.yaml\nmodel: {{init_from: {source}, rope_theta: 1e6}}")
    config = blankverse.load_config(tmp_path / "job.yaml")
    model = config.model
    assert (model.preset, model.width, model.kv_heads, model.rope_scaling, model.window) == (
        "llama",
        36,
        2,
        "llama3",
        3,
    )
    assert (model.rope_theta, model.dropout, model.scan, config.data.tokenizer) == (1e6, 0.2, False, None)


def test_tensors_land_in_their_shards(source, continued_config, use_devices, monkeypatch):
    publish(source, "llama", max_shard_size="30KB")
    use_devices(4)
    placed, place = {}, startup.place_weights

    def spy(*arguments):
        params = place(*arguments)
        placed.update({name: value.addressable_shards[0].data.shape for name, value in params.items()})
        return params

    monkeypatch.setattr(startup, "place_weights", spy)
    run = blankverse.train(continued_config("gpt-tiny", "mesh.fsdp=2", "mesh.tensor=2", "train.steps=0")).run_dir
    assert placed["backbone.decoder.layers.ffn.up.kernel"] == (3, 18, 25)
    assert placed["head.table"] == (384, 18)
    assert_trees_close(blankverse.load(run).params, blankverse.load(source).params, 0)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("modernbert", "bert-tiny"),
        pytest.param("qwen2", "gpt-tiny", marks=pytest.mark.wide),
        pytest.param("t5 1.1", "t5-tiny", marks=pytest.mark.wide),
    ],
)
@pytest.mark.slow
def test_it_trains_on_resumes_without_its_source_and_exports(name, recipe, source, continued_config, tmp_path):
    theirs = publish(source, name)
    before = blankverse.train(continued_config(recipe, "optimizer.learning_rate=1e-2")).metrics
    assert before["loss"] < read_metrics(tmp_path / "run")[0]["loss"] - 0.3

    shutil.rmtree(source)
    rewind(tmp_path / "run", tmp_path / "resumed", step=4)
    blankverse.train(continued_config(recipe, "optimizer.learning_rate=1e-2", name="resumed"))
    assert repeatable(read_metrics(tmp_path / "resumed")) == repeatable(read_metrics(tmp_path / "run"))
    assert blankverse.load_config(tmp_path / "run/config.yaml") == continued_config(
        recipe, "optimizer.learning_rate=1e-2"
    )
    assert blankverse.export(tmp_path / "resumed", tmp_path / "out", verify=True).architecture == type(theirs).__name__


def test_missing_heads_are_initialized_and_listed(source, continued_config, caplog):
    theirs = publish(source, "bert", "BertModel")
    with caplog.at_level(logging.INFO, "blankverse"):
        params = blankverse.load(blankverse.train(continued_config("bert-tiny", "train.steps=0")).run_dir).params
    assert "Newly initialized: head.bias, head.dense.bias, head.dense.kernel, head.norm.bias, " in caplog.text
    assert "Left out: pooler.dense." in caplog.text
    assert params["head.dense.kernel"].std() == pytest.approx(0.02, rel=0.1)
    np.testing.assert_array_equal(
        params["backbone.embeddings.positions"], theirs.embeddings.position_embeddings.weight.detach()
    )


@pytest.mark.parametrize(("family", "objective"), [("bert", "nsp"), ("albert", "sop")])
def test_a_pair_head_is_loaded_though_the_config_names_the_masked_lm(family, objective, source, continued_config):
    """The published bert-base-uncased is stored this way."""
    theirs = publish(source, f"{family} with pairs")
    edit_config(source, architectures=[type(theirs).__name__.replace("PreTraining", "MaskedLM")])
    (text := source.parent / "sentences.jsonl").write_text('{"text": "It is here. It was not. So it is."}\n' * 400)
    config = continued_config("bert-tiny", f"objective.name={objective}", f"data.files={text}", "train.steps=0")
    params = blankverse.load(blankverse.train(config).run_dir).params
    head = theirs.cls.seq_relationship if family == "bert" else theirs.sop_classifier.classifier
    np.testing.assert_array_equal(params["pair_head.output.kernel"], head.weight.detach().T)


def test_a_decoder_takes_back_the_head_that_it_kept_beside_a_task(source, continued_config, tmp_path):
    publish(source, "llama")
    train, _ = write_task(tmp_path, "classify")
    task = ["objective.name=classify", "objective.lm_weight=0.5", f"data.files={train}", "train.steps=0"]
    tuned = blankverse.train(continued_config("llama-tiny", *task, name="tuned")).run_dir
    again = blankverse.train(continued_config("llama-tiny", "train.steps=0", f"model.init_from={tuned}")).run_dir
    np.testing.assert_array_equal(*(blankverse.load(one).params["head.table"][:VOCAB_SIZE] for one in (source, again)))


def test_another_objective_takes_a_runs_backbone_and_not_its_head(finished, source, continued_config):
    finished("mlm", "source")
    step = source / "checkpoints/8"
    run = blankverse.train(continued_config("electra-tiny", "train.steps=0", f"model.init_from={step}")).run_dir
    before, after = blankverse.load(source, step=8), blankverse.load(run)
    assert after.tokenizer.fingerprint == before.tokenizer.fingerprint
    for name in before.params.keys() & after.params.keys():
        assert np.array_equal(before.params[name], after.params[name]) == name.startswith("backbone"), name


def test_special_tokens_are_added_and_the_embeddings_grow_without_disturbing_the_model(
    source, continued_config, tmp_path, caplog
):
    theirs = publish(source, "bert untied")
    (source / "tokenizer.json").write_text(trained_pipeline("byte-level"))
    with caplog.at_level(logging.INFO, "blankverse"):
        run = blankverse.train(continued_config("bert-tiny", "train.steps=0")).run_dir
    assert "tokenizer: [CLS], [SEP], [MASK]" in caplog.text
    assert "701 to 703" in caplog.text

    blankverse.export(run, tmp_path / "out", verify=True)
    tokenizer, ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "out"), torch.arange(20)[None]
    assert tokenizer(" [MASK]")["input_ids"] == [700, 702, 701]
    with torch.no_grad():
        grown, old = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "out")(ids).logits, theirs(ids).logits
    np.testing.assert_allclose(grown[..., :VOCAB_SIZE], old, atol=1e-5)
    np.testing.assert_allclose(grown[..., -1], old.mean(-1), atol=0.05)


def test_a_model_with_no_tokenizer_takes_the_one_that_is_named(source, continued_config, tmp_path):
    publish(source, "gpt2")
    (source / "tokenizer.json").rename(tmp_path / "mine.json")
    with pytest.raises(UserError, match=r"model.init_from.*no tokenizer.*data.tokenizer"):
        blankverse.train(continued_config("gpt-tiny"))
    run = blankverse.train(
        continued_config("gpt-tiny", "train.steps=0", f"data.tokenizer={tmp_path}/mine.json")
    ).run_dir
    assert blankverse.load(run).tokenizer.special == {"<|endoftext|>": 0}


@pytest.mark.parametrize(
    ("recipe", "override", "message"),
    [
        ("gpt-tiny", "model.layers=2", "model.layers=3"),
        ("gpt-tiny", "model.activation=relu", "model.activation=gelu_tanh"),
        ("gpt-tiny", "model.preset=electra", "model.preset=gpt2"),
        ("gpt-tiny", "model.min_vocab_size=5", "model.min_vocab_size=701"),
        ("gpt-tiny", "data.seq_len=46", "model.max_positions=45. Lower"),
        ("gpt-tiny", "data.tokenizer={folder}/other.json", "other.json"),
        ("gpt-tiny", "model.init_from={folder}/gone", "no folder"),
        ("gpt-tiny", "model.init_from={folder}/cut", "transformer.ln_f.bias"),
        ("gpt-tiny", "model.stack=encoder", "model.stack=decoder"),
    ],
)
@pytest.mark.usefixtures("own_steps")
def test_a_mistake_is_refused_before_compiling_and_makes_no_run(
    recipe, override, message, source, continued_config, tmp_path, monkeypatch
):
    publish(source, "gpt2")
    shutil.copytree(source, tmp_path / "cut")
    edit_tensors(tmp_path / "cut", lambda tensors: {key: one for key, one in tensors.items() if "ln_f.bias" not in key})
    (tmp_path / "other.json").write_text(trained_pipeline("WordPiece")[:99])
    monkeypatch.setattr(jax.stages.Lowered, "compile", None)
    before = snapshot(tmp_path)
    with pytest.raises(UserError) as error:
        blankverse.train(continued_config(recipe, override.format(folder=tmp_path)))
    assert message in str(error.value)
    assert snapshot(tmp_path) == before
