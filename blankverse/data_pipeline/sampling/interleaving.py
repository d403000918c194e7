"""Dealing a sequence of rows to sources in fixed proportions, by arithmetic alone.

The sources are the leaves of a binary tree. Of the first n rows that reach a node, its left child gets floor(n * p),
where p is that child's fraction of the weight. So every run of rows holds the sources in proportion, to within a row
for each level, and finding a row's source needs no history and takes time logarithmic in the number of sources.
"""

import itertools
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from jaxtyping import Int

Rows = Int[np.ndarray, " rows"]

MAX_FAST_DENOMINATOR = 2**31
"""Up to this total of whole weights, every product fits in 64 bits."""


class Interleaving:
    """The order in which sources with these weights give rows. A source of weight 0 does not affect the others.

    With `is_chain`, each node's left child is a single source, as in format 1.
    """

    def __init__(self, weights: Sequence[Fraction | int], *, is_chain: bool = False) -> None:
        self._count, leaves = len(weights), [source for source, weight in enumerate(weights) if weight]
        totals = [0, *itertools.accumulate(weights[source] for source in leaves)]
        # A node is a range of the leaves. Parents come before their children, which are adjacent.
        nodes, fractions, left_children = [(0, len(leaves))], list[Fraction](), list[int]()
        for start, stop in nodes:
            if stop - start == 1:
                fractions.append(Fraction(1))
                left_children.append(len(left_children))
                continue
            middle = start + 1 if is_chain else (start + stop) // 2
            fractions.append(Fraction(totals[middle] - totals[start], totals[stop] - totals[start]))
            left_children.append(len(nodes))
            nodes += [(start, middle), (middle, stop)]
        ratios = [fraction.as_integer_ratio() for fraction in fractions]
        is_fast = max(denominator for _, denominator in ratios) <= MAX_FAST_DENOMINATOR
        self._ratios = np.array(ratios, np.int64 if is_fast else object)
        self._left_children = np.array(left_children)
        self._sources = np.array([leaves[start] if stop - start == 1 else -1 for start, stop in nodes])

    def locate(self, numbers: Rows) -> tuple[Rows, Rows]:
        """Return each row's source, and the number of earlier rows from that source."""
        nodes, ranks = np.zeros(len(numbers), np.intp), numbers.astype(self._ratios.dtype)
        # A leaf has the fraction 1 and is its own left child, so a row stays there.
        while (self._sources[nodes] < 0).any():
            numerator, denominator = self._ratios[nodes].T
            excess = ranks % denominator * numerator
            before = ranks // denominator * numerator + excess // denominator
            goes_left = (excess % denominator + numerator >= denominator).astype(bool)
            nodes, ranks = self._left_children[nodes] + ~goes_left, np.where(goes_left, before, ranks - before)
        return self._sources[nodes], ranks.astype(np.int64)

    def counts(self, rows: int) -> Int[np.ndarray, " sources"]:
        """Count each source's rows among the first `rows`."""
        reaching, is_leaf = [rows], self._sources >= 0
        for node, (numerator, denominator) in zip(
            np.flatnonzero(~is_leaf), self._ratios[~is_leaf].tolist(), strict=True
        ):
            left = reaching[node] * numerator // denominator
            reaching += [left, reaching[node] - left]
        counts = np.zeros(self._count, np.int64)
        counts[self._sources[is_leaf]] = np.array(reaching)[is_leaf]
        return counts
