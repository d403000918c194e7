"""Run every command of the walkthroughs, installed from the wheel or a git URL. That of the code model needs Slurm."""

import csv
import json
import os
import random
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import boto3
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from tokenizers import Tokenizer

from blankverse.checkpoint.run_folder import RunFolder
from tests.data_pipeline.support import write_megatron
from tests.guides.support import ROOT, code_blocks, follow, install, read_example
from tests.huggingface.support import BOOK
from tests.storage.s3_server import serve_s3
from tests.support import read_metrics

pytestmark = [pytest.mark.slow, pytest.mark.wide]

SUBJECTS = {
    "archives": "Το αρχείο δεν μπορεί να διαβαστεί | Τα χειρόγραφα φυλάσσονται στο υπόγειο | Ce registre a été déplacé",
    "travels": "Το πλοίο πάει στη Νάξο | Поезд отправляется в Київ | Thành phố Huế rất đẹp | 東京まで三日かかる 🚂",
}


def sentences(rng, subject, count):
    return ". ".join(rng.choices(SUBJECTS[subject].split(" | "), k=count)) + "."


def write_task(folder, rng):
    folder.mkdir()
    for name, size in (("train", 400), ("dev", 60)):
        with (folder / f"{name}.tsv").open("w", newline="") as file:
            labels = rng.choices(list(SUBJECTS), k=size)
            rows = [(sentences(rng, label, rng.randint(1, 3)), label) for label in labels]
            csv.writer(file, delimiter="\t").writerows([("text", "label"), *rows])


def documents(rng, count):
    return [sentences(rng, rng.choice(list(SUBJECTS)), rng.randint(1, 40)) for _ in range(count)]


@pytest.fixture(scope="module")
def from_the_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True, capture_output=True)
    return install(folder / "venv", *folder.glob("*.whl"), "torch==2.13.0", "transformers")


def test_a_library_trains_an_encoder(from_the_wheel, tmp_path):
    rng = random.Random(0)
    (tmp_path / "shards").mkdir()
    for number, size in enumerate((900, 1, 0, 40, 300)):
        lines = "".join(json.dumps({"id": 7, "text": text}) + "\n" for text in documents(rng, size))
        (tmp_path / f"shards/{number}.jsonl.zst").write_bytes(zstandard.compress(lines.encode()))
    write_task(tmp_path / "subjects", rng)

    printed = follow(code_blocks("guides/encoder.md"), tmp_path, from_the_wheel)

    lines, on_hosts = (read_metrics(tmp_path / "runs" / name) for name in ("library", "hosts"))
    assert {line["phase"]: line["step"] for line in lines} == {1: 300, 2: 360, 3: 460}
    card = (tmp_path / "library-hf/README.md").read_text().partition("## Weight averaging")[2]
    assert re.findall(r"^- .*step (\d+)", card, re.M | re.I)[:3] == ["420", "440", "460"]
    assert printed.count("Joined 2 hosts") == 1 and "failed on local, 2 host(s)" in printed
    assert re.search(r"runs/hosts from step [246]0", printed)
    assert [(line["step"], line["tokens"]) for line in on_hosts] == [(one["step"], one["tokens"]) for one in lines[:11]]
    assert re.search(r"^(0\.9\d|1\.00)  Το αρχείο δεν μπορεί να διαβαστεί$", printed, re.M)
    assert json.loads((tmp_path / "runs/subjects/scores.json").read_text())["accuracy"] > 0.95


def test_a_company_continues_a_code_model(from_the_wheel, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    fetch = "import huggingface_hub as h; print(h.snapshot_download('HuggingFaceTB/SmolLM2-135M'))"
    model = Path(subprocess.check_output([sys.executable, "-c", fetch], text=True).strip())
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-d]*.py"))
    *code, held_out = (path.read_text(encoding="utf-8") for path in files)
    for name in ("megatron", "parquet", "held-out"):
        (tmp_path / name).mkdir()
    encoded = Tokenizer.from_file(str(model / "tokenizer.json")).encode_batch(code[::2])
    write_megatron(tmp_path / "megatron/code_text_document", [[[*one.ids, 0]] for one in encoded])
    pq.write_table(pa.table({"stars": range(len(code[1::2])), "content": code[1::2]}), tmp_path / "parquet/0.parquet")
    (tmp_path / "held-out/module.py").write_text(held_out)

    slurm = "unshare", "--net", "--uts", sys.executable, ROOT / "tests/launch/slurm_cluster.py"
    printed = follow(code_blocks("guides/code-model.md"), tmp_path, from_the_wheel, slurm, HF_HUB_OFFLINE="1")

    assert "by SIGTERM" in printed and "warning:" not in printed
    first, branch = (read_metrics(tmp_path / "runs" / name) for name in ("code", "cool"))
    assert [line["step"] for line in first] == list(range(1, 25))
    assert [line["step"] for line in branch] == list(range(17, 25)) and branch[-1]["learning_rate"] == 0
    assert branch[-1]["epoch/new"] > first[-1]["epoch/new"]
    assert json.loads((tmp_path / "code-hf/config.json").read_text())["architectures"] == ["LlamaForCausalLM"]


