"""Tokenizing a corpus into a store, in parts that depend on the corpus alone.

Files are taken in groups of about a part's size, so a large file is a group by itself, and a group's text is cut into
parts as it is read. A part is named by a hash of all that goes into its group. So any machine can make any part, a
second try keeps what the first finished, and a changed file or tokenizer can never pick up an old part.
"""

import collections
import contextlib
import glob
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from blankverse.data_pipeline.fim import Fim, FimSettings
from blankverse.data_pipeline.progress import ReadingProgress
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
from blankverse.errors import UserError
from blankverse.storage.files import json_hash
from blankverse.storage.folders import Folder
from blankverse.storage.listing import InputFile

FinishedParts = Mapping[tuple[int, int], PartMetadata]

_PART = rf"{PARTS}/[0-9a-f]{{16}}-\d{{6,}}"
_RECEIPT = re.compile(rf"{_PART}\.json")
_OWN_FILE = re.compile(
    rf"{_PART}\.(bin|idx|sentences|checksums|json)|{PARTS}/([0-9a-f]{{24}}\.(table|tokenizer)|shards-[0-9a-f]{{24}}\.begun)"
)


def list_store_files(folder: Folder) -> list[str]:
    """List the store's files but its manifest. Refuse a folder that holds other files and no store."""
    if folder.is_remote and glob.has_magic(folder.location):
        raise UserError(f"data.files would read {folder.location} as a glob. Choose an --out with no *, ? or [.")
    names = folder.names()
    own = [name for name in names if _OWN_FILE.fullmatch(name)]
    others = [name for name in names if not name.startswith(".") and "/." not in name]
    if others and not own and not (others == [MANIFEST] and _has_manifest(folder)):
        raise UserError(f"{folder.location} is not a token store: it holds {min(others)}. Choose another --out.")
    return own


def _has_manifest(folder: Folder) -> bool:
    with contextlib.suppress(UserError):
        return Manifest.find(folder) is not None
    return False


def read_finished_parts(folder: Folder, names: Sequence[str], known: FinishedParts) -> FinishedParts:
    """Add the other finished parts' receipts to `known`. A part with a lost file or a bad receipt is unfinished."""
    receipts, present = dict(known), set(names)
    unread = sorted({name for name in names if _RECEIPT.fullmatch(name)} - {f"{part_name(*key)}.json" for key in known})
    for content in folder.read_all(unread):
        with contextlib.suppress(ValueError, KeyError, TypeError):
            receipt = PartMetadata.from_bytes(content or b"")
            if present.issuperset(receipt.files):
                receipts[receipt.group, receipt.index] = receipt
    return receipts


def is_intact(folder: Folder, receipt: PartMetadata) -> bool:
    """Read a whole part and compare it with its checksums. A part of version 1 has none, and does not pass."""
    return receipt.crcs is not None and list(map(folder.crc, receipt.files)) == receipt.crcs


def delete_unused(manifest: Manifest, receipts: Sequence[PartMetadata], names: Sequence[str]) -> None:
    """Delete those of a store's files that an earlier store, or an earlier try at other inputs, has left."""
    used = {part_name(one.group, one.index) for one in receipts} | {f"{PARTS}/{manifest.inputs}"}
    manifest.folder.delete([name for name in names if name.rpartition(".")[0] not in used])


logger = logging.getLogger(__name__)

PART_CHARACTERS = 2**24

_DOCUMENT_OVERHEAD = 32
"""Counted towards a part's size for each document, which bounds the memory of its index too."""
_MARKER = ".begun"


class Shard(NamedTuple):
    """Machine `number` of `machines`, from 0."""

    number: int
    machines: int


SINGLE_SHARD = Shard(0, 1)


@dataclass(frozen=True)
class _Group:
    corpus: Corpus
    key: int
    start: int
    size: int
    """Its place among the bytes of all the files."""


@dataclass(frozen=True)
class PreparationResult:
    contents: StoreContents
    """Of the parts that are finished, by any machine."""
    manifest: Manifest | None
    """None while other machines have parts to finish."""


