"""Shannon's two measures of a language (1951): n-gram entropies, and bounds from a guessing game."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from scipy.stats import entropy

from blankverse.baselines.ngram.counts import count_ngrams
from blankverse.data_pipeline.tokenizers.tokenizer import Ids


def compute_entropies(symbols: Ids, size: int, order: int) -> list[float]:
    """Return F0 to F(order) in bits: the empirical entropy of a symbol given the N - 1 symbols before it."""
    bits = [math.log2(size)]
    for keys, counts, _ in count_ngrams(np.append(size, symbols).astype(np.int32), order, size):
        bits.append(float(entropy(counts, base=2) - entropy(np.bincount(keys // (size + 1), counts), base=2)))
    return bits


class GameResult(NamedTuple):
    """The outcome of the guessing game, with Shannon's bounds on the entropy in bits."""

    characters: int
    shares: list[float]
    """The fraction of characters that were found at the first guess, at the second, and so on."""
    lower: float
    """The lower bound. It holds only for an ideal guesser, whose fractions never increase."""
    upper: float

    @classmethod
    def of(cls, guesses: Int[np.ndarray, " characters"]) -> "GameResult":
        shares = np.bincount(guesses)[1:] / len(guesses)
        tries = np.arange(1, len(shares) + 1)
        lower = np.sum(tries * -np.diff(shares, append=0) * np.log2(tries))
        return cls(len(guesses), shares.tolist(), float(lower), float(entropy(shares, base=2)))


def play(
    text: str, positions: Int[np.ndarray, " rounds"], context: int, guess: Callable[[str, str], str]
) -> Iterator[int]:
    """Yield the number of guesses that each position takes.

    `guess` is called with the preceding text and the wrong guesses so far, and returns "" to end the game.
    """
    for position in positions:
        wrong = ""
        while (symbol := guess(text[max(0, position - context) : position], wrong)) != text[position]:
            if not symbol:
                return
            if symbol not in wrong:
                wrong += symbol
        yield len(wrong) + 1
