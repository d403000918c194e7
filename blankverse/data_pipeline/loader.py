"""The grain pipeline. A batch is a pure function of the seed, the store and the step, so it has no state."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import grain
import numpy as np

from blankverse.configs.settings import share_or_count
from blankverse.data_pipeline.batches import BatchMaker, HostBatch, finish_batch
from blankverse.data_pipeline.rows import Windows
from blankverse.data_pipeline.store import TokenStore
from blankverse.errors import UserError

Item = TypeVar("Item")

# The same for every run, so that their validation losses can be compared.
_VALIDATION_SEED = 0
_PREFETCH = grain.ReadOptions(num_threads=2, prefetch_buffer_size=4)


class Loader:
    """Training batches from the head of a store, and validation batches from its held-out tail.

    `rows`, wherever it is taken, picks the rows of each global batch that one host reads.
    """

    def __init__(self, store: TokenStore, maker: BatchMaker, *, batch_size: int, holdout: float, seed: int) -> None:
        split = store.num_tokens - share_or_count(holdout, store.num_tokens)
        if split <= 0:
            raise UserError(
                f"data.holdout={holdout:g} leaves nothing to train on: the corpus has {store.num_tokens:,} tokens."
            )
        self.store, self.batch_size = store, batch_size
        self.train_windows = Windows(store, maker.row_shape, 0, split)
        self.validation_windows = Windows(store, maker.row_shape, split, store.num_tokens)
        self._maker, self._seed = maker, seed
        # grain adds the epoch to its seed. Unhashed, seed 1 would replay seed 0 from its second epoch.
        order_seed = int(np.random.SeedSequence(seed).generate_state(1)[0])
        self._window_of_row = grain.MapDataset.range(len(self.train_windows)).shuffle(order_seed).repeat()

    def batch(self, step: int, rows: slice = slice(None)) -> HostBatch:
        """The batch of an update. Steps count from 1."""
        numbers = (step - 1) * self.batch_size + np.arange(self.batch_size)[rows]
        indices = np.array([self._window_of_row[number] for number in numbers.tolist()])
        return finish_batch(self._maker, self.train_windows.read(indices, numbers, self._seed))

    def training(self, first_step: int, last_step: int, rows: slice = slice(None)) -> grain.MapDataset:
        return grain.MapDataset.range(first_step, last_step + 1).map(functools.partial(self.batch, rows=rows))

    def validation(self, max_rows: int, rows: slice = slice(None)) -> grain.MapDataset:
        return evaluation_batches(self.validation_windows, self._maker, self.batch_size, max_rows, rows)


def evaluation_batches(
    windows: Windows, maker: BatchMaker, batch_size: int, max_rows: int, rows: slice = slice(None)
) -> grain.MapDataset:
    """Each of the first windows once, always corrupted alike. Empty rows fill the last batch."""
    count = min(len(windows), max_rows)

    def read(first: int) -> HostBatch:
        numbers = first + np.arange(batch_size)[rows]
        indices = np.where(numbers < count, numbers, len(windows))
        return finish_batch(maker, windows.read(indices, numbers, _VALIDATION_SEED))

    return grain.MapDataset.range(0, count, batch_size).map(read)


@contextlib.contextmanager
def prefetched(batches: grain.MapDataset, place: Callable[[HostBatch], Item]) -> Iterator[Iterator[Item]]:
    """Iterate in order, while other threads build the next batches and `place` them on the devices."""
    with contextlib.closing(iter(batches.map(place).to_iter_dataset(_PREFETCH))) as iterator:
        yield iterator