class Preparation:
    def __init__(self, corpus: Corpus, tokenizer: Tokenizer, fim: FimSettings | None = None) -> None:
        self._corpus, self._tokenizer = corpus, tokenizer if fim is None else tokenizer.with_special(fim.sentinels)
        self._fim = None if fim is None else fim.model_dump(mode="json")
        rearranger = None if fim is None else Fim(fim, self._tokenizer)
        if rearranger is not None:
            rearranger.check_tokenizer()
        sentences = corpus.options.settings.sentences
        self._encode = DocumentEncoder(self._tokenizer, sentences, rearranger, is_code=corpus.is_code)
        recipe: list[object] = [
            self._tokenizer.fingerprint,
            NAMING_VERSION,
            PART_CHARACTERS,
            corpus.is_code,
            *filter(None, [self._fim]),
        ]
        self._groups = list(self._grouped(recipe))
        self._size = sum(group.size for group in self._groups)
        self.inputs = json_hash([group.key for group in self._groups])[:24]

    def run(self, folder: Folder, shard: Shard = SINGLE_SHARD, *, overwrite: bool = False) -> PreparationResult:
        """Make this shard's missing parts, and the manifest if they were the last. An old store lasts until then."""
        names = list_store_files(folder)
        old = None if overwrite else Manifest.find(folder)
        if old is not None and old.inputs != self.inputs:
            raise UserError(
                f"{folder.location} holds a store of other files, options or another tokenizer, or the files have "
                "changed since, or an earlier release made it. Choose another --out, or pass --overwrite."
            )
        done = read_finished_parts(folder, names, {})
        if overwrite:
            done = self._without_damaged(folder, shard, done)
        groups = [group for group in self._groups if self._has_work(group, shard, done)]
        if groups:
            if shard.machines > 1:
                self._join_shards(folder, names, overwrite=overwrite)
            if kept := sum(len(_finished(group, done)) for group in self._groups):
                logger.info("Going on from %s finished part(s)", f"{kept:,}")
            self._make_parts(groups, folder, shard, done)
            names = list_store_files(folder)
            done = read_finished_parts(folder, names, done)
        return self._finish(folder, names, done, None if groups else old)

    def _without_damaged(self, folder: Folder, shard: Shard, done: FinishedParts) -> FinishedParts:
        """Verify this shard's finished parts, and leave out those that fail, so that they are made again."""
        groups = {group.key: group for group in self._groups}

        def is_own(key: int, index: int) -> bool:
            return key in groups and self._owner(groups[key], index, shard.machines) == shard.number

        return {place: one for place, one in done.items() if not is_own(*place) or is_intact(folder, one)}

    def _join_shards(self, folder: Folder, names: list[str], *, overwrite: bool) -> None:
        """Shards that disagree on the inputs would each finish, and the store never."""
        marker = f"{PARTS}/shards-{self.inputs}{_MARKER}"
        others = [name for name in names if name.endswith(_MARKER) and name != marker]
        if others and not overwrite:
            raise UserError(
                f"a shard began {folder.location} with other files, options or another tokenizer. Every shard needs "
                "the same paths, sizes and dates. If the inputs have changed on purpose, pass --overwrite."
            )
        folder.delete(others)
        folder.write(marker, b"")

    def _grouped(self, recipe: list[object]) -> Iterator[_Group]:
        files: list[InputFile] = []
        start = size = 0
        for file in [*self._corpus.formats, None]:
            if files and (file is None or size + file.size > PART_CHARACTERS):
                corpus = self._corpus.subset(files)
                yield _Group(corpus, int(json_hash([corpus.signature(), *recipe])[:16], 16), start, max(size, 1))
                files, start, size = [], start + max(size, 1), 0
            if file is not None:
                files.append(file)
                size += file.size

    def _owner(self, group: _Group, index: int, machines: int) -> int:
        """Each machine has an equal stretch of the bytes, and so reads only the groups that its stretch touches.

        A group's parts are spread evenly over its bytes, though their number is not known until it has been read.
        """
        position = group.start + (index * GOLDEN_RATIO % 2**64 * group.size >> 64)
        return position * machines // self._size

    def _has_work(self, group: _Group, shard: Shard, done: FinishedParts) -> bool:
        first, last = (at * shard.machines // self._size for at in (group.start, group.start + group.size - 1))
        return first <= shard.number <= last and not _is_whole(group, done)

    def _make_parts(self, groups: list[_Group], folder: Folder, shard: Shard, done: FinishedParts) -> None:
        tally, files = ReadStats(), sum(len(group.corpus.formats) for group in groups)
        progress = ReadingProgress(f"Tokenizing {files:,} file(s)", sum(group.corpus.size for group in groups))
        # Two calls are under way while the next batch is read, so the tokenizer's threads never wait for Python.
        with contextlib.closing(progress), ThreadPoolExecutor(2) as pool:
            for group in groups:
                documents = group.corpus.read(tally)
                for index in itertools.count():
                    texts = _PartTexts(documents)
                    batches = progress.following(_batches(texts), lambda: tally.bytes_read)
                    if (group.key, index) in done or self._owner(group, index, shard.machines) != shard.number:
                        collections.deque(batches, maxlen=0)
                    else:
                        part = self._tokenized(batches, pool.submit)
                        part.contents.add(StoreContents(0, 0, texts.bytes, tally.dropped, tally.text_fields))
                        if len(self._groups) == 1 and not index and not part.contents.documents and texts.is_last:
                            raise self._corpus.empty_error(part.contents.dropped)  # Before anything is written.
                        part.write(folder, group.key, index, is_last=texts.is_last)
                    tally.dropped.clear()
                    tally.text_fields.clear()
                    if texts.is_last:
                        break

    def _tokenized(self, batches: Iterator[list[str] | Document], submit: Callable[..., Future[Encoded]]) -> PartWriter:
        part = PartWriter(len(self._tokenizer))
        pending: collections.deque[Future[Encoded]] = collections.deque()

        def collect(leaving: int = 0) -> None:
            while len(pending) > leaving:
                part.add(*pending.popleft().result())

        for batch in batches:
            if isinstance(batch, list):
                pending.append(submit(self._encode, batch))
                collect(leaving=2)
            else:
                collect()
                part.add_in_blocks(self._encode.in_blocks(batch))
        collect()
        return part

    def _finish(
        self, folder: Folder, names: list[str], done: FinishedParts, current: Manifest | None
    ) -> PreparationResult:
        receipts, contents = [receipt for group in self._groups for receipt in _finished(group, done)], StoreContents()
        for receipt in receipts:
            contents.add(receipt.contents)
        if not all(_is_whole(group, done) for group in self._groups):
            if sum(name.endswith(_MARKER) for name in names) > 1:
                self._join_shards(folder, names, overwrite=False)  # They began at the same moment.
            return PreparationResult(contents, None)
        manifest = Manifest(folder, self.inputs, len(self._tokenizer), contents, self._fim)
        if not contents.documents:
            raise self._corpus.empty_error(contents.dropped)
        if current is None:
            manifest = manifest.write(receipts, self._tokenizer)
            delete_unused(manifest, receipts, names)
        else:
            manifest = current
            manifest.open()  # Finds a part that was cut short after it was written.
        if contents.text_fields:
            logger.info("Text field: %s", ", ".join(sorted(contents.text_fields)))
        if left_out := describe_dropped(contents.dropped):
            logger.info("Left out: %s", left_out)
        return PreparationResult(contents, manifest)


class _PartTexts:
    """The next part's worth of a group's documents."""

    def __init__(self, documents: Iterator[Document]) -> None:
        self._documents, self.bytes, self.is_last = documents, 0, False

    def __iter__(self) -> Iterator[Document]:
        size = 0
        for text in self._documents:
            yield text
            for chunk in iter_chunks(text) if len(text) > MAX_STRING_LENGTH else [str(text)]:
                self.bytes += len(chunk) if chunk.isascii() else len(chunk.encode())
            size += len(text) + _DOCUMENT_OVERHEAD
            if size >= PART_CHARACTERS:
                return
        self.is_last = True


def _batches(documents: Iterable[Document]) -> Iterator[list[str] | Document]:
    """Yield lists of short documents, and each long document by itself."""
    for is_long, group in itertools.groupby(documents, lambda document: len(document) > MAX_STRING_LENGTH):
        if is_long:
            yield from group
        else:
            yield from batch_texts(map(str, group))


def _finished(group: _Group, done: FinishedParts) -> list[PartMetadata]:
    """Up to the first that is missing."""
    receipts: list[PartMetadata] = []
    while receipt := done.get((group.key, len(receipts))):
        receipts.append(receipt)
    return receipts


def _is_whole(group: _Group, done: FinishedParts) -> bool:
    return any(receipt.is_last for receipt in _finished(group, done))
