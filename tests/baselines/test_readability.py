import json
import math
import shutil
import socket
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from blankverse.baselines.readability.cloze import ClozeSettings, find_word_spans
from blankverse.baselines.readability.formulas import TextStatistics, is_familiar
from blankverse.baselines.readability.ladder import ScoredText
from blankverse.baselines.readability.shannon import GameResult, compute_entropies, play
from blankverse.cli import app
from blankverse.errors import UserError
from tests.support import cli


@given(st.lists(st.integers(0, 4), min_size=3, max_size=60))
def test_entropies_are_those_of_the_texts_counts(symbols):
    def conditional(order):
        text = [None, *symbols]
        grams = [tuple(text[at - order + 1 : at + 1]) for at in range(max(1, order - 1), len(text))]
        whole, before = Counter(grams), Counter(gram[:-1] for gram in grams)
        return -np.mean([math.log2(whole[gram] / before[gram[:-1]]) for gram in grams])

    assert compute_entropies(np.array(symbols), 5, 3) == pytest.approx(
        [math.log2(5), *map(conditional, (1, 2, 3))], abs=1e-9
    )


@pytest.mark.parametrize(
    ("guesses", "bounds"), [(range(1, 28), (4.7549, 4.7549)), ([1, 1], (0, 0)), ([1, 1, 2, 3], (1.1887, 1.5))]
)
def test_shannons_bounds(guesses, bounds):
    assert GameResult.of(np.array(guesses))[2:] == pytest.approx(bounds, abs=1e-4)


def test_a_repeated_guess_counts_once_and_the_answer_is_never_shown():
    keys, shown = iter("xxyc" + "e" + "z"), set()
    assert list(play("abcdef", [2, 4, 5], 3, lambda before, _: shown.add(before) or next(keys, ""))) == [3, 1]
    assert shown == {"ab", "bcd", "cde"}


@pytest.fixture(scope="module")
def markov(tmp_path_factory):
    """Each of four letters is followed by the next or the one after, three times to one; and a model of that."""
    folder = tmp_path_factory.mktemp("markov")
    steps = np.random.default_rng(0).choice([1, 2], 40_000, p=[0.75, 0.25])
    (folder / "text.txt").write_text("".join(np.array(list("ABcd"))[steps.cumsum() % 4]))
    letters = ["data.kind=letters", "data.min_count=1", "data.holdout=0.1", f"run.dir={folder}/run"]
    assert cli("train", "ngram-tiny", f"data.files={folder}/text.txt", *letters).exit_code == 0
    return folder / "text.txt", folder / "run"


def test_the_ladder_reaches_a_known_sources_entropy(markov, tmp_path):
    result = json.loads(cli("ladder", markov[0], "--model", markov[1], "--plot", tmp_path / "a.svg", "--json").stdout)
    assert (result["characters"], result["held_out"]) == (40_000, 4000)
    expected = [math.log2(27), 2, 0.8113, 0.8113]
    assert [rung["counted"] for rung in result["rungs"][:4]] == pytest.approx(expected, abs=0.01)
    assert [rung["bits"] for rung in result["rungs"]] == pytest.approx([*expected, 0.8113], abs=0.03)
    assert "trigram" in ElementTree.parse(tmp_path / "a.svg").getroot().itertext()
    assert "but 4,000" in cli("ladder", markov[0], "--model", markov[1], "--held-out", 5000).stderr
    assert "bits_per_byte" not in cli("eval", markov[1], "--data", markov[0]).stdout  # It has lost the capitals.
    assert "cannot encode" in cli("ladder", markov[0], "--model", markov[1], "--alphabet", "characters").stderr


def test_the_ladder_scores_only_what_a_run_held_out_even_of_a_copy_of_its_text(markov, tmp_path):
    (ranges,) = json.loads((markov[1] / "run.json").read_text())["origin"]["holdouts"].values()
    held_out = {at for bounds in ranges for at in range(*bounds)}

    def scored(*files, count=None):
        text = ScoredText.read(list(map(str, files)), (), "letters", count, [markov[1]])
        return set(np.flatnonzero(text.is_scored).tolist())

    assert scored(markov[0]) == scored(shutil.copy(markov[0], tmp_path)) == held_out
    some = scored(markov[0], count=900)
    assert len(some) == 900 and some < held_out and max(some) - min(some) > 20_000
    (tmp_path / "other.txt").write_text("abcd" * 100)
    assert scored(tmp_path / "other.txt") == set(range(360, 400))
    with pytest.raises(UserError, match="held out"):
        scored(markov[0], tmp_path / "other.txt")


