import functools
import json
import math
import random
import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blankverse
from blankverse.baselines.ngram.arpa import write_arpa
from blankverse.baselines.ngram.counts import fit_ngrams
from blankverse.baselines.ngram.model import frame_documents
from blankverse.baselines.settings import Baseline, NgramSettings
from blankverse.checkpoint.metadata import RunMetadata
from blankverse.data_pipeline.tokenizers.vocabularies import count_vocabulary
from tests.data_pipeline.support import corpus_of
from tests.support import cli, read_metrics, snapshot

SMOOTHINGS = ["modified-kneser-ney", "kneser-ney", "add-k"]


def frame_lines(lines, tokenizer):
    documents = tokenizer.encode_all(lines)
    return frame_documents(np.concatenate(documents), list(map(len, documents)), tokenizer)


def fit_model(lines, kind="words", **settings):
    tokenizer = count_vocabulary(lines, kind, 10_000, ["mask"])
    return fit_ngrams(frame_lines(lines, tokenizer), tokenizer, NgramSettings(**settings))


def zipf_lines(lines, seed):
    rng, words = random.Random(seed), [f"w{rank}" for rank in range(300)]
    weights = [1 / (1 + rank) ** 1.3 for rank in range(300)]
    return [" ".join(rng.choices(words, weights, k=rng.randint(1, 12))) for _ in range(lines)]


def reference_model(lines, order, smoothing):
    """Chen and Goodman's definitions, an n-gram at a time."""
    sentences = [("<s>", *line.split(), "</s>") for line in lines]
    seen = Counter(one[at : at + n] for one in sentences for n in range(1, order + 1) for at in range(len(one) - n + 1))
    del seen["<s>",]
    size, preceded = 1 + sum(len(gram) == 1 for gram in seen), Counter(gram[1:] for gram in seen)
    counts = {gram: seen[gram] if len(gram) == order or gram[0] == "<s>" else preceded[gram] for gram in seen}

    @functools.cache
    def discounts(length):
        n = Counter(count for gram, count in counts.items() if len(gram) == length)
        if smoothing == "kneser-ney":
            return [0, 0.75, 0.75, 0.75]
        return [0, *(j - (j + 1) * n[1] / (n[1] + 2 * n[2]) * n[j + 1] / n[j] for j in (1, 2, 3))]

    def prob(history, word):
        followers = {gram[-1]: count for gram, count in counts.items() if gram[:-1] == history}
        total = sum(followers.values())
        if smoothing == "add-k":
            return (followers.get(word, 0) + 1) / (total + size)
        lower = prob(history[1:], word) if history else 1 / size
        taken = {one: discounts(len(history) + 1)[min(count, 3)] for one, count in followers.items()}
        return (followers.get(word, 0) - taken.get(word, 0) + sum(taken.values()) * lower) / total if total else lower

    return prob


def test_the_worked_bigrams():
    """With <unk>, which never occurs, the vocabulary has four words."""
    add_one, kneser_ney = (fit_model(["a b", "a b", "b b"], order=2, smoothing=one) for one in ("add-k", "kneser-ney"))
    a, b = add_one.tokenizer.encode("a b")
    ids = [a, b, add_one.tokenizer["eos"], add_one.tokenizer["unk"]]
    np.testing.assert_allclose(np.exp(add_one.next_log_probs([b]))[ids], np.array([1, 2, 4, 1]) / 8, rtol=1e-6)
    continuation = (np.array([0.25, 2.25, 0.25, 0]) + 3 * 0.75 / 4) / 5
    expected = (np.array([0, 0.25, 2.25, 0]) + 2 * 0.75 * continuation) / 4
    np.testing.assert_allclose(np.exp(kneser_ney.next_log_probs([b]))[ids], expected, rtol=1e-6)


@pytest.mark.parametrize("order", [1, 2, 4])
@pytest.mark.parametrize("smoothing", SMOOTHINGS)
def test_probabilities_follow_the_definitions(smoothing, order, caplog):
    lines, unseen = zipf_lines(400, 0), [*zipf_lines(6, 1), "w0 never w1"]
    model, prob = fit_model(lines, order=order, smoothing=smoothing), reference_model(lines, order, smoothing)
    sentences = [("<s>", *line.split(), "</s>") for line in unseen]
    expected = [prob(one[max(0, at - order + 1) : at], one[at]) for one in sentences for at in range(1, len(one))]
    np.testing.assert_allclose(np.exp(model.log_probs(frame_lines(unseen, model.tokenizer))), expected, rtol=1e-5)
    assert not caplog.records


