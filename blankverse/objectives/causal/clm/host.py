"""A document is read as BOS and its tokens, and predicts its tokens and EOS.

Every token is a target exactly once an epoch. A row that starts inside a document takes the token before
it as its first input, and no position is spent on a target that would cross into the next document.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from blankverse.configs.settings import Settings
from blankverse.data_pipeline.batches import Field, HostBatch
from blankverse.data_pipeline.rows import NO_TOKEN, RawRows, RowShape
from blankverse.data_pipeline.tokenizers.tokenizer import Framing, Ids
from blankverse.errors import UserError
from blankverse.objectives.host_half import HostHalf, View
from blankverse.objectives.packing import ended, positions_of, shift_right
from blankverse.objectives.sliding import batches_of, windows


class CausalHost(HostHalf):
    stack = "decoder"
    device_half = "blankverse.objectives.causal.clm.device:CausalDevice"
    may_join_documents = True

    @classmethod
    def special_tokens(cls, settings: Settings) -> Sequence[str]:
        return ("bos", "eos")

    @property
    def framing(self) -> Framing:
        # Most rows start inside a document, so a tokenizer that puts nothing before a prompt can go on so.
        return ((), ()) if self.tokenizer.framing == ((), ()) else (("bos",), ())

    @property
    def row_shape(self) -> RowShape:
        return RowShape(self.seq_len, gap=1)  # The gap is where EOS is predicted.

    @property
    def fields(self) -> Mapping[str, Field]:
        return dict.fromkeys(("inputs", "segments", "positions", "targets"), Field((self.seq_len,)))

    def make_batch(self, rows: RawRows) -> HostBatch:
        segments = rows.segments
        targets = ended(rows, self.tokenizer["eos"], self.filler)
        inputs = shift_right(targets, segments, self.tokenizer["bos"], self.filler)
        inputs[:, 0] = np.where(rows.previous == NO_TOKEN, inputs[:, 0], rows.previous)
        return HostBatch(
            {"inputs": inputs, "segments": segments, "positions": positions_of(segments), "targets": targets}
        )

    def likelihood_batches(
        self, sequences: Iterable[Ids], rows: int, stride: int | None
    ) -> Iterator[dict[str, np.ndarray]]:
        if stride is not None and stride > self.seq_len:
            raise UserError(
                f"--stride {stride} is over the window of {self.seq_len} tokens, so it would skip text. Lower it."
            )
        # Windows share at least one token, or the first of each would go unscored.
        step = min(stride or self.seq_len // 2, self.seq_len - 1)
        return batches_of(
            (piece for ids in sequences for piece in windows(ids, self.seq_len, step)), rows, self.seq_len
        )

    def views(self, row: Mapping[str, np.ndarray]) -> dict[str, View]:
        return super().views(row) | {"targets": View(row["targets"], row["segments"])}
