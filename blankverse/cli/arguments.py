"""Arguments that several commands take."""

from typing import Annotated

import typer

ConfigName = Annotated[str, typer.Argument(metavar="CONFIG", help="A recipe's name or a YAML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings that replace the config's.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Write one JSON value to standard output, and nothing else.")]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A run folder, a Hugging Face folder or a hub name.")]
Step = Annotated[int | None, typer.Option(metavar="N", help="A kept step of a run. Default: the latest.")]
