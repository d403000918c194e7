"""A run's phases: the steps that each covers, and the settings that hold in it.

Everything that changes a setting part-way through a run resolves to a phase here: an entry of `phases`, an entry of
`data.stages`, or a schedule among the objective's settings.
"""

import bisect
import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from pydantic import BaseModel

from blankverse.configs.batch_schedule import BatchSchedule
from blankverse.configs.model import CONTEXT_KEYS, ROUTER_TRAINING_KEYS
from blankverse.configs.schema import ALTERNATIVES, Config, ObjectiveConfig, OptimizerConfig, Provenance
from blankverse.configs.settings import Settings
from blankverse.configs.stacks import STACK_SETTINGS
from blankverse.configs.validation import Tree, flatten, nest, validate
from blankverse.errors import UserError

PHASE_KEYS = (
    *(f"data.{key}" for key in ("seq_len", "size_exponent", "max_epochs", "top_sources")),
    *(f"data.sources.*.{key}" for key in ("weight", "max_epochs")),
    *(f"train.{key}" for key in ("batch_size", "microbatches", "ramp_*", "isolate_documents", "z_loss")),
    *("train.quantization", "train.emulate_quantization", "mesh.*"),
    *(f"model.{key}" for key in (*sorted(CONTEXT_KEYS), "max_positions", "*dropout", "stack")),
    *(f"model.{key}" for key in ("dtype", "attention", "grouped_matmul", "scan", "remat", "loss_chunk")),
    *(f"model.{key}" for key in sorted(ROUTER_TRAINING_KEYS)),
    *(f"optimizer.{key}" for key in OptimizerConfig.model_fields if key != "name"),
)
"""Patterns of the keys that a phase may change, besides the objective's own."""

SCHEDULE_KEYS = frozenset(
    f"optimizer.{key}" for key in ("learning_rate", "schedule", "final_ratio", "cooldown_shape")
) | {f"optimizer.{key}{unit}" for key in ("warmup", "cooldown") for unit in ("", "_tokens")}
"""A phase that sets one of these starts a new learning rate schedule."""

# A ramp and a warmup happen once, where they are set.
_NO_RAMP = dict.fromkeys(("train.ramp_from", "train.ramp_steps", "train.ramp_tokens"))
_NO_WARMUP = {"optimizer.warmup": 0, "optimizer.warmup_tokens": None}


@dataclass(frozen=True)
class Phase:
    """Consecutive steps with the same settings.

    Attributes:
        config: The settings in force, with no `phases` or `data.stages`. Its `train.steps` is the whole run's.
        changes: The settings that the phase itself gives, by dotted key.
        name: How an error message refers to it. It is empty if the config has no other phase.
    """

    first_step: int
    last_step: int
    config: Config
    batches: BatchSchedule
    changes: Tree
    name: str

    @property
    def steps(self) -> int:
        return self.last_step - self.first_step + 1

    def tokens(self, through: int) -> int:
        """Count the positions in its batches up to a step."""
        return self.batches.rows(self.first_step - 1, through) * self.config.data.seq_len


class Timeline:
    """The phases of a run, in order. `objective` is the validated `objective` section, which may have a schedule."""

    def __init__(self, config: Config, objective: Settings | None = None) -> None:
        self.steps = config.train.steps
        scheduled = {step: (f"data.stages.{step}", _stage(weights)) for step, weights in config.data.stages.items()}
        for step, (key, values) in (objective.scheduled_changes(self.steps) if objective else {}).items():
            name, changes = scheduled.get(step, (f"objective.{key}", {}))
            scheduled[step] = name, changes | flatten(dict(values), "objective.")
        self.phases = _size_positions(_split(lay_out(config), scheduled, self.steps))
        self._first_steps = [phase.first_step for phase in self.phases]
        self._tokens_before = [0, *itertools.accumulate(phase.tokens(phase.last_step) for phase in self.phases)]

    def index(self, step: int) -> int:
        """Return the index of a step's phase. The last phase continues past the run's end."""
        return max(0, bisect.bisect_right(self._first_steps, step) - 1)

    def at(self, step: int) -> Phase:
        return self.phases[self.index(step)]

    def tokens_after(self, step: int) -> int:
        """Count the positions in the batches of all steps up to this one."""
        return self._tokens_before[self.index(step)] + self.at(step).tokens(step)

    @property
    def boundaries(self) -> list[int]:
        """The steps after which the settings change."""
        return [phase.last_step for phase in self.phases[:-1]]


@contextlib.contextmanager
def naming_errors(phase: str) -> Iterator[None]:
    """Put a phase's name before the message of any `UserError`."""
    try:
        yield
    except UserError as error:
        if phase:
            error.args = (f"{phase}: {error}",)
        raise