@given(
    st.lists(st.text("abc ", min_size=1, max_size=12), min_size=1, max_size=8),
    st.text("abcd ", max_size=7),
    st.integers(1, 6),
    st.sampled_from(SMOOTHINGS),
)
def test_every_conditional_sums_to_one_and_is_the_one_that_scores(lines, text, order, smoothing):
    model = fit_model(lines, "characters", order=order, smoothing=smoothing)
    ids = [*model.tokenizer.encode(text), model.tokenizer["eos"]]
    each = np.array([model.next_log_probs(ids[:at]) for at in range(len(ids))])
    np.testing.assert_allclose(np.exp(each).sum(1), 1, rtol=1e-5)
    np.testing.assert_allclose(
        each[range(len(ids)), ids], model.log_probs(frame_lines([text], model.tokenizer)), atol=1e-5
    )


def test_a_corpus_too_small_for_discounts_says_what_it_uses(caplog):
    model = fit_model(["b b", "b b"], order=2)
    assert "2-grams" in caplog.text and "0.5, 1.0, 1.5" in caplog.text
    b = model.tokenizer.encode("b")
    lower = np.exp(model.orders[0].log_probs[b[0]])
    assert np.exp(model.next_log_probs(b)[b[0]]) == pytest.approx((1 + (1 + 1) * lower) / 4)


def arpa_scorer(path):
    """The format's own rule, in base 10."""
    header, *sections, _ = path.read_text().split("\n\n")
    entries = [[line.split("\t") for line in section.splitlines()[1:]] for section in sections]
    assert header.splitlines()[1:] == [f"ngram {n}={len(own)}" for n, own in enumerate(entries, 1)]
    table = {tuple(one[1].split(" ")): (float(one[0]), float([*one, 0][2])) for own in entries for one in own}

    def word(gram):
        return table[gram][0] if gram in table else table.get(gram[:-1], (0, 0))[1] + word(gram[1:])

    def sentence(line):
        words = ("<s>", *(one if (one,) in table else "<unk>" for one in line.split()), "</s>")
        return sum(word(words[: at + 1]) for at in range(1, len(words)))

    return sentence


def kenlm_scorer(path):
    import kenlm

    return kenlm.Model(str(path)).score


@pytest.mark.parametrize("scorer", [arpa_scorer, pytest.param(kenlm_scorer, marks=pytest.mark.wide)])
@pytest.mark.parametrize(("smoothing", "order"), [*((one, 4) for one in SMOOTHINGS), ("kneser-ney", 1)])
def test_an_arpa_file_scores_as_the_model_does(scorer, smoothing, order, tmp_path):
    model = fit_model(zipf_lines(400, 0), order=order, smoothing=smoothing)
    write_arpa(model, tmp_path / "model.arpa")
    score = scorer(tmp_path / "model.arpa")
    for line in [*zipf_lines(30, 1), "w0 never w1"]:
        expected = model.log_probs(frame_lines([line], model.tokenizer)).sum() / math.log(10)
        assert score(line) == pytest.approx(expected, rel=1e-5)


def test_a_space_is_written_as_its_code(tmp_path):
    model = fit_model(["ab ba", "a\tb"], "characters", order=3)
    write_arpa(model, tmp_path / "model.arpa")
    expected = model.log_probs(frame_lines(["a b\t"], model.tokenizer)).sum() / math.log(10)
    assert arpa_scorer(tmp_path / "model.arpa")("a <U+0020> b <U+0009>") == pytest.approx(expected, rel=1e-5)


def test_a_run_counts_all_but_its_held_out_ranges_and_scores_those_with_no_end_at_a_cut(tmp_path):
    words, run = [f"w{at // 4}" for at in range(4000)], tmp_path / "run"
    (tmp_path / "train.txt").write_text(" ".join(words))
    settings = [f"data.files={tmp_path}/train.txt", f"run.dir={run}", "data.holdout=0.2", "objective.order=1"]
    assert cli("train", "ngram-kneser-ney", *settings, "objective.smoothing=add-k", "objective.k=1").exit_code == 0
    (ranges,) = json.loads((run / "run.json").read_text())["origin"]["holdouts"].values()
    held_out = [word for start, stop in ranges for word in words[start:stop]]
    assert len(held_out) == 800 and len(ranges) > 5
    counts = Counter(words) - Counter(held_out)
    total = 3200 + 1 + 1000 + 2  # The words and one EOS, and then one for each word, EOS and the unknown word.
    expected = -np.mean([math.log((counts[word] + 1) / total) for word in held_out])
    assert read_metrics(run)[-1]["validation_loss"] == pytest.approx(expected, rel=1e-6)


