"""Each document in a row is corrupted on its own, with its own sentinels and EOS.

A row with one document has exactly T5's lengths. With several, each brings an EOS and its own rounding, so
documents are spaced by a gap that makes room for those. The rare row that still overflows loses tokens from
the end of its longest document; these, and pieces of one token, are counted as dropped.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
import pydantic
from jaxtyping import Float, Int

from blankverse.configs.model import ModelConfig
from blankverse.configs.settings import Count, Positive, Settings
from blankverse.data_pipeline.batches import Field, HostBatch
from blankverse.data_pipeline.rows import RawRows, RowShape, TextRuns
from blankverse.data_pipeline.tokenizers.tokenizer import Framing, Ids, Tokenizer, sentinel
from blankverse.errors import UserError
from blankverse.objectives.host_half import HostHalf, View
from blankverse.objectives.packing import (
    append_end_token,
    categorical,
    fill_runs,
    offsets_within,
    pack,
    positions_of,
    ranges,
    segment_lengths,
    segment_starts,
)
from blankverse.objectives.seq2seq import batches
from blankverse.objectives.seq2seq.spans import PerText, SpanNoise, SpanRuns, SpanSizes, run_lengths

Density = Annotated[float, pydantic.Field(gt=0, lt=1)]
MeanSpan = Annotated[float, pydantic.Field(ge=1)]
PerRow = Int[np.ndarray, " rows"]


class SentinelSettings(Settings):
    sentinels: Count = 100
    """How many `<extra_id_N>` tokens the vocabulary has."""
    sampler: Literal["reference", "unbiased"] = "reference"
    """T5's always keeps a text's start and corrupts its end. `unbiased` corrupts every position equally often."""
    closing_sentinel: bool = False
    """End every target with one more sentinel, and not only that of a text whose end is kept."""

    @property
    def noises(self) -> tuple[SpanNoise, ...]:
        raise NotImplementedError

    @property
    def modes(self) -> tuple[str, ...]:
        """The token that opens an input of each noise, if there are any."""
        return ()


class SpanSettings(SentinelSettings):
    density: Density = 0.15
    """The share of tokens that is noise."""
    mean_span: MeanSpan = 3.0
    """The mean length of a noise span."""

    @property
    def noises(self) -> tuple[SpanNoise, ...]:
        return (SpanNoise(self.density, self.mean_span),)


class SpanHost(HostHalf):
    settings_schema: ClassVar[type[SentinelSettings]] = SpanSettings
    stack = "encoder-decoder"
    device_half = "blankverse.objectives.seq2seq.device:SpanDevice"
    gap_token = sentinel(0)
    settings: SentinelSettings

    def __init__(self, settings: SentinelSettings, tokenizer: Tokenizer, seq_len: int) -> None:
        super().__init__(settings, tokenizer, seq_len)
        self.sizes = self._sizes(settings, seq_len)
        self._counts = np.stack([noise.tables(self.sizes.raw_length) for noise in settings.noises], axis=1)
        self._is_suffix = np.array([noise.mean_span is None for noise in settings.noises])
        self._modes = np.array([tokenizer[mode] for mode in settings.modes], np.int32)
        self._sentinels = np.array([tokenizer[sentinel(index)] for index in range(settings.sentinels)])

    @classmethod
    def special_tokens(cls, settings: SentinelSettings) -> Sequence[str]:
        start = "bos" if cls.stack == "decoder" else "pad"
        # In reverse, so that a vocabulary without them ends in sentinel 0, as T5's does.
        return (start, "eos", *cls.prompt_openings(settings), *map(sentinel, reversed(range(settings.sentinels))))

    @classmethod
    def prompt_openings(cls, settings: SentinelSettings) -> Sequence[str]:
        return tuple(dict.fromkeys(settings.modes))

    @classmethod
    def check(cls, settings: SentinelSettings, seq_len: int) -> None:
        cls._sizes(settings, seq_len).check(settings.sentinels)

    @classmethod
    def _sizes(cls, settings: SentinelSettings, seq_len: int) -> SpanSizes:
        split = settings.sampler == "unbiased"
        extras = split + bool(settings.modes), split + settings.closing_sentinel
        return SpanSizes(settings.noises, seq_len, *extras, is_joined=cls.stack == "decoder")

    def check_sample(self, rows: RawRows) -> None:
        require_two_tokens(rows)

    @property
    def framing(self) -> Framing:
        return (), ("eos",)

    @property
    def row_shape(self) -> RowShape:
        return self.sizes.row_shape

    @property
    def fields(self) -> Mapping[str, Field]:
        if self.sizes.is_joined:
            return batches.prefixed_fields(self.seq_len)
        return batches.paired_fields(self.seq_len, self.sizes.target_length)

    def make_batch(self, rows: RawRows) -> HostBatch:
        return self.corrupted(rows, np.zeros(len(rows), np.intp))

    def corrupted(self, rows: RawRows, kinds: PerRow) -> HostBatch:
        """Each row with the noise of that number."""
        settings, width, is_rotated = self.settings, self.sizes.raw_length, self.settings.sampler == "unbiased"
        # A text's one draw is that of its first column: where its suffix begins, or how far its mask is rotated.
        draws = rows.uniform("cuts", width) if is_rotated or self._is_suffix.any() else np.zeros((len(rows), width))
        (row, columns, lengths), noise, spans = self._fitted(rows.texts(), kinds, draws)
        runs = SpanRuns(spans, *run_lengths(rows.uniform("spans", width), row, lengths, noise, spans).T)
        if is_rotated:
            runs = runs.rotated((draws[row, columns] * lengths).astype(np.intp) * ~self._is_suffix[kinds[row]])
        runs = runs.closed() if settings.closing_sentinel else runs

        is_used = fill_runs(rows.tokens.size, row * width + columns, lengths, np.ones_like(row, bool))
        words = rows.tokens[is_used.reshape(rows.tokens.shape)]
        is_noise = np.repeat(np.tile([False, True], len(runs.kept)), np.stack(runs[1:], axis=1).ravel())
        modes = self._modes[kinds[row]] if settings.modes else None
        source = self._side((len(rows), self.seq_len), row, runs, words[~is_noise], is_target=False, modes=modes)
        target_length = self.seq_len if self.sizes.is_joined else self.sizes.target_length
        target = self._side((len(rows), target_length), row, runs, words[is_noise], is_target=True)
        if self.sizes.is_joined:
            whole = batches.joined(source, target, self.seq_len, self.filler)
            arrays = batches.prefixed(*whole, self.tokenizer["bos"], self.filler)
        else:
            arrays = batches.paired(source, target, self.tokenizer["pad"], self.filler)
        return HostBatch(arrays, {"dropped_tokens": int(np.count_nonzero(rows.is_text)) - len(words)})

    def views(self, row: Mapping[str, np.ndarray]) -> dict[str, View]:
        return batches.views(row, self._sentinels)

    def _fitted(
        self, texts: TextRuns, kinds: PerRow, draws: Float[np.ndarray, "rows width"]
    ) -> tuple[TextRuns, PerText, PerText]:
        """With their noise and spans. Each round takes one token from the longest text of every row that overflows."""
        (rows, columns, lengths), sizes = texts, self.sizes
        while True:
            rows, columns, lengths = (values[lengths >= 2] for values in (rows, columns, lengths))
            noise, spans = self._counts[:, kinds[rows], lengths]
            noise = np.where(self._is_suffix[kinds[rows]], 1 + (draws[rows, columns] * noise).astype(np.intp), noise)
            inputs = np.bincount(rows, lengths - noise + spans + 1 + sizes.extra_input)
            targets = np.bincount(rows, noise + spans + 1 + sizes.extra_target)
            if sizes.is_joined:
                is_over = inputs + targets > self.seq_len
            else:
                is_over = (inputs > self.seq_len) | (targets > sizes.target_length)
            over = np.flatnonzero(is_over[rows])
            if not len(over):
                return TextRuns(rows, columns, lengths), noise, spans
            longest_first = over[np.lexsort((-lengths[over], rows[over]))]
            lengths[longest_first[np.diff(rows[longest_first], prepend=-1) > 0]] -= 1

    def _side(
        self,
        shape: tuple[int, int],
        rows: PerText,
        runs: SpanRuns,
        words: Ids,
        *,
        is_target: bool,
        modes: PerText | None = None,
    ) -> batches.Side:
        """In the input a sentinel stands for each run of noise. In the target it stands for each kept run."""
        own, texts, lead = runs.noise if is_target else runs.kept, runs.texts, modes is not None
        has_sentinel = (runs.noise > 0) | is_target
        lengths = np.bincount(texts, own + has_sentinel, len(rows)).astype(np.intp) + 1 + lead
        segments, starts = pack(shape, rows, lengths)
        sentinels = (starts[texts] + lead + offsets_within(texts, own + 1) + (0 if is_target else own))[has_sentinel]
        ids, is_word = np.full(shape, self.filler, np.int32), segments.ravel() > 0
        if modes is not None:
            ids.ravel()[starts], is_word[starts] = modes, False
        is_word[sentinels] = is_word[starts + lengths - 1] = False
        ids.ravel()[is_word] = words
        ids.ravel()[sentinels] = self._sentinels[ranges(np.zeros_like(runs.counts), runs.counts)[has_sentinel]]
        ids.ravel()[starts + lengths - 1] = self.tokenizer["eos"]
        return batches.Side(ids, segments)


def require_two_tokens(rows: RawRows) -> None:
    if rows.texts().lengths.max() < 2:
        raise UserError(
            "the objective divides each document in two, and these have one token each. Check data.split and the text."
        )


class PrefixHost(HostHalf):
    """Both parts end in EOS, as in T5. A piece of one token cannot be divided, and is counted as dropped."""

    stack = "encoder-decoder"
    device_half = "blankverse.objectives.seq2seq.device:PrefixDevice"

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
    device_half = "blankverse.objectives.seq2seq.device:PrefixDecoderDevice"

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
        ids, is_real = append_end_token(rows, self.tokenizer["eos"], self.filler), rows.segments > 0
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


_MODE_TOKENS = {"R": "[NLU]", "X": "[NLG]", "S": "[S2S]"}


class DenoiserSettings(Settings):
    mode: Literal["R", "X", "S"]
    density: Density
    mean_span: MeanSpan | None = None
    weight: Positive = 1.0

    @pydantic.model_validator(mode="after")
    def _has_its_shape(self) -> Self:
        if (self.mean_span is None) != (self.mode == "S"):
            raise ValueError("in objective.denoisers, modes R and X need a mean_span, and S takes none")
        if self.mode == "S" and self.density > 0.5:
            raise ValueError("in objective.denoisers, mode S takes up to twice its density, so set at most 0.5")
        return self

    @property
    def name(self) -> str:
        return "-".join([self.mode, *(f"{number:g}" for number in (self.mean_span, self.density) if number)])


_SPANS = (("R", 3, 0.15), ("R", 8, 0.15), ("X", 3, 0.5), ("X", 8, 0.5), ("X", 64, 0.15), ("X", 64, 0.5))
_PAPERS = (
    *(
        DenoiserSettings.model_validate({"mode": mode, "mean_span": span, "density": rate})
        for mode, span, rate in _SPANS
    ),
    DenoiserSettings(mode="S", density=0.25),
)


class Ul2Settings(SentinelSettings):
    denoisers: Annotated[tuple[DenoiserSettings, ...], pydantic.Field(min_length=1)] = _PAPERS
    """A list, each with a `mode` (R, X or S), a `density`, a `weight` and, but for S, a `mean_span`."""
    mode_tokens: bool = True
    """Open each input with its mode's token: `[NLU]`, `[NLG]` or `[S2S]`."""

    @pydantic.model_validator(mode="after")
    def _are_distinct(self) -> Self:
        if len({one.name for one in self.denoisers}) < len(self.denoisers):
            raise ValueError("objective.denoisers lists one twice. Keep one, with both weights")
        return self

    @property
    def noises(self) -> tuple[SpanNoise, ...]:
        return tuple(SpanNoise(one.density, one.mean_span) for one in self.denoisers)

    @property
    def modes(self) -> tuple[str, ...]:
        return tuple(_MODE_TOKENS[one.mode] for one in self.denoisers if self.mode_tokens)


