"""Continuing from a checkpoint: the run's own, or that of the parent run from which it branches."""

import contextlib
import dataclasses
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
from blankverse.configs.revisions import with_stored_revisions
from blankverse.configs.schema import Config
from blankverse.data_pipeline.sampling.mixture import BranchPoint, Mixture, cursor_key, key_fingerprint
from blankverse.errors import UserError
from blankverse.objectives.host_half import HostHalf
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
    return _with_last_rate(metadata, objective.with_stored_settings(saved).config, saved_steps[-1])


def _with_last_rate(metadata: RunMetadata, config: Config, step: int) -> RunMetadata:
    """Record the rate that `step` was trained with, if `config` begins a new schedule after it."""
    if not step or LearningRateSchedule(config, metadata.origin).curve(step + 1).start != step:
        return metadata
    with contextlib.suppress(CorruptCheckpointError):  # The step is then trained again.
        rate = LearningRateSchedule.from_metadata(RunFolder(config.run.dir).checkpoint_metadata(step))(step)
        origin = dataclasses.replace(metadata.origin, rates={**metadata.origin.rates, str(step): rate})
        return dataclasses.replace(metadata, origin=origin)
    return metadata


def read_previewed_metadata(objective: Objective) -> RunMetadata | None:
    """Return the run's metadata if this config resumes it on the same data. Other settings are no error here."""
    try:
        metadata = read_resumed_metadata(objective, RunFolder(objective.config.run.dir).saved_steps())
    except UserError:
        return None
    if metadata is None or metadata.config.data != with_stored_revisions(objective.config, metadata.config).data:
        return None
    return metadata


def check_sources(config: Config, keys: Mapping[str, str], origin: BranchPoint, resumed: RunMetadata | None) -> None:
    """Refuse duplicate sources, and a source whose tokens are not those that a resumed run has trained on."""
    names: dict[str, str] = {}
    for name, key in keys.items():
        if (twin := names.setdefault(key, name)) != name:
            raise UserError(f"the sources {twin} and {name} have the same text. Keep one, and give it both weights.")
        if resumed is None or name not in resumed.sources:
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

    @property
    def objective(self) -> Objective:
        """The objective under the settings of the checkpoint's step."""
        return Objective.of(self.metadata.config).at(self.origin.step)

    def check_sources(self, keys: Mapping[str, str]) -> None:
        """Check the sources that have no cursor. They start from their first row, which is right only for new text."""
        fingerprints = {key_fingerprint(key) for key in self.origin.cursors}
        for name, key in zip(keys, map(cursor_key, keys.values()), strict=True):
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
    check_branchable(Objective.of(metadata.config).config, config, step, objective.settings)
    if config.train.steps <= step:
        raise UserError(
            f"train.steps={config.train.steps} counts from the start of the first run, and this one branches at "
            f"step {step}. Raise it."
        )
    return Parent(checkpoint, metadata, branch_point(metadata, step))


def branch_point(metadata: RunMetadata, step: int) -> BranchPoint:
    """Return the cursors and the learning rate from which a branch of this run continues after `step`."""
    rate = LearningRateSchedule.from_metadata(metadata)(step)
    if metadata.position is not None:
        return dataclasses.replace(metadata.origin, step=step, learning_rate=rate, **metadata.position._asdict())
    # Format 1 has one shape of rows, and weights that need no store.
    objective, origin = Objective.of(metadata.config), metadata.origin
    host = objective.host_half(metadata.tokenizer)
    shape = host.row_shape if isinstance(host, HostHalf) else None
    timeline = objective.timeline
    for phase in timeline.phases[timeline.index(origin.step + 1) : timeline.index(step) + 1]:
        mixture = Mixture(phase.config.data, metadata.sources, phase.batches, origin, shape)
        origin = mixture.branch_at(step if phase is timeline.at(step) else phase.last_step, rate)
    return origin


def check_position(saved: RunMetadata, step: int, now: BranchPoint) -> None:
    """Refuse a config under which the steps so far would have read other rows."""
    if saved.position is None:
        return
    before, after = ({key: rows for key, rows in one.cursors.items() if rows} for one in (saved.position, now))
    if before != after and any(skip.phases for skip in now.skips.values()):
        raise UserError(
            f"with these phases, steps 1 to {step:,} of {saved.config.run.dir} would have read other rows, since a "
            "rollback has passed over the start of one, whose mixture has been in use since. Restore that phase."
        )
    if before != after:
        raise UserError(
            f"with this length, steps 1 to {step:,} of {saved.config.run.dir} would have read other rows, since "
            "data.max_epochs spreads a source over its whole phase. Keep that phase's length and add another phase, or "
            "continue in a new run.dir with run.branch_from."
        )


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
