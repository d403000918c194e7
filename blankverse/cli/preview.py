"""The `preview` command: a step's rows, where they came from, and their losses."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.text import Text

from blankverse.cli.arguments import AsJson, ConfigName, Overrides, load_objective
from blankverse.cli.output import print_json, show_logs
from blankverse.data_pipeline.batches import ROW_SOURCES, HostBatch
from blankverse.display import escape_control_characters
from blankverse.errors import UserError, refuse_flags

if TYPE_CHECKING:
    from blankverse.data_pipeline.origins import DocumentOrigin
    from blankverse.trainer.inputs import PhaseInputs

_STYLES = {"text": "", "marked": "black on yellow", "special": "cyan", "boundary": "bold magenta", "padding": "dim"}
_MAX_FILES_SHOWN, _MAX_DOCUMENTS_SHOWN = 10, 8


def preview(
    config: ConfigName,
    overrides: Overrides = None,
    step: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="The training step, or 0 for held-out rows. Default: the first step."),
    ] = None,
    rows: Annotated[int, typer.Option(min=1, metavar="N", help="Rows to show. --json prints all rows.")] = 4,
    checkpoint: Annotated[
        str | None,
        typer.Option(metavar="N|MODEL", help="Compute each row's loss with this checkpoint, and show the worst rows."),
    ] = None,
    documents: Annotated[
        bool, typer.Option("--documents", help="With --json, also give each row's files and documents.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show the decoded batch of a training step, and the file and document that each row came from.

    Example: blankverse preview runs/t5/config.yaml --step 1250 --checkpoint 1000
    """
    if not as_json:
        refuse_flags("the documents are always shown without --json", documents=documents)
    objective = load_objective(config, overrides)
    from blankverse.trainer.inputs import open_outside_training
    from blankverse.trainer.phase_table import format_changes

    with show_logs(as_json):
        objective, inputs = open_outside_training(objective)
        first = inputs.loader.mixture.origin.step + 1
        step = first if step is None else step
        if 0 < step < first:
            raise UserError(f"this run begins at step {first}. Preview step {step} with the run that it branches from.")
        phase = inputs.at(step)
        batch = _read_batch(phase, step)
        origins = phase.loader.find_documents(step) if step and (documents or not as_json) else None
        losses = None if checkpoint is None else _compute_losses(checkpoint, phase, batch, step)
    if as_json:
        result: dict[str, object] = {name: array.tolist() for name, array in batch.arrays.items()}
        if documents:
            result["row_documents"] = origins and [[origin._asdict() for origin in row] for row in origins]
        return print_json(result if losses is None else result | {"row_losses": losses})

    console = Console(highlight=False, soft_wrap=True, markup=False, emoji=False)
    if len(objective.phases) > 1:
        steps = f"steps {phase.phase.first_step:,} to {phase.phase.last_step:,}"
        changes = f": {format_changes(phase.phase.changes)}" if phase.phase.changes else ""
        console.print(f"Phase {phase.number} of {len(objective.phases)}, {steps}{changes}\n")
    _print_rows(console, phase, batch, step, rows, origins, losses)
    if origins:
        _print_files(console, origins, losses)
    return None


def _read_batch(phase: "PhaseInputs", step: int) -> HostBatch:
    if step:
        return phase.loader.batch(step)
    for held_out in phase.loader.validation(phase.objective.config.eval.max_rows).values():
        return held_out[0]
    raise UserError("--step 0 shows held-out rows, but data.holdout leaves none. Training steps count from 1.")


def _compute_losses(checkpoint: str, phase: "PhaseInputs", batch: HostBatch, step: int) -> list[float | None]:
    from blankverse.checkpoint.loader import with_model
    from blankverse.evaluation.row_losses import compute_row_losses

    model, at = (phase.objective.config.run.dir, int(checkpoint)) if checkpoint.isdecimal() else (checkpoint, None)
    return with_model(model, at, lambda source: compute_row_losses(source, phase, batch.arrays, step))


def _severity(loss: float | None) -> float:
    return -math.inf if loss is None else math.inf if math.isnan(loss) else loss


def _print_rows(
    console: Console,
    phase: "PhaseInputs",
    batch: HostBatch,
    step: int,
    count: int,
    origins: Sequence[Sequence["DocumentOrigin"]] | None,
    losses: Sequence[float | None] | None,
) -> None:
    loader, total = phase.loader, len(batch.arrays[ROW_SOURCES])
    for row in sorted(range(total), key=lambda row: -_severity(losses[row]) if losses else 0)[:count]:
        source = loader.mixture.names[batch.arrays[ROW_SOURCES][row]] if step else next(iter(loader.validation_rows))
        title = [f"Step {step}" if step else "Held out", f"row {row + 1} of {total}"]
        if source:
            title.append(f"from {source}")
        if losses and losses[row] is not None:
            title.append(f"loss {losses[row]:.4f}")
        console.print(", ".join(title), style="bold")
        for line in _describe_documents(origins[row]) if origins else ():
            console.print(Text.assemble((f"{'file':>8}  ", "dim"), escape_control_characters(line)))
        for name, runs in phase.host.preview({name: array[row] for name, array in batch.arrays.items()}).items():
            console.print(Text.assemble((f"{name:>8}  ", "dim"), render(runs)))
        console.print()


def _describe_documents(origins: Sequence["DocumentOrigin"]) -> list[str]:
    by_file = defaultdict[str, list[str]](list)
    for file, document in origins:
        by_file[file].append(str(document))
    for numbers in by_file.values():
        if len(numbers) > _MAX_DOCUMENTS_SHOWN:
            numbers[_MAX_DOCUMENTS_SHOWN - 2 : -1] = ["..."]
    return [f"{file}, document {', '.join(numbers)}" for file, numbers in by_file.items()]


def _print_files(
    console: Console, origins: Sequence[Sequence["DocumentOrigin"]], losses: Sequence[float | None] | None
) -> None:
    """List the files of the whole batch: by their rows' mean loss if it is known, and otherwise by their rows."""
    rows, own_losses = Counter[str](), defaultdict[str, list[float]](list)
    for row, documents in enumerate(origins):
        for file in dict.fromkeys(origin.file for origin in documents):
            rows[file] += 1
            if losses and (loss := losses[row]) is not None:
                own_losses[file].append(loss)
    means = {file: sum(values) / len(values) for file, values in own_losses.items()}
    console.print(f"The {len(origins):,} rows come from {len(rows):,} file(s)", style="bold")
    for file in sorted(rows, key=lambda file: (-_severity(means.get(file)), -rows[file]))[:_MAX_FILES_SHOWN]:
        loss_text = f", mean loss {means[file]:.4f}" if file in means else ""
        console.print(escape_control_characters(f"{rows[file]:8,}  {file}{loss_text}"))


def render(runs: Iterable[tuple[str, str]]) -> Text:
    """Style a row's `(kind, text)` runs for the terminal."""
    return Text.assemble(*((escape_control_characters(text), _STYLES[kind]) for kind, text in runs))
