"""Corpora, stores and Megatron pairs in S3, served by moto on loopback."""

import gzip
import io
import json
import random
import zlib

import boto3
import pyarrow
import pyarrow.parquet
import pytest
from array_record.python.array_record_module import ArrayRecordWriter

import blankverse
from blankverse.errors import RunError, UserError
from blankverse.storage import folders
from tests.data_pipeline.support import ODD_NAMES, TEXTS, corpus_of, read, write_megatron
from tests.storage.s3_server import serve_s3
from tests.support import cli, read_metrics, repeatable, word_tokenizer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def bucket():
    with pytest.MonkeyPatch.context() as patched, serve_s3(patched):
        yield boto3.resource("s3").create_bucket(Bucket="corpora")


def test_files_folders_and_globs_are_read_from_a_bucket(bucket, tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS}), tmp_path / "b.parquet")
    writer = ArrayRecordWriter(str(tmp_path / "c.array_record"), "group_size:1")
    writer.write(b"a record")
    writer.close()
    files = {
        "a.jsonl.gz": gzip.compress(b'{"text": "a line"}\n'),
        "deep/": b"",
        "deep/b.parquet": (tmp_path / "b.parquet").read_bytes(),
        "deep/c.array_record": (tmp_path / "c.array_record").read_bytes(),
        ".hidden/d.txt": b"hidden",
    }
    for name, content in files.items():
        bucket.put_object(Key=f"text/{name}", Body=content)
    for pattern in ("text", "text/", "text/*", "text/**/*"):
        assert read(f"s3://corpora/{pattern}") == ["a line", *TEXTS, "a record"]
    assert read("s3://corpora/text/**/*.parquet") == read("s3://corpora/text/deep/b.parquet") == TEXTS

    before = corpus_of("s3://corpora/text").signature()
    bucket.put_object(Key="text/a.jsonl.gz", Body=gzip.compress(b'{"text": "a lime"}\n'))
    assert corpus_of("s3://corpora/text").signature() != before
    for missing in ("s3://corpora/nothing", "s3://no-such-bucket/text"):
        with pytest.raises(UserError, match=missing):
            read(missing)


@pytest.mark.parametrize("name", ODD_NAMES)
def test_any_name_in_a_bucket_is_taken_literally_and_a_run_beside_the_text_is_left_out(bucket, name):
    top = f"odd-{ODD_NAMES.index(name)}"
    run = {f"run/{one}": b"x" for one in ("run.json", "config.yaml", "checkpoints/1/commit_success.txt")}
    for key, content in ({f"{name}/{name}.txt": b"ours", "a1b/a1b.txt": b"other"} | run).items():
        bucket.put_object(Key=f"{top}/{key}", Body=content)
    for pattern in (name, f"{name}/", f"{name}/{name}.txt", f"{name}/*.txt"):
        assert read(f"s3://corpora/{top}/{pattern}") == ["ours"]
    for pattern in ("", "/**/*.txt"):
        assert sorted(read(f"s3://corpora/{top}{pattern}")) == ["other", "ours"]


def test_a_run_reads_from_a_bucket_the_store_that_two_machines_wrote_there(bucket, corpus, job, tmp_path):
    bucket.upload_file(str(corpus), "corpus.jsonl")
    cli("tokenizer", "train", "s3://corpora/corpus.jsonl", "--vocab-size", 420, "--out", tmp_path / "tokenizer")
    options = ["--tokenizer", tmp_path / "tokenizer", "--json", "--out"]
    local = json.loads(cli("prepare", corpus, *options, tmp_path / "store").stdout)
    for shard in ("1/2", "0/2"):
        remote = cli("prepare", "s3://corpora/corpus.jsonl", "--shard", shard, *options, "s3://corpora/store")
    assert json.loads(remote.stdout)["fingerprint"] == local["fingerprint"]

    for name, files in (("local", tmp_path / "store"), ("remote", "s3://corpora/store")):
        blankverse.train(job(f"data.files={files}", "data.vocab_size=32000", name=name))
    assert repeatable(read_metrics(tmp_path / "remote")) == repeatable(read_metrics(tmp_path / "local"))


def test_a_file_too_large_for_memory_is_streamed_to_a_bucket_whole_or_not_at_all(bucket, monkeypatch):
    class Failing(io.BytesIO):
        def read(self, size=-1):
            if self.tell():
                raise OSError("the disk failed")
            return super().read(size)

    monkeypatch.setattr(folders, "_MAX_BYTES_IN_MEMORY", 100_000)
    folder, content = folders.Folder("s3://corpora/large"), random.Random(0).randbytes(250_000)
    folder.upload("parts/a.bin", io.BytesIO(content))
    assert (folder.read("parts/a.bin"), folder.crc("parts/a.bin")) == (content, zlib.crc32(content))
    with pytest.raises(RunError, match="the disk failed"):
        folder.upload("parts/b.bin", Failing(content))
    assert folder.names() == ["parts/a.bin"]


def test_a_megatron_pair_is_read_in_place_in_a_bucket_and_a_cut_one_refused(bucket, tmp_path):
    write_megatron(tmp_path / "pair", [[[1, 2]], [[3]]])
    for name in ("pair.bin", "pair.idx"):
        bucket.upload_file(str(tmp_path / name), f"megatron/{name}")
    store = corpus_of("s3://corpora/megatron/pair").open(word_tokenizer())
    assert [ids.tolist() for ids in store] == [[1, 2], [3]]
    bucket.put_object(Key="megatron/pair.bin", Body=b"\1\0")
    with pytest.raises(UserError, match=r"s3://corpora/megatron/pair.bin.*corrupt"):
        corpus_of("s3://corpora/megatron").open(word_tokenizer())
