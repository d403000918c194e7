"""A document is read as BOS and its tokens, and predicts its tokens and EOS.

Every token is a target exactly once an epoch. A row that starts inside a document takes the token before
it as its first input, and no position is spent on a target that would cross into the next document.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from blankverse.configs.schema import Settings
from blankverse.data_pipeline.batches import Field, HostBatch
from blankverse.data_pipeline.rows import NO_TOKEN, RawRows, RowShape
from blankverse.objectives.host_half import HostHalf, View
from blankverse.objectives.packing import positions_of, shift_right


class CausalHost(HostHalf):
    stack = "decoder"
    device_half = "blankverse.objectives.causal.device:CausalDevice"

    @classmethod
    def special_tokens(cls, settings: Settings) -> Sequence[str]:
        return ("bos", "eos")

    @property
    def framing(self) -> tuple[Sequence[str], Sequence[str]]:
        return ("bos",), ()

    @property
    def row_shape(self) -> RowShape:
        return RowShape(self.seq_len, gap=1)  # The gap is where EOS is predicted.

    @property
    def fields(self) -> Mapping[str, Field]:
        return dict.fromkeys(("inputs", "segments", "positions", "targets"), Field((self.seq_len,)))

    def make_batch(self, rows: RawRows) -> HostBatch:
        segments = rows.segments
        targets = np.where(segments > 0, np.where(rows.is_text, rows.tokens, self.tokenizer["eos"]), self.filler)
        inputs = shift_right(targets, segments, self.tokenizer["bos"], self.filler)
        inputs[:, 0] = np.where(rows.previous == NO_TOKEN, inputs[:, 0], rows.previous)
        return HostBatch(
            {"inputs": inputs, "segments": segments, "positions": positions_of(segments), "targets": targets}
        )

    def views(self, row: Mapping[str, np.ndarray]) -> dict[str, View]:
        return super().views(row) | {"targets": View(row["targets"], row["segments"])}
