"""The format of the stores that `prepare` writes, which docs/data.md specifies.

A store is many small file pairs, called parts, so that machines can write it in parallel, an interruption loses little
work, and no file is too large for one write to a bucket. Each part's metadata is written after its data. The manifest
is written last, and marks the store as finished. Both hold their own checksum and those of the files that they name.
"""

import hashlib
import io
import itertools
import json
import tempfile
import weakref
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import IO, Any

import numpy as np
from jaxtyping import Int

from blankverse.data_pipeline.fim import FimSettings
from blankverse.data_pipeline.sentences import TokenMask, mark_first_tokens
from blankverse.data_pipeline.stores.checksums import build_pages, file_crc
from blankverse.data_pipeline.stores.file_pair import CHECKSUMS, SENTENCES, FilePair, build_index, dtype_for
from blankverse.data_pipeline.stores.store import FimRange, TokenStore
from blankverse.data_pipeline.tokenizers.loader import tokenizer_from_json
from blankverse.data_pipeline.tokenizers.tokenizer import Ids, Tokenizer
from blankverse.errors import UserError
from blankverse.storage.files import check_version, json_bytes
from blankverse.storage.folders import MEMORY, CorruptStoreError, Folder, read_ranges

FORMAT_VERSION = 2
NAMING_VERSION = 1
"""An input to the hash that names a part. Increase it only when the same inputs would give different tokens."""
MANIFEST, PARTS = "token_store.json", "token_parts"

_TABLE = np.dtype([("group", "<u8"), ("index", "<u8"), ("documents", "<i8"), ("tokens", "<i8")])
_SUFFIXES = (".bin", ".idx", SENTENCES, CHECKSUMS)
_CHECKED_PARTS = 16
_SPOOL_BYTES = 2**24
_COUNTS = ("documents", "sentences", "tokens", "text_bytes")
# The fingerprint is a polynomial hash of the documents' hashes, so parts' digests can be combined by a shift.
_PRIME, _BASE = 2**255 - 19, int.from_bytes(hashlib.sha256(b"blankverse").digest()[:31])

OriginRun = tuple[str, int, int]
"""A file's address, the number in it of a document, and the number of consecutive documents from there."""


@dataclass
class StoreContents:
    """Totals over one or more parts. `add` is associative, so the result does not depend on the parts' boundaries."""

    documents: int = 0
    tokens: int = 0
    text_bytes: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    text_fields: set[str] = field(default_factory=set)
    digest: int = 0
    sentences: int = 0

    def add(self, later: "StoreContents") -> None:
        self.digest = (self.digest * pow(_BASE, later.documents, _PRIME) + later.digest) % _PRIME
        self.documents += later.documents
        self.tokens += later.tokens
        self.sentences += later.sentences
        self.text_bytes += later.text_bytes
        self.dropped.update(later.dropped)
        self.text_fields |= later.text_fields

    @property
    def fingerprint(self) -> str:
        return f"{self.digest:064x}"

    def to_json(self) -> dict[str, Any]:
        counts = {name: getattr(self, name) for name in _COUNTS}
        collections = {"dropped": dict(sorted((+self.dropped).items())), "text_fields": sorted(self.text_fields)}
        return counts | collections | {"fingerprint": self.fingerprint}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "StoreContents":
        return cls(
            **{name: stored[name] for name in _COUNTS},
            dropped=Counter(stored["dropped"]),
            text_fields=set(stored["text_fields"]),
            digest=int(stored["fingerprint"], 16),
        )


