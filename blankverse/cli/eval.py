"""`blankverse eval`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from blankverse import api
from blankverse.cli.arguments import AsJson, Model, Step
from blankverse.cli.reporting import logged, print_json

_OVERRIDE = re.compile(r"\w+(\.\w+)+=.*", re.DOTALL)


def evaluate(
    model: Model,
    data: Annotated[list[str], typer.Option(metavar="FILES...", help="Files, folders or globs to score.")],
    rest: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Settings such as data.seq_len, data.text_field or mesh.fsdp."),
    ] = None,
    step: Step = None,
    stride: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Tokens between a causal model's windows. Default: half a row."),
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, metavar="N", help="Read only the first N tokens.")] = None,
    draws: Annotated[
        int | None, typer.Option(metavar="N", help="Draws of noise for a diffusion model's bound. Default: 8.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure a model's loss on text, and a causal model's perplexity or a diffusion model's bound on it.

    Example: blankverse eval openai-community/gpt2 --data books/*.txt
    """
    # An option takes one word, so the other files of a glob that the shell expanded arrive among the settings.
    overrides = [word for word in rest or () if _OVERRIDE.fullmatch(word) and not Path(word).exists()]
    files = [*data, *(word for word in rest or () if word not in overrides)]
    with logged(as_json):
        figures = api.evaluate(model, files, overrides, step=step, stride=stride, max_tokens=max_tokens, draws=draws)
        for name, value in figures.items():
            print(f"{name:{max(map(len, figures))}}  {value:{',' if isinstance(value, int) else ',.4f'}}")
        if "standard_error" in figures:
            print("This loss is an upper bound on the negative log-likelihood, estimated with that standard error.")
    if as_json:
        print_json(figures)
