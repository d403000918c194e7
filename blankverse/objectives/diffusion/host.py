"""Each text lies between CLS and SEP, which stay clean. Each row draws a time, and with it how much is noise.

The loss is divided by all the tokens that could have been noise. So a row in which none is masked still counts, and
none is forced on it: either shortcut would bias the bound.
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
from blankverse.objectives.host_half import HostHalf, View
from blankverse.objectives.noise import SCHEDULES, ScheduleName
from blankverse.objectives.packing import Rows, frame, positions_of

logger = logging.getLogger(__name__)

Flags = Bool[np.ndarray, "rows length"]
PerRow = Float[np.ndarray, " rows"]


class DiffusionSettings(Settings):
    strata: Annotated[Count | None, Remembered()] = None
    """Noise levels are stratified within groups of this many rows. Unset: the batch size. 1: no stratification."""
    short_share: Fraction = 0.0
    """The chance that a row is cut to a uniform length, so that the model learns short ones too."""

    def for_batch_size(self, batch_size: int) -> Self:
        return self.model_copy(update={"strata": self.strata or batch_size})


class DiscreteSettings(DiffusionSettings):
    schedule: ScheduleName = "linear"
    """The share of noise at time t: t, 1 - cos(πt/2), or t²."""
    prompt_length: NonNegative = 0.0
    """The start of each text that stays clean and is not scored: a share if under 1, else a number of tokens."""
    prompt_end: Annotated[str, pydantic.Field(min_length=1)] | None = None
    """Or else that prompt is the document up to and with the first occurrence of this text."""

    @pydantic.model_validator(mode="after")
    def _has_one_prompt(self) -> Self:
        if self.prompt_length and self.prompt_end is not None:
            raise ValueError("objective.prompt_length and objective.prompt_end are both set. Keep one")
        return self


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
        row = dict.fromkeys(("inputs", "segments", "positions", "targets"), Field((self.seq_len,)))
        return {
            **row,
            "scored": Field((self.seq_len,), "bool"),
            "noise_level": Field((), "float32"),
            **self.noise_fields,
        }

    @property
    @abstractmethod
    def noise_fields(self) -> Mapping[str, Field]: ...

    @abstractmethod
    def noised(self, rows: RawRows, ids: Rows, scored: Flags, draws: PerRow) -> Mapping[str, Any]:
        """`inputs`, `noise_level` and the noise fields, each in any form that broadcasts. `draws` give the times."""

    def make_batch(self, rows: RawRows) -> HostBatch:
        kept = self._shortened(rows)
        ids, segments, is_text = frame(kept, self.tokenizer["cls"], self.tokenizer["sep"], self.filler)
        positions, scored, counters = positions_of(segments), is_text.copy(), {}
        if self.settings.short_share:
            counters["dropped_tokens"] = int(np.count_nonzero(rows.is_text) - np.count_nonzero(is_text))
        if (prompts := self.prompt_lengths(kept)) is not None:
            lengths = kept.texts().lengths
            scored[is_text] = positions[is_text] > np.repeat(prompts, lengths)
            counters["unanswered_texts"] = int(np.count_nonzero(lengths <= prompts))
        arrays = {"segments": segments, "positions": positions, "targets": ids, "scored": scored}
        for name, value in self.noised(rows, ids, scored, rows.stratified("times", self.settings.strata)).items():
            arrays[name] = np.full((len(rows), *self.fields[name].shape), value, self.fields[name].dtype)
        return HostBatch(arrays, counters)

    def prompt_lengths(self, rows: RawRows) -> list[int] | None:
        """For each text, the tokens that stay clean."""
        return None

    def views(self, row: Mapping[str, np.ndarray]) -> dict[str, View]:
        is_noise = row["inputs"] != row["targets"]
        return {name: View(row[name], row["segments"], is_noise) for name in ("inputs", "targets")}

    def notes(self, row: Mapping[str, np.ndarray]) -> dict[str, str]:
        return {"noise": f"{row['noise_level']:.1%}"}

    def _shortened(self, rows: RawRows) -> RawRows:
        if not self.settings.short_share:
            return rows
        width, (chance, length) = self.row_shape.width, rows.uniform("short", 2).T[..., None]
        is_cut = (chance < self.settings.short_share) & (np.arange(width) > length * width)
        return dataclasses.replace(rows, tokens=np.where(is_cut, NO_TOKEN, rows.tokens))


class DiscreteHost(DiffusionHost):
    settings: DiscreteSettings
    for_the_bound: ClassVar[Mapping[str, Any]]
    """The settings under which the loss is that."""

    @classmethod
    def spares_prompts(cls, settings: DiscreteSettings) -> bool:
        return bool(settings.prompt_length or settings.prompt_end)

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
        settings = self.settings.model_copy(update={"short_share": 0.0, **self.for_the_bound})
        return type(self)(settings, self.tokenizer, self.seq_len)

    def prompt_lengths(self, rows: RawRows) -> list[int] | None:
        share, end = self.settings.prompt_length, self.settings.prompt_end
        if end is None:
            return [resolve_count(share, length) for length in rows.texts().lengths.tolist()] if share else None
        lengths = []
        for row, column, length in zip(*rows.texts(), strict=True):
            spelt = [self.tokenizer.token_texts[index] for index in rows.tokens[row, column : column + length].tolist()]
            if (found := "".join(spelt).find(end)) >= 0:
                lengths.append(bisect.bisect_left(list(itertools.accumulate(map(len, spelt))), found + len(end)) + 1)
            else:
                # The start of a document is still its prompt, and what goes on from an earlier row is taken for answer.
                lengths.append(length if column or rows.previous[row] == NO_TOKEN else 0)
        return lengths


class MdlmSettings(DiscreteSettings):
    schedule: Annotated[ScheduleName, only("objective.estimator", "time")] = "linear"
    """The share of noise at time t: t, 1 - cos(πt/2), or t²."""
    estimator: Literal["time", "count"] = "time"
    """Mask each token with a drawn chance, or mask a drawn number of them, which has less variance and no schedule."""
    min_time: Annotated[float, pydantic.Field(gt=0, lt=1), only("objective.estimator", "time")] = 0.001
    """Times are drawn from here to 1, which bounds a token's weight."""


