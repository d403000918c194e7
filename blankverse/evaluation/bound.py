"""A diffusion model's bound on the likelihood is an expectation over noise, so it comes with a standard error."""

from collections.abc import Sequence

import numpy as np

from blankverse.trainer.step import Sums


def standard_error(draws: Sequence[Sequence[Sums]], term: str) -> float:
    """Of a term's mean over this text, from several draws of all its batches. Batches have independent noise."""
    totals, counts = np.array([[batch.terms[term] for batch in draw] for draw in draws], np.float64).T
    return float(np.sqrt(totals.var(axis=1, ddof=1).sum() * len(draws)) / counts.sum())
