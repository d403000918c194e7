import json
import logging
import os
import re
import shutil
from unittest import mock

import pytest
import tensorstore
from orbax.checkpoint import v1 as ocp

import blankverse
from blankverse import UserError
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.data_pipeline.tokenizers.trainer import train_tokenizer
from tests.support import assert_trees_close, read_metrics, repeatable, rewind, snapshot, truncate, write_corpus

# Outside pytest these go to standard error, where the trainer holds them back.
ABANDONED_READS = pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning", "ignore:coroutine .* was never awaited"
)


def test_a_finished_run_is_left_as_it_is(run, job):
    metrics, checkpoints = read_metrics(run), snapshot(run / "checkpoints")
    assert blankverse.train(job()).metrics == metrics[-1]
    assert (read_metrics(run), snapshot(run / "checkpoints")) == (metrics, checkpoints)


def test_a_copys_config_goes_on_with_the_copy(run):
    assert blankverse.load_config(run / "config.yaml").run.dir == str(run)
    assert blankverse.load_config(run / "config.yaml", ["run.dir=other"]).run.dir == "other"


def test_what_a_kill_leaves_behind_is_cleared(run, job, tmp_path):
    killed = tmp_path / "killed"
    rewind(run, killed, step=4)
    shutil.copytree(run / "checkpoints/8/params", killed / "checkpoints/8.orbax-checkpoint-tmp/params")
    os.truncate(killed / "metrics.jsonl", (killed / "metrics.jsonl").stat().st_size - 30)
    blankverse.train(job(name="killed"))
    assert repeatable(read_metrics(killed)) == repeatable(read_metrics(run))
    assert sorted(path.name for path in (killed / "checkpoints").iterdir()) == ["12", "4", "8"]


@ABANDONED_READS
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(run, job, caplog):
    metrics, params = read_metrics(run), blankverse.load(run).params
    truncate(run / "checkpoints/12")
    assert blankverse.load(run).step == 8
    with pytest.raises(UserError, match=r"step 12 .*corrupt"):
        blankverse.load(run, step=12)
    caplog.clear()

    blankverse.train(job())

    assert re.search("step 12 .*corrupt", caplog.text)
    assert "using step 8" in caplog.text
    assert repeatable(read_metrics(run)) == repeatable(metrics)
    assert_trees_close(blankverse.load(run, step=12).params, params, 0)
    assert len(list((run / "damaged").iterdir())) == 1


@ABANDONED_READS
def test_damage_in_the_second_of_two_mixed_models_costs_the_first_no_checkpoint(run, finished, corpus):
    truncate((other := finished(name="other")) / "checkpoints/12")
    figures = blankverse.evaluate(run, corpus, interpolate=other, max_tokens=50)
    expected = blankverse.evaluate(run, corpus, interpolate=other / "checkpoints/8", step=12, max_tokens=50)
    assert list(figures.values()) == list(expected.values())


@ABANDONED_READS
def test_all_checkpoints_damaged_is_an_error_and_never_a_fresh_start(run, job):
    for checkpoint in (run / "checkpoints").iterdir():
        truncate(checkpoint)
    before = snapshot(run)
    with pytest.raises(UserError, match=r"step 12 .*corrupt.*step 8 .*corrupt.*step 4 .*corrupt"):
        blankverse.train(job())
    assert snapshot(run) == before


@pytest.mark.parametrize(
    "error", [OSError(116, "Stale file handle"), ValueError("UNAVAILABLE: the network"), ValueError("a bug")], ids=str
)
def test_a_read_that_fails_with_no_sign_of_damage_costs_no_checkpoint(error, run, job, monkeypatch):
    monkeypatch.setattr(ocp, "load_checkpointables", mock.Mock(side_effect=error))
    with pytest.raises(blankverse.RunError, match=r"read.*checkpoint"):
        blankverse.train(job())
    assert RunFolder(run).saved_steps() == [4, 8, 12]
    monkeypatch.setattr(tensorstore, "open", mock.Mock(side_effect=error))
    with pytest.raises(blankverse.RunError, match=r"read.*checkpoint"):
        blankverse.load(run)


def test_a_copy_without_empty_folders_or_markers_loses_nothing(run, job, tmp_path):
    copy = tmp_path / "copy"
    for path in run.rglob("*"):
        if (
            path.is_file()
            and path.stat().st_size
            and path.name != "commit_success.txt"
            and "12" not in path.relative_to(run).parts
        ):
            (copy / path.relative_to(run)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy / path.relative_to(run))
    blankverse.train(job(name="copy"))
    assert RunFolder(copy).saved_steps() == [4, 8, 12]
    assert read_metrics(copy)[:8] == read_metrics(run)[:8]
    assert repeatable(read_metrics(copy)) == repeatable(read_metrics(run))


