"""Tokenizing a corpus into a store, in parts whose boundaries depend only on the corpus.

Files are taken in groups of about a part's size, so a large file is a group by itself, and a group's text is divided
into parts as it is read. A part is named by a hash of all of its group's inputs. So any machine can write any part, a
retry keeps the finished parts, and a changed file or tokenizer can never reuse an old part. Only files whose names
match a store's own are ever replaced or deleted.
"""

import collections
import contextlib
import glob
import itertools
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from blankverse.data_pipeline.fim import Fim, FimSettings
from blankverse.data_pipeline.readers.corpus import Corpus, ReadStats, describe_dropped
from blankverse.data_pipeline.readers.long_text import MAX_STRING_LENGTH, Document, iter_chunks
from blankverse.data_pipeline.rows import GOLDEN_RATIO
from blankverse.data_pipeline.sentences import DocumentEncoder, Encoded
from blankverse.data_pipeline.stores.manifest import (
    MANIFEST,
    NAMING_VERSION,
    PARTS,
    Manifest,
    PartMetadata,
    PartWriter,
    StoreContents,
    part_name,
)
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer, batch_texts
from blankverse.display import ByteProgress
from blankverse.errors import UserError
from blankverse.storage.files import json_hash
from blankverse.storage.folders import Folder
from blankverse.storage.listing import InputFile

logger = logging.getLogger(__name__)

PART_CHARACTERS = 2**24

_DOCUMENT_OVERHEAD = 32
"""The characters added to a part's size for each document, which also bounds the size of its index."""
_MARKER = ".begun"

FinishedParts = Mapping[tuple[int, int], PartMetadata]
"""The metadata of each finished part, by its group's key and its index in the group."""

_PART = rf"{PARTS}/[0-9a-f]{{16}}-\d{{6,}}"
_METADATA_FILE = re.compile(rf"{_PART}\.json")
_STORE_FILE = re.compile(
    rf"{_PART}\.(bin|idx|sentences|checksums|json)|{PARTS}/([0-9a-f]{{24}}\.(table|tokenizer)|shards-[0-9a-f]{{24}}\.begun)"
)


class Shard(NamedTuple):
    """The work of machine `number` out of `machines`, counting from 0."""

    number: int
    machines: int


SINGLE_SHARD = Shard(0, 1)


@dataclass(frozen=True)
class _Group:
    """Consecutive files, which are bytes [start, start + size) of the whole corpus."""

    corpus: Corpus
    key: int
    start: int
    size: int


@dataclass(frozen=True)
class PreparationResult:
    contents: StoreContents
    """The totals over the parts that any machine has finished."""
    manifest: Manifest | None
    """The finished store's manifest, or None while other machines have parts to finish."""


