"""The half of an objective that runs inside the input pipeline. It imports no JAX."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from blankverse.configs.data import DataConfig
from blankverse.configs.model import ModelConfig
from blankverse.configs.schema import Config
from blankverse.configs.settings import Settings
from blankverse.data_pipeline.batches import Field, HostBatch
from blankverse.data_pipeline.fim import FimSettings
from blankverse.data_pipeline.rows import RawRows, RowShape
from blankverse.data_pipeline.tokenizers.tokenizer import Framing, Ids, Tokenizer

if TYPE_CHECKING:
    from blankverse.data_pipeline.loader import RowLoader
    from blankverse.data_pipeline.sampling.mixture import BranchPoint


class View(NamedTuple):
    """One line of a preview."""

    ids: Int[np.ndarray, " length"]
    segments: Int[np.ndarray, " length"]
    marked: Bool[np.ndarray, " length"] | None = None
    """Tokens to highlight."""

    def runs(self, tokenizer: Tokenizer) -> Iterator[tuple[str, str]]:
        """Each with its kind: text, marked, special, a boundary between documents, or a count of the padding."""
        is_special = np.isin(self.ids, list(tokenizer.special.values()))
        kinds = np.where(
            False if self.marked is None else self.marked, "marked", np.where(is_special, "special", "text")
        )
        real = np.flatnonzero(self.segments)
        for number, (_, document) in enumerate(itertools.groupby(real, self.segments.__getitem__)):
            yield from [("boundary", " | ")] * (number > 0)
            for kind, columns in itertools.groupby(document, kinds.__getitem__):
                yield str(kind), tokenizer.render(self.ids[list(columns)])
        if padding := len(self.ids) - len(real):
            yield "padding", f" (+{padding} padding)"


class Infilling(NamedTuple):
    """How a decoder is asked for a middle."""

    layout: FimSettings
    is_trained: bool


class Host(ABC):
    """What the host halves of pretraining objectives and of tasks have in common."""

    settings_schema: ClassVar[type[Settings]] = Settings
    """The keys under `objective`."""
    stack: ClassVar[str]
    """The `model.stack` that the objective trains."""
    device_half: ClassVar[str]
    """`module:Class` of the other half: a name, so that checking a config does not import JAX."""
    may_join_documents: ClassVar[bool] = False
    """Whether a row may train as one text, under `train.isolate_documents=false`."""
    free_on_resume: ClassVar[tuple[str, ...]] = ()
    """The keys of its settings that may change when a run resumes."""

    def __init__(self, settings: Any, tokenizer: Tokenizer, seq_len: int) -> None:
        self.settings, self.tokenizer, self.seq_len = settings, tokenizer, seq_len
        self.filler = tokenizer.find("pad") or 0
        """The id written in padding. Only segment ids tell where padding is."""

    @classmethod
    def special_tokens(cls, settings: Any) -> Sequence[str]:
        """Roles ("mask") or spellings. Those that the tokenizer lacks are appended to it in this order."""
        return ()

    @classmethod  # noqa: B027
    def check(cls, settings: Any, seq_len: int) -> None:
        """Raise `UserError` if the settings cannot work at this length. Runs as the config is loaded."""

    @classmethod
    def named_sources(cls, settings: Any) -> Mapping[str, str]:
        """Each source or validation set that a setting names, with that setting's key. A run must have them all."""
        return {}

    @classmethod
    def prompt_openings(cls, settings: Any) -> Sequence[str]:
        """If there are any, every input in training began with one of these tokens."""
        return ()

    @classmethod
    def default_opening(cls, settings: Any, *, has_sentinels: bool) -> str | None:
        """The one of those that a prompt gets if it begins with none. Without sentinels, it is to be continued."""
        return next(iter(cls.prompt_openings(settings)), None)

    @classmethod
    def infilling(cls, settings: Any) -> Infilling:
        return Infilling(FimSettings(), is_trained=False)

    @classmethod
    def for_model(cls, model: ModelConfig) -> type["Host"]:
        """The half that trains this model: a twin, if it has one for another stack. May raise `UserError`."""
        return cls

    @property
    def framing(self) -> Framing:
        """The special tokens before and after an input text, which an exported tokenizer adds too."""
        return (), ()

    @property
    @abstractmethod
    def fields(self) -> Mapping[str, Field]:
        """The arrays of a batch. Those named `segments` or `*_segments` count its real tokens."""

    def views(self, row: Mapping[str, np.ndarray]) -> dict[str, View]:
        """What `preview` shows of one row of a batch."""
        return {"inputs": View(row["inputs"], row["segments"])}

    def notes(self, row: Mapping[str, np.ndarray]) -> dict[str, str]:
        """And what it says of that row in words."""
        return {}

    def preview(self, row: Mapping[str, np.ndarray]) -> dict[str, list[tuple[str, str]]]:
        """Both, as runs of text."""
        views = {name: list(view.runs(self.tokenizer)) for name, view in self.views(row).items()}
        return views | {name: [("text", note)] for name, note in self.notes(row).items()}


class LoaderHost(Host):
    """A host half that reads its data with a loader of its own, and not from token stores."""

    @classmethod
    @abstractmethod
    def settings_from_data(cls, settings: Any, data: DataConfig) -> dict[str, Any]:
        """Return the settings that follow from the training data, such as the names of its classes."""

    @classmethod
    @abstractmethod
    def check_data(cls, config: Config, *, is_new: bool) -> None:
        """Raise `UserError` if the `data` settings cannot work. A run that `is_new` has no tokenizer yet."""

    @abstractmethod
    def open_loader(self, data: DataConfig, batch_size: int, seed: int, origin: "BranchPoint | None") -> "RowLoader":
        """Read every set's files, and return the loader of their rows."""


class HostHalf(Host):
    """Turns raw rows into a batch. It keeps nothing between calls and draws only from `RawRows.uniform`."""

    @property
    @abstractmethod
    def row_shape(self) -> RowShape: ...

    def check_sample(self, rows: RawRows) -> None:
        """Raise `UserError` if the tokenizer, or a corpus of such rows, cannot serve. Runs before the first step."""
        self.make_batch(rows)

    @abstractmethod
    def make_batch(self, rows: RawRows) -> HostBatch: ...

    def likelihood_batches(
        self, sequences: Iterable[Ids], rows: int, stride: int | None
    ) -> Iterator[dict[str, np.ndarray]] | None:
        """Batches whose summed loss is the negative log-likelihood of each sequence, given its first token.

        None if the objective defines no likelihood. `eval` then scores its ordinary batches.
        """
        return None

    def bounding(self) -> "HostHalf | None":
        """A half whose batches' loss estimates, with no bias, an upper bound on that. None if there is no bound."""
        return None
