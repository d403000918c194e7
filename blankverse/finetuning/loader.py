"""The loader of labeled examples. They fit in memory, so they are packed into rows once and the rows are shuffled."""

import hashlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import grain
import numpy as np

from blankverse.configs.batch_schedule import BatchSchedule
from blankverse.configs.data import DataConfig
from blankverse.configs.settings import resolve_count
from blankverse.data_pipeline.batches import HostBatch, add_row_fields
from blankverse.data_pipeline.example_packing import (
    Arrays,
    ExamplePiece,
    PieceOutput,
    pack_pieces,
    rows_to_arrays,
    split_outputs,
)
from blankverse.data_pipeline.row_loader import ALL_ROWS, VALIDATION_SEED, RowLoader, RowSelection
from blankverse.data_pipeline.rows import row_draws
from blankverse.data_pipeline.sampling.mixture import BranchPoint, Mixture
from blankverse.data_pipeline.sampling.shuffle import shuffle_indices
from blankverse.errors import UserError
from blankverse.finetuning.host import Predictions, TaskHost


@dataclass(frozen=True)
class ExampleSet:
    """Examples, with their pieces packed into rows."""

    task: TaskHost[Any]
    examples: Sequence[Any]
    rows: list[list[ExamplePiece]]

    @classmethod
    def pack(cls, task: TaskHost[Any], examples: Sequence[Any]) -> "ExampleSet":
        pieces = task.make_pieces(examples)
        # Files are often sorted by label, so shuffle first, in the same way for every run.
        order = shuffle_indices(np.arange(len(pieces)), len(pieces), VALIDATION_SEED)
        return cls(task, examples, list(pack_pieces((pieces[index] for index in order), task.fields)))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def pieces(self) -> list[ExamplePiece]:
        return [piece for row in self.rows for piece in row]

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for piece in self.pieces:
            for name, field in self.task.fields.items():
                digest.update(piece.arrays[name].astype(field.dtype).tobytes())
        return digest.hexdigest()

    def batches(self, batch_size: int, rows: RowSelection = ALL_ROWS) -> grain.MapDataset:
        """Return batches that hold each row once, in order. Empty rows pad the last batch."""

        def read(first: int) -> HostBatch:
            numbers = first + np.arange(batch_size)[rows]
            chosen = [self.rows[number] if number < len(self) else [] for number in numbers]
            return _make_batch(chosen, self.task, numbers, np.zeros(len(numbers), np.int32), VALIDATION_SEED)

        return grain.MapDataset.range(0, len(self), batch_size).map(read)

    def predict(self, outputs: Iterable[Arrays]) -> Predictions:
        """Return a prediction for each example, given the model's outputs for each of `batches`."""
        by_example: list[list[PieceOutput]] = [[] for _ in self.examples]
        rows = iter(self.rows)
        for batch in outputs:
            batch_size = len(next(iter(batch.values())))
            for output in split_outputs(list(itertools.islice(rows, batch_size)), batch, "inputs"):
                by_example[output.piece.example].append(output)
        return self.task.predict(self.examples, by_example)


class ExampleLoader(RowLoader):
    """Serves the batches of a fine-tuning run. `examples` holds the sources and the validation sets, by name."""

    def __init__(
        self,
        data: DataConfig,
        examples: Mapping[str, Sequence[Any]],
        task: TaskHost[Any],
        *,
        batch_size: BatchSchedule | int,
        seed: int,
        origin: BranchPoint | None = None,
    ) -> None:
        self._task, self._seed = task, seed
        self.train_rows: dict[str, ExampleSet] = {}
        self.validation_rows: dict[str, ExampleSet] = {}
        sources = data.training_sources()
        for name, items in examples.items():
            train, held_out = _split_holdout(items, sources[name].holdout or 0) if name in sources else ([], items)
            if train:
                self.train_rows[name] = ExampleSet.pack(task, train)
            if held_out:
                self.validation_rows[name] = ExampleSet.pack(task, held_out)
        self.source_keys = {name: f"{rows.fingerprint}:{len(rows)}" for name, rows in self.train_rows.items()}
        self.mixture = Mixture(
            data,
            self.source_keys,
            batch_size,
            origin or BranchPoint(),
            cursor_at=lambda name, epochs: int(epochs * len(self.train_rows[name])),
        )

    @property
    def fingerprints(self) -> dict[str, str]:
        return {name: rows.fingerprint for name, rows in (self.validation_rows | self.train_rows).items()}

    def batch(self, step: int, rows: RowSelection = ALL_ROWS) -> HostBatch:
        numbers = self.mixture.numbers(step)[rows]
        sources, cursors = self.mixture.locate(numbers)
        chosen = []
        for source, cursor in zip(sources, cursors, strict=True):
            source_rows = self.train_rows[self.mixture.names[source]].rows
            chosen.append(source_rows[shuffle_indices(cursor[None], len(source_rows), self._seed)[0]])
        return _make_batch(chosen, self._task, numbers, sources, self._seed)

    def validation(self, max_rows: int, rows: RowSelection = ALL_ROWS) -> dict[str, grain.MapDataset]:
        """Return each validation set in full, ignoring `max_rows`, since an example's pieces may be in any row."""
        return {name: dataset.batches(self.batch_size, rows) for name, dataset in self.validation_rows.items()}

    def scores(self, outputs: Mapping[str, Sequence[Arrays]]) -> dict[str, float]:
        by_set = [self.validation_rows[name].predict(batches) for name, batches in outputs.items()]
        return self._task.score([prediction for predictions in by_set for prediction in predictions])

    def describe(self, name: str) -> str:
        held_out = len(self.validation_rows[name].examples) if name in self.validation_rows else 0
        line = f"{held_out:,} example(s) held out"
        if train := self.train_rows.get(name):
            line += f", {len(train.examples):,} in {len(train):,} rows to train on"
        return line


def _split_holdout(examples: Sequence[Any], holdout: float) -> tuple[list[Any], list[Any]]:
    """Return the training examples and the held-out examples, which are sampled from throughout the files."""
    count = resolve_count(holdout, len(examples))
    if count >= len(examples):
        raise UserError(
            f"data.holdout={holdout:g} leaves nothing to train on: there are {len(examples):,} examples. Lower it."
        )
    is_held_out = shuffle_indices(np.arange(len(examples)), len(examples), VALIDATION_SEED) < count
    return list(itertools.compress(examples, ~is_held_out)), list(itertools.compress(examples, is_held_out))


def _make_batch(
    rows: list[list[ExamplePiece]], task: TaskHost[Any], numbers: np.ndarray, sources: np.ndarray, seed: int
) -> HostBatch:
    batch = HostBatch(rows_to_arrays(rows, task.fields), {"sequences": sum(map(len, rows))})
    return add_row_fields(batch, lambda purpose, count: row_draws(seed, numbers, purpose, count), sources)
