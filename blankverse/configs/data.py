"""The settings under `data`: which files, how to read them, and how to mix them."""

import codecs
import re
from types import SimpleNamespace
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

import webencodings
from pydantic import Field, field_validator, model_validator

from blankverse.configs.effects import TRAINING, Needs, only, unless
from blankverse.configs.settings import Count, CountOrZero, NonNegative, Positive, Settings
from blankverse.errors import UserError

Format = Literal["text", "code", "jsonl", "json", "csv", "tsv", "plain-tsv", "parquet", "arrow", "array-record"]
DocumentSplit = Literal["file", "paragraph", "line"]
Sentences = Literal["find", "lines"]
Subwords = Literal["bpe", "unigram", "byte-bpe", "wordpiece"]
Vocabulary = Literal["words", "words-and-marks", "words-or-bytes", "characters", "letters"]
Kind = Literal[Subwords, Vocabulary]

UNNAMED = ""
"""The name of the only source of a run that sets `data.files`."""

_NAME = re.compile(r"[\w-]+")

_HAS_FILES = Needs(
    "data.files", lambda config: bool(config.data.files or config.data.sources or config.data.validation)
)
_HAS_NO_FILES = Needs("data.files", lambda config: not (config.data.files or config.data.sources))
_IS_MIXTURE = Needs("data.sources", lambda config: len(config.data.sources) > 1)
_USES_DEFAULT_HOLDOUT = Needs(
    "data.sources",
    lambda config: None in [source.holdout for source in config.data.sources.values()] or not config.data.sources,
)
_UNNAMED_TOKENIZER, _NO_MODEL = only("data.tokenizer", None), only("model.init_from", None)


def lookup_encoding(name: str) -> webencodings.Encoding:
    """Resolve a web label or a Python codec name, as a browser would if possible. Raise `LookupError` otherwise."""
    encoding = webencodings.lookup(name) or webencodings.lookup(codecs.lookup(name).name)
    # Browsers decode a file in ISO-2022-KR and the like as a single U+FFFD.
    if encoding is not None and encoding.name != "replacement":
        return encoding
    "".encode(name)  # Raises for codecs such as base64, which do not encode text.
    return webencodings.Encoding(name, codecs.lookup(name))


def source_section(source: str) -> str:
    return "data" if source == UNNAMED else f"data.sources.{source}"


class FilesConfig(Settings):
    """A set of files and how to read them."""

    files: tuple[str, ...] | None = None
    """Paths, folders, globs or URLs of text files, prepared stores or Megatron pairs, or `dataset://` names."""
    format: Annotated[Format | None, _HAS_FILES] = None
    """The format of every file. Unset: inferred from each file's extension."""
    split: Annotated[DocumentSplit | None, _HAS_FILES] = None
    """How plain text is split into documents. Unset: by file, or by paragraph if `sentences` is `lines`."""
    sentences: Annotated[Sentences | None, _HAS_FILES] = None
    """How documents are split into sentences: `lines` means one per line. Unset: boundaries are detected."""
    text_field: Annotated[str | None, _HAS_FILES] = None
    """The field or column that holds the text. Unset: detected, if it is unambiguous."""
    encoding: Annotated[str | None, _HAS_FILES] = None
    """The encoding of files that are not UTF-8 and have no byte-order mark."""
    skip_bad: Annotated[bool | None, _HAS_FILES] = None
    """Skip and count malformed records, and the remainder of a corrupt file. Unset: fail at the first."""
    max_characters: Annotated[Count | None, _HAS_FILES] = None
    """Maximum length of a record, in characters. Unset: 100 million."""

    @field_validator("files", mode="before")
    @classmethod
    def _to_tuple(cls, files: Any) -> Any:
        if files in ("", [], ()):
            raise ValueError("names no file. Give a path, a folder or a glob")
        return (files,) if isinstance(files, str) else files

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            lookup_encoding(name or "utf-8")
        except LookupError:
            raise ValueError("unknown encoding. Try utf-8, windows-1252, shift_jis or gb18030") from None
        return name


class SourceConfig(FilesConfig):
    weight: Annotated[NonNegative, _IS_MIXTURE] = 1.0
    """The sampling weight. The source's fraction of the rows is its weight divided by the sum of all weights."""
    holdout: NonNegative | None = None
    """How much of this source is held out for validation. Unset: `data.holdout`."""
    max_epochs: Positive | None = None
    """The most epochs of this source that the run may read. Unset: `data.max_epochs`."""
    max_tokens: Count | None = None
    """Tokenize only the start of this source's text. Unset: `data.max_tokens`."""


class NewTokenizer(Settings):
    """The settings for training a tokenizer."""

    vocab_size: Annotated[Count, _UNNAMED_TOKENIZER, _NO_MODEL, TRAINING] = 32_000
    """Maximum vocabulary size of a tokenizer that the run trains, including special tokens."""
    kind: Annotated[Kind, _UNNAMED_TOKENIZER, _NO_MODEL, TRAINING] = "bpe"
    """The [kind](data.md#tokenizers) of tokenizer that the run trains."""
    min_count: Annotated[
        Count,
        _UNNAMED_TOKENIZER,
        _NO_MODEL,
        only("data.kind", "words", "words-and-marks", "words-or-bytes", "characters"),
        TRAINING,
    ] = 1
    """For word and character vocabularies: the minimum count below which a token is unknown."""
    lowercase: Annotated[
        bool, _UNNAMED_TOKENIZER, _NO_MODEL, unless("data.kind", "bpe", "unigram", "byte-bpe", "letters"), TRAINING
    ] = False
    """Lowercase the text first. It applies to `wordpiece`, word and character vocabularies."""

    @property
    def has_subwords(self) -> bool:
        return self.kind in get_args(Subwords)

    def unused(self) -> str | None:
        """Return the name of a setting that differs from its default but has no effect on this kind, if any."""
        alone = SimpleNamespace(data=DataConfig(**self.model_dump()), model=SimpleNamespace(init_from=None))
        for name, field in NewTokenizer.model_fields.items():
            needs = [mark for mark in field.metadata if isinstance(mark, Needs)]
            if getattr(self, name) != field.default and not all(mark.holds(alone) for mark in needs):
                return name
        return None


