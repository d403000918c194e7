"""No logger may stop or stall training, or lose a step to a failure that passes."""

import shutil
import sys
import threading
import time
import types
from pathlib import Path
from unittest import mock

import jax
import pytest

import blankverse
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.configs.schema import LogConfig
from blankverse.trainer import background, loggers, profiler
from blankverse.trainer.loggers import MetricsLog
from blankverse.trainer.profiler import ProfileWindow
from tests.support import read_metrics
from tests.trainer.event_files import shown_scalars


class Outage:
    """Stands before a function, and makes its calls fail or hang."""

    def __init__(self):
        self.is_failing, self.failures, self.responsive = False, 0, threading.Event()
        self.responsive.set()

    def before(self, function):
        def call(*args, **options):
            self.responsive.wait()
            if self.is_failing:
                self.failures += 1
                raise ConnectionError("the store is out")
            return function(*args, **options)

        return call


@pytest.fixture
def outage(monkeypatch):
    """Affects every logger. The files are written whole and a minute apart, as in a bucket."""
    outage = Outage()
    run = types.SimpleNamespace(define_metric=lambda *_, **__: None, finish=outage.before(lambda: None), logged=[])
    run.log, outage.wandb = outage.before(run.logged.append), run
    settings = types.SimpleNamespace(model_fields={})
    monkeypatch.setitem(
        sys.modules, "wandb", types.SimpleNamespace(init=outage.before(lambda **_: run), Settings=settings)
    )
    for module in (loggers, profiler):
        monkeypatch.setattr(module, "write_file", outage.before(module.write_file))
    monkeypatch.setattr(loggers, "is_remote", lambda path: True)
    monkeypatch.setattr(background, "_FIRST_RETRY_SECONDS", 0.001)
    yield outage
    outage.is_failing = False
    outage.responsive.set()


@pytest.fixture
def open_log(tmp_path):
    def open_at(step, *overrides):
        return MetricsLog(RunFolder(tmp_path), step, blankverse.load_config("gpt-tiny", overrides))

    return open_at


def write(log, steps):
    for step in steps:
        log.write({"step": step, "loss": step / 2})


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def steps_in_files(run):
    events = b"".join(path.read_bytes() for path in sorted((run / "tensorboard").iterdir()))
    return [line["step"] for line in read_metrics(run)], [step for step, _ in shown_scalars(events, "loss")]


@pytest.mark.parametrize("begins_after", [0, 5], ids=["from the start", "later"])
def test_every_logger_catches_up_after_an_outage_and_warns_once(begins_after, outage, open_log, tmp_path, caplog):
    outage.is_failing = not begins_after
    log = open_log(0, "log.wandb=project")
    write(log, range(1, begins_after + 1))
    log.flush()
    wait_until(lambda: len(outage.wandb.logged) == begins_after)
    outage.is_failing = True
    write(log, range(begins_after + 1, 101))
    log.flush()
    wait_until(lambda: outage.failures > 12 and caplog.text.count("is behind") >= 3)
    outage.is_failing = False
    wait_until(lambda: len(outage.wandb.logged) >= 100 and len(RunFolder(tmp_path).read_metrics(100)) == 100)
    log.close()
    steps = list(range(1, 101))
    assert steps_in_files(tmp_path) == (steps, steps)
    assert [line["step"] for line in outage.wandb.logged] == steps
    assert [record.message.count("behind: the store is out") for record in caplog.records] == [1] * 3


def test_a_hung_store_delays_one_save_and_the_close_by_their_limits(outage, open_log, monkeypatch, caplog):
    monkeypatch.setattr(loggers, "_FLUSH_SECONDS", 0.2)
    monkeypatch.setattr(background, "CLOSE_SECONDS", 0.2)
    outage.responsive.clear()
    log, began = open_log(0, "log.wandb=project"), time.monotonic()
    for step in range(1, 101):
        write(log, [step])
        log.flush()
    log.close()
    assert time.monotonic() - began < 5
    assert caplog.text.count("incomplete: a write") == 3


def test_a_flush_waits_for_an_upload_that_is_not_yet_due(outage, open_log, tmp_path):
    log = open_log(0)
    for step in (1, 2, 3):
        write(log, [step])
        log.flush()
        assert read_metrics(tmp_path)[-1]["step"] == step
    log.close()


def test_a_resume_during_an_outage_logs_no_step_twice(outage, open_log, tmp_path):
    log = open_log(0)
    write(log, range(1, 8))
    log.close()
    outage.is_failing = True
    log = open_log(4)
    write(log, range(5, 10))
    wait_until(lambda: outage.failures > 4)
    outage.is_failing = False
    log.close()
    assert steps_in_files(tmp_path) == ([*range(1, 10)], [*range(1, 10)])


def test_an_append_that_is_cut_short_is_repaired(open_log, tmp_path, monkeypatch, caplog):
    log, open_file = open_log(0), Path.open
    write(log, [1])
    log.flush()

    def full_disk(path, mode="r", **options):
        if mode != "ab":
            return open_file(path, mode, **options)
        with open_file(path, mode) as file:
            file.write(b'{"ste')
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "open", full_disk)
    monkeypatch.setattr(background, "_FIRST_RETRY_SECONDS", 0.001)
    write(log, [2, 3])
    log.close()
    assert "No space left" in caplog.text
    assert steps_in_files(tmp_path) == ([1, 2, 3], [1, 2, 3])


def test_a_long_run_is_split_over_event_files(tmp_path, monkeypatch):
    monkeypatch.setattr(loggers, "_EVENT_FILE_BYTES", 200)
    logger = loggers.TensorBoardLogger(tmp_path, 0)
    for step in range(1, 21):
        logger.write([loggers.LogEntry({"step": step, "loss": step / 2}, 0.0)])
    files = [path.read_bytes() for path in sorted(tmp_path.iterdir())]
    assert len(files) > 3 and max(map(len, files)) < 300
    assert shown_scalars(b"".join(files), "loss") == [(step, step / 2) for step in range(1, 21)]


def test_a_run_finishes_while_every_logger_fails_and_its_profile_is_kept(outage, job, monkeypatch, caplog):
    monkeypatch.setattr(background, "CLOSE_SECONDS", 0.05)
    outage.is_failing = True
    result = blankverse.train(job("log.wandb=project", "log.profile_from=3", "log.profile_steps=1"))
    assert (result.step, result.metrics["step"]) == (12, 12)
    assert RunFolder(result.run_dir).saved_steps() == [4, 8, 12]
    assert caplog.text.count("incomplete: the store is out") == 5
    (kept,) = (record.args[0] for record in caplog.records if "rest of" in record.message)
    assert any(kept.rglob("*.xplane.pb"))
    shutil.rmtree(kept)


@pytest.mark.parametrize("failing", ["start_trace", "stop_trace"])
def test_a_profiler_that_fails_costs_only_the_trace(failing, tmp_path, monkeypatch, caplog):
    for name in ("start_trace", "stop_trace"):
        error = RuntimeError("no profiler") if name == failing else None
        monkeypatch.setattr(jax.profiler, name, mock.Mock(side_effect=error))
    window = ProfileWindow(LogConfig(profile_from=1, profile_steps=1), tmp_path)
    for step in (1, 2, 3):
        window.before(step, None)
    window.close()
    assert caplog.text.count("no profiler") == 1
