"""Megatron's pair of files, which is also the unit that our own stores are made of.

NAME.bin  the ids of all sequences, end to end
NAME.idx  a header; each sequence's length (int32); where each begins in NAME.bin, in bytes (int64);
          and the first sequence of each document, followed by the number of sequences (int64)

Megatron keeps sentences by making each a sequence, which costs every read of a document's place a second one. Our
sequences are documents, and a third file has a bit for each token, set where a sentence begins. A fourth has the
offsets again, with checksums, and is read in place of NAME.idx.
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
    folder: Folder
    name: str
    dtype: np.dtype
    sequences: int
    documents: int
    """Fewer than the sequences, if each of those is a sentence."""
    stored_tokens: int
    opening_id: int | None = None
    closing_id: int | None = None
    """The special tokens that are stored before and after each document. Reading checks them and passes over them."""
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
        """The bytes that hold the bits of tokens [start, stop)."""
        checksum, end = blocks and blocks.sentences_checksum(start, stop), -(-stop // 8) if start < stop else 0
        return ArrayRange(self.folder, self.name + SENTENCES, 0, _DTYPES[1], start // 8, end, checksum)

    def pages(self, start: int, stop: int) -> ArrayRange:
        """The pages of offsets and checksums that hold documents [start, stop)."""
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
            raise self.unmarked(first_document + int(lengths.argmin()), "lacks a special token at its start or end")

    def unmarked(self, document: int, finding: str) -> UserError:
        return UserError(
            f"{self.folder.path(self.name)}.bin: document {document:,} (from 0) {finding}, unlike the others. Make the "
            "pair again with the same special tokens around every document, or prepare the text instead."
        )


def dtype_for(vocab_size: int) -> np.dtype:
    return _DTYPES[8] if vocab_size <= 2**16 else _INT32


def build_index(lengths: Int[np.ndarray, " documents"], dtype: np.dtype) -> bytes:
    """The content of an .idx file in which each document is one sequence."""
    code = next(code for code, one in _DTYPES.items() if one == dtype)
    pointers = (np.cumsum(lengths, dtype=_INT64) - lengths) * dtype.itemsize
    arrays = (lengths.astype(_INT32), pointers, np.arange(len(lengths) + 1, dtype=_INT64))
    return _HEADER.pack(_MAGIC, _VERSION, code, len(lengths), len(lengths) + 1) + b"".join(
        map(np.ndarray.tobytes, arrays)
    )


def open_pair(folder: Folder, name: str) -> FilePair:
    """It reads the header and the ends of both files, so a file that is cut short is found now."""
    index = f"{name}.idx"
    (header,) = read_ranges([ArrayRange(folder, index, 0, _DTYPES[1], 0, _HEADER.size)])
    magic, version, code, sequences, boundaries = _HEADER.unpack(header.tobytes())
    # fairseq's index has the same magic and version. It has no list of documents, and no count of them in its header.
    if magic == _MAGIC and folder.stat(index)[0] == _FAIRSEQ_HEADER.size + 12 * sequences:
        raise UserError(
            f"{folder.path(index)} is in fairseq's format, not Megatron's. Its ids are places in fairseq's dict.txt, "
            "which need not be a tokenizer's. Give the text that it was made from."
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
    # Some writers never mark a document's end. Megatron then takes each sequence for one, and so do we.
    by_sentence = 1 < boundaries <= sequences and last_boundary[0] == sequences
    return pair._replace(documents=boundaries - 1 if by_sentence else sequences, stored_tokens=stored_tokens)


class Offsets(NamedTuple):
    """Where some consecutive documents of a pair are."""

    tokens_before: Int[np.ndarray, " documents+1"]
    """The stored tokens before each of them, and before the next."""
    blocks: BlockEdges | None
    """The checksums of their tokens, if the pair has any."""


def read_offsets(wanted: Sequence[tuple[FilePair, int, int]]) -> list[Offsets]:
    """Read the offsets of documents [start, stop) of each pair."""
    pages = iter(read_ranges([pair.pages(start, stop) for pair, start, stop in wanted if pair.has_checksums]))
    plain = iter(_read_pointers([one for one in wanted if not one[0].has_checksums]))
    offsets = []
    for pair, start, stop in wanted:
        if pair.has_checksums:
            own = next(pages)
            before = np.append(own["offsets"][:, :-1], own["offsets"][-1, -1])[start % PAGE_DOCUMENTS :]
            offsets.append(Offsets(before[: stop - start + 1], BlockEdges.from_pages(own, pair.stored_tokens)))
        else:
            offsets.append(Offsets(next(plain), None))
    return offsets


def _read_pointers(wanted: Sequence[tuple[FilePair, int, int]]) -> list[Int[np.ndarray, " _"]]:
    by_sentence = [pair.first_sequences(start, stop + 1) for pair, start, stop in wanted if _by_sentence(pair)]
    looked_up = iter(read_ranges(by_sentence))
    firsts = [next(looked_up) if _by_sentence(pair) else range(start, stop + 1) for pair, start, stop in wanted]
    ranges = [
        pair.pointers(int(first[0]), min(int(first[-1]) + 1, pair.sequences))
        for (pair, _, _), first in zip(wanted, firsts, strict=True)
    ]
    offsets = []
    for (pair, _, _), first, pointers in zip(wanted, firsts, read_ranges(ranges), strict=True):
        before = pointers // pair.dtype.itemsize
        before = np.append(before, pair.stored_tokens) if first[-1] == pair.sequences else before
        offsets.append(before if isinstance(first, range) else before[first - first[0]])
    return offsets


class Excerpt(NamedTuple):
    """Stored tokens [start, stop) of a pair, and the documents that they are in."""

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
        """Return the places in `ids` of the documents' opening and closing tokens. Refuse a document that lacks one."""
        pair, found = self.pair, []
        for verb, marker, places in (
            ("begin", pair.opening_id, offsets[:-1]),
            ("end", pair.closing_id, offsets[1:] - 1),
        ):
            if marker is None:
                continue
            inside = np.flatnonzero((self.start <= places) & (places < self.stop))
            found.append(places[inside] - self.start)
            if len(lacking := inside[ids[found[-1]] != marker]):
                raise pair.unmarked(self.documents[lacking[0]], f"does not {verb} with the id {marker}")
        return np.concatenate(found) if found else offsets[:0]


