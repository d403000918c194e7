"""Continuing from a checkpoint: the run's own, or that of the parent run from which it branches."""

import logging
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from blankverse.checkpoint.corruption import CorruptCheckpointError
from blankverse.checkpoint.metadata import RunMetadata
from blankverse.checkpoint.reader import CheckpointReader
from blankverse.checkpoint.run_folder import RunFolder, parse_checkpoint_path
from blankverse.configs.data import DataConfig, source_section
from blankverse.configs.resume import check_branchable, check_resumable
from blankverse.configs.schema import Config
from blankverse.data_pipeline.sampling.mixture import BranchPoint, Mixture, key_fingerprint
from blankverse.errors import UserError
from blankverse.objectives.registry import Objective
from blankverse.storage.files import resolve_path, to_path
from blankverse.trainer.schedule import LearningRateSchedule

if TYPE_CHECKING:
    from blankverse.distributed.hosts import Hosts
    from blankverse.trainer.state import TrainState

logger = logging.getLogger(__name__)


def read_resumed_metadata(objective: Objective, saved_steps: list[int]) -> RunMetadata | None:
    """Return the metadata of the run that this config resumes, or None if its folder has no checkpoint.

    Raises:
        UserError: The config differs from the run's in a setting that may not change.
    """
    if not saved_steps:
        return None
    metadata = RunFolder(objective.config.run.dir).read_metadata()
    saved = metadata.config
    if saved.objective.name == objective.config.objective.name:
        saved = Objective.of(saved).config  # Fills in the defaults of settings that were added since.
    check_resumable(saved, objective.config, saved_steps[-1], objective.settings, objective.host_class.free_on_resume)
    return metadata


def read_previewed_metadata(objective: Objective) -> RunMetadata | None:
    """Return the run's metadata if this config resumes it on the same data. Other settings are no error here."""
    try:
        metadata = read_resumed_metadata(objective, RunFolder(objective.config.run.dir).saved_steps())
    except UserError:
        return None
    return metadata if metadata and metadata.config.data == objective.config.data else None


def check_sources(config: Config, keys: Mapping[str, str], origin: BranchPoint, resumed: RunMetadata | None) -> None:
    """Refuse duplicate sources, and a source whose tokens are not those that a resumed run has trained on."""
    for name, key in keys.items():
        twin = next(other for other in keys if keys[other] == key)
        if twin != name:
            raise UserError(f"the sources {twin} and {name} have the same text. Keep one, and give it both weights.")
        if resumed is None:
            continue
        if key != resumed.sources[name]:
            before, now = (_describe_files(one.data, name) for one in (resumed.config, config))
            raise UserError(
                f"{config.run.dir} was trained on other text than {source_section(name)}.files now gives (then: "
                f"{before}; now: {now}). Restore the files to resume it, or choose another run.dir to start a new run."
            )
        version = origin.versions.get(fingerprint := key_fingerprint(key))
        if resumed.origin.versions.get(fingerprint, version) != version:
            raise UserError(
                f"the Megatron files in {source_section(name)}.files have another size or version (time of "
                f"modification) than when {config.run.dir} read them. Restore them to resume it. If they are an exact "
                f"copy, continue in a new run.dir with run.branch_from={config.run.dir}, which keeps its position."
            )


def _describe_files(data: DataConfig, source: str) -> str:
    return ", ".join(data.training_sources()[source].files or ["the built-in corpus"])


@dataclass(frozen=True)
class Parent:
    """The checkpoint from which a new run branches."""

    checkpoint: Path
    metadata: RunMetadata
    origin: BranchPoint

    def check_sources(self, keys: Mapping[str, str]) -> None:
        """Check the sources that have no cursor. They start from their first row, which is right only for new text."""
        fingerprints = {key_fingerprint(key) for key in self.origin.cursors}
        for name, key in keys.items():
            source = name or "data.files"
            if key not in self.origin.cursors and key_fingerprint(key) in fingerprints:
                raise UserError(
                    f"another data.holdout would give {source} other rows, and lose its cursor. Restore it."
                )
            if key not in self.origin.cursors and name in self.metadata.sources:
                logger.warning("%s has other text than before the branch, so it starts from its first row", source)

    def restore(self, abstract: "TrainState", hosts: "Hosts") -> "TrainState":
        from blankverse.checkpoint.manager import restore  # It imports JAX, which `preview` and `submit` do not need.

        try:
            return abstract.with_trees(restore(self.checkpoint, abstract.to_trees(), hosts)[0])
        except CorruptCheckpointError as error:
            raise _corrupt_parent(self.checkpoint, error) from None


def find_parent(
    objective: Objective, run_on_primary: Callable[[Callable[[], Any]], Any] = operator.call
) -> Parent | None:
    """Open and check the checkpoint that `run.branch_from` names, if it is set.

    One host chooses the checkpoint through `run_on_primary`, since a running parent may add another at any time.
    """
    config = objective.config
    if config.run.branch_from is None:
        return None
    named = to_path(config.run.branch_from)
    checkpoint = to_path(run_on_primary(lambda: str(_find_checkpoint(named))))
    step = int(resolve_path(checkpoint).name)
    try:
        metadata = CheckpointReader(checkpoint).metadata
    except CorruptCheckpointError as error:
        raise _corrupt_parent(checkpoint, error) from None
    earlier = Objective.of(metadata.config)
    by_source = (key for one in (earlier, objective) for key in one.host_class.named_sources(one.settings).values())
    check_branchable(earlier.config, config, step, objective.settings, by_source)
    if config.train.steps <= step:
        raise UserError(
            f"train.steps={config.train.steps} counts from the start of the first run, and this one branches at "
            f"step {step}. Raise it."
        )
    return Parent(checkpoint, metadata, branch_point(metadata, step))


def branch_point(metadata: RunMetadata, step: int) -> BranchPoint:
    """Return the cursors and the learning rate from which a branch of this run continues after `step`."""
    mixture = Mixture(metadata.config.data, metadata.sources, metadata.config.train.batch_size, metadata.origin)
    return mixture.branch_at(step, LearningRateSchedule.from_metadata(metadata)(step))


def _find_checkpoint(path: Path) -> Path:
    if parse_checkpoint_path(path):
        return path
    if steps := RunFolder(path).saved_steps():
        return RunFolder(path).checkpoints / str(steps[-1])
    kept = ", ".join(map(str, RunFolder(path.parent.parent).saved_steps()))
    hint = f"That run has: {kept}." if kept else "Name a run, or RUN/checkpoints/STEP."
    raise UserError(f"run.branch_from={path} has no checkpoint. {hint}")


def _corrupt_parent(checkpoint: Path, error: CorruptCheckpointError) -> UserError:
    # An earlier checkpoint is not used in its place, because the user chose the step.
    return UserError(f"run.branch_from: {checkpoint} is corrupt ({error}). Name another checkpoint.")
