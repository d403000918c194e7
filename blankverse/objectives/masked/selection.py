"""Word-level strategies for selecting the positions to mask. Each is vectorized over the rows of a batch."""

import functools

import numpy as np
from jaxtyping import Bool, Float, Int

from blankverse.objectives.packing import categorical, lowest, ranges

Grid = Bool[np.ndarray, "rows length"]
Draws = Float[np.ndarray, "rows length"]
Counts = Int[np.ndarray, " rows"]
FlatIndices = Int[np.ndarray, " n"]
"""Indices into the flattened rows."""


class RowWords:
    """The word boundaries of a batch. Every row must end in a token that is not text, such as SEP."""

    def __init__(self, starts: Grid, is_text: Grid) -> None:
        self.is_text = is_text
        self.starts = (starts | ~np.roll(is_text, 1, axis=1)) & is_text
        self._edges, self._breaks = np.flatnonzero(self.starts | ~is_text), np.flatnonzero(~is_text)

    @functools.cached_property
    def sizes(self) -> Int[np.ndarray, "rows length"]:
        """The length of the word that starts at each position, or 0."""
        sizes = np.zeros(self.starts.shape, np.int32)
        sizes.ravel()[self._edges[:-1]] = self._edges[1:] - self._edges[:-1]
        return sizes * self.starts

    @functools.cached_property
    def _edge_before(self) -> Int[np.ndarray, " size"]:
        return np.cumsum(self.starts | ~self.is_text, dtype=np.int32) - 1

    def extent(self, indices: FlatIndices, words: Int[np.ndarray, "*sizes n"]) -> tuple[FlatIndices, np.ndarray]:
        """Return the start of the word at each index, and the end of `words` words from it, clipped to its text."""
        edges = self._edge_before[indices]
        stops = self._edges.take(edges + words, mode="clip")
        return self._edges[edges], np.minimum(stops, self._breaks[np.searchsorted(self._breaks, indices)])

    def word_tokens(self, starts: Grid) -> Grid:
        """Return a mask of all the tokens of the words that have the given starts."""
        first, chosen = np.flatnonzero(starts), np.zeros(starts.shape, bool)
        chosen.ravel()[ranges(first, self.sizes.ravel()[first])] = True
        return chosen


def _random_order(draws: Draws, eligible: Grid, count: int) -> Int[np.ndarray, "rows count"]:
    """Return the first `count` indices of a random permutation of each row, with the eligible ones first."""
    return lowest(draws + ~eligible, count) + np.arange(len(draws))[:, None] * draws.shape[1]


def select_words(words: RowWords, budgets: Counts, draws: Draws) -> Grid:
    """Select whole words in random order, skipping any that would exceed the budget."""
    sizes, taken = words.sizes, np.zeros(draws.shape, bool)
    order = _random_order(draws, words.starts, max(1, budgets.max()))
    in_order = sizes.ravel()[order]
    fits = (in_order.cumsum(axis=1) <= budgets[:, None]) & (in_order > 0)
    taken.ravel()[order[fits]] = True
    left = budgets - (in_order * fits).sum(axis=1)
    # The remaining budget only shrinks, so the next word to take is the first of all those that fit in it.
    rows = np.flatnonzero(left)
    while len(rows):
        fit = words.starts[rows] & ~taken[rows] & (sizes[rows] <= left[rows, None])
        has_fit = fit.any(axis=1)
        rows, columns = rows[has_fit], (draws[rows] + ~fit).argmin(axis=1)[has_fit]
        taken[rows, columns] = True
        left[rows] -= sizes[rows, columns]
    return words.word_tokens(taken)


def select_ngrams(words: RowWords, budgets: Counts, draws: Draws, size_draws: Draws, max_words: int) -> Grid:
    """Select n-grams as ALBERT does: from starts in random order, n words with a probability proportional to 1/n.

    An n-gram that would exceed the budget is shortened, and one that overlaps another is skipped.
    """
    sizes = np.arange(1, max_words + 1)
    chosen, left = np.zeros(draws.size, bool), budgets.copy()
    for indices, size_draw in zip(_random_order(draws, words.starts, draws.shape[1]).T, size_draws.T, strict=True):
        rows = np.flatnonzero((left > 0) & words.starts.ravel()[indices])
        if not len(rows):
            break
        wanted = 1 + categorical(size_draw[rows], 1 / sizes)
        first, stops = words.extent(indices[rows], np.minimum(sizes[:, None], wanted))
        lengths = np.where(stops - first <= left[rows], stops - first, 0).max(axis=0)
        overlaps = np.bincount(np.repeat(rows, lengths), chosen[ranges(first, lengths)], len(left))
        lengths *= overlaps[rows] == 0
        chosen[ranges(first, lengths)] = True
        left[rows] -= lengths
    return chosen.reshape(draws.shape)


