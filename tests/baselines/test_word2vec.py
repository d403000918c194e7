import json
import math
import random
import re

import numpy as np
import pytest
from gensim.models import KeyedVectors
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

import blankverse
from blankverse.baselines.settings import Word2VecSettings
from blankverse.baselines.word2vec.batches import CenterBatcher, keep_probabilities
from blankverse.baselines.word2vec.descent import EmbeddingTables, build_huffman_paths, sgd_step
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.data_pipeline.sampling.shuffle import RowOrder
from tests.support import cli, raw_rows, read_metrics, repeatable, rewind, snapshot

COUNTS = np.array([0, 40, 20, 10, 10, 5, 3, 1])


def make_batch_arrays(documents, seq_len=40, **settings):
    batcher = CenterBatcher(Word2VecSettings(**{"subsample": 0, **settings}), COUNTS, seq_len)
    return batcher.make_batch(raw_rows(batcher.row_shape, documents)).arrays


def reference_step(tables, batch, rate, paths, is_cbow):
    """The C code's loop, but that a noise word drawn twice for one example has the same vector both times."""
    ids, segments, radii = (batch[name].ravel() for name in ("ids", "segments", "radii"))
    (inputs, outputs), losses = (np.array(one, float) for one in tables), []
    for at in np.flatnonzero(segments):
        reach = range(max(0, at - radii[at]), min(len(ids), at + radii[at] + 1))
        near = [ids[other] for other in reach if other != at and segments[other] == segments[at]]
        targets = [(ids[at], 1), *((one, 0) for one in batch["noise"].reshape(len(ids), -1)[at] if one != ids[at])]
        if paths is not None:
            targets = [(node, sign > 0) for node, sign in zip(*(one[ids[at]] for one in paths), strict=True) if sign]
        for words in [near] if is_cbow and near else [[one] for one in near]:
            hidden, old_outputs, loss = inputs[words].mean(0), outputs.copy(), 0
            for row, label in targets:
                prob = expit(hidden @ old_outputs[row])
                loss -= math.log(prob if label else 1 - prob)
                outputs[row] += rate * (label - prob) * hidden
                np.add.at(inputs, words, rate * (label - prob) * old_outputs[row])
            losses.append(loss)
    return inputs, outputs, [sum(losses), len(losses)]


@pytest.mark.parametrize("output", ["negative", "hierarchical"])
@pytest.mark.parametrize("is_cbow", [True, False], ids=["cbow", "skipgram"])
def test_a_step_is_the_c_codes(is_cbow, output):
    rng = np.random.default_rng(0)
    rows = [[rng.integers(0, 8, length) for length in row] for row in ([17, 1, 22], [9], [40])]
    batch, paths = (
        make_batch_arrays(rows, window=3, output=output),
        build_huffman_paths(COUNTS) if output == "hierarchical" else None,
    )
    tables = EmbeddingTables(*rng.normal(0, 0.5, (2, 9, 6)).astype(np.float32))
    *expected, expected_sums = reference_step(tables, batch, 0.05, paths, is_cbow)
    step = sgd_step.lower(tables, batch, 0.05, paths, window=3, is_cbow=is_cbow).compile()
    assert "xla_cpu_small_call" in step.as_text()
    assert not re.search(r"f32\[9,6\]\S* copy\(", step.as_text()), "its cost would grow with the vocabulary"
    updated, sums = step(tables, batch, 0.05, paths)
    np.testing.assert_allclose(updated, expected, atol=1e-5)
    np.testing.assert_allclose(sums, expected_sums, rtol=1e-5)
    assert np.array_equal(updated.inputs[8], tables.inputs[8])


@given(st.lists(st.integers(0, 50), min_size=2, max_size=30).filter(lambda counts: np.count_nonzero(counts) > 1))
def test_the_trees_probabilities_sum_to_one_and_its_codes_are_shortest(counts):
    counts, rng = np.array(counts), np.random.default_rng(0)
    nodes, signs = build_huffman_paths(counts)
    probs = np.where(signs, expit(signs * rng.normal(size=len(counts))[nodes]), 1).prod(1)
    assert probs[counts > 0].sum() == pytest.approx(1)
    # Huffman's cost is the sum of what is merged.
    left, cost = sorted(counts[counts > 0]), 0
    while len(left) > 1:
        cost, left = cost + sum(left[:2]), sorted([sum(left[:2]), *left[2:]])
    assert counts @ np.abs(signs).sum(1) == cost


