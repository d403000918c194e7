"""The host halves of causal LM, fill-in-the-middle (FIM) and multi-token prediction (MTP)."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import pydantic

from blankverse.configs.settings import Count, Fraction, NonNegative, Settings, resolve_count
from blankverse.data_pipeline.batches import Field, HostBatch
from blankverse.data_pipeline.fim import DRAWS_PER_TEXT, Fim, FimParts, FimSettings
from blankverse.data_pipeline.rows import NO_TOKEN, RawRows, RowShape
from blankverse.data_pipeline.tokenizers.tokenizer import Framing, Ids
from blankverse.errors import UserError
from blankverse.objectives.host_half import HostHalf, Infilling, View
from blankverse.objectives.packing import (
    append_end_token,
    fill_runs,
    pack,
    pack_windows,
    segment_lengths,
    segment_starts,
    shift_right,
    sliding_windows,
    token_arrays,
)


class CausalHost(HostHalf):
    """Causal LM: the model reads BOS and a document's tokens, and predicts those tokens and EOS.

    Every token is a target exactly once per epoch. A row that starts inside a document takes the previous token as its
    first input, and no position is spent on a target that would cross into the next document.
    """

    stack = "decoder"
    device_half = "blankverse.objectives.causal.device:CausalDevice"
    may_join_documents = True

    @classmethod
    def special_tokens(cls, settings: Settings) -> Sequence[str]:
        return ("bos", "eos")

    @property
    def framing(self) -> Framing:
        # Most rows start inside a document, so a tokenizer that adds no BOS to a prompt need not start to.
        return ((), ()) if self.tokenizer.framing == ((), ()) else (("bos",), ())

    @property
    def row_shape(self) -> RowShape:
        return RowShape(self.seq_len, gap=1, gap_is_end=True)  # The gap is where EOS is predicted.

    @property
    def fields(self) -> Mapping[str, Field]:
        return dict.fromkeys(("inputs", "segments", "positions", "targets"), Field((self.seq_len,)))

    def make_batch(self, rows: RawRows) -> HostBatch:
        segments = rows.segments
        targets = append_end_token(rows, self.tokenizer["eos"], self.filler)
        inputs = shift_right(targets, segments, self.tokenizer["bos"], self.filler)
        inputs[:, 0] = np.where(rows.previous == NO_TOKEN, inputs[:, 0], rows.previous)
        if rows.resumed is not None:
            inputs = np.where(rows.resumed == NO_TOKEN, inputs, rows.resumed)
        return HostBatch(token_arrays(inputs, segments) | {"targets": targets})

    def likelihood_batches(
        self, sequences: Iterable[Ids], rows: int, stride: int | None
    ) -> Iterator[dict[str, np.ndarray]]:
        if stride is not None and stride > self.seq_len:
            raise UserError(
                f"--stride {stride} exceeds the window of {self.seq_len} tokens, so it would skip text. Lower it."
            )
        # Windows share at least one token, or the first of each would go unscored.
        step = min(stride or self.seq_len // 2, self.seq_len - 1)
        windows = (window for ids in sequences for window in sliding_windows(ids, self.seq_len, step))
        return pack_windows(windows, rows, self.seq_len)

    def views(self, row: Mapping[str, np.ndarray]) -> dict[str, View]:
        return super().views(row) | {"targets": View(row["targets"], row["segments"])}


_FIM_OVERHEAD = 4
"""The tokens that rearranging adds to a text: three sentinels and the end token."""


class RowFimSettings(FimSettings):
    fim_rates: dict[str, Fraction] = {}  # noqa: RUF012
    """Overrides `fim_rate` for individual sources or validation sets, by name."""

    @pydantic.field_validator("fim_rates", mode="before")
    @classmethod
    def _drop_null_rates(cls, rates: object) -> object:
        return {name: rate for name, rate in rates.items() if rate is not None} if isinstance(rates, dict) else rates

    @pydantic.model_validator(mode="after")
    def _check_default_rate(self) -> Self:
        if self.fim_rates and self.fim_rate is None:
            raise ValueError("objective.fim_rates needs objective.fim_rate, for the other sources. It may be 0")
        return self

    @property
    def rearranges(self) -> bool:
        return bool(self.fim_rate) or any(self.fim_rates.values())


class _DecodedText(NamedTuple):
    """A text, and the tokens of the characters that the row's edges split, which are kept unchanged."""

    text: str
    before: Ids
    after: Ids


