"""A run never loses a checkpoint that it was told to keep, and never writes over a file that it did not make."""

import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import blankverse
from blankverse import RunError, UserError
from blankverse.checkpoint import run_paths
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.storage.files import check_writable, staged_folder
from blankverse.trainer.compilation_cache import CheckedCache
from tests.support import (
    ONE_QUICK_DEVICE,
    assert_trees_close,
    cli,
    read_metrics,
    repeatable,
    short_run,
    snapshot,
    tiny_config,
)

ENDLESS = "optimizer.schedule=inverse_sqrt", "optimizer.warmup=2"


def flip_a_bit(checkpoint, tree="params"):
    files = (path for path in (checkpoint / tree).rglob("*") if path.is_file())
    largest = max(files, key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)


@pytest.mark.parametrize("tree", ["params", "optimizer"])
def test_a_resume_skips_a_checkpoint_with_a_flipped_bit(tree, run, job, finished):
    flip_a_bit(run / "checkpoints/12", tree)
    blankverse.train(job())
    unbroken = finished(name="unbroken")
    assert [path.name[:3] for path in (run / "damaged").iterdir()] == ["12-"]
    assert repeatable(read_metrics(run)) == repeatable(read_metrics(unbroken))
    assert_trees_close(blankverse.load(run).params, blankverse.load(unbroken).params, 0)


def test_an_export_never_holds_a_flipped_bit(run, tmp_path):
    flip_a_bit(run / "checkpoints/12")
    with pytest.raises(UserError, match="checksum"):
        blankverse.export(run, tmp_path / "out", step=12, verify=False)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run"]
    assert blankverse.export(run, tmp_path / "out", verify=False).step == 8


def test_a_changed_digit_in_the_metadata_is_noticed(run, job):
    text = (run / "run.json").read_text()
    (run / "run.json").write_text(text.replace('"seed": 0', '"seed": 1'))
    with pytest.raises(UserError, match=r"run\.json.*checksum"):
        blankverse.train(job("run.seed=1"))
    shutil.copy(run / "checkpoints/4/record/data.json", run / "run.json")
    assert blankverse.train(job()).step == 12


@pytest.mark.parametrize("name", ["a[1]", "a\\b", "a.__lock", "logs:", "a\udcffb"], ids=ascii)
def test_a_path_that_cannot_hold_checkpoints_is_refused_before_anything_is_written(name, job, tmp_path, monkeypatch):
    (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / name)
    with pytest.raises(UserError, match=r"checkpoints.*path contains"):
        blankverse.train(job("run.dir=run"))
    assert not list((tmp_path / name).iterdir())


def test_every_other_character_works_in_a_run_path(job, tmp_path):
    name = "] a*?#%20{x}$'\"é\n=,;&[ "
    for steps in (4, 12):
        run = blankverse.train(job(*ENDLESS, f"train.steps={steps}", name=name)).run_dir
    assert RunFolder(run).saved_steps() == [4, 8, 12]
    assert blankverse.export(run, tmp_path / "out", verify=False).step == 12


def test_a_run_that_was_moved_to_such_a_path_is_not_called_corrupt(run, job, tmp_path):
    params = blankverse.load(run).params
    moved = run.rename(tmp_path / "[old]")
    assert_trees_close(blankverse.load(moved).params, params, 0)
    with pytest.raises(UserError, match=r"checkpoints.*path contains"):
        blankverse.train(job(f"run.branch_from={moved}/checkpoints/4"))
    with pytest.raises(UserError, match=r"checkpoints.*path contains"):
        blankverse.load(moved.rename(tmp_path / "a\\b"))


def test_an_old_checkpoint_outlives_a_new_one_that_cannot_be_read(run, job, tmp_path, monkeypatch):
    monkeypatch.setattr(run_paths, "_reject_match", lambda *_: None)
    moved = run.rename(tmp_path / "[old]")
    shutil.rmtree(moved / "checkpoints/12")
    with pytest.raises(RunError, match=r"write.*checkpoint"):
        blankverse.train(job("checkpoint.keep=1", name="[old]"))
    assert np.isfinite(next(iter(blankverse.load(moved, step=8).params.values()))).all()


