"""The events of a run, and the user's command that hears of them."""

import json
import signal

import pytest

import blankverse
from blankverse import UserError
from blankverse.trainer import alerts, train
from tests.support import cli, read_events, rewind


@pytest.fixture
def heard(tmp_path):
    """The setting, and a function that returns the events that the command has received."""
    (path := tmp_path / "alerts").touch()
    return f"log.alert_command=cat >> {path}", lambda: [json.loads(line) for line in path.read_text().splitlines()]


def at_step_6(monkeypatch, action):
    step = train.train_step
    monkeypatch.setattr(train, "train_step", lambda *given: (given[3] == 6 and action(), step(*given))[1])


def test_a_failure_and_the_finish_raise_an_alert_and_a_stop_does_not(job, heard, tmp_path, monkeypatch):
    setting, received = heard

    def fail():
        raise OSError(f"$(touch {tmp_path}/injected)")

    with monkeypatch.context() as patched, pytest.raises(OSError):
        at_step_6(patched, fail)
        blankverse.train(job(setting))
    with monkeypatch.context() as patched:
        at_step_6(patched, lambda: signal.raise_signal(signal.SIGTERM))
        blankverse.train(job(setting))
    for _ in range(2):  # The second has nothing to do, and so nothing to report.
        result = blankverse.train(job(setting))
    expected = [("start", 0), ("failure", 5), ("start", 4), ("stop", 6), ("start", 6), ("finish", 12)]
    assert [(event["event"], event["step"]) for event in read_events(result.run_dir)] == expected
    failure, finish = received()
    assert failure["message"].startswith("$(touch") and not (tmp_path / "injected").exists()
    assert (finish["event"], finish["loss"]) == ("finish", result.metrics["loss"])


def test_a_failure_to_start_raises_an_alert_and_writes_nothing(job, heard, tmp_path):
    with pytest.raises(UserError):
        blankverse.train(job(heard[0], "data.files=missing"))
    assert "missing" in heard[1]()[0]["message"] and not (tmp_path / "run").exists()


def test_the_next_trainer_reports_one_that_was_killed(job, heard, run, tmp_path):
    rewind(run, killed := tmp_path / "killed", 8)
    (killed / "events.jsonl").write_text((run / "events.jsonl").read_text()[:-20])
    blankverse.train(job(heard[0], name="killed"))
    assert [event["event"] for event in heard[1]()] == ["failure", "finish"]


@pytest.mark.parametrize(("command", "warning"), [("exit 3", "status 3"), ("sleep 100", "killed")])
def test_a_command_that_fails_or_hangs_is_only_a_warning(command, warning, monkeypatch, caplog):
    monkeypatch.setattr(alerts, "TIMEOUT_SECONDS", 0.5)
    alerts.send_alert(command, "run", {"event": "finish"}).join()
    assert warning in caplog.text


def test_another_programs_events_in_a_run_folder_are_not_appended_to(job, run):
    (run / "events.jsonl").write_text(content := '{"event": "click"}')
    with pytest.raises(UserError, match=r"events\.jsonl"):
        blankverse.train(job("train.steps=13"))
    assert (run / "events.jsonl").read_text() == content


def test_a_failure_to_compile_is_recorded_and_the_run_starts_afterwards(job, tmp_path, monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(train.startup, "warm_up", lambda *_: 1 / 0)
        blankverse.train(job())
    assert json.loads(cli("status", tmp_path / "run", "--json").stdout)["state"] == "failed"
    assert blankverse.train(job()).step == 12