@dataclass(frozen=True)
class PartMetadata:
    """The JSON file that marks a part as finished."""

    group: int
    index: int
    is_last: bool
    """Whether this is the last part of its group."""
    contents: StoreContents
    crcs: list[int] | None
    """The CRC-32 of each of `files`, or None in version 1."""
    origins: Sequence[OriginRun] = ()
    """Where its documents came from, in order. Version 1 has none."""

    @property
    def files(self) -> list[str]:
        suffixes = _SUFFIXES[:-1] if self.crcs is None else _SUFFIXES
        return [part_name(self.group, self.index) + suffix for suffix in suffixes if self.contents.documents]

    @classmethod
    def from_bytes(cls, content: bytes) -> "PartMetadata":
        stored = json.loads(content)
        if "crcs" in stored or "own_crc" in stored:
            _verify_json(stored)
        identity = int(stored["group"], 16), stored["index"], stored["is_last"]
        return cls(*identity, StoreContents.from_json(stored), stored.get("crcs"), stored.get("origins", ()))

    def to_bytes(self) -> bytes:
        identity = {"group": f"{self.group:016x}", "index": self.index, "is_last": self.is_last}
        return _json_with_crc(identity | self.contents.to_json() | {"crcs": self.crcs, "origins": self.origins})


def read_origins(pair: FilePair) -> Sequence[OriginRun]:
    """Return the origins of a file pair's documents. A Megatron pair and a part of version 1 record none."""
    content = pair.folder.read(f"{pair.name}.json") if pair.has_checksums else None
    try:
        return PartMetadata.from_bytes(content).origins if content else ()
    except (ValueError, KeyError, TypeError) as error:
        raise CorruptStoreError(pair.folder, f"{pair.name}.json", f"it cannot be read ({error})") from None


def _to_runs(origins: Iterable[tuple[str, int]]) -> list[OriginRun]:
    groups = itertools.groupby(enumerate(origins), lambda entry: (entry[1][0], entry[1][1] - entry[0]))
    return [(*run[0][1], len(run)) for run in (list(group) for _, group in groups)]


def _json_with_crc(content: dict[str, Any]) -> bytes:
    return json_bytes(content | {"own_crc": zlib.crc32(json_bytes(content))})


def _verify_json(stored: dict[str, Any]) -> None:
    if stored.pop("own_crc") != zlib.crc32(json_bytes(stored)):
        raise ValueError("it does not match its checksum")


def part_name(group: int, index: int) -> str:
    return f"{PARTS}/{group:016x}-{index:06d}"


