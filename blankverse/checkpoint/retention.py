"""Which checkpoints of a run are kept, and deleting the others."""

import logging

from blankverse.checkpoint.corruption import CorruptCheckpointError
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.configs.schema import CheckpointConfig
from blankverse.errors import first_cause

logger = logging.getLogger(__name__)


class Retention:
    def __init__(self, folder: RunFolder, config: CheckpointConfig) -> None:
        self._folder, self._config = folder, config
        self._permanent: set[int] = set()

    def prune(self, best_step: int | None) -> None:
        """Delete the checkpoints that are not among the latest, the best, or permanent."""
        if self._config.keep is None:
            return
        try:
            for step in self._folder.saved_steps()[: -self._config.keep]:
                if step != best_step and not self._is_permanent(step):
                    self._folder.delete_checkpoint(step)
        except Exception as error:  # A bucket's client has many types of error, and none should end the run.
            logger.warning("could not delete an old checkpoint: %s. The next save tries again", first_cause(error))

    def _is_permanent(self, step: int) -> bool:
        """By `keep_every` as it is now, or as it was when the step was saved."""
        if step not in self._permanent and (_keeps(self._config, step) or self._was_saved_for_good(step)):
            self._permanent.add(step)
        return step in self._permanent

    def _was_saved_for_good(self, step: int) -> bool:
        try:
            return _keeps(self._folder.checkpoint_record(step).config.checkpoint, step)
        except CorruptCheckpointError:
            return True  # There is no telling, and its weights may be sound.


def _keeps(config: CheckpointConfig, step: int) -> bool:
    return config.keep_every is not None and step % config.keep_every == 0