def test_a_model_and_a_person_play_the_game(markov):
    game = json.loads(cli("guess", markov[0], "--model", markov[1], "--json").stdout)
    assert game["shares"][:2] == pytest.approx([0.75, 0.25], abs=0.02)
    assert (game["lower"], game["upper"]) == pytest.approx((0.5, 0.8113), abs=0.04)
    person = CliRunner().invoke(app, ["guess", str(markov[0]), "--rounds", "5", "--json"], input="A?bcd\n" * 9)
    assert json.loads(person.stdout)["characters"] == 5


def test_the_formulas_and_their_counts_need_no_network(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it looked for a host"))
    worked = TextStatistics(20, 1.5, 10)
    assert (worked.flesch, worked.dale_chall) == pytest.approx((59.635, 6.2075))
    assert TextStatistics(20, 1.5, 5).dale_chall == pytest.approx(0.7895 + 0.992)
    assert TextStatistics.of("The dogs were running home.\nThey chased a quantum rabbit!") == (5, 1.3, 10)
    assert all(map(is_familiar, ["babies", "stopped", "baking", "boy's", "happier", "12"]))
    assert not any(map(is_familiar, ["sediment", "ontologies", "ing"]))


def test_a_word_keeps_its_marks_and_a_contraction_is_passed_over():
    text = "हिन्दी भाषा, 'don't' nai\u0308ve 日本 x2"
    assert [text[start:stop] for start, stop in find_word_spans(text)] == [
        "हिन्दी",
        "भाषा",
        "nai\u0308ve",
        "日",
        "本",
        "x2",
    ]


@pytest.mark.parametrize("seed", [None, 3])
def test_every_fifth_word_is_deleted_and_the_offsets_cover_each_once(seed):
    deletions = ClozeSettings(seed=seed).deletions(100)
    assert list(map(len, deletions)) == [20] * 5
    assert sorted(np.concatenate(deletions)) == list(range(100))
    assert (deletions[0].tolist() == list(range(4, 100, 5))) == (seed is None)


def test_cloze_restores_what_transformers_does_with_blanks_of_each_size(tmp_path):
    """Its weights are random, but with so few words it is often right."""
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ",", "cat", "dog", "ox", "##s"]
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=10, initializer_range=0.5, **shape)).eval()
    model.cls.predictions.bias.data[9] += 4
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "model/vocab.txt").write_text("\n".join(vocabulary))
    words = np.random.default_rng(0).choice(["cat", "Dog", "ox,", "cats", "dogs", "oxs"], 60).tolist()
    (tmp_path / "a.txt").write_text(" ".join([*words, "beyond"]))
    pieces = [[6 + "cdo".index(word[0].lower()), *[9] * word.endswith("s")] for word in words]

    def answers(offset, size):
        ids = [2]
        for at, word in enumerate(words):
            ids += ([4] * size if at % 5 == offset else pieces[at]) + [5] * word.endswith(",")
        ids = torch.tensor([[*ids, 3]])
        for blank in model(ids).logits.log_softmax(-1)[ids == 4].detach().reshape(-1, size, 10):
            yield float(blank[0, 6:9].max() + blank[1:, 9].sum()), [6 + int(blank[0, 6:9].argmax()), *[9] * (size - 1)]

    restored = [
        truth
        for offset in range(5)
        for truth, *own in zip(pieces[offset::5], answers(offset, 1), answers(offset, 2), strict=True)
        if max(own)[1] == truth
    ]
    options = ["--data", tmp_path / "a.txt", "--pieces", 2, "--max-words", 60, "--json"]
    (passage,) = json.loads(cli("cloze", tmp_path / "model", *options).stdout)
    assert set(map(len, restored)) == {1, 2}
    assert (passage["words"], passage["blanks"], passage["cloze"]) == (60, 60, pytest.approx(len(restored) / 0.6))
    (in_short_rows,) = json.loads(cli("cloze", tmp_path / "model", *options, "data.seq_len=16").stdout)
    assert in_short_rows["blanks"] == 60
