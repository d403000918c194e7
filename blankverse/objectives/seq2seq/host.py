"""The host halves of span corruption, prefix LM and UL2."""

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
    """The number of `<extra_id_N>` tokens in the vocabulary."""
    sampler: Literal["reference", "unbiased"] = "reference"
    """`reference` (T5) keeps a text's start and corrupts its end. `unbiased` corrupts all positions equally often."""
    closing_sentinel: bool = False
    """End every target with one more sentinel. Otherwise only a text whose end is kept gets one."""

    @property
    def noises(self) -> tuple[SpanNoise, ...]:
        raise NotImplementedError

    @property
    def modes(self) -> tuple[str, ...]:
        """The mode token that begins the inputs of each kind of noise, if there are any."""
        return ()


class SpanSettings(SentinelSettings):
    density: Density = 0.15
    """The fraction of tokens that is corrupted."""
    mean_span: MeanSpan = 3.0
    """The mean length of a corrupted span, in tokens."""

    @property
    def noises(self) -> tuple[SpanNoise, ...]:
        return (SpanNoise(self.density, self.mean_span),)


class SpanHost(HostHalf):
    """T5's span corruption. Each document in a row is corrupted separately, with its own sentinels and EOS.

    A row with one document has exactly T5's lengths. With several, each adds an EOS and its own rounding, so documents
    are separated by a gap that makes room for those. The rare row that still overflows loses tokens from the end of its
    longest document. Those tokens, and texts of one token, are counted as dropped.
    """

    settings_schema: ClassVar[type[SentinelSettings]] = SpanSettings
    stack = "encoder-decoder"
    device_half = "blankverse.objectives.seq2seq.device:SpanDevice"
    gap_token = sentinel(0)
    """These models only ever fill gaps, so generation asks for a continuation with this token."""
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
        return SpanSizes(settings.noises, seq_len, *extras, shares_row=cls.stack == "decoder")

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
        if self.sizes.shares_row:
            return batches.prefix_decoder_fields(self.seq_len)
        return batches.encoder_decoder_fields(self.seq_len, self.sizes.target_length)

    def make_batch(self, rows: RawRows) -> HostBatch:
        return self.corrupt(rows, np.zeros(len(rows), np.intp))

    def corrupt(self, rows: RawRows, kinds: PerRow) -> HostBatch:
        """Corrupt each row with the noise that `kinds` indexes in `settings.noises`."""
        settings, width = self.settings, self.sizes.raw_length
        is_rotated = settings.sampler == "unbiased"
        # The draw at a text's first column says where its suffix begins, or how far its mask is rotated.
        draws = rows.uniform("cuts", width) if is_rotated or self._is_suffix.any() else np.zeros((len(rows), width))
        (row, columns, lengths), noise, spans = self._fit_to_rows(rows.texts(), kinds, draws)
        runs = SpanRuns(spans, *run_lengths(rows.uniform("spans", width), row, lengths, noise, spans).T)
        if is_rotated:
            runs = runs.rotate((draws[row, columns] * lengths).astype(np.intp) * ~self._is_suffix[kinds[row]])
        if settings.closing_sentinel:
            runs = runs.close()

        is_used = fill_runs(rows.tokens.size, row * width + columns, lengths, np.ones_like(row, bool))
        tokens = rows.tokens[is_used.reshape(rows.tokens.shape)]
        is_noise = np.repeat(np.tile([False, True], len(runs.kept)), np.stack(runs[1:], axis=1).ravel())
        modes = self._modes[kinds[row]] if settings.modes else None
        source = self._make_side((len(rows), self.seq_len), row, runs, tokens[~is_noise], is_target=False, modes=modes)
        target_length = self.seq_len if self.sizes.shares_row else self.sizes.target_length
        target = self._make_side((len(rows), target_length), row, runs, tokens[is_noise], is_target=True)
        if self.sizes.shares_row:
            whole = batches.concatenate_sides(source, target, self.seq_len, self.filler)
            arrays = batches.prefix_decoder_arrays(*whole, self.tokenizer["bos"], self.filler)
        else:
            arrays = batches.encoder_decoder_arrays(source, target, self.decoder_start, self.filler)
        return HostBatch(arrays, {"dropped_tokens": int(np.count_nonzero(rows.is_text)) - len(tokens)})

    def views(self, row: Mapping[str, np.ndarray]) -> dict[str, View]:
        return batches.views(row, self._sentinels)

    def _fit_to_rows(
        self, texts: TextRuns, kinds: PerRow, draws: Float[np.ndarray, "rows width"]
    ) -> tuple[TextRuns, PerText, PerText]:
        """Shorten texts until every row fits, and return them with their numbers of noise tokens and spans.

        Each iteration takes one token from the longest text of every row that overflows.
        """
        rows, columns, lengths = texts
        sizes = self.sizes
        while True:
            rows, columns, lengths = (values[lengths >= 2] for values in (rows, columns, lengths))
            noise, spans = self._counts[:, kinds[rows], lengths]
            noise = np.where(self._is_suffix[kinds[rows]], 1 + (draws[rows, columns] * noise).astype(np.intp), noise)
            inputs = np.bincount(rows, lengths - noise + spans + 1 + sizes.extra_input)
            targets = np.bincount(rows, noise + spans + 1 + sizes.extra_target)
            if sizes.shares_row:
                is_over = inputs + targets > self.seq_len
            else:
                is_over = (inputs > self.seq_len) | (targets > sizes.target_length)
            over = np.flatnonzero(is_over[rows])
            if not len(over):
                return TextRuns(rows, columns, lengths), noise, spans
            longest_first = over[np.lexsort((-lengths[over], rows[over]))]
            lengths[longest_first[np.diff(rows[longest_first], prepend=-1) > 0]] -= 1

    def _make_side(
        self,
        shape: tuple[int, int],
        rows: PerText,
        runs: SpanRuns,
        tokens: Ids,
        *,
        is_target: bool,
        modes: PerText | None = None,
    ) -> batches.Side:
        """Lay out the inputs, where sentinels replace the noise, or the targets, where they replace the kept runs."""
        run_sizes = runs.noise if is_target else runs.kept
        texts, lead = runs.texts, int(modes is not None)
        has_sentinel = (runs.noise > 0) | is_target
        lengths = np.bincount(texts, run_sizes + has_sentinel, len(rows)).astype(np.intp) + 1 + lead
        segments, starts = pack(shape, rows, lengths)
        run_starts = starts[texts] + lead + offsets_within(texts, run_sizes + 1)
        sentinels = (run_starts if is_target else run_starts + run_sizes)[has_sentinel]
        ids, is_token = np.full(shape, self.filler, np.int32), segments.ravel() > 0
        if modes is not None:
            ids.ravel()[starts], is_token[starts] = modes, False
        is_token[sentinels] = is_token[starts + lengths - 1] = False
        ids.ravel()[is_token] = tokens
        ids.ravel()[sentinels] = self._sentinels[ranges(np.zeros_like(runs.counts), runs.counts)[has_sentinel]]
        ids.ravel()[starts + lengths - 1] = self.tokenizer["eos"]
        return batches.Side(ids, segments)


