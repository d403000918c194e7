"""A document is read as BOS and its tokens, and predicts its tokens and EOS.

Every token is a target exactly once an epoch. A row that starts inside a document takes the token before
it as its first input, and no position is spent on a target that would cross into the next document.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np
import pydantic

from blankverse.configs.settings import Count, Fraction, NonNegative, Settings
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
    positions_of,
    segment_lengths,
    segment_starts,
    shift_right,
    sliding_windows,
)


class CausalHost(HostHalf):
    stack = "decoder"
    device_half = "blankverse.objectives.causal.device:CausalDevice"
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
        targets = append_end_token(rows, self.tokenizer["eos"], self.filler)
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
        return pack_windows(
            (piece for ids in sequences for piece in sliding_windows(ids, self.seq_len, step)), rows, self.seq_len
        )

    def views(self, row: Mapping[str, np.ndarray]) -> dict[str, View]:
        return super().views(row) | {"targets": View(row["targets"], row["segments"])}


_ADDED = 4
"""Three sentinels and the end token."""


class RowFimSettings(FimSettings):
    fim_rates: dict[str, Fraction] = {}  # noqa: RUF012
    """For a source or a validation set, its own rate."""

    @pydantic.field_validator("fim_rates", mode="before")
    @classmethod
    def _null_removes(cls, rates: object) -> object:
        return {name: rate for name, rate in rates.items() if rate is not None} if isinstance(rates, dict) else rates

    @pydantic.model_validator(mode="after")
    def _has_a_default(self) -> Self:
        if self.fim_rates and self.fim_rate is None:
            raise ValueError("objective.fim_rates needs objective.fim_rate, for the other sources. It may be 0")
        return self

    @property
    def rearranges(self) -> bool:
        return bool(self.fim_rate) or any(self.fim_rates.values())


class _Decoded(NamedTuple):
    text: str
    before: Ids
    after: Ids
    """The tokens of characters that the row's edges cut in two. They stay as they are."""


