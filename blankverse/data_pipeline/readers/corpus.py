"""A corpus: files in a fixed order, how to read them, and a count of whatever reading leaves out."""

import contextlib
import logging
import shutil
import sysconfig
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TypeVar

from blankverse.data_pipeline.readers.faults import Ambiguity, Fault, NotText, Options
from blankverse.data_pipeline.readers.fields import Documents, FieldChooser
from blankverse.data_pipeline.readers.formats import BINARY, COMPANION, TABLES, UNKNOWN, compression_of, formats_of
from blankverse.data_pipeline.readers.json_records import json_records
from blankverse.data_pipeline.readers.listing import NOT_A_FILE, InputFile, list_files
from blankverse.data_pipeline.readers.plain_text import read_code, read_prose
from blankverse.data_pipeline.readers.streams import Text, blocks
from blankverse.data_pipeline.readers.tables import read_table
from blankverse.errors import UserError
from blankverse.files import json_hash

logger = logging.getLogger(__name__)

# Part of every signature. Raise it when the same file comes to give other documents or sentences.
_READERS_VERSION = 1
_FAULTS_SHOWN = 5
_REFERENCE = "python-reference"
_NOT_LIBRARY = {"test", "tests", "site-packages", "dist-packages", "idlelib", "lib2to3", "encodings", "pydoc_data"}

Item = TypeVar("Item")
FileReader = Callable[[InputFile, IO[bytes], str], Iterator[Item | Fault]]
"""Given a file, its bytes as they are stored, and its format."""

DROPPED = {
    "empty_documents": "empty document(s)",
    "bad_records": "bad record(s)",
    "damaged_files": "damaged file(s), from the fault on",
    "binary_files": "file(s) that are not text",
    "companion_files": "README, licence or metadata file(s)",
}


def describe_dropped(dropped: Mapping[str, int]) -> str:
    return "; ".join(f"{dropped[reason]:,} {words}" for reason, words in DROPPED.items() if dropped.get(reason))


@dataclass
class Tally:
    """Kept up to date as documents are read."""

    dropped: Counter[str] = field(default_factory=Counter)
    text_fields: set[str] = field(default_factory=set)
    faults: int = 0
    finished_bytes: int = 0
    current: IO[bytes] | None = None

    @property
    def bytes_read(self) -> int:
        """Of the files as they are stored."""
        return self.finished_bytes + (0 if self.current is None else self.current.tell())


