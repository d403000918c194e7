"""Ends a job that cannot go on, and says in which phase.

A host that waits for another is inside a collective, where no exception can reach it. So threads watch from the side
and end the process. A host that fails posts its message and status, and every host leaves with those.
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
_LINGER = 4 * _TICK
"""For the others to read a failure. If the coordinator left first, JAX would abort them with no word of ours."""
_HOSTS_NAMED = 4
_LOST_PEER = re.compile(
    r"Gloo .*(Connection (closed|reset|refused)|Broken pipe|Timed out)|NCCL .*remote process exited", re.DOTALL
)
"""How the collectives of CPUs and GPUs report a peer that has gone. A traceback would point at the wrong host."""


class Watchdog:
    def __init__(self, config: ClusterConfig, store: Any, prefix: str, index: int) -> None:
        """`store` is the key-value store that host 0 serves, or None on a single host."""
        self._config, self._store, self._prefix, self._index = config, store, prefix, index
        self._phase, self._is_training, self._waited, self._unheard = "starting", False, 0.0, 0.0
        self._phases: dict[int, str] = {}
        self._closed, self._leaving = threading.Event(), threading.Lock()
        self._threads: list[threading.Thread] = []
        self._watch(self._time)
        if store is not None:
            self._watch(self._listen)  # In a thread of its own, since a call to the store can hang too.

    def set_phase(self, phase: str, step: int | None) -> None:
        self._phase = phase if step is None else f"{phase} at step {step}"
        self._is_training, self._waited = step is not None, 0.0

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join(_LINGER)

    def fail(self, error: BaseException) -> NoReturn:
        if isinstance(error, KeyboardInterrupt):
            self._leave(128 + signal.SIGINT, f"host {self._index} was interrupted while {self._phase}")
        if not isinstance(error, UserError | RunError) and _LOST_PEER.search(str(error)):
            cause = f"it lost its connection to another host, whose log has the cause ({first_line(error)})"
            self._leave(1, f"host {self._index} failed while {self._phase}: {cause}")
        if not isinstance(error, UserError | RunError | OSError):
            traceback.print_exception(error)
        cause = str(error) if isinstance(error, UserError | RunError) else first_line(error)
        status = 2 if isinstance(error, UserError) else 1
        self._leave(status, f"host {self._index} failed while {self._phase}: {cause}")

    def _watch(self, task: Callable[[], None]) -> None:
        self._threads.append(threading.Thread(target=task, daemon=True))
        self._threads[-1].start()

    def _time(self) -> None:
        """It counts ticks and not the clock, so a process that was suspended does not take itself for stalled."""
        while not self._closed.wait(_TICK):
            self._waited, self._unheard = self._waited + _TICK, self._unheard + _TICK
            config, (key, limit) = self._config, self._limit()
            if self._waited > limit:
                stalled = f"host {self._index} has been {self._phase} for over cluster.{key}={limit:g}"
                self._leave(1, stalled + self._whereabouts())
            if self._store is not None and self._unheard - _TICK < config.silence_seconds / 2 <= self._unheard:
                _say(f"warning: the coordinator has not answered for {self._unheard:g} s, while {self._phase}")

    def _limit(self) -> tuple[str, float]:
        if self._is_training:
            return "stall_seconds", self._config.stall_seconds or STALL_SECONDS
        return "start_seconds", self._config.start_seconds

    def _listen(self) -> None:
        heard: dict[int, tuple[int, int]] = {}
        ticks = 0
        while not self._closed.wait(_TICK):
            ticks += 1
            with contextlib.suppress(RuntimeError):  # The coordinator is gone, and JAX is about to say so.
                beat = json.dumps([ticks, self._phase])
                self._store.key_value_set(f"{self._prefix}/hosts/{self._index}", beat, allow_overwrite=True)
                for _, failure in self._store.key_value_dir_get(f"{self._prefix}/failures/")[:1]:
                    self._leave(*json.loads(failure), is_news=False)
                self._unheard = 0.0
                # The leader always follows the others. They look only near the limit, to name who is late.
                if self._index == 0 or self._waited > self._limit()[1] - _LINGER:
                    self._follow(heard, ticks)

    def _follow(self, heard: dict[int, tuple[int, int]], now: int) -> None:
        for key, beat in self._store.key_value_dir_get(f"{self._prefix}/hosts/"):
            index, (ticks, phase) = int(key.rpartition("/")[2]), json.loads(beat)
            self._phases[index] = phase
            if heard.get(index, (None,))[0] != ticks:
                heard[index] = ticks, now
            # Only a warning: a long call into a library can hold a live host's threads. JAX's heartbeat decides.
            elif self._index == 0 and now - heard[index][1] == round(self._config.silence_seconds / 2 / _TICK):
                limit = f"cluster.silence_seconds={self._config.silence_seconds:g}"
                _say(f"warning: host {index} fell silent while {phase}. If it is dead, the job ends after {limit}")

    def _whereabouts(self) -> str:
        """The rarest phases first, since the culprit is usually alone in its own."""
        hosts = defaultdict[str, list[int]](list)
        for index, phase in sorted(self._phases.copy().items()):
            if index != self._index:
                hosts[phase].append(index)
        text = ""
        for phase, (first, *others) in sorted(hosts.items(), key=lambda item: len(item[1]))[:_HOSTS_NAMED]:
            text += f"; host {first} and {len(others)} more: {phase}" if others else f"; host {first}: {phase}"
        return text

    def _leave(self, status: int, message: str, *, is_news: bool = True) -> NoReturn:
        self._leaving.acquire()  # For good: any other thread that comes here waits for the end.
        _say(f"error: {message}")
        if self._store is not None:
            if is_news:
                post = (f"{self._prefix}/failures/{self._index}", json.dumps([status, message]))
                threading.Thread(target=self._store.key_value_set, args=post, daemon=True).start()
            time.sleep(2 * _LINGER if self._index == 0 else _LINGER)
        os._exit(status)


def _say(line: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        print(line, file=sys.stderr, flush=True)
