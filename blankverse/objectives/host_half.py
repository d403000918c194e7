"""The half of an objective that runs inside the input pipeline. It imports no JAX."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from blankverse.configs.batch_schedule import BatchSchedule
from blankverse.configs.data import DataConfig
from blankverse.configs.model import ModelConfig
from blankverse.configs.schema import Config
from blankverse.configs.settings import Settings
from blankverse.data_pipeline.batches import Field, HostBatch
from blankverse.data_pipeline.fim import FimSettings
from blankverse.data_pipeline.rows import RawRows, RowShape
from blankverse.data_pipeline.tokenizers.tokenizer import Framing, Ids, Tokenizer

if TYPE_CHECKING:
    from blankverse.data_pipeline.row_loader import RowLoader
    from blankverse.data_pipeline.sampling.mixture import BranchPoint


class View(NamedTuple):
    """One line of `blankverse preview`.

    Attributes:
        ids: The tokens to show, of shape [length].
        segments: Each token's document, counting from 1, or 0 for padding, of shape [length].
        marked: Which tokens to highlight, of shape [length].
    """

    ids: Int[np.ndarray, " length"]
    segments: Int[np.ndarray, " length"]
    marked: Bool[np.ndarray, " length"] | None = None

    def runs(self, tokenizer: Tokenizer) -> Iterator[tuple[str, str]]:
        """Yield (kind, text) pairs. The kinds are "text", "marked", "special", "boundary" and "padding"."""
        is_special = np.isin(self.ids, list(tokenizer.special.values()))
        is_marked = False if self.marked is None else self.marked
        kinds = np.where(is_marked, "marked", np.where(is_special, "special", "text"))
        real = np.flatnonzero(self.segments)
        for number, (_, document) in enumerate(itertools.groupby(real, self.segments.__getitem__)):
            if number > 0:
                yield "boundary", " | "
            for kind, columns in itertools.groupby(document, kinds.__getitem__):
                yield str(kind), tokenizer.render(self.ids[list(columns)])
        if padding := len(self.ids) - len(real):
            yield "padding", f" (+{padding} padding)"


class Infilling(NamedTuple):
    """How `generate --suffix` prompts a decoder to fill in the middle.

    Attributes:
        layout: The FIM settings, which give the sentinels and the order of the prefix and the suffix.
        is_trained: Whether the objective trains on such rows. If it does not, `generate` warns.
    """

    layout: FimSettings
    is_trained: bool


class Host(ABC):
    """The base of the host halves of objectives and of fine-tuning tasks. `HostHalf` documents the attributes."""

    settings_schema: ClassVar[type[Settings]] = Settings
    stack: ClassVar[str]
    device_half: ClassVar[str]
    may_join_documents: ClassVar[bool] = False
    free_on_resume: ClassVar[tuple[str, ...]] = ()

    def __init__(self, settings: Any, tokenizer: Tokenizer, seq_len: int) -> None:
        self.settings, self.tokenizer, self.seq_len = settings, tokenizer, seq_len
        self.filler = tokenizer.find("pad") or 0

    @classmethod
    def special_tokens(cls, settings: Any) -> Sequence[str]:
        """Return the special tokens that are needed, each as a role ("mask") or as text ("[NLU]").

        Those that the tokenizer lacks are appended to it in this order.
        """
        return ()

    @classmethod  # noqa: B027
    def check(cls, settings: Any, seq_len: int) -> None:
        """Raise `UserError` if the settings cannot work at this length. This runs when the config is loaded."""

    @classmethod
    def named_sources(cls, settings: Any) -> Mapping[str, str]:
        """Map each source or validation set that a setting names to that setting's key. A run must have them all."""
        return {}

    @classmethod
    def prompt_openings(cls, settings: Any) -> Sequence[str]:
        """Return the tokens, if there are any, of which one began every input in training."""
        return ()

    @classmethod
    def default_opening(cls, settings: Any, *, has_sentinels: bool) -> str | None:
        """Return which of the `prompt_openings` to put before a prompt that begins with none.

        Args:
            settings: The objective's settings.
            has_sentinels: Whether the prompt has sentinels to fill. If not, it is to be continued.
        """
        return next(iter(cls.prompt_openings(settings)), None)

    @classmethod
    def infilling(cls, settings: Any) -> Infilling:
        """Return how to prompt the trained decoder to fill in the middle."""
        return Infilling(FimSettings(), is_trained=False)

    @classmethod
    def for_model(cls, model: ModelConfig) -> type["Host"]:
        """Return the host class that trains this model, which may depend on its stack, or raise `UserError`."""
        return cls

    @property
    def decoder_start(self) -> int:
        """The id with which an encoder-decoder's target begins."""
        return self.tokenizer.find(self.tokenizer.decoder_start) or 0

    @property
    def framing(self) -> Framing:
        """The special tokens before and after an input text, which an exported tokenizer also adds."""
        return (), ()

    @property
    @abstractmethod
    def fields(self) -> Mapping[str, Field]:
        """The shape for one row and the dtype of each array in a batch.

        Real tokens are counted from the fields named `segments` or `*_segments`.
        """

    def views(self, row: Mapping[str, np.ndarray]) -> dict[str, View]:
        """Return the lines of tokens that `preview` shows, by label. `row` has each field without its batch axis."""
        return {"inputs": View(row["inputs"], row["segments"])}

    def notes(self, row: Mapping[str, np.ndarray]) -> dict[str, str]:
        """Return the lines of plain text that `preview` shows for a row, by label."""
        return {}

    def preview(self, row: Mapping[str, np.ndarray]) -> dict[str, list[tuple[str, str]]]:
        """Return a row's views and notes as (kind, text) pairs, by label."""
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
    def open_loader(
        self, data: DataConfig, batch_size: BatchSchedule, seed: int, origin: "BranchPoint | None"
    ) -> "RowLoader":
        """Read every set's files, and return the loader of their rows."""