def require_two_tokens(rows: RawRows) -> None:
    if rows.texts().lengths.max() < 2:
        raise UserError(
            "the objective divides each document in two, and these have one token each. Check data.split and the text."
        )


class PrefixHost(HostHalf):
    """Prefix LM on an encoder-decoder: each document is split at a uniform position, and the encoder reads the start.

    Both parts end in EOS, as in T5. A text of one token cannot be split, and is counted as dropped.
    """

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
        return batches.encoder_decoder_fields(self.seq_len, self.seq_len)

    def make_batch(self, rows: RawRows) -> HostBatch:
        texts = rows.texts()
        row, columns, lengths = (values[texts.lengths >= 2] for values in texts)
        given = _draw_prefix_lengths(rows, row, columns, lengths)

        def make_side(columns: PerText, lengths: PerText) -> batches.Side:
            segments, starts = pack(rows.tokens.shape, row, lengths + 1)
            ids = np.where(segments > 0, self.tokenizer["eos"], self.filler).astype(np.int32)
            ids.ravel()[ranges(starts, lengths)] = rows.tokens[np.repeat(row, lengths), ranges(columns, lengths)]
            return batches.Side(ids, segments)

        source, target = make_side(columns, given), make_side(columns + given, lengths - given)
        arrays = batches.encoder_decoder_arrays(source, target, self.decoder_start, self.filler)
        return HostBatch(arrays, {"dropped_tokens": int(np.count_nonzero(texts.lengths < 2))})

    def views(self, row: Mapping[str, np.ndarray]) -> dict[str, View]:
        return batches.views(row)


class PrefixDecoderHost(PrefixHost):
    """Prefix LM on a decoder. The rows are those of causal LM, in which only a document's true end has an EOS."""

    stack = "decoder"
    device_half = "blankverse.objectives.seq2seq.device:PrefixDecoderDevice"

    @classmethod
    def special_tokens(cls, settings: Settings) -> Sequence[str]:
        return ("bos", "eos")

    def check_sample(self, rows: RawRows) -> None:
        """Accept any documents, since each has an EOS to predict."""

    @property
    def framing(self) -> Framing:
        return ("bos",), ()

    @property
    def row_shape(self) -> RowShape:
        return RowShape(self.seq_len, gap=1, gap_is_end=True)

    @property
    def fields(self) -> Mapping[str, Field]:
        return batches.prefix_decoder_fields(self.seq_len)

    def make_batch(self, rows: RawRows) -> HostBatch:
        ids, is_real = append_end_token(rows, self.tokenizer["eos"], self.filler), rows.segments > 0
        (row, columns), lengths = np.nonzero(segment_starts(rows.segments)), segment_lengths(rows.segments)
        given, is_given = _draw_prefix_lengths(rows, row, columns, lengths), np.zeros_like(is_real)
        is_given[is_real] = positions_of(rows.segments)[is_real] < np.repeat(given, lengths)
        whole = batches.Side(ids, rows.segments)
        return HostBatch(batches.prefix_decoder_arrays(whole, is_given, self.tokenizer["bos"], self.filler))


