"""What the loader asks of an objective's host half, and the batch that it gets back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from blankverse.data_pipeline.rows import RawRows, RowShape


@dataclass(frozen=True)
class Field:
    """One array of a batch, described without the leading axis of rows."""

    shape: tuple[int, ...]
    dtype: str = "int32"


@dataclass(frozen=True)
class HostBatch:
    arrays: dict[str, np.ndarray]
    counters: dict[str, int] = field(default_factory=dict)
    """Tallies to add up in the log, such as `dropped_tokens`."""


class HasFields(Protocol):
    @property
    def fields(self) -> Mapping[str, Field]: ...


class BatchMaker(HasFields, Protocol):
    @property
    def row_shape(self) -> RowShape: ...

    def make_batch(self, rows: RawRows) -> HostBatch: ...

    def check_sample(self, rows: RawRows) -> None: ...


ROW_KEYS = "row_keys"
"""A field that the loader adds to every batch: for each row, the key of its randomness on the device."""
ROW_SOURCES = "row_sources"
"""And the other: each row's source, counted in order of name."""


def is_segments(name: str) -> bool:
    return name == "segments" or name.endswith("_segments")


def batch_fields(maker: HasFields) -> dict[str, Field]:
    return {**maker.fields, ROW_KEYS: Field((2,), "uint32"), ROW_SOURCES: Field(())}


def finish_batch(maker: BatchMaker, rows: RawRows) -> HostBatch:
    """Run the objective and hold it to its declared fields: another shape would compile another step."""
    batch = maker.make_batch(rows)
    made = {name: (array.shape, array.dtype.name) for name, array in batch.arrays.items()}
    declared = {name: ((len(rows), *spec.shape), spec.dtype) for name, spec in maker.fields.items()}
    for name in made | declared:
        if made.get(name) != declared.get(name):
            raise TypeError(
                f"{type(maker).__name__} declares field {name!r} as {declared.get(name)} but made {made.get(name)}"
            )
    return add_row_fields(batch, rows.uniform, rows.sources)


def add_row_fields(batch: HostBatch, uniform: Callable[[str, int], np.ndarray], sources: np.ndarray) -> HostBatch:
    keys = (uniform(ROW_KEYS, 2) * 2**32).astype(np.uint32)
    return HostBatch(batch.arrays | {ROW_KEYS: keys, ROW_SOURCES: sources}, batch.counters)
