"""Jobs of several real processes on loopback, and the faults that they must survive or end on."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import blankverse
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.objectives.registry import Objective
from blankverse.trainer.inputs import open_inputs
from tests.support import (
    ONE_QUICK_DEVICE,
    TINY,
    assert_trees_close,
    cli,
    read_metrics,
    repeatable,
    short_run,
    write_corpus,
)

pytestmark = pytest.mark.slow

ON_TWO = ["mesh.fsdp=2"]


@pytest.fixture
def settings(corpus, tmp_path):
    """A packed mixture of one file and of three uneven ones."""
    for seed, documents in enumerate([25, 1, 6], 1):
        write_corpus(tmp_path / f"uneven-{seed}.jsonl", documents, seed)
    mixture = [f"data.sources.one.files={corpus}", f"data.sources.three.files={tmp_path}/uneven-*.jsonl"]
    return [*TINY, *short_run(corpus, tmp_path / "run"), "data.files=null", *mixture, "data.stages.7.three=3"]


@pytest.fixture
def run_hosts(settings, tmp_path):
    """Run a job until `waited_for` of its hosts have exited, and return their statuses, results and errors."""
    started = []

    def run(count, runs, each=lambda host: [], waited_for=None):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            cluster = [f"cluster.coordinator=127.0.0.1:{probe.getsockname()[1]}", f"cluster.hosts={count}"]
        hosts = []
        for host in range(count):
            job = {"overrides": [*settings, *cluster, f"cluster.host={host}", *each(host)], "runs": runs}
            (tmp_path / f"host-{host}").mkdir(exist_ok=True)
            with (tmp_path / f"host-{host}/errors").open("w") as errors:
                options = {"cwd": tmp_path / f"host-{host}", "env": os.environ | ONE_QUICK_DEVICE}
                command = [sys.executable, Path(__file__).with_name("faulty_host.py"), json.dumps(job)]
                hosts.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, **options))
        started.extend(hosts)
        outputs = [host.communicate(timeout=240)[0] for host in hosts[:waited_for]]
        results = [[json.loads(line) for line in output.splitlines() if line[:2] != "[G"] for output in outputs]
        errors = [(tmp_path / f"host-{host}/errors").read_text() for host in range(count)]
        return [host.returncode for host in hosts[:waited_for]], results, errors

    yield run
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.smoke
def test_the_hosts_time_the_attention_kernels_together_and_use_the_same_one(run_hosts, tmp_path):
    tiny = ["model.attention=triton", "model.heads=1", "model.layers=1", "train.batch_size=2", "data.holdout=0"]
    tiny.append("eval.every=null")
    statuses, _, errors = run_hosts(2, [{"overrides": [*tiny, f"train.steps={steps}"]} for steps in (1, 2)])
    assert statuses == [0, 0], errors
    (label,) = json.loads((tmp_path / "run/run.json").read_text())["tuning"][0]["attention"].values()
    assert all(re.search(f"{re.escape(label)},.*{reason}", errors[0]) for reason in ("fastest", "recorded"))


@pytest.mark.smoke
def test_a_mixture_goes_from_two_hosts_to_one_and_then_four_with_an_unbroken_runs_batches(
    run_hosts, settings, tmp_path
):
    run, killed = tmp_path / "run", {"host": 1, "activity": "a step", "step": 7, "effect": "SIGKILL"}
    statuses, _, errors = run_hosts(2, [{"overrides": ON_TWO, "fault": killed}])
    assert statuses == [1, -signal.SIGKILL], errors
    assert re.search(r"error: host 0 .*step [67]:.*connection", errors[0])
    assert "Traceback" not in errors[0], errors[0]
    assert "Tokenizing" in errors[0] and "Tokenizing" not in errors[1] and "loss" not in errors[1]

    stopped = {"host": 0, "activity": "a step", "step": 9, "effect": "SIGTERM"}
    assert run_hosts(1, [{"fault": stopped}])[1] == [[[9, signal.SIGTERM]]]
    statuses, results, errors = run_hosts(4, [{"overrides": ["mesh.fsdp=2", "mesh.tensor=2"]}])
    assert (statuses, results) == ([0] * 4, [[[12, None]]] * 4), errors

    config = blankverse.load_config("gpt-tiny", [*settings, f"run.dir={tmp_path}/unbroken"])
    inputs = open_inputs(Objective.of(config), None)
    for step, hosts in enumerate([2] * 6 + [1] * 3 + [4] * 3, 1):
        shards = [np.load(path) for path in sorted(Path(f"{run}-batches").glob(f"{step}-*-of-{hosts}.npy"))]
        np.testing.assert_array_equal(np.concatenate(shards), inputs.at(step).loader.batch(step).arrays["inputs"])
    blankverse.train(config)
    for line, unbroken in zip(*(repeatable(read_metrics(one)) for one in (run, config.run.dir)), strict=True):
        assert line == pytest.approx(unbroken, abs=1e-4)
    written_by = {path.name for path in (run / "checkpoints/12/params").glob("ocdbt.process_*")}
    assert len(written_by) == 4
    assert blankverse.load_config(run / "config.yaml").cluster.coordinator is None


def test_a_run_with_experts_is_killed_and_resumes_on_other_meshes(run_hosts, settings, tmp_path):
    model = ["model.preset=llama", "model.experts=4", "model.router=sigmoid", "model.router_bias_rate=0.01"]
    killed = {"host": 1, "activity": "a step", "step": 7, "effect": "SIGKILL"}
    statuses, _, errors = run_hosts(2, [{"overrides": [*model, "mesh.expert=2"], "fault": killed}])
    assert statuses == [1, -signal.SIGKILL], errors
    phases = "phases=[{steps: 9}, {steps: 3, mesh: {context: 1, tensor: 2}}]"
    statuses, results, errors = run_hosts(2, [{"overrides": [*model, "mesh.context=2", phases]}])
    assert (statuses, results) == ([0, 0], [[[12, None]]] * 2), errors

    blankverse.train(blankverse.load_config("gpt-tiny", [*settings, *model, f"run.dir={tmp_path}/unbroken"]))
    resumed, unbroken = ([line["loss"] for line in read_metrics(tmp_path / name)] for name in ("run", "unbroken"))
    np.testing.assert_allclose(resumed, unbroken, atol=1e-4)


def test_a_slow_host_is_named_and_another_hosts_failure_raises_one_alert(run_hosts, tmp_path):
    alert = [f"log.alert_command=cat >> {tmp_path}/alerts"]
    slow = {
        "overrides": ["log.every=11", "data.stages=null", "eval.every=null", "checkpoint.every=null"],
        "fault": {"host": 1, "activity": "reading", "effect": "delay"},
    }
    crash = {"host": 1, "activity": "a step", "step": 14, "effect": "exception"}
    statuses, _, errors = run_hosts(
        2, [slow, {"overrides": [*alert, "data.stages=null", "train.steps=16"], "fault": crash}]
    )
    assert statuses == [1, 1] and re.search(r"host 1 \(.+\) is slow: it waited", errors[0]), errors
    (event,) = map(json.loads, (tmp_path / "alerts").read_text().splitlines())
    assert event["event"] == "failure" and re.search("host 1 .*division by zero", event["message"])
    assert json.loads(cli("status", tmp_path / "run", "--json").stdout)["detail"] == event["message"]


def test_a_signal_to_one_host_in_any_activity_stops_all_at_one_saved_step(run_hosts, tmp_path):
    def signalled(host, activity, step=0):
        return {"overrides": ON_TWO, "fault": {"host": host, "activity": activity, "step": step, "effect": "SIGTERM"}}

    unbroken = {"overrides": [*ON_TWO, f"run.dir={tmp_path}/unbroken", "checkpoint.every=null"]}
    timed = {"overrides": [*ON_TWO, f"run.dir={tmp_path}/timed", "train.steps=2", "checkpoint.every_minutes=1e-9"]}
    faults = [
        signalled(1, "compilation"),
        signalled(0, "a step", 2),
        signalled(1, "a save", 4),
        signalled(1, "validation"),
    ]
    statuses, results, errors = run_hosts(2, [*faults, {"overrides": ON_TWO}, unbroken, timed])
    assert statuses == [0, 0], errors
    assert (
        results[0]
        == results[1]
        == [*([step, signal.SIGTERM] for step in (0, 3, 5, 7)), [12, None], [12, None], [2, None]]
    )
    assert RunFolder(tmp_path / "run").saved_steps() == [0, 3, 4, 5, 6, 7, 8, 12]  # Step 6 ends a stage.
    assert RunFolder(tmp_path / "timed").saved_steps() == [1, 2]
    assert repeatable(read_metrics(tmp_path / "run")) == repeatable(read_metrics(tmp_path / "unbroken"))
    assert_trees_close(*(blankverse.load(tmp_path / name).params for name in ("run", "unbroken")), 0)

    # Damage that only one host's read meets.
    own_files = (tmp_path / "run/checkpoints/12/params/ocdbt.process_1/d").iterdir()
    os.truncate(max(own_files, key=lambda path: path.stat().st_size), 9)
    branch = [*ON_TWO, f"run.dir={tmp_path}/branch", f"run.branch_from={tmp_path}/run/checkpoints/8", "train.steps=9"]
    statuses, results, errors = run_hosts(2, [{"overrides": ON_TWO}, {"overrides": branch}])
    assert (statuses, results) == ([0, 0], [[[12, None], [9, None]]] * 2), errors
    assert read_metrics(tmp_path / "branch")[0]["loss"] == read_metrics(tmp_path / "unbroken")[8]["loss"]
    assert re.search(r"step 12 .*corrupt.*step 8", errors[0])
    assert_trees_close(*(blankverse.load(tmp_path / name).params for name in ("run", "unbroken")), 0)


@pytest.mark.parametrize(
    ("effect", "message"),
    [
        ("hang", r"cluster.stall_seconds=4.*reading.*step 6|reading.*step 6.*cluster.stall_seconds=4"),
        pytest.param("exception", "host 1 .*reading.*step 6: division", marks=pytest.mark.wide),
    ],
    ids=["a stall", "an exception"],
)
def test_a_fault_in_one_hosts_reader_ends_every_host_and_names_the_activity(effect, message, run_hosts, tmp_path):
    fault = {"host": 1, "activity": "reading", "step": 6, "effect": effect}
    statuses, _, errors = run_hosts(2, [{"overrides": [*ON_TWO, "cluster.stall_seconds=4"], "fault": fault}])
    assert statuses == [1, 1], errors
    assert all(re.search(message, text) for text in errors), errors
    assert time.time() - (tmp_path / "run/metrics.jsonl").stat().st_mtime < 4 + 15


@pytest.mark.wide
def test_a_host_that_freezes_is_named_and_the_other_leaves(run_hosts):
    fault = {"host": 1, "activity": "a step", "step": 6, "effect": "SIGSTOP"}
    overrides = [*ON_TWO, "cluster.silence_seconds=8"]
    (status,), _, errors = run_hosts(2, [{"overrides": overrides, "fault": fault}], waited_for=1)
    assert status != 0
    assert re.search("host 1 .*silent", errors[0])


@pytest.mark.parametrize(
    ("each", "message"),
    [
        (lambda host: [f"run.seed={host}"], "run.seed.* 0 .*host 0.* 1 .*host 1"),
        pytest.param(
            lambda host: ["run.dir=run", "run.cache_dir=../cache"],
            "share.*run folder",
            marks=pytest.mark.wide,
        ),
        pytest.param(lambda host: ["run.cache_dir=cache"], "share cache/", marks=pytest.mark.wide),
        pytest.param(lambda host: ["cluster.devices=16"], "2 cpu.* 2 host.*cluster.devices", marks=pytest.mark.wide),
    ],
    ids=["config", "run folder", "data", "devices"],
)
def test_hosts_that_differ_all_leave_with_the_status_of_a_mistake(each, message, run_hosts):
    statuses, _, errors = run_hosts(2, [{}], each)
    assert statuses == [2, 2], errors
    assert all(re.search(message, text) and "Traceback" not in text for text in errors), errors
