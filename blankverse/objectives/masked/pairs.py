"""Packed rows of CLS A SEP B SEP, in which B follows A, comes from another document, or comes before it.

A sentence task is worthless if its label shows in the form of a pair. So a B from elsewhere is as long as the one that
it replaces, or as near as whole sentences come, and it stops inside a sentence only if that one did. And where the
order is in question, the stub of a sentence at a row's edge is left out, or failing that its partner is cut likewise.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from blankverse.data_pipeline.rows import RawRows
from blankverse.data_pipeline.tokenizers.tokenizer import Ids
from blankverse.data_pipeline.tokenizers.words import Words
from blankverse.objectives.packing import FramedRows, Rows, list_columns, pack, ranges

SPECIAL_TOKENS = 3
SHORTEST = SPECIAL_TOKENS + 2

SEARCHED = 256
"""Tokens of other text, beyond a row's width, in which to look for sentences of the right length."""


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
    """`second` stops inside a sentence."""
    label: int = 0
    wanted: int = 0
    """The length of the text from another document that is to be `second`."""

    def __len__(self) -> int:
        second = self.wanted or len(self.second)
        return len(self.first) + second + SPECIAL_TOKENS - (not second)


class Pairs(NamedTuple):
    framed: FramedRows
    types: Rows
    starts: Int[np.ndarray, "rows pairs"]
    labels: Int[np.ndarray, "rows pairs"]
    scored: Bool[np.ndarray, "rows pairs"]
    dropped_tokens: int


