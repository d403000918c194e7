"""Packed rows of CLS A SEP B SEP, in which B follows A, comes from another document, or precedes A.

A sentence task is worthless if the form of a pair reveals its label. So a B from another document is as long as the one
that it replaces, or as close as whole sentences allow, and ends inside a sentence only if that one did. When the task
is the order, a sentence fragment at a row's edge is dropped, or failing that its partner is cut in the same way.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from blankverse.data_pipeline.batches import HostBatch
from blankverse.data_pipeline.rows import RawRows
from blankverse.data_pipeline.tokenizers.tokenizer import Ids
from blankverse.data_pipeline.tokenizers.words import Words
from blankverse.objectives.packing import FramedRows, list_columns, pack, ranges

SPECIAL_TOKENS = 3
MIN_PAIR_LENGTH = SPECIAL_TOKENS + 2

SEARCH_MARGIN = 256
"""The number of tokens of other text, beyond a row's width, that are searched for sentences of the right length."""


class _Draws(NamedTuple):
    cut: float
    label: float
    elsewhere: float
    first_trim: float
    second_trim: float


@dataclass
class _Pair:
    row: int
    segment: int
    draws: _Draws
    first: Ids
    second: Ids
    """Empty for a lone sentence, which has no label."""
    is_cut: bool = False
    """Whether `second` ends inside a sentence."""
    label: int = 0
    negative_length: int = 0
    """The target length of the text from another document that will become `second`, or 0."""

    def __len__(self) -> int:
        second = self.negative_length or len(self.second)
        return len(self.first) + second + SPECIAL_TOKENS - (not second)


