"""The settings under `data`: which files, how to read them, and how to mix them."""

import codecs
import re
from types import SimpleNamespace
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

import webencodings
from pydantic import Field, field_validator, model_validator

from blankverse.configs.effects import TRAINING, Needs, only, unless
from blankverse.configs.settings import Count, CountOrZero, NonNegative, Settings
from blankverse.errors import UserError


def lookup_encoding(name: str) -> webencodings.Encoding:
    """Resolve a web label or a Python codec's name, as a browser would where it can. Raise `LookupError` otherwise."""
    encoding = webencodings.lookup(name) or webencodings.lookup(codecs.lookup(name).name)
    # Browsers turn a file in ISO-2022-KR and the like into one U+FFFD.
    if encoding is not None and encoding.name != "replacement":
        return encoding
    "".encode(name)  # Raises for codecs such as base64, which do not encode text.
    return webencodings.Encoding(name, codecs.lookup(name))


Format = Literal["text", "code", "jsonl", "json", "csv", "tsv", "plain-tsv", "parquet", "arrow", "array-record"]
DocumentSplit = Literal["file", "paragraph", "line"]
Sentences = Literal["find", "lines"]
Subwords = Literal["bpe", "unigram", "byte-bpe", "wordpiece"]
Vocabulary = Literal["words", "words-and-marks", "words-or-bytes", "characters", "letters"]
Kind = Literal[Subwords, Vocabulary]

UNNAMED = ""
"""The name of the one source of a run that sets `data.files`."""

_NAME = re.compile(r"[\w-]+")

_HAS_FILES = Needs(
    "data.files", lambda config: bool(config.data.files or config.data.sources or config.data.validation)
)
_HAS_NO_FILES = Needs("data.files", lambda config: not (config.data.files or config.data.sources))
_IS_A_MIXTURE = Needs("data.sources", lambda config: len(config.data.sources) > 1)
_SHARES_A_HOLDOUT = Needs(
    "data.sources",
    lambda config: None in [one.holdout for one in config.data.sources.values()] or not config.data.sources,
)
_UNNAMED_TOKENIZER, _NO_MODEL = only("data.tokenizer", None), only("model.init_from", None)


def source_section(source: str) -> str:
    return "data" if source == UNNAMED else f"data.sources.{source}"


class FilesConfig(Settings):
    """Files, and how to read them."""

    files: tuple[str, ...] | None = None
    """Paths, folders, globs or URLs: of text, of prepared stores or of Megatron pairs."""
    format: Annotated[Format | None, _HAS_FILES] = None
    """How every file is read. Unset: by its extension."""
    split: Annotated[DocumentSplit | None, _HAS_FILES] = None
    """What a document is in plain text. Unset: the file, or the paragraph if `sentences` is `lines`."""
    sentences: Annotated[Sentences | None, _HAS_FILES] = None
    """Where a document's sentences begin: `lines` says that it has one a line. Unset: they are found."""
    text_field: Annotated[str | None, _HAS_FILES] = None
    """The field or column that holds the text. Unset: found, if it is obvious."""
    encoding: Annotated[str | None, _HAS_FILES] = None
    """The encoding of files that are not UTF-8 and have no byte-order mark."""
    skip_bad: Annotated[bool | None, _HAS_FILES] = None
    """Leave out and count bad records, and the rest of a damaged file. Unset: stop at the first."""
    max_characters: Annotated[Count | None, _HAS_FILES] = None
    """The longest record that is read. Unset: 100 million."""

    @field_validator("files", mode="before")
    @classmethod
    def _one_or_many(cls, files: Any) -> Any:
        if files in ("", [], ()):
            raise ValueError("names no file. Give a path, a folder or a glob")
        return (files,) if isinstance(files, str) else files

    @field_validator("encoding")
    @classmethod
    def _is_encoding(cls, name: str | None) -> str | None:
        try:
            lookup_encoding(name or "utf-8")
        except LookupError:
            raise ValueError("unknown encoding. Try utf-8, windows-1252, shift_jis or gb18030") from None
        return name


class SourceConfig(FilesConfig):
    weight: Annotated[NonNegative, _IS_A_MIXTURE] = 1.0
    """Its share of the rows is its weight over the sum of all."""
    holdout: NonNegative | None = None
    """Unset: `data.holdout`."""


class NewTokenizer(Settings):
    """What a tokenizer is made from, besides its corpus."""

    vocab_size: Annotated[Count, _UNNAMED_TOKENIZER, _NO_MODEL, TRAINING] = 32_000
    """The most tokens that a tokenizer trained on first use may have, special ones included."""
    kind: Annotated[Kind, _UNNAMED_TOKENIZER, _NO_MODEL, TRAINING] = "bpe"
    """That tokenizer's [kind](data.md#tokenizers)."""
    min_count: Annotated[
        Count,
        _UNNAMED_TOKENIZER,
        _NO_MODEL,
        only("data.kind", "words", "words-and-marks", "words-or-bytes", "characters"),
        TRAINING,
    ] = 1
    """In a vocabulary of words or characters, those seen fewer times are unknown."""
    lowercase: Annotated[
        bool, _UNNAMED_TOKENIZER, _NO_MODEL, unless("data.kind", "bpe", "unigram", "byte-bpe", "letters"), TRAINING
    ] = False
    """Lower-case the text first. For `wordpiece`, words and characters."""

    @property
    def has_subwords(self) -> bool:
        return self.kind in get_args(Subwords)

    def unused(self) -> str | None:
        """Return a setting that is not at its default, and has no effect on this kind."""
        alone = SimpleNamespace(data=DataConfig(**self.model_dump()), model=SimpleNamespace(init_from=None))
        for name, field in NewTokenizer.model_fields.items():
            needs = [mark for mark in field.metadata if isinstance(mark, Needs)]
            if getattr(self, name) != field.default and not all(one.holds(alone) for one in needs):
                return name
        return None


