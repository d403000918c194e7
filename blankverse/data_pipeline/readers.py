"""Documents from the user's files, or from the built-in corpus."""

import codecs
import contextlib
import glob
import hashlib
import json
import sysconfig
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from blankverse.configs.schema import DataConfig
from blankverse.errors import UserError

_JSON_LINES = {".jsonl", ".ndjson"}
# Read as plain text, these would train the model on markup or compressed bytes without a word of warning.
_OTHER_FORMATS = {".json", ".csv", ".tsv", ".parquet", ".arrow", ".gz", ".zst", ".bz2", ".xz", ".zip", ".pdf"}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # Before UTF-16's, with which it begins.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_LIBRARY = {
    "test",
    "tests",
    "site-packages",
    "dist-packages",
    "idlelib",
    "lib2to3",
    "encodings",
    "pydoc_data",
}


@dataclass(frozen=True)
class Corpus:
    """Files in a fixed order, and how to read them."""

    files: tuple[Path, ...]
    text_field: str = "text"
    encoding: str | None = None

    def __iter__(self) -> Iterator[str]:
        """The documents that hold any text. Finding none is an error."""
        empty = True
        for document in self._documents():
            if document and not document.isspace():
                empty = False
                yield document
        if empty:
            what = f"{self.files[0]} holds" if len(self.files) == 1 else f"its {len(self.files)} files hold"
            raise UserError(f"the corpus is empty: {what} no text. Check data.files.")

    def signature(self) -> str:
        """Changes when the documents may have changed, and reads none of them."""
        stats = [(str(path.resolve()), path.stat()) for path in self.files]
        files = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
        described = [type(self).__name__, self.text_field, self.encoding, files]
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()

    def _documents(self) -> Iterator[str]:
        for path in self.files:
            with _open_text(path, self.encoding) as file:
                if path.suffix.lower() in _JSON_LINES:
                    yield from _json_lines(file, path, self.text_field)
                else:
                    yield _plain_text(file, path)


class BuiltinCorpus(Corpus):
    """The running Python's language reference and the source of its standard library."""

    def _documents(self) -> Iterator[str]:
        from pydoc_data.topics import topics

        yield from topics.values()
        for path in self.files:
            with tokenize.open(path) as file:
                yield file.read()


def find_corpus(config: DataConfig) -> Corpus:
    if config.files is None:
        root = Path(sysconfig.get_path("stdlib"))
        return BuiltinCorpus(tuple(sorted(_library_files(root))))
    files = {path.resolve(): path for pattern in config.files for path in _expand(pattern)}
    for path in files.values():
        if path.suffix.lower() in _OTHER_FORMATS:
            raise UserError(
                f"{path}: cannot read {path.suffix} files. "
                "Convert it to plain text or JSON Lines (.jsonl), or leave it out of data.files."
            )
    return Corpus(tuple(files.values()), config.text_field, config.encoding)


def _library_files(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.is_dir() and path.name.isidentifier() and path.name not in _NOT_LIBRARY:
            yield from _library_files(path)
        elif path.suffix == ".py" and not path.name.startswith("_sysconfigdata"):
            yield path


def _expand(pattern: str) -> list[Path]:
    if "://" in pattern:
        raise UserError(f"data.files: {pattern} is a URL. Copy the files to a local or mounted disk.")
    path = Path(pattern).expanduser()
    # Path.glob takes neither absolute patterns nor the shell's rule on hidden files.
    matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    files = sorted({file for match in matches for file in _files_under(match)})
    if not files:
        problem = "holds no files" if path.is_dir() else "matches no file"
        raise UserError(f"data.files: {pattern} {problem} (from {Path.cwd()}). Check the path.")
    return files


def _files_under(path: Path) -> Iterator[Path]:
    if path.is_dir():
        for child in path.iterdir():
            if not child.name.startswith("."):
                yield from _files_under(child)
    elif path.is_file():
        yield path
    else:
        raise UserError(f"data.files: {path} is a broken link, a pipe or a device. Name regular files.")


@contextlib.contextmanager
def _open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """Open with every line end read as a line feed. A byte-order mark outranks `encoding`."""
    try:
        with path.open("rb") as raw:
            head = raw.read(4)
        marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if head.startswith(mark))
        encoding = next(marked, encoding or "utf-8")
        with path.open(encoding=encoding) as file:
            yield file
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        with path.open(encoding=encoding, errors="replace") as file:
            line = next((number for number, text in enumerate(file, 1) if "\ufffd" in text), 1)
        raise UserError(
            f"{path}, line {line}: not valid {encoding}. "
            "Name the encoding, as in data.encoding=latin-1, or convert the file to UTF-8."
        ) from None


def _plain_text(file: IO[str], path: Path) -> str:
    text = file.read()
    if "\0" in text:
        raise UserError(
            f"{path} holds NUL bytes, so it is not text, or is UTF-16 with no byte-order mark. "
            "Leave it out of data.files, or set data.encoding=utf-16-le."
        )
    return text


def _json_lines(file: IO[str], path: Path, text_field: str) -> Iterator[str]:
    for number, line in enumerate(file, 1):
        if line.isspace():
            continue
        where = f"{path}, line {number}"
        try:
            record = json.loads(line.lstrip("\ufeff"))  # Joined files keep their byte-order marks.
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too deep or too long")
            raise UserError(f"{where}: not valid JSON ({reason}). Each line must be one object.") from None
        if not isinstance(record, dict):
            raise UserError(f'{where}: expected an object, such as {{"{text_field}": "..."}}.')
        if text_field not in record:
            fields = ", ".join(record) or "none"
            raise UserError(f"{where}: no field {text_field!r} (it has: {fields}). Set data.text_field.")
        text = record[text_field]
        if not isinstance(text, str):
            raise UserError(f"{where}: {text_field!r} is {json.dumps(text)[:40]}, not text. Mend the line.")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UserError(f"{where}: the text holds half of a surrogate pair. Mend the line.") from None
        yield text
