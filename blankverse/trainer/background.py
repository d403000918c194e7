"""Writing logs from a thread, so that a slow or failing destination never stops or stalls training."""

import logging
import math
import threading
import time
from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

from blankverse.errors import first_cause

logger = logging.getLogger(__name__)

Item = TypeVar("Item", contravariant=True)

CLOSE_SECONDS = 30.0
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 60.0
_SECONDS_BETWEEN_WARNINGS = 600.0


class Sink(Protocol[Item]):
    """A destination, whose methods may block or raise. Only its writer's thread calls them."""

    name: str
    interval: float
    """The least time between two writes, in seconds, unless a flush is requested."""

    def write(self, items: Sequence[Item]) -> None:
        """Store new items. Each is given once, so a sink keeps what it could not store for its next call."""

    def close(self) -> None: ...


class BackgroundWriter(Generic[Item]):
    """Feeds a sink from a thread, and retries a failed write with exponential backoff for as long as it is open."""

    def __init__(self, sink: Sink[Item]) -> None:
        self._sink = sink
        self._changed = threading.Condition()
        self._queue: list[Item] = []
        # The first write has no items. It lets the sink create its file or open its connection.
        self._submitted, self._written = 1, 0
        self._is_urgent = False
        self._latency = 0.0  # Of the last write, in seconds. Infinite if it failed or has outlasted a flush.
        self._deadline: float | None = None
        self._failure: str | None = None
        self._warned_at = -math.inf
        self._thread = threading.Thread(target=self._run, name=f"writer of {sink.name}", daemon=True)
        self._thread.start()

    def put(self, item: Item) -> None:
        with self._changed:
            self._queue.append(item)
            self._submitted += 1
            self._changed.notify_all()

    def flush(self, timeout: float = 0.0) -> None:
        """Write now, and wait up to `timeout` seconds for that. A slow or failing sink is not waited for."""
        with self._changed:
            if self._is_idle():
                return
            self._is_urgent = True
            self._changed.notify_all()
            if timeout and not self._changed.wait_for(lambda: self._is_idle() or self._latency > timeout, timeout):
                self._latency = math.inf
                self._warn(f"a write has taken over {timeout:g} s")

    def begin_closing(self) -> None:
        """Start the `CLOSE_SECONDS` that `close` allows, so that several writers can finish at the same time."""
        with self._changed:
            if self._deadline is None:
                self._deadline, self._is_urgent = time.monotonic() + CLOSE_SECONDS, True
                self._changed.notify_all()

    def close(self) -> bool:
        """Wait up to `CLOSE_SECONDS` for the remaining writes. Return whether everything was written."""
        self.begin_closing()
        assert self._deadline is not None
        self._thread.join(max(0.0, self._deadline - time.monotonic()))
        if not (is_complete := self._is_idle()):
            logger.warning("%s is incomplete: %s", self._sink.name, self._failure or "a write did not finish in time")
        return is_complete

    def _is_idle(self) -> bool:
        return self._written == self._submitted

    def _run(self) -> None:
        backoff = _FIRST_RETRY_SECONDS
        while self._deadline is None or (not self._is_idle() and time.monotonic() < self._deadline):
            if self._write():
                pause, backoff = self._sink.interval, _FIRST_RETRY_SECONDS
            else:
                pause, backoff = backoff, min(2 * backoff, _LONGEST_RETRY_SECONDS)
            with self._changed:
                if self._deadline is None:
                    self._changed.wait_for(lambda: self._is_urgent, pause)
                    self._changed.wait_for(lambda: not self._is_idle() or self._deadline is not None)
                elif self._failure is not None:
                    self._changed.wait(_FIRST_RETRY_SECONDS)
        try:
            self._sink.close()
        except Exception as error:
            logger.warning("could not close %s: %s", self._sink.name, first_cause(error))

    def _write(self) -> bool:
        with self._changed:
            items, self._queue, submitted, self._is_urgent = self._queue, [], self._submitted, False
        began = time.monotonic()
        try:
            self._sink.write(items)
        except Exception as error:  # Each client has its own types, and none of them may end the thread.
            with self._changed:
                self._failure, self._latency = first_cause(error).rstrip("."), math.inf
                self._warn(self._failure)
                self._changed.notify_all()
            return False
        with self._changed:
            self._written, self._failure, self._latency = submitted, None, time.monotonic() - began
            self._changed.notify_all()
        return True

    def _warn(self, cause: str) -> None:
        if time.monotonic() - self._warned_at >= _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = time.monotonic()
            logger.warning("%s is behind: %s. Training continues while it is retried", self._sink.name, cause)
