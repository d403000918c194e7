import codecs
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blankverse.configs.schema import DataConfig
from blankverse.data_pipeline.readers import find_corpus
from blankverse.errors import UserError

TEXTS = ["Call me Ishmael.\nSome years ago", "naïve 日本語 \u2028 🙂"]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def read(*files, **settings):
    return list(find_corpus(DataConfig(files=tuple(map(str, files)), **settings)))


SAVED_AS = {
    "clean": str.encode,
    "byte-order mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "big-endian UTF-16": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them_give_the_same_documents(form, tmp_path):
    (tmp_path / "a.TXT").write_bytes(SAVED_AS[form](TEXTS[0]))
    (tmp_path / "b.JSONL").write_bytes(SAVED_AS[form]("\n" + LINES.replace("\n", "\n \n").rstrip()))
    assert read(tmp_path) == [TEXTS[0], *TEXTS]


@given(st.lists(st.text().filter(str.strip), min_size=1), st.booleans())
def test_json_lines_give_back_any_text(tmp_path_factory, texts, escaped):
    path = tmp_path_factory.getbasetemp() / "any.jsonl"
    path.write_bytes("\n".join(json.dumps({"body": text}, ensure_ascii=escaped) for text in texts).encode())
    assert read(path, text_field="body") == texts


def test_globs_folders_and_lists_give_each_file_once_in_a_fixed_order(tmp_path):
    for name in ("b.txt", "a.txt", "deep/c.txt", ".hidden.txt", "odd[1].md"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert read(tmp_path / "*.txt") == ["a.txt", "b.txt"]
    assert read(tmp_path / "**/*.txt") == ["a.txt", "b.txt", "deep/c.txt"]
    assert read(tmp_path / "b.txt", tmp_path) == ["b.txt", "a.txt", "deep/c.txt", "odd[1].md"]
    assert read(tmp_path / "odd[1].md") == ["odd[1].md"]


def test_latin_1_is_refused_by_line_until_it_is_named(tmp_path):
    text = "plain\n" * 50_000 + "café"
    (tmp_path / "book.txt").write_bytes(text.encode("latin-1"))
    with pytest.raises(UserError, match=r"book.txt, line 50001: not valid utf-8.*data.encoding=latin-1"):
        read(tmp_path)
    assert read(tmp_path, encoding="latin-1") == [text]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '{"text": "cut', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", '{"content": "x"}', "line 1: no field 'text' \\(it has: content\\). Set data.text_field"),
        ("a.jsonl", '["x"]', "line 1: expected an object"),
        ("a.jsonl", '{"text": null}', "line 1: 'text' is null, not text"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: the text holds half of a surrogate pair"),
        ("a.jsonl", '{"text": " "}\n\n', "the corpus is empty"),
        ("a.txt", "", "the corpus is empty: .*a.txt holds no text"),
        ("a.txt", "P\0K\0", "a.txt holds NUL bytes"),
        ("a.jsonl.gz", "x", "cannot read .gz files"),
        ("a.csv", "text\nx", "cannot read .csv files"),
    ],
)
def test_a_bad_file_is_named_with_its_line_and_cause(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)


def test_paths_that_lead_to_no_file_are_refused(tmp_path):
    with pytest.raises(UserError, match="holds no files"):
        read(tmp_path)
    (tmp_path / "a.txt").write_text("x")
    with pytest.raises(UserError, match=r"b.txt matches no file"):
        read(tmp_path / "a.txt", tmp_path / "b.txt")
    with pytest.raises(UserError, match="is a URL"):
        read("s3://bucket/a.txt")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="a pipe"):
        read(tmp_path)


def test_the_built_in_corpus_has_prose_and_source():
    documents = list(find_corpus(DataConfig()))
    assert sum(map(len, documents)) > 5_000_000
    assert any(text.startswith('The "assert" statement') for text in documents)
    assert sum("class JSONDecoder(" in text for text in documents) == 1
