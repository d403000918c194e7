"""The host halves of the diffusion objectives. Each row draws a time, which sets how much of it is noise.

Each text lies between CLS and SEP, which stay clean. The loss is divided by the number of tokens that could have been
noise. So a row in which none is masked still counts, and no mask is forced on it: either shortcut would bias the bound.
"""

import bisect
import dataclasses
import itertools
import logging
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pydantic
from jaxtyping import Bool, Float

from blankverse.configs.effects import Remembered, only
from blankverse.configs.settings import Count, Fraction, NonNegative, Settings, resolve_count
from blankverse.data_pipeline.batches import Field, HostBatch
from blankverse.data_pipeline.rows import NO_TOKEN, RawRows, RowShape
from blankverse.data_pipeline.tokenizers.tokenizer import Framing
from blankverse.errors import UserError
from blankverse.objectives.alignment import AlignmentSettings
from blankverse.objectives.host_half import HostHalf, View
from blankverse.objectives.noise import SCHEDULES, ScheduleName
from blankverse.objectives.packing import Rows, frame, positions_of

logger = logging.getLogger(__name__)

Flags = Bool[np.ndarray, "rows length"]
PerRow = Float[np.ndarray, " rows"]

# Fixed, so that runs with different batch sizes are validated on the same noise.
_EVALUATION_STRATA = 32


class StratifiedSettings(Settings):
    strata: Annotated[Count | None, Remembered()] = None
    """The size of the groups of rows over which noise levels are stratified. Unset: the batch size. 1: none."""

    def for_batch_size(self, batch_size: int) -> Self:
        return self.model_copy(update={"strata": self.strata or batch_size})


def draw_times(rows: RawRows, settings: StratifiedSettings) -> PerRow:
    """Draw a number in [0, 1) for each row, which sets its noise level."""
    strata = settings.strata or 1
    return rows.stratified("times", _EVALUATION_STRATA if rows.is_evaluation and strata > 1 else strata)


class DiffusionSettings(StratifiedSettings):
    short_share: Fraction = 0.0
    """The probability that a row is cut to a uniformly random length, so that the model also learns short texts."""


class DiscreteSettings(AlignmentSettings, DiffusionSettings):
    keeps_decoder_shift = True

    schedule: ScheduleName = "linear"
    """The fraction of tokens that is noise at time t: t, 1 - cos(πt/2), or t²."""
    prompt_length: NonNegative = 0.0
    """The length of each text's prompt, which stays clean and unscored: a fraction if under 1, or else tokens."""
    prompt_end: Annotated[str, pydantic.Field(min_length=1)] | None = None
    """Instead of `prompt_length`, end each document's prompt after the first occurrence of this text."""

    @pydantic.model_validator(mode="after")
    def _check_one_prompt(self) -> Self:
        if self.prompt_length and self.prompt_end is not None:
            raise ValueError("objective.prompt_length and objective.prompt_end are both set. Keep one")
        return self

    @property
    def has_prompts(self) -> bool:
        return bool(self.prompt_length or self.prompt_end)


