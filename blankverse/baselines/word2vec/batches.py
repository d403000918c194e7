"""Batches of center words, each with its window size and negative samples."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float, Int
from scipy.stats.sampling import DiscreteGuideTable

from blankverse.baselines.settings import Word2VecSettings
from blankverse.data_pipeline.batches import Field, HostBatch
from blankverse.data_pipeline.rows import RawRows, RowShape

NOISE_POWER = 0.75


def keep_probabilities(counts: Int[np.ndarray, " words"], threshold: float) -> Float[np.ndarray, " words"]:
    """Return the probability of keeping each word, by the C code's formula, which adds a term to the paper's."""
    ratio = threshold * counts.sum() / np.maximum(counts, 1)
    return np.minimum(1, np.sqrt(ratio) + ratio if threshold else 1) * (counts > 0)


class CenterBatcher:
    """Makes word2vec's batches. Windows skip unknown and subsampled words, and never cross the edge of a row."""

    def __init__(self, settings: Word2VecSettings, counts: Int[np.ndarray, " words"], seq_len: int) -> None:
        self._settings, self.row_shape = settings, RowShape(seq_len, gap=0)
        self._keep = np.append(keep_probabilities(counts, settings.subsample), 0)  # NO_TOKEN indexes the last.
        self._negatives = settings.negatives if settings.output == "negative" else 0
        self._noise = DiscreteGuideTable(counts**NOISE_POWER)

    @property
    def fields(self) -> Mapping[str, Field]:
        row = Field((self.row_shape.width,))
        return {"ids": row, "segments": row, "radii": row, "noise": Field((*row.shape, self._negatives))}

    def check_sample(self, rows: RawRows) -> None:
        pass

    def make_batch(self, rows: RawRows) -> HostBatch:
        """Pack the kept words at the start of the batch, across rows, and pad the rest with segment 0."""
        shape, window, negatives = rows.tokens.shape, self._settings.window, self._negatives
        kept = np.flatnonzero(rows.uniform("subsample", shape[1]) < self._keep[rows.tokens])
        segments = rows.segments + shape[1] * np.arange(shape[0])[:, None]
        reach = rows.uniform("radii", shape[1]).take(kept) * window if self._settings.dynamic_window else window - 1
        draws = rows.uniform("noise", shape[1] * negatives).reshape(rows.tokens.size, negatives)[kept]
        arrays = {name: np.zeros((rows.tokens.size, *spec.shape[1:]), np.int32) for name, spec in self.fields.items()}
        words = {"ids": rows.tokens.take(kept), "segments": segments.take(kept), "radii": reach + 1}
        for name, values in (words | {"noise": self._noise.ppf(draws) if draws.size else draws}).items():
            arrays[name][: len(kept)] = values
        counters = {"tokens": int(np.count_nonzero(rows.is_text)), "scored_tokens": len(kept)}
        return HostBatch({name: flat.reshape(*shape, *flat.shape[1:]) for name, flat in arrays.items()}, counters)
