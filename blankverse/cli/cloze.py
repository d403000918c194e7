"""`blankverse cloze`."""

from typing import Annotated

import typer

from blankverse.cli.arguments import (
    AsJson,
    Data,
    Model,
    Overrides,
    Step,
    without_overrides,
)
from blankverse.cli.reporting import logged, print_json
from blankverse.configs.validation import from_flags
from blankverse.display import Table


def cloze(
    model: Model,
    data: Data,
    rest: Overrides = None,
    every: Annotated[int, typer.Option(metavar="N", help="Delete every Nth word.")] = 5,
    offset: Annotated[
        int | None, typer.Option(metavar="K", help="One set of deletions, from 0. Default: all N in turn.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Delete as many words, but at random.")] = None,
    pieces: Annotated[int, typer.Option(metavar="N", help="The most tokens in an answer.")] = 3,
    max_words: Annotated[int, typer.Option(metavar="N", help="Read only so many of each passage.")] = 500,
    step: Step = None,
    as_json: AsJson = False,
) -> None:
    """Score passages by the deleted words that a masked model restores, beside Flesch and Dale-Chall.

    Example: blankverse cloze google-bert/bert-base-uncased --data passages/*.txt
    """
    from blankverse.baselines.readability import cloze as taylor
    from blankverse.checkpoint.loader import with_model

    more, overrides = without_overrides(rest)
    procedure = from_flags(taylor.Procedure, every=every, offset=offset, seed=seed, pieces=pieces, max_words=max_words)
    with logged(as_json):
        passages = with_model(model, step, lambda source: taylor.cloze(source, [*data, *more], overrides, procedure))
        rows = [
            [one.name, f"{one.words:,}", f"{one.cloze:.1f}%", f"{one.flesch:.1f}", f"{one.dale_chall:.1f}"]
            for one in passages
        ]
        note = "Higher is easier, except in Dale-Chall. Both formulas are for English."
        print(Table("", ["Passage", "Words", "Cloze", "Flesch", "Dale-Chall"], rows, note).as_text())
    if as_json:
        print_json([one._asdict() for one in passages])
