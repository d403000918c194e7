"""Batches, and the interface through which the loader asks an objective to build one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from blankverse.data_pipeline.rows import RawRows, RowShape


@dataclass(frozen=True)
class Field:
    """The spec of one array of a batch.

    Attributes:
        shape: The array's shape without the leading axis of rows, such as `(seq_len,)`.
        dtype: The name of its NumPy dtype.
    """

    shape: tuple[int, ...]
    dtype: str = "int32"


@dataclass(frozen=True)
class HostBatch:
    """One host's rows of a batch, as `HostHalf.make_batch` returns them.

    Attributes:
        arrays: For each of the objective's fields, an array of shape `[rows, *field.shape]` and dtype `field.dtype`.
        counters: Counts over these rows, such as `dropped_tokens`, which are summed over the run and logged.
    """

    arrays: dict[str, np.ndarray]
    counters: dict[str, int] = field(default_factory=dict)


class HasFields(Protocol):
    @property
    def fields(self) -> Mapping[str, Field]: ...


class BatchMaker(HasFields, Protocol):
    @property
    def row_shape(self) -> RowShape: ...

    def make_batch(self, rows: RawRows) -> HostBatch: ...

    def check_sample(self, rows: RawRows) -> None: ...


ROW_KEYS = "row_keys"
"""A field that the loader adds to every batch: each row's key for randomness on the device."""
ROW_SOURCES = "row_sources"
"""A field that the loader adds to every batch: each row's index among the sources' sorted names."""


def is_segments(name: str) -> bool:
    return name == "segments" or name.endswith("_segments")


def batch_fields(maker: HasFields) -> dict[str, Field]:
    """Return the objective's fields together with those that the loader adds."""
    return {**maker.fields, ROW_KEYS: Field((2,), "uint32"), ROW_SOURCES: Field(())}


def finish_batch(maker: BatchMaker, rows: RawRows) -> HostBatch:
    """Build a batch and check it against the objective's fields, since another shape would recompile the step."""
    batch = maker.make_batch(rows)
    actual = {name: (array.shape, array.dtype.name) for name, array in batch.arrays.items()}
    expected = {name: ((len(rows), *spec.shape), spec.dtype) for name, spec in maker.fields.items()}
    for name in actual | expected:
        if actual.get(name) != expected.get(name):
            raise TypeError(
                f"{type(maker).__name__} declares field {name!r} as {expected.get(name)} but made {actual.get(name)}"
            )
    return add_row_fields(batch, rows.uniform, rows.sources)


def add_row_fields(batch: HostBatch, uniform: Callable[[str, int], np.ndarray], sources: np.ndarray) -> HostBatch:
    keys = (uniform(ROW_KEYS, 2) * 2**32).astype(np.uint32)
    return HostBatch(batch.arrays | {ROW_KEYS: keys, ROW_SOURCES: sources}, batch.counters)