class DiffusionHost(HostHalf):
    stack = "encoder"
    settings_schema: ClassVar[type[DiffusionSettings]]

    @classmethod
    def special_tokens(cls, settings: DiffusionSettings) -> Sequence[str]:
        return ("cls", "sep", "mask")

    @property
    def framing(self) -> Framing:
        return ("cls",), ("sep",)

    @property
    def row_shape(self) -> RowShape:
        return RowShape(self.seq_len - 2, gap=2)

    @property
    def fields(self) -> Mapping[str, Field]:
        per_token = dict.fromkeys(("inputs", "segments", "positions", "targets"), Field((self.seq_len,)))
        shared = per_token | {"scored": Field((self.seq_len,), "bool"), "noise_level": Field((), "float32")}
        return {**shared, **self.noise_fields}

    @property
    @abstractmethod
    def noise_fields(self) -> Mapping[str, Field]: ...

    @abstractmethod
    def add_noise(self, rows: RawRows, ids: Rows, scored: Flags, draws: PerRow) -> Mapping[str, Any]:
        """Return `inputs`, `noise_level` and the noise fields, in any shapes that broadcast. `draws` set the times."""

    def make_batch(self, rows: RawRows) -> HostBatch:
        kept = self._shorten(rows)
        ids, segments, is_text = frame(kept, self.tokenizer["cls"], self.tokenizer["sep"], self.filler)
        positions, scored = positions_of(segments), is_text.copy()
        counters = {}
        if self.settings.short_share:
            counters["dropped_tokens"] = int(np.count_nonzero(rows.is_text) - np.count_nonzero(is_text))
        if (prompts := self.prompt_lengths(kept)) is not None:
            lengths = kept.texts().lengths
            scored[is_text] = positions[is_text] > np.repeat(prompts, lengths)
            counters["unanswered_texts"] = int(np.count_nonzero(lengths <= prompts))
        arrays = {"segments": segments, "positions": positions, "targets": ids, "scored": scored}
        for name, value in self.add_noise(rows, ids, scored, draw_times(rows, self.settings)).items():
            arrays[name] = np.full((len(rows), *self.fields[name].shape), value, self.fields[name].dtype)
        return HostBatch(arrays, counters)

    def prompt_lengths(self, rows: RawRows) -> list[int] | None:
        """Return the number of tokens that stay clean at the start of each text, or None if there are no prompts."""
        return None

    def views(self, row: Mapping[str, np.ndarray]) -> dict[str, View]:
        is_noise = row["inputs"] != row["targets"]
        return {name: View(row[name], row["segments"], is_noise) for name in ("inputs", "targets")}

    def notes(self, row: Mapping[str, np.ndarray]) -> dict[str, str]:
        return {"noise": f"{row['noise_level']:.1%}"}

    def _shorten(self, rows: RawRows) -> RawRows:
        if not self.settings.short_share:
            return rows
        width = self.row_shape.width
        draw, length = rows.uniform("short", 2).T[..., None]
        is_cut = (draw < self.settings.short_share) & (np.arange(width) > length * width)
        return dataclasses.replace(rows, tokens=np.where(is_cut, NO_TOKEN, rows.tokens))


class DiscreteHost(DiffusionHost):
    """Diffusion whose noise replaces tokens."""

    settings: DiscreteSettings
    bound_settings: ClassVar[Mapping[str, Any]]
    """The settings with which the loss is a bound on the negative log-likelihood."""

    def check_sample(self, rows: RawRows) -> None:
        if (prompts := self.prompt_lengths(rows)) is not None:
            end, has_answer = self.settings.prompt_end, rows.texts().lengths > prompts
            setting = f"prompt_end={end!r}" if end else f"prompt_length={self.settings.prompt_length:g}"
            if not (has_answer & np.greater(prompts, 0)).any():
                raise UserError(f"objective.{setting} divides no text into a prompt and an answer. Check the corpus.")
            if has_answer.mean() < 0.5:
                logger.warning(f"objective.{setting} leaves {1 - has_answer.mean():.0%} of texts with nothing to score")
        super().check_sample(rows)

    def bounding(self) -> HostHalf:
        settings = self.settings.model_copy(update={"short_share": 0.0, **self.bound_settings})
        return type(self)(settings, self.tokenizer, self.seq_len)

    def prompt_lengths(self, rows: RawRows) -> list[int] | None:
        size, end = self.settings.prompt_length, self.settings.prompt_end
        if end is None:
            return [resolve_count(size, length) for length in rows.texts().lengths.tolist()] if size else None
        lengths = []
        for row, column, length in zip(*rows.texts(), strict=True):
            ids = rows.tokens[row, column : column + length].tolist()
            pieces = [self.tokenizer.token_texts[index] for index in ids]
            if (found := "".join(pieces).find(end)) >= 0:
                piece_ends = list(itertools.accumulate(map(len, pieces)))
                lengths.append(bisect.bisect_left(piece_ends, found + len(end)) + 1)
            else:
                # A document's start is all prompt, and text that continues an earlier row is treated as answer.
                lengths.append(length if column or rows.previous[row] == NO_TOKEN else 0)
        return lengths


