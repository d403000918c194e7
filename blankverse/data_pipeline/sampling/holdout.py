"""Splitting a source's tokens into training and held-out ranges.

The held-out tokens are a stratified sample: the source is divided into equal strata, and each contributes one range at
a pseudo-random position. The ranges depend only on the source's size and on `data.holdout`, so runs with different
seeds, objectives or row lengths hold out the same text.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from blankverse.configs.data import DataConfig, source_section
from blankverse.configs.settings import resolve_count
from blankverse.data_pipeline.sampling.mixture import BranchPoint, TokenRanges, source_key
from blankverse.data_pipeline.sampling.shuffle import hash_values
from blankverse.data_pipeline.stores.store import TokenStore
from blankverse.errors import UserError

# Each range costs two lookups at startup, and ends in a partly empty row.
_MAX_RANGES = 64
_LENGTH_TO_COUNT_RATIO = 16
"""Up to `_MAX_RANGES`, the number of ranges and their length grow together: 8 of 128 tokens, or 64 of 1,024."""


class SourceSplit(NamedTuple):
    key: str
    """The source's key, without its sentence count."""
    trained: TokenRanges
    held_out: TokenRanges

    @classmethod
    def create(cls, name: str, store: TokenStore, holdout: float, origin: BranchPoint) -> "SourceSplit":
        """Split a source as the run at `origin` did, if it has read that source."""
        total = store.num_tokens
        trained = total - resolve_count(holdout, total)
        if trained <= 0:
            raise UserError(
                f"{source_section(name)}.holdout={holdout:g} leaves nothing to train on: the "
                f"{'source' if name else 'corpus'} has {total:,} tokens. Lower it."
            )
        key = source_key(store, trained, by_sentence=False)
        if key in origin.holdouts:
            held_out = origin.holdouts[key]
        elif key in origin.legacy_sources:
            held_out = [(trained, total)]
        else:
            held_out = sample_ranges(total, total - trained)
        held_out = [(start, stop) for start, stop in held_out if start < stop]
        return cls(key, complement(held_out, total), held_out)


def split_sources(
    data: DataConfig, stores: Mapping[str, TokenStore], origin: BranchPoint
) -> tuple[dict[str, SourceSplit], BranchPoint]:
    """Split each source, and return the splits and `origin`, updated with what a resumed run or a branch needs."""
    sources = data.training_sources()
    stores = {name: store for name, store in stores.items() if name in sources}
    splits = {
        name: SourceSplit.create(name, store, sources[name].holdout or 0, origin) for name, store in stores.items()
    }
    fim_settings = (part.settings.model_dump() for store in stores.values() for part in store.rearranged)
    return splits, replace(
        origin,
        holdouts={**origin.holdouts, **{split.key: split.held_out for split in splits.values()}},
        versions={
            **origin.versions,
            **{store.fingerprint: store.version for store in stores.values() if store.version},
        },
        store_fim=next(fim_settings, origin.store_fim),
    )


def sample_ranges(total: int, count: int) -> TokenRanges:
    """Return sorted ranges that together hold `count` of `total` tokens."""
    strata = min(max(1, math.isqrt(min(count, total - count) // _LENGTH_TO_COUNT_RATIO)), _MAX_RANGES)
    ranges = []
    # Equal spacing would miss every second file of a corpus whose files are all the same size.
    for stratum, draw in enumerate(hash_values(np.arange(1, strata + 1), 0).tolist()):
        (held, next_held), (kept, next_kept) = (
            (size * stratum // strata, size * (stratum + 1) // strata) for size in (count, total - count)
        )
        start = held + kept + (draw * (next_kept - kept) >> 64)
        ranges.append((start, start + next_held - held))
    return ranges


def complement(ranges: TokenRanges, total: int) -> TokenRanges:
    edges = [0, *(edge for bounds in ranges for edge in bounds), total]
    return [(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop]


def count_tokens(ranges: TokenRanges) -> int:
    return sum(stop - start for start, stop in ranges)