@dataclass(frozen=True)
class Corpus:
    formats: Mapping[InputFile, str]
    options: Options

    @classmethod
    def of(cls, listings: Iterable[Sequence[InputFile]], options: Options) -> "Corpus":
        """A file that several folders or globs name is read once, where it first comes."""
        found: dict[str, tuple[InputFile, str]] = {}
        for files in listings:
            for file, kind in zip(files, formats_of(files, options.settings), strict=True):
                found.setdefault(file.address, (file, kind))
        return cls(dict(found.values()), options)

    @classmethod
    def built_in(cls, options: Options) -> "Corpus":
        """The running Python's language reference and the source of its standard library."""
        root = Path(sysconfig.get_path("stdlib"))
        formats = {root / "pydoc_data/topics.py": _REFERENCE} | dict.fromkeys(sorted(_library_files(root)), "code")
        return cls({list_files(str(path), stop_at="")[0]: kind for path, kind in formats.items()}, options)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.formats)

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
        """The documents. Finding none is an error."""
        tally, empty = Tally(), True
        for document in self.read(tally):
            empty = False
            yield document
        if empty:
            raise self.emptiness(tally.dropped)
        if left_out := describe_dropped(tally.dropped):
            logger.info("Left out: %s", left_out)

    def read(self, tally: Tally) -> Iterator[str]:
        """The documents that hold any text."""

        def documents(file: InputFile, stored: IO[bytes], kind: str) -> Documents:
            return _documents(file, stored, kind, FieldChooser(self.options, tally.text_fields.add))

        for document in self.items(documents, tally):
            if document and not document.isspace():
                yield document
            else:
                tally.dropped["empty_documents"] += 1

    def items(self, read: FileReader[Item], tally: Tally) -> Iterator[Item]:
        """What `read` finds in each file. Its faults end the reading, or are left out and counted."""
        for file, kind in self.formats.items():
            try:
                for item in self._read_file(file, kind, read, tally):
                    if isinstance(item, Fault):
                        self._skip(item, file, "bad_records", tally)
                    else:
                        yield item
            except Fault as fault:
                # A .txt that is full of NULs is more likely UTF-16 than a picture.
                if isinstance(fault, NotText) and not file.named and kind in (BINARY, UNKNOWN, "code"):
                    tally.dropped["binary_files"] += 1
                else:
                    self._skip(fault, file, "damaged_files", tally)
            tally.finished_bytes += file.size

    def emptiness(self, dropped: Mapping[str, int]) -> UserError:
        files = list(self.formats)
        what = f"{files[0].name} holds" if len(files) == 1 else f"its {len(files):,} files hold"
        left_out = f" (left out: {describe_dropped(dropped)})" if any(dropped.values()) else ""
        return UserError(f"the corpus is empty: {what} no text{left_out}. Check {self.options.spell('files')}.")

    def _skip(self, fault: Fault, file: InputFile, reason: str, tally: Tally) -> None:
        if self.formats[file] != "code" and "code" in self.formats.values() and not self.options.settings.skip_bad:
            fault.way_out += f", or {self.options.spell('format', 'code')} if it is all source code"
        if isinstance(fault, Ambiguity):
            raise UserError(f"{fault.describe(file.name)}.") from None
        if not self.options.settings.skip_bad:
            skipping = self.options.spell("skip_bad", "true")
            raise UserError(
                f"{fault.describe(file.name)}. To leave out and count such input, set {skipping}."
            ) from None
        tally.dropped[reason] += 1
        tally.faults += 1
        if tally.faults <= _FAULTS_SHOWN:
            logger.warning("Skipped %s.", fault.describe(file.name))

    def _read_file(self, file: InputFile, kind: str, read: FileReader[Item], tally: Tally) -> Iterator[Item | Fault]:
        if kind == COMPANION:
            tally.dropped["companion_files"] += 1
        elif file.version == NOT_A_FILE:
            raise Fault("it is a broken link, a pipe or a device", way_out="Name regular files")
        elif kind == BINARY:
            raise NotText("this kind of file cannot be read", way_out="Unpack it or convert it to text")
        else:
            with file.open() as tally.current:
                try:
                    yield from read(file, tally.current, kind)
                finally:
                    tally.current = None


def _documents(file: InputFile, stored: IO[bytes], kind: str, fields: FieldChooser) -> Documents:
    if kind == _REFERENCE:
        from pydoc_data.topics import topics

        yield from topics.values()
    elif kind in ("parquet", "arrow", "array-record"):
        # Here, since pyarrow takes a moment and some memory to load.
        from blankverse.data_pipeline.readers import array_records, columnar

        needs_path = kind == "array-record"
        with unpacked(file, stored, needs_path=needs_path) as seekable:
            if needs_path:
                yield from array_records.read_array_record(
                    file.address if seekable is stored else seekable.name, fields
                )
            else:
                yield from (columnar.read_parquet if kind == "parquet" else columnar.read_arrow)(seekable, fields)
    else:
        content, is_surely_text = blocks(stored, compression_of(file.name)), kind not in (UNKNOWN, "code")
        text = Text(content, fields.options, keep_line_ends=kind == "code", is_surely_text=is_surely_text)
        if (records := json_records(text, kind)) is not None:
            yield from fields.texts(records, "line")
        elif kind in TABLES:
            yield from read_table(text, fields, kind)
        else:
            yield from read_code(text) if kind == "code" else read_prose(text)


@contextlib.contextmanager
def unpacked(file: InputFile, stored: IO[bytes], *, needs_path: bool = False) -> Iterator[IO[bytes]]:
    """For a format that is read out of order: the file itself if it will do, or else a copy on disk."""
    # Pandas' users write .parquet.gzip for a file whose pages are compressed.
    compression = None if stored.read(4) == b"PAR1" else compression_of(file.name)
    stored.seek(0)
    if compression is None and not (needs_path and file.filesystem is not None):
        yield stored
        return
    with tempfile.NamedTemporaryFile() as copy:
        if compression is None:
            shutil.copyfileobj(stored, copy)
        else:
            copy.writelines(blocks(stored, compression))
        copy.seek(0)
        yield copy


def _library_files(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.is_dir() and path.name.isidentifier() and path.name not in _NOT_LIBRARY:
            yield from _library_files(path)
        elif path.suffix == ".py" and not path.name.startswith("_sysconfigdata"):
            yield path
