"""`blankverse preview`."""

from collections.abc import Iterable
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from blankverse.cli.arguments import AsJson, ConfigName, Overrides, objective_of
from blankverse.cli.reporting import logged, print_json
from blankverse.data_pipeline.batches import ROW_SOURCES
from blankverse.display import escape_control_characters
from blankverse.errors import UserError

_STYLES = {"text": "", "marked": "black on yellow", "special": "cyan", "boundary": "bold magenta", "padding": "dim"}


def preview(
    config: ConfigName,
    overrides: Overrides = None,
    step: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="A step as the log counts them. Default: the first. 0 is held out."),
    ] = None,
    rows: Annotated[int, typer.Option(min=1, metavar="N", help="How many rows to show. --json has them all.")] = 4,
    as_json: AsJson = False,
) -> None:
    """Show what the model sees at a step.

    Example: blankverse preview t5-tiny --step 100
    """
    objective = objective_of(config, overrides)
    from blankverse.trainer.inputs import open_inputs
    from blankverse.trainer.resume import find_parent, read_previewed_metadata

    with logged(as_json):
        record = read_previewed_metadata(objective)
        parent = None if record else find_parent(objective)
        earlier = record or (parent.metadata if parent else None)
        inputs = open_inputs(objective.continuing(earlier.config if earlier else None), record, parent)
    loader, first = inputs.loader, inputs.loader.mixture.origin.step + 1
    step = first if step is None else step
    if 0 < step < first:
        raise UserError(f"this run begins at step {first}. Preview step {step} with the run that it branches from.")
    held_out = next(iter(loader.validation(objective.config.eval.max_rows).values()), None)
    if step == 0 and held_out is None:
        raise UserError("--step 0 shows held-out rows, and data.holdout leaves none. Training steps count from 1.")
    batch = held_out[0] if held_out is not None and step == 0 else loader.batch(step)
    if as_json:
        print_json({name: array.tolist() for name, array in batch.arrays.items()})
        return
    console, total = Console(highlight=False, soft_wrap=True), objective.config.train.batch_size
    for row in range(min(rows, total)):
        source = loader.mixture.names[batch.arrays[ROW_SOURCES][row]] if step else next(iter(loader.validation_rows))
        title = f"{f'Step {step}' if step else 'Held out'}, row {row + 1} of {total}"
        console.print(title + f", from {source}" * bool(source), style="bold")
        own = {name: array[row] for name, array in batch.arrays.items()}
        for name, runs in inputs.host.shown(own).items():
            console.print(Text.assemble((f"{name:>8}  ", "dim"), render(runs)))
        console.print()


def render(runs: Iterable[tuple[str, str]]) -> Text:
    return Text.assemble(*((escape_control_characters(text), _STYLES[kind]) for kind, text in runs))
