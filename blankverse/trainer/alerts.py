"""Running the user's `log.alert_command`. Whatever it does, it cannot stop or stall the run."""

import contextlib
import logging
import os
import signal
import subprocess
import tempfile
import threading

from blankverse.checkpoint.events import Event, encode_event
from blankverse.errors import first_cause

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 60.0
_STANDARD_ERROR = 2


def send_alert(command: str, run_dir: str, event: Event) -> threading.Thread:
    """Start the command in a shell, with the event on its standard input. Return the thread that waits for it."""
    process = None
    try:
        # With a file and a session of its own, the command outlives a trainer that is about to be killed.
        with tempfile.TemporaryFile() as file:
            file.write(encode_event({**event, "run": run_dir}))
            file.seek(0)
            process = subprocess.Popen(command, shell=True, stdin=file, stdout=_STANDARD_ERROR, start_new_session=True)
    except (OSError, ValueError) as error:
        logger.warning("could not start log.alert_command: %s", first_cause(error))
    thread = threading.Thread(target=_wait if process else None, args=(process,), name="alert", daemon=True)
    thread.start()
    return thread


def _wait(process: subprocess.Popen[bytes]) -> None:
    try:
        if status := process.wait(TIMEOUT_SECONDS):
            logger.warning("log.alert_command exited with status %d", status)
    except subprocess.TimeoutExpired:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        logger.warning("log.alert_command was killed after %g s", TIMEOUT_SECONDS)