Named = TypeVar("Named", bound=FilesConfig)


class DataConfig(NewTokenizer, FilesConfig):
    built_in_corpus: Annotated[bool, _HAS_NO_FILES, TRAINING] = False
    """With no files, train on the source of Python's standard library. The tiny and benchmark recipes set this."""
    tokenizer: Annotated[str | None, TRAINING] = None
    """A SentencePiece model, a `tokenizer.json`, a folder or a hub name. Unset: a model's, a store's, or a new one."""
    seq_len: Annotated[Count, Field(ge=4)] = 512
    """Positions in a row; for an encoder-decoder, in its input."""
    holdout: Annotated[NonNegative, _SHARES_A_HOLDOUT, TRAINING] = 0.005
    """How much of each source is held out, sampled across it: a fraction if under 1, else a number of tokens."""
    block_rows: Annotated[Count | None, TRAINING] = None
    """The most rows in a [block of the shuffle](data.md#the-order-of-rows); 1 is a full shuffle. Unset: by size."""
    open_blocks: Annotated[Count, Field(ge=16), unless("data.block_rows", 1), TRAINING] = 8192
    """How many of a source's blocks are open at a time. Consecutive rows are taken from them in turn."""
    read_ahead_mib: Annotated[CountOrZero | None, TRAINING] = None
    """The memory in which each host process caches tokens. Unset: 1,024 for each source, and at most 8,192."""
    sources: Annotated[dict[str, SourceConfig], TRAINING] = {}  # noqa: RUF012
    """A mixture, in place of `files`. Each name has `files`, `weight`, `holdout` and any key that reads files."""
    stages: Annotated[dict[Count, dict[str, NonNegative]], _IS_A_MIXTURE, TRAINING] = {}  # noqa: RUF012
    """For a step, the sources' weights from that step on. Sources that it leaves out keep theirs."""
    validation: Annotated[dict[str, FilesConfig], TRAINING] = {}  # noqa: RUF012
    """More validation sets. Each name has `files` and any key that reads files."""

    @field_validator("sources", "stages", "validation", mode="before")
    @classmethod
    def _null_removes(cls, entries: Any) -> Any:
        if isinstance(entries, dict):
            return {name: entry for name, entry in entries.items() if entry is not None}
        return {} if entries is None else entries

    @model_validator(mode="after")
    def _mixture_is_whole(self) -> Self:
        if self.sources and self.files:
            raise ValueError("data.files and data.sources are both set. Make the files a source, and data.files=null")
        for group, entries in (("sources", self.sources), ("validation", self.validation)):
            for name, entry in entries.items():
                if not _NAME.fullmatch(name):
                    raise ValueError(f"data.{group} has the name {name!r}. Use letters, digits, - and _")
                if entry.files is None:
                    raise ValueError(f"data.{group}.{name}.files is not set")
        if shared := self.sources.keys() & self.validation.keys():
            raise ValueError(f"{min(shared)} names both a source and a validation set. Rename one")
        for step, weights in self.stages.items():
            if unknown := weights.keys() - self.sources.keys():
                known = ", ".join(self.sources) or "none"
                raise ValueError(f"data.stages.{step}.{min(unknown)} is not a source. data.sources has {known}")
        for step in (1, *self.stages):
            if not any(self.weights_at(step).values()):
                raise ValueError(f"every source has weight 0 from step {step}. Raise one")
        return self

    @property
    def read_ahead_bytes(self) -> int:
        usual = 1024 * min(len(self.sources) or 1, 8)
        return 2**20 * (usual if self.read_ahead_mib is None else self.read_ahead_mib)

    def require_files(self) -> None:
        if not (self.files or self.sources or self.built_in_corpus):
            raise UserError("there is no data to train on. Set data.files, as in 'data.files=corpus/*.jsonl'.")

    @property
    def has_validation(self) -> bool:
        return bool(self.validation) or any(source.holdout for source in self.training_sources().values())

    def new_tokenizer(self) -> NewTokenizer:
        return NewTokenizer(**{key: getattr(self, key) for key in NewTokenizer.model_fields})

    def training_sources(self) -> dict[str, SourceConfig]:
        """In order of name, which the order in a file cannot change, and with what they inherit filled in."""
        given = self.sources or {UNNAMED: SourceConfig(files=self.files)}
        return {name: self._inherited(given[name]) for name in sorted(given)}

    def validation_sets(self) -> dict[str, FilesConfig]:
        return {name: self._inherited(self.validation[name]) for name in sorted(self.validation)}

    def all_sets(self) -> dict[str, tuple[FilesConfig, str]]:
        """Return the sources and then the validation sets, each with its section of the config."""
        sources = {name: (source, source_section(name)) for name, source in self.training_sources().items()}
        validation = {name: (files, f"data.validation.{name}") for name, files in self.validation_sets().items()}
        return {**sources, **validation}

    def weights_at(self, step: int) -> dict[str, float]:
        weights = {name: source.weight for name, source in self.training_sources().items()}
        for first in sorted(self.stages):
            weights |= self.stages[first] if first <= step else {}
        return weights

    def _inherited(self, own: Named) -> Named:
        return own.model_copy(update={key: getattr(self, key) for key, value in own if value is None})
