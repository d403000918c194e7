"""Runs on several sources, and runs that branch from another's checkpoint. All share one compiled step."""

import json
import shutil

import numpy as np
import pytest

import blankverse
from blankverse import UserError
from blankverse.checkpoint.metadata import RunMetadata
from blankverse.data_pipeline.sampling.shuffle import RowOrder
from blankverse.objectives.registry import Objective
from blankverse.trainer.inputs import open_inputs
from blankverse.trainer.resume import Parent, branch_point
from tests.data_pipeline.support import write_megatron
from tests.support import (
    Rig,
    assert_trees_close,
    cli,
    random_params,
    read_metrics,
    repeatable,
    rewind,
    short_run,
    tiny_config,
    uneven_rows,
    write_corpus,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, corpus):
    """A source of each kind: text, a prepared store and a Megatron pair."""
    folder = tmp_path_factory.mktemp("mixture")
    for seed, name in enumerate(("stored", "other", "new"), 1):
        write_corpus(folder / f"{name}.jsonl", seed=seed)
    cli("tokenizer", "train", corpus, "--vocab-size", 420, "--out", folder / "tokenizer")
    cli("prepare", folder / "stored.jsonl", "--tokenizer", folder / "tokenizer", "--out", folder / "store")
    write_megatron(folder / "pair", [[[300 + number] * 40 + [1]] for number in range(9)])
    return folder


@pytest.fixture(scope="module")
def mixed(folder, corpus):
    def config(run, *overrides):
        sources = {
            "text": {"files": str(corpus), "weight": 5},
            "store": {"files": str(folder / "store"), "weight": 2.9},
            "pair": {"files": str(folder / "pair"), "weight": 0.1, "holdout": 0},
        }
        mixture = ["data.files=null", f"data.sources={json.dumps(sources)}", "data.stages.9={text: 0, pair: 2.9}"]
        others = [f"data.validation.other.files={folder}/other.jsonl", "log.every=3", "optimizer.schedule=inverse_sqrt"]
        settings = [one for one in short_run(corpus, run) if not one.startswith("data.vocab_size")]
        return tiny_config("causal", *settings, *mixture, *others, *overrides)

    return config


@pytest.fixture
def parent(mixed, folder):
    """Finished, with checkpoints at steps 4, 8 and 12."""
    if not (folder / "parent").exists():
        blankverse.train(mixed(folder / "parent"))
    return folder / "parent"


def test_the_log_has_each_sources_epochs_and_loss_and_each_sets_validation(parent, mixed):
    inputs = open_inputs(Objective.of(mixed(parent)), None)
    loader, sources = (
        inputs.loader,
        np.stack([inputs.at(step).loader.batch(step).arrays["row_sources"] for step in range(1, 13)]),
    )
    logged = {line["step"]: line for line in read_metrics(parent)}
    assert list(logged) == [1, 3, 6, 8, 9, 12]
    for since, step in zip([0, *logged], logged, strict=False):
        for index, name in enumerate(["pair", "store", "text"]):
            assert logged[step][f"epoch/{name}"] == (sources[:step] == index).sum() / len(loader.train_rows[name])
            assert (f"loss/{name}" in logged[step]) == (sources[since:step] == index).any()
    assert np.bincount(sources[8:].ravel(), minlength=3).tolist() == [16, 16, 0]

    store, text, other = (logged[12][f"validation_loss/{name}"] for name in ("store", "text", "other"))
    assert min(store, text) < logged[12]["validation_loss"] < max(store, text)
    assert "validation_loss/pair" not in logged[12]
    assert len({store, text, other}) == 3


