"""Counting and smoothing: one sort per order, followed by sums over each history's continuations.

Every smoothing method here has the form P(w|h) = mass(hw) + weight(h) P(w|h'), where h' drops the oldest word and the
recursion ends in a uniform distribution. Add-k fits this form if its lower orders have no counts, and so are uniform.
"""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from blankverse.baselines.ngram.model import ABSENT, LAST_KEY, Ngrams, NgramTable, find_histories, list_predicted_ids
from blankverse.baselines.settings import NgramSettings
from blankverse.data_pipeline.tokenizers.tokenizer import Ids, Tokenizer

logger = logging.getLogger(__name__)

FALLBACK_DISCOUNTS = (0.5, 1.0, 1.5)
"""KenLM's fallback discounts, for counts of 1, 2 and more."""


class NgramCounts(NamedTuple):
    keys: Int[np.ndarray, " ngrams"]
    counts: Int[np.ndarray, " ngrams"]
    suffixes: Int[np.ndarray, " ngrams"]
    """The index, in the order below, of each n-gram without its oldest id."""


def count_ngrams(text: Ids, order: int, start: int) -> Iterator[NgramCounts]:
    """Yield the counts of each order of a text from `frame_documents`. The unigrams include unseen ids."""
    counts = np.bincount(text[text != start], minlength=start + 1)
    yield NgramCounts(np.arange(start + 1), counts, np.arange(start + 1))
    indices = text
    for _ in range(1, order):
        keys = find_histories(indices, text, start) * (start + 1) + text
        # Where there is no history the key is negative, and sorts first.
        positions = np.argsort(keys)[np.count_nonzero(keys < 0) :]
        keys = keys[positions]
        is_new = np.diff(keys, prepend=ABSENT) != 0
        firsts = np.flatnonzero(is_new)
        yield NgramCounts(keys[firsts], np.diff(firsts, append=len(keys)).astype(np.int32), indices[positions[firsts]])
        indices = np.full(len(text), ABSENT, np.int32)
        indices[positions] = np.cumsum(is_new, dtype=np.int32) - 1


def fit_ngrams(text: Ids, tokenizer: Tokenizer, settings: NgramSettings) -> Ngrams:
    start, predicted = len(tokenizer), list_predicted_ids(tokenizer)
    counted, orders = list(count_ngrams(text, settings.order, start)), list[NgramTable]()
    probs = np.zeros(start + 1)
    probs[predicted] = 1 / len(predicted)
    while counted:
        keys, counts, suffixes = counted.pop(0)
        if counted:
            # Use continuation counts, except for an n-gram that starts a document and so has no predecessor.
            predecessors = np.bincount(counted[0].suffixes, minlength=len(keys)).astype(np.int32)
            counts = np.where(predecessors == 0, counts, 0 if settings.smoothing == "add-k" else predecessors)
        histories, size = keys // (start + 1), len(orders[-1].keys) if orders else 1
        totals = np.bincount(histories, counts, size).astype(float)
        if settings.smoothing == "add-k":
            mass, backoff_mass = counts.astype(float), np.full(size, settings.k * len(predicted))
            totals += backoff_mass
        else:
            discounts = np.array([0, *_estimate_discounts(counts, len(orders) + 1, settings)])[np.minimum(counts, 3)]
            backoff_mass = np.bincount(histories, discounts, size)
            mass = np.subtract(counts, discounts, out=discounts)
        mass += backoff_mass[histories] * probs[suffixes]
        probs = np.divide(mass, totals[histories], out=mass)
        if orders:
            weights = np.divide(backoff_mass, totals, out=np.ones(size), where=totals > 0)
            orders[-1] = orders[-1]._replace(log_backoffs=_log(weights))
        log_one = _log(np.ones(1))
        orders.append(NgramTable(np.append(keys, LAST_KEY), np.append(_log(probs), log_one), log_one))
    return Ngrams(orders, tokenizer)


def _estimate_discounts(counts: Int[np.ndarray, " ngrams"], order: int, settings: NgramSettings) -> tuple[float, ...]:
    """Return the discounts for counts of 1, 2 and more (Chen and Goodman, 1998)."""
    if settings.smoothing == "kneser-ney":
        return (settings.discount,) * 3
    seen = np.bincount(np.minimum(counts, 5), minlength=5).tolist()
    if all(seen[1:4]):
        scale = seen[1] / (seen[1] + 2 * seen[2])
        discounts = tuple(times - (times + 1) * scale * seen[times + 1] / seen[times] for times in (1, 2, 3))
        if min(discounts) > 0:
            return discounts
    logger.warning(
        f"the corpus gives no discounts for {order}-grams: {', '.join(f'{size:,}' for size in seen[1:5])} of them have "
        f"a count of 1, 2, 3 and 4. Using {', '.join(map(str, FALLBACK_DISCOUNTS))}"
    )
    return FALLBACK_DISCOUNTS


def _log(values: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    with np.errstate(divide="ignore"):
        return np.log(values).astype(np.float32)
