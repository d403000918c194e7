import json
import os
import socket
import subprocess
import sys

import jax
import pytest

from blankverse.distributed.hosts import Hosts
from blankverse.kernels.attention.cudnn import Cudnn
from blankverse.kernels.attention.dispatch import Backends
from blankverse.launch.doctor import hardware, kernels, suite, tiny_run
from blankverse.launch.doctor.checks import CheckError, Checklist
from blankverse.trainer.compiled_steps import StepFunctions
from tests.support import ONE_QUICK_DEVICE, cli, snapshot

COMPUTATION = ["matmul", "collectives", "attention: xla", "grouped matmul: xla"]
COMPUTATION += [f"training: {stack}" for stack in tiny_run.RECIPES]


def by_name(output):
    return {check["name"]: check for check in json.loads(output)["checks"]}


@pytest.mark.slow
@pytest.mark.wide
def test_two_hosts_pass_every_check_and_leave_the_run_folder_as_it_was(corpus, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/notes.txt").write_text("precious")
    before = snapshot(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        cluster = [f"cluster.coordinator=127.0.0.1:{probe.getsockname()[1]}", "cluster.hosts=2"]
    command = [
        sys.executable,
        "-m",
        "blankverse",
        "doctor",
        "--json",
        f"run.dir={tmp_path}/run",
        f"data.files={corpus}",
    ]
    options = {
        "env": os.environ | ONE_QUICK_DEVICE | {"TRITON_INTERPRET": "0"},
        "stdout": subprocess.PIPE,
        "text": True,
    }
    hosts = [subprocess.Popen([*command, *cluster, f"cluster.host={host}"], **options) for host in (0, 1)]
    outputs = [host.communicate(timeout=400)[0] for host in hosts]
    assert [host.returncode for host in hosts] == [0, 0] and outputs[0] == outputs[1]
    assert json.loads(outputs[0])["passed"] is True
    names = ["versions", "data.files", "devices", *COMPUTATION, "run.dir", "save", "restore"]
    expected = dict.fromkeys(names, "passed") | {"8-bit matmul": "skipped"}
    assert {name: check["status"] for name, check in by_name(outputs[0]).items()} == expected
    assert snapshot(tmp_path) == before


def test_storage_that_cannot_be_reached_fails_with_a_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "check_attention", lambda _: set())
    monkeypatch.setattr(suite, "RECIPES", {})
    (tmp_path / "file").touch()
    result = cli("doctor", f"run.dir={tmp_path}/file/run", f"data.files={tmp_path}/absent.txt", "--json")
    checks = by_name(result.stdout)
    assert (result.exit_code, json.loads(result.stdout)["passed"]) == (1, False)
    assert {name for name, check in checks.items() if not check["passed"] and check["remedy"]} == {
        "run.dir",
        "data.files",
    }
    assert checks["save"]["status"] == "skipped" and "8 devices" in checks["collectives"]["detail"]


def test_a_mistyped_setting_is_a_mistake_and_not_a_failed_check():
    result = cli("doctor", "run.dri=x")
    assert result.exit_code == 2 and "run.dir" in result.stderr


@pytest.mark.parametrize(
    ("driver", "remedy"),
    [("580.65.06", "blankverse[cuda] "), ("550.54.15", "blankverse[cuda12]"), ("470.82", "Upgrade")],
)
def test_a_gpu_that_jax_cannot_see_gets_the_extra_for_its_driver(driver, remedy, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {driver}\necho {driver}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("JAX_PLATFORMS")
    checks = by_name(cli("doctor", "--json").stdout)
    assert list(checks) == ["versions", "devices"] and remedy in checks["devices"]["remedy"]


def test_a_slow_device_fails(monkeypatch):
    monkeypatch.setattr(hardware, "rated_tflops", lambda _: 1000)
    monkeypatch.setattr(hardware, "measure_flops", lambda *_: 300e12)
    with pytest.raises(CheckError, match="30%"):
        hardware.check_matmul()


def test_a_wrong_kernel_fails_by_name_and_one_that_is_not_installed_is_skipped(monkeypatch):
    monkeypatch.setattr("blankverse.kernels.triton_call.is_interpreted", lambda: False)
    monkeypatch.setattr(kernels, "is_interpreted", lambda: False)
    monkeypatch.setattr(kernels, "_make_specs", lambda length, specs=kernels._make_specs: specs(length)[:1])
    monkeypatch.setattr(Backends, "for_device", lambda *_: Backends("auto", "gpu", 80, interpret=True))
    monkeypatch.setattr(Cudnn, "__call__", lambda self, query, *_: query)
    checklist = Checklist(Hosts(), lambda _: None)
    assert "cudnn" in kernels.check_attention(checklist)
    statuses = {check.name.split()[1]: check.status for check in checklist.results}
    assert statuses == {"triton": "skipped", "cudnn": "failed", "cudnn-packed": "skipped", "xla": "passed"}


@pytest.mark.slow
@pytest.mark.smoke
def test_training_that_varies_between_runs_fails(monkeypatch):
    seeds, initialize = iter([0, 1]), StepFunctions.initialize
    monkeypatch.setattr(StepFunctions, "initialize", lambda self, _: initialize(self, next(seeds)))
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    with pytest.raises(CheckError, match="different bits"):
        tiny_run.TinyRun("decoder", ()).check_reproducible()
