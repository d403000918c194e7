"""The settings that may change when a run resumes from its own checkpoint, or branches from another run's."""

import json
from collections.abc import Iterable
from fnmatch import fnmatchcase

from blankverse.configs.data import FilesConfig
from blankverse.configs.defaults import with_stored_defaults
from blankverse.configs.effects import find_disabling_key
from blankverse.configs.schema import Config, OptimizerConfig
from blankverse.configs.settings import Settings
from blankverse.configs.validation import flatten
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
    "run.branch_from",
    "checkpoint.best",
    "train.*",
    "data.sources.*",
    "data.stages.*",
    "data.holdout",  # For new sources. The keys of the continuing sources pin their holdouts.
    "model.dtype",
    "model.*dropout",
    *(f"optimizer.{key}" for key in OptimizerConfig.model_fields if key != "name"),
)


def check_resumable(
    saved: Config, given: Config, step: int, objective: Settings | None = None, but: Iterable[str] = ()
) -> None:
    """Refuse a config that would turn the run saved at `step` into a different run. Keys in `but` may change."""
    may_change = [
        *_MAY_CHANGE,
        *but,
        *(f"data.stages.{first}.*" for first in saved.data.stages | given.data.stages if first > step),
    ]
    if given.train.steps > saved.train.steps:
        may_change.append("train.steps")
    if changes := _describe_changes(saved, given, may_change, objective):
        raise UserError(
            f"{given.run.dir} holds a run with other settings:\n{changes}\n"
            "Restore them to resume it, or choose another run.dir to start a new run; "
            "run.branch_from starts one from one of its checkpoints."
        )


def check_branchable(parent: Config, given: Config, step: int, objective: Settings, by_source: Iterable[str]) -> None:
    """Refuse a config that cannot branch from `parent`. Keys in `by_source` hold per-source values, and may change."""
    if changes := _describe_changes(
        parent, given, [*_MAY_CHANGE_IN_BRANCH, *(f"{key}.*" for key in by_source)], objective
    ):
        raise UserError(
            f"a branch cannot change these settings of {given.run.branch_from}:\n{changes}\n"
            "Restore them, or take the weights alone with model.init_from."
        )
    current, before = given.data.weights_at(step + 1), parent.data.weights_at(step + 1)
    for name in given.data.sources.keys() & parent.data.sources.keys():
        weight = given.data.sources[name].weight
        if parent.data.sources[name].weight != weight != current[name] == before[name]:
            raise UserError(
                f"data.sources.{name}.weight={weight:g} has no effect, since a stage has replaced that weight. "
                f"Set data.stages.{step + 1}.{name}={weight:g} instead."
            )


def _describe_changes(old: Config, new: Config, may_change: list[str], objective: Settings | None) -> str:
    new = with_stored_defaults(new, old, objective)
    before, now = (flatten(config.model_dump(mode="json")) for config in (old, new))
    keys = [key for key in before | now if not any(fnmatchcase(key, pattern) for pattern in may_change)]

    def matters(key: str) -> bool:
        # Where the objectives differ, that is the change to report, and neither schema fits both.
        schema = objective if old.objective.name == new.objective.name else None
        causes = [find_disabling_key(config, key, schema) for config in (old, new)]
        return not (all(causes) or "data.tokenizer" in causes)

    return "\n".join(
        f"  {key}: {json.dumps(before.get(key))} -> {json.dumps(now.get(key))}"
        for key in keys
        if before.get(key) != now.get(key) and matters(key)
    )
