"""Whole runs in this process: what they log, and how they stop."""

import os
import re
import signal
import struct

import jax
import numpy as np
import pytest
from sentencepiece import SentencePieceTrainer
from tensorboardX.proto.event_pb2 import Event

import blankverse
from blankverse import RunError, UserError
from blankverse.checkpoint import manager
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.data_pipeline.loader import Loader
from blankverse.trainer import tracker, train, validation
from blankverse.trainer.schedule import LearningRateSchedule
from tests.support import read_metrics, repeatable, snapshot


def saved(config):
    return RunFolder(config.run.dir).saved_steps()


def before_calls(monkeypatch, owner, name, action):
    original = getattr(owner, name)

    def wrapped(*args, **kwargs):
        action(*args)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, wrapped)


def tensorboard_scalars(folder, tag):
    """As TensorBoard shows them: a restart at a step hides what was logged from there on."""
    scalars = {}
    for path in sorted(folder.iterdir(), key=lambda path: path.stat().st_mtime_ns):
        data = path.read_bytes()
        while data:
            (size,) = struct.unpack("<Q", data[:8])
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            if event.session_log.status == event.session_log.START:
                scalars = {at: value for at, value in scalars.items() if at < event.step}
            scalars.update((event.step, value.simple_value) for value in event.summary.value if value.tag == tag)
    return scalars


def test_the_log_has_each_term_validation_and_speed(job, tmp_path):
    config = job("log.every=5", objective="rtd")
    result = blankverse.train(config)
    lines = read_metrics(config.run.dir)

    assert (result.step, result.stopped_by, result.metrics) == (12, None, lines[-1])
    assert [line["step"] for line in lines] == [1, 5, 6, 10, 12]
    assert [line["step"] for line in lines if "validation_discriminator_loss" in line] == [6, 12]
    for previous, line in zip([{"step": 0, "tokens": 0}, *lines], lines, strict=False):
        assert line["loss"] == pytest.approx(line["generator_loss"] + 50 * line["discriminator_loss"])
        assert line["learning_rate"] == LearningRateSchedule(config)(line["step"])
        seconds = line["step_seconds"] * (line["step"] - previous["step"])
        assert line["tokens_per_second"] == pytest.approx((line["tokens"] - previous["tokens"]) / seconds)
        assert 0 < line["input_wait_seconds"] < line["step_seconds"]
        assert line["mfu"] / line["tokens_per_second"] == pytest.approx(lines[0]["mfu"] / lines[0]["tokens_per_second"])
    assert 0.9 * 12 * 8 * 32 < lines[-1]["tokens"] < 12 * 8 * 32, "padding is not counted"
    for tag in ("generator_loss", "validation_loss", "mfu"):
        expected = {line["step"]: line[tag] for line in lines if tag in line}
        assert tensorboard_scalars(tmp_path / "run/tensorboard", tag) == pytest.approx(expected, rel=1e-6)


def test_the_loop_fetches_from_the_device_only_to_log(job, monkeypatch):
    events = []
    before_calls(monkeypatch, train, "train_step", lambda *_: events.append("u"))
    before_calls(monkeypatch, tracker.RunTracker, "_drain", lambda *_: events.append("W"))
    before_calls(monkeypatch, jax, "device_get", lambda *_: events.append("" if events[-1] in "W" else "stray"))
    blankverse.train(job("log.every=5", "eval.every=null", "checkpoint.every=null"))
    assert "".join(events) == "uW" + "uuuuW" + "uuuuuW" + "uuW" + "W"


@pytest.mark.parametrize(
    ("owner", "name", "when", "stops_at"),
    [
        (train, "tune_steps", lambda *_: True, 0),
        (train, "train_step", lambda steps, state, batch, step, *_: step == 3, 3),
        (manager.CheckpointManager, "save", lambda self, at, *_: at == 4, 4),
        (validation, "validate", lambda *_: True, 6),
    ],
    ids=["compilation", "a step", "a save", "validation"],
)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_a_signal_saves_and_stops_during(owner, name, when, stops_at, number, job, finished, monkeypatch):
    config, handler = job(), signal.getsignal(number)
    with monkeypatch.context() as patched:
        before_calls(patched, owner, name, lambda *args: when(*args) and os.kill(os.getpid(), number))
        result = blankverse.train(config)
    assert (result.step, result.stopped_by) == (stops_at, number)
    assert max(saved(config), default=0) == stops_at
    assert signal.getsignal(number) == handler
    if number == signal.SIGTERM:
        blankverse.train(config)
        assert repeatable(read_metrics(config.run.dir)) == repeatable(read_metrics(finished(name="unbroken")))


def test_a_notice_is_answered_with_a_save_before_a_validation_that_is_due(job, monkeypatch):
    events = []
    before_calls(
        monkeypatch, train, "train_step", lambda steps, state, batch, step, *_: step == 6 and signal.raise_signal(15)
    )
    before_calls(monkeypatch, manager.CheckpointManager, "save", lambda self, at, *_: events.append(at))
    before_calls(monkeypatch, validation, "validate", lambda *_: events.append("validation"))
    assert "validation_loss" in blankverse.train(job()).metrics
    assert events == [4, 6, "validation"]


@pytest.mark.parametrize(
    ("poisoned", "message"),
    [(5, "nan.*step 6"), (8, "weights.*step 8")],
    ids=["between saves", "at a save"],
)
def test_a_non_finite_run_stops_and_never_reaches_a_checkpoint(poisoned, message, job, monkeypatch):
    rate = LearningRateSchedule.__call__
    monkeypatch.setattr(
        LearningRateSchedule, "__call__", lambda self, at: float("nan") if at == poisoned else rate(self, at)
    )
    config = job("log.every=100", "eval.every=null")
    with pytest.raises(RunError, match=f"{message}.*checkpoint.*step 4"):
        blankverse.train(config)
    assert saved(config) == [4]
    assert all(np.isfinite(value).all() for value in blankverse.load(config.run.dir).params.values())


def test_an_error_in_the_pipeline_reaches_the_caller_and_frees_the_folder(job, monkeypatch):
    config = job()
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        before_calls(patched, Loader, "_batch", lambda self, reader, at, rows: 1 / (at - 7))
        blankverse.train(config)
    assert saved(config) == [4]
    assert blankverse.train(config).step == 12


def test_two_trainers_cannot_write_one_folder(job):
    config = job()
    with RunFolder(config.run.dir).lock():
        before = snapshot(config.run.dir)
        with pytest.raises(UserError, match=f"process {os.getpid()}"):
            blankverse.train(config)
        assert snapshot(config.run.dir) == before


def test_a_folder_of_other_things_is_not_overwritten(job, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/tokenizer.model").write_text("precious")
    with pytest.raises(UserError, match=r"run.dir=.*overwrite"):
        blankverse.train(job())
    assert [path.read_text() for path in (tmp_path / "run").iterdir()] == ["precious"]


def test_a_run_that_cannot_export_is_told_so_at_the_start(job, tmp_path, caplog):
    blankverse.train(job("train.steps=1", "data.holdout=0", "model.window=4"))
    assert re.search("not export.*model.window=null", caplog.text)

    options = {"model_type": "char", "vocab_size": 30, "hard_vocab_limit": False, "minloglevel": 2}
    SentencePieceTrainer.train(sentence_iterator=iter(["a whale"]), model_prefix=tmp_path / "letters", **options)
    blankverse.train(job("train.steps=1", "data.holdout=0", f"data.tokenizer={tmp_path}/letters.model", name="letters"))
    assert re.search("not export.*BPE.*unigram", caplog.text)
