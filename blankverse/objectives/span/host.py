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
from jaxtyping import Float

from blankverse.configs.settings import Count, Settings
from blankverse.data_pipeline.batches import Field, HostBatch
from blankverse.data_pipeline.rows import RawRows, RowShape
from blankverse.data_pipeline.tokenizers.tokenizer import Framing, Ids, Tokenizer
from blankverse.errors import UserError
from blankverse.objectives.host_half import HostHalf, View
from blankverse.objectives.packing import positions_of, shift_right
from blankverse.objectives.span.noise import Noise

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
        inputs, targets = (np.full((len(rows), n), self.filler, np.int32) for n in (self.seq_len, self._target_length))
        segments, decoder_segments = np.zeros_like(inputs), np.zeros_like(targets)
        dropped = int(rows.is_text.sum())
        for row, draws in enumerate(rows.uniform("spans", self._raw_length)):
            used = left = right = 0
            for segment, text in enumerate(self._fitting(rows.documents(row)), 1):
                source, target = self.corrupt(text, draws[used : used + len(text)])
                inputs[row, left : left + len(source)] = source
                segments[row, left : left + len(source)] = segment
                targets[row, right : right + len(target)] = target
                decoder_segments[row, right : right + len(target)] = segment
                used, left, right = used + len(text), left + len(source), right + len(target)
            dropped -= used
        arrays = {
            "inputs": inputs,
            "segments": segments,
            "positions": positions_of(segments),
            "decoder_inputs": shift_right(targets, decoder_segments, self.tokenizer["pad"], self.filler),
            "decoder_segments": decoder_segments,
            "decoder_positions": positions_of(decoder_segments),
            "targets": targets,
        }
        return HostBatch(arrays, {"dropped_tokens": dropped})

    def corrupt(self, text: Ids, draws: Float[np.ndarray, " _"]) -> tuple[Ids, Ids]:
        """The input, where each noise run is a sentinel, and the target, where each kept run is."""
        lengths = self._noise.run_lengths(draws)
        run = np.repeat(np.arange(len(lengths)), lengths)
        is_noise, opens_run = run % 2 == 1, np.diff(run, prepend=-1) > 0
        sentinel, eos = self._sentinels[run // 2], self.tokenizer["eos"]
        source = np.where(is_noise, sentinel, text)[~is_noise | opens_run]
        target = np.where(is_noise, text, sentinel)[is_noise | opens_run]
        return np.append(source, eos), np.append(target, eos)

    def views(self, row: Mapping[str, np.ndarray]) -> dict[str, View]:
        return {
            name: View(row[name], row[segments], np.isin(row[name], self._sentinels))
            for name, segments in (("inputs", "segments"), ("targets", "decoder_segments"))
        }

    def _fitting(self, documents: list[Ids]) -> list[Ids]:
        while True:
            documents = [text for text in documents if len(text) >= 2]
            sizes = [self._noise.lengths(len(text)) for text in documents]
            if sum(size[0] for size in sizes) <= self.seq_len and sum(size[1] for size in sizes) <= self._target_length:
                return documents
            longest = max(range(len(documents)), key=lambda index: len(documents[index]))
            documents[longest] = documents[longest][:-1]


def _sentinel(index: int) -> str:
    return f"<extra_id_{index}>"
