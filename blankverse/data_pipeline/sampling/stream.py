"""A token store as one stream of slots, with random access to any span of it.

Picture all documents concatenated, each followed by `gap` empty slots that leave room for the objective's special
tokens. The stream is never built: a document starts at the number of tokens before it plus `gap` times the number of
documents before it. Finding the document at a slot is therefore a search in the store's index. The index may be remote,
so we use interpolation search, which takes a read or two where bisection would take twenty, and run all of a batch's
searches concurrently.
"""

import copy
import functools
import itertools
from collections.abc import Generator, Iterable
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Int

from blankverse.data_pipeline.stores.checksums import BlockEdges
from blankverse.data_pipeline.stores.file_pair import Excerpt, FilePair, read_offsets, read_sentence_starts
from blankverse.data_pipeline.stores.store import TokenStore
from blankverse.storage.folders import CorruptStoreError, read_ranges

_PAGE_DOCUMENTS = 512
_MAX_CACHED_BYTES = 2**23
_GUESSES_BEFORE_BISECTION = 4

Integers = Int[np.ndarray, " _"]
Slots = Integers


class Ranges:
    """One or more sorted, disjoint ranges of integers, whose members are ranked from 0 across all the ranges."""

    def __init__(self, bounds: Int[np.ndarray, "ranges 2"]) -> None:
        self.bounds = bounds
        self.starts, self.stops = bounds.T
        self._before = np.append(0, np.cumsum(self.stops - self.starts))

    @classmethod
    def concatenate(cls, parts: Iterable["Ranges"]) -> "Ranges":
        return cls(np.concatenate([part.bounds for part in parts]))

    def count_below(self, values: Integers) -> Integers:
        """Count the members that are less than each value. For a member, this is its rank."""
        index = np.maximum(self.starts.searchsorted(values, "right") - 1, 0)
        return self._before[index] + np.clip(values, self.starts[index], self.stops[index]) - self.starts[index]

    def overlap(self, starts: Integers, stops: Integers) -> Bool[np.ndarray, " _"]:
        """Return whether each [start, stop) contains a member."""
        return self.count_below(stops) > self.count_below(starts)

    def locate(self, ranks: Integers) -> tuple[Integers, Integers, Integers]:
        """For each rank, return its range's start and stop as ranks, and the offset from a rank to its member."""
        index = self._before.searchsorted(ranks, "right") - 1
        return self._before[index], self._before[index + 1], self.starts[index] - self._before[index]


class Spans(NamedTuple):
    """The contents of some spans of the stream. A document has one entry for each span that it overlaps.

    Attributes:
        tokens: The concatenated tokens of all spans, without the gaps.
        sentence_starts: Whether each token starts a sentence, if the stream reads sentences.
        span_index: The span of each entry.
        starts: The first slot of each entry's document, which may be outside the span.
        stops: The end of that document, including its gap.
    """

    tokens: Int[np.ndarray, " tokens"]
    sentence_starts: Bool[np.ndarray, " tokens"] | None
    span_index: Int[np.ndarray, " entries"]
    starts: Int[np.ndarray, " entries"]
    stops: Int[np.ndarray, " entries"]

    @classmethod
    def from_bounds(
        cls, tokens: Integers, sentence_starts: np.ndarray | None, bounds: Slots, entries: Integers, spans: Integers
    ) -> "Spans":
        """Build from runs of consecutive documents. Run `i` is in `spans[i]` and has `entries[i] + 1` bounds."""
        ends = np.cumsum(entries + 1)
        starts, stops = np.delete(bounds, ends - 1), np.delete(bounds, ends - entries - 1)
        return cls(tokens, sentence_starts, np.repeat(spans, entries), starts, stops)


class SpanReader(Protocol):
    """A stream, or a cache in front of one."""

    @property
    def gap(self) -> int: ...

    @property
    def rearranged(self) -> Ranges | None: ...

    def read(self, starts: Slots, stops: Slots) -> Spans: ...


class _PairSpan(NamedTuple):
    """Slots [begin, end) of the store's file pair number `pair_index`."""

    pair_index: int
    pair: FilePair
    begin: int
    end: int


class _SearchResult(NamedTuple):
    first_document: int
    bounds: Slots
    """The start of each consecutive document and the end of the last, in slots of their file pair."""
    blocks: BlockEdges | None


class _Page(NamedTuple):
    slots: Slots
    """The start of each document on this page, and of the first on the next."""
    blocks: BlockEdges | None

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.slots, *(self.blocks or ())))

    def join(self, later: "_Page") -> "_Page":
        blocks = self.blocks and later.blocks and self.blocks.join(later.blocks)
        return _Page(np.concatenate([self.slots, later.slots[1:]]), blocks)


