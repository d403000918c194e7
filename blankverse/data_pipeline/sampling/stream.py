"""A store as one stream of slots, any stretch of which costs the same to read.

Picture every document followed by `gap` empty slots, which leave room for the objective's special tokens, and all
of them laid end to end. The stream is never built: a document starts at the tokens before it plus `gap` times the
documents before it. Finding the document at a slot is therefore a search in the store's index. That may be on the far
side of a network, so the search guesses by proportion, which takes a read or two where halving would take twenty,
and all the searches of a batch go forward together.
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

Integers = Int[np.ndarray, " _"]


class Ranges:
    def __init__(self, bounds: Int[np.ndarray, "ranges 2"]) -> None:
        """There is at least one range, and they are in order."""
        self.bounds, (self.starts, self.stops) = bounds, bounds.T
        self._before = np.append(0, np.cumsum(self.stops - self.starts))

    @classmethod
    def joined(cls, parts: Iterable["Ranges"]) -> "Ranges":
        return cls(np.concatenate([part.bounds for part in parts]))

    def count_below(self, values: Integers) -> Integers:
        """How many members are less than each value. For a member, that is its number."""
        at = np.maximum(self.starts.searchsorted(values, "right") - 1, 0)
        return self._before[at] + np.clip(values, self.starts[at], self.stops[at]) - self.starts[at]

    def overlap(self, starts: Integers, stops: Integers) -> Bool[np.ndarray, " _"]:
        """Whether each [start, stop) holds a member."""
        return self.count_below(stops) > self.count_below(starts)

    def locate(self, numbers: Integers) -> tuple[Integers, Integers, Integers]:
        """Return the bounds, in numbers, of the range that each number is in, and its members' offset from them."""
        at = self._before.searchsorted(numbers, "right") - 1
        return self._before[at], self._before[at + 1], self.starts[at] - self._before[at]


_PAGE_DOCUMENTS = 512
_CACHED_BYTES = 2**23
_GUESSES_BEFORE_HALVING = 4

Slots = Int[np.ndarray, " _"]


class Spans(NamedTuple):
    """What some stretches of the stream hold. A document has an entry for each stretch that it reaches into."""

    tokens: Int[np.ndarray, " tokens"]
    """Of all the stretches, end to end, without the gaps."""
    sentence_starts: Bool[np.ndarray, " tokens"] | None
    stretch: Int[np.ndarray, " entries"]
    starts: Int[np.ndarray, " entries"]
    stops: Int[np.ndarray, " entries"]
    """The whole document's slots, its gap included."""


class SpanReader(Protocol):
    """A stream, or a cache in front of one."""

    gap: int

    @property
    def rearranged(self) -> Ranges | None: ...

    def read(self, starts: Slots, stops: Slots) -> Spans: ...


class _Span(NamedTuple):
    """Slots [begin, end) of the store's pair number `at`."""

    at: int
    pair: FilePair
    begin: int
    end: int


class _Found(NamedTuple):
    first_document: int
    bounds: Slots
    """Where it and the next ones start, and where the last ends, in slots of their pair."""
    blocks: BlockEdges | None


