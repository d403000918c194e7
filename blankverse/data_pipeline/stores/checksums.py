"""A part's `.checksums` file, which holds its documents' offsets together with checksums of their tokens.

Reading tokens always begins with reading offsets, so a checksum stored beside them costs no extra request. The file is
a sequence of equal-sized pages, each for `PAGE_DOCUMENTS` documents. A page divides its tokens into equal blocks, and
holds the running CRC-32 of the ids and of the sentence bits at each block edge. Any run of blocks can then be verified
in one call, which starts from the first edge's CRC and must end at the last edge's.
"""

import functools
import itertools
import zlib
from typing import IO, NamedTuple

import numpy as np
from jaxtyping import Int, UInt32

from blankverse.storage.folders import Checksum

PAGE_DOCUMENTS = 512
_MEAN_BLOCK_TOKENS = 2048
_RESIDUE = 0x2144DF1C
"""The CRC-32 of any bytes followed by their own CRC. Each page's CRC starts from this value and ends on it."""


class BlockEdges(NamedTuple):
    """The token offsets and running CRCs at some of a part's block edges, in order."""

    tokens: Int[np.ndarray, " edges"]
    id_crcs: UInt32[np.ndarray, " edges"]
    sentence_crcs: UInt32[np.ndarray, " edges"]

    @classmethod
    def from_pages(cls, pages: np.ndarray, tokens: int) -> "BlockEdges":
        return cls(_edge_tokens(pages, tokens), pages["id_crcs"], pages["sentence_crcs"])._sorted()

    def join(self, later: "BlockEdges") -> "BlockEdges":
        return BlockEdges(*map(np.append, self, later))._sorted()

    def ids_checksum(self, start: int, stop: int) -> Checksum:
        """Return the checksum of the ids in the blocks that hold tokens [start, stop)."""
        left, right = self.tokens.searchsorted(start, "right") - 1, self.tokens.searchsorted(stop)
        crcs = self.id_crcs
        return Checksum(self.tokens.item(left), self.tokens.item(right), crcs.item(left), crcs.item(right))

    def sentences_checksum(self, start: int, stop: int) -> Checksum:
        """Return the checksum of the same blocks' sentence bits, with its bounds in bytes."""
        first, last, *crcs = self._replace(id_crcs=self.sentence_crcs).ids_checksum(start, stop)
        return Checksum(-(-first // 8), -(-last // 8), *crcs)

    def _sorted(self) -> "BlockEdges":
        order = self.tokens.argsort(axis=None, kind="stable")
        return BlockEdges(*(array.take(order) for array in self))


def page_dtype(documents: int, tokens: int) -> np.dtype:
    """Return the layout of a page in a part of the given size."""
    return _page_dtype(-(-tokens // (_MEAN_BLOCK_TOKENS * -(-documents // PAGE_DOCUMENTS))))


@functools.lru_cache(4096)
def _page_dtype(blocks: int) -> np.dtype:
    crcs = [(name, "<u4", (blocks + 1,)) for name in ("id_crcs", "sentence_crcs")]
    return np.dtype([("offsets", "<i8", (PAGE_DOCUMENTS + 1,)), *crcs, ("own_crc", "<u4")])


def pages_checksum(start: int, stop: int) -> Checksum:
    return Checksum(start, stop, _RESIDUE, _RESIDUE)


def build_pages(
    lengths: Int[np.ndarray, " documents"], ids: IO[bytes], id_bytes: int, sentence_bits: IO[bytes]
) -> bytes:
    """Return the file's contents. The last page is padded by repeating its last offset."""
    offsets, tokens = np.append(0, np.cumsum(lengths)), int(lengths.sum())
    firsts = np.arange(0, len(lengths), PAGE_DOCUMENTS)
    pages = np.zeros(len(firsts), page_dtype(len(lengths), tokens))
    pages["offsets"] = offsets.take(firsts[:, None] + np.arange(PAGE_DOCUMENTS + 1), mode="clip")
    edges = _edge_tokens(pages, tokens)
    pages["id_crcs"] = _running_crcs(ids, edges * id_bytes)
    pages["sentence_crcs"] = _running_crcs(sentence_bits, -(-edges // 8))
    pages["own_crc"] = [zlib.crc32(page.tobytes()[:-4], _RESIDUE) for page in pages]
    return pages.tobytes()


def file_crc(file: IO[bytes]) -> int:
    file.seek(0)
    crc = 0
    while block := file.read(2**20):
        crc = zlib.crc32(block, crc)
    return crc


def _running_crcs(file: IO[bytes], ends: Int[np.ndarray, "pages edges"]) -> Int[np.ndarray, "pages edges"]:
    ordered, crcs = np.unique(ends), [0]
    file.seek(0)
    for start, stop in itertools.pairwise(ordered.tolist()):
        crcs.append(zlib.crc32(file.read(stop - start), crcs[-1]))
    return np.array(crcs)[ordered.searchsorted(ends)]


def _edge_tokens(pages: np.ndarray, tokens: int) -> Int[np.ndarray, "pages edges"]:
    """Return the block edges. They align to bytes of sentence bits, so adjacent pages may overlap by one byte."""
    first, last = pages["offsets"][:, :1] // 8, -(-pages["offsets"][:, -1:] // 8)
    blocks = pages["id_crcs"].shape[1] - 1
    return np.minimum(8 * (first + (last - first) * np.arange(blocks + 1) // blocks), tokens)
