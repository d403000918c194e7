"""The ways to select positions by word. Each works on all the rows of a batch at once."""

import functools

import numpy as np
from jaxtyping import Bool, Float, Int

from blankverse.objectives.packing import categorical, lowest, ranges

Grid = Bool[np.ndarray, "rows length"]
Draws = Float[np.ndarray, "rows length"]
Counts = Int[np.ndarray, " rows"]
Places = Int[np.ndarray, " places"]
"""Counted through all the rows, end to end."""


class RowWords:
    """The words of rows that end in something other than text."""

    def __init__(self, starts: Grid, is_text: Grid) -> None:
        self.is_text = is_text
        self.starts = (starts | ~np.roll(is_text, 1, axis=1)) & is_text
        self._edges, self._breaks = np.flatnonzero(self.starts | ~is_text), np.flatnonzero(~is_text)

    @functools.cached_property
    def sizes(self) -> Int[np.ndarray, "rows length"]:
        """Of the word that starts at each position, or 0."""
        sizes = np.zeros(self.starts.shape, np.int32)
        sizes.ravel()[self._edges[:-1]] = self._edges[1:] - self._edges[:-1]
        return sizes * self.starts

    @functools.cached_property
    def _edge_before(self) -> Int[np.ndarray, " size"]:
        return np.cumsum(self.starts | ~self.is_text, dtype=np.int32) - 1

    def extent(self, places: Places, words: Int[np.ndarray, "*sizes places"]) -> tuple[Places, np.ndarray]:
        """The start of the word at each place, and the end of that many words from it, or else of its text."""
        own = self._edge_before[places]
        stops = self._edges.take(own + words, mode="clip")
        return self._edges[own], np.minimum(stops, self._breaks[np.searchsorted(self._breaks, places)])

    def covering(self, starts: Grid) -> Grid:
        """The tokens of the words with those starts."""
        first, chosen = np.flatnonzero(starts), np.zeros(starts.shape, bool)
        chosen.ravel()[ranges(first, self.sizes.ravel()[first])] = True
        return chosen


def _shuffled(draws: Draws, eligible: Grid, count: int) -> Int[np.ndarray, "rows count"]:
    """The first places of a random order of each row, in which those that are eligible come first."""
    return lowest(draws + ~eligible, count) + np.arange(len(draws))[:, None] * draws.shape[1]


def whole_words(words: RowWords, budgets: Counts, draws: Draws) -> Grid:
    """Words in random order, passing over any that would overrun the budget."""
    sizes, taken = words.sizes, np.zeros(draws.shape, bool)
    order = _shuffled(draws, words.starts, max(1, budgets.max()))
    in_order = sizes.ravel()[order]
    fits = (in_order.cumsum(axis=1) <= budgets[:, None]) & (in_order > 0)
    taken.ravel()[order[fits]] = True
    left = budgets - (in_order * fits).sum(axis=1)
    # What is left only shrinks, so the next word to be taken is the first of all those that fit it.
    rows = np.flatnonzero(left)
    while len(rows):
        fit = words.starts[rows] & ~taken[rows] & (sizes[rows] <= left[rows, None])
        has_one = fit.any(axis=1)
        rows, columns = rows[has_one], (draws[rows] + ~fit).argmin(axis=1)[has_one]
        taken[rows, columns] = True
        left[rows] -= sizes[rows, columns]
    return words.covering(taken)


def ngrams(words: RowWords, budgets: Counts, draws: Draws, size_draws: Draws, most: int) -> Grid:
    """ALBERT's: from words in random order, n words with a chance in proportion to 1/n.

    One that would overrun the budget is shortened, and one that overlaps another is passed over.
    """
    sizes = np.arange(1, most + 1)
    chosen, left = np.zeros(draws.size, bool), budgets.copy()
    for places, size_draw in zip(_shuffled(draws, words.starts, draws.shape[1]).T, size_draws.T, strict=True):
        rows = np.flatnonzero((left > 0) & words.starts.ravel()[places])
        if not len(rows):
            break
        wanted = 1 + categorical(size_draw[rows], 1 / sizes)
        first, stops = words.extent(places[rows], np.minimum(sizes[:, None], wanted))
        lengths = np.where(stops - first <= left[rows], stops - first, 0).max(axis=0)
        overlaps = np.bincount(np.repeat(rows, lengths), chosen[ranges(first, lengths)], len(left))
        lengths *= overlaps[rows] == 0
        chosen[ranges(first, lengths)] = True
        left[rows] -= lengths
    return chosen.reshape(draws.shape)