def test_what_a_run_was_told_to_keep_stays(corpus, tmp_path):
    def kept(*overrides):
        settings = [one for one in short_run(corpus, tmp_path / "run") if not one.startswith("checkpoint.")]
        config = tiny_config("causal", *settings, *ENDLESS, "checkpoint.every=1", *overrides)
        return RunFolder(blankverse.train(config).run_dir).saved_steps()

    assert kept("train.steps=5", "checkpoint.keep=4", "checkpoint.keep_every=2") == [2, 3, 4, 5]
    assert kept("train.steps=10") == [2, 4, 6, 7, 8, 9, 10]
    assert kept("train.steps=16", "checkpoint.keep=1", "checkpoint.keep_every=7") == [2, 4, 6, 7, 8, 10, 14, 16]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("run.json", '{"tool": "another"}'),
        ("run.json", '{"format_version": 1}'),
        (".lock", "held by another tool"),
        ("checkpoints/500/model.pt", "weights"),
        ("metrics.jsonl", "{}"),
        ("config.yaml", "extends: gpt-tiny"),
    ],
)
@pytest.mark.parametrize("has_lock", [False, True])
def test_a_folder_with_another_tools_file_is_refused(name, content, has_lock, job, tmp_path):
    (tmp_path / "run" / name).parent.mkdir(parents=True)
    if has_lock:
        (tmp_path / "run/.lock").touch()
    (tmp_path / "run" / name).write_text(content)
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match=r"run.dir=.*overwrite"):
        blankverse.train(job())
    assert snapshot(tmp_path) == before


def test_a_file_that_the_user_put_in_a_run_survives_a_resume(run, job):
    (run / "tokenizer.json").write_text("mine")
    blankverse.train(job())
    assert (run / "tokenizer.json").read_text() == "mine"


def test_a_report_replaces_only_a_report_and_holds_no_text_unless_asked(run, tmp_path):
    page = tmp_path / "page.html"
    for flags, has_text in (([], False), (["--samples"], True)):
        assert cli("report", run, "--out", page, *flags).exit_code == 0
        assert ("whale" in page.read_text()) == has_text
    page.write_text("<!doctype html>mine")
    assert cli("report", run, "--out", page).exit_code == 2
    assert page.read_text() == "<!doctype html>mine"


@pytest.mark.parametrize("name", ["tokenizer/vocab.txt", "results.json", "report.html"])
def test_a_study_leaves_the_files_in_its_folder_alone(name, corpus, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(json.dumps({"mine": 1}))
    before = snapshot(tmp_path)
    result = cli("compare", "gpt-tiny", f"data.files={corpus}", "--flops", 1e12, "--out", tmp_path, "--dry-run")
    assert result.exit_code == 2 and name.partition("/")[0] in result.stderr
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("inputs", ["data", "data/*.jsonl", "data/new.jsonl", "."])
def test_an_output_never_joins_the_inputs(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="the inputs"):
        check_writable(tmp_path / "data/new.jsonl", "--predictions", "", [inputs])
    check_writable(tmp_path / "data/new.jsonl", "--predictions", "", ["data/*.tsv", "other"])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_killed_writer_leaves_no_draft_for_good(number, tmp_path):
    script = f"""if True:
        import os, pathlib, sys
        from blankverse.storage.files import staged_folder
        with staged_folder(pathlib.Path(sys.argv[1]), "--out") as draft:
            (draft / "half").touch()
            os.kill(os.getpid(), {int(number)})
    """
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "out[1]"]).returncode != 0
    assert len(list(tmp_path.iterdir())) == (number == signal.SIGKILL)
    with staged_folder(tmp_path / "out[1]", "--out"):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["out[1]"]


def test_a_draft_that_is_being_written_is_not_cleared(tmp_path):
    with staged_folder(tmp_path / "out", "--out", replace=True) as first:
        (first / "file").write_text("first")
        with staged_folder(tmp_path / "out", "--out"):
            pass
    assert (tmp_path / "out/file").read_text() == "first"


@pytest.mark.parametrize("corrupt", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:-1] + b"?"])
def test_a_corrupt_cache_entry_is_a_miss_and_is_written_again(corrupt, tmp_path):
    cache = CheckedCache(tmp_path / "compiled")
    cache.put("step", b"program" * 20)
    (entry,) = (tmp_path / "compiled").iterdir()
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert cache.get("step") is None
    cache.put("step", b"program")
    assert cache.get("step") == b"program"


def test_jax_repairs_a_truncated_entry_of_the_compilation_cache(tmp_path):
    script = """if True:
        import jax, pathlib, sys
        from blankverse.trainer.compilation_cache import use_compilation_cache
        use_compilation_cache(sys.argv[1])
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        hits = []
        jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))
        for attempt in range(3):
            jax.clear_caches()
            assert jax.jit(lambda: jax.lax.iota(int, 3))().tolist() == [0, 1, 2]
            print(sum(hits))
            if attempt == 0:
                (entry,) = pathlib.Path(sys.argv[1], "compiled").iterdir()
                entry.write_bytes(entry.read_bytes()[:100])
    """
    environment = os.environ | ONE_QUICK_DEVICE
    result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, env=environment)
    assert result.stdout.split() == ["0", "0", "1"] and "Warning" not in result.stderr
