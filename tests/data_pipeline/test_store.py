"""Stores and Megatron pairs, as they are opened and read."""

import json
import os
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blankverse.data_pipeline.sampling.stream import Stream
from blankverse.data_pipeline.stores.manifest import Manifest, PartWriter, StoreContents, store_in_memory
from blankverse.errors import UserError
from blankverse.storage.folders import Folder
from tests.data_pipeline.support import corpus_of, write_megatron
from tests.support import WORDS, random_documents, word_tokenizer

TOKENIZER = word_tokenizer(["bos"])


def written(folder, documents, vocab_size=WORDS):
    part = PartWriter(vocab_size)
    part.add(documents)
    receipt = part.write(Folder(str(folder)), 0, 0, is_last=True)
    Manifest(Folder(str(folder)), "inputs", vocab_size, part.contents).write([receipt], TOKENIZER)
    return next(folder.rglob("*.bin"))


def opened(*files):
    return corpus_of(*files).open(TOKENIZER)


def documents_of(*files):
    return [ids.tolist() for ids in opened(*files)]


@pytest.mark.parametrize(("last_id", "dtype"), [(65_535, "<u2"), (65_536, "<i4")])
def test_ids_survive_on_either_side_of_sixteen_bits_in_files_that_megatron_could_have_written(last_id, dtype, tmp_path):
    ours = written(tmp_path / "store", [[0, last_id], [], [7]], last_id + 1)
    assert documents_of(tmp_path / "store") == [[0, last_id], [7]]
    write_megatron(tmp_path / "theirs", [[[0, last_id]], [[7]]], dtype)
    for suffix in (".bin", ".idx"):
        assert ours.with_suffix(suffix).read_bytes() == (tmp_path / f"theirs{suffix}").read_bytes()


@pytest.mark.parametrize("bad", [-1, 100])
def test_ids_outside_the_vocabulary_are_refused_when_written_opened_and_read(bad, tmp_path):
    with pytest.raises(UserError, match="vocabulary"):
        store_in_memory([[1], [bad]], 100)
    write_megatron(tmp_path / "a", [[[1]], [[bad]]], "<i4")
    with pytest.raises(UserError, match=f"a.bin .* {bad},"):
        opened(tmp_path)
    write_megatron(tmp_path / "a", [[[1] * 999 + [bad] + [1] * 999]], "<i4")
    unsampled = Stream(opened(tmp_path), gap=1)
    with pytest.raises(UserError, match=f"a.bin .* {bad},"):
        unsampled.read(np.array([990]), np.array([1010]))


def test_the_fingerprint_covers_ids_boundaries_and_order_but_not_the_width():
    cases = [[[1, 2], [3]], [[1], [2, 3]], [[1, 2], [4]], [[3], [1, 2]]]
    assert len({store_in_memory(case, 10).fingerprint for case in cases}) == 4
    assert store_in_memory(cases[0], 10).fingerprint == store_in_memory(cases[0], 10**6).fingerprint


@given(st.lists(st.integers(1, 5), min_size=1, max_size=9), st.integers(0, 9))
def test_the_fingerprint_does_not_depend_on_where_parts_end(lengths, cut):
    documents, total = random_documents(lengths), StoreContents()
    for some in (documents[:cut], documents[cut:]):
        part = PartWriter(WORDS)
        part.add(some)
        total.add(StoreContents.from_json(part.contents.to_json()))
    assert total.fingerprint == store_in_memory(documents, WORDS).fingerprint


@pytest.mark.parametrize("pattern", ["*.bin", "*.idx", "*.checksums", "*.table", "*.tokenizer", "token_store.json"])
def test_a_store_with_a_file_cut_short_is_refused_as_it_opens(pattern, tmp_path):
    written(tmp_path, [[1, 2, 3]])
    path = next(tmp_path.rglob(pattern))
    os.truncate(path, path.stat().st_size - 2)
    with pytest.raises(UserError, match=f"{path.name} .*corrupt"):
        opened(tmp_path)


