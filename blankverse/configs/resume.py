"""What a run keeps, and what may change, when it resumes from its own checkpoint or branches from another run's."""

import json
from collections.abc import Iterable
from fnmatch import fnmatchcase

from blankverse.configs.data import FilesConfig
from blankverse.configs.defaults import with_values
from blankverse.configs.effects import Remembered, find_disabling_key, find_marks
from blankverse.configs.phases import with_phase_lengths
from blankverse.configs.schema import Config
from blankverse.configs.settings import Settings
from blankverse.configs.timeline import PHASE_KEYS, SCHEDULE_KEYS, Phase, Timeline
from blankverse.configs.validation import Tree, flatten
from blankverse.errors import UserError

# These affect a run's location, speed or logging, and change its result only by rounding.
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
    "data.validation.*",
    "data.read_ahead_mib",
    "data.reported_sources",
    "train.microbatches",
    "train.max_skipped_steps",
    "model.attention",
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
    if config.is_inherited("phases") and stored.phases and config.rank("train.steps") > config.rank("phases"):
        config = with_phase_lengths(config, [phase.steps or 0 for phase in stored.phases])
    if config.model.positions == "learned" and config.model.max_positions is None:
        table, needed = (Timeline(one).phases[0].config.sized_model().max_positions or 0 for one in (stored, config))
        if table > needed:
            kept["model.max_positions"] = table
    return with_values(config, kept)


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


def _starts_schedule(phase: Phase, step: int) -> bool:
    return phase.first_step == step and bool(SCHEDULE_KEYS & phase.changes.keys())


def check_branchable(parent: Config, given: Config, step: int, objective: Settings) -> None:
    """Refuse a config that cannot branch from `parent` after `step`."""
    given = with_stored_defaults(given, parent, objective)
    may_change = [*_MAY_CHANGE_IN_BRANCH, *(["objective.*"] if parent.objective.name == given.objective.name else [])]
    if changes := _describe_changes(parent, given, may_change, objective):
        raise UserError(
            f"a branch cannot change these settings of {given.run.branch_from}:\n{changes}\n"
            "Restore them, or take the weights alone with model.init_from."
        )
    before, now = _flatten(parent), _flatten(given)
    inherited, current = (_flatten(Timeline(one).at(step + 1).config) for one in (parent, given))
    for key in before.keys() & current.keys() - {"phases", "model.max_positions"}:
        if before[key] != now.get(key, before[key]) != current[key] == inherited.get(key):
            name = key.removeprefix("data.sources.").removesuffix(".weight")
            is_staged = any(name in weights for weights in given.data.stages.values())
            hint = f"Set data.stages.{step + 1}.{name}={now[key]:g}" if is_staged else "Set it in a new phase"
            raise UserError(
                f"{key}={json.dumps(now[key])} has no effect, since an earlier phase has replaced it. {hint} instead."
            )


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