@dataclass(frozen=True)
class PairMaker:
    length: int
    special_ids: tuple[int, int, int]
    """CLS, SEP and the filler."""
    single_sentences: bool
    short_share: float
    negatives: Literal["elsewhere", "swapped"] = "elsewhere"
    negative_share: float = 0.0
    lone_negatives: bool = False
    words: Words | None = None
    """With these, the spacing round each text is evened out."""

    def __call__(self, rows: RawRows) -> Pairs:
        draws = rows.uniform("pairs", (self.length // 3 + 1) * len(_Draws._fields))
        texts, pairs = np.stack(rows.texts(), axis=1).tolist(), []
        for row, own in itertools.groupby(texts, lambda text: text[0]):
            own_draws = itertools.cycle(draws[row].reshape(-1, len(_Draws._fields)))
            pairs += self._row(rows, row, [text[1:] for text in own], (_Draws(*one) for one in own_draws))
        self._borrow(rows, [pair for pair in pairs if pair.wanted])
        if self.words is not None:
            for pair in (pair for pair in pairs if len(pair.second)):
                pair.first, pair.second = _evened(pair.first, self.words), _evened(pair.second, self.words)
        kept = sum(len(pair.first) + len(pair.second) * (not pair.wanted) for pair in pairs)
        return self._laid_out(len(rows), pairs, int(np.count_nonzero(rows.is_text)) - kept)

    def _row(self, rows: RawRows, row: int, texts: list[list[int]], draws: Iterator[_Draws]) -> list[_Pair]:
        spare, pairs = self.length - sum(length + SPECIAL_TOKENS for _, length in texts), []
        for start, length in texts:
            inner = start + 1 + np.flatnonzero(rows.sentence_starts[row, start + 1 : start + length])
            chunks = self._chunks([start, *inner.tolist(), start + length], next(draws), spare)
            spare -= SPECIAL_TOKENS * (len(chunks) - 1)
            is_cut = bool(rows.is_cut[row]) and start == texts[-1][0]
            pairs += [self._pair(rows, row, one, next(draws), is_cut and one is chunks[-1]) for one in chunks]
        while sum(map(len, pairs)) > self.length:
            pairs.pop()
        if self.lone_negatives:
            self._partner_the_lone(pairs)
        return pairs

    def _chunks(self, bounds: list[int], draws: _Draws, spare: int) -> list[list[int]]:
        """`bounds` has where each sentence starts and the last ends, and so has each chunk."""
        if self.single_sentences:
            return [bounds[at : at + 3] for at in range(0, len(bounds) - 1, 2)]
        if len(bounds) > 4 and spare >= SPECIAL_TOKENS and draws.label < self.short_share:
            at = 2 + int(draws.cut * (len(bounds) - 4))
            return [bounds[: at + 1], bounds[at:]]
        return [bounds]

    def _pair(self, rows: RawRows, row: int, bounds: list[int], draws: _Draws, is_cut: bool) -> _Pair:
        tokens, segment, is_whole = (
            rows.tokens[row],
            rows.segments[row, bounds[0]],
            rows.sentence_starts[row, bounds[0]],
        )
        if self.negatives == "swapped" and is_cut and len(bounds) > 3:
            bounds, is_cut = bounds[:-1], False
        if self.negatives == "swapped" and not is_whole and len(bounds) > 3:
            bounds, is_whole = bounds[1:], True
        # The stub of a sentence at a row's edge is not a text by itself, unless nothing else can be.
        cuts = range(1, len(bounds) - 1)
        cuts = cuts[not is_whole : len(cuts) - is_cut] or cuts or range(1, 2)
        at = cuts[int(draws.cut * len(cuts))]
        pair = _Pair(row, segment, draws, tokens[bounds[0] : bounds[at]], tokens[bounds[at] : bounds[-1]], is_cut)
        if len(bounds) == 2:
            return pair
        if self.negatives == "swapped" and is_cut:
            pair.first = pair.first[: len(pair.first) - _part(draws.first_trim, bounds[at] - bounds[at - 1])]
        if self.negatives == "swapped" and not is_whole:
            pair.second = pair.second[_part(draws.second_trim, bounds[at + 1] - bounds[at]) :]
        pair.label = int(draws.label < self.negative_share)
        if pair.label and self.negatives == "swapped":
            pair.first, pair.second = pair.second, pair.first
        elif pair.label:
            pair.wanted, pair.second = len(pair.second), pair.second[:0]
        return pair

    def _partner_the_lone(self, pairs: list[_Pair]) -> None:
        """As BERT does, they share the room that is left, and the longer text of a pair gives way."""
        lone = [pair for pair in pairs if not (pair.wanted or len(pair.second))]
        spare = self.length - sum(map(len, pairs))
        for pair in lone:
            room = len(pair.first) + spare // len(lone) - 1
            if room > 1:
                pair.wanted, pair.label = max(room - len(pair.first), room // 2), 1
                pair.first = pair.first[: room - pair.wanted]

    def _borrow(self, rows: RawRows, pairs: list[_Pair]) -> None:
        if not pairs:
            return
        asking, segments = np.array([(pair.row, pair.segment) for pair in pairs]).T
        draws = np.array([pair.draws.elsewhere for pair in pairs])
        other = rows.other_text(asking, segments, draws, self.length + SEARCHED)
        for pair, tokens, is_text, opens in zip(pairs, other.tokens, other.is_text, other.sentence_starts, strict=True):
            pair.second = tokens[self._nearest(is_text, opens, pair)]

    def _nearest(self, is_text: np.ndarray, opens: np.ndarray, pair: _Pair) -> slice:
        """Of the runs of sentences in one document, the longest that fits."""
        starts = np.flatnonzero(opens) if opens.any() else np.flatnonzero(is_text)[:1]
        breaks, edges = np.flatnonzero(np.append(~is_text, True)), np.append(0, np.flatnonzero(opens | ~is_text))
        stops = np.minimum(starts + pair.wanted, breaks[np.searchsorted(breaks, starts)])
        if self.single_sentences:
            stops = np.minimum(stops, np.append(edges, len(opens))[np.searchsorted(edges, starts, "right")])
        whole = edges[np.searchsorted(edges, stops, "right") - 1]
        stops = whole if not pair.is_cut and (whole > starts).any() else stops
        best = (stops - starts).argmax()
        return slice(starts[best], stops[best])

    def _laid_out(self, count: int, pairs: list[_Pair], dropped: int) -> Pairs:
        (cls, sep, filler), shape = self.special_ids, (count, self.length)
        described = [(pair.row, len(pair.first), len(pair.second), pair.label) for pair in pairs]
        rows, firsts, seconds, labels = np.array(described, np.intp).reshape(-1, 4).T
        has_second = seconds > 0
        segments, starts = pack(shape, rows, firsts + seconds + 2 + has_second)
        is_text, types, is_labelled = np.zeros(shape, bool), np.zeros(shape, np.int32), np.zeros(shape, bool)
        is_text.ravel()[ranges(starts + 1, firsts)] = is_text.ravel()[ranges(starts + firsts + 2, seconds)] = True
        types.ravel()[ranges(starts + firsts + 2, seconds + has_second)] = 1
        ids = np.where(segments > 0, sep, filler).astype(np.int32)
        ids.ravel()[starts] = cls
        ids[is_text] = np.concatenate([ids[0, :0], *(text for pair in pairs for text in (pair.first, pair.second))])
        is_labelled.ravel()[starts[has_second]] = True
        columns, scored = list_columns(is_labelled, self.length // SHORTEST)
        listed_labels = np.zeros_like(columns)
        listed_labels[scored] = labels[has_second]
        return Pairs(FramedRows(ids, segments, is_text), types, columns, listed_labels, scored, dropped)


def _evened(text: Ids, words: Words) -> Ids:
    """A text that opens or ends its document, and so must be first or last, is otherwise known by its spacing."""
    start, stop = 0, len(text)
    while stop - start > 1 and text.item(stop - 1) in words.blanks:
        stop -= 1
    while stop - start > 1 and text.item(start) in words.blanks:
        start += 1
    text = text[start:stop].copy()
    text[0] = words.spaced.get(text.item(0), text.item(0))
    return text


def _part(draw: float, length: int) -> int:
    """Some of a sentence's tokens, but never all."""
    return min(1 + int(draw * (length - 1)), length - 1)
