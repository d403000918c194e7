"""`blankverse eval`."""

from typing import Annotated, Any

import typer

from blankverse import api
from blankverse.cli.arguments import AsJson, Data, Model, Step, without_overrides
from blankverse.cli.reporting import logged, print_figures, print_json


def evaluate(
    model: Model,
    data: Data,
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
    pseudo: Annotated[bool, typer.Option("--pseudo", help="A masked LM's pseudo-perplexity.")] = False,
    predictions: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write a fine-tuned model's answers. The data needs no labels.")
    ] = None,
    interpolate: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Mix each token's chance with this model's, such as a trigram's."),
    ] = None,
    weight: Annotated[float | None, typer.Option(metavar="W", help="That model's share. Default: 0.5.")] = None,
    analogies: Annotated[bool, typer.Option("--analogies", help="The files are analogies, for word vectors.")] = False,
    as_json: AsJson = False,
) -> None:
    """Measure a model's loss and perplexity on text, or a fine-tuned model's scores on labelled files.

    Example: blankverse eval openai-community/gpt2 --data books/*.txt
    """
    more, overrides = without_overrides(rest)
    files = [*data, *more]
    with logged(as_json):
        limits: dict[str, Any] = {"step": step, "stride": stride, "max_tokens": max_tokens, "draws": draws}
        baselines: dict[str, Any] = {"interpolate": interpolate, "weight": weight, "analogies": analogies}
        figures = api.evaluate(model, files, overrides, pseudo=pseudo, predictions=predictions, **limits, **baselines)
        print_figures(figures)
        if "standard_error" in figures:
            print("This loss is an upper bound on the negative log-likelihood, estimated with that standard error.")
    if as_json:
        print_json(figures)
