"""The commands that train: `recipes`, `train` and `finetune`."""

import dataclasses
from typing import Annotated

import typer

from blankverse import api
from blankverse.cli.arguments import AsJson, ConfigName, Model, Overrides
from blankverse.cli.output import exit_status, print_json, print_metrics, print_stop, show_logs
from blankverse.configs.effects import refuse_unread
from blankverse.configs.loader import list_recipes, override_keys, to_yaml
from blankverse.finetuning.defaults import TaskName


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
