"""Masking by word. The oracles are the papers' procedures, one row and one word at a time."""

import math

import jax
import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from blankverse.data_pipeline.tokenizers.json_model import JsonTokenizer
from blankverse.data_pipeline.tokenizers.trainer import train_tokenizer
from blankverse.errors import UserError
from blankverse.models.context import Context
from blankverse.objectives.masked import selection
from tests.huggingface.support import BOOK, json_tokenizer
from tests.objectives.test_mlm import originals
from tests.support import Rig, random_documents, random_params, uneven_rows

LENGTH = 40
CASES = st.tuples(st.integers(0, 10**6), st.floats(0.05, 1), st.floats(0.2, 1))


def rows_of_words(seed, rate, density):
    """Also each row's texts, as lists of words, which are lists of columns."""
    rng = np.random.default_rng(seed)
    is_text = np.pad(rng.random((5, LENGTH - 2)) < 0.9, ((0, 0), (1, 1)))
    words, texts = selection.RowWords(rng.random(is_text.shape) < density, is_text), [[] for _ in is_text]
    for row, column in zip(*np.nonzero(is_text), strict=True):
        if not is_text[row, column - 1]:
            texts[row].append([])
        if words.starts[row, column]:
            texts[row][-1].append([])
        texts[row][-1][-1].append(int(column))
    return words, (rate * is_text.sum(axis=1)).astype(int), rng.random((2, *is_text.shape)), texts


def onward(texts):
    """For each column, the words from its own to the end of its text."""
    return {column: text[at:] for text in texts for at, word in enumerate(text) for column in word}


def columns(grid):
    return [set(np.flatnonzero(row).tolist()) for row in grid]


@given(CASES)
def test_whole_words_are_berts(case):
    words, budgets, (draws, _), rows = rows_of_words(*case)
    expected = [set() for _ in rows]
    for chosen, texts, budget, own in zip(expected, rows, budgets, draws, strict=True):
        for word in sorted((word for text in texts for word in text), key=lambda word: own[word[0]]):
            chosen.update(word if len(chosen) + len(word) <= budget else ())
    assert columns(selection.select_words(words, budgets, draws)) == expected


@given(CASES)
def test_ngrams_are_alberts(case):
    words, budgets, (draws, size_draws), rows = rows_of_words(*case)
    expected = [set() for _ in rows]
    for chosen, texts, budget, own, sizes in zip(expected, rows, budgets, draws, size_draws, strict=True):
        firsts = sorted((word[0] for text in texts for word in text), key=own.item)
        for first, draw in zip(firsts, sizes, strict=False):
            gram = onward(texts)[first][: 1 if draw < 6 / 11 else 2 if draw < 9 / 11 else 3]
            while len(chosen) + sum(map(len, gram)) > budget:
                gram.pop()
            taken = {column for word in gram for column in word}
            chosen.update(() if taken & chosen else taken)
    assert columns(selection.select_ngrams(words, budgets, draws, size_draws, 3)) == expected


@given(CASES)
def test_spans_are_spanberts(case):
    words, budgets, (draws, size_draws), rows = rows_of_words(*case)
    sizes, expected = selection.span_sizes(size_draws[:, : max(1, budgets.max())], 0.2, 10), [set() for _ in rows]
    for chosen, texts, budget, own, own_sizes in zip(expected, rows, budgets, draws, sizes, strict=True):
        for anchor, size in zip(sorted(onward(texts), key=own.item), own_sizes, strict=False):
            if anchor in chosen:
                continue
            for column in [column for word in onward(texts)[anchor][:size] for column in word]:
                if len(chosen) < budget:
                    chosen.add(column)
        assert len(chosen) == budget
    assert columns(selection.select_spans(words, budgets, draws, sizes)) == expected


def test_span_lengths_are_renormalised_and_not_clamped():
    sizes = selection.span_sizes((np.arange(10**6) + 0.5) / 10**6, 0.2, 10)
    assert (sizes.mean(), (sizes == 1).mean()) == pytest.approx((3.7971, 0.2241), abs=1e-4)


def test_a_span_has_one_fate_and_the_budget_is_rounded_up():
    rig = Rig("mlm", "objective.masking=span", "data.seq_len=128", "train.batch_size=2000")
    batch = rig.batch([random_documents([126], seed) for seed in range(2000)])
    assert set(batch["scored"].sum(axis=1)) == {20}
    masked = np.take_along_axis(batch["inputs"], batch["selected"], 1) == rig.tokenizer["mask"]
    assert (masked[:, 1:] == masked[:, :-1])[np.diff(batch["selected"]) == 1].all()
    assert masked.mean() == pytest.approx(0.8, abs=0.02)


def with_tokenizer(tokenizer, *settings, objective="mlm"):
    rig = Rig(objective, *settings)
    rig.tokenizer = tokenizer.with_special(rig.objective.special_tokens)
    rig.host = rig.objective.host_half(rig.tokenizer)
    return rig


