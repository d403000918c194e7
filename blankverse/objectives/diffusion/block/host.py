"""The host half of block diffusion (Arriola et al., 2025).

Each text begins with CLS at a multiple of the block size, so that the attention pattern is the same in every row. A
document ends with SEP, repeated to the end of its block. Those are masked and predicted like any other token, which
teaches the model to stop, and keeps the size of a block from giving away where the text ends.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
import pydantic
from jaxtyping import Bool, Float

from blankverse.configs.effects import only
from blankverse.configs.model import ModelConfig
from blankverse.configs.settings import Count
from blankverse.data_pipeline.batches import Field, HostBatch
from blankverse.data_pipeline.rows import GOLDEN_RATIO, RawRows, RowShape
from blankverse.data_pipeline.tokenizers.tokenizer import Framing
from blankverse.errors import UserError
from blankverse.objectives.alignment import AlignmentSettings
from blankverse.objectives.diffusion.host import StratifiedSettings, draw_times
from blankverse.objectives.host_half import Host, HostHalf, View
from blankverse.objectives.packing import FramedRows, offsets_within, pack, ranges, token_arrays

_BY_TIME = only("objective.estimator", "time")


class BlockDiffusionSettings(AlignmentSettings, StratifiedSettings):
    keeps_decoder_shift = True

    block_size: Count = 4
    """The number of tokens that are denoised together. It must divide `data.seq_len`."""
    estimator: Literal["time", "count"] = "count"
    """`count` draws each block's number of masks, and gives the bound. `time` draws a masking probability."""
    min_time: Annotated[float, pydantic.Field(gt=0, lt=1), _BY_TIME] = 0.001
    """The lowest masking probability that is drawn. A narrower range has less variance, but is not a bound."""
    max_time: Annotated[float, pydantic.Field(gt=0, le=1), _BY_TIME] = 1.0
    """The highest masking probability that is drawn."""

    @pydantic.model_validator(mode="after")
    def _check_times(self) -> Self:
        if self.min_time > self.max_time:
            raise ValueError("objective.min_time is over objective.max_time. Lower it")
        return self


class BlockDiffusionHost(HostHalf):
    stack = "encoder"
    settings_schema: ClassVar[type[BlockDiffusionSettings]] = BlockDiffusionSettings
    device_half = "blankverse.objectives.diffusion.block.device:BlockDiffusionDevice"
    settings: BlockDiffusionSettings

    @classmethod
    def special_tokens(cls, settings: BlockDiffusionSettings) -> Sequence[str]:
        return ("cls", "sep", "mask")

    @classmethod
    def check(cls, settings: BlockDiffusionSettings, seq_len: int) -> None:
        if seq_len % settings.block_size:
            raise UserError(f"objective.block_size={settings.block_size} must divide data.seq_len={seq_len}.")

    @classmethod
    def for_model(cls, model: ModelConfig) -> type[Host]:
        if model.positions not in ("learned", "rotary"):
            raise UserError(
                f"block diffusion gives two copies of a text the same positions, which model.positions="
                f"{model.positions} cannot do. Use rotary or learned positions."
            )
        return cls

    @property
    def framing(self) -> Framing:
        return ("cls",), ("sep",)

    @property
    def row_shape(self) -> RowShape:
        # A gap has room for up to a block of SEP, and for the next text's CLS.
        return RowShape(self.seq_len - 1, gap=self.settings.block_size + 1, gap_is_end=True)

    @property
    def fields(self) -> Mapping[str, Field]:
        row = (self.seq_len,)
        ids = dict.fromkeys(("inputs", "segments", "positions", "targets"), Field(row))
        return ids | {"scored": Field(row, "bool"), "weights": Field(row, "float32"), "mask_id": Field(())}

    def make_batch(self, rows: RawRows) -> HostBatch:
        ids, segments, is_text = self._lay_out(rows)
        arrays, mask = token_arrays(ids, segments), self.tokenizer["mask"]
        weights = self._draw_weights(rows, arrays["positions"] > 0)
        arrays |= {"inputs": np.where(weights > 0, np.int32(mask), ids), "targets": ids, "scored": is_text}
        arrays |= {"weights": weights, "mask_id": np.full(len(rows), mask, np.int32)}
        dropped = int(np.count_nonzero(rows.is_text) - np.count_nonzero(is_text))
        return HostBatch(arrays, {"dropped_tokens": dropped} if dropped else {})

    def bounding(self) -> HostHalf:
        return type(self)(self.settings.model_copy(update={"estimator": "count"}), self.tokenizer, self.seq_len)

    def views(self, row: Mapping[str, np.ndarray]) -> dict[str, View]:
        return {name: View(row[name], row["segments"], row["weights"] > 0) for name in ("inputs", "targets")}

    def _lay_out(self, rows: RawRows) -> FramedRows:
        size, (row, columns, lengths) = self.settings.block_size, rows.texts()
        has_end = np.pad(rows.segments, ((0, 0), (0, 1)))[row, columns + lengths] == rows.segments[row, columns]
        slots = -(-(1 + lengths + has_end) // size) * size
        # Only rows that a phase has cut anew can overflow.
        room = self.seq_len - offsets_within(row, slots)
        row, columns, lengths, has_end, slots, room = (
            x[room > 1] for x in (row, columns, lengths, has_end, slots, room)
        )
        has_end, lengths, slots = has_end & (slots <= room), np.minimum(lengths, room - 1), np.minimum(slots, room)

        segments, starts = pack((len(rows), self.seq_len), row, slots)
        unfilled = np.where(has_end, 0, slots - 1 - lengths)
        segments.ravel()[ranges(starts + 1 + lengths, unfilled)] = 0
        ids = np.where(segments > 0, self.tokenizer["sep"], self.filler).astype(np.int32)
        is_text = np.zeros(ids.shape, bool)
        is_text.ravel()[ranges(starts + 1, lengths)] = True
        ids[is_text] = rows.tokens.ravel()[ranges(row * rows.tokens.shape[1] + columns, lengths)]
        ids.ravel()[starts] = self.tokenizer["cls"]
        return FramedRows(ids, segments, is_text)

    def _draw_weights(
        self, rows: RawRows, is_maskable: Bool[np.ndarray, "rows length"]
    ) -> Float[np.ndarray, "rows length"]:
        """Choose the tokens to mask, and return the weight of each one's loss, with 0 for the others."""
        settings = self.settings
        is_maskable = is_maskable.reshape(len(rows), -1, settings.block_size)
        draws = np.where(is_maskable, rows.uniform("masks", self.seq_len).reshape(is_maskable.shape), np.inf)
        # Each block's time is uniform, and those of a row, like those of a batch, cover the range evenly.
        offsets = np.arange(is_maskable.shape[1])[:, None] * (GOLDEN_RATIO / 2**64)
        times = (draw_times(rows, settings)[:, None, None] + offsets) % 1
        if settings.estimator == "count":
            maskable = is_maskable.sum(axis=2, keepdims=True)
            counts = 1 + (times * maskable).astype(np.intp)
            weights = (draws.argsort(axis=2).argsort(axis=2) < counts) * maskable / counts
        else:
            times = settings.min_time + (settings.max_time - settings.min_time) * times
            weights = (draws < times) / times
        return weights.reshape(len(rows), -1).astype(np.float32)
