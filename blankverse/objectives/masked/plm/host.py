"""The host half of permutation LM. Each document in a row is laid out as text, SEP, CLS.

No token is moved or hidden: ranks alone decide what attends to what. The context has rank 0, and the targets, SEP and
CLS have ranks from 1 in a random order.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Annotated

import numpy as np
import pydantic
from jaxtyping import Bool

from blankverse.configs.model import ModelConfig
from blankverse.configs.settings import Count, Settings
from blankverse.data_pipeline.batches import Field, HostBatch
from blankverse.data_pipeline.rows import RawRows, RowShape
from blankverse.data_pipeline.tokenizers.tokenizer import Framing
from blankverse.data_pipeline.tokenizers.words import Words
from blankverse.errors import UserError
from blankverse.objectives.host_half import HostHalf, View
from blankverse.objectives.packing import Rows, categorical, frame, list_columns, lowest, ranges, token_arrays

Grid = Bool[np.ndarray, "rows length"]

_TYPE_OF_CLS = 2


class PlmSettings(Settings):
    rate: Annotated[float, pydantic.Field(gt=0, le=1)] = 1 / 6
    """The fraction of a row's tokens that is predicted. At 1, all the text is predicted."""
    max_span: Count = 5
    """The maximum length of a span of targets. A length of n tokens has a probability proportional to 1/n."""


class PlmHost(HostHalf):
    settings_schema = PlmSettings
    stack = "encoder"
    device_half = "blankverse.objectives.masked.plm.device:PlmDevice"
    settings: PlmSettings

    @classmethod
    def special_tokens(cls, settings: PlmSettings) -> Sequence[str]:
        return ("cls", "sep", "pad")

    @classmethod
    def for_model(cls, model: ModelConfig) -> type[HostHalf]:
        if model.positions != "transformer-xl":
            raise UserError(
                "permutation LM needs the two streams of model.positions=transformer-xl, and this model has "
                f"{model.positions} positions. Set model.preset=xlnet."
            )
        return cls

    def check_sample(self, rows: RawRows) -> None:
        self._words.require_marks("permutation LM")
        self._words.require_in(rows.tokens[rows.is_text], "permutation LM", "Choose another objective")

    @property
    def framing(self) -> Framing:
        return (), ("sep", "cls")

    @property
    def row_shape(self) -> RowShape:
        return RowShape(self.seq_len - 2, gap=2)

    @property
    def fields(self) -> Mapping[str, Field]:
        selected = (int(self._budget(np.array(self.seq_len))),)
        return {
            **dict.fromkeys(("inputs", "segments", "positions", "types", "ranks"), Field((self.seq_len,))),
            **dict.fromkeys(("selected", "targets"), Field(selected)),
            "scored": Field(selected, "bool"),
        }

    def make_batch(self, rows: RawRows) -> HostBatch:
        ids, segments, is_text = frame(rows, self.tokenizer["cls"], self.tokenizer["sep"], self.filler)
        # Turn CLS, text, SEP into text, SEP, CLS.
        is_last = (np.diff(segments, axis=1, append=0) != 0) & (segments > 0)
        ids, is_text = np.roll(ids, -1, axis=1), np.roll(is_text, -1, axis=1)
        ids[segments == 0], ids[is_last] = self.filler, self.tokenizer["cls"]

        # Targets are the lowest draws, with those in spans lowest of all, so that the count is exact.
        (capacity,) = self.fields["selected"].shape
        draws = rows.uniform("selection", self.seq_len) + ~self._draw_spans(rows, ids) + 2 * ~is_text
        counts = np.minimum(self._budget((segments > 0).sum(axis=1)), is_text.sum(axis=1))
        is_target = np.zeros_like(is_text)
        np.put_along_axis(is_target, lowest(draws, capacity), np.arange(capacity) < counts[:, None], axis=1)

        is_ranked, ranks = is_target | (~is_text & (segments > 0)), np.zeros_like(ids)
        order = lowest(rows.uniform("order", self.seq_len) + ~is_ranked, max(1, is_ranked.sum(axis=1).max()))
        np.put_along_axis(ranks, order, 1 + np.arange(order.shape[1], dtype=np.int32), axis=1)
        selected, scored = list_columns(is_target, capacity)
        targets = np.where(scored, np.take_along_axis(ids, selected, axis=1), self.filler)
        arrays = token_arrays(ids, segments) | {"types": is_last * np.int32(_TYPE_OF_CLS), "ranks": ranks * is_ranked}
        return HostBatch(arrays | {"selected": selected, "targets": targets, "scored": scored})

    def views(self, row: Mapping[str, np.ndarray]) -> dict[str, View]:
        selected = row["selected"][row["scored"]]
        in_order = selected[np.lexsort((row["ranks"][selected], row["segments"][selected]))]
        return {
            "inputs": View(row["inputs"], row["segments"], np.isin(np.arange(self.seq_len), selected)),
            "targets": View(row["inputs"][in_order], row["segments"][in_order]),
        }

    def _draw_spans(self, rows: RawRows, ids: Rows) -> Grid:
        """Place each span of n tokens at random in a window of n / rate, and move it to the next start of a word."""
        (capacity,), length = self.fields["selected"].shape, self.seq_len
        sizes = 1 + categorical(rows.uniform("sizes", capacity + 1), 1 / np.arange(1, self.settings.max_span + 1))
        before = (sizes.cumsum(axis=1) - sizes * rows.uniform("places", capacity + 1)) / self.settings.rate
        # The first window may begin before the row, so that the row's first tokens are no rarer as targets.
        ideal_starts = (before - rows.uniform("phase", 1) * sizes[:, :1] / self.settings.rate).astype(np.intp)
        row, span = np.nonzero((ideal_starts >= 0) & (ideal_starts < length))
        starts = np.flatnonzero(np.pad(self._words.starts(ids), ((0, 0), (0, 1)), constant_values=True))
        first = starts[np.searchsorted(starts, row * (length + 1) + ideal_starts[row, span])]
        in_span = np.zeros((len(rows), length + 1), bool)
        in_span.ravel()[ranges(first, np.minimum(sizes[row, span], length - first % (length + 1)))] = True
        return in_span[:, :length]

    @functools.cached_property
    def _words(self) -> Words:
        return Words(self.tokenizer)

    def _budget(self, tokens: np.ndarray) -> np.ndarray:
        return np.maximum(np.rint(self.settings.rate * tokens).astype(int), 1)
