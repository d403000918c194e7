"""Each document in a row is CLS, text, SEP. A fixed share of the row's text is selected and corrupted.

The batch lists the selected positions, so that the head runs on them alone. They cannot be found again by
looking for MASK: a fifth of them hold something else.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Self

import numpy as np
import pydantic
from jaxtyping import Float, Int

from blankverse.configs.settings import Count, Settings, Share
from blankverse.data_pipeline.batches import Field, HostBatch
from blankverse.data_pipeline.rows import RawRows, RowShape
from blankverse.data_pipeline.tokenizers.tokenizer import Framing
from blankverse.objectives.host_half import HostHalf, View
from blankverse.objectives.packing import frame, positions_of


class MlmSettings(Settings):
    rate: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.15
    """The share of a row's tokens that is selected. CLS and SEP count towards it but are never selected."""
    max_predictions: Count | None = None
    """The most positions selected in a row. Unset: no cap."""
    mask_share: Share = 0.8
    """The chance that a selected token becomes MASK."""
    random_share: Share = 0.1
    """The chance that it becomes a random ordinary token. Otherwise it stays."""

    @pydantic.model_validator(mode="after")
    def _shares_fit(self) -> Self:
        if self.mask_share + self.random_share > 1:
            raise ValueError("objective.mask_share and objective.random_share add up to more than 1; lower one")
        return self


class MlmHost(HostHalf):
    settings_schema = MlmSettings
    stack = "encoder"
    device_half = "blankverse.objectives.mlm.device:MlmDevice"
    settings: MlmSettings

    @classmethod
    def special_tokens(cls, settings: MlmSettings) -> Sequence[str]:
        return ("cls", "sep", "mask")

    @property
    def framing(self) -> Framing:
        return ("cls",), ("sep",)

    @property
    def row_shape(self) -> RowShape:
        return RowShape(self.seq_len - 2, gap=2)

    @property
    def fields(self) -> Mapping[str, Field]:
        row, selected = (self.seq_len,), (int(self._budget(np.array(self.seq_len))),)
        return {
            **dict.fromkeys(("inputs", "segments", "positions"), Field(row)),
            **dict.fromkeys(("selected", "targets"), Field(selected)),
            "scored": Field(selected, "bool"),
        }

    def make_batch(self, rows: RawRows) -> HostBatch:
        ids, segments, is_text = frame(rows, self.tokenizer["cls"], self.tokenizer["sep"], self.filler)
        (capacity,) = self.fields["selected"].shape
        counts = np.minimum(self._budget((segments > 0).sum(axis=1)), is_text.sum(axis=1))
        scored = np.arange(capacity) < counts[:, None]

        # The lowest draws are a uniform choice without replacement. All but text is lifted out of their reach.
        order = _lowest(rows.uniform("selection", self.seq_len) + ~is_text, capacity)
        selected = np.where(scored, np.sort(np.where(scored, order, self.seq_len), axis=1), 0).astype(np.int32)
        originals = np.take_along_axis(ids, selected, axis=1)

        fate, ordinary = rows.uniform("fate", capacity), self.tokenizer.ordinary_ids
        random_ids = ordinary[(rows.uniform("replacement", capacity) * len(ordinary)).astype(np.intp)]
        masked, replaced = fate < self.settings.mask_share, fate >= 1 - self.settings.random_share
        shown = np.select([masked, replaced], [self.tokenizer["mask"], random_ids], originals)
        np.put_along_axis(ids, selected, np.where(scored, shown, originals), axis=1)
        return HostBatch(
            {
                "inputs": ids,
                "segments": segments,
                "positions": positions_of(segments),
                "selected": selected,
                "targets": np.where(scored, originals, self.filler),
                "scored": scored,
            }
        )

    def views(self, row: Mapping[str, np.ndarray]) -> dict[str, View]:
        selected = row["selected"][row["scored"]]
        marked = np.isin(np.arange(self.seq_len), selected)
        original = row["inputs"].copy()
        original[selected] = row["targets"][row["scored"]]
        return {
            "inputs": View(row["inputs"], row["segments"], marked),
            "targets": View(original, row["segments"], marked),
        }

    def _budget(self, tokens: Int[np.ndarray, "*rows"]) -> Int[np.ndarray, "*rows"]:
        """BERT's count of selected positions."""
        cap = self.settings.max_predictions or self.seq_len
        return np.clip(np.rint(self.settings.rate * tokens).astype(int), 1, cap)


def _lowest(draws: Float[np.ndarray, "rows length"], count: int) -> Int[np.ndarray, "rows count"]:
    """`argsort(axis=1)[:, :count]`, several times as fast. It overwrites each draw's last bits with its column."""
    column_bits = 2 ** draws.shape[1].bit_length() - 1
    keys = draws.view(np.int64)  # Positive floats sort as their bits do.
    keys &= ~column_bits
    keys |= np.arange(draws.shape[1])
    keys.partition(count - 1, axis=1)
    return np.sort(keys[:, :count], axis=1) & column_bits