def test_subsampling_windows_and_noise_have_their_distributions():
    assert keep_probabilities(np.array([100, 899, 1, 0]), 1e-3)[[0, 2, 3]] == pytest.approx([0.11, 1, 0])
    batch = make_batch_arrays([[np.arange(8).repeat(2500)]] * 4, 20_000, subsample=0.02)
    kept = batch["segments"] > 0
    np.testing.assert_allclose(np.bincount(batch["ids"][kept]) / 10_000, keep_probabilities(COUNTS, 0.02), atol=0.02)
    used = [np.mean(batch["radii"][kept] >= distance) for distance in range(1, 7)]
    np.testing.assert_allclose(used, [1, 0.8, 0.6, 0.4, 0.2, 0], atol=0.01)
    noise = np.bincount(batch["noise"][kept].ravel())
    np.testing.assert_allclose(noise / noise.sum(), COUNTS**0.75 / (COUNTS**0.75).sum(), atol=0.004)
    assert noise[0] == 0
    assert set(make_batch_arrays([[np.ones(40, int)]], dynamic_window=False)["radii"].ravel()) == {5}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A word such as k2r0 has the neighbours of its kind and those of its rank, so analogies hold."""
    folder, rng = tmp_path_factory.mktemp("word2vec"), random.Random(0)
    pairs = [(rng.randrange(4), rng.randrange(3)) for _ in range(6000)]
    (folder / "text.txt").write_text("".join(f"kind{k} k{k}r{r} rank{r}\n" for k, r in pairs))
    settings = [f"data.files={folder}/text.txt", "data.split=line", "data.holdout=0.1", "objective.width=12"]
    settings += ["objective.subsample=0", "objective.epochs=4", "train.batch_size=4", "log.every=1"]
    settings += ["checkpoint.every=5", "checkpoint.keep=null"]
    assert cli("train", "skipgram-tiny", *settings, f"run.dir={folder}/run").exit_code == 0
    return folder / "run", settings


def test_a_run_learns_and_resumes_exactly(trained, tmp_path):
    run, settings = trained
    unbroken = read_metrics(run)
    assert unbroken[-1]["epoch"] == 4 and unbroken[-1]["tokens"] == 4 * 16_200
    assert unbroken[-1]["validation_loss"] < 0.6 * 6 * math.log(2)
    assert unbroken[0]["learning_rate"] == 0.025 == pytest.approx(1e4 * unbroken[-1]["learning_rate"])
    rewind(run, tmp_path / "resumed", step=10)
    assert "from step 10" in cli("train", "skipgram-tiny", *settings, f"run.dir={tmp_path}/resumed").stdout
    assert repeatable(read_metrics(tmp_path / "resumed")) == repeatable(unbroken)
    assert np.array_equal(blankverse.load(tmp_path / "resumed").vectors, blankverse.load(run).vectors)
    assert cli("train", "skipgram-tiny", *settings, "objective.epochs=5", f"run.dir={tmp_path}/resumed").exit_code == 0
    assert read_metrics(tmp_path / "resumed")[-1]["epoch"] == pytest.approx(5.1, abs=0.1)  # Whole steps.
    assert blankverse.evaluate(run, run.parent / "text.txt")["loss"] == pytest.approx(unbroken[-1]["loss"], rel=0.05)


def test_a_resumed_run_keeps_what_it_was_told_to_keep(trained, tmp_path):
    def kept(*overrides):
        settings = [one for one in trained[1] if not one.startswith(("checkpoint.", "objective.epochs"))]
        config = blankverse.load_config(
            "cbow-tiny", [*settings, "checkpoint.every=1", f"run.dir={tmp_path}", *overrides]
        )
        return RunFolder(blankverse.train(config).run_dir).saved_steps()

    assert kept("train.steps=5", "checkpoint.keep=4", "checkpoint.keep_every=2") == [2, 3, 4, 5]
    assert kept("train.steps=12") == [2, 4, 6, 8, 9, 10, 11, 12]
    assert kept("train.steps=15", "checkpoint.keep=1", "checkpoint.keep_every=7") == [2, 4, 6, 8, 10, 12, 14, 15]


@pytest.mark.parametrize("recipe", ["cbow-tiny", "ngram-tiny"])
def test_a_baseline_leaves_another_tools_folder_alone(recipe, trained, tmp_path):
    (tmp_path / "run.json").write_text('{"tool": "other"}')
    before, result = snapshot(tmp_path), cli("train", recipe, trained[1][0], f"run.dir={tmp_path}")
    assert (result.exit_code, "run.json" in result.stderr, snapshot(tmp_path)) == (2, True, before)


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_keeps_its_order_when_a_new_one_would_have_blocks(trained, tmp_path, monkeypatch, version):
    run, settings = trained
    rewind(run, tmp_path / "resumed", step=10)
    stored = json.loads((run / "run.json").read_text()) | {"format_version": version}
    if version == 1:
        del stored["origin"]["orders"], stored["origin"]["legacy_sources"], stored["sha256"]
        stored["config"]["model"] |= {"remat": "none", "scan": True, "loss_chunk": 1024}
    (tmp_path / "resumed/run.json").write_text(json.dumps(stored))
    monkeypatch.setattr(RowOrder, "choose", lambda *_: RowOrder(2, 16))
    assert cli("train", "skipgram-tiny", *settings, f"run.dir={tmp_path}/resumed").exit_code == 0
    resumed, unbroken = (repeatable(read_metrics(one)) for one in (tmp_path / "resumed", run))
    if version == 1:  # That format validates on other rows, which the compatibility tests cover.
        del resumed[-1]["validation_loss"], unbroken[-1]["validation_loss"]
    assert resumed == unbroken


def test_gensim_reads_both_exports_and_finds_the_same_neighbours_and_analogies(trained, tmp_path):
    run, questions = trained[0], tmp_path / "questions.txt"
    assert cli("export", run, "--out", tmp_path / "out").exit_code == 0
    ours = blankverse.load(run)
    for name, binary in (("vectors.txt", False), ("vectors.bin", True)):
        theirs = KeyedVectors.load_word2vec_format(tmp_path / "out" / name, binary=binary)
        assert theirs.index_to_key == ours.words and np.array_equal(theirs.vectors, ours.vectors)
    nearest = json.loads(cli("neighbours", run, "K0r1", "k1r0", "--minus", "k0r0", "--json").stdout)
    assert nearest == pytest.approx(dict(theirs.most_similar(["k0r1", "k1r0"], ["k0r0"])), abs=1e-5)
    assert next(iter(nearest)) == "k1r1"

    rng = random.Random(0)
    true = [f"k{a}r0 K{a}R2 k{b}r0 k{b}r2" for a in range(4) for b in range(4) if a != b]
    others = [" ".join(rng.sample(ours.words, 4)) for _ in range(200)]
    questions.write_text("\n".join([": true", *true, ": others", *others, "k0r0 k0r1 k1r0 unheard"]))
    metrics = json.loads(cli("eval", run, "--data", questions, "--analogies", "--json").stdout)
    assert metrics["accuracy"] == pytest.approx(theirs.evaluate_word_analogies(questions)[0])
    assert (metrics["accuracy/true"], metrics["questions"], metrics["left_out"]) == (1, 212, 1)


def test_mistakes_are_named(trained, tmp_path):
    (run, settings), bad = trained, tmp_path / "bad.txt"
    bad.write_text(": one\na b c d\n\na b c\n")
    for command, message in (
        (["neighbours", run, "rank7"], r"rank7.* 19 .*rank\w+\?"),
        (["neighbours", run, "zzz"], "zzz.*data.min_count"),
        (["eval", run, "--data", bad, "--analogies"], "bad.txt, line 4: .*analogy"),
        (["eval", run, "--data", bad], "known words"),
        (["generate", run], "blankverse neighbours"),
        (["train", "cbow-tiny", *settings, f"run.dir={run}"], "other settings"),
        (["train", "cbow-tiny", "optimizer.weight_decay=0"], "optimizer.weight_decay.*effect"),
    ):
        result = cli(*command)
        assert (result.exit_code, bool(re.search(message, result.stderr))) == (2, True), result.stderr
