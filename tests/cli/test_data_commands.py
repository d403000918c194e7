"""`tokenizer train` and `prepare`."""

import json
import re
import signal
import subprocess
import sys
import time

import pytest

from blankverse.data_pipeline.tokenizers.loader import read_tokenizer
from blankverse.objectives import registry
from tests.data_pipeline.support import read, write
from tests.support import cli, snapshot, tiny_config, write_corpus


@pytest.fixture(scope="module")
def tokenizer(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("commands") / "tokenizer"
    assert cli("tokenizer", "train", corpus, "--vocab-size", 420, "--out", out).exit_code == 0
    return out


@pytest.mark.parametrize("kind", ["bpe", "unigram", "byte-bpe", "wordpiece"])
def test_each_kind_has_the_size_asked_for_and_the_special_tokens_of_every_objective(kind, tmp_path):
    options = ["--vocab-size", 600, "--kind", kind, "--special", "<|user|>", "--sample", 30_000, "--json"]
    result = json.loads(cli("tokenizer", "train", json.__path__[0], "--out", tmp_path / "out", *options).stdout)
    trained = read_tokenizer(tmp_path / "out")
    assert result["vocab_size"] == len(trained) == 600
    assert result["sample_characters"] <= 30_000
    for name in registry.objectives():
        wanted = [*registry.Objective.of(tiny_config(name)).special_tokens, "<|user|>"]
        assert trained.with_special(wanted).fingerprint == trained.fingerprint
        assert len({trained[one] for one in wanted}) == len(wanted)
    assert trained["<extra_id_0>"] == 599

    text = "def  decode(self, s):\n\treturn [MASK] <|user|> naïve 日本語"
    ids = trained.encode(text)
    assert set(ids) & set(trained.special.values()) <= {trained.find("unk")}
    if kind == "wordpiece":
        assert trained.decode(trained.encode("Return the\n  object")) == "Return the object"
    else:
        assert trained.decode(ids) == text


def test_prepare_reports_what_it_kept_and_dropped_and_a_run_reads_the_store(tokenizer, corpus, tmp_path):
    (tmp_path / "a.jsonl").write_text(corpus.read_text() + '{"text": ""}\nnot JSON\n')
    command = ["prepare", tmp_path / "a.jsonl", "--tokenizer", tokenizer, "--out", tmp_path / "store", "--skip-bad"]
    first, second = (json.loads(cli(*command, "--shard", shard, "--json").stdout) for shard in ("1/2", "2/2"))
    assert (first["complete"], first["fingerprint"], second["complete"]) == (False, None, True)
    texts = read(corpus)
    tokens = sum(map(len, read_tokenizer(tokenizer).encode_all(texts)))
    assert (second["documents"], second["tokens"]) == (30, tokens)
    assert second["bytes_per_token"] == len("".join(texts).encode()) / tokens
    assert second["dropped"] == {"bad_records": 1, "empty_documents": 1}
    assert re.search("1 empty.*1 bad", cli(*command).stdout)

    from_text = cli("preview", "t5-tiny", f"data.files={corpus}", f"data.tokenizer={tokenizer}", "--json")
    assert cli("preview", "t5-tiny", f"data.files={tmp_path}/store", "--json").stdout == from_text.stdout != ""


@pytest.mark.parametrize("files", [["."], ["*"], ["b.txt", "a.txt", "README.md", "a.txt~"]])
def test_prepare_names_what_it_leaves_out_and_may_write_beside_its_corpus(files, tokenizer, tmp_path, monkeypatch):
    """The last case is a glob as a shell expands it."""
    write(tmp_path, {"a.txt": "the ship", "b.txt": "a whale", "README.md": "Read me", "a.txt~": "the shi"})
    monkeypatch.chdir(tmp_path)
    options = ["--tokenizer", tokenizer, "--out", "store"]
    first = json.loads(cli("prepare", *files, *options, "--json").stdout)
    assert (first["documents"], first["dropped"]) == (2, {"companion_files": 1, "temporary_files": 1})
    assert first["left_out"] == {"README.md": "companion_files", "a.txt~": "temporary_files"}
    again = cli("prepare", *files, *(["store"] if len(files) > 1 else []), *options).stdout
    assert "blankverse: store\n" in again and " 2 document" in again and "Tokenizing" not in again


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("prepare {bad} --tokenizer {tokenizer} --out {out}", "--encoding windows-1252"),
        ("prepare {empty} --tokenizer {tokenizer} --out {out}", "is empty"),
        ("prepare {good} --tokenizer {bad} --out {out}", "--tokenizer: "),
        ("prepare {good} --tokenizer {tokenizer} --out {out} --shard 3/2", "--shard 3/2"),
        ("prepare {good} --tokenizer {tokenizer} --out {out} --encoding klingon", "--encoding klingon"),
        ("prepare {good} --tokenizer {tokenizer} --out {out} --text-field body", "field 'body'"),
        ("prepare {good} --tokenizer {tokenizer} --out {bad}", "error: --out"),
        ("prepare {good} --tokenizer {tokenizer} --out hf://a/b", "hf://a/b"),
        ("prepare {good} --tokenizer {tokenizer} --out {folder}", "token store"),
        ("tokenizer train {bad} --vocab-size 500 --out {out}", "bad.txt, line 1"),
        ("tokenizer train {good} --vocab-size 300 --out {out}", "--vocab-size 300"),
        ("tokenizer train {good} --vocab-size 500 --out {tokenizer}", "exists"),
        ("tokenizer train {good} --vocab-size 500 --out {out} --lowercase", "--lowercase"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(command, message, tokenizer, corpus, tmp_path):
    (tmp_path / "bad.txt").write_bytes(b"caf\xe9")
    (tmp_path / "empty.txt").write_text("\n")
    paths = {name: tmp_path / f"{name}.txt" for name in ("bad", "empty")}
    before = snapshot(tmp_path)
    result = cli(
        *command.format(good=corpus, tokenizer=tokenizer, folder=tmp_path, out=tmp_path / "out", **paths).split()
    )
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr
    assert snapshot(tmp_path) == before


@pytest.mark.slow
def test_prepare_goes_on_after_a_real_kill_and_never_loads_jax(tokenizer, tmp_path):
    write_corpus(tmp_path / "some.jsonl", documents=5000)
    (tmp_path / "all.jsonl").write_bytes((tmp_path / "some.jsonl").read_bytes() * 28)

    def command(out):
        options = ["--tokenizer", tokenizer, "--out", tmp_path / out, "--json"]
        return [sys.executable, "-X", "importtime", "-m", "blankverse", "prepare", tmp_path / "all.jsonl", *options]

    with subprocess.Popen(command("killed"), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while not list(tmp_path.glob("killed/*/*.json")):
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not (tmp_path / "killed/token_store.json").exists()

    resumed, whole = (
        subprocess.run(command(out), capture_output=True, text=True, check=True) for out in ("killed", "whole")
    )
    assert " 1 finished" in resumed.stderr
    assert json.loads(resumed.stdout)["fingerprint"] == json.loads(whole.stdout)["fingerprint"]
    assert " jax\n" not in whole.stderr
