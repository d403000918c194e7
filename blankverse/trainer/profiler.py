"""Profiling a few steps, for XProf or TensorBoard."""

import logging
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax

from blankverse.configs.schema import LogConfig
from blankverse.errors import first_cause
from blankverse.storage.files import make_folder, write_file
from blankverse.trainer.background import BackgroundWriter

logger = logging.getLogger(__name__)


class ProfileWindow:
    """Traces to a local folder, which is copied to `destination` in the background. A failure costs only the trace."""

    def __init__(self, config: LogConfig, destination: Path, *, is_active: bool = True) -> None:
        self._config, self._destination, self._is_active = config, destination, is_active
        self._scratch: Path | None = None
        self._is_tracing = False
        self._upload: BackgroundWriter[None] | None = None

    def before(self, step: int, state: object) -> None:
        """Start or stop the trace. Both wait for the queued steps, so that it holds just the requested ones."""
        first = self._config.profile_from
        if step == first and self._is_active:
            jax.block_until_ready(state)
            self._start()
        elif self._is_tracing and first is not None and step == first + self._config.profile_steps:
            jax.block_until_ready(state)
            self._stop()

    def close(self) -> None:
        if self._is_tracing:
            self._stop()
        if self._upload is not None and not self._upload.close():
            logger.warning("The rest of the profile is in %s", self._scratch)
        elif self._scratch is not None:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _start(self) -> None:
        try:
            self._scratch = Path(tempfile.mkdtemp(prefix="blankverse-profile-"))
            jax.profiler.start_trace(self._scratch)
        except (OSError, RuntimeError) as error:
            logger.warning("could not start the profiler: %s. Training continues", first_cause(error))
        else:
            self._is_tracing = True

    def _stop(self) -> None:
        assert self._scratch is not None
        self._is_tracing = False
        try:
            jax.profiler.stop_trace()
        except (OSError, RuntimeError) as error:
            logger.warning("could not save the profile: %s. Training continues", first_cause(error))
        else:
            self._upload = BackgroundWriter(_TraceUpload(self._scratch, self._destination))


class _TraceUpload:
    """Moves a trace to the run folder file by file, so that a retry sends only what is left."""

    interval = 0.0

    def __init__(self, scratch: Path, destination: Path) -> None:
        self.name, self._scratch, self._destination = f"the profile in {destination}", scratch, destination

    def write(self, items: Sequence[None]) -> None:
        for path in sorted(filter(Path.is_file, self._scratch.rglob("*"))):
            copy = self._destination / path.relative_to(self._scratch).as_posix()
            make_folder(copy.parent, "run.dir")
            write_file(copy, path.read_bytes())
            path.unlink()
        logger.info("Wrote a profile to %s", self._destination)

    def close(self) -> None:
        pass
