"""Finding files, and text and JSON in every encoding and archive."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import os
import random
import re
import tracemalloc

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from blankverse.configs.data import DataConfig, FilesConfig
from blankverse.data_pipeline.discovery import locate
from blankverse.data_pipeline.readers import long_text, streams, table_layout, tables
from blankverse.data_pipeline.readers.options import ReadOptions
from blankverse.errors import RunError, UserError
from tests.data_pipeline.support import TEXTS, corpus_of, read, read_counting, write

RECORDS = [{"id": 1, "text": text} for text in TEXTS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)

SAVED_AS = {
    "clean": str.encode,
    "byte-order mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "big-endian UTF-16": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
    "blank lines at the ends": lambda text: f"\n \n{text}\n\t\n".encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them_give_the_same_documents(form, tmp_path):
    files = {
        "a.TXT": TEXTS[0] + "\n",
        "b.JSONL": LINES.replace("\n", "\n \n").replace('"text"', '"TEXT"'),
        "c.Json": json.dumps(RECORDS, indent=2) + "\n",
        "d.json": LINES,
        "e.json": json.dumps(TEXTS),
        "f.json": "".join(json.dumps(record, indent=2) + "\n" for record in RECORDS),
        "no-extension": LINES,
    }
    for name, text in files.items():
        (tmp_path / name).write_bytes(SAVED_AS[form](text))
    assert read(tmp_path) == [TEXTS[0], *TEXTS * 6]

    (tmp_path / "a.TXT").write_bytes(SAVED_AS[form](" one\ntwo \n\n \nthree\n"))
    assert read(tmp_path / "a.TXT", split="paragraph") == [" one\ntwo ", "three"]
    assert read(tmp_path / "a.TXT", split="line") == [" one", "two ", "three"]


@pytest.fixture(scope="module")
def in_small_blocks(tmp_path_factory):
    """Reads a file a few bytes at a time, so that every separator and character falls across an edge somewhere."""

    def read_so(name, content, block, **settings):
        path = tmp_path_factory.getbasetemp() / name
        path.write_bytes(content.encode())
        with pytest.MonkeyPatch.context() as patched:
            patched.setattr(streams, "_BLOCK", block)
            patched.setattr(long_text, "MAX_STRING_LENGTH", block)
            return read_counting(path, **settings)[0]

    return read_so


@given(st.lists(st.text().filter(str.strip), min_size=1), st.booleans(), st.integers(4, 40))
def test_json_gives_back_any_text(in_small_blocks, texts, escaped, block):
    records = [{"n": -1.5e-3, "ok": True, "body": text} for text in texts]
    lines = "\n".join(json.dumps(record, ensure_ascii=escaped) for record in records)
    assert in_small_blocks("any.jsonl", lines, block, text_field="body") == texts
    assert (
        in_small_blocks("any.json", json.dumps(records, ensure_ascii=escaped, indent=block % 2 or None), block) == texts
    )


@given(st.lists(st.sampled_from(["", " ", "\t", "a", " é b "])), st.sampled_from(["\n", "\r\n"]), st.integers(4, 12))
def test_paragraphs_and_lines_do_not_depend_on_where_reads_end(in_small_blocks, lines, line_end, block):
    paragraphs = "\n".join(line if line.strip() else "" for line in lines).split("\n\n")
    filled = [at for at, line in enumerate(lines) if line.strip()]
    expected = {
        "file": ["\n".join(lines[filled[0] : filled[-1] + 1])] if filled else [],
        "line": [line for line in lines if line.strip()],
        "paragraph": [text.strip("\n") for text in paragraphs if text.strip()],
    }
    for split, documents in expected.items():
        assert in_small_blocks("any.txt", line_end.join(lines), block, split=split) == documents


def test_globs_folders_and_lists_give_each_file_once_in_a_fixed_order(tmp_path):
    write(tmp_path, {name: name for name in ("b.txt", "a.txt", "deep/c.txt", ".hidden.txt", "odd[1].md")})
    (tmp_path / "deep/circle").symlink_to(tmp_path)
    assert read(tmp_path / "*.txt") == ["a.txt", "b.txt"]
    assert read(tmp_path / "b.txt", f"file://{tmp_path}") == ["b.txt", "a.txt", "deep/c.txt", "odd[1].md"]
    assert read(tmp_path / "odd[1].md") == ["odd[1].md"]
    (tmp_path / "deep/circle").unlink()
    assert read(tmp_path / "**/*.txt") == ["a.txt", "b.txt", "deep/c.txt"]


def test_a_source_tree_is_read_to_the_byte_without_its_binaries(tmp_path):
    code = {"Makefile": "all:\r\n", "a.py": "\ndef f():\r\n\treturn 1\r\n\n", "b.JS": "f();\r", "package.json": "{}\n"}
    write(tmp_path, code | {"__init__.py": "", "logo.png": "x", "program": b"\x7fELF\0", ".git/HEAD": "ref"})
    assert read_counting(tmp_path) == (list(code.values()), {"binary_files": 2, "empty_documents": 1})


def test_a_data_set_is_not_taken_for_a_source_tree_and_its_metadata_is_left_out(tmp_path):
    write(tmp_path, {"a.py": "a", "b.py": "b", "data.json": LINES, "README.md": "Read me", "dataset_info.json": "{}"})
    assert read_counting(tmp_path) == (TEXTS, {"companion_files": 4})


def test_one_script_does_not_change_how_the_files_beside_it_are_read(tmp_path):
    write(tmp_path, {"get.sh": "a", "wiki_00": LINES, "cache-0123456789abcdef.arrow": "", "x.jsonl": '"x"'})
    assert read_counting(tmp_path) == ([*TEXTS, "x"], {"companion_files": 2})
    write(tmp_path / "europarl", {"en.cs": "b\nc\n", "en.pt": "d\ne\n"})
    assert read(tmp_path / "europarl", split="line") == ["b", "c", "d", "e"]
    write(tmp_path, {"settings.json": '{"a": "b", "c": "d"}'})
    with pytest.raises(UserError, match=r"settings.json.*data.format=code"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("name", "codec", "text"),
    [
        *((name, "cp1252", "\u201ccafé\u201d costs €5…") for name in ("latin-1", "ISO-8859-1", "ascii", "cp1252")),
        ("x-sjis", "cp932", "日本語①"),
        ("utf-16-le", "utf-16-le", "naïve"),
        ("cp437", "cp437", "░ café"),
        ("iso-2022-kr", "iso2022_kr", "한국어"),
    ],
)
def test_an_encoding_has_its_web_or_python_name_and_a_byte_order_mark_overrides_it(name, codec, text, monkeypatch):
    monkeypatch.setattr(streams, "_BLOCK", 1)
    options = ReadOptions(FilesConfig().model_copy(update={"encoding": name}), "data")
    for content in (text.encode(codec), text.encode("utf-8-sig"), text.encode("utf-16")):
        assert "".join(streams.TextStream(io.BytesIO(content), "a.txt", options).chunks()) == text


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_a_failing_disk_or_network_is_never_skipped_as_damage(name, tmp_path, monkeypatch):
    class Expiring(io.BytesIO):
        def read(self, size=-1):
            if self.tell() > 1000:
                raise PermissionError("the token has expired")
            return super().read(size)

    write(tmp_path, {name: gzip.compress(NOISY_LINES) if name.endswith(".gz") else NOISY_LINES})
    content = (tmp_path / name).read_bytes()
    monkeypatch.setattr(type(tmp_path), "open", lambda *_: Expiring(content))
    with pytest.raises(RunError, match=f"{name}: the token has expired"):
        read(tmp_path, skip_bad=True)


def test_latin_1_is_refused_by_line_until_it_is_named(tmp_path):
    text = "plain\n" * 50_000 + "café"
    (tmp_path / "book.txt").write_bytes(text.encode("latin-1"))
    for split in ("file", "paragraph", "line"):
        with pytest.raises(UserError, match=r"book.txt, line 50001: .*utf-8.*data.encoding=windows-1252"):
            read(tmp_path, split=split)
    assert read(tmp_path, encoding="latin-1") == [text]


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"id": "a", "content": "c", "text": "t"}, "text"),
        ({"url": "u", "Content": "c"}, "Content"),
        ({"stars": 5, "review": "r"}, "review"),
        ({"content": "c", "body": "b"}, None),
        ({"question": "q", "answer": "a"}, None),
        ({"id": "a", "messages": []}, None),
        ({"doc_id": "a", "score": 1}, None),
    ],
)
def test_the_text_field_is_found_only_when_it_is_obvious(record, field, tmp_path):
    write(tmp_path, {"a.jsonl": json.dumps(record)})
    if field is None:
        with pytest.raises(UserError, match=rf"line 1: cannot tell.* {', '.join(record)}\).*data.text_field"):
            read(tmp_path, skip_bad=True)
    else:
        assert read(tmp_path) == [record[field]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '{"text": "cut', "a.jsonl, line 4: .*JSON"),
        ("a.jsonl", LINES + '{"body": "x"}', "line 4: .*'text'.*body.*data.text_field"),
        ("a.jsonl", '["x"]\n["y"]', "line 1: .*object"),
        ("a.jsonl", '{"text": null}', "line 1: 'text'.*null"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: .*surrogate"),
        ("a.jsonl", "[" * 100_000, "line 1: .*JSON"),
        ("a.jsonl", '{"text": " "}\n\n', "empty.*a.jsonl.*1 empty"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b" "c"},\n"and much more than a word"]', "line 3: .*JSON"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}\n', "a.json, line 4: .*truncated"),
        ("a.json", b'[\n"a",\n"\xe9"]', "a.json, line 3: .*utf-8"),
        ("a.txt", "", "empty.*a.txt"),
        ("a.txt", "P\0K\0", "a.txt: .*NUL.*data.encoding=utf-16le"),
        ("a.txt", "text".encode("utf-32"), "a.txt: .*NUL.*UTF-32.*UTF-8"),
        ("a.jsonl.gz", "plain", "a.jsonl.gz, line 1: .*gzip"),
        ("a.jsonl.gz", "", "a.jsonl.gz.*gzip.*empty"),
        ("a.tar.gz", "x", "a.tar.gz: .*Unpack"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_its_line_and_cause(name, content, message, tmp_path):
    write(tmp_path, {name: content})
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)


def test_skipping_is_counted_and_keeps_all_that_is_good(tmp_path, caplog):
    bad = b'{"text": "cut\n{"text": 7}\n{"text": "\xe9"}\n{"text": "' + b"x" * 200 + b'"}\n'
    write(tmp_path, {"a.jsonl": bad + LINES.encode(), "b.jsonl.gz": gzip.compress(LINES.encode())[:-4]})
    assert read_counting(tmp_path, skip_bad=True, max_characters=200) == (
        TEXTS * 2,
        {"bad_records": 4, "damaged_files": 1},
    )
    assert re.search("a.jsonl, line 4: .*max_characters", caplog.text)


def long_window_zstd(content):
    parameters = zstandard.ZstdCompressionParameters(window_log=31, enable_ldm=True, write_checksum=True)
    compressor = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    return compressor.compress(content) + compressor.flush()


ARCHIVES = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": zstandard.compress,
    "ZSTD": long_window_zstd,
}
NOISY = [random.Random(seed).randbytes(500).hex() for seed in range(600)]
NOISY_LINES = "".join(json.dumps({"text": text}) + "\n" for text in NOISY).encode()


@pytest.mark.parametrize("suffix", ARCHIVES)
def test_an_archive_of_several_members_is_read_whole_and_a_cut_one_is_an_error(suffix, tmp_path):
    path = tmp_path / f"a.jsonl.{suffix}"
    first, second = ARCHIVES[suffix](NOISY_LINES[:300_000]), ARCHIVES[suffix](NOISY_LINES[300_000:])
    path.write_bytes(first + second)
    assert read(path) == NOISY

    for kept in (len(first) // 2, len(first) + 20, len(first) + len(second) - 1):
        path.write_bytes((first + second)[:kept])
        documents, dropped = read_counting(path, skip_bad=True)
        assert (documents, dropped) == (NOISY[: len(documents)], {"damaged_files": 1})
        with pytest.raises(UserError, match=f"{path.name}, line {len(documents) + 1}: .*truncated"):
            read(path)

    path.write_bytes(first + b"junk" + second[4:])
    with pytest.raises(UserError, match=r"line \d+: .* archive"):
        read(path)


@pytest.mark.parametrize(
    ("name", "opening", "filler", "settings"),
    [
        ("a.txt", b"", b"a\n", {}),
        ("a.txt", b"", b"a\n", {"split": "paragraph"}),
        ("a.py", b"", b"\n", {}),
        ("a.jsonl", b'{"text": "', b"a", {}),
        ("a.json", b'[{"text": "', b"a", {}),
        ("a.csv", b'id,text\n1,"', b"a" * 99 + b"\n", {}),
    ],
)
def test_a_huge_record_is_refused_without_reading_it(name, opening, filler, settings, tmp_path, monkeypatch):
    """Ten gigabytes, in one and a half megabytes."""
    read_blocks, sizes = streams.read_blocks, []
    monkeypatch.setattr(streams, "read_blocks", lambda *file: (sizes.append(len(x)) or x for x in read_blocks(*file)))
    frame = zstandard.compress(filler * (10**6 // len(filler)))
    (tmp_path / f"{name}.zst").write_bytes(zstandard.compress(opening) + frame * 10_000)
    tracemalloc.start()
    with pytest.raises(UserError, match=r"line \d: .*2,000,000.*max_characters"):
        read(tmp_path, max_characters=2_000_000, **settings)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6 and sum(sizes) < 30e6


@pytest.mark.parametrize(
    ("name", "opening", "row", "closing", "copies"),
    [
        ("a.jsonl", "", '{"text": "%s"}\n', "", 3),
        ("a.json", "[", '{"text": "%s"},', '"end"]', 4),
        ("a.csv", "id,text\n", "1,%s\n", "", 6),
        ("a.tsv", "id\ttext\n", '1\t"%s,"\n', "", 6),
    ],
)
def test_huge_records_take_a_few_copies_to_parse_and_none_afterwards(
    name, opening, row, closing, copies, tmp_path, monkeypatch
):
    """The text takes one byte per character, so the `csv` module's buffer is four of a table's copies."""
    for module, limit in (
        (long_text, "MAX_STRING_LENGTH"),
        (table_layout, "MAX_SAMPLED_LINE"),
        (tables, "MAX_SAMPLED_LINE"),
    ):
        monkeypatch.setattr(module, limit, 1000)
    size = 2**21 - 20
    write(tmp_path, {name: opening + row % ("a" * size) * 5 + closing})
    documents = corpus_of(tmp_path).documents()
    tracemalloc.start()
    lengths = [len(next(documents)) for _ in range(5)]
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert min(lengths) >= size
    assert held < size / 2
    assert peak < (copies + 0.5) * size


def test_paths_that_lead_to_no_file_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"data\.files.*no files"):
        read(tmp_path)
    (tmp_path / "a.txt").write_text("x")
    with pytest.raises(UserError, match=r"data\.files.*b\.txt"):
        read(tmp_path / "a.txt", tmp_path / "b.txt")
    with pytest.raises(UserError, match="ftp://"):
        read("ftp://127.0.0.1/a.txt")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("gone")
    with pytest.raises(UserError, match=r"link: .*pipe"):
        read(tmp_path)
    assert read_counting(tmp_path, skip_bad=True) == (["x"], {"damaged_files": 2})


def test_the_built_in_corpus_has_prose_and_source():
    documents = list(locate(DataConfig(), "data"))
    assert sum(map(len, documents)) > 5_000_000
    assert any(text.startswith('The "assert" statement') for text in documents)
    assert sum("class JSONDecoder(" in text for text in documents) == 1
