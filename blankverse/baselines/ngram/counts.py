"""From a text to a smoothed model: one sort for each order, and then sums over each history's followers.

Every smoothing here is P(w|h) = own(hw) + weight(h) P(w|h'), where h' lacks the oldest word and the last resort is
uniform. Add-k has that form too, once its lower orders are given no counts and so are uniform themselves.
"""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from blankverse.baselines.ngram.model import ABSENT, LAST_KEY, Ngrams, NgramTable, histories_of, predicted_ids
from blankverse.baselines.settings import NgramSettings
from blankverse.data_pipeline.tokenizers.tokenizer import Ids, Tokenizer

logger = logging.getLogger(__name__)

FALLBACK_DISCOUNTS = (0.5, 1.0, 1.5)
"""KenLM's, for counts of 1, 2 and more."""


class Counted(NamedTuple):
    keys: Int[np.ndarray, " ngrams"]
    counts: Int[np.ndarray, " ngrams"]
    suffixes: Int[np.ndarray, " ngrams"]
    """The place of each without its oldest id, in the order below."""


def count(text: Ids, order: int, start: int) -> Iterator[Counted]:
    """Each order of a `framed` text, from the first. That one has every id, seen or not."""
    counts = np.bincount(text[text != start], minlength=start + 1)
    yield Counted(np.arange(start + 1), counts, np.arange(start + 1))
    places = text
    for _ in range(1, order):
        keys = histories_of(places, text, start) * (start + 1) + text
        # Where there is no history the key is negative, and sorts first.
        positions = np.argsort(keys)[np.count_nonzero(keys < 0) :]
        keys = keys[positions]
        is_new = np.diff(keys, prepend=ABSENT) != 0
        firsts = np.flatnonzero(is_new)
        yield Counted(keys[firsts], np.diff(firsts, append=len(keys)).astype(np.int32), places[positions[firsts]])
        places = np.full(len(text), ABSENT, np.int32)
        places[positions] = np.cumsum(is_new, dtype=np.int32) - 1


def fit(text: Ids, tokenizer: Tokenizer, settings: NgramSettings) -> Ngrams:
    start, predicted = len(tokenizer), predicted_ids(tokenizer)
    counted, orders = list(count(text, settings.order, start)), list[NgramTable]()
    chances = np.zeros(start + 1)
    chances[predicted] = 1 / len(predicted)
    while counted:
        keys, counts, suffixes = counted.pop(0)
        if counted:
            # Only an n-gram that opens a document has nothing before it. It keeps its own count.
            predecessors = np.bincount(counted[0].suffixes, minlength=len(keys)).astype(np.int32)
            counts = np.where(predecessors == 0, counts, predecessors * (settings.smoothing != "add-k"))
        histories, size = keys // (start + 1), len(orders[-1].keys) if orders else 1
        totals = np.bincount(histories, counts, size).astype(float)
        if settings.smoothing == "add-k":
            own, spare = counts.astype(float), np.full(size, settings.k * len(predicted))
            totals += spare
        else:
            taken = np.array([0, *_discounts(counts, len(orders) + 1, settings)])[np.minimum(counts, 3)]
            spare = np.bincount(histories, taken, size)
            own = np.subtract(counts, taken, out=taken)
        own += spare[histories] * chances[suffixes]
        chances = np.divide(own, totals[histories], out=own)
        if orders:
            weights = np.divide(spare, totals, out=np.ones(size), where=totals > 0)
            orders[-1] = orders[-1]._replace(log_backoffs=_logs(weights))
        orders.append(
            NgramTable(np.append(keys, LAST_KEY), np.append(_logs(chances), _logs(np.ones(1))), _logs(np.ones(1)))
        )
    return Ngrams(orders, tokenizer)


def _discounts(counts: Int[np.ndarray, " ngrams"], order: int, settings: NgramSettings) -> tuple[float, ...]:
    """For counts of 1, 2 and more (Chen and Goodman, 1998)."""
    if settings.smoothing == "kneser-ney":
        return (settings.discount,) * 3
    seen = np.bincount(np.minimum(counts, 5), minlength=5).tolist()
    if all(seen[1:4]):
        scale = seen[1] / (seen[1] + 2 * seen[2])
        discounts = tuple(times - (times + 1) * scale * seen[times + 1] / seen[times] for times in (1, 2, 3))
        if min(discounts) > 0:
            return discounts
    logger.warning(
        f"the corpus gives no discounts for {order}-grams: {', '.join(f'{one:,}' for one in seen[1:5])} of them have "
        f"a count of 1, 2, 3 and 4. Using {', '.join(map(str, FALLBACK_DISCOUNTS))}"
    )
    return FALLBACK_DISCOUNTS


def _logs(values: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    with np.errstate(divide="ignore"):
        return np.log(values).astype(np.float32)
