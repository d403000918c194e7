"""Which files of a folder or a glob become training text."""

import gzip
import io
import json
import logging
import tarfile

import pytest

import blankverse
from blankverse.data_pipeline.readers.outputs import STUDY_KEYS
from blankverse.errors import UserError
from blankverse.evaluation.studies.config import Study
from tests.data_pipeline.support import ODD_NAMES, TEXTS, corpus_of, read, read_counting, write
from tests.support import cli, read_metrics

BOOKS = {"a.txt": "Call me Ishmael. " * 400, "deep/b": "Some years ago."}
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"
RTF = r"{\rtf1\ansi\deff0 {\fonttbl{\f0 Times;}} Call me \b Ishmael\b0 .\par}"
HTML = "<!DOCTYPE html>\n<html><body>404 Not Found</body></html>"


def tar_of(text):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo("böök.txt")
        member.size = len(text)
        archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


BY_NAME = (
    "README README.md readme.txt LICENSE LICENSE-MIT COPYING CITATION.cff MD5SUMS sha256sums.txt a.txt.sha256 "
    "dataset_info.json metadata.csv load.py download.sh wget-log index.html settings.yaml a.txt.dvc "
    "desktop.ini Thumbs.db a.txt:Zone.Identifier __MACOSX/c.txt a.txt~ #a.txt# a.bak a.txt.orig ~$a.docx "
    "c.txt.part c.txt.crdownload train.log nohup.out slurm-12.out c.rtf c.tar.gz c.txz tokenizer.json"
)
BY_CONTENT = {
    "rtf.txt": RTF,
    "rtf": RTF,
    "page.txt": HTML,
    "paper": "%PDF-1.4\n1 0 obj",
    "tar.txt": tar_of("long " * 50_000),
    "tar.txt.gz": gzip.compress(tar_of("long " * 50_000)),
    "run.txt": "# Mine\r\nextends: bert-tiny\r\ndata.files:\r\n- .\r\n\r\n",
    "guesses.jsonl": '{"prediction": "good", "text": "a film"}\n',
}


@pytest.mark.parametrize("pattern", ["", "*", "**/*"])
def test_files_that_are_not_the_corpus_are_left_out_and_named(pattern, tmp_path, caplog):
    others = dict.fromkeys(BY_NAME.split(), "Not the corpus.") | BY_CONTENT
    write(tmp_path, BOOKS | others)
    with caplog.at_level(logging.INFO):
        documents, dropped = read_counting(tmp_path / pattern)
    assert documents == list(BOOKS.values())
    assert sum(dropped.values()) == len(others)
    assert [name for name in others if f"{tmp_path}/{name}" not in caplog.text] == []


def test_the_keys_that_identify_a_study_file_match_its_schema():
    assert set(Study.model_fields) == STUDY_KEYS


def test_a_file_that_is_asked_for_is_read_whatever_its_name(tmp_path):
    write(tmp_path, {"a/README.md": "a", "b/README.md": "b", "b/c.log": "c", "b/d.html": "<p>d", "b/e.html": "<p>e"})
    assert read(tmp_path / "*/README.md") == ["a", "b"]
    assert read(tmp_path / "b/*.log") == read(tmp_path / "b/c.log") == ["c"]
    assert read(tmp_path / "b") == ["<p>d", "<p>e"]
    both = corpus_of(tmp_path / "b", tmp_path / "b/README.md")
    assert (list(both), list(both.left_out)) == (["<p>d", "<p>e", "b"], [f"{tmp_path}/b/c.log"])


@pytest.mark.parametrize(
    ("name", "cause"),
    [("rtf.txt", "RTF"), ("tar.txt.gz", "tar.*Unpack"), ("page.txt", "HTML.*format=text")],
)
def test_a_named_file_of_another_format_is_refused(name, cause, tmp_path):
    write(tmp_path, BY_CONTENT)
    with pytest.raises(UserError, match=cause):
        read(tmp_path / name)


