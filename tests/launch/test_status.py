"""`status` of runs that were not submitted."""

import json
import os
import threading
import time

import pytest

from blankverse.checkpoint.run_folder import RunFolder
from blankverse.cli import monitoring
from tests.support import cli, read_metrics, rewind, snapshot


def status(run, *options):
    result = cli("status", run, "--json", *options)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def unfinished(run, tmp_path):
    """As a trainer has left it after step 9, at two seconds per step."""
    rewind(run, copy := tmp_path / "unfinished", 8)
    (copy / "events.jsonl").write_text((run / "events.jsonl").read_text().splitlines()[0])
    lines = (json.dumps(line | {"step_seconds": 2.0}) + "\n" for line in read_metrics(run)[:9])
    (copy / "metrics.jsonl").write_text("".join(lines))
    return copy


def test_a_finished_run_shows_its_last_line_and_is_left_as_it_is(run):
    before, last = snapshot(run), read_metrics(run)[-1]
    expected = {key: last[key] for key in ("step", "loss", "validation_loss", "tokens_per_second", "goodput")}
    expected |= {"state": "finished", "phase": 1, "checkpoint": 12, "skipped_steps": 0, "seconds_left": 0}
    assert expected.items() <= status(run).items() and snapshot(run) == before
    assert "step 12 of 12" in cli("status", run).stdout


def test_a_dead_run_is_told_from_a_slow_one(unfinished):
    assert {"state": "dead", "step": 9, "checkpoint": 8, "seconds_left": 6}.items() <= status(unfinished).items()
    with RunFolder(unfinished).lock():
        assert (status(unfinished)["state"], status(unfinished)["detail"]) == ("running", "")
        os.utime(unfinished / "metrics.jsonl", (0, time.time() - 3600))
        slow = status(unfinished)
    assert slow["state"] == "running" and "slow" in slow["detail"] and slow["seconds_since_log"] >= 3600


def test_watching_ends_with_the_run(unfinished, monkeypatch):
    monkeypatch.setitem(monitoring._WATCH_SECONDS, "disk", 0.01)
    lock, shown = RunFolder(unfinished).lock(), threading.Event()
    lock.__enter__()
    show = monitoring.format_status
    monkeypatch.setattr(monitoring, "format_status", lambda now: (shown.set(), show(now))[1])
    threading.Thread(target=lambda: (shown.wait(), lock.__exit__(None, None, None))).start()
    output = cli("status", unfinished, "--watch").stdout
    assert output.startswith("running") and "\ndead" in output


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    for folder in (tmp_path, tmp_path / "missing"):
        result = cli("status", folder)
        assert result.exit_code == 2 and "not a run" in result.stderr


def test_the_worst_spike_is_shown_even_if_no_step_was_skipped(run):
    assert status(run)["worst_spike"] is None
    losses = [6, 5, 4, 4, 4, 4, None, 5.5, 9, 4, 4, 4]
    lines = (line | {"loss": loss} for line, loss in zip(read_metrics(run), losses, strict=True))
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert status(run)["worst_spike"] == {"step": 9, "loss": 9, "usual": 4} and "step 9" in cli("status", run).stdout
