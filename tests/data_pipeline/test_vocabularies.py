import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blankverse import UserError, load_config
from blankverse.data_pipeline.tokenizers.loader import read_tokenizer
from blankverse.data_pipeline.tokenizers.vocabularies import count_vocabulary
from tests.support import cli

TEXTS = ["The cat sat, and the cat ran.", "the dog\tdidn't\nsit <s> <unk> well-fed"]


def spelt(tokenizer, text):
    return [tokenizer.pieces()[index] for index in tokenizer.encode(text)]


def test_words_go_by_count_and_rare_ones_are_unknown():
    tokenizer = count_vocabulary(TEXTS, "words", 100, (), min_count=2, lowercase=True)
    assert tokenizer.pieces() == ["<unk>", "the", "cat", "<s>", "</s>"]
    assert spelt(tokenizer, "THE cat, cat") == ["the", "<unk>", "cat"]


def test_the_size_counts_the_special_tokens():
    assert count_vocabulary(TEXTS, "words", 6, ["mask"]).pieces() == ["<unk>", "cat", "the", "<s>", "</s>", "[MASK]"]


def test_a_word_that_spells_a_special_token_is_one_unknown_word():
    assert spelt(count_vocabulary(TEXTS, "words", 100, ["mask"]), "<s> cat <unk> [MASK] </s>") == [
        *("<unk>", "cat"),
        *["<unk>"] * 3,
    ]


def test_marks_stand_alone_but_not_inside_a_word():
    tokenizer = count_vocabulary(TEXTS, "words-and-marks", 100, ())
    assert spelt(tokenizer, "didn't,well-fed cat.") == ["didn't", ",", "well-fed", "cat", "."]


def test_letters_are_shannons_27_symbols():
    tokenizer = count_vocabulary([], "letters", 100, ())
    assert len(tokenizer.ordinary_ids) == 27
    assert tokenizer.decode(tokenizer.encode("Don't -- naïve,\n12 CATS")) == "dont naive cats"


@given(st.text(min_size=1))
def test_characters_lose_nothing_that_was_counted(text):
    tokenizer = count_vocabulary([text], "characters", 10_000, ())
    assert len(tokenizer.encode(text)) == len(text)
    assert tokenizer.decode(tokenizer.encode(text)) == text


@given(st.lists(st.sampled_from(["cat", "the"]) | st.text(st.characters(categories=["Ll", "Lo"]), min_size=1)))
def test_bytes_spell_any_word_that_is_not_in_the_vocabulary(words):
    tokenizer = count_vocabulary(TEXTS, "words-or-bytes", 300, (), min_count=2)
    ids = tokenizer.encode(" ".join(words))
    assert tokenizer.decode(ids) == " ".join(words)
    assert len(ids) == sum(1 if word in ("cat", "the") else 1 + len(word.encode()) for word in words)


@pytest.mark.parametrize("kind", ["words", "words-and-marks", "words-or-bytes", "characters", "letters"])
def test_a_long_text_has_the_ids_that_it_would_have_uncut(kind):
    tokenizer, text = count_vocabulary(TEXTS, kind, 400, ()), " ".join(TEXTS * 200)
    assert tokenizer.encode(text).tolist() == tokenizer.encode_with_offsets([text])[0][0].tolist()


def test_an_empty_vocabulary_and_an_idle_setting_are_refused():
    with pytest.raises(UserError, match=r" 2 time.*--min-count 3"):
        count_vocabulary(TEXTS, "words", 100, (), min_count=3)
    with pytest.raises(UserError, match=r"data\.min_count .*no effect"):
        load_config("gpt-tiny", ["data.min_count=2"])


def test_the_command_counts_words(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(TEXTS))
    options = ["--kind", "words", "--min-count", 2, "--vocab-size", 500, "--json"]
    result = json.loads(cli("tokenizer", "train", tmp_path / "a.txt", "--out", tmp_path / "out", *options).stdout)
    assert result["vocab_size"] - len(result["special_tokens"]) == 2
    assert spelt(read_tokenizer(tmp_path / "out"), "the cat <s> dog") == ["the", "cat", "<unk>", "<unk>"]
