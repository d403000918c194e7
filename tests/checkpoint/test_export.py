"""Exporting a run as a Hugging Face folder."""

import functools
import itertools
import json
import tracemalloc

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from orbax.checkpoint import v1 as ocp

import blankverse
from blankverse import UserError
from blankverse.models.context import Context
from blankverse.models.parameters import AbstractModel
from blankverse.objectives.registry import Objective
from tests.huggingface.support import stored_tensors
from tests.support import cli, read_metrics, snapshot

export_unverified = functools.partial(blankverse.export, verify=False)


@pytest.mark.parametrize("objective", ["causal", "mlm", "rtd", "span"])
def test_a_run_exports_verifies_and_works_in_transformers(objective, finished, tmp_path):
    out = tmp_path / "new/folder"
    result = blankverse.export(finished(objective), out)

    assert result.step == 12
    assert 0 <= result.logit_difference < 1e-4
    assert bool(result.dropped) == (objective == "rtd")
    expected = {"README.md", "blankverse_manifest.json", "config.json", "model.safetensors"}
    expected |= {"tokenizer.json", "tokenizer_config.json"}
    if objective != "rtd":
        expected.add("blankverse.json")
    if objective in ("causal", "span"):
        expected.add("generation_config.json")
    assert {path.name for path in out.iterdir()} == expected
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


@pytest.mark.parametrize(
    ("objective", "setting"),
    [("mlm", "objective.rate=0.4"), pytest.param("span", "objective.density=0.3", marks=pytest.mark.wide)],
)
def test_an_export_and_its_own_export_are_scored_with_the_runs_settings(objective, setting, job, corpus, tmp_path):
    run = blankverse.train(job(setting, "train.steps=1", objective=objective)).run_dir
    out = export_unverified(export_unverified(run, tmp_path / "first").out, tmp_path / "out").out
    (tmp_path / "a.jsonl").write_text('{"question": "the ship", "choices": ["sailed", "slept"], "answer": 0}')

    def scores(model):
        cli("choose", model, "--data", tmp_path / "a.jsonl", "--predictions", tmp_path / "chosen.jsonl")
        return blankverse.evaluate(model, corpus, ["train.batch_size=8"]), (tmp_path / "chosen.jsonl").read_text()

    assert scores(out) == scores(run)


def test_any_kept_step_exports_and_no_other(run, tmp_path):
    assert export_unverified(run, tmp_path / "early", step=4).step == 4
    weights = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "early").get_input_embeddings().weight.detach()
    )
    np.testing.assert_array_equal(
        weights, blankverse.load(run, step=4).params["backbone.embeddings.tokens"][: len(weights)]
    )
    with pytest.raises(UserError, match=r"step 5.*4, 8, 12"):
        export_unverified(run, tmp_path / "other", step=5)
    with pytest.raises(UserError, match="no checkpoint"):
        export_unverified(tmp_path, tmp_path / "other")


def test_a_bucket_is_not_taken_for_a_folder_of_that_name(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r"--out.*gs://"):
        export_unverified(run, "gs://bucket/model")
    assert not (tmp_path / "gs:").exists()


@pytest.mark.wide
def test_a_model_that_reads_the_time_is_not_scored_without_it(job, prose):
    with pytest.raises(UserError, match="language model"):
        blankverse.evaluate(blankverse.train(job("train.steps=1", objective="sedd")).run_dir, prose, pseudo=True)


def test_bfloat16_shards_have_an_index_and_hold_the_rounded_weights(run, tmp_path):
    export_unverified(run, tmp_path / "whole")
    result = blankverse.export(run, tmp_path / "out", dtype="bf16", shard_size="10kB", verify=True)

    whole, index = (
        stored_tensors(tmp_path / "whole"),
        json.loads((tmp_path / "out/model.safetensors.index.json").read_text()),
    )
    assert (
        set(index["weight_map"].values())
        == set(result.weight_files)
        == {path.name for path in (tmp_path / "out").glob("*.safetensors")}
    )
    assert len(result.weight_files) > 5
    assert index["metadata"]["total_size"] == 2 * sum(tensor.numel() for tensor in whole.values())
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype="auto").state_dict()
    assert all(torch.equal(loaded[name], tensor.bfloat16()) for name, tensor in whole.items())
    export_unverified(run, tmp_path / "out", overwrite=True)
    assert snapshot(tmp_path / "out").keys() == {
        tmp_path / "out" / path.name for path in (tmp_path / "whole").iterdir()
    }


