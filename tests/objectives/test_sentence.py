"""Pairs and RoBERTa's formats. Here a token's id is its place in the corpus, so any row can be traced to its source."""

import math

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blankverse
from blankverse.configs.data import UNNAMED, DataConfig
from blankverse.data_pipeline.loader import Loader
from blankverse.data_pipeline.sentences import DocumentEncoder
from blankverse.data_pipeline.stores.manifest import store_in_memory
from blankverse.errors import UserError
from tests.huggingface.support import json_tokenizer
from tests.objectives.test_mlm import originals
from tests.objectives.test_selection import with_tokenizer
from tests.support import Rig, random_params, snapshot, uneven_rows

FIRST_ID = 1000


class Corpus:
    def __init__(self, documents):
        """Each is the lengths of its sentences."""
        sentences = np.concatenate(documents)
        self.owner = np.repeat(np.arange(len(documents)), [sum(one) for one in documents])
        self.opens = np.isin(np.arange(sentences.sum() + 1), np.cumsum([0, *sentences]))
        ids = np.split(FIRST_ID + np.arange(len(self.owner)), np.flatnonzero(np.diff(self.owner)) + 1)
        self.store = store_in_memory(ids, 2**20, self.opens[:-1])

    def loader(self, rig, holdout=0):
        return Loader(DataConfig(holdout=holdout), {UNNAMED: self.store}, rig.host, batch_size=64, seed=0)

    def epoch(self, rig, held_out=0):
        loader = self.loader(rig, abs(held_out))
        windows = (loader.validation_rows if held_out > 0 else loader.train_rows)[""]
        indices = np.arange(len(windows))
        return rig.host.make_batch(windows.read(indices, indices, 0))


def examples(rig, batch):
    """The texts between the special tokens of each segment, as places in the corpus; and its label or None."""
    arrays = batch.arrays
    for row, ids in enumerate(originals(arrays)):
        scored = arrays.get("pair_scored", np.zeros((row + 1, 0), bool))[row]
        labels = {arrays["pair_starts"][row, at]: arrays["pair_labels"][row, at] for at in np.flatnonzero(scored)}
        for segment in range(1, arrays["segments"][row].max() + 1):
            own = np.flatnonzero(arrays["segments"][row] == segment)
            assert (ids[own[0]], ids[own[-1]]) == (rig.tokenizer["cls"], rig.tokenizer["sep"])
            seps = np.flatnonzero(ids[own] == rig.tokenizer["sep"])
            texts = [ids[own][start + 1 : stop] - FIRST_ID for start, stop in zip([0, *seps], seps, strict=False)]
            assert all(len(text) and (np.diff(text) == 1).all() for text in texts)
            if "types" in arrays:
                assert arrays["types"][row, own].tolist() == (np.arange(len(own)) > seps[0]).tolist()
            yield texts, labels.get(own[0])


def prose(seed=0, documents=60, sentences=(2, 30), lengths=(3, 12)):
    rng = np.random.default_rng(seed)
    return Corpus([rng.integers(*lengths, rng.integers(*sentences)) for _ in range(documents)])


DOCUMENTS = st.lists(st.lists(st.integers(1, 25), min_size=1, max_size=8), min_size=2, max_size=8)
FORMATS = {
    name: Rig("mlm", f"objective.format={name}")
    for name in ("doc-sentences", "full-sentences", "segment-pair", "sentence-pair")
}


@pytest.mark.parametrize("name", FORMATS)
@given(DOCUMENTS)
def test_a_format_has_every_token_once_and_cuts_only_sentences_that_cannot_move(name, documents):
    corpus, rig = Corpus(documents), FORMATS[name]
    batch = corpus.epoch(rig)
    found = [texts for texts, _ in examples(rig, batch)]
    seen = np.concatenate([text for texts in found for text in texts])
    assert (np.diff(seen) > 0).all() and len(seen) + batch.counters.get("dropped_tokens", 0) == len(corpus.owner)
    assert name == "sentence-pair" or len(seen) == len(corpus.owner)
    for texts in found:
        assert all(len(set(corpus.owner[text])) == 1 for text in texts)
        assert all(corpus.opens[text[0]] or not corpus.opens[max(0, text[0] - 4) : text[0]].any() for text in texts)
        assert name == "full-sentences" or len(set(corpus.owner[np.concatenate(texts)])) == 1
        assert name != "sentence-pair" or not any(corpus.opens[text[1:]].any() for text in texts)
    assert name != "full-sentences" or batch.arrays["segments"].max() == 1


