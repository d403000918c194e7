"""From a file's bytes to its text, in pieces, so that no record is held before it is known to be of a sane size."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import IO

from blankverse.data_pipeline.readers.faults import Fault, NotText, Options

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_BLOCK = 2**16
_LONGEST_BLANK_LINE = 4096
_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ\0": "xz"}
_OPENERS: dict[str, Callable[[IO[bytes]], io.BufferedIOBase]] = {
    "gzip": lambda file: gzip.GzipFile(fileobj=file),
    "bzip2": bz2.BZ2File,
    "xz": lzma.LZMAFile,
    # Archives made with `zstd --long=31`, as Reddit's and other dumps are, need a window over the default limit.
    "zstd": lambda file: zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31}),
}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # Before UTF-16's, with which it begins.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

# No decoded text holds this, so it can stand for bad bytes until their record, and so their line, is known.
_BAD_BYTES = "\udcff"
codecs.register_error("blankverse.mark", lambda error: (_BAD_BYTES, error.end))

Piece = tuple[int, str | Fault]
"""The line on which it starts, and the text."""


def blocks(file: IO[bytes], compression: str | None) -> Iterator[bytes]:
    """Decompressed, if the name or the first bytes say so."""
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
        raise Fault(f"the {compression} archive is cut short", way_out="Fetch it again") from None
    except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise Fault(f"not a sound {compression} archive ({error})", way_out="Fetch it again") from None
    if not head:
        raise Fault(f"the {compression} archive is empty", way_out="Fetch it again")
    # Python takes a damaged second stream of bzip2 or xz for the end of the file.
    if file.read(_BLOCK).strip(b"\0"):
        raise Fault(f"the {compression} archive is damaged before its end", way_out="Fetch it again")


class Text:
    """A file's text, to be read once. A byte-order mark outranks the `encoding` option, and so does valid UTF-8."""

    def __init__(
        self, content: Iterator[bytes], options: Options, *, keep_line_ends: bool, is_surely_text: bool
    ) -> None:
        self.options, self.encoding, self._line = options, options.settings.encoding or "utf-8", 1
        chunks = self._decode(content, keep_line_ends)
        self.head = next(chunks, "")
        """The first few thousand characters."""
        self.chunks = itertools.chain([self.head], chunks)
        # Old exports leave a stray NUL here and there.
        if self.head.count("\0") > (len(self.head) // 50 if is_surely_text else 0):
            way_out = f"If it is UTF-16, set {options.spell('encoding', 'utf-16-le')}"
            raise NotText("it holds NUL bytes, so it is not text or lacks its byte-order mark", way_out=way_out)

    def pieces(self, split: Callable[[str], list[str]], way_out: str = "Mend it") -> Iterator[Piece]:
        """The text between separators. Each separator holds one line end, and begins with it."""
        held: list[str] = []
        limit = self.options.limit
        line, size, line_ends, carried = 1, 0, 0, ""
        for chunk in itertools.chain(self.chunks, [None]):
            *finished, rest = split(carried + chunk) if chunk is not None else [*split(carried), ""]
            for piece in finished:
                if size + len(piece) <= limit:
                    yield line, self.checked("".join([*held, piece]) if held else piece, line)
                elif size <= limit:
                    yield line, self.options.too_long(f"line {line}", way_out)
                line += line_ends + piece.count("\n") + 1
                held, size, line_ends = [], 0, 0
            # A separator may begin in this chunk and end in the next.
            cut = rest.rfind("\n", -_LONGEST_BLANK_LINE)
            rest, carried = (rest[:cut], rest[cut:]) if cut >= 0 and rest[cut:].isspace() else (rest, "")
            if size <= limit < size + len(rest):
                yield line, self.options.too_long(f"line {line}", way_out)
            size, line_ends = size + len(rest), line_ends + rest.count("\n")
            if size <= limit:
                held.append(rest)

    def lines(self) -> Iterator[Piece]:
        return self.pieces(lambda text: text.split("\n"))

    def checked(self, text: str, line: int) -> str | Fault:
        """The text, unless there were bad bytes in it."""
        at = text.find(_BAD_BYTES)
        if at < 0:
            return text
        way_out = f"Name the encoding, as in {self.options.spell('encoding', 'latin-1')}, or convert the file to UTF-8"
        line += text.count("\n", 0, at)
        return Fault(f"not valid {self.encoding.removesuffix('-sig')}", f"line {line}", way_out=way_out)

    def _decode(self, content: Iterator[bytes], keep_line_ends: bool) -> Iterator[str]:
        try:
            first = next(content, b"")
            marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if first.startswith(mark))
            self.encoding = next(marked, self.encoding)
            decoder, line_ends = _decoder(self.encoding), io.IncrementalNewlineDecoder(None, not keep_line_ends)
            # An encoding is named for the old files of a folder, and would garble the UTF-8 ones beside them.
            may_be_utf_8 = not codecs.lookup(self.encoding).name.startswith("utf")
            for block in itertools.chain([first], content):
                if may_be_utf_8 and not block.isascii():
                    may_be_utf_8, trial = False, _decoder("utf-8").decode(block)
                    if _BAD_BYTES not in trial and not trial.isascii():
                        self.encoding, decoder = "utf-8", _decoder("utf-8")
                chunk = line_ends.decode(decoder.decode(block))
                self._line += chunk.count("\n")
                yield chunk
            yield line_ends.decode(decoder.decode(b"", final=True), final=True)
        except Fault as fault:
            fault.place = f"line {self._line}"
            raise
        except UnicodeError:
            way_out = f"Name the byte order, as in {self.options.spell('encoding', 'utf-16-le')}"
            raise Fault(f"not valid {self.encoding}", "line 1", way_out=way_out) from None


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder(encoding)("blankverse.mark")