class _Page(NamedTuple):
    slots: Slots
    """Where its documents start, and then where the next page's first does."""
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

    def with_page_size(self, documents: int) -> "Stream":
        """The same stream, reading the index that many documents at a time."""
        other = copy.copy(self)
        other._pages, other._page_documents, other._cached_bytes = {}, documents, 0
        return other

    def token_slots(self, tokens: Int[np.ndarray, " _"]) -> Slots:
        """The slot of each token, or the stream's end for the store's. All the searches go forward together."""
        ats = np.searchsorted(self.store.tokens_before, tokens, "right") - 1
        documents, insides = self.store.documents_before[ats], tokens - self.store.tokens_before[ats]
        sought = np.flatnonzero(tokens < self.store.num_tokens)
        places = zip(ats[sought].tolist(), insides[sought].tolist(), strict=True)
        found = self._without_gaps._find([_Span(at, self.store.pair(at), one, one + 1) for at, one in places])
        documents[sought] += np.array([one.first_document for one in found], np.int64)
        return tokens + self.gap * documents

    @functools.cached_property
    def rearranged(self) -> Ranges | None:
        """The slots of the stores that `prepare` rearranged for FIM."""
        tokens = [one[:2] for one in self.store.rearranged]
        return Ranges(self._slots_before[self.store.tokens_before.searchsorted(tokens)]) if tokens else None

    @functools.cached_property
    def _without_gaps(self) -> "Stream":
        return Stream(self.store, gap=0)

    def read(self, starts: Slots, stops: Slots) -> Spans:
        """No stretch may be empty."""
        # A stretch that crosses from one pair into the next is read as two spans.
        firsts, lasts = np.searchsorted(self._slots_before, [starts, stops - 1], "right") - 1
        counts = lasts - firsts + 1
        stretch = np.repeat(np.arange(len(starts)), counts)
        ats = np.arange(len(stretch)) + np.repeat(firsts - (np.cumsum(counts) - counts), counts)
        origins = self._slots_before[ats]
        begins = np.maximum(starts[stretch], origins) - origins
        ends = np.minimum(stops[stretch], self._slots_before[ats + 1]) - origins
        pairs = {at: self.store.pair(at) for at in set(ats.tolist())}
        spans = [_Span(at, pairs[at], begin, end) for at, begin, end in np.stack([ats, begins, ends], 1).tolist()]
        found = self._find(spans)

        entries = np.array([len(one.bounds) - 1 for one in found])
        bounds = np.concatenate([one.bounds for one in found]) + np.repeat(origins, entries + 1)
        after = np.cumsum(entries + 1)
        documents = np.delete(bounds, after - 1), np.delete(bounds, after - entries - 1)
        return Spans(*self._tokens(spans, found), np.repeat(stretch, entries), *documents)

    def read_each(self, starts: Slots, stops: Slots) -> list[Spans]:
        """Read the stretches together, and return each by itself."""
        found = self.read(starts, stops)
        texts = np.minimum(found.stops - self.gap, stops[found.stretch]) - np.maximum(
            found.starts, starts[found.stretch]
        )
        entries = np.searchsorted(found.stretch, np.arange(len(starts) + 1))
        tokens = np.append(0, np.cumsum(np.maximum(texts, 0)))[entries]
        each = []
        for (first, left), (end, right) in itertools.pairwise(zip(entries.tolist(), tokens.tolist(), strict=True)):
            marks = None if found.sentence_starts is None else found.sentence_starts[left:right]
            documents = np.zeros(end - first, np.intp), found.starts[first:end], found.stops[first:end]
            each.append(Spans(found.tokens[left:right], marks, *documents))
        return each

    def _tokens(self, spans: list[_Span], found: list[_Found]) -> tuple[Slots, Bool[np.ndarray, " _"] | None]:
        excerpts: list[Excerpt] = []
        marked: dict[int, Slots] = {}
        for (_, pair, begin, end), (first, bounds, blocks) in zip(spans, found, strict=True):
            # Each document before a slot has put its gap into the stream, and its special tokens into the file.
            marks = pair.opening + pair.closing
            shift, last = marks - self.gap, first + len(bounds) - 2
            start = min(begin, bounds.item(1) - self.gap) + first * shift + pair.opening
            stop = min(end, bounds.item(-1) - self.gap) + last * shift + pair.opening
            if marks:
                # The special tokens at the span's own edges are read too, to be checked.
                marked[len(excerpts)] = offsets = bounds + np.arange(first, last + 2) * shift
                start = offsets.item(0) if start == offsets.item(0) + pair.opening else start
                stop = offsets.item(-1) if stop == offsets.item(-1) - pair.closing else stop
            excerpts.append(Excerpt(pair, start, stop, range(first, last + 1), blocks))

        ranges = [excerpt.ids for excerpt in excerpts]
        ids = read_ranges(ranges)
        markers = {index: excerpts[index].check_markers(ids[index], offsets) for index, offsets in marked.items()}

        def joined(pieces: list[np.ndarray]) -> np.ndarray:
            for index, places in markers.items():
                pieces[index] = np.delete(pieces[index], places)
            return np.concatenate(pieces)

        tokens = joined(ids)
        if len(tokens) and not 0 <= tokens.min() <= tokens.max() < self.store.vocab_size:
            self.store.checked(ranges, ids)
        return tokens, joined(read_sentence_starts(excerpts)) if self._reads_sentences else None

    def _find(self, spans: list[_Span]) -> list[_Found]:
        """Runs the searches in rounds. Each round reads, all at once, the pages that they are waiting for."""
        found: dict[int, _Found] = {}
        waiting: list[tuple[int, Generator[int, _Page, _Found], _Page | None]]
        waiting = [(index, self._search(*span), None) for index, span in enumerate(spans)]
        while waiting:
            asking = []
            for index, search, answer in waiting:
                try:
                    asking.append((index, search, (spans[index].at, search.send(answer))))  # type: ignore[arg-type]
                except StopIteration as finished:
                    found[index] = finished.value
            pages = self._read_pages({key: spans[index].pair for index, _, key in asking}) if asking else {}
            waiting = [(index, search, pages[key]) for index, search, key in asking]
        return [found[index] for index in range(len(spans))]

    def _search(self, at: int, pair: FilePair, begin: int, end: int) -> Generator[int, _Page, _Found]:
        """The documents that slots [begin, end) of a pair are in. It yields the number of each page that it lacks."""
        low, high = 0, pair.documents
        low_slot, high_slot = 0, pair.tokens + self.gap * pair.documents
        for attempt in itertools.count():
            if low >= high or not low_slot <= begin < high_slot:
                raise CorruptStoreError(pair.folder, f"{pair.name}.idx", "its documents are not in order")
            guess = low + (begin - low_slot) * (high - low) // (high_slot - low_slot)
            if attempt >= _GUESSES_BEFORE_HALVING and attempt % 2:
                guess = (low + high) // 2  # This bounds the search, however uneven the documents are.
            page = guess // self._page_documents
            found = yield from self._page(at, page)
            if begin < found.slots.item(0):
                high, high_slot = page * self._page_documents, found.slots.item(0)
            elif begin >= found.slots.item(-1):
                low, low_slot = (page + 1) * self._page_documents, found.slots.item(-1)
            else:
                break
        first_document = page * self._page_documents
        while found.slots.item(-1) < end:
            page += 1
            found = found.join((yield from self._page(at, page)))
        left, right = found.slots.searchsorted(begin, "right") - 1, found.slots.searchsorted(end)
        return _Found(first_document + int(left), found.slots[left : right + 1], found.blocks)

    def _page(self, at: int, page: int) -> Generator[int, _Page, _Page]:
        cached = self._pages.get((at, page))
        return (yield page) if cached is None else cached

    def _read_pages(self, wanted: dict[tuple[int, int], FilePair]) -> dict[tuple[int, int], _Page]:
        documents = [
            (pair, page * self._page_documents, min((page + 1) * self._page_documents, pair.documents))
            for (_, page), pair in wanted.items()
        ]
        pages = {}
        for key, (pair, start, stop), (offsets, blocks) in zip(wanted, documents, read_offsets(documents), strict=True):
            pair.check_lengths(start, offsets)
            pages[key] = _Page(offsets + np.arange(start, stop + 1) * (self.gap - pair.opening - pair.closing), blocks)
        # Rows are shuffled, so no page is likelier than another to be wanted again.
        size = sum(page.nbytes for page in pages.values())
        if self._cached_bytes + size > _CACHED_BYTES:
            self._pages, self._cached_bytes = pages, size
        else:
            self._pages, self._cached_bytes = self._pages | pages, self._cached_bytes + size
        return pages
