"""`blankverse finetune`."""

import dataclasses
from typing import Annotated

import typer

from blankverse import api
from blankverse.cli.arguments import AsJson, Model, Overrides
from blankverse.cli.reporting import exit_status, logged, print_figures, print_json, print_stop
from blankverse.configs.loader import to_yaml
from blankverse.finetuning.defaults import Task


def finetune(
    model: Model,
    task: Annotated[Task, typer.Option(help="What to learn.")],
    train: Annotated[list[str], typer.Option(metavar="FILE", help="Labelled examples to learn from.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="The run folder. The same command resumes it.")],
    overrides: Overrides = None,
    dev: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Examples to score on. Default: a tenth of --train.")
    ] = None,
    epochs: Annotated[float, typer.Option(metavar="N", help="Passes over the examples.")] = 3,
    batch_size: Annotated[int, typer.Option(min=1, metavar="N", help="About how many make one update.")] = 32,
    export: Annotated[bool, typer.Option(help="Write the best step to DIR/export.")] = True,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the config, for `preview` or `submit`.")] = False,
    as_json: AsJson = False,
) -> None:
    """Fine-tune a model on labelled files. Keep, score and export its best step.

    Example: blankverse finetune google-bert/bert-base-uncased --task classify --train train.tsv --dev dev.tsv --out run
    """
    with logged(as_json or dry_run):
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
                print_figures(result.scores)
    if dry_run:
        config = planned.objective.config
        return print_json(config.model_dump(mode="json")) if as_json else print(to_yaml(config), end="")
    if as_json:
        print_json(dataclasses.asdict(result) | {"stopped_by": result.stopped_by and result.stopped_by.name})
    raise typer.Exit(0 if result.stopped_by is None else exit_status(result.stopped_by))
