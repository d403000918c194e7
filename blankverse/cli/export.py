"""`blankverse export`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from blankverse import api
from blankverse.cli.arguments import AsJson
from blankverse.cli.reporting import logged, print_json


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    step: Annotated[int | None, typer.Option(metavar="N", help="A kept step. Default: the latest.")] = None,
    verify: Annotated[bool, typer.Option("--verify", help="Compare logits and token ids with transformers.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier export in DIR.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write a run's model and tokenizer as a Hugging Face folder.

    Example: blankverse export runs/bert --out bert-hf --verify
    """
    with logged(as_json):
        result = api.export(run, out, step=step, verify=verify, overwrite=overwrite)
        print(f"Wrote step {result.step} to {result.out} as {result.architecture}.")
        if result.dropped:
            modules = sorted({name.partition(".")[0] for name in result.dropped})
            print(f"Left out, as it serves training alone: {', '.join(modules)}.")
        if result.logit_difference is not None:
            print(f"Verified with transformers: the same token ids, and logits within {result.logit_difference:.1e}.")
    if as_json:
        print_json(dataclasses.asdict(result))
