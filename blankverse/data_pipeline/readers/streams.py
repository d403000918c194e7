"""Streaming decompression, decoding and splitting of text, which never holds an oversized record in memory."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import IO

import webencodings

from blankverse.configs.data import lookup_encoding
from blankverse.data_pipeline.readers.errors import NotTextError, ParseError, UnsupportedFormatError
from blankverse.data_pipeline.readers.formats import infer_compression
from blankverse.data_pipeline.readers.long_text import Document, DocumentBuilder
from blankverse.data_pipeline.readers.options import ReadOptions

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_BLOCK = 2**16
_MAX_BLANK_LINE = 4096
_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ\0": "xz"}
_OPENERS: dict[str, Callable[[IO[bytes]], io.BufferedIOBase]] = {
    "gzip": lambda file: gzip.GzipFile(fileobj=file),
    "bzip2": bz2.BZ2File,
    "xz": lzma.LZMAFile,
    # Archives made with `zstd --long=31`, as Reddit's and other dumps are, need a window over the default limit.
    "zstd": lambda file: zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31}),
}
# Formats whose first bytes look like text.
_NOT_PLAIN_TEXT = {
    r"\{\\rtf\d": ("it is RTF, not plain text", "Convert it to plain text"),
    r"%PDF-\d|%!PS": ("it is PDF or PostScript, not plain text", "Extract its text"),
    r"(?s).{,256}\0ustar[\0 ]": ("it is a tar archive", "Unpack it"),
}

# Decoded text never contains a lone surrogate, so this one can mark bad bytes until their record and line are known.
_BAD_BYTES = "\udcff"
codecs.register_error("blankverse.mark", lambda error: (_BAD_BYTES, error.end))

NumberedLine = tuple[int, Document | ParseError]
"""A line number, and the line's text or its error."""


def is_blank_line(line: NumberedLine) -> bool:
    """Return whether a line has only whitespace, or the byte-order mark that concatenating files leaves."""
    return isinstance(line[1], str) and not line[1].lstrip("\ufeff").strip()


def read_blocks(file: IO[bytes], compression: str | None) -> Iterator[bytes]:
    """Yield a file's content, decompressed if its first bytes or `compression` name a format.

    fsspec's decompression goes by the name alone, rejects long zstd windows and ignores a corrupt second stream.
    """
    file.seek(0)
    head = file.read(8)
    file.seek(0)
    compression = next((name for magic, name in _MAGIC.items() if head.startswith(magic)), compression)
    if compression is None:
        yield from iter(lambda: file.read(_BLOCK), b"")
        return
    try:
        with _OPENERS[compression](file) as unpacked:
            yield from iter(lambda: unpacked.read1(_BLOCK), b"")
    except EOFError:
        raise ParseError(f"the {compression} archive is truncated", hint="Download it again") from None
    except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise ParseError(f"not a valid {compression} archive ({error})", hint="Download it again") from None
    if not head:
        raise ParseError(f"the {compression} archive is empty", hint="Download it again")
    # Python treats a corrupt second stream of bzip2 or xz as the end of the file.
    if file.read(_BLOCK).strip(b"\0"):
        raise ParseError(f"the {compression} archive is corrupt before its end", hint="Download it again")


class TextStream:
    """A file's text. Each pass starts from the beginning, and ends the one before it."""

    def __init__(
        self,
        raw: IO[bytes],
        name: str,
        options: ReadOptions,
        *,
        keep_line_ends: bool = False,
        is_surely_text: bool = True,
    ) -> None:
        self._raw, self._compression, self._keep_line_ends = raw, infer_compression(name), keep_line_ends
        self.options = options
        self.encoding = options.settings.encoding or "utf-8"
        self._named_encoding = lookup_encoding(self.encoding)
        self.head = next(self.chunks())
        """The first few thousand characters."""
        for opening, (cause, hint) in _NOT_PLAIN_TEXT.items():
            if re.match(opening, self.head):
                raise UnsupportedFormatError(cause, hint=hint)
        # Old exports contain an occasional stray NUL.
        if self.head.count("\0") > (len(self.head) // 50 if is_surely_text else 0):
            hint = f"Convert it to UTF-8, or if it is UTF-16, set {options.setting('encoding', 'utf-16le')}"
            raise NotTextError("it holds NUL bytes, as binary files, UTF-32 and unmarked UTF-16 do", hint=hint)

    def split(self, splitter: Callable[[str], list[str]], hint: str = "Fix it") -> Iterator[NumberedLine]:
        """Yield each part between separators, with the number of its first line.

        A separator must begin with a newline and contain no other. `hint` is the remedy for a part that is too long.
        """
        limit = self.options.max_characters
        line = first_line = 1
        size, carry, is_bad = 0, "", False
        builder: DocumentBuilder | None = None
        for chunk in itertools.chain(self.chunks(), [None]):
            parts = splitter(carry + (chunk or ""))
            # A separator may begin in this chunk and end in the next.
            last, carry = parts[-1], ""
            cut = last.rfind("\n", -_MAX_BLANK_LINE)
            if chunk is not None and cut >= 0 and last[cut:].isspace():
                parts[-1], carry = last[:cut], last[cut:]
            finished = len(parts) if chunk is None else len(parts) - 1
            for number, part in enumerate(parts):
                size += len(part)
                if not is_bad:
                    found = self.find_bad_bytes(part, line) or part
                    if size > limit:
                        found = self.options.too_long_error(f"line {first_line}", hint)
                    is_bad = isinstance(found, ParseError)
                    if is_bad or (builder is None and number < finished):
                        yield first_line, found
                    else:
                        builder = builder or DocumentBuilder()
                        builder.add(part)
                        if number < finished:
                            yield first_line, builder.build()
                line += part.count("\n")
                if number < finished:
                    line = first_line = line + 1
                    size, is_bad, builder = 0, False, None

    def lines(self) -> Iterator[NumberedLine]:
        return self.split(lambda text: text.split("\n"))

    def find_bad_bytes(self, text: str, line: int, start: int = 0, stop: int | None = None) -> ParseError | None:
        """Return an error if some bytes of `text[start:stop]`, which begins on `line`, could not be decoded."""
        offset = text.find(_BAD_BYTES, start, stop)
        if offset < 0:
            return None
        setting = self.options.setting("encoding", "windows-1252" if self.encoding == "utf-8" else None)
        hint = f"Convert it to UTF-8, or if all the files share another encoding, name that with {setting}"
        line += text.count("\n", start, offset)
        return ParseError(f"not valid {self.encoding}", f"line {line}", hint=hint)

    def chunks(self) -> Iterator[str]:
        """Yield the text. A byte-order mark overrides the `encoding` option."""
        line, content = 1, read_blocks(self._raw, self._compression)
        line_ends = io.IncrementalNewlineDecoder(None, not self._keep_line_ends)
        try:
            chunks, encoding = webencodings.iter_decode(content, self._named_encoding, "blankverse.mark")
            self.encoding = encoding.name
            for chunk in map(line_ends.decode, chunks):
                line += chunk.count("\n")
                yield chunk
            yield line_ends.decode("", final=True)
        except ParseError as error:
            error.location = f"line {line}"
            raise
        except UnicodeError as error:  # Python's UTF-32 codec bypasses the error handler if there is no BOM.
            raise ParseError(f"not valid {self.encoding} ({error})", hint="Convert it to UTF-8") from None