@pytest.mark.slow
def test_an_export_holds_about_one_shard_and_not_the_model(job, tmp_path):
    run = blankverse.train(job("model.width=128", "model.layers=16", "train.steps=1")).run_dir
    export_unverified(run, tmp_path / "warm")
    tracemalloc.start()
    try:
        export_unverified(run, tmp_path / "out", shard_size="1MB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (tmp_path / "warm/model.safetensors").stat().st_size > 12e6
    assert 0.5e6 < peak < 3e6


def test_a_checkpoint_from_any_mesh_exports_the_same(run, job, tmp_path, use_devices):
    use_devices(8)
    blankverse.train(job("mesh.fsdp=4", "mesh.tensor=2", f"model.init_from={run}", "train.steps=0", name="sharded"))
    for name in ("run", "sharded"):
        export_unverified(tmp_path / name, tmp_path / f"{name}-hf")
    assert (tmp_path / "run-hf/model.safetensors").read_bytes() == (
        tmp_path / "sharded-hf/model.safetensors"
    ).read_bytes()


def test_the_card_gives_that_steps_metrics_and_no_path(run, tmp_path):
    export_unverified(run, tmp_path / "out", step=8)
    card, metrics = huggingface_hub.ModelCard.load(tmp_path / "out/README.md"), read_metrics(run)
    assert (card.data.library_name, card.data.pipeline_tag) == ("transformers", "text-generation")
    for row in (
        "Objective | `causal`",
        f"Tokens seen | {metrics[7]['tokens']:,}",
        "Steps | 8 of 12",
        f"`loss` | {metrics[7]['loss']:.4f}",
        f"`validation_loss` | {metrics[5]['validation_loss']:.4f}",
        "Validation step | 6",
    ):
        assert f"| {row} |" in card.text
    assert tmp_path.name not in card.content


def test_electras_generator_exports_on_request(run, finished, tmp_path):
    trained = blankverse.load(finished("rtd", "electra"))
    result = blankverse.export(tmp_path / "electra", tmp_path / "out", part="generator", verify=True)

    ids = np.arange(300, 320)[None]
    batch = {"inputs": ids, "segments": np.ones_like(ids), "positions": ids - 300, "selected": ids - 300}
    model = AbstractModel(Objective.of(trained.config).device_half(trained.vocab_size)).bind(trained.params)
    ours = model.generator(batch, model.backbone.embeddings, Context()).dense()
    theirs = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "out")(torch.tensor(ids)).logits
    assert result.architecture == "ElectraForMaskedLM"
    np.testing.assert_allclose(ours, theirs.detach(), atol=1e-4)
    with pytest.raises(UserError, match=r"part.*generator"):
        export_unverified(run, tmp_path / "other", part="generator")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "--dtype int8"),
        ({"shard_size": "big"}, "--shard-size big"),
        ({"shard_size": 0}, "--shard-size 0"),
        ({"public": True}, "--public.*--push"),
    ],
)
def test_a_bad_option_is_refused(options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        export_unverified(tmp_path / "run", tmp_path / "out", **options)


@pytest.mark.parametrize(
    ("objective", "architecture", "dropped"),
    [
        ("nsp", "BertForPreTraining", set()),
        pytest.param("sop", "BertForPreTraining", set(), marks=pytest.mark.wide),
        pytest.param("sbo", "BertForMaskedLM", {"boundary"}, marks=pytest.mark.wide),
        pytest.param("plm", "XLNetLMHeadModel", set(), marks=pytest.mark.wide),
        pytest.param("ul2", "T5ForConditionalGeneration", set(), marks=pytest.mark.wide),
        pytest.param("prefix", "T5ForConditionalGeneration", set(), marks=pytest.mark.wide),
    ],
)
def test_each_objective_leaves_as_its_class_and_comes_back_as_itself(
    objective, architecture, dropped, finished, tmp_path
):
    result = blankverse.export(finished(objective), tmp_path / "out", verify=True)
    assert (result.architecture, {name.partition(".")[0] for name in result.dropped}) == (architecture, dropped)
    assert blankverse.load(result.out).config.objective.name == objective.replace("sbo", "mlm")
    if objective == "plm":
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
        padded = tokenizer(["the", "the the the"], ["ship", "ship"], padding=True)
        tokens = tokenizer.convert_ids_to_tokens(padded["input_ids"][0])
        assert [tokens[0], *tokens[-2:]] == ["<pad>", "[SEP]", "[CLS]"] and tokens.count("[CLS]") == 1
        assert [key for key, _ in itertools.groupby(padded["token_type_ids"][1])] == [0, 1, 2]


def test_either_sentence_head_is_scored_on_either_task_from_a_run_or_its_export(finished, prose, tmp_path):
    run = finished("nsp")
    out = export_unverified(run, tmp_path / "out").out
    for task, overrides in (("nsp", []), ("sop", ["objective.name=sop"])):
        of_run, of_export = (blankverse.evaluate(model, prose, overrides) for model in (run, out))
        assert f"{task}_accuracy" in of_run and of_export == pytest.approx(of_run, abs=1e-6)


@pytest.mark.wide
def test_a_class_with_no_place_for_the_sentence_head_leaves_it_out(job, tmp_path):
    run = blankverse.train(job("model.preset=roberta", "train.steps=1", objective="nsp")).run_dir
    result = blankverse.export(run, tmp_path / "out", verify=True)
    assert result.architecture == "RobertaForMaskedLM" and "pair_head.pooler.kernel" in result.dropped


@pytest.mark.slow
def test_a_prefix_decoder_exports_only_when_asked_and_its_card_warns(job, tmp_path):
    run = blankverse.train(job(objective="prefix decoder")).run_dir
    with pytest.raises(UserError, match=r"prefix decoder.*--as-causal"):
        export_unverified(run, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert blankverse.export(run, tmp_path / "out", as_causal=True, verify=True).architecture == "GPT2LMHeadModel"
    assert "**Warning.** This is a prefix decoder" in (tmp_path / "out/README.md").read_text()


@pytest.mark.slow
def test_a_disentangled_discriminator_leaves_with_its_offsets_added_and_its_generator_without(job, tmp_path):
    run = blankverse.train(job(objective="disentangled rtd")).run_dir
    saved = ocp.load(run / "checkpoints/12", checkpointable_name="params")
    shared, offsets = np.asarray(saved["backbone.embeddings.tokens"]), np.asarray(saved["offsets.tokens"])
    assert np.abs(offsets).max() > 1e-3
    for part, expected in ((None, shared + offsets), ("generator", shared)):
        out = blankverse.export(run, tmp_path / str(part), part=part, verify=True).out
        table = stored_tensors(out)["electra.embeddings.word_embeddings.weight"].numpy()
        np.testing.assert_array_equal(table, expected[: len(table)])
    continued = blankverse.train(job(f"model.init_from={run}", "train.steps=0", objective="mlm", name="mlm")).run_dir
    table = blankverse.load(continued).params["backbone.embeddings.tokens"]
    np.testing.assert_array_equal(table[:400], (shared + offsets)[:400])