@pytest.mark.slow
def test_saved_on_eight_devices_it_resumes_on_two_and_loads_on_one(run, job, tmp_path, use_devices):
    use_devices(8)
    blankverse.train(job("mesh.fsdp=2", "mesh.tensor=2", name="eight"))
    rewind(tmp_path / "eight", tmp_path / "two", step=4)
    use_devices(2)
    blankverse.train(job("mesh.fsdp=2", "model.scan=false", "train.microbatches=2", name="two"))
    for line, expected in zip(read_metrics(tmp_path / "two"), read_metrics(run), strict=True):
        assert line["loss"] == pytest.approx(expected["loss"], abs=1e-4)
        assert line["tokens"] == expected["tokens"]
    name = "backbone.embeddings.tokens"
    assert abs(blankverse.load(tmp_path / "eight").params[name] - blankverse.load(run).params[name]).max() < 1e-4


def test_a_changed_setting_is_refused_with_the_difference_and_no_change_on_disk(run, job):
    before = snapshot(run)
    with pytest.raises(UserError, match=r"optimizer.learning_rate: 0.003 -> 0.5"):
        blankverse.train(job("optimizer.learning_rate=0.5"))
    assert snapshot(run) == before


def test_more_steps_are_allowed_and_the_log_says_what_that_does(run, job, caplog):
    with caplog.at_level(logging.INFO, "blankverse"):
        blankverse.train(job("train.steps=16"))
    assert re.search("train.steps.* 12 .* 16.*schedule", caplog.text)
    assert [line["step"] for line in read_metrics(run)] == list(range(1, 17))
    assert blankverse.load(run).config.train.steps == 16


def test_the_corpus_may_move_and_the_cache_may_go_but_the_text_may_not_change(run, job, corpus, tmp_path):
    moved = shutil.copy(corpus, tmp_path / "moved.jsonl")
    elsewhere = [f"data.files={moved}", f"run.cache_dir={tmp_path / 'new cache'}"]
    assert blankverse.train(job(*elsewhere, "train.steps=13")).step == 13
    write_corpus(moved, seed=1)
    with pytest.raises(UserError, match=r"other text.*data.files"):
        blankverse.train(job(*elsewhere, "train.steps=14"))


def test_a_given_tokenizer_may_be_deleted_but_not_swapped(job, tmp_path):
    path = tmp_path / "given.model"
    path.write_bytes(train_tokenizer(["the ship sailed north"], 400, []).model)
    blankverse.train(job(f"data.tokenizer={path}", "train.steps=1"))
    path.write_bytes(train_tokenizer(["a whale slept under water"], 400, []).model)
    with pytest.raises(UserError, match=r"data.tokenizer=.*trained"):
        blankverse.train(job(f"data.tokenizer={path}", "train.steps=2"))
    path.unlink()
    assert blankverse.train(job(f"data.tokenizer={path}", "train.steps=2")).step == 2
    assert blankverse.train(job(f"data.tokenizer={tmp_path / 'run'}", "train.steps=3")).step == 3


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        (["checkpoint.every=2", "checkpoint.keep=2"], [10, 12]),
        (["checkpoint.every=2", "checkpoint.keep=1", "checkpoint.keep_every=5"], [5, 10, 12]),
        (["checkpoint.every=null"], [12]),
        (["checkpoint.every=null", "checkpoint.every_minutes=1e-9", "checkpoint.keep=3"], [10, 11, 12]),
    ],
)
def test_which_checkpoints_are_kept(settings, kept, job):
    assert RunFolder(blankverse.train(job(*settings)).run_dir).saved_steps() == kept


def test_a_checkpoint_stands_alone_under_stable_names(run, tmp_path):
    shutil.copytree(run / "checkpoints/8", tmp_path / "alone/checkpoints/8")
    trained = blankverse.load(tmp_path / "alone")
    assert (trained.step, trained.config.model.width) == (8, 32)
    assert trained.tokenizer.model == (run / "tokenizer.model").read_bytes()
    assert json.loads((run / "checkpoints/8/record/data.json").read_text())["format_version"] == 2
    assert trained.params["backbone.decoder.layers.attention.query.kernel"].shape == (2, 32, 32)
    optimizer = ocp.metadata(run / "checkpoints/8", checkpointable_name="optimizer").metadata
    assert set(optimizer) == {
        "adamw.count",
        *(f"adamw.{moment}.{name}" for moment in ("mu", "nu") for name in trained.params),
    }
