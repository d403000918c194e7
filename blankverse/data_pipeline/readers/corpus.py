"""A corpus: files in a fixed order, the settings for reading them, and counts of what is left out."""

import logging
import re
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TypeVar

import webencodings

from blankverse.data_pipeline.readers import formats
from blankverse.data_pipeline.readers.documents import needs_sniffing, read_documents, sniff_format
from blankverse.data_pipeline.readers.errors import (
    AmbiguousFormatError,
    NotTextError,
    ParseError,
    UnsupportedFormatError,
)
from blankverse.data_pipeline.readers.fields import FieldChooser
from blankverse.data_pipeline.readers.long_text import Document
from blankverse.data_pipeline.readers.options import ReadOptions
from blankverse.data_pipeline.readers.outputs import is_output_or_config
from blankverse.errors import UserError
from blankverse.storage.files import json_hash
from blankverse.storage.listing import NOT_A_FILE, InputFile, list_files

logger = logging.getLogger(__name__)

# Part of every signature. Increment it whenever a change makes the same file yield different documents or sentences.
_READERS_VERSION = 2
_MAX_RECORDS_LOGGED = 5
_MAX_FILES_LOGGED = 20
_HEAD_BYTES = 4096
_POINTER = re.compile(r"version https://(git-lfs|hawser)\.github\.com/spec/v1\s|(/|(\.\./)*\.git/)annex/objects/")
_PYTHON_REFERENCE = "python-reference"
_NOT_LIBRARY = {"test", "tests", "site-packages", "dist-packages", "idlelib", "lib2to3", "encodings", "pydoc_data"}
_FORMATS_BY_SETTING = {
    "split": ("text", formats.UNKNOWN, formats.MARKUP),
    "text_field": ("json", "jsonl", *formats.TABLES, *formats.BINARY_RECORDS),
}
_DROP_REASONS = {
    "empty_documents": "empty document(s)",
    "bad_records": "bad record(s)",
    "damaged_files": "corrupt file(s), from the error onward",
    formats.BINARY: "file(s) that are not plain text",
    formats.COMPANION: "README, license, checksum, script or metadata file(s)",
    formats.TEMPORARY: "backup, log, temporary or system file(s)",
    formats.STRAY_MARKUP: "markup or settings file(s)",
    formats.OUTPUT: "config(s) or output(s) of blankverse",
}

Item = TypeVar("Item")
FileReader = Callable[[InputFile, IO[bytes], str], Iterator[Item | ParseError]]
"""A function of a file, its raw bytes and its format."""


def describe_dropped(dropped: Mapping[str, int]) -> str:
    """Return one line that lists the counts of dropped input by reason."""
    return "; ".join(f"{dropped[reason]:,} {label}" for reason, label in _DROP_REASONS.items() if dropped.get(reason))


def describe_left_out(left_out: Mapping[str, str]) -> Iterator[str]:
    """Yield one line per reason, which names the files that were left out of a listing for that reason."""
    for reason, label in _DROP_REASONS.items():
        if names := [name for name in left_out if left_out[name] == reason]:
            more = ", ..." if len(names) > _MAX_FILES_LOGGED else ""
            yield f"{len(names):,} {label}: {', '.join(names[:_MAX_FILES_LOGGED])}{more}"


@dataclass
class ReadStats:
    """Counters that are updated as documents are read."""

    dropped: Counter[str] = field(default_factory=Counter)
    text_fields: set[str] = field(default_factory=set)
    skipped_records: int = 0
    finished_bytes: int = 0
    current: IO[bytes] | None = None
    origin: tuple[str, int] = ("", 0)
    """The address of the latest item's file, and the item's number in it, from 1. Bad and blank items count too."""

    @property
    def bytes_read(self) -> int:
        """The number of bytes read so far, before decompression."""
        return self.finished_bytes + (0 if self.current is None else self.current.tell())