class MdlmSettings(DiscreteSettings):
    schedule: Annotated[ScheduleName, only("objective.estimator", "time")] = "linear"
    """The fraction of tokens that is noise at time t: t, 1 - cos(πt/2), or t²."""
    estimator: Literal["time", "count"] = "time"
    """`time` draws a masking probability. `count` draws a number of masks, for less variance and no schedule."""
    min_time: Annotated[float, pydantic.Field(gt=0, lt=1), only("objective.estimator", "time")] = 0.001
    """The minimum time that is drawn, which bounds a token's weight."""


class LladaSettings(MdlmSettings):
    strata: Count | None = 1
    """As for `mdlm`. LLaDA draws each row's time independently."""
    short_share: Fraction = 0.01
    """As for `mdlm`. LLaDA shortens one row in a hundred."""


class MdlmHost(DiscreteHost):
    """MDLM (Sahoo et al., 2024): the noise is MASK, and each mask's weight makes the loss a bound.

    MASK is never predicted, and a fraction `min_time` of the tokens is still clean at time 1.
    """

    settings_schema: ClassVar[type[MdlmSettings]] = MdlmSettings
    device_half = "blankverse.objectives.diffusion.device:MdlmDevice"
    settings: MdlmSettings
    bound_settings: ClassVar[Mapping[str, Any]] = {"estimator": "count"}
    reaches_pure_noise: ClassVar[bool] = False

    @property
    def noise_fields(self) -> Mapping[str, Field]:
        return {"weights": Field((self.seq_len,), "float32"), "mask_id": Field(())}

    def add_noise(self, rows: RawRows, ids: Rows, scored: Flags, draws: PerRow) -> Mapping[str, Any]:
        settings, mask = self.settings, self.tokenizer["mask"]
        mask_draws = np.where(scored, rows.uniform("masks", self.seq_len), np.inf)
        if settings.estimator == "count":
            # The kth lowest draw is distributed exactly as the level is, given that k tokens are masked.
            maskable = scored.sum(axis=1)
            counts = 1 + (draws * maskable).astype(np.intp)
            levels = np.minimum(np.sort(mask_draws)[np.arange(len(rows)), counts - 1], 1)
            weights = maskable / counts
        else:
            schedule = SCHEDULES[settings.schedule]
            times = settings.min_time + (1 - settings.min_time) * draws
            levels = schedule.level(times) * (1 if self.reaches_pure_noise else 1 - settings.min_time)
            weights = schedule.weight(times)
        masked = mask_draws <= levels[:, None]
        inputs = np.where(masked, mask, ids)
        return {"inputs": inputs, "noise_level": levels, "weights": masked * weights[:, None], "mask_id": mask}


class LladaHost(MdlmHost):
    """LLaDA (Nie et al., 2025): as MDLM, but MASK is one of the classes, and everything is masked at time 1."""

    settings_schema = LladaSettings
    device_half = "blankverse.objectives.diffusion.device:LladaDevice"
    reaches_pure_noise = True


class SeddSettings(MdlmSettings):
    time_input: bool = True
    """Give the network the noise level as an input. Without it, the model exports as a masked LM."""


class SeddHost(MdlmHost):
    """SEDD with absorbing noise, whose batch and weights are MDLM's."""

    settings_schema = SeddSettings
    device_half = "blankverse.objectives.diffusion.device:SeddDevice"


class D3pmSettings(DiscreteSettings):
    transition: Literal["absorbing", "uniform"] = "absorbing"
    """The noise: MASK (`absorbing`), or any token of the tokenizer (`uniform`)."""
    timesteps: Count = 1000
    """The number of steps from clean text to pure noise."""
    clean_weight: NonNegative | None = None
    """The weight of the clean tokens' cross-entropy, which is added to the bound. Unset: 0.01, or 0 for `uniform`."""
    time_input: bool = True
    """Give the network the noise level as an input. Without it, an absorbing model exports as a masked LM."""


