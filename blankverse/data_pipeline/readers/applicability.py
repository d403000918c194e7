"""Which reading settings apply to a corpus's files. The schema cannot tell, since it does not see them."""

import contextlib
from collections.abc import Iterable

from blankverse.configs.data import FilesConfig
from blankverse.data_pipeline.readers.corpus import Corpus
from blankverse.data_pipeline.readers.documents import begins_like_json, is_read_by_content
from blankverse.data_pipeline.readers.errors import ParseError
from blankverse.data_pipeline.readers.formats import BINARY_RECORDS, MARKUP, TABLES, UNKNOWN, infer_compression
from blankverse.data_pipeline.readers.streams import TextStream, read_blocks
from blankverse.storage.listing import NOT_A_FILE, InputFile

_SPELLED_DEFAULTS = {"split": "file", "sentences": "find", "encoding": "utf-8", "skip_bad": False}
_ONLY_FOR_CORPORA = ("split", "sentences", "text_field")
_FORMATS_THAT_USE = {"split": ("text", UNKNOWN, MARKUP), "text_field": ("json", "jsonl", *TABLES, *BINARY_RECORDS)}


def is_default(settings: FilesConfig, name: str) -> bool:
    return getattr(settings, name) in (None, _SPELLED_DEFAULTS.get(name))


def applies_to(corpus: Corpus, name: str, *, is_labeled: bool) -> bool:
    """Whether any file is read with that setting."""
    if is_labeled and name in _ONLY_FOR_CORPORA:
        return False
    if name == "encoding":
        return any(kind not in BINARY_RECORDS for kind in corpus.formats.values())
    if name not in _FORMATS_THAT_USE:
        return True
    return any(kind is None or kind in _FORMATS_THAT_USE[name] for kind in _actual_formats(corpus))


def _actual_formats(corpus: Corpus) -> Iterable[str | None]:
    """Yield each file's format, starting with those that are known without opening the file."""
    by_content = []
    for file, kind in corpus.formats.items():
        if is_read_by_content(kind, corpus.options.settings):
            by_content.append(file)
        else:
            yield kind
    yield from (_format_by_content(file, corpus) for file in by_content)


def _format_by_content(file: InputFile, corpus: Corpus) -> str | None:
    """Return None for a file that cannot be read, so that the reader reports its fault."""
    if file.version != NOT_A_FILE:
        with contextlib.suppress(ParseError), file.open() as stored:
            content = read_blocks(stored, infer_compression(file.name))
            text = TextStream(content, corpus.options, keep_line_ends=False, is_surely_text=True)
            return "json" if begins_like_json(text) else "text"
    return None
