"""A trace of a few steps, for XProf or TensorBoard."""

import logging
import tempfile
from pathlib import Path

import jax

from blankverse.configs.schema import LogConfig
from blankverse.files import make_folder, write_file

logger = logging.getLogger(__name__)


class ProfileWindow:
    def __init__(self, config: LogConfig, destination: Path) -> None:
        self._config, self._destination = config, destination
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def before(self, step: int, state: object) -> None:
        """Both edges wait for the queued steps, so that the trace holds just those that were asked for."""
        first = self._config.profile_from
        if step == first:
            jax.block_until_ready(state)
            self._scratch = tempfile.TemporaryDirectory()
            jax.profiler.start_trace(self._scratch.name)
        elif first is not None and step == first + self._config.profile_steps:
            jax.block_until_ready(state)
            self.close()

    def close(self) -> None:
        if self._scratch is None:
            return
        scratch, self._scratch = self._scratch, None
        jax.profiler.stop_trace()
        with scratch:  # The profiler cannot write to a bucket.
            for path in filter(Path.is_file, Path(scratch.name).rglob("*")):
                copy = self._destination / path.relative_to(scratch.name).as_posix()
                make_folder(copy.parent, "run.dir")
                write_file(copy, path.read_bytes())
        logger.info("Wrote a profile to %s", self._destination)
