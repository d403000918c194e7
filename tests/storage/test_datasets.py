"""Hugging Face datasets by name, from a stand-in for the Hub, and the limit on tokens."""

import io
import json
import random
import threading

import huggingface_hub.constants
import huggingface_hub.hf_api
import pyarrow
import pyarrow.parquet
import pytest

import blankverse
from blankverse import RunError, UserError
from blankverse.configs.revisions import with_stored_revisions
from blankverse.data_pipeline import preparation
from blankverse.data_pipeline.preparation import Preparation
from blankverse.storage.datasets import DatasetName, pin
from blankverse.storage.folders import Folder
from blankverse.storage.listing import list_files
from tests.data_pipeline.support import corpus_of, read
from tests.storage.hub_server import Hub
from tests.support import cli, read_metrics, repeatable, rewind, word_tokenizer

CARD = [
    {"config_name": "all", "default": True, "data_files": [{"split": "train", "path": "data/*/*"}]},
    {
        "config_name": "sample-1",
        "data_files": [{"split": "train", "path": ["data/b/*"]}, {"split": "dev", "path": "d*.csv"}],
    },
    {"config_name": "by-folder", "data_dir": "data/a"},
]
LAYOUTS = {
    "shards": ["data/train-00000-of-00002.csv", "data/train-00001-of-00002.csv", "data/extra-00000-of-00001.csv"],
    "folders": ["train/a.csv", "train/b/c.csv", "valid/test.csv", "my_test/a.csv", "README.md"],
    "names": ["wiki.train.csv", "wiki.dev.csv", "a/test_1.csv", "contest.csv", "dataset_infos.json"],
    "no splits": ["a.csv", "b/c.csv", ".gitattributes", "README.md"],
}
SPLITS = {
    "shards": {"train": [0, 1], "extra": [2]},
    "folders": {"train": [0, 1], "validation": [2], "test": [3]},
    "names": {"train": [0], "validation": [1], "test": [2]},
    "no splits": {"train": [0, 1]},
}


@pytest.fixture
def hub(monkeypatch):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        yield server
        server.shutdown()


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), content := io.BytesIO())
    return content.getvalue()


def test_a_name_resolves_to_the_files_that_the_card_gives_its_configuration_and_split(hub):
    files = {f"data/{name}.parquet": parquet(text=[name]) for name in ("a/1", "b/2", "b/3")}
    sha = hub.commit("team/web", files | {"dev.csv": b"text\nheld out\n", "README.md": b"# Web"}, configs=CARD)
    assert read("dataset://team/web") == read("dataset://team/web@main:all:train") == ["a/1", "b/2", "b/3"]
    assert read("dataset://team/web:sample-1") == ["b/2", "b/3"] and read("dataset://team/web:by-folder") == ["a/1"]
    assert read("dataset://team/web:sample-1:dev") == ["held out"]
    before = corpus_of("dataset://team/web").signature()
    hub.commit("team/web", files | {"data/a/0.parquet": parquet(text=["new"])}, configs=CARD)
    assert corpus_of("dataset://team/web").signature() != before == corpus_of(f"dataset://team/web@{sha}").signature()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_with_no_card_the_files_names_give_the_splits(hub, layout):
    sha = hub.commit("team/plain", dict.fromkeys(LAYOUTS[layout], b"text\nword\n"))
    for split, indices in SPLITS[layout].items():
        found = [file.name for file in list_files(f"dataset://team/plain::{split}", stop_at="")]
        assert found == [f"hf://datasets/team/plain@{sha}/{LAYOUTS[layout][index]}" for index in indices]


@pytest.mark.wide
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_datasets_library_finds_the_same_splits(layout, tmp_path):
    from datasets.data_files import DataFilesDict, get_data_patterns  # lm-evaluation-harness installs it.

    for name in LAYOUTS[layout]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("text\nword\n")
    found = DataFilesDict.from_patterns(get_data_patterns(str(tmp_path)), str(tmp_path))
    expected = {split: [str(tmp_path / LAYOUTS[layout][at]) for at in own] for split, own in SPLITS[layout].items()}
    assert {str(split): list(files) for split, files in found.items()} == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("team/none", "no dataset team/none"),
        ("team/gated", "gated.*hf auth login"),
        ("team/web@v9", "no revision v9"),
        ("team/web:sample-2", "Did you mean sample-1"),
        ("team/web:sample-1:test", "no split test.*dev, train"),
        ("team/languages", "several configurations.*de, fr"),
        ("team/script", "no Parquet"),
        ("team/web/data", "OWNER/NAME"),
    ],
)
def test_a_name_that_gives_no_files_is_refused_with_the_cause(hub, name, message):
    for repository in ("team/web", "team/gated"):
        hub.commit(repository, {"data/b/1.csv": b"text\nword\n"}, configs=CARD)
    hub.commit("team/languages", {"de.csv": b"x"}, configs=[{"config_name": "de"}, {"config_name": "fr"}])
    hub.commit("team/script", {"script.py": b"import os"})
    hub.gated.add("team/gated")
    with pytest.raises(UserError, match=message):
        read(f"dataset://{name}")


def test_an_outage_of_the_hub_is_no_mistake_of_the_users(hub):
    hub.is_down = True
    with pytest.raises(RunError, match="dataset://team/web"):
        read("dataset://team/web")


@pytest.mark.parametrize(
    "text", ["a", "a/b.c@refs/convert/parquet", "a/b:c d", "a/b::test", "a/b@v1:20231101.en:train"]
)
def test_a_name_is_written_as_it_was_parsed(text):
    assert str(DatasetName.parse(f"dataset://{text}")) == f"dataset://{text}"


