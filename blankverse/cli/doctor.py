"""`blankverse doctor`."""

from typing import TYPE_CHECKING, Annotated

import typer

from blankverse import api
from blankverse.cli.arguments import AsJson
from blankverse.cli.reporting import logged, print_json
from blankverse.configs.loader import with_overrides
from blankverse.configs.schema import Config

if TYPE_CHECKING:
    from blankverse.launch.doctor.checks import Check

Arguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CONFIG] [KEY=VALUE]...", help="A run's settings: its cluster, run.dir and data are used."),
]


def doctor(arguments: Arguments = None, as_json: AsJson = False) -> None:
    """Check that this machine, or every host of a job, can train: drivers, kernels, reproducibility and storage.

    Example: blankverse doctor run.dir=gs://my-bucket/run data.files=gs://my-bucket/store
    """
    arguments = arguments or []
    has_config = bool(arguments) and "=" not in arguments[0]
    with logged(as_json):
        config = api.load_config(arguments[0], arguments[1:]) if has_config else with_overrides(Config(), arguments)
        has_run_dir = has_config or any(argument.startswith("run.dir=") for argument in arguments)
        from blankverse.launch.doctor.examination import examine

        checks = examine(config, config.run.dir if has_run_dir else None, _show)
        failures = sum(not check.passed for check in checks)
        print(f"\n{failures} of {len(checks)} checks failed." if failures else "\nNo check failed.")
    if as_json:
        print_json({"passed": not failures, "checks": [{"passed": one.passed, **one._asdict()} for one in checks]})
    raise typer.Exit(1 if failures else 0)


def _show(check: "Check") -> None:
    print(f"{check.status if check.passed else 'FAILED':8} {check.name}: {check.detail}", flush=True)
    if check.remedy is not None:
        print(f"{'':8} {check.remedy}", flush=True)
