"""`events.jsonl`: the starts, spikes, rollbacks and ends of a run, in order. Nothing is ever removed from it."""

import contextlib
import datetime
import itertools
import json
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from blankverse.storage.files import read_file

Event = dict[str, Any]
EventKind = Literal["start", "spike", "samples", "evaluation_failure", "stop", "finish", "failure", "rollback"]

ENDINGS = ("stop", "finish", "failure", "rollback")
"""The kinds of event after which no trainer is running."""

_DESCRIPTIONS = {
    "start": "start on {hosts} host(s)",
    "evaluation_failure": "{task} failed: {message}",
    "stop": "stop by {signal}",
    "failure": "failure: {message}",
    "rollback": "rollback from step {from_step}, passing over {skip_batches} batch(es)",
}


def make_event(kind: EventKind, step: int | None, **details: Any) -> Event:
    return {"event": kind, "time": round(time.time(), 3), "step": step, **details}


def encode_event(event: Event) -> bytes:
    """Return an event's line. JSON has no NaN or infinity, so those become null."""
    return json.dumps(json.loads(json.dumps(event), parse_constant=lambda _: None)).encode() + b"\n"


def read_lines(path: Path) -> bytes:
    """Return a file's content, ready to be appended to, even if it is missing or a kill has truncated its last line."""
    try:
        content = read_file(path)
    except FileNotFoundError:
        return b""
    return content + b"\n" if content and not content.endswith(b"\n") else content


def is_event_log(content: bytes) -> bool:
    """Return whether a file is empty or begins as a run's events do, so that appending to it destroys nothing."""
    return re.match(rb'$|{"event": "(start|rollback|failure)", "time": ', content) is not None


def parse_events(content: bytes) -> list[Event]:
    events = []
    for line in content.splitlines():
        with contextlib.suppress(ValueError):
            if isinstance(event := json.loads(line), dict) and event.keys() >= {"event", "time", "step"}:
                events.append(event)
    return events


def last_transition(events: Iterable[Event]) -> Event | None:
    """Return the latest start or ending."""
    return next((event for event in reversed(list(events)) if event["event"] in ("start", *ENDINGS)), None)


def in_kept_steps(events: Iterable[Event], kind: EventKind) -> list[Event]:
    """Return the events of one kind, without those of steps that a restart or a rollback has discarded."""
    kept: list[Event] = []
    for event in events:
        if event["event"] in ("start", "rollback"):
            kept = [earlier for earlier in kept if earlier["step"] <= event["step"]]
        if event["event"] == kind:
            kept.append(event)
    return kept


def describe_events(events: Iterable[Event]) -> list[list[str]]:
    """Return the time, the step and a description of each event. Consecutive spikes share one row."""
    rows = []
    for kind, group in itertools.groupby(
        (one for one in events if one["event"] != "samples"), lambda one: one["event"]
    ):
        own = list(group)
        for event in own[:1] if kind == "spike" else own:
            text = _DESCRIPTIONS.get(kind, kind).format_map(defaultdict(str, event))
            if kind == "spike":
                text = f"{len(own):,} skipped step(s), up to step {own[-1]['step']:,}"
            when = datetime.datetime.fromtimestamp(event["time"], datetime.UTC)
            rows.append([f"{when:%Y-%m-%d %H:%M:%S}", f"{event['step'] or 0:,}", text])
    return rows
