"""How every command reports: its log, its JSON result and its errors."""

import contextlib
import functools
import json
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ParamSpec

import typer

from blankverse.errors import RunError, UserError

Arguments = ParamSpec("Arguments")


class _Lines(logging.Handler):
    """Looks the streams up for each line, since the progress bar and --json both redirect them."""

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        # A closed pipe, as after `| head`, must not end a run.
        with contextlib.suppress(OSError):
            print(
                "warning: " * warning + record.getMessage(),
                file=sys.stderr if warning else sys.stdout,
                flush=True,
            )


@contextlib.contextmanager
def show_logs(as_json: bool) -> Iterator[None]:
    """Show the log on standard output, or on standard error when that is kept for JSON."""
    logger, handler = logging.getLogger("blankverse"), _Lines()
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
    """Redirect the file descriptor too, since Gloo and NCCL print to it directly."""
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


def print_metrics(figures: Mapping[str, float]) -> None:
    for name, value in figures.items():
        print(f"{name:{max(map(len, figures))}}  {value:{',' if isinstance(value, int) else ',.4f'}}")


def print_stop(by: signal.Signals, step: int | None = None) -> None:
    print(f"Stopped by {by.name}{f' at step {step}' * (step is not None)}. The same command goes on from there.")


def exit_status(stopped_by: signal.Signals) -> int:
    return 128 + stopped_by


def report_errors(command: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """A user's mistake ends with one message and status 2, and a failed run with one and status 1."""

    @functools.wraps(command)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        try:
            command(*args, **kwargs)
        except BrokenPipeError:
            raise  # Typer ends quietly.
        except (UserError, RunError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            raise typer.Exit(2 if isinstance(error, UserError) else 1) from None
        except KeyboardInterrupt:
            raise typer.Exit(exit_status(signal.SIGINT)) from None

    return run
