"""Tokenizing documents and marking the first token of each sentence.

The sentence finder works on tokens rather than text. It therefore needs no offsets from the tokenizer, cannot change an
id, and is cheap enough that every store has sentences, whichever objective it was prepared for.
"""

import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from blankverse.configs.data import Sentences
from blankverse.data_pipeline.fim import Fim
from blankverse.data_pipeline.readers.long_text import Document, iter_chunks, strip_chunks
from blankverse.data_pipeline.tokenizers.tokenizer import Ids, Tokenizer, encode_chunked
from blankverse.data_pipeline.tokenizers.words import Words

TokenMask = Bool[np.ndarray, " tokens"]
Positions = Int[np.ndarray, " positions"]
Flags = Bool[np.ndarray, " positions"]
Runs = Int[np.ndarray, "positions length"]
"""The last few tokens up to and including each stop."""

_WIDE_STOPS = "\u3002\uff01\uff1f\uff0e\uff61"
# Greek, Armenian, Arabic, Urdu, Devanagari, Tibetan, Burmese, Ethiopic, Khmer and Mongolian.
_STOPS_OF_SCRIPTS = "\u037e\u0589\u061f\u06d4\u0964\u0965\u0f0d\u104b\u1362\u1367\u17d4\u1803"
_STOPS = f".!?…{_STOPS_OF_SCRIPTS}{_WIDE_STOPS}"
_STOP_CODES = [int.from_bytes(stop.encode()) for stop in _STOPS if not stop.isascii()]
_FRAGMENT = re.compile(rb"[\x80-\xbf]{1,2}")
"""The last bytes of a character that begins in an earlier token."""
_CLOSERS = ")]}\u2019”»\u300d\u300f\uff09"
_ENDING = re.compile(rf"[{_STOPS}][{re.escape(_CLOSERS)}\"'_*\s]*$")
# A straight quote after a space opens the next sentence.
_TRAILING = re.compile(rf"\s*([{_STOPS}{re.escape(_CLOSERS)}]|'')[{_STOPS}{re.escape(_CLOSERS)}\"'\s]*|[\"']*\s*")
_ABBREVIATIONS = "Mr Mrs Ms Dr Prof St Mt Sr Rev Gen Gov Sen Rep Col Capt Lt Sgt Fig vs cf viz"
_MAX_ABBREVIATION_TOKENS = 6
_CASE_WINDOW = 1024
"""The number of tokens on each side of a stop that are used to decide whether the text capitalizes sentences."""
_MIN_STOPS = 8
_BLOCK_TOKENS, _MARGIN_TOKENS = 2**18, 2 * _CASE_WINDOW


class Encoded(NamedTuple):
    documents: list[Ids]
    sentence_starts: TokenMask
    """One flag per token of the concatenated documents."""


class DocumentEncoder:
    """Tokenizes documents, optionally rearranged for FIM, and marks their sentence starts."""

    def __init__(
        self, tokenizer: Tokenizer, sentences: Sentences | None, fim: Fim | None = None, *, is_code: bool = False
    ) -> None:
        self._tokenizer, self._fim, self._is_code = tokenizer, fim, is_code
        self._by_line = sentences == "lines"
        self._encode_all = tokenizer.encode_all if fim is None else fim.encode_documents

    def __call__(self, texts: Sequence[str]) -> Encoded:
        if self._by_line:
            return self._from_lines(texts)
        documents = self._encode_all(texts)
        return Encoded(documents, self._finder.starts(documents))

    def in_blocks(self, document: Document) -> Iterator[tuple[Ids, TokenMask]]:
        """Yield the ids and sentence starts of one document, in bounded memory however long it is."""
        if self._fim is not None:
            return self._finder.in_blocks(self._fim.encode_in_blocks(document))
        if self._by_line:
            lines = _iter_lines(document, self._tokenizer.word_prefix)
            return ((ids, np.arange(len(ids)) < is_first) for ids, is_first in encode_chunked(self._tokenizer, lines))
        return self._finder.in_blocks(ids for ids, _ in encode_chunked(self._tokenizer, [iter_chunks(document)]))

    @functools.cached_property
    def _finder(self) -> "SentenceFinder":
        return SentenceFinder(self._tokenizer, is_code=self._is_code)

    def _from_lines(self, texts: Sequence[str]) -> Encoded:
        """Treat each line as a sentence. The line breaks are only layout, and become spaces."""
        lines = [[line.strip() for line in text.split("\n") if line.strip()] for text in texts]
        space = self._tokenizer.word_prefix
        spaced = [space + line if index else line for document in lines for index, line in enumerate(document)]
        sentences = self._tokenizer.encode_all(spaced)
        remaining = iter(sentences)
        return Encoded(
            [_concatenate([next(remaining) for _ in document]) for document in lines], mark_first_tokens(sentences)
        )


