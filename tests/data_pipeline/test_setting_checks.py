"""A setting of the user's that none of the files uses is refused."""

import gzip
import json
import re

import pyarrow
import pyarrow.parquet
import pytest

import blankverse
from blankverse.configs.loader import to_yaml
from blankverse.data_pipeline.readers.options import READING_SETTINGS
from blankverse.errors import UserError
from blankverse.finetuning.host import check_file_settings
from blankverse.objectives.registry import Objective
from blankverse.trainer.inputs import locate_data
from tests.data_pipeline.support import write
from tests.support import cli, word_tokenizer

VALUES = {
    "format": "jsonl",
    "split": "line",
    "sentences": "lines",
    "text_field": "body",
    "encoding": "latin-1",
    "skip_bad": "true",
    "max_characters": "50",
}
UNUSED = {
    "prose.txt": {"text_field"},
    "records.jsonl": {"split"},
    "records.txt.gz": {"split"},
    "table.csv": {"split"},
    "table.parquet": {"split", "encoding"},
    "store": set(VALUES),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, line = tmp_path_factory.mktemp("applicability"), '{"body": "w1 w2"}\n'
    texts = {"prose.txt": "w1 w2", "records.jsonl": line, "table.csv": "body\nw1 w2\n"}
    write(folder, texts | {"records.txt.gz": gzip.compress(line.encode())})
    pyarrow.parquet.write_table(pyarrow.table({"body": ["w1 w2"]}), folder / "table.parquet")
    word_tokenizer().write(folder)
    assert cli("prepare", folder / "prose.txt", "--tokenizer", folder, "--out", folder / "store").exit_code == 0
    return folder


@pytest.fixture(autouse=True)
def among_the_files(files, monkeypatch):
    monkeypatch.chdir(files)


def refused(*overrides, source="gpt-tiny", is_new=True):
    """Return the key that a run refuses, if any."""
    objective = Objective.of(blankverse.load_config(source, overrides))
    try:
        locate_data(objective.config, is_new=is_new)
    except UserError as error:
        key, _, rest = str(error).partition(" ")
        assert rest.startswith("has no effect")
        return key
    return None


@pytest.mark.parametrize("name", UNUSED)
def test_each_setting_is_refused_for_just_the_formats_that_do_not_use_it(name):
    assert set(VALUES) == set(READING_SETTINGS)
    found = {refused(f"data.files={name}", f"data.{key}={value}") for key, value in VALUES.items()}
    assert found - {None} == {f"data.{key}" for key in UNUSED[name]}


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ("data.files=[prose.txt,records.jsonl] data.split=line data.text_field=body", None),
        ("data.files=records.jsonl data.format=text data.split=line", None),
        ("data.files=records.txt.gz data.format=text data.text_field=body", "data.text_field"),
        ("data.files=store data.split=file data.skip_bad=false data.encoding=utf-8 data.vocab_size=32000", None),
        ("data.files=store data.validation.a.files=prose.txt data.split=line", None),
        ("data.files=prose.txt data.validation.a={files:~store,split:~line}", "data.validation.a.split"),
        ("data.sources={a:~{files:~store},b:~{files:~prose.txt}} data.split=line", None),
        ("data.sources={a:~{files:~store,split:~line},b:~{files:~prose.txt}}", "data.sources.a.split"),
        ("data.sources={a:~{files:~prose.txt,split:~paragraph}} data.split=line", "data.split"),
        ("data.files=store data.vocab_size=500", "data.vocab_size"),
        ("data.sources={a:~{files:~store},b:~{files:~prose.txt}} data.kind=unigram", "data.kind"),
        ("data.files=prose.txt data.validation.a.files=store data.vocab_size=500", None),
    ],
)
def test_a_setting_counts_if_any_set_that_has_or_inherits_it_uses_it(overrides, key):
    assert refused(*(one.replace("~", " ") for one in overrides.split())) == key


def test_only_the_users_own_values_count(tmp_path):
    assert blankverse.load_config("gpt-tiny").data.vocab_size != 32_000 and refused("data.files=store") is None
    config = blankverse.load_config("gpt-tiny", ["data.files=store", "data.split=line", "data.vocab_size=500"])
    write(
        tmp_path, {"stored.yaml": to_yaml(config), "own.yaml": "extends: gpt-tiny\ndata: {files: store, split: line}"}
    )
    assert refused(source=tmp_path / "stored.yaml") is None
    assert refused(source=tmp_path / "own.yaml") == "data.split"
    assert refused("data.files=records.jsonl", source=tmp_path / "own.yaml") is None
    # A run that has begun cannot drop it, since that would be a change of settings.
    assert refused("data.files=store", "data.vocab_size=500", is_new=False) is None


@pytest.mark.parametrize("setting", ["split=line", "sentences=lines", "text_field=body"])
def test_labelled_files_use_no_setting_of_a_corpus(setting):
    config = blankverse.load_config("gpt-tiny", ["data.files=[prose.txt, table.csv]", f"data.{setting}"])
    with pytest.raises(UserError, match=f"data.{setting.partition('=')[0]} .*no effect"):
        check_file_settings(config)


@pytest.mark.parametrize(
    ("command", "key"),
    [
        ("prepare records.jsonl --tokenizer . --split line --out {out}", "--split"),
        ("prepare table.parquet --tokenizer . --encoding latin-1 --out {out}", "--encoding"),
        ("tokenizer train prose.txt --vocab-size 500 --text-field body --out {out}", "--text-field"),
        ("train gpt-tiny data.files=store data.vocab_size=500 run.dir={out}", "data.vocab_size"),
        ("train ngram-tiny data.files=records.jsonl data.split=paragraph run.dir={out}", "data.split"),
        ("submit gpt-tiny data.files=store data.split=line run.dir={out} --on local", "data.split"),
        ("ladder prose.txt data.text_field=body", "data.text_field"),
    ],
)
def test_a_command_exits_with_2_and_writes_nothing(command, key, tmp_path):
    result = cli(*command.format(out=tmp_path / "out").split())
    assert (result.exit_code, bool(re.search(f"{re.escape(key)} .*no effect", result.stderr))) == (2, True), (
        result.stderr
    )
    assert not list(tmp_path.iterdir())


def test_scoring_refuses_an_unused_setting_but_not_one_from_the_run(tmp_path):
    write(tmp_path, {"a.txt": "a b a\nb a b\n" * 9, "a.jsonl": json.dumps({"text": "a b"})})
    settings = [f"data.files={tmp_path}/a.txt", f"run.dir={tmp_path}/run", "data.split=line"]
    assert cli("train", "ngram-tiny", *settings).exit_code == 0
    command = ["eval", tmp_path / "run", "--data", tmp_path / "a.jsonl"]
    assert cli(*command).exit_code == 0
    assert re.search("data.split .*no effect", cli(*command, "data.split=line").stderr)