class LladaSettings(MdlmSettings):
    strata: Count | None = 1
    """LLaDA's times are independent."""
    short_share: Fraction = 0.01
    """And one row in a hundred is short."""


class MdlmHost(DiscreteHost):
    """MASK is never predicted, and one token in a thousand survives to the end of time."""

    settings_schema: ClassVar[type[MdlmSettings]] = MdlmSettings
    device_half = "blankverse.objectives.diffusion.device:MdlmDevice"
    settings: MdlmSettings
    for_the_bound: ClassVar[Mapping[str, Any]] = {"estimator": "count"}
    reaches_pure_noise: ClassVar[bool] = False

    @property
    def noise_fields(self) -> Mapping[str, Field]:
        return {"weights": Field((self.seq_len,), "float32"), "mask_id": Field(())}

    def noised(self, rows: RawRows, ids: Rows, scored: Flags, draws: PerRow) -> Mapping[str, Any]:
        settings, mask = self.settings, self.tokenizer["mask"]
        chances = np.where(scored, rows.uniform("masks", self.seq_len), np.inf)
        if settings.estimator == "count":
            # The kth lowest chance has just the law of the level, given that k tokens are masked.
            maskable = scored.sum(axis=1)
            counts = 1 + (draws * maskable).astype(np.intp)
            levels, weights = np.minimum(np.sort(chances)[np.arange(len(rows)), counts - 1], 1), maskable / counts
        else:
            times, schedule = settings.min_time + (1 - settings.min_time) * draws, SCHEDULES[settings.schedule]
            levels = schedule.level(times) * (1 if self.reaches_pure_noise else 1 - settings.min_time)
            weights = schedule.weight(times)
        masked = chances <= levels[:, None]
        inputs = np.where(masked, mask, ids)
        return {"inputs": inputs, "noise_level": levels, "weights": masked * weights[:, None], "mask_id": mask}


class LladaHost(MdlmHost):
    """MASK is one of the classes, and time runs until everything is masked."""

    settings_schema = LladaSettings
    device_half = "blankverse.objectives.diffusion.device:LladaDevice"
    reaches_pure_noise = True