class FimHost(CausalHost):
    """Causal LM in which each document's part of a row may have its middle moved to its end.

    That lengthens the text, by the sentinels and by the words that the cuts split. If a row then overflows, its last
    text is truncated: first the end of the suffix, then the start of the prefix, then the middle. So every middle keeps
    its end token.
    """

    settings_schema: ClassVar[type[RowFimSettings]] = RowFimSettings
    device_half = "blankverse.objectives.causal.device:FimDevice"
    settings: RowFimSettings

    @classmethod
    def special_tokens(cls, settings: RowFimSettings) -> Sequence[str]:  # type: ignore[override]
        return (*super().special_tokens(settings), *settings.sentinels)

    @classmethod
    def named_sources(cls, settings: RowFimSettings) -> Mapping[str, str]:
        return dict.fromkeys(settings.fim_rates, "objective.fim_rates")

    @classmethod
    def infilling(cls, settings: RowFimSettings) -> Infilling:
        return Infilling(settings, is_trained=settings.rearranges)

    def check_sample(self, rows: RawRows) -> None:
        name = rows.source_names[0]
        if self.settings.fim_rates.get(name) and rows.is_rearranged is not None and rows.is_rearranged.all():
            raise UserError(
                f"objective.fim_rates.{name} would have no effect, since `prepare --fim-rate` has already rearranged "
                "that store. Leave it out."
            )
        if self.settings.rearranges:
            self._fim.check_tokenizer()
        super().check_sample(rows)

    @property
    def fields(self) -> Mapping[str, Field]:
        extra = {"in_middle": Field((self.seq_len,), "bool")} if self.settings.rearranges else {}
        return {**super().fields, **extra}

    def make_batch(self, rows: RawRows) -> HostBatch:
        causal = super().make_batch(rows)
        if not self.settings.rearranges:
            return causal
        row, columns = np.nonzero(segment_starts(rows.segments))
        lengths = segment_lengths(rows.segments)
        first_inputs = causal.arrays["inputs"][row, columns]
        ids = causal.arrays["targets"][rows.segments > 0]
        bounds = itertools.pairwise([0, *np.cumsum(lengths).tolist()])
        texts: list[Ids | FimParts] = [ids[start:stop] for start, stop in bounds]
        for index, parts in self._cut(rows, row, columns, lengths).items():
            texts[index], lengths[index], first_inputs[index] = parts, _length(parts), self.tokenizer["bos"]

        dropped = 0
        for row_number, excess in enumerate((np.bincount(row, lengths) - self.seq_len).astype(int).tolist()):
            index = int(row.searchsorted(row_number, "right")) if excess > 0 else 0
            while excess > 0:
                index -= 1
                texts[index], lost = self._truncate(texts[index], excess)
                excess -= lengths[index] - _length(texts[index])
                lengths[index] = _length(texts[index])
                dropped += lost
        kept = np.flatnonzero(lengths)
        texts = [texts[index] for index in kept.tolist()]
        arrays = self._pack(len(rows), row[kept], texts, lengths[kept], first_inputs[kept])
        return HostBatch(arrays, {"dropped_tokens": int(dropped)})

    def likelihood_batches(
        self, sequences: Iterable[Ids], rows: int, stride: int | None
    ) -> Iterator[dict[str, np.ndarray]]:
        """Make batches that score the text from left to right, without rearranging it."""
        no_middles = {"in_middle": np.zeros((rows, self.seq_len), bool)} if self.settings.rearranges else {}
        return (arrays | no_middles for arrays in super().likelihood_batches(sequences, rows, stride))

    def views(self, row: Mapping[str, np.ndarray]) -> dict[str, View]:
        return super().views(row) | {"targets": View(row["targets"], row["segments"], row.get("in_middle"))}

    def _cut(self, rows: RawRows, row: np.ndarray, columns: np.ndarray, lengths: np.ndarray) -> dict[int, FimParts]:
        """Choose the texts to rearrange, and return their parts by their indices among all the texts."""
        rates = np.array([self.settings.fim_rates.get(name, self.settings.fim_rate) for name in rows.source_names])
        rates = rates[rows.sources]
        if rows.is_rearranged is not None:
            rates = np.where(rows.is_rearranged, 0, rates)
        draws = rows.uniform("fim", DRAWS_PER_TEXT * (self.seq_len // 2 + 1)).reshape(len(rows), -1, DRAWS_PER_TEXT)
        draws = draws[row, rows.segments[row, columns] - 1]
        lengths = lengths - ~rows.is_text[row, columns + lengths - 1]  # Without the slot of EOS.
        chosen = np.flatnonzero((draws[:, 0] < rates[row]) & (lengths > 0))
        places = np.stack([chosen, row[chosen], columns[chosen], (columns + lengths)[chosen]], axis=1).tolist()
        decoded = {
            index: text
            for index, number, start, stop in places
            if (text := self._decode(rows.tokens[number, start:stop]))
        }
        all_parts = self._fim.cut([text.text for text in decoded.values()], draws[list(decoded)])
        cut = {}
        for (index, (_, before, after)), parts in zip(decoded.items(), all_parts, strict=True):
            if len(before) or len(after):
                prefix, suffix = np.concatenate([before, parts.prefix]), np.concatenate([parts.suffix, after])
                parts = parts._replace(prefix=prefix, suffix=suffix)
            cut[index] = parts
        return cut

    def _decode(self, ids: Ids) -> _DecodedText | None:
        """Decode tokens, or return None if they are not plain text, as when they include a special token."""
        pieces = self._token_bytes[ids].tolist()
        start, stop = 0, len(ids)
        while start < stop and b"\x80" <= pieces[start][:1] < b"\xc0":
            start += 1
        while start < stop:
            try:
                return _DecodedText(b"".join(pieces[start:stop]).decode(), ids[:start], ids[stop:])
            except UnicodeDecodeError as error:
                if error.reason != "unexpected end of data":
                    break
                stop -= 1
        return None

    def _truncate(self, text: Ids | FimParts, excess: int) -> tuple[Ids | FimParts, int]:
        """Shorten a text by `excess` tokens, and also return how many tokens of the corpus that drops."""
        if not isinstance(text, FimParts):
            return text[:-excess], int(np.count_nonzero(text[-excess:] != self.tokenizer["eos"]))
        prefix, middle, suffix, layout = text
        if excess >= _length(text) - _FIM_OVERHEAD:
            return prefix[:0], _length(text) - _FIM_OVERHEAD
        past_suffix = max(excess - len(suffix), 0)
        past_prefix = max(past_suffix - len(prefix), 0)
        return FimParts(prefix[past_suffix:], middle[: len(middle) - past_prefix], suffix[:-excess], layout), excess

    def _pack(
        self, rows: int, row: np.ndarray, texts: list[Ids | FimParts], lengths: np.ndarray, first_inputs: np.ndarray
    ) -> dict[str, np.ndarray]:
        segments, starts = pack((rows, self.seq_len), row, lengths)
        targets = np.full(segments.shape, self.filler, np.int32)
        runs = [self._end[:0]]
        for text in texts:
            runs += [*self._fim.arrange(text), self._end] if isinstance(text, FimParts) else [text]
        targets[segments > 0] = np.concatenate(runs)
        inputs = shift_right(targets, segments, self.filler, self.filler)
        inputs.ravel()[starts] = first_inputs
        middles = np.array([len(text.middle) if isinstance(text, FimParts) else 0 for text in texts], np.intp)
        in_middle = fill_runs(segments.size, starts + lengths - 1 - middles, middles, np.ones(len(texts), bool))
        return token_arrays(inputs, segments) | {"targets": targets, "in_middle": in_middle.reshape(segments.shape)}

    @functools.cached_property
    def _fim(self) -> Fim:
        return Fim(self.settings, self.tokenizer)

    @functools.cached_property
    def _end(self) -> Ids:
        return np.append(self._fim.end_ids, np.int32(self.tokenizer["eos"]))[:1]

    @functools.cached_property
    def _token_bytes(self) -> np.ndarray:
        """The bytes of each id. Special tokens get invalid UTF-8, so that no text that has one decodes."""
        pieces = np.array(self.tokenizer.token_bytes, object)
        pieces[list(self.tokenizer.special.values())] = b"\xff"
        return pieces


def _length(text: Ids | FimParts) -> int:
    if isinstance(text, FimParts):
        return len(text.prefix) + len(text.middle) + len(text.suffix) + _FIM_OVERHEAD
    return len(text)


class MtpSettings(RowFimSettings):
    fim_rate: Fraction | None = None
    """The probability of rearranging a text for fill-in-the-middle. Unset: no FIM."""
    heads: Literal["parallel", "sequential"] = "parallel"
    """`parallel` heads (Meta) read what the last block reads. `sequential` ones (DeepSeek-V3) form a chain."""
    depth: Count = 3
    """The number of tokens that are predicted beyond the next one, each by its own block."""
    weight: NonNegative | None = None
    """The weight of each parallel head's loss (unset: 1), or of the sequential heads' mean loss (unset: 0.3)."""
    final_weight: NonNegative | None = None
    """The weight after `weight_until`. Unset: `weight`."""
    weight_until: NonNegative | None = None
    """The last step that uses `weight`: a fraction of `train.steps` if under 1, or else a number of steps."""

    @pydantic.model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if (self.final_weight is None) != (self.weight_until is None):
            raise ValueError("objective.final_weight and objective.weight_until go together. Set both")
        return self

    def scheduled_changes(self, steps: int) -> Mapping[int, tuple[str, Mapping[str, Any]]]:
        if self.weight_until is None:
            return {}
        return {resolve_count(self.weight_until, steps) + 1: ("weight_until", {"weight": self.final_weight})}


class MtpHost(FimHost):
    """MTP uses the batch of causal LM or FIM, in which the device half finds the further targets."""

    settings_schema = MtpSettings
    device_half = "blankverse.objectives.causal.device:MtpDevice"

    @classmethod
    def check(cls, settings: MtpSettings, seq_len: int) -> None:
        if settings.depth >= seq_len:
            raise UserError(f"objective.depth={settings.depth} leaves no target in data.seq_len={seq_len}. Lower it.")
