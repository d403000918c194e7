"""The output of a command: its log, its JSON result, its errors and its exit status."""

import contextlib
import functools
import json
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import typer

from blankverse.errors import RunError, UserError


class _ConsoleHandler(logging.Handler):
    """Prints log records. It looks up the stream for each, since the progress bar and --json redirect the streams."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # A closed pipe, as after `| head`, must not end a run.
            if record.levelno >= logging.WARNING:
                print(f"warning: {record.getMessage()}", file=sys.stderr, flush=True)
            else:
                print(record.getMessage(), flush=True)


@contextlib.contextmanager
def show_logs(as_json: bool) -> Iterator[None]:
    """Show the log on standard output, or on standard error if standard output is reserved for JSON."""
    logger, handler = logging.getLogger("blankverse"), _ConsoleHandler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        with _stdout_to_stderr() if as_json else contextlib.nullcontext():
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Redirect both `sys.stdout` and its file descriptor, which Gloo and NCCL write to directly."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original, 1)
        os.close(original)


def print_json(value: Any) -> None:
    print(json.dumps(json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)))  # JSON has no NaN.


def print_metrics(metrics: Mapping[str, float]) -> None:
    for name, value in metrics.items():
        print(f"{name:{max(map(len, metrics))}}  {value:{',' if isinstance(value, int) else ',.4f'}}")


def print_stop(stopped_by: signal.Signals, step: int | None = None) -> None:
    where = "" if step is None else f" at step {step}"
    print(f"Stopped by {stopped_by.name}{where}. Run the same command to resume.")


def exit_status(stopped_by: signal.Signals | None) -> int:
    """Return the status of a command that a signal may have stopped, following the shell's convention."""
    return 0 if stopped_by is None else 128 + stopped_by


def report_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that a user error exits with status 2 and a failed run with 1, each after one message."""

    @functools.wraps(command)
    def run(*args: Any, **kwargs: Any) -> None:
        try:
            command(*args, **kwargs)
        except BrokenPipeError:
            raise  # Typer exits quietly.
        except (UserError, RunError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            raise typer.Exit(2 if isinstance(error, UserError) else 1) from None
        except KeyboardInterrupt:
            raise typer.Exit(exit_status(signal.SIGINT)) from None

    return run