TASKS = [
    Rig(task, f"objective.format={name}", f"objective.lone_sentences={lone}")
    for task in ("nsp", "sop")
    for name in ("segment-pair", "sentence-pair")
    for lone in ("unlabelled", "negative")
]


@given(DOCUMENTS, st.sampled_from(TASKS))
def test_every_label_is_true(documents, rig):
    corpus, settings = Corpus(documents), rig.objective.settings
    for texts, label in examples(rig, corpus.epoch(rig)):
        assert len(texts) == (1 if label is None else 2)
        is_same_document = corpus.owner[texts[0][0]] == corpus.owner[texts[-1][-1]]
        if label == 0:
            assert is_same_document and texts[0][-1] < texts[1][0]
            assert rig.config.objective.name == "sop" or texts[0][-1] + 1 == texts[1][0]
        elif label == 1 and is_same_document:
            assert rig.config.objective.name == "sop" and texts[1][-1] < texts[0][0]
        elif label == 1:
            assert rig.config.objective.name == "nsp" or settings.lone_sentences == "negative"


def test_unswapping_a_negative_gives_contiguous_text_and_nothing_is_lost():
    rig, corpus = Rig("sop", "data.seq_len=64", "objective.sentence_slack=12"), prose()
    batch = corpus.epoch(rig)
    in_order = [text for texts, label in examples(rig, batch) for text in texts[:: -1 if label else 1]]
    assert np.concatenate(in_order).tolist() == list(range(len(corpus.owner)))
    assert batch.counters == {"dropped_tokens": 0}


@pytest.mark.parametrize("task", ["nsp", "sop"])
def test_the_form_of_a_pair_does_not_give_its_label_away(task):
    rig, corpus = Rig(task, "data.seq_len=96", "objective.sentence_slack=10"), prose(documents=1500, lengths=(4, 24))
    forms = {0: [], 1: []}
    for texts, label in examples(rig, corpus.epoch(rig)):
        edges = [corpus.opens[at] for text in texts for at in (text[0], text[-1] + 1)]
        forms.get(label, []).append([*edges, *(len(text) / 50 for text in texts)])
    assert len(forms[1]) / (len(forms[0]) + len(forms[1])) == pytest.approx(0.5, abs=0.03)
    assert np.mean(forms[0], axis=0)[3] < {"nsp": 0.9, "sop": 0.99}[task], "some sentences are cut"
    np.testing.assert_allclose(np.mean(forms[1], axis=0), np.mean(forms[0], axis=0), atol=0.04)


def test_under_sop_a_cut_sentence_that_the_pair_needs_gets_a_partner_that_is_cut_too():
    rig, corpus = Rig("sop", "objective.sentence_slack=1"), prose(lengths=(20, 28))
    edges = [
        [corpus.opens[[text[0], text[-1] + 1]].tolist() for text in texts]
        for texts, label in examples(rig, corpus.epoch(rig))
        if label is not None and min(map(len, texts)) > 1
    ]
    assert len(edges) > 100 and np.mean([first == second for first, second in edges]) > 0.95
    assert np.mean(edges) < 0.5


@pytest.mark.parametrize("task", ["nsp", "sop"])
def test_spacing_does_not_show_which_text_opens_or_ends_its_document(task):
    rig = with_tokenizer(json_tokenizer("byte-level"), "data.seq_len=64", "train.batch_size=64", objective=task)
    documents, starts = DocumentEncoder(rig.tokenizer, None)(["The object is. The class is.\n\nThe name is."] * 300)
    stores = {UNNAMED: store_in_memory(documents, len(rig.tokenizer), starts)}
    batch = Loader(DataConfig(holdout=0), stores, rig.host, batch_size=64, seed=0).batch(1).arrays
    ids, checked = originals(batch), 0
    for row, pair in zip(*np.nonzero(batch["pair_scored"]), strict=True):
        own = ids[row][batch["segments"][row] == batch["segments"][row, batch["pair_starts"][row, pair]]]
        texts = rig.tokenizer.render(own[1:]).split("[SEP]")[:2]
        assert all(text == text.rstrip() for text in texts)
        checked += sum(text.startswith(" The") for text in texts)
        assert not any(text.startswith("The") for text in texts)
    assert checked > 200


