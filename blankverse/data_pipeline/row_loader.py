"""The interface of a phase's loader. A batch is a pure function of the seed, the data and the step."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import TypeVar

import grain
import numpy as np

from blankverse.data_pipeline.batches import HostBatch
from blankverse.data_pipeline.origins import DocumentOrigin
from blankverse.data_pipeline.sampling.mixture import Mixture
from blankverse.storage.files import json_hash

Item = TypeVar("Item")
RowSelection = slice | np.ndarray
ALL_ROWS = slice(None)

# The same for every run, so that their validation losses can be compared.
VALIDATION_SEED = 0
OTHER_SOURCES = "other.sources"
"""The name under which the sources beyond `data.reported_sources` are reported. No source's name has a dot."""
_THREADS = 2


class RowLoader(ABC):
    """The base class of loaders. Every `rows` argument selects the rows of a global batch that one host reads."""

    mixture: Mixture
    source_keys: dict[str, str]
    train_rows: Mapping[str, Sized]
    validation_rows: Mapping[str, Sized]
    """The held-out rows of each source and the rows of each separate validation set, by name."""
    pooled: Sequence[str] = ()
    """The sources that are reported together, as `OTHER_SOURCES`."""

    @property
    def batch_size(self) -> int:
        """The size of a validation batch, and of a training batch after any ramp."""
        return self.mixture.batches.size

    @property
    @abstractmethod
    def fingerprints(self) -> dict[str, str]: ...

    def identity(self, max_rows: int) -> str:
        """Return a hash of the data that a validation reads."""
        rows = {name: min(len(held_out), max_rows) for name, held_out in self.validation_rows.items()}
        return json_hash([sorted(self.fingerprints.items()), sorted(rows.items())])[:16]

    @abstractmethod
    def batch(self, step: int, rows: RowSelection = ALL_ROWS) -> HostBatch:
        """Return the batch of one step. Steps count from 1."""

    @abstractmethod
    def validation(self, max_rows: int, rows: RowSelection = ALL_ROWS) -> dict[str, grain.MapDataset]:
        """Return the batches of each validation set, with at most `max_rows` rows from each."""

    @abstractmethod
    def describe(self, name: str) -> str:
        """Summarize a source or a validation set in one line for the log."""

    def find_documents(self, step: int) -> list[list[DocumentOrigin]] | None:
        """Return the documents in each of a step's rows, if the rows are made of documents."""
        return None

    def describe_remainders(self) -> str | None:
        """Say, for the log, if the rest of an epoch that began in shorter rows cannot fill this phase's rows."""
        return None

    def check(self) -> None:  # noqa: B027
        """Let the objective reject data that it cannot use."""

    def scores(self, outputs: Mapping[str, Sequence[dict[str, np.ndarray]]]) -> dict[str, float]:
        """Compute the metrics that are not sums, from the model's outputs for each batch of some validation sets."""
        return {}

    def epochs_after(self, step: int) -> dict[str, float]:
        return {name: rows / len(self.train_rows[name]) for name, rows in self.mixture.cursors_after(step).items()}

    def training(self, first_step: int, last_step: int, rows: RowSelection = ALL_ROWS) -> grain.MapDataset:
        return grain.MapDataset.range(first_step, last_step + 1).map(functools.partial(self.batch, rows=rows))

    @contextlib.contextmanager
    def prefetch(self, batches: grain.MapDataset, place: Callable[[HostBatch], Item]) -> Iterator[Iterator[Item]]:
        """Iterate in order, while background threads build the next batches and `place` them on the devices."""
        options = grain.ReadOptions(num_threads=self._threads, prefetch_buffer_size=2 * self._threads)
        with contextlib.closing(iter(batches.map(place).to_iter_dataset(options))) as iterator:
            yield iterator

    @property
    def _threads(self) -> int:
        return _THREADS