class SentenceFinder:
    """A rule-based sentence splitter, which looks up each token's properties in tables indexed by id.

    A sentence begins after a stop (a period, a question mark or the like), after a blank line, and on an indented line.
    A stop does not count after an initial or a common English title, inside a number, or before a lowercase letter in
    source code or in text that capitalizes its sentences.
    """

    def __init__(self, tokenizer: Tokenizer, *, is_code: bool = False) -> None:
        self._words, self._is_code = Words(tokenizer), is_code
        texts = tokenizer.token_texts
        stripped = [text.strip() for text in texts]
        has_capitals = not np.array_equal(tokenizer.encode("The"), tokenizer.encode("the"))
        self._ends = np.array([_ENDING.search(text) is not None for text in texts])
        self._trails = np.array([_TRAILING.fullmatch(text) is not None for text in texts])
        self._is_continuation = np.array([text[:1] in ",;:" for text in stripped])
        self._is_lowercase = np.array([has_capitals and text[:1].islower() for text in stripped])
        self._is_capital = np.array([text[:1].isupper() for text in stripped])
        self._has_lowercase = np.array([any(map(str.islower, text)) for text in stripped])
        self._has_ellipsis = np.array([".." in text or "…" in text for text in texts])
        self._has_period = np.array(["." in text for text in texts]) & ~self._has_ellipsis
        self._ends_mid_sentence = np.array([text[-1:] == "," or text[-1:].isalpha() for text in stripped])
        self._is_quote = np.array([text in ('"', "'") for text in texts])
        self._ends_blank = np.array([text[-1:].isspace() for text in texts])
        self._is_period = np.array([text == "." for text in stripped])
        self._is_number = np.array([text.isdigit() for text in stripped])
        self._is_initial = np.array([_is_initial(text) for text in stripped])
        self._is_space = np.array([set(text) == {" "} for text in texts])
        self._line_breaks = np.array([text.count("\n") for text in texts]).clip(max=2).astype(np.int8)
        self._indents = np.array([text.rpartition("\n")[2][:1] in (" ", "\t") for text in texts])
        self._needs_no_space = np.array([text[-1:] in tuple(_WIDE_STOPS) for text in stripped])
        self._tails = np.array([int.from_bytes(piece[-3:]) for piece in tokenizer.token_bytes])
        self._sizes = np.array([len(piece) for piece in tokenizer.token_bytes])
        self._is_fragment = np.array([_FRAGMENT.fullmatch(piece) is not None for piece in tokenizer.token_bytes])
        words = _ABBREVIATIONS.split()
        self._titles = self._hash_words(tokenizer, [f"{word}." for word in words])
        self._lower_titles = self._hash_words(
            tokenizer, [word.lower() + stop for word in words for stop in (".", " .")]
        )

    def starts(self, documents: Sequence[Ids]) -> TokenMask:
        """Mark the sentence starts in the concatenated documents.

        No rule looks across a document boundary, so a store does not depend on how its documents were batched.
        """
        ids, starts = _concatenate(documents), mark_first_tokens(documents)
        edges = np.append(np.flatnonzero(starts), len(ids))
        # Find where the text resumes after each token, past any spaces and closing marks.
        trails = self._trails.take(ids)
        trails[1:] &= ~(self._is_quote.take(ids[1:]) & self._ends_blank.take(ids[:-1]))
        content = np.flatnonzero(~trails | starts)
        last = content[-1] if len(content) else 0
        ends, needs_no_space = self._stop_tokens(ids, starts)
        stops, breaks = np.flatnonzero(ends[:last]), np.flatnonzero(self._line_breaks.take(ids[:last]))
        stops, breaks = stops[~starts[stops]], breaks[~starts[breaks]]
        after_stops, after_breaks = (
            content[np.searchsorted(content, positions, "right")] for positions in (stops, breaks)
        )

        opens = self._words.starts(ids) | starts
        opens[1:] |= self._is_space.take(ids[:-1])
        floors = edges[np.searchsorted(edges, stops) - 1]
        runs = ids[np.maximum(stops[:, None] - np.arange(_MAX_ABBREVIATION_TOKENS)[::-1], floors[:, None])]
        is_end = (
            (opens[after_stops] | needs_no_space[stops])
            & ~starts[after_stops]
            & ~self._is_continuation[ids[after_stops]]
        )
        is_end &= ~self._is_false_stop(runs, opens[stops - 1], ids[stops + 1])
        stops, after_stops, runs = stops[is_end], after_stops[is_end], runs[is_end]
        is_end = ~self._is_lowercase[ids[after_stops]]
        if not self._is_code:
            is_uncased = self._is_uncased(ids, edges, opens, after_stops, self._has_period[runs[:, -1]])
            is_end |= is_uncased & ~self._ends_in(runs, self._lower_titles) & ~self._is_ellipsis(runs)
        blank_lines = np.bincount(after_breaks, self._line_breaks[ids[breaks]])[after_breaks] > 1
        is_indented = self._indents[ids[breaks]] | self._indents[ids[breaks + 1]]
        continues = self._is_continuation[ids[after_breaks]] | self._is_lowercase[ids[after_breaks]]
        is_indented &= ~(self._ends_mid_sentence[ids[breaks - 1]] & continues)  # Wrapped prose.
        found = np.append(after_stops[is_end], after_breaks[blank_lines | is_indented])
        found = found[~starts[found]]
        starts[found - self._is_space[ids[found - 1]]] = True
        return starts

    def in_blocks(self, parts: Iterable[Ids]) -> Iterator[tuple[Ids, TokenMask]]:
        """Apply `starts` to one document that arrives in parts, with a margin of context around each block."""
        buffer, margin = _concatenate([]), 0
        for part in parts:
            buffer = np.concatenate([buffer, part])
            while len(buffer) >= (stop := margin + _BLOCK_TOKENS) + _MARGIN_TOKENS:
                yield buffer[margin:stop], self.starts([buffer[: stop + _MARGIN_TOKENS]])[margin:stop]
                buffer, margin = buffer[stop - _MARGIN_TOKENS :], _MARGIN_TOKENS
        yield buffer[margin:], self.starts([buffer])[margin:]

    def _stop_tokens(self, ids: Ids, starts: TokenMask) -> tuple[TokenMask, TokenMask]:
        """Mark the tokens that end in a stop, and those whose stop needs no space. A stop may span three tokens."""
        ends, needs_no_space = self._ends.take(ids), self._needs_no_space.take(ids)
        positions = np.flatnonzero(self._is_fragment.take(ids) & ~starts)
        tails, sizes = self._tails[ids[positions]], self._sizes[ids[positions]]
        for before in (positions - 1, positions - 2 + starts[positions - 1]):
            tails |= self._tails[ids[before]] << 8 * sizes.clip(max=3) & 0xFFFFFF
            sizes += self._sizes[ids[before]]
        ends[positions] = np.isin(tails, _STOP_CODES) | np.isin(tails & 0xFFFF, _STOP_CODES)
        needs_no_space[positions] = np.isin(tails, _STOP_CODES[-len(_WIDE_STOPS) :])
        return ends, needs_no_space

    def _is_uncased(
        self, ids: Ids, edges: Positions, opens: TokenMask, openings: Positions, after_periods: Flags
    ) -> Flags:
        """Return, for each candidate sentence start, whether the text around it starts sentences in lowercase.

        Lowercased text has no capitalized word, though it may have placeholders such as N. Truecased and informal text
        capitalizes names, but most of its stops are followed by lowercase letters.
        """
        document = np.searchsorted(edges, openings, "right")
        first = np.maximum(openings - _CASE_WINDOW, edges[document - 1])
        stop = np.minimum(openings + _CASE_WINDOW, edges[document])

        def count_nearby(positions: Positions) -> Positions:
            return np.searchsorted(positions, stop) - np.searchsorted(positions, first)

        is_capitalized = self._has_lowercase.take(ids)
        is_capitalized[:-1] |= is_capitalized[1:] & ~opens[1:]
        capitalized = count_nearby(np.flatnonzero(is_capitalized & self._is_capital.take(ids)))
        votes = openings[after_periods]
        lowercase, capital = (
            count_nearby(votes[table[ids[votes]]]) for table in (self._is_lowercase, self._is_capital)
        )
        return (capitalized == 0) | ((lowercase >= _MIN_STOPS) & (lowercase > capital))

    def _is_ellipsis(self, runs: Runs) -> Flags:
        return self._has_ellipsis[runs[:, -1]] | (self._has_period[runs[:, -1]] & self._is_period[runs[:, -2]])

    def _is_false_stop(self, runs: Runs, opens_before: Flags, following: Ids) -> Flags:
        is_false = self._is_initial[runs[:, -2]] & (opens_before | self._is_period[runs[:, -3]])
        is_false |= self._is_number[runs[:, -2]] & self._is_number[following]
        return (is_false & self._is_period[runs[:, -1]]) | self._ends_in(runs, self._titles)

    def _hash_words(self, tokenizer: Tokenizer, words: Sequence[str]) -> list[list[int]]:
        """Hash each word's tokens, grouped by token count. A word has other tokens after a bracket."""
        lead = len(tokenizer.encode("("))
        encoded = tokenizer.encode_all([tokenizer.word_prefix + word for word in words])
        encoded += [ids[lead:] for ids in tokenizer.encode_all([f"({word}" for word in words])]
        return [
            [self._hash(ids[None])[0] for ids in encoded if len(ids) == length]
            for length in range(1, _MAX_ABBREVIATION_TOKENS + 1)
        ]

    def _ends_in(self, runs: Runs, keys: list[list[int]]) -> Flags:
        return np.any([np.isin(self._hash(runs[:, -length:]), hashes) for length, hashes in enumerate(keys, 1)], axis=0)

    def _hash(self, runs: Runs) -> Positions:
        """Hash runs of tokens. Overflow is harmless."""
        return runs @ np.int64(1_000_003) ** np.arange(runs.shape[1])


