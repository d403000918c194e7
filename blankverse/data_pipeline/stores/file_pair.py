"""Megatron's pair of files, which is also the unit that `prepare` writes.

NAME.bin  the concatenated ids of all sequences
NAME.idx  a header; each sequence's length (int32); each sequence's byte offset in NAME.bin (int64);
          and the first sequence of each document, followed by the number of sequences (int64)

Megatron stores sentences as separate sequences, so locating a document takes two reads. Our sequences are documents,
and NAME.sentences has one bit per token, set where a sentence begins. NAME.checksums repeats the offsets with
checksums, and is read instead of NAME.idx.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from blankverse.data_pipeline.stores.checksums import PAGE_DOCUMENTS, BlockEdges, page_dtype, pages_checksum
from blankverse.errors import UserError
from blankverse.storage.folders import ArrayRange, CorruptStoreError, Folder, read_ranges

SENTENCES, CHECKSUMS = ".sentences", ".checksums"

_HEADER = struct.Struct("<9sQBQQ")
_FAIRSEQ_HEADER = struct.Struct("<9sQBQ")
_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
_DTYPES = {code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()}
_INT32, _INT64 = _DTYPES[4], _DTYPES[5]


class FilePair(NamedTuple):
    """The layout of one file pair. Its methods return ranges to pass to `read_ranges`.

    Attributes:
        documents: The number of documents, which is less than `sequences` if each sequence is a sentence.
        opening_id, closing_id: Any special tokens stored around each document, which reads verify and then skip.
    """

    folder: Folder
    name: str
    dtype: np.dtype
    sequences: int
    documents: int
    stored_tokens: int
    opening_id: int | None = None
    closing_id: int | None = None
    has_sentence_file: bool = False
    has_checksums: bool = False

    @property
    def opening(self) -> int:
        return int(self.opening_id is not None)

    @property
    def closing(self) -> int:
        return int(self.closing_id is not None)

    @property
    def tokens(self) -> int:
        return self.stored_tokens - self.documents * (self.opening + self.closing)

    def ids(self, start: int, stop: int, blocks: BlockEdges | None = None) -> ArrayRange:
        checksum = blocks and blocks.ids_checksum(start, stop)
        return ArrayRange(self.folder, f"{self.name}.bin", 0, self.dtype, start, stop, checksum)

    def sentence_bytes(self, start: int, stop: int, blocks: BlockEdges | None = None) -> ArrayRange:
        """Return the range of bytes that holds the sentence bits of tokens [start, stop)."""
        checksum = blocks and blocks.sentences_checksum(start, stop)
        end = -(-stop // 8) if start < stop else 0
        return ArrayRange(self.folder, self.name + SENTENCES, 0, _DTYPES[1], start // 8, end, checksum)

    def pages(self, start: int, stop: int) -> ArrayRange:
        """Return the range of `.checksums` pages that holds documents [start, stop)."""
        first, end = start // PAGE_DOCUMENTS, -(-stop // PAGE_DOCUMENTS)
        dtype = page_dtype(self.documents, self.stored_tokens)
        return ArrayRange(self.folder, self.name + CHECKSUMS, 0, dtype, first, end, pages_checksum(first, end))

    def pointers(self, start: int, stop: int) -> ArrayRange:
        return ArrayRange(self.folder, f"{self.name}.idx", _HEADER.size + 4 * self.sequences, _INT64, start, stop)

    def first_sequences(self, start: int, stop: int) -> ArrayRange:
        return self.pointers(self.sequences + start, self.sequences + stop)

    def check_lengths(self, first_document: int, offsets: Int[np.ndarray, " documents+1"]) -> None:
        lengths = offsets[1:] - offsets[:-1]
        if (shortest := lengths.min()) < 0:
            raise CorruptStoreError(self.folder, f"{self.name}.idx", "its documents are not in order")
        if shortest < self.opening + self.closing:
            raise self.marker_error(first_document + int(lengths.argmin()), "lacks a special token at its start or end")

    def marker_error(self, document: int, problem: str) -> UserError:
        return UserError(
            f"{self.folder.path(self.name)}.bin: document {document:,} (from 0) {problem}, unlike the others. Make the "
            "pair again with the same special tokens around every document, or prepare the text instead."
        )


def dtype_for(vocab_size: int) -> np.dtype:
    return _DTYPES[8] if vocab_size <= 2**16 else _INT32


def build_index(lengths: Int[np.ndarray, " documents"], dtype: np.dtype) -> bytes:
    """Return the contents of an `.idx` file in which each document is one sequence."""
    code = next(code for code, candidate in _DTYPES.items() if candidate == dtype)
    pointers = (np.cumsum(lengths, dtype=_INT64) - lengths) * dtype.itemsize
    arrays = (lengths.astype(_INT32), pointers, np.arange(len(lengths) + 1, dtype=_INT64))
    header = _HEADER.pack(_MAGIC, _VERSION, code, len(lengths), len(lengths) + 1)
    return header + b"".join(array.tobytes() for array in arrays)


def open_pair(folder: Folder, name: str) -> FilePair:
    """Open a Megatron file pair. This reads the header and the ends of both files, to detect truncation early."""
    index = f"{name}.idx"
    (header,) = read_ranges([ArrayRange(folder, index, 0, _DTYPES[1], 0, _HEADER.size)])
    magic, version, code, sequences, boundaries = _HEADER.unpack(header.tobytes())
    # fairseq's index has the same magic and version. It has no list of documents, and no count of them in its header.
    if magic == _MAGIC and folder.stat(index)[0] == _FAIRSEQ_HEADER.size + 12 * sequences:
        raise UserError(
            f"{folder.path(index)} is in fairseq's format, not Megatron's. Its ids index fairseq's dict.txt, "
            "which may not match any tokenizer. Give the text that it was made from."
        )
    if (magic, version) != (_MAGIC, _VERSION) or code not in _DTYPES or not sequences:
        raise UserError(
            f"{folder.path(index)} is not a Megatron index of token ids, or is empty. "
            "Make it with preprocess_data.py and --dataset-impl mmap, or prepare the text instead."
        )
    pair = FilePair(folder, name, _DTYPES[code], sequences, sequences, 0)
    length, pointer, last_boundary = read_ranges(
        [
            ArrayRange(folder, index, _HEADER.size, _INT32, sequences - 1, sequences),
            pair.pointers(sequences - 1, sequences),
            pair.first_sequences(max(boundaries - 1, 0), boundaries),
        ]
    )
    stored_tokens = int(pointer[0]) // pair.dtype.itemsize + int(length[0])
    read_ranges([pair.ids(max(stored_tokens - 1, 0), stored_tokens)])
    # Some writers never mark a document's end. Like Megatron, we then treat each sequence as a document.
    by_sentence = 1 < boundaries <= sequences and last_boundary[0] == sequences
    return pair._replace(documents=boundaries - 1 if by_sentence else sequences, stored_tokens=stored_tokens)


class Offsets(NamedTuple):
    """The positions of consecutive documents in a file pair."""

    tokens_before: Int[np.ndarray, " documents+1"]
    """The number of stored tokens before each document, and before the one after the last."""
    blocks: BlockEdges | None
    """The checksums of their tokens, if the pair has checksums."""


def read_offsets(requests: Sequence[tuple[FilePair, int, int]]) -> list[Offsets]:
    """Read the offsets of documents [start, stop) of each pair."""
    pages = iter(read_ranges([pair.pages(start, stop) for pair, start, stop in requests if pair.has_checksums]))
    plain = iter(_read_pointers([(pair, start, stop) for pair, start, stop in requests if not pair.has_checksums]))
    offsets = []
    for pair, start, stop in requests:
        if pair.has_checksums:
            pair_pages = next(pages)
            before = np.append(pair_pages["offsets"][:, :-1], pair_pages["offsets"][-1, -1])[start % PAGE_DOCUMENTS :]
            offsets.append(Offsets(before[: stop - start + 1], BlockEdges.from_pages(pair_pages, pair.stored_tokens)))
        else:
            offsets.append(Offsets(next(plain), None))
    return offsets


def _read_pointers(requests: Sequence[tuple[FilePair, int, int]]) -> list[Int[np.ndarray, " _"]]:
    by_sentence = [
        pair.first_sequences(start, stop + 1) for pair, start, stop in requests if _has_sentence_sequences(pair)
    ]
    looked_up = iter(read_ranges(by_sentence))
    firsts = [
        next(looked_up) if _has_sentence_sequences(pair) else range(start, stop + 1) for pair, start, stop in requests
    ]
    ranges = [
        pair.pointers(int(first[0]), min(int(first[-1]) + 1, pair.sequences))
        for (pair, _, _), first in zip(requests, firsts, strict=True)
    ]
    offsets = []
    for (pair, _, _), first, pointers in zip(requests, firsts, read_ranges(ranges), strict=True):
        before = pointers // pair.dtype.itemsize
        before = np.append(before, pair.stored_tokens) if first[-1] == pair.sequences else before
        offsets.append(before if isinstance(first, range) else before[first - first[0]])
    return offsets


class Excerpt(NamedTuple):
    """Stored tokens [start, stop) of a file pair, and the documents that they belong to."""

    pair: FilePair
    start: int
    stop: int
    documents: range
    blocks: BlockEdges | None

    @property
    def ids(self) -> ArrayRange:
        return self.pair.ids(self.start, self.stop, self.blocks)

    def check_markers(
        self, ids: Int[np.ndarray, " tokens"], offsets: Int[np.ndarray, " documents+1"]
    ) -> Int[np.ndarray, " markers"]:
        """Return the positions in `ids` of the opening and closing tokens. Reject a document that lacks one."""
        pair, found = self.pair, []
        for verb, marker, positions in (
            ("begin", pair.opening_id, offsets[:-1]),
            ("end", pair.closing_id, offsets[1:] - 1),
        ):
            if marker is None:
                continue
            inside = np.flatnonzero((self.start <= positions) & (positions < self.stop))
            found.append(positions[inside] - self.start)
            if len(missing := inside[ids[found[-1]] != marker]):
                raise pair.marker_error(self.documents[missing[0]], f"does not {verb} with the id {marker}")
        return np.concatenate(found) if found else offsets[:0]


def read_sentence_starts(excerpts: Sequence[Excerpt]) -> list[Bool[np.ndarray, " _"]]:
    """Read which tokens of each excerpt begin a sentence, from sentence bits or from Megatron's sequences."""

    def first_read(pair: FilePair, start: int, stop: int, documents: range, blocks: BlockEdges | None) -> ArrayRange:
        if pair.has_sentence_file:
            return pair.sentence_bytes(start, stop, blocks)
        if not _has_sentence_sequences(pair):
            raise UserError(
                f"the objective needs sentences, and {pair.folder.path(pair.name)}.idx has none. Make it with "
                "Megatron's --split-sentences, or prepare the text instead."
            )
        return pair.first_sequences(documents.start, documents.stop + 1)

    loaded = list(zip(excerpts, read_ranges([first_read(*excerpt) for excerpt in excerpts]), strict=True))
    ranges = [
        excerpt.pair.pointers(*map(int, values[[0, -1]]))
        for excerpt, values in loaded
        if not excerpt.pair.has_sentence_file
    ]
    pointers = iter(read_ranges(ranges))
    marks = []
    for (pair, start, stop, *_), values in loaded:
        if pair.has_sentence_file:
            marks.append(np.unpackbits(values, bitorder="little").view(bool)[start % 8 :][: stop - start])
        else:
            starts = next(pointers) // pair.dtype.itemsize
            starts[values[:-1][values[:-1] < values[-1]] - values[0]] += pair.opening
            marks.append(np.isin(np.arange(start, stop), starts))
    return marks


def _has_sentence_sequences(pair: FilePair) -> bool:
    return pair.documents != pair.sequences