class D3pmHost(DiscreteHost):
    """D3PM: each row draws one discrete step, whose term estimates the sum over all. The prior's term is zero."""

    settings_schema = D3pmSettings
    device_half = "blankverse.objectives.diffusion.device:D3pmDevice"
    settings: D3pmSettings
    bound_settings: ClassVar[Mapping[str, Any]] = {"clean_weight": 0.0}

    @property
    def noise_fields(self) -> Mapping[str, Field]:
        scalar = Field((), "float32")
        if self.settings.transition == "absorbing":
            return {"weights": Field((self.seq_len,), "float32"), "mask_id": Field(()), "clean_weight": scalar}
        return {"previous_level": scalar, "step_rate": scalar, "classes": Field(()), "clean_weight": scalar}

    def add_noise(self, rows: RawRows, ids: Rows, scored: Flags, draws: PerRow) -> Mapping[str, Any]:
        settings, is_absorbing = self.settings, self.settings.transition == "absorbing"
        done = np.floor(draws * settings.timesteps)
        before, after = SCHEDULES[settings.schedule].level(np.array([done, done + 1]) / settings.timesteps)
        is_noise = scored & (rows.uniform("masks", self.seq_len) < after[:, None])
        clean_weight = settings.clean_weight
        if clean_weight is None:
            clean_weight = 0.01 if is_absorbing else 0.0
        shared = {"noise_level": after, "clean_weight": clean_weight}
        if is_absorbing:
            # A step's KL is the cross-entropy at each mask, times the probability that this step made the mask.
            weights = is_noise * (settings.timesteps * (1 - before / after))[:, None]
            mask = self.tokenizer["mask"]
            return shared | {"inputs": np.where(is_noise, mask, ids), "weights": weights, "mask_id": mask}
        noise = (rows.uniform("replacement", self.seq_len) * len(self.tokenizer)).astype(np.int32)
        step = {"previous_level": before, "step_rate": (after - before) / (1 - before), "classes": len(self.tokenizer)}
        return shared | step | {"inputs": np.where(is_noise, noise, ids)}


class DiffusionLmSettings(DiffusionSettings):
    ignores = (
        "model.head_activation",
        "model.head_dense",
        "model.scale_output",
        "model.logit_soft_cap",
        "train.z_loss",
    )

    vector_width: Count = 16
    """The width of the word vectors that are diffused."""
    timesteps: Annotated[Count, pydantic.Field(ge=2, le=5000)] = 2000
    """The number of steps from clean vectors to pure noise."""

    @property
    def levels(self) -> Float[np.ndarray, " timesteps"]:
        """The noise's fraction of the variance after each step, under the square-root schedule."""
        signal = 1 - np.sqrt(np.arange(self.timesteps + 1) / self.timesteps + 1e-4)
        return 1 - np.cumprod(np.maximum(signal[1:] / signal[:-1], 1e-3))  # The formula's last value is negative.


class DiffusionLmHost(DiffusionHost):
    """Diffusion-LM: the host draws each row's step, and the device adds the noise, since only it has the vectors."""

    settings_schema = DiffusionLmSettings
    device_half = "blankverse.objectives.diffusion.device:DiffusionLmDevice"
    settings: DiffusionLmSettings

    @property
    def noise_fields(self) -> Mapping[str, Field]:
        return {"is_first_step": Field((), "bool")}

    def add_noise(self, rows: RawRows, ids: Rows, scored: Flags, draws: PerRow) -> Mapping[str, Any]:
        steps = (draws * self.settings.timesteps).astype(np.intp)
        inputs = np.where(scored, self.tokenizer["mask"], ids)
        return {"inputs": inputs, "noise_level": self.settings.levels[steps], "is_first_step": steps == 0}