def test_a_newer_store_an_unfinished_one_and_another_tokenizers_are_refused(tmp_path):
    written(tmp_path, [[1, 2, 3]])
    other = word_tokenizer()
    other.proto.pieces[0].piece = "▁other"
    with pytest.raises(UserError, match="another tokenizer"):
        corpus_of(tmp_path).open(other)
    (tmp_path / "token_store.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(UserError, match="newer"):
        opened(tmp_path)
    (tmp_path / "token_store.json").unlink()
    with pytest.raises(UserError, match="unfinished"):
        opened(tmp_path)


@pytest.mark.parametrize("name", ["a", "a.bin", "a.idx", "*.bin", "*.idx", "*", "."])
def test_a_megatron_pair_is_found_by_any_of_its_names(name, tmp_path):
    write_megatron(tmp_path / "a", [[[1, 2]], [[3]]])
    (tmp_path / "README.md").write_text("About it")
    assert documents_of(tmp_path / name) == [[1, 2], [3]]


def test_pairs_and_stores_are_read_end_to_end_but_never_with_text(tmp_path):
    write_megatron(tmp_path / "a", [[[1], [2]], [[3], [4], [5]]])
    written(tmp_path / "store", [[6]])
    assert documents_of(tmp_path / "store", tmp_path / "a") == [[6], [1, 2], [3, 4, 5]]
    for stray in ("half.bin", "book.txt"):
        (tmp_path / stray).write_text("text")
        with pytest.raises(UserError, match=f"both tokens.*{stray}"):
            opened(tmp_path)


def test_a_special_token_is_passed_over_only_if_it_ends_every_document(tmp_path):
    eos = TOKENIZER["eos"]
    write_megatron(tmp_path / "a", [[[1, eos]], [], [[eos]], [[2, eos]]])
    assert documents_of(tmp_path) == [[1], [], [2]]
    write_megatron(tmp_path / "a", [[[1, eos]], [[eos, 2]]])
    assert documents_of(tmp_path) == [[1, eos], [eos, 2]]


@pytest.mark.parametrize(("edge", "verb"), [(0, "begin"), (-1, "end")])
def test_a_rare_document_without_the_others_special_token_is_refused_by_any_read_of_that_edge(edge, verb, tmp_path):
    documents = [[[TOKENIZER["bos"], 1, 2, 3, TOKENIZER["eos"]]] for _ in range(500)]
    documents[3][0][edge] = 9
    write_megatron(tmp_path / "a", documents)
    stream, slot = Stream(opened(tmp_path), gap=1), 3 * 4 + (2 if edge else 0)
    assert stream.read(np.array([0, 13, 16]), np.array([12, 14, 99])).tokens.max() == 3
    refusal = rf"a.bin: document 3 .* {verb} "
    for start, stop in [(slot, slot + 1), (0, 99)]:
        with pytest.raises(UserError, match=refusal):
            stream.read(np.array([start]), np.array([stop]))
    with pytest.raises(UserError, match=refusal):
        documents_of(tmp_path)


def test_a_pair_has_the_fingerprint_that_release_0_1_0_gave_it(tmp_path):
    write_megatron(tmp_path / "a", [[[at % 7, at % 5, TOKENIZER["eos"]]] for at in range(200)])
    assert opened(tmp_path).fingerprint == "b5fd3e6418f7fcdb85a464ceea40f2ed9fce90411b39e54dd58256d7337d1510"


@pytest.mark.parametrize("sequences", [1, 300])
def test_fairseqs_index_is_named_as_such(sequences, tmp_path):
    np.full(3 * sequences, 2, "<u2").tofile(tmp_path / "a.bin")
    arrays = np.full(sequences, 3, "<i4").tobytes() + (6 * np.arange(sequences, dtype="<i8")).tobytes()
    (tmp_path / "a.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, 8, sequences) + arrays)
    with pytest.raises(UserError, match=r"a.idx .*fairseq"):
        opened(tmp_path)


def test_a_cut_pair_and_one_of_floats_are_refused(tmp_path):
    for suffix in (".bin", ".idx"):
        write_megatron(tmp_path / "a", [[[1, 2]], [[3]]])
        os.truncate(tmp_path / f"a{suffix}", (tmp_path / f"a{suffix}").stat().st_size - 1)
        with pytest.raises(UserError, match=f"a{suffix} .*truncated"):
            opened(tmp_path)
    write_megatron(tmp_path / "a", [[[1, 2]]], "<f4")
    with pytest.raises(UserError, match=r"idx .*Megatron"):
        opened(tmp_path)
