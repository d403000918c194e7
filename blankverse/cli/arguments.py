"""The arguments and options that several commands share."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from blankverse import api
from blankverse.cli.output import show_logs
from blankverse.objectives.registry import Objective

_OVERRIDE = re.compile(r"\w+(\.[\w-]+)+=.*", re.DOTALL)

ConfigName = Annotated[str, typer.Argument(metavar="CONFIG", help="A recipe name or a YAML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings that override the config.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print only one JSON value to standard output.")]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A run folder, a Hugging Face folder or a Hub name.")]
Step = Annotated[
    int | None, typer.Option(metavar="N", help="The checkpoint to load. Default: the best, or else the latest.")
]
Hardware = Annotated[
    str | None, typer.Option(metavar="T", help="The hardware, such as v6e-256 or h100-16. Default: launch.target.")
]
Data = Annotated[list[str], typer.Option(metavar="FILES...", help="Files, folders or globs to read.")]
OutFolder = Annotated[Path, typer.Option(metavar="DIR", help="The output folder.")]


def load_objective(config: str, overrides: list[str] | None) -> Objective:
    with show_logs(as_json=True):  # Formats the config's warnings like all others.
        return Objective.of(api.load_config(config, overrides or ()))


def split_overrides(words: list[str] | None, data: Sequence[str] = ()) -> tuple[list[str], list[str]]:
    """Split positional arguments into files, which follow those of `--data`, and `KEY=VALUE` overrides.

    An option takes one value, so when the shell expands a glob, all files but the first arrive as positional arguments.
    """
    overrides = [word for word in words or () if _OVERRIDE.fullmatch(word) and not Path(word).exists()]
    return [*data, *(word for word in words or () if word not in overrides)], overrides