FilesT = TypeVar("FilesT", bound=FilesConfig)


class DataConfig(NewTokenizer, FilesConfig):
    built_in_corpus: Annotated[bool, _HAS_NO_FILES, TRAINING] = False
    """With no files, train on the source code of Python's standard library, as the tiny and benchmark recipes do."""
    tokenizer: Annotated[str | None, TRAINING] = None
    """A SentencePiece model, a `tokenizer.json`, a folder or a hub name.

    Unset: the tokenizer of `model.init_from` or of a prepared store, or else a newly trained one.
    """
    seq_len: Annotated[Count, Field(ge=4)] = 512
    """Sequence length: the number of positions in a row. For an encoder-decoder, the input length."""
    holdout: Annotated[NonNegative, _USES_DEFAULT_HOLDOUT, TRAINING] = 0.005
    """How much of each source is sampled and held out for validation: a fraction if under 1, else a token count."""
    block_rows: Annotated[Count | None, TRAINING] = None
    """Maximum number of rows in a [shuffle block](data.md#the-order-of-rows). 1 is a full shuffle. Unset: by size."""
    open_blocks: Annotated[Count, Field(ge=16), unless("data.block_rows", 1), TRAINING] = 8192
    """Number of a source's shuffle blocks that are open at once. Consecutive rows are taken from them in turn."""
    read_ahead_mib: Annotated[CountOrZero | None, TRAINING] = None
    """Size in MiB of each host process's read-ahead cache of tokens. Unset: 1,024 per source, up to 8,192."""
    sources: Annotated[dict[str, SourceConfig], TRAINING] = {}  # noqa: RUF012
    """A mixture of named datasets, in place of `files`. Each has `files`, `weight`, `holdout` and any reading key."""
    stages: Annotated[dict[Count, dict[str, NonNegative]], _IS_MIXTURE, TRAINING] = {}  # noqa: RUF012
    """A mixture schedule: maps a step to the sources' weights from that step on. Omitted sources keep their weights."""
    size_exponent: Annotated[NonNegative, _IS_MIXTURE, TRAINING] = 0.0
    """Temperature sampling: each source's weight is multiplied by its number of tokens to this power."""
    top_sources: Annotated[Count | None, _IS_MIXTURE, TRAINING] = None
    """Train only on this many sources: the largest of those whose weight is not 0. Unset: all."""
    max_epochs: Annotated[Positive | None, TRAINING] = None
    """The most epochs of any source that the run may read. The other sources make up for one that is capped."""
    max_tokens: Annotated[Count | None, TRAINING] = None
    """Tokenize only the start of each source's text, up to the document that reaches this many tokens. Unset: all."""
    reported_sources: Annotated[Count, _IS_MIXTURE, TRAINING] = 64
    """Number of sources, the largest, that have metrics of their own. The rest are reported together."""
    validation: Annotated[dict[str, FilesConfig], TRAINING] = {}  # noqa: RUF012
    """Additional named validation sets. Each has `files` and any reading key."""

    @field_validator("sources", "stages", "validation", mode="before")
    @classmethod
    def _drop_nulls(cls, entries: Any) -> Any:
        if isinstance(entries, dict):
            return {name: entry for name, entry in entries.items() if entry is not None}
        return {} if entries is None else entries

    @model_validator(mode="after")
    def _check_mixture(self) -> Self:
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
        first_stage = self.stages.get(1, {})
        if self.sources and not any(first_stage.get(name, source.weight) for name, source in self.sources.items()):
            raise ValueError("every source in data.sources has weight 0. Raise one")
        return self

    @property
    def read_ahead_bytes(self) -> int:
        default_mib = 1024 * min(len(self.sources) or 1, 8)
        return 2**20 * (default_mib if self.read_ahead_mib is None else self.read_ahead_mib)

    def require_files(self) -> None:
        if not (self.files or self.sources or self.built_in_corpus):
            raise UserError("there is no data to train on. Set data.files, as in 'data.files=corpus/*.jsonl'.")

    @property
    def has_validation(self) -> bool:
        return bool(self.validation) or any(source.holdout for source in self.training_sources().values())

    def new_tokenizer(self) -> NewTokenizer:
        return NewTokenizer(**{key: getattr(self, key) for key in NewTokenizer.model_fields})

    def training_sources(self) -> dict[str, SourceConfig]:
        """Return the sources with inherited settings filled in, sorted by name to ignore their order in the config."""
        given = self.sources or {UNNAMED: SourceConfig(files=self.files)}
        return {name: self._inherit(given[name]) for name in sorted(given)}

    def validation_sets(self) -> dict[str, FilesConfig]:
        return {name: self._inherit(self.validation[name]) for name in sorted(self.validation)}

    def all_sets(self) -> dict[str, tuple[FilesConfig, str]]:
        """Return the sources and then the validation sets, each with its section of the config."""
        sources = {name: (source, source_section(name)) for name, source in self.training_sources().items()}
        validation = {name: (files, f"data.validation.{name}") for name, files in self.validation_sets().items()}
        return {**sources, **validation}

    def _inherit(self, files: FilesT) -> FilesT:
        return files.model_copy(update={key: getattr(self, key) for key, value in files if value is None})
