"""What a run keeps, and what may change, when it resumes from its own checkpoint or branches from another run's."""

import json
from collections.abc import Iterable
from fnmatch import fnmatchcase

from blankverse.configs.data import FilesConfig
from blankverse.configs.defaults import with_values
from blankverse.configs.effects import Remembered, find_disabling_key, find_marks
from blankverse.configs.phases import with_phase_lengths
from blankverse.configs.revisions import with_stored_revisions
from blankverse.configs.schema import Config
from blankverse.configs.settings import Settings
from blankverse.configs.stacks import STACK_SETTINGS
from blankverse.configs.timeline import PHASE_KEYS, SCHEDULE_KEYS, Phase, Timeline, lay_out
from blankverse.configs.validation import Tree, flatten
from blankverse.errors import UserError

# These affect a run's location, speed, logging or safeguards, and change a healthy run's result only by rounding.
_MAY_CHANGE = (
    "run.dir",
    "run.cache_dir",
    "mesh.*",
    "cluster.*",
    "launch.*",
    "checkpoint.every*",
    "checkpoint.keep*",
    "log.*",
    "eval.*",
    "downstream.*",
    "data.validation.*",
    "data.read_ahead_mib",
    "data.reported_sources",
    "train.microbatches",
    "train.max_skipped_steps",
    "train.spike_*",
    "train.divergence_steps",
    "train.emulate_quantization",
    "model.attention",
    "model.grouped_matmul",
    "model.scan",
    "model.remat",
    "model.loss_chunk",
    # Files may move. Fingerprints check that their tokens do not change.
    "data.tokenizer",
    "data.built_in_corpus",
    *(f"data.{source}{key}" for source in ("", "sources.*.") for key in FilesConfig.model_fields),
)

# The remaining keys determine the shapes of the state, or the row that a source's cursor points to.
_MAY_CHANGE_IN_BRANCH = (
    *_MAY_CHANGE,
    *PHASE_KEYS,
    "phases",
    "run.branch_from",
    "checkpoint.best",
    "train.*",
    "data.sources.*",
    "data.stages.*",
    "data.holdout",  # For new sources. The keys of the continuing sources pin their holdouts.
)


# A later phase resets these, or derives them.
_NOT_CARRIED = {"phases", "model.max_positions", "optimizer.warmup", "optimizer.warmup_tokens"} | {
    f"train.ramp_{key}" for key in ("from", "steps", "tokens")
}


def with_stored_defaults(config: Config, stored: Config, objective: Settings | None = None) -> Config:
    """Take from a run's stored config each remembered setting that the user has not given."""
    before, now = _flatten(stored), _flatten(config)
    kept = {
        key: before[key]
        for key in now
        if before.get(key, now[key]) != now[key]
        and config.is_inherited(key)
        and find_marks(Remembered, config, key, objective)
    }
    # A recipe's phases were scaled to the run's first length, and a longer run only extends the last of them.
    is_scaled = max(config.rank("train.steps"), config.rank("train.tokens")) > config.rank("phases")
    if config.is_inherited("phases") and stored.phases and is_scaled:
        config = with_phase_lengths(config, [phase.steps or 0 for phase in stored.phases])
    if config.model.positions == "learned" and config.model.max_positions is None:
        table, needed = (Timeline(one).phases[0].config.sized_model().max_positions or 0 for one in (stored, config))
        if table > needed:
            kept["model.max_positions"] = table
    return with_stored_revisions(with_values(config, kept), stored)


def check_resumable(
    saved: Config, given: Config, step: int, objective: Settings | None = None, but: Iterable[str] = ()
) -> None:
    """Refuse a config that would have trained the steps up to `step` differently. Keys in `but` may change."""
    given, may_change = with_stored_defaults(given, saved, objective), [*_MAY_CHANGE, *but]
    if given.train.steps > saved.train.steps or ((given.phases or saved.phases) and given.train.steps >= step):
        may_change.append("train.steps")
    old, new = Timeline(saved), Timeline(given)
    for first in sorted({1} | {one.first_step for one in (*old.phases, *new.phases) if one.first_step <= step}):
        before, now = old.at(first), new.at(first)
        changes = _describe_changes(before.config, now.config, may_change, objective)
        if not changes and first > 1 and _starts_schedule(before, first) != _starts_schedule(now, first):
            changes = "  phases: only one of them starts a new learning rate schedule"
        if changes:
            name = (now if now.first_step == first else before).name
            where = f" from step {first:,} ({name}), which it has passed" if name else ""
            raise UserError(
                f"{given.run.dir} holds a run with other settings{where}:\n{changes}\n"
                "Restore them to resume it, or choose another run.dir to start a new run; "
                "run.branch_from starts one from one of its checkpoints."
            )
    _check_changes_take_effect(saved, given, step)