def test_a_sources_loss_is_that_of_its_rows_alone_on_any_mesh():
    sources = "data.sources={a: {files: a}, b: {files: b}, c: {files: c}}"
    split, alone = Rig("mlm", sources, "train.microbatches=2", "mesh.fsdp=2", "mesh.tensor=2", devices=4), Rig("mlm")
    params, rows, owners = (
        random_params(alone.steps.abstract_model),
        uneven_rows(alone),
        np.array([0, 1, 1, 2, 0, 0, 1, 1]),
    )
    totals, counts = split.gradient_and_sums(params, alone.batch(rows) | {"row_sources": owners})[1].by_source["mlm"]
    for source in (0, 1):
        own = alone.batch([row if owner == source else [] for row, owner in zip(rows, owners, strict=True)])
        assert totals[source] / counts[source] == pytest.approx(alone.evaluate(params, own)["loss"], rel=1e-5)
    assert (totals[2], counts[2]) == (0, 0)


def test_a_mixture_resumes_between_two_logs_as_if_it_had_never_stopped(parent, mixed, tmp_path):
    rewind(parent, tmp_path / "killed", step=4)
    blankverse.train(mixed(tmp_path / "killed"))
    assert repeatable(read_metrics(tmp_path / "killed")) == repeatable(read_metrics(parent))


def test_a_branch_that_changes_nothing_ends_as_its_parent_did_and_outlives_it(parent, mixed, tmp_path):
    shutil.copytree(parent, tmp_path / "parent")
    branch = [f"run.branch_from={tmp_path}/parent/checkpoints/4"]
    blankverse.train(mixed(tmp_path / "branch", *branch, "train.steps=7"))
    shutil.rmtree(tmp_path / "parent")
    last = blankverse.train(mixed(tmp_path / "branch", *branch)).metrics
    assert [line["step"] for line in read_metrics(tmp_path / "branch")] == [5, 6, 7, 8, 9, 12]
    assert repeatable([last]) == repeatable(read_metrics(parent)[-1:])
    assert_trees_close(blankverse.load(tmp_path / "branch").params, blankverse.load(parent).params, 0)


def test_a_run_in_blocks_resumes_and_branches_in_the_order_that_its_record_has(mixed, tmp_path, monkeypatch):
    blocks = ["data.block_rows=2", "data.open_blocks=16"]
    blankverse.train(mixed(tmp_path / "run", *blocks))
    orders = json.loads((tmp_path / "run/run.json").read_text())["origin"]["orders"]
    assert {"block_rows": 2, "lanes": 16} in orders.values()
    rewind(tmp_path / "run", tmp_path / "killed", 4)
    monkeypatch.setattr(RowOrder, "choose", lambda *_: RowOrder())  # As if a later release chose otherwise.
    resumed = blankverse.train(mixed(tmp_path / "killed", *blocks, "data.read_ahead_mib=0"))
    branch = blankverse.train(mixed(tmp_path / "branch", *blocks, f"run.branch_from={tmp_path}/run/checkpoints/4"))
    assert repeatable([resumed.metrics, branch.metrics]) == 2 * repeatable(read_metrics(tmp_path / "run")[-1:])
    with pytest.raises(UserError, match=r"data.block_rows: 2 -> 1"):
        blankverse.train(mixed(tmp_path / "killed", *blocks, "data.block_rows=1"))


