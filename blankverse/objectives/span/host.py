"""Each document in a row is corrupted on its own, with its own sentinels and EOS.

A row with one document has exactly T5's lengths. With several, each brings an EOS and its own rounding, so
documents are spaced by a gap that makes room for those. The rare row that still overflows loses tokens from
the end of its longest document; these, and pieces of one token, are counted as dropped.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Annotated

import numpy as np
import pydantic
from jaxtyping import Int

from blankverse.configs.settings import Count, Settings
from blankverse.data_pipeline.batches import Field, HostBatch
from blankverse.data_pipeline.rows import RawRows, RowShape, Texts
from blankverse.data_pipeline.tokenizers.tokenizer import Framing, Ids, Tokenizer
from blankverse.errors import UserError
from blankverse.objectives.host_half import HostHalf, View
from blankverse.objectives.packing import Rows, offsets_within, painted, positions_of, ranges, shift_right
from blankverse.objectives.span.noise import Noise, run_lengths

# What a document adds to each side beyond its share: EOS, and half a token for rounding.
_OVERHEAD = 1.5


class SpanSettings(Settings):
    density: Annotated[float, pydantic.Field(gt=0, lt=1)] = 0.15
    """The share of tokens that is noise."""
    mean_span: Annotated[float, pydantic.Field(ge=1)] = 3.0
    """The mean length of a noise span."""
    sentinels: Count = 100
    """How many `<extra_id_N>` tokens the vocabulary has."""

    @property
    def noise(self) -> Noise:
        return Noise(self.density, self.mean_span)


class SpanHost(HostHalf):
    settings_schema = SpanSettings
    stack = "encoder-decoder"
    device_half = "blankverse.objectives.span.device:SpanDevice"

    def __init__(self, settings: SpanSettings, tokenizer: Tokenizer, seq_len: int) -> None:
        super().__init__(settings, tokenizer, seq_len)
        self._noise = settings.noise
        self._raw_length = self._noise.raw_length(seq_len)
        self._target_length = self._noise.lengths(self._raw_length)[1]
        self._counts = self._noise.tables(self._raw_length)
        self._sentinels = np.array([tokenizer[_sentinel(index)] for index in range(settings.sentinels)])

    @classmethod
    def special_tokens(cls, settings: SpanSettings) -> Sequence[str]:
        # In reverse, so that a vocabulary without them ends in sentinel 0, as T5's does.
        return ("pad", "eos", *map(_sentinel, reversed(range(settings.sentinels))))

    @classmethod
    def check(cls, settings: SpanSettings, seq_len: int) -> None:
        for raw in range(2, settings.noise.raw_length(seq_len) + 1):
            noise, spans = settings.noise.counts(raw)
            if spans > raw - noise:
                raise UserError(
                    f"objective.density={settings.density} with objective.mean_span={settings.mean_span} "
                    "leaves too few tokens to keep the spans apart. Lower the first or raise the second."
                )
        if spans > settings.sentinels:
            raise UserError(
                f"a row of data.seq_len={seq_len} has up to {spans} spans, but there are {settings.sentinels} "
                f"sentinels. Set objective.sentinels={spans}, or raise objective.mean_span."
            )

    @property
    def framing(self) -> Framing:
        return (), ("eos",)

    @functools.cached_property
    def row_shape(self) -> RowShape:
        density, spans_a_token = self._noise.density, self._noise.density / self._noise.mean_span
        shorter_side = min(density, 1 - density) + spans_a_token
        return RowShape(self._raw_length, gap=math.ceil(_OVERHEAD / shorter_side))

    @property
    def fields(self) -> Mapping[str, Field]:
        decoder = ("decoder_inputs", "decoder_segments", "decoder_positions", "targets")
        return {
            **dict.fromkeys(("inputs", "segments", "positions"), Field((self.seq_len,))),
            **dict.fromkeys(decoder, Field((self._target_length,))),
        }

    def make_batch(self, rows: RawRows) -> HostBatch:
        texts = self._fitted(rows.texts())
        row, noise, spans = texts.rows, *self._counts[:, texts.lengths]
        runs = run_lengths(rows.uniform("spans", self._raw_length), row, texts.lengths, noise, spans)
        is_used = painted(
            rows.tokens.size, row * self._raw_length + texts.columns, texts.lengths, np.ones_like(row, bool)
        )
        words = rows.tokens[is_used.reshape(rows.tokens.shape)]
        is_noise = np.repeat(np.tile([False, True], len(runs)), runs.ravel())
        # In the input a sentinel follows each kept run. In the target it goes before each noise run.
        kept, removed = runs.T
        inputs, segments = self._side((len(rows), self.seq_len), row, spans, words[~is_noise], kept, kept)
        targets, decoder_segments = self._side(
            (len(rows), self._target_length), row, spans, words[is_noise], removed, 0
        )
        arrays = {
            "inputs": inputs,
            "segments": segments,
            "positions": positions_of(segments),
            "decoder_inputs": shift_right(targets, decoder_segments, self.tokenizer["pad"], self.filler),
            "decoder_segments": decoder_segments,
            "decoder_positions": positions_of(decoder_segments),
            "targets": targets,
        }
        return HostBatch(arrays, {"dropped_tokens": int(np.count_nonzero(rows.is_text)) - len(words)})

    def views(self, row: Mapping[str, np.ndarray]) -> dict[str, View]:
        return {
            name: View(row[name], row[segments], np.isin(row[name], self._sentinels))
            for name, segments in (("inputs", "segments"), ("targets", "decoder_segments"))
        }

    def _fitted(self, texts: Texts) -> Texts:
        """Each round takes one token from the longest text of every row that still overflows."""
        rows, columns, lengths = texts
        while True:
            rows, columns, lengths = (values[lengths >= 2] for values in (rows, columns, lengths))
            noise, spans = self._counts[:, lengths]
            inputs, targets = (np.bincount(rows, side + spans + 1) for side in (lengths - noise, noise))
            over = np.flatnonzero(((inputs > self.seq_len) | (targets > self._target_length))[rows])
            if not len(over):
                return Texts(rows, columns, lengths)
            longest_first = over[np.lexsort((-lengths[over], rows[over]))]
            lengths[longest_first[np.diff(rows[longest_first], prepend=-1) > 0]] -= 1

    def _side(
        self,
        shape: tuple[int, int],
        rows: Int[np.ndarray, " texts"],
        spans: Int[np.ndarray, " texts"],
        words: Ids,
        runs: Int[np.ndarray, " spans"],
        sentinel_at: Int[np.ndarray, " spans"] | int,
    ) -> tuple[Rows, Rows]:
        """Ids and segments. Each text is its runs of `words`, each with a sentinel at that place in it, then EOS."""
        text_of_span = np.repeat(np.arange(len(spans)), spans)
        lengths = np.bincount(text_of_span, runs + 1, len(spans)).astype(np.intp) + 1
        starts = rows * shape[1] + offsets_within(rows, lengths)
        sentinels = starts[text_of_span] + offsets_within(text_of_span, runs + 1) + sentinel_at
        ids, numbers = np.full(shape, self.filler, np.int32), offsets_within(rows, np.ones_like(rows)) + 1
        segments = painted(ids.size, starts, lengths, numbers.astype(np.int32)).reshape(shape)
        is_word = segments.ravel() > 0
        is_word[sentinels] = is_word[starts + lengths - 1] = False
        ids.ravel()[is_word] = words
        ids.ravel()[sentinels] = self._sentinels[ranges(np.zeros_like(spans), spans)]
        ids.ravel()[starts + lengths - 1] = self.tokenizer["eos"]
        return ids, segments


def _sentinel(index: int) -> str:
    return f"<extra_id_{index}>"