def _starts_schedule(phase: Phase, step: int) -> bool:
    return phase.first_step == step and bool(SCHEDULE_KEYS & phase.changes.keys())


def check_branchable(parent: Config, given: Config, step: int, objective: Settings) -> None:
    """Refuse a config that cannot branch from `parent` after `step`."""
    given = with_stored_defaults(given, parent, objective)
    may_change = [*_MAY_CHANGE_IN_BRANCH, "objective.*"]
    if parent.model.stack != given.model.stack:
        may_change += [f"model.{key}" for key in STACK_SETTINGS["encoder"]]
    if changes := _describe_changes(parent, given, may_change, objective):
        raise UserError(
            f"a branch cannot change these settings of {given.run.branch_from}:\n{changes}\n"
            "Restore them, or take the weights alone with model.init_from."
        )
    _check_changes_take_effect(parent, given, step)
    old, new = Timeline(parent), Timeline(given)
    if given.rank("train.tokens") and old.tokens_after(step) != new.tokens_after(step):
        raise UserError(
            "train.tokens would count the parent's steps at the branch's batch size and length. Set train.steps, "
            "which counts from the start of the first run."
        )
    ramp = new.at(step + 1).batches
    is_new_ramp = (ramp.ramp_from, ramp.ramp_steps) != (old.at(step).batches.ramp_from, old.at(step).batches.ramp_steps)
    if (
        given.rank("train.ramp_from") >= given.rank("run.branch_from")
        and is_new_ramp
        and ramp.start < ramp.ramp_end <= step
    ):
        raise UserError(
            f"train.ramp_from has no effect, since its ramp ends at step {ramp.ramp_end:,}, before the branch. Set it "
            f"in a phase that starts at step {step + 1:,}."
        )


def _check_changes_take_effect(old: Config, new: Config, step: int) -> None:
    """Refuse a changed setting that a phase which has begun replaces, so that no later step would have it."""
    if not (new.phases or new.data.stages):
        return
    inherited, current = (_flatten(Timeline(one).at(step + 1).config) for one in (old, new))
    begun = [entry for entry, phase in zip(new.phases, lay_out(new), strict=False) if phase.first_step <= step]
    places = [(_flatten(old), _flatten(new))]
    places += [(before.changes, now.changes) for before, now in zip(old.phases, begun, strict=False)]
    for before, now in places:
        for key in sorted(now.keys() & current.keys() - _NOT_CARRIED):
            is_changed, is_replaced = now[key] != before.get(key), now[key] != current[key]
            if is_changed and is_replaced and current[key] == inherited.get(key):
                source = key.removeprefix("data.sources.").removesuffix(".weight")
                hint = "Set it in that phase, or in a new one"
                if any(source in weights for weights in new.data.stages.values()):
                    hint = f"Set data.stages.{step + 1}.{source}={now[key]:g} instead"
                raise UserError(f"{key}={json.dumps(now[key])} has no effect, since a phase has replaced it. {hint}.")


def _flatten(config: Config) -> Tree:
    return flatten(config.model_dump(mode="json"))


def _describe_changes(old: Config, new: Config, may_change: list[str], objective: Settings | None) -> str:
    before, now = _flatten(old), _flatten(new)
    if old.model.positions == "learned":
        before["model.max_positions"], now["model.max_positions"] = (
            one.sized_model().max_positions for one in (old, new)
        )
    # A source that has had no weight so far may be added or removed.
    idle = {name for one in (old, new) for name, source in one.data.sources.items() if not source.weight}
    idle -= old.data.sources.keys() & new.data.sources.keys()

    def matters(key: str) -> bool:
        is_idle = key.startswith("data.sources.") and key.split(".")[2] in idle
        if is_idle or any(fnmatchcase(key, pattern) for pattern in may_change):
            return False
        # Where the objectives differ, that is the change to report, and neither schema fits both.
        schema = objective if old.objective.name == new.objective.name else None
        causes = [find_disabling_key(config, key, schema) for config in (old, new)]
        return not (all(causes) or "data.tokenizer" in causes)

    return "\n".join(
        f"  {key}: {json.dumps(before.get(key))} -> {json.dumps(now.get(key))}"
        for key in before | now
        if before.get(key) != now.get(key) and matters(key)
    )
