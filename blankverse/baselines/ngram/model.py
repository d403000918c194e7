"""An n-gram model in back-off form, which holds any interpolated model exactly.

The n-grams of one order are a sorted array of keys. A key is the place of the n-gram's history among those of the order
below, times the number of ids, plus its last id. So a history's followers are one slice, and scoring a text takes one
search for each order.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from blankverse.data_pipeline.tokenizers.tokenizer import Ids, Tokenizer

ABSENT = -1
LAST_KEY = np.iinfo(np.int64).max
"""It ends each order, with a back-off of 1. A search then never runs off the end, and `ABSENT` is its place."""


class NgramTable(NamedTuple):
    keys: Int[np.ndarray, " ngrams+1"]
    log_chances: Float[np.ndarray, " ngrams+1"]
    log_backoffs: Float[np.ndarray, " _"]
    """As a history, each n-gram's factor on the order below, for the ids that never followed it. The top has none."""

    def find(self, keys: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        places = np.searchsorted(self.keys, keys)
        return np.where(self.keys[places] == keys, places, ABSENT)


@dataclass(frozen=True)
class Ngrams:
    """The id after the tokenizer's last stands for a document's start, since a tokenizer's BOS may also be its EOS."""

    orders: Sequence[NgramTable]
    tokenizer: Tokenizer

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], order: int, tokenizer: Tokenizer) -> "Ngrams":
        orders = [NgramTable(*(arrays[f"{n}.{name}"] for name in NgramTable._fields)) for n in range(1, order + 1)]
        return cls(orders, tokenizer)

    def arrays(self) -> dict[str, np.ndarray]:
        return {f"{n}.{name}": array for n, one in enumerate(self.orders, 1) for name, array in one._asdict().items()}

    @property
    def start(self) -> int:
        return len(self.tokenizer)

    def log_chances(self, text: Ids) -> Float[np.ndarray, " predicted"]:
        """Of each id in a `framed` text but the starts."""
        places, log_chances = text.astype(np.int64), self.orders[0].log_chances[text].astype(float)
        for lower, order in itertools.pairwise(self.orders):
            histories = histories_of(places, text, self.start)
            places = order.find(histories * (self.start + 1) + text)
            backed_off = log_chances + lower.log_backoffs[histories]
            log_chances = np.where(places == ABSENT, backed_off, order.log_chances[places])
        return log_chances[text != self.start]

    def next_log_chances(self, document: Sequence[int] | Ids) -> Float[np.ndarray, " vocab"]:
        """Of every id, after the beginning of a document."""
        history, base = [self.start, *map(int, document[-len(self.orders) :])], self.start + 1
        log_chances = self.orders[0].log_chances[: self.start].astype(float)
        for length, (lower, order) in enumerate(itertools.pairwise(self.orders), 1):
            place = self._place_of(history[-length:]) if length <= len(history) else ABSENT
            if place == ABSENT:
                break
            followers = slice(*np.searchsorted(order.keys, [place * base, (place + 1) * base]))
            log_chances += lower.log_backoffs[place]
            log_chances[order.keys[followers] % base] = order.log_chances[followers]
        return log_chances

    def _place_of(self, ngram: Sequence[int]) -> int:
        place = 0
        for order, index in zip(self.orders, ngram, strict=False):
            place = int(order.find(np.array(place * (self.start + 1) + index)))
        return place


def histories_of(places: Int[np.ndarray, " tokens"], text: Ids, start: int) -> Int[np.ndarray, " tokens"]:
    """Given the n-gram that ends at each position, the one that ends before it in the same document."""
    return np.where(text == start, np.int64(ABSENT), np.roll(places, 1))


def framed(
    ids: Ids, lengths: Sequence[int] | np.ndarray, tokenizer: Tokenizer, *, ends: bool | np.ndarray = True
) -> Ids:
    """Documents of those lengths end to end, each after a start and, where `ends` is true, before an EOS."""
    stops = np.cumsum(lengths, dtype=np.intp)
    places, marks = np.stack([stops - lengths, stops], 1), np.tile([len(tokenizer), tokenizer["eos"]], (len(stops), 1))
    is_marked = np.ones(places.shape, bool)
    is_marked[:, 1] = ends
    return np.insert(ids.astype(np.int32), places[is_marked], marks[is_marked])


def predicted_ids(tokenizer: Tokenizer) -> Ids:
    """What a text can hold. Other special tokens get no chance."""
    special = [index for name in ("eos", "unk") if (index := tokenizer.find(name)) is not None]
    return np.union1d(tokenizer.ordinary_ids, special).astype(np.int32)