@dataclass(frozen=True)
class Corpus:
    """Text files that can be read as documents.

    Attributes:
        formats: The format of each file, in reading order.
        left_out: The reason for each file that was listed but is not read. These do not affect the signature.
    """

    formats: Mapping[InputFile, str]
    options: ReadOptions
    left_out: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def built_in(cls, options: ReadOptions) -> "Corpus":
        """Return the corpus that needs no files: the running Python's language reference and standard library."""
        root = Path(sysconfig.get_path("stdlib"))
        paths = {root / "pydoc_data/topics.py": _PYTHON_REFERENCE} | dict.fromkeys(sorted(_library_files(root)), "code")
        return cls({list_files(str(path), stop_at="")[0]: kind for path, kind in paths.items()}, options)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.formats)

    @property
    def is_code(self) -> bool:
        return set(self.formats.values()) <= {"code", _PYTHON_REFERENCE}

    def subset(self, files: Iterable[InputFile]) -> "Corpus":
        return Corpus({file: self.formats[file] for file in files}, self.options)

    def signature(self) -> str:
        """Return a hash that changes whenever the documents may have changed, without reading them."""
        settings = self.options.settings.model_dump(
            include={"split", "sentences", "text_field", "encoding", "skip_bad"}
        )
        files = [(file.address, file.size, file.version, kind) for file, kind in self.formats.items()]
        return json_hash([_READERS_VERSION, settings, self.options.max_characters, files])

    def uses_setting(self, name: str) -> bool:
        """Return whether a reading setting affects any file. The schema cannot tell, as it never sees the files."""
        if name == "encoding":
            return any(kind not in formats.BINARY_RECORDS for kind in self.formats.values())
        if name not in _FORMATS_BY_SETTING:
            return True
        settings, affected = self.options.settings, _FORMATS_BY_SETTING[name]
        # Sniffing opens a file, so first try the formats that are already known.
        if any(kind in affected and not needs_sniffing(kind, settings) for kind in self.formats.values()):
            return True
        unknown = (file for file, kind in self.formats.items() if needs_sniffing(kind, settings))
        return any(sniff_format(file, self.options) in (None, *affected) for file in unknown)

    def __iter__(self) -> Iterator[str]:
        return map(str, self.documents())

    def documents(self) -> Iterator[Document]:
        """Yield the documents without loading long ones into memory. Raise `UserError` if there are none."""
        stats, is_empty = ReadStats(), True
        for document in self.read(stats):
            is_empty = False
            yield document
        if is_empty:
            raise self.empty_error(stats.dropped)
        if left_out := describe_dropped(stats.dropped):
            logger.info("Left out: %s", left_out)

    def read(self, stats: ReadStats) -> Iterator[Document]:
        """Yield the documents that are not blank, and update `stats`."""

        def read_file(file: InputFile, raw: IO[bytes], kind: str) -> Iterator[Document | ParseError]:
            if kind == _PYTHON_REFERENCE:
                from pydoc_data.topics import topics

                return iter(topics.values())
            return read_documents(file, raw, kind, FieldChooser(self.options, stats.text_fields.add))

        for document in self.items(read_file, stats):
            if document and not document.isspace():
                yield document
            else:
                stats.dropped["empty_documents"] += 1

    def items(self, read: FileReader[Item], stats: ReadStats) -> Iterator[Item]:
        """Yield what `read` finds in each file. Bad input raises `UserError`, or is counted if `skip_bad` is set."""
        stats.dropped.update(self.left_out.values())
        for file, kind in self.formats.items():
            try:
                for number, item in enumerate(self._read_file(file, kind, read, stats), 1):
                    stats.origin = file.address, number
                    if isinstance(item, ParseError):
                        self._skip_or_raise(item, file, "bad_records", stats)
                    else:
                        yield item
            except ParseError as error:
                # A .txt file that is full of NULs is more likely to be UTF-16 than an image.
                is_binary = isinstance(error, NotTextError) and kind in (formats.UNKNOWN, formats.MARKUP, "code")
                is_misnamed = isinstance(error, UnsupportedFormatError) and kind == "text"
                if (is_binary or is_misnamed) and not file.is_explicit:
                    logger.info("Left out %s.", error.describe(file.name))
                    stats.dropped[formats.BINARY] += 1
                else:
                    self._skip_or_raise(error, file, "damaged_files", stats)
            stats.finished_bytes += file.size

    def empty_error(self, dropped: Mapping[str, int]) -> UserError:
        files = list(self.formats)
        what = f"{files[0].name} holds" if len(files) == 1 else f"its {len(files):,} files hold"
        left_out = f" (left out: {describe_dropped(dropped)})" if any(dropped.values()) else ""
        return UserError(f"the corpus is empty: {what} no text{left_out}. Check {self.options.setting('files')}.")

    def _skip_or_raise(self, error: ParseError, file: InputFile, reason: str, stats: ReadStats) -> None:
        skip_bad, setting = self.options.settings.skip_bad, self.options.setting
        if self.formats[file] != "code" and "code" in self.formats.values() and not skip_bad:
            error.hint += f", or {setting('format', 'code')} if it is all source code"
        message = f"{error.describe(file.name)}."
        if isinstance(error, AmbiguousFormatError):
            raise UserError(message) from None
        if not skip_bad:
            raise UserError(f"{message} To skip and count such input, set {setting('skip_bad', 'true')}.") from None
        stats.dropped[reason] += 1
        if reason == "bad_records":
            stats.skipped_records += 1
        if reason != "bad_records" or stats.skipped_records <= _MAX_RECORDS_LOGGED:
            logger.warning("Skipped %s", message)

    def _read_file(
        self, file: InputFile, kind: str, read: FileReader[Item], stats: ReadStats
    ) -> Iterator[Item | ParseError]:
        if file.version == NOT_A_FILE:
            raise ParseError("it is a broken link, a pipe or a device", hint="Name regular files")
        if kind == formats.BINARY:
            raise NotTextError("this kind of file cannot be read", hint="Unpack it or convert it to text")
        with file.open() as stats.current:
            try:
                head, _ = webencodings.decode(stats.current.read(_HEAD_BYTES), "utf-8")
                stats.current.seek(0)
                if _POINTER.match(head):
                    raise ParseError(
                        "it is a Git LFS or git-annex pointer, and its content was never downloaded",
                        hint="Run `git lfs pull` or `git annex get`",
                    )
                if not file.is_explicit and is_output_or_config(head):
                    logger.info("Left out %s", *describe_left_out({file.name: formats.OUTPUT}))
                    stats.dropped[formats.OUTPUT] += 1
                else:
                    yield from read(file, stats.current, kind)
            finally:
                stats.current = None


def _library_files(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.is_dir() and path.name.isidentifier() and path.name not in _NOT_LIBRARY:
            yield from _library_files(path)
        elif path.suffix == ".py" and not path.name.startswith("_sysconfigdata"):
            yield path
