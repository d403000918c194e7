import gzip
import json
import os

import numpy as np
import pytest

from blankverse.configs.data import NewTokenizer
from blankverse.data_pipeline import cache, preparation
from blankverse.data_pipeline.preparation import Preparation, Shard
from blankverse.data_pipeline.sampling.mixture import source_key
from blankverse.data_pipeline.sentences import SentenceFinder
from blankverse.data_pipeline.stores.manifest import PartWriter
from blankverse.data_pipeline.tokenizers import trainer
from blankverse.data_pipeline.tokenizers.trainer import train_tokenizer
from blankverse.errors import UserError
from blankverse.storage.folders import Folder
from blankverse.storage.listing import InputFile
from tests.data_pipeline.support import corpus_of, read
from tests.support import snapshot, write_corpus

TOKENIZER = train_tokenizer(["the ship sailed north while a whale slept under grey water"], 300, [])


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(preparation, "PART_CHARACTERS", 3000)


@pytest.fixture
def files(tmp_path):
    """One large file, a compressed one, and small ones that share a group."""
    folder = tmp_path / "text"
    folder.mkdir()
    for seed, documents in enumerate([200, 40, 2, 1, 3]):
        write_corpus(folder / f"{seed}.jsonl", documents, seed)
    (folder / "1.jsonl.gz").write_bytes(gzip.compress((folder / "1.jsonl").read_bytes()))
    (folder / "1.jsonl").write_text('{"text": " "}\n')
    return folder


@pytest.fixture
def written(monkeypatch):
    """The parts that are written, in order."""
    parts, write = [], PartWriter.write

    def noted(part, folder, group, index, **options):
        parts.append((group, index))
        return write(part, folder, group, index, **options)

    monkeypatch.setattr(PartWriter, "write", noted)
    return parts


def prepare(files, out, shard=(0, 1), tokenizer=TOKENIZER, overwrite=False, **settings):
    return Preparation(corpus_of(files, **settings), tokenizer).run(
        Folder(str(out)), Shard(*shard), overwrite=overwrite
    )


def content(store):
    return {path.relative_to(store): content for path, content in snapshot(store).items()}


def texts_in(store):
    return [TOKENIZER.decode(ids) for ids in corpus_of(store).open(TOKENIZER)]


def test_the_store_has_every_document_in_order_and_says_what_it_holds(files, tmp_path, monkeypatch):
    contents, texts = prepare(files, tmp_path / "store").contents, read(files)
    assert texts_in(tmp_path / "store") == texts
    assert (contents.documents, contents.tokens) == (246, sum(len(TOKENIZER.encode(text)) for text in texts))
    assert (contents.text_bytes, +contents.dropped) == (len("".join(texts).encode()), {"empty_documents": 1})

    monkeypatch.setattr(preparation, "PART_CHARACTERS", 10**6)
    (tmp_path / "all.json").write_text(json.dumps(texts))
    assert prepare(tmp_path / "all.json", tmp_path / "other").contents.fingerprint == contents.fingerprint


@pytest.mark.parametrize("machines", [2, 3, 50])
def test_the_store_is_the_same_whatever_the_split_and_no_part_is_made_twice(machines, files, tmp_path, written):
    prepare(files, tmp_path / "whole")
    parts, shares = sorted(written), []
    written.clear()
    for number in reversed(range(machines)):
        outcome = prepare(files, tmp_path / "split", (number, machines))
        assert (outcome.manifest is not None) == (len(written) == len(parts))
        shares.append(len(written) - sum(shares))
    assert sorted(written) == parts
    assert max(shares) <= len(parts) / machines + 4
    assert content(tmp_path / "split") == content(tmp_path / "whole")


def test_a_machine_opens_only_the_files_of_its_share(tmp_path, monkeypatch):
    for seed in range(8):
        write_corpus(tmp_path / f"{seed}.jsonl", seed=0)
    opened, open_file = [], InputFile.open
    monkeypatch.setattr(InputFile, "open", lambda file: opened.append(file.name[-7:]) or open_file(file))
    prepare(tmp_path / "*.jsonl", tmp_path / "store", (1, 4))
    assert opened == ["2.jsonl", "3.jsonl"]


@pytest.mark.parametrize("writes", [1, 2, 3, 4, 5, 22, 45])
def test_a_second_try_keeps_the_finished_parts_and_gives_the_same_store(writes, files, tmp_path, written, monkeypatch):
    prepare(files, tmp_path / "whole")
    parts, write, allowed = len(written), Folder.write, iter(range(writes))

    def until_killed(folder, name, content):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        write(folder, name, content)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Folder, "write", until_killed)
        prepare(files, tmp_path / "store")
    with pytest.raises(UserError, match="unfinished"):
        texts_in(tmp_path / "store")
    written.clear()
    prepare(files, tmp_path / "store")
    assert len(written) == parts - writes // 5
    assert content(tmp_path / "store") == content(tmp_path / "whole")


def test_mending_a_bad_file_repeats_only_its_own_group(files, tmp_path, written):
    good = (files / "4.jsonl").read_text()
    (files / "4.jsonl").write_text(good + "{")
    with pytest.raises(UserError, match=r"4.jsonl, line 4"):
        prepare(files, tmp_path / "store")
    written.clear()
    (files / "4.jsonl").write_text(good)
    prepare(files, tmp_path / "store")
    assert len({group for group, _ in written}) == 1
    assert texts_in(tmp_path / "store") == read(files)