def test_a_download_that_is_still_packed_is_not_replaced_by_its_side_files(tmp_path):
    write(tmp_path, {"README.md": "Read me", "load.py": "import datasets", "data.zip": POINTER})
    with pytest.raises(UserError, match=r"empty.*data.zip.*README.md, .*load.py. Unpack"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["c.txt", "c", "c.jsonl.zst", "c.parquet", "c.csv", "c.array_record"])
@pytest.mark.parametrize("pointer", [POINTER, POINTER.replace("\n", "\r\n"), "/annex/objects/SHA256E-s9--00.txt\n"])
def test_a_pointer_to_missing_data_stops_the_command(name, pointer, tmp_path):
    write(tmp_path, BOOKS | {name: pointer})
    with pytest.raises(UserError, match=f"{name}: .*git lfs pull"):
        read(tmp_path)
    assert read_counting(tmp_path, skip_bad=True) == (list(BOOKS.values()), {"damaged_files": 1})


@pytest.mark.parametrize("split", [None, "line"])
def test_json_is_read_as_json_under_the_name_of_text(split, tmp_path):
    records = [{"id": 1, "text": text} for text in TEXTS]
    lines = "".join(json.dumps(record) + "\n" for record in records)
    write(tmp_path, {"a.txt": lines, "b.txt.gz": gzip.compress(lines.encode()), "c": json.dumps(records, indent=1)})
    assert read(tmp_path, split=split) == TEXTS * 3
    write(tmp_path, {"a.txt": '{"text": "a"}\nand prose'})
    with pytest.raises(UserError, match=r"a.txt, line 2: .*JSON.*data.format=text"):
        read(tmp_path)
    assert read(tmp_path / "a.txt", format="text") == ['{"text": "a"}\nand prose']


@pytest.mark.parametrize("name", ODD_NAMES)
def test_a_path_that_exists_is_taken_literally(name, tmp_path, monkeypatch):
    write(tmp_path, {f"{name}/{name}.txt": "ours", "a1b/a1b.txt": "other"})
    monkeypatch.chdir(tmp_path)
    for pattern in (name, f"{name}/", f"{name}/{name}.txt", f"{name}/*.txt"):
        assert read(pattern) == read(f"{tmp_path}/{pattern}") == ["ours"]


def test_a_note_beside_stores_is_not_taken_for_the_corpus(run, corpus, tmp_path):
    cli("prepare", corpus, "--tokenizer", run, "--out", tmp_path / "stores/web")
    write(tmp_path / "stores", {"notes.txt": "To do"})
    with pytest.raises(UserError, match=r"token_store.json.*notes.txt"):
        corpus_of(tmp_path / "stores")


@pytest.mark.parametrize("run_dir", ["runs/a", "."])
def test_a_run_on_its_own_folder_resumes_whatever_blankverse_writes_there(run_dir, job, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = read(corpus)
    write(tmp_path, {"text.jsonl": corpus.read_bytes()})
    settings = ["data.files=.", f"run.dir={run_dir}", "run.cache_dir=cache", "log.tensorboard=true"]
    monkeypatch.setattr("blankverse.trainer.tuning.use_compilation_cache", lambda _: None)
    signature = corpus_of(".").signature()
    blankverse.train(job(*settings, "train.steps=4"))

    for command in (
        f"export {run_dir} --out model",
        f"report {run_dir} --out page.html",
        f"prepare . --tokenizer {run_dir} --out store",
        "tokenizer train . --vocab-size 420 --kind byte-bpe --out tok",
    ):
        assert cli(*command.split()).exit_code == 0
    write(
        tmp_path, {"mine.yaml": "extends: gpt2-tiny\n", f"{run_dir}/job/config.yaml": "", f"{run_dir}/job/run.sh": "x"}
    )
    assert corpus_of(".").signature() == signature
    assert read(".") == read("*") == read("**/*") == read("**/*.jsonl") == texts
    assert read(".", format="code") == [corpus.read_text()]

    blankverse.train(job(*settings, "train.steps=6"))
    assert [line["step"] for line in read_metrics(tmp_path / run_dir)] == [1, 2, 3, 4, 5, 6]
