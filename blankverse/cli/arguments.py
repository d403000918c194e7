"""Arguments that several commands take."""

import re
from pathlib import Path
from typing import Annotated

import typer

from blankverse import api
from blankverse.cli.output import show_logs
from blankverse.configs.data import DocumentSplit, FilesConfig, Format, Sentences
from blankverse.configs.validation import validate_flags
from blankverse.objectives.registry import Objective

_OVERRIDE = re.compile(r"\w+(\.[\w-]+)+=.*", re.DOTALL)

ConfigName = Annotated[str, typer.Argument(metavar="CONFIG", help="A recipe's name or a YAML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings that replace the config's.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Write one JSON value to standard output, and nothing else.")]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A run folder, a Hugging Face folder or a hub name.")]
Step = Annotated[
    int | None, typer.Option(metavar="N", help="A kept step of a run. Default: its best, or else the latest.")
]
Hardware = Annotated[
    str | None, typer.Option(metavar="T", help="Such as v6e-256, v5p-1024 or h100-16. Default: launch.target.")
]
Data = Annotated[list[str], typer.Option(metavar="FILES...", help="Files, folders or globs to read.")]

Files = Annotated[list[str], typer.Argument(metavar="FILES...", help="Files, folders, globs or URLs of text.")]
FileFormat = Annotated[Format | None, typer.Option(help="How every file is read. Default: by its extension.")]
TextSplit = Annotated[DocumentSplit | None, typer.Option(help="What a document is in plain text. Default: the file.")]
SentenceLayout = Annotated[
    Sentences | None, typer.Option(help="lines: a sentence a line, and a blank line between documents. Default: find.")
]
TextField = Annotated[str | None, typer.Option(metavar="NAME", help="The field or column that holds the text.")]
Encoding = Annotated[str | None, typer.Option(metavar="NAME", help="Of the files that are not UTF-8, such as latin-1.")]
SkipBad = Annotated[bool, typer.Option("--skip-bad", help="Leave out and count bad records and damaged files.")]
MaxCharacters = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="The longest record that is read. Default: 100 million.")
]


def load_objective(config: str, overrides: list[str] | None) -> Objective:
    with show_logs(as_json=True):  # So that a warning looks like any other.
        return Objective.of(api.load_config(config, overrides or ()))


def files_config(**flags: object) -> FilesConfig:
    return validate_flags(FilesConfig, **flags)


def split_overrides(words: list[str] | None) -> tuple[list[str], list[str]]:
    """Files and settings. An option takes one word, so the rest of a glob that the shell expanded comes among these."""
    overrides = [word for word in words or () if _OVERRIDE.fullmatch(word) and not Path(word).exists()]
    return [word for word in words or () if word not in overrides], overrides
