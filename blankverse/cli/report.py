"""`blankverse report`."""

from typing import Annotated

import typer

from blankverse.cli.arguments import AsJson
from blankverse.cli.reporting import logged, print_json
from blankverse.storage.files import to_path


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run folders, or folders of `compare`.")],
    out: Annotated[str, typer.Option(metavar="FILE.html", help="The page to write.")],
    samples: Annotated[bool, typer.Option(help="Include rows of the runs' training text.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write one self-contained page: curves, throughput, settings that differ, sample rows and comparisons.

    Example: blankverse report runs/bert runs/electra --out report.html
    """
    from blankverse.evaluation import report as reporting

    with logged(as_json):
        reporting.report(runs, to_path(out), samples=samples)
        print(f"Wrote {out}")
    if as_json:
        print_json({"out": out})
