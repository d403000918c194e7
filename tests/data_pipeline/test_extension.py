"""Extending a tokenizer, and matching the tokens of two vocabularies."""

import functools
import json
import random

import numpy as np
import pytest
import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from blankverse.data_pipeline.tokenizers.correspondence import match_tokens
from blankverse.data_pipeline.tokenizers.extension import extend_tokenizer
from blankverse.data_pipeline.tokenizers.loader import read_tokenizer
from blankverse.data_pipeline.tokenizers.trainer import train_tokenizer
from blankverse.huggingface.tokenizer import convert_tokenizer
from tests.huggingface.support import BOOK, edge_case_strings, json_tokenizer, trained_pipeline
from tests.support import cli

KINDS = ["WordPiece", "byte-level", "unigram", "sentencepiece bpe", "sentencepiece unigram"]
GREEK, RUSSIAN = "το πλοιο ταξιδευει προς βορρα ενω μια φαλαινα κοιμαται νερο", "корабль плывет на север"
WORDS = f"{GREEK} {RUSSIAN} while a whale slept".split()
ADDED = 150


def sentences(seed):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=12)) + rng.choice(".,!") for _ in range(100)]


@functools.cache
def original(kind):
    if kind.startswith("sentencepiece"):
        return train_tokenizer(BOOK[:40_000].split("\n\n"), 600, ["mask"], kind=kind.split()[1])
    return json_tokenizer(kind).with_special(["[NEW]"])  # An added token, past the end of the model's own vocabulary.


@functools.cache
def extended(kind):
    return extend_tokenizer(original(kind), sentences(0), ADDED)


@pytest.mark.parametrize("kind", KINDS)
def test_old_tokens_keep_their_ids_and_the_new_language_gets_shorter(kind, tmp_path):
    old, text = original(kind), " ".join(sentences(1))
    extended(kind).write(tmp_path)
    new = read_tokenizer(tmp_path)
    assert new.pieces()[: len(old)] == old.pieces() and new.special == old.special
    assert 50 < len(new) - len(old) <= ADDED and len(set(new.pieces())) == len(new)
    ids = new.encode(text)
    assert new.find("unk") not in ids and new.decode(ids).replace(" ", "") == text.replace(" ", "")
    assert len(ids) < 2 * len(text.split())
    exported = convert_tokenizer(new, ((), ()))
    assert exported.encode(text, add_special_tokens=False).ids == ids.tolist()
    assert all(exported.token_to_id(token) == index for token, index in old.special.items())


@pytest.mark.parametrize("kind", KINDS)
def test_other_text_decodes_as_before_and_never_gives_a_special_token(kind):
    old, new = original(kind), extended(kind)
    for text in [*edge_case_strings(), "[NEW] [MASK] <s>", BOOK[:3000]]:
        before, after = old.encode(text), new.encode(text)
        assert new.decode(after) == old.decode(before) and (kind == "WordPiece" or len(after) <= len(before))
        assert not set(after.tolist()) & (set(new.special.values()) - {new.find("unk")})


def test_the_new_merges_are_those_that_bpe_would_have_learned_next():
    text, size = ["low " * 9 + "lower " * 5 + "newest " * 7 + "widest " * 3], 256 + 3
    small, large = (train_tokenizer(text, size + merges, [], kind="byte-bpe") for merges in (3, 9))
    assert len(extend_tokenizer(small, text, 6).encode(text[0])) == len(large.encode(text[0]))


@pytest.mark.parametrize("old_kind", ["byte-level", "sentencepiece bpe"])
@pytest.mark.parametrize("new_kind", KINDS)
def test_each_token_is_matched_with_old_tokens_that_spell_it(old_kind, new_kind):
    old, new = original(old_kind), extended(new_kind)
    matches, old_texts = match_tokens(old, new), old.token_bytes_in_text
    for index in new.ordinary_ids.tolist():
        text = new.token_bytes_in_text[index]
        assert b"".join(old_texts[one] for one in matches[index]) == text
        assert len(matches[index]) == 1 or text not in old_texts
    whale = new.encode("a whale")[-1]
    assert matches[whale] == old.encode("a whale")[len(old.encode("a")) :].tolist()
    if new.find("eos") is not None:
        assert matches[new["eos"]] == [old["eos"]]


def test_the_command_reports_bytes_per_token_and_refuses_what_it_cannot_do(tmp_path):
    original("byte-level").write(tmp_path)
    (tmp_path / "text.txt").write_text("\n".join(sentences(0)))
    (tmp_path / "digits.txt").write_text("12 34 " * 99)
    command = ["tokenizer", "extend", tmp_path, "--add", 40, "--json", "--out"]
    result = json.loads(cli(*command, tmp_path / "out", tmp_path / "text.txt").stdout)
    assert result["added"] == 40 and result["vocab_size"] == len(read_tokenizer(tmp_path / "out"))
    assert result["bytes_per_token"] > 1.5 * result["bytes_per_token_before"]
    assert cli(*command, tmp_path / "out", tmp_path / "text.txt").exit_code == 2
    assert cli(*command, tmp_path / "none", tmp_path / "digits.txt").exit_code == 2 and not (tmp_path / "none").exists()


@pytest.mark.parametrize("name", ["tokenizer.json", "spiece.model"])
def test_mt5s_sentinels_keep_their_ids(name, tmp_path):
    if name == "tokenizer.json":
        config = json.loads(trained_pipeline("unigram").replace('"<extra_id_', '"▁<extra_id_'))
        config["added_tokens"] = config["added_tokens"][:3]
        (tmp_path / name).write_text(json.dumps(config))
        expected = tokenizers.Tokenizer.from_file(str(tmp_path / name)).token_to_id("▁<extra_id_1>")
    else:
        proto = ModelProto.FromString(original("sentencepiece unigram").model)
        proto.pieces.extend(ModelProto.SentencePiece(piece=f"▁<extra_id_{index}>") for index in (1, 0))
        (tmp_path / name).write_bytes(proto.SerializeToString())
        expected = len(proto.pieces) - 2
    tokenizer = read_tokenizer(tmp_path)
    assert tokenizer["<extra_id_1>"] == expected and not np.isin(expected, tokenizer.encode("a <extra_id_1> b"))
