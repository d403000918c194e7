"""`blankverse export`."""

import dataclasses
import itertools
from pathlib import Path
from typing import Annotated

import typer

from blankverse import api
from blankverse.cli.arguments import AsJson, Model, Step
from blankverse.cli.reporting import logged, print_json


def export(
    model: Model,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    step: Step = None,
    verify: Annotated[
        bool | None,
        typer.Option(
            "--verify/--no-verify",
            help="Compare token ids and logits with transformers. Default: if it is installed and the model fits.",
        ),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an unchanged export in DIR.")] = False,
    dtype: Annotated[str, typer.Option(metavar="TYPE", help="float32 or bfloat16.")] = "float32",
    shard_size: Annotated[str, typer.Option(metavar="SIZE", help="The most in one file of weights.")] = "2GB",
    part: Annotated[
        str | None, typer.Option(metavar="NAME", help="A second model of the run: ELECTRA's generator.")
    ] = None,
    push: Annotated[str | None, typer.Option(metavar="REPO", help="Also upload to this hub repository.")] = None,
    public: Annotated[bool, typer.Option("--public", help="If --push creates the repository, make it public.")] = False,
    as_causal: Annotated[
        bool, typer.Option("--as-causal", help="Export a prefix decoder, though transformers will attend differently.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write a model and its tokenizer as a Hugging Face folder.

    Example: blankverse export runs/bert --out bert-hf
    """
    with logged(as_json):
        result = api.export(
            model,
            out,
            step=step,
            verify=verify,
            overwrite=overwrite,
            dtype=dtype,
            shard_size=shard_size,
            part=part,
            push=push,
            public=public,
            as_causal=as_causal,
        )
        what = model if result.step is None else f"step {result.step}"
        print(
            f"Wrote {what} to {result.out} as {result.architecture}, in {len(result.weight_files)} file(s) of {dtype}."
        )
        if result.extra_heads_file:
            print(
                f"Its extra heads are in {result.extra_heads_file}, which blankverse reads and transformers does not."
            )
        if result.dropped:
            groups = itertools.groupby(sorted(name.split(".") for name in result.dropped), lambda path: path[:2])
            modules = [_common_module(list(paths)) for _, paths in groups]
            print(f"Left out, as that class has no use for it: {', '.join(modules)}.")
        for finding in result.verified:
            print(f"Verified: {finding}.")
        for omission in result.not_verified:
            print(f"Not verified: {omission}.")
        if result.pushed_to is not None:
            print(f"Pushed to {result.pushed_to}")
    if as_json:
        print_json(dataclasses.asdict(result))


def _common_module(paths: list[list[str]]) -> str:
    """Return the dotted name of the innermost module that holds all of those parameters."""
    shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return ".".join(parts[0] for parts in shared)