def lay_out(config: Config) -> list[Phase]:
    """Return the entries of `phases` at their own lengths. One that has none runs until `train.steps`."""
    settings = config.model_copy(update={"phases": (), "data": config.data.model_copy(update={"stages": {}})})
    if not config.phases:
        return [Phase(1, config.train.steps, settings, BatchSchedule.from_config(config, 0), {}, "")]
    phases: list[Phase] = []
    for number, entry in enumerate(config.phases, 1):
        start, name, changes = phases[-1].last_step if phases else 0, f"phase {number}", entry.changes
        with naming_errors(name):
            resets = _NO_RAMP | (_NO_WARMUP if SCHEDULE_KEYS & changes.keys() else {}) if phases else {}
            settings = _switch_objective(settings, changes, config)
            settings = _apply(settings, resets | changes, _provenance(config, number, changes))
            _check_may_change(changes)
        batches = BatchSchedule.from_config(settings, start)
        if entry.tokens is not None:
            end = start + batches.steps_for(-(-entry.tokens // settings.data.seq_len))
        else:
            end = config.train.steps if entry.steps is None else start + entry.steps
        phases.append(Phase(start + 1, end, settings, batches, changes, name))
    return phases


def _switch_objective(settings: Config, changes: Tree, base: Config) -> Config:
    """Drop the settings of an objective or a stack that a phase replaces. Returning to the base's restores its own."""
    name, stack = changes.get("objective.name"), changes.get("model.stack")
    if name not in (None, settings.objective.name):
        objective = base.objective if name == base.objective.name else ObjectiveConfig()
        settings = settings.model_copy(update={"objective": objective})
    if stack not in (None, settings.model.stack):
        if {str(stack), settings.model.stack} != {"encoder", "decoder"}:
            raise UserError(
                f"model.stack cannot change from {settings.model.stack} to {stack} during a run, since the parameters "
                "differ. Start another run with model.init_from."
            )
        restored = base.model.model_dump(include=set(STACK_SETTINGS["encoder"]))
        converted = restored if stack == base.model.stack else STACK_SETTINGS[str(stack)]
        settings = settings.model_copy(update={"model": settings.model.model_copy(update=converted)})
    return settings


def _split(listed: list[Phase], scheduled: Mapping[int, tuple[str, Tree]], steps: int) -> list[Phase]:
    """Split the listed phases at the `scheduled` changes, and end the last at `steps`."""
    by_start = {phase.first_step: phase for phase in listed}
    starts = sorted({1} | {step for step in (*by_start, *scheduled) if step <= steps})
    phases: list[Phase] = []
    phase, in_force = listed[0], dict[str, Any]()
    for start, end in zip(starts, [*(start - 1 for start in starts[1:]), steps], strict=True):
        name, changes = scheduled.get(start, ("", {}))
        own: Tree = {}
        if start in by_start:
            _check_ramp_ends(phase, start)
            phase = by_start[start]
            name, own = phase.name or name or ("phase 1" if len(starts) > 1 else ""), phase.changes
        # A scheduled change holds until a later phase sets its key.
        in_force = {key: value for key, value in in_force.items() if key not in own} | changes
        with naming_errors(name):
            config = _apply(phase.config, in_force) if in_force else phase.config
        phases.append(Phase(start, end, config, phase.batches.until(end), own | changes, name))
    return phases


def _check_ramp_ends(phase: Phase, next_step: int) -> None:
    if phase.first_step < next_step <= phase.batches.ramp_end:
        raise UserError(
            f"{phase.name}: the batch size ramp would last until step {phase.batches.ramp_end:,}, and the phase ends "
            f"at step {next_step - 1:,}. Lower train.ramp_steps or train.ramp_tokens."
        )


def _size_positions(phases: list[Phase]) -> list[Phase]:
    """Default `model.max_positions` to the longest rows so far or, for a learned table, to the longest of all."""
    lengths = [phase.config.data.seq_len for phase in phases]
    for index, phase in enumerate(phases):
        model = phase.config.model
        longest = max(lengths if model.positions == "learned" else lengths[: index + 1])
        if model.max_positions is None and longest > lengths[index]:
            model = model.model_copy(update={"max_positions": longest})
            phases[index] = replace(phase, config=phase.config.model_copy(update={"model": model}))
    return phases


def _stage(weights: Mapping[str, float]) -> Tree:
    return {f"data.sources.{name}.weight": weight for name, weight in weights.items()}


def _provenance(config: Config, number: int, changes: Tree) -> Mapping[str, Provenance] | None:
    if (known := config.provenance) is None:
        return None
    default = known.get("phases", Provenance("recipe"))
    return {key: known.get(f"phases.{number}.{key}", default) for key in changes}


def _apply(config: Config, changes: Tree, provenance: Mapping[str, Provenance] | None = None) -> Config:
    # Only an alternative whose default is unset takes precedence, and so needs clearing.
    replaced = {ALTERNATIVES[key]: None for key, value in changes.items() if key in ALTERNATIVES and value is not None}
    cleared = {key: None for key in replaced if key.endswith(("_tokens", "_steps"))}
    changed = validate(Config, _overlay(config, nest(cleared | changes)))
    known = config.provenance
    return changed if known is None else changed.with_provenance({**known, **(provenance or {})})


def _overlay(node: BaseModel | Mapping[str, Any], changes: Tree) -> Tree:
    """Merge changes into validated settings. Untouched groups stay as they are, and are not validated again."""
    merged = dict(node)
    for key, value in changes.items():
        both_groups = isinstance(value, dict) and isinstance(merged.get(key), BaseModel | dict)
        merged[key] = _overlay(merged[key], value) if both_groups else value
    return merged


def _check_may_change(changes: Tree) -> None:
    for key in changes:
        if not (key.startswith("objective.") or any(fnmatchcase(key, pattern) for pattern in PHASE_KEYS)):
            hint = "Give the other text a new name under data.sources" if key.endswith(".files") else ""
            raise UserError(f"{key} cannot change during a run. {hint or 'Set it outside `phases`'}.")
