"""The commands for the historical baselines: `ladder`, `guess`, `cloze` and `neighbours`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from blankverse.cli.arguments import AsJson, Data, Model, Overrides, Step, split_overrides
from blankverse.cli.output import print_json, print_metrics, show_logs
from blankverse.configs.validation import validate_flags
from blankverse.display import Table, escape_control_characters
from blankverse.errors import UserError, refuse_flags
from blankverse.storage.files import check_writable, write_file

Alphabet = Annotated[
    Literal["letters", "characters"],
    typer.Option(help="Reduce the text to Shannon's 26 letters and space, or keep it."),
]
Texts = Annotated[
    list[str], typer.Argument(metavar="FILES... [KEY=VALUE]...", help="Text files, and settings such as data.encoding.")
]
HeldOut = Annotated[
    int | None,
    typer.Option(
        min=1, metavar="N", help="Characters to score, from a run's holdout or the end. Default: up to 20,000."
    ),
]

_CONTEXT_CHARACTERS = 100  # As in Shannon's experiment.


def ladder(
    files: Texts,
    model: Annotated[
        list[str] | None, typer.Option("--model", metavar="MODEL", help="A causal or n-gram model. Can be repeated.")
    ] = None,
    alphabet: Alphabet = "letters",
    held_out: HeldOut = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE.svg", help="Also plot the results.")] = None,
    as_json: AsJson = False,
) -> None:
    """Compute a text's bits per character. The models are uniform, unigram, bigram, trigram and any of your own.

    Example: blankverse ladder 'books/*.txt' --model openai-community/gpt2 --plot ladder.svg
    """
    from blankverse.baselines.readability.ladder import ScoredText, compute_ladder, make_table
    from blankverse.evaluation import plots

    names, overrides = split_overrides(files)
    if plot is not None:
        if plot.suffix.lower() != ".svg":
            raise UserError(f"--plot {plot} must be an SVG file. End its name in .svg.")
        check_writable(plot, "--plot", plots.SIGNATURE, names)
    with show_logs(as_json):
        text = ScoredText.read(names, overrides, alphabet, held_out, model or ())
        rungs = compute_ladder(text, model or ())
        print(make_table(rungs, text).as_text())
        if plot is not None:
            write_file(plot, plots.plot_bars("bits per character", {rung.name: rung.bits for rung in rungs}))
    if as_json:
        sizes = {"characters": len(text.whole), "held_out": text.num_scored}
        print_json(sizes | {"rungs": [rung._asdict() for rung in rungs]})


def guess(
    files: Texts,
    model: Annotated[
        str | None, typer.Option("--model", metavar="MODEL", help="A character-level model to play. Default: you play.")
    ] = None,
    alphabet: Alphabet = "letters",
    held_out: HeldOut = None,
    rounds: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The number of characters that you guess. Default: 100.")
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, metavar="N", help="The random seed for the positions that you guess.")
    ] = 0,
    as_json: AsJson = False,
) -> None:
    """Play Shannon's game: guess each next character until correct. The guess counts bound the text's entropy.

    Example: blankverse guess book.txt
    """
    import numpy as np

    from blankverse.baselines.readability.ladder import ScoredText, play_with_model
    from blankverse.baselines.readability.shannon import GameResult, play
    from blankverse.checkpoint.loader import with_model

    names, overrides = split_overrides(files)
    if model is None:
        refuse_flags("a person guesses at positions throughout the text", held_out=held_out)
    else:
        refuse_flags("a model guesses every character of --held-out", rounds=rounds, seed=seed)
    with show_logs(as_json):
        text = ScoredText.read(names, overrides, alphabet, held_out, [] if model is None else [model])
        if model is not None:
            game = with_model(model, None, lambda source: play_with_model(source, text))
        else:
            print("Type the next character until it is right. Ctrl-D ends the game.")
            person = _Person(set(text.whole), lowercase=alphabet == "letters")
            first = min(_CONTEXT_CHARACTERS, len(text.whole) // 2)
            positions = np.random.default_rng(seed).integers(first, len(text.whole), rounds or 100)
            if not (guesses := list(play(text.whole, positions, _CONTEXT_CHARACTERS, person.guess))):
                raise UserError("no character was guessed, so there are no bounds. Play a round, or give a --model.")
            game = GameResult.of(np.array(guesses))
            print()
        rows = [[str(tries), f"{fraction:.1%}"] for tries, fraction in enumerate(game.shares, 1) if fraction]
        # With few rounds, later guesses can be more frequent than earlier ones, which invalidates the lower bound.
        lower = f"Between {game.lower:.2f} and" if game.lower <= game.upper + 1e-9 else "At most"
        bounds = f"{lower} {game.upper:.2f} bits per character, from {game.characters:,} characters."
        print(Table("", ["Found at guess", "Fraction"], rows, bounds).as_text())
    if as_json:
        print_json(game._asdict())


class _Person:
    """A player who types guesses at the terminal."""

    def __init__(self, symbols: set[str], lowercase: bool) -> None:
        self._symbols, self._lowercase = symbols, lowercase

    def guess(self, before: str, wrong: str) -> str:
        """Show the context or the last wrong guess, and read a guess. Keys that are not in the text are ignored."""
        if wrong:
            print(f" no ({escape_control_characters(wrong[-1])})", end="", flush=True)
        else:
            print(f"\n{escape_control_characters(before)}_", end="", flush=True)
        while key := self._read_key():
            if (key := key.lower() if self._lowercase else key) in self._symbols:
                return key
        return ""

    def _read_key(self) -> str:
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
        int | None, typer.Option(metavar="K", help="Start deleting at word K, from 0. Default: all N offsets.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Delete words at random, with this seed.")] = None,
    pieces: Annotated[int, typer.Option(metavar="N", help="The maximum number of tokens in an answer.")] = 3,
    max_words: Annotated[int, typer.Option(metavar="N", help="Use only the first N words of each passage.")] = 500,
    step: Step = None,
    as_json: AsJson = False,
) -> None:
    """Score readability with a masked LM's cloze test. Flesch and Dale-Chall scores are shown for comparison.

    Example: blankverse cloze google-bert/bert-base-uncased --data passages/*.txt
    """
    from blankverse.baselines.readability.cloze import ClozeSettings, score_cloze
    from blankverse.checkpoint.loader import with_model

    files, overrides = split_overrides(rest, data)
    settings = validate_flags(ClozeSettings, every=every, offset=offset, seed=seed, pieces=pieces, max_words=max_words)
    with show_logs(as_json):
        passages = with_model(model, step, lambda source: score_cloze(source, files, overrides, settings))
        rows = [
            [one.name, f"{one.words:,}", f"{one.cloze:.1f}%", f"{one.flesch:.1f}", f"{one.dale_chall:.1f}"]
            for one in passages
        ]
        note = "Higher is easier, except in Dale-Chall. Both formulas are for English."
        print(Table("", ["Passage", "Words", "Cloze", "Flesch", "Dale-Chall"], rows, note).as_text())
    if as_json:
        print_json([one._asdict() for one in passages])


def neighbours(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A cbow or skipgram run.")],
    words: Annotated[list[str], typer.Argument(metavar="WORDS...", help="The words whose vectors are added.")],
    minus: Annotated[
        list[str] | None, typer.Option(metavar="WORD", help="Subtract this word's vector. Can be repeated.")
    ] = None,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="The number of words to show.")] = 10,
    step: Step = None,
    as_json: AsJson = False,
) -> None:
    """List a word's nearest neighbors, or solve an analogy. Words are ranked by cosine similarity.

    Example: blankverse neighbours runs/skipgram king woman --minus man
    """
    from blankverse.baselines.dispatch import load_vectors
    from blankverse.checkpoint.loader import with_model

    with show_logs(as_json):
        nearest = with_model(run, step, load_vectors).neighbours(words, minus or (), top)
        print_metrics({escape_control_characters(word): cosine for word, cosine in nearest.items()})
    if as_json:
        print_json(nearest)