@dataclass(frozen=True)
class PairMaker:
    """Makes the sentence pairs of a batch."""

    length: int
    special_ids: tuple[int, int, int]
    """CLS, SEP and the filler."""
    single_sentences: bool
    short_probability: float
    negatives: Literal["elsewhere", "swapped"] = "elsewhere"
    negative_probability: float = 0.0
    lone_negatives: bool = False
    words: Words | None = None
    """If given, the whitespace around each text is normalized."""

    def __call__(self, rows: RawRows) -> tuple[FramedRows, HostBatch]:
        """Return the paired rows, and the fields that give their token types and their labels."""
        draws = rows.uniform("pairs", (self.length // 3 + 1) * len(_Draws._fields))
        texts, pairs = np.stack(rows.texts(), axis=1).tolist(), []
        for row, row_texts in itertools.groupby(texts, lambda text: text[0]):
            row_draws = (_Draws(*values) for values in itertools.cycle(draws[row].reshape(-1, len(_Draws._fields))))
            pairs += self._pair_row(rows, row, [text[1:] for text in row_texts], row_draws)
        self._fill_negatives(rows, [pair for pair in pairs if pair.negative_length])
        if self.words is not None:
            for pair in (pair for pair in pairs if len(pair.second)):
                pair.first = _normalize_spacing(pair.first, self.words)
                pair.second = _normalize_spacing(pair.second, self.words)
        kept = sum(len(pair.first) + len(pair.second) * (not pair.negative_length) for pair in pairs)
        return self._lay_out(len(rows), pairs, int(np.count_nonzero(rows.is_text)) - kept)

    def _pair_row(self, rows: RawRows, row: int, texts: list[list[int]], draws: Iterator[_Draws]) -> list[_Pair]:
        spare = self.length - sum(length + SPECIAL_TOKENS for _, length in texts)
        pairs: list[_Pair] = []
        for start, length in texts:
            inner = start + 1 + np.flatnonzero(rows.sentence_starts[row, start + 1 : start + length])
            chunks = self._split_chunks([start, *inner.tolist(), start + length], next(draws), spare)
            spare -= SPECIAL_TOKENS * (len(chunks) - 1)
            is_cut = bool(rows.is_cut[row]) and start == texts[-1][0]
            for chunk in chunks:
                pairs.append(self._make_pair(rows, row, chunk, next(draws), is_cut and chunk is chunks[-1]))
        while sum(map(len, pairs)) > self.length:
            pairs.pop()
        if self.lone_negatives:
            self._pair_lone_sentences(pairs)
        return pairs

    def _split_chunks(self, bounds: list[int], draws: _Draws, spare: int) -> list[list[int]]:
        """Split a text into one chunk for each pair. Bounds are the starts of sentences and the end of the last."""
        if self.single_sentences:
            return [bounds[at : at + 3] for at in range(0, len(bounds) - 1, 2)]
        if len(bounds) > 4 and spare >= SPECIAL_TOKENS and draws.label < self.short_probability:
            at = 2 + int(draws.cut * (len(bounds) - 4))
            return [bounds[: at + 1], bounds[at:]]
        return [bounds]

    def _make_pair(self, rows: RawRows, row: int, bounds: list[int], draws: _Draws, is_cut: bool) -> _Pair:
        tokens = rows.tokens[row]
        segment = rows.segments[row, bounds[0]]
        is_whole = rows.sentence_starts[row, bounds[0]]
        if self.negatives == "swapped" and is_cut and len(bounds) > 3:
            bounds, is_cut = bounds[:-1], False
        if self.negatives == "swapped" and not is_whole and len(bounds) > 3:
            bounds, is_whole = bounds[1:], True
        # A sentence fragment at a row's edge is not a text by itself, unless there is no other choice.
        cuts = range(1, len(bounds) - 1)
        cuts = cuts[not is_whole : len(cuts) - is_cut] or cuts or range(1, 2)
        at = cuts[int(draws.cut * len(cuts))]
        pair = _Pair(row, segment, draws, tokens[bounds[0] : bounds[at]], tokens[bounds[at] : bounds[-1]], is_cut)
        if len(bounds) == 2:
            return pair
        if self.negatives == "swapped" and is_cut:
            pair.first = pair.first[: len(pair.first) - _trim_length(draws.first_trim, bounds[at] - bounds[at - 1])]
        if self.negatives == "swapped" and not is_whole:
            pair.second = pair.second[_trim_length(draws.second_trim, bounds[at + 1] - bounds[at]) :]
        pair.label = int(draws.label < self.negative_probability)
        if pair.label and self.negatives == "swapped":
            pair.first, pair.second = pair.second, pair.first
        elif pair.label:
            pair.negative_length, pair.second = len(pair.second), pair.second[:0]
        return pair

    def _pair_lone_sentences(self, pairs: list[_Pair]) -> None:
        """Give each lone sentence a negative B. As in BERT, they split the spare room, and the longer text is cut."""
        lone = [pair for pair in pairs if not (pair.negative_length or len(pair.second))]
        spare = self.length - sum(map(len, pairs))
        for pair in lone:
            room = len(pair.first) + spare // len(lone) - 1
            if room > 1:
                pair.negative_length, pair.label = max(room - len(pair.first), room // 2), 1
                pair.first = pair.first[: room - pair.negative_length]

    def _fill_negatives(self, rows: RawRows, pairs: list[_Pair]) -> None:
        if not pairs:
            return
        pair_rows, segments = np.array([(pair.row, pair.segment) for pair in pairs]).T
        draws = np.array([pair.draws.elsewhere for pair in pairs])
        other = rows.other_text(pair_rows, segments, draws, self.length + SEARCH_MARGIN)
        for pair, tokens, is_text, opens in zip(pairs, other.tokens, other.is_text, other.sentence_starts, strict=True):
            pair.second = tokens[self._best_fit(is_text, opens, pair)]

    def _best_fit(self, is_text: np.ndarray, opens: np.ndarray, pair: _Pair) -> slice:
        """Return the longest run of sentences within one document that fits the pair."""
        starts = np.flatnonzero(opens) if opens.any() else np.flatnonzero(is_text)[:1]
        breaks, edges = np.flatnonzero(np.append(~is_text, True)), np.append(0, np.flatnonzero(opens | ~is_text))
        stops = np.minimum(starts + pair.negative_length, breaks[np.searchsorted(breaks, starts)])
        if self.single_sentences:
            stops = np.minimum(stops, np.append(edges, len(opens))[np.searchsorted(edges, starts, "right")])
        whole = edges[np.searchsorted(edges, stops, "right") - 1]
        stops = whole if not pair.is_cut and (whole > starts).any() else stops
        best = (stops - starts).argmax()
        return slice(starts[best], stops[best])

    def _lay_out(self, count: int, pairs: list[_Pair], dropped: int) -> tuple[FramedRows, HostBatch]:
        cls, sep, filler = self.special_ids
        shape = (count, self.length)
        described = [(pair.row, len(pair.first), len(pair.second), pair.label) for pair in pairs]
        rows, firsts, seconds, labels = np.array(described, np.intp).reshape(-1, 4).T
        has_second = seconds > 0
        segments, starts = pack(shape, rows, firsts + seconds + 2 + has_second)
        is_text, types, is_labeled = np.zeros(shape, bool), np.zeros(shape, np.int32), np.zeros(shape, bool)
        is_text.ravel()[ranges(starts + 1, firsts)] = is_text.ravel()[ranges(starts + firsts + 2, seconds)] = True
        types.ravel()[ranges(starts + firsts + 2, seconds + has_second)] = 1
        ids = np.where(segments > 0, sep, filler).astype(np.int32)
        ids.ravel()[starts] = cls
        ids[is_text] = np.concatenate([ids[0, :0], *(text for pair in pairs for text in (pair.first, pair.second))])
        is_labeled.ravel()[starts[has_second]] = True
        columns, scored = list_columns(is_labeled, self.length // MIN_PAIR_LENGTH)
        pair_labels = np.zeros_like(columns)
        pair_labels[scored] = labels[has_second]
        arrays = {"types": types, "pair_starts": columns, "pair_labels": pair_labels, "pair_scored": scored}
        return FramedRows(ids, segments, is_text), HostBatch(arrays, {"dropped_tokens": dropped})


def _normalize_spacing(text: Ids, words: Words) -> Ids:
    """Even out the whitespace at a text's ends, which would reveal that it opens or closes its document."""
    start, stop = 0, len(text)
    while stop - start > 1 and text.item(stop - 1) in words.blanks:
        stop -= 1
    while stop - start > 1 and text.item(start) in words.blanks:
        start += 1
    text = text[start:stop].copy()
    text[0] = words.spaced.get(text.item(0), text.item(0))
    return text


def _trim_length(draw: float, length: int) -> int:
    """Draw how many of a sentence's tokens to remove, which is never all of them."""
    return min(1 + int(draw * (length - 1)), length - 1)
