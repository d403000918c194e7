"""The table of a run's phases, with the tokens and epochs of each source, for the log and for `plan`."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from blankverse.configs.timeline import Phase
from blankverse.data_pipeline.readers.corpus import Corpus
from blankverse.display import Table, format_number
from blankverse.errors import RunError, UserError
from blankverse.objectives.registry import Objective
from blankverse.trainer.inputs import Inputs, PhaseInputs, locate_data, open_outside_training
from blankverse.trainer.schedule import LearningRateSchedule

logger = logging.getLogger(__name__)

_MAX_LISTED_SOURCES, _MAX_LISTED_CHANGES = 8, 6
_MAX_PLANNED_TEXT_BYTES = 10**8
_IN_COLUMNS = ("data.seq_len", "train.batch_size")


class SourceUse(NamedTuple):
    tokens: int
    """The positions in its rows during the phase."""
    epochs: float
    """The epochs that the run has read of it by the phase's end."""


@dataclass(frozen=True)
class PhaseSummary:
    """One phase. Its `sources` are those that it reads, and are missing if the data has not been opened."""

    number: int
    first_step: int
    last_step: int
    tokens: int
    seq_len: int
    batch_size: int
    first_batch_size: int
    learning_rates: tuple[float, float, float]
    """At its first step, at its highest, and at its last step."""
    changes: dict[str, Any]
    sources: dict[str, SourceUse]


def summarize_planned_phases(objective: Objective) -> list[PhaseSummary]:
    """Summarize the phases outside of training, with their sources if those can be opened without much work."""
    config, inputs = objective.config, None
    if (len(objective.phases) > 1 or config.data.sources) and not objective.has_own_loader:
        try:
            text = [found for found in locate_data(config, is_new=True).values() if isinstance(found, Corpus)]
            if sum(corpus.size for corpus in text) > _MAX_PLANNED_TEXT_BYTES:
                raise UserError("the text has not been tokenized. Run `blankverse prepare` on it")
        except (UserError, RunError) as error:
            logger.info("The sources' tokens and epochs are not shown, since %s", error)
        else:
            objective, inputs = open_outside_training(objective)
    return summarize_phases(objective, inputs)


def summarize_phases(objective: Objective, inputs: Inputs | None) -> list[PhaseSummary]:
    """Summarize the phases that a run trains, which for a branch leaves out its parent's steps."""
    origin = inputs.loader.mixture.origin if inputs else None
    schedule, start = LearningRateSchedule(objective.config, origin), origin.step if origin else 0

    def summarize(number: int, phase: Phase) -> PhaseSummary:
        first, last = max(phase.first_step, start + 1), phase.last_step
        peak = min(max(schedule.curve(first).warmup_end, first), last)
        return PhaseSummary(
            number=number,
            first_step=first,
            last_step=last,
            tokens=phase.tokens(last) - phase.tokens(first - 1),
            seq_len=phase.config.data.seq_len,
            batch_size=phase.batches.size,
            first_batch_size=phase.batches.at(first),
            learning_rates=(schedule(first), max(schedule(first), schedule(peak)), schedule(last)),
            changes=phase.changes,
            sources=_summarize_sources(inputs.at(first)) if inputs else {},
        )

    phases = enumerate(objective.timeline.phases, 1)
    return [summarize(number, phase) for number, phase in phases if phase.last_step > start]


def _summarize_sources(inputs: PhaseInputs) -> dict[str, SourceUse]:
    mixture, last, length = inputs.loader.mixture, inputs.phase.last_step, inputs.phase.config.data.seq_len
    before, after = mixture.cursors_after(mixture.origin.step), mixture.cursors_after(last)
    epochs = inputs.loader.epochs_after(last)
    uses = {name: SourceUse((after[name] - before[name]) * length, epochs[name]) for name in mixture.names}
    return dict(sorted((item for item in uses.items() if item[1].tokens), key=lambda item: -item[1].tokens))


def format_phases(summaries: Sequence[PhaseSummary]) -> str:
    header = ["Phase", "Steps", "Tokens", "Length", "Batch", "Learning rate", "Changes"]
    phases = [
        [
            str(one.number),
            f"{one.first_step:,}-{one.last_step:,}",
            format_number(one.tokens),
            f"{one.seq_len:,}",
            " to ".join(dict.fromkeys(f"{size:,}" for size in (one.first_batch_size, one.batch_size))),
            _format_rates(one.learning_rates),
            format_changes({key: value for key, value in one.changes.items() if key not in _IN_COLUMNS}),
        ]
        for one in summaries
    ]
    tables = [Table("", header, phases)]
    if sources := [[str(one.number), *row] for one in summaries for row in _format_sources(one)]:
        tables.append(Table("", ["Phase", "Source", "Tokens", "Share", "Epochs by its end"], sources))
    return "\n\n".join(table.as_text() for table in tables)


def _format_rates(rates: Sequence[float]) -> str:
    texts = [f"{rate:.3g}" for rate in rates]
    return " to ".join(text for index, text in enumerate(texts) if index == 0 or text != texts[index - 1])


def format_changes(changes: dict[str, Any]) -> str:
    listed = [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in changes.items()]
    more = len(listed) - _MAX_LISTED_CHANGES
    return " ".join([*listed[:_MAX_LISTED_CHANGES], f"and {more:,} more"] if more > 1 else listed)


def _format_sources(phase: PhaseSummary) -> list[list[str]]:
    def row(name: str, tokens: int, epochs: str) -> list[str]:
        return [name, format_number(tokens), f"{tokens / phase.tokens:.1%}", epochs]

    uses = list(phase.sources.items())
    rows = [row(name or "data.files", use.tokens, f"{use.epochs:.3g}") for name, use in uses[:_MAX_LISTED_SOURCES]]
    if rest := [use for _, use in uses[_MAX_LISTED_SOURCES:]]:
        most = max(use.epochs for use in rest)
        rows.append(row(f"{len(rest):,} more", sum(use.tokens for use in rest), f"up to {most:.3g}"))
    return rows