def test_a_branch_cools_down_from_where_the_rate_stood_and_each_source_goes_on(parent, mixed, folder, corpus, tmp_path):
    mixture = [
        *("data.stages=null", "data.sources.text=null", "data.sources.pair=null"),
        *(f"data.sources.renamed.files={corpus}", f"data.sources.new.files={folder}/new.jsonl"),
        "data.sources.store.weight=2",
    ]
    cooldown = ["optimizer.schedule=cooldown", "optimizer.final_ratio=0", "train.steps=16", "log.every=1"]
    config = mixed(tmp_path / "branch", f"run.branch_from={parent}", *mixture, *cooldown)
    blankverse.train(config)
    before, after = read_metrics(parent)[-1], read_metrics(tmp_path / "branch")
    rates = [line["learning_rate"] / before["learning_rate"] for line in after]
    assert rates == pytest.approx([0.75, 0.5, 0.25, 0])
    loader = open_inputs(Objective.of(config), None).loader
    for old, new, rows in (("text", "renamed", 8), ("store", "store", 16), (None, "new", 8)):
        gained = after[-1][f"epoch/{new}"] - before.get(f"epoch/{old}", 0)
        assert gained * len(loader.train_rows[new]) == pytest.approx(rows)
    assert after[0]["tokens"] > before["tokens"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("run.branch_from={parent}/checkpoints/5", "run.branch_from=.*4, 8, 12"),
        ("train.steps=12", "train.steps=12.*step 12"),
        ("data.seq_len=64", "run.branch_from: data.seq_len=64.*positions"),
        ("data.sources.text.weight=9", "data.stages.13.text=9"),
        ("optimizer.name=adafactor", "optimizer.name"),
        ("data.sources.text.holdout=0.1", "data.holdout.* text "),
        ("data.sources.twin.files={folder}/stored.jsonl", "store.*twin"),
    ],
)
def test_a_branch_that_could_not_go_on_exactly_is_refused(override, message, parent, mixed, folder, tmp_path):
    overrides = [f"run.branch_from={parent}", "train.steps=20", override.format(parent=parent, folder=folder)]
    with pytest.raises(UserError, match=message):
        blankverse.train(mixed(tmp_path / "branch", *overrides))
    assert not (tmp_path / "branch").exists()


def test_a_branch_previews_its_own_steps_and_warns_of_a_source_with_new_text(parent, folder, tmp_path):
    job = [parent / "config.yaml", f"run.dir={tmp_path}/branch", f"run.branch_from={parent}/checkpoints/8"]
    own = cli("preview", parent / "config.yaml", "--step", 9, "--json").stdout
    assert cli("preview", *job, "--json").stdout == own
    assert "step 9" in cli("preview", *job, "--step", 8).stderr
    shown = cli("preview", *job, f"data.sources.store.files={folder}/new.jsonl")
    assert "warning: store " in shown.stderr
    assert "Step 9, row 1 of 8, from " in shown.stdout


def test_megatron_files_alone_need_their_tokenizer_named(job, folder):
    with pytest.raises(UserError, match=r"Megatron.*data.tokenizer"):
        blankverse.train(job(f"data.files={folder}/pair"))


def test_a_run_notices_an_edit_outside_a_pairs_sample_but_lets_the_pair_move(job, folder, tmp_path):
    def config(name, *overrides):
        return job(f"data.files={tmp_path / name}", f"data.tokenizer={folder}/tokenizer", *overrides)

    def resume(stored, name):
        return open_inputs(Objective.of(config(name)), RunMetadata.from_json(stored, tmp_path)).loader

    write_megatron(tmp_path / "pair", [[[300] * 2000]])
    inputs = open_inputs(Objective.of(config("pair")), None)
    record = RunMetadata(config("pair"), inputs.tokenizer, inputs.loader.source_keys, inputs.loader.mixture.origin)
    stored = json.loads(json.dumps(record.to_json()))
    for suffix in (".bin", ".idx"):
        shutil.copy2(tmp_path / f"pair{suffix}", tmp_path / f"moved{suffix}")
    assert resume(stored, "moved").source_keys == record.sources

    write_megatron(tmp_path / "pair", [[[300] * 1000 + [301] + [300] * 999]])
    with pytest.raises(UserError, match=r"Megatron.*run.branch_from="):
        resume(stored, "pair")
    branch = open_inputs(Objective.of(config("pair")), None, Parent(tmp_path, record, branch_point(record, 3))).loader
    assert branch.mixture.cursors_after(3) == {"": 3 * branch.batch_size}
    # Release 0.1.0 stored no version.
    old = stored | {"format_version": 1, "origin": {"step": 0, "rows": 0, "cursors": {}, "learning_rate": 0.0}}
    assert resume(old, "pair").mixture.origin.versions == branch.mixture.origin.versions != record.origin.versions


def test_a_store_evaluates_as_its_text_does(parent, folder):
    scores = [blankverse.evaluate(parent, folder / name) for name in ("store", "stored.jsonl")]
    assert scores[0] == scores[1]
