"""Lays out a source and a target for each text as the batch of an encoder-decoder or of a prefix decoder."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from blankverse.data_pipeline.batches import Field
from blankverse.data_pipeline.rows import NO_TOKEN
from blankverse.objectives.host_half import View
from blankverse.objectives.packing import Rows, pack, ranges, segment_lengths, segment_starts, shift_right, token_arrays

Arrays = dict[str, np.ndarray]


class Side(NamedTuple):
    """The packed sources or the packed targets of a batch."""

    ids: Rows
    segments: Rows


def encoder_decoder_fields(source: int, target: int) -> dict[str, Field]:
    return {
        **dict.fromkeys(("inputs", "segments", "positions"), Field((source,))),
        **dict.fromkeys(("decoder_inputs", "decoder_segments", "decoder_positions", "targets"), Field((target,))),
    }


def encoder_decoder_arrays(source: Side, target: Side, start: int, filler: int) -> Arrays:
    decoder = token_arrays(shift_right(*target, start, filler), target.segments, "decoder_")
    return token_arrays(*source) | decoder | {"targets": target.ids}


def prefix_decoder_fields(length: int) -> dict[str, Field]:
    row = dict.fromkeys(("inputs", "segments", "positions", "targets"), Field((length,)))
    return row | {"in_prefix": Field((length,), "bool")}


def prefix_decoder_arrays(whole: Side, is_given: np.ndarray, start: int, filler: int) -> Arrays:
    """Make the given tokens and the start token a bidirectional prefix, and the other tokens the targets."""
    segments = whole.segments
    return token_arrays(shift_right(*whole, start, filler), segments) | {
        "targets": np.where(is_given, np.int32(NO_TOKEN), whole.ids),
        "in_prefix": segment_starts(segments) | (np.roll(is_given, 1, axis=1) & (segments > 0)),
    }


def concatenate_sides(source: Side, target: Side, length: int, filler: int) -> tuple[Side, np.ndarray]:
    """Put each target after its source, and also return which tokens belong to the sources."""
    sources, targets = segment_lengths(source.segments), segment_lengths(target.segments)
    shape = (len(source.ids), length)
    segments, starts = pack(shape, np.nonzero(segment_starts(source.segments))[0], sources + targets)
    ids, is_source = np.full(shape, filler, np.int32), np.zeros(shape, bool)
    is_source.ravel()[ranges(starts, sources)] = True
    ids[is_source], ids[~is_source & (segments > 0)] = (side.ids[side.segments > 0] for side in (source, target))
    return Side(ids, segments), is_source


def views(row: Mapping[str, np.ndarray], marked: np.ndarray | tuple[()] = ()) -> dict[str, View]:
    """Return the preview of a row in either layout, with the ids in `marked` highlighted."""
    inputs, targets, segments = row["inputs"], row["targets"], row["segments"]
    if "in_prefix" in row:
        given, scored = row["in_prefix"], targets != NO_TOKEN
        sides = {"inputs": (inputs[given], segments[given]), "targets": (targets[scored], segments[scored])}
    else:
        sides = {"inputs": (inputs, segments), "targets": (targets, row["decoder_segments"])}
    return {name: View(ids, side_segments, np.isin(ids, marked)) for name, (ids, side_segments) in sides.items()}
