"""Reading `phases` and a run's length. A resolved config has every length in steps, and they add up."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from blankverse.configs.defaults import shorten_inherited_starts, with_values
from blankverse.configs.schema import Config, PhaseConfig
from blankverse.configs.timeline import Phase, Timeline, lay_out, naming_errors
from blankverse.configs.validation import Tree, flatten, merge, nest, validate
from blankverse.errors import UserError

_EXAMPLE = "as in phases: [{steps: 600}, {steps: 400, data: {seq_len: 512}}]"


def edit_phases(phases: Any, edits: Tree) -> list[Tree]:
    """Apply overrides such as `phases.2.steps=100`. Phases count from 1, and the next number adds one."""
    edited: list[Any] = _as_entries(phases)
    for number in sorted(edits, key=lambda number: (len(number), number)):
        if not (number.isdecimal() and 1 <= int(number) <= len(edited) + 1):
            raise UserError(f"phases.{number} is not a phase. Use a number from 1 to {len(edited) + 1}, or a list.")
        index, edit = int(number) - 1, edits[number]
        entry = edited[index] if index < len(edited) else {}
        if isinstance(edit, dict) and {"steps", "tokens"} & edit.keys():
            entry = {key: value for key, value in entry.items() if key not in ("steps", "tokens")}
        name = flatten(edit).get("objective.name") if isinstance(edit, dict) else None
        if name is not None and flatten(entry).get("objective.name") not in (None, name):
            (entry,) = without_phase_keys([entry], ["objective.*", "model.stack"])
        edited[index : index + 1] = [merge(entry, edit) if isinstance(edit, dict) else edit]
    return [entry for entry in edited if entry is not None]


def without_phase_keys(phases: Any, patterns: Iterable[str]) -> list[Tree]:
    def keep(entry: Tree) -> Tree:
        flat = flatten(entry)
        return nest({key: flat[key] for key in flat if not any(fnmatchcase(key, pattern) for pattern in patterns)})

    return list(map(keep, _as_entries(phases)))


def prepare_phases(tree: Tree) -> Tree:
    """Check the form of each phase, and move the sources that it adds into `data.sources`, with weight 0 until then."""
    entries = _as_entries(tree.get("phases") or [])
    for number, entry in enumerate(entries, 1):
        with naming_errors(f"phase {number}"):
            length = validate(PhaseConfig, entry)
            if length.steps and length.tokens:
                raise UserError("steps and tokens are both set. Keep one.")
            if not (length.steps or length.tokens or number == len(entries)):
                raise UserError("it has no length. Set its steps or tokens; only the last phase may leave them out.")
        known, changes = _get_sources(tree), {}
        for name, source in _get_sources(entry).items():
            if source is None:
                changes[name] = {"weight": 0}
            elif known.get(name) is None and isinstance(source, dict) and "files" in source:
                changes[name] = {"weight": source.get("weight", 1)}
                tree = merge(tree, {"data": {"sources": {name: source | ({"weight": 0} if number > 1 else {})}}})
        if changes:
            entries[number - 1] = entry | {"data": entry["data"] | {"sources": _get_sources(entry) | changes}}
    return tree | {"phases": entries}


def _as_entries(phases: Any) -> list[Tree]:
    """Return the phases with their dotted keys nested."""
    if not (isinstance(phases, list) and all(isinstance(entry, dict) for entry in phases)):
        raise UserError(f"phases must be a list of groups of settings, {_EXAMPLE}.")
    return [nest(flatten(entry)) for entry in phases]


def _get_sources(tree: Tree) -> Tree:
    sources = tree["data"].get("sources") if isinstance(tree.get("data"), dict) else None
    return sources if isinstance(sources, dict) else {}


def resolve_length(config: Config) -> Config:
    """Reconcile `train.steps`, `train.tokens` and the lengths of the phases. Whichever was set last decides."""
    provenance, tokens = config.provenance or {}, config.train.tokens
    if tokens is not None and "train.steps" in provenance:
        raise UserError("train.steps and train.tokens are both set. Keep one.")
    key, phases = "train.steps" if tokens is None else "train.tokens", lay_out(config)
    steps = config.train.steps if tokens is None else _count_steps(phases, tokens)
    lengths = [phase.steps for phase in phases]
    if not config.phases or config.rank(key) > config.rank("phases"):
        if config.phases and config.is_inherited("phases"):
            lengths = _scale_lengths(phases, steps, tokens)
            steps = steps if tokens is None else sum(lengths)
    elif config.phases[-1].steps or config.phases[-1].tokens:
        if key in provenance and config.rank(key) == config.rank("phases") and steps != sum(lengths):
            raise UserError(f"{key} asks for {steps:,} steps, and the phases have {sum(lengths):,}. Leave {key} out.")
        steps = sum(lengths)
    elif steps < phases[-1].first_step:
        raise UserError(
            f"phase {len(phases)} would begin at step {phases[-1].first_step:,}, after the run's end at step "
            f"{steps:,}. Give it steps or tokens, or raise {key}."
        )
    config = with_phase_lengths(with_values(config, {"train.steps": steps, "train.tokens": None}), lengths)
    run_tokens = sum(one.steps * one.batches.size * one.config.data.seq_len for one in lay_out(config))
    return shorten_inherited_starts(config, run_tokens)


def _scale_lengths(phases: Sequence[Phase], steps: int, tokens: int | None) -> list[int]:
    """Scale a recipe's phases in proportion, to a number of tokens or else of steps."""
    scale = tokens / sum(one.tokens(one.last_step) for one in phases) if tokens else steps / phases[-1].last_step
    first, *later = (max(1, round(scale * phase.steps)) for phase in phases)
    return [first if tokens else max(1, steps - sum(later)), *later]


def with_phase_lengths(config: Config, lengths: Sequence[int]) -> Config:
    """Give the phases these lengths, and then extend or shorten the list so that it ends at `train.steps`."""
    phases, left = [], config.train.steps
    for number, (entry, length) in enumerate(zip(config.phases, lengths, strict=False), 1):
        steps = left if number == min(len(config.phases), len(lengths)) else min(length, left)
        if steps:
            phases.append(entry.model_copy(update={"steps": steps, "tokens": None}))
        left -= steps
    return config.model_copy(update={"phases": tuple(phases)})


def _count_steps(phases: Sequence[Phase], tokens: int) -> int:
    """Return the first step by which the run has this many tokens, if its last phase went on for ever."""
    for phase in phases:
        if phase is phases[-1] or tokens <= phase.tokens(phase.last_step):
            break
        tokens -= phase.tokens(phase.last_step)
    return phase.first_step - 1 + phase.batches.steps_for(-(-tokens // phase.config.data.seq_len))


def check_first_phase(config: Config) -> None:
    """Refuse an override that the first phase would undo, and a cooldown with nothing before it."""
    first = Timeline(config).phases[0]
    if later := [key for key in first.changes if config.phases and config.rank(key) > config.rank("phases")]:
        base, own = (flatten(one.model_dump(mode="json")) for one in (config, first.config))
        if key := next((key for key in later if str(base.get(key)) != str(own[key])), None):
            raise UserError(f"{key} has no effect, since phase 1 replaces it. Set phases.1.{key} instead.")
    if first.config.optimizer.schedule == "cooldown" and config.run.branch_from is None:
        raise UserError(
            "optimizer.schedule=cooldown needs an earlier rate to decay from. Set it in a later phase or with "
            "run.branch_from, or use wsd."
        )