class HostHalf(Host):
    """The half of an objective that turns raw rows into a batch, with NumPy.

    A subclass sets `stack` and `device_half`, and implements `row_shape`, `fields` and `make_batch`. It must keep no
    state between calls and draw random numbers only from `RawRows`, which is what makes a resume exact.

    Attributes:
        settings_schema: The schema of the keys under `objective`.
        stack: The `model.stack` that the objective trains: "encoder", "decoder" or "encoder-decoder".
        device_half: The other half, as "module:Class". It is a string so that validating a config does not import JAX.
        may_join_documents: Whether a row may be trained as one text, with `train.isolate_documents=false`.
        free_on_resume: The keys of its settings that may change when a run resumes.
        settings: The validated settings, an instance of `settings_schema`.
        tokenizer: The run's tokenizer, which has all the `special_tokens`.
        seq_len: The value of `data.seq_len`.
        filler: The id to write in padding. Only segment ids say where padding is.
    """

    @property
    @abstractmethod
    def row_shape(self) -> RowShape:
        """The width of the raw rows that `make_batch` needs, and the gap after each document in them."""

    def check_sample(self, rows: RawRows) -> None:
        """Raise `UserError` if the tokenizer or a corpus of such rows is unsuitable. This runs before training."""
        self.make_batch(rows)

    @abstractmethod
    def make_batch(self, rows: RawRows) -> HostBatch:
        """Lay out and corrupt some rows.

        Args:
            rows: The raw tokens, of shape [rows, row_shape.width], with each row's random numbers.

        Returns:
            An array of shape [rows, *field.shape] for each of the `fields`, and any counters to log.
        """

    def likelihood_batches(
        self, sequences: Iterable[Ids], rows: int, stride: int | None
    ) -> Iterator[dict[str, np.ndarray]] | None:
        """Make batches whose summed loss is the negative log-likelihood of each sequence, given its first token.

        Args:
            sequences: The token ids of each sequence, of any length.
            rows: The number of rows in a batch.
            stride: The distance between the starts of sliding windows, or None for the default.

        Returns:
            Batches that have the `fields`, or None if the objective defines no likelihood. `eval` then scores its
            ordinary batches.
        """
        return None

    def bounding(self) -> "HostHalf | None":
        """Return a host half whose loss is an unbiased estimate of a bound on the negative log-likelihood, or None."""
        return None
