"""Faults on one host: steps that are not finite, a full disk, a stall. And the optional views of a run."""

import json
import os
import re
import subprocess
import sys
import types

import numpy as np
import pytest

import blankverse
from blankverse import RunError, UserError
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.data_pipeline.loader import Loader
from blankverse.objectives.causal.device import CausalDevice
from blankverse.objectives.causal.host import CausalHost
from blankverse.objectives.device_half import Losses
from tests.support import ONE_QUICK_DEVICE, TINY, assert_trees_close, read_metrics, repeatable, short_run

POISON = 9999


class PoisonedDevice(CausalDevice):
    def losses(self, batch, context):
        loss = super().losses(batch, context).terms["causal"]
        return Losses({"causal": loss / (batch["row_keys"][0, 0] != POISON)})


class PoisonedHost(CausalHost):
    device_half = f"{__name__}:PoisonedDevice"


def test_steps_that_are_not_finite_change_nothing_and_are_counted_up_to_the_bound(job, monkeypatch, caplog):
    batch = Loader._batch

    def poisoned(self, reader, step, rows):
        made = batch(self, reader, step, rows)
        made.arrays["row_keys"][:] = POISON * (step in (2, 5, 10))
        return made

    def config(allowed):
        settings = [f"train.max_skipped_steps={allowed}", "checkpoint.every=1", "data.holdout=0"]
        return job(*settings, objective=f"{__name__}:PoisonedHost")

    monkeypatch.setattr(Loader, "_batch", poisoned)
    with pytest.raises(RunError, match=r"inf.*step 10.*train.max_skipped_steps=2"):
        blankverse.train(config(2))
    assert re.search(r"inf.*step 5\b.*2 skipped", caplog.text)
    run = blankverse.train(config(3)).run_dir
    lines = read_metrics(run)
    assert [line["step"] for line in lines if line["loss"] is None] == [2, 5, 10]
    assert [line.get("skipped_steps", 0) for line in lines] == [0, 1, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3]
    before, skipped, after = (blankverse.load(run, step=step).params for step in (4, 5, 6))
    assert_trees_close(skipped, before, 0)
    assert all(np.isfinite(value).all() and (value != before[name]).any() for name, value in after.items())


def train_in_a_process(corpus, run, *overrides, before=""):
    arguments = ["blankverse", "train", "gpt-tiny", *TINY, *short_run(corpus, run), *overrides]
    script = f"import sys\n{before}\nsys.argv = {arguments!r}\nfrom blankverse.cli import main\nmain()"
    environment = os.environ | ONE_QUICK_DEVICE
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment, timeout=200)


@pytest.mark.slow
def test_a_disk_that_takes_no_more_leaves_the_only_checkpoint_whole(corpus, job, tmp_path):
    settings = ["checkpoint.keep=1", "optimizer.schedule=inverse_sqrt"]
    run = blankverse.train(job(*settings, "train.steps=4")).run_dir
    params = blankverse.load(run).params
    # Larger than the log and the record, and smaller than a file of weights.
    limited = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))"
    result = train_in_a_process(corpus, run, *settings, before=limited)
    assert result.returncode == 1
    (message,) = result.stderr.splitlines()
    assert re.search("write.*checkpoint", message) and "File too large" in message
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["4"]
    assert RunFolder(run).saved_steps() == [4]
    assert_trees_close(blankverse.load(run).params, params, 0)
    assert blankverse.train(job(*settings)).step == 12


@pytest.mark.slow
@pytest.mark.wide
def test_one_host_ends_on_a_stall_if_it_is_given_a_limit(corpus, tmp_path):
    hang = "import time; from blankverse.trainer import validation as v; v.validate = lambda *_: time.sleep(999)"
    result = train_in_a_process(corpus, tmp_path / "run", "cluster.stall_seconds=3", before=hang)
    assert result.returncode == 1
    assert re.fullmatch("error: host 0 .*validating.*step 6 .*cluster.stall_seconds=3\n", result.stderr)


def test_a_profile_window_leaves_a_trace_and_changes_nothing(job, finished, tmp_path):
    blankverse.train(job("log.profile_from=3", "log.profile_steps=2"))
    (trace,) = (tmp_path / "run/tensorboard/plugins/profile").glob("*/*.xplane.pb")
    assert b"jit__update" in trace.read_bytes()
    assert repeatable(read_metrics(tmp_path / "run")) == repeatable(read_metrics(finished(name="plain")))


def test_weights_and_biases_gets_the_log_under_one_id_across_a_resume(job, monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(UserError, match="pip install wandb"):
        patched.setattr("importlib.util.find_spec", lambda name: None)
        blankverse.train(job("log.wandb=team/project"))
    opened, logged = [], []
    run = types.SimpleNamespace(log=logged.append, define_metric=lambda *_, **__: None, finish=lambda: None)
    settings = types.SimpleNamespace(model_fields={"finish_timeout": None})
    wandb = types.SimpleNamespace(init=lambda **given: opened.append(given) or run, Settings=settings)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    for steps in (4, 12):
        folder = blankverse.train(job("log.wandb=team/project", f"train.steps={steps}")).run_dir
    assert json.loads(json.dumps(logged)) == read_metrics(folder)
    assert len({(one["entity"], one["project"], one["id"], one["resume"]) for one in opened}) == 1
    assert (opened[0]["entity"], opened[0]["project"]) == ("team", "project")
    assert opened[0]["settings"]["finish_timeout"] > 0
