"""The commands that train: `recipes`, `train`, `preview` and `finetune`."""

import dataclasses
from collections.abc import Iterable
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from blankverse import api
from blankverse.cli.arguments import AsJson, ConfigName, Model, Overrides, load_objective
from blankverse.cli.output import exit_status, print_json, print_metrics, print_stop, show_logs
from blankverse.configs.effects import refuse_unread
from blankverse.configs.loader import list_recipes, override_keys, to_yaml
from blankverse.data_pipeline.batches import ROW_SOURCES
from blankverse.display import escape_control_characters
from blankverse.errors import UserError
from blankverse.finetuning.defaults import TaskName

_STYLES = {"text": "", "marked": "black on yellow", "special": "cyan", "boundary": "bold magenta", "padding": "dim"}


def recipes(as_json: AsJson = False) -> None:
    """List the built-in recipes.

    Example: blankverse recipes
    """
    found = list_recipes()
    if as_json:
        print_json([{"name": name, "description": description} for name, description in found.items()])
        return
    width = max(map(len, found))
    for name, description in found.items():
        print(f"{name:{width}}  {description}")


def train(config: ConfigName, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Train a model. Run the same command again to resume.

    Example: blankverse train bert-tiny 'data.files=books/*.txt' run.dir=runs/bert
    """
    with show_logs(as_json):
        loaded = api.load_config(config, overrides or ())
        refuse_unread(loaded, override_keys(overrides or ()), "train", "training")
        result = api.train(loaded)
        if result.stopped_by is None:
            print(f"Finished at step {result.step}. Next: blankverse export {result.run_dir} --out DIR")
        else:
            print_stop(result.stopped_by, result.step)
    if as_json:
        print_json(dataclasses.asdict(result) | {"stopped_by": result.stopped_by and result.stopped_by.name})
    raise typer.Exit(exit_status(result.stopped_by))


def preview(
    config: ConfigName,
    overrides: Overrides = None,
    step: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="The training step, or 0 for held-out rows. Default: the first step."),
    ] = None,
    rows: Annotated[int, typer.Option(min=1, metavar="N", help="Rows to show. --json prints all rows.")] = 4,
    as_json: AsJson = False,
) -> None:
    """Show the decoded batch of a training step.

    Example: blankverse preview t5-tiny --step 100
    """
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
    loader = phase.loader
    held_out = next(iter(loader.validation(objective.config.eval.max_rows).values()), None)
    if step == 0 and held_out is None:
        raise UserError("--step 0 shows held-out rows, but data.holdout leaves none. Training steps count from 1.")
    batch = held_out[0] if held_out is not None and step == 0 else loader.batch(step)
    if as_json:
        print_json({name: array.tolist() for name, array in batch.arrays.items()})
        return
    console, total = Console(highlight=False, soft_wrap=True), len(batch.arrays[ROW_SOURCES])
    if len(objective.phases) > 1:
        steps = f"steps {phase.phase.first_step:,} to {phase.phase.last_step:,}"
        changes = f": {format_changes(phase.phase.changes)}" if phase.phase.changes else ""
        console.print(f"Phase {phase.number} of {len(objective.phases)}, {steps}{changes}\n", markup=False)
    for row in range(min(rows, total)):
        source = loader.mixture.names[batch.arrays[ROW_SOURCES][row]] if step else next(iter(loader.validation_rows))
        title = f"{f'Step {step}' if step else 'Held out'}, row {row + 1} of {total}"
        console.print(f"{title}, from {source}" if source else title, style="bold")
        fields = {name: array[row] for name, array in batch.arrays.items()}
        for name, runs in phase.host.preview(fields).items():
            console.print(Text.assemble((f"{name:>8}  ", "dim"), render(runs)))
        console.print()


def render(runs: Iterable[tuple[str, str]]) -> Text:
    """Style a row's `(kind, text)` runs for the terminal."""
    return Text.assemble(*((escape_control_characters(text), _STYLES[kind]) for kind, text in runs))


def finetune(
    model: Model,
    task: Annotated[TaskName, typer.Option(help="The task to fine-tune for.")],
    train: Annotated[list[str], typer.Option(metavar="FILE", help="Labeled training examples.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="The run folder. Run the same command to resume.")],
    overrides: Overrides = None,
    dev: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Validation examples. Default: a tenth of --train.")
    ] = None,
    epochs: Annotated[float, typer.Option(metavar="N", help="The number of passes over the training examples.")] = 3,
    batch_size: Annotated[int, typer.Option(min=1, metavar="N", help="Approximate examples per update.")] = 32,
    export: Annotated[bool, typer.Option(help="Export the best checkpoint to DIR/export.")] = True,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the config, for `preview` or `submit`.")] = False,
    as_json: AsJson = False,
) -> None:
    """Fine-tune a model on labeled files. Its best checkpoint is evaluated and exported.

    Example: blankverse finetune google-bert/bert-base-uncased --task classify --train train.tsv --dev dev.tsv --out run
    """
    with show_logs(as_json or dry_run):
        planned = api.plan_finetuning(model, task, train, dev, out, overrides or (), epochs, batch_size)
        if dry_run:
            planned.describe_files()
        else:
            result = planned.run(export=export)
            if result.stopped_by is not None:
                print_stop(result.stopped_by, result.step)
            else:
                print(f"The best step is {result.step}. Its predictions are in {result.predictions}")
                if result.export is not None:
                    print(f"It is exported to {result.export}")
                print_metrics(result.scores)
    if dry_run:
        config = planned.objective.config
        return print_json(config.model_dump(mode="json")) if as_json else print(to_yaml(config), end="")
    if as_json:
        print_json(dataclasses.asdict(result) | {"stopped_by": result.stopped_by and result.stopped_by.name})
    raise typer.Exit(exit_status(result.stopped_by))