def test_a_run_is_trained_scored_continued_and_exported(tmp_path):
    lines, unseen, run = (
        [*zipf_lines(400, 0), *["once upon a time"] * 9],
        [*zipf_lines(6, 1), "w0 never"],
        tmp_path / "run",
    )
    for name, own in (("train", lines), ("test", unseen)):
        (tmp_path / f"{name}.txt").write_text("\n".join(own))
    command = ["train", "ngram-kneser-ney", f"data.files={tmp_path}/train.txt", f"run.dir={run}", "data.holdout=0"]
    assert cli(*command, "objective.order=3").exit_code == 0
    before = snapshot(run / "checkpoints")
    assert cli(*command, "objective.order=3").exit_code == 0
    assert "objective.order: 3 -> 5" in cli(*command).stderr
    assert snapshot(run / "checkpoints") == before

    metrics = json.loads(cli("eval", run, "--data", tmp_path / "test.txt", "--json").stdout)
    prob, sentences = reference_model(lines, 3, SMOOTHINGS[0]), [("<s>", *one.split(), "</s>") for one in unseen]
    logs = [math.log(prob(one[max(0, at - 2) : at], one[at])) for one in sentences for at in range(1, len(one))]
    assert (metrics["tokens"], metrics["perplexity"]) == (len(logs), pytest.approx(math.exp(-np.mean(logs)), rel=1e-5))
    assert metrics["unknown_tokens"] >= 1 and "bits_per_byte" not in metrics

    written = blankverse.generate(run, "once upon")
    assert (written.text, written.finish) == (" a time", "end")
    assert cli("export", run, "--out", tmp_path / "out").exit_code == 0
    assert sum(map(arpa_scorer(tmp_path / "out/model.arpa"), unseen)) == pytest.approx(sum(logs) / math.log(10))
    assert cli("export", run, "--out", tmp_path / "out", "--overwrite").exit_code == 0
    assert list(corpus_of(tmp_path).formats) == list(corpus_of(tmp_path / "*.txt").formats)
    for mistake, message in (
        (["export", run, "--out", tmp_path / "out"], "--overwrite"),
        (["export", run, "--out", tmp_path, "--overwrite"], "exported model"),
        (["export", run, "--out", tmp_path / "new", "--verify"], "--verify.*no class"),
        (["neighbours", run, "w0"], "word vectors"),
        (["train", "bert-tiny", f"model.init_from={run}"], "ngram.*weights"),
        (["preview", "ngram-tiny"], "neural.*ngram"),
        (["train", "ngram-tiny", "model.width=24"], "model.width.*effect"),
        (["train", "ngram-tiny", "model.remat=full"], "model.remat.*effect"),
        (["train", "ngram-tiny", "data.seq_len=24"], "data.seq_len.*effect"),
        (["train", "ngram-tiny", "objective.k=2"], "objective.k.*effect"),
        ([*command, f"run.dir={tmp_path}/new", "data.min_count=9999"], "vocabulary.*empty"),
    ):
        result = cli(*mistake)
        assert (result.exit_code, bool(re.search(message, result.stderr))) == (2, True), result.stderr
    assert not (tmp_path / "new").exists()


def test_a_stored_run_opens_though_the_model_settings_that_it_ignores_had_other_defaults(tmp_path):
    (tmp_path / "train.txt").write_text("\n".join(zipf_lines(50, 0)))
    run = tmp_path / "run"
    blankverse.train(blankverse.load_config("ngram-tiny", [f"data.files={tmp_path}/train.txt", f"run.dir={run}"]))
    stored = json.loads((run / "run.json").read_text())
    stored["config"]["model"] |= {"remat": "none", "scan": True, "loss_chunk": 1024}
    assert Baseline.of(RunMetadata.from_json(stored, run).config).counts_ngrams