@pytest.mark.parametrize("task", ["nsp", "sop"])
def test_if_lone_sentences_are_negatives_label_one_has_rate_half_of_one_plus_their_share(task):
    rig, corpus = (
        Rig(task, "objective.lone_sentences=negative"),
        prose(documents=3000, sentences=(1, 4), lengths=(4, 8)),
    )
    unlabelled = [label is None for _, label in examples(rig, corpus.epoch(Rig(task)))]
    labels = [label for _, label in examples(rig, corpus.epoch(rig))]
    assert None not in labels and 0.3 < np.mean(unlabelled) < 0.7
    assert np.mean(labels) == pytest.approx((1 + np.mean(unlabelled)) / 2, abs=0.02)


def test_training_never_borrows_held_out_text_and_validation_borrows_from_the_whole_source():
    rig, corpus = Rig("nsp", "objective.negative_share=1"), Corpus([[5] * 30, [5] * 200])
    (ranges,) = corpus.loader(rig, 500).mixture.origin.holdouts.values()
    held_out = np.concatenate([np.arange(*bounds) for bounds in ranges])
    trained = [text for texts, _ in examples(rig, corpus.epoch(rig, -500)) for text in texts]
    assert not np.isin(np.concatenate(trained), held_out).any()
    borrowed = [texts[1] for texts, label in examples(rig, corpus.epoch(rig, 500)) if label]
    assert len(borrowed) > 10 and not np.isin(np.concatenate(borrowed), held_out).all()


def test_short_pairs_are_made_as_often_as_asked():
    counts = []
    for share in (0, 0.5):
        rig = Rig("nsp", "data.seq_len=128", f"objective.short_share={share}")
        counts.append(prose(documents=3, sentences=(2000, 2001)).epoch(rig).arrays["pair_scored"].sum(axis=1).mean())
    assert counts == pytest.approx([1, 1.5], abs=0.07)


@pytest.mark.parametrize(
    ("task", "documents", "reason"),
    [
        ("nsp", [[5] * 99], "data.split=paragraph"),
        ("nsp", [[9]] * 99, "100%.*alone"),
        ("sop", [[9]] * 99, "100%.*alone"),
        ("sop", [[300] * 9] * 9, "data.seq_len"),
        ("nsp", [[5] * 600, [3000]] * 4, "boundaries.*data.sentences"),
    ],
)
def test_a_corpus_that_would_make_no_real_pairs_is_refused(task, documents, reason):
    with pytest.raises(UserError, match=reason):
        Corpus(documents).loader(Rig(task)).check()
    Corpus([[5] * 99]).loader(Rig("sop")).check()


def test_a_slack_of_half_a_row_is_refused():
    with pytest.raises(UserError, match=r"objective\.sentence_slack=40 .*data\.seq_len=64.* 30\."):
        Rig("sop", "data.seq_len=64", "objective.sentence_slack=40")


def test_the_refusal_comes_before_the_run_folder_is_made(job, corpus, tmp_path):
    with pytest.raises(UserError, match=r"pairs.*data.sentences"):
        blankverse.train(job(f"data.files={corpus}", objective="nsp"))
    assert not snapshot(tmp_path)


def test_uniform_loss_is_ln_v_plus_ln_two():
    rig = Rig("nsp")
    figures = rig.evaluate(
        jax.tree.map(np.zeros_like, random_params(rig.steps.abstract_model)), rig.batch(uneven_rows(rig))
    )
    assert figures["loss"] == pytest.approx(math.log(len(rig.tokenizer)) + math.log(2), abs=1e-5)
