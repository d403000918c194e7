"""`blankverse embed` and `blankverse probe`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from blankverse.cli.arguments import AsJson, Data, Model, Overrides, Step, without_overrides
from blankverse.cli.reporting import logged, print_json

Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")]


def embed(
    model: Model,
    data: Data,
    out: Out,
    rest: Overrides = None,
    layers: Annotated[
        str, typer.Option(metavar="WHICH", help="Numbers as in 0,6,-1; last, last4 or all, joined; or mix:PROBE.")
    ] = "last",
    pooling: Annotated[
        Literal["mean", "first", "last", "none"], typer.Option(help="Over a text's tokens. none: a vector for each.")
    ] = "mean",
    step: Step = None,
    as_json: AsJson = False,
) -> None:
    """Write a frozen model's vectors for texts. In plain text, each line is one.

    Example: blankverse embed runs/bert --data sentences.txt --layers last4 --out vectors
    """
    from blankverse.checkpoint.loader import with_model
    from blankverse.evaluation import embedding

    more, overrides = without_overrides(rest)
    options = out.expanduser(), layers, None if pooling == "none" else pooling
    with logged(as_json):
        made = with_model(model, step, lambda source: embedding.embed(source, [*data, *more], overrides, *options))
        print(
            "Wrote {:,} vectors of {:,} for {:,} texts to {}".format(*made["shape"], made["texts"], out / "vectors.npy")
        )
    if as_json:
        print_json(made)


def probe(
    model: Model,
    task: Annotated[Literal["classify", "regress", "tag"], typer.Option(help="What to read from the layers.")],
    train: Annotated[list[str], typer.Option(metavar="FILE", help="Labelled examples to fit.")],
    dev: Annotated[list[str], typer.Option(metavar="FILE", help="Examples to score on.")],
    out: Out,
    overrides: Overrides = None,
    pooling: Annotated[Literal["mean", "first", "last"], typer.Option(help="Over a text's tokens.")] = "mean",
    l2: Annotated[float, typer.Option(min=0, max=1e6, metavar="X", help="The penalty on the probe's weights.")] = 1e-3,
    step: Step = None,
    as_json: AsJson = False,
) -> None:
    """Fit a linear probe to each layer of a frozen model, to the last four, and to a learned mix of all.

    Example: blankverse probe google-bert/bert-base-cased --task tag --train train.conll --dev dev.conll --out probe
    """
    from blankverse.checkpoint.loader import with_model
    from blankverse.evaluation import probing

    options = overrides or (), out.expanduser(), pooling, l2
    with logged(as_json):
        result = with_model(model, step, lambda source: probing.probe(source, task, train, dev, *options))
        print(f"See {out / 'probe.svg'}. `blankverse embed --layers mix:{out}` uses the mix.")
    if as_json:
        print_json(result)
