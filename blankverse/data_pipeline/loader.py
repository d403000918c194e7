"""The grain pipeline. A batch is a pure function of the seed, the stores and the step, so it has no state."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import grain
import numpy as np

from blankverse.configs.data import UNNAMED, DataConfig
from blankverse.configs.settings import share_or_count
from blankverse.data_pipeline.batches import BatchMaker, HostBatch, finish_batch
from blankverse.data_pipeline.mixture import Mixture, Origin, source_key
from blankverse.data_pipeline.shuffle import shuffled
from blankverse.data_pipeline.stores.store import TokenStore
from blankverse.data_pipeline.stream import Stream
from blankverse.data_pipeline.windows import Places, Windows, read_rows
from blankverse.errors import UserError

Item = TypeVar("Item")
Rows = slice | np.ndarray
EVERY_ROW = slice(None)

# The same for every run, so that their validation losses can be compared.
_VALIDATION_SEED = 0
_SAMPLED_ROWS = 64
_THREADS_FOR_A_DISK, _THREADS_FOR_A_BUCKET = 2, 8


class Loader:
    """Training batches from the heads of the sources, and validation batches from their tails and the other sets.

    `stores` has both by name. `rows`, wherever it is taken, picks the rows of each global batch that one host reads.
    """

    def __init__(
        self,
        data: DataConfig,
        stores: Mapping[str, TokenStore],
        maker: BatchMaker,
        *,
        batch_size: int,
        seed: int,
        origin: Origin | None = None,
    ) -> None:
        self.stores, self.batch_size, self._maker, self._seed = stores, batch_size, maker, seed
        # One stream for all, so that a batch's reads are under way together, whatever sources they are from.
        self._shape = shape = maker.row_shape
        self._stream = Stream(TokenStore.joined(list(stores.values())), shape.gap, sentences=shape.sentences)
        self.train_windows: dict[str, Windows] = {}
        self.validation_windows: dict[str, Windows] = {}
        sources, start = data.training_sources(), 0
        for name, store in stores.items():
            stop = start + store.num_tokens
            split = start + (_trained_tokens(name, store, sources[name].holdout or 0) if name in sources else 0)
            for windows, first, end in ((self.train_windows, start, split), (self.validation_windows, split, stop)):
                if first < end:
                    windows[name] = Windows(self._stream, shape, first, end, start, name)
            start = stop
        self.source_keys = {
            name: source_key(stores[name], one.num_tokens, by_sentence=shape.sentences)
            for name, one in self.train_windows.items()
        }
        self.mixture = Mixture(data, self.source_keys, batch_size, origin or Origin())

    def check(self) -> None:
        """Let the objective refuse text that it cannot use. A held-out tail is judged with the rest of its source."""
        for name, windows in (self.validation_windows | self.train_windows).items():
            try:
                check_windows(windows, self._maker)
            except UserError as error:
                raise error if name == UNNAMED else UserError(f"in the data named {name}, {error}") from None

    def batch(self, step: int, rows: Rows = EVERY_ROW) -> HostBatch:
        """The batch of an update. Steps count from 1."""
        numbers = self.mixture.rows_after(step - 1) + np.arange(self.batch_size)[rows]
        sources, cursors = self.mixture.locate(numbers)
        places = np.empty((len(Places._fields), len(numbers)), np.int64)
        for source in np.unique(sources):
            windows, own = self.train_windows[self.mixture.names[source]], sources == source
            indices = shuffled(cursors[own], len(windows), self._seed)
            places[:, own] = windows.places(indices, cursors[own] // len(windows))
        raw = read_rows(self._stream, self._shape, Places(*places), numbers, sources, self._seed)
        return finish_batch(self._maker, dataclasses.replace(raw, source_names=self.mixture.names))

    def epochs_after(self, step: int) -> dict[str, float]:
        return {name: rows / len(self.train_windows[name]) for name, rows in self.mixture.cursors_after(step).items()}

    def training(self, first_step: int, last_step: int, rows: Rows = EVERY_ROW) -> grain.MapDataset:
        return grain.MapDataset.range(first_step, last_step + 1).map(functools.partial(self.batch, rows=rows))

    def validation(self, max_rows: int, rows: Rows = EVERY_ROW) -> dict[str, grain.MapDataset]:
        return {
            name: evaluation_batches(windows, self._maker, self.batch_size, max_rows, rows)
            for name, windows in self.validation_windows.items()
        }

    @contextlib.contextmanager
    def prefetched(self, batches: grain.MapDataset, place: Callable[[HostBatch], Item]) -> Iterator[Iterator[Item]]:
        """Iterate in order, while other threads build the next batches and `place` them on the devices."""
        is_remote = any(store.pair(0).folder.is_remote for store in self.stores.values())
        threads = _THREADS_FOR_A_BUCKET if is_remote else _THREADS_FOR_A_DISK
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
        with contextlib.closing(iter(batches.map(place).to_iter_dataset(options))) as iterator:
            yield iterator


def check_windows(windows: Windows, maker: BatchMaker) -> None:
    indices = np.unique(np.linspace(0, len(windows) - 1, _SAMPLED_ROWS).astype(np.int64))
    maker.check_sample(windows.read(indices, np.arange(len(indices)), _VALIDATION_SEED))


def evaluation_batches(
    windows: Windows, maker: BatchMaker, batch_size: int, max_rows: int, rows: Rows = EVERY_ROW, draw: int = 0
) -> grain.MapDataset:
    """Each of the first windows once, corrupted alike for the same `draw`. Empty rows fill the last batch."""
    count = min(len(windows), max_rows)

    def read(first: int) -> HostBatch:
        numbers = first + np.arange(batch_size)[rows]
        indices = np.where(numbers < count, numbers, len(windows))
        return finish_batch(maker, windows.read(indices, numbers, _VALIDATION_SEED + draw))

    return grain.MapDataset.range(0, count, batch_size).map(read)


def _trained_tokens(name: str, store: TokenStore, holdout: float) -> int:
    trained = store.num_tokens - share_or_count(holdout, store.num_tokens)
    if trained <= 0:
        key, what = ("data", "the corpus") if name == UNNAMED else (f"data.sources.{name}", "the source")
        raise UserError(
            f"{key}.holdout={holdout:g} leaves nothing to train on: {what} has {store.num_tokens:,} tokens."
        )
    return trained