def test_a_multilingual_encoder_learns_a_language(from_the_wheel, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    rng = random.Random(0)
    (tmp_path / "texts").mkdir()
    # Mostly prose, since a model that sees only a few sentences over and over forgets all else within these steps.
    texts = [*documents(rng, 20), *(BOOK[start : start + 1000] for start in range(0, len(BOOK), 1000))]
    (tmp_path / "texts/all.jsonl").write_text("".join(json.dumps({"text": one}) + "\n" for one in texts))

    printed = follow(code_blocks("guides/new-language.md"), tmp_path, from_the_wheel)

    config = json.loads((tmp_path / "asturian-hf/config.json").read_text())
    assert config["architectures"] == ["XLMRobertaForMaskedLM"] and config["vocab_size"] > 250_002
    assert "The capital of Spain is Barcelona" in printed  # As in the published model, where Madrid comes second.


def test_a_decoder_becomes_an_encoder_and_a_diffusion_model(from_the_wheel, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    for name in ("books", "task"):
        (tmp_path / name).mkdir()
    (tmp_path / "books/manual.txt").write_text(BOOK[:140_000])
    (tmp_path / "held-out.txt").write_text(BOOK[140_000:])
    for name in ("train", "dev"):
        (tmp_path / f"task/{name}.tsv").write_text("text\tlabel\n" + "a fine day\tgood\na grim night\tbad\n" * 12)

    follow(code_blocks("guides/convert-a-decoder.md"), tmp_path, from_the_wheel)

    assert json.loads((tmp_path / "encoder-hf/config.json").read_text())["architectures"] == ["EuroBertForMaskedLM"]
    for name in ("encoder", "diffusion"):
        lines = read_metrics(tmp_path / "runs" / name)
        assert lines[-1]["validation_loss"] < lines[0]["loss"]


def test_a_two_host_run_in_s3_gets_past_garbage(from_the_wheel, tmp_path, monkeypatch):
    books = Path(os.environ["BOOKS"]).iterdir() if "BOOKS" in os.environ else ()
    (tmp_path / "books").mkdir()
    for name, text in {path.name: path.read_text() for path in books}.items() or {"manual.txt": BOOK}.items():
        (tmp_path / "books" / name).write_text(text)
    with serve_s3(monkeypatch):
        boto3.resource("s3").create_bucket(Bucket="my-bucket")
        printed = follow(
            code_blocks("guides/long-run.md"), tmp_path, from_the_wheel, XDG_STATE_HOME=f"{tmp_path}/state"
        )
        repaired, damaged = (RunFolder(f"s3://my-bucket/long{end}").read_metrics(400) for end in ("", "/rolled_back/1"))

    assert re.search(r"worst spike: loss \S+ at step 201", printed)
    assert re.search(r"rows come from \d+ file\(s\)\n +\d+ +\S+/crawl.txt, mean loss", printed)
    assert "worst spike" not in printed.rpartition("finished on local")[2]
    assert "rollback from step 400, passing over 20" in (tmp_path / "repaired.html").read_text()
    assert [json.loads(line)["event"] for line in (tmp_path / "alerts.jsonl").read_text().splitlines()] == [
        "finish"
    ] * 3
    clean, repaired, damaged = (
        lines[-1]["validation_loss"] for lines in (read_metrics(tmp_path / "runs/clean"), repaired, damaged)
    )
    print(f"Validation loss: clean {clean:.4f}, repaired {repaired:.4f}, damaged {damaged:.4f}")
    assert repaired == pytest.approx(clean, rel=0.02) and repaired < damaged


def test_a_student_compares_objectives(tmp_path):
    rng = random.Random(0)
    for name in ("books", "spotting"):
        (tmp_path / name).mkdir()
    for number in range(3):
        (tmp_path / f"books/{number}.txt").write_text("\n\n".join(documents(rng, 200)))
    write_task(tmp_path / "task", rng)
    (tmp_path / "spotting/my_objective.py").write_text(read_example("extending.md", "my_objective.py"))

    follow(code_blocks("comparing.md", "Walkthrough"), tmp_path, install(tmp_path / "venv", f"git+{ROOT.as_uri()}"))

    runs = json.loads((tmp_path / "study/results.json").read_text())["outcomes"]
    arms = ["diffusion", "rtd", "span", "spotting", "ul2"]
    assert sorted(run["arm"] for run in runs) == sorted(2 * arms)
    assert [run["flops"] for run in runs] == pytest.approx([2e11] * 10, rel=0.02)
    assert all(arm in (tmp_path / "report.html").read_text() for arm in arms)
