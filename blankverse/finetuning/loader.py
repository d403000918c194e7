"""The loader of labelled examples, which are few enough to hold. They are packed once, and their rows shuffled."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import grain
import numpy as np

from blankverse.configs.data import DataConfig
from blankverse.configs.settings import resolve_count
from blankverse.data_pipeline.batches import Field, HostBatch, add_row_fields
from blankverse.data_pipeline.example_packing import (
    Arrays,
    ExamplePiece,
    PieceOutput,
    pack_pieces,
    rows_to_arrays,
    split_outputs,
)
from blankverse.data_pipeline.loader import ALL_ROWS, VALIDATION_SEED, RowLoader, RowSelection
from blankverse.data_pipeline.rows import row_draws
from blankverse.data_pipeline.sampling.mixture import BranchPoint, Mixture
from blankverse.data_pipeline.sampling.shuffle import shuffle_indices
from blankverse.errors import UserError


class Task(Protocol):
    @property
    def fields(self) -> Mapping[str, Field]: ...

    def pieces(self, examples: Sequence[Any]) -> list[ExamplePiece]: ...

    def predictions(self, examples: Sequence[Any], answers: Sequence[Sequence[PieceOutput]]) -> list[Any]: ...

    def scores(self, examples: Sequence[Any], predictions: Sequence[Any]) -> dict[str, float]: ...


@dataclass(frozen=True)
class ExampleSet:
    task: Task
    examples: Sequence[Any]
    rows: list[list[ExamplePiece]]

    @classmethod
    def of(cls, task: Task, examples: Sequence[Any]) -> "ExampleSet":
        """Files are often sorted by label, so the pieces are shuffled first, in the same way for every run."""
        pieces = task.pieces(examples)
        order = shuffle_indices(np.arange(len(pieces)), len(pieces), VALIDATION_SEED)
        return cls(task, examples, list(pack_pieces((pieces[at] for at in order), task.fields)))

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
        """Each row once, in order. Empty rows fill the last batch."""

        def read(first: int) -> HostBatch:
            numbers = first + np.arange(batch_size)[rows]
            chosen = [self.rows[number] if number < len(self) else [] for number in numbers]
            return _batch(chosen, self.task, numbers, np.zeros(len(numbers), np.int32), VALIDATION_SEED)

        return grain.MapDataset.range(0, len(self), batch_size).map(read)

    def predictions(self, outputs: Iterable[Arrays]) -> list[Any]:
        """For each example, from the model's outputs for each of `batches`."""
        answers: list[list[PieceOutput]] = [[] for _ in self.examples]
        first = 0
        for batch in outputs:
            stop = first + len(next(iter(batch.values())))
            for answer in split_outputs(self.rows[first:stop], batch, "inputs"):
                answers[answer.piece.example].append(answer)
            first = stop
        return self.task.predictions(self.examples, answers)


class ExampleLoader(RowLoader):
    """`examples` has the sources and the validation sets by name."""

    def __init__(
        self,
        data: DataConfig,
        examples: Mapping[str, Sequence[Any]],
        task: Task,
        *,
        batch_size: int,
        seed: int,
        origin: BranchPoint | None = None,
    ) -> None:
        self.batch_size, self._task, self._seed = batch_size, task, seed
        self.train_rows: dict[str, ExampleSet] = {}
        self.validation_rows: dict[str, ExampleSet] = {}
        sources = data.training_sources()
        for name, own in examples.items():
            parts = _divided(own, sources[name].holdout or 0) if name in sources else ([], own)
            for sets, part in zip((self.train_rows, self.validation_rows), parts, strict=True):
                if part:
                    sets[name] = ExampleSet.of(task, part)
        self.source_keys = {name: f"{one.fingerprint}:{len(one)}" for name, one in self.train_rows.items()}
        self.mixture = Mixture(data, self.source_keys, batch_size, origin or BranchPoint())

    @property
    def fingerprints(self) -> dict[str, str]:
        return {name: one.fingerprint for name, one in (self.validation_rows | self.train_rows).items()}

    def batch(self, step: int, rows: RowSelection = ALL_ROWS) -> HostBatch:
        numbers = self.mixture.rows_after(step - 1) + np.arange(self.batch_size)[rows]
        sources, cursors = self.mixture.locate(numbers)
        sets = [self.train_rows[self.mixture.names[source]] for source in sources]
        chosen = [
            own.rows[shuffle_indices(cursor[None], len(own), self._seed)[0]]
            for own, cursor in zip(sets, cursors, strict=True)
        ]
        return _batch(chosen, self._task, numbers, sources, self._seed)

    def validation(self, max_rows: int, rows: RowSelection = ALL_ROWS) -> dict[str, grain.MapDataset]:
        """Whole, whatever `max_rows` says: an example's pieces may be in any rows."""
        return {name: one.batches(self.batch_size, rows) for name, one in self.validation_rows.items()}

    def scores(self, outputs: Mapping[str, Sequence[Arrays]]) -> dict[str, float]:
        sets = [(self.validation_rows[name], batches) for name, batches in outputs.items()]
        predictions = [one for own, batches in sets for one in own.predictions(batches)]
        return self._task.scores([example for own, _ in sets for example in own.examples], predictions)

    def describe(self, name: str) -> str:
        held_out = len(self.validation_rows[name].examples) if name in self.validation_rows else 0
        line = f"{held_out:,} example(s) held out"
        if own := self.train_rows.get(name):
            line += f", {len(own.examples):,} in {len(own):,} rows to train on"
        return line


def _divided(examples: Sequence[Any], holdout: float) -> tuple[list[Any], list[Any]]:
    """Those to train on, and those held out, which are drawn from all through the files."""
    count = resolve_count(holdout, len(examples))
    if count >= len(examples):
        raise UserError(
            f"data.holdout={holdout:g} leaves nothing to train on: there are {len(examples):,} examples. Lower it."
        )
    is_held = shuffle_indices(np.arange(len(examples)), len(examples), VALIDATION_SEED) < count
    trained, held = ([examples[at] for at in np.flatnonzero(chosen).tolist()] for chosen in (~is_held, is_held))
    return trained, held


def _batch(
    rows: list[list[ExamplePiece]], task: Task, numbers: np.ndarray, sources: np.ndarray, seed: int
) -> HostBatch:
    batch = HostBatch(rows_to_arrays(rows, task.fields), {"sequences": sum(map(len, rows))})
    return add_row_fields(batch, lambda purpose, count: row_draws(seed, numbers, purpose, count), sources)