def change_in_place(path):
    before = path.stat()
    path.write_text(path.read_text().replace("ship", "grey"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # The same size and date.


def test_a_store_is_reused_only_for_the_same_inputs_and_replaced_only_on_request(files, tmp_path, written):
    store = tmp_path / "store"
    old = prepare(files, store).contents
    written.clear()
    assert prepare(files, store).contents.fingerprint == old.fingerprint and not written

    before, other = snapshot(store), train_tokenizer(["a whale"], 300, [])
    for changes in ({"tokenizer": other}, {"skip_bad": True}, {}):
        if not changes:
            change_in_place(files / "0.jsonl")
        with pytest.raises(UserError, match=r"--out.*--overwrite"):
            prepare(files, store, **changes)
    assert snapshot(store) == before

    (files / "9.jsonl").write_text("{")
    with pytest.raises(UserError, match=r"9.jsonl"):
        prepare(files, store, overwrite=True)
    assert corpus_of(store).open(TOKENIZER).fingerprint == old.fingerprint and len(texts_in(store)) == old.documents

    (files / "9.jsonl").unlink()
    prepare(files, store, overwrite=True)
    prepare(files, tmp_path / "fresh")
    assert content(store) == content(tmp_path / "fresh")


def test_a_shard_that_sees_other_inputs_is_refused_before_it_works(files, tmp_path, written):
    prepare(files, tmp_path / "store", (0, 2))
    change_in_place(files / "4.jsonl")
    written.clear()
    with pytest.raises(UserError, match=r"shard .*--overwrite"):
        prepare(files, tmp_path / "store", (1, 2))
    assert not written
    assert prepare(files, tmp_path / "store", (1, 2), overwrite=True).manifest is not None
    assert texts_in(tmp_path / "store") == read(files)


def test_a_lost_part_is_made_again_and_a_cut_one_is_named(files, tmp_path):
    prepare(files, tmp_path / "store")
    before = snapshot(tmp_path / "store")
    next((tmp_path / "store").rglob("*-000002.bin")).unlink()
    prepare(files, tmp_path / "store")
    assert snapshot(tmp_path / "store") == before
    for path in (tmp_path / "store").rglob("*-000000.bin"):
        os.truncate(path, 1)
    with pytest.raises(UserError, match=r"000000.bin .*corrupt"):
        prepare(files, tmp_path / "store")


def test_a_folder_of_other_things_is_not_written_to(files):
    with pytest.raises(UserError, match=r"0.jsonl.*--out"):
        prepare(files, files, overwrite=True)


def test_the_cache_is_reused_until_the_text_or_the_tokenizer_changes(tmp_path, written):
    path = tmp_path / "a.txt"
    path.write_text("the ship sat on the mat")

    def cached(vocab_size=300):
        tokenizer = cache.cached_tokenizer(
            [corpus_of(path)], NewTokenizer(vocab_size=vocab_size), [], tmp_path / "cache"
        )
        store = cache.cached_store(corpus_of(path), tokenizer, tmp_path / "stores").open()
        return store.fingerprint, [tokenizer.decode(ids) for ids in store]

    assert cached() == cached() != cached(vocab_size=275)
    assert len(written) == 2
    change_in_place(path)
    assert cached()[1] == ["the grey sat on the mat"]


def test_a_store_of_other_rules_is_not_reused_but_a_run_can_find_it_by_its_tokens(files, tmp_path, monkeypatch):
    shelf = tmp_path / "stores"
    with monkeypatch.context() as patched:
        patched.setattr("blankverse.data_pipeline.readers.corpus._READERS_VERSION", 1)
        patched.setattr(SentenceFinder, "starts", lambda _, documents: np.concatenate(documents) >= 0)
        old = cache.cached_store(corpus_of(files), TOKENIZER, shelf)
    new = cache.cached_store(corpus_of(files), TOKENIZER, shelf)
    assert old.contents.fingerprint == new.contents.fingerprint and old.contents.sentences != new.contents.sentences
    for manifest in (old, new):
        assert cache.find_store(shelf, source_key(manifest.open(), 9, by_sentence=True)).inputs == manifest.inputs
    assert cache.find_store(shelf, f"{0:064x}:9") is None


def test_losing_a_race_to_train_a_tokenizer_is_no_error(files, tmp_path, monkeypatch):
    def train_while_another_finishes(*arguments, **options):
        monkeypatch.setattr(trainer, "train_tokenizer", lambda *_, **__: TOKENIZER)
        cache.cached_tokenizer([corpus_of(files)], NewTokenizer(vocab_size=400), [], tmp_path / "cache")
        return train_tokenizer(*arguments, **options)

    monkeypatch.setattr(trainer, "train_tokenizer", train_while_another_finishes)
    assert (
        cache.cached_tokenizer([corpus_of(files)], NewTokenizer(vocab_size=400), [], tmp_path / "cache").model
        == TOKENIZER.model
    )
    assert len(list((tmp_path / "cache/tokenizers").iterdir())) == 1
