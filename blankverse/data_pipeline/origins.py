"""Tracing a batch's rows back to their files and documents."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from blankverse.data_pipeline.batches import Field, HostBatch
from blankverse.data_pipeline.rows import NO_TOKEN, RawRows, RowShape
from blankverse.data_pipeline.sampling.stream import Ranges, Slots, Spans, Stream
from blankverse.data_pipeline.stores.manifest import read_origins
from blankverse.data_pipeline.stores.store import TokenStore


class DocumentOrigin(NamedTuple):
    """A document's file, and its number among that file's documents, from 1.

    If a store does not record its files, as a Megatron pair does not, the file is the one that holds the tokens.
    """

    file: str
    document: int


class DocumentTracer:
    """Stands in for a store and for an objective, so that a loader's batch holds each token's document.

    Windows, sentence edges and repacked remainders then need no second implementation.
    """

    def __init__(self, store: TokenStore, shape: RowShape) -> None:
        self.row_shape, self.fields = shape, {"documents": Field((shape.width,))}
        self._store, self._documents = store, list[int]()
        self._read_origins = functools.cache(lambda index: read_origins(store.pair(index)))

    def reader(self, stream: Stream) -> "_LabelingReader":
        return _LabelingReader(stream, self._documents)

    def make_batch(self, rows: RawRows) -> HostBatch:
        return HostBatch({"documents": rows.tokens.astype(np.int32)})

    def check_sample(self, rows: RawRows) -> None:
        pass

    def origins(self, batch: HostBatch) -> list[list[DocumentOrigin]]:
        """Return the documents of each row of a batch that was read through `reader`, in order."""
        rows = (dict.fromkeys(row[row != NO_TOKEN].tolist()) for row in batch.arrays["documents"])
        return [list(dict.fromkeys(self._locate(self._documents[label]) for label in row)) for row in rows]

    def _locate(self, document: int) -> DocumentOrigin:
        index = int(self._store.documents_before.searchsorted(document, "right")) - 1
        rest = within = document - int(self._store.documents_before[index])
        for file, first, count in self._read_origins(index):
            if rest < count:
                return DocumentOrigin(file, first + rest)
            rest -= count
        pair = self._store.pair(index)
        return DocumentOrigin(pair.folder.path(f"{pair.name}.bin"), within + 1)


@dataclasses.dataclass(frozen=True)
class _LabelingReader:
    """Replaces each token by an index into `documents`, since a document's own number may not fit in 32 bits."""

    stream: Stream
    documents: list[int]

    @property
    def gap(self) -> int:
        return self.stream.gap

    @property
    def rearranged(self) -> Ranges | None:
        return None

    def read(self, starts: Slots, stops: Slots) -> Spans:
        spans = self.stream.read(starts, stops)
        firsts = np.maximum(spans.starts, starts[spans.span_index])
        lengths = np.maximum(np.minimum(spans.stops - self.gap, stops[spans.span_index]) - firsts, 0)
        labels = len(self.documents) + np.arange(len(lengths))
        self.documents.extend(self.stream.documents_at(spans.starts).tolist())
        return spans._replace(tokens=np.repeat(labels, lengths))
