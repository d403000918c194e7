"""The noise is MASK, and each mask's weight makes the loss a bound."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import pydantic

from blankverse.configs.effects import only
from blankverse.configs.settings import Count, Fraction
from blankverse.data_pipeline.batches import Field
from blankverse.data_pipeline.rows import RawRows
from blankverse.objectives.diffusion.host import DiscreteHost, DiscreteSettings, Flags, PerRow
from blankverse.objectives.diffusion.schedules import SCHEDULES, ScheduleName
from blankverse.objectives.packing import Rows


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
    device_half = "blankverse.objectives.diffusion.mdlm.device:MdlmDevice"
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
    device_half = "blankverse.objectives.diffusion.mdlm.device:LladaDevice"
    reaches_pure_noise = True
