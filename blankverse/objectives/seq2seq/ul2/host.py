"""Each row takes one denoiser. All read the same length of text, so one shape holds the longest input and target."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

import numpy as np
import pydantic

from blankverse.configs.model import ModelConfig
from blankverse.configs.settings import Positive, Settings
from blankverse.data_pipeline.batches import Field, HostBatch
from blankverse.data_pipeline.rows import RawRows
from blankverse.data_pipeline.tokenizers.tokenizer import Framing
from blankverse.objectives.host_half import HostHalf
from blankverse.objectives.packing import categorical
from blankverse.objectives.seq2seq.span.host import Density, MeanSpan, SentinelSettings, SpanHost
from blankverse.objectives.seq2seq.span.noise import Noise

_MODE_TOKENS = {"R": "[NLU]", "X": "[NLG]", "S": "[S2S]"}


class Denoiser(Settings):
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
    *(Denoiser.model_validate({"mode": mode, "mean_span": span, "density": rate}) for mode, span, rate in _SPANS),
    Denoiser(mode="S", density=0.25),
)


class Ul2Settings(SentinelSettings):
    denoisers: Annotated[tuple[Denoiser, ...], pydantic.Field(min_length=1)] = _PAPERS
    """A list, each with a `mode` (R, X or S), a `density`, a `weight` and, but for S, a `mean_span`."""
    mode_tokens: bool = True
    """Open each input with its mode's token: `[NLU]`, `[NLG]` or `[S2S]`."""

    @pydantic.model_validator(mode="after")
    def _are_distinct(self) -> Self:
        if len({one.name for one in self.denoisers}) < len(self.denoisers):
            raise ValueError("objective.denoisers lists one twice. Keep one, with both weights")
        return self

    @property
    def noises(self) -> tuple[Noise, ...]:
        return tuple(Noise(one.density, one.mean_span) for one in self.denoisers)

    @property
    def modes(self) -> tuple[str, ...]:
        return tuple(_MODE_TOKENS[one.mode] for one in self.denoisers if self.mode_tokens)


class Ul2Host(SpanHost):
    settings_schema = Ul2Settings
    device_half = "blankverse.objectives.seq2seq.ul2.device:Ul2Device"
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
    device_half = "blankverse.objectives.seq2seq.ul2.device:Ul2DecoderDevice"

    @property
    def framing(self) -> Framing:
        return ("bos",), ("eos",)
