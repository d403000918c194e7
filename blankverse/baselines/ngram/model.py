"""An n-gram model in backoff form, which represents any interpolated model exactly.

The n-grams of one order are a sorted array of keys. A key is the index of the n-gram's history in the order below,
times the number of ids, plus its last id. A history's continuations are therefore one slice, and scoring a text takes
one binary search per order.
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
"""A sentinel that ends each order, with a backoff weight of 1. No search runs past it, and its index is `ABSENT`."""
_STORED_NAMES = ("keys", "log_chances", "log_backoffs")
"""The names of an `NgramTable`'s arrays in a checkpoint."""


class NgramTable(NamedTuple):
    """The n-grams of one order."""

    keys: Int[np.ndarray, " ngrams+1"]
    log_probs: Float[np.ndarray, " ngrams+1"]
    log_backoffs: Float[np.ndarray, " _"]
    """Each n-gram's backoff weight as a history, for the ids that never followed it. The highest order has none."""

    def find(self, keys: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        indices = np.searchsorted(self.keys, keys)
        return np.where(self.keys[indices] == keys, indices, ABSENT)


@dataclass(frozen=True)
class Ngrams:
    """An n-gram model. An extra id marks a document's start, since a tokenizer's BOS may also be its EOS."""

    orders: Sequence[NgramTable]
    tokenizer: Tokenizer

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], order: int, tokenizer: Tokenizer) -> "Ngrams":
        orders = [NgramTable(*(arrays[f"{n}.{name}"] for name in _STORED_NAMES)) for n in range(1, order + 1)]
        return cls(orders, tokenizer)

    def arrays(self) -> dict[str, np.ndarray]:
        return {
            f"{n}.{name}": array
            for n, table in enumerate(self.orders, 1)
            for name, array in zip(_STORED_NAMES, table, strict=True)
        }

    @property
    def start(self) -> int:
        return len(self.tokenizer)

    def log_probs(self, text: Ids) -> Float[np.ndarray, " predicted"]:
        """Return the log-probability of each id in a text from `frame_documents`, except the start markers."""
        indices, log_probs = text.astype(np.int64), self.orders[0].log_probs[text].astype(float)
        for lower, order in itertools.pairwise(self.orders):
            histories = find_histories(indices, text, self.start)
            indices = order.find(histories * (self.start + 1) + text)
            backed_off = log_probs + lower.log_backoffs[histories]
            log_probs = np.where(indices == ABSENT, backed_off, order.log_probs[indices])
        return log_probs[text != self.start]

    def next_log_probs(self, document: Sequence[int] | Ids) -> Float[np.ndarray, " vocab"]:
        """Return the log-probability of every id as the next token of a document."""
        history, base = [self.start, *map(int, document[-len(self.orders) :])], self.start + 1
        log_probs = self.orders[0].log_probs[: self.start].astype(float)
        for length, (lower, order) in enumerate(itertools.pairwise(self.orders), 1):
            index = self._find_ngram(history[-length:]) if length <= len(history) else ABSENT
            if index == ABSENT:
                break
            followers = slice(*np.searchsorted(order.keys, [index * base, (index + 1) * base]))
            log_probs += lower.log_backoffs[index]
            log_probs[order.keys[followers] % base] = order.log_probs[followers]
        return log_probs

    def _find_ngram(self, ngram: Sequence[int]) -> int:
        index = 0
        for order, token in zip(self.orders, ngram, strict=False):
            index = int(order.find(np.array(index * (self.start + 1) + token)))
        return index


def find_histories(indices: Int[np.ndarray, " tokens"], text: Ids, start: int) -> Int[np.ndarray, " tokens"]:
    """Given the n-gram that ends at each position, return the one that ends just before it in the same document."""
    return np.where(text == start, np.int64(ABSENT), np.roll(indices, 1))


def frame_documents(
    ids: Ids, lengths: Sequence[int] | np.ndarray, tokenizer: Tokenizer, *, ends: bool | np.ndarray = True
) -> Ids:
    """Insert a start marker before each of the concatenated documents and, where `ends` is true, an EOS after it."""
    stops = np.cumsum(lengths, dtype=np.intp)
    indices = np.stack([stops - lengths, stops], 1)
    markers = np.tile([len(tokenizer), tokenizer["eos"]], (len(stops), 1))
    is_marked = np.ones(indices.shape, bool)
    is_marked[:, 1] = ends
    return np.insert(ids.astype(np.int32), indices[is_marked], markers[is_marked])


def list_predicted_ids(tokenizer: Tokenizer) -> Ids:
    """Return the ids that can occur in a text. The other special tokens get probability zero."""
    special = [index for name in ("eos", "unk") if (index := tokenizer.find(name)) is not None]
    return np.union1d(tokenizer.ordinary_ids, special).astype(np.int32)