def span_sizes(
    draws: Float[np.ndarray, "*shape"], stop_probability: float, max_words: int
) -> Int[np.ndarray, "*shape"]:
    """Draw from a geometric distribution, renormalized on 1 to `max_words`. Clamping would pile the tail on the end."""
    return 1 + categorical(draws, (1 - stop_probability) ** np.arange(max_words))


def select_spans(words: RowWords, budgets: Counts, draws: Draws, sizes: Int[np.ndarray, "rows capacity"]) -> Grid:
    """Select spans as SpanBERT does, each from the word of a random unselected token. The last is cut to the budget."""
    # Each token that is tried ends up selected, so a row needs no more tries than its budget. Most need a third.
    tried, block = _random_order(draws, words.is_text, sizes.shape[1]), -(-sizes.shape[1] // 3)
    chosen, left = np.zeros(draws.size, bool), budgets.copy()
    for begin in range(0, sizes.shape[1], block):
        rows = np.flatnonzero(left)
        indices, block_sizes = (values[rows, begin : begin + block].ravel() for values in (tried, sizes))
        is_free = words.is_text.ravel()[indices] & ~chosen[indices]
        new = _coverage_order(indices[is_free], *words.extent(indices[is_free], block_sizes[is_free]), draws.size)
        new = new[~chosen[new]]
        owners = new // draws.shape[1]
        counts = np.bincount(owners, minlength=len(left))
        chosen[new[np.arange(len(new)) < (counts.cumsum() - counts + left)[owners]]] = True
        left -= np.minimum(counts, left)
    return chosen.reshape(draws.shape)


def _coverage_order(anchors: FlatIndices, starts: FlatIndices, stops: FlatIndices, size: int) -> FlatIndices:
    """Return the indices that spans cover, in order of coverage. A span is void if its anchor is already covered.

    Whether a span is void depends only on those before it, so assuming that none is and then correcting soon converges.
    """
    indices, owners = ranges(starts, stops - starts), np.repeat(np.arange(len(starts), dtype=np.int32), stops - starts)
    is_valid, first = np.ones(len(starts), bool), np.empty(size, np.int32)
    while True:
        first[indices] = len(starts)
        np.minimum.at(first, indices, np.where(is_valid[owners], owners, len(starts)))
        was_valid, is_valid = is_valid, first[anchors] >= np.arange(len(starts))
        if np.array_equal(is_valid, was_valid):
            return indices[first[indices] == owners]


def select_nth_words(
    words: RowWords, has_letters: Grid, nth: int, offsets: Counts, max_tokens: int
) -> tuple[Grid, int]:
    """Select every nth word, not counting punctuation, as in Taylor's cloze procedure.

    Also return the number of words that were due but did not fit in `max_tokens`.
    """
    sizes, is_word = words.sizes, words.starts.copy()
    first, letters = np.flatnonzero(is_word), np.append(0, np.cumsum(has_letters))
    is_word.ravel()[first] = letters[first + sizes.ravel()[first]] > letters[first]
    due = is_word & ((is_word.cumsum(axis=1) - 1) % nth == offsets[:, None])
    fits = (sizes * due).cumsum(axis=1) <= max_tokens
    return words.word_tokens(due & fits), int(np.count_nonzero(due & ~fits))


def run_edges(
    selected: Int[np.ndarray, "rows capacity"], scored: Bool[np.ndarray, "rows capacity"]
) -> Int[np.ndarray, "2 rows capacity"]:
    """For each selected position, return the first and the last entry of its run of consecutive columns."""
    entries, is_apart = np.arange(selected.shape[1]), (np.diff(selected, axis=1) != 1) | ~scored[:, 1:]
    opens, closes = (np.pad(is_apart, ((0, 0), side), constant_values=True) for side in ((1, 0), (0, 1)))
    last = np.minimum.accumulate(np.where(closes, entries, entries[-1])[:, ::-1], axis=1)[:, ::-1]
    return np.stack([np.maximum.accumulate(entries * opens, axis=1), last])