class Ul2Host(SpanHost):
    settings_schema = Ul2Settings
    device_half = "blankverse.objectives.seq2seq.device:Ul2Device"
    settings: Ul2Settings

    @classmethod
    def for_model(cls, model: ModelConfig) -> type[HostHalf]:
        return Ul2DecoderHost if model.stack == "decoder" and cls is Ul2Host else cls

    @classmethod
    def default_opening(cls, settings: Ul2Settings, *, has_sentinels: bool) -> str | None:
        # A continuation is the task of mode S, and failing that is most like the long spans of mode X.
        preferred = (_MODE_TOKENS[mode] for mode in ("RXS" if has_sentinels else "SXR"))
        return next((token for token in preferred if token in settings.modes), None)

    @property
    def fields(self) -> Mapping[str, Field]:
        return {**super().fields, "denoisers": Field(())}

    def make_batch(self, rows: RawRows) -> HostBatch:
        kinds = categorical(rows.spread("denoisers"), [one.weight for one in self.settings.denoisers])
        batch = self.corrupted(rows, kinds)
        return HostBatch(batch.arrays | {"denoisers": kinds.astype(np.int32)}, batch.counters)

    def notes(self, row: Mapping[str, np.ndarray]) -> dict[str, str]:
        return {"denoiser": self.settings.denoisers[row["denoisers"]].name}


class Ul2DecoderHost(Ul2Host):
    stack = "decoder"
    device_half = "blankverse.objectives.seq2seq.device:Ul2DecoderDevice"

    @property
    def framing(self) -> Framing:
        return ("bos",), ("eos",)
