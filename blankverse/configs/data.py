"""The settings under `data`: which files, how to read them, and how to mix them."""

import re
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import Field, field_validator, model_validator

from blankverse.configs.settings import Count, CountOrZero, NonNegative, Settings

Format = Literal["text", "code", "jsonl", "json", "csv", "tsv", "plain-tsv", "parquet", "arrow", "array-record"]
Split = Literal["file", "paragraph", "line"]
Sentences = Literal["find", "lines"]
Subwords = Literal["bpe", "unigram", "byte-bpe", "wordpiece"]
Vocabulary = Literal["words", "words-and-marks", "words-or-bytes", "characters", "letters"]
Kind = Literal[Subwords, Vocabulary]

UNNAMED = ""
"""The name of the one source of a run that sets `data.files`."""

_NAME = re.compile(r"[\w-]+")


def section_of(source: str) -> str:
    return "data" if source == UNNAMED else f"data.sources.{source}"


class FilesConfig(Settings):
    """Files, and how to read them."""

    files: tuple[str, ...] | None = None
    """Paths, folders, globs or URLs: of text, of prepared stores or of Megatron pairs. Unset: the built-in corpus."""
    format: Format | None = None
    """How every file is read. Unset: by its extension."""
    split: Split | None = None
    """What a document is in plain text. Unset: the file, or the paragraph if `sentences` is `lines`."""
    sentences: Sentences | None = None
    """Where a document's sentences begin: `lines` says that it has one a line. Unset: they are found."""
    text_field: str | None = None
    """The field or column that holds the text. Unset: found, if it is obvious."""
    encoding: str | None = None
    """The encoding of files that are not UTF-8 and have no byte-order mark."""
    skip_bad: bool | None = None
    """Leave out and count bad records, and the rest of a damaged file. Unset: stop at the first."""
    max_characters: Count | None = None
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
            "text".encode(name or "utf-8")
        except LookupError:
            raise ValueError("unknown encoding. Try utf-8, latin-1 or cp1252") from None
        return name


class SourceConfig(FilesConfig):
    weight: NonNegative = 1.0
    """Its share of the rows is its weight over the sum of all."""
    holdout: NonNegative | None = None
    """Unset: `data.holdout`."""


class NewTokenizer(Settings):
    """What a tokenizer is made from, besides its corpus."""

    vocab_size: Count = 32_000
    """The most tokens that a tokenizer trained on first use may have, special ones included."""
    kind: Kind = "bpe"
    """That tokenizer's [kind](data.md#tokenizers)."""
    min_count: Count = 1
    """In a vocabulary of words or characters, those seen fewer times are unknown."""
    lowercase: bool = False
    """Lower-case the text first. For `wordpiece`, words and characters."""

    @property
    def has_subwords(self) -> bool:
        return self.kind in get_args(Subwords)

    def misfit(self) -> str | None:
        """A setting that this kind has no use for."""
        if self.min_count > 1 and (self.has_subwords or self.kind == "letters"):
            return "min_count"
        return "lowercase" if self.lowercase and self.has_subwords and self.kind != "wordpiece" else None


Named = TypeVar("Named", bound=FilesConfig)


class DataConfig(NewTokenizer, FilesConfig):
    tokenizer: str | None = None
    """A SentencePiece model, a `tokenizer.json`, a folder or a hub name. Unset: a model's, a store's, or a new one."""
    seq_len: Annotated[Count, Field(ge=4)] = 512
    """Positions in a row; for an encoder-decoder, in its input."""
    holdout: NonNegative = 0.005
    """What is held out of each source, from all through it: a share if under 1, else a number of tokens."""
    block_rows: Count | None = None
    """The most rows in a [block of the shuffle](data.md#the-order-of-rows); 1 is a full shuffle. Unset: by size."""
    open_blocks: Annotated[Count, Field(ge=16)] = 8192
    """How many of a source's blocks are open at a time. Consecutive rows are taken from them in turn."""
    read_ahead_mib: CountOrZero | None = None
    """The memory in which each host process caches tokens. Unset: 1,024 for each source, and at most 8,192."""
    sources: dict[str, SourceConfig] = {}  # noqa: RUF012
    """A mixture, in place of `files`. Each name has `files`, `weight`, `holdout` and any key that reads files."""
    stages: dict[Count, dict[str, NonNegative]] = {}  # noqa: RUF012
    """For a step, the sources' weights from that step on. Sources that it leaves out keep theirs."""
    validation: dict[str, FilesConfig] = {}  # noqa: RUF012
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

    @model_validator(mode="after")
    def _tokenizer_can_be_made(self) -> Self:
        if key := self.misfit():
            default = str(NewTokenizer.model_fields[key].default).lower()
            raise ValueError(f"data.kind={self.kind} has no use for data.{key}. Set data.{key}={default}")
        return self

    @property
    def read_ahead_bytes(self) -> int:
        usual = 1024 * min(len(self.sources) or 1, 8)
        return 2**20 * (usual if self.read_ahead_mib is None else self.read_ahead_mib)

    def new_tokenizer(self) -> NewTokenizer:
        return NewTokenizer(**{key: getattr(self, key) for key in NewTokenizer.model_fields})

    def training_sources(self) -> dict[str, SourceConfig]:
        """In order of name, which the order in a file cannot change, and with what they inherit filled in."""
        given = self.sources or {UNNAMED: SourceConfig(files=self.files)}
        return {name: self._inherited(given[name]) for name in sorted(given)}

    def validation_sets(self) -> dict[str, FilesConfig]:
        return {name: self._inherited(self.validation[name]) for name in sorted(self.validation)}

    def weights_at(self, step: int) -> dict[str, float]:
        weights = {name: source.weight for name, source in self.training_sources().items()}
        for first in sorted(self.stages):
            weights |= self.stages[first] if first <= step else {}
        return weights

    def _inherited(self, own: Named) -> Named:
        return own.model_copy(update={key: getattr(self, key) for key, value in own if value is None})