@pytest.mark.parametrize("masking", ["word", "ngram", "nth-word"])
@pytest.mark.parametrize("kind", ["WordPiece", "byte-level", "unigram", "SentencePiece"])
def test_every_kind_of_tokenizer_masks_a_word_whole_or_not_at_all(kind, masking):
    tokenizer = train_tokenizer(BOOK.splitlines(), 700, ()) if kind == "SentencePiece" else json_tokenizer(kind)
    rig = with_tokenizer(tokenizer, f"objective.masking={masking}", "data.seq_len=256", "train.batch_size=40")
    words = [word for word in BOOK.split() if word.isascii() and word.isalpha()][:60]
    texts = ["".join(word + separator for word, separator in zip(words, "  \n" * 20, strict=True)).strip()] * 40
    ids = rig.tokenizer.encode(texts[0])
    # A word's last token is found by encoding the text up to its end.
    ends = [len(rig.tokenizer.encode(texts[0][: len(" ".join(words[: at + 1]))])) for at in range(len(words))]
    rig.loader([ids]).check()
    batch, long_words = rig.batch([[ids]] * 40), 0
    for selected, scored in zip(batch["selected"], batch["scored"], strict=True):
        for start, stop in zip([0, *ends], ends, strict=False):
            pieces = [at for at in range(start, stop) if rig.tokenizer.token_texts[ids[at]].strip()]
            chosen = np.isin(np.array(pieces) + 1, selected[scored])
            assert chosen.all() or not chosen.any()
            long_words += len(pieces) > 1 and chosen.all()
    assert long_words > 40


def test_a_tokenizer_that_hides_its_words_is_refused():
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(97 + at): at for at in range(26)}, []))
    letters.decoder = tokenizers.decoders.Fuse()
    rig = with_tokenizer(JsonTokenizer.from_pipeline(letters, {}, {}), "objective.masking=word")
    with pytest.raises(UserError, match="masking=word"):
        rig.loader([np.arange(26)]).check()


def test_text_without_words_is_refused():
    rig = with_tokenizer(json_tokenizer("byte-level"), "objective.masking=span")
    with pytest.raises(UserError, match=r"masking=span.*space"):
        rig.loader([rig.tokenizer.encode("日本語" * 99)]).check()


def test_five_epochs_of_every_fifth_word_delete_each_word_once():
    tokenizer = json_tokenizer("WordPiece")
    rig = with_tokenizer(tokenizer, "objective.masking=nth-word", "data.seq_len=160", "train.batch_size=1")
    loader = rig.loader([rig.tokenizer.encode("the object , a class . " * 25)])
    batches = [loader.batch(step).arrays for step in range(1, 6)]
    assert [batch["scored"].sum() for batch in batches] == [20] * 5
    deleted = np.sort(np.concatenate([batch["selected"][batch["scored"]] for batch in batches]))
    assert deleted.tolist() == [at + 1 for at in range(150) if at % 3 < 2]


def test_static_masks_come_round_again_and_differ_between_rows():
    loader = Rig("mlm", "objective.copies=3", "train.batch_size=2").loader([np.tile(np.arange(30), 2)[:58]])
    epochs = [loader.batch(step).arrays for step in range(1, 8)]
    by_length = [[one["inputs"][row].tolist() for row in np.argsort(one["segments"].sum(axis=1))] for one in epochs]
    assert by_length[:4] == by_length[3:] and len({str(one) for one in by_length}) == 3
    assert epochs[0]["selected"][0].tolist() != epochs[0]["selected"][1].tolist()
    assert sorted(map(str, originals(epochs[0]))) == sorted(map(str, originals(epochs[1])))


def test_the_boundary_of_a_span_is_its_two_unselected_neighbours():
    rig = Rig("sbo", "objective.rate=0.5", "objective.boundary_targets=4", "train.batch_size=50")
    batch = rig.loader(random_documents(range(1, 60))).batch(1).arrays
    for row, slot in zip(*np.nonzero(batch["scored"]), strict=True):
        others = np.setdiff1d(np.arange(32), batch["selected"][row][batch["scored"][row]])
        at = batch["selected"][row, slot]
        before, after = others[others < at].max(), others[others > at].min()
        assert (batch["before"][row, slot], batch["after"][row, slot]) == (before, after)
        assert batch["segments"][row, before] == batch["segments"][row, after] == batch["segments"][row, at]
        assert batch["boundary_scored"][row, slot] == (at - before <= 4)
    assert batch["boundary_scored"].sum() < batch["scored"].sum()


def test_the_boundary_head_reads_no_state_inside_a_span_and_uniform_loss_is_twice_ln_v():
    rig = Rig("sbo")
    batch, params = rig.batch(uneven_rows(rig)), random_params(rig.steps.abstract_model)
    model, hidden = (
        rig.steps.abstract_model.bind(jax.device_put(params)),
        np.random.default_rng(0).normal(size=(8, 32, 32)),
    )
    read = jax.jit(jax.grad(lambda x: model.head_losses(x, batch, Context()).terms["sbo"]))(hidden).any(axis=-1)
    for row, scored in enumerate(batch["scored"]):
        assert set(np.flatnonzero(read[row])) == {*batch["before"][row][scored], *batch["after"][row][scored]}
    uniform = rig.evaluate(jax.tree.map(np.zeros_like, params), batch)["loss"]
    assert uniform == pytest.approx(2 * math.log(len(rig.tokenizer)), abs=1e-5)