class SeddSettings(MdlmSettings):
    time_input: bool = True
    """The network is told the noise level. Without that, it exports as a masked LM."""


class SeddHost(MdlmHost):
    settings_schema = SeddSettings
    device_half = "blankverse.objectives.diffusion.device:SeddDevice"


class D3pmSettings(DiscreteSettings):
    transition: Literal["absorbing", "uniform"] = "absorbing"
    """Noise is MASK, or any token of the tokenizer."""
    timesteps: Count = 1000
    """Steps from clean text to pure noise."""
    clean_weight: NonNegative | None = None
    """The factor of the clean tokens' cross-entropy, which is added to the bound. Unset: 0.01, or 0 for `uniform`."""
    time_input: bool = True
    """The network is told the noise level. Without that, an absorbing model exports as a masked LM."""


class D3pmHost(DiscreteHost):
    settings_schema = D3pmSettings
    device_half = "blankverse.objectives.diffusion.device:D3pmDevice"
    settings: D3pmSettings
    for_the_bound: ClassVar[Mapping[str, Any]] = {"clean_weight": 0.0}

    @property
    def noise_fields(self) -> Mapping[str, Field]:
        share = Field((), "float32")
        if self.settings.transition == "absorbing":
            return {"weights": Field((self.seq_len,), "float32"), "mask_id": Field(()), "clean_weight": share}
        return {"previous_level": share, "step_rate": share, "classes": Field(()), "clean_weight": share}

    def noised(self, rows: RawRows, ids: Rows, scored: Flags, draws: PerRow) -> Mapping[str, Any]:
        settings, is_absorbing = self.settings, self.settings.transition == "absorbing"
        done = np.floor(draws * settings.timesteps)
        before, after = SCHEDULES[settings.schedule].level(np.array([done, done + 1]) / settings.timesteps)
        is_noise = scored & (rows.uniform("masks", self.seq_len) < after[:, None])
        clean_weight = 0.01 * is_absorbing if settings.clean_weight is None else settings.clean_weight
        shared = {"noise_level": after, "clean_weight": clean_weight}
        if is_absorbing:
            # A step's KL is the cross-entropy at each mask, times the chance that this step made it.
            weights, mask = is_noise * (settings.timesteps * (1 - before / after))[:, None], self.tokenizer["mask"]
            return shared | {"inputs": np.where(is_noise, mask, ids), "weights": weights, "mask_id": mask}
        noise = (rows.uniform("replacement", self.seq_len) * len(self.tokenizer)).astype(np.int32)
        step = {"previous_level": before, "step_rate": (after - before) / (1 - before), "classes": len(self.tokenizer)}
        return shared | step | {"inputs": np.where(is_noise, noise, ids)}


class DiffusionLmSettings(DiffusionSettings):
    ignores = ("model.head_activation", "model.head_dense", "model.scale_output", "train.z_loss")

    vector_width: Count = 16
    """Of the word vectors that are diffused."""
    timesteps: Annotated[Count, pydantic.Field(ge=2, le=5000)] = 2000
    """Steps from those to pure noise."""

    @property
    def levels(self) -> Float[np.ndarray, " timesteps"]:
        """The noise's share of the variance after each step, by the square-root schedule."""
        signal = 1 - np.sqrt(np.arange(self.timesteps + 1) / self.timesteps + 1e-4)
        return 1 - np.cumprod(np.maximum(signal[1:] / signal[:-1], 1e-3))  # The formula's last value is negative.


class DiffusionLmHost(DiffusionHost):
    settings_schema = DiffusionLmSettings
    device_half = "blankverse.objectives.diffusion.device:DiffusionLmDevice"
    settings: DiffusionLmSettings

    @property
    def noise_fields(self) -> Mapping[str, Field]:
        return {"is_first_step": Field((), "bool")}

    def noised(self, rows: RawRows, ids: Rows, scored: Flags, draws: PerRow) -> Mapping[str, Any]:
        steps, inputs = (draws * self.settings.timesteps).astype(np.intp), np.where(scored, self.tokenizer["mask"], ids)
        return {"inputs": inputs, "noise_level": self.settings.levels[steps], "is_first_step": steps == 0}
