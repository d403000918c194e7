"""`blankverse compare`."""

from typing import Annotated

import typer

from blankverse.cli.arguments import AsJson, without_overrides
from blankverse.cli.reporting import exit_status, logged, print_json, print_stop
from blankverse.configs.launch import Scheduler
from blankverse.display import Table, format_number
from blankverse.errors import UserError, refuse_flags
from blankverse.evaluation.studies.config import read_study, studies
from blankverse.storage.files import to_path


def compare(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="CONFIG... [KEY=VALUE]...",
            help=f"Recipes or YAML files, or one study: a file, or {', '.join(studies())}. Then settings for all.",
        ),
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="For the runs and the results. The same command goes on.")],
    flops: Annotated[
        list[float] | None, typer.Option(metavar="F", help="Each run's compute. Give several for a scaling law.")
    ] = None,
    seeds: Annotated[int | None, typer.Option(min=1, metavar="N", help="Runs of each config. Default: 3.")] = None,
    task: Annotated[
        list[str] | None,
        typer.Option(metavar="TASK=DIR", help="Fine-tune each run on a folder's train.* and dev.*, as classify=sst2."),
    ] = None,
    on: Annotated[Scheduler | None, typer.Option(help="Pretrain through this scheduler.")] = None,
    hosts: Annotated[int | None, typer.Option(min=1, metavar="N", help="With --on: for each run.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the runs, and start none.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train configs on the same documents to the same FLOPs, and judge them by the same tasks.

    Example: blankverse compare bert-tiny electra-tiny --flops 1e13 --task classify=sst2 --out study
    """
    sources, overrides = without_overrides(words)
    if not sources:
        raise UserError("there is nothing to compare. Name configs or a study.")
    if on is None:
        refuse_flags("there is no --on", hosts=hosts)
    study, folder = read_study(sources, flops=flops or (), seeds=seeds, tasks=task or ()), to_path(out)
    from blankverse.evaluation.report import report
    from blankverse.evaluation.studies import run
    from blankverse.evaluation.studies.evaluate import StoppedError
    from blankverse.evaluation.studies.tables import tables_of
    from blankverse.evaluation.studies.trials import REPORT

    with logged(as_json):
        trials = run.prepare(study, overrides, folder)
        planned = [(one.arm, one.budget, one.parameters, one.config.train.steps) for one in trials]
        rows = [
            [arm, f"{budget:g}", format_number(size), f"{steps:,}"]
            for arm, budget, size, steps in dict.fromkeys(planned)
        ]
        print(Table(f"{study.seeds} seed(s) of:", ["Arm", "FLOPs", "Parameters", "Steps"], rows).as_text(), end="\n\n")
        try:
            results = None if dry_run else run.conduct(study, trials, folder, on, hosts)
        except StoppedError as stop:
            print_stop(stop.by)
            raise typer.Exit(exit_status(stop.by)) from None
        if results is not None:
            report([out], folder / REPORT)
            print("", *(table.as_text() for table in tables_of(results)), f"See {folder / REPORT}", sep="\n\n")
    if as_json:
        print_json(results.to_json() if results else [one.config.model_dump(mode="json") for one in trials])
