"""Packing whole examples into rows. Unlike a document, a piece of an example is never split across rows."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from blankverse.data_pipeline.batches import Field, is_segments

# The number of rows that can still take a piece. More would barely improve the packing.
_MAX_OPEN_ROWS = 16

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class ExamplePiece:
    """One sequence to pack. An example that is too long for a row may have several.

    Attributes:
        arrays: The piece's values for each field. Fields of segment ids hold 1.
        example: The index of its example.
        notes: Anything that the caller needs to interpret the model's outputs for this piece.
    """

    arrays: Arrays
    example: int
    notes: Any = None


class PieceOutput(NamedTuple):
    """A piece, and the model's outputs at its positions."""

    piece: ExamplePiece
    outputs: Arrays


def pack_pieces(pieces: Iterable[ExamplePiece], fields: Mapping[str, Field]) -> Iterator[list[ExamplePiece]]:
    """Pack pieces into rows by first fit, which roughly preserves their order."""
    capacity = [field.shape[0] for field in fields.values()]
    rows: list[tuple[list[ExamplePiece], list[int]]] = []
    for piece in pieces:
        needed = [len(piece.arrays[name]) for name in fields]
        row = next((row for row in rows if all(map(operator.le, needed, row[1]))), None)
        if row is None:
            rows.append(row := ([], list(capacity)))
        members, free = row
        members.append(piece)
        free[:] = map(operator.sub, free, needed)
        if len(rows) > _MAX_OPEN_ROWS:
            yield rows.pop(0)[0]
    yield from (members for members, _ in rows)


def rows_to_arrays(rows: Sequence[Sequence[ExamplePiece]], fields: Mapping[str, Field]) -> Arrays:
    """Concatenate each row's pieces, number their segments from 1, and pad on the right with zeros."""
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
    """Split outputs that are aligned with the field `along` into one slice per piece."""
    for row, pieces in enumerate(rows):
        start = 0
        for piece in pieces:
            stop = start + len(piece.arrays[along])
            yield PieceOutput(piece, {name: array[row, start:stop] for name, array in outputs.items()})
            start = stop


def sequence_arrays(ids: np.ndarray, prefix: str = "") -> Arrays:
    """Return one piece's values for the fields that a backbone reads."""
    return {f"{prefix}inputs": ids, f"{prefix}segments": np.ones_like(ids), f"{prefix}positions": np.arange(len(ids))}


def sequence_fields(length: int, prefix: str = "") -> dict[str, Field]:
    return {prefix + name: Field((length,)) for name in ("inputs", "segments", "positions")}