def test_a_run_keeps_the_commit_that_it_began_with(hub, job, corpus, run, tmp_path):
    sha = hub.commit("team/web", {"train.jsonl": corpus.read_bytes()})
    assert pin("dataset://team/web@main") == f"dataset://team/web@main={sha}" and read(f"dataset://team/web@main={sha}")
    from_hub = blankverse.train(job("data.files=dataset://team/web", name="from_hub")).run_dir
    assert blankverse.load_config(from_hub / "config.yaml").data.files == (f"dataset://team/web@{sha}",)
    hub.commit("team/web", {"train.jsonl": b'{"text": "something else"}'})
    rewind(from_hub, tmp_path / "resumed", 8)
    resumed = blankverse.train(job("data.files=dataset://team/web", name="resumed")).run_dir
    assert repeatable(read_metrics(resumed)) == repeatable(read_metrics(run))


def test_a_stored_commit_is_kept_only_for_the_revision_that_it_was_found_by():
    def config(*revisions):
        names = (f"data.sources.s{at}.files=dataset://a/b{one}" for at, one in enumerate(revisions))
        return blankverse.load_config("gpt-tiny", list(names))

    stored = config(f"@v1={'1' * 40}", f"@v2={'2' * 40}", f"@{'3' * 40}", f"@{'4' * 40}")
    assert with_stored_revisions(config("@v1", "@v2", "", f"@{'4' * 40}"), stored) == stored
    assert with_stored_revisions(config("@v3"), stored) == config("@v3")


def test_finetuning_reads_two_splits(hub, finished, tmp_path):
    examples = parquet(sentence=["the ship sailed", "a whale slept"] * 8, label=[0, 1] * 8)
    hub.commit("team/labels", {f"data/{split}-00000-of-00001.parquet": examples for split in ("train", "validation")})
    splits = ["--train", "dataset://team/labels", "--dev", "dataset://team/labels::validation"]
    result = cli("finetune", finished("mlm"), "--task", "classify", *splits, "--out", tmp_path / "tuned", "--dry-run")
    assert result.exit_code == 0 and result.stderr.count("Read 16 example(s)") == 2, result.stderr


def test_prepare_stops_at_the_limit_and_opens_no_later_file(hub, run, tmp_path, monkeypatch):
    monkeypatch.setattr(preparation, "PART_CHARACTERS", 500)
    sha = hub.commit(
        "team/web", {f"{index}.parquet": parquet(text=["the ship sailed north"] * 50) for index in range(5)}
    )
    command = ["prepare", "dataset://team/web", "--tokenizer", run, "--out", tmp_path / "store", "--json"]
    length = len(blankverse.load(run).tokenizer.encode("the ship sailed north"))
    result = json.loads(cli(*command, "--max-tokens", f"{60 * length - 1}e0").stdout)
    assert (result["documents"], result["text_bytes"], result["datasets"]) == (
        60,
        60 * 21,
        [f"dataset://team/web@{sha}"],
    )
    assert set(hub.downloads) == {"0.parquet", "1.parquet"}
    assert cli(*command, "--max-tokens", 5, "--shard", "0/2").exit_code == 2


@pytest.mark.parametrize("seed", range(5))
def test_a_limited_store_is_the_store_of_the_first_documents_even_after_an_interruption(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(preparation, "PART_CHARACTERS", 2000)
    rng, tokenizer = random.Random(seed), word_tokenizer()
    texts = [" ".join(f"w{rng.randrange(9)}" for _ in range(rng.randint(1, 40))) for _ in range(60)]
    for index in range(3):
        (tmp_path / f"{index}.jsonl").write_text(
            "".join(json.dumps({"text": one}) + "\n" for one in texts[index * 20 :][:20])
        )
    documents = [tokenizer.encode(text).tolist() for text in texts]
    count = rng.randint(1, 60)
    limit = sum(map(len, documents[:count])) - rng.randrange(len(documents[count - 1]))
    job, folder = (
        Preparation(corpus_of(tmp_path / "*.jsonl"), tokenizer, max_tokens=limit),
        Folder(str(tmp_path / "out")),
    )
    whole = job.run(folder).manifest
    assert [ids.tolist() for ids in whole.open()] == documents[:count]
    folder.delete(["token_store.json", rng.choice([name for name in sorted(folder.names()) if name.endswith(".bin")])])
    assert job.run(folder).manifest.contents == whole.contents
    later = Preparation(corpus_of(tmp_path / "[12].jsonl"), tokenizer, max_tokens=limit)
    assert later.run(folder, overwrite=True).contents == later.run(Folder(str(tmp_path / "fresh"))).contents


def test_a_run_limits_its_text_and_refuses_a_limit_on_tokens(job, run, corpus, tmp_path):
    assert cli("prepare", corpus, "--tokenizer", run, "--max-tokens", 900, "--out", tmp_path / "store").exit_code == 0
    settings = [f"data.tokenizer={run}", "train.steps=2"]
    limited = blankverse.train(job(*settings, "data.max_tokens=900", name="limited"))
    prepared = blankverse.train(job(*settings, f"data.files={tmp_path}/store", name="prepared"))
    assert repeatable([limited.metrics]) == repeatable([prepared.metrics])
    with pytest.raises(UserError, match=r"data\.max_tokens .*no effect"):
        blankverse.train(job(*settings, f"data.files={tmp_path}/store", "data.max_tokens=500", name="refused"))
