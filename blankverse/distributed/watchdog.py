"""The watchdog, which ends a stalled or failed job and reports the activity that it was in.

A host that waits for another is inside a collective, where no exception can reach it, so background threads monitor it
and end the process. A host that fails posts its message and exit status, and every host exits with those.
"""

import contextlib
import json
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NoReturn

from blankverse.configs.schema import STALL_SECONDS, ClusterConfig
from blankverse.errors import RunError, UserError, first_line

_TICK = 0.5
# Time for the other hosts to read a failure. If the coordinator exited first, JAX would abort them without our message.
_LINGER = 4 * _TICK
_MAX_ACTIVITIES_REPORTED = 4
# The errors with which CPU and GPU collectives report a lost peer. Their traceback would point at the wrong host.
_LOST_PEER = re.compile(
    r"Gloo .*(Connection (closed|reset|refused)|Broken pipe|Timed out)|NCCL .*remote process exited", re.DOTALL
)


class Watchdog:
    """Enforces each activity's time limit, and shares failures through `store`.

    `store` is the key-value store that host 0 serves, or None on a single host.
    """

    def __init__(self, config: ClusterConfig, store: Any, prefix: str, index: int) -> None:
        self._config, self._store, self._prefix, self._index = config, store, prefix, index
        self._activity, self._is_training = "starting", False
        self._waited = 0.0  # Seconds in the current activity.
        self._unheard = 0.0  # Seconds since the coordinator last answered.
        self._activities: dict[int, str] = {}
        self.on_failure: Callable[[str], None] = lambda message: None
        self._closed, self._exit_lock = threading.Event(), threading.Lock()
        # Heartbeats have a thread of their own, since the store can hang too.
        tasks = [self._enforce_time_limit] if store is None else [self._enforce_time_limit, self._exchange_heartbeats]
        self._threads = [threading.Thread(target=task, daemon=True) for task in tasks]
        for thread in self._threads:
            thread.start()

    def set_activity(self, activity: str, step: int | None) -> None:
        self._activity = activity if step is None else f"{activity} at step {step}"
        self._is_training, self._waited = step is not None, 0.0

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join(_LINGER)

    def fail(self, error: BaseException) -> NoReturn:
        """Report an error to every host, and exit the process."""
        if isinstance(error, KeyboardInterrupt):
            self._exit(128 + signal.SIGINT, f"host {self._index} was interrupted while {self._activity}")
        if isinstance(error, UserError | RunError):
            cause = str(error)
        elif _LOST_PEER.search(str(error)):
            cause = f"it lost its connection to another host, whose log has the cause ({first_line(error)})"
        else:
            cause = first_line(error)
            if not isinstance(error, OSError):
                traceback.print_exception(error)
        self._exit(
            2 if isinstance(error, UserError) else 1, f"host {self._index} failed while {self._activity}: {cause}"
        )

    def _enforce_time_limit(self) -> None:
        """Count ticks instead of reading the clock, so that a suspended process is not mistaken for a stalled one."""
        while not self._closed.wait(_TICK):
            self._waited, self._unheard = self._waited + _TICK, self._unheard + _TICK
            key, limit = self._limit()
            if self._waited > limit:
                stalled = f"host {self._index} has been {self._activity} for over cluster.{key}={limit:g}"
                self._exit(1, stalled + self._describe_other_hosts())
            if self._store is not None and self._unheard - _TICK < self._config.silence_seconds / 2 <= self._unheard:
                _print_error(
                    f"warning: the coordinator has not answered for {self._unheard:g} s, while {self._activity}"
                )

    def _limit(self) -> tuple[str, float]:
        if self._is_training:
            return "stall_seconds", self._config.stall_seconds or STALL_SECONDS
        return "start_seconds", self._config.start_seconds

    def _exchange_heartbeats(self) -> None:
        heard: dict[int, tuple[int, int]] = {}
        ticks = 0
        while not self._closed.wait(_TICK):
            ticks += 1
            with contextlib.suppress(RuntimeError):  # The coordinator is gone, and JAX is about to report it.
                beat = json.dumps([ticks, self._activity])
                self._store.key_value_set(f"{self._prefix}/hosts/{self._index}", beat, allow_overwrite=True)
                for _, failure in self._store.key_value_dir_get(f"{self._prefix}/failures/")[:1]:
                    self._exit(*json.loads(failure), should_post=False)
                self._unheard = 0.0
                # Host 0 always tracks the others. They do so only near their limit, to report which host is late.
                if self._index == 0 or self._waited > self._limit()[1] - _LINGER:
                    self._read_heartbeats(heard, ticks)

    def _read_heartbeats(self, heard: dict[int, tuple[int, int]], now: int) -> None:
        for key, beat in self._store.key_value_dir_get(f"{self._prefix}/hosts/"):
            index, (ticks, activity) = int(key.rpartition("/")[2]), json.loads(beat)
            self._activities[index] = activity
            if heard.get(index, (None,))[0] != ticks:
                heard[index] = ticks, now
            # Only a warning: a long library call can block a live host's threads. JAX's heartbeat decides.
            elif self._index == 0 and now - heard[index][1] == round(self._config.silence_seconds / 2 / _TICK):
                limit = f"cluster.silence_seconds={self._config.silence_seconds:g}"
                _print_error(
                    f"warning: host {index} fell silent while {activity}. If it is dead, the job ends after {limit}"
                )

    def _describe_other_hosts(self) -> str:
        """List the other hosts' activities, rarest first, since the host at fault is usually alone in its activity."""
        hosts = defaultdict[str, list[int]](list)
        for index, activity in sorted(self._activities.copy().items()):
            if index != self._index:
                hosts[activity].append(index)
        text = ""
        for activity, (first, *others) in sorted(hosts.items(), key=lambda item: len(item[1]))[
            :_MAX_ACTIVITIES_REPORTED
        ]:
            text += f"; host {first} and {len(others)} more: {activity}" if others else f"; host {first}: {activity}"
        return text

    def _exit(self, status: int, message: str, *, should_post: bool = True) -> NoReturn:
        self._exit_lock.acquire()  # Never released, so any other thread that gets here blocks until the exit.
        _print_error(f"error: {message}")
        report = threading.Thread(target=self.on_failure, args=(message,), daemon=True)
        report.start()
        if self._store is None:
            report.join(2 * _LINGER)
        else:
            if should_post:
                post = (f"{self._prefix}/failures/{self._index}", json.dumps([status, message]))
                threading.Thread(target=self._store.key_value_set, args=post, daemon=True).start()
            time.sleep(2 * _LINGER if self._index == 0 else _LINGER)
        os._exit(status)


def _print_error(line: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        print(line, file=sys.stderr, flush=True)
