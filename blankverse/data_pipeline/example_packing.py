"""Whole sequences packed into rows. Unlike a document, a piece never goes on in the next row."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from blankverse.data_pipeline.batches import Field, is_segments

# A piece goes into the first of these that has room. More would fill the rows little further.
_OPEN_ROWS = 16

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class ExamplePiece:
    arrays: Arrays
    """Its part of each field. Those that hold segment ids have 1 here."""
    example: int
    """What it is of. A long example may have several."""
    notes: Any = None
    """Whatever its maker needs in order to read the model's answer."""


class PieceOutput(NamedTuple):
    piece: ExamplePiece
    outputs: Arrays
    """The model's, at this piece's places."""


def pack_pieces(pieces: Iterable[ExamplePiece], fields: Mapping[str, Field]) -> Iterator[list[ExamplePiece]]:
    """Rows, in nearly the order of their pieces."""
    size = [field.shape[0] for field in fields.values()]
    rows: list[tuple[list[ExamplePiece], list[int]]] = []
    for piece in pieces:
        needed = [len(piece.arrays[name]) for name in fields]
        row = next((row for row in rows if all(map(int.__le__, needed, row[1]))), None)
        if row is None:
            rows.append(row := ([], list(size)))
        row[0].append(piece)
        row[1][:] = map(int.__sub__, row[1], needed)
        if len(rows) > _OPEN_ROWS:
            yield rows.pop(0)[0]
    yield from (own for own, _ in rows)


def rows_to_arrays(rows: Sequence[Sequence[ExamplePiece]], fields: Mapping[str, Field]) -> Arrays:
    """Each field's parts from the left of their rows, and then zeros."""
    arrays = {name: np.zeros((len(rows), *field.shape), field.dtype) for name, field in fields.items()}
    for name, array in arrays.items():
        for row, pieces in zip(array, rows, strict=True):
            parts = [
                piece.arrays[name] * (number if is_segments(name) else 1) for number, piece in enumerate(pieces, 1)
            ]
            if parts:
                row[: sum(map(len, parts))] = np.concatenate(parts)
    return arrays


def split_outputs(
    rows: Sequence[Sequence[ExamplePiece]], outputs: Mapping[str, np.ndarray], along: str
) -> Iterator[PieceOutput]:
    """Outputs that are laid out like the field `along`, taken apart again."""
    for row, pieces in enumerate(rows):
        start = 0
        for piece in pieces:
            stop = start + len(piece.arrays[along])
            yield PieceOutput(piece, {name: array[row, start:stop] for name, array in outputs.items()})
            start = stop


def sequence_arrays(ids: np.ndarray, prefix: str = "") -> Arrays:
    """A piece's part of the fields that a backbone reads."""
    return {f"{prefix}inputs": ids, f"{prefix}segments": np.ones_like(ids), f"{prefix}positions": np.arange(len(ids))}


def sequence_fields(length: int, prefix: str = "") -> dict[str, Field]:
    return {prefix + name: Field((length,)) for name in ("inputs", "segments", "positions")}
