"""Recording a run's events as they happen, and raising the alerts for them."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from blankverse.checkpoint.events import (
    Event,
    EventKind,
    encode_event,
    last_transition,
    make_event,
    parse_events,
    read_lines,
)
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.configs.schema import Config
from blankverse.errors import RunError, UserError, first_line
from blankverse.storage.files import is_remote
from blankverse.trainer.alerts import send_alert
from blankverse.trainer.background import BackgroundWriter
from blankverse.trainer.loggers import GrowingFile

_SECONDS_BETWEEN_SPIKE_ALERTS = 600.0
_UPLOAD_SECONDS = 10.0
_FLUSH_SECONDS = 2.0


class _EventFile:
    def __init__(self, path: Path, content: bytes) -> None:
        self.name, self.interval = str(path), _UPLOAD_SECONDS if is_remote(path) else 0.0
        self._file = GrowingFile(path, content)

    def write(self, items: Sequence[Event]) -> None:
        self._file.extend(b"".join(map(encode_event, items)))

    def close(self) -> None:
        pass


class EventLog:
    """The events of one trainer. One that is not active, as on every host but the primary, does nothing.

    Attributes:
        first_start: The Unix time at which the run's first trainer started.
        step: The latest step, which an ending is recorded with.
    """

    def __init__(self, config: Config, *, is_active: bool = True) -> None:
        self.first_start = self._started = time.time()
        self._content, self._was_killed, self._may_write = b"", False, False
        self.step: int | None = None
        self._folder, self._is_active = RunFolder(config.run.dir), is_active
        self._command = config.log.alert_command if is_active else None
        self._writer: BackgroundWriter[Event] | None = None
        self._alerts: list[threading.Thread] = []
        self._spike_alerted_at = -math.inf
        self._ending = threading.Lock()

    @contextlib.contextmanager
    def alerting(self) -> Iterator[None]:
        """Raise an alert if the block fails, even before it may write to the run folder, and wait for all alerts."""
        try:
            with self._ending_on_error():
                yield
        finally:
            for alert in self._alerts:
                alert.join()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Append to `events.jsonl`. The caller must hold the run folder's lock."""
        self._content = read_lines(self._folder.events) if self._is_active else b""
        earlier = parse_events(self._content)
        self.first_start = min([self.first_start, *(one["time"] for one in earlier if one["event"] == "start")])
        self._was_killed = (last := last_transition(earlier)) is not None and last["event"] == "start"
        self._may_write = self._is_active
        try:
            with self._ending_on_error():
                yield
        finally:
            self._may_write = False
            if (writer := self._writer) is not None:
                self._writer = None
                writer.close()

    def start(self, step: int, hosts: int) -> None:
        """Record that training continues after `step`, and report a trainer that was killed and so could not."""
        self.step = step
        if self._was_killed:
            self._alert(make_event("failure", step, message="the last trainer was killed; another has taken over"))
        self._put(make_event("start", step, hosts=hosts) | {"time": round(self._started, 3)})
        if self._writer is not None:
            self._writer.flush(_FLUSH_SECONDS)  # Without it, a kill would leave the last trainer's end as the state.

    def record(self, kind: EventKind, step: int, **details: Any) -> None:
        self._put(event := make_event(kind, step, **details))
        if kind == "spike" and time.monotonic() - self._spike_alerted_at >= _SECONDS_BETWEEN_SPIKE_ALERTS:
            self._spike_alerted_at = time.monotonic()
            self._alert(event)

    def end(self, kind: EventKind, **details: Any) -> None:
        """Record how this trainer ends. Only the first call counts, and it may come from any thread."""
        if not self._ending.acquire(blocking=False):
            return
        self._put(event := make_event(kind, self.step, **details))
        if kind != "stop":
            self._alert(event)
        if (writer := self._writer) is not None:
            writer.flush(_FLUSH_SECONDS)

    def fail(self, message: str) -> None:
        self.end("failure", message=message)

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self._may_write = False  # Unless training has started, the run is as it was.
            self.end("stop", signal="SIGINT")
            raise
        except Exception as error:
            self._may_write &= not isinstance(error, UserError)
            self.fail(str(error) if isinstance(error, UserError | RunError) else first_line(error))
            raise

    def _put(self, event: Event) -> None:
        if self._writer is None and self._may_write:
            self._writer = BackgroundWriter(_EventFile(self._folder.events, self._content))
        if (writer := self._writer) is not None:
            writer.put(event)

    def _alert(self, event: Event) -> None:
        if self._command is not None:
            running = [alert for alert in self._alerts if alert.is_alive()]
            self._alerts = [*running, send_alert(self._command, str(self._folder.path), event)]
