"""A corpus: files in a fixed order, how to read them, and a count of whatever reading leaves out."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO, TypeVar

import webencodings

from blankverse.data_pipeline.readers import built_in
from blankverse.data_pipeline.readers.documents import documents_in
from blankverse.data_pipeline.readers.errors import AmbiguousFormatError, NotTextError, ParseError
from blankverse.data_pipeline.readers.fields import FieldChooser
from blankverse.data_pipeline.readers.formats import BINARY, COMPANION, MARKUP, OUTPUT, STRAY_MARKUP, TEMPORARY, UNKNOWN
from blankverse.data_pipeline.readers.long_text import Document
from blankverse.data_pipeline.readers.options import ReadOptions
from blankverse.data_pipeline.readers.outputs import is_output_or_config
from blankverse.data_pipeline.readers.streams import UnsupportedFormatError
from blankverse.errors import UserError
from blankverse.storage.files import json_hash
from blankverse.storage.listing import NOT_A_FILE, InputFile

logger = logging.getLogger(__name__)

# Part of every signature. Raise it when the same file comes to give other documents or sentences.
_READERS_VERSION = 2
_RECORDS_SHOWN, _FILES_SHOWN = 5, 20
_HEAD_BYTES = 4096
_POINTER = re.compile(r"version https://(git-lfs|hawser)\.github\.com/spec/v1\s|(/|(\.\./)*\.git/)annex/objects/")

Item = TypeVar("Item")
FileReader = Callable[[InputFile, IO[bytes], str], Iterator[Item | ParseError]]
"""Given a file, its bytes as they are stored, and its format."""

DROPPED = {
    "empty_documents": "empty document(s)",
    "bad_records": "bad record(s)",
    "damaged_files": "damaged file(s), from the fault on",
    BINARY: "file(s) that are not plain text",
    COMPANION: "README, licence, checksum, script or metadata file(s)",
    TEMPORARY: "backup, log, temporary or system file(s)",
    STRAY_MARKUP: "markup or settings file(s)",
    OUTPUT: "config(s) or output(s) of blankverse",
}


def describe_dropped(dropped: Mapping[str, int]) -> str:
    return "; ".join(f"{dropped[reason]:,} {words}" for reason, words in DROPPED.items() if dropped.get(reason))


def name_left_out(left_out: Mapping[str, str]) -> Iterator[str]:
    """Describe the files that were left out of a listing, with one line for each reason."""
    for reason, words in DROPPED.items():
        if names := [name for name, own in left_out.items() if own == reason]:
            more = ", ..." if len(names) > _FILES_SHOWN else ""
            yield f"{len(names):,} {words}: {', '.join(names[:_FILES_SHOWN])}{more}"


@dataclass
class ReadStats:
    """Kept up to date as documents are read."""

    dropped: Counter[str] = field(default_factory=Counter)
    text_fields: set[str] = field(default_factory=set)
    skipped_records: int = 0
    finished_bytes: int = 0
    current: IO[bytes] | None = None

    @property
    def bytes_read(self) -> int:
        """Of the files as they are stored."""
        return self.finished_bytes + (0 if self.current is None else self.current.tell())


@dataclass(frozen=True)
class Corpus:
    formats: Mapping[InputFile, str]
    options: ReadOptions
    left_out: Mapping[str, str] = field(default_factory=dict)
    """The files that were listed and are not read, with the reason for each. They do not affect the signature."""

    @classmethod
    def built_in(cls, options: ReadOptions) -> "Corpus":
        return cls(built_in.formats(), options)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.formats)

    @property
    def is_code(self) -> bool:
        return set(self.formats.values()) <= {"code", built_in.REFERENCE}

    def subset(self, files: Iterable[InputFile]) -> "Corpus":
        return Corpus({file: self.formats[file] for file in files}, self.options)

    def signature(self) -> str:
        """Changes when the documents may have changed, and reads none of them."""
        settings = self.options.settings.model_dump(
            include={"split", "sentences", "text_field", "encoding", "skip_bad"}
        )
        files = [(file.address, file.size, file.version, kind) for file, kind in self.formats.items()]
        return json_hash([_READERS_VERSION, settings, self.options.limit, files])

    def __iter__(self) -> Iterator[str]:
        return map(str, self.documents())

    def documents(self) -> Iterator[Document]:
        """Yield the documents without loading long ones into memory. Finding none is an error."""
        tally, empty = ReadStats(), True
        for document in self.read(tally):
            empty = False
            yield document
        if empty:
            raise self.empty_error(tally.dropped)
        if left_out := describe_dropped(tally.dropped):
            logger.info("Left out: %s", left_out)

    def read(self, tally: ReadStats) -> Iterator[Document]:
        """The documents that hold any text."""

        def documents(file: InputFile, stored: IO[bytes], kind: str) -> Iterator[Document | ParseError]:
            return documents_in(file, stored, kind, FieldChooser(self.options, tally.text_fields.add))

        for document in self.items(documents, tally):
            if document and not document.isspace():
                yield document
            else:
                tally.dropped["empty_documents"] += 1

    def items(self, read: FileReader[Item], tally: ReadStats) -> Iterator[Item]:
        """What `read` finds in each file. Its faults end the reading, or are left out and counted."""
        tally.dropped.update(self.left_out.values())
        for file, kind in self.formats.items():
            try:
                for item in self._read_file(file, kind, read, tally):
                    if isinstance(item, ParseError):
                        self._skip(item, file, "bad_records", tally)
                    else:
                        yield item
            except ParseError as fault:
                # A .txt that is full of NULs is more likely UTF-16 than a picture.
                is_binary = isinstance(fault, NotTextError) and kind in (UNKNOWN, MARKUP, "code")
                if not file.named and (is_binary or (isinstance(fault, UnsupportedFormatError) and kind == "text")):
                    logger.info("Left out %s.", fault.describe(file.name))
                    tally.dropped[BINARY] += 1
                else:
                    self._skip(fault, file, "damaged_files", tally)
            tally.finished_bytes += file.size

    def empty_error(self, dropped: Mapping[str, int]) -> UserError:
        files = list(self.formats)
        what = f"{files[0].name} holds" if len(files) == 1 else f"its {len(files):,} files hold"
        left_out = f" (left out: {describe_dropped(dropped)})" if any(dropped.values()) else ""
        return UserError(f"the corpus is empty: {what} no text{left_out}. Check {self.options.spell('files')}.")

    def _skip(self, fault: ParseError, file: InputFile, reason: str, tally: ReadStats) -> None:
        if self.formats[file] != "code" and "code" in self.formats.values() and not self.options.settings.skip_bad:
            fault.hint += f", or {self.options.spell('format', 'code')} if it is all source code"
        if isinstance(fault, AmbiguousFormatError):
            raise UserError(f"{fault.describe(file.name)}.") from None
        if not self.options.settings.skip_bad:
            skipping = self.options.spell("skip_bad", "true")
            raise UserError(
                f"{fault.describe(file.name)}. To leave out and count such input, set {skipping}."
            ) from None
        tally.dropped[reason] += 1
        tally.skipped_records += reason == "bad_records"
        if reason != "bad_records" or tally.skipped_records <= _RECORDS_SHOWN:
            logger.warning("Skipped %s.", fault.describe(file.name))

    def _read_file(
        self, file: InputFile, kind: str, read: FileReader[Item], tally: ReadStats
    ) -> Iterator[Item | ParseError]:
        if file.version == NOT_A_FILE:
            raise ParseError("it is a broken link, a pipe or a device", hint="Name regular files")
        if kind == BINARY:
            raise NotTextError("this kind of file cannot be read", hint="Unpack it or convert it to text")
        with file.open() as tally.current:
            try:
                head, _ = webencodings.decode(tally.current.read(_HEAD_BYTES), "utf-8")
                tally.current.seek(0)
                if _POINTER.match(head):
                    raise ParseError(
                        "it is a Git LFS or git-annex pointer, and its content was never downloaded",
                        hint="Run `git lfs pull` or `git annex get`",
                    )
                if not file.named and is_output_or_config(head):
                    logger.info("Left out %s", *name_left_out({file.name: OUTPUT}))
                    tally.dropped[OUTPUT] += 1
                else:
                    yield from read(file, tally.current, kind)
            finally:
                tally.current = None
