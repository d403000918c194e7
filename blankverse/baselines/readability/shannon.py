"""Shannon's two measures of a language (1951): n-gram entropies, and bounds from a game of guesses."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from scipy.stats import entropy

from blankverse.baselines.ngram.counts import count
from blankverse.data_pipeline.tokenizers.tokenizer import Ids


def compute_entropies(symbols: Ids, size: int, order: int) -> list[float]:
    """F0 to F(order), in bits: of a symbol given the N - 1 before it, by the text's own counts."""
    bits = [math.log2(size)]
    for keys, counts, _ in count(np.append(size, symbols).astype(np.int32), order, size):
        bits.append(float(entropy(counts, base=2) - entropy(np.bincount(keys // (size + 1), counts), base=2)))
    return bits


class GameResult(NamedTuple):
    characters: int
    shares: list[float]
    """Of the characters that were found at the first guess, at the second, and so on."""
    lower: float
    """In bits. It holds only for an ideal guesser, whose shares never rise."""
    upper: float

    @classmethod
    def of(cls, guesses: Int[np.ndarray, " characters"]) -> "GameResult":
        shares = np.bincount(guesses)[1:] / len(guesses)
        tries = np.arange(1, len(shares) + 1)
        lower = np.sum(tries * -np.diff(shares, append=0) * np.log2(tries))
        return cls(len(guesses), shares.tolist(), float(lower), float(entropy(shares, base=2)))


def play(
    text: str, places: Int[np.ndarray, " rounds"], context: int, guess: Callable[[str, str], str]
) -> Iterator[int]:
    """The guesses that each place takes. `guess` gets the text before it and the wrong guesses so far; "" gives up."""
    for place in places:
        wrong = ""
        while (symbol := guess(text[max(0, place - context) : place], wrong)) != text[place]:
            if not symbol:
                return
            wrong += symbol * (symbol not in wrong)
        yield len(wrong) + 1
