"""Encoding a text of any length in bounded memory.

A tokenizer needs up to several hundred bytes for each character that it is given. `Tokenizer.encode_all` cuts a text
at spaces, but Chinese has none, and some tokenizers join words. Such a text is cut wherever a trial shows a token
boundary. The next window then starts with the characters before the cut, and their tokens are dropped, so a tokenizer
that prepends a space or strips whitespace does so only at the real ends of the text.
"""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np

from blankverse.data_pipeline.tokenizers.tokenizer import Ids, Tokenizer, in_batches

_WINDOW_CHARACTERS = 2**15
_CONTEXT_CHARACTERS = 256
_WORD_END = re.compile(r"(?<=\w)\W")


def encode_chunked(tokenizer: Tokenizer, texts: Iterable[Iterable[str]]) -> Iterator[tuple[Ids, bool]]:
    """Encode texts that are each given in chunks. Yield each window's ids, and whether they begin a text."""
    pending: collections.deque[tuple[int, bool]] = collections.deque()

    def windows() -> Iterator[str]:
        for chunks in texts:
            for number, (window, dropped) in enumerate(_windows(tokenizer, chunks)):
                pending.append((dropped, not number))
                yield window

    for batch in in_batches(windows()):
        for ids in tokenizer.encode_all(batch):
            dropped, is_first = pending.popleft()
            yield ids[dropped:], is_first


def _windows(tokenizer: Tokenizer, chunks: Iterable[str]) -> Iterator[tuple[str, int]]:
    """Yield each text to encode, and how many of its first tokens belong to the window before."""
    rest, dropped = "", 0
    for chunk in chunks:
        # The same cuts as `encode_all` makes, since a unigram model breaks ties by the rounding of its running score.
        *finished, rest = tokenizer._chunks(rest + chunk)
        for text in finished:
            yield text, dropped
            dropped = 0
        while len(rest) > _WINDOW_CHARACTERS + 2 * _CONTEXT_CHARACTERS:
            start, cut, context_tokens = _find_cut(tokenizer, rest)
            yield rest[:cut], dropped
            rest, dropped = rest[start:], context_tokens
    yield rest, dropped


def _find_cut(tokenizer: Tokenizer, text: str) -> tuple[int, int, int]:
    """Return the start of the context before a token boundary, the boundary, and the number of tokens between them."""
    start, first, end = (_WINDOW_CHARACTERS + step * _CONTEXT_CHARACTERS for step in (-1, 0, 1))
    whole = tokenizer.encode(text[start : end + _CONTEXT_CHARACTERS])
    # A word's end is safest: inside a run of digits or of one letter, tokens depend on where the run began.
    word_ends = (match.start() for match in _WORD_END.finditer(text, first, end))
    for cut in itertools.chain(word_ends, range(first, end)):
        before = tokenizer.encode(text[start:cut])
        if np.array_equal(before, whole[: len(before)]):
            return start, cut, len(before)
    return first, first, 0  # Only tokens longer than the context leave no boundary.
