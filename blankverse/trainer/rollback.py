"""Taking a run back to one of its checkpoints. Nothing is deleted."""

import dataclasses
import json
from pathlib import Path
from typing import NamedTuple

from blankverse import plugins
from blankverse.checkpoint.corruption import CorruptCheckpointError
from blankverse.checkpoint.events import encode_event, make_event, read_lines
from blankverse.checkpoint.metadata import RunMetadata
from blankverse.checkpoint.reader import CheckpointReader
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.configs.timeline import Timeline
from blankverse.data_pipeline.sampling.mixture import Skip
from blankverse.errors import UserError
from blankverse.storage.files import list_folder, make_folder, write_file


class Rollback(NamedTuple):
    """What a rollback has done.

    Attributes:
        set_aside: The folder with the later checkpoints and metrics, if there were any.
        checkpoints: The steps of those checkpoints.
        undone_skips: The steps, from `step` on, after which an earlier rollback had passed over batches.
    """

    step: int
    skip_batches: int
    set_aside: Path | None
    checkpoints: list[int]
    undone_skips: list[int]


def roll_back(folder: RunFolder, step: int, skip_batches: int = 0) -> Rollback:
    """Make `step` a run's latest checkpoint, and have the run pass over the batches that follow it.

    If this is interrupted, the run is still consistent, and the same call completes the rollback.
    """
    _check(folder, step)
    folder.check_usable("RUN")
    with folder.lock():
        folder.clear_unfinished()
        later = [saved for saved in _check(folder, step) if saved > step]
        metadata, undone = _with_skip(folder.read_metadata(), step, skip_batches)
        lines = folder.read_metrics(10**18)
        dropped, aside = [line for line in lines if line["step"] > step], None
        if later or dropped:
            parent = folder.path / "rolled_back"
            aside = parent / str(1 + max((int(name) for name in list_folder(parent) if name.isdecimal()), default=0))
            make_folder(aside, "RUN")
            write_file(aside / folder.metrics.name, _to_lines(dropped))
            for saved in reversed(later):
                folder.move_checkpoint(saved, aside / folder.checkpoints.name / str(saved))
            write_file(folder.metrics, _to_lines([line for line in lines if line["step"] <= step]))
        # Last, since the later checkpoints would not resume with it.
        folder.write_metadata(metadata)
        last = max([step, *later, *(int(line["step"]) for line in dropped)])
        event = make_event("rollback", step, from_step=last, skip_batches=skip_batches)
        write_file(folder.events, read_lines(folder.events) + encode_event(event))
    return Rollback(step, skip_batches, aside, later, undone)


def _check(folder: RunFolder, step: int) -> list[int]:
    """Refuse a step that cannot be resumed from, and return the steps of all the checkpoints."""
    if not (steps := folder.saved_steps()):
        raise UserError(f"{folder.path} is not a run with checkpoints. Check the path.")
    if step not in steps:
        raise UserError(f"{folder.path} has no checkpoint of step {step}. It has: {', '.join(map(str, steps))}.")
    try:
        reader = CheckpointReader(folder.checkpoints / str(step))
        reader.check_index()
    except CorruptCheckpointError as error:
        raise UserError(f"the checkpoint of step {step} is corrupt ({error}). Choose another --step.") from None
    if (name := reader.metadata.config.objective.name) in plugins.STANDALONE:
        raise UserError(f"{folder.path} is a {name} run, which cannot be rolled back. Train it again.")
    return steps


def plan_skip(timeline: Timeline, step: int, batches: int) -> Skip:
    """Note the phases that a skip reaches now, so that one which is added later cannot change the steps after it."""
    return Skip(
        batches, tuple(one.first_step for one in timeline.phases if step + 1 < one.first_step <= step + batches + 1)
    )


def _with_skip(metadata: RunMetadata, step: int, batches: int) -> tuple[RunMetadata, list[int]]:
    """Replace the skips from `step` on, which were chosen for a history that is now discarded."""
    origin = metadata.origin
    skips = {after: skip for after, skip in origin.skips.items() if int(after) < step}
    undone = sorted(int(after) for after in origin.skips.keys() - skips.keys() if int(after) > step or not batches)
    if batches:
        skips[str(step)] = plan_skip(Timeline(metadata.config), step, batches)
    rates = {at: rate for at, rate in origin.rates.items() if int(at) <= step}
    return dataclasses.replace(metadata, origin=dataclasses.replace(origin, skips=skips, rates=rates)), undone


def _to_lines(lines: list[dict[str, float]]) -> str:
    return "".join(f"{json.dumps(line)}\n" for line in lines)
