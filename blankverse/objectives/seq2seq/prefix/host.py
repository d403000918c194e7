"""Each document in a row is divided at a uniform place. The encoder reads the first part, or the decoder does."""

from collections.abc import Mapping, Sequence

import numpy as np

from blankverse.configs.model import ModelConfig
from blankverse.configs.settings import Settings
from blankverse.data_pipeline.batches import Field, HostBatch
from blankverse.data_pipeline.rows import RawRows, RowShape
from blankverse.data_pipeline.tokenizers.tokenizer import Framing
from blankverse.objectives.host_half import HostHalf, View
from blankverse.objectives.packing import ended, pack, positions_of, ranges, segment_lengths, segment_starts
from blankverse.objectives.seq2seq import batches
from blankverse.objectives.seq2seq.span.host import require_two_tokens
from blankverse.objectives.seq2seq.span.noise import PerText


class PrefixHost(HostHalf):
    """Both parts end in EOS, as in T5. A piece of one token cannot be divided, and is counted as dropped."""

    stack = "encoder-decoder"
    device_half = "blankverse.objectives.seq2seq.prefix.device:PrefixDevice"

    @classmethod
    def special_tokens(cls, settings: Settings) -> Sequence[str]:
        return ("pad", "eos")

    @classmethod
    def for_model(cls, model: ModelConfig) -> type[HostHalf]:
        return PrefixDecoderHost if model.stack == "decoder" and cls is PrefixHost else cls

    def check_sample(self, rows: RawRows) -> None:
        require_two_tokens(rows)

    @property
    def framing(self) -> Framing:
        return (), ("eos",)

    @property
    def row_shape(self) -> RowShape:
        return RowShape(self.seq_len, gap=0)  # Each side lacks at least one token of a text, which leaves room for EOS.

    @property
    def fields(self) -> Mapping[str, Field]:
        return batches.paired_fields(self.seq_len, self.seq_len)

    def make_batch(self, rows: RawRows) -> HostBatch:
        texts = rows.texts()
        row, columns, lengths = (values[texts.lengths >= 2] for values in texts)
        given = _prefix_lengths(rows, row, columns, lengths)

        def side(columns: PerText, lengths: PerText) -> batches.Side:
            segments, starts = pack(rows.tokens.shape, row, lengths + 1)
            ids = np.where(segments > 0, self.tokenizer["eos"], self.filler).astype(np.int32)
            ids.ravel()[ranges(starts, lengths)] = rows.tokens[np.repeat(row, lengths), ranges(columns, lengths)]
            return batches.Side(ids, segments)

        source, target = side(columns, given), side(columns + given, lengths - given)
        dropped = int(np.count_nonzero(texts.lengths < 2))
        return HostBatch(
            batches.paired(source, target, self.tokenizer["pad"], self.filler), {"dropped_tokens": dropped}
        )

    def views(self, row: Mapping[str, np.ndarray]) -> dict[str, View]:
        return batches.views(row)


class PrefixDecoderHost(PrefixHost):
    """The rows of causal LM, in which only a document's true end has an EOS."""

    stack = "decoder"
    device_half = "blankverse.objectives.seq2seq.prefix.device:PrefixDecoderDevice"

    @classmethod
    def special_tokens(cls, settings: Settings) -> Sequence[str]:
        return ("bos", "eos")

    def check_sample(self, rows: RawRows) -> None:
        """Any document will do, since it has an EOS to predict."""

    @property
    def framing(self) -> Framing:
        return ("bos",), ()

    @property
    def row_shape(self) -> RowShape:
        return RowShape(self.seq_len, gap=1)

    @property
    def fields(self) -> Mapping[str, Field]:
        return batches.prefixed_fields(self.seq_len)

    def make_batch(self, rows: RawRows) -> HostBatch:
        ids, is_real = ended(rows, self.tokenizer["eos"], self.filler), rows.segments > 0
        (row, columns), lengths = np.nonzero(segment_starts(rows.segments)), segment_lengths(rows.segments)
        given, is_given = _prefix_lengths(rows, row, columns, lengths), np.zeros_like(is_real)
        is_given[is_real] = positions_of(rows.segments)[is_real] < np.repeat(given, lengths)
        return HostBatch(
            batches.prefixed(batches.Side(ids, rows.segments), is_given, self.tokenizer["bos"], self.filler)
        )


def _prefix_lengths(rows: RawRows, row: PerText, columns: PerText, lengths: PerText) -> PerText:
    """Uniform on 1 to one under the length; 0 for a text of one token."""
    draws = rows.uniform("prefixes", rows.tokens.shape[1])[row, columns]
    return (lengths > 1) + (draws * (lengths - 1)).astype(np.intp)
