"""The tree of a hierarchical softmax."""

import heapq
from typing import NamedTuple

import numpy as np
from jaxtyping import Int


class Paths(NamedTuple):
    """For each word, the inner nodes above it and the turn that each takes towards it."""

    nodes: Int[np.ndarray, "words depth"]
    signs: Int[np.ndarray, "words depth"]
    """1 or -1, and 0 past the path's end."""


def huffman_paths(counts: Int[np.ndarray, " words"]) -> Paths:
    """A word that never occurs has no path. Inner nodes are numbered from 0, so one row for each word holds them."""
    size, words = len(counts), np.flatnonzero(counts)
    heap = list(zip(counts[words].tolist(), words.tolist(), strict=True))
    heapq.heapify(heap)
    # A root, or a word with no path, leads to node 0 with no turn.
    parents, turns = np.zeros(2 * size, np.int32), np.zeros(2 * size, np.int8)
    for node in range(len(words) - 1):
        (first_count, first), (second_count, second) = heapq.heappop(heap), heapq.heappop(heap)
        parents[[first, second]], turns[[first, second]] = node, (1, -1)
        heapq.heappush(heap, (first_count + second_count, size + node))
    nodes, signs = [parents[:size]], [turns[:size]]
    while (goes_on := (signs[-1] != 0) & (turns[below := size + nodes[-1]] != 0)).any():
        nodes.append(parents[below] * goes_on)
        signs.append(turns[below] * goes_on)
    return Paths(np.stack(nodes, 1), np.stack(signs, 1))
