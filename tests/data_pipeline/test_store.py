import json
import os

import numpy as np
import pytest

from blankverse.configs.schema import DataConfig
from blankverse.data_pipeline import preparation
from blankverse.data_pipeline.readers import find_corpus
from blankverse.data_pipeline.store import open_store, write_store
from blankverse.errors import UserError


def written(folder, documents, vocab_size):
    folder.mkdir(exist_ok=True)
    write_store(folder, map(np.array, documents), vocab_size)
    return open_store(folder)


@pytest.mark.parametrize(("last_id", "bytes_each"), [(65_535, 2), (65_536, 4)])
def test_ids_survive_on_either_side_of_sixteen_bits(last_id, bytes_each, tmp_path):
    store = written(tmp_path, [[0, last_id], [], [7]], last_id + 1)
    assert (store.tokens.tolist(), store.offsets.tolist()) == ([0, last_id, 7], [0, 2, 3])
    assert (tmp_path / "tokens.bin").stat().st_size == 3 * bytes_each


@pytest.mark.parametrize("bad", [-1, 100])
def test_ids_outside_the_vocabulary_are_refused(bad, tmp_path):
    with pytest.raises(UserError, match="outside the vocabulary"):
        written(tmp_path, [[1], [bad]], 100)


def test_the_fingerprint_covers_ids_and_boundaries_but_not_the_width(tmp_path):
    cases = [([[1, 2], [3]], 10), ([[1, 2], [3]], 10**6), ([[1], [2, 3]], 10), ([[1, 2], [4]], 10)]
    prints = [written(tmp_path / str(index), *case).fingerprint for index, case in enumerate(cases)]
    assert prints[0] == prints[1]
    assert len(set(prints)) == 3


def test_a_cut_store_and_a_newer_one_are_refused(tmp_path):
    written(tmp_path, [[1, 2, 3]], 10)
    os.truncate(tmp_path / "tokens.bin", 4)
    with pytest.raises(UserError, match=r"damaged.*tokens.bin"):
        open_store(tmp_path)
    (tmp_path / "manifest.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(UserError, match="newer blankverse"):
        open_store(tmp_path)


def prepare(path, cache, vocab_size=300):
    config = DataConfig(files=(str(path),), vocab_size=vocab_size)
    corpus = find_corpus(config)
    tokenizer = preparation.prepare_tokenizer(config, corpus, [], cache)
    return tokenizer, preparation.prepare_store(corpus, tokenizer, cache)


def test_the_cache_is_reused_until_the_text_or_the_tokenizer_changes(tmp_path, monkeypatch):
    path, cache = tmp_path / "a.txt", tmp_path / "cache"
    path.write_text("the cat sat on the mat")
    _, store = prepare(path, cache)
    assert prepare(path, cache, vocab_size=275)[1].fingerprint != store.fingerprint
    with monkeypatch.context() as patched:
        patched.setattr(type(find_corpus(DataConfig(files=(str(path),)))), "_documents", None)
        assert prepare(path, cache)[1].fingerprint == store.fingerprint

    before = path.stat()
    path.write_text("the rat sat on the cat")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # The same size and date.
    tokenizer, store = prepare(path, cache)
    assert tokenizer.decode(store.tokens) == "the rat sat on the cat"


def test_an_interrupted_store_is_never_taken_for_a_whole_one(tmp_path, monkeypatch):
    path, cache = tmp_path / "a.txt", tmp_path / "cache"
    path.write_text("the cat sat on the mat")

    def interrupted(corpus, tokenizer):
        yield np.array([5])
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(preparation, "_encode", interrupted)
        prepare(path, cache)
    assert not (cache / "stores").exists()
    tokenizer, store = prepare(path, cache)
    assert tokenizer.decode(store.tokens) == "the cat sat on the mat"


def test_losing_a_race_to_build_an_entry_is_no_error(tmp_path):
    def build_while_another_finishes(draft):
        (draft / "by").write_text("loser")
        preparation._cached(tmp_path, ["key"], lambda other: (other / "by").write_text("winner"))

    folder = preparation._cached(tmp_path, ["key"], build_while_another_finishes)
    assert (folder / "by").read_text() == "winner"
    assert list(tmp_path.iterdir()) == [folder]