class FimHost(CausalHost):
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
                f"objective.fim_rates.{name} would have no effect, since `prepare --fim-rate` has rearranged that "
                "store already. Leave it out."
            )
        if self.settings.rearranges:
            self._fim.check_tokenizer()
        super().check_sample(rows)

    @property
    def fields(self) -> Mapping[str, Field]:
        own = {"in_middle": Field((self.seq_len,), "bool")} if self.settings.rearranges else {}
        return {**super().fields, **own}

    def make_batch(self, rows: RawRows) -> HostBatch:
        causal = super().make_batch(rows)
        if not self.settings.rearranges:
            return causal
        row, columns = np.nonzero(segment_starts(rows.segments))
        lengths, first_inputs = segment_lengths(rows.segments), causal.arrays["inputs"][row, columns]
        ids, bounds = causal.arrays["targets"][rows.segments > 0], itertools.pairwise([0, *np.cumsum(lengths).tolist()])
        texts: list[Ids | FimParts] = [ids[start:stop] for start, stop in bounds]
        for at, parts in self._cut(rows, row, columns, lengths).items():
            texts[at], lengths[at], first_inputs[at] = parts, _length(parts), self.tokenizer["bos"]

        dropped = 0
        for own, excess in enumerate((np.bincount(row, lengths) - self.seq_len).astype(int).tolist()):
            at = int(row.searchsorted(own, "right")) if excess > 0 else 0
            while excess > 0:
                at -= 1
                texts[at], lost = self._trimmed(texts[at], excess)
                excess -= lengths[at] - _length(texts[at])
                lengths[at], dropped = _length(texts[at]), dropped + lost
        kept = np.flatnonzero(lengths)
        arrays = self._packed(
            len(rows), row[kept], [texts[at] for at in kept.tolist()], lengths[kept], first_inputs[kept]
        )
        return HostBatch(arrays, {"dropped_tokens": int(dropped)})

    def likelihood_batches(
        self, sequences: Iterable[Ids], rows: int, stride: int | None
    ) -> Iterator[dict[str, np.ndarray]]:
        """From left to right."""
        none = {"in_middle": np.zeros((rows, self.seq_len), bool)} if self.settings.rearranges else {}
        return (arrays | none for arrays in super().likelihood_batches(sequences, rows, stride))

    def views(self, row: Mapping[str, np.ndarray]) -> dict[str, View]:
        return super().views(row) | {"targets": View(row["targets"], row["segments"], row.get("in_middle"))}

    def _cut(self, rows: RawRows, row: np.ndarray, columns: np.ndarray, lengths: np.ndarray) -> dict[int, FimParts]:
        """The parts of the texts that are chosen, by their places among all."""
        rates = np.array([self.settings.fim_rates.get(name, self.settings.fim_rate) for name in rows.source_names])
        rates = (
            rates[rows.sources] if rows.is_rearranged is None else np.where(rows.is_rearranged, 0, rates[rows.sources])
        )
        draws = rows.uniform("fim", DRAWS_PER_TEXT * (self.seq_len // 2 + 1)).reshape(len(rows), -1, DRAWS_PER_TEXT)
        draws = draws[row, rows.segments[row, columns] - 1]
        lengths = lengths - ~rows.is_text[row, columns + lengths - 1]  # Without the place of EOS.
        chosen = np.flatnonzero((draws[:, 0] < rates[row]) & (lengths > 0))
        places = np.stack([chosen, row[chosen], columns[chosen], (columns + lengths)[chosen]], axis=1).tolist()
        decoded = {at: one for at, own, start, stop in places if (one := self._decoded(rows.tokens[own, start:stop]))}
        cut = dict(
            zip(decoded, self._fim.cut([one.text for one in decoded.values()], draws[list(decoded)]), strict=True)
        )
        for at, (_, before, after) in decoded.items():
            if len(before) or len(after):
                prefix, suffix = np.concatenate([before, cut[at].prefix]), np.concatenate([cut[at].suffix, after])
                cut[at] = cut[at]._replace(prefix=prefix, suffix=suffix)
        return cut

    def _decoded(self, ids: Ids) -> _Decoded | None:
        """None if they are not plain text, as when they include a special token."""
        spelt = self._spelt[ids].tolist()
        start, stop = 0, len(ids)
        while start < stop and b"\x80" <= spelt[start][:1] < b"\xc0":
            start += 1
        while start < stop:
            try:
                return _Decoded(b"".join(spelt[start:stop]).decode(), ids[:start], ids[stop:])
            except UnicodeDecodeError as error:
                if error.reason != "unexpected end of data":
                    break
                stop -= 1
        return None

    def _trimmed(self, text: Ids | FimParts, excess: int) -> tuple[Ids | FimParts, int]:
        """And how many of its own tokens it has lost."""
        if not isinstance(text, FimParts):
            return text[:-excess], int(np.count_nonzero(text[-excess:] != self.tokenizer["eos"]))
        prefix, middle, suffix, layout = text
        if excess >= _length(text) - _ADDED:
            return prefix[:0], _length(text) - _ADDED
        past_suffix = max(excess - len(suffix), 0)
        past_prefix = max(past_suffix - len(prefix), 0)
        return FimParts(prefix[past_suffix:], middle[: len(middle) - past_prefix], suffix[:-excess], layout), excess

    def _packed(
        self, rows: int, row: np.ndarray, texts: list[Ids | FimParts], lengths: np.ndarray, first_inputs: np.ndarray
    ) -> dict[str, np.ndarray]:
        segments, starts = pack((rows, self.seq_len), row, lengths)
        targets, runs = np.full(segments.shape, self.filler, np.int32), [self._end[:0]]
        for text in texts:
            runs += [*self._fim.arrange(text), self._end] if isinstance(text, FimParts) else [text]
        targets[segments > 0] = np.concatenate(runs)
        inputs = shift_right(targets, segments, self.filler, self.filler)
        inputs.ravel()[starts] = first_inputs
        middles = np.array([len(text.middle) if isinstance(text, FimParts) else 0 for text in texts], np.intp)
        in_middle = fill_runs(segments.size, starts + lengths - 1 - middles, middles, np.ones(len(texts), bool))
        arrays = {"inputs": inputs, "segments": segments, "positions": positions_of(segments), "targets": targets}
        return arrays | {"in_middle": in_middle.reshape(segments.shape)}

    @functools.cached_property
    def _fim(self) -> Fim:
        return Fim(self.settings, self.tokenizer)

    @functools.cached_property
    def _end(self) -> Ids:
        return np.append(self._fim.end_ids, np.int32(self.tokenizer["eos"]))[:1]

    @functools.cached_property
    def _spelt(self) -> np.ndarray:
        """Each id's bytes. A special token's are not UTF-8, so no text that has one decodes."""
        spelt = np.array(self.tokenizer.token_bytes, object)
        spelt[list(self.tokenizer.special.values())] = b"\xff"
        return spelt


def _length(text: Ids | FimParts) -> int:
    return len(text.prefix) + len(text.middle) + len(text.suffix) + _ADDED if isinstance(text, FimParts) else len(text)


class MtpSettings(RowFimSettings):
    fim_rate: Fraction | None = None
    """Set it to train on rearranged texts too."""
    heads: Literal["parallel", "sequential"] = "parallel"
    """Meta's, which stand beside the last block, or DeepSeek-V3's, each of which reads the one before and its token."""
    depth: Count = 3
    """Tokens that are predicted beyond the next one, each by a block of its own."""
    weight: NonNegative | None = None
    """The factor of each parallel head's loss, or of the sequential modules' mean loss. Unset: 1, or 0.3."""
    final_weight: NonNegative | None = None
    """That factor after `weight_until`. Unset: `weight`."""
    weight_until: NonNegative | None = None
    """The last step with the first weight: a share of `train.steps` if under 1, else a number of steps."""

    @pydantic.model_validator(mode="after")
    def _schedule_is_whole(self) -> Self:
        if (self.final_weight is None) != (self.weight_until is None):
            raise ValueError("objective.final_weight and objective.weight_until go together. Set both")
        return self


class MtpHost(FimHost):
    settings_schema = MtpSettings
    device_half = "blankverse.objectives.causal.device:MtpDevice"

    @classmethod
    def check(cls, settings: MtpSettings, seq_len: int) -> None:
        if settings.depth >= seq_len:
            raise UserError(f"objective.depth={settings.depth} leaves no target in data.seq_len={seq_len}. Lower it.")