class Preparation:
    """The job of tokenizing one corpus. `inputs` is a hash of everything that determines the store.

    With `max_tokens`, the store ends with the document that reaches that many tokens, and no later file is opened.
    """

    def __init__(
        self, corpus: Corpus, tokenizer: Tokenizer, fim: FimSettings | None = None, max_tokens: int | None = None
    ) -> None:
        self._corpus, self._max_tokens = corpus, max_tokens or sys.maxsize
        self._tokenizer = tokenizer if fim is None else tokenizer.with_special(fim.sentinels)
        recipe: list[object] = [self._tokenizer.fingerprint, NAMING_VERSION, PART_CHARACTERS, corpus.is_code]
        if max_tokens is not None:
            recipe.append(max_tokens)
        self._fim, rearranger = None, None
        if fim is not None:
            rearranger = Fim(fim, self._tokenizer)
            rearranger.check_tokenizer()
            self._fim = fim.model_dump(mode="json")
            recipe.append(self._fim)
        sentences = corpus.options.settings.sentences
        self._encode = DocumentEncoder(self._tokenizer, sentences, rearranger, is_code=corpus.is_code)
        self._groups = list(self._group_files(recipe))
        self._size = sum(group.size for group in self._groups)
        self.inputs = json_hash([group.key for group in self._groups])[:24]

    def run(self, folder: Folder, shard: Shard = SINGLE_SHARD, *, overwrite: bool = False) -> PreparationResult:
        """Write this shard's missing parts, and then the manifest if every part is finished.

        An existing store in the folder stays readable until the new manifest is written.
        """
        names = _list_store_files(folder)
        old = None if overwrite else Manifest.find(folder)
        if old is not None and old.inputs != self.inputs:
            raise UserError(
                f"{folder.location} holds a different store: the files, options or tokenizer have changed, or an "
                "earlier release prepared it. Choose another --out, or pass --overwrite."
            )
        done = _read_finished_parts(folder, names, {})
        if overwrite:
            done = self._drop_corrupt(folder, shard, done)
        groups = [group for group in self._needed_groups(done) if self._has_work(group, shard, done)]
        if groups:
            if shard.machines > 1:
                self._join_shards(folder, names, overwrite=overwrite)
            if kept := sum(len(_finished_parts(group, done)) for group in self._groups):
                logger.info("Resuming from %s finished part(s)", f"{kept:,}")
            self._write_parts(groups, folder, shard, done)
            names = _list_store_files(folder)
            done = _read_finished_parts(folder, names, done)
        return self._finish(folder, names, done, None if groups else old)

    def _drop_corrupt(self, folder: Folder, shard: Shard, done: FinishedParts) -> FinishedParts:
        """Verify this shard's finished parts, and drop those that fail so that they are written again."""
        groups = {group.key: group for group in self._groups}

        def is_own(key: int, index: int) -> bool:
            return key in groups and self._owner(groups[key], index, shard.machines) == shard.number

        return {key: part for key, part in done.items() if not is_own(*key) or _is_intact(folder, part)}

    def _join_shards(self, folder: Folder, names: list[str], *, overwrite: bool) -> None:
        """Check that all shards have the same inputs. Otherwise each would finish, but the store never would."""
        marker = f"{PARTS}/shards-{self.inputs}{_MARKER}"
        others = [name for name in names if name.endswith(_MARKER) and name != marker]
        if others and not overwrite:
            raise UserError(
                f"another shard started {folder.location} with different files, options or tokenizer. Every shard "
                "needs the same paths, sizes and modification times. If the change is intended, pass --overwrite."
            )
        folder.delete(others)
        folder.write(marker, b"")

    def _group_files(self, recipe: list[object]) -> Iterator[_Group]:
        files: list[InputFile] = []
        earlier: list[int] = []
        start = size = 0
        for file in [*self._corpus.formats, None]:
            if files and (file is None or size + file.size > PART_CHARACTERS):
                corpus = self._corpus.subset(files)
                key = int(json_hash([corpus.signature(), *recipe, *earlier])[:16], 16)
                # Where a limit cuts a group depends on all the groups before it.
                earlier = [key] if self._max_tokens < sys.maxsize else []
                yield _Group(corpus, key, start, max(size, 1))
                files, start, size = [], start + max(size, 1), 0
            if file is not None:
                files.append(file)
                size += file.size

    def _owner(self, group: _Group, index: int, machines: int) -> int:
        """Return the machine that writes a part.

        Each machine owns an equal range of the corpus's bytes, and so reads only the groups that overlap it. A group's
        parts are spread evenly over its bytes, even though their number is unknown until it has been read.
        """
        position = group.start + (index * GOLDEN_RATIO % 2**64 * group.size >> 64)
        return position * machines // self._size

    def _needed_groups(self, done: FinishedParts) -> Iterator[_Group]:
        """Yield the groups in order, until the finished parts before the next one hold `max_tokens`."""
        tokens = 0
        for group in self._groups:
            if tokens >= self._max_tokens:
                return
            yield group
            tokens += sum(part.contents.tokens for part in _finished_parts(group, done))

    def _has_work(self, group: _Group, shard: Shard, done: FinishedParts) -> bool:
        first, last = (offset * shard.machines // self._size for offset in (group.start, group.start + group.size - 1))
        return first <= shard.number <= last and not _is_complete(group, done)

    def _write_parts(self, groups: list[_Group], folder: Folder, shard: Shard, done: FinishedParts) -> None:
        stats = ReadStats()
        files = sum(len(group.corpus.formats) for group in groups)
        progress = ByteProgress(f"Tokenizing {files:,} file(s)", sum(group.corpus.size for group in groups))
        # Two calls are in flight while the next batch is read, so the tokenizer's threads never wait for Python.
        with contextlib.closing(progress), ThreadPoolExecutor(2) as pool:
            room, keys = self._max_tokens, {group.key for group in groups}
            for group in self._groups:
                if room <= 0:
                    break
                if group.key not in keys:
                    room -= sum(part.contents.tokens for part in _finished_parts(group, done))
                    continue
                documents = group.corpus.read(stats)
                for index in itertools.count():
                    texts, finished = _PartTexts(documents, stats), done.get((group.key, index))
                    batches = progress.track(_batch_documents(texts), lambda: stats.bytes_read)
                    if finished or self._owner(group, index, shard.machines) != shard.number:
                        collections.deque(batches, maxlen=0)
                    else:
                        part = self._tokenize(batches, pool.submit, room)
                        text_bytes = sum(texts.sizes[: part.added])
                        part.contents.add(StoreContents(0, 0, text_bytes, stats.dropped, stats.text_fields))
                        if len(self._groups) == 1 and not index and not part.contents.documents and texts.is_last:
                            raise self._corpus.empty_error(part.contents.dropped)  # Before anything is written.
                        is_last = texts.is_last or part.contents.tokens >= room
                        finished = part.write(folder, group.key, index, is_last=is_last, origins=texts.origins)
                    room -= finished.contents.tokens if finished else 0
                    stats.dropped.clear()
                    stats.text_fields.clear()
                    if texts.is_last or room <= 0:
                        break

    def _tokenize(
        self, batches: Iterator[list[str] | Document], submit: Callable[..., Future[Encoded]], room: int
    ) -> PartWriter:
        part = PartWriter(len(self._tokenizer))
        pending: collections.deque[Future[Encoded]] = collections.deque()

        def collect(max_pending: int = 0) -> None:
            while len(pending) > max_pending and (left := room - part.contents.tokens) > 0:
                documents, sentence_starts = pending.popleft().result()
                ends = np.cumsum(list(map(len, documents)))
                count = min(int(ends.searchsorted(left)) + 1, len(documents))
                part.add(documents[:count], sentence_starts[: ends[count - 1]])

        for batch in batches:
            if isinstance(batch, list):
                pending.append(submit(self._encode, batch))
                collect(max_pending=2)
            else:
                collect()
                if part.contents.tokens < room:
                    part.add_in_blocks(self._encode.in_blocks(batch))
            if part.contents.tokens >= room:
                break
        collect()
        return part

    def _finish(
        self, folder: Folder, names: list[str], done: FinishedParts, current: Manifest | None
    ) -> PreparationResult:
        groups = list(self._needed_groups(done))
        parts = [part for group in groups for part in _finished_parts(group, done)]
        contents = StoreContents()
        for part in parts:
            contents.add(part.contents)
        if not all(_is_complete(group, done) for group in groups):
            if sum(name.endswith(_MARKER) for name in names) > 1:
                self._join_shards(folder, names, overwrite=False)  # They started at the same time.
            return PreparationResult(contents, None)
        manifest = Manifest(folder, self.inputs, len(self._tokenizer), contents, self._fim)
        if not contents.documents:
            raise self._corpus.empty_error(contents.dropped)
        if current is None:
            manifest = manifest.write(parts, self._tokenizer)
            _delete_unused(manifest, parts, names)
        else:
            manifest = current
            manifest.open()  # Detects a part that was truncated after it was written.
        if contents.text_fields:
            logger.info("Text field: %s", ", ".join(sorted(contents.text_fields)))
        if left_out := describe_dropped(contents.dropped):
            logger.info("Left out: %s", left_out)
        return PreparationResult(contents, manifest)


class _PartTexts:
    """Iterates over the documents of a group's next part, and notes each one's size in bytes and its origin."""

    def __init__(self, documents: Iterator[Document], stats: ReadStats) -> None:
        self._documents, self._stats = documents, stats
        self.sizes: list[int] = []
        self.origins: list[tuple[str, int]] = []
        self.is_last = False

    def __iter__(self) -> Iterator[Document]:
        size = 0
        for text in self._documents:
            chunks = iter_chunks(text) if len(text) > MAX_STRING_LENGTH else [str(text)]
            self.sizes.append(sum(len(chunk) if chunk.isascii() else len(chunk.encode()) for chunk in chunks))
            self.origins.append(self._stats.origin)
            yield text
            size += len(text) + _DOCUMENT_OVERHEAD
            if size >= PART_CHARACTERS:
                return
        self.is_last = True


def _batch_documents(documents: Iterable[Document]) -> Iterator[list[str] | Document]:
    """Yield lists of short documents, and each long document by itself."""
    for is_long, group in itertools.groupby(documents, lambda document: len(document) > MAX_STRING_LENGTH):
        if is_long:
            yield from group
        else:
            yield from batch_texts(map(str, group))


def _finished_parts(group: _Group, done: FinishedParts) -> list[PartMetadata]:
    """Return a group's finished parts, up to the first one that is missing."""
    parts: list[PartMetadata] = []
    while part := done.get((group.key, len(parts))):
        parts.append(part)
    return parts


def _is_complete(group: _Group, done: FinishedParts) -> bool:
    return any(part.is_last for part in _finished_parts(group, done))


def _list_store_files(folder: Folder) -> list[str]:
    """List a store's files, except its manifest. Reject a folder that holds other files and no store."""
    if folder.is_remote and glob.has_magic(folder.location):
        raise UserError(f"data.files would read {folder.location} as a glob. Choose an --out with no *, ? or [.")
    names = folder.names()
    own = [name for name in names if _STORE_FILE.fullmatch(name)]
    others = [name for name in names if not name.startswith(".") and "/." not in name]
    if others and not own and not (others == [MANIFEST] and _has_manifest(folder)):
        raise UserError(f"{folder.location} is not a token store: it holds {min(others)}. Choose another --out.")
    return own


def _has_manifest(folder: Folder) -> bool:
    with contextlib.suppress(UserError):
        return Manifest.find(folder) is not None
    return False


def _read_finished_parts(folder: Folder, names: Sequence[str], known: FinishedParts) -> FinishedParts:
    """Return `known` plus the other finished parts. A part with a missing file or corrupt metadata is unfinished."""
    parts, present = dict(known), set(names)
    unread = sorted(
        {name for name in names if _METADATA_FILE.fullmatch(name)} - {f"{part_name(*key)}.json" for key in known}
    )
    for content in folder.read_all(unread):
        with contextlib.suppress(ValueError, KeyError, TypeError):
            part = PartMetadata.from_bytes(content or b"")
            if present.issuperset(part.files):
                parts[part.group, part.index] = part
    return parts


def _is_intact(folder: Folder, part: PartMetadata) -> bool:
    """Read a whole part and verify its checksums. A version 1 part has none, and so fails."""
    return part.crcs is not None and list(map(folder.crc, part.files)) == part.crcs


def _delete_unused(manifest: Manifest, parts: Sequence[PartMetadata], names: Sequence[str]) -> None:
    """Delete the files left by an earlier store, or by an earlier attempt with different inputs."""
    used = {part_name(part.group, part.index) for part in parts} | {f"{PARTS}/{manifest.inputs}"}
    manifest.folder.delete([name for name in names if name.rpartition(".")[0] not in used])
