"""`blankverse neighbours`."""

from typing import Annotated

import typer

from blankverse.cli.arguments import AsJson, Step
from blankverse.cli.reporting import logged, print_figures, print_json
from blankverse.display import escape_control_characters


def neighbours(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run of cbow or skipgram.")],
    words: Annotated[list[str], typer.Argument(metavar="WORDS...", help="Their vectors are added.")],
    minus: Annotated[
        list[str] | None, typer.Option(metavar="WORD", help="Subtract this one's. It may be repeated.")
    ] = None,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="How many to show.")] = 10,
    step: Step = None,
    as_json: AsJson = False,
) -> None:
    """List the words whose vectors are nearest by cosine to a word's, or answer an analogy.

    Example: blankverse neighbours runs/skipgram king woman --minus man
    """
    from blankverse.baselines.using import vectors_of
    from blankverse.checkpoint.loader import with_model

    with logged(as_json):
        nearest = with_model(run, step, vectors_of).neighbours(words, minus or (), top)
        print_figures({escape_control_characters(word): cosine for word, cosine in nearest.items()})
    if as_json:
        print_json(nearest)
