"""The installed command in processes of its own, with real signals."""

import functools
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import blankverse
from blankverse.checkpoint.run_folder import RunFolder
from tests.support import ONE_QUICK_DEVICE, TINY, assert_trees_close, read_metrics, repeatable, short_run

pytestmark = pytest.mark.slow

LONGER = [
    "train.steps=240",
    "checkpoint.every=20",
    "eval.every=100",
    "model.dropout=0.1",
    "optimizer.learning_rate=1e-3",
]


@pytest.fixture
def launch(corpus, tmp_path):
    started = []

    def start(name, *overrides, recipe="bert-tiny", variables=ONE_QUICK_DEVICE, **options):
        command = [
            sys.executable,
            "-m",
            "blankverse",
            "train",
            recipe,
            *TINY,
            *short_run(corpus, tmp_path / name),
            *LONGER,
            *overrides,
        ]
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE} | options
        started.append(subprocess.Popen(command, env=os.environ | variables | {"TERM": "xterm"}, text=True, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def finish(process, status=0):
    _, errors = process.communicate(timeout=300)
    assert process.returncode == status, errors
    return errors


def wait_until(process, condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.001)


def has_logged(run, step):
    return lambda: (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").read_text().count("\n") >= step


@pytest.mark.wide  # The short soak does this on two hosts.
@pytest.mark.parametrize("recipe", ["bert-tiny", "gpt-tiny", "t5-tiny", "electra-tiny"])
def test_a_killed_run_logs_the_losses_of_an_unbroken_one(recipe, launch, tmp_path):
    run, unbroken = tmp_path / "run", tmp_path / "unbroken"
    launch = functools.partial(launch, recipe=recipe, variables={"JAX_NUM_CPU_DEVICES": "1"})  # Fully optimised.
    assert finish(launch("unbroken")) == ""

    def is_saving():
        return has_logged(run, 100)() and any(Path(run).glob("checkpoints/*tmp*"))

    for moment in (has_logged(run, 50), is_saving):
        process = launch("run")
        wait_until(process, moment)
        process.kill()
        finish(process, -signal.SIGKILL)
    assert 40 <= RunFolder(run).saved_steps()[-1] < 240
    (tmp_path / "four").mkdir()
    subprocess.run(["cp", "-r", f"{run}/.", tmp_path / "four"], check=True)

    finish(launch("run"))
    finish(launch("four", "mesh.fsdp=2", "mesh.tensor=2", variables={"JAX_NUM_CPU_DEVICES": "4"}))

    assert repeatable(read_metrics(run)) == repeatable(read_metrics(unbroken))
    assert_trees_close(blankverse.load(run).params, blankverse.load(unbroken).params, 0)
    on_four, on_one = (
        {line["step"]: line["loss"] for line in read_metrics(one)} for one in (tmp_path / "four", unbroken)
    )
    assert on_four == pytest.approx(on_one, abs=1e-4)


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.wide)], ids=lambda number: number.name
)
def test_a_signal_saves_the_step_that_the_run_had_reached(number, launch, tmp_path):
    run, endless = tmp_path / "run", ["train.steps=1e6", "checkpoint.every=null"]
    process = launch("run", *endless)
    wait_until(process, has_logged(run, 5))
    assert f"process {process.pid}" in finish(launch("run", *endless), status=2)
    process.send_signal(number)
    assert finish(process, 128 + number) == ""
    assert RunFolder(run).saved_steps() == [read_metrics(run)[-1]["step"]]


def test_a_terminal_gets_a_progress_bar(launch):
    ours, theirs = pty.openpty()
    process = launch("run", "train.steps=24", stdout=theirs)
    os.close(theirs)
    shown = b""
    while b"Finished" not in shown:
        shown += os.read(ours, 4096)
    finish(process)
    os.close(ours)
    assert "━" in shown.decode()
    assert "24/24" in shown.decode()
    assert "step 7/24" not in shown.decode()


@pytest.mark.parametrize(
    "arguments", [["--help"], ["recipes"], ["train", "t5-tiny", "objective.densty=0.2"]], ids=" ".join
)
def test_help_and_config_errors_do_not_import_jax(arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "blankverse", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == (2 if "train" in arguments else 0)
    assert "pydantic" in imported
    assert not imported & {"jax", "flax", "grain", "tensorstore", "torch"}


def test_training_and_exporting_import_no_pytorch_and_fill_the_compilation_cache(corpus, tmp_path):
    overrides = [*TINY, *short_run(corpus, tmp_path / "run"), f"run.cache_dir={tmp_path / 'cache'}"]
    script = (
        "import sys, blankverse\n"
        f"run = blankverse.train(blankverse.load_config('gpt-tiny', {overrides!r})).run_dir\n"
        "blankverse.export(run, run.parent / 'out', verify=False)\n"
        "assert not {'torch', 'transformers', 'tensorflow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | ONE_QUICK_DEVICE)
    assert any((tmp_path / "cache/compiled").glob("jit__update-*"))
