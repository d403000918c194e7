"""The checkpoint that a new run goes on from, with other data or another schedule."""

import logging
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from blankverse.checkpoint.corruption import CorruptCheckpointError
from blankverse.checkpoint.metadata import RunMetadata
from blankverse.checkpoint.reader import CheckpointReader
from blankverse.checkpoint.run_folder import RunFolder, as_checkpoint
from blankverse.configs.resume import check_branchable
from blankverse.data_pipeline.mixture import BranchPoint, fingerprint_in
from blankverse.errors import UserError
from blankverse.objectives.registry import Objective
from blankverse.storage.files import absolute, to_path

if TYPE_CHECKING:
    from blankverse.distributed.hosts import Hosts
    from blankverse.trainer.step import TrainState

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Parent:
    checkpoint: Path
    record: RunMetadata
    origin: BranchPoint

    def check_sources(self, keys: Mapping[str, str]) -> None:
        """A source that has no cursor starts from its first row, which is right only if its text is new."""
        fingerprints = {fingerprint_in(key) for key in self.origin.cursors}
        for name, key in keys.items():
            source = name or "data.files"
            if key not in self.origin.cursors and fingerprint_in(key) in fingerprints:
                raise UserError(f"another data.holdout would give {source} other rows, and lose its place. Restore it.")
            if key not in self.origin.cursors and name in self.record.sources:
                logger.warning("%s has other text than before the branch, so it starts from its first row", source)

    def restore(self, abstract: "TrainState", hosts: "Hosts") -> "TrainState":
        from blankverse.checkpoint.manager import restore

        try:
            return restore(self.checkpoint, abstract, hosts)[0]
        except CorruptCheckpointError as damage:
            raise _damaged(self.checkpoint, damage) from None


def find_parent(objective: Objective, agreed: Callable[[Callable[[], Any]], Any] = operator.call) -> Parent | None:
    """`agreed` has one host choose the checkpoint, since a run that is going on may add another at any time."""
    config = objective.config
    if config.run.branch_from is None:
        return None
    named = to_path(config.run.branch_from)
    checkpoint = to_path(agreed(lambda: str(_checkpoint(named))))
    step = int(absolute(checkpoint).name)
    try:
        record = CheckpointReader(checkpoint).record
    except CorruptCheckpointError as damage:
        raise _damaged(checkpoint, damage) from None
    earlier = Objective.of(record.config)
    by_source = (key for one in (earlier, objective) for key in one.host_class.named_sources(one.settings).values())
    check_branchable(earlier.config, config, step, objective.settings, by_source)
    if config.train.steps <= step:
        raise UserError(
            f"train.steps={config.train.steps} counts from the start of the first run, and this one branches at "
            f"step {step}. Raise it."
        )
    return Parent(checkpoint, record, record.origin_at(step))


def _checkpoint(path: Path) -> Path:
    if as_checkpoint(path):
        return path
    if steps := RunFolder(path).saved_steps():
        return RunFolder(path).checkpoints / str(steps[-1])
    kept = ", ".join(map(str, RunFolder(path.parent.parent).saved_steps()))
    hint = f"That run has: {kept}." if kept else "Name a run, or RUN/checkpoints/STEP."
    raise UserError(f"run.branch_from={path} has no checkpoint. {hint}")


def _damaged(checkpoint: Path, damage: CorruptCheckpointError) -> UserError:
    # An earlier one is not taken in its place: the user chose the step.
    return UserError(f"run.branch_from: {checkpoint} is damaged ({damage}). Name another checkpoint.")