def _draw_prefix_lengths(rows: RawRows, row: PerText, columns: PerText, lengths: PerText) -> PerText:
    """Draw each prefix's length uniformly from 1 to the text's length minus 1. A text of one token gets 0."""
    draws = rows.uniform("prefixes", rows.tokens.shape[1])[row, columns]
    return (lengths > 1) + (draws * (lengths - 1)).astype(np.intp)


_MODE_TOKENS = {"R": "[NLU]", "X": "[NLG]", "S": "[S2S]"}


class DenoiserSettings(Settings):
    """One entry of `objective.denoisers`."""

    mode: Literal["R", "X", "S"]
    density: Density
    mean_span: MeanSpan | None = None
    weight: Positive = 1.0

    @pydantic.model_validator(mode="after")
    def _check_mode(self) -> Self:
        if (self.mean_span is None) != (self.mode == "S"):
            raise ValueError("in objective.denoisers, modes R and X need a mean_span, and S takes none")
        if self.mode == "S" and self.density > 0.5:
            raise ValueError("in objective.denoisers, mode S corrupts up to twice its density, so set at most 0.5")
        return self

    @property
    def name(self) -> str:
        return "-".join([self.mode, *(f"{number:g}" for number in (self.mean_span, self.density) if number)])


_PAPER_DENOISERS = (
    DenoiserSettings(mode="R", mean_span=3, density=0.15),
    DenoiserSettings(mode="R", mean_span=8, density=0.15),
    DenoiserSettings(mode="X", mean_span=3, density=0.5),
    DenoiserSettings(mode="X", mean_span=8, density=0.5),
    DenoiserSettings(mode="X", mean_span=64, density=0.15),
    DenoiserSettings(mode="X", mean_span=64, density=0.5),
    DenoiserSettings(mode="S", density=0.25),
)


class Ul2Settings(SentinelSettings):
    denoisers: Annotated[tuple[DenoiserSettings, ...], pydantic.Field(min_length=1)] = _PAPER_DENOISERS
    """A list of denoisers, each with a `mode` (R, X or S), a `density`, a `weight` and, except for S, a `mean_span`."""
    mode_tokens: bool = True
    """Begin each input with its mode's token: `[NLU]`, `[NLG]` or `[S2S]`."""

    @pydantic.model_validator(mode="after")
    def _check_distinct(self) -> Self:
        if len({denoiser.name for denoiser in self.denoisers}) < len(self.denoisers):
            raise ValueError("objective.denoisers lists a denoiser twice. Keep one, with the sum of their weights")
        return self

    @property
    def noises(self) -> tuple[SpanNoise, ...]:
        return tuple(SpanNoise(denoiser.density, denoiser.mean_span) for denoiser in self.denoisers)

    @property
    def modes(self) -> tuple[str, ...]:
        return tuple(_MODE_TOKENS[denoiser.mode] for denoiser in self.denoisers if self.mode_tokens)


class Ul2Host(SpanHost):
    """UL2's mixture of denoisers, one for each row. All read equally long text, so that one shape holds them all."""

    settings_schema = Ul2Settings
    device_half = "blankverse.objectives.seq2seq.device:Ul2Device"
    settings: Ul2Settings

    @classmethod
    def for_model(cls, model: ModelConfig) -> type[HostHalf]:
        return Ul2DecoderHost if model.stack == "decoder" and cls is Ul2Host else cls

    @classmethod
    def default_opening(cls, settings: Ul2Settings, *, has_sentinels: bool) -> str | None:
        # Continuing a text is the task of mode S. The next closest is the long spans of mode X.
        preferred = (_MODE_TOKENS[mode] for mode in ("RXS" if has_sentinels else "SXR"))
        return next((token for token in preferred if token in settings.modes), None)

    @property
    def fields(self) -> Mapping[str, Field]:
        return {**super().fields, "denoisers": Field(())}

    def make_batch(self, rows: RawRows) -> HostBatch:
        kinds = categorical(rows.spread("denoisers"), [denoiser.weight for denoiser in self.settings.denoisers])
        batch = self.corrupt(rows, kinds)
        return HostBatch(batch.arrays | {"denoisers": kinds.astype(np.int32)}, batch.counters)

    def notes(self, row: Mapping[str, np.ndarray]) -> dict[str, str]:
        return {"denoiser": self.settings.denoisers[row["denoisers"]].name}


class Ul2DecoderHost(Ul2Host):
    stack = "decoder"
    device_half = "blankverse.objectives.seq2seq.device:Ul2DecoderDevice"

    @property
    def framing(self) -> Framing:
        return ("bos",), ("eos",)