class Stream:
    def __init__(self, store: TokenStore, gap: int, *, sentences: bool = False) -> None:
        self.store, self.gap, self._reads_sentences = store, gap, sentences
        self._slots_before = store.tokens_before + gap * store.documents_before
        self._pages: dict[tuple[int, int], _Page] = {}
        self._page_documents, self._cached_bytes = _PAGE_DOCUMENTS, 0
        self._documents_at = {store.num_tokens: store.num_documents}

    @property
    def layout(self) -> tuple[int, bool]:
        return self.gap, self._reads_sentences

    def with_layout(self, gap: int, *, sentences: bool) -> "Stream":
        """Return another stream over the store, which shares the lookups of `token_slots`."""
        other = Stream(self.store, gap, sentences=sentences)
        other._documents_at = self._documents_at
        return other

    def with_page_size(self, documents: int) -> "Stream":
        """Return a copy that reads the index `documents` entries at a time."""
        other = copy.copy(self)
        other._pages, other._page_documents, other._cached_bytes = {}, documents, 0
        return other

    def token_slots(self, tokens: Int[np.ndarray, " _"]) -> Slots:
        """Return the slot of each token index. The store's end maps to the stream's end."""
        store, wanted = self.store, tokens.tolist()
        if new := sorted({token for token in wanted if token not in self._documents_at}):
            pair_indices = np.searchsorted(store.tokens_before, new, "right") - 1
            pairs = {index: store.pair(index) for index in set(pair_indices.tolist())}
            targets = zip(pair_indices.tolist(), (new - store.tokens_before[pair_indices]).tolist(), strict=True)
            found = self._without_gaps._find([_PairSpan(index, pairs[index], at, at + 1) for index, at in targets])
            documents = store.documents_before[pair_indices] + [result.first_document for result in found]
            self._documents_at.update(zip(new, documents.tolist(), strict=True))
        return tokens + self.gap * np.array([self._documents_at[token] for token in wanted], np.int64)

    def documents_at(self, slots: Slots) -> Integers:
        """Return the number in the store of the document at each slot."""
        indices = np.searchsorted(self._slots_before, slots, "right") - 1
        targets = zip(indices.tolist(), (slots - self._slots_before[indices]).tolist(), strict=True)
        found = self._find([_PairSpan(index, self.store.pair(index), at, at + 1) for index, at in targets])
        return self.store.documents_before[indices] + [result.first_document for result in found]

    @functools.cached_property
    def rearranged(self) -> Ranges | None:
        """The slots of the stores that `prepare` rearranged for FIM."""
        tokens = [(part.start, part.stop) for part in self.store.rearranged]
        return Ranges(self._slots_before[self.store.tokens_before.searchsorted(tokens)]) if tokens else None

    @functools.cached_property
    def _without_gaps(self) -> "Stream":
        return Stream(self.store, gap=0)

    def read(self, starts: Slots, stops: Slots) -> Spans:
        """Read the spans [start, stop), none of which may be empty."""
        # A span that crosses from one file pair into the next is split between them.
        firsts, lasts = np.searchsorted(self._slots_before, [starts, stops - 1], "right") - 1
        counts = lasts - firsts + 1
        span_index = np.repeat(np.arange(len(starts)), counts)
        pair_indices = np.arange(len(span_index)) + np.repeat(firsts - (np.cumsum(counts) - counts), counts)
        origins = self._slots_before[pair_indices]
        begins = np.maximum(starts[span_index], origins) - origins
        ends = np.minimum(stops[span_index], self._slots_before[pair_indices + 1]) - origins
        pairs = {pair_index: self.store.pair(pair_index) for pair_index in set(pair_indices.tolist())}
        spans = [
            _PairSpan(pair_index, pairs[pair_index], begin, end)
            for pair_index, begin, end in np.stack([pair_indices, begins, ends], 1).tolist()
        ]
        found = self._find(spans)

        entries = np.array([len(result.bounds) - 1 for result in found])
        bounds = np.concatenate([result.bounds for result in found]) + np.repeat(origins, entries + 1)
        return Spans.from_bounds(*self._read_tokens(spans, found), bounds, entries, span_index)

    def read_each(self, starts: Slots, stops: Slots) -> list[Spans]:
        """Read the spans concurrently, and return each one separately."""
        found = self.read(starts, stops)
        text_starts = np.maximum(found.starts, starts[found.span_index])
        text_stops = np.minimum(found.stops - self.gap, stops[found.span_index])
        entries = np.searchsorted(found.span_index, np.arange(len(starts) + 1))
        tokens = np.append(0, np.cumsum(np.maximum(text_stops - text_starts, 0)))[entries]
        each = []
        for (first, left), (end, right) in itertools.pairwise(zip(entries.tolist(), tokens.tolist(), strict=True)):
            sentence_starts = None if found.sentence_starts is None else found.sentence_starts[left:right]
            documents = np.zeros(end - first, np.intp), found.starts[first:end], found.stops[first:end]
            each.append(Spans(found.tokens[left:right], sentence_starts, *documents))
        return each

    def _read_tokens(
        self, spans: list[_PairSpan], found: list[_SearchResult]
    ) -> tuple[Slots, Bool[np.ndarray, " _"] | None]:
        excerpts: list[Excerpt] = []
        marker_offsets: dict[int, Slots] = {}
        for (_, pair, begin, end), (first, bounds, blocks) in zip(spans, found, strict=True):
            # Each earlier document adds its gap to the stream, and its special tokens to the file.
            num_markers = pair.opening + pair.closing
            shift = num_markers - self.gap
            last = first + len(bounds) - 2
            start = min(begin, bounds.item(1) - self.gap) + first * shift + pair.opening
            stop = min(end, bounds.item(-1) - self.gap) + last * shift + pair.opening
            if num_markers:
                # Also read the special tokens at the span's edges, so that they are checked.
                marker_offsets[len(excerpts)] = offsets = bounds + np.arange(first, last + 2) * shift
                start = offsets.item(0) if start == offsets.item(0) + pair.opening else start
                stop = offsets.item(-1) if stop == offsets.item(-1) - pair.closing else stop
            excerpts.append(Excerpt(pair, start, stop, range(first, last + 1), blocks))

        ranges = [excerpt.ids for excerpt in excerpts]
        ids = read_ranges(ranges)
        markers = {
            index: excerpts[index].check_markers(ids[index], offsets) for index, offsets in marker_offsets.items()
        }

        def join_without_markers(pieces: list[np.ndarray]) -> np.ndarray:
            for index, positions in markers.items():
                pieces[index] = np.delete(pieces[index], positions)
            return np.concatenate(pieces)

        tokens = join_without_markers(ids)
        if len(tokens) and not 0 <= tokens.min() <= tokens.max() < self.store.vocab_size:
            self.store.check_ids(ranges, ids)
        return tokens, join_without_markers(read_sentence_starts(excerpts)) if self._reads_sentences else None

    def _find(self, spans: list[_PairSpan]) -> list[_SearchResult]:
        """Run the searches in rounds. Each round concurrently reads the index pages that they are waiting for."""
        found: dict[int, _SearchResult] = {}
        waiting: list[tuple[int, Generator[int, _Page, _SearchResult], _Page | None]]
        waiting = [(index, self._search(*span), None) for index, span in enumerate(spans)]
        while waiting:
            requests = []
            for index, search, page in waiting:
                try:
                    requests.append((index, search, (spans[index].pair_index, search.send(page))))  # type: ignore[arg-type]
                except StopIteration as finished:
                    found[index] = finished.value
            pages = self._read_pages({key: spans[index].pair for index, _, key in requests}) if requests else {}
            waiting = [(index, search, pages[key]) for index, search, key in requests]
        return [found[index] for index in range(len(spans))]

    def _search(self, pair_index: int, pair: FilePair, begin: int, end: int) -> Generator[int, _Page, _SearchResult]:
        """Find the documents in slots [begin, end) of a file pair, yielding the number of each uncached page."""
        low, high = 0, pair.documents
        low_slot, high_slot = 0, pair.tokens + self.gap * pair.documents
        for attempt in itertools.count():
            if low >= high or not low_slot <= begin < high_slot:
                raise CorruptStoreError(pair.folder, f"{pair.name}.idx", "its documents are not in order")
            guess = low + (begin - low_slot) * (high - low) // (high_slot - low_slot)
            if attempt >= _GUESSES_BEFORE_BISECTION and attempt % 2:
                guess = (low + high) // 2  # This bounds the search, however uneven the documents are.
            page = guess // self._page_documents
            found = yield from self._page(pair_index, page)
            if begin < found.slots.item(0):
                high, high_slot = page * self._page_documents, found.slots.item(0)
            elif begin >= found.slots.item(-1):
                low, low_slot = (page + 1) * self._page_documents, found.slots.item(-1)
            else:
                break
        first_document = page * self._page_documents
        while found.slots.item(-1) < end:
            page += 1
            found = found.join((yield from self._page(pair_index, page)))
        left, right = found.slots.searchsorted(begin, "right") - 1, found.slots.searchsorted(end)
        return _SearchResult(first_document + int(left), found.slots[left : right + 1], found.blocks)

    def _page(self, pair_index: int, page: int) -> Generator[int, _Page, _Page]:
        cached = self._pages.get((pair_index, page))
        return (yield page) if cached is None else cached

    def _read_pages(self, pairs: dict[tuple[int, int], FilePair]) -> dict[tuple[int, int], _Page]:
        documents = [
            (pair, page * self._page_documents, min((page + 1) * self._page_documents, pair.documents))
            for (_, page), pair in pairs.items()
        ]
        pages = {}
        for key, (pair, start, stop), (offsets, blocks) in zip(pairs, documents, read_offsets(documents), strict=True):
            pair.check_lengths(start, offsets)
            pages[key] = _Page(offsets + np.arange(start, stop + 1) * (self.gap - pair.opening - pair.closing), blocks)
        # Rows are shuffled, so every page is equally likely to be needed again.
        size = sum(page.nbytes for page in pages.values())
        if self._cached_bytes + size > _MAX_CACHED_BYTES:
            self._pages, self._cached_bytes = pages, size
        else:
            self._pages, self._cached_bytes = self._pages | pages, self._cached_bytes + size
        return pages