class PartWriter:
    """Accumulates one part. Tokens and sentence bits spill to temporary files, since a document can be any size."""

    def __init__(self, vocab_size: int) -> None:
        self.contents = StoreContents()
        self._vocab_size, self._dtype = vocab_size, dtype_for(vocab_size)
        self._ids, self._bits = (tempfile.SpooledTemporaryFile(_SPOOL_BYTES) for _ in range(2))  # noqa: SIM115
        for file in (self._ids, self._bits):
            weakref.finalize(self, file.close)
        self._lengths = [np.zeros(0, np.int64)]
        self._unpacked_marks = np.zeros(0, bool)
        self._is_kept: list[bool] = []

    def add(self, documents: Sequence[Ids], sentence_starts: TokenMask | None = None) -> None:
        """Add documents. Without `sentence_starts`, each document is one sentence."""
        kept = [ids for ids in documents if len(ids)]
        self._is_kept += [len(ids) > 0 for ids in documents]
        self.contents.dropped["empty_documents"] += len(documents) - len(kept)
        if kept:
            starts = mark_first_tokens(kept) if sentence_starts is None else sentence_starts
            content = self._append(np.concatenate(kept), starts)
            lengths = np.fromiter(map(len, kept), np.int64)
            bounds = itertools.pairwise([0, *(4 * np.cumsum(lengths)).tolist()])
            self._count(lengths, (hashlib.sha256(content[start:stop]).digest() for start, stop in bounds))

    def add_in_blocks(self, blocks: Iterable[tuple[Ids, TokenMask]]) -> None:
        """Add one document without holding all of it in memory."""
        hasher, length = hashlib.sha256(), 0
        for ids, sentence_starts in blocks:
            hasher.update(self._append(ids, sentence_starts))
            length += len(ids)
        self._is_kept.append(length > 0)
        if length:
            self._count(np.array([length]), [hasher.digest()])
        else:
            self.contents.dropped["empty_documents"] += 1

    @property
    def added(self) -> int:
        """The number of documents that have been added, with those that had no tokens."""
        return len(self._is_kept)

    def write(
        self, folder: Folder, group: int, index: int, *, is_last: bool, origins: Iterable[tuple[str, int]] = ()
    ) -> PartMetadata:
        """Write the part's files. `origins` has the file and the number of each document that was added."""
        name, crcs = part_name(group, index), []
        if self.contents.documents:
            self._bits.write(np.packbits(self._unpacked_marks, bitorder="little").tobytes())
            lengths = np.concatenate(self._lengths)
            pages = build_pages(lengths, self._ids, self._dtype.itemsize, self._bits)
            offsets = build_index(lengths, self._dtype)
            files: list[IO[bytes]] = [self._ids, io.BytesIO(offsets), self._bits, io.BytesIO(pages)]
            for suffix, file in zip(_SUFFIXES, files, strict=True):
                with file:
                    crcs.append(file_crc(file))
                    folder.upload(name + suffix, file)
        runs = _to_runs(itertools.compress(origins, self._is_kept))
        metadata = PartMetadata(group, index, is_last, self.contents, crcs, runs)
        folder.write(f"{name}.json", metadata.to_bytes())
        return metadata

    def _append(self, ids: Ids, sentence_starts: TokenMask) -> bytes:
        """Store tokens, and return the bytes that the fingerprint hashes."""
        if len(ids) and (ids.min() < 0 or ids.max() >= self._vocab_size):
            raise UserError(
                f"the tokenizer gives ids outside its vocabulary of {self._vocab_size:,}. Use another tokenizer."
            )
        self._ids.write(ids.astype(self._dtype).tobytes())
        marks = np.append(self._unpacked_marks, sentence_starts)
        whole_bytes, self._unpacked_marks = np.split(marks, [len(marks) // 8 * 8])
        self._bits.write(np.packbits(whole_bytes, bitorder="little").tobytes())
        self.contents.sentences += int(np.count_nonzero(sentence_starts))
        return ids.astype("<i4", copy=False).tobytes()

    def _count(self, lengths: Int[np.ndarray, " documents"], hashes: Iterable[bytes]) -> None:
        digest = 0
        for document_hash in hashes:
            digest = (digest * _BASE + int.from_bytes(document_hash)) % _PRIME
        self.contents.add(StoreContents(len(lengths), int(lengths.sum()), digest=digest))
        self._lengths.append(lengths)


@dataclass(frozen=True)
class Manifest:
    """The description of a finished store."""

    folder: Folder
    inputs: str
    """A hash of the store's inputs, which also names its table of parts and its copy of the tokenizer."""
    vocab_size: int
    contents: StoreContents
    fim: dict[str, Any] | None = None
    """The FIM settings, if its documents were rearranged. The store then contains FIM's special tokens."""
    format_version: int = FORMAT_VERSION
    crcs: dict[str, int] = field(default_factory=dict)
    """The CRC-32 of the table and of the tokenizer, by file name."""

    @classmethod
    def find(cls, folder: Folder) -> "Manifest | None":
        """Read a folder's manifest, or return None if it has none."""
        content = folder.read(MANIFEST)
        if content is None:
            return None
        try:
            stored = json.loads(content)
            check_version(stored, FORMAT_VERSION, f"the store {folder.location}")
            if stored["format_version"] != 1 or "own_crc" in stored:
                _verify_json(stored)
            header = stored["inputs"], stored["vocab_size"], StoreContents.from_json(stored), stored.get("fim")
            return cls(folder, *header, stored["format_version"], stored.get("crcs", {}))
        except (ValueError, KeyError, TypeError) as error:
            raise CorruptStoreError(folder, MANIFEST, f"it cannot be read ({error})") from None

    @property
    def table_file(self) -> str:
        return f"{PARTS}/{self.inputs}.table"

    @property
    def tokenizer_file(self) -> str:
        return f"{PARTS}/{self.inputs}.tokenizer"

    def write(self, parts: Sequence[PartMetadata], tokenizer: Tokenizer) -> "Manifest":
        """Finish the store, and return the manifest as written. It has version 1 if any of its parts does."""
        table = _build_table(parts)
        files = {self.table_file: table.tobytes(), self.tokenizer_file: json_bytes(tokenizer.to_json())}
        version = 1 if any(part.crcs is None for part in parts) else FORMAT_VERSION
        crcs = {name: zlib.crc32(content) for name, content in files.items()}
        written = replace(self, format_version=version, crcs=crcs)
        written._open_and_check(table)  # Check first, while any store that this replaces is intact.
        for name, content in files.items():
            self.folder.write(name, content)
        header = {name: getattr(written, name) for name in ("format_version", "inputs", "vocab_size", "crcs")}
        if self.fim:
            header["fim"] = self.fim
        self.folder.write(MANIFEST, _json_with_crc(header | self.contents.to_json()))
        return written

    def tokenizer(self) -> Tokenizer:
        try:
            return tokenizer_from_json(json.loads(self._read(self.tokenizer_file)))
        except (ValueError, KeyError, TypeError):
            raise CorruptStoreError(self.folder, self.tokenizer_file, "it is missing or cannot be read") from None

    def open(self) -> TokenStore:
        content = self._read(self.table_file)
        table = np.frombuffer(content, _TABLE, len(content) // _TABLE.itemsize)
        if len(table) < 2 or table[-1].item()[2:] != (self.contents.documents, self.contents.tokens):
            raise CorruptStoreError(self.folder, self.table_file, "it is missing or truncated")
        return self._open_and_check(table)

    def _read(self, name: str) -> bytes:
        content = self.folder.read(name) or b""
        if name in self.crcs and zlib.crc32(content) != self.crcs[name]:
            raise CorruptStoreError(self.folder, name, "it is missing or does not match its checksum")
        return content

    def _open_and_check(self, table: np.ndarray) -> TokenStore:
        """Open the store and read the ends of a few parts, to detect an incomplete copy."""
        store = self._build_store(table)
        pairs = [
            store.pair(position) for position in np.unique(np.linspace(0, len(table) - 2, _CHECKED_PARTS, dtype=int))
        ]
        read_ranges(
            [pair.ids(pair.tokens - 1, pair.tokens) for pair in pairs]
            + [pair.sentence_bytes(pair.tokens - 1, pair.tokens) for pair in pairs]
            + [pair.first_sequences(pair.documents, pair.documents + 1) for pair in pairs]
            + [pair.pages(pair.documents - 1, pair.documents) for pair in pairs if pair.has_checksums]
        )
        return store

    def _build_store(self, table: np.ndarray) -> TokenStore:
        dtype, contents = dtype_for(self.vocab_size), self.contents
        files: dict[str, Any] = {"has_sentence_file": True, "has_checksums": self.format_version > 1}

        def pair(position: int) -> FilePair:
            (group, index, *before), (_, _, *after) = table[position : position + 2].tolist()
            documents, tokens = after[0] - before[0], after[1] - before[1]
            return FilePair(self.folder, part_name(group, index), dtype, documents, documents, tokens, **files)

        store = TokenStore(
            pair, table["documents"], table["tokens"], self.vocab_size, contents.fingerprint, contents.sentences
        )
        if self.fim and self.fim["fim_rate"]:
            return replace(store, rearranged=[FimRange(0, contents.tokens, FimSettings(**self.fim))])
        return store


def store_in_memory(documents: Sequence[Ids], vocab_size: int, sentence_starts: TokenMask | None = None) -> TokenStore:
    folder, part = Folder(MEMORY), PartWriter(vocab_size)
    part.add(documents, sentence_starts)
    return Manifest(folder, "", vocab_size, part.contents)._build_store(
        _build_table([part.write(folder, 0, 0, is_last=True)])
    )


def _build_table(parts: Sequence[PartMetadata]) -> np.ndarray:
    """Return a row for each part, with the number of documents and tokens before it, and a last row of totals."""
    rows, documents, tokens = [], 0, 0
    for part in parts:
        if part.contents.documents:
            rows.append((part.group, part.index, documents, tokens))
        documents, tokens = documents + part.contents.documents, tokens + part.contents.tokens
    return np.array([*rows, (0, 0, documents, tokens)], _TABLE)