def mark_first_tokens(texts: Sequence[Ids]) -> TokenMask:
    """Mark the first token of each text in their concatenation."""
    lengths = np.fromiter(map(len, texts), np.int64)
    marks = np.zeros(lengths.sum(), bool)
    marks[(np.cumsum(lengths) - lengths)[lengths > 0]] = True
    return marks


def _is_initial(text: str) -> bool:
    # One wide character is a whole word of Chinese or Korean.
    return len(text) == 1 and text.isalpha() and text not in "Ii" and unicodedata.east_asian_width(text) != "W"


def _iter_lines(document: Document, space: str) -> Iterator[Iterable[str]]:
    """Yield the chunks of each line that holds text, stripped, and with `space` before all lines but the first."""

    def numbered() -> Iterator[tuple[int, str]]:
        number = 0
        for chunk in iter_chunks(document):
            yield from enumerate(chunk.split("\n"), number)
            number += chunk.count("\n")

    lead = ""
    for _, parts in itertools.groupby(numbered(), lambda part: part[0]):
        line = strip_chunks(text for _, text in parts)
        if first := next(line, None):
            yield itertools.chain([lead + first], line)
            lead = space


def _concatenate(texts: Sequence[Ids]) -> Ids:
    return np.concatenate([np.zeros(0, np.int32), *texts])
