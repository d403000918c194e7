"""Damage to a token store is found as it is read, and is repaired."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blankverse.data_pipeline import preparation
from blankverse.data_pipeline.sampling.stream import Stream
from blankverse.data_pipeline.stores import checksums
from blankverse.data_pipeline.stores.manifest import Manifest, store_in_memory
from blankverse.errors import UserError
from blankverse.objectives.registry import Objective
from blankverse.storage.folders import CorruptStoreError, Folder
from blankverse.trainer.inputs import open_inputs
from tests.data_pipeline.support import corpus_of
from tests.data_pipeline.test_preparation import TOKENIZER, content, prepare
from tests.support import assert_trees_close, cli, random_documents, snapshot, write_corpus

VERSION_1 = Path(__file__).parents[1] / "compatibility/0.1.0/store"
READ_FILES = ["*1.bin", "*1.sentences", "*1.checksums", "*.table", "*.tokenizer", "token_store.json"]


@pytest.fixture
def text(tmp_path, monkeypatch):
    """It makes a store of several parts."""
    monkeypatch.setattr(preparation, "PART_CHARACTERS", 3000)
    write_corpus(tmp_path / "text.jsonl", 40)
    return tmp_path / "text.jsonl"


def flipped(content, bit):
    changed = bytearray(content)
    changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)


def flip_middle(folder, pattern):
    path = next(folder.rglob(pattern))
    path.write_bytes(flipped(path.read_bytes(), path.stat().st_size * 4))
    return path


def read_everything(store):
    return Stream(store, 0, sentences=True).read(np.array([0]), np.array([store.num_tokens]))


@given(st.lists(st.integers(1, 40), min_size=1, max_size=1200), st.sampled_from([3, 50, 2048]), st.data())
def test_a_read_returns_what_was_written_or_names_the_file_with_the_flipped_bit(lengths, block, data):
    lengths = lengths * data.draw(st.sampled_from([1, 70]))
    rng, documents = np.random.default_rng(0), random_documents(lengths)
    ids, marks = np.concatenate(documents), rng.random(sum(lengths)) < 0.2
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(checksums, "_MEAN_BLOCK_TOKENS", block)
        store = store_in_memory(documents, 2**16, marks)
        folder, name, *_ = store.pair(0)
        name += data.draw(st.sampled_from([".bin", ".sentences", ".checksums"]))
        spans = np.sort(rng.integers(0, len(ids), (9, 2))) + np.array([0, 1])
        for is_damaged in (False, True):
            for start, stop in spans.tolist():
                try:
                    found = Stream(store, 0, sentences=True).read(np.array([start]), np.array([stop]))
                except CorruptStoreError as error:
                    assert is_damaged and name in str(error)
                    continue
                assert found.tokens.tolist() == ids[start:stop].tolist()
                assert found.sentence_starts.tolist() == marks[start:stop].tolist()
            if not is_damaged:
                folder.write(name, flipped(folder.read(name), rng.integers(8 * len(folder.read(name)))))
        with pytest.raises(CorruptStoreError, match=name):
            read_everything(store)
        if not name.endswith(".sentences"):
            with pytest.raises(CorruptStoreError, match=name):
                list(store)


def test_no_flipped_bit_changes_what_a_manifest_says(text, tmp_path):
    manifest = prepare(text, tmp_path / "store").manifest
    path = tmp_path / "store/token_store.json"
    whole = path.read_bytes()
    for bit in range(0, 8 * len(whole), 5):
        path.write_bytes(flipped(whole, bit))
        try:
            assert Manifest.find(manifest.folder) == manifest
        except UserError as error:
            assert re.search("token_store.json .*corrupt|newer", str(error))


@pytest.mark.parametrize("pattern", [*READ_FILES, "*1.idx", "*1.json"])
def test_overwrite_rebuilds_the_damaged_file_and_no_other_part(pattern, text, tmp_path):
    prepare(text, store := tmp_path / "store")
    whole, other_part = content(store), next(store.rglob("*0.bin"))
    path, written = flip_middle(store, pattern), other_part.stat().st_ino
    if pattern in READ_FILES:
        with pytest.raises(UserError, match=rf"{path.name} .*corrupt.*prepare.*--overwrite"):
            read_everything(corpus_of(store).open(TOKENIZER))
    prepare(text, store, overwrite=True)
    assert content(store) == whole
    assert other_part.stat().st_ino == written


def test_each_shard_rebuilds_its_own_parts(text, tmp_path):
    prepare(text, store := tmp_path / "store")
    whole = content(store)
    for path in store.rglob("*.bin"):
        flip_middle(store, path.name)
    prepare(text, store, (0, 2), overwrite=True)
    assert content(store) != whole
    prepare(text, store, (1, 2), overwrite=True)
    assert content(store) == whole


def cached_batches(job, text):
    loader = open_inputs(Objective.of(job(f"data.files={text}", f"run.cache_dir={text.parent}/cache")), None).loader
    return loader.training(1, 20)


@pytest.mark.parametrize("pattern", ["*1.bin", "*1.checksums", "*.table", "token_store.json"])
def test_a_damaged_store_in_the_cache_is_rebuilt_by_the_run(pattern, job, text, tmp_path):
    expected, whole = list(cached_batches(job, text)), snapshot(tmp_path / "cache/stores")
    flip_middle(tmp_path / "cache/stores", pattern)
    for batch, before in zip(cached_batches(job, text), expected, strict=True):
        assert_trees_close(batch.arrays, before.arrays, 0)
    assert snapshot(tmp_path / "cache/stores") == whole


def test_damage_during_a_run_is_repaired_unless_the_text_has_changed(job, text, tmp_path):
    expected, first, second = (cached_batches(job, text) for _ in range(3))
    arrays = expected[0].arrays
    flip_middle(tmp_path / "cache/stores", "*1.bin")
    assert_trees_close(first[0].arrays, arrays, 0)
    flip_middle(tmp_path / "cache/stores", "*1.bin")
    write_corpus(text, 40, seed=1)
    with pytest.raises(UserError, match=r"1.bin .*corrupt.*changed"):
        second[0]


def test_a_store_of_version_1_opens_with_its_fingerprint():
    stored = json.loads((VERSION_1 / "token_store.json").read_text())
    store = Manifest.find(Folder(str(VERSION_1))).open()
    assert (stored["format_version"], store.fingerprint) == (1, stored["fingerprint"])
    assert store_in_memory(list(store), store.vocab_size).fingerprint == stored["fingerprint"]


def test_prepare_leaves_a_store_of_version_1_until_overwrite_adds_its_checksums(text, tmp_path):
    prepare(text, store := tmp_path / "store")
    whole = content(store)
    for path in store.rglob("*.checksums"):
        path.unlink()
    for path in store.rglob("*.json"):
        stored = {key: value for key, value in json.loads(path.read_text()).items() if "crc" not in key}
        path.write_text(json.dumps(stored | ({"format_version": 1} if "inputs" in stored else {})))
    before = content(store)
    assert prepare(text, store).manifest.format_version == 1 and content(store) == before
    next(store.rglob("*1.bin")).unlink()
    assert read_everything(prepare(text, store).manifest.open()).tokens.size
    prepare(text, store, overwrite=True)
    assert content(store) == whole


@pytest.mark.parametrize("name", ["token_store.json", "token_parts/notes.txt", "token_parts/mine.bin", "notes.txt"])
def test_prepare_keeps_every_file_that_it_did_not_make(name, text, tmp_path):
    (path := tmp_path / "out" / name).parent.mkdir(parents=True)
    path.write_text('{"tokens": ["mine"]}')
    before = snapshot(tmp_path / "out")
    with pytest.raises(UserError, match=f"{name}.*--out"):
        prepare(text, tmp_path / "out", overwrite=True)
    assert snapshot(tmp_path / "out") == before
    if name != "token_store.json":
        prepare(text, tmp_path / "store")
        kept = Path(shutil.copy(path, tmp_path / "store" / name))
        write_corpus(text, 9, seed=1)
        assert prepare(text, tmp_path / "store", overwrite=True).contents.documents == 9
        assert kept.read_text() == path.read_text()


@pytest.mark.parametrize("name", ["a[1]", "*", "a?b", "a#b", "a%20b", " a b", "é", "a:b"])
def test_a_store_and_a_cache_work_under_an_unusual_name(name, job, text, tmp_path):
    fingerprint = prepare(text, tmp_path / name).contents.fingerprint
    assert "token_store.json" in os.listdir(tmp_path / name)  # noqa: PTH208
    assert corpus_of(tmp_path / name).open(TOKENIZER).fingerprint == fingerprint
    config = job(f"data.files={text}")
    config = config.model_copy(update={"run": config.run.model_copy(update={"cache_dir": f"{tmp_path}/c/{name}"})})
    assert open_inputs(Objective.of(config), None).loader.batch(1).arrays["segments"].any()
    assert list((tmp_path / "c" / name / "stores").iterdir())


@pytest.mark.parametrize("name", ["a\\b", "a\udcffb", "a.__lock"])
def test_a_name_that_tensorstore_misreads_is_refused_before_anything_is_written(name, text, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="cannot use"):
        prepare(text, tmp_path / name)
    monkeypatch.setenv("BLANKVERSE_CACHE", str(tmp_path / name))
    assert "cannot use" in cli("preview", "gpt-tiny", f"data.files={text}").stderr
    assert list(tmp_path.iterdir()) == [text]
