"""The commands for the historical baselines: `ladder`, `guess`, `cloze` and `neighbours`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from blankverse.cli.arguments import (
    AsJson,
    Data,
    Model,
    Overrides,
    Step,
    split_overrides,
)
from blankverse.cli.output import print_json, print_metrics, show_logs
from blankverse.configs.validation import validate_flags
from blankverse.display import Table, escape_control_characters
from blankverse.errors import UserError, refuse_flags
from blankverse.storage.files import check_writable, write_file

Alphabet = Annotated[
    Literal["letters", "characters"], typer.Option(help="Shannon's 26 letters and space, or the text as it is.")
]
Texts = Annotated[
    list[str], typer.Argument(metavar="FILES... [KEY=VALUE]...", help="Text, and settings such as data.encoding.")
]
HeldOut = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Characters to score, of a run's holdout or the end. Default: up to 20,000."),
]

_SHANNONS_CONTEXT = 100


def ladder(
    files: Texts,
    model: Annotated[
        list[str] | None, typer.Option("--model", metavar="MODEL", help="A causal or n-gram model. Repeat it for more.")
    ] = None,
    alphabet: Alphabet = "letters",
    held_out: HeldOut = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE.svg", help="Also draw the ladder.")] = None,
    as_json: AsJson = False,
) -> None:
    """Give a text's bits a character under uniform, unigram, bigram and trigram models, and under yours.

    Example: blankverse ladder 'books/*.txt' --model openai-community/gpt2 --plot ladder.svg
    """
    from blankverse.baselines.readability.ladder import ScoredText, compute_ladder, make_table
    from blankverse.evaluation import plots

    names, overrides = split_overrides(files)
    if plot is not None:
        if plot.suffix.lower() != ".svg":
            raise UserError(f"--plot {plot} is to be an SVG file. End its name in .svg.")
        check_writable(plot, "--plot", plots.SIGNATURE, names)
    with show_logs(as_json):
        text = ScoredText.read(names, overrides, alphabet, held_out, model or ())
        rungs = compute_ladder(text, model or ())
        print(make_table(rungs, text).as_text())
        if plot is not None:
            write_file(plot, plots.plot_bars("bits a character", {rung.name: rung.bits for rung in rungs}))
    if as_json:
        sizes = {"characters": len(text.whole), "held_out": text.num_scored}
        print_json(sizes | {"rungs": [rung._asdict() for rung in rungs]})


def guess(
    files: Texts,
    model: Annotated[str | None, typer.Option("--model", metavar="MODEL", help="Of characters. Default: you.")] = None,
    alphabet: Alphabet = "letters",
    held_out: HeldOut = None,
    rounds: Annotated[int | None, typer.Option(min=1, metavar="N", help="A person's characters. Default: 100.")] = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="For the places that a person is shown.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Play Shannon's game: guess each next character until it is right. The counts bound the text's entropy.

    Example: blankverse guess book.txt
    """
    import numpy as np

    from blankverse.baselines.readability.ladder import ScoredText, play_with_model
    from blankverse.baselines.readability.shannon import GameResult, play
    from blankverse.checkpoint.loader import with_model

    names, overrides = split_overrides(files)
    if model is None:
        refuse_flags("a person is shown places all through the text", held_out=held_out)
    else:
        refuse_flags("a model guesses all that --held-out gives", rounds=rounds, seed=seed)
    with show_logs(as_json):
        text = ScoredText.read(names, overrides, alphabet, held_out, [] if model is None else [model])
        if model is not None:
            game = with_model(model, None, lambda source: play_with_model(source, text))
        else:
            print("Type the next character until it is right. Ctrl-D ends the game.")
            first, person = (
                min(_SHANNONS_CONTEXT, len(text.whole) // 2),
                _Person(set(text.whole), alphabet == "letters"),
            )
            places = np.random.default_rng(seed).integers(first, len(text.whole), rounds or 100)
            if not (guesses := list(play(text.whole, places, _SHANNONS_CONTEXT, person.guess))):
                raise UserError("no character was guessed, so there are no bounds. Play on, or name a --model.")
            game = GameResult.of(np.array(guesses))
        rows = [[str(tries), f"{share:.1%}"] for tries, share in enumerate(game.shares, 1) if share]
        # After a few rounds, later guesses can have larger shares, and the lower formula then bounds nothing.
        lower = f"Between {game.lower:.2f} and" if game.lower <= game.upper + 1e-9 else "At most"
        bounds = f"{lower} {game.upper:.2f} bits a character, from {game.characters:,} characters."
        print("\n" * (model is None) + Table("", ["Found at guess", "Share"], rows, bounds).as_text())
    if as_json:
        print_json(game._asdict())


class _Person:
    def __init__(self, symbols: set[str], lowercase: bool) -> None:
        self._symbols, self._lowercase = symbols, lowercase

    def guess(self, before: str, wrong: str) -> str:
        """A key that the text does not have is no guess."""
        print(
            f" no ({escape_control_characters(wrong[-1])})" if wrong else f"\n{escape_control_characters(before)}_",
            end="",
            flush=True,
        )
        while key := self._key():
            if (key := key.lower() if self._lowercase else key) in self._symbols:
                return key
        return ""

    def _key(self) -> str:
        try:
            return typer.getchar()[:1].replace("\r", "\n") if sys.stdin.isatty() else sys.stdin.read(1)
        except EOFError:
            return ""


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

    more, overrides = split_overrides(rest)
    procedure = validate_flags(
        taylor.ClozeSettings, every=every, offset=offset, seed=seed, pieces=pieces, max_words=max_words
    )
    with show_logs(as_json):
        passages = with_model(
            model, step, lambda source: taylor.score_cloze(source, [*data, *more], overrides, procedure)
        )
        rows = [
            [one.name, f"{one.words:,}", f"{one.cloze:.1f}%", f"{one.flesch:.1f}", f"{one.dale_chall:.1f}"]
            for one in passages
        ]
        note = "Higher is easier, except in Dale-Chall. Both formulas are for English."
        print(Table("", ["Passage", "Words", "Cloze", "Flesch", "Dale-Chall"], rows, note).as_text())
    if as_json:
        print_json([one._asdict() for one in passages])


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
    from blankverse.baselines.dispatch import load_vectors
    from blankverse.checkpoint.loader import with_model

    with show_logs(as_json):
        nearest = with_model(run, step, load_vectors).neighbours(words, minus or (), top)
        print_metrics({escape_control_characters(word): cosine for word, cosine in nearest.items()})
    if as_json:
        print_json(nearest)