def read_sentence_starts(excerpts: Sequence[Excerpt]) -> list[Bool[np.ndarray, " _"]]:
    def first_read(pair: FilePair, start: int, stop: int, documents: range, blocks: BlockEdges | None) -> ArrayRange:
        if pair.has_sentence_file:
            return pair.sentence_bytes(start, stop, blocks)
        if not _by_sentence(pair):
            raise UserError(
                f"the objective needs sentences, and {pair.folder.path(pair.name)}.idx has none. Make it with "
                "Megatron's --split-sentences, or prepare the text instead."
            )
        return pair.first_sequences(documents.start, documents.stop + 1)

    both = list(zip(excerpts, read_ranges([first_read(*one) for one in excerpts]), strict=True))
    pointers = iter(
        read_ranges([one.pair.pointers(*map(int, got[[0, -1]])) for one, got in both if not one.pair.has_sentence_file])
    )
    marks = []
    for (pair, start, stop, *_), got in both:
        if pair.has_sentence_file:
            marks.append(np.unpackbits(got, bitorder="little").view(bool)[start % 8 :][: stop - start])
        else:
            starts = next(pointers) // pair.dtype.itemsize
            starts[got[:-1][got[:-1] < got[-1]] - got[0]] += pair.opening
            marks.append(np.isin(np.arange(start, stop), starts))
    return marks


def _by_sentence(pair: FilePair) -> bool:
    return pair.documents != pair.sequences
