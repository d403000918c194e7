"""The state and the progress of any run, from its folder and, if it was submitted, from its scheduler."""

import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from blankverse.checkpoint.events import Event, in_kept_steps, last_transition, parse_events, read_lines
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.configs.timeline import Timeline
from blankverse.errors import UserError
from blankverse.launch import client
from blankverse.launch.job import ACTIVE_STATES, JobFolder, JobRecord, JobState
from blankverse.storage.files import is_remote, list_folder, modified_at

_RECENT_BYTES = 2**23  # A month's metrics take hundreds of megabytes.
_RECENT_LINES = 20
_USUAL_LINES, _MIN_RISE = 5, 0.25
# A run counts as slow once its next log is this many intervals late, and at least this late.
_LATE_INTERVALS, _LATE_SECONDS = 3, 180.0


class RunStatus(NamedTuple):
    """The keys of `blankverse status --json`, which docs/monitoring.md describes."""

    state: str
    detail: str
    backend: str | None
    id: str | None
    hosts: int | None
    step: int | None
    steps: int | None
    phase: int | None
    phases: int | None
    loss: float | None
    validation_loss: float | None
    step_seconds: float | None
    tokens_per_second: float | None
    goodput: float | None
    seconds_left: float | None
    seconds_since_log: float | None
    checkpoint: int | None
    skipped_steps: int
    worst_spike: dict[str, float] | None


def get_run_status(run_dir: str) -> RunStatus:
    run, job = RunFolder(run_dir), JobFolder(run_dir)
    names, saved = list_folder(run.path), run.saved_steps()
    record = JobRecord.read(job) if job.path.name in names and job.record.exists() else None
    has_metadata = run.has_metadata() or bool(saved)
    # The lock before the events, since a trainer records its end before it lets go.
    is_locked = run.is_locked()
    if not (has_metadata or record or is_locked):
        raise UserError(f"{run_dir} is not a run: it has no run.json and no job. Check the path.")
    config = run.read_metadata().config if has_metadata else None
    events, lines = parse_events(read_lines(run.events)), run.read_metrics(10**18, _RECENT_BYTES)
    last, transition, checkpoint = lines[-1] if lines else {}, last_transition(events), max(saved, default=None)

    state = _own_state(is_locked, transition, config is not None and checkpoint == config.train.steps)
    if record is not None and (of_job := _get_job_state(job)) is not None:
        ended_at = modified_at(job.outcome) or modified_at(job.record) or 0.0
        # A bucket gives times in whole seconds.
        restarts = [one for one in events if one["event"] in ("start", "rollback") and one["time"] > ended_at + 1]
        # With no outcome, those events may be the job's own, and then the scheduler knows best how it stopped.
        has_moved_on = is_locked or (transition is not None and transition["event"] in ("finish", "rollback"))
        if of_job.name in ACTIVE_STATES or not (restarts and (job.outcome.exists() or has_moved_on)):
            cause = state.detail if state.name == of_job.name == "failed" else ""
            state = JobState(of_job.name, "; ".join(filter(None, [of_job.detail, cause])))
        else:
            record = None

    since_log = None if (logged_at := modified_at(run.metrics)) is None else max(0.0, time.time() - logged_at)
    if state.name == "running" and config and since_log and "step_seconds" in last:
        usual = config.log.every * last["step_seconds"]
        if since_log > max(_LATE_INTERVALS * usual, _LATE_SECONDS):
            late = f"alive but slow: nothing has been logged for {since_log:,.0f} s, where {usual:,.3g} s is usual"
            state = JobState(state.name, "; ".join(filter(None, [state.detail, late])))

    step = int(last["step"]) if last else checkpoint
    timeline = Timeline(config) if config and config.train.steps else None
    starts = [one for one in events if one["event"] == "start"]
    return RunStatus(
        state=state.name,
        detail=state.detail,
        backend=record.backend if record else None,
        id=record.id if record else None,
        hosts=record.hosts if record else starts[-1].get("hosts") if starts else None,
        step=step,
        steps=config.train.steps if config else None,
        phase=timeline.index(step or 1) + 1 if timeline else None,
        phases=len(timeline.phases) if timeline else None,
        loss=last.get("loss"),
        validation_loss=next((line["validation_loss"] for line in reversed(lines) if "validation_loss" in line), None),
        step_seconds=last.get("step_seconds"),
        tokens_per_second=last.get("tokens_per_second"),
        goodput=last.get("goodput"),
        seconds_left=_estimate_seconds_left(timeline, lines) if timeline else None,
        seconds_since_log=since_log,
        checkpoint=checkpoint,
        skipped_steps=max(int(last.get("skipped_steps", 0)), len(in_kept_steps(events, "spike"))),
        worst_spike=_find_worst_spike(lines),
    )


def _get_job_state(job: JobFolder) -> JobState | None:
    """Ask the scheduler. A run in a bucket may be watched from a machine that lacks the scheduler's commands."""
    try:
        return client.get_status(job).state
    except UserError:
        if is_remote(job.run):
            return None
        raise


def _own_state(is_locked: bool, transition: Event | None, is_complete: bool) -> JobState:
    """Work out a run's state without a scheduler. A trainer that is alive holds the lock, however slow it is."""
    kind = transition and transition["event"]
    if is_locked:
        return JobState("running")
    if is_complete:
        return JobState("finished")
    if transition is None:
        return JobState("stopped", "no trainer is running")
    if kind == "start":
        return JobState("dead", "its trainer is gone and recorded no end, as after a kill or a lost machine")
    if kind == "failure":
        return JobState("failed", transition.get("message", ""))
    if kind == "rollback":
        return JobState("stopped", f"rolled back to step {transition['step']:,}")
    return JobState("stopped", f"by {transition['signal']}" if "signal" in transition else "")


def _find_worst_spike(lines: Sequence[dict[str, Any]]) -> dict[str, float] | None:
    """Return the logged step whose loss is furthest above the median of the logs before it, if any is far above."""
    lines = [line for line in lines if line.get("loss") is not None]
    if len(lines) <= _USUAL_LINES:
        return None
    losses = np.array([line["loss"] for line in lines])
    usual = np.median(np.lib.stride_tricks.sliding_window_view(losses[:-1], _USUAL_LINES), axis=1)
    rises = (losses[_USUAL_LINES:] - usual) / np.maximum(np.abs(usual), 1e-9)
    if rises[worst := int(rises.argmax())] < _MIN_RISE:
        return None
    return {key: lines[worst + _USUAL_LINES][key] for key in ("step", "loss")} | {"usual": float(usual[worst])}


def _estimate_seconds_left(timeline: Timeline, lines: Sequence[dict[str, Any]]) -> float | None:
    """Assume that a token keeps taking its recent time, since a ramp or a later phase changes the tokens in a step."""

    def tokens_in(step: int) -> int:
        return timeline.tokens_after(step) - timeline.tokens_after(step - 1)

    recent = [line for line in lines[-_RECENT_LINES:] if line.get("step_seconds") and line["step"] > 0]
    if not recent:
        return None
    per_token = statistics.median(line["step_seconds"] / tokens_in(line["step"]) for line in recent)
    last_step = timeline.phases[-1].last_step
    return per_token * max(0, timeline.tokens_after(last_step) - timeline.tokens_after(recent[-1]["step"]))
