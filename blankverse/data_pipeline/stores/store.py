"""The token store: the documents of a sequence of file pairs, without special tokens."""

import bisect
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from blankverse.data_pipeline.fim import FimSettings
from blankverse.data_pipeline.stores.checksums import PAGE_DOCUMENTS
from blankverse.data_pipeline.stores.file_pair import Excerpt, FilePair, read_offsets
from blankverse.errors import UserError
from blankverse.storage.files import json_hash
from blankverse.storage.folders import ArrayRange, read_ranges


class FimRange(NamedTuple):
    """Tokens [start, stop) of a store, whose documents `prepare` rearranged for FIM."""

    start: int
    stop: int
    settings: FimSettings


@dataclass(frozen=True)
class TokenStore:
    """A tokenized corpus that is read in place.

    Attributes:
        pair: Returns the file pair with a given index. Pairs are built on demand, since a store can have very many.
        documents_before: The number of documents before each pair, followed by the total.
        tokens_before: The same for tokens.
        fingerprint: A hash of the token ids and the document boundaries only.
        version: A hash of the sizes and versions of any Megatron files, whose fingerprint covers only a sample.
    """

    pair: Callable[[int], FilePair]
    documents_before: Int[np.ndarray, " pairs+1"]
    tokens_before: Int[np.ndarray, " pairs+1"]
    vocab_size: int
    fingerprint: str
    num_sentences: int
    version: str = ""
    rearranged: Sequence[FimRange] = ()

    @classmethod
    def concatenate(cls, stores: Sequence["TokenStore"]) -> "TokenStore":
        if len(stores) == 1:
            return stores[0]
        pairs_before = [0, *itertools.accumulate(len(store.tokens_before) - 1 for store in stores)]

        def pair(index: int) -> FilePair:
            owner = bisect.bisect_right(pairs_before, index) - 1
            return stores[owner].pair(index - pairs_before[owner])

        def cumulative(counts: Iterator[np.ndarray]) -> np.ndarray:
            return np.cumsum(np.concatenate([[0], *map(np.diff, counts)]))

        firsts = itertools.accumulate((store.num_tokens for store in stores), initial=0)
        rearranged = [
            FimRange(first + start, first + stop, settings)
            for first, store in zip(firsts, stores, strict=False)
            for start, stop, settings in store.rearranged
        ]
        versions = [store.version for store in stores if store.version]
        return cls(
            pair,
            cumulative(store.documents_before for store in stores),
            cumulative(store.tokens_before for store in stores),
            max(store.vocab_size for store in stores),
            hashlib.sha256(" ".join(store.fingerprint for store in stores).encode()).hexdigest(),
            sum(store.num_sentences for store in stores),
            json_hash(versions)[:16] if versions else "",
            rearranged,
        )

    @property
    def num_documents(self) -> int:
        return int(self.documents_before[-1])

    @property
    def num_tokens(self) -> int:
        return int(self.tokens_before[-1])

    def __iter__(self) -> Iterator[Int[np.ndarray, " tokens"]]:
        for pair in map(self.pair, range(len(self.tokens_before) - 1)):
            for first in range(0, pair.documents, PAGE_DOCUMENTS):
                documents = range(first, min(first + PAGE_DOCUMENTS, pair.documents))
                ((offsets, blocks),) = read_offsets([(pair, first, documents.stop)])
                pair.check_lengths(first, offsets)
                excerpt = Excerpt(pair, offsets.item(0), offsets.item(-1), documents, blocks)
                (ids,) = read_ranges([excerpt.ids])
                self.check_ids([excerpt.ids], [ids])
                excerpt.check_markers(ids, offsets)
                for document in np.split(ids, offsets[1:-1] - offsets[0]):
                    yield document[pair.opening : len(document) - pair.closing].astype(np.int32)

    def check_ids(self, ranges: Sequence[ArrayRange], ids: list[np.ndarray]) -> None:
        """Reject ids outside the vocabulary, which the device would silently read as other tokens."""
        for (folder, name, *_), values in zip(ranges, ids, strict=True):
            if len(outside := values[(values < 0) | (values >= self.vocab_size)]):
                raise UserError(
                    f"{folder.path(name)} has the id {outside[0]}, outside the vocabulary of {self.vocab_size:,}. "
                    "Name the tokenizer that it was made with."
                )