def span_sizes(draws: Float[np.ndarray, "*shape"], stop: float, most: int) -> Int[np.ndarray, "*shape"]:
    """Geometric on 1 to `most`, renormalised. Clamping would pile the tail on the longest."""
    return 1 + categorical(draws, (1 - stop) ** np.arange(most))


def spans(words: RowWords, budgets: Counts, draws: Draws, sizes: Int[np.ndarray, "rows most"]) -> Grid:
    """SpanBERT's: each starts at the word of a random token that is not selected yet. The last is cut at the budget."""
    # Each token that is tried ends up selected, so a row needs no more tries than its budget. Most need a third.
    tried, block = _shuffled(draws, words.is_text, sizes.shape[1]), -(-sizes.shape[1] // 3)
    chosen, left = np.zeros(draws.size, bool), budgets.copy()
    for begin in range(0, sizes.shape[1], block):
        rows = np.flatnonzero(left)
        places, own_sizes = (values[rows, begin : begin + block].ravel() for values in (tried, sizes))
        is_free = words.is_text.ravel()[places] & ~chosen[places]
        new = _first_covered(places[is_free], *words.extent(places[is_free], own_sizes[is_free]), draws.size)
        new = new[~chosen[new]]
        owners = new // draws.shape[1]
        counts = np.bincount(owners, minlength=len(left))
        chosen[new[np.arange(len(new)) < (counts.cumsum() - counts + left)[owners]]] = True
        left -= np.minimum(counts, left)
    return chosen.reshape(draws.shape)


def _first_covered(anchors: Places, starts: Places, stops: Places, size: int) -> Places:
    """The places that some spans cover, in the order in which they do. A span is void if its anchor is covered first.

    Whether one is void depends only on those before it, so guessing that none is, and correcting, soon settles.
    """
    places, owners = ranges(starts, stops - starts), np.repeat(np.arange(len(starts), dtype=np.int32), stops - starts)
    is_valid, first = np.ones(len(starts), bool), np.empty(size, np.int32)
    while True:
        first[places] = len(starts)
        np.minimum.at(first, places, np.where(is_valid[owners], owners, len(starts)))
        was_valid, is_valid = is_valid, first[anchors] >= np.arange(len(starts))
        if np.array_equal(is_valid, was_valid):
            return places[first[places] == owners]


def nth_words(words: RowWords, has_letters: Grid, nth: int, offsets: Counts, most: int) -> tuple[Grid, int]:
    """Taylor's deletion, in which punctuation is no word. Also how many words were due, but past `most` tokens."""
    sizes, is_word = words.sizes, words.starts.copy()
    first, letters = np.flatnonzero(is_word), np.append(0, np.cumsum(has_letters))
    is_word.ravel()[first] = letters[first + sizes.ravel()[first]] > letters[first]
    due = is_word & ((is_word.cumsum(axis=1) - 1) % nth == offsets[:, None])
    fits = (sizes * due).cumsum(axis=1) <= most
    return words.covering(due & fits), int(np.count_nonzero(due & ~fits))


def run_edges(
    selected: Int[np.ndarray, "rows most"], scored: Bool[np.ndarray, "rows most"]
) -> Int[np.ndarray, "2 rows most"]:
    """For each entry, those that open and close its run of consecutive columns."""
    entries, is_apart = np.arange(selected.shape[1]), (np.diff(selected, axis=1) != 1) | ~scored[:, 1:]
    opens, closes = (np.pad(is_apart, ((0, 0), side), constant_values=True) for side in ((1, 0), (0, 1)))
    last = np.minimum.accumulate(np.where(closes, entries, entries[-1])[:, ::-1], axis=1)[:, ::-1]
    return np.stack([np.maximum.accumulate(entries * opens, axis=1), last])
